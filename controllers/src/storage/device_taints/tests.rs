use serde_json::{Value, json};
use shoal_actors::KubernetesVersion;

use super::*;
use crate::storage::fixtures::{cache, deleted, namespaced, phase, spec};
use crate::storage::key_of;
use crate::testing::{merged, time};

fn taint(effect: &str) -> Value {
    json!({"key": "hot", "value": "very", "effect": effect, "timeAdded": time(0)})
}

fn slice(generation: i64, taints: &[Value]) -> Value {
    let pool = json!({"name": "p", "generation": generation});
    let spec = json!({"driver": "x.io", "pool": pool, "devices": [{"name": "d", "taints": taints}, {"name": "idle"}]});
    json!({"metadata": {"name": format!("slice-{generation}")}, "spec": spec})
}

fn rule(selector: Value, effect: &str) -> Value {
    json!({"metadata": {"name": "r", "uid": "r", "generation": 2}, "spec": {"deviceSelector": selector, "taint": taint(effect)}})
}

fn pod() -> Value {
    spec(
        namespaced("a"),
        json!({"nodeName": "n", "resourceClaims": [{"name": "gpu", "resourceClaimName": "c"}]}),
    )
}

fn controller(tolerations: Value, slices: Vec<Value>, rule: Option<Value>, pod: Value) -> DeviceTaints {
    let results = json!([{"driver": "x.io", "pool": "p", "device": "d", "tolerations": tolerations}]);
    let reserved = json!([{"resource": "pods", "name": "a", "uid": "a"}]);
    let status = json!({"allocation": {"devices": {"results": results}}, "reservedFor": reserved});
    let claims = cache([merged(namespaced("c"), json!({"status": status}))]);
    DeviceTaints {
        claims,
        slices: cache(slices),
        rules: cache(rule),
        pods: cache([pod]),
        ..DeviceTaints::default()
    }
}

fn of_claim() -> ReconcileRequest {
    ReconcileRequest::new(key_of::<ResourceClaim>(&"shop".into(), "c"), time(100))
        .on(KubernetesVersion::v1(36))
}

fn of_rule(minor: u16) -> ReconcileRequest {
    ReconcileRequest::new(key_of::<DeviceTaintRule>(&"".into(), "r"), time(100))
        .on(KubernetesVersion::v1(minor))
}

fn outcome(plan: &Plan) -> String {
    match plan.requeue {
        _ if !plan.due.is_empty() => "evicted".into(),
        Some(at) => format!("at {}", at.duration_since(time(0)).as_secs()),
        None => "stays".into(),
    }
}

#[test]
fn a_pod_stays_as_long_as_its_claim_tolerates() {
    let during =
        |seconds: i64| json!({"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    let cases = [
        (json!([]), "evicted"),
        (json!([{"key": "hot", "value": "slightly"}]), "evicted"),
        (json!([{"operator": "Exists", "effect": "NoSchedule"}]), "evicted"),
        (json!([{"key": "hot", "value": "very"}]), "stays"),
        (json!([during(-1)]), "evicted"),
        (json!([during(100)]), "evicted"),
        (json!([during(900), during(300)]), "at 300"),
        (json!([during(1), {"operator": "Exists"}]), "stays"),
        (json!([during(i64::MAX)]), "stays"),
        (json!([{"key": "hot", "operator": "Resembles"}]), "stays"),
        (json!([{"key": "cold", "operator": "Resembles"}]), "evicted"),
    ];
    for (tolerations, expected) in cases {
        let slices = vec![slice(1, &[taint("NoExecute")])];
        let controller = controller(tolerations.clone(), slices, Some(rule(json!({}), "NoExecute")), pod());
        for request in [of_claim(), of_rule(37)] {
            assert_eq!(outcome(&controller.decide(&request)), expected, "{tolerations} {}", request.key);
        }
    }
}

#[test]
fn only_a_current_no_execute_taint_evicts_and_only_a_running_user() {
    let hot = |generation| slice(generation, &[taint("NoExecute")]);
    let cases = [
        (vec![slice(1, &[]), hot(2)], pod(), "evicted"),
        (vec![hot(1), slice(2, &[])], pod(), "stays"),
        (vec![], pod(), "stays"),
        (vec![slice(1, &["NoSchedule", "None", "Quarantine"].map(taint))], pod(), "stays"),
        (vec![hot(1)], deleted(pod()), "stays"),
        (vec![hot(1)], phase(pod(), "Succeeded"), "stays"),
        (vec![hot(1)], spec(pod(), json!({"nodeName": null})), "stays"),
        (vec![hot(1)], spec(pod(), json!({"resourceClaims": null})), "stays"),
        (vec![hot(1)], merged(pod(), json!({"metadata": {"uid": "successor"}})), "stays"),
    ];
    for (slices, pod, expected) in cases {
        let plan = controller(json!([]), slices.clone(), None, pod.clone()).decide(&of_claim());
        assert_eq!(outcome(&plan), expected, "{slices:?} {pod}");
    }
    let waiting =
        controller(json!([{"operator": "Exists", "tolerationSeconds": 300}]), vec![hot(1)], None, pod());
    let request = of_claim().remembering(waiting.decide(&of_claim()).memory);
    assert!(waiting.decide(&request).cancelled.is_empty());
    assert_eq!(controller(json!([]), vec![], None, pod()).decide(&request).cancelled.len(), 1);
}

#[test]
fn a_rule_evicts_only_what_it_surely_selects() {
    let cases = [
        (json!({"driver": "x.io", "pool": "p", "device": "d"}), "NoExecute", 37, "evicted"),
        (json!({"device": "idle"}), "NoExecute", 37, "stays"),
        (Value::Null, "NoExecute", 37, "stays"),
        (json!({"deviceClassName": "gpu"}), "NoExecute", 37, "stays"),
        (json!({}), "None", 37, "stays"),
        (json!({}), "Quarantine", 37, "stays"),
        // 1.36 has rules behind a gate, and 1.34 needs the device to be published.
        (json!({}), "NoExecute", 36, "stays"),
        (json!({}), "NoExecute", 34, "stays"),
    ];
    for (selector, effect, minor, expected) in cases {
        let plan = controller(json!([]), vec![], Some(rule(selector.clone(), effect)), pod())
            .decide(&of_rule(minor));
        assert_eq!(outcome(&plan), expected, "{selector} {effect} {minor}");
        assert_eq!(plan.memory.events.is_empty(), selector["deviceClassName"].is_null());
    }
}

#[test]
fn a_rules_condition_follows_its_evictions() {
    let plan = |rule: Value, pod, request| {
        controller(json!([]), vec![slice(1, &[])], Some(rule), pod).decide(&request)
    };
    let said = |plan: &Plan| {
        let condition = json!(plan.status.as_ref().unwrap().1);
        assert_eq!(condition["observedGeneration"], 2);
        ["status", "reason", "message"].map(|field| condition[field].as_str().unwrap()).join("|")
    };
    let evicting = || rule(json!({}), "NoExecute");
    let mut first = plan(evicting(), pod(), of_rule(37));
    assert_eq!(said(&first), "True|PodsPendingEviction|1 pod needs to be evicted in 1 namespace.");
    first.memory.evicted = 1;
    let done = plan(evicting(), deleted(pod()), of_rule(37).remembering(first.memory));
    assert_eq!(said(&done), "False|Completed|1 pod evicted since starting the controller.");
    assert_eq!(said(&plan(evicting(), deleted(pod()), of_rule(37))), "False|NotStarted|");
    let forecast = plan(rule(json!({}), "None"), pod(), of_rule(37));
    let expected =
        "2 published devices selected. 1 allocated device selected. 1 pod would be evicted in 1 namespace";
    assert!(said(&forecast).starts_with(&format!("False|NoEffect|{expected}")));

    for (rule, written) in [(evicting(), done), (rule(json!({}), "None"), forecast)] {
        let rule = merged(rule, json!({"status": {"conditions": [written.status.unwrap().1]}}));
        assert!(plan(rule, deleted(pod()), of_rule(37)).status.is_none());
    }
    assert!(plan(evicting(), pod(), of_rule(34)).status.is_none());
}
