//! `tests/integration/differential/scenarios/expressions.txt` has the cases that are compared with KCM.

use k8s_openapi::api::admissionregistration::v1::ExpressionWarning;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::*;

fn deployment() -> Resource {
    Resource::of::<Deployment>()
}

fn inspect(variables: &[String], expressions: &[String]) -> TypeCheckResult {
    let of = |kind: &str| json!({"type": kind});
    let this = json!({"allOf": [{"$ref": "#/components/schemas/Root"}]});
    let schemas = json!({
        "Root": {
            "type": "object",
            "x-kubernetes-group-version-kind": [{"group": "apps", "version": "v1", "kind": "Deployment"}],
            "properties": {
                "int": of("integer"), "string": of("string"), "bool": of("boolean"), "a-b": of("string"),
                "names": {"type": "array", "items": of("string")},
                "counts": {"type": "object", "additionalProperties": of("integer")},
                "free": {"type": "object", "additionalProperties": true},
                "next": this, "endless": {"$ref": "#/components/schemas/Endless"},
            },
        },
        "Endless": {"type": "array", "items": {"$ref": "#/components/schemas/Endless"}},
    });
    let document = OpenApiDocument::deserialize(json!({"components": {"schemas": schemas}})).unwrap();
    let schemas = PolicySchemas {
        kinds: vec![deployment()],
        params: None,
        documents: [("apps/v1".into(), document)].into(),
    };
    let variables =
        variables.iter().enumerate().map(|(at, it)| json!({"name": format!("v{at}"), "expression": it}));
    let validations = expressions.iter().map(|it| json!({"expression": it}));
    let spec =
        json!({"variables": Value::from_iter(variables), "validations": Value::from_iter(validations)});
    report::inspect(&serde_json::from_value(spec).unwrap(), &schemas).unwrap()
}

#[test]
fn a_warning_points_at_its_error() {
    let found = inspect(&[], &["true".into(), "'é' == 'é' &&\n 'é' < object.nxt".into()]);
    let expected = "apps/v1, Kind=Deployment: ERROR: <input>:2:14: undefined field 'nxt'\n |  'é' < object.nxt\n | .............^\n";
    let warning =
        ExpressionWarning { field_ref: "spec.validations[1].expression".into(), warning: expected.into() };
    assert_eq!(found.warnings, [warning]);
}

#[test]
fn what_is_unknown_brings_no_warning() {
    let sound = [
        "object.free.a.b > 1 && object.metadata.name == ''",
        "object.endless[0][0][0][0][0][0][0][0][0][0][0][0][0][0].a",
        "object.next.next.a__dash__b.novel(object.int) == 1",
        "object.names.novel(object, object.a)",
        "object.counts.all(object, params, object.size() == params)",
        "params.a.b && request.c",
    ];
    let found = inspect(&[], &sound.map(String::from));
    assert_eq!((found.warnings, found.unchecked), (vec![], vec![]));
}

/// An expression of that type. When `typo` counts down to zero, it gets a field that does not exist.
fn draw(rng: &mut StdRng, kind: &str, depth: u32, typo: &mut i32) -> String {
    let forms: &[&str] = match kind {
        "bool" => &["(I < I)", "(S == S)", "(B && !B)", "S.startsWith(S)", "(S in L)", "L.all(x, x != S)"],
        "int" => &["(I + I)", "size(L)", "object.counts[S]", "(B ? I : 1)", "object.?int.orValue(I)"],
        "string" => &["(S + 'a')", "string(I)", "L[I]", "L.join(S)", "'%d %s'.format([I, S])"],
        _ => &["[S, S]", "(L + [])", "L.map(x, x + S)", "L.filter(x, B)", "S.split(S)"],
    };
    if depth == 0 {
        *typo -= 1;
        return format!(
            "object{}.{}",
            ".next".repeat(rng.random_range(0..2)),
            if *typo == 0 { "typo" } else { kind }
        );
    }
    let mut text = String::new();
    let mut previous = ' ';
    for letter in forms.choose(rng).unwrap().chars() {
        let hole = [('B', "bool"), ('I', "int"), ('S', "string"), ('L', "names")]
            .into_iter()
            .find(|it| it.0 == letter);
        match hole.filter(|_| !previous.is_alphabetic()) {
            Some((_, kind)) => text += &draw(rng, kind, depth - 1, typo),
            None => text.push(letter),
        }
        previous = letter;
    }
    text
}

#[test]
fn random_expressions_get_a_warning_exactly_when_they_are_wrong() {
    for seed in 0..60 {
        let kind = ["bool", "int", "string", "names"][seed as usize % 4];
        let [sound, slipped] =
            [0, 1].map(|mut typo| draw(&mut StdRng::seed_from_u64(seed), kind, 3, &mut typo));
        let found = inspect(
            &[],
            &[format!("{sound} == object.{kind}"), slipped, format!("{sound} == object.counts")],
        );
        let [typo, mismatch] = &found.warnings[..] else { panic!("seed {seed}: {sound}: {found:#?}") };
        assert!(typo.warning.contains("undefined field 'typo'"), "seed {seed}: {typo:?}");
        assert_eq!(typo.warning.matches("ERROR").count(), 1, "seed {seed}: {typo:?}");
        assert!(mismatch.warning.contains("no matching overload for '_==_'"), "seed {seed}: {mismatch:?}");
    }
}

#[test]
fn hostile_policies_stay_within_the_limits() {
    let past = [
        format!("{}object.a{}", "[".repeat(250), "]".repeat(250)),
        format!("object{}.a", ".next".repeat(1000)),
        format!("object.a{}", " + 1".repeat(1000)),
        format!("{}object.a", "true ? 1 : ".repeat(200)),
        format!("object.a == '{}'", "x".repeat(100_000)),
    ];
    let found = inspect(&[], &past);
    assert_eq!((found.warnings.len(), found.unchecked.len()), (0, past.len()));

    // Each variable's type would be twice the size of the one before.
    let doubling = (0..100).map(|at| format!("{{variables.v{at}: variables.v{at}}}"));
    let variables: Vec<_> = ["1".into()].into_iter().chain(doubling).collect();
    let many = format!("[{}]", "object.a, ".repeat(200));
    let mut expressions = vec!["variables.v100 == object.int".into(), many];
    expressions.resize(1000, "object.a".into());
    let found = inspect(&variables, &expressions);
    assert_eq!((found.warnings.len(), found.unchecked.len()), (64, 936));
    assert!(found.warnings.iter().all(|it| it.warning.len() <= 4096));
}

#[test]
fn escaped_names_lead_back_to_their_properties() {
    let mut rng = StdRng::seed_from_u64(1);
    let parts = [
        ("a", "a"),
        ("dash", "dash"),
        ("-", "__dash__"),
        (".", "__dot__"),
        ("/", "__slash__"),
        ("__", "__underscores__"),
    ];
    for _ in 0..500 {
        let (plain, escaped): (String, String) = (0..6).map(|_| *parts.choose(&mut rng).unwrap()).unzip();
        assert_eq!(schema::unescape(&escaped), plain);
    }
    assert_eq!(schema::unescape("__namespace__"), "namespace");
}

#[test]
fn only_kinds_that_are_named_outright_are_checked() {
    let served = [
        Resource::of::<core::ConfigMap>(),
        Resource::of::<core::Endpoints>(),
        Resource::of::<core::Event>(),
        Resource::of::<core::LimitRange>(),
        Resource::of::<core::Namespace>(),
        Resource::of::<core::Node>(),
        Resource::of::<core::Pod>(),
        Resource::of::<core::PodTemplate>(),
        Resource::of::<core::Secret>(),
        Resource::of::<core::Service>(),
        Resource::of::<core::ServiceAccount>(),
        deployment(),
    ];
    let all = Vec::from_iter(served.iter().map(Resource::plural));
    let rule = |group: &str, version: &str, resources: Value| json!({"apiGroups": [group], "apiVersions": [version], "resources": resources});
    let cases = [
        (
            json!([
                rule("apps", "v1", json!(["deployments", "*"])),
                rule("apps", "v1", json!(["deployments"]))
            ]),
            1,
        ),
        (json!([rule("*", "v1", json!(["deployments"])), rule("apps", "*", json!(["deployments"]))]), 0),
        (
            json!([
                rule("apps", "v1", json!(["deployments/status", "pods"])),
                rule("apps", "v2", json!(["deployments"]))
            ]),
            0,
        ),
        (json!([rule("", "v1", json!(all)), rule("apps", "v1", json!(["deployments"]))]), 10),
    ];
    for (rules, expected) in cases {
        assert_eq!(matched(&Vec::deserialize(&rules).unwrap(), &served).len(), expected, "{rules}");
    }
}
