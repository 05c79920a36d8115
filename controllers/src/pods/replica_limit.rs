//! Keeps a workload that asks for more pods than any cluster can run from filling etcd with pending ones.

use shoal_actors::Event;

use super::PodRef;

/// The most pods that Kubernetes supports in a whole cluster.
pub const MAX_CLUSTER_PODS: usize = 150_000;
/// How many pods that are not ready such a workload may have.
const MAX_UNREADY_PODS: usize = 500;

/// How many pods may be added to `active` by a workload that wants that many in all.
pub fn room<'a>(wanted: usize, active: impl IntoIterator<Item = &'a PodRef>) -> usize {
    if wanted <= MAX_CLUSTER_PODS {
        return usize::MAX;
    }
    MAX_UNREADY_PODS.saturating_sub(active.into_iter().filter(|pod| !pod.is_ready()).count())
}

/// The Warning for such a workload, which names the `field` to lower.
pub fn warning(wanted: usize, field: &str) -> Option<Event> {
    (wanted > MAX_CLUSTER_PODS).then(|| {
        let message = format!(
            "{wanted} pods are more than the {MAX_CLUSTER_PODS} that a cluster supports, so none is created while \
             {MAX_UNREADY_PODS} are not ready; lower {field}"
        );
        Event::warning("TooManyReplicas", message)
    })
}
