//! Runs shoal replicas on a sandbox, for the integration tests and benchmarks.

mod chart;
mod cluster;
mod collector;
mod fixtures;
mod objects;
mod replica;

use std::time::Duration;

pub use crate::chart::manifests;
pub use crate::cluster::Cluster;
pub use crate::collector::{Collector, Otlp};
pub use crate::fixtures::{daemon_set, deployment, pod_template, replica_set, stateful_set};
pub use crate::objects::{Kind, name};
pub use crate::replica::{Replica, Writer, agent_field, shoal};

/// Waits until `check` succeeds. The limit is generous, as it bounds only a failure.
pub async fn until<T>(what: &str, check: impl AsyncFnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    Ok(shoal_sandbox::eventually(what, Duration::from_secs(90), check).await?)
}
