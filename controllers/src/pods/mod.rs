//! What all workload controllers do with pods.

pub mod availability;
pub mod claim;
pub mod control;
pub mod eviction;
pub mod failed_pod_backoff;
pub mod ranking;
pub mod replica_limit;
pub mod spread;
pub mod template;

use std::sync::Arc;

use shoal_actors::Object;

use crate::views::pod::Pod;

/// A cached pod.
pub type PodRef = Arc<Object<Pod>>;

/// Whether a pod has neither ended nor been deleted.
pub fn is_active(pod: &Object<Pod>) -> bool {
    !pod.is_finished() && !pod.meta.is_terminating()
}

/// A number of objects as the API's 32-bit counts hold it.
pub fn count<T>(items: impl IntoIterator<Item = T>) -> i32 {
    items.into_iter().count().try_into().unwrap_or(i32::MAX)
}
