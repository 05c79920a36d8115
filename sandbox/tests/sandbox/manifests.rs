use shoal_sandbox::Manifest;

const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n";
const JSON: &str = r#"{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}}"#;

#[test]
fn every_usual_layout_is_read() {
    let cases = [
        (String::new(), 0),
        ("# only a comment\n---\n---\n".into(), 0),
        (format!("\u{feff}{MAP}--- # next\n{MAP}").replace('\n', "\r\n"), 2),
        (format!("# licence\n---\n{MAP}---\n# nothing\n---\n\n---\n{MAP}...\n"), 2),
        (format!("{MAP}data:\n  text: |\n    ---\n    more\n"), 1),
        (format!("{JSON}\n{JSON}"), 2),
        (format!("apiVersion: v1\nkind: List\nitems:\n- {JSON}\n- {JSON}\n---\n{JSON}"), 3),
    ];
    for (text, count) in cases {
        let manifest = Manifest::parse(&text).unwrap();
        let names: Vec<_> = manifest.objects().map(|object| object["metadata"]["name"].as_str()).collect();
        assert_eq!(names, vec![Some("a"); count], "{text}");
    }
}

#[test]
fn scalars_mean_what_they_mean_to_kubectl() {
    let manifest =
        Manifest::parse(&format!("{MAP}values: [0644, '0644', yes, 'yes', 100m, 0, 1.5]")).unwrap();
    let expected = serde_json::json!([420, "0644", true, "yes", "100m", 0, 1.5]);
    assert_eq!(manifest.objects().next().unwrap()["values"], expected);
}

#[test]
fn errors_name_the_document_and_the_cause() {
    let cases = [
        ("kind: Pod\nmetadata: {name: a}", "`apiVersion` is missing"),
        ("apiVersion: v1\nkind: Pod", "`metadata.name` is missing"),
        ("apiVersion: v1\nkind: Pod\nmetadata: {name: 7}", "must be a string"),
        ("apiVersion: v1\nkind: Pod\nmetadata: {name: a/status}", "not a valid name"),
        ("kind: List\nitems: [7]", "item 1: not a Kubernetes object"),
        ("just some text", "not a Kubernetes object"),
        ("kind: Pod\nkind: Pod", "line 7"),
    ];
    for (second, cause) in cases {
        let error = Manifest::parse(&format!("{MAP}---\n{second}")).unwrap_err().to_string();
        assert!(error.starts_with("document 2 (line 5)") && error.contains(cause), "{error}");
    }
}
