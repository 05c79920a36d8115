use serde_json::{Value, json};
use shoal_actors::Absent;

use super::plan::{ENTRY, name_prefix};
use super::*;
use crate::storage::fixtures::*;
use crate::storage::key_of;
use crate::testing::{merged, time};

fn run(key: Key, pod: Option<Value>, claim: Option<Value>, gone: &[&str]) -> String {
    let templates = cache([spec(namespaced("t"), json!({"spec": {}}))]);
    let devices =
        ResourceClaims { pods: cache(pod), claims: cache(claim), templates, gates: FeatureGates::default() };
    let live = gone.iter().map(|&uid| (uid.into(), Lookup::Absent(Absent::assumed())));
    let plan = devices.plan(&ReconcileRequest::new(key, time(0)), live.collect()).unwrap();
    String::from_iter(plan.iter().map(|step| match step {
        Step::Create { body, .. } => format!("create {}", body["metadata"]["generateName"]),
        Step::SetPodStatus { claim, .. } => format!("announce {claim}"),
        Step::AwaitTemplate { .. } => "wait".into(),
        Step::Reserve { consumers, free, .. } => format!("{} left, free {free}", consumers.len()),
        Step::Delete(_) => "delete".into(),
    }))
}

fn allocated(consumers: &[&str]) -> Value {
    let consumers =
        Vec::from_iter(consumers.iter().map(|it| json!({"resource": "pods", "name": it, "uid": it})));
    let status = json!({"allocation": {}, "reservedFor": consumers});
    merged(namespaced("c"), json!({"metadata": {"finalizers": [FINALIZER]}, "status": status}))
}

#[test]
fn a_pod_gets_one_claim_for_each_entry() {
    let wants = |field: &str, name| {
        spec(pod("p", Some("a")), json!({"resourceClaims": [{"name": "gpu", field: name}]}))
    };
    let (new, direct) = (|| wants("resourceClaimTemplateName", "t"), || wants("resourceClaimName", "c"));
    let pod_with_status = |name| {
        merged(
            new(),
            json!({"status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}]}}),
        )
    };
    let made = || Some(annotated(owned(namespaced("c"), "p"), ENTRY, "gpu"));
    let cases = [
        (new(), None, "create \"p-gpu-\""),
        (deleted(new()), None, ""),
        (phase(new(), "Succeeded"), None, ""),
        (wants("resourceClaimTemplateName", "missing"), None, "wait"),
        (new(), made(), "announce c"),
        (pod_with_status(Some("c")), made(), ""),
        (pod_with_status(Some("c")), Some(namespaced("c")), "create \"p-gpu-\""),
        (pod_with_status(None), None, ""),
        (direct(), None, ""),
        (direct(), Some(allocated(&["q"])), "2 left, free false"),
        (direct(), Some(allocated(&["p"])), ""),
        (spec(direct(), json!({"nodeName": null})), Some(allocated(&[])), ""),
    ];
    for (index, (pod, claim, expected)) in cases.into_iter().enumerate() {
        assert_eq!(run(key_of::<Pod>(&"shop".into(), "p"), Some(pod), claim, &[]), expected, "{index}");
    }
}

#[test]
fn a_claim_gives_up_its_devices_with_its_last_pod() {
    let (running, ended) = (|| Some(pod("p", Some("a"))), || Some(phase(pod("p", Some("a")), "Failed")));
    let cases: [(_, _, &[_], _); _] = [
        (running(), allocated(&["p"]), &[], ""),
        (running().map(deleted), allocated(&["p"]), &[], ""),
        (None, allocated(&["p"]), &[], ""),
        (None, allocated(&["p"]), &["p"], "0 left, free true"),
        (ended(), allocated(&["p", "q"]), &[], "1 left, free false"),
        (Some(deleted(pod("p", None))), allocated(&["p"]), &[], "0 left, free true"),
        (None, allocated(&[]), &[], ""),
        (None, deleted(allocated(&[])), &[], "0 left, free true"),
        (running(), owned(namespaced("c"), "p"), &[], ""),
        (ended(), owned(namespaced("c"), "p"), &[], "delete"),
    ];
    for (index, (pod, claim, gone, expected)) in cases.into_iter().enumerate() {
        assert_eq!(
            run(key_of::<ResourceClaim>(&"shop".into(), "c"), pod, Some(claim), gone),
            expected,
            "{index}"
        );
    }
}

#[test]
fn long_names_are_cut_in_proportion() {
    assert_eq!(
        name_prefix(&"p".repeat(84), &"e".repeat(28)),
        format!("{}-{}", "p".repeat(42), "e".repeat(14))
    );
}

#[test]
fn from_1_35_a_new_claim_does_not_block_its_pods_deletion() {
    let pod =
        spec(namespaced("p"), json!({"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "t"}]}));
    let (gates, templates) = (FeatureGates::default(), cache([spec(namespaced("t"), json!({"spec": {}}))]));
    let devices = ResourceClaims { pods: cache([pod]), claims: Cache::default(), templates, gates };
    for (minor, expected) in [(34, json!(true)), (35, Value::Null)] {
        let steps = devices.plan_pod(&devices.pods.all()[0], gates.at(KubernetesVersion::v1(minor)));
        let [Step::Create { body, .. }] = &steps[..] else { panic!("{steps:?}") };
        assert_eq!(body["metadata"]["ownerReferences"][0]["blockOwnerDeletion"], expected);
    }
}
