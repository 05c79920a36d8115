//! Finds the autoscalers that would scale by the same pods.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use shoal_actors::{Cache, Key, Kind, Meta, Object};

use super::Autoscalers;
use super::view::{BY_TARGET, group};
use crate::views::pod::Pod;

impl Autoscalers {
    /// The autoscalers, this one among them, whose targets own or select any of these pods.
    ///
    /// Pods that have ended or are terminating count for no metric, and so for no autoscaler. Neither does an
    /// autoscaler count that is switched off because its target is at zero.
    pub(super) fn overlapping_autoscalers(
        &self,
        own: &Meta,
        target: &Meta,
        pods: &[Arc<Object<Pod>>],
    ) -> BTreeSet<String> {
        let namespace = &own.namespace;
        let active = pods.iter().filter(|pod| !pod.is_finished() && !pod.meta.is_terminating());
        let labels: HashSet<_> = active.clone().map(|pod| &pod.meta.labels).collect();
        let selecting = labels.into_iter().flat_map(|labels| self.workloads.selecting(namespace, labels));
        let owners = active.filter_map(|pod| pod.meta.controller()).map(|owner| {
            let mut key = target.key();
            (key.group, key.kind, key.name) =
                (owner.serving_group().into(), owner.kind.clone(), owner.name.clone());
            key
        });
        let targets: HashSet<_> = selecting.chain(owners).chain([target.key()]).collect();
        let mut names = BTreeSet::from([own.name.clone()]);
        for target in targets {
            let is_at_zero = self.is_at_zero(&target);
            // These are the two spellings that `Discovery::resolve` takes.
            for kind in [target.kind.clone(), target.kind.to_ascii_lowercase().as_str().into()] {
                for other in
                    self.autoscalers.find(&BY_TARGET, &(namespace.clone(), kind, target.name.clone()))
                {
                    let is_disabled = is_at_zero && other.spec.min_replicas != Some(0);
                    if !is_disabled && target.group == group(&other.spec.scale_target_ref.api_version) {
                        names.insert(other.meta.name.clone());
                    }
                }
            }
        }
        names.iter().map(|name| format!("{namespace}/{name}")).collect()
    }

    /// Whether it is a built-in workload that wants no pods.
    fn is_at_zero(&self, workload: &Key) -> bool {
        fn cached<K: Kind>(cache: &Cache<K>, key: &Key) -> Option<Arc<Object<K>>> {
            cache.at(key).filter(|it| it.meta.key() == *key)
        }
        let all = &self.workloads;
        let replicas = [
            cached(&all.deployments, workload).map(|it| it.spec.replicas),
            cached(&all.replica_sets, workload).map(|it| it.spec.replicas),
            cached(&all.replication_controllers, workload).map(|it| it.spec.replicas),
            cached(&all.stateful_sets, workload).map(|it| it.spec.replicas),
        ];
        replicas.contains(&Some(0))
    }
}
