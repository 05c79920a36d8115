use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_shard::{Freshness, Revision};

use super::informer::{ListDiff, StoreUpdate};
use super::{Cache, CachedObject, ChangeBatch, FreshnessBarrier, Informer, Informers};
use crate::object::tests::{BY_NODE, Pod, Set};
use crate::object::{Key, Kind, Meta, Namespace, Object, Selector};

fn pod(name: &str, uid: &str, revision: u64) -> CachedObject {
    let metadata = json!({"name": name, "uid": uid, "resourceVersion": revision.to_string()});
    Arc::new(Object::<Pod>::from_json(&json!({"metadata": metadata})).unwrap())
}

fn list(informer: &Informer, revision: u64, objects: &[CachedObject]) {
    informer.replace(ListDiff {
        began: Instant::now(),
        revision: Revision(revision),
        changed: objects.iter().filter(|entry| !informer.has(entry.meta())).cloned().collect(),
        names: objects
            .iter()
            .map(|entry| (Namespace::default(), entry.meta().name.clone()))
            .collect::<HashSet<_>>(),
        is_initial: informer.sync_state().synced_at.is_none(),
    });
}

fn is_reached(barrier: &FreshnessBarrier, informer: &Arc<Informer>) -> bool {
    barrier.wait_for(std::slice::from_ref(informer)).now_or_never().is_some()
}

fn barrier_at(revision: u64) -> FreshnessBarrier {
    FreshnessBarrier::new(Freshness::Marks([("pods".into(), Revision(revision))].into()))
}

#[test]
fn a_barrier_holds_until_the_cache_reaches_the_handover_revision() {
    let informer = Arc::new(Informer::of::<Pod>());
    assert!(!is_reached(&barrier_at(0), &informer), "an empty cache is not a synced one");
    list(&informer, 10, &[]);
    let barrier = barrier_at(12);
    informer.apply(vec![StoreUpdate::Put(pod("a", "1", 11))], Revision(11));
    assert!(!is_reached(&barrier, &informer));
    informer.apply(vec![], Revision(12));
    assert!(is_reached(&barrier, &informer));
}

#[test]
fn without_a_reachable_revision_only_a_later_list_passes() {
    for raise in [|| FreshnessBarrier::new(Freshness::Unknown), || barrier_at(u64::MAX)] {
        let informer = Arc::new(Informer::of::<Pod>());
        list(&informer, 10, &[]);
        let barrier = raise();
        informer.apply(vec![StoreUpdate::Put(pod("a", "1", 99))], Revision(99));
        assert!(!is_reached(&barrier, &informer));
        list(&informer, 100, &[]);
        assert!(is_reached(&barrier, &informer));
    }
}

#[test]
fn the_handover_revision_covers_every_change_seen_and_no_more() {
    let informer = Informer::of::<Pod>();
    list(&informer, 10, &[pod("a", "1", 5)]);
    assert_eq!(informer.handover_revision(), Revision(10), "the first list may hide a deletion");
    informer.apply(vec![], Revision(20));
    list(&informer, 30, &[pod("a", "1", 5)]);
    assert_eq!(informer.handover_revision(), Revision(10), "nothing changed");
    list(&informer, 40, &[pod("a", "1", 35)]);
    assert_eq!(informer.handover_revision(), Revision(35));
    list(&informer, 50, &[]);
    assert_eq!(informer.handover_revision(), Revision(50), "a deletion has no date of its own");
}

#[test]
fn a_relist_reports_what_the_watch_missed() {
    let informer = Informer::of::<Pod>();
    list(&informer, 10, &[pod("same", "s", 1), pod("gone", "g", 2), pod("reborn", "r1", 3)]);
    let (sender, seen) = std::sync::mpsc::channel();
    informer.add_handler(Arc::new(move |batch: &ChangeBatch| {
        let uid = |side: &Option<CachedObject>| {
            side.as_ref().map_or("-".into(), |entry| entry.meta().uid.to_string())
        };
        batch.iter().for_each(|it| sender.send(format!("{}>{}", uid(&it.old), uid(&it.new))).unwrap());
    }));
    list(&informer, 20, &[pod("same", "s", 1), pod("reborn", "r2", 15)]);
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), ["g>-", "r1>-", "->r2"]);
}

fn random_labels(random: &mut StdRng) -> Value {
    let pairs = ["a", "b", "c"].into_iter().filter_map(|key| {
        let value = random.random_range(0..3);
        (value > 0).then(|| (key.to_owned(), json!(value.to_string())))
    });
    Value::Object(pairs.collect())
}

#[test]
fn indexes_agree_with_a_scan() {
    fn names<K: Kind>(objects: impl IntoIterator<Item = Arc<Object<K>>>) -> Vec<Key> {
        objects.into_iter().map(|object| object.meta.key()).collect()
    }
    for seed in 0..20 {
        let mut random = StdRng::seed_from_u64(seed);
        let (pods, sets) = (Cache::<Pod>::default(), Cache::<Set>::default());
        let mut model = BTreeMap::new();
        for _ in 0..150 {
            let [namespace, name, uid, node] =
                [2, 8, 2, 3].map(|count| random.random_range(0..count).to_string());
            let json = json!({
                "metadata": {"namespace": namespace, "name": name, "uid": uid, "labels": random_labels(&mut random)},
                "spec": {"nodeName": node, "selector": {"matchLabels": random_labels(&mut random)}},
            });
            let pod = Arc::new(Object::<Pod>::from_json(&json).unwrap());
            let set = Arc::new(Object::<Set>::from_json(&json).unwrap());
            let Meta { namespace, name, labels, .. } = pod.meta.clone();
            if random.random_ratio(1, 4) {
                [&pods.store, &sets.store]
                    .iter()
                    .for_each(|it| it.write().remove(&namespace, &name, &mut vec![]));
                model.remove(&pod.meta.key());
            } else {
                pods.store.write().put(pod.clone(), &mut vec![]);
                sets.store.write().put(set.clone(), &mut vec![]);
                model.insert(pod.meta.key(), (pod, set));
            }

            let near = || model.values().filter(|(pod, _)| pod.meta.namespace == namespace).cloned();
            let selector = Selector::deserialize(&json["spec"]["selector"]).unwrap();
            let selected = near().map(|it| it.0).filter(|pod| selector.matches(&pod.meta.labels));
            assert_eq!(names(pods.select(&namespace, &selector)), names(selected), "seed {seed}");
            let selecting = near().map(|it| it.1).filter(|set| set.selector().unwrap().matches(&labels));
            assert_eq!(names(sets.selecting(&namespace, &labels)), names(selecting), "seed {seed}");
            let on_node = model.values().map(|it| it.0.clone()).filter(|pod| pod.spec.node_name == *node);
            assert_eq!(names(pods.find(&BY_NODE, &node.as_str().into())), names(on_node), "seed {seed}");
        }
    }
}

#[test]
fn a_deletion_is_remembered_while_it_is_needed_and_until_a_restore() {
    let informer = Informer::of::<Pod>();
    informer.deletions.enable();
    list(&informer, 10, &[pod("a", "needed", 1), pod("b", "unneeded", 2), pod("c", "back", 3)]);
    list(&informer, 20, &[]);
    list(&informer, 30, &[pod("c", "back", 25)]);
    let remembered =
        || ["needed", "unneeded", "back"].map(|uid| informer.deletions.get(&uid.into()).is_some());
    for (minutes, expected) in [(1, [true, true, false]), (3, [true, false, false])] {
        let later = Instant::now() + std::time::Duration::from_mins(minutes);
        informer.deletions.expire(later, |uid| *uid == "needed");
        assert_eq!(remembered(), expected, "{minutes}");
    }
    informer.invalidate();
    assert_eq!(remembered(), [false; 3]);
}

#[test]
fn a_successor_reports_only_what_its_own_list_lacks() {
    let informers = Informers::default();
    let first = informers.add_discovered(Pod::resource());
    list(&first, 10, &[pod("stays", "s", 1), pod("goes", "g", 2)]);
    let (sender, deleted) = std::sync::mpsc::channel();
    informers.add_handler(move |batch| {
        let gone = batch.iter().filter(|change| change.new.is_none()).flat_map(|change| &change.old);
        gone.for_each(|entry| sender.send(entry.meta().name.to_string()).unwrap());
    });
    let second = informers.add_discovered(Pod::resource());
    assert_eq!((second.store.read().len(), deleted.try_iter().count()), (2, 0));
    list(&second, 20, &[pod("stays", "s", 1)]);
    assert_eq!(Vec::from_iter(deleted.try_iter()), ["goes"]);
}

#[test]
fn an_unserved_resource_may_have_objects_unless_it_was_seen_empty() {
    for (listed, expected) in [(None, true), (Some(vec![pod("a", "1", 1)]), true), (Some(vec![]), false)] {
        let informer = Informer::of::<Pod>();
        listed.iter().for_each(|objects| list(&informer, 10, objects));
        assert!(!informer.is_unserved_with_objects());
        informer.sync_state.send_modify(|sync_state| sync_state.unserved = true);
        assert_eq!(Cache::<Pod>::of(&informer).is_unserved_with_objects(), expected);
    }
}
