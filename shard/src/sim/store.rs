//! Models of the API server's Leases and of a stock KCM's leader election.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};

use crate::ids::{Revision, RingId};
use crate::leases::{LeaseKey, LeaseReply, LeaseRequest, LeaseSnapshot, StoredLease, codec, kcm_lease};

#[derive(Clone, Default)]
pub struct LeaseStore {
    pub revision: u64,
    pub leases: BTreeMap<LeaseKey, StoredLease>,
}

impl LeaseStore {
    pub fn snapshot(&self) -> LeaseSnapshot {
        let mut leases = self.leases.clone();
        leases.remove(&LeaseKey::Kcm);
        LeaseSnapshot { revision: Revision(self.revision), leases }
    }

    pub fn apply(&mut self, now: Duration, request: LeaseRequest) -> LeaseReply {
        match request {
            LeaseRequest::List => LeaseReply::Listed(self.snapshot()),
            LeaseRequest::Get(key) => LeaseReply::Read(self.leases.get(&key).cloned()),
            LeaseRequest::Put { key, base, content } => {
                let version = |stored: &StoredLease| (stored.revision, stored.lease.metadata.uid.clone());
                if self.leases.get(&key).map(version) != base.as_ref().map(version) {
                    return LeaseReply::Conflict;
                }
                let (base, now) = (base.as_ref().map(|base| &*base.lease), Timestamp::UNIX_EPOCH + now);
                let lease = codec::encode(&RingId::default(), key, base, &content, now).unwrap();
                LeaseReply::Written(self.write(key, lease))
            }
        }
    }

    pub fn write(&mut self, key: LeaseKey, mut lease: Lease) -> StoredLease {
        self.revision += 1;
        lease.metadata.uid.get_or_insert_with(|| self.revision.to_string());
        let stored = codec::decode(&RingId::default(), key, lease, Revision(self.revision));
        self.leases.insert(key, stored.clone());
        stored
    }

    pub fn delete(&mut self, key: LeaseKey) {
        self.revision += 1;
        self.leases.remove(&key);
    }

    /// Replaces the record in a Lease, as a person or another version might.
    pub fn overwrite(&mut self, key: LeaseKey, content: &str) {
        if let Some(mut lease) = self.leases.get(&key).map(|stored| Lease::clone(&stored.lease)) {
            lease.metadata.annotations = Some([(kcm_lease::RECORD.into(), content.into())].into());
            self.write(key, lease);
        }
    }
}

/// Like KCM, it obeys the duration in the Lease, compares renewal times in whole seconds, takes a Lease
/// without a holder at once, keeps annotations, and never releases.
#[derive(Default)]
pub struct StockKcm {
    observed: Option<(Option<String>, Option<i64>, Duration)>,
    pub acts_until: Duration,
}

impl StockKcm {
    pub const PERIOD: Duration = Duration::from_secs(2);
    const RENEW_DEADLINE: Duration = Duration::from_secs(10);

    pub fn try_to_lead(&mut self, now: Duration, store: &mut LeaseStore) {
        let mut lease =
            store.leases.get(&LeaseKey::Kcm).map(|stored| Lease::clone(&stored.lease)).unwrap_or_default();
        let spec = lease.spec.take().unwrap_or_default();
        let (holder, renewed) = (spec.holder_identity, spec.renew_time.map(|time| time.0.as_second()));
        let same = self.observed.take().filter(|(who, when, _)| (who, when) == (&holder, &renewed));
        let since = same.map_or(now, |(_, _, since)| since);
        let duration = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0) as u64);
        if holder.as_deref().is_some_and(|holder| holder != "stock") && now < since + duration {
            self.observed = Some((holder, renewed, since));
            return;
        }
        let holder_identity = Some("stock".into());
        lease.spec =
            Some(LeaseSpec { holder_identity, lease_duration_seconds: Some(15), ..LeaseSpec::default() });
        store.write(LeaseKey::Kcm, lease);
        self.acts_until = now + Self::PERIOD + Self::RENEW_DEADLINE;
    }
}
