//! The write gate: the check that every request passes just before it is sent.
//!
//! The gate reads the clock itself, so it closes on time even if the process was frozen and has not yet
//! noticed that its Lease ran out. A grant that it has refused once never passes again.

use std::{sync::Arc, time::Instant};

use parking_lot::RwLock;

use crate::ids::{Epoch, Incarnation};
use crate::placement::{PARTITIONS, Partition};

/// The right to act on one partition, for as long as the [`Gate`] passes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Grant {
    pub(crate) partition: Partition,
    pub(crate) epoch: Epoch,
    pub(crate) incarnation: Incarnation,
    /// Tells apart the grants of one epoch from before and after the gate was closed.
    pub(crate) term: u64,
}

impl Grant {
    /// The partition granted.
    pub fn partition(&self) -> Partition {
        self.partition
    }

    /// The epoch in which the partition was given to this replica.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// The incarnation that it was given to.
    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }
}

/// The gate refused a grant, and will never pass it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("partition {partition} is no longer held by this replica")]
pub struct GateClosed {
    /// The grant's partition.
    pub partition: Partition,
}

/// The grants that pass, and until when.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GateState {
    pub until: Option<Instant>,
    /// Indexed by partition.
    pub grants: Arc<Vec<Option<Grant>>>,
}

impl Default for GateState {
    fn default() -> Self {
        Self { until: None, grants: Arc::new(vec![None; PARTITIONS]) }
    }
}

impl GateState {
    pub fn is_open(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    pub fn passes(&self, now: Instant, grant: &Grant) -> bool {
        self.is_open(now) && self.grants[grant.partition.index()] == Some(*grant)
    }
}

/// Says whether this replica may start a request. It reads the clock itself, so it closes on time even if
/// the rest of the process was frozen.
#[derive(Clone, Debug)]
pub struct Gate(Arc<RwLock<GateState>>);

impl Gate {
    pub(crate) fn closed() -> Self {
        Self(Arc::default())
    }

    /// Passes if a request under `grant` may be sent now.
    pub fn check(&self, grant: &Grant) -> Result<(), GateClosed> {
        let gate_state = self.0.read();
        gate_state
            .passes(Instant::now(), grant)
            .then_some(())
            .ok_or(GateClosed { partition: grant.partition })
    }

    /// Whether this replica's Leases are current, whatever it owns.
    pub fn is_open(&self) -> bool {
        self.0.read().is_open(Instant::now())
    }

    /// Installs `next`, unless that would revive a grant which `check` may have refused. That happens when
    /// the gate's time runs out between the state machine's reading of the clock and this call.
    pub(crate) fn publish(&self, next: GateState) -> bool {
        let mut gate_state = self.0.write();
        let now = Instant::now();
        let revives =
            !gate_state.is_open(now) && gate_state.grants.iter().flatten().any(|old| next.passes(now, old));
        if !revives {
            *gate_state = next;
        }
        !revives
    }

    pub(crate) fn close(&self) {
        *self.0.write() = GateState::default();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_refused_grant_never_passes_again() {
        let partition = Partition::of("", "Pod", "default", "a");
        let old =
            Grant { partition, epoch: Epoch(1), incarnation: Incarnation::random(&mut rand::rng()), term: 1 };
        let new = Grant { term: 2, ..old };
        let gate_state = |grant, seconds| GateState {
            until: Some(Instant::now() + Duration::from_secs(seconds)),
            grants: Arc::new(Partition::all().map(|p| (p == partition).then_some(grant)).collect()),
        };
        let gate = Gate::closed();
        assert!(gate.publish(gate_state(old, 3600)));
        assert_eq!(gate.check(&old), Ok(()));
        assert!(gate.publish(gate_state(old, 0)));
        assert_eq!(gate.check(&old), Err(GateClosed { partition }));
        assert!(!gate.publish(gate_state(old, 3600)));
        assert!(gate.publish(gate_state(new, 3600)));
        assert_eq!((gate.check(&old).is_ok(), gate.check(&new).is_ok()), (false, true));
    }
}
