//! The handle through which a host takes part in a ring.

mod driver;

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::events::{HostReport, MemberProblems, MembershipStatus, RingEvent};
use crate::gate::{Gate, Grant};
use crate::ids::{ControllerName, HandoverRevisions, Identity, RingError, RingId};
use crate::machine::Input;
use crate::peers::Peering;

/// How long a member may stay silent before it is revoked, unless configured otherwise.
pub const DEFAULT_LEASE_DURATION: Duration = Duration::from_secs(6);

/// What a replica needs to join a ring.
#[derive(Debug)]
pub struct MembershipConfig {
    /// How to reach the API server. The member makes a client of its own.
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

/// A running member of a ring. Dropping the last handle without [`Membership::leave`] is like a crash: the gate
/// closes, and the Leases are left to expire.
#[derive(Clone, Debug)]
pub struct Membership {
    gate: Gate,
    inputs: mpsc::UnboundedSender<Input>,
    status: watch::Receiver<MembershipStatus>,
    problems: Arc<Mutex<MemberProblems>>,
}

impl Membership {
    /// Starts joining, on a thread of its own. An unreachable API server is retried; faults that need a
    /// person arrive as [`RingEvent::Failed`].
    pub fn start(config: MembershipConfig) -> Result<(Self, mpsc::UnboundedReceiver<RingEvent>), RingError> {
        Self::start_with(config, None)
    }

    /// As [`Membership::start`]. Given a `peering`, the host accepts the peers' connections, and this drops
    /// the listener in `config`.
    pub fn start_with(
        config: MembershipConfig,
        peering: Option<Peering>,
    ) -> Result<(Self, mpsc::UnboundedReceiver<RingEvent>), RingError> {
        if !(Duration::from_secs(2)..=Duration::from_secs(3600)).contains(&config.lease_duration) {
            return Err(RingError::LeaseDuration(config.lease_duration));
        }
        let gate = Gate::closed();
        let (inputs, inbox) = mpsc::unbounded_channel();
        let (events, receiver) = mpsc::unbounded_channel();
        let (report, status) = watch::channel(MembershipStatus::default());
        let problems = Arc::<Mutex<_>>::default();
        driver::spawn(
            config,
            driver::HostChannels {
                gate: gate.clone(),
                peering,
                problems: problems.clone(),
                events,
                status: report,
            },
            inbox,
        )?;
        Ok((Self { gate, inputs, status, problems }, receiver))
    }

    fn send(&self, input: Input) {
        // A member that has stopped has nothing left to be told.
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
        self.send(Input::SetDrained(drained));
    }

    /// Shows that the host is alive; call it about twice a second. Renewals stop when heartbeats have stopped
    /// for a Lease duration.
    pub fn heartbeat(&self) {
        self.send(Input::Heartbeat);
    }

    /// Says how well the host can serve keys; call it about twice a second, and before [`Membership::set_ready`].
    #[doc(hidden)]
    pub fn report(&self, report: HostReport) {
        self.send(Input::Report(report));
    }

    /// What keeps this replica from working, if anything.
    #[doc(hidden)]
    pub fn problems(&self) -> MemberProblems {
        self.problems.lock().clone()
    }

    /// Answers [`RingEvent::Drain`]: closes the gate for `grants` and hands their partitions over.
    ///
    /// The successor trusts `revisions` to cover all earlier owners too. So pass `None` if a request is still
    /// unanswered, or if the grants came with [`Freshness::Unknown`](crate::Freshness::Unknown) and the
    /// caches may not have caught up.
    pub fn finish_handover(&self, grants: Vec<Grant>, revisions: Option<HandoverRevisions>) {
        self.send(Input::HandedOver(grants, revisions));
    }

    /// This replica's place in the ring.
    pub fn status(&self) -> MembershipStatus {
        MembershipStatus { gate_open: self.gate.is_open(), ..*self.status.borrow() }
    }

    /// Hands all partitions over, frees the member Lease, and releases KCM's Lease if no other member needs
    /// it. Takes at most about 6 seconds. The host must go on handling events meanwhile.
    pub async fn leave(&self) {
        self.send(Input::Leave);
        let mut status = self.status.clone();
        while status.changed().await.is_ok() {}
    }
}
