//! One incarnation's hold on its member Lease.
//!
//! A renewal that is overdue is followed by another, so a lost one costs little. Each carries a number, and any read
//! of the Lease (a reply, a read, the watch) acknowledges the one that landed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::timing::{LeaseTiming, RenewalLatency};
use crate::ids::{Incarnation, Revision};
use crate::leases::{
    LeaseContent, LeaseKey, LeaseRequest, LeaseSnapshot, MemberInfo, MemberLease, MemberSlot, Standby,
    StoredLease,
};

/// What this member's own Lease shows about its session.
#[derive(Debug, PartialEq)]
pub(super) enum SessionState {
    Held,
    Ended,
    Rewound,
}

/// `ready`, `active`, `drained` and `standby`: the fields of whose change the peers must hear at once.
type Announced = ([bool; 3], Option<Standby>);

#[derive(Debug)]
pub(super) struct MemberSession {
    pub slot: MemberSlot,
    pub timing: LeaseTiming,
    pub latency: RenewalLatency,
    /// The slot as of revision `known`.
    base: Option<StoredLease>,
    known: Revision,
    /// When each unacknowledged renewal was sent.
    sent: BTreeMap<u64, Instant>,
    renewals: u64,
    /// The last renewal's time, and what it announced.
    last: Option<(Instant, Announced)>,
    acknowledged: Option<RenewalAck>,
    /// The last renewal of the session that this one replaced. Others' silence since before it still counts.
    predecessor: Option<RenewalAck>,
    /// When we last tried to free the slot.
    release_sent_at: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct RenewalAck {
    renewal: u64,
    sent: Instant,
    /// Since when our renewals have succeeded without a gap.
    steady_since: Instant,
    /// The first renewal after that gap.
    steady_from: u64,
}

impl MemberSession {
    /// A session in a slot that nobody occupies. The first renewal takes it.
    pub fn new(
        incarnation: Incarnation,
        number: u16,
        table: Incarnation,
        snapshot: &LeaseSnapshot,
        timing: LeaseTiming,
    ) -> Self {
        let base = snapshot.leases.get(&LeaseKey::Slot(number)).cloned();
        Self::on(base, snapshot.revision, incarnation, number, table, timing)
    }

    /// The session whose first renewal ends this one and takes its slot, unless a renewal of this one may still
    /// land. The gate must be closed before that is sent.
    pub fn successor(&self, incarnation: Incarnation, timing: LeaseTiming) -> Option<Self> {
        let MemberSlot { number, table, .. } = self.slot;
        let next = || Self::on(self.base.clone(), self.known, incarnation, number, table, timing);
        let (latency, predecessor) = (self.latency.clone(), self.acknowledged);
        (self.joined() && self.sent.is_empty()).then(|| Self { latency, predecessor, ..next() })
    }

    fn on(
        base: Option<StoredLease>,
        known: Revision,
        incarnation: Incarnation,
        number: u16,
        table: Incarnation,
        timing: LeaseTiming,
    ) -> Self {
        let next_generation = |member_lease: &MemberLease| {
            Some((member_lease.slot.first_occupant, member_lease.slot.generation.checked_add(1)?))
        };
        let last = base.as_ref().and_then(StoredLease::member_lease);
        let (first_occupant, generation) = last.and_then(next_generation).unwrap_or((incarnation, 0));
        let duration_millis = u32::try_from(timing.duration.as_millis()).unwrap_or(u32::MAX);
        Self {
            slot: MemberSlot { incarnation, number, first_occupant, generation, table, duration_millis },
            timing,
            latency: RenewalLatency::default(),
            base,
            known,
            sent: BTreeMap::new(),
            renewals: 0,
            last: None,
            acknowledged: None,
            predecessor: None,
            release_sent_at: None,
        }
    }

    pub fn key(&self) -> LeaseKey {
        LeaseKey::Slot(self.slot.number)
    }

    pub fn joined(&self) -> bool {
        self.acknowledged.is_some()
    }

    /// Counted from the send: others may have started their timers long before the reply came.
    pub fn safe_until(&self) -> Option<Instant> {
        Some(self.acknowledged?.sent + self.timing.term)
    }

    /// Since when this member's renewals have succeeded without a gap, so that it may count others' silence.
    pub fn steady_since(&self, now: Instant) -> Option<Instant> {
        self.steady_after(self.acknowledged?, now)
    }

    fn steady_after(&self, ack: RenewalAck, now: Instant) -> Option<Instant> {
        (now.duration_since(ack.sent) < self.timing.gap(self.latency.typical())).then_some(ack.steady_since)
    }

    /// Whether a snapshot that shows us as `published` is from after our last gap. During a gap etcd may
    /// have been restored, to a table that gives our partitions to others.
    pub fn is_recent(&self, published: &MemberInfo) -> bool {
        self.acknowledged.is_some_and(|ack| published.renewal >= ack.steady_from)
    }

    pub fn is_newer(&self, revision: Revision) -> bool {
        self.base.as_ref().is_none_or(|base| revision >= base.revision)
    }

    /// Takes in what the slot held at revision `as_of`.
    pub fn observe(&mut self, now: Instant, as_of: Revision, stored: Option<&StoredLease>) -> SessionState {
        if as_of < self.known {
            return SessionState::Held;
        }
        self.known = as_of;
        let member_lease = stored.and_then(StoredLease::member_lease);
        let ours = member_lease
            .filter(|member_lease| member_lease.slot == self.slot)
            .and_then(|member_lease| member_lease.member.as_ref());
        let base = self.base.as_ref();
        let unchanged = stored.map(|stored| stored.revision) == base.map(|base| base.revision);
        let Some(member) = ours else {
            let earlier = |member_lease: &MemberLease| {
                member_lease.slot.first_occupant == self.slot.first_occupant
                    && member_lease.slot.generation < self.slot.generation
            };
            return match self.joined() {
                false if unchanged => SessionState::Held,
                true if member_lease.is_some_and(earlier) => SessionState::Rewound,
                _ => SessionState::Ended,
            };
        };
        if let Some(ack) = self.acknowledged {
            // A late copy of our own create may have replaced a deleted Lease.
            if stored.map(|stored| &stored.lease.metadata.uid) != base.map(|base| &base.lease.metadata.uid) {
                return SessionState::Ended;
            }
            if member.renewal < ack.renewal {
                return SessionState::Rewound;
            }
        }
        if let Some(&sent) = self.sent.get(&member.renewal) {
            self.latency.add(now.duration_since(sent));
            let steady_since =
                self.predecessor.take().and_then(|ack| self.steady_after(ack, now)).unwrap_or(now);
            let first =
                RenewalAck { renewal: member.renewal, sent, steady_since, steady_from: member.renewal };
            let run = self.acknowledged.filter(|_| self.steady_since(now).is_some()).unwrap_or(first);
            self.acknowledged = Some(RenewalAck { renewal: member.renewal, sent, ..run });
        }
        if !unchanged {
            // All other renewals in flight name the old base and must fail, so the next need not wait.
            if member.renewal != self.renewals {
                self.last = None;
            }
            self.sent.clear();
        }
        self.base = stored.cloned();
        SessionState::Held
    }

    /// A renewal, if one is due or the flags of `member` have changed.
    pub fn renew(&mut self, now: Instant, member: &MemberInfo) -> Option<LeaseRequest> {
        let flags = ([member.ready, member.active, member.drained], member.standby());
        // A change waits for the renewal in flight, with which it would only conflict.
        let has_changed = |last| last != flags && self.sent.is_empty();
        // A second one helps only if the first was lost. On a slow server it would fail, and add to the load.
        let overdue = (self.latency.typical() * 3 / 2).min(self.timing.term / 3);
        let interval = self.timing.renew.max(if self.sent.is_empty() { Duration::ZERO } else { overdue });
        if self.last.is_some_and(|(at, last)| now.duration_since(at) < interval && !has_changed(last)) {
            return None;
        }
        self.last = Some((now, flags));
        self.renewals += 1;
        self.sent.insert(self.renewals, now);
        if self.sent.len() > 64 {
            self.sent.pop_first();
        }
        Some(self.put(Some(MemberInfo { renewal: self.renewals, ..member.clone() })))
    }

    /// Frees the slot. The gate must be closed for good.
    pub fn release(&mut self, now: Instant) -> Option<LeaseRequest> {
        const RETRY: Duration = Duration::from_millis(200);
        if self.release_sent_at.is_some_and(|at| now.duration_since(at) < RETRY) {
            return None;
        }
        self.release_sent_at = Some(now);
        Some(self.put(None))
    }

    fn put(&self, member: Option<MemberInfo>) -> LeaseRequest {
        let content = LeaseContent::Member(Arc::new(MemberLease { slot: self.slot, member, revoked: None }));
        LeaseRequest::Put { key: self.key(), base: self.base.clone(), content }
    }
}
