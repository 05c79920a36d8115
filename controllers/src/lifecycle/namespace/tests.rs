use serde_json::Value;

use super::*;
use crate::testing::{object, time};

fn contents(at: i64, undiscovered: &[&str], list: Result<Value, &str>) -> NamespaceContents {
    let namespace = object(json!({
        "metadata": {"name": "shop", "uid": "u", "deletionTimestamp": time(-1000)},
        "status": {"conditions": [{"type": "Theirs", "status": "True"}]},
    }));
    let mut contents =
        NamespaceContents::new(namespace, time(at), undiscovered.iter().map(|it| (*it).into()).collect());
    let pod = |metadata: &Value| object::<Pod>(json!({"metadata": metadata})).meta.clone();
    contents.add(list.map(|pods| pods.as_array().unwrap().iter().map(pod).collect()).map_err(str::to_owned));
    contents
}

/// The plan for these contents, when the deletion was first seen at time 0.
fn planned(survey_now: NamespaceContents) -> Plan {
    let first = plan::plan(contents(0, &[], Ok(json!([]))), None, time(0));
    plan::plan(survey_now, Some(&first.seen), time(100))
}

fn problems(plan: &Plan) -> Vec<String> {
    let conditions = plan.report.status(&plan.namespace, plan.now).conditions;
    assert_eq!((conditions.iter().count(), conditions.holds("Theirs")), (6, true));
    conditions
        .iter()
        .filter(|it| it.holds())
        .filter_map(|it| Some(it.message.as_deref()?.to_owned()))
        .collect()
}

#[test]
fn a_namespace_is_finalized_only_when_complete_lists_after_the_grace_period_are_empty() {
    let cases = [
        ("empty", contents(5, &[], Ok(json!([]))), true),
        ("surveyed too early", contents(4, &[], Ok(json!([]))), false),
        ("not empty", contents(9, &[], Ok(json!([{"name": "a", "deletionTimestamp": time(0)}]))), false),
        ("a list failed", contents(9, &[], Err("down")), false),
        ("an API is down", contents(9, &["x.example/v1"], Ok(json!([]))), false),
    ];
    for (name, contents, expected) in cases {
        assert_eq!(planned(contents).finalize, expected, "{name}");
    }
    let after_a_move = plan::plan(contents(60, &[], Ok(json!([]))), None, time(60));
    assert_eq!((after_a_move.finalize, after_a_move.requeue_after), (false, Duration::from_secs(5)));
}

#[test]
fn what_remains_is_deleted_once_and_reported() {
    let pods = json!([
        {"name": "held", "deletionTimestamp": time(0), "finalizers": ["x.example/hold"]},
        {"name": "owned", "ownerReferences": [{"uid": "o"}]},
        {"name": "bare"},
    ]);
    let plan = planned(contents(3600, &[], Ok(pods)));
    assert_eq!(plan.delete.iter().map(|it| it.name.as_str()).collect::<Vec<_>>(), ["bare", "owned"]);
    assert_eq!(plan.requeue_after, Duration::from_secs(10));
    let expected = [
        "Some resources are remaining: pods. has 3 resource instances",
        "Some content in the namespace has finalizers remaining: x.example/hold in 1 resource instances",
    ];
    assert_eq!(problems(&plan), expected);
}

#[test]
fn failures_are_named() {
    let expected = [
        "Discovery failed for some groups, 1 failing: unable to retrieve the complete list of server APIs: \
         x.example/v1: stale GroupVersion discovery: x.example/v1",
        "Failed to delete all resource types, 1 remaining: the webhook is down",
    ];
    assert_eq!(problems(&planned(contents(9, &["x.example/v1"], Err("the webhook is down")))), expected);
}
