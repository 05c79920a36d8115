use serde_json::{Value, json};

use super::objects::attachment_name;
use super::*;
use crate::storage::fixtures::*;
use crate::testing::{object, time};
use crate::views::node::CONTROLLER_ATTACHES;
use crate::views::taint::OUT_OF_SERVICE;

const DISK: &str = "kubernetes.io/csi/x.io^v";

fn disk() -> Disk {
    Disk::parse(DISK).unwrap()
}

/// A node, from words: `reported`, `mounted`, `down`, `out` and `unmanaged`.
fn node(name: &str, state: &str) -> Value {
    let when = |word, value: Value| Vec::from_iter(state.split(' ').any(|it| it == word).then_some(value));
    let ready = json!({"type": "Ready", "status": if state.contains("down") { "Unknown" } else { "True" }});
    let node = json!({
        "metadata": {"name": name},
        "spec": {"taints": when("out", json!({"key": OUT_OF_SERVICE}))},
        "status": {
            "conditions": [ready],
            "volumesAttached": when("reported", json!({"name": DISK})),
            "volumesInUse": when("mounted", json!(DISK)),
        },
    });
    if state.contains("unmanaged") { node } else { annotated(node, CONTROLLER_ATTACHES, "true") }
}

fn attachment(node: &str, attached: bool) -> Value {
    json!({
        "metadata": {"name": attachment_name(&disk(), node)},
        "spec": {"nodeName": node, "source": {"persistentVolumeName": "v"}},
        "status": {"attached": attached},
    })
}

/// Node `a` in that state, an idle node `b`, and a pod on each of `pods`.
fn world(a: &str, attachment: Option<Value>, pods: &[&str]) -> Attacher {
    Attacher {
        pods: cache(pods.iter().map(|node| pod(node, Some(node)))),
        claims: cache([bound_claim()]),
        volumes: cache([bound_volume()]),
        nodes: cache((a != "gone").then(|| node("a", a)).into_iter().chain([node("b", "")])),
        attachments: cache(attachment),
        drivers: Cache::default(),
        force_on_timeout: true,
    }
}

fn summary(plan: &Plan) -> String {
    let steps = plan.steps.iter().map(|step| match step {
        Step::Attach { node, .. } => format!("attach {node}"),
        Step::Report { node, .. } => format!("report {}", node.meta.name),
        Step::Detach { reported_by, attachment, forced } => {
            let parts = [
                forced.map(|_| "force"),
                reported_by.as_ref().map(|_| "unreport"),
                attachment.as_ref().map(|_| "delete"),
            ];
            Vec::from_iter(parts.into_iter().flatten()).join(" ")
        }
    });
    let reads = plan.unconfirmed.iter().map(|node| format!("read {node}"));
    let told = plan.notices.fresh.iter().map(|(pod, _)| format!("tell {}", pod.name));
    Vec::from_iter(steps.chain(reads).chain(told)).join(", ")
}

fn plan_of(attacher: &Attacher, pass: &Pass, live: LiveNodes) -> Plan {
    attacher.plan(pass, live).unwrap().unwrap().1
}

fn pass(seconds: i64) -> Pass {
    Pass::new(watch::key(disk()), time(seconds))
}

fn run(attacher: &Attacher) -> String {
    summary(&plan_of(attacher, &pass(0), LiveNodes::new()))
}

#[test]
fn attachments_are_named_by_the_hash_of_handle_driver_and_node() {
    let name = attachment_name(&Disk::parse("kubernetes.io/csi/b^a").unwrap(), "c").unwrap();
    assert_eq!(name, "csi-ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

#[test]
fn an_exclusive_disk_moves_one_safe_step_at_a_time() {
    let (pending, done) = (|| Some(attachment("a", false)), || Some(attachment("a", true)));
    let refused = pending().map(|it| with(it, json!({"status": {"attachError": {"message": "full"}}})));
    let foreign = done().map(|it| with(it, json!({"metadata": {"name": "theirs"}})));
    let cases: [(_, _, &[_], _); _] = [
        ("", None, &["a"], "attach a"),
        ("", None, &["a", "b"], "attach a, tell b"),
        ("unmanaged", None, &["a"], ""),
        ("gone", None, &["a"], ""),
        ("", pending(), &["a"], ""),
        ("", refused, &["a"], "tell a"),
        ("", done(), &["a"], "report a"),
        ("reported mounted", done(), &["a"], ""),
        ("reported", pending(), &["a"], "unreport"),
        ("reported", None, &["a"], "unreport"),
        ("", done().map(deleted), &["a"], ""),
        // The pod is still there, so nothing moves the disk.
        ("reported mounted down out", done(), &["a", "b"], "tell b"),
        ("gone", done(), &["a", "b"], "tell b"),
        // The pod has moved.
        ("reported mounted", done(), &["b"], "tell b"),
        ("reported mounted down", done(), &["b"], "tell b"),
        ("reported mounted down out", done(), &["b"], "force unreport delete, tell b"),
        ("reported", done(), &["b"], "unreport delete, tell b"),
        ("", pending(), &["b"], "read a, tell b"),
        ("gone", done(), &["b"], "read a, tell b"),
        ("", done().map(deleted), &["b"], "tell b"),
        ("", foreign, &["b"], "tell b"),
        ("", None, &["b"], "attach b"),
    ];
    for (a, attachment, pods, expected) in cases {
        assert_eq!(run(&world(a, attachment.clone(), pods)), expected, "{a} {attachment:?} {pods:?}");
    }
}

#[test]
fn a_live_node_has_the_last_word_on_a_detach() {
    for (state, expected) in [(None, "delete"), (Some(""), "delete"), (Some("mounted"), "")] {
        let live = LiveNodes::from([("a".into(), state.map(|state| object(node("a", state))))]);
        let plan = plan_of(&world("gone", Some(attachment("a", true)), &[]), &pass(0), live);
        assert_eq!(summary(&plan), expected, "{state:?}");
    }
}

#[test]
fn only_a_node_that_is_down_loses_a_mounted_disk_after_six_minutes() {
    let cases = [
        ("down", true, 359, "", Some(time(360))),
        ("down", true, 360, "force unreport delete", None),
        ("down", false, 9999, "", None),
        ("", true, 9999, "", None),
    ];
    for (state, force_on_timeout, seconds, expected, due) in cases {
        let world = world(&format!("reported mounted {state}"), Some(attachment("a", true)), &[]);
        let attacher = Attacher { force_on_timeout, ..world };
        let unwanted_since = plan_of(&attacher, &pass(0), LiveNodes::new()).unwanted_since;
        let plan = plan_of(
            &attacher,
            &pass(seconds).remembering(Memory { said: None, unwanted_since }),
            LiveNodes::new(),
        );
        assert_eq!((summary(&plan).as_str(), plan.due), (expected, due), "{state} {seconds}");
    }
}

#[test]
fn volumes_drivers_and_pods_decide_what_is_wanted() {
    let (idle, busy) =
        (|pods| world("", None, pods), || world("reported", Some(attachment("a", true)), &["a"]));
    let shared = spec(bound_volume(), json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}));
    let driver = json!({"metadata": {"name": "x.io"}, "spec": {"attachRequired": false}});
    let on_a = || pod("a", Some("a"));
    let cases = [
        (Attacher { volumes: cache([shared]), ..idle(&["a", "b"]) }, "attach a, attach b"),
        (Attacher { drivers: cache([driver]), ..idle(&["a"]) }, ""),
        (Attacher { claims: cache([phase(bound_claim(), "Pending")]), ..idle(&["a"]) }, ""),
        (Attacher { pods: cache([deleted(on_a())]), ..idle(&[]) }, ""),
        (Attacher { pods: cache([deleted(on_a())]), ..busy() }, ""),
        (Attacher { pods: cache([phase(on_a(), "Failed")]), ..busy() }, "unreport delete"),
        (Attacher { claims: Cache::default(), ..busy() }, ""),
        (Attacher { volumes: Cache::default(), ..busy() }, ""),
        (Attacher { volumes: Cache::default(), pods: Cache::default(), ..busy() }, "unreport delete"),
    ];
    for (index, (attacher, expected)) in cases.iter().enumerate() {
        assert_eq!(run(attacher), *expected, "{index}");
    }
}

#[test]
fn a_pod_may_name_a_disk_itself() {
    let cases = [
        (json!({"iscsi": {"targetPortal": "p", "iqn": "q"}}), "kubernetes.io/iscsi/p:q:0", "report a"),
        (json!({"cinder": {"volumeID": "i"}}), "kubernetes.io/csi/cinder.csi.openstack.org^i", "tell a"),
    ];
    for (source, name, expected) in cases {
        let pods = cache([spec(pod("a", Some("a")), json!({"volumes": [source]}))]);
        let pass = Pass::new(watch::key(Disk::parse(name).unwrap()), time(0));
        assert_eq!(
            summary(&plan_of(&Attacher { pods, ..world("", None, &[]) }, &pass, LiveNodes::new())),
            expected
        );
    }
}
