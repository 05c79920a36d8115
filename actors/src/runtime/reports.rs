//! What the runtime reports about its keys. `inspect` exports these types.

use std::time::Duration;

use jiff::Timestamp;
use opentelemetry::TraceId;

use crate::client::PlannedWrite;
use crate::object::{Key, Namespace};

/// Which keys to list. An empty field lets all through.
#[derive(Clone, Debug, Default)]
pub struct KeyFilter {
    /// Only this controller's.
    pub controller: Option<String>,
    /// Only those in this namespace.
    pub namespace: Option<Namespace>,
    /// Only this one.
    pub key: Option<Key>,
    /// Only those in these states.
    pub states: Vec<KeyState>,
}

impl KeyFilter {
    pub(crate) fn matches_key(&self, key: &Key) -> bool {
        self.key.as_ref().is_none_or(|it| it == key)
            && self.namespace.as_ref().is_none_or(|it| *it == key.namespace)
    }

    pub(crate) fn matches_state(&self, state: KeyState) -> bool {
        self.states.is_empty() || self.states.contains(&state)
    }
}

/// What a key is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyState {
    /// Nothing, until something that it watches changes.
    Idle,
    /// It waits for a worker.
    Queued,
    /// It is being reconciled, or waits for the caches to show its writes.
    Running,
    /// It waits for a timer.
    Scheduled,
    /// Its last reconcile failed, or the present one has run for over 10 s.
    Failing,
}

/// One key of one controller.
#[derive(Clone, Debug)]
pub struct KeyReport {
    /// The controller.
    pub controller: &'static str,
    /// The key.
    pub key: Key,
    /// What it is doing.
    pub state: KeyState,
    /// How many reconciles in a row have failed.
    pub failures: u32,
    /// Its last reconcile here. Of those that succeeded, each controller remembers 1,024.
    pub last: Option<LastReconcile>,
    /// When it runs again, even if nothing changes.
    pub next_run: Option<Timestamp>,
    /// When its present reconcile began.
    pub running_since: Option<Timestamp>,
}

/// A reconcile that has ended.
#[derive(Clone, Debug)]
pub struct LastReconcile {
    /// When it ended.
    pub at: Timestamp,
    /// How long it took.
    pub took: Duration,
    /// Why it failed, in at most 2,000 characters.
    pub error: Option<String>,
    /// It failed only because another writer changed the objects meanwhile.
    pub conflicted: bool,
    /// Its trace.
    pub trace_id: TraceId,
}

/// How many keys of a replica are in each state.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyCounts {
    /// Keys that wait for a worker.
    pub queued: usize,
    /// Keys that are being reconciled.
    pub running: usize,
    /// Keys that are failing.
    pub failing: usize,
    /// Reconciles since the process started.
    pub reconciles: u64,
}

/// What a controller makes of one of its objects, where that takes its own logic or settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Outlook {
    /// Completes "It", as in "can never start".
    pub state: String,
    /// What keeps it from working until someone acts. It completes "It waits for".
    pub obstacle: Option<String>,
}

/// The result of one dry run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DryRunResult {
    /// The writes that it would have made, had each succeeded.
    pub writes: Vec<PlannedWrite>,
    /// Why the dry run could not start or finish.
    pub error: Option<String>,
    /// How soon it asked to run again.
    pub requeue_after: Option<Duration>,
}
