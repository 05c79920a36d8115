//! Makes a program of shoal controllers: flags, admin API, telemetry and inspection commands.

mod commands;
mod duration;
mod kubeconfig;
mod output;
mod program;
mod replica;
mod signals;
mod telemetry;

pub use shoal_actors::sdk::{Child, Fence, Outcome, Plan, Reconciler, Trial, Typed, Uses, View, adapt};
pub use shoal_actors::{Definition, Error, Event};

pub use crate::program::Operator;

/// The parts that the `shoal` program shares with every operator. They may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::commands::Inspection;
    pub use crate::commands::shards::members;
    pub use crate::duration::{duration, period};
    pub use crate::kubeconfig::Target;
    pub use crate::output::{Format, plain, table};
    pub use crate::replica::ReplicaFlags;
    pub use crate::signals::stop_requested;
    pub use crate::telemetry::{LogFlags, init_logging};
}
