//! What a host needs to serve more than peers on the mesh's port.

use std::sync::{Arc, OnceLock};

use rustls::{ServerConfig, pki_types::CertificateDer, sign::CertifiedKey};
use tokio::sync::{mpsc::UnboundedSender, watch};
use tonic::{service::Routes, transport::Channel};

use crate::{
    KcmHolder, MemberView, MeshError, RingId, RingView,
    machine::Input,
    peers,
    record::Snapshot,
    tls::{Credentials, Pins, SERVER_NAME},
};

/// A replica's credentials, and what it knows of its peers.
///
/// A host that accepts connections itself makes one, and gives a clone to [`Mesh::start_with`]. Nothing
/// that the host does with it runs on the mesh's thread.
///
/// [`Mesh::start_with`]: crate::Mesh::start_with
#[derive(Clone)]
pub struct Peering(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub credentials: Credentials,
    pub pins: Arc<Pins>,
    /// Set when the mesh starts.
    pub inputs: OnceLock<UnboundedSender<Input>>,
    pub snapshot: watch::Sender<Snapshot>,
}

impl Peering {
    /// The TLS server name that peers ask for.
    pub const SERVER_NAME: &str = SERVER_NAME;

    /// Makes up this process's certificate.
    pub fn new() -> Result<Self, MeshError> {
        Ok(Self(Arc::new(Shared {
            credentials: Credentials::generate()?,
            pins: Arc::default(),
            inputs: OnceLock::new(),
            snapshot: watch::Sender::default(),
        })))
    }

    /// TLS that lets only the ring's members in.
    pub fn server_config(&self) -> Result<ServerConfig, MeshError> {
        self.0.credentials.server(self.0.pins.clone()).map_err(|error| MeshError::local("set up TLS", error))
    }

    /// The certificate that the member Lease vouches for, with its key.
    pub fn certificate(&self) -> Result<CertifiedKey, MeshError> {
        self.0.credentials.certified().map_err(|error| MeshError::local("set up TLS", error))
    }

    /// Whether another member presents this certificate. A connection can outlive a membership.
    pub fn is_peer(&self, certificate: &CertificateDer<'_>) -> bool {
        self.0.pins.check(certificate).is_ok()
    }

    /// Whether `member` is this process.
    pub fn is_self(&self, member: &MemberView) -> bool {
        member.fingerprint == self.0.credentials.fingerprint()
    }

    /// The `shoal.v1.Mesh` service. Requests must carry tonic's `TlsConnectInfo`.
    pub fn routes(&self) -> Routes {
        Routes::new(peers::service(self.clone()))
    }

    /// A channel to a member, over mutual TLS. It connects when first used, on the current runtime.
    pub fn channel(&self, member: &MemberView) -> Option<Channel> {
        peers::channel(&self.0.credentials, member.address, member.fingerprint.clone())
    }

    /// The ring as the mesh last saw it. The holder of KCM's Lease is not part of that.
    pub fn view(&self, ring: &RingId) -> Result<RingView, MeshError> {
        let snapshot = self.0.snapshot.borrow().clone();
        RingView::of(ring, &snapshot, KcmHolder::Unknown)
    }

    /// Completes at the first change to the ring's Leases after this call, renewals included.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut snapshots = self.0.snapshot.subscribe();
        async move { drop(snapshots.changed().await) }
    }
}
