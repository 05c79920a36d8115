//! This replica's hold on one partition, from its grant to its end.
//!
//! A handover goes through phases: no new reconcile starts, then no new request, and then what still runs is
//! cancelled. It counts as clean only if every reconcile ended and the caches showed its writes. So the
//! revisions that the next owner waits for never miss a write that was still in flight.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use http::HeaderValue;
use shoal_shard::{Freshness, Gate, Grant, Identity, Partition};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::cache::FreshnessBarrier;
use crate::failpoints::Failpoint;

/// How long running reconciles and queued Events get to finish when a partition is handed over.
const GRACE: Duration = Duration::from_millis(150);
/// How much longer requests get to return, and the caches to show them.
const DEADLINE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum HandoverPhase {
    #[default]
    Active,
    /// No reconcile starts.
    Draining,
    /// No request starts.
    Closed,
    /// What still runs is cancelled.
    Ended,
}

#[derive(Default)]
struct PartitionWork {
    phase: HandoverPhase,
    reconciles: usize,
    events: usize,
}

/// One partition under one grant. If the partition comes back, that is a new `HeldPartition`.
pub(crate) struct HeldPartition {
    pub partition: Partition,
    pub barrier: Arc<FreshnessBarrier>,
    pub user_agent: HeaderValue,
    /// `None` for a dry run.
    grant: Option<(Grant, Gate)>,
    state: watch::Sender<PartitionWork>,
}

#[derive(Clone, Copy)]
pub(crate) enum WorkKind {
    /// A reconcile, up to the moment when the caches show its writes.
    Reconcile,
    Event,
}

/// A reconcile or an Event that a handover waits for, until this is dropped.
pub(crate) struct WorkGuard {
    held: Arc<HeldPartition>,
    kind: WorkKind,
}

/// A User-Agent that starts with the product and goes on with `details`.
pub(crate) fn user_agent(identity: &Identity, details: &str) -> HeaderValue {
    let text = format!("shoal/{} (replica={identity}{details})", env!("CARGO_PKG_VERSION"));
    text.try_into().unwrap_or(HeaderValue::from_static("shoal"))
}

impl HeldPartition {
    pub fn new(identity: &Identity, grant: Grant, gate: Gate, barrier: Arc<FreshnessBarrier>) -> Self {
        let (incarnation, partition, epoch) = (grant.incarnation(), grant.partition().index(), grant.epoch());
        let details = format!(" incarnation={incarnation} partition={partition} epoch={epoch}");
        Self {
            partition: grant.partition(),
            barrier,
            user_agent: user_agent(identity, &details),
            grant: Some((grant, gate)),
            state: watch::Sender::default(),
        }
    }

    /// A partition that no ring granted, for which only reads are sent.
    pub fn for_dry_run(identity: &Identity, partition: Partition) -> Self {
        Self {
            partition,
            barrier: Arc::new(FreshnessBarrier::new(Freshness::Marks(Default::default()))),
            // Filters of audit logs may depend on this word, so it keeps its old spelling.
            user_agent: user_agent(identity, " rehearsal"),
            grant: None,
            state: watch::Sender::default(),
        }
    }

    pub fn grant(&self) -> Option<Grant> {
        self.grant.as_ref().map(|(grant, _)| *grant)
    }

    pub fn is_active(&self) -> bool {
        self.state.borrow().phase == HandoverPhase::Active
    }

    /// The check that every request passes just before it is sent.
    pub fn may_send(&self, is_write: bool) -> bool {
        let is_open = self.grant.as_ref().map_or(!is_write, |(grant, gate)| gate.check(grant).is_ok());
        (is_open || Failpoint::NoGate.is_on()) && self.state.borrow().phase < HandoverPhase::Closed
    }

    pub fn begin(self: &Arc<Self>, kind: WorkKind) -> WorkGuard {
        self.state.send_if_modified(|state| {
            *state.count(kind) += 1;
            false
        });
        WorkGuard { held: self.clone(), kind }
    }

    pub async fn draining(&self) {
        self.wait_until(|state| state.phase >= HandoverPhase::Draining).await;
    }

    pub async fn closed(&self) {
        self.wait_until(|state| state.phase >= HandoverPhase::Closed).await;
    }

    pub async fn ended(&self) {
        self.wait_until(|state| state.phase == HandoverPhase::Ended).await;
    }

    /// Ends it at once.
    pub fn end(&self) {
        self.enter(HandoverPhase::Ended);
    }

    /// Hands partitions over gracefully. Returns for each whether the caches show everything that was
    /// written.
    pub fn drain(held_partitions: Vec<Arc<Self>>) -> impl Future<Output = Vec<bool>> {
        held_partitions.iter().for_each(|held| held.enter(HandoverPhase::Draining));
        join_all(held_partitions.into_iter().map(async |held| {
            let _ = timeout(GRACE, held.wait_until(|state| state.reconciles + state.events == 0)).await;
            held.enter(HandoverPhase::Closed);
            let _ = timeout(DEADLINE, held.wait_until(|state| state.reconciles == 0)).await;
            // A reconcile that was cancelled, because the gate closed meanwhile, may have a write that no
            // cache shows.
            let settled = matches!(
                *held.state.borrow(),
                PartitionWork { phase: HandoverPhase::Closed, reconciles: 0, .. }
            );
            held.end();
            settled
        }))
    }

    fn enter(&self, phase: HandoverPhase) {
        self.state.send_modify(|state| state.phase = if phase > state.phase { phase } else { state.phase });
    }

    async fn wait_until(&self, holds: impl FnMut(&PartitionWork) -> bool) {
        // The sender is `self`, so the channel cannot close.
        let _ = self.state.subscribe().wait_for(holds).await;
    }
}

impl PartitionWork {
    fn count(&mut self, kind: WorkKind) -> &mut usize {
        match kind {
            WorkKind::Reconcile => &mut self.reconciles,
            WorkKind::Event => &mut self.events,
        }
    }
}

impl WorkGuard {
    pub fn held(&self) -> &Arc<HeldPartition> {
        &self.held
    }
}

impl Drop for WorkGuard {
    fn drop(&mut self) {
        self.held.state.send_if_modified(|state| {
            *state.count(self.kind) -= 1;
            state.phase != HandoverPhase::Active
        });
    }
}
