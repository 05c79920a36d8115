use serde_json::{Value, json};

use super::*;
use crate::pods::PodRef;
use crate::testing::{object, time};
use crate::views::pod::DELETION_COST;

const NOW: i64 = 1000;

fn set(replicas: i32) -> Value {
    json!({
        "metadata": {"name": "web", "uid": "web", "generation": 4},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": "web"}},
            "template": {"metadata": {"labels": {"app": "web"}}},
        },
    })
}

fn owner(uid: &str) -> Value {
    json!([{"uid": uid, "controller": true}])
}

/// A pod of the set, made `age` seconds ago and changed by the words in `traits`.
fn pod(name: &str, age: i64, traits: &str) -> PodRef {
    let mut pod = json!({"metadata": {
        "name": name, "uid": name, "labels": {"app": "web"}, "ownerReferences": owner("web"),
        "creationTimestamp": time(NOW - age),
    }});
    for word in traits.split_whitespace() {
        match word {
            "ready" => {
                let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": time(NOW - age)});
                pod["status"]["conditions"] = json!([ready]);
            }
            "unschedulable" => {
                pod["status"]["conditions"] = json!([{"type": "PodScheduled", "status": "False"}])
            }
            "ContainerCreating" | "ErrImagePull" => {
                pod["status"]["containerStatuses"] = json!([{"state": {"waiting": {"reason": word}}}])
            }
            "restarted" => pod["status"]["initContainerStatuses"] = json!([{"restartCount": 1}]),
            "Failed" | "Succeeded" => pod["status"]["phase"] = word.into(),
            "deleted" => pod["metadata"]["deletionTimestamp"] = json!(time(NOW)),
            "cheap" => pod["metadata"]["annotations"] = json!({DELETION_COST: "-1"}),
            "canary" => pod["metadata"]["labels"]["track"] = "canary".into(),
            "orphan" => pod["metadata"]["ownerReferences"] = json!([]),
            "sibling's" => pod["metadata"]["ownerReferences"] = owner("sibling"),
            "relabeled" => pod["metadata"]["labels"] = json!({}),
            node => pod["spec"]["nodeName"] = node.strip_prefix('@').unwrap().into(),
        }
    }
    object(pod)
}

fn planned(sets: &[Value], pods: &[PodRef]) -> Plan<ReplicaSet> {
    let cache = sets.iter().cloned().map(object).collect();
    // A node's zone is the first letter of its name.
    let node = |name: &str| json!({"metadata": {"name": name, "labels": {"zone": name[..1], "host": name}}});
    let nodes = ["x1", "x2", "y1", "y2"].into_iter().map(|name| object(node(name))).collect();
    plan::plan(
        object(sets[0].clone()),
        &cache,
        &pods.iter().cloned().collect(),
        &nodes,
        Default::default(),
        time(NOW),
    )
}

fn scaling(sets: &[Value], pods: &[PodRef]) -> Scaling<ReplicaSet> {
    let Plan::Scale(scaling) = planned(sets, pods) else { panic!("claims are due") };
    scaling
}

fn summary(plan: Plan<ReplicaSet>) -> String {
    let names = |metas: &[shoal_actors::Meta]| metas.iter().map(|it| it.name.as_str()).collect::<String>();
    match plan {
        Plan::Claim(claims) => {
            format!("adopt [{}] release [{}]", names(&claims.adopt), names(&claims.release))
        }
        Plan::Scale(Scaling { step: Some(Step::Create(count)), .. }) => format!("create {count}"),
        Plan::Scale(Scaling { step: Some(Step::Delete(pods)), .. }) => {
            format!("delete {}", pods.iter().map(|(it, _)| it.meta.name.as_str()).collect::<String>())
        }
        Plan::Scale(Scaling { requeue: Some(at), .. }) => {
            format!("wait {}", at.duration_since(time(NOW)).as_secs())
        }
        Plan::Scale(_) => "rest".into(),
    }
}

#[test]
fn a_set_moves_towards_its_size() {
    let failures = |ages: &[i64]| ages.iter().map(|age| pod(&age.to_string(), *age, "Failed")).collect();
    let unready = || (0..500).map(|at| pod(&at.to_string(), 9, "")).collect();
    let cases: Vec<(i32, Vec<PodRef>, &str)> = vec![
        (1, vec![pod("a", 9, "ready")], "rest"),
        (3, vec![pod("a", 9, "")], "create 2"),
        (i32::MAX, vec![], "create 500"),
        (i32::MAX, vec![pod("a", 9, "ready"), pod("b", 9, "")], "create 499"),
        (150_001, unready(), "rest"),
        (150_000, unready(), "create 500"),
        (1, vec![pod("a", 9, "deleted")], "create 1"),
        (1, vec![pod("a", 9, "ready"), pod("b", 9, "")], "delete b"),
        (1, vec![pod("a", 9, "orphan"), pod("b", 9, "relabeled")], "adopt [a] release [b]"),
        (1, vec![pod("a", 9, "sibling's"), pod("b", 9, "orphan relabeled")], "create 1"),
        (1, vec![pod("a", 9, "orphan deleted"), pod("b", 9, "orphan Failed")], "create 1"),
        (1, vec![pod("a", 9, "relabeled Failed")], "create 1"),
        // Back-off.
        (1, failures(&[9]), "create 1"),
        (1, failures(&[0]), "wait 1"),
        (1, vec![pod("a", 0, "Succeeded")], "wait 1"),
        (1, vec![pod("a", 0, "Failed deleted")], "create 1"),
        (1, failures(&[1, 3, 4]), "wait 3"),
        (1, failures(&[4, 6, 7]), "create 1"),
        (1, failures(&Vec::from_iter(0..200)), "wait 64"),
        (1, failures(&[1, 700, 800]), "create 1"),
        (5, failures(&[0]), "create 4"),
        (2, vec![pod("a", 1, "Failed"), pod("b", 2, "ready"), pod("c", 3, "Failed")], "create 1"),
    ];
    for (replicas, pods, expected) in cases {
        assert_eq!(summary(planned(&[set(replicas)], &pods)), expected, "{replicas} {pods:?}");
    }
}

#[test]
fn a_deleted_set_only_updates_its_status() {
    let mut set = set(3);
    set["metadata"]["deletionTimestamp"] = json!(time(0));
    let scaling = scaling(&[set], &[pod("a", 9, "orphan"), pod("b", 9, "relabeled"), pod("c", 9, "")]);
    assert_eq!((scaling.step, scaling.status.replicas), (None, 1));
}

#[test]
fn the_status_counts_pods_and_wakes_for_the_next_available_one() {
    let mut set = set(4);
    set["spec"]["minReadySeconds"] = 10.into();
    set["spec"]["template"]["metadata"]["labels"]["new"] = "label".into();
    let pods = [pod("a", 10, "ready"), pod("b", 7, "ready"), pod("c", 2, "ready"), pod("d", 50, "")];
    let Scaling { status, requeue, .. } = scaling(&[set], &pods);
    let expected = json!({
        "replicas": 4, "fullyLabeledReplicas": 0, "readyReplicas": 3, "availableReplicas": 1,
        "observedGeneration": 4, "conditions": [],
    });
    assert_eq!((json!(status), requeue), (expected, Some(time(NOW + 3))));
}

fn siblings(replicas: i32, others: i32) -> [Value; 2] {
    let mut sets = [set(replicas), set(others)];
    sets[1]["metadata"] = json!({"name": "sibling", "uid": "sibling"});
    sets.iter_mut().for_each(|set| set["metadata"]["ownerReferences"] = owner("deployment"));
    sets
}

#[test]
fn pods_go_first_from_nodes_that_siblings_share() {
    let pods = [pod("a", 9, "@one"), pod("b", 9, "@two"), pod("c", 9, "@two sibling's")];
    assert_eq!(summary(planned(&siblings(1, 1), &pods)), "delete b");
}

#[test]
fn a_scale_down_keeps_pods_spread() {
    let over = |key: &str| json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": "web"}}});
    let mut by_track = over("zone");
    by_track["matchLabelKeys"] = json!(["track"]);
    let (zones, even) = (json!([over("zone")]), ["@x1", "@x2", "@y1", "@y2"]);
    let cases: [(_, _, &[&str], _); _] = [
        (json!([]), 2, &even, "ab"),
        (json!([{"topologyKey": "zone"}]), 2, &even, "ab"),
        (zones.clone(), 2, &even, "ac"),
        (zones.clone(), 2, &["@x1", "@y1", "@y2", "@y2"], "cd"),
        (zones.clone(), 2, &["@x1", "@x2", "@y1 ready", "@y2 ready"], "ab"),
        (zones.clone(), 2, &["@x1", "@x2", "@y1 cheap", "@y2 cheap"], "cd"),
        (zones.clone(), 2, &["@x1 cheap", "@x2", "@y1", "@y2"], "ac"),
        (zones.clone(), 2, &["@x1", "@lost", "@unknown"], "b"),
        (zones, 1, &["@x1", "@y1", "@y2 sibling's"], "b"),
        (json!([by_track]), 1, &["@x1 canary", "@y1 canary", "@y2 sibling's"], "a"),
        (json!([over("host"), over("zone")]), 4, &["@x1", "@x1", "@x2", "@x2", "@y1", "@y2"], "ac"),
    ];
    for (constraints, replicas, sketches, expected) in cases {
        let mut sets = siblings(replicas, 1);
        sets[0]["spec"]["template"]["metadata"]["labels"]["track"] = "canary".into();
        sets[0]["spec"]["template"]["spec"] = json!({"topologySpreadConstraints": constraints});
        let pods = Vec::from_iter(('a'..).zip(sketches).map(|(name, it)| pod(&name.to_string(), 9, it)));
        assert_eq!(
            summary(planned(&sets, &pods)),
            format!("delete {expected}"),
            "{constraints} {sketches:?}"
        );
    }
}

#[test]
fn only_a_status_that_nothing_waits_for_may_be_late() {
    // The sibling's size, the available pods before and now, and whether the write may wait.
    let cases = [(0, 0, 0, true), (0, 0, 1, true), (0, 1, 2, false), (0, 2, 1, false), (1, 0, 1, false)];
    for (others, before, after, expected) in cases {
        let mut sets = siblings(2, others);
        sets[0]["status"] = json!({"availableReplicas": before});
        let pods = [0, 1].map(|at| pod(&at.to_string(), 9, if at < after { "ready" } else { "" }));
        assert_eq!(scaling(&sets, &pods).may_defer, expected, "{others} {before} {after}");
    }
}

#[test]
fn the_status_of_a_set_whose_pods_are_stuck_is_its_last() {
    let cases = [
        (["ready", "ContainerCreating"], true),
        (["unschedulable", ""], true),
        (["ready", "unschedulable"], false),
        (["ErrImagePull", "restarted"], false),
    ];
    for (traits, expected) in cases {
        let pods = [0, 1].map(|at| pod(&at.to_string(), 9, traits[at]));
        assert_eq!(scaling(&siblings(2, 0), &pods).may_defer, expected, "{traits:?}");
    }
}

#[test]
fn a_replication_controller_selects_by_a_plain_map() {
    let mut json = set(1);
    json["spec"]["selector"] = json!({"app": "web"});
    let pods = Cache::from_iter([pod("a", 9, "orphan"), pod("b", 9, "orphan relabeled")]);
    let plan = plan::plan::<ReplicationController>(
        object(json),
        &Cache::default(),
        &pods,
        &Cache::default(),
        Default::default(),
        time(NOW),
    );
    assert!(matches!(plan, Plan::Claim(claims) if claims.adopt.len() == 1));
}

#[test]
fn from_1_35_a_replica_set_counts_its_terminating_pods() {
    fn counted<K: PodSet>(selector: Value, minor: u16) -> Option<i32> {
        let mut json = set(1);
        (json["spec"]["selector"], json["status"]) = (selector, json!({"terminatingReplicas": 9}));
        let traits = ["ready", "deleted", "deleted Failed", "deleted relabeled", "deleted orphan"];
        let pods = traits.into_iter().map(|it| pod(it, 9, it)).collect();
        let features = FeatureGates::default().at(shoal_actors::KubernetesVersion::v1(minor));
        let plan =
            plan::plan::<K>(object(json), &Cache::default(), &pods, &Cache::default(), features, time(NOW));
        let Plan::Scale(scaling) = plan else { panic!("claims are due") };
        scaling.status.terminating_replicas
    }
    assert_eq!(
        [34, 35].map(|minor| counted::<ReplicaSet>(json!({"matchLabels": {"app": "web"}}), minor)),
        [None, Some(1)]
    );
    assert_eq!(counted::<ReplicationController>(json!({"app": "web"}), 35), None);
}
