//! One member's share in holding KCM's Lease.
//!
//! Each member renews the Lease itself, and so knows first-hand how long KCM is kept out. The Lease lists
//! its tenants, so the compare-and-swap that removes the last of them is the one that releases it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rand::{Rng, RngExt};

use super::{Reply, Request, Timing};
use crate::{
    Incarnation, Revision,
    record::{KcmLease, LeaseKey, Record, Seat, Snapshot, Stored, Tenant, Tenure},
};

/// The duration that the mesh writes in KCM's Lease: KCM's own default.
pub(crate) const KCM_DURATION: Duration = Duration::from_secs(15);
const RENEW: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct KcmHold {
    seat: Seat,
    timing: Timing,
    step: Step,
    renewals: u64,
    /// The tenure that we are a tenant of, and until when it keeps KCM out.
    held: Option<(Incarnation, Instant)>,
    rival: Option<Rival>,
    /// Since when each tenant's renewal count has stood still.
    tenants: BTreeMap<Incarnation, (u64, Instant)>,
}

#[derive(Debug)]
enum Step {
    ReadAt(Instant),
    Decide(Option<Stored>),
    Busy,
    Withdrawn,
}

/// Another holder's Lease, as last seen.
#[derive(Debug)]
struct Rival {
    /// `None` once the Lease was deleted under it.
    revision: Option<Revision>,
    since: Instant,
    duration: Duration,
}

impl KcmHold {
    pub fn new(now: Instant, seat: Seat, timing: Timing) -> Self {
        let step = Step::ReadAt(now);
        Self { seat, timing, step, renewals: 0, held: None, rival: None, tenants: BTreeMap::new() }
    }

    pub fn tenure(&self) -> Option<Incarnation> {
        self.held.map(|(tenure, _)| tenure)
    }

    pub fn safe_until(&self) -> Option<Instant> {
        self.held.map(|(_, until)| until)
    }

    pub fn has_rival(&self) -> bool {
        self.rival.is_some()
    }

    pub fn has_withdrawn(&self) -> bool {
        matches!(self.step, Step::Withdrawn)
    }

    pub fn read_now(&mut self, now: Instant) {
        if let Step::ReadAt(at) = &mut self.step {
            *at = now;
        }
    }

    pub fn reply(&mut self, now: Instant, sent: Instant, reply: Reply, staying: bool, rng: &mut impl Rng) {
        self.step = match reply {
            Reply::Read(stored) => {
                self.observe(now, stored.as_ref());
                Step::Decide(stored)
            }
            Reply::Written(stored) => {
                self.observe(now, Some(&stored));
                let tenure = tenure_in(Some(&stored)).filter(|tenure| self.is_tenant_of(tenure));
                self.held = tenure.and_then(|tenure| Some((tenure.id?, sent + self.timing.kcm_term)));
                match self.held {
                    None if !staying => Step::Withdrawn,
                    _ if !staying => Step::ReadAt(now),
                    // Jitter keeps the members from colliding round after round.
                    _ => Step::ReadAt(now + RENEW.mul_f64(rng.random_range(0.7..1.0))),
                }
            }
            Reply::Conflict => Step::ReadAt(now),
            Reply::Failed | Reply::Listed(_) => Step::ReadAt(now + POLL),
        };
    }

    fn is_tenant_of(&self, tenure: &Tenure) -> bool {
        tenure.tenants.iter().any(|tenant| tenant.seat == self.seat)
    }

    fn observe(&mut self, now: Instant, stored: Option<&Stored>) {
        let tenure = tenure_in(stored);
        if tenure.and_then(|tenure| tenure.id) != self.tenure() {
            self.held = None;
        }
        let since = |tenant: &Tenant| match self.tenants.get(&tenant.seat.incarnation) {
            Some(&(renewal, since)) if renewal == tenant.renewal => since,
            _ => now,
        };
        let tenants = tenure.iter().flat_map(|tenure| &tenure.tenants);
        self.tenants =
            tenants.map(|tenant| (tenant.seat.incarnation, (tenant.renewal, since(tenant)))).collect();

        let revision = stored.map(|stored| stored.revision);
        self.rival = match (stored.map(|stored| &stored.record), self.rival.take()) {
            (_, Some(rival)) if rival.revision == revision => Some(rival),
            (Some(Record::Kcm(KcmLease::Other { holder, duration })), known) => {
                if known.is_none() {
                    tracing::info!(
                        ?holder,
                        "waiting for kube-controller-manager's Lease; stop its holder to take over"
                    );
                }
                Some(Rival { revision, since: now, duration: *duration })
            }
            (None, Some(rival)) => Some(Rival { revision, since: now, ..rival }),
            _ => None,
        };
    }

    /// The next call, if one is due. Unless `staying`, the gate must be closed for good.
    pub fn poll(
        &mut self,
        now: Instant,
        staying: bool,
        snapshot: &Snapshot,
        rng: &mut impl Rng,
    ) -> Option<Request> {
        let base = match std::mem::replace(&mut self.step, Step::Busy) {
            Step::ReadAt(at) if now >= at => return Some(Request::Get(LeaseKey::Kcm)),
            Step::Decide(base) => base,
            step => {
                self.step = step;
                return None;
            }
        };
        let tenure = tenure_in(base.as_ref());
        if !staying && tenure.is_none() {
            self.step = Step::Withdrawn;
            return None;
        }
        if self.rival.as_ref().is_some_and(|rival| now.duration_since(rival.since) < rival.duration) {
            self.step = Step::ReadAt(now + POLL);
            return None;
        }
        let may_act = |tenant: &&Tenant| {
            let silence =
                self.tenants.get(&tenant.seat.incarnation).map(|(_, since)| now.duration_since(*since));
            tenant.seat != self.seat && !snapshot.has_ended(&tenant.seat) && silence < Some(KCM_DURATION)
        };
        let mut tenants: Vec<_> =
            tenure.iter().flat_map(|tenure| &tenure.tenants).filter(may_act).copied().collect();
        if staying {
            self.renewals += 1;
            tenants.push(Tenant { seat: self.seat, renewal: self.renewals });
        }
        let id = Some(tenure.and_then(|tenure| tenure.id).unwrap_or_else(|| Incarnation::random(rng)));
        let lease = if tenants.is_empty() { KcmLease::Free } else { KcmLease::Ours(Tenure { id, tenants }) };
        Some(Request::Put { key: LeaseKey::Kcm, base, record: Record::Kcm(lease) })
    }
}

fn tenure_in(stored: Option<&Stored>) -> Option<&Tenure> {
    match &stored?.record {
        Record::Kcm(KcmLease::Ours(tenure)) => Some(tenure),
        _ => None,
    }
}
