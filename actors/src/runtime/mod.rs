//! Runs controllers: their actors, work queues and supervision.
//!
//! For each key, at most one reconcile runs at a time in the whole ring, and none starts before the caches
//! have passed the freshness barrier. A reconcile that fails, panics or hangs affects only its own key.

mod arbiters;
mod cluster_version;
mod components;
mod context;
mod controller;
mod controller_actor;
mod definition;
mod error;
mod granted_rules;
mod handle;
mod health;
mod history;
mod key_actor;
mod operator_caches;
mod options;
mod partitions;
mod plan_runner;
mod preflight;
mod queue;
mod replica;
mod reports;
mod setup;
mod shadow;
mod shared_memory;
mod simulation;
mod soft_state;
mod supervisor;

use self::arbiters::Arbiters;
pub use self::cluster_version::ClusterVersion;
use self::context::ControllerContext;
pub use self::controller::{Controller, Error, ReconcileRequest};
use self::controller_actor::ControllerActor;
pub(crate) use self::controller_actor::{CountKeys, DryRunKey, Enqueue, ListKeys};
pub use self::definition::{ControllerDefinition, Rule};
pub use self::error::RuntimeError;
pub(crate) use self::handle::RunningController;
pub use self::handle::RuntimeHandle;
pub use self::operator_caches::OperatorCaches;
pub use self::options::Options;
pub use self::replica::Runtime;
pub use self::reports::{DryRunResult, KeyCounts, KeyFilter, KeyReport, KeyState, LastReconcile, Outlook};
pub use self::setup::{Change, Setup};
pub(crate) use self::setup::{OutlookSource, typed as typed_change};
pub use self::shadow::{DryRunReport, KeyDryRun, SkippedController};
pub use self::shared_memory::SharedMemory;
pub use self::simulation::{Simulation, Task};
use self::supervisor::Supervisor;
