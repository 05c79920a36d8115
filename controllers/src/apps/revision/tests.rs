use super::*;
use crate::testing::{merged, object, time};
use crate::views::revision::canonical;
use crate::views::stateful_set::StatefulSet;

fn template(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "db"}}, "spec": {"containers": [{"image": image}]}})
}

/// A workload called `db` whose template has the image `new`.
pub fn workload() -> Value {
    json!({
        "metadata": {"name": "db", "uid": "set", "generation": 2},
        "spec": {"selector": {"matchLabels": {"app": "db"}}, "template": template("new")},
    })
}

/// The metadata of something that the workload owns.
pub fn child(kind: &str, name: &str) -> Value {
    let owner =
        json!({"apiVersion": "apps/v1", "kind": kind, "name": "db", "uid": "set", "controller": true});
    json!({"metadata": {"name": name, "uid": name, "labels": {"app": "db"}, "ownerReferences": [owner]}})
}

/// `pod` running and ready, and then changed by each word: one that `own` has a patch for, `unready`, `fresh`,
/// `leaving` or a phase.
pub fn pod_with(pod: Value, words: &[&str], own: impl Fn(&str) -> Option<Value>) -> Value {
    let ready = |since| json!([{"type": "Ready", "status": "True", "lastTransitionTime": time(since)}]);
    let common = |word: &str| match word {
        "unready" => json!({"status": {"conditions": []}}),
        "fresh" => json!({"status": {"conditions": ready(95)}}),
        "leaving" => json!({"metadata": {"deletionTimestamp": time(200)}}),
        phase => json!({"status": {"phase": phase, "conditions": []}}),
    };
    let running = merged(pod, json!({"status": {"phase": "Running", "conditions": ready(0)}}));
    words.iter().fold(running, |pod, word| merged(pod, own(word).unwrap_or_else(|| common(word))))
}

/// A revision of the workload, with `name` as its hash too.
pub fn revision(name: &str, number: i64, image: &str) -> Value {
    let labels = json!({POD_LABEL: name});
    let rest =
        json!({"metadata": {"labels": labels}, "revision": number, "data": data(Template(template(image)))});
    merged(child("StatefulSet", name), rest)
}

fn decide(set: Value, revisions: Vec<Value>) -> Plan<StatefulSet, RevisionHistory> {
    with_history(&object(set), &[], &revisions.into_iter().map(object).collect(), |history| history).unwrap()
}

fn new_revision(set: Value, revisions: Vec<Value>) -> NewRevision<StatefulSet> {
    match decide(set, revisions) {
        Plan::CreateRevision(new_revision) => new_revision,
        other => panic!("{other:?}"),
    }
}

#[test]
fn data_has_the_bytes_that_kcm_writes() {
    let text = "é日本 <a> & \u{2028}\u{2029} \\u003c \"\n\u{1}\u{8}\u{7f}";
    let template =
        json!({"spec": {"z": text, "B": {}, "n": [i64::MAX, -3, 9_007_199_254_740_993_i64]}, "metadata": {}});
    let expected = concat!(
        r#"{"spec":{"template":{"$patch":"replace","metadata":{},"spec":{"B":{},"#,
        r#""n":[9223372036854776000,-3,9007199254740992],"#,
        r#""z":"é日本 \u003ca\u003e \u0026 \u2028\u2029 \\u003c \"\n\u0001\b"#,
        "\u{7f}\"}}}}",
    );
    assert_eq!(canonical(&mut data(Template(template.clone()))), expected);
    let set = json!({"metadata": {"name": "db"}, "spec": {"template": template}});
    assert!(new_revision(set, vec![]).body().unwrap().get().ends_with(&format!(r#""data":{expected}}}"#)));
}

#[test]
fn a_revision_is_found_by_bytes_and_then_by_meaning() {
    let with = |name, number, extra: Value| {
        merged(revision(name, number, "new"), json!({"data": {"spec": {"template": extra}}}))
    };
    let from_1_33 = |name, number| {
        let mut revision = revision(name, number, "new");
        revision["data"]["spec"]["template"]["metadata"]["creationTimestamp"] = Value::Null;
        revision
    };
    let cases = [
        ("the highest of equals", vec![revision("a", 2, "new"), revision("b", 1, "new")], Some(("a", None))),
        ("bytes first", vec![revision("a", 1, "new"), from_1_33("b", 2)], Some(("a", Some(3)))),
        ("a null is nothing", vec![from_1_33("a", 1)], Some(("a", None))),
        ("an undo", vec![from_1_33("a", 1), revision("b", 7, "old")], Some(("a", Some(8)))),
        ("a default", vec![with("a", 1, json!({"spec": {"dnsPolicy": "ClusterFirst"}}))], Some(("a", None))),
        ("no default", vec![with("a", 1, json!({"spec": {"dnsPolicy": "None"}}))], None),
        ("an empty object counts", vec![with("a", 1, json!({"spec": {"affinity": {}}}))], None),
        ("foreign data", vec![merged(revision("a", 1, "new"), json!({"data": [1]}))], None),
    ];
    for (case, revisions, expected) in cases {
        let found = match decide(workload(), revisions) {
            Plan::Pods(history) => Some((
                history.update.meta.name.to_string(),
                match history.renumbering() {
                    Some(RevisionWrite::Renumber(_, number)) => Some(number),
                    _ => None,
                },
            )),
            _ => None,
        };
        assert_eq!(found, expected.map(|(name, number)| (name.to_owned(), number)), "{case}");
    }
}

#[test]
fn a_new_revision_comes_last_under_a_free_name() {
    let first = new_revision(workload(), vec![revision("a", 4, "old")]);
    assert_eq!((first.number, first.name.len()), (5, "db-".len() + 10));
    let mut taken = revision(&first.name, 1, "new");
    taken["metadata"]["ownerReferences"][0]["uid"] = "an earlier set".into();
    let second = new_revision(workload(), vec![taken]);
    assert_ne!(second.name, first.name);
    assert_eq!((second.number, second.possible_orphans.len()), (1, 1));
}

#[test]
fn a_revision_that_a_webhook_rewrote_is_not_made_again() {
    let name = new_revision(workload(), vec![]).name;
    let rewritten =
        merged(revision(&name, 1, "mirror/new"), json!({"metadata": {"labels": {"app": "other"}}}));
    assert!(matches!(decide(workload(), vec![rewritten]), Plan::Pods(_)));
}

#[test]
fn a_lost_revision_gets_back_the_name_that_pods_know() {
    let seen = |generation| {
        merged(workload(), json!({"status": {"observedGeneration": generation, "updateRevision": "db-kcm"}}))
    };
    assert_eq!(new_revision(seen(2), vec![]).name, "db-kcm");
    assert_ne!(new_revision(seen(1), vec![]).name, "db-kcm");
}

#[test]
fn an_orphan_is_adopted_before_anything_is_recorded() {
    let orphan = merged(revision("a", 1, "new"), json!({"metadata": {"ownerReferences": []}}));
    assert!(matches!(decide(workload(), vec![orphan]), Plan::Claim(claims) if claims.adopt.len() == 1));
}

#[test]
fn a_name_fits_the_label_of_a_pod() {
    let named = |name: &str| merged(workload(), json!({"metadata": {"name": name}}));
    // The length of the set's name, and what a revision's keeps of it and of the hash.
    for (length, expected) in [(52, (52, 10)), (53, (53, 9)), (56, (56, 6)), (61, (56, 6))] {
        let name = new_revision(named(&"a".repeat(length)), vec![]).name;
        assert_eq!(name.split_once('-').map(|(stem, hash)| (stem.len(), hash.len())), Some(expected));
    }
    assert!(!new_revision(named(&"a.".repeat(30)), vec![]).name.contains(".-"));

    let too_long = format!("{}-bcdfghjklm", "a".repeat(53));
    let status = json!({"status": {"observedGeneration": 2, "updateRevision": too_long}});
    let second = new_revision(merged(named(&"a".repeat(53)), status), vec![revision(&too_long, 1, "new")]);
    assert_eq!((second.name.len(), second.number), (63, 2));
}
