//! Whether there is a backlog, during which writes that can wait are put off. It does no I/O, and time is an argument.
//!
//! The work may queue in this replica, or in front of the API server: where kubelets or peers keep that busy, this
//! replica's own queues stay short. Every replica's watches show the writes of the whole cluster, and its own writes
//! show how long one takes. So each can tell by itself, and one that writes too little to tell has little to put off.
//!
//! Work often moves from one queue to the next, which leaves all of them short for a moment. The backlog counts as ended
//! only after a quiet period, so that deferred writes do not flood the API server in such a gap.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use http::Method;
use parking_lot::Mutex;

use crate::object::Text;

/// More keys than this waiting for a worker, in all controllers together, make a backlog.
const MAX_WAITING: usize = 16;
/// A cluster in which fewer objects change each second is quiet, however slow its API server.
const BUSY_RATE: f64 = 100.0;
/// A write has queued if it took this many times as long as the fastest of its kind, and `JITTER` more.
const QUEUED_FACTOR: u32 = 2;
const JITTER: Duration = Duration::from_millis(10);
/// The share of writes that queued is an average over about this many.
const WRITES_AVERAGED: f64 = 8.0;
/// CRDs come and go, so the latencies are learnt anew once there are this many kinds of write.
const MAX_WRITE_KINDS: usize = 1024;
/// How long a sign of queueing holds. Putting writes off removes that sign, and also the writes that could show it.
const QUEUEING_HOLDS: Duration = Duration::from_secs(5);
/// How long all must stay calm before a backlog has ended.
const QUIET_PERIOD: Duration = Duration::from_millis(250);

/// The signs of a backlog, from all controllers and watches of a replica.
#[derive(Default)]
pub(crate) struct Backlog(Mutex<Signs>);

#[derive(Default)]
struct Signs {
    /// The keys in all controllers' queues.
    waiting: usize,
    /// Changes a second, as an average that decays by the second, and when that was so.
    change_rate: Option<(f64, Instant)>,
    /// By the kind and the method of the write.
    latencies: HashMap<(Text, Method), WriteLatency>,
    queued_share: f64,
    /// When keys or requests last queued.
    last_queueing: Option<Instant>,
    last_active: Option<Instant>,
}

struct WriteLatency {
    /// Roughly the lowest recent one.
    fastest: Duration,
    /// When the last such write returned, if it had queued.
    queued_at: Option<Instant>,
}

impl Signs {
    fn change_rate(&self, now: Instant) -> f64 {
        self.change_rate
            .map_or(0.0, |(rate, at)| rate * (-now.saturating_duration_since(at).as_secs_f64()).exp())
    }

    fn is_active(&mut self, now: Instant) -> bool {
        let is_queueing = self.last_queueing.is_some_and(|at| now < at + QUEUEING_HOLDS);
        let is_active = self.waiting > MAX_WAITING || is_queueing && self.change_rate(now) >= BUSY_RATE;
        if is_active {
            self.last_active = Some(now);
        }
        is_active
    }
}

impl Backlog {
    pub fn is_active(&self, now: Instant) -> bool {
        self.0.lock().is_active(now)
    }

    /// Whether the writes that were put off should go now.
    pub fn has_ended(&self, now: Instant) -> bool {
        let mut signs = self.0.lock();
        !signs.is_active(now) && signs.last_active.is_none_or(|at| now >= at + QUIET_PERIOD)
    }

    /// One controller's queue went from one length to another.
    pub fn on_queue_length(&self, from: usize, to: usize, now: Instant) {
        let mut signs = self.0.lock();
        if signs.waiting > MAX_WAITING {
            (signs.last_queueing, signs.last_active) = (Some(now), Some(now));
        }
        signs.waiting = signs.waiting + to - from;
    }

    /// A watch showed this many changes. Those of Leases must not be counted, as they follow time and not work.
    pub fn on_changes(&self, count: usize, now: Instant) {
        let mut signs = self.0.lock();
        signs.change_rate = Some((signs.change_rate(now) + count as f64, now));
    }

    /// A write succeeded.
    pub fn on_write(&self, kind: Text, method: Method, latency: Duration, now: Instant) {
        let mut signs = self.0.lock();
        if signs.latencies.len() >= MAX_WRITE_KINDS {
            signs.latencies.clear();
        }
        let first = WriteLatency { fastest: latency, queued_at: None };
        let WriteLatency { fastest, queued_at } =
            signs.latencies.entry((kind.clone(), method)).or_insert(first);
        // It creeps up, so that an API server that has become slower for good is not taken for a busy one.
        *fastest = latency.min(fastest.mul_f64(1.001));
        let has_queued = latency > *fastest * QUEUED_FACTOR + JITTER;
        *queued_at = has_queued.then_some(now);
        signs.queued_share += (f64::from(u8::from(has_queued)) - signs.queued_share) / WRITES_AVERAGED;
        // A queue holds all writes up. If only one kind is slow, the likely cause is a webhook in some namespace.
        let has_also_queued = |((other, _), it): (&(Text, Method), &WriteLatency)| {
            *other != kind && it.queued_at.is_some_and(|at| now < at + QUEUEING_HOLDS)
        };
        if has_queued && signs.queued_share > 0.5 && signs.latencies.iter().any(has_also_queued) {
            signs.last_queueing = Some(now);
        }
    }

    /// The API server answered `429`.
    pub fn on_throttled(&self, now: Instant) {
        self.0.lock().last_queueing = Some(now);
    }
}
