//! What the Leases say, in the protocol's terms. `lease` converts these to and from API objects.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};

use crate::{
    ControllerName, Identity, Incarnation, Revision,
    table::{Settings, Table},
    tls::Fingerprint,
};

/// Fields written by a newer version, kept so that they survive a rewrite.
pub(crate) type Unknown = BTreeMap<String, serde_json::Value>;

/// One of the Leases that a ring uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LeaseKey {
    Table,
    Slot(u16),
    Kcm,
}

/// The content of a Lease.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Record {
    Table(Arc<Table>),
    /// A table that this version cannot honour.
    OtherSettings(Settings),
    Slot(Arc<Slot>),
    Kcm(KcmLease),
    /// Treated as if the Lease had been deleted.
    Unreadable,
}

/// A Lease as it was at one revision: the base of a compare-and-swap.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub revision: Revision,
    pub record: Record,
    /// The whole object, so that a rewrite carries its UID and keeps what others added.
    pub lease: Arc<Lease>,
}

impl Stored {
    pub fn slot(&self) -> Option<&Slot> {
        match &self.record {
            Record::Slot(slot) => Some(slot),
            _ => None,
        }
    }
}

/// The table and all slots, exactly as they were at one revision. It may be old, but is never a mixture.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub revision: Revision,
    pub leases: BTreeMap<LeaseKey, Stored>,
}

impl Snapshot {
    pub fn table(&self) -> Option<&Arc<Table>> {
        match &self.leases.get(&LeaseKey::Table)?.record {
            Record::Table(table) => Some(table),
            _ => None,
        }
    }

    pub fn other_settings(&self) -> Option<Settings> {
        match self.leases.get(&LeaseKey::Table)?.record {
            Record::OtherSettings(settings) => Some(settings),
            _ => None,
        }
    }

    pub fn slot(&self, number: u16) -> Option<&Slot> {
        self.leases.get(&LeaseKey::Slot(number))?.slot()
    }

    /// The occupied slots, in order.
    pub fn members(&self) -> impl Iterator<Item = (&Seat, &Member)> {
        let slots = self.leases.values().filter_map(Stored::slot);
        slots.filter_map(|slot| Some((&slot.seat, slot.member.as_ref()?)))
    }

    /// The controllers that all members run.
    pub fn common_controllers(&self) -> Option<BTreeSet<ControllerName>> {
        let mut sets = self.members().map(|(_, member)| &member.controllers);
        let first = sets.next()?.clone();
        Some(sets.fold(first, |common, set| if common == *set { common } else { &common & set }))
    }

    /// Whether `seat` was given up or revoked. Either proves that its gate is closed for good; a slot that
    /// is merely missing proves nothing.
    pub fn has_ended(&self, seat: &Seat) -> bool {
        self.slot(seat.slot).is_some_and(|slot| {
            slot.seat.lineage == seat.lineage
                && (slot.seat.turn > seat.turn || (slot.seat.turn == seat.turn && slot.member.is_none()))
        })
    }
}

/// An incarnation's place in a slot. It never changes, and holds all that others need to tell, from any
/// later snapshot, whether the incarnation can still act.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Seat {
    pub incarnation: Incarnation,
    pub slot: u16,
    /// The first occupant since the slot was last missing or unreadable.
    pub lineage: Incarnation,
    /// Counts the occupants of this lineage.
    pub turn: u64,
    /// The only table under which this incarnation acts.
    pub table: Incarnation,
    pub duration_millis: u32,
}

impl Seat {
    pub fn duration(&self) -> Duration {
        Duration::from_millis(self.duration_millis.into())
    }
}

/// A member Lease. A free slot keeps its last seat, as proof that it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slot {
    pub seat: Seat,
    pub member: Option<Member>,
}

/// What a member says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Member {
    pub identity: Identity,
    pub address: SocketAddr,
    pub fingerprint: Fingerprint,
    pub leader_elect: bool,
    pub controllers: BTreeSet<ControllerName>,
    pub unserved: BTreeSet<ControllerName>,
    /// Its caches are synced.
    pub ready: bool,
    /// It takes partitions: it is ready, not leaving, not waiting for KCM and not relieved by a drain.
    pub active: bool,
    /// An operator drained it. Members that predate this field need only `active`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drained: bool,
    /// The namespace and name of KCM's Lease, unless they are the usual ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kcm_lease: Option<[String; 2]>,
    /// Counts its renewals, so that seeing the Lease tells it which one landed.
    pub renewal: u64,
}

/// KCM's own leader-election Lease.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum KcmLease {
    Free,
    Ours(Tenure),
    Other { holder: String, duration: Duration },
}

/// One unbroken hold of KCM's Lease by the mesh.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tenure {
    /// Random. `None` if the Lease names the mesh but this record was lost.
    pub id: Option<Incarnation>,
    /// Whose gates rest on the Lease. It is released when the last of them goes.
    pub tenants: Vec<Tenant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tenant {
    pub seat: Seat,
    pub renewal: u64,
}
