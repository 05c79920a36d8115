use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use shoal_actors::Resource;

use super::pace::History;
use super::readings::Sample;
use super::view::Spec;
use super::*;
use crate::testing::{object, time};

/// A pod that requests one core, in some state, and the thousandths that it uses.
type Member = (&'static str, Option<i128>);

fn pod(index: usize, state: &str) -> Value {
    let container = json!({"name": "app", "resources": {"requests": {"cpu": "1"}}});
    let mut pod = json!({
        "metadata": {"namespace": "shop", "name": format!("p{index}"), "labels": {"app": "web"}},
        "spec": {"containers": [container]},
    });
    let (phase, started, ready, changed) = match state {
        "pending" => ("Pending", -10, "False", -10),
        "failed" => ("Failed", -900, "False", -10),
        "starting" => ("Running", -10, "False", -10),
        "just ready" => ("Running", -20, "True", -10),
        "never ready" => ("Running", -900, "False", -890),
        "overloaded" => ("Running", -900, "False", -10),
        _ => ("Running", -900, "True", -890),
    };
    let ready = json!({"type": "Ready", "status": ready, "lastTransitionTime": time(changed)});
    pod["status"] = json!({"phase": phase, "startTime": time(started), "conditions": [ready]});
    match state {
        "no request" => pod["spec"]["containers"][0]["resources"] = json!({}),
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

fn scale(replicas: usize, selector: &str) -> Result<Scale, NoScale> {
    let json = json!({
        "metadata": {"namespace": "shop", "name": "web"},
        "spec": {"replicas": replicas}, "status": {"replicas": replicas, "selector": selector},
    });
    Ok(Scale::from_json(&Resource::of::<Deployment>(), &json.to_string()).unwrap())
}

fn cpu(percent: i32) -> Value {
    json!({"type": "Resource", "resource": {"name": "cpu", "target": {"averageUtilization": percent}}})
}

/// The plan with no stabilisation. A metric about no pod reads as the sum of the members' figures.
fn decide(metrics: &[Value], members: &[Member], edit: impl FnOnce(&mut Autoscalers, &mut Facts)) -> Plan {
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
    let pass = Pass::new(autoscaler.meta.key(), time(0));
    let mut facts = Facts {
        autoscaler,
        scale: scale(members.len(), "app=web"),
        readings: vec![Ok(samples); metrics.len()],
    };
    edit(&mut world, &mut facts);
    world.plan(&pass, Some(facts)).unwrap().unwrap()
}

fn outcome(plan: &Plan) -> (Option<i32>, &str) {
    let active = plan.status.conditions.get("ScalingActive").and_then(|it| it.reason.as_deref());
    (plan.rescale.as_ref().map(|it| it.to), active.unwrap_or_default())
}

#[test]
fn pods_without_a_trustworthy_figure_only_damp_the_change() {
    let ready = |used| ("ready", Some(used));
    let cases: [(&[Member], Option<i32>); 15] = [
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
fn every_type_of_metric_is_weighed_and_reported() {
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
    let cases: [(Member, Edit, _); 9] = [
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
fn windows_and_policies_set_the_pace() {
    let policy = |unit, value| json!({"type": unit, "value": value, "periodSeconds": 60});
    let both = json!([policy("Pods", 4), policy("Percent", 10)]);
    let rules = |select, window| json!({"selectPolicy": select, "stabilizationWindowSeconds": window, "policies": both});
    let behavior =
        |select, window| json!({"scaleUp": rules(select, window), "scaleDown": rules(select, window)});
    // Behavior, an earlier owner's last change, the first scale; then the second, demand, scale and limit.
    type Steps<'a> = &'a [(i64, i32, i32, &'a str)];
    let (fits, up, down) = ("DesiredWithinRange", "ScaleUpLimit", "ScaleDownLimit");
    let cases: [(Value, Option<i64>, i32, Steps); 8] = [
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
        (behavior("Max", 0), Some(-20), 10, &[(0, 1, 10, down), (40, 1, 6, down)]),
    ];
    for (behavior, inherited, mut current, steps) in cases {
        let spec: Spec = serde_json::from_value(json!({"maxReplicas": 120, "behavior": behavior})).unwrap();
        let mut history = History::new("uid".into(), current, inherited.map(time), time(0));
        for &(second, demand, expected, limit) in steps {
            let paced = history.follow(&spec, current, demand, Duration::from_mins(5), time(second));
            assert_eq!((paced.replicas, paced.limit.0), (expected, limit), "{behavior} at {second}");
            history.note_change(current, paced.replicas, time(second));
            current = paced.replicas;
        }
    }
}
