//! Moves kube-controller-manager's Lease from one manager to the other.
//!
//! The Lease first goes to a holder that does not exist, until the last one must have stopped acting.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Api, Patch, PatchParams, ResourceExt};
use serde_json::{Value, json};
use shoal_shard::kcm_lease::{HAND_BACK, HAND_OVER, HANDED_BACK, MIN_DURATION, RECORD, holder_identity};
use shoal_shard::{RingId, RingView};

const MAX_ATTEMPTS: u32 = 10;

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
        Ok(duration_of(&self.get().await?))
    }

    /// Assigns it to the ring just before it would expire, so that no standby KCM can come first.
    pub async fn hand_over(&self, ring: &RingId) -> Result<()> {
        let (fenced, duration) = self.fence(HAND_OVER, MIN_DURATION, None).await?;
        tokio::time::sleep(duration).await;
        self.assign(&fenced, &holder_identity(ring), MIN_DURATION, None).await.map(drop)
    }

    /// Takes it from the ring, and marks it so that only KCM takes it when it expires. Returns how long that takes.
    pub async fn hand_back(&self) -> Result<Duration> {
        Ok(self.fence(HAND_BACK, Duration::ZERO, Some("true")).await?.1)
    }

    /// Says whether the ring must leave it to KCM, and leaves its holder alone.
    pub async fn set_handed_back(&self, is_handed_back: bool) -> Result<()> {
        let annotations = json!({HANDED_BACK: is_handed_back.then_some("true")});
        self.patch(json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    /// Gives it to a dummy for the last holder's duration, which it returns, and a `margin`.
    async fn fence(&self, dummy: &str, margin: Duration, mark: Option<&str>) -> Result<(Lease, Duration)> {
        let mut attempts = 1;
        loop {
            let last = self.get().await?;
            let duration = duration_of(&last);
            match self.assign(&last, dummy, duration + margin, mark).await {
                // Its holder renews it every two seconds.
                Err(error) if is_conflict(&error) && attempts < MAX_ATTEMPTS => attempts += 1,
                fenced => return Ok((fenced?, duration)),
            }
        }
    }

    /// It fails if the Lease has changed since `base`.
    async fn assign(
        &self,
        base: &Lease,
        holder: &str,
        duration: Duration,
        mark: Option<&str>,
    ) -> Result<Lease> {
        let metadata = json!({"resourceVersion": base.resource_version(), "annotations": {RECORD: null, HANDED_BACK: mark}});
        let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": duration.as_secs()});
        self.patch(json!({"metadata": metadata, "spec": spec})).await
    }

    async fn get(&self) -> Result<Lease> {
        self.api.get(&self.name).await.with_context(|| format!("cannot read the Lease {}", self.name))
    }

    async fn patch(&self, patch: Value) -> Result<Lease> {
        let patched = self.api.patch(&self.name, &PatchParams::default(), &Patch::Merge(patch)).await;
        patched.with_context(|| {
            format!("cannot write the Lease {}; `shoal shards` says who holds it", self.name)
        })
    }
}

fn duration_of(lease: &Lease) -> Duration {
    let seconds = lease.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
    MIN_DURATION.max(Duration::from_secs(seconds.unwrap_or_default()))
}

fn is_conflict(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409)
}
