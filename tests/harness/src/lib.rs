//! Runs shoal replicas on a sandbox, for the integration tests and benchmarks.
//!
//! ```
//! let web = shoal_harness::deployment("web", 3);
//! assert_eq!(shoal_harness::name(&web), "web");
//! ```

mod canaries;
mod chart;
mod cluster;
mod collector;
mod etcd;
mod fixtures;
mod load;
mod objects;
mod replica;
mod shards;
mod steps;
mod webhook;

use std::time::Duration;

pub use crate::canaries::{Canaries, Waits};
pub use crate::chart::manifests;
pub use crate::cluster::Cluster;
pub use crate::collector::{Collector, Otlp};
pub use crate::fixtures::{daemon_set, deployment, pod_template, replica_set, stateful_set};
pub use crate::objects::{Kind, name};
pub use crate::replica::{
    Replica, WriteOrigin, agent_field, build, http_get, metric_sum, optimised_shoal, shoal, shoal_at,
    shoal_with_file_limit,
};
pub use crate::steps::is_chosen;

/// Waits until `check` succeeds. The limit is generous, as it bounds only a failure.
pub async fn until<T>(what: &str, check: impl AsyncFnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
    Ok(shoal_sandbox::eventually(what, Duration::from_secs(90), check).await?)
}

/// Compiles and runs the guide's fragments. Its whole files are those of `examples/guestbook`.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/writing-a-controller.md")]
struct Guide;
