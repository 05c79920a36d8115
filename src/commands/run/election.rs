//! The flags for kube-controller-manager's Lease.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ArgAction;
use shoal_operator::internal::period;
use shoal_shard::{RingId, kcm_lease};
use tracing::warn;

#[derive(clap::Args)]
#[command(next_help_heading = "Beside kube-controller-manager")]
pub struct ElectionFlags {
    /// Hold kube-controller-manager's Lease, and wait while a stock one holds it
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    pub leader_elect: bool,
    /// That Lease's name
    #[arg(long, value_name = "NAME", default_value = "kube-controller-manager")]
    leader_elect_resource_name: String,
    /// Its namespace
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    leader_elect_resource_namespace: String,
    /// How long a standby kube-controller-manager waits once all replicas are silent; 15s at least
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = period)]
    leader_elect_lease_duration: Duration,
}

impl ElectionFlags {
    /// Tells `ring` of the Lease.
    pub fn resolve(&self, ring: RingId) -> Result<RingId> {
        if self.leader_elect_lease_duration < kcm_lease::MIN_DURATION {
            warn!(
                "--leader-elect-lease-duration has no effect below 15s; --member-lease-duration says how soon \
                 replicas stand in for each other"
            );
        }
        let (namespace, name) = (&self.leader_elect_resource_namespace, &self.leader_elect_resource_name);
        ring.beside_kcm(namespace, name, self.leader_elect_lease_duration)
            .context("cannot use --leader-elect-resource-namespace and --leader-elect-resource-name")
    }
}
