//! A reconcile's access to the API server: live reads, writes, Events and dry runs.
//!
//! Every request passes the write gate just before it is sent, so a replica starts none for a key that has
//! moved to another. Every write is noted, so that the key does not plan again until the caches show it.

mod absence;
mod context;
mod dry_run;
mod events;
mod expectations;
mod gated_client;
mod held_partition;
mod lease_record;
mod patch;
mod reader;
mod reason;
mod request_span;
mod scale;
mod simulated;
mod untyped;
mod writer;

pub use self::absence::{Absent, LiveList, Lookup};
pub(crate) use self::context::ClientContext;
pub use self::dry_run::{FieldChange, PlannedWrite};
pub use self::events::Event;
pub(crate) use self::events::{EventQueue, deliver_events};
pub(crate) use self::gated_client::GatedClient;
pub(crate) use self::held_partition::{HeldPartition, WorkGuard, WorkKind, user_agent};
pub use self::lease_record::LeaseRecord;
pub(crate) use self::lease_record::RecordLeases;
pub use self::patch::{Deletion, Patch, Propagation};
pub use self::reader::{CacheFreshness, Reader};
pub use self::scale::Scale;
pub(crate) use self::simulated::{Exchange, Simulator};
pub use self::simulated::{SimulatedRequest, SimulatedResponse};
pub use self::writer::Writer;
pub(crate) use self::writer::{KeyMemory, ReconcileEffects};
