use serde_json::{Value, json};

use super::balancer::{AllocationPlan, Allocations, allocate};
use super::*;
use crate::testing::{merged, object, time};
use crate::views::node::PROVIDED_IPS;
use crate::views::service::{BALANCER_CLEANUP, Service};

fn node(patch: Value) -> NodeRef {
    object(merged(json!({"metadata": {"name": "a"}}), patch))
}

fn machine(ips: &[&str]) -> Machine {
    let addresses = ips.iter().map(|ip| Address::InternalIp(ip.parse().unwrap())).collect();
    Machine { addresses, zone: Some("z".into()), ..Machine::new("static://a") }
}

#[test]
fn a_node_gets_its_addresses_before_it_loses_the_taint() {
    let machine = machine(&["192.0.2.1", "192.0.2.2"]);
    let new = json!({
        "metadata": {"annotations": {PROVIDED_IPS: "192.0.2.2"}},
        "spec": {"taints": [{"key": node::UNINITIALIZED}, {"key": "gpu", "effect": "NoSchedule"}]},
        "status": {"addresses": [{"type": "Hostname", "address": "a"}]},
    });
    let step = |patch, machine| node::step(&node(merged(new.clone(), patch)), machine);
    let Some(node::Step::SetAddresses(addresses)) = step(json!({}), Some(&machine)) else { panic!() };
    assert_eq!(Vec::from_iter(addresses.iter().map(|it| it.address.as_str())), ["192.0.2.2", "a"]);
    let addressed = json!({"status": {"addresses": addresses}});
    let Some(node::Step::Initialize(patch)) = step(addressed.clone(), Some(&machine)) else { panic!() };
    assert_eq!(
        patch["spec"],
        json!({"providerID": "static://a", "taints": [{"key": "gpu", "effect": "NoSchedule"}]})
    );
    assert_eq!(patch["metadata"]["labels"]["topology.kubernetes.io/zone"], "z");
    assert_eq!(step(merged(addressed, patch.clone()), Some(&machine)), None);
    assert_eq!(step(patch, None), None);
    assert!(matches!(step(json!({}), None), Some(node::Step::Wait(_))));
    let stranger = json!({"metadata": {"annotations": {PROVIDED_IPS: "192.0.2.9"}}});
    assert!(matches!(step(stranger, Some(&machine)), Some(node::Step::Wait(_))));
}

#[test]
fn only_an_unready_node_of_a_removed_machine_is_deleted() {
    use MachineState::*;
    use lifecycle::Step::*;
    let cases = [
        (Some("False"), false, Some(Removed), Some(Delete)),
        (Some("Unknown"), true, Some(Removed), Some(Delete)),
        (Some("True"), false, Some(Removed), None),
        (None, false, Some(Removed), None),
        (Some("False"), false, None, None),
        (Some("False"), false, Some(Running), None),
        (Some("False"), false, Some(ShutDown), Some(Taint)),
        (Some("False"), true, Some(ShutDown), None),
        (Some("True"), true, Some(ShutDown), Some(Untaint)),
    ];
    for (ready, tainted, state, expected) in cases {
        let conditions = Vec::from_iter(ready.map(|ready| json!({"type": "Ready", "status": ready})));
        let taints = Vec::from_iter(tainted.then(|| json!({"key": lifecycle::SHUTDOWN})));
        let node = node(json!({"spec": {"taints": taints}, "status": {"conditions": conditions}}));
        assert_eq!(lifecycle::step(&node, state), expected, "{ready:?} {tainted} {state:?}");
    }
}

#[test]
fn each_range_needs_a_next_hop_of_its_family() {
    let spec = json!({"spec": {"podCIDRs": ["10.0.0.0/24", "fd00::/64"]}});
    for (ips, hops, unavailable) in [
        (["2001:db8::1", "192.0.2.1"], "192.0.2.1,2001:db8::1", "False"),
        (["192.0.2.1", "192.0.2.2"], "192.0.2.1", "True"),
    ] {
        let patch = route::update(&node(spec.clone()), &machine(&ips), time(0)).unwrap().patch;
        assert_eq!(patch["metadata"]["annotations"][NEXT_HOPS], hops);
        assert_eq!(patch["status"]["conditions"][0]["status"], unavailable);
        assert!(route::update(&node(merged(spec.clone(), patch)), &machine(&ips), time(1)).is_none());
    }
}

fn service(name: &str, patch: Value) -> Arc<Object<Service>> {
    let metadata = json!({"name": name, "uid": name, "resourceVersion": "5"});
    object(merged(
        json!({"metadata": metadata, "spec": {"type": "LoadBalancer", "ipFamilies": ["IPv4"]}}),
        patch,
    ))
}

fn showing(ip: &str, spec: Value) -> Value {
    let status = json!({"loadBalancer": {"ingress": [{"ip": ip}]}});
    json!({"metadata": {"finalizers": [BALANCER_CLEANUP]}, "spec": spec, "status": status})
}

/// Allots from 10.0.0.1 to 10.0.0.3 and an IPv6 range, and tells the outcome in words.
fn outcome(services: Vec<Arc<Object<Service>>>, allocations: Allocations) -> (String, Allocations) {
    let pools = ["10.0.0.1/32", "10.0.0.2/31", "10.0.0.3/32", "fd00::/8"].map(|it| it.parse().unwrap());
    let reserved: std::collections::BTreeMap<shoal_actors::Uid, Value> =
        serde_json::from_value(json!(allocations)["reserved"].take()).unwrap();
    let missing = reserved.into_keys().filter(|uid| services.iter().all(|it| it.meta.uid != *uid));
    let gone = missing.map(|uid| (uid, shoal_actors::Absent::assumed())).collect();
    let AllocationPlan { allocations, assign, unserved } = allocate(services, &pools, allocations, &gone);
    let given = assign.iter().map(|(service, ips)| format!("{}={ips:?}", service.meta.name));
    let words: Vec<_> =
        given.chain(unserved.iter().map(|(service, _)| format!("{}!", service.meta.name))).collect();
    (words.join(" "), serde_json::from_value(json!(allocations)).unwrap())
}

#[test]
fn services_get_what_is_free() {
    let spec = |spec| json!({"spec": spec});
    let cases = [
        (json!({}), "a=[10.0.0.1] b=[10.0.0.2]"),
        (spec(json!({"loadBalancerIP": "10.0.0.1"})), "b=[10.0.0.1] a=[10.0.0.2]"),
        (spec(json!({"loadBalancerIP": "10.9.9.9"})), "a=[10.0.0.1] b!"),
        (spec(json!({"loadBalancerIP": "soon"})), "a=[10.0.0.1] b!"),
        (spec(json!({"ipFamilies": ["IPv6", "IPv4"]})), "a=[10.0.0.1] b=[fd00::, 10.0.0.2]"),
        (spec(json!({"type": "ClusterIP", "externalIPs": ["10.0.0.1", "10.0.0.2", "10.0.0.3"]})), "a!"),
        (showing("10.0.0.1", json!({"loadBalancerClass": "other"})), "a=[10.0.0.2]"),
        (showing("10.9.9.9", json!({})), "a=[10.0.0.1]"),
        (showing("10.0.0.1", json!({"type": "Novel"})), "a=[10.0.0.2]"),
        (spec(json!({"type": "Novel"})), "a=[10.0.0.1]"),
        (showing("10.0.0.1", json!({"loadBalancerIP": "10.0.0.3"})), "b=[10.0.0.3] a=[10.0.0.2]"),
        (showing("10.0.0.1", json!({"loadBalancerIP": "10.9.9.9"})), "a=[10.0.0.2] b!"),
    ];
    for (b, expected) in cases {
        let services = vec![service("a", json!({})), service("b", b.clone())];
        assert_eq!(outcome(services, Allocations::default()).0, expected, "{b}");
    }
}

#[test]
fn a_reservation_lasts_while_its_write_can_land_and_freed_addresses_come_last() {
    let plain = |name| service(name, json!({}));
    let (_, allocations) = outcome(vec![plain("b")], Allocations::default());
    let rival = || service("a", json!({"spec": {"loadBalancerIP": "10.0.0.1"}}));
    assert_eq!(outcome(vec![rival(), plain("b")], allocations.clone()).0, "b=[10.0.0.1] a!");
    let edited = service("b", json!({"metadata": {"resourceVersion": "6"}}));
    assert_eq!(outcome(vec![rival(), edited], allocations.clone()).0, "a=[10.0.0.1] b=[10.0.0.2]");
    let others = ["c", "d", "e", "f"].map(plain).into();
    assert_eq!(outcome(others, allocations).0, "c=[10.0.0.2] d=[10.0.0.3] e=[10.0.0.1] f!");
}

/// Every later version must read this record, and write one that this version reads.
#[test]
fn the_golden_record_keeps_its_reservation_and_round_trips() {
    let text = include_str!("../../tests/golden/load-balancers.json").trim_end();
    let allocations: Allocations = serde_json::from_str(text).unwrap();
    assert_eq!(serde_json::to_string(&allocations).unwrap(), text);
    let metadata = json!({"uid": "6f1c2d3e-0000-4000-8000-000000000001", "resourceVersion": "41"});
    let reserved_service = service("a", json!({"metadata": metadata}));
    assert_eq!(outcome(vec![reserved_service], allocations).0, "a=[198.51.100.10, 2001:db8:1::1]");
}
