//! What the scenarios are written with.

mod api;
mod fixtures;
mod pattern;
mod runner;
mod watch;
pub mod workload;

pub use self::api::{Collection, Object, refused};
pub use self::fixtures::{
    NEW, OLD, owned_by, pod, ready, replication_controller, running, service, template,
};
pub use self::pattern::{condition, expect, fits, items, push};
pub(crate) use self::runner::scenarios;
pub use self::runner::{Pace, SPARE_NODES, Scenario, Scene, choose, play};
pub use self::watch::Watch;
