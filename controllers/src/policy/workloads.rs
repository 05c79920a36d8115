//! Objects that have a number of replicas: the built-in kinds from the caches, and any kind live.

use shoal_actors::{
    Cache, Failure, Key, Kind, Labels, Meta, Name, Namespace, Owner, Reader, RequestError, Scale, Text,
};

use super::DISCOVERY_AGE;
use crate::pods::claim::resolve;
use crate::views::deployment::Deployment;
use crate::views::replica_set::{ReplicaSet, ReplicationController};
use crate::views::stateful_set::StatefulSet;

#[derive(Default)]
pub struct Workloads {
    pub deployments: Cache<Deployment>,
    pub replica_sets: Cache<ReplicaSet>,
    pub replication_controllers: Cache<ReplicationController>,
    pub stateful_sets: Cache<StatefulSet>,
}

impl Workloads {
    /// The cached workload that decides how many pods `owner` has, and that number. For a Deployment's ReplicaSet it is
    /// the Deployment.
    pub fn top_level_workload(&self, namespace: &Namespace, owner: &Owner) -> Option<(Meta, i32)> {
        let deployment = |owner| find(&self.deployments, namespace, owner, |it| it.spec.replicas);
        if let Some(set) = find(&self.replica_sets, namespace, owner, |it| it.spec.replicas) {
            let above = set
                .0
                .controller()
                .and_then(|it| find(&self.deployments, namespace, it, |it| it.spec.replicas));
            return above.or(Some(set));
        }
        find(&self.stateful_sets, namespace, owner, |it| it.spec.replicas)
            .or_else(|| find(&self.replication_controllers, namespace, owner, |it| it.spec.replicas))
            .or_else(|| deployment(owner))
    }

    /// The cached workloads whose selectors match a pod with these labels.
    pub fn selecting(&self, namespace: &Namespace, labels: &Labels) -> Vec<Key> {
        fn keys<K: Kind>(cache: &Cache<K>, namespace: &Namespace, labels: &Labels) -> Vec<Key> {
            cache.selecting(namespace, labels).iter().map(|it| it.meta.key()).collect()
        }
        [
            keys(&self.deployments, namespace, labels),
            keys(&self.replica_sets, namespace, labels),
            keys(&self.replication_controllers, namespace, labels),
            keys(&self.stateful_sets, namespace, labels),
        ]
        .concat()
    }
}

fn find<K: Kind>(
    cache: &Cache<K>,
    namespace: &Namespace,
    owner: &Owner,
    replicas: fn(&K) -> i32,
) -> Option<(Meta, i32)> {
    let found = resolve(cache, namespace, owner)?;
    Some((found.meta.clone(), replicas(&found)))
}

/// Why a scale could not be read. The words are KCM's.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ScaleError {
    #[error("no matches for kind {kind:?} in group {group:?}")]
    UnknownKind { group: Text, kind: Text },
    #[error("{0} does not implement the scale subresource")]
    NotScalable(String),
    #[error("{}", .0.message())]
    Request(RequestError),
}

impl ScaleError {
    /// Whether the object does not exist.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Request(error) if error.is(Failure::NotFound))
    }
}

/// The scale of an object of any kind, in whichever version has one.
pub async fn read_scale(
    live: &Reader,
    (group, kind): (&str, &Text),
    namespace: &Namespace,
    name: &Name,
) -> Result<Scale, ScaleError> {
    let discovery = live.discover(DISCOVERY_AGE).await.map_err(ScaleError::Request)?;
    let versions = discovery.resolve(group, kind);
    // Whoever may write in one namespace must not reach a cluster-scoped object through it.
    let scalable = versions.iter().find(|it| it.has_subresource("scale") && it.resource.is_namespaced());
    match (scalable, versions.first()) {
        (Some(served), _) => live.scale(&served.resource, namespace, name).await.map_err(ScaleError::Request),
        (None, Some(served)) => Err(ScaleError::NotScalable(served.resource.to_string())),
        (None, None) => Err(ScaleError::UnknownKind { group: group.into(), kind: kind.clone() }),
    }
}
