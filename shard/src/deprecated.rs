//! The former names of public items, so that programs written against earlier releases still compile.

// A type alias would break `use MeshEvent::*`, so the enums are re-exported. That gives no warning.
use crate::events::MembershipStatus;
/// The former name of `RingEvent`.
#[deprecated(note = "use `RingEvent`")]
pub use crate::events::RingEvent as MeshEvent;
use crate::gate::Grant;
use crate::ids::HandoverRevisions;
/// The former name of `RingError`.
#[deprecated(note = "use `RingError`")]
pub use crate::ids::RingError as MeshError;
use crate::inspect::PartitionOwner;
use crate::membership::{Membership, MembershipConfig};

/// The former name of [`HandoverRevisions`].
#[deprecated(note = "use `HandoverRevisions`")]
pub type Marks = HandoverRevisions;

/// The former name of [`Membership`].
#[deprecated(note = "use `Membership`")]
pub type Mesh = Membership;

/// The former name of [`MembershipConfig`].
#[deprecated(note = "use `MembershipConfig`")]
pub type MeshConfig = MembershipConfig;

/// The former name of [`MembershipStatus`].
#[deprecated(note = "use `MembershipStatus`")]
pub type MeshStatus = MembershipStatus;

/// The former name of [`PartitionOwner`].
#[deprecated(note = "use `PartitionOwner`")]
pub type Owner<'a> = PartitionOwner<'a>;

impl Membership {
    /// The former name of [`Membership::heartbeat`].
    #[deprecated(note = "use `heartbeat`")]
    pub fn pulse(&self) {
        self.heartbeat();
    }

    /// The former name of [`Membership::finish_handover`].
    #[deprecated(note = "use `finish_handover`")]
    pub fn drained(&self, grants: Vec<Grant>, revisions: Option<HandoverRevisions>) {
        self.finish_handover(grants, revisions);
    }
}
