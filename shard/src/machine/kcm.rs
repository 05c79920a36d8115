//! One member's part in holding KCM's Lease, so that the ring and KCM never act together.
//!
//! Each member renews the Lease itself, and so knows first-hand how long KCM is kept out. The Lease lists the
//! members that hold it, so the compare-and-swap that removes the last of them is the one that releases it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rand::{Rng, RngExt};

use super::LeaseTiming;
use crate::ids::{Incarnation, KCM_DURATION, Revision};
use crate::leases::{
    HoldingMember, KcmLease, KcmLeaseHold, LeaseContent, LeaseKey, LeaseReply, LeaseRequest, LeaseSnapshot,
    MemberSlot, StoredLease,
};

const RENEW: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(500);

/// Acquires, renews and releases KCM's Lease, like client-go's `LeaderElector`.
#[derive(Debug)]
pub(super) struct KcmElector {
    slot: MemberSlot,
    timing: LeaseTiming,
    step: ElectorStep,
    renewals: u64,
    /// The ID of the hold that this member is part of, and until when it keeps KCM out.
    held: Option<(Incarnation, Instant)>,
    other_holder: Option<OtherHolder>,
    /// Since when each holder's renewal count has stood still.
    holders: BTreeMap<Incarnation, (u64, Instant)>,
}

#[derive(Debug)]
enum ElectorStep {
    ReadAt(Instant),
    Decide(Option<StoredLease>),
    Busy,
    Withdrawn,
}

/// Another holder's Lease, as last seen.
#[derive(Debug)]
struct OtherHolder {
    /// `None` once the Lease was deleted under it.
    revision: Option<Revision>,
    since: Instant,
    duration: Duration,
}

impl KcmElector {
    pub fn new(now: Instant, slot: MemberSlot, timing: LeaseTiming) -> Self {
        let step = ElectorStep::ReadAt(now);
        Self { slot, timing, step, renewals: 0, held: None, other_holder: None, holders: BTreeMap::new() }
    }

    pub fn kcm_hold(&self) -> Option<Incarnation> {
        self.held.map(|(kcm_hold, _)| kcm_hold)
    }

    pub fn safe_until(&self) -> Option<Instant> {
        self.held.map(|(_, until)| until)
    }

    pub fn is_held_by_another(&self) -> bool {
        self.other_holder.is_some()
    }

    pub fn has_withdrawn(&self) -> bool {
        matches!(self.step, ElectorStep::Withdrawn)
    }

    pub fn read_now(&mut self, now: Instant) {
        if let ElectorStep::ReadAt(at) = &mut self.step {
            *at = now;
        }
    }

    pub fn reply(
        &mut self,
        now: Instant,
        sent: Instant,
        reply: LeaseReply,
        staying: bool,
        rng: &mut impl Rng,
    ) {
        self.step = match reply {
            LeaseReply::Read(stored) => {
                self.observe(now, stored.as_ref());
                ElectorStep::Decide(stored)
            }
            LeaseReply::Written(stored) => {
                self.observe(now, Some(&stored));
                let kcm_hold = hold_in(Some(&stored)).filter(|kcm_hold| self.is_holder_in(kcm_hold));
                self.held = kcm_hold.and_then(|kcm_hold| Some((kcm_hold.id?, sent + self.timing.kcm_term)));
                match self.held {
                    None if !staying => ElectorStep::Withdrawn,
                    _ if !staying => ElectorStep::ReadAt(now),
                    // Jitter keeps the members from colliding round after round.
                    _ => ElectorStep::ReadAt(now + RENEW.mul_f64(rng.random_range(0.7..1.0))),
                }
            }
            LeaseReply::Conflict => ElectorStep::ReadAt(now),
            LeaseReply::Failed | LeaseReply::Listed(_) => ElectorStep::ReadAt(now + POLL),
        };
    }

    fn is_holder_in(&self, kcm_hold: &KcmLeaseHold) -> bool {
        kcm_hold.holders.iter().any(|holder| holder.slot == self.slot)
    }

    fn observe(&mut self, now: Instant, stored: Option<&StoredLease>) {
        let kcm_hold = hold_in(stored);
        if kcm_hold.and_then(|kcm_hold| kcm_hold.id) != self.kcm_hold() {
            self.held = None;
        }
        let since = |holder: &HoldingMember| match self.holders.get(&holder.slot.incarnation) {
            Some(&(renewal, since)) if renewal == holder.renewal => since,
            _ => now,
        };
        let holders = kcm_hold.iter().flat_map(|kcm_hold| &kcm_hold.holders);
        self.holders =
            holders.map(|holder| (holder.slot.incarnation, (holder.renewal, since(holder)))).collect();

        let revision = stored.map(|stored| stored.revision);
        self.other_holder = match (stored.map(|stored| &stored.content), self.other_holder.take()) {
            (_, Some(other_holder)) if other_holder.revision == revision => Some(other_holder),
            (Some(LeaseContent::Kcm(KcmLease::Other { holder, duration })), known) => {
                if known.is_none() {
                    tracing::info!(
                        ?holder,
                        "waiting for kube-controller-manager's Lease; stop its holder to take over"
                    );
                }
                Some(OtherHolder { revision, since: now, duration: *duration })
            }
            (None, Some(other_holder)) => Some(OtherHolder { revision, since: now, ..other_holder }),
            _ => None,
        };
    }

    /// The next call, if one is due. Unless `staying`, the gate must be closed for good.
    pub fn poll(
        &mut self,
        now: Instant,
        staying: bool,
        snapshot: &LeaseSnapshot,
        rng: &mut impl Rng,
    ) -> Option<LeaseRequest> {
        let base = match std::mem::replace(&mut self.step, ElectorStep::Busy) {
            ElectorStep::ReadAt(at) if now >= at => return Some(LeaseRequest::Get(LeaseKey::Kcm)),
            ElectorStep::Decide(base) => base,
            step => {
                self.step = step;
                return None;
            }
        };
        let kcm_hold = hold_in(base.as_ref());
        if !staying && kcm_hold.is_none() {
            self.step = ElectorStep::Withdrawn;
            return None;
        }
        if self
            .other_holder
            .as_ref()
            .is_some_and(|other_holder| now.duration_since(other_holder.since) < other_holder.duration)
        {
            self.step = ElectorStep::ReadAt(now + POLL);
            return None;
        }
        let may_act = |holder: &&HoldingMember| {
            let silence =
                self.holders.get(&holder.slot.incarnation).map(|(_, since)| now.duration_since(*since));
            holder.slot != self.slot && !snapshot.has_ended(&holder.slot) && silence < Some(KCM_DURATION)
        };
        let mut holders: Vec<_> =
            kcm_hold.iter().flat_map(|kcm_hold| &kcm_hold.holders).filter(may_act).copied().collect();
        if staying {
            self.renewals += 1;
            holders.push(HoldingMember { slot: self.slot, renewal: self.renewals });
        }
        let id = Some(kcm_hold.and_then(|kcm_hold| kcm_hold.id).unwrap_or_else(|| Incarnation::random(rng)));
        let lease =
            if holders.is_empty() { KcmLease::Free } else { KcmLease::Ours(KcmLeaseHold { id, holders }) };
        Some(LeaseRequest::Put { key: LeaseKey::Kcm, base, content: LeaseContent::Kcm(lease) })
    }
}

fn hold_in(stored: Option<&StoredLease>) -> Option<&KcmLeaseHold> {
    match &stored?.content {
        LeaseContent::Kcm(KcmLease::Ours(kcm_hold)) => Some(kcm_hold),
        _ => None,
    }
}
