//! The settings of one replica.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use shoal_shard::{ControllerName, Identity, Peering, RingId};

use crate::api::RateLimit;
use crate::object::KubernetesVersion;
use crate::trace::SpanSink;

/// The controllers that are unserved in a cluster of some version.
pub(super) type UnservedIn = Arc<dyn Fn(KubernetesVersion) -> BTreeSet<ControllerName> + Send + Sync>;

/// How a replica reaches the cluster and its peers.
#[non_exhaustive]
pub struct Options {
    /// The API server, and the credentials for watches and Leases.
    pub kube: kube::Config,
    /// The replica's name among its peers.
    pub identity: Identity,
    /// Where it serves its peers.
    pub listener: TcpListener,
    /// Where its peers reach that listener.
    pub advertise: SocketAddr,
    /// The ring to join.
    pub ring: RingId,
    /// How long its peers wait for a silent replica; 6 s unless set.
    pub lease_duration: Duration,
    /// Whether the ring holds kube-controller-manager's Lease; off unless set.
    pub leader_elect: bool,
    /// The controllers of kube-controller-manager that holding its Lease leaves unserved.
    pub unserved: BTreeSet<ControllerName>,
    /// Further ones, which KCM runs only in some versions.
    #[doc(hidden)]
    pub unserved_in: Option<UnservedIn>,
    /// Whether each controller acts as its own ServiceAccount in `kube-system`; off unless set.
    pub service_account_credentials: bool,
    /// A fixed limit for each controller. Without one, requests adapt to the API server.
    pub rate_limit: Option<RateLimit>,
    /// The field manager of its writes; unless set, KCM's, which tools such as Argo CD are told to ignore.
    pub field_manager: String,
    /// Whether it only logs what it would write, and joins no ring; off unless set.
    pub shadow: bool,
    /// The flags on which all replicas should agree, each with a value that is no secret.
    #[doc(hidden)]
    pub shared_flags: BTreeMap<String, String>,
    #[doc(hidden)]
    pub spans: Option<Arc<dyn SpanSink>>,
    /// Set by a program that accepts the peers' connections itself.
    #[doc(hidden)]
    pub peering: Option<Peering>,
}

impl Options {
    /// Options with every default.
    pub fn new(kube: kube::Config, identity: Identity, listener: TcpListener, advertise: SocketAddr) -> Self {
        Self {
            kube,
            identity,
            listener,
            advertise,
            ring: RingId::default(),
            lease_duration: shoal_shard::DEFAULT_LEASE_DURATION,
            leader_elect: false,
            unserved: BTreeSet::new(),
            unserved_in: None,
            service_account_credentials: false,
            rate_limit: None,
            field_manager: "kube-controller-manager".into(),
            shadow: false,
            shared_flags: BTreeMap::new(),
            spans: None,
            peering: None,
        }
    }
}
