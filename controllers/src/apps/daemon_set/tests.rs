use serde_json::{Value, json};

use super::placement::{GENERATION_ANNOTATION, GENERATION_LABEL, NodeFit};
use super::*;
use crate::apps::revision::tests::{child, pod_with, revision, workload};
use crate::apps::revision::{POD_LABEL, RevisionWrite};
use crate::testing::{merged, object, time};
use crate::views::taint::{NETWORK_UNAVAILABLE, NOT_READY, UNSCHEDULABLE};

fn set(spec: Value) -> Value {
    merged(workload(), json!({"metadata": {"annotations": {GENERATION_ANNOTATION: "2"}}, "spec": spec}))
}

fn rolling(unavailable: Value, surge: Value) -> Value {
    let bounds = json!({"maxUnavailable": unavailable, "maxSurge": surge});
    json!({"minReadySeconds": 10, "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": bounds}})
}

/// `NAME`, and then the effect of a taint, if any.
fn node(sketch: &str) -> Value {
    let mut words = sketch.split(' ');
    let name = words.next();
    json!({"metadata": {"name": name}, "spec": {"taints": Vec::from_iter(words.map(|it| json!({"key": "k", "effect": it})))}})
}

/// `NODE REVISION`, and then any of `unready`, `fresh`, `leaving`, `unbound`, `numbered` or a phase.
/// It is named after its node and its position, and earlier ones are older.
fn pod(position: usize, sketch: &str) -> Value {
    let words: Vec<_> = sketch.split(' ').collect();
    let own = json!({
        "metadata": {"labels": {POD_LABEL: words[1]}, "creationTimestamp": time(position as i64)},
        "spec": {"nodeName": words[0]},
    });
    pod_with(merged(child("DaemonSet", &format!("{}{position}", words[0])), own), &words[2..], |word| {
        match word {
            "numbered" => Some(json!({"metadata": {"labels": {GENERATION_LABEL: "2"}}})),
            "unbound" => Some(placement::pin(&json!({"spec": {"nodeName": null}}), &words[0].into())),
            _ => None,
        }
    })
}

fn controller(spec: Value, nodes: &[&str], pods: &[&str]) -> DaemonSets {
    DaemonSets {
        sets: Cache::from_iter([object(set(spec))]),
        pods: pods.iter().enumerate().map(|(at, it)| object(pod(at, it))).collect(),
        nodes: nodes.iter().map(|it| object(node(it))).collect(),
        revisions: [revision("old", 1, "old"), revision("new", 3, "new")].into_iter().map(object).collect(),
    }
}

fn work(controller: &DaemonSets, earlier: Option<PodPlan>) -> PodPlan {
    let request = ReconcileRequest::new(controller.sets.all()[0].meta.key(), time(100));
    let request = earlier.into_iter().fold(request, |request, it| request.remembering(it.failed_pod_backoff));
    match controller.plan(&request, ()).unwrap() {
        Some(Plan::Pods(work)) => *work,
        other => panic!("{other:?}"),
    }
}

fn summary(work: &PodPlan) -> String {
    let deletes =
        work.delete.iter().map(|(pod, _)| pod).chain(&work.replace).map(|pod| format!("-{}", pod.meta.name));
    let deletes = deletes.chain(work.on_missing_node.iter().map(|pod| format!("?{}", pod.meta.name)));
    let events = work.events.iter().map(|it| it.reason().to_owned());
    Vec::from_iter(work.create.iter().map(|node| format!("+{node}")).chain(deletes).chain(events)).join(" ")
}

fn check(spec: Value, nodes: &[&str], cases: &[(&[&str], &str)]) {
    for (pods, expected) in cases {
        assert_eq!(
            summary(&work(&controller(spec.clone(), nodes, pods), None)),
            *expected,
            "{pods:?} under {spec}"
        );
    }
}

#[test]
fn a_node_fits_by_labels_name_and_taints() {
    let cases = [
        (json!({"nodeSelector": {"disk": "ssd"}}), "k", "PreferNoSchedule", NodeFit::ShouldRun),
        (json!({"nodeSelector": {"disk": "hdd"}}), "k", "PreferNoSchedule", NodeFit::MustNotRun),
        (json!({"nodeName": "b"}), "k", "PreferNoSchedule", NodeFit::MustNotRun),
        (
            placement::pin(&json!({}), &"b".into())["spec"].take(),
            "k",
            "PreferNoSchedule",
            NodeFit::MustNotRun,
        ),
        (json!({}), "k", "NoSchedule", NodeFit::MayKeepRunning),
        (json!({}), "k", "NoExecute", NodeFit::MustNotRun),
        (json!({"tolerations": [{"operator": "Exists"}]}), "k", "NoExecute", NodeFit::ShouldRun),
        (json!({}), UNSCHEDULABLE, "NoSchedule", NodeFit::ShouldRun),
        (json!({}), NOT_READY, "NoExecute", NodeFit::ShouldRun),
        (json!({}), NOT_READY, "NoSchedule", NodeFit::MayKeepRunning),
        (json!({}), NETWORK_UNAVAILABLE, "NoSchedule", NodeFit::MayKeepRunning),
        (json!({"hostNetwork": true}), NETWORK_UNAVAILABLE, "NoSchedule", NodeFit::ShouldRun),
    ];
    for (spec, key, effect, expected) in cases {
        let taints = json!([{"key": key, "effect": effect}]);
        let node =
            object(json!({"metadata": {"name": "a", "labels": {"disk": "ssd"}}, "spec": {"taints": taints}}));
        assert_eq!(
            placement::fit(&serde_json::from_value(spec.clone()).unwrap(), &node),
            expected,
            "{spec} {taints}"
        );
    }
}

#[test]
fn a_node_triggers_only_when_its_fit_changes() {
    let sets = controller(json!({}), &[], &[]).sets;
    let triggers = |old: Option<Value>, new: Option<Value>| {
        let (old, new, mut keys) = (old.map(object::<Node>), new.map(object::<Node>), Vec::new());
        on_node(&sets, &Change::new(old.as_deref(), new.as_deref()), &mut keys);
        !keys.is_empty()
    };
    let changed = |patch| triggers(Some(node("a")), Some(merged(node("a"), patch)));
    let heartbeat = json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": time(5)}]);
    assert!(!changed(json!({"metadata": {"resourceVersion": "9"}, "status": {"conditions": heartbeat}})));
    assert!(!changed(json!({"metadata": {"labels": {"unrelated": "label"}}})));
    assert!(changed(node("a NoSchedule")));
    assert!(triggers(None, Some(node("a"))) && triggers(Some(node("a")), None));
}

#[test]
fn each_node_is_brought_to_one_pod() {
    check(
        json!({"updateStrategy": {"type": "OnDelete"}}),
        &["a", "b NoSchedule", "c NoExecute"],
        &[
            (&[], "+a"),
            (&["a old", "b old", "c old"], "-c2"),
            (&["a new unbound"], ""),
            (&["a new", "a new"], "-a1"),
            (&["a new unbound", "a new"], "-a0"),
            (&["a new leaving"], ""),
            (&["a new Failed leaving"], "+a"),
            (&["a new Failed"], "-a0 FailedDaemonPod"),
            (&["a new Succeeded"], "-a0 SucceededDaemonPod"),
            (&["a new", "gone new", "gone new unbound"], "?gone2"),
        ],
    );
}

#[test]
fn a_rollout_keeps_within_max_unavailable() {
    let nodes = ["a", "b", "c"];
    check(
        rolling(json!(1), json!(0)),
        &nodes,
        &[
            (&["a old", "b old", "c old"], "-a0"),
            (&["a new", "b old", "c old"], "-b1"),
            (&["a new fresh", "b old", "c old"], ""),
            (&["a old leaving", "b old", "c old"], ""),
            (&["b old", "c old"], "+a"),
            (&["a old", "b old unready", "c old unready"], "-b1 -c2"),
            (&["a old", "b old", "c old Failed"], "-c2 FailedDaemonPod"),
            (&["a old numbered", "b new", "c new"], ""),
            (&["a old", "b new", "c new", "gone new unready"], "-a0"),
        ],
    );
    check(rolling(json!("34%"), json!(0)), &nodes, &[(&["a old", "b old", "c old"], "-a0 -b1")]);
    check(rolling(json!(0), json!("0%")), &nodes, &[(&["a old", "b old", "c old"], "-a0")]);
    check(rolling(json!(i32::MAX), json!(0)), &nodes, &[(&["a old", "b old", "c old"], "-a0 -b1 -c2")]);
}

#[test]
fn a_surge_keeps_the_old_pod_until_the_new_one_is_available() {
    let spec = rolling(json!(0), json!(1));
    let waiting = work(&controller(spec.clone(), &["a"], &["a old", "a new fresh"]), None);
    assert_eq!(waiting.requeue, Some(time(105)), "no event tells when the new pod is available");
    check(
        spec.clone(),
        &["a", "b"],
        &[
            (&["a old", "b old"], "+a"),
            (&["a old", "b old", "a new fresh"], ""),
            (&["a old", "b old", "a new"], "-a0"),
            (&["a old leaving", "b old", "a new"], "+b"),
            (&["a old unready", "b old", "a new unready"], "-a0"),
            (&["a old", "b old unready"], "+a +b"),
            (&["a old", "b old", "a new Failed"], "-a2 FailedDaemonPod"),
            (&["a new leaving", "b new"], "+a"),
        ],
    );
    check(
        spec,
        &["a NoSchedule", "b"],
        &[
            (&["a old", "b new fresh"], ""),
            (&["a old", "b new"], "-a0"),
            (&["a old unready", "b new fresh"], "-a0"),
            (&["a new unready", "b new"], ""),
        ],
    );
}

#[test]
fn ended_pods_back_off_by_node_until_the_spec_changes() {
    for (spec, pod) in
        [(rolling(json!(1), json!(0)), "a new Succeeded"), (rolling(json!(0), json!(1)), "a new Failed")]
    {
        let first = work(&controller(spec.clone(), &["a"], &[pod]), None);
        let mut later = controller(spec.clone(), &["a", "b"], &[pod, "b new Failed"]);
        let second = work(&later, Some(first));
        assert_eq!(
            (summary(&second).as_str(), second.failed_pod_backoff.due),
            ("-b1 FailedDaemonPod", Some(time(101)))
        );
        later.sets = Cache::from_iter([object(merged(set(spec), json!({"metadata": {"generation": 3}})))]);
        assert_eq!(work(&later, Some(second)).delete.len(), 2);
    }
}

#[test]
fn status_counts_nodes_by_their_oldest_pod() {
    let pods = ["a old", "a new unready", "b new fresh", "d old"];
    let work = work(&controller(rolling(json!(0), json!(1)), &["a", "b", "c", "d NoSchedule"], &pods), None);
    let expected = json!({
        "observedGeneration": 2, "desiredNumberScheduled": 3, "currentNumberScheduled": 2, "numberReady": 2,
        "updatedNumberScheduled": 1, "numberAvailable": 1, "numberUnavailable": 2, "numberMisscheduled": 1,
    });
    assert_eq!((json!(work.status), work.requeue), (expected, Some(time(105))));
}

#[test]
fn revisions_go_once_no_pod_names_them() {
    let revision_writes = |pods: &[&str]| {
        let spec = merged(rolling(json!(1), json!(0)), json!({"revisionHistoryLimit": 0}));
        let mut controller = controller(spec, &["a"], pods);
        let twin = object(revision("twin", 2, "new"));
        controller.revisions = controller.revisions.all().into_iter().chain([twin]).collect();
        let work = work(&controller, None);
        let revision_writes = work.revision_writes.iter().map(|chore| match chore {
            RevisionWrite::Relabel(pod, hash) => format!("{}={hash}", pod.meta.name),
            RevisionWrite::Delete(it) | RevisionWrite::Renumber(it, _) => it.meta.name.to_string(),
        });
        (Vec::from_iter(revision_writes).join(" "), work.replace.len())
    };
    assert_eq!(revision_writes(&["a new"]), ("twin old".into(), 0));
    assert_eq!(revision_writes(&["a old"]), ("twin".into(), 1));
    assert_eq!(revision_writes(&["a twin"]), ("old a0=new".into(), 0));
}

#[test]
fn a_duplicate_revision_is_kept_for_a_minute() {
    for (made, deletions, requeue) in [(99, 0, Some(time(159))), (40, 1, None)] {
        let mut controller = controller(rolling(json!(1), json!(0)), &[], &[]);
        let copy = merged(revision("copy", 4, "new"), json!({"metadata": {"creationTimestamp": time(made)}}));
        controller.revisions = controller.revisions.all().into_iter().chain([object(copy)]).collect();
        let work = work(&controller, None);
        assert_eq!((work.revision_writes.len(), work.requeue), (deletions, requeue));
    }
}

#[test]
fn a_thousand_nodes_are_served_in_bursts() {
    let nodes: Vec<_> = (0..1000).map(|at| format!("n{at}-")).collect();
    let pods: Vec<_> = nodes.iter().map(|node| format!("{node} old")).collect();
    let [nodes, pods] = [&nodes, &pods].map(|all| Vec::from_iter(all.iter().map(String::as_str)));
    let work = |pods| work(&controller(rolling(json!("10%"), json!(0)), &nodes, pods), None);
    assert_eq!(work(&[]).create.len(), plan::BURST);
    let rollout = work(&pods[40..]);
    assert_eq!((rollout.create.len(), rollout.replace.len(), rollout.status.number_ready), (40, 60, 960));
}

#[test]
fn a_default_toleration_replaces_only_its_own_kind() {
    let own = json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"});
    let unlimited =
        json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute"});
    let limited = merged(unlimited.clone(), json!({"tolerationSeconds": 5}));
    let template = Template(json!({"spec": {"tolerations": [own, limited]}}));
    let pod = placement::pod(&object(json!({"metadata": {"name": "a"}})), &template, "hash");
    assert_eq!(pod["spec"]["tolerations"].as_array().unwrap()[..2], [own, unlimited]);
}

#[test]
fn an_unknown_operator_or_effect_takes_no_pod_off_its_node() {
    let node = |effect| {
        object(
            json!({"metadata": {"name": "a"}, "spec": {"taints": [{"key": "k", "value": "5", "effect": effect}]}}),
        )
    };
    let tolerating = |operator| json!({"tolerations": [{"key": "k", "operator": operator, "value": "4"}]});
    let terms = json!([{"matchExpressions": [{"key": "disk", "operator": "Resembles"}]}]);
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let cases = [
        (tolerating("Gt"), "NoExecute", NodeFit::ShouldRun),
        (tolerating("Lt"), "NoExecute", NodeFit::MustNotRun),
        (json!({}), "Quarantine", NodeFit::ShouldRun),
        (tolerating("Resembles"), "NoExecute", NodeFit::MayKeepRunning),
        (json!({"affinity": affinity}), "PreferNoSchedule", NodeFit::MayKeepRunning),
        (json!({"affinity": affinity, "nodeName": "b"}), "PreferNoSchedule", NodeFit::MustNotRun),
    ];
    for (spec, effect, expected) in cases {
        assert_eq!(
            placement::fit(&serde_json::from_value(spec.clone()).unwrap(), &node(effect)),
            expected,
            "{spec}"
        );
    }
}
