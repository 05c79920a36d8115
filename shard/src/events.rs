//! What the ownership protocol and its host, the process that does the work, tell each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::gate::Grant;
use crate::ids::{ControllerName, HandoverRevisions, Incarnation, ResourceName, RingError};

/// How new the caches must be before a new owner acts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// Earlier owners saw and wrote nothing past these handover revisions, which were formerly called marks.
    Marks(HandoverRevisions),
    /// Nobody recorded how far they got, so the revisions must come from the API server.
    Unknown,
}

/// What the host must act on, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RingEvent {
    /// The controllers to serve now. Sent before the first `Acquired`, and on every change.
    Controllers(BTreeSet<ControllerName>),
    /// The gate now passes these grants.
    Acquired {
        /// One per partition.
        grants: Vec<Grant>,
        /// What to wait for before acting on them.
        freshness: Freshness,
    },
    /// Finish the work under these grants and call [`Membership::finish_handover`]. After 2 seconds they are `Lost`.
    Drain(Vec<Grant>),
    /// The gate no longer passes these grants. If the partitions come back, it is with new ones.
    Lost(Vec<Grant>),
    /// etcd went back in time. The replica counts as not ready until the host has listed everything anew
    /// and called [`Membership::set_ready`] again.
    Rewound,
    /// This member has stopped, and its gate is closed.
    Failed(RingError),
}

/// A replica's place in its ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MembershipStatus {
    /// It holds a member Lease.
    pub joined: bool,
    /// Its incarnation, while joined.
    pub incarnation: Option<Incarnation>,
    /// Its Leases are current.
    pub gate_open: bool,
    /// Its member Lease is current, whoever holds KCM's.
    #[doc(hidden)]
    pub renewing: bool,
    /// Its last few renewals have succeeded, so the API server takes writes. Unlike `renewing`, this shows an
    /// outage within seconds, however long the Lease is.
    #[doc(hidden)]
    pub steady: bool,
    /// How many partitions it has grants for.
    pub partitions: usize,
    /// How many members the ring has, itself included.
    pub members: usize,
    /// Someone else holds KCM's Lease.
    pub waiting_for_kcm: bool,
}

/// How well the host can serve keys.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostReport {
    /// How far behind each of its controllers' caches is.
    pub lags: BTreeMap<ResourceName, Duration>,
    /// The controllers that wait for a cache.
    pub waiting: BTreeMap<ControllerName, ResourceName>,
    /// So many of them have waited for so long that a stock KCM should get its chance.
    pub cannot_work: bool,
    /// The flags on which all members should agree, each with its value or a digest of it.
    pub flags: BTreeMap<String, String>,
    /// The controllers that it can run, in place of those that it joined with.
    pub controllers: Option<BTreeSet<ControllerName>>,
    /// Those that it has too, and that the cluster's version does not call for.
    pub disabled: BTreeSet<ControllerName>,
    /// The controllers that it leaves unserved, in place of those that it joined with.
    pub unserved: Option<BTreeSet<ControllerName>>,
    /// The cluster's version, if its controllers depend on it.
    pub kubernetes: Option<KubernetesSupport>,
}

/// The version of Kubernetes that a member has found, and whether its controllers know it.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubernetesSupport {
    /// The oldest API server's minor release.
    pub version: String,
    /// The newest release that the controllers know.
    pub newest_known: String,
    /// Whether `version` is no newer than that.
    #[serde(rename = "known")]
    pub is_known: bool,
}

/// What an operator needs to know of a member that is not working as it should.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberProblems {
    /// Each reason to stand by, as one word, and whether it stands by for that.
    pub standby: Vec<(&'static str, bool)>,
    /// The flags on which it disagrees with other members.
    pub disputed_flags: Vec<String>,
    /// The versions of Kubernetes that its peers have found, which may be older than the one that it has.
    pub peer_versions: BTreeSet<String>,
    /// Why the last request about its member Lease failed, unless a later one succeeded.
    pub renewal_error: Option<String>,
}
