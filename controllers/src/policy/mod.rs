//! The controllers that keep workloads within limits: quotas, disruption budgets and autoscaling.

pub mod autoscaler;
pub mod disruption;
pub mod quota;
mod workloads;

use std::time::Duration;

/// The runtime refreshes discovery by itself when a resource comes or goes, so an old answer will do.
const DISCOVERY_AGE: Duration = Duration::from_secs(60);
