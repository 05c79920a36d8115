//! What the readers and writers of one controller share.

use std::sync::Arc;

use jiff::Timestamp;

use super::{EventQueue, GatedClient, RecordLeases, Simulator};
use crate::api::ServiceAccountToken;
use crate::cache::{Backlog, DiscoveryWatcher, Informers, ReadSet};
use crate::history::History;
use crate::object::Text;

/// The connections, caches and Event queue of one controller.
pub(crate) struct ClientContext {
    /// Acts as the controller: under its own ServiceAccount, if it has one.
    pub as_controller: GatedClient,
    /// Acts as the replica, which may list all that it caches and may write the ring's Leases.
    pub as_replica: Arc<GatedClient>,
    pub leases: RecordLeases,
    pub reads: ReadSet,
    pub discovery: Arc<DiscoveryWatcher>,
    pub backlog: Arc<Backlog>,
    pub events: EventQueue,
    /// The component that its Events name as their source.
    pub event_source: &'static str,
    /// The names under which its writes enter the history.
    pub controller: Text,
    pub replica: Text,
    pub history: Arc<History>,
    /// See [`Setup::gives_reasons`](crate::Setup::gives_reasons).
    pub gives_reasons: bool,
    /// Set in a simulation, where it takes the place of the connections and the clock.
    pub simulator: Option<Arc<Simulator>>,
}

impl ClientContext {
    /// The token of the controller's own ServiceAccount, if it acts as that.
    pub fn token(&self) -> Option<&ServiceAccountToken> {
        self.as_controller.token.as_ref()
    }

    /// The time, which is virtual in a simulation.
    pub fn now(&self) -> Timestamp {
        self.simulator.as_ref().map_or_else(Timestamp::now, |simulator| simulator.now())
    }

    /// The informers of the whole process.
    pub fn informers(&self) -> &Informers {
        &self.reads.informers
    }
}
