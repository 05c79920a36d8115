use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};
use shoal_actors::Resource;
use shoal_actors::inspect::{Caches, InspectedObject};
use shoal_proto::v1::Health::*;
use shoal_proto::v1::{KeyState, KeyStatus, Outcome};

use super::*;

const NOW: &str = "2030-01-01T12:00:00Z";
const HOUR_AGO: &str = "2030-01-01T11:00:00Z";
const EXCEEDED: &str = r#"pods "web-x" is forbidden: exceeded quota: compute, requested: limits.cpu=1,pods=1, used: limits.cpu=2,pods=2, limited: limits.cpu=2,pods=2"#;
const DEAD_WEBHOOK: &str =
    r#"Internal error occurred: failed calling webhook "a.example": failed to call webhook: refused"#;
const CLASS: &str = "StorageClass.storage.k8s.io";
const CLAIM: &str = "PersistentVolumeClaim";
const BUDGET: &str = "PodDisruptionBudget.policy";
const AUTOSCALER: &str = "HorizontalPodAutoscaler.autoscaling";
const WEBHOOKS: &str = "ValidatingWebhookConfiguration.admissionregistration.k8s.io";
const INGRESS: &str = "Ingress.networking.k8s.io";

fn resource(kind: &str) -> Resource {
    let is_namespaced = !["Node", "Namespace", "PersistentVolume", CLASS, WEBHOOKS].contains(&kind);
    let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
    Resource::new(group, "v1", kind, &kind.to_lowercase(), is_namespaced)
}

/// An object that was just made, in the namespace `shop` if it has one. Its label `app` is its name, up to a hyphen.
fn object(kind: &str, name: &str, mut json: Value) -> Value {
    let namespace = resource(kind).is_namespaced().then_some("shop");
    let metadata = json!({
        "namespace": namespace.unwrap_or_default(), "name": name, "uid": format!("{kind} {name}"),
        "creationTimestamp": NOW, "labels": {"app": name.split('-').next()},
    });
    for (field, value) in metadata.as_object().unwrap() {
        if json["metadata"][field].is_null() {
            json["metadata"][field] = value.clone();
        }
    }
    json["kind"] = kind.into();
    json
}

fn web(kind: &str, json: Value) -> Value {
    object(kind, "web", json)
}

fn owned(kind: &str, name: &str, mut json: Value) -> Value {
    let owner = resource(kind);
    json["metadata"]["ownerReferences"] = json!([{
        "apiVersion": owner.api_version(), "kind": owner.kind(), "name": name, "uid": format!("{kind} {name}"), "controller": true,
    }]);
    json
}

fn inspected(json: &Value) -> Option<InspectedObject> {
    InspectedObject::from_json(&resource(json["kind"].as_str()?), json).ok()
}

/// A cluster that caches the kinds of `objects`, and those that the tests look for in vain.
fn cluster(objects: &[Value], failures: Failures) -> Cluster {
    let caches = Caches::default();
    for kind in ["Pod", CLAIM, CLASS, "Service", "Deployment.apps"] {
        caches.seed(&resource(kind), []);
    }
    for object in objects.iter().filter_map(inspected) {
        caches.seed(&object.meta().resource.clone(), [object]);
    }
    Cluster::new(caches, failures, NOW.parse().unwrap())
}

fn condition(kind: &str, status: &str, reason: &str, message: &str) -> Value {
    json!({"conditions": [{"type": kind, "status": status, "reason": reason, "message": message}]})
}

fn pod(name: &str, ready: &str, since: &str) -> Value {
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": since}]});
    let containers = json!([{"ports": [{"name": "http", "protocol": "TCP"}]}]);
    object("Pod", name, json!({"spec": {"nodeName": "n", "containers": containers}, "status": status}))
}

fn service(selects: &str, target: Value) -> Value {
    let ports = json!([{"port": 80, "protocol": "TCP", "targetPort": target}]);
    web("Service", json!({"spec": {"selector": {"app": selects}, "ports": ports}}))
}

fn ingress(service: &str, port: u32) -> Value {
    let path = json!({"path": "/", "backend": {"service": {"name": service, "port": {"number": port}}}});
    web(INGRESS, json!({"spec": {"rules": [{"host": "shop.example", "http": {"paths": [path]}}]}}))
}

/// A Deployment that lacks its one pod, and its ReplicaSet with that status.
fn lacking(name: &str, status: Value) -> Vec<Value> {
    let spec = json!({"replicas": 1, "template": {"metadata": {"labels": {"app": name}}}});
    let set = object("ReplicaSet.apps", &format!("{name}-a"), json!({"spec": spec, "status": status}));
    vec![object("Deployment.apps", name, json!({"spec": spec})), owned("Deployment.apps", name, set)]
}

fn refused(message: &str) -> Value {
    condition("ReplicaFailure", "True", "FailedCreate", message)
}

/// Some objects, the health of the first, and a part of its root cause.
type Case = (Vec<Value>, Health, &'static str);

fn workload_cases() -> Vec<Case> {
    let three = json!({"replicas": 3});
    let counts = |updated, available| json!({"replicas": 3, "updatedReplicas": updated, "availableReplicas": available, "updateRevision": "b"});
    let deployment = |json| vec![web("Deployment.apps", json)];
    let strategy = |it| {
        vec![web(
            "StatefulSet.apps",
            json!({"spec": {"replicas": 3, "updateStrategy": it}, "status": counts(1, 3)}),
        )]
    };
    let with_pods = |pods: &[Value]| {
        let pods = pods.iter().map(|pod| owned("ReplicaSet.apps", "web-a", pod.clone()));
        Vec::from_iter(lacking("web", json!({})).into_iter().chain(pods))
    };
    let overdue = |mut objects: Vec<Value>| {
        objects[0]["status"] = condition("Progressing", "False", "ProgressDeadlineExceeded", "");
        objects
    };
    let failed = |reason, message| {
        object(
            "Pod",
            "web-f",
            json!({"spec": {"nodeName": "n"}, "status": {"phase": "Failed", "reason": reason, "message": message}}),
        )
    };
    let (starting, evicted) = (pod("web-s", "False", NOW), failed("Evicted", ""));
    let job = |json| vec![web("Job.batch", json)];
    let run = |name, end, created| {
        let job = json!({"metadata": {"creationTimestamp": created}, "status": condition(end, "True", "DeadlineExceeded", "")});
        owned("CronJob.batch", "web", object("Job.batch", name, job))
    };
    let cron = web("CronJob.batch", json!({}));
    vec![
        (deployment(json!({"spec": three, "status": counts(3, 3)})), Healthy, ""),
        (deployment(json!({"spec": three, "status": counts(3, 2)})), Waiting, "1 more pod to be"),
        (deployment(json!({"spec": three, "status": counts(1, 3)})), Waiting, "2 pods of an older"),
        (deployment(json!({"metadata": {"generation": 2}})), Waiting, "latest change"),
        (deployment(json!({"spec": {"paused": true, "replicas": 1}})), Held, "resume"),
        (overdue(deployment(json!({}))), Stuck, "deadline"),
        (
            with_pods(std::slice::from_ref(&starting)),
            Waiting,
            "A Pod of Deployment shop/web waits for its readiness",
        ),
        (
            overdue(with_pods(std::slice::from_ref(&starting))),
            Stuck,
            "A Pod of Deployment shop/web waits for its readiness",
        ),
        (
            overdue(lacking("web", refused(EXCEEDED))),
            Stuck,
            "shop/compute has no room: it allows limits.cpu=2,pods=2,",
        ),
        (
            lacking("web", refused("failed quota: q: must specify cpu")),
            Stuck,
            "shop/q, a pod must specify cpu",
        ),
        (
            lacking("web", refused("status unknown for quota: q, resources: pods")),
            Stuck,
            "shop/q is not counted",
        ),
        (lacking("web", refused("exceeded quota: ")), Stuck, "mended: exceeded quota"),
        (
            lacking("web", refused(r#"admission webhook "b" denied the request: no"#)),
            Stuck,
            "webhook b denies writes, as in: no",
        ),
        (
            with_pods(&[starting.clone(), failed("OutOfcpu", "Pod was rejected")]),
            Stuck,
            "on n rejects pods (OutOfcpu",
        ),
        (with_pods(&[starting, evicted.clone()]), Waiting, "readiness"),
        (with_pods(&[evicted]), Stuck, "Evicted"),
        (strategy(json!({"type": "OnDelete"})), Held, "delete 2 pods"),
        (strategy(json!({"rollingUpdate": {"partition": 2}})), Held, "partition"),
        (strategy(json!({"rollingUpdate": {"partition": 1}})), Waiting, "replaced"),
        (
            vec![web("DaemonSet.apps", json!({"status": {"desiredNumberScheduled": 2}}))],
            Waiting,
            "2 more pods",
        ),
        (job(json!({"status": condition("Complete", "True", "", "")})), Healthy, ""),
        (
            job(json!({"status": condition("Failed", "True", "DeadlineExceeded", "")})),
            Stuck,
            "(DeadlineExceeded)",
        ),
        (job(json!({"spec": {"suspend": true}})), Held, "suspend"),
        (
            vec![cron.clone(), run("web-1", "Complete", HOUR_AGO), run("web-2", "Failed", NOW)],
            Stuck,
            "A Job of CronJob",
        ),
        // Only the CronJob controller can read a schedule.
        (vec![cron, run("web-1", "Failed", HOUR_AGO), run("web-2", "Complete", NOW)], Unknown, ""),
    ]
}

fn pod_cases() -> Vec<Case> {
    let plain = |json| vec![web("Pod", json)];
    let killed = |at| json!({"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": at, "message": "hunter2"}});
    let restarted = |count, at| json!({"name": "app", "restartCount": count, "state": {"running": {}}, "lastState": killed(at)});
    let since = |time, ready, status: Value| {
        let mut pod = pod("web", ready, time);
        pod["status"]["containerStatuses"] = json!([status]);
        vec![pod]
    };
    let run =
        json!({"exitCode": 1, "startedAt": "2030-01-01T11:51:00Z", "finishedAt": "2030-01-01T11:53:00Z"});
    let looping = json!({"restartCount": 200, "lastState": {"terminated": run}});
    let mounting = |optional| {
        let volumes = json!([{"secret": {"secretName": "lgoin", "optional": optional}}]);
        vec![
            web("Pod", json!({"spec": {"nodeName": "n", "volumes": volumes}})),
            object("Secret", "login", json!({})),
        ]
    };
    let container = |ready, status| since(NOW, ready, status);
    let waiting = |reason, message| json!({"name": "app", "state": {"waiting": {"reason": reason, "message": message}}});
    let deleted = |at, finalizers: &[&str]| json!({"metadata": {"deletionTimestamp": at, "finalizers": finalizers}, "spec": {"nodeName": "n"}});
    let silent = object("Node", "n", json!({"status": condition("Ready", "Unknown", "", "silent")}));
    let claiming = |claim| {
        let volumes = json!([{"persistentVolumeClaim": {"claimName": claim}}]);
        web(
            "Pod",
            json!({"spec": {"volumes": volumes}, "status": condition("PodScheduled", "False", "Unschedulable", "")}),
        )
    };
    let claim = |class, created| {
        object(
            CLAIM,
            "data",
            json!({"metadata": {"creationTimestamp": created}, "spec": {"storageClassName": class}}),
        )
    };
    let fast = |mode| object(CLASS, "fast", json!({"provisioner": "csi.example", "volumeBindingMode": mode}));
    vec![
        (
            plain(
                json!({"status": condition("PodScheduled", "False", "Unschedulable", "no cpu. preemption: no")}),
            ),
            Stuck,
            "(Unschedulable: no cpu)",
        ),
        (plain(json!({"spec": {"schedulingGates": [{"name": "g"}]}})), Held, "removed: g"),
        (plain(json!({"metadata": {"creationTimestamp": HOUR_AGO}})), Stuck, "No scheduler"),
        (plain(json!({"spec": {"nodeName": "n"}})), Waiting, "the kubelet to start it"),
        (container("False", waiting("RunContainerError", "hunter2")), Stuck, "RunContainerError"),
        (container("False", restarted(1, NOW)), Stuck, "exited with 137 (OOMKilled)"),
        (container("True", restarted(5, NOW)), Stuck, "exited with 137 (OOMKilled)"),
        (container("True", restarted(1, NOW)), Healthy, ""),
        (container("False", restarted(5, HOUR_AGO)), Waiting, "readiness"),
        (vec![pod("web", "False", HOUR_AGO)], Stuck, "readiness"),
        (since(HOUR_AGO, "False", json!({"state": {"running": {"startedAt": NOW}}})), Waiting, "readiness"),
        (since(HOUR_AGO, "False", json!({"state": {"terminated": {"exitCode": 0}}})), Healthy, ""),
        (since("2030-01-01T11:58:00Z", "True", looping.clone()), Stuck, "exited with 1"),
        (since("2030-01-01T11:54:00Z", "True", looping), Healthy, ""),
        (mounting(false), Stuck, "Secret shop/lgoin does not exist (did you mean login?)"),
        (mounting(true), Waiting, "the kubelet to start it"),
        (vec![pod("web", "False", HOUR_AGO), silent.clone()], Stuck, "Node n is not ready (silent)"),
        (plain(deleted(NOW, &[])), Waiting, "kubelet on n"),
        (vec![web("Pod", deleted(HOUR_AGO, &[])), silent], Stuck, "Node n is not ready"),
        (vec![web("Secret", deleted(HOUR_AGO, &["a.example/b"]))], Stuck, "finalizer a.example/b"),
        (vec![claim("", NOW)], Stuck, "no StorageClass"),
        (vec![claim("fast", NOW), fast("Immediate")], Waiting, "csi.example"),
        (vec![claim("fast", HOUR_AGO), fast("Immediate")], Stuck, "csi.example"),
        (vec![claim("fast", HOUR_AGO), fast("WaitForFirstConsumer")], Held, "a pod that uses it"),
        (vec![claim("fsat", NOW), fast("Immediate")], Stuck, "fsat does not exist (did you mean fast?)"),
        (vec![claim("fsat", HOUR_AGO), fast("Immediate")], Stuck, "fsat does not exist (did you mean fast?)"),
        (vec![claiming("data"), claim("fsat", NOW)], Stuck, "StorageClass fsat"),
        (vec![claiming("dtaa"), claim("fast", NOW)], Stuck, "shop/dtaa does not exist (did you mean data?)"),
        (vec![claiming("data"), claim("fast", NOW), fast("WaitForFirstConsumer")], Stuck, "No node fits"),
    ]
}

fn other_cases() -> Vec<Case> {
    let (ready, unready) = (pod("web-1", "True", NOW), pod("web-1", "False", HOUR_AGO));
    let numbered = service("web", json!(80));
    let mut cordoned = object("Node", "n", json!({"status": condition("Ready", "True", "", "")}));
    cordoned["spec"]["unschedulable"] = true.into();
    let budget = |name, allowed| {
        let status =
            json!({"currentHealthy": 1, "desiredHealthy": 1 - allowed, "disruptionsAllowed": allowed});
        object(BUDGET, name, json!({"spec": {"selector": {"matchLabels": {"app": "web"}}}, "status": status}))
    };
    let autoscaler = |target, status| {
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": target});
        vec![
            web(AUTOSCALER, json!({"spec": {"scaleTargetRef": target}, "status": status})),
            web("Deployment.apps", json!({})),
        ]
    };
    let mut recovering = budget("a", 0);
    recovering["status"]["expectedPods"] = 2.into();
    recovering["status"]["conditions"] =
        json!([{"type": "DisruptionAllowed", "status": "False", "lastTransitionTime": NOW}]);
    let at_zero =
        web("Deployment.apps", json!({"spec": {"template": {"metadata": {"labels": {"app": "web"}}}}}));
    let widget = |status| vec![web("Widget.example.com", json!({"status": status}))];
    vec![
        (vec![service("web", json!("http")), ready.clone()], Healthy, ""),
        (vec![service("web", json!("htpp")), ready.clone()], Stuck, "named htpp (did you mean http?)"),
        (vec![service("wbe", json!(80)), ready.clone()], Stuck, "app=wbe (did you mean app=web?)"),
        (vec![numbered.clone(), unready.clone()], Stuck, "Pod shop/web-1 waits for its readiness"),
        ([vec![numbered.clone()], lacking("web", refused(EXCEEDED))].concat(), Stuck, "compute has no room"),
        (vec![numbered.clone(), at_zero], Held, "Deployment shop/web to want a pod"),
        (vec![web("Service", json!({"spec": {"type": "ExternalName"}}))], Healthy, ""),
        (vec![web("Service", json!({"spec": {"type": "LoadBalancer"}}))], Waiting, "address"),
        (
            vec![web("Service", json!({})), object("EndpointSlice.discovery.k8s.io", "other", json!({}))],
            Stuck,
            "no backend",
        ),
        (vec![web("Endpoints", json!({})), service("wbe", json!(80))], Stuck, "app=wbe"),
        (vec![web("Endpoints", json!({"subsets": [{"addresses": [{}]}]}))], Healthy, ""),
        (vec![ingress("web", 80), numbered.clone(), ready.clone()], Healthy, ""),
        (vec![ingress("web", 80), service("wbe", json!(80))], Stuck, "app=wbe"),
        (vec![ingress("wbe", 80), numbered.clone()], Stuck, "does not exist (did you mean web?)"),
        (
            vec![ingress("web", 81), numbered, ready.clone()],
            Stuck,
            "a port 81 in Service shop/web, which has only 80",
        ),
        (
            vec![cordoned.clone(), ready.clone(), budget("a", 0)],
            Stuck,
            "needs 1 healthy pod, and has 1, so it allows 0 evictions; on n it keeps web-1",
        ),
        (vec![cordoned.clone(), ready.clone(), budget("a", 1)], Held, "uncordon"),
        (vec![cordoned.clone(), ready.clone(), recovering], Waiting, "blocks a drain"),
        (
            vec![object("Node", "n", json!({"status": condition("Ready", "False", "KubeletNotReady", "")}))],
            Waiting,
            "not ready",
        ),
        (vec![cordoned.clone(), unready, budget("a", 0)], Held, "uncordon"),
        (vec![cordoned, ready, budget("a", 1), budget("b", 1)], Stuck, "more than one budget"),
        (autoscaler("web", condition("ScalingActive", "False", "x", "")), Stuck, "metrics"),
        (autoscaler("wbe", json!({})), Stuck, "(did you mean web?)"),
        (vec![web(BUDGET, json!({"status": {"desiredHealthy": 1}}))], Waiting, "1 more pod"),
        (widget(json!({"password": "hunter2"})), Unknown, ""),
        (widget(condition("Ready", "True", "", "")), Healthy, ""),
        (widget(condition("Ready", "False", "Cold", "")), Waiting, "Ready to hold (Cold)"),
    ]
}

fn cases() -> Vec<Case> {
    [workload_cases(), pod_cases(), other_cases()].concat()
}

#[test]
fn each_object_is_traced_to_its_root_cause() {
    for (objects, health, expected) in cases() {
        let (cluster, first) =
            (cluster(&objects, Failures::default()), Examined::from(inspected(&objects[0]).unwrap()));
        let assessment = cluster.assess(&first.key()).unwrap();
        let causes = Vec::from_iter(assessment.causes.iter().map(|it| it.text.as_str()));
        let is_expected = assessment.health == health && causes.concat().contains(expected);
        assert!(
            is_expected && causes.len() == usize::from(health >= Waiting),
            "{:?} {causes:?}: {}",
            assessment.health,
            json!(objects)
        );
        assert!(!format!("{:?}", diagnose(&first, &cluster)).contains("hunter2"), "{}", objects[0]);
    }
}

#[test]
fn without_a_cache_of_pods_a_service_is_unknown() {
    let (caches, service) = (Caches::default(), inspected(&service("web", json!(80))).unwrap());
    let diagnosis =
        diagnose(&service.into(), &Cluster::new(caches, Failures::default(), NOW.parse().unwrap()));
    assert!(diagnosis.health == Unknown && diagnosis.sees[0].contains("cannot see pods"), "{diagnosis:?}");
}

#[test]
fn objects_are_grouped_by_cause_and_stand_for_those_that_they_control() {
    let evicted = object("Pod", "fine-x", json!({"status": {"phase": "Failed", "reason": "Evicted"}}));
    let others = vec![
        object(WEBHOOKS, "policy", json!({"webhooks": [{"name": "a.example"}]})),
        object("StatefulSet.apps", "db", json!({})),
        object("ReplicaSet.apps", "fine", json!({})),
        owned("ReplicaSet.apps", "fine", evicted),
        service("a", json!(80)),
    ];
    let stuck = [
        lacking("a", refused(DEAD_WEBHOOK)),
        lacking("b", refused(&format!("{DEAD_WEBHOOK} again"))),
        lacking("c", refused(EXCEEDED)),
    ];
    let failing = KeyStatus {
        key: Some(shoal_proto::v1::Key::new("apps", "StatefulSet", "shop", "db")),
        state: KeyState::Failing.into(),
        failures: 2,
        last: Some(Outcome { error: DEAD_WEBHOOK.into(), ..Outcome::default() }),
        ..KeyStatus::default()
    };
    let cluster = cluster(&[stuck.concat(), others].concat(), Failures::from_iter([failing]));
    let listed =
        |filter| Vec::from_iter(problems(&cluster, &filter).iter().map(|it| format!("{:?}", it.objects)));
    let widest = "{Service shop/web, Deployment shop/a, Deployment shop/b, StatefulSet shop/db}";
    assert_eq!(listed(ProblemFilter::default()), [widest, "{Deployment shop/c}"]);
    let cause = problems(&cluster, &ProblemFilter::default()).remove(0).cause;
    assert_eq!(
        cause,
        "The webhook a.example of ValidatingWebhookConfiguration policy cannot be called: refused"
    );

    let of_kind = |group: &str, kind: &str| ProblemFilter {
        kind: Some((group.into(), kind.into())),
        ..Default::default()
    };
    assert_eq!(
        listed(of_kind("apps", "ReplicaSet")),
        ["{ReplicaSet shop/a-a, ReplicaSet shop/b-a}", "{ReplicaSet shop/c-a}"]
    );
    assert_eq!(listed(of_kind("", "Pod")), [""; 0]);
    let labels = shoal_actors::Selector::parse("app=c").unwrap();
    assert_eq!(listed(ProblemFilter { labels, ..Default::default() }), ["{Deployment shop/c}"]);
    assert_eq!(listed(ProblemFilter { namespace: Some("other".into()), ..Default::default() }), [""; 0]);
}

#[test]
fn circles_and_long_chains_of_owners_end() {
    for length in [1, 2, 5000] {
        let link = |at: usize| {
            let waiting =
                json!({"metadata": {"deletionTimestamp": HOUR_AGO, "finalizers": ["foregroundDeletion"]}});
            owned(
                "ConfigMap",
                &((at + 1) % length).to_string(),
                object("ConfigMap", &at.to_string(), waiting),
            )
        };
        let cluster = cluster(&Vec::from_iter((0..length).map(link)), Failures::default());
        let found = problems(&cluster, &ProblemFilter::default());
        assert!(!found.is_empty() && found.iter().all(|it| !it.objects.is_empty()), "{length}: {found:?}");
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
        json!(u32::MAX),
        json!("é".repeat(3000)),
        json!("9999-12-30T00:00:00Z"),
        many,
    ];
    for seed in 0..30 {
        let mut random = StdRng::seed_from_u64(seed);
        for (mut objects, ..) in cases() {
            for object in &mut objects {
                ["spec", "status"].iter().for_each(|part| spoil(&mut object[part], &odd, &mut random));
            }
            let cluster = cluster(&objects, Failures::default());
            let diagnosis = diagnose(&inspected(&objects[0]).unwrap().into(), &cluster);
            let causes =
                problems(&cluster, &ProblemFilter::default()).into_iter().map(|it| it.cause).collect();
            let lines = [diagnosis.waits_for(), diagnosis.sees, causes].concat();
            assert!(
                lines.len() <= 30 && lines.iter().all(|it| it.len() < 2500),
                "seed {seed}, {}",
                objects[0]
            );
        }
    }
}

#[test]
fn a_warning_adds_detail_only_to_its_own_wait_and_quotes_no_container() {
    let after = |pod: Value, reason: &str| {
        let cluster = cluster(&[], Failures::default());
        let mut diagnosis = diagnose(&inspected(&pod).unwrap().into(), &cluster);
        let event = json!({"reason": reason, "message": "said", "lastTimestamp": HOUR_AGO}).to_string();
        add_warnings(&mut diagnosis, &[serde_json::from_str(&event).unwrap()], cluster.now);
        let all = format!("{:?} {:?}", diagnosis.waits_for(), diagnosis.sees);
        (diagnosis.health, all.contains(reason), all.contains("said"))
    };
    assert_eq!(
        after(web("Pod", json!({"spec": {"nodeName": "n"}})), "FailedAttachVolume"),
        (Waiting, true, true)
    );
    assert_eq!(after(pod("web", "False", NOW), "FailedAttachVolume"), (Waiting, false, false));
    assert_eq!(after(pod("web", "False", NOW), "Unhealthy"), (Waiting, true, false));
}
