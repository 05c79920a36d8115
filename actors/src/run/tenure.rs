//! This replica's hold on one partition, from its grant to its end.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use http::HeaderValue;
use shoal_shard::{Freshness, Gate, Grant, Identity, Partition};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::cache::Barrier;
use crate::rig::Switch;

/// How long running passes and queued Events get to finish when a partition is handed over.
const GRACE: Duration = Duration::from_millis(150);
/// How much longer requests get to return, and the caches to show them.
const DEADLINE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Phase {
    #[default]
    Active,
    /// No pass starts.
    Draining,
    /// No request starts.
    Closed,
    /// What still runs is cancelled.
    Ended,
}

#[derive(Default)]
struct State {
    phase: Phase,
    passes: usize,
    events: usize,
}

pub(crate) struct Tenure {
    pub partition: Partition,
    pub barrier: Arc<Barrier>,
    pub user_agent: HeaderValue,
    /// `None` for a rehearsal.
    hold: Option<(Grant, Gate)>,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy)]
pub(crate) enum WorkKind {
    /// A reconcile, up to the moment when the caches show its writes.
    Pass,
    Event,
}

/// Something that a handover should wait for.
pub(crate) struct Work {
    tenure: Arc<Tenure>,
    kind: WorkKind,
}

/// A User-Agent that starts with the product and goes on with `details`.
pub(crate) fn user_agent(identity: &Identity, details: &str) -> HeaderValue {
    let text = format!("shoal/{} (replica={identity}{details})", env!("CARGO_PKG_VERSION"));
    text.try_into().unwrap_or(HeaderValue::from_static("shoal"))
}

impl Tenure {
    pub fn new(identity: &Identity, grant: Grant, gate: Gate, barrier: Arc<Barrier>) -> Self {
        let (incarnation, partition, epoch) = (grant.incarnation(), grant.partition().index(), grant.epoch());
        let details = format!(" incarnation={incarnation} partition={partition} epoch={epoch}");
        Self {
            partition: grant.partition(),
            barrier,
            user_agent: user_agent(identity, &details),
            hold: Some((grant, gate)),
            state: watch::Sender::default(),
        }
    }

    /// A tenure that no ring granted, under which only reads are sent.
    pub fn unheld(identity: &Identity, partition: Partition) -> Self {
        Self {
            partition,
            barrier: Arc::new(Barrier::new(Freshness::Marks(Default::default()))),
            user_agent: user_agent(identity, " rehearsal"),
            hold: None,
            state: watch::Sender::default(),
        }
    }

    pub fn grant(&self) -> Option<Grant> {
        self.hold.as_ref().map(|(grant, _)| *grant)
    }

    pub fn is_active(&self) -> bool {
        self.state.borrow().phase == Phase::Active
    }

    /// The check that every request passes just before it is sent.
    pub fn may_send(&self, is_write: bool) -> bool {
        let passes = self.hold.as_ref().map_or(!is_write, |(grant, gate)| gate.check(grant).is_ok());
        (passes || Switch::NoGate.is_on()) && self.state.borrow().phase < Phase::Closed
    }

    pub fn begin(self: &Arc<Self>, kind: WorkKind) -> Work {
        self.state.send_if_modified(|state| {
            *state.count(kind) += 1;
            false
        });
        Work { tenure: self.clone(), kind }
    }

    pub async fn closed(&self) {
        self.until(|state| state.phase >= Phase::Closed).await;
    }

    pub async fn ended(&self) {
        self.until(|state| state.phase == Phase::Ended).await;
    }

    /// Ends it at once.
    pub fn end(&self) {
        self.enter(Phase::Ended);
    }

    /// Ends tenures in good order. Returns for each whether the caches show everything that it wrote.
    pub fn drain(tenures: Vec<Arc<Self>>) -> impl Future<Output = Vec<bool>> {
        tenures.iter().for_each(|tenure| tenure.enter(Phase::Draining));
        join_all(tenures.into_iter().map(async |tenure| {
            let _ = timeout(GRACE, tenure.until(|state| state.passes + state.events == 0)).await;
            tenure.enter(Phase::Closed);
            let _ = timeout(DEADLINE, tenure.until(|state| state.passes == 0)).await;
            // Passes that were cancelled, because the gate closed meanwhile, did not settle.
            let settled = matches!(*tenure.state.borrow(), State { phase: Phase::Closed, passes: 0, .. });
            tenure.end();
            settled
        }))
    }

    fn enter(&self, phase: Phase) {
        self.state.send_modify(|state| state.phase = if phase > state.phase { phase } else { state.phase });
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        // The sender is `self`, so the channel cannot close.
        let _ = self.state.subscribe().wait_for(holds).await;
    }
}

impl State {
    fn count(&mut self, kind: WorkKind) -> &mut usize {
        match kind {
            WorkKind::Pass => &mut self.passes,
            WorkKind::Event => &mut self.events,
        }
    }
}

impl Work {
    pub fn tenure(&self) -> &Arc<Tenure> {
        &self.tenure
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.tenure.state.send_if_modified(|state| {
            *state.count(self.kind) -= 1;
            state.phase != Phase::Active
        });
    }
}
