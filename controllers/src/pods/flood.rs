//! Keeps a workload that asks for more pods than any cluster can run from filling etcd with pending ones.

use shoal_actors::Event;

use super::PodRef;

/// The most pods that Kubernetes supports in a whole cluster.
pub const MOST_PODS: usize = 150_000;
/// How many pods that are not ready such a workload may have.
const MOST_UNREADY: usize = 500;

/// How many pods may be added to `active` by a workload that wants that many in all.
pub fn room<'a>(wanted: usize, active: impl IntoIterator<Item = &'a PodRef>) -> usize {
    if wanted <= MOST_PODS {
        return usize::MAX;
    }
    MOST_UNREADY.saturating_sub(active.into_iter().filter(|pod| !pod.is_ready()).count())
}

/// What to tell such a workload, whose `field` is to blame.
pub fn warning(wanted: usize, field: &str) -> Option<Event> {
    (wanted > MOST_PODS).then(|| {
        let message = format!(
            "{wanted} pods are more than the {MOST_PODS} that a cluster supports, so none is created while \
             {MOST_UNREADY} are not ready; lower {field}"
        );
        Event::warning("TooManyReplicas", message)
    })
}
