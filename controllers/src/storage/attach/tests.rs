use serde_json::{Value, json};
use shoal_actors::{Absent, Change, Key, LiveList, Lookup};

use super::objects::attachment_name;
use super::*;
use crate::storage::fixtures::*;
use crate::storage::named;
use crate::testing::{merged, object, time};
use crate::views::node::CONTROLLER_ATTACHES;
use crate::views::pod::ON_NODE;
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
fn controller(a: &str, attachment: Option<Value>, pods: &[&str]) -> AttachDetach {
    AttachDetach {
        pods: cache(pods.iter().map(|node| pod(node, Some(node)))),
        claims: cache([bound_claim()]),
        volumes: cache([bound_volume()]),
        nodes: cache((a != "gone").then(|| node("a", a)).into_iter().chain([node("b", "")])),
        attachments: cache(attachment),
        drivers: Cache::default(),
        deleted_nodes: DeletedNodes::default(),
        unwanted: FirstSeen::default(),
        force_on_timeout: true,
    }
}

fn summary(plan: &Plan) -> String {
    let steps = plan.steps.iter().map(|step| match step {
        Step::Attach { node, .. } => format!("attach {node}"),
        Step::MarkAttached { node, .. } => format!("report {}", node.meta.name),
        Step::MarkDetached(_) => "unreport".into(),
        Step::Detach { from, forced } => {
            let (unreport, delete) = match from {
                Detach::Node { reported_by, attachment } => (reported_by.is_some(), attachment.is_some()),
                Detach::DeletedNode { .. } => (false, true),
            };
            let parts = [(forced.is_some(), "force"), (unreport, "unreport"), (delete, "delete")];
            Vec::from_iter(parts.into_iter().filter_map(|(applies, part)| applies.then_some(part))).join(" ")
        }
    });
    let reads = plan.unconfirmed.iter().map(|(node, _)| format!("read {node}"));
    let told = plan.events.unsent.iter().map(|(pod, _)| format!("tell {}", pod.name));
    Vec::from_iter(steps.chain(reads).chain(told)).join(", ")
}

fn plan_of(attacher: &AttachDetach, request: &ReconcileRequest, live: LiveNodes) -> Plan {
    attacher.plan(request, live).unwrap().unwrap().1
}

fn request(seconds: i64) -> ReconcileRequest {
    ReconcileRequest::new(watch::key(disk()), time(seconds))
}

/// Plans as a reconcile does whose live reads agree with the caches.
fn confirmed_plan(attacher: &AttachDetach, request: &ReconcileRequest) -> Plan {
    let asked = plan_of(attacher, request, LiveNodes::new()).unconfirmed;
    let live = asked.into_iter().map(|(name, forced)| {
        let node = named(&attacher.nodes, &name).map_or(Lookup::Absent(Absent::assumed()), Lookup::Found);
        let pods = forced.then(|| LiveList::assumed(attacher.pods.find(&ON_NODE, &name)));
        (name, LiveNode { node, pods })
    });
    plan_of(attacher, request, live.collect())
}

/// The plan of a replica that has watched the objects for that many seconds, and has only now got the key.
fn plan_after(attacher: &AttachDetach, key: &Key, seconds: u32) -> Plan {
    attacher.note_unwanted(&Disk::parse(&key.name).unwrap(), "a");
    attacher.unwanted.simulate(Duration::ZERO, Duration::from_secs(seconds.into()));
    confirmed_plan(attacher, &ReconcileRequest::new(key.clone(), time(seconds.into())))
}

fn see_deleted(attacher: &AttachDetach, node: Value) {
    attacher.deleted_nodes.note(&Change::new(Some(&*object(node)), None));
}

fn run(attacher: &AttachDetach) -> String {
    summary(&plan_of(attacher, &request(0), LiveNodes::new()))
}

#[test]
fn attachments_are_named_by_the_hash_of_handle_driver_and_node() {
    let name = attachment_name(&Disk::parse("kubernetes.io/csi/b^a").unwrap(), "c").unwrap();
    assert_eq!(name, "csi-ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

#[test]
fn an_exclusive_disk_moves_one_safe_step_at_a_time() {
    let (pending, done) = (|| Some(attachment("a", false)), || Some(attachment("a", true)));
    let refused = pending().map(|it| merged(it, json!({"status": {"attachError": {"message": "full"}}})));
    let foreign = done().map(|it| merged(it, json!({"metadata": {"name": "theirs"}})));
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
        ("reported mounted down out", done(), &["b"], "read a, tell b"),
        ("reported", done(), &["b"], "unreport delete, tell b"),
        ("", pending(), &["b"], "read a, tell b"),
        ("gone", pending(), &["b"], "read a, tell b"),
        ("gone", done(), &["b"], "tell b"),
        ("", done().map(deleted), &["b"], "tell b"),
        ("", foreign, &["b"], "tell b"),
        ("", None, &["b"], "attach b"),
    ];
    for (a, attachment, pods, expected) in cases {
        assert_eq!(run(&controller(a, attachment.clone(), pods)), expected, "{a} {attachment:?} {pods:?}");
    }
}

#[test]
fn a_live_read_of_the_node_decides_a_detach() {
    for (state, expected) in [(None, "delete"), (Some(""), "delete"), (Some("mounted"), "")] {
        let found = state.map(|state| Lookup::Found(object(node("a", state))));
        let node = found.unwrap_or(Lookup::Absent(Absent::assumed()));
        let live = LiveNodes::from([("a".into(), LiveNode { node, pods: None })]);
        let plan = plan_of(&controller("gone", Some(attachment("a", false)), &[]), &request(0), live);
        assert_eq!(summary(&plan), expected, "{state:?}");
    }
}

#[test]
fn a_detach_is_forced_only_if_a_live_list_has_no_pod_that_needs_the_disk() {
    const STATE: &str = "reported mounted down out";
    let unseen = || pod("unseen", Some("a"));
    let cases = [
        (None, "read a"),
        (Some(unseen()), "read a"),
        (Some(phase(unseen(), "Failed")), "force unreport delete"),
        (Some(merged(unseen(), json!({"metadata": {"namespace": "other"}}))), "force unreport delete"),
    ];
    for (listed, expected) in cases {
        let pods = listed.clone().map(|pod| LiveList::assumed([object(pod)]));
        let live =
            LiveNodes::from([("a".into(), LiveNode { node: Lookup::Found(object(node("a", STATE))), pods })]);
        let plan = plan_of(&controller(STATE, Some(attachment("a", true)), &[]), &request(0), live);
        assert_eq!(
            (summary(&plan).as_str(), plan.due.is_some()),
            (expected, expected == "read a"),
            "{listed:?}"
        );
    }
}

#[test]
fn a_deleted_node_keeps_what_it_may_have_mounted() {
    let cases = [
        // What it last showed, whether a timeout may force a detach, and the seconds since its pod went.
        (Some("reported mounted"), true, 359, ""),
        (Some("reported mounted"), true, 360, "force delete"),
        (Some("reported mounted"), false, 9999, ""),
        (Some("reported mounted out"), false, 0, "force delete"),
        (Some("reported"), false, 0, "delete"),
        (Some(""), false, 9999, ""),
        (None, true, 359, ""),
        (None, true, 360, "force delete"),
        (None, false, 9999, ""),
    ];
    for (last, force_on_timeout, seconds, expected) in cases {
        let attacher =
            AttachDetach { force_on_timeout, ..controller("gone", Some(attachment("a", true)), &[]) };
        last.into_iter().for_each(|state| see_deleted(&attacher, node("a", state)));
        let plan = plan_after(&attacher, &watch::key(disk()), seconds);
        assert_eq!(summary(&plan), expected, "{last:?} {force_on_timeout} {seconds}");
    }
}

#[test]
fn a_deleted_node_keeps_a_device_that_has_no_attachment() {
    const LUN: &str = "kubernetes.io/iscsi/p:q:0";
    let key = watch::key(Disk::parse(LUN).unwrap());
    let cases = [(true, 359, "tell b"), (true, 360, "report b"), (false, 9999, "tell b")];
    for (force_on_timeout, seconds, expected) in cases {
        let volume = spec(bound_volume(), json!({"csi": null, "iscsi": {"targetPortal": "p", "iqn": "q"}}));
        let attacher =
            AttachDetach { volumes: cache([volume]), force_on_timeout, ..controller("gone", None, &["b"]) };
        see_deleted(&attacher, merged(node("a", ""), json!({"status": {"volumesInUse": [LUN]}})));
        assert_eq!(summary(&plan_after(&attacher, &key, seconds)), expected, "{force_on_timeout} {seconds}");

        attacher.deleted_nodes.note(&Change::new(None, Some(&*object(node("a", "")))));
        assert_eq!(summary(&plan_after(&attacher, &key, 0)), "report b");
    }
}

#[test]
fn a_terminating_pod_needs_its_disk_only_while_a_container_runs() {
    let cases = [
        ("reported down", "containerStatuses", json!([]), "unreport delete"),
        ("reported mounted down", "containerStatuses", json!([]), ""),
        ("reported", "containerStatuses", json!([{"state": {"waiting": {}}}]), "unreport delete"),
        ("reported", "containerStatuses", json!([{"state": {"terminated": {}}}]), "unreport delete"),
        (
            "reported",
            "containerStatuses",
            json!([{"state": {"waiting": {}}}, {"state": {"running": {}}}]),
            "",
        ),
        ("reported", "containerStatuses", json!([{"state": {}}]), ""),
        ("reported", "initContainerStatuses", json!([{"state": {"running": {}}}]), ""),
        ("reported", "ephemeralContainerStatuses", json!([{"state": {"running": {}}}]), ""),
    ];
    for (state, field, statuses, expected) in cases {
        let pods = cache([merged(deleted(pod("a", Some("a"))), json!({"status": {field: statuses}}))]);
        let attacher = AttachDetach { pods, ..controller(state, Some(attachment("a", true)), &[]) };
        assert_eq!(run(&attacher), expected, "{state} {field} {statuses}");
    }
}

#[test]
fn a_waiting_pod_gets_an_event_with_the_remedy() {
    let ours = attachment("a", true);
    let delete = format!("delete VolumeAttachment {}", attachment_name(&disk(), "a").unwrap());
    let cases = [
        ("reported mounted", ours.clone(), "can't be attached to another"),
        ("reported mounted down", ours.clone(), OUT_OF_SERVICE),
        ("gone", ours.clone(), &delete),
        ("", merged(ours, json!({"metadata": {"name": "theirs"}})), "delete VolumeAttachment theirs"),
    ];
    for (state, attachment, end) in cases {
        let plan = confirmed_plan(&controller(state, Some(attachment), &["b"]), &request(0));
        let message = plan.events.unsent[0].1.message();
        assert!(message.ends_with(end), "{message}");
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
        let controller = controller(&format!("reported mounted {state}"), Some(attachment("a", true)), &[]);
        let attacher = AttachDetach { force_on_timeout, ..controller };
        let plan = plan_after(&attacher, &watch::key(disk()), seconds);
        assert_eq!((summary(&plan).as_str(), plan.due), (expected, due), "{state} {seconds}");
    }
}

#[test]
fn the_six_minutes_leave_out_an_outage_and_any_time_before_the_disk_was_last_needed() {
    let on_a = |pods| controller("reported mounted down", Some(attachment("a", true)), pods);
    let (idle, key) = (on_a(&[]), watch::key(disk()));
    assert_eq!(plan_after(&idle, &key, 359).due, Some(time(360)));
    idle.unwanted.simulate(Duration::from_hours(1), Duration::ZERO);
    assert_eq!(plan_after(&idle, &key, 20).due, Some(time(120)));
    AttachDetach { unwanted: idle.unwanted.clone(), ..on_a(&["a"]) }.note_unwanted(&disk(), "a");
    assert_eq!(plan_after(&idle, &key, 200).due, Some(time(360)));
}

#[test]
fn volumes_drivers_and_pods_decide_what_is_wanted() {
    let (idle, busy) =
        (|pods| controller("", None, pods), || controller("reported", Some(attachment("a", true)), &["a"]));
    let shared = spec(bound_volume(), json!({"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}));
    let driver = json!({"metadata": {"name": "x.io"}, "spec": {"attachRequired": false}});
    let on_a = || pod("a", Some("a"));
    let cases = [
        (AttachDetach { volumes: cache([shared]), ..idle(&["a", "b"]) }, "attach a, attach b"),
        (AttachDetach { drivers: cache([driver]), ..idle(&["a"]) }, ""),
        (AttachDetach { claims: cache([phase(bound_claim(), "Pending")]), ..idle(&["a"]) }, ""),
        (AttachDetach { pods: cache([deleted(on_a())]), ..idle(&[]) }, ""),
        (AttachDetach { pods: cache([phase(on_a(), "Failed")]), ..busy() }, "unreport delete"),
        (AttachDetach { claims: Cache::default(), ..busy() }, ""),
        (AttachDetach { volumes: Cache::default(), ..busy() }, ""),
        (AttachDetach { volumes: Cache::default(), pods: Cache::default(), ..busy() }, "unreport delete"),
    ];
    for (index, (attacher, expected)) in cases.iter().enumerate() {
        assert_eq!(run(attacher), *expected, "{index}");
    }
}

#[test]
fn a_pod_may_name_a_disk_itself() {
    const GCE: &str = "csi/pd.csi.storage.gke.io^projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d";
    let cases = [
        (json!({"iscsi": {"targetPortal": "p", "iqn": "q"}}), "iscsi/p:q:0", "report a, report b"),
        (json!({"cinder": {"volumeID": "i"}}), "csi/cinder.csi.openstack.org^i", "attach a, tell b"),
        (json!({"gcePersistentDisk": {"pdName": "d"}}), GCE, "attach a, tell b"),
        (json!({"gcePersistentDisk": {"pdName": "d", "readOnly": true}}), GCE, "attach a, attach b"),
        (
            json!({"azureDisk": {"diskURI": "u", "kind": "Shared"}}),
            "csi/disk.csi.azure.com^u",
            "tell a, tell b",
        ),
    ];
    for (source, name, expected) in cases {
        let pods = cache(["a", "b"].map(|node| spec(pod(node, Some(node)), json!({"volumes": [source]}))));
        let request = ReconcileRequest::new(
            watch::key(Disk::parse(&format!("kubernetes.io/{name}")).unwrap()),
            time(0),
        );
        let plan = plan_of(&AttachDetach { pods, ..controller("", None, &[]) }, &request, LiveNodes::new());
        assert_eq!(summary(&plan), expected, "{source}");
    }
}

#[test]
fn an_unknown_taint_effect_or_claim_phase_detaches_nothing() {
    let mut attacher = controller("reported mounted down", Some(attachment("a", true)), &[]);
    let before = run(&attacher);
    let taints = json!([{"key": OUT_OF_SERVICE, "effect": "Novel"}]);
    attacher.nodes = cache([spec(node("a", "reported mounted down"), json!({"taints": taints}))]);
    assert_eq!(run(&attacher), before);

    let mut attacher = controller("reported", Some(attachment("a", true)), &["a"]);
    attacher.claims = cache([phase(bound_claim(), "Migrating")]);
    assert_eq!(run(&attacher), "");
}
