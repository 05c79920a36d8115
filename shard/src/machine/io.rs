//! What goes into the machine and what comes out.

use std::time::Instant;

use crate::{
    Grant, Marks, MeshEvent, Revision,
    record::{LeaseKey, Record, Snapshot, Stored},
};

#[derive(Debug)]
pub(crate) enum Input {
    /// Time has passed. Due several times a second.
    Tick,
    Pulse,
    Ready(bool),
    /// An operator drained or undrained this replica.
    StepAside(bool),
    Drained(Vec<Grant>, Option<Marks>),
    Leave,
    /// The gate ran out before the last permit could be installed.
    Lapsed,
    Watched(Snapshot),
    /// A peer changed a Lease at this revision.
    Nudged(Revision),
    /// Every call gets exactly one.
    Reply(Ticket, Reply),
}

#[derive(Debug)]
pub(crate) enum Output {
    Call(Ticket, Request),
    /// To be delivered after the machine's permit is installed in the gate.
    Event(MeshEvent),
    /// Tell the other members of a change at this revision.
    Nudge(Revision),
}

#[derive(Clone, Debug)]
pub(crate) enum Request {
    /// A consistent read of the table and all slots.
    List,
    Get(LeaseKey),
    /// Replaces exactly `base`, or creates the Lease if there is no base.
    Put {
        key: LeaseKey,
        base: Option<Stored>,
        record: Record,
    },
}

#[derive(Debug)]
pub(crate) enum Reply {
    Listed(Snapshot),
    Read(Option<Stored>),
    Written(Stored),
    Conflict,
    /// A write that failed may still land, at any later time.
    Failed,
}

/// The machine's note on a call, handed back with the reply.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(super) purpose: Purpose,
    /// Replies to an earlier incarnation change nothing.
    pub(super) era: u64,
    pub(super) sent: Instant,
    /// The revision of the snapshot that the call was decided on.
    pub(super) seen: Revision,
    /// A revision that etcd had reached before the call.
    pub(super) floor: Revision,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    List,
    /// Taking, renewing, reading or freeing our own slot.
    Seat,
    /// Changing the table, or revoking a member.
    Ring,
    Kcm,
}
