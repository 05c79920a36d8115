//! What a replica can tell about its keys and objects. This serves `shoal-operator`, and may change in any
//! release.
//!
//! Nothing here changes the cluster: what a controller would do next is found by a dry run.

mod caches;
mod history;
mod live;
mod queries;
mod soft_state;

pub use opentelemetry::TraceId;

pub use self::caches::{Caches, InspectedObject, KindCache};
pub use self::soft_state::SoftStateBatch;
pub use crate::api::without_quoted_objects;
pub use crate::cache::{CacheScope, Observation};
pub use crate::client::{FieldChange, PlannedWrite, SimulatedRequest, SimulatedResponse};
pub use crate::history::{Author, HistoryEntry};
pub use crate::object::{apply_edit, drop_nulls};
pub use crate::runtime::{
    DryRunReport, DryRunResult, KeyCounts, KeyDryRun, KeyFilter, KeyReport, KeyState, LastReconcile,
    OperatorCaches, Outlook, Rule, SharedMemory, Simulation, SkippedController, Task,
};
pub use crate::trace::{FinishedSpan, SpanSink};

use crate::object::{Key, Resource};

/// The key of any object.
pub fn key(group: &str, kind: &str, namespace: &str, name: &str) -> Key {
    Key { group: group.into(), kind: kind.into(), namespace: namespace.into(), name: name.into() }
}

/// What a replica knows of one object.
#[derive(Debug)]
pub struct ObjectReport {
    /// Its resource; `None` if the replica does not watch that.
    pub resource: Option<Resource>,
    /// The controllers for which it is a key. There are none unless this replica holds it.
    pub controllers: Vec<NextReconcile>,
}

/// What one controller has done with one key, and would do next.
#[derive(Debug)]
pub struct NextReconcile {
    /// What it has done.
    pub report: KeyReport,
    /// What it would do if it ran now.
    pub next: DryRunResult,
}
