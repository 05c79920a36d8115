//! The deletion of what has lost its owner, its namespace or its pods.

pub mod garbage;
pub mod namespace;
pub mod pod_group;

/// The most objects that one reconcile changes, so that a huge owner or namespace takes turns with others.
const BURST: usize = 500;
/// The most requests that one reconcile has in flight.
const CONCURRENCY: usize = 16;
