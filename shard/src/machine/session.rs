//! One incarnation's hold on its member Lease.
//!
//! Renewals do not wait for each other, so a slow one costs nothing. Each carries a number, and any sight
//! of the Lease (a reply, a read, the watch) acknowledges the one that landed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Request, Timing};
use crate::{
    Incarnation, Revision,
    record::{LeaseKey, Member, Record, Seat, Slot, Snapshot, Stored},
};

/// What a sight of our own slot means.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Held,
    Ended,
    Rewound,
}

#[derive(Debug)]
pub(super) struct Session {
    pub seat: Seat,
    timing: Timing,
    /// The slot as of revision `known`.
    base: Option<Stored>,
    known: Revision,
    /// When each unacknowledged renewal was sent.
    sent: BTreeMap<u64, Instant>,
    renewals: u64,
    /// The last renewal's time, and its `ready`, `active` and `drained`.
    last: Option<(Instant, [bool; 3])>,
    acknowledged: Option<Ack>,
    /// When we last tried to free the slot.
    vacated: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Ack {
    renewal: u64,
    sent: Instant,
    /// Since when our renewals have succeeded without a gap.
    steady_since: Instant,
    /// The first renewal after that gap.
    steady_from: u64,
}

impl Session {
    /// Picks the first slot that nobody occupies. The first renewal takes it.
    pub fn new(
        incarnation: Incarnation,
        table: Incarnation,
        snapshot: &Snapshot,
        timing: Timing,
    ) -> Option<Self> {
        let slot = (0..=u16::MAX).find(|&n| snapshot.slot(n).is_none_or(|slot| slot.member.is_none()))?;
        let next_turn = |slot: &Slot| Some((slot.seat.lineage, slot.seat.turn.checked_add(1)?));
        let (lineage, turn) = snapshot.slot(slot).and_then(next_turn).unwrap_or((incarnation, 0));
        let duration_millis = u32::try_from(timing.duration.as_millis()).unwrap_or(u32::MAX);
        Some(Self {
            seat: Seat { incarnation, slot, lineage, turn, table, duration_millis },
            timing,
            base: snapshot.leases.get(&LeaseKey::Slot(slot)).cloned(),
            known: snapshot.revision,
            sent: BTreeMap::new(),
            renewals: 0,
            last: None,
            acknowledged: None,
            vacated: None,
        })
    }

    pub fn key(&self) -> LeaseKey {
        LeaseKey::Slot(self.seat.slot)
    }

    pub fn joined(&self) -> bool {
        self.acknowledged.is_some()
    }

    /// Counted from the send: others may have started their timers long before the reply came.
    pub fn safe_until(&self) -> Option<Instant> {
        Some(self.acknowledged?.sent + self.timing.term)
    }

    /// Since when this member has been fit to judge that another is silent.
    pub fn steady_since(&self, now: Instant) -> Option<Instant> {
        let ack = self.acknowledged?;
        (now.duration_since(ack.sent) < self.timing.gap()).then_some(ack.steady_since)
    }

    /// Whether a snapshot that shows us as `published` is from after our last gap. During a gap etcd may
    /// have been restored, to a table that gives our partitions to others.
    pub fn is_recent(&self, published: &Member) -> bool {
        self.acknowledged.is_some_and(|ack| published.renewal >= ack.steady_from)
    }

    pub fn is_news(&self, revision: Revision) -> bool {
        self.base.as_ref().is_none_or(|base| revision >= base.revision)
    }

    /// Takes in what the slot held at revision `as_of`.
    pub fn observe(&mut self, now: Instant, as_of: Revision, stored: Option<&Stored>) -> Verdict {
        if as_of < self.known {
            return Verdict::Held;
        }
        self.known = as_of;
        let slot = stored.and_then(Stored::slot);
        let ours = slot.filter(|slot| slot.seat == self.seat).and_then(|slot| slot.member.as_ref());
        let base = self.base.as_ref();
        let unchanged = stored.map(|stored| stored.revision) == base.map(|base| base.revision);
        let Some(member) = ours else {
            let earlier =
                |slot: &Slot| slot.seat.lineage == self.seat.lineage && slot.seat.turn < self.seat.turn;
            return match self.joined() {
                false if unchanged => Verdict::Held,
                true if slot.is_some_and(earlier) => Verdict::Rewound,
                _ => Verdict::Ended,
            };
        };
        if let Some(ack) = self.acknowledged {
            // A late copy of our own create may have replaced a deleted Lease.
            if stored.map(|stored| &stored.lease.metadata.uid) != base.map(|base| &base.lease.metadata.uid) {
                return Verdict::Ended;
            }
            if member.renewal < ack.renewal {
                return Verdict::Rewound;
            }
        }
        if let Some(&sent) = self.sent.get(&member.renewal) {
            let first = Ack { renewal: member.renewal, sent, steady_since: now, steady_from: member.renewal };
            let run = self.acknowledged.filter(|_| self.steady_since(now).is_some()).unwrap_or(first);
            self.acknowledged = Some(Ack { renewal: member.renewal, sent, ..run });
        }
        if !unchanged {
            // All other renewals in flight name the old base and must fail, so the next need not wait.
            if member.renewal != self.renewals {
                self.last = None;
            }
            self.sent.clear();
        }
        self.base = stored.cloned();
        Verdict::Held
    }

    /// A renewal, if one is due or `member` has news.
    pub fn renew(&mut self, now: Instant, member: &Member) -> Option<Request> {
        let flags = [member.ready, member.active, member.drained];
        // News waits for the renewal in flight, with which it would only conflict.
        let news = |last| last != flags && self.sent.is_empty();
        if self.last.is_some_and(|(at, last)| now.duration_since(at) < self.timing.renew && !news(last)) {
            return None;
        }
        self.last = Some((now, flags));
        self.renewals += 1;
        self.sent.insert(self.renewals, now);
        if self.sent.len() > 64 {
            self.sent.pop_first();
        }
        Some(self.put(Some(Member { renewal: self.renewals, ..member.clone() })))
    }

    /// Frees the slot. The gate must be closed for good.
    pub fn vacate(&mut self, now: Instant) -> Option<Request> {
        const RETRY: Duration = Duration::from_millis(200);
        if self.vacated.is_some_and(|at| now.duration_since(at) < RETRY) {
            return None;
        }
        self.vacated = Some(now);
        Some(self.put(None))
    }

    fn put(&self, member: Option<Member>) -> Request {
        let record = Record::Slot(Arc::new(Slot { seat: self.seat, member }));
        Request::Put { key: self.key(), base: self.base.clone(), record }
    }
}
