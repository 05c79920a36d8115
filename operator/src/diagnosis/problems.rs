//! Finds all that is stuck, and groups it by root cause.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use shoal_actors::inspect::{InspectedObject, KindCache};
use shoal_actors::{Key, Labels, Namespace, Selector};
use shoal_proto::v1::Health;

use super::{Assessment, Cluster, decision};

/// These say no more than their Service does.
const DERIVED: [(&str, &str); 2] = [("", "Endpoints"), ("discovery.k8s.io", "EndpointSlice")];

/// Which objects to list. Their causes may lie anywhere.
#[derive(Default)]
pub struct ProblemFilter {
    pub namespace: Option<Namespace>,
    pub labels: Selector,
    /// A group and a kind.
    pub kind: Option<(String, String)>,
}

/// A root cause, and what it holds up.
#[derive(Debug)]
pub struct Problem {
    pub cause: String,
    pub objects: BTreeSet<Key>,
}

impl ProblemFilter {
    fn has_kind(&self, group: &str, kind: &str) -> bool {
        self.kind.as_ref().is_none_or(|wanted| (&*wanted.0, &*wanted.1) == (group, kind))
    }

    fn matches(&self, key: &Key, labels: &Labels) -> bool {
        let is_itself = |namespace: &Namespace| key.kind == "Namespace" && key.name == **namespace;
        self.has_kind(&key.group, &key.kind)
            && self.namespace.as_ref().is_none_or(|it| key.namespace == *it || is_itself(it))
            && self.labels.matches(labels)
    }

    fn objects_of(&self, cache: &KindCache) -> Vec<InspectedObject> {
        let resource = cache.resource();
        match self.namespace.as_ref().filter(|_| resource.is_namespaced()) {
            _ if !self.has_kind(resource.group(), resource.kind()) => Vec::new(),
            Some(namespace) => cache.in_namespace(namespace),
            None => cache.all(),
        }
    }
}

/// The widest first.
pub fn problems(cluster: &Cluster, filter: &ProblemFilter) -> Vec<Problem> {
    let mut by_id = BTreeMap::<String, Problem>::new();
    let mut add = |key: &Key, assessment: &Assessment| {
        for cause in assessment.causes.iter().filter(|_| assessment.health == Health::Stuck) {
            let problem = || Problem { cause: cause.text.clone(), objects: BTreeSet::new() };
            by_id.entry(cause.id.clone()).or_insert_with(problem).objects.insert(key.clone());
        }
    };
    let mut caches = cluster.caches.kinds();
    // A cause is worded as its first object finds it, which must not change from one answer to the next.
    caches.sort_by_cached_key(|cache| cache.resource().to_string());
    for cache in caches {
        let resource = cache.resource();
        let is_derived = filter.kind.is_none() && DERIVED.contains(&(resource.group(), resource.kind()));
        for object in filter.objects_of(&cache) {
            let (meta, key) = (object.meta(), object.meta().key());
            let is_wanted = filter.matches(&key, &meta.labels) && (!is_derived || meta.is_terminating());
            let Some(assessment) = is_wanted.then(|| cluster.assess(&key)).flatten() else { continue };
            // What has ended matters only while its controller is stuck, which is then listed in its place.
            let is_awaited = || {
                let controller = cluster.controllers(meta).next();
                filter.kind.is_some() && controller.is_some_and(|it| cluster.health(&it) == Health::Stuck)
            };
            if !assessment.is_left_over || is_awaited() {
                add(&key, &assessment);
            }
        }
    }
    for key in cluster.failures.keys().filter(|it| cluster.cached(it).is_none()) {
        if filter.matches(key, &Labels::default()) {
            add(key, &cluster.trace(key, decision(key, cluster)));
        }
    }
    let mut problems = Vec::from_iter(by_id.into_values());
    for Problem { objects, .. } in &mut problems {
        let has_listed_controller = |key: &&Key| {
            let controllers = cluster.cached(key).map(|it| Vec::from_iter(cluster.controllers(it.meta())));
            // In a circle of controllers, none can stand for the others.
            controllers.is_some_and(|all| !all.contains(key) && all.iter().any(|it| objects.contains(it)))
        };
        *objects = objects.iter().filter(|key| !has_listed_controller(key)).cloned().collect();
    }
    problems.sort_by_key(|problem| Reverse(problem.objects.len()));
    problems
}
