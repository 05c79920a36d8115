use std::collections::BTreeSet;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use shoal_actors::{Cache, Controller, Key, Kind, Object, ReconcileRequest};

use super::endpoint_slice::{self, EndpointSlices, SliceSync};
use super::endpoints::{EndpointsController, Step, Write};
use super::leftovers::OrphanedEndpoints;
use super::mirror::{self, EndpointSliceMirroring};
use super::objects::{EndpointSlice, Endpoints};
use super::service_pods::Urgency;
use super::slices::{Annotations, SliceMetadata, SliceWrites};
use crate::testing::{merged, object, time};
use crate::views::service::Service;

fn pod(number: usize) -> Value {
    json!({
        "metadata": {
            "namespace": "shop", "name": format!("p{number}"), "uid": format!("u{number}"),
            "labels": {"app": "web"}, "creationTimestamp": time(0),
        },
        "spec": {"nodeName": "a"},
        "status": {
            "phase": "Running",
            "podIPs": [{"ip": format!("10.0.{}.{}", number / 256, number % 256)}, {"ip": format!("fd00::{number}")}],
            "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": time(5)}],
        },
    })
}

fn unready(number: usize) -> Value {
    let conditions = json!([{"type": "Ready", "status": "False", "lastTransitionTime": time(7)}]);
    merged(pod(number), json!({"status": {"conditions": conditions}}))
}

fn on(node: &str, number: usize) -> Value {
    merged(pod(number), json!({"spec": {"nodeName": node}}))
}

fn node(zone: &str, cpu: &str) -> Value {
    json!({
        "metadata": {"name": zone, "labels": {"topology.kubernetes.io/zone": zone}},
        "status": {"allocatable": {"cpu": cpu}, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

fn cache<K: Kind>(objects: &[Value]) -> Cache<K> {
    objects.iter().cloned().map(object::<K>).collect()
}

fn request() -> ReconcileRequest {
    ReconcileRequest::new(Key::new(&Service::resource(), &"shop".into(), &"web".into()), time(10))
}

/// The Service `web` and what belongs to it.
struct Fixture {
    services: Vec<Value>,
    pods: Vec<Value>,
    nodes: Vec<Value>,
    slices: Vec<Arc<Object<EndpointSlice>>>,
    endpoints: Vec<Value>,
    limit: usize,
    names: usize,
}

impl Fixture {
    fn new(patch: Value, pods: impl IntoIterator<Item = Value>) -> Self {
        let service = json!({
            "metadata": {"namespace": "shop", "name": "web", "uid": "web", "creationTimestamp": time(1)},
            "spec": {
                "selector": {"app": "web"}, "clusterIP": "10.96.0.9", "ipFamilies": ["IPv4"],
                "ports": [{"protocol": "TCP", "targetPort": 80}],
            },
        });
        let (services, pods) = (vec![merged(service, patch)], pods.into_iter().collect());
        let nodes = vec![node("a", "4"), node("b", "4")];
        Self { services, pods, nodes, slices: Vec::new(), endpoints: Vec::new(), limit: 100, names: 0 }
    }

    fn plan_slices(&self) -> endpoint_slice::Plan {
        let slicer = EndpointSlices {
            services: cache(&self.services),
            pods: cache(&self.pods),
            nodes: cache(&self.nodes),
            slices: self.slices.iter().cloned().collect(),
            shares: Default::default(),
            limit: self.limit,
        };
        slicer.plan(&request(), ()).unwrap()
    }

    fn plan_endpoints(&self) -> Option<Step> {
        let (services, pods) = (cache(&self.services), cache(&self.pods));
        let leftovers = Arc::new(OrphanedEndpoints::new(time(0)));
        EndpointsController { services, pods, endpoints: cache(&self.endpoints), leftovers }
            .plan(&request(), ())
            .unwrap()
    }

    fn plan_mirror(&self) -> mirror::Plan {
        let (services, endpoints) = (cache(&self.services), cache(&self.endpoints));
        let slices = self.slices.iter().cloned().collect();
        EndpointSliceMirroring { services, endpoints, slices, limit: self.limit }
            .plan(&request(), ())
            .unwrap()
    }

    fn apply(&mut self, metadata: &SliceMetadata, changes: &SliceWrites) {
        self.slices.retain(|slice| !changes.deletions.contains(slice));
        for (slice, content) in &changes.writes {
            self.names += 1;
            let name = slice.as_ref().map_or(format!("web-{}", self.names), |it| it.meta.name.to_string());
            self.slices.retain(|slice| slice.meta.name != name.as_str());
            let mut json =
                json!({"metadata": {"namespace": "shop", "name": name}, "addressType": content.family});
            content.put_in(&mut json, metadata, None);
            self.slices.push(object(json));
        }
    }

    /// One reconcile for the slices, after which a second must find nothing to do.
    fn slice(&mut self) -> Box<SliceSync> {
        let endpoint_slice::Plan::Sync(sync) = self.plan_slices() else { panic!("no upkeep") };
        self.apply(&sync.metadata, &sync.changes);
        let again = self.plan_slices();
        assert!(matches!(&again, endpoint_slice::Plan::Sync(it) if it.changes.is_empty()), "{again:?}");
        sync
    }

    /// The same for the Endpoints.
    fn list(&mut self) -> Option<Write> {
        let Step::Write(write) = self.plan_endpoints()? else { panic!("a deletion") };
        self.endpoints = vec![json!({"metadata": {"namespace": "shop", "name": "web"}})];
        write.desired.put_in(&mut self.endpoints[0]);
        assert!(self.plan_endpoints().is_none());
        Some(write)
    }

    /// Each slice as `family ports: pods`. A pod has `r`, `s` and `t` for its true conditions.
    fn sliced(&self) -> Vec<String> {
        let describe = |slice: &Arc<Object<EndpointSlice>>| {
            let ports: Vec<_> = slice.ports.iter().filter_map(|it| it.port).collect();
            let pods = slice.endpoints.iter().map(|endpoint| {
                let flags = [
                    (endpoint.conditions.ready, "r"),
                    (endpoint.conditions.serving, "s"),
                    (endpoint.conditions.terminating, "t"),
                ];
                let flags: String = flags
                    .iter()
                    .filter(|endpoint| endpoint.0 == Some(true))
                    .map(|endpoint| endpoint.1)
                    .collect();
                format!(" {}{flags}", endpoint.identity().1.map_or("", |uid| &uid[1..]))
            });
            format!("{} {ports:?}:{}", slice.address_type, pods.collect::<String>())
        };
        Vec::from_iter(BTreeSet::from_iter(self.slices.iter().map(describe)))
    }

    /// Each subset as `ports: pods`. A pod has `r` if it is ready.
    fn listed(&self) -> Vec<String> {
        let endpoints = object::<Endpoints>(self.endpoints[0].clone());
        let subsets = endpoints.subsets.iter().map(|subset| {
            let ports: Vec<_> = subset.ports.iter().filter_map(|it| it.port).collect();
            let pods = subset.entries().map(|(address, ready)| {
                format!(" {}{}", &address.identity().1.unwrap()[1..], if ready { "r" } else { "" })
            });
            format!("{ports:?}:{}", pods.collect::<String>())
        });
        Vec::from_iter(BTreeSet::from_iter(subsets))
    }

    /// The places that each endpoint serves, in the order of the pods.
    fn hinted(&self) -> String {
        let mut endpoints: Vec<_> = self.slices.iter().flat_map(|slice| &slice.endpoints).collect();
        endpoints.sort_by_key(|endpoint| endpoint.addresses[0].0);
        let hints = endpoints.iter().map(|endpoint| match &endpoint.hints {
            Some(hints) => {
                hints.for_zones.iter().chain(&hints.for_nodes).map(|it| it.name.as_str()).collect()
            }
            None => "-".to_owned(),
        });
        hints.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn pods_are_listed_by_their_state_and_ports() {
    let phase = |number, phase| merged(pod(number), json!({"status": {"phase": phase}}));
    let leaving = |pod| merged(pod, json!({"metadata": {"deletionTimestamp": time(9)}}));
    let serving = |number, list: &str, restart: Value, port: u16, protocol| {
        let ports = json!([{"name": "http", "containerPort": port, "protocol": protocol}]);
        merged(pod(number), json!({"spec": {list: [{"restartPolicy": restart, "ports": ports}]}}))
    };
    let named = json!({"name": "a", "protocol": "TCP", "targetPort": "http"});
    let cases: [(_, _, &[&str], &[&str]); _] = [
        (json!({}), vec![], &["IPv4 []:"], &[]),
        (
            json!({}),
            vec![pod(1), unready(2), leaving(pod(3)), leaving(unready(4)), phase(5, "Failed")],
            &["IPv4 [80]: 1rs 2 3st 4t"],
            &["[80]: 1r 2"],
        ),
        (
            json!({"publishNotReadyAddresses": true}),
            vec![phase(1, "Succeeded"), phase(2, "Failed"), unready(3), leaving(unready(4)), on("lost", 5)],
            &["IPv4 [80]: 3r 4rt 5rs"],
            &["[80]: 3r 4r 5r"],
        ),
        (json!({}), vec![on("lost", 1), pod(2)], &["IPv4 [80]: 2rs"], &["[80]: 1r 2r"]),
        (json!({}), vec![merged(pod(1), json!({"status": {"podIPs": null}}))], &["IPv4 []:"], &[]),
        (
            json!({}),
            vec![pod(1), merged(pod(2), json!({"status": pod(1)["status"]}))],
            &["IPv4 [80]: 1rs 2rs"],
            &["[80]: 1r 2r"],
        ),
        (
            json!({"ipFamilies": ["IPv6", "IPv4"]}),
            vec![merged(pod(1), json!({"status": {"podIPs": [{"ip": "10.0.0.1"}]}}))],
            &["IPv4 [80]: 1rs", "IPv6 []:"],
            &[],
        ),
        (json!({"ipFamilies": null}), vec![pod(1)], &["IPv4 [80]: 1rs"], &["[80]: 1r"]),
        (json!({"clusterIP": "None", "ports": null}), vec![pod(1)], &["IPv4 []: 1rs"], &["[]: 1r"]),
        (
            json!({"ports": [named]}),
            vec![
                serving(1, "containers", Value::Null, 81, "TCP"),
                serving(2, "initContainers", "Always".into(), 82, "TCP"),
                serving(3, "initContainers", Value::Null, 83, "TCP"),
                serving(4, "containers", Value::Null, 84, "UDP"),
            ],
            &["IPv4 [81]: 1rs", "IPv4 [82]: 2rs", "IPv4 []: 3rs 4rs"],
            &["[81]: 1r", "[82]: 2r"],
        ),
        (
            json!({"ports": [named, {"name": "b", "protocol": "TCP", "targetPort": 90}]}),
            vec![serving(1, "containers", Value::Null, 81, "TCP"), pod(2)],
            &["IPv4 [81, 90]: 1rs", "IPv4 [90]: 2rs"],
            &["[81]: 1r", "[90]: 1r 2r"],
        ),
    ];
    for (spec, pods, sliced, listed) in cases {
        let mut fixture = Fixture::new(json!({"spec": spec}), pods);
        fixture.slice();
        fixture.list();
        assert_eq!(fixture.sliced(), sliced, "{spec}");
        assert_eq!(fixture.listed(), listed, "{spec}");
    }
}

#[test]
fn only_additions_with_more_to_come_may_wait() {
    let pending = || merged(pod(9), json!({"status": {"podIPs": null, "conditions": []}}));
    let stuck = merged(pending(), json!({"metadata": {"creationTimestamp": time(-600)}}));
    let mut gated = unready(1);
    let conditions = gated["status"]["conditions"].as_array_mut().unwrap();
    conditions.push(json!({"type": "ContainersReady", "status": "True"}));
    let cases = [
        // The pods before, if there was a reconcile; the pods now; the urgency; and the trigger time.
        (None, vec![], Urgency::Placeholder, Some(1)),
        (None, vec![pending()], Urgency::Placeholder, Some(1)),
        (None, vec![unready(1), pending()], Urgency::Placeholder, Some(1)),
        (None, vec![gated.clone(), pending()], Urgency::Progress, Some(1)),
        (None, vec![gated], Urgency::Now, Some(1)),
        (None, vec![pod(1), pending()], Urgency::Progress, Some(1)),
        (None, vec![pod(1), stuck], Urgency::Now, Some(1)),
        (
            None,
            vec![merged(pod(1), json!({"metadata": {"creationTimestamp": time(10)}}))],
            Urgency::Now,
            Some(1),
        ),
        (Some(vec![]), vec![pod(1), unready(2)], Urgency::Progress, Some(5)),
        (Some(vec![unready(1)]), vec![pod(1), pending()], Urgency::Progress, Some(5)),
        (Some(vec![pod(1)]), vec![pod(1), pod(2)], Urgency::Now, Some(5)),
        (Some(vec![pod(1), pod(2)]), vec![unready(1), pod(2), pending()], Urgency::Now, Some(7)),
        (Some(vec![pod(1)]), vec![pod(2), pending()], Urgency::Now, Some(5)),
        (Some(vec![pod(1)]), vec![pending()], Urgency::Now, None),
    ];
    for (case, (before, pods, urgency, cause)) in cases.into_iter().enumerate() {
        let mut fixture = Fixture::new(json!({}), []);
        if let Some(before) = before {
            fixture.pods = before;
            fixture.slice();
            fixture.list();
        }
        fixture.pods = pods;
        let (sync, write) = (fixture.slice(), fixture.list().unwrap());
        let Annotations::WithTriggerTime(set_trigger_time) = sync.metadata.annotations else {
            panic!("no stamp")
        };
        let expected = (urgency, cause.map(time));
        assert_eq!(
            [(sync.urgency, set_trigger_time), (write.urgency, write.cause)],
            [expected; 2],
            "case {case}"
        );
    }
}

#[test]
fn one_pods_change_costs_one_write_and_any_change_one_reconcile() {
    for seed in 0..8 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut fixture = Fixture { limit: 4, ..Fixture::new(json!({}), (0..9).map(pod)) };
        fixture.slice();
        for round in 1..30 {
            let changes = [1, 1, 7][random.random_range(0..3)];
            for number in (round * 10..).take(changes) {
                let at = random.random_range(0..fixture.pods.len().max(1));
                match random.random_range(0..3) {
                    0 if !fixture.pods.is_empty() => drop(fixture.pods.remove(at)),
                    1 if !fixture.pods.is_empty() => fixture.pods[at]["status"]["conditions"] = json!([]),
                    _ => fixture.pods.push(pod(number)),
                }
            }
            let done = fixture.slice().changes;
            assert!(done.writes.len() + done.deletions.len() <= changes, "seed {seed}: {done:?}");
            let endpoints = fixture.slices.iter().flat_map(|slice| &slice.endpoints);
            let mut listed: Vec<_> = endpoints.map(|it| it.identity().1.unwrap().as_str()).collect();
            let mut expected: Vec<_> =
                fixture.pods.iter().map(|it| it["metadata"]["uid"].as_str().unwrap()).collect();
            listed.sort_unstable();
            expected.sort_unstable();
            assert_eq!(listed, expected, "seed {seed}");
            assert!(fixture.slices.iter().all(|slice| slice.endpoints.len() <= 4), "seed {seed}");
        }
    }
}

#[test]
fn slices_follow_the_service_and_go_with_it() {
    let cases = [
        // The Service's change, and the creations, updates and deletions.
        (json!({"metadata": {"labels": {"tier": "front"}}}), [0, 1, 0]),
        (json!({"metadata": {"labels": {"kubernetes.io/service-name": "other"}}}), [0, 0, 0]),
        (json!({"spec": {"ports": [{"protocol": "TCP", "targetPort": 81}]}}), [0, 1, 0]),
        (json!({"spec": {"selector": {"app": "none"}}}), [0, 1, 0]),
        (json!({"spec": {"ipFamilies": ["IPv6"]}}), [1, 0, 1]),
        (json!({"metadata": {"uid": "reborn"}}), [1, 0, 1]),
        (json!({"metadata": {"uid": "reborn", "deletionTimestamp": time(9)}}), [0, 0, 0]),
    ];
    let settled = || {
        let mut fixture = Fixture::new(json!({}), [pod(1)]);
        fixture.slice();
        fixture.list();
        fixture
    };
    for (patch, expected) in cases {
        let mut fixture = settled();
        fixture.services[0] = merged(fixture.services[0].take(), patch.clone());
        let SliceWrites { writes, deletions } = fixture.slice().changes;
        let created = writes.iter().filter(|(slice, _)| slice.is_none()).count();
        assert_eq!([created, writes.len() - created, deletions.len()], expected, "{patch}");
    }

    let doomed = |fixture: &Fixture| match fixture.plan_slices() {
        endpoint_slice::Plan::Ignore => (0, fixture.plan_endpoints().is_some()),
        endpoint_slice::Plan::DeleteIfOwnerIsGone(_, slices) => {
            (slices.len(), fixture.plan_endpoints().is_some())
        }
        plan => panic!("{plan:?}"),
    };
    for spec in [json!({"selector": null}), json!({"type": "ExternalName"})] {
        let fixture =
            Fixture { services: Fixture::new(json!({"spec": spec}), []).services, pods: vec![], ..settled() };
        assert_eq!(doomed(&fixture), (0, false), "{spec}");
    }
    let mut fixture = Fixture { services: vec![], ..settled() };
    assert_eq!(doomed(&fixture), (1, true));
    fixture.slices =
        vec![object(merged(fixture.slices[0].json().unwrap(), json!({"metadata": {"ownerReferences": []}})))];
    fixture.endpoints[0]["metadata"]["labels"] = json!({});
    assert_eq!(doomed(&fixture), (0, false), "an orphan, and a user's own");
}

#[test]
fn endpoints_are_left_over_only_after_their_service_went_or_before_the_replica_started() {
    let selecting = Fixture::new(json!({}), []).services.remove(0);
    let manual = merged(selecting.clone(), json!({"spec": {"selector": null}}));
    let cases = [
        // The Service that went at second 100, when the Endpoints were made, and from when they may go.
        (None, 0, Some(10)),
        (None, 1, None),
        (Some(&selecting), 101, Some(111)),
        (Some(&selecting), 160, None),
        (Some(&manual), 101, None),
    ];
    for (service, created, expected) in cases {
        let leftovers = OrphanedEndpoints::new(time(0));
        let service = service.cloned().map(object::<Service>);
        leftovers.note(&shoal_actors::Change::new(service.as_deref(), None), time(100));
        let endpoints =
            object::<Service>(json!({"metadata": {"name": "web", "creationTimestamp": time(created)}}));
        assert_eq!(
            leftovers.due(&request().key, &endpoints.meta),
            expected.map(time),
            "{service:?} {created}"
        );
        leftovers.note_made(&endpoints.meta);
        assert!(leftovers.due(&request().key, &endpoints.meta).is_some_and(|due| due < time(created)));
    }
}

#[test]
fn endpoints_are_capped_and_changes_beyond_the_cap_cost_nothing() {
    let mut fixture = Fixture::new(json!({}), (0..1005).map(|n| if n < 10 { unready(n) } else { pod(n) }));
    let counts = |write: Write| {
        let subset = &write.desired.subsets[0];
        (subset.addresses.len(), subset.not_ready_addresses.len(), write.desired.truncated)
    };
    assert_eq!(fixture.list().map(counts), Some((995, 5, true)));
    fixture.pods.extend((1005..1020).map(pod));
    assert_eq!(fixture.list().map(counts), Some((1000, 0, true)));
    assert_eq!(
        fixture.endpoints[0]["metadata"]["annotations"]["endpoints.kubernetes.io/over-capacity"],
        "truncated"
    );
    fixture.pods[0] = pod(0);
    assert_eq!(fixture.list().map(counts), None);
    fixture.pods.truncate(1000);
    assert_eq!(fixture.list().map(counts), Some((991, 9, false)));
}

#[test]
fn hints_follow_the_distribution_or_the_zones_cpu() {
    let auto =
        |key: &str| json!({"metadata": {"annotations": {format!("service.kubernetes.io/{key}"): "Auto"}}});
    let mode = || auto("topology-mode");
    let prefer = |what| json!({"spec": {"trafficDistribution": what}});
    let overruled =
        json!({"metadata": {"annotations": {"service.kubernetes.io/topology-aware-hints": "off"}}});
    let cases = [
        // The Service, zone b's CPU beside a's 4, the pods' nodes, their hints, and the Event.
        (prefer("PreferClose"), "4", "ab", "a b -", ""),
        (prefer("PreferSameZone"), "4", "aa", "a a -", ""),
        (prefer("PreferSameNode"), "4", "ab", "aa bb -", ""),
        (prefer("Other"), "4", "ab", "- - -", ""),
        (mode(), "4", "abab", "a b a b -", "has been enabled"),
        (auto("topology-aware-hints"), "4", "aaaa", "b b a a -", "has been enabled"),
        (merged(mode(), prefer("PreferSameNode")), "12", "aabb", "b a b b -", "has been enabled"),
        (merged(mode(), overruled), "4", "ab", "- - -", ""),
        (
            mode(),
            "4",
            "a",
            "- -",
            "Insufficient number of endpoints (1 endpoints, 2 zones), addressType: IPv4",
        ),
        (mode(), "4", "aab", "- - - -", "overload threshold (3 endpoints, 2 zones)"),
        (mode(), "0", "ab", "- - -", "Insufficient Node information"),
    ];
    for (service, cpu, nodes, hinted, event) in cases {
        let pods = (1..).zip(nodes.chars()).map(|(number, node)| on(&node.to_string(), number));
        let mut fixture = Fixture::new(service.clone(), pods.chain([unready(99)]));
        fixture.nodes[1] = node("b", cpu);
        let said: String = fixture.slice().events.iter().map(|event| event.message()).collect();
        assert_eq!(fixture.hinted(), hinted, "{service} {nodes}");
        assert!(said.contains(event) && said.is_empty() == event.is_empty(), "{service} {nodes}: {said}");
    }

    let mut fixture = Fixture { limit: 2, ..Fixture::new(mode(), (1..=8).map(pod)) };
    fixture.slice();
    fixture.pods.insert(0, pod(0));
    assert_eq!(fixture.slice().changes.writes.len(), 1, "loans go on where they are");
    fixture.nodes.pop();
    fixture.slice();
    assert_eq!(fixture.hinted(), ["-"; 9].join(" "));
}

#[test]
fn users_endpoints_are_mirrored_up_to_the_limit() {
    let address = |ip: &str, uid: &str| json!({"ip": ip, "targetRef": {"uid": uid}});
    let source = json!({
        "metadata": {"namespace": "shop", "name": "web", "uid": "e"},
        "subsets": [
            {"ports": [{"port": 80}], "addresses": [address("10.0.0.1", "u1"), address("fd00::2", "u2")]},
            {"ports": [{"port": 80}], "notReadyAddresses": [address("10.0.0.3", "u3"), address("x", "u4")]},
        ],
    });
    let manual = json!({"spec": {"selector": null}});
    let mut fixture = Fixture { endpoints: vec![source.clone()], ..Fixture::new(manual, []) };
    let cases = [
        (3, ["IPv4 [80]: 1r 3", "IPv6 [80]: 2r"], &["InvalidIPAddress"][..]),
        (2, ["IPv4 [80]: 1r", "IPv6 [80]: 2r"], &["InvalidIPAddress", "TooManyAddressesToMirror"]),
    ];
    for (limit, sliced, reasons) in cases {
        fixture.limit = limit;
        let mirror::Plan::Copy { metadata, changes, events, .. } = fixture.plan_mirror() else {
            panic!("no copy")
        };
        fixture.apply(&metadata, &changes);
        assert_eq!(fixture.sliced(), sliced);
        assert_eq!(Vec::from_iter(events.iter().map(|event| event.reason())), reasons);
        assert!(matches!(fixture.plan_mirror(), mirror::Plan::Copy { changes, .. } if changes.is_empty()));
    }

    let marked = |meta| vec![merged(source.clone(), json!({"metadata": meta}))];
    let manual = fixture.services.clone();
    let unmirrored = [
        (manual.clone(), vec![]),
        (manual.clone(), marked(json!({"labels": {"endpointslice.kubernetes.io/skip-mirror": "true"}}))),
        (manual, marked(json!({"annotations": {"control-plane.alpha.kubernetes.io/leader": ""}}))),
        (vec![], vec![source.clone()]),
        (Fixture::new(json!({}), []).services, vec![source.clone()]),
    ];
    for (case, objects) in unmirrored.into_iter().enumerate() {
        (fixture.services, fixture.endpoints) = objects;
        let is_missing = fixture.services.is_empty() || fixture.endpoints.is_empty();
        match fixture.plan_mirror() {
            mirror::Plan::DeleteIfOwnerIsGone(_, _, slices) => {
                assert!(is_missing && slices.len() == 2, "case {case}")
            }
            mirror::Plan::Delete(slices) => assert!(!is_missing && slices.len() == 2, "case {case}"),
            plan => panic!("case {case}: {plan:?}"),
        }
    }
}
