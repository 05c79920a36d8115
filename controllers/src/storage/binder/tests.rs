use serde_json::{Value, json};
use shoal_actors::{Kind, LiveList};

use super::*;
use crate::storage::Recycler;
use crate::storage::fixtures::*;
use crate::testing::{merged, object, time};

fn binder(claims: &[Value], volumes: &[Value], classes: &[Value]) -> Binder {
    let (claims, volumes, classes) =
        (cache(claims.to_vec()), cache(volumes.to_vec()), cache(classes.to_vec()));
    Binder { claims, volumes, classes, ..Binder::default() }
}

fn summary(plan: &Plan) -> String {
    let reason = |why: &Option<Event>| why.as_ref().map(|it| format!(" {}", it.reason())).unwrap_or_default();
    let steps = plan.steps.iter().map(|step| match step {
        Step::Bind(claim, volume) => format!("{}={}", claim.meta.name, volume.meta.name),
        Step::MarkBound(..) => "claim Bound".into(),
        Step::MarkClaim(_, phase, why) => format!("claim {phase:?}{}", reason(why)),
        Step::SetClass(_, class) => format!("class {}", class.meta.name),
        Step::SetProvisioner(_, name) => format!("ask {name}"),
        Step::MigrateClaim(_, driver) => format!("migrate {driver:?}"),
        Step::MigrateVolume(_, driver, remove_finalizer) => format!("migrate {driver:?} {remove_finalizer}"),
        Step::MarkVolume(_, phase, why) => format!("{phase:?}{}", reason(why)),
        Step::MarkLost(..) => "claim Lost ClaimLost".into(),
        Step::Release(..) | Step::ReleaseSurplus(_) => "Released".into(),
        Step::Unbind(_) => "unbind".into(),
    });
    Vec::from_iter(steps.chain(plan.events.unsent.iter().map(|(_, it)| it.reason().into()))).join(", ")
}

fn run(binder: &Binder, key: Key, live: LiveRead) -> String {
    summary(&binder.plan(&ReconcileRequest::new(key, time(0)), live).unwrap())
}

fn lookup<K: Kind>(found: Option<Value>) -> Lookup<Arc<Object<K>>> {
    found.map_or(Lookup::Absent(Absent::assumed()), |json| Lookup::Found(object(json)))
}

fn kept(volume: Value, claim: &str, uid: &str) -> Value {
    spec(volume, json!({"claimRef": {"namespace": "shop", "name": claim, "uid": uid}}))
}

fn class(name: &str, provisioner: &str) -> Value {
    json!({"metadata": {"name": name}, "provisioner": provisioner})
}

#[test]
fn a_claim_gets_the_best_volume_that_fits() {
    let (c, v) = (|| claim("c", "2Gi"), || volume("v", "2Gi"));
    let big = || volume("big", "9Gi");
    let asks = |claim| spec(claim, json!({"volumeName": "v"}));
    let cases = [
        (vec![c()], vec![big(), volume("small", "1Gi"), v()], "c=v"),
        (
            vec![c()],
            vec![big(), spec(v(), json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}))],
            "c=big",
        ),
        (vec![c()], vec![spec(v(), json!({"accessModes": ["ReadOnlyMany"]}))], "FailedBinding"),
        (vec![c()], vec![spec(v(), json!({"volumeMode": "Block"}))], "FailedBinding"),
        (vec![c()], vec![spec(v(), json!({"storageClassName": "gold"}))], "FailedBinding"),
        (vec![c()], vec![spec(v(), json!({"volumeAttributesClassName": "gold"}))], "FailedBinding"),
        (vec![c()], vec![deleted(v()), phase(big(), "Pending")], "FailedBinding"),
        (vec![spec(c(), json!({"selector": {"matchLabels": {"a": "b"}}}))], vec![v()], "FailedBinding"),
        (vec![c(), claim("d", "1Gi"), claim("e", "1Gi")], vec![v(), big()], "c=v, d=big, FailedBinding"),
        // Volumes that are kept for a claim.
        (vec![c()], vec![v(), spec(kept(big(), "c", ""), json!({"storageClassName": "gold"}))], "c=big"),
        (vec![c()], vec![kept(big(), "c", ""), kept(v(), "c", "c")], "c=v"),
        (vec![c()], vec![kept(v(), "c", "earlier"), kept(big(), "d", "")], "FailedBinding"),
        // Claims that ask for a volume.
        (vec![claim("a", "1Gi"), asks(c())], vec![v(), big()], "c=v, a=big"),
        (vec![asks(c()), asks(claim("d", "1Gi"))], vec![v()], "c=v"),
        (vec![asks(c())], vec![big()], ""),
        (vec![asks(c())], vec![volume("v", "1Gi")], "VolumeMismatch"),
        (vec![asks(c())], vec![kept(v(), "c", "earlier")], "FailedBinding"),
        (vec![asks(c())], vec![kept(volume("v", "1Gi"), "c", "")], "c=v"),
    ];
    for (claims, volumes, expected) in cases {
        let found = run(&binder(&claims, &volumes, &[]), class_key(""), LiveRead::Unread);
        assert_eq!(found, expected, "{}", json!([claims, volumes]));
    }
}

#[test]
fn a_claim_without_a_volume_goes_to_its_provisioner() {
    let gold = |object| spec(object, json!({"storageClassName": "gold"}));
    let c = || gold(claim("c", "1Gi"));
    let (csi, free) = (|| class("gold", "x.io"), || gold(volume("v", "1Gi")));
    let late = || merged(csi(), json!({"volumeBindingMode": "WaitForFirstConsumer"}));
    let cases = [
        (c(), None, csi(), "ask x.io, ExternalProvisioning"),
        (annotated(c(), PROVISIONER[0], "x.io"), None, csi(), "ExternalProvisioning"),
        (c(), Some(free()), csi(), "c=v"),
        (c(), None, class("other", "x.io"), "ProvisioningFailed"),
        (c(), None, class("gold", "kubernetes.io/no-provisioner"), "ProvisioningFailed"),
        (c(), None, class("gold", "kubernetes.io/aws-ebs"), "ask ebs.csi.aws.com, ExternalProvisioning"),
        (
            annotated(c(), PROVISIONER[1], "kubernetes.io/aws-ebs"),
            None,
            csi(),
            "migrate Some(\"ebs.csi.aws.com\")",
        ),
        (c(), Some(free()), late(), "WaitForFirstConsumer"),
        (c(), Some(kept(free(), "c", "c")), late(), "c=v"),
        (
            annotated(c(), "volume.kubernetes.io/selected-node", "a"),
            Some(free()),
            late(),
            "ask x.io, ExternalProvisioning",
        ),
    ];
    for (claim, volume, class, expected) in cases {
        let about = json!([claim, volume, class]);
        let binder = binder(&[claim], volume.as_slice(), &[class]);
        assert_eq!(run(&binder, class_key("gold"), LiveRead::Unread), expected, "{about}");
    }

    let mut off = binder(&[c()], &[], &[csi()]);
    off.settings.dynamic_provisioning = false;
    assert_eq!(run(&off, class_key("gold"), LiveRead::Unread), "");

    let waiting = Binder { pods: cache([pod("p", None)]), ..binder(&[c()], &[], &[late()]) };
    let first = waiting.plan_class("gold", None);
    assert_eq!(summary(&first), "WaitForPodScheduled");
    assert_eq!(summary(&waiting.plan_class("gold", Some(&first.events))), "");
}

#[test]
fn a_claim_that_names_no_class_gets_the_newest_default() {
    let default = |name, age| {
        let class = annotated(class(name, "x.io"), "storageclass.kubernetes.io/is-default-class", "true");
        merged(class, json!({"metadata": {"creationTimestamp": time(age)}}))
    };
    let classes = [default("a", 0), default("b", 1), default("c", 1), class("d", "x.io")];
    for (name, expected) in [(json!(null), "class b"), (json!(""), "FailedBinding")] {
        let claim = spec(claim("c", "1Gi"), json!({"storageClassName": name}));
        assert_eq!(run(&binder(&[claim], &[], &classes), class_key(""), LiveRead::Unread), expected);
    }
}

#[test]
fn a_claim_is_lost_only_on_a_live_read() {
    let live = |volume: Option<Value>| LiveRead::Volume(object(bound_claim()), lookup(volume));
    let stolen = || kept(bound_volume(), "d", "d");
    let cases = [
        (bound_claim(), Some(bound_volume()), LiveRead::Unread, ""),
        (phase(bound_claim(), "Pending"), Some(bound_volume()), LiveRead::Unread, "claim Bound"),
        (phase(bound_claim(), "Lost"), Some(volume("v", "1Gi")), LiveRead::Unread, "c=v"),
        (bound_claim(), None, LiveRead::Unread, ""),
        (bound_claim(), None, live(Some(bound_volume())), ""),
        (bound_claim(), None, live(None), "claim Lost ClaimLost"),
        (bound_claim(), Some(stolen()), LiveRead::Unread, ""),
        (bound_claim(), Some(stolen()), live(Some(stolen())), "claim Lost ClaimMisbound"),
    ];
    for (index, (claim, volume, live, expected)) in cases.into_iter().enumerate() {
        let key = key_of::<PersistentVolumeClaim>(&"shop".into(), "c");
        assert_eq!(run(&binder(&[claim], volume.as_slice(), &[]), key, live), expected, "{index}");
    }
}

#[test]
fn a_volume_is_released_only_on_a_live_read() {
    let live = |claim: Option<Value>| LiveRead::Claim(object(bound_volume()), lookup(claim));
    let same_name_claim = || merged(bound_claim(), json!({"metadata": {"uid": "later"}}));
    let elsewhere = || Some(spec(bound_claim(), json!({"volumeName": "w"})));
    let policy = |volume, policy| spec(volume, json!({"persistentVolumeReclaimPolicy": policy}));
    let released = |name| policy(phase(bound_volume(), "Released"), name);
    let made_by = |volume, name| annotated(volume, PROVISIONED_BY, name);
    let nfs = |volume| spec(volume, json!({"csi": null, "nfs": {}}));
    let held = |volume| merged(volume, json!({"metadata": {"finalizers": [IN_TREE_FINALIZER]}}));
    let cases = [
        (phase(volume("v", "1"), "Pending"), None, LiveRead::Unread, "Available"),
        (kept(bound_volume(), "c", ""), None, LiveRead::Unread, "Available"),
        (bound_volume(), Some(bound_claim()), LiveRead::Unread, ""),
        (phase(bound_volume(), "Released"), Some(bound_claim()), LiveRead::Unread, "Bound"),
        (bound_volume(), None, LiveRead::Unread, ""),
        (bound_volume(), Some(same_name_claim()), LiveRead::Unread, ""),
        (bound_volume(), Some(same_name_claim()), live(Some(bound_claim())), ""),
        (bound_volume(), Some(same_name_claim()), live(None), "Released"),
        (spec(bound_volume(), json!({"claimRef": {"namespace": null}})), None, LiveRead::Unread, ""),
        (bound_volume(), None, live(None), "Released"),
        (merged(bound_volume(), json!({"metadata": {"resourceVersion": "2"}})), None, live(None), ""),
        (bound_volume(), elsewhere(), LiveRead::Unread, "unbind"),
        (made_by(policy(bound_volume(), "Delete"), "x.io"), elsewhere(), LiveRead::Unread, "Released"),
        (released("Retain"), None, LiveRead::Unread, ""),
        (released("Delete"), None, LiveRead::Unread, ""),
        (made_by(nfs(released("Delete")), "x.io/nfs"), None, LiveRead::Unread, ""),
        (nfs(released("Delete")), None, LiveRead::Unread, "Failed VolumeFailedDelete"),
        (released("Recycle"), None, LiveRead::Unread, "Failed VolumeFailedRecycle"),
        (nfs(released("Recycle")), None, LiveRead::Unread, ""),
        (phase(nfs(released("Recycle")), "Failed"), None, LiveRead::Unread, ""),
        (
            held(made_by(released("Delete"), "kubernetes.io/aws-ebs")),
            None,
            LiveRead::Unread,
            "migrate Some(\"ebs.csi.aws.com\") true",
        ),
        (
            spec(bound_volume(), json!({"volumeMode": "Block"})),
            Some(claim("c", "1")),
            LiveRead::Unread,
            "VolumeMismatch, VolumeMismatch",
        ),
    ];
    for (index, (volume, claim, live, expected)) in cases.into_iter().enumerate() {
        let key = key_of::<PersistentVolume>(&Namespace::default(), "v");
        assert_eq!(run(&binder(claim.as_slice(), &[volume], &[]), key, live), expected, "{index}");
    }
}

#[test]
fn a_claim_takes_its_size_only_as_it_becomes_bound() {
    let grown = || spec(bound_volume(), json!({"capacity": {"storage": "3Gi"}}));
    let cases = [
        ("Pending", grown(), "3Gi"),
        ("Pending", annotated(grown(), crate::storage::PRE_RESIZE_CAPACITY, "2Gi"), "2Gi"),
        ("Bound", grown(), "1Gi"),
    ];
    for (was, volume, expected) in cases {
        let mut status = bound_claim()["status"].take();
        execute::bound_status(&mut status, &object(phase(bound_claim(), was)), &object(volume));
        assert_eq!(status["capacity"]["storage"], expected);
    }
}

fn recyclable() -> Value {
    let nfs = json!({"csi": null, "nfs": {"server": "s", "path": "/p"}, "persistentVolumeReclaimPolicy": "Recycle"});
    phase(spec(bound_volume(), nfs), "Released")
}

fn recycler_pod(uid: &str, state: &str) -> Value {
    phase(json!({"metadata": {"namespace": "default", "name": "recycler-for-v", "uid": uid}}), state)
}

fn recycling(binder: &Binder, memory: recycle::RecycleState, facts: Option<recycle::Facts>) -> &'static str {
    summary_of_recycling(binder.plan_recycling(&recycle_request().remembering(memory), facts))
}

fn recycle_request() -> ReconcileRequest {
    ReconcileRequest::new(recycle::key("v"), time(0))
}

fn summary_of_recycling(plan: recycle::Plan) -> &'static str {
    match plan.step {
        Some(recycle::Step::Start { .. }) => "start",
        Some(recycle::Step::DeletePod(_)) => "discard",
        Some(recycle::Step::Finish(..)) => "finish",
        Some(recycle::Step::Fail(..)) => "fail",
        None if plan.unconfirmed => "read",
        None if !plan.events.unsent.is_empty() => "tell",
        None => "",
    }
}

#[test]
fn a_volume_is_emptied_only_on_live_evidence_that_nothing_uses_it() {
    let made = |object, at| merged(object, json!({"metadata": {"creationTimestamp": time(at)}}));
    let same_name_claim = || Some(made(merged(claim("c", "1"), json!({"metadata": {"uid": "later"}})), 5));
    let user = |at| Some(made(pod("p", Some("a")), at));
    let cases = [
        // The cached claim and pod, and the live ones if they were read.
        ((None, None), None, "read"),
        ((None, None), Some((None, None)), "start"),
        ((None, None), Some((Some(bound_claim()), None)), "read"),
        ((None, None), Some((None, user(0))), "read"),
        ((None, None), Some((None, user(0).map(|it| phase(it, "Succeeded")))), "start"),
        ((Some(bound_claim()), None), None, ""),
        ((None, user(0)), None, "tell"),
        ((same_name_claim(), user(0)), None, "tell"),
        ((same_name_claim(), user(5)), Some((None, user(5))), "start"),
        ((None, Some(recycler_pod("forged", "Succeeded"))), None, "discard"),
        ((None, Some(deleted(recycler_pod("earlier", "Running")))), None, ""),
    ];
    for (index, ((claim, pod), live, expected)) in cases.into_iter().enumerate() {
        let binder = Binder { pods: cache(pod), ..binder(claim.as_slice(), &[recyclable()], &[]) };
        let facts = live.map(|(claim, pod): (_, Option<Value>)| recycle::Facts {
            volume: object(recyclable()),
            claim: lookup(claim),
            pods: LiveList::assumed(pod.map(object)),
        });
        assert_eq!(recycling(&binder, recycle::RecycleState::default(), facts), expected, "{index}");
    }
}

#[test]
fn only_the_success_of_our_own_recycler_pod_frees_a_volume() {
    let retained = spec(recyclable(), json!({"persistentVolumeReclaimPolicy": "Retain"}));
    let cases = [
        (recyclable(), recycler_pod("ours", "Running"), ""),
        (recyclable(), recycler_pod("ours", "Succeeded"), "finish"),
        (recyclable(), deleted(recycler_pod("ours", "Succeeded")), ""),
        (recyclable(), recycler_pod("ours", "Failed"), "fail"),
        (recyclable(), recycler_pod("forged", "Succeeded"), "discard"),
        (kept(recyclable(), "d", "d"), recycler_pod("ours", "Succeeded"), "discard"),
        (retained, recycler_pod("ours", "Running"), "discard"),
    ];
    for (index, (volume, pod, expected)) in cases.into_iter().enumerate() {
        let started =
            recycle::RecyclerPod::new(&object::<Pod>(recycler_pod("ours", "Pending")).meta, "c".into());
        let moved = recycle_request().sharing(&started, std::time::Duration::ZERO);
        let memory = recycle::RecycleState { started: Some(started), ..recycle::RecycleState::default() };
        let binder = Binder { pods: cache([pod]), ..binder(&[], &[volume], &[]) };
        assert_eq!(recycling(&binder, memory, None), expected, "{index}");
        assert_eq!(
            summary_of_recycling(binder.plan_recycling(&moved, None)),
            expected,
            "{index}, after a move"
        );
    }
    for (retry_at, expected) in [(1, ""), (0, "read")] {
        let memory =
            recycle::RecycleState { retry_at: Some(time(retry_at)), ..recycle::RecycleState::default() };
        assert_eq!(recycling(&binder(&[], &[recyclable()], &[]), memory, None), expected);
    }
}

#[test]
fn a_recycler_pod_that_the_key_does_not_remember_stops_when_its_volume_is_taken_back() {
    let made = Binder::default().recycler_pod(&object(recyclable())).unwrap();
    let retained = spec(recyclable(), json!({"persistentVolumeReclaimPolicy": "Retain"}));
    for (pod, expected) in
        [(made.clone(), "discard"), (deleted(made), ""), (recycler_pod("a user's", "Running"), "")]
    {
        let binder = Binder { pods: cache([pod]), ..binder(&[], std::slice::from_ref(&retained), &[]) };
        assert_eq!(recycling(&binder, recycle::RecycleState::default(), None), expected);
    }
}

#[test]
fn a_recycler_pod_mounts_the_volume_on_a_node_that_has_it() {
    let named_a = json!({"key": "metadata.name", "operator": "In", "values": ["a"]});
    let nodes = json!({"nodeSelectorTerms": [{"matchFields": [named_a]}]});
    let local = json!({
        "nfs": null, "hostPath": {"path": "/d"}, "capacity": {"storage": "3500Mi"},
        "nodeAffinity": {"required": nodes},
    });
    let pod = Binder::default().recycler_pod(&object(spec(recyclable(), local))).unwrap();
    assert_eq!(pod["spec"]["volumes"], json!([{"name": "vol", "hostPath": {"path": "/d"}}]));
    assert_eq!(
        pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"],
        nodes
    );
    assert_eq!(pod["spec"]["activeDeadlineSeconds"], 90);

    for text in ["", "[", "spec: {containers: []}", "kind: Secret", "spec: {containers: [], volumes: [1]}"] {
        assert!(Recycler::new(1, 1).with_template(text).is_err(), "{text}");
    }
}
