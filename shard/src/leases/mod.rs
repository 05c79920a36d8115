//! The ring's Leases: what they hold, how that is encoded, and the requests that read and write them.
//!
//! Every write is a compare-and-swap on the Lease as it was read. So a member with an old view can only fail,
//! and a late write cannot recreate a deleted Lease.

mod agreement;
mod client;
pub(crate) mod codec;
mod content;
pub mod kcm_lease;
mod table;

pub(crate) use self::{
    agreement::Agreement,
    client::LeaseClient,
    content::{
        HoldingMember, KcmLease, KcmLeaseHold, LeaseContent, LeaseKey, LeaseSnapshot, MemberHealth,
        MemberInfo, MemberLease, MemberSlot, Standby, StoredLease,
    },
    table::{OwnershipTable, RingSettings},
};

/// A request to the API server about the ring's Leases.
#[derive(Clone, Debug)]
pub(crate) enum LeaseRequest {
    /// A consistent read of the table and all slots.
    List,
    Get(LeaseKey),
    /// Replaces exactly `base`, or creates the Lease if there is no base.
    Put {
        key: LeaseKey,
        base: Option<StoredLease>,
        content: LeaseContent,
    },
}

/// The outcome of a [`LeaseRequest`].
#[derive(Debug)]
pub(crate) enum LeaseReply {
    Listed(LeaseSnapshot),
    Read(Option<StoredLease>),
    Written(StoredLease),
    Conflict,
    /// A write that failed may still land, at any later time.
    Failed,
}
