//! The fencing token of a reconcile.

use std::sync::Arc;

use crate::client::HeldPartition;

/// The right to act for one object, to show to systems outside the cluster.
#[derive(Clone)]
pub struct FencingToken {
    pub(super) epoch: u64,
    /// `None` in a `ReconcilerTest`.
    pub(super) held: Option<Arc<HeldPartition>>,
}

impl FencingToken {
    pub(super) fn of(held: &Arc<HeldPartition>) -> Self {
        Self { epoch: held.grant().map_or(0, |grant| grant.epoch().get()), held: Some(held.clone()) }
    }

    /// The fencing token: each replica that takes the object over gets a higher one. It is 0 in a dry run.
    ///
    /// A request that is already on its way cannot be cancelled. A system that keeps the highest token that it
    /// has seen *for each object*, and refuses lower ones, is safe from those too.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Whether this replica may still act for the object. Only code that is not cancelled with the reconcile, such
    /// as a spawned task, needs to ask.
    pub fn is_held(&self) -> bool {
        self.held.as_ref().is_none_or(|held| held.may_send(true))
    }

    /// Whether the reconcile is a [dry run](super::Declarations::supports_dry_run), which must have no side effect.
    pub fn is_dry_run(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.grant().is_none())
    }
}

impl std::fmt::Debug for FencingToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fence").field("epoch", &self.epoch).finish_non_exhaustive()
    }
}
