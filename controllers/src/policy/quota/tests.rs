use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::*;
use crate::testing::{merged, object, time};
use crate::views::replica_set::ReplicaSet;

fn named<K: Kind>(objects: &[Value]) -> Cache<K> {
    let name = |(index, json): (usize, &Value)| {
        let mut json = json.clone();
        json["metadata"]["name"] = format!("n{index}").into();
        json["metadata"]["namespace"] = "shop".into();
        object::<K>(json)
    };
    objects.iter().enumerate().map(name).collect()
}

fn request(second: i64) -> ReconcileRequest {
    ReconcileRequest::new(Key::new(&ResourceQuota::resource(), &"shop".into(), &"n0".into()), time(second))
}

/// The usage that a new quota gets, given the rest of its spec and the facts.
fn check(mut quotas: Quotas, mut spec: Value, mut facts: Facts, expected: Value) -> Plan {
    let names = || expected.as_object().unwrap().keys();
    spec["hard"] = names().map(|name| (name.clone(), "1")).collect();
    quotas.quotas = named(&[json!({"spec": spec})]);
    facts.confirmed_live = names().map(|name| name.as_str().into()).collect();
    let plan = quotas.plan(&request(0), facts).unwrap().unwrap();
    let used: Value =
        names().map(|name| (name.clone(), json!(plan.status.used.get(&name.as_str().into())))).collect();
    assert_eq!(used, expected, "{spec}");
    plan
}

fn with_devices(claims: &[Value], quotas: Quotas) -> (Quotas, Facts) {
    let device_claims = named::<ResourceClaim>(claims);
    let class = named::<DeviceClass>(&[json!({})]).all()[0].meta.clone();
    let everything = device_claims.all().iter().map(|it| it.meta.clone()).chain([class]).collect();
    let facts = Facts { resources: vec![ResourceClaim::resource()], ..Facts::default() };
    (Quotas { device_claims, everything, ..quotas }, facts)
}

fn asking(resources: Value) -> Value {
    json!({"spec": {"containers": [{"name": "app", "resources": resources}]}})
}

#[test]
fn pods_are_charged_while_they_may_run() {
    let requests = json!({"cpu": "250m", "memory": "512Mi", "hugepages-2Mi": "2Mi", "example.com/gpu": "1"});
    let pod = asking(json!({"requests": requests, "limits": {"cpu": "1", "ephemeral-storage": "1G"}}));
    let [mut done, mut leaving, mut lost] = [pod.clone(), pod.clone(), pod.clone()];
    done["status"]["phase"] = "Succeeded".into();
    leaving["metadata"] = json!({"deletionTimestamp": time(-10), "deletionGracePeriodSeconds": 30});
    lost["metadata"] = json!({"deletionTimestamp": time(-31), "deletionGracePeriodSeconds": 30});
    let expected = json!({
        "pods": "2", "count/pods": "4", "cpu": "500m", "requests.cpu": "500m", "limits.cpu": "2",
        "memory": "1Gi", "limits.memory": "0", "limits.ephemeral-storage": "2G", "hugepages-2Mi": "4Mi",
        "requests.hugepages-2Mi": "4Mi", "requests.example.com/gpu": "2",
    });
    let quotas = Quotas { pods: named(&[pod, done, leaving, lost]), ..Quotas::default() };
    assert_eq!(check(quotas, json!({}), Facts::default(), expected).requeue, Some(time(20)));
}

#[test]
fn scopes_narrow_what_is_counted() {
    let term = json!({"podAffinityTerm": {"namespaceSelector": {}}});
    let pods = [
        asking(json!({"limits": {"memory": "1"}})),
        asking(json!({"requests": {"cpu": "0", "example.com/gpu": "1"}})),
        json!({"spec": {"activeDeadlineSeconds": 5, "priorityClassName": "high"}}),
        json!({"spec": {"priorityClassName": "low", "resources": {"requests": {"cpu": "1"}}}}),
        json!({"spec": {"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}}),
    ];
    let claims = [json!({}), json!({"status": {"currentVolumeAttributesClassName": "high"}})];
    let select = |name: &str, operator: &str| json!({"scopeSelector": {"matchExpressions": [{"scopeName": name, "operator": operator, "values": ["high"]}]}});
    let cases = [
        (json!({"scopes": ["BestEffort"]}), "3", "0"),
        (json!({"scopes": ["NotBestEffort"]}), "2", "0"),
        (json!({"scopes": ["Terminating"]}), "1", "0"),
        (json!({"scopes": ["NotTerminating", "BestEffort"]}), "2", "0"),
        (json!({"scopes": ["CrossNamespacePodAffinity"]}), "1", "0"),
        (json!({"scopes": ["PriorityClass"]}), "2", "0"),
        (json!({"scopes": ["Newer"]}), "0", "0"),
        (select("PriorityClass", "In"), "1", "0"),
        (select("PriorityClass", "NotIn"), "4", "0"),
        (select("PriorityClass", "DoesNotExist"), "3", "0"),
        (select("VolumeAttributesClass", "In"), "0", "1"),
        (select("VolumeAttributesClass", "DoesNotExist"), "0", "1"),
    ];
    for (spec, pod_count, claim_count) in cases {
        let services = named(&[json!({"spec": {"type": "LoadBalancer"}})]);
        let quotas = Quotas { pods: named(&pods), claims: named(&claims), services, ..Quotas::default() };
        let expected =
            json!({"pods": pod_count, "persistentvolumeclaims": claim_count, "services.loadbalancers": "0"});
        check(quotas, spec, Facts::default(), expected);
    }
}

#[test]
fn storage_services_and_devices_are_counted() {
    let claim = |size: &str| json!({"spec": {"storageClassName": "gold", "resources": {"requests": {"storage": size}}}});
    let [mut shrunk, mut annotated] = [claim("1Gi"), claim("1Gi")];
    shrunk["status"]["allocatedResources"]["storage"] = "2Gi".into();
    annotated["metadata"]["annotations"]["volume.beta.kubernetes.io/storage-class"] = "tin".into();
    let service = |kind: &str, allocates: bool| json!({"spec": {"type": kind, "allocateLoadBalancerNodePorts": allocates, "ports": [{"nodePort": 30000}, {}]}});
    let services = [("ClusterIP", true), ("NodePort", true), ("LoadBalancer", true), ("LoadBalancer", false)];
    let quotas = Quotas {
        claims: named(&[claim("1073741823500m"), shrunk, annotated]),
        services: named(&services.map(|(kind, allocates)| service(kind, allocates))),
        ..Quotas::default()
    };
    let gpus = |count: i64| json!({"deviceClassName": "gpu", "count": count});
    let requests = json!([
        {"exactly": gpus(2)},
        {"exactly": {"deviceClassName": "nic", "allocationMode": "All"}},
        {"firstAvailable": [gpus(4), gpus(1)]},
    ]);
    let (quotas, facts) = with_devices(&[json!({"spec": {"devices": {"requests": requests}}})], quotas);
    let expected = json!({
        "persistentvolumeclaims": "3", "requests.storage": "4294967296",
        "gold.storageclass.storage.k8s.io/persistentvolumeclaims": "2",
        "tin.storageclass.storage.k8s.io/requests.storage": "1Gi",
        "services.nodeports": "5", "services.loadbalancers": "2",
        "gpu.deviceclass.resource.k8s.io/devices": "6", "nic.deviceclass.resource.k8s.io/devices": "32",
    });
    check(quotas, json!({}), facts, expected);
}

#[test]
fn a_name_that_cannot_be_counted_is_reported_once_and_spares_the_others() {
    let sets = named::<ReplicaSet>(&[json!({}), json!({})]).all();
    let quotas =
        || Quotas { everything: sets.iter().map(|it| it.meta.clone()).collect(), ..Quotas::default() };
    // ConfigMaps are served, but have yet to be listed.
    let resources = vec![ReplicaSet::resource(), Resource::of::<ConfigMap>()];
    let expected = json!({
        "count/replicasets.apps": "2", "configmaps": null, "count/replicasets": null, "limits.example.com/gpu": null,
    });
    let facts = || Facts { resources: resources.clone(), ..Facts::default() };
    let plan = check(quotas(), json!({}), facts(), expected);
    let unknown = Vec::from_iter(plan.events.iter().filter_map(|event| event.message().split('"').nth(1)));
    assert_eq!(unknown, ["count/replicasets", "limits.example.com/gpu"]);
    assert_eq!((plan.events.len(), plan.requeue), (2, Some(time(2))));
    let quotas = Quotas { quotas: Cache::from_iter([plan.quota]), ..quotas() };
    let again = quotas.plan(&request(2).remembering(plan.history), facts()).unwrap().unwrap();
    assert_eq!(again.events, []);
    assert_eq!(json!(again.status.used), json!({}), "no first count without a look");
}

#[test]
fn after_a_handover_usage_falls_only_after_a_live_check() {
    let status = json!({"hard": {"pods": "5", "cpu": "1"}, "used": {"pods": "3", "cpu": "1"}});
    let quota = json!({"spec": {"hard": {"pods": "9"}}, "status": status});
    let quotas = Quotas { quotas: named(&[quota]), pods: named(&[json!({})]), ..Quotas::default() };
    let first = quotas.plan(&request(0), Facts::default()).unwrap().unwrap();
    assert_eq!(json!(first.status), json!({"hard": {"pods": "9"}, "used": {"pods": "3"}}));
    assert_eq!(first.requeue, Some(time(2)));
    let facts = Facts { confirmed_live: ["pods".into()].into(), ..Facts::default() };
    let second = quotas.plan(&request(2).remembering(first.history), facts).unwrap().unwrap();
    assert_eq!((json!(second.status.used), second.requeue), (json!({"pods": "1"}), None));
}

fn emulating(minor: u16) -> FeatureGates {
    FeatureGates::new(Some(shoal_actors::KubernetesVersion::v1(minor)), &BTreeMap::new()).unwrap().0
}

#[test]
fn from_1_36_device_claims_are_charged_as_extended_resources() {
    let claim = |class: &str, count: i64| json!({"spec": {"devices": {"requests": [{"exactly": {"deviceClassName": class, "count": count}}]}}});
    let owners = json!([{"apiVersion": "v1", "kind": "Pod", "name": "n0", "uid": "pod", "controller": true}]);
    let generated = json!({"ownerReferences": owners, "annotations": {"resource.kubernetes.io/extended-resource-claim": "true"}});
    let generated = merged(claim("n0", 2), json!({"metadata": generated}));
    let pod =
        merged(asking(json!({"requests": {"example.com/gpu": "2"}})), json!({"metadata": {"uid": "pod"}}));
    let class = |name| {
        object(json!({"metadata": {"name": name}, "spec": {"extendedResourceName": "example.com/gpu"}}))
    };
    let cases = [
        (35, json!({}), vec![generated.clone(), claim("n0", 10)], json!(["2", null])),
        (36, json!({}), vec![generated.clone()], json!(["2", "2"])),
        (
            36,
            json!({}),
            vec![generated.clone(), claim("n0", 10), claim("n1", 100), claim("nic", 7)],
            json!(["112", "12"]),
        ),
        (36, json!({}), vec![generated.clone(), generated], json!(["4", "4"])),
        (36, json!({"scopes": ["NotTerminating"]}), vec![claim("n0", 10)], json!(["2", "0"])),
    ];
    for (minor, spec, claims, used) in cases {
        let (quotas, facts) =
            with_devices(&claims, Quotas { pods: named(std::slice::from_ref(&pod)), ..Quotas::default() });
        let quotas = Quotas {
            device_classes: ["n0", "n1"].map(class).into_iter().collect(),
            gates: emulating(minor),
            ..quotas
        };
        let expected = json!({"requests.example.com/gpu": used[0], "requests.deviceclass.resource.kubernetes.io/n0": used[1]});
        check(quotas, spec, facts, expected);
    }
    let unlisted = Facts { resources: vec![ResourceClaim::resource()], ..Facts::default() };
    check(
        Quotas { gates: emulating(36), ..Quotas::default() },
        json!({}),
        unlisted,
        json!({"requests.example.com/gpu": null}),
    );
}

#[test]
fn from_1_37_what_a_resize_moves_between_containers_counts_once() {
    let sized = |a, b| json!([{"name": "a", "resources": {"requests": {"cpu": a}}}, {"name": "b", "resources": {"requests": {"cpu": b}}}]);
    let pod =
        [json!({"spec": {"containers": sized("2", "1")}, "status": {"containerStatuses": sized("1", "2")}})];
    for (minor, used) in [(36, "4"), (37, "3")] {
        let quotas = Quotas { pods: named(&pod), gates: emulating(minor), ..Quotas::default() };
        check(quotas, json!({}), Facts::default(), json!({"cpu": used}));
    }
}
