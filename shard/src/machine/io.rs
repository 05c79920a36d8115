//! What goes into the machine and what comes out.

use std::time::Instant;

use crate::events::{HostReport, RingEvent};
use crate::gate::Grant;
use crate::ids::{HandoverRevisions, Revision};
use crate::leases::{LeaseReply, LeaseRequest, LeaseSnapshot};

#[derive(Debug)]
pub(crate) enum Input {
    /// Time has passed. Due several times a second.
    Tick,
    Heartbeat,
    Report(HostReport),
    Ready(bool),
    /// An operator drained or undrained this replica.
    SetDrained(bool),
    HandedOver(Vec<Grant>, Option<HandoverRevisions>),
    Leave,
    /// The gate's time ran out before its new state could be installed.
    Lapsed,
    Watched(LeaseSnapshot),
    /// A peer changed a Lease at this revision.
    Nudged(Revision),
    /// Every call gets exactly one.
    LeaseReply(CallContext, LeaseReply),
}

#[derive(Debug)]
pub(crate) enum Output {
    Call(CallContext, LeaseRequest),
    /// To be delivered after the machine's `gate_state` is installed in the gate.
    Event(RingEvent),
    /// Tell the other members of a change at this revision.
    Nudge(Revision),
}

/// What the machine knew when it made a call. It is handed back with the reply.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallContext {
    pub(super) purpose: CallPurpose,
    /// Replies to an earlier incarnation change nothing.
    pub(super) call_generation: u64,
    pub(super) sent: Instant,
    /// The revision of the snapshot that the call was decided on.
    pub(super) seen: Revision,
    /// A revision that etcd had reached before the call.
    pub(super) min_revision: Revision,
}

impl CallContext {
    pub fn is_about_own_lease(&self) -> bool {
        self.purpose == CallPurpose::OwnSlot
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallPurpose {
    List,
    /// Taking, renewing, reading or freeing our own slot.
    OwnSlot,
    /// Changing the table, or revoking a member.
    Ring,
    KcmRead,
    KcmWrite,
}
