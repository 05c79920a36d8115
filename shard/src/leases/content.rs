//! What the Leases hold, in the protocol's terms. This is stored data: every later version must read it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};

use super::{OwnershipTable, RingSettings};
use crate::events::KubernetesSupport;
use crate::ids::{ControllerName, Identity, Incarnation, ResourceName, Revision};
use crate::tls::Fingerprint;

/// Fields written by a newer version, kept so that they survive a rewrite.
pub(crate) type UnknownFields = BTreeMap<String, serde_json::Value>;

/// One of the Leases that a ring uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LeaseKey {
    Table,
    Slot(u16),
    Kcm,
}

/// The content of a Lease.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LeaseContent {
    Table(Arc<OwnershipTable>),
    /// A table that this version cannot honour.
    OtherSettings(RingSettings),
    Member(Arc<MemberLease>),
    Kcm(KcmLease),
    /// Treated as if the Lease had been deleted.
    Unreadable,
}

/// A Lease as it was at one revision: the base of a compare-and-swap.
#[derive(Clone, Debug)]
pub(crate) struct StoredLease {
    pub revision: Revision,
    pub content: LeaseContent,
    /// The whole object, so that a rewrite carries its UID and keeps what others added.
    pub lease: Arc<Lease>,
}

impl StoredLease {
    pub fn member_lease(&self) -> Option<&MemberLease> {
        match &self.content {
            LeaseContent::Member(member_lease) => Some(member_lease),
            _ => None,
        }
    }
}

/// The table and all member Leases, exactly as they were at one revision. It may be old, but is never a
/// mixture.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeaseSnapshot {
    pub revision: Revision,
    pub leases: BTreeMap<LeaseKey, StoredLease>,
}

impl LeaseSnapshot {
    pub fn table(&self) -> Option<&Arc<OwnershipTable>> {
        match &self.leases.get(&LeaseKey::Table)?.content {
            LeaseContent::Table(table) => Some(table),
            _ => None,
        }
    }

    pub fn other_settings(&self) -> Option<RingSettings> {
        match self.leases.get(&LeaseKey::Table)?.content {
            LeaseContent::OtherSettings(settings) => Some(settings),
            _ => None,
        }
    }

    pub fn member_lease(&self, number: u16) -> Option<&MemberLease> {
        self.leases.get(&LeaseKey::Slot(number))?.member_lease()
    }

    /// Whether members have done nothing but renew their Leases since `earlier`.
    pub fn has_only_renewals_since(&self, earlier: &Self) -> bool {
        let is_renewal = |before: &MemberLease, after: &MemberLease| {
            let mut renewed = before.clone();
            if let (Some(member), Some(after)) = (&mut renewed.member, &after.member) {
                member.renewal = after.renewal;
            }
            renewed == *after
        };
        self.leases.keys().eq(earlier.leases.keys())
            && earlier.leases.values().zip(self.leases.values()).all(|(before, after)| {
                before.revision == after.revision
                    || before.member_lease().zip(after.member_lease()).is_some_and(|(a, b)| is_renewal(a, b))
            })
    }

    /// The occupied slots, in order.
    pub fn members(&self) -> impl Iterator<Item = (&MemberSlot, &MemberInfo)> {
        let slots = self.leases.values().filter_map(StoredLease::member_lease);
        slots.filter_map(|member_lease| Some((&member_lease.slot, member_lease.member.as_ref()?)))
    }

    /// The controllers that all active members run, if any member is active.
    pub fn served_controllers(&self) -> Option<BTreeSet<ControllerName>> {
        let mut sets =
            self.members().filter(|(_, member)| member.active).map(|(_, member)| &member.controllers);
        let first = sets.next()?.clone();
        Some(sets.fold(first, |common, set| if common == *set { common } else { &common & set }))
    }

    /// How often members called `identity` were revoked while they owned partitions. Another incarnation of that
    /// name than `present` is about to be, if it still owns some.
    pub fn revocations(&self, identity: &Identity, present: Incarnation) -> u32 {
        let Some(table) = self.table() else { return 0 };
        let is_predecessor = |slot: &MemberSlot| {
            let lease = self.member_lease(slot.number).filter(|lease| lease.slot == *slot);
            let name = lease.and_then(|lease| {
                lease.member.as_ref().map(|member| &member.identity).or(lease.revoked.as_ref())
            });
            slot.incarnation != present && name == Some(identity)
        };
        let pending = table.slots.iter().any(|owner| is_predecessor(&owner.slot));
        table.revocations.get(identity).copied().unwrap_or(0).saturating_add(pending.into())
    }

    /// Whether `slot` was given up or revoked. Either proves that its gate is closed for good; a slot that
    /// is merely missing proves nothing.
    pub fn has_ended(&self, slot: &MemberSlot) -> bool {
        self.member_lease(slot.number).is_some_and(|member_lease| {
            member_lease.slot.first_occupant == slot.first_occupant
                && (member_lease.slot.generation > slot.generation
                    || (member_lease.slot.generation == slot.generation && member_lease.member.is_none()))
        })
    }
}

/// One incarnation's occupancy of a numbered member Lease. It never changes, and holds all that others need
/// to tell, from any later snapshot, whether the incarnation can still act.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MemberSlot {
    pub incarnation: Incarnation,
    #[serde(rename = "slot")]
    pub number: u16,
    /// The first occupant since the slot was last missing or unreadable.
    #[serde(rename = "lineage")]
    pub first_occupant: Incarnation,
    /// Counts the occupants since `first_occupant`.
    #[serde(rename = "turn")]
    pub generation: u64,
    /// The only table under which this incarnation acts.
    pub table: Incarnation,
    pub duration_millis: u32,
}

impl MemberSlot {
    pub fn duration(&self) -> Duration {
        Duration::from_millis(self.duration_millis.into())
    }
}

/// The content of a member Lease. A free one keeps its last `slot`, as proof that this has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberLease {
    #[serde(rename = "seat")]
    pub slot: MemberSlot,
    pub member: Option<MemberInfo>,
    /// The name of the last occupant, if it was revoked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked: Option<Identity>,
}

/// What a member says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MemberInfo {
    pub identity: Identity,
    pub address: SocketAddr,
    pub fingerprint: Fingerprint,
    pub leader_elect: bool,
    pub controllers: BTreeSet<ControllerName>,
    /// The controllers that it would run in another version of Kubernetes.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub disabled: BTreeSet<ControllerName>,
    pub unserved: BTreeSet<ControllerName>,
    /// Its caches are synced.
    pub ready: bool,
    /// It takes partitions: it is ready, is not leaving, and does not stand by.
    pub active: bool,
    /// An operator drained it. Members that predate this field need only `active`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drained: bool,
    /// The namespace and name of KCM's Lease, unless they are the usual ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kcm_lease: Option<[String; 2]>,
    /// Counts its renewals, so that seeing the Lease tells it which one landed.
    pub renewal: u64,
    /// The flags on which all members should agree, each with its value or a digest of it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub flags: BTreeMap<String, String>,
    /// `None` for a member that predates this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<MemberHealth>,
    /// `None` if its controllers do not depend on the cluster's version, or if it predates this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesSupport>,
}

impl MemberInfo {
    pub fn standby(&self) -> Option<Standby> {
        self.health.as_ref()?.standby
    }
}

/// How well a member can serve keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct MemberHealth {
    /// It may be active all the same, if no other member can do the work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby: Option<Standby>,
    /// The greatest recent lag of each cache that was behind, in seconds.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub lags: BTreeMap<ResourceName, u32>,
    /// It may have caught up only because it was idle.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unproven: bool,
    /// The controllers that wait for a cache.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub waiting: BTreeMap<ControllerName, ResourceName>,
}

/// Why a ready member would rather hold no partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Standby {
    WaitingForKcm,
    /// The caches of many of its controllers are dead.
    CannotWork,
    LacksControllers,
    OtherFlags,
    Lagging,
    Drained,
    /// It has lost its partitions again and again, and waits before it takes any.
    Flapping,
    /// A reason of a later release.
    #[serde(other)]
    Unknown,
}

impl Standby {
    /// The reasons that this release gives, by their names in metrics.
    pub const NAMED: [(&str, Self); 7] = [
        ("WaitingForKcm", Self::WaitingForKcm),
        ("CannotWork", Self::CannotWork),
        ("LacksControllers", Self::LacksControllers),
        ("OtherFlags", Self::OtherFlags),
        ("Lagging", Self::Lagging),
        ("Drained", Self::Drained),
        ("Flapping", Self::Flapping),
    ];

    /// Whether the member would take partitions if it were needed.
    pub fn could_work(self) -> bool {
        !matches!(self, Self::WaitingForKcm | Self::CannotWork | Self::Unknown)
    }
}

/// KCM's own leader-election Lease.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum KcmLease {
    Free,
    Ours(KcmLeaseHold),
    Other { holder: String, duration: Duration },
}

/// One unbroken hold of KCM's Lease by the ring.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct KcmLeaseHold {
    /// Random. `None` if the Lease names the ring but this content was lost.
    pub id: Option<Incarnation>,
    /// The members whose gates depend on the Lease. It is released when the last of them goes.
    #[serde(rename = "tenants")]
    pub holders: Vec<HoldingMember>,
}

/// A member that relies on KCM's Lease, and a count that changes whenever the Lease is renewed for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HoldingMember {
    #[serde(rename = "seat")]
    pub slot: MemberSlot,
    pub renewal: u64,
}
