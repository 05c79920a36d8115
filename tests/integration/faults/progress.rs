//! The soak's oracle for progress: how long a canary in each replica's share may wait, and how long one has.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use shoal_harness::{Canaries, Cluster};

/// Of three faults at once, one may keep every replica from the API server for 12 s, and another destroy a Lease.
pub const DURING_THREE_FAULTS: Duration = Duration::from_secs(45);
const AFTER_A_FAULT: Duration = Duration::from_secs(20);
const USUAL_LEASE: Duration = Duration::from_secs(6);

/// By how much members have lengthened their Leases after slow renewals. Nobody may take a dead member's keys
/// before its Lease has expired, so the limit of a fault that kills one is longer by this.
pub async fn lease_lengthening(cluster: &Cluster) -> Result<Duration> {
    let leases = cluster.list::<Lease>("kube-system", "shoal.dev/ring").await?;
    let held = leases.iter().map(|lease| &lease["spec"]).filter(|spec| spec["holderIdentity"].is_string());
    let longest = held.filter_map(|spec| spec["leaseDurationSeconds"].as_u64()).max().unwrap_or(0);
    Ok(Duration::from_secs(longest).saturating_sub(USUAL_LEASE))
}

/// The longest wait of a canary in each situation.
#[derive(Default)]
pub struct Progress(BTreeMap<String, Duration>);

impl Progress {
    pub fn record(&mut self, situation: &str, wait: Duration) {
        let longest = self.0.entry(situation.into()).or_default();
        *longest = wait.max(*longest);
    }

    /// Fails unless each share is served soon, now that a fault has ended.
    pub async fn after(&mut self, cluster: &Cluster, fault: impl Debug) -> Result<()> {
        let served = Canaries::in_each_share(cluster, 1).await?.served_within(AFTER_A_FAULT).await;
        self.record("after a fault", served.with_context(|| format!("after {fault:?}"))?);
        Ok(())
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|(situation, wait)| writeln!(f, "  {situation}: {:.1} s", wait.as_secs_f64()))
    }
}
