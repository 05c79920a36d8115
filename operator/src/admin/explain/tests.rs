use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_proto::v1::Health::*;

use super::*;

const NOW: &str = "2030-01-01T12:00:00Z";
const EXCEEDED: &str = r#"pods "web-x" is forbidden: exceeded quota: compute, requested: limits.cpu=1,pods=1, used: limits.cpu=2,pods=2, limited: limits.cpu=2,pods=2"#;

fn key(kind: &str) -> Key {
    let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
    Key::new(group, kind, "shop", "web")
}

fn read(key: &Key, object: &Value, now: Timestamp) -> Diagnosis {
    diagnose(key, &LiveObject::deserialize(object).unwrap_or_default(), now)
}

fn condition(kind: &str, status: &str, reason: &str, message: &str) -> Value {
    json!({"conditions": [{"type": kind, "status": status, "reason": reason, "message": message}]})
}

/// A kind, an object, its health, and a part of what it waits for first.
fn cases() -> Vec<(&'static str, Value, Health, &'static str)> {
    let three = json!({"replicas": 3});
    let counts = |updated, available| json!({"replicas": 3, "updatedReplicas": updated, "availableReplicas": available, "updateRevision": "b"});
    let failure = |message| json!({"spec": three, "status": condition("ReplicaFailure", "True", "FailedCreate", message)});
    let waiting = |reason| {
        let last = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "hunter2"}});
        let state = json!({"waiting": {"reason": reason, "message": if reason == "RunContainerError" { "hunter2" } else { "no" }}});
        json!({"spec": {"nodeName": "n"}, "status": {"containerStatuses": [{"name": "app", "state": state, "lastState": last}]}})
    };
    let deleted = |at, finalizers: &[&str]| json!({"metadata": {"deletionTimestamp": at, "finalizers": finalizers}, "spec": {"nodeName": "n"}});
    let evicted = |owner| json!({"metadata": {"ownerReferences": [{"kind": owner}]}, "status": {"phase": "Failed", "reason": "Evicted"}});
    let strategy =
        |strategy| json!({"spec": {"replicas": 3, "updateStrategy": strategy}, "status": counts(1, 3)});
    vec![
        ("Deployment.apps", json!({"spec": three, "status": counts(3, 3)}), Healthy, ""),
        ("Deployment.apps", json!({"spec": three, "status": counts(3, 2)}), Waiting, "1 more pod to be"),
        ("Deployment.apps", json!({"spec": three, "status": counts(1, 3)}), Waiting, "2 pods of an older"),
        ("Deployment.apps", json!({"metadata": {"generation": 2}}), Waiting, "latest change"),
        ("Deployment.apps", json!({"spec": {"paused": true, "replicas": 1}}), Held, "resume"),
        (
            "Deployment.apps",
            json!({"status": condition("Progressing", "False", "ProgressDeadlineExceeded", "")}),
            Stuck,
            "deadline",
        ),
        (
            "ReplicaSet.apps",
            failure(EXCEEDED),
            Stuck,
            "ResourceQuota shop/compute, which allows limits.cpu=2,pods=2;",
        ),
        (
            "ReplicaSet.apps",
            failure("failed quota: q: must specify cpu"),
            Stuck,
            "ResourceQuota shop/q: it must specify cpu",
        ),
        (
            "ReplicaSet.apps",
            failure("status unknown for quota: q, resources: pods"),
            Stuck,
            "ResourceQuota shop/q to be counted",
        ),
        ("ReplicaSet.apps", failure("exceeded quota: "), Stuck, "mended: exceeded quota"),
        ("StatefulSet.apps", strategy(json!({"type": "OnDelete"})), Held, "delete 2 pods"),
        ("StatefulSet.apps", strategy(json!({"rollingUpdate": {"partition": 2}})), Held, "partition"),
        ("StatefulSet.apps", strategy(json!({"rollingUpdate": {"partition": 1}})), Waiting, "replaced"),
        ("DaemonSet.apps", json!({"status": {"desiredNumberScheduled": 2}}), Waiting, "2 more pods"),
        ("Job.batch", json!({"status": condition("Complete", "True", "", "")}), Healthy, ""),
        (
            "Job.batch",
            json!({"status": condition("Failed", "True", "DeadlineExceeded", "")}),
            Stuck,
            "(DeadlineExceeded)",
        ),
        ("Job.batch", json!({"spec": {"suspend": true}}), Held, "suspend"),
        (
            "CronJob.batch",
            json!({"spec": {"concurrencyPolicy": "Forbid"}, "status": {"active": [{"name": "j"}]}}),
            Waiting,
            "Job j",
        ),
        (
            "Pod",
            json!({"status": condition("PodScheduled", "False", "Unschedulable", "no cpu.")}),
            Stuck,
            "(Unschedulable: no cpu)",
        ),
        ("Pod", json!({"spec": {"schedulingGates": [{"name": "g"}]}}), Held, "removed: g"),
        ("Pod", waiting("ContainerCreating"), Waiting, "kubelet"),
        ("Pod", waiting("ImagePullBackOff"), Stuck, "image of container app"),
        ("Pod", waiting("CrashLoopBackOff"), Stuck, "exited with 137 (OOMKilled)"),
        ("Pod", waiting("RunContainerError"), Stuck, "RunContainerError"),
        ("Pod", evicted("ReplicaSet"), Healthy, ""),
        ("Pod", evicted("Job"), Stuck, "Evicted"),
        ("Pod", deleted(NOW, &[]), Waiting, "kubelet on n"),
        ("Secret", deleted("2030-01-01T11:00:00Z", &["a.example/b"]), Stuck, "finalizer a.example/b"),
        ("PersistentVolumeClaim", json!({}), Stuck, "no StorageClass"),
        (
            "PersistentVolumeClaim",
            json!({"spec": {"storageClassName": "fast"}}),
            Waiting,
            "StorageClass fast",
        ),
        ("Node", json!({"status": condition("Ready", "Unknown", "", "silent")}), Stuck, "(silent)"),
        ("Service", json!({"spec": {"type": "LoadBalancer"}}), Waiting, "address"),
        (
            "HorizontalPodAutoscaler.autoscaling",
            json!({"status": condition("ScalingActive", "False", "x", "")}),
            Stuck,
            "metrics",
        ),
        ("PodDisruptionBudget.policy", json!({"status": {"desiredHealthy": 1}}), Waiting, "1 more pod"),
        ("Widget.example.com", json!({"status": {"password": "hunter2"}}), Healthy, ""),
        (
            "Widget.example.com",
            json!({"status": condition("Ready", "False", "Cold", "")}),
            Waiting,
            "Ready to hold (Cold)",
        ),
    ]
}

#[test]
fn each_kind_says_what_it_waits_for() {
    for (kind, object, health, expected) in cases() {
        let diagnosis = read(&key(kind), &object, NOW.parse().unwrap());
        let first = diagnosis.waits_for().into_iter().next().unwrap_or_default();
        assert!(diagnosis.health == health && first.contains(expected), "{kind} {object}: {diagnosis:?}");
        assert_eq!(first.is_empty(), health == Healthy, "{kind} {object}");
        assert!(!format!("{diagnosis:?}").contains("hunter2"), "{kind} {object}");
    }
}

#[test]
fn odd_fields_cause_no_panic_and_no_flood() {
    fn spoil(value: &mut Value, odd: &[Value], random: &mut StdRng) {
        match value {
            _ if *[true, false, false, false, false, false].choose(random).unwrap() => {
                *value = odd.choose(random).unwrap().clone();
            }
            Value::Object(fields) => fields.values_mut().for_each(|it| spoil(it, odd, random)),
            Value::Array(items) => items.iter_mut().for_each(|it| spoil(it, odd, random)),
            _ => {}
        }
    }
    let many = json!(vec![json!({"type": "x"}); 100]);
    let odd = [
        json!(null),
        json!(i64::MIN),
        json!(i64::MAX),
        json!("é".repeat(3000)),
        json!("9999-12-30T00:00:00Z"),
        many,
    ];
    for seed in 0..50 {
        let mut random = StdRng::seed_from_u64(seed);
        for (kind, mut object, ..) in cases() {
            spoil(&mut object, &odd, &mut random);
            let diagnosis = read(&key(kind), &object, NOW.parse().unwrap());
            let lines = [diagnosis.waits_for(), diagnosis.sees].concat();
            assert!(lines.len() <= 24 && lines.iter().all(|it| it.len() < 2500), "seed {seed}, {kind}");
        }
    }
}

#[test]
fn only_a_recent_warning_counts_and_none_quotes_a_container() {
    let after = |reason: &str, at: &str| {
        let mut diagnosis = Diagnosis::only(Waiting, "");
        let event = json!({"reason": reason, "message": "said", "lastTimestamp": at});
        causes::add_warnings(
            &mut diagnosis,
            &[Deserialize::deserialize(event).unwrap()],
            NOW.parse().unwrap(),
        );
        (diagnosis.health, format!("{diagnosis:?}").contains("said"))
    };
    assert_eq!(after("FailedMount", NOW), (Stuck, true));
    assert_eq!(after("FailedMount", "2030-01-01T11:00:00Z"), (Waiting, false));
    assert_eq!(after("FailedCreate", NOW), (Waiting, true));
    assert_eq!(after("Unhealthy", NOW), (Waiting, false));
}

#[test]
fn the_verdict_blames_the_deepest_of_the_worst() {
    let node = |kind: &str, health: Health, children| Explanation {
        key: Some(key(kind)),
        health: health.into(),
        waits_for: vec![format!("{kind}'s cure")],
        children,
        ..Explanation::default()
    };
    let pod = |health| vec![node("Quota", Absent, vec![]), node("Pod", health, vec![])];
    for (tree, expected) in [
        (node("Set", Stuck, pod(Stuck)), "Set shop/web is stuck: Pod shop/web waits for Pod's cure."),
        (node("Set", Stuck, pod(Waiting)), "Set shop/web is stuck: it waits for Set's cure."),
        (
            node("Set", Healthy, pod(Held)),
            "Set shop/web is healthy, but Pod shop/web is on hold: it waits for Pod's cure.",
        ),
        (node("Set", Healthy, pod(Healthy)), "Set shop/web is healthy."),
        (node("Job", Healthy, pod(Stuck)), "Job shop/web is healthy."),
        (node("Set", Absent, vec![]), "Set shop/web does not exist."),
    ] {
        assert_eq!(tree::verdict(&tree), expected);
    }
}
