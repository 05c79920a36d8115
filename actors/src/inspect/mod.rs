//! What one replica tells of its keys. This serves `shoal-operator`, and may change in any release.

mod live;
mod queries;

use std::time::Duration;

use jiff::Timestamp;
pub use opentelemetry::TraceId;

pub use crate::run::{Forecast, KeyForecast, Unrehearsed};
pub use crate::trace::{Sink, Span};
pub use crate::write::{Edit, Intent};
use crate::{Key, Meta, Namespace, Resource};

/// The key of any object.
pub fn key(group: &str, kind: &str, namespace: &str, name: &str) -> Key {
    Key { group: group.into(), kind: kind.into(), namespace: namespace.into(), name: name.into() }
}

/// Which keys to list. An empty field lets all through.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only this controller's.
    pub controller: Option<String>,
    /// Only those in this namespace.
    pub namespace: Option<Namespace>,
    /// Only this one.
    pub key: Option<Key>,
    /// Only those in these states.
    pub states: Vec<KeyState>,
}

impl Filter {
    pub(crate) fn passes_key(&self, key: &Key) -> bool {
        self.key.as_ref().is_none_or(|it| it == key)
            && self.namespace.as_ref().is_none_or(|it| *it == key.namespace)
    }

    fn passes_state(&self, state: KeyState) -> bool {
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
    pub last: Option<LastPass>,
    /// When it runs again, even if nothing changes.
    pub next_run: Option<Timestamp>,
    /// When its present reconcile began.
    pub running_since: Option<Timestamp>,
}

/// A reconcile that has ended.
#[derive(Clone, Debug)]
pub struct LastPass {
    /// When it ended.
    pub at: Timestamp,
    /// How long it took.
    pub took: Duration,
    /// Why it failed, in at most 2,000 characters.
    pub error: Option<String>,
    /// It failed only because the objects changed meanwhile.
    pub overtaken: bool,
    /// Its trace.
    pub trace_id: TraceId,
}

/// How busy a replica is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Keys that wait for a worker.
    pub queued: usize,
    /// Keys that are being reconciled.
    pub running: usize,
    /// Keys that are failing.
    pub failing: usize,
    /// Reconciles since the process started.
    pub reconciles: u64,
}

/// What a replica knows of one object.
#[derive(Debug)]
pub struct Insight {
    /// Its resource; `None` if the replica does not watch that.
    pub resource: Option<Resource>,
    /// The object as the cache has it.
    pub cached: Option<Meta>,
    /// The objects that name it as an owner.
    pub children: Vec<Meta>,
    /// The controllers for which it is a key. There are none unless this replica holds it.
    pub controllers: Vec<Outlook>,
}

/// What one controller makes of one key.
#[derive(Debug)]
pub struct Outlook {
    /// What it has done.
    pub report: KeyReport,
    /// What it would do if it ran now.
    pub next: Rehearsed,
}

/// A reconcile that sent no write.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rehearsed {
    /// The writes that it would have made, had each succeeded.
    pub writes: Vec<Intent>,
    /// Why it could not be rehearsed, or not to its end.
    pub error: Option<String>,
    /// How soon it asked to run again.
    pub again_in: Option<Duration>,
}
