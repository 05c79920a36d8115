//! Reads a ring from outside.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use jiff::Timestamp;
use serde::Serialize;

use crate::events::KubernetesSupport;
use crate::ids::{ControllerName, Epoch, Identity, Incarnation, ResourceName, RingError, RingId};
use crate::leases::{
    Agreement, KcmLease, LeaseClient, LeaseContent, LeaseKey, LeaseSnapshot, MemberInfo, Standby, StoredLease,
};
use crate::placement::{PARTITIONS, Partition};
use crate::tls::{Fingerprint, PinnedCertificates};

/// A ring at one moment. It serializes to the output of `shoal shards -o json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RingView {
    /// Which ring.
    pub ring: RingId,
    /// How many partitions it has.
    pub partitions: usize,
    /// Its members, by identity. One that died is listed until another revokes it.
    pub members: Vec<MemberView>,
    /// The partitions that no member owns.
    pub unowned: Vec<Partition>,
    /// The controllers served: those that all active members run.
    pub controllers: BTreeSet<ControllerName>,
    /// Who holds KCM's Lease.
    pub kcm: KcmHolder,
    /// The namespace and name of KCM's Lease.
    #[doc(hidden)]
    #[serde(skip)]
    pub kcm_lease: [String; 2],
    #[serde(skip)]
    epochs: Vec<Epoch>,
}

/// One member of a ring.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct MemberView {
    /// Its name.
    pub identity: Identity,
    /// Its incarnation.
    pub incarnation: Incarnation,
    /// Where it serves peers.
    pub address: SocketAddr,
    /// Its caches are synced.
    pub ready: bool,
    /// It takes partitions: it is ready, is not leaving, and does not stand by.
    pub active: bool,
    /// An operator drained it, so it is active only while no undrained member is.
    pub drained: bool,
    /// It acts only while the ring holds KCM's Lease.
    pub leader_elect: bool,
    /// What it owns.
    pub partitions: Vec<Partition>,
    /// The controllers that it can run.
    pub controllers: BTreeSet<ControllerName>,
    /// The controllers that KCM runs by default and it does not.
    pub unserved: BTreeSet<ControllerName>,
    /// Its last renewal, by its own clock.
    pub renewed: Option<Timestamp>,
    /// Why it takes no partitions, in words for people, unless it is active.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby: Option<String>,
    /// The caches that were behind in the last half minute, with their greatest lag in seconds.
    pub lagging: BTreeMap<ResourceName, u32>,
    /// The controllers that wait for a cache.
    pub waiting: BTreeMap<ControllerName, ResourceName>,
    /// The flags on which it disagrees with other members.
    pub differs: Vec<String>,
    /// The cluster's version as it sees it, if its controllers depend on that.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesSupport>,
    /// The flags on which all members should agree, each with its value or a digest of it.
    #[doc(hidden)]
    #[serde(skip)]
    pub flags: BTreeMap<String, String>,
    #[serde(skip)]
    pub(crate) fingerprint: Fingerprint,
}

/// Who holds KCM's Lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase", tag = "heldBy", content = "holder")]
pub enum KcmHolder {
    /// It is free, or does not exist.
    Nobody,
    /// This ring. "Mesh" is its former name, which this variant and its JSON keep for compatibility.
    Mesh,
    /// A stock KCM or another ring, by the name in the Lease.
    Other(String),
    /// The caller may not read it.
    Unknown,
}

/// The owner of a partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartitionOwner<'a> {
    /// The member.
    pub member: &'a MemberView,
    /// The epoch in which it got the partition.
    pub epoch: Epoch,
}

impl MemberView {
    /// Makes `config` trust this member alone, by the fingerprint in its Lease.
    pub fn pin(&self, config: &mut rustls::ClientConfig) {
        config.dangerous().set_certificate_verifier(PinnedCertificates::only(self.fingerprint.clone()));
        // A resumed session would skip the check.
        config.resumption = rustls::client::Resumption::disabled();
    }
}

impl RingView {
    /// Who owns `partition`, if anyone does.
    pub fn owner(&self, partition: Partition) -> Option<PartitionOwner<'_>> {
        let member = self.members.iter().find(|member| member.partitions.contains(&partition))?;
        Some(PartitionOwner { member, epoch: *self.epochs.get(partition.index())? })
    }

    pub(crate) fn of(ring: &RingId, snapshot: &LeaseSnapshot, kcm: KcmHolder) -> Result<Self, RingError> {
        if let Some(settings) = snapshot.other_settings() {
            return Err(settings.to_error(ring));
        }
        let table = snapshot.table().ok_or_else(|| RingError::NoRing(ring.clone()))?;
        let agreement = Agreement::of(snapshot);
        let view = |stored: &StoredLease| {
            let member_lease = stored.member_lease()?;
            let (incarnation, member) = (member_lease.slot.incarnation, member_lease.member.as_ref()?);
            let standby =
                (!member.active).then(|| explain_standby(member, incarnation, &agreement, snapshot));
            let (differs, member) = (agreement.disputed_flags(member), member.clone());
            let health = member.health.unwrap_or_default();
            let owned = Partition::all().zip(table.owners()).filter(|(_, owner)| *owner == Some(incarnation));
            Some(MemberView {
                identity: member.identity,
                standby,
                lagging: health.lags,
                waiting: health.waiting,
                differs,
                kubernetes: member.kubernetes,
                flags: member.flags,
                incarnation,
                address: member.address,
                ready: member.ready,
                active: member.active,
                drained: member.drained,
                fingerprint: member.fingerprint,
                leader_elect: member.leader_elect,
                partitions: owned.map(|(partition, _)| partition).collect(),
                controllers: member.controllers,
                unserved: member.unserved,
                renewed: stored.lease.spec.as_ref().and_then(|spec| Some(spec.renew_time.as_ref()?.0)),
            })
        };
        let mut members: Vec<_> = snapshot.leases.values().filter_map(view).collect();
        members.sort_by(|a, b| a.identity.cmp(&b.identity));
        let owned =
            |partition: &Partition| members.iter().any(|member| member.partitions.contains(partition));
        Ok(RingView {
            ring: ring.clone(),
            partitions: PARTITIONS,
            unowned: Partition::all().filter(|partition| !owned(partition)).collect(),
            members,
            controllers: snapshot.served_controllers().unwrap_or_else(|| table.controllers.clone()),
            kcm,
            kcm_lease: custom_kcm_lease(snapshot)
                .unwrap_or_else(|| [LeaseKey::Kcm.namespace(ring).into(), LeaseKey::Kcm.name(ring)]),
            epochs: table.entries.iter().map(|entry| entry.epoch).collect(),
        })
    }
}

fn explain_standby<'a>(
    member: &'a MemberInfo,
    incarnation: Incarnation,
    agreement: &Agreement<'a>,
    snapshot: &LeaseSnapshot,
) -> String {
    let difference = agreement.difference(member);
    let lags = member.health.iter().flat_map(|health| &health.lags);
    let worst = lags.max_by_key(|(_, lag)| **lag).map_or("a resource", |(resource, _)| resource.as_str());
    match member.standby() {
        None if !member.ready => "its caches are not filled yet".into(),
        Some(Standby::WaitingForKcm) => "it waits for kube-controller-manager's Lease".into(),
        Some(Standby::CannotWork) => {
            format!("it cannot work, as it cannot keep its cache of {worst} current")
        }
        Some(Standby::LacksControllers) => {
            let lacks: Vec<_> = difference.lacks.iter().map(|name| name.as_str()).collect();
            format!("it lacks controllers that the ring runs: {}", lacks.join(", "))
        }
        Some(Standby::OtherFlags) => {
            format!("most members have another {}", difference.outvoted.join(" and "))
        }
        Some(Standby::Lagging) => format!("its cache of {worst} is behind, and a peer's is not"),
        Some(Standby::Flapping) => match snapshot.revocations(&member.identity, incarnation) {
            0 | 1 => "it has fallen behind again and again, so it waits before it takes partitions".into(),
            times => format!("it was revoked {times} times, so it waits before it takes partitions"),
        },
        _ if member.drained => "it was drained".into(),
        None if member.health.is_none() => {
            "it is leaving, or waits for kube-controller-manager's Lease".into()
        }
        None => "it is leaving, or is changing the duration of its Lease".into(),
        Some(Standby::Drained | Standby::Unknown) => {
            "it stands by, for a reason that this version does not know".into()
        }
    }
}

fn custom_kcm_lease(snapshot: &LeaseSnapshot) -> Option<[String; 2]> {
    snapshot.members().find_map(|(_, member)| member.kcm_lease.clone())
}

/// Reads a ring's Leases once.
pub async fn inspect(client: kube::Client, ring: &RingId) -> Result<RingView, RingError> {
    let leases = LeaseClient::new(client.clone(), ring.clone());
    let (snapshot, mut kcm) = tokio::join!(leases.list(), leases.get(LeaseKey::Kcm));
    let snapshot = snapshot?;
    if let Some([namespace, name]) = custom_kcm_lease(&snapshot) {
        let ring = ring.clone().beside_kcm(&namespace, &name, Default::default())?;
        kcm = LeaseClient::new(client, ring).get(LeaseKey::Kcm).await;
    }
    let kcm = match kcm.map(|stored| stored.map(|stored| stored.content)) {
        Ok(Some(LeaseContent::Kcm(KcmLease::Ours(_)))) => KcmHolder::Mesh,
        Ok(Some(LeaseContent::Kcm(KcmLease::Other { holder, .. }))) => KcmHolder::Other(holder),
        Ok(_) => KcmHolder::Nobody,
        Err(RingError::Forbidden { .. }) => KcmHolder::Unknown,
        Err(error) => return Err(error),
    };
    RingView::of(ring, &snapshot, kcm)
}

/// Whether a ring has no member and, with `leader_elect`, nobody holds KCM's Lease.
#[doc(hidden)]
pub async fn is_vacant(client: kube::Client, ring: &RingId, leader_elect: bool) -> Result<bool, RingError> {
    let leases = LeaseClient::new(client, ring.clone());
    let kcm = if leader_elect { leases.get(LeaseKey::Kcm).await? } else { None };
    let is_free = kcm.is_none_or(|stored| stored.content == LeaseContent::Kcm(KcmLease::Free));
    Ok(is_free && leases.list().await?.members().next().is_none())
}
