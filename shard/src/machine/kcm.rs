//! One member's part in holding KCM's Lease, so that the ring and KCM never act together.
//!
//! The Lease lists the members that rely on it, so the compare-and-swap that removes the last of them is the one
//! that releases it. Whoever wrote it last renews it for all of them, by changing each one's count. The others
//! only read it: if they all wrote, then on a slow API server some would lose every race.
//!
//! A reader still knows first-hand how long KCM is kept out. If a read that it sent at some time showed one count
//! and a later read shows another, the Lease was renewed after that time.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rand::{Rng, RngExt};

use crate::ids::{Incarnation, KCM_DURATION, Revision};
use crate::leases::{
    HoldingMember, KcmLease, KcmLeaseHold, LeaseContent, LeaseKey, LeaseReply, LeaseRequest, LeaseSnapshot,
    MemberSlot, Standby, StoredLease,
};

const RENEW: Duration = Duration::from_secs(2);
/// A reader takes the renewals over once they have stopped for this long, and for the latency of a request.
const TAKE_OVER: Duration = Duration::from_millis(3500);
const READ: Duration = Duration::from_millis(1500);
/// How often the Lease is read while another holds it, or while requests fail or are slow.
const POLL: Duration = Duration::from_millis(500);

/// What a member wants of KCM's Lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum KcmIntent {
    Hold,
    /// Renew nothing, so that the Lease expires unless another member holds it.
    LetExpire,
    /// The gate must be closed for good.
    Withdraw,
}

/// Acquires, renews and releases KCM's Lease, like client-go's `LeaderElector`.
#[derive(Debug)]
pub(super) struct KcmElector {
    slot: MemberSlot,
    /// How long one renewal keeps the gate open.
    term: Duration,
    known: Option<KnownLease>,
    /// The ID of the hold that this member is part of, and until when it keeps KCM out.
    held: Option<(Incarnation, Instant)>,
    /// Its last incarnation was part of the hold, and this one is about to be.
    is_changing_slot: bool,
    /// The log last said that the ring holds the Lease.
    is_logged_as_held: bool,
    read_at: Instant,
    /// When to write, unless another renews the Lease first.
    write_at: Instant,
    /// The last renewal was this member's own.
    is_renewer: bool,
    /// A write must be based on a request that was sent after this time.
    outdated_at: Instant,
    /// A write is under way, and no other starts before this time.
    writing_until: Option<Instant>,
    has_withdrawn: bool,
    latency: Duration,
    other_holder: Option<OtherHolder>,
    /// Since when each holder's renewal count has stood still.
    holders: BTreeMap<Incarnation, (u64, Instant)>,
}

/// The newest state of the Lease that a reply has shown. It was current at some moment after `sent`.
#[derive(Debug)]
struct KnownLease {
    stored: Option<StoredLease>,
    sent: Instant,
    received: Instant,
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
    pub fn new(now: Instant, slot: MemberSlot, term: Duration) -> Self {
        Self {
            slot,
            term,
            known: None,
            held: None,
            is_changing_slot: false,
            is_logged_as_held: false,
            read_at: now,
            write_at: now,
            outdated_at: now,
            is_renewer: false,
            writing_until: None,
            has_withdrawn: false,
            latency: Duration::ZERO,
            other_holder: None,
            holders: BTreeMap::new(),
        }
    }

    /// Goes on for this member's next incarnation.
    pub fn change_slot(&mut self, slot: MemberSlot) {
        (self.slot, self.is_changing_slot) = (slot, self.may_act());
        self.held = None;
    }

    /// Whether this member is part of the ring's hold, or can expect to be at once. Its gate needs more than that.
    pub fn may_act(&self) -> bool {
        self.held.is_some() || self.is_changing_slot && !self.is_held_by_another()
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
        self.has_withdrawn
    }

    /// Reads the Lease again before the next write.
    pub fn read_now(&mut self, now: Instant) {
        (self.read_at, self.outdated_at) = (now, now);
    }

    pub fn reply(
        &mut self,
        now: Instant,
        sent: Instant,
        was_write: bool,
        reply: LeaseReply,
        rng: &mut impl Rng,
    ) {
        self.writing_until.take_if(|_| was_write);
        if matches!(reply, LeaseReply::Read(_) | LeaseReply::Written(_)) {
            self.latency = now.duration_since(sent);
        }
        match reply {
            LeaseReply::Read(stored) => {
                if let Some(renewed_after) = self.observe(now, sent, stored) {
                    self.extend_hold(renewed_after);
                    // Jitter keeps the readers from colliding.
                    self.write_at = now + TAKE_OVER.mul_f64(rng.random_range(1.0..1.3));
                    self.is_renewer = false;
                }
            }
            LeaseReply::Written(stored) => {
                let is_listed = self.count_in(Some(&stored)).is_some();
                let written = Some(stored.revision);
                self.observe(now, sent, Some(stored));
                if is_listed && self.stored().map(|stored| stored.revision) == written {
                    self.extend_hold(sent);
                    // The next write needs no read first.
                    (self.write_at, self.read_at) = (sent + RENEW, now + RENEW + POLL);
                    self.is_renewer = true;
                }
            }
            LeaseReply::Conflict => self.read_now(now),
            LeaseReply::Failed | LeaseReply::Listed(_) if was_write => {
                (self.read_at, self.outdated_at) = (now + POLL, now)
            }
            LeaseReply::Failed | LeaseReply::Listed(_) => self.read_at = self.read_at.min(now + POLL),
        }
    }

    fn stored(&self) -> Option<&StoredLease> {
        self.known.as_ref()?.stored.as_ref()
    }

    fn count_in(&self, stored: Option<&StoredLease>) -> Option<u64> {
        Some(hold_in(stored)?.holders.iter().find(|holder| holder.slot == self.slot)?.renewal)
    }

    fn extend_hold(&mut self, renewed_after: Instant) {
        let until = self.safe_until().max(Some(renewed_after + self.term));
        self.held = hold_in(self.stored()).and_then(|kcm_hold| kcm_hold.id).zip(until);
        if self.held.is_some() && !self.is_logged_as_held {
            self.is_logged_as_held = true;
            tracing::info!("the ring holds kube-controller-manager's Lease, so shoal is in charge");
        }
        self.is_changing_slot = false;
    }

    /// Takes in a reply. If it shows that the Lease was renewed for this member, returns a time before that renewal.
    fn observe(&mut self, now: Instant, mut sent: Instant, stored: Option<StoredLease>) -> Option<Instant> {
        let revision = stored.as_ref().map(|stored| stored.revision);
        let mut renewed_after = None;
        if let Some(known) = &self.known {
            let known_revision = known.stored.as_ref().map(|stored| stored.revision);
            // Reads overlap, so their replies may come in any order. A missing Lease has no revision to go by.
            let is_ordered = known_revision.is_some() && revision >= known_revision;
            if !is_ordered && sent < known.received {
                return None;
            }
            let count = self.count_in(stored.as_ref());
            let is_renewed =
                revision > known_revision && count.is_some() && count != self.count_in(self.stored());
            renewed_after = is_renewed.then_some(known.sent);
            // A newer state was current later than the known one, whenever it was asked for.
            sent = sent.max(known.sent);
        }
        let kcm_hold = hold_in(stored.as_ref());
        if kcm_hold.and_then(|kcm_hold| kcm_hold.id) != self.kcm_hold() {
            self.held = None;
        }
        if kcm_hold.is_none() && std::mem::take(&mut self.is_logged_as_held) {
            match stored.as_ref().map(|stored| &stored.content) {
                Some(LeaseContent::Kcm(KcmLease::Free)) => {
                    tracing::info!("kube-controller-manager's Lease is released")
                }
                _ => tracing::warn!("the ring has lost kube-controller-manager's Lease"),
            }
        }
        let since = |holder: &HoldingMember| match self.holders.get(&holder.slot.incarnation) {
            Some(&(renewal, since)) if renewal == holder.renewal => since,
            _ => now,
        };
        let holders = kcm_hold.iter().flat_map(|kcm_hold| &kcm_hold.holders);
        self.holders =
            holders.map(|holder| (holder.slot.incarnation, (holder.renewal, since(holder)))).collect();

        self.other_holder = match (stored.as_ref().map(|stored| &stored.content), self.other_holder.take()) {
            (_, Some(other_holder)) if other_holder.revision == revision => Some(other_holder),
            (Some(LeaseContent::Kcm(KcmLease::Other { holder, duration })), known) => {
                if known.is_none() {
                    tracing::info!(
                        ?holder,
                        "waiting for kube-controller-manager's Lease; `shoal takeover` hands it over"
                    );
                }
                Some(OtherHolder { revision, since: now, duration: *duration })
            }
            (None, Some(OtherHolder { duration, .. })) => {
                // A Lease that was handed back never expires, but that mark is deleted with it.
                let duration = if duration == Duration::MAX { KCM_DURATION } else { duration };
                Some(OtherHolder { revision, since: now, duration })
            }
            _ => None,
        };
        self.known = Some(KnownLease { stored, sent, received: now });
        renewed_after
    }

    /// The next call, if one is due.
    pub fn poll(
        &mut self,
        now: Instant,
        intent: KcmIntent,
        snapshot: &LeaseSnapshot,
        rng: &mut impl Rng,
    ) -> Option<LeaseRequest> {
        if self.writing_until.take_if(|until| now >= *until).is_some() {
            self.read_now(now);
        }
        if self.writing_until.is_some() || self.has_withdrawn {
            return None;
        }
        if self.known.as_ref().is_some_and(|known| known.sent >= self.outdated_at) {
            let is_listed = self.count_in(self.stored()).is_some();
            let is_blocked = self
                .other_holder
                .as_ref()
                .is_some_and(|other| now.duration_since(other.since) < other.duration);
            let write_at = if self.is_renewer { self.write_at } else { self.write_at + self.latency };
            let is_due = match intent {
                KcmIntent::Hold => !is_blocked && (!is_listed || self.held.is_none() || now >= write_at),
                KcmIntent::LetExpire => false,
                KcmIntent::Withdraw if !is_listed => {
                    self.has_withdrawn = true;
                    return None;
                }
                KcmIntent::Withdraw => true,
            };
            if is_due {
                self.writing_until = Some(now + RENEW + self.latency * 2);
                let content = LeaseContent::Kcm(self.next_lease(now, intent, snapshot, rng));
                return Some(LeaseRequest::Put { key: LeaseKey::Kcm, base: self.stored().cloned(), content });
            }
        }
        (now >= self.read_at).then(|| {
            let is_calm = self.held.is_some() && self.latency < POLL;
            self.read_at = now + if is_calm { READ } else { POLL };
            LeaseRequest::Get(LeaseKey::Kcm)
        })
    }

    fn next_lease(
        &self,
        now: Instant,
        intent: KcmIntent,
        snapshot: &LeaseSnapshot,
        rng: &mut impl Rng,
    ) -> KcmLease {
        let kcm_hold = hold_in(self.stored());
        let listed = kcm_hold.map_or(&[][..], |kcm_hold| &kcm_hold.holders);
        let mut renewed = Vec::new();
        if intent == KcmIntent::Hold {
            // A member of a release that renews only for itself has no `health`, and keeps its own count.
            let others = snapshot.members().filter(|(slot, member)| {
                let is_listed = listed.iter().any(|holder| holder.slot == **slot);
                let wants = is_listed || member.active || member.standby() == Some(Standby::WaitingForKcm);
                slot.number != self.slot.number && member.leader_elect && member.health.is_some() && wants
            });
            renewed.extend(others.map(|(slot, _)| *slot).chain([self.slot]));
        }
        let may_act = |holder: &&HoldingMember| {
            let silence =
                self.holders.get(&holder.slot.incarnation).map(|(_, since)| now.duration_since(*since));
            let is_rewritten = holder.slot == self.slot || renewed.contains(&holder.slot);
            !is_rewritten && !snapshot.has_ended(&holder.slot) && silence < Some(KCM_DURATION)
        };
        let mut holders: Vec<_> = listed.iter().filter(may_act).copied().collect();
        // No count may come twice, whoever writes it, so it is the revision that this write replaces.
        let renewal = self.stored().map_or(0, |stored| stored.revision.0);
        holders.extend(renewed.iter().map(|&slot| HoldingMember { slot, renewal }));
        let id = Some(kcm_hold.and_then(|kcm_hold| kcm_hold.id).unwrap_or_else(|| Incarnation::random(rng)));
        if holders.is_empty() { KcmLease::Free } else { KcmLease::Ours(KcmLeaseHold { id, holders }) }
    }
}

fn hold_in(stored: Option<&StoredLease>) -> Option<&KcmLeaseHold> {
    match &stored?.content {
        LeaseContent::Kcm(KcmLease::Ours(kcm_hold)) => Some(kcm_hold),
        _ => None,
    }
}
