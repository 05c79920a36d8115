//! The handle through which a host takes part in a ring.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpListener},
    time::Duration,
};

use serde::Serialize;
use tokio::sync::{mpsc, watch};

use crate::{
    ControllerName, Gate, Grant, Identity, Incarnation, Marks, MeshError, Peering, RingId, driver,
    machine::Input,
};

/// How long a member may stay silent before it is revoked, unless configured otherwise.
pub const DEFAULT_LEASE_DURATION: Duration = Duration::from_secs(6);

/// What a replica needs to join a ring.
#[derive(Debug)]
pub struct MeshConfig {
    /// How to reach the API server. The mesh makes a client of its own.
    pub kube: kube::Config,
    /// The ring to join, which is made if it does not exist.
    pub ring: RingId,
    /// This replica's name.
    pub identity: Identity,
    /// Where to serve peers.
    pub listener: TcpListener,
    /// Where peers reach `listener`.
    pub advertise: SocketAddr,
    /// From 2 seconds to 1 hour; see [`DEFAULT_LEASE_DURATION`]. Members need not agree on it.
    pub lease_duration: Duration,
    /// Whether to hold KCM's Lease, and to wait while another holds it.
    pub leader_elect: bool,
    /// The controllers that this replica can run.
    pub controllers: BTreeSet<ControllerName>,
    /// The controllers that KCM runs by default and this replica does not.
    pub unserved: BTreeSet<ControllerName>,
}

/// How new the caches must be before a new owner acts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// Earlier owners saw and wrote nothing past these revisions.
    Marks(Marks),
    /// Nobody recorded how far they got, so the revisions must come from the API server.
    Unknown,
}

/// What the host must act on, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MeshEvent {
    /// The controllers to serve now. Sent before the first `Acquired`, and on every change.
    Controllers(BTreeSet<ControllerName>),
    /// The gate now passes these grants.
    Acquired {
        /// One per partition.
        grants: Vec<Grant>,
        /// What to wait for before acting on them.
        freshness: Freshness,
    },
    /// Finish the work under these grants and call [`Mesh::drained`]. After 2 seconds they are `Lost`.
    Drain(Vec<Grant>),
    /// The gate no longer passes these grants. If the partitions come back, it is with new ones.
    Lost(Vec<Grant>),
    /// etcd went back in time. The replica counts as not ready until the host has listed everything anew
    /// and called [`Mesh::set_ready`] again.
    Rewound,
    /// The mesh has stopped and its gate is closed.
    Failed(MeshError),
}

/// A replica's place in its ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MeshStatus {
    /// It holds a member Lease.
    pub joined: bool,
    /// Its incarnation, while joined.
    pub incarnation: Option<Incarnation>,
    /// Its Leases are current.
    pub gate_open: bool,
    /// How many partitions it has grants for.
    pub partitions: usize,
    /// How many members the ring has, itself included.
    pub members: usize,
    /// Someone else holds KCM's Lease.
    pub waiting_for_kcm: bool,
}

/// A running member of a ring. Dropping the last handle without [`Mesh::leave`] is like a crash: the gate
/// closes, and the Leases are left to expire.
#[derive(Clone, Debug)]
pub struct Mesh {
    gate: Gate,
    inputs: mpsc::UnboundedSender<Input>,
    status: watch::Receiver<MeshStatus>,
}

impl Mesh {
    /// Starts joining, on a thread of its own. An unreachable API server is retried; faults that need a
    /// person arrive as [`MeshEvent::Failed`].
    pub fn start(config: MeshConfig) -> Result<(Self, mpsc::UnboundedReceiver<MeshEvent>), MeshError> {
        Self::start_with(config, None)
    }

    /// As [`Mesh::start`]. Given a `peering`, the host accepts the peers' connections, and the mesh drops
    /// the listener in `config`.
    pub fn start_with(
        config: MeshConfig,
        peering: Option<Peering>,
    ) -> Result<(Self, mpsc::UnboundedReceiver<MeshEvent>), MeshError> {
        if !(Duration::from_secs(2)..=Duration::from_secs(3600)).contains(&config.lease_duration) {
            return Err(MeshError::LeaseDuration(config.lease_duration));
        }
        let gate = Gate::closed();
        let (inputs, inbox) = mpsc::unbounded_channel();
        let (events, receiver) = mpsc::unbounded_channel();
        let (report, status) = watch::channel(MeshStatus::default());
        driver::spawn(config, driver::Host { gate: gate.clone(), peering, events, status: report }, inbox)?;
        Ok((Self { gate, inputs, status }, receiver))
    }

    fn send(&self, input: Input) {
        // A mesh that has stopped has nothing left to be told.
        self.inputs.send(input).ok();
    }

    /// The check for every write.
    pub fn gate(&self) -> Gate {
        self.gate.clone()
    }

    /// Says whether the caches are synced. Only a ready replica is given partitions or takes KCM's Lease.
    pub fn set_ready(&self, ready: bool) {
        self.send(Input::Ready(ready));
    }

    /// A drained replica stays a member and ready, but takes partitions only while no undrained member does.
    pub fn set_drained(&self, drained: bool) {
        self.send(Input::StepAside(drained));
    }

    /// Shows that the host is alive; call it about twice a second. Renewals stop when pulses have stopped
    /// for a Lease duration.
    pub fn pulse(&self) {
        self.send(Input::Pulse);
    }

    /// Answers [`MeshEvent::Drain`]: closes the gate for `grants` and hands their partitions over.
    ///
    /// The successor trusts `marks` to cover all earlier owners too. So pass `None` if a request is still
    /// unanswered, or if the grants came with [`Freshness::Unknown`] and the marks may not have caught up.
    pub fn drained(&self, grants: Vec<Grant>, marks: Option<Marks>) {
        self.send(Input::Drained(grants, marks));
    }

    /// This replica's place in the ring.
    pub fn status(&self) -> MeshStatus {
        MeshStatus { gate_open: self.gate.is_open(), ..*self.status.borrow() }
    }

    /// Hands all partitions over, frees the member Lease, and releases KCM's Lease if no other member needs
    /// it. Takes at most about 6 seconds. The host must go on handling events meanwhile.
    pub async fn leave(&self) {
        self.send(Input::Leave);
        let mut status = self.status.clone();
        while status.changed().await.is_ok() {}
    }
}
