//! Moves kube-controller-manager's Lease from one manager to the other.
//!
//! The Lease first goes to a holder that does not exist, until the last one must have stopped acting. If the command is
//! interrupted, that holder expires like any other.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Api, Patch, PatchParams, ResourceExt};
use serde_json::{Value, json};
use shoal_shard::kcm_lease::{HAND_BACK, HAND_OVER, HANDED_BACK, RECORD, holder_identity};
use shoal_shard::{RingId, RingView};

/// The duration of KCM's Lease by default, and the least that a ring counts on.
const USUAL_SECONDS: i32 = 15;

pub struct KcmLease {
    api: Api<Lease>,
    name: String,
}

impl KcmLease {
    pub fn of(client: kube::Client, ring: &RingView) -> Self {
        let [namespace, name] = ring.kcm_lease.clone();
        Self { api: Api::namespaced(client, &namespace), name }
    }

    /// How long its present holder may go on acting once it has lost the Lease.
    pub async fn duration(&self) -> Result<Duration> {
        let lease =
            self.api.get(&self.name).await.with_context(|| format!("cannot read the Lease {}", self.name))?;
        let seconds = lease.spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or_default();
        Ok(Duration::from_secs(seconds.max(USUAL_SECONDS).unsigned_abs().into()))
    }

    /// Assigns it to the ring just before it would expire, so that no standby KCM can come first.
    pub async fn hand_over(&self, ring: &RingId, duration: Duration) -> Result<()> {
        let longer = duration.as_secs() + USUAL_SECONDS as u64;
        let fenced =
            self.assign(HAND_OVER, longer, json!({"annotations": {RECORD: null, HANDED_BACK: null}})).await?;
        tokio::time::sleep(duration).await;
        let unchanged = json!({"resourceVersion": fenced.resource_version()});
        self.assign(&holder_identity(ring), USUAL_SECONDS as u64, unchanged).await.map(drop)
    }

    /// Takes it from the ring, and marks it so that only KCM takes it when it expires.
    pub async fn hand_back(&self, duration: Duration) -> Result<()> {
        let marked = json!({"annotations": {RECORD: null, HANDED_BACK: "true"}});
        self.assign(HAND_BACK, duration.as_secs(), marked).await.map(drop)
    }

    /// Says whether the ring must leave it to KCM, and leaves its holder alone.
    pub async fn set_handed_back(&self, is_handed_back: bool) -> Result<()> {
        let annotations = json!({HANDED_BACK: is_handed_back.then_some("true")});
        self.patch(json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    async fn assign(&self, holder: &str, seconds: u64, metadata: Value) -> Result<Lease> {
        let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": seconds});
        self.patch(json!({"metadata": metadata, "spec": spec})).await
    }

    async fn patch(&self, patch: Value) -> Result<Lease> {
        let patched = self.api.patch(&self.name, &PatchParams::default(), &Patch::Merge(patch)).await;
        patched.with_context(|| {
            format!("cannot write the Lease {}; `shoal shards` says who holds it", self.name)
        })
    }
}
