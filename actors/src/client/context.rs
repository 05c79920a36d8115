//! What the readers and writers of one controller share.

use std::sync::Arc;

use super::{EventQueue, GatedClient, LeaseStore};
use crate::cache::{Backlog, DiscoveryWatcher, ReadSet};

/// The connections, caches and Event queue of one controller.
pub(crate) struct ClientContext {
    /// Acts as the controller: under its own ServiceAccount, if it has one.
    pub as_controller: GatedClient,
    /// Acts as the replica, which may list all that it caches and may write the ring's Leases.
    pub as_replica: Arc<GatedClient>,
    pub leases: LeaseStore,
    pub reads: ReadSet,
    pub discovery: Arc<DiscoveryWatcher>,
    pub backlog: Arc<Backlog>,
    pub events: EventQueue,
    /// The component that its Events name as their source.
    pub event_source: &'static str,
}
