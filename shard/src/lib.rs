//! Decides which shoal replica may act on a key.
//!
//! A key hashes to a [`Partition`]. Replicas agree through Leases on who owns each, and an owner gets a
//! [`Grant`], which it shows to the [`Gate`] before every write. At any moment at most one replica's gate
//! passes a partition. [`Membership`] runs the protocol, and [`inspect`] reads a ring from outside.
//!
//! The protocol is the `machine` module, which does no I/O; `docs/ownership.md` describes it.
//!
//! ```
//! use shoal_shard::{PARTITIONS, Partition};
//!
//! // Every replica, of every version, puts a key in the same partition.
//! let partition = Partition::of("apps", "Deployment", "default", "storefront");
//! assert_eq!((partition.index(), PARTITIONS), (253, 256));
//! ```

mod deprecated;
mod events;
mod gate;
mod ids;
mod inspect;
mod leases;
mod machine;
mod membership;
mod peers;
mod placement;
#[cfg(test)]
mod sim;
mod tls;

#[expect(deprecated, reason = "programs written against earlier releases use these names")]
pub use deprecated::{Marks, Mesh, MeshConfig, MeshError, MeshEvent, MeshStatus, Owner};
pub use events::{Freshness, HostReport, KubernetesSupport, MemberProblems, MembershipStatus, RingEvent};
pub use gate::{Gate, GateClosed, Grant};
pub use ids::{
    ControllerName, Epoch, HandoverRevisions, Identity, Incarnation, ResourceName, Revision, RingError,
    RingId,
};
pub use inspect::{KcmHolder, MemberView, PartitionOwner, RingView, inspect, is_vacant};
#[doc(hidden)]
pub use leases::kcm_lease;
pub use membership::{DEFAULT_LEASE_DURATION, Membership, MembershipConfig};
pub use peers::Peering;
pub use placement::{PARTITIONS, Partition};
