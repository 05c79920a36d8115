//! The work queue of one controller. It does no I/O, and time is an argument.
//!
//! A key never runs twice at once, and any number of triggers during a reconcile cause exactly one more, so
//! no change is lost. Fresh changes go before resyncs, and namespaces take turns, so that no key starves. An
//! idle key has no entry.

mod workers;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

pub(crate) use self::workers::{DEFAULT_WORKERS, SLOW_RECONCILE, Workers};
use crate::backoff::Backoff;
use crate::client::KeyMemory;
use crate::object::{Key, Namespace};

const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(300));
/// One turn in this many goes to a resync, so that a stream of changes cannot starve a takeover.
const RESYNC_SHARE: u32 = 8;

/// Why a key runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Change,
    Timer,
    /// A takeover or a resync.
    Resync,
    /// A call of the admin API.
    Request,
}

impl Trigger {
    pub fn name(self) -> &'static str {
        match self {
            Self::Change => "change",
            Self::Timer => "timer",
            Self::Resync => "sweep",
            Self::Request => "request",
        }
    }

    fn priority(self) -> usize {
        usize::from(self == Self::Resync)
    }
}

/// A reconcile to start.
pub(crate) struct WorkItem {
    pub key: Key,
    pub trigger: Trigger,
    pub waited: Duration,
    pub memory: Option<KeyMemory>,
    pub may_defer: bool,
}

/// How a reconcile ended.
#[derive(Default)]
pub(crate) struct RequeueDecision {
    pub result: ReconcileResult,
    pub requeue: Option<Instant>,
    pub memory: Option<KeyMemory>,
    pub deferred: Option<Duration>,
    /// The key does not run again before this.
    pub cooldown: Option<Instant>,
}

/// Whether a reconcile succeeded, and if not, whether to retry it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ReconcileResult {
    #[default]
    Done,
    /// Failed; retry with a back-off of at most this.
    Retry(Duration),
    /// Failed, and only a change can help.
    Terminal,
}

/// What the queue knows of one key.
#[derive(Default)]
struct KeyEntry {
    running: bool,
    /// The trigger of its next reconcile, and when that came.
    pending: Option<(Trigger, Instant)>,
    failures: u32,
    timer: Option<Instant>,
    memory: Option<KeyMemory>,
    /// Until when it may go on deferring, once it has begun to.
    defer_until: Option<Instant>,
}

/// Waiting keys of one priority, with the namespaces taking turns. It may still hold keys that have since
/// started or changed priority; `next` skips those.
#[derive(Default)]
struct NamespaceQueue {
    turns: VecDeque<Namespace>,
    keys: HashMap<Namespace, VecDeque<Key>>,
}

impl NamespaceQueue {
    fn push(&mut self, key: Key) {
        let keys = self.keys.entry(key.namespace.clone()).or_default();
        if keys.is_empty() {
            self.turns.push_back(key.namespace.clone());
        }
        keys.push_back(key);
    }

    /// A namespace that has no room keeps its turn.
    fn pop(&mut self, workers: &Workers) -> Option<Key> {
        let first = self.turns.iter().position(|namespace| workers.has_room_for(namespace))?;
        let namespace = self.turns.remove(first)?;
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
pub(crate) struct WorkQueue {
    entries: HashMap<Key, KeyEntry>,
    by_priority: [NamespaceQueue; 2],
    timers: BTreeSet<(Instant, Key)>,
    deferred: HashSet<Key>,
    waiting: usize,
    added: u64,
    turn: u32,
}

impl WorkQueue {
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

    pub fn memory(&self, key: &Key) -> Option<KeyMemory> {
        self.entries.get(key)?.memory.clone()
    }

    /// How many reconciles have been asked for since the last call.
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
        if earlier.is_some_and(|(earlier, _)| earlier.priority() <= trigger.priority()) {
            return;
        }
        entry.pending = Some((trigger, earlier.map_or(now, |(_, since)| since)));
        self.added += u64::from(earlier.is_none());
        if !entry.running {
            self.waiting += usize::from(earlier.is_none());
            self.by_priority[trigger.priority()].push(key);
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
                self.trigger(key, Trigger::Resync, now);
            }
        }
    }

    /// The next key that `workers` have room for.
    pub fn next(&mut self, workers: &Workers, now: Instant) -> Option<WorkItem> {
        if !workers.has_room() {
            return None;
        }
        let first = usize::from(self.turn % RESYNC_SHARE == RESYNC_SHARE - 1);
        let item = self.next_in(first, workers, now).or_else(|| self.next_in(1 - first, workers, now))?;
        self.turn = self.turn.wrapping_add(1);
        Some(item)
    }

    fn next_in(&mut self, priority: usize, workers: &Workers, now: Instant) -> Option<WorkItem> {
        loop {
            let key = self.by_priority[priority].pop(workers)?;
            let Some(entry) = self.entries.get_mut(&key).filter(|entry| !entry.running) else { continue };
            let Some((trigger, since)) = entry.pending.take_if(|(trigger, _)| trigger.priority() == priority)
            else {
                continue;
            };
            entry.running = true;
            self.waiting -= 1;
            self.deferred.remove(&key);
            if let Some(at) = entry.timer.take() {
                self.timers.remove(&(at, key.clone()));
            }
            let may_defer = entry.defer_until.is_none_or(|until| now < until);
            return Some(WorkItem {
                key,
                trigger,
                waited: now - since,
                memory: entry.memory.clone(),
                may_defer,
            });
        }
    }

    pub fn finish(&mut self, key: Key, outcome: RequeueDecision, now: Instant) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.running = false;
        let done = outcome.result == ReconcileResult::Done;
        entry.failures = if done { 0 } else { entry.failures.saturating_add(1) };
        if done || outcome.memory.is_some() {
            entry.memory = outcome.memory;
        }
        let retry = match outcome.result {
            ReconcileResult::Retry(longest) => Some(now + RETRY.after(entry.failures).min(longest)),
            ReconcileResult::Done | ReconcileResult::Terminal => None,
        };
        let flush_at = outcome
            .deferred
            .map(|longest| entry.defer_until.map_or(now + longest, |at| at.min(now + longest)));
        // The write that was put off may be the one that failed, and its wait must not start anew.
        entry.defer_until = flush_at.or(entry.defer_until.filter(|_| !done));
        if flush_at.is_some() {
            self.deferred.insert(key.clone());
        }
        entry.timer = [outcome.requeue, retry, flush_at].into_iter().flatten().min();
        if let Some(at) = entry.timer {
            self.timers.insert((at, key.clone()));
        }
        if let Some((trigger, _)) = entry.pending {
            self.waiting += 1;
            self.by_priority[trigger.priority()].push(key);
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
            *entry = KeyEntry { running: entry.running, ..KeyEntry::default() };
            entry.running
        });
    }
}

#[cfg(test)]
mod tests;
