use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use shoal_actors::Resource;

use super::behavior::ScaleHistory;
use super::readings::Sample;
use super::view::Spec;
use super::*;
use crate::testing::{merged, object, time};

/// A pod that requests one core, in some state, and the thousandths that it uses.
type TestPod = (&'static str, Option<i128>);

fn pod(index: usize, state: &str) -> Value {
    let container = json!({"name": "app", "resources": {"requests": {"cpu": "1"}}});
    let mut pod = json!({
        "metadata": {"namespace": "shop", "name": format!("p{index}"), "labels": {"app": "web"}},
        "spec": {"containers": [container]},
    });
    let (phase, started, ready, changed) = match state {
        "pending" | "new pending" => ("Pending", -10, "False", -10),
        "completed" => ("Succeeded", -900, "False", -10),
        "failed" => ("Failed", -900, "False", -10),
        "starting" | "new starting" => ("Running", -10, "False", -10),
        "just ready" => ("Running", -20, "True", -10),
        "never ready" => ("Running", -900, "False", -890),
        "overloaded" => ("Running", -900, "False", -10),
        _ => ("Running", -900, "True", -890),
    };
    let ready = json!({"type": "Ready", "status": ready, "lastTransitionTime": time(changed)});
    pod["status"] = json!({"phase": phase, "startTime": time(started), "conditions": [ready]});
    let revision = if state.starts_with("new") { "new" } else { "old" };
    pod["metadata"]["ownerReferences"] = json!([{"uid": revision, "controller": true}]);
    match state {
        "terminating" => pod["metadata"]["deletionTimestamp"] = json!(time(30)),
        "no request" | "completed" => pod["spec"]["containers"][0]["resources"] = json!({}),
        "pod-level" => pod["spec"]["resources"] = json!({"requests": {"cpu": "2"}}),
        "sidecar" => {
            let sidecar =
                json!({"name": "side", "restartPolicy": "Always", "resources": {"requests": {"cpu": "3"}}});
            pod["spec"]["initContainers"] = json!([sidecar, container]);
        }
        _ => {}
    }
    pod
}

fn autoscaler(name: &str, metrics: &[Value]) -> Arc<Object<Autoscaler>> {
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let spec = json!({"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 20, "metrics": metrics});
    object(json!({"metadata": {"namespace": "shop", "name": name}, "spec": spec}))
}

fn scale(replicas: usize, selector: &str) -> Result<Scale, ScaleError> {
    let json = json!({
        "metadata": {"namespace": "shop", "name": "web"},
        "spec": {"replicas": replicas}, "status": {"replicas": replicas, "selector": selector},
    });
    Ok(Scale::from_json(&Resource::of::<Deployment>(), &json.to_string()).unwrap())
}

fn cpu(percent: i32) -> Value {
    json!({"type": "Resource", "resource": {"name": "cpu", "target": {"averageUtilization": percent}}})
}

/// The plan with no stabilisation. A metric about no pod reads as the sum of the members' values.
fn decide(metrics: &[Value], members: &[TestPod], edit: impl FnOnce(&mut Autoscalers, &mut Facts)) -> Plan {
    let autoscaler = autoscaler("web", metrics);
    let mut world = Autoscalers {
        autoscalers: Cache::from_iter([autoscaler.clone()]),
        pods: members.iter().enumerate().map(|(index, it)| object(pod(index, it.0))).collect(),
        settings: AutoscalerSettings { downscale_stabilization: Duration::ZERO, ..Default::default() },
        ..Default::default()
    };
    let sample = |value| Sample { value, began: time(-15) };
    let of_pods = members
        .iter()
        .enumerate()
        .filter_map(|(index, it)| Some((format!("p{index}").into(), sample(it.1?))));
    let samples: Samples =
        of_pods.chain([("".into(), sample(members.iter().filter_map(|it| it.1).sum()))]).collect();
    let request = ReconcileRequest::new(autoscaler.meta.key(), time(0));
    let mut facts = Facts {
        autoscaler,
        scale: scale(members.len(), "app=web"),
        readings: vec![Ok(samples); metrics.len()],
    };
    edit(&mut world, &mut facts);
    world.plan(&request, Some(facts)).unwrap().unwrap()
}

fn outcome(plan: &Plan) -> (Option<i32>, &str) {
    let active = plan.status.conditions.get("ScalingActive").and_then(|it| it.reason.as_deref());
    (plan.rescale.as_ref().map(|it| it.to), active.unwrap_or_default())
}

#[test]
fn pods_without_a_usable_metric_only_dampen_the_change() {
    let ready = |used| ("ready", Some(used));
    let cases: [(&[TestPod], Option<i32>); 15] = [
        (&[ready(900), ready(600)], Some(3)),
        (&[ready(550), ready(550)], None),
        (&[ready(450), ready(450)], None),
        (&[ready(100); 4], Some(1)),
        (&[ready(i64::MAX.into()); 3], Some(6)),
        (&[ready(900), ("ready", None)], None),
        (&[ready(1500), ("ready", None)], Some(3)),
        (&[ready(100), ready(100), ready(100), ("ready", None)], Some(3)),
        (&[ready(100), ("ready", None)], None),
        (&[ready(900), ("starting", Some(5000)), ("just ready", Some(5000)), ("pending", None)], None),
        (&[ready(100), ("never ready", Some(5000))], Some(1)),
        (&[ready(100), ("overloaded", Some(1400))], Some(3)),
        (&[ready(1500), ("failed", Some(9000))], Some(3)),
        (&[("pod-level", Some(2000))], Some(2)),
        (&[("sidecar", Some(4000))], Some(2)),
    ];
    for (members, expected) in cases {
        assert_eq!(
            outcome(&decide(&[cpu(50)], members, |_, _| {})),
            (expected, "ValidMetricFound"),
            "{members:?}"
        );
    }
}

#[test]
fn a_completed_pod_is_left_out() {
    let plan = decide(&[cpu(50)], &[("ready", Some(1500)), ("completed", None)], |_, facts| {
        facts.scale = scale(1, "app=web");
    });
    assert_eq!(outcome(&plan), (Some(3), "ValidMetricFound"));
}

#[test]
fn a_rollout_alone_changes_no_size() {
    let memory =
        json!({"type": "Resource", "resource": {"name": "memory", "target": {"averageValue": "800m"}}});
    let external =
        |target| json!({"type": "External", "external": {"metric": {"name": "a"}, "target": target}});
    let (total, average) = (external(json!({"value": "1"})), external(json!({"averageValue": "1"})));
    let pods = |groups: &[(usize, &'static str, i128)]| {
        Vec::from_iter(groups.iter().flat_map(|&(count, state, used)| vec![(state, Some(used)); count]))
    };
    let cases = [
        // The name, the metric, the scale, its pods, the value of a metric about no pod, and the new scale.
        ("a surge pod", cpu(80), 2, pods(&[(2, "ready", 620), (1, "new", 620)]), 0, None),
        ("load spread over the surge", cpu(80), 10, pods(&[(10, "ready", 615), (3, "new", 615)]), 0, None),
        ("load on fewer pods", cpu(80), 10, pods(&[(8, "ready", 1070)]), 0, None),
        ("load on old pods", cpu(80), 4, pods(&[(4, "new", 530), (2, "terminating", 530)]), 0, None),
        ("figures of the start", cpu(80), 4, pods(&[(1, "ready", 620), (3, "just ready", 0)]), 0, None),
        ("a pod is missing", memory.clone(), 4, pods(&[(3, "ready", 620), (1, "new pending", 0)]), 0, None),
        ("empty new pods", memory, 10, pods(&[(8, "ready", 800), (5, "new starting", 0)]), 0, None),
        ("a value and a surge", total.clone(), 2, pods(&[(2, "ready", 0), (1, "new", 0)]), 775, None),
        ("a value and a gap", total.clone(), 4, pods(&[(3, "ready", 0), (1, "new pending", 0)]), 800, None),
        ("an average and a surge", average, 4, pods(&[(4, "ready", 0), (1, "new", 0)]), 3000, Some(3)),
        ("more load", cpu(80), 2, pods(&[(2, "ready", 1600), (1, "new", 1600)]), 0, Some(4)),
        ("overload", cpu(80), 10, pods(&[(4, "new", 1600), (6, "overloaded", 1600)]), 0, Some(20)),
        ("less load", cpu(80), 4, pods(&[(4, "ready", 200), (1, "new", 200)]), 0, Some(2)),
        ("a higher value", total, 2, pods(&[(2, "ready", 0), (1, "new", 0)]), 2000, Some(4)),
        ("a pod cache that is behind", cpu(80), 6, pods(&[(2, "ready", 1200)]), 0, None),
    ];
    for (name, metric, wanted, members, value, expected) in cases {
        let plan = decide(&[metric], &members, |_, facts| {
            facts.scale.as_mut().unwrap().wanted = wanted;
            facts.readings[0].as_mut().unwrap().insert("".into(), Sample { value, ..Sample::default() });
        });
        assert_eq!(outcome(&plan), (expected, "ValidMetricFound"), "{name}");
    }
}

#[test]
fn an_average_is_tolerated_around_the_scale_and_not_the_surge() {
    let source = json!({"metric": {"name": "a"}, "target": {"averageValue": "1"}});
    let plan = decide(
        &[json!({"type": "External", "external": source})],
        &[("ready", Some(950)); 11],
        |_, facts| {
            facts.scale.as_mut().unwrap().wanted = 10;
        },
    );
    assert_eq!(outcome(&plan), (None, "ValidMetricFound"));
}

#[test]
fn pods_that_do_not_start_hold_the_scale_only_during_an_update() {
    let cases = [
        ("1", "ReplicaSetUpdated", Some(1)),
        ("2", "ReplicaSetUpdated", None),
        ("2", "ProgressDeadlineExceeded", None),
        ("2", "NewReplicaSetAvailable", Some(1)),
    ];
    for (revision, reason, expected) in cases {
        let annotations = json!({"deployment.kubernetes.io/revision": revision});
        let deployment = object(json!({
            "metadata": {"namespace": "shop", "name": "web", "uid": "1", "annotations": annotations},
            "status": {"conditions": [{"type": "Progressing", "status": "True", "reason": reason}]},
        }));
        let plan = decide(&[cpu(80)], &[("ready", Some(620)), ("pending", None)], |world, facts| {
            facts.scale.as_mut().unwrap().meta.uid = "1".into();
            world.workloads.deployments = Cache::from_iter([deployment]);
        });
        assert_eq!(outcome(&plan).0, expected, "{revision} {reason}");
    }
}

#[test]
fn an_autoscaler_that_shares_the_pods_counts_unless_it_is_switched_off() {
    let cases = [
        // The other target's kind and replicas, its autoscaler's minimum, and the reason.
        ("Deployment", 1, 1, "AmbiguousSelector"),
        ("deployment", 1, 1, "AmbiguousSelector"),
        ("DEPLOYMENT", 1, 1, "ValidMetricFound"),
        ("Deployment", 0, 1, "ValidMetricFound"),
        ("Deployment", 0, 0, "AmbiguousSelector"),
    ];
    for (kind, replicas, least, expected) in cases {
        let metadata = json!({"namespace": "shop", "name": "other"});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": "web"}}});
        let target = json!({"apiVersion": "apps/v1", "kind": kind, "name": "other"});
        let other = json!({"metadata": metadata, "spec": {"scaleTargetRef": target, "minReplicas": least}});
        let plan = decide(&[cpu(50)], &[("ready", Some(500))], |world, facts| {
            world.workloads.deployments =
                Cache::from_iter([object(json!({"metadata": metadata, "spec": spec}))]);
            world.autoscalers = Cache::from_iter([facts.autoscaler.clone(), object(other)]);
        });
        assert_eq!(outcome(&plan).1, expected, "{kind} {replicas} {least}");
    }
}

#[test]
fn every_type_of_metric_is_evaluated_and_reported() {
    let (average, total) =
        (json!({"type": "AverageValue", "averageValue": "1"}), json!({"type": "Value", "value": "2"}));
    let (metric, service) = (json!({"name": "hits"}), json!({"kind": "Service", "name": "web"}));
    let container = json!({"name": "cpu", "container": "app", "target": {"averageUtilization": 100}});
    let of_object = |target| json!({"metric": metric, "describedObject": service, "target": target});
    let (mean, sum) = (json!({"averageValue": "1500m"}), json!({"value": "3"}));
    let cases = [
        ("Resource", "resource", json!({"name": "memory", "target": average}), &mean),
        (
            "ContainerResource",
            "containerResource",
            container,
            &json!({"averageValue": "1500m", "averageUtilization": 150}),
        ),
        ("Pods", "pods", json!({"metric": metric, "target": average}), &mean),
        ("Object", "object", of_object(&average), &mean),
        ("Object", "object", of_object(&total), &sum),
        ("External", "external", json!({"metric": metric, "target": average}), &mean),
        ("External", "external", json!({"metric": metric, "target": total}), &sum),
    ];
    for (kind, field, source, current) in cases {
        let plan = decide(&[json!({"type": kind, field: source})], &[("sidecar", Some(1500)); 2], |_, _| {});
        assert_eq!(outcome(&plan), (Some(3), "ValidMetricFound"), "{source}");
        assert_eq!(json!(plan.status.current_metrics)[0][field]["current"], *current, "{source}");
    }
}

#[test]
fn what_cannot_work_is_named_and_never_shrinks_the_workload() {
    type Edit = fn(&mut Autoscalers, &mut Facts);
    let one_fails: Edit = |_, facts| facts.readings[0] = Err("down".into());
    let rival: Edit =
        |world, facts| world.autoscalers = Cache::from_iter([facts.autoscaler.clone(), autoscaler("b", &[])]);
    let (idle, busy) = (("ready", Some(0)), ("ready", Some(1000)));
    let cases: [(TestPod, Edit, _); 9] = [
        (idle, one_fails, (None, "FailedGetResourceMetric")),
        (busy, one_fails, (Some(4), "ValidMetricFound")),
        (("no request", Some(0)), |_, _| {}, (None, "FailedGetResourceMetric")),
        (("pending", None), |_, _| {}, (None, "FailedGetResourceMetric")),
        (idle, |_, facts| facts.scale = scale(2, ""), (None, "InvalidSelector")),
        (idle, |_, facts| facts.scale = scale(2, "map[app:web]"), (None, "InvalidSelector")),
        (idle, rival, (None, "AmbiguousSelector")),
        (busy, |_, facts| facts.scale = scale(0, "app=web"), (None, "ScalingDisabled")),
        (busy, |_, facts| facts.scale = scale(2_147_483_647, "app=web"), (Some(20), "")),
    ];
    for (member, edit, expected) in cases {
        assert_eq!(outcome(&decide(&[cpu(50), cpu(50)], &[member; 2], edit)), expected);
    }
    let edited = decide(&[cpu(50)], &[busy], |world, _| {
        world.autoscalers = Cache::from_iter([autoscaler("web", &[])])
    });
    assert_eq!(outcome(&edited), (None, ""));
}

#[test]
fn stabilization_windows_and_policies_limit_scaling() {
    let policy = |unit, value| json!({"type": unit, "value": value, "periodSeconds": 60});
    let both = json!([policy("Pods", 4), policy("Percent", 10)]);
    let rules = |select, window| json!({"selectPolicy": select, "stabilizationWindowSeconds": window, "policies": both});
    let behavior =
        |select, window| json!({"scaleUp": rules(select, window), "scaleDown": rules(select, window)});
    // Behavior, an earlier owner's last change and limit, the first scale; then the second, demand, scale and limit.
    type Steps<'a> = &'a [(i64, i32, i32, &'a str)];
    let (fits, up, down) = ("DesiredWithinRange", "ScaleUpLimit", "ScaleDownLimit");
    let cases: [(Value, _, _, Steps); _] = [
        (
            Value::Null,
            None,
            10,
            &[(0, 1, 10, fits), (200, 5, 10, fits), (300, 1, 5, fits), (600, 0, 1, "TooFewReplicas")],
        ),
        (Value::Null, None, 1, &[(0, i32::MAX, 4, up), (15, i32::MAX, 8, up)]),
        (
            behavior("Max", 0),
            None,
            100,
            &[(0, 200, 110, up), (30, 200, 110, up), (60, 200, 120, "TooManyReplicas")],
        ),
        (behavior("Min", 0), None, 100, &[(0, 1, 96, down), (30, 1, 96, down), (31, 200, 104, up)]),
        (behavior("Max", 0), None, 75, &[(0, 1, 67, down)]),
        (behavior("Disabled", 0), None, 5, &[(0, 1, 5, down), (1, 9, 5, up)]),
        (
            behavior("Max", 30),
            None,
            5,
            &[(0, 8, 5, fits), (20, 7, 5, fits), (30, 9, 7, fits), (40, 1, 7, fits)],
        ),
        (behavior("Max", 0), Some((-20, fits)), 10, &[(0, 1, 10, down), (40, 1, 6, down)]),
        (behavior("Max", 0), Some((-20, fits)), 10, &[(0, 20, 14, up)]),
        (behavior("Max", 0), Some((-20, down)), 10, &[(0, 20, 14, up)]),
        (behavior("Max", 0), Some((-20, up)), 10, &[(0, 20, 10, up), (40, 20, 14, up)]),
    ];
    for (behavior, inherited, mut current, steps) in cases {
        let spec: Spec = serde_json::from_value(json!({"maxReplicas": 120, "behavior": behavior})).unwrap();
        let status = inherited.map_or(json!({}), |(second, limit)| {
            let limited = json!({"type": "ScalingLimited", "status": "True", "reason": limit});
            json!({"lastScaleTime": time(second), "conditions": [limited]})
        });
        let mut history =
            ScaleHistory::new("uid".into(), current, &serde_json::from_value(status).unwrap(), time(0));
        for &(second, recommendation, expected, limit) in steps {
            let normalized =
                history.normalize(&spec, current, recommendation, Duration::from_mins(5), time(second));
            assert_eq!(
                (normalized.replicas, normalized.limit.0),
                (expected, limit),
                "{behavior} at {second}"
            );
            history.note_change(&spec, current, normalized.replicas, time(second));
            current = normalized.replicas;
        }
    }
}

#[test]
fn a_scale_up_adds_to_the_allowance_for_scaling_down_no_more_than_under_kcm() {
    let rules = |value, period| {
        let policy = json!({"type": "Pods", "value": value, "periodSeconds": period});
        json!({"stabilizationWindowSeconds": 0, "policies": [policy]})
    };
    let spec = |behavior: &Value| -> Spec {
        serde_json::from_value(json!({"maxReplicas": 6, "behavior": behavior})).unwrap()
    };
    let slow = json!({"scaleUp": rules(2, 15), "scaleDown": rules(1, 600)});
    // The behavior under which it went from 2 to 4 to 6, and where it then goes with no load.
    for (earlier, expected) in [(&Value::Null, 5), (&slow, 3)] {
        let mut history = ScaleHistory::new("uid".into(), 2, &Default::default(), time(0));
        history.note_change(&spec(earlier), 2, 4, time(0));
        history.note_change(&spec(earlier), 4, 6, time(20));
        assert_eq!(
            history.normalize(&spec(&slow), 6, 0, Duration::ZERO, time(30)).replicas,
            expected,
            "{earlier}"
        );
    }
}

/// The scale that the next owner of the key sets, `age` seconds after the last one shared its history.
///
/// That owner scaled from 9 to 6 at second 0, and saw these demands. The demand is now 1.
fn scale_after_move(
    demands: &[(i64, i32)],
    age: i64,
    behavior: Value,
    revision: &str,
    current: usize,
) -> Option<i32> {
    let version = |revision: &str| -> Arc<Object<Autoscaler>> {
        let json = autoscaler("web", &[cpu(50)]).json().unwrap();
        let active = json!({"type": "ScalingActive", "status": "True"});
        let status = json!({"lastScaleTime": time(0), "conditions": [active]});
        object(merged(
            json,
            json!({"metadata": {"resourceVersion": revision}, "spec": {"behavior": behavior}, "status": status}),
        ))
    };
    let (earlier, autoscaler, settings) = (version("7"), version(revision), AutoscalerSettings::default());
    let mut history = ScaleHistory::new(earlier.meta.uid.clone(), 6, &Default::default(), time(0));
    history.note_change(&earlier.spec, 9, 6, time(0));
    for &(second, demand) in demands {
        history.normalize(&earlier.spec, 6, demand, settings.downscale_stabilization, time(second));
    }
    let last = demands.last().unwrap().0;
    let shared = history.to_shared(&earlier, settings.downscale_stabilization, time(last));
    let request = ReconcileRequest::new(autoscaler.meta.key(), time(last + age))
        .sharing(&shared, Duration::from_secs(age.unsigned_abs()));
    let world = Autoscalers {
        autoscalers: Cache::from_iter([autoscaler.clone()]),
        pods: (0..current).map(|index| object(pod(index, "ready"))).collect(),
        ..Default::default()
    };
    let samples =
        (0..current).map(|index| (format!("p{index}").into(), Sample { value: 1, began: time(-15) }));
    let facts = Facts { autoscaler, scale: scale(current, "app=web"), readings: vec![Ok(samples.collect())] };
    world.plan(&request, Some(facts)).unwrap().unwrap().rescale.map(|it| it.to)
}

#[test]
fn the_window_goes_on_after_a_move_unless_the_copy_may_lack_a_recommendation() {
    let fell: &[_] = &[(10, 6), (300, 1)];
    let cases = [
        ("the window has not passed", fell, 9, "7", 6, None),
        ("it has passed", fell, 10, "7", 6, Some(1)),
        ("it holds a lower peak", &[(10, 6), (200, 4), (300, 1)], 10, "7", 6, Some(4)),
        ("the owner has read other metrics since", fell, 10, "8", 6, None),
        ("it has changed the scale since", fell, 10, "7", 8, None),
        ("it may have seen the same high demand until now", &[(10, 6)], 600, "7", 6, None),
        ("an outage came soon after the demand fell", &[(10, 6), (25, 1)], 600, "7", 6, None),
        ("it has seen the same low demand until now", fell, 600, "7", 6, Some(1)),
    ];
    for (name, demands, age, revision, current, expected) in cases {
        assert_eq!(scale_after_move(demands, age, Value::Null, revision, current), expected, "{name}");
    }
}

#[test]
fn a_policy_keeps_its_allowance_after_a_move() {
    let rules = json!({"stabilizationWindowSeconds": 0, "policies": [{"type": "Pods", "value": 4, "periodSeconds": 60}]});
    let behavior = json!({"scaleUp": rules, "scaleDown": rules});
    for (age, revision, expected) in [(10, "7", Some(5)), (60, "7", Some(2)), (10, "8", None)] {
        assert_eq!(
            scale_after_move(&[(0, 6)], age, behavior.clone(), revision, 6),
            expected,
            "{age} {revision}"
        );
    }
}

/// The plan in that version for a target of that size, whose queue asks for `demand` replicas.
fn queued(minor: u16, spec: Value, status: Value, size: usize, demand: i128) -> Plan {
    let target = json!({"type": "AverageValue", "averageValue": "1"});
    let metrics = json!([{"type": "External", "external": {"metric": {"name": "queue"}, "target": target}}]);
    let spec = merged(json!({"minReplicas": 0, "maxReplicas": 9, "metrics": metrics}), spec);
    let autoscaler =
        object(json!({"metadata": {"name": "web", "generation": 5}, "spec": spec, "status": status}));
    let settings = AutoscalerSettings { downscale_stabilization: Duration::ZERO, ..Default::default() };
    let world = Autoscalers {
        autoscalers: Cache::from_iter([Arc::clone(&autoscaler)]),
        settings,
        ..Default::default()
    };
    let request =
        ReconcileRequest::new(autoscaler.meta.key(), time(0)).on(shoal_actors::KubernetesVersion::v1(minor));
    let readings = vec![Ok([("".into(), Sample { value: demand * 1000, began: time(0) })].into())];
    world
        .plan(&request, Some(Facts { autoscaler, scale: scale(size, "app=web"), readings }))
        .unwrap()
        .unwrap()
}

#[test]
fn from_1_37_only_a_target_that_the_autoscaler_took_to_zero_is_woken() {
    let marked = |status| json!({"conditions": [{"type": "ScaledToZero", "status": status}]});
    let active = |desired| json!({"desiredReplicas": desired, "conditions": [{"type": "ScalingActive", "status": "True"}]});
    let inactive = |reason, size| json!({"currentReplicas": size, "conditions": [{"type": "ScalingActive", "status": "False", "reason": reason}]});
    // The version, minimum, status, size and demand; then the new size, and the condition once that is set.
    let cases = [
        (36, 0, json!({}), 0, 2, (Some(2), None)),
        (36, 0, marked("True"), 2, 0, (Some(0), None)),
        (37, 0, json!({}), 0, 2, (None, None)),
        (37, 0, active(3), 0, 2, (None, None)),
        (37, 0, marked("False"), 0, 2, (None, Some(false))),
        (37, 0, json!({}), 2, 0, (Some(0), Some(true))),
        (37, 0, marked("True"), 0, 0, (None, Some(true))),
        (37, 0, marked("True"), 0, 2, (Some(2), Some(false))),
        (37, 3, marked("True"), 0, 0, (Some(3), Some(false))),
        (37, 0, marked("True"), 2, 2, (None, Some(false))),
        (37, 0, active(0), 0, 0, (None, Some(true))),
        (37, 0, inactive("FailedGetExternalMetric", 0), 0, 2, (Some(2), Some(false))),
        (37, 0, inactive("FailedGetExternalMetric", 3), 0, 2, (None, None)),
        (37, 0, inactive("ScalingDisabled", 0), 0, 2, (None, None)),
    ];
    for (minor, minimum, status, size, demand, expected) in cases {
        let plan = queued(minor, json!({"minReplicas": minimum}), status.clone(), size, demand);
        let with_rescale = plan.rescale.as_ref().and_then(|it| it.scaled_to_zero.as_ref());
        let condition = with_rescale.or(plan.status.conditions.get("ScaledToZero")).map(Condition::holds);
        assert_eq!((outcome(&plan).0, condition), expected, "{minor} {minimum} {status} {size} {demand}");
        assert_eq!(plan.status.observed_generation, (minor == 37).then_some(5));
    }
}

#[test]
fn an_unknown_policy_or_target_scales_nothing_down() {
    let rules = |select, unit| json!({"selectPolicy": select, "policies": [{"type": unit, "value": 2, "periodSeconds": 15}]});
    let external = json!({"metric": {"name": "queue"}, "target": {"type": "Median", "averageValue": "1"}});
    let cases = [
        (json!({"behavior": {"scaleDown": rules("Max", "Pods")}}), Some(3)),
        (json!({"behavior": {"scaleDown": rules("Median", "Pods")}}), None),
        (json!({"behavior": {"scaleDown": rules("Max", "Zones")}}), None),
        (json!({"metrics": [{"type": "External", "external": external}]}), None),
    ];
    for (spec, expected) in cases {
        assert_eq!(outcome(&queued(37, spec.clone(), json!({}), 5, 1)).0, expected, "{spec}");
    }
}
