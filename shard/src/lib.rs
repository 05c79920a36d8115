//! Decides which shoal replica may act on a key.
//!
//! A key hashes to a [`Partition`]. Replicas agree through Leases on who owns each, and an owner gets a
//! [`Grant`], which it shows to the [`Gate`] before every write. At any moment at most one replica's gate
//! passes a partition. [`Mesh`] runs the protocol, and [`inspect`] reads a ring from outside.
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

mod api;
mod driver;
mod error;
mod gate;
mod inspect;
mod lease;
mod machine;
mod mesh;
mod names;
mod peering;
mod peers;
mod placement;
mod record;
#[cfg(test)]
mod sim;
mod table;
mod tls;

pub use error::MeshError;
pub use gate::{Gate, GateClosed, Grant};
pub use inspect::{KcmHolder, MemberView, Owner, RingView, inspect, is_vacant};
pub use mesh::{DEFAULT_LEASE_DURATION, Freshness, Mesh, MeshConfig, MeshEvent, MeshStatus};
pub use names::{ControllerName, Epoch, Identity, Incarnation, Marks, ResourceName, Revision, RingId};
pub use peering::Peering;
pub use placement::{PARTITIONS, Partition};
