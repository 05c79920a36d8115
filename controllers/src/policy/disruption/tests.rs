use serde_json::{Value, json};
use shoal_actors::Key;

use super::*;
use crate::testing::{merged, object, time};
use crate::views::replica_set::ReplicaSet;

fn meta(name: &str, owner: Option<(&str, &str)>) -> Value {
    let owners = Vec::from_iter(owner.map(|(kind, name)| {
        let version = if kind == "ReplicationController" { "v1" } else { "apps/v1" };
        json!({"apiVersion": version, "kind": kind, "name": name, "uid": name, "controller": true})
    }));
    json!({"namespace": "shop", "name": name, "uid": name, "generation": 1, "ownerReferences": owners})
}

fn pod(name: &str, owner: Option<(&str, &str)>) -> Value {
    json!({"metadata": meta(name, owner), "status": {"conditions": [{"type": "Ready", "status": "True"}]}})
}

fn pods(count: usize, kind: &str, owner: &str) -> Vec<Value> {
    (0..count).map(|index| pod(&format!("{owner}-{index}"), Some((kind, owner)))).collect()
}

fn workload<K: Kind>(name: &str, replicas: i32, deployment: Option<&str>) -> Arc<Object<K>> {
    let metadata = meta(name, deployment.map(|it| ("Deployment", it)));
    object(json!({"metadata": metadata, "spec": {"replicas": replicas}}))
}

fn controller(mut spec: Value, status: Value, pods: Vec<Value>) -> DisruptionBudgets {
    spec.as_object_mut().unwrap().entry("selector").or_insert(json!({}));
    let sets = [
        ("old", 1, Some("web")),
        ("new", 4, Some("web")),
        ("stray", 2, Some("gone")),
        ("huge", i32::MAX, None),
    ];
    DisruptionBudgets {
        budgets: Cache::from_iter([object(
            json!({"metadata": meta("budget", None), "spec": spec, "status": status}),
        )]),
        pods: pods.into_iter().map(object).collect(),
        workloads: Workloads {
            deployments: Cache::from_iter([workload("web", 4, None)]),
            replica_sets: sets
                .into_iter()
                .map(|(name, replicas, owner)| workload(name, replicas, owner))
                .collect(),
            replication_controllers: Cache::from_iter([workload("legacy", 2, None)]),
            stateful_sets: Cache::from_iter([workload("db", 3, None)]),
        },
    }
}

fn request() -> ReconcileRequest {
    ReconcileRequest::new(Key::new(&DisruptionBudget::resource(), &"shop".into(), &"budget".into()), time(0))
}

/// The status that is written, and the reasons of the Events.
fn run(controller: &DisruptionBudgets, facts: Facts) -> (BudgetStatus, Vec<String>) {
    let (mut written, mut reasons) = (None, Vec::new());
    for step in controller.plan(&request(), facts).unwrap() {
        match step {
            Step::Write(_, status) => written = Some(status),
            Step::Emit(_, event) => reasons.push(event.reason().to_owned()),
            _ => {}
        }
    }
    (written.unwrap(), reasons)
}

#[test]
fn the_allowance_follows_the_spec_the_owners_and_the_pods() {
    let web = || [pods(1, "ReplicaSet", "old"), pods(3, "ReplicaSet", "new")].concat();
    let mut unhealthy = web();
    unhealthy[0]["status"] = json!({});
    unhealthy[1]["metadata"]["deletionTimestamp"] = json!(time(0));
    let mixed = [
        pods(3, "StatefulSet", "db"),
        pods(2, "ReplicationController", "legacy"),
        pods(2, "ReplicaSet", "stray"),
    ];
    // Expected, desired, healthy, allowed.
    let cases: [(_, _, [i32; 4], &[&str]); 11] = [
        (json!({"minAvailable": 3}), web(), [4, 3, 4, 1], &[]),
        (json!({"minAvailable": "51%"}), web(), [4, 3, 4, 1], &[]),
        (json!({"maxUnavailable": "26%"}), web(), [4, 2, 4, 2], &[]),
        (json!({"maxUnavailable": 9}), web(), [4, 0, 4, 4], &[]),
        (json!({"maxUnavailable": 1}), unhealthy, [4, 3, 2, 0], &[]),
        (json!({"maxUnavailable": 1}), mixed.concat(), [7, 6, 7, 1], &[]),
        (json!({}), web(), [0, 0, 4, 0], &[]),
        (json!({"minAvailable": 0, "selector": null}), web(), [0, 0, 0, 0], &["NoPods"]),
        (json!({"minAvailable": 0}), vec![pod("bare", None)], [1, 0, 1, 1], &[]),
        (json!({"maxUnavailable": 1}), vec![pod("bare", None)], [0, 0, 1, 0], &["UnmanagedPods"]),
        (
            json!({"minAvailable": "100%"}),
            [web(), pods(1, "ReplicaSet", "huge")].concat(),
            [i32::MAX, i32::MAX, 5, 0],
            &[],
        ),
    ];
    for (spec, pods, expected, events) in cases {
        let (status, reasons) = run(&controller(spec.clone(), json!({}), pods.clone()), Facts::default());
        let found = [
            status.expected_pods,
            status.desired_healthy,
            status.current_healthy,
            status.disruptions_allowed,
        ];
        assert_eq!((found, reasons), (expected, events.iter().map(|it| it.to_string()).collect()), "{spec}");
        assert_eq!(status.conditions.holds("DisruptionAllowed"), expected[3] > 0, "{spec}");
        let again = controller(spec.clone(), json!(status), pods).plan(&request(), Facts::default()).unwrap();
        assert!(matches!(again[..], [Step::Remember(_)]), "{spec}: {again:?}");
    }
}

#[test]
fn an_owner_that_no_cache_holds_is_asked_for_its_scale() {
    let scale = |uid: &str| {
        let json = json!({"metadata": {"name": "flock", "uid": uid}, "spec": {"replicas": 2}});
        Ok(Scale::from_json(&ReplicaSet::resource(), &json.to_string()).unwrap())
    };
    let unscalable = "jobs.batch does not implement the scale subresource, so the total is unknown: pod \"flock-0\" \
        belongs to Job \"flock\"; leave that pod out of the selector, or use a whole number in minAvailable";
    let cases = [
        (scale("flock"), 1, ""),
        (scale("a namesake"), 0, "found no controllers for pod \"flock-0\""),
        (Err(ScaleError::NotScalable("jobs.batch".into())), 0, unscalable),
    ];
    let pods = [pods(2, "Job", "flock"), pods(3, "StatefulSet", "db")].concat();
    let controller = controller(json!({"maxUnavailable": 1}), json!({"disruptionsAllowed": 5}), pods);
    for (scale, allowed, message) in cases {
        let (status, _) =
            run(&controller, Facts { scales: [("flock".into(), scale)].into(), ..Facts::default() });
        let condition = status.conditions.get("DisruptionAllowed").unwrap();
        assert_eq!((status.disruptions_allowed, condition.message.as_deref()), (allowed, Some(message)));
    }
    assert_eq!(controller.plan(&request(), Facts::default()).unwrap(), [Step::RequeueAt(time(0))]);
}

#[test]
fn a_pod_whose_owner_is_gone_matters_only_while_it_is_active() {
    let namesake = json!({"metadata": {"name": "pruned", "uid": "a namesake"}, "spec": {"replicas": 2}});
    let cases = [
        (json!({"metadata": {"deletionTimestamp": time(0)}}), 1),
        (json!({"status": {"phase": "Failed", "conditions": []}}), 1),
        (json!({}), 0),
    ];
    for (state, allowed) in cases {
        let left = merged(pod("left", Some(("ReplicaSet", "pruned"))), state.clone());
        let mut pods = [pods(4, "ReplicaSet", "new"), vec![left]].concat();
        pods[0]["metadata"]["ownerReferences"][0]["apiVersion"] = "extensions/v1beta1".into();
        let scale = Scale::from_json(&ReplicaSet::resource(), &namesake.to_string()).unwrap();
        let facts = Facts { scales: [("pruned".into(), Ok(scale))].into(), ..Facts::default() };
        let (status, _) = run(&controller(json!({"maxUnavailable": 1}), json!({}), pods), facts);
        assert_eq!(status.disruptions_allowed, allowed, "{state}");
    }
}

#[test]
fn a_granted_eviction_counts_until_the_cache_has_seen_its_end() {
    let victim = |field: &str, second: i64| {
        let mut pod = pod("victim", None);
        pod["metadata"][field] = json!(time(second));
        pod["metadata"]["deletionGracePeriodSeconds"] = 30.into();
        Some(pod)
    };
    // The pod, when its eviction was granted, whether the cache caught up; kept, healthy, Events.
    let cases = [
        ("not yet deleted", victim("creationTimestamp", -500), -10, true, (true, 1, 0)),
        ("never deleted", victim("creationTimestamp", -500), -120, false, (false, 2, 1)),
        ("terminating", victim("deletionTimestamp", 20), -10, false, (false, 1, 0)),
        ("an earlier namesake", victim("deletionTimestamp", 10), -10, false, (true, 1, 0)),
        ("replaced", victim("creationTimestamp", -5), -10, false, (false, 2, 0)),
        ("perhaps not seen yet", None, -10, false, (true, 1, 0)),
        ("gone", None, -10, true, (false, 1, 0)),
    ];
    for (name, victim, granted, caught_up, expected) in cases {
        let pods = victim.into_iter().chain([pod("other", None)]).collect();
        let controller =
            controller(json!({"minAvailable": 1}), json!({"disruptedPods": {"victim": time(granted)}}), pods);
        let caught_up = caught_up.then(|| ("victim".into(), time(granted))).into_iter().collect();
        let (status, events) = run(&controller, Facts { caught_up, ..Facts::default() });
        assert_eq!(
            (!status.disrupted_pods.is_empty(), status.current_healthy, events.len()),
            expected,
            "{name}"
        );
    }
}

#[test]
fn a_pod_under_two_budgets_gets_a_warning() {
    let mut controller = controller(json!({"minAvailable": 1}), json!({}), vec![pod("bare", None)]);
    let second = object(json!({"metadata": meta("second", None), "spec": {"selector": {}}}));
    controller.budgets = controller.budgets.all().into_iter().chain([second]).collect();
    assert_eq!(run(&controller, Facts::default()).1, ["MultiplePodDisruptionBudgets"]);
}

#[test]
fn a_stale_disruption_target_condition_is_cleared() {
    let marked = |reason: &str, since: i64, phase: &str| {
        let mark = json!({"type": DISRUPTION_TARGET, "status": "True", "reason": reason, "lastTransitionTime": time(since)});
        object::<Pod>(
            json!({"metadata": meta("pod", None), "status": {"phase": phase, "conditions": [mark]}}),
        )
    };
    let stale = marked("PreemptionByScheduler", -120, "Running");
    assert_eq!(
        plan::plan_stale_condition(&stale, time(0)),
        Some(Step::ClearDisruptionTarget(stale.meta.clone(), time(0)))
    );
    assert_eq!(plan::plan_stale_condition(&stale, time(-1)), Some(Step::RequeueAt(time(0))));
    assert_eq!(plan::plan_stale_condition(&marked("TerminationByKubelet", -999, "Running"), time(0)), None);
    assert_eq!(plan::plan_stale_condition(&marked("PreemptionByScheduler", -999, "Failed"), time(0)), None);
}
