//! Which of a controller's keys runs next. There is no I/O here, and time is an argument.
//!
//! A key runs once at a time, and any number of triggers during a pass cause exactly one more. Fresh
//! changes go before sweeps, and namespaces take turns. A key with nothing pending has no entry.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::controller::Memory;
use crate::{Key, Namespace};

const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(300));
/// One turn in this many goes to a sweep, so that a stream of changes cannot starve a takeover.
const SWEEP_SHARE: u32 = 8;

/// Why a key runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Change,
    Timer,
    /// A takeover or a resync.
    Sweep,
    /// A call of the admin API.
    Request,
}

impl Trigger {
    pub fn name(self) -> &'static str {
        match self {
            Self::Change => "change",
            Self::Timer => "timer",
            Self::Sweep => "sweep",
            Self::Request => "request",
        }
    }

    fn lane(self) -> usize {
        usize::from(self == Self::Sweep)
    }
}

/// A pass to start.
pub(crate) struct Job {
    pub key: Key,
    pub trigger: Trigger,
    pub waited: Duration,
    pub memory: Option<Memory>,
    pub may_defer: bool,
}

/// How a pass ended.
#[derive(Default)]
pub(crate) struct Outcome {
    pub verdict: Verdict,
    pub requeue: Option<Instant>,
    pub memory: Option<Memory>,
    pub deferred: Option<Duration>,
    /// The key's actor reports no earlier than this.
    pub rest: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Verdict {
    #[default]
    Done,
    /// Failed; retry with a back-off of at most this.
    Retry(Duration),
    /// Failed, and only a change can help.
    Stuck,
}

#[derive(Default)]
struct Entry {
    running: bool,
    /// The trigger of its next pass, and when that came.
    pending: Option<(Trigger, Instant)>,
    failures: u32,
    timer: Option<Instant>,
    memory: Option<Memory>,
    /// Until when it may go on deferring, once it has begun to.
    defer_until: Option<Instant>,
}

/// Keys that wait, by namespace. It may hold keys that have since moved on; `next` skips those.
#[derive(Default)]
struct Lane {
    turns: VecDeque<Namespace>,
    keys: HashMap<Namespace, VecDeque<Key>>,
}

impl Lane {
    fn push(&mut self, key: Key) {
        let keys = self.keys.entry(key.namespace.clone()).or_default();
        if keys.is_empty() {
            self.turns.push_back(key.namespace.clone());
        }
        keys.push_back(key);
    }

    fn pop(&mut self) -> Option<Key> {
        let namespace = self.turns.pop_front()?;
        let keys = self.keys.get_mut(&namespace)?;
        let key = keys.pop_front();
        if keys.is_empty() {
            self.keys.remove(&namespace);
        } else {
            self.turns.push_back(namespace);
        }
        key
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    entries: HashMap<Key, Entry>,
    lanes: [Lane; 2],
    timers: BTreeSet<(Instant, Key)>,
    deferred: HashSet<Key>,
    waiting: usize,
    added: u64,
    turn: u32,
}

impl Queue {
    /// How many keys wait for a worker.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn is_pending(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.pending.is_some())
    }

    /// The keys that run, wait, or have a timer or a memory.
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.entries.keys()
    }

    pub fn timer(&self, key: &Key) -> Option<Instant> {
        self.entries.get(key)?.timer
    }

    pub fn memory(&self, key: &Key) -> Option<Memory> {
        self.entries.get(key)?.memory.clone()
    }

    /// How many passes have been asked for since the last call.
    pub fn take_added(&mut self) -> u64 {
        std::mem::take(&mut self.added)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn trigger(&mut self, key: Key, trigger: Trigger, now: Instant) {
        let entry = self.entries.entry(key.clone()).or_default();
        let earlier = entry.pending;
        if earlier.is_some_and(|(earlier, _)| earlier.lane() <= trigger.lane()) {
            return;
        }
        entry.pending = Some((trigger, earlier.map_or(now, |(_, since)| since)));
        self.added += u64::from(earlier.is_none());
        if !entry.running {
            self.waiting += usize::from(earlier.is_none());
            self.lanes[trigger.lane()].push(key);
        }
    }

    pub fn fire_timers(&mut self, now: Instant) {
        while self.next_timer().is_some_and(|at| at <= now) {
            if let Some((_, key)) = self.timers.pop_first() {
                self.trigger(key, Trigger::Timer, now);
            }
        }
    }

    /// Makes every key that deferred a write run and write.
    pub fn flush_deferred(&mut self, now: Instant) {
        for key in std::mem::take(&mut self.deferred) {
            if let Some(entry) = self.entries.get_mut(&key) {
                entry.defer_until = Some(now);
                self.trigger(key, Trigger::Sweep, now);
            }
        }
    }

    pub fn next(&mut self, now: Instant) -> Option<Job> {
        let first = usize::from(self.turn % SWEEP_SHARE == SWEEP_SHARE - 1);
        let job = self.next_in(first, now).or_else(|| self.next_in(1 - first, now))?;
        self.turn = self.turn.wrapping_add(1);
        Some(job)
    }

    fn next_in(&mut self, lane: usize, now: Instant) -> Option<Job> {
        loop {
            let key = self.lanes[lane].pop()?;
            let Some(entry) = self.entries.get_mut(&key).filter(|entry| !entry.running) else { continue };
            let Some((trigger, since)) = entry.pending.take_if(|(trigger, _)| trigger.lane() == lane) else {
                continue;
            };
            entry.running = true;
            self.waiting -= 1;
            self.deferred.remove(&key);
            if let Some(at) = entry.timer.take() {
                self.timers.remove(&(at, key.clone()));
            }
            let may_defer = entry.defer_until.is_none_or(|until| now < until);
            return Some(Job { key, trigger, waited: now - since, memory: entry.memory.clone(), may_defer });
        }
    }

    pub fn finish(&mut self, key: Key, outcome: Outcome, now: Instant) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.running = false;
        let done = outcome.verdict == Verdict::Done;
        entry.failures = if done { 0 } else { entry.failures.saturating_add(1) };
        if done || outcome.memory.is_some() {
            entry.memory = outcome.memory;
        }
        let retry = match outcome.verdict {
            Verdict::Retry(longest) => Some(now + RETRY.after(entry.failures).min(longest)),
            Verdict::Done | Verdict::Stuck => None,
        };
        entry.defer_until = outcome
            .deferred
            .map(|longest| entry.defer_until.map_or(now + longest, |at| at.min(now + longest)));
        if outcome.deferred.is_some() {
            self.deferred.insert(key.clone());
        }
        entry.timer = [outcome.requeue, retry, entry.defer_until].into_iter().flatten().min();
        if let Some(at) = entry.timer {
            self.timers.insert((at, key.clone()));
        }
        if let Some((trigger, _)) = entry.pending {
            self.waiting += 1;
            self.lanes[trigger.lane()].push(key);
        } else if entry.timer.is_none() && entry.memory.is_none() {
            self.entries.remove(&key);
        }
    }

    /// Drops all that is known of some keys, except that one of them is running.
    pub fn forget(&mut self, lost: impl Fn(&Key) -> bool) {
        self.timers.retain(|(_, key)| !lost(key));
        self.deferred.retain(|key| !lost(key));
        self.entries.retain(|key, entry| {
            if !lost(key) {
                return true;
            }
            self.waiting -= usize::from(entry.pending.is_some() && !entry.running);
            *entry = Entry { running: entry.running, ..Entry::default() };
            entry.running
        });
    }
}

#[cfg(test)]
mod tests;
