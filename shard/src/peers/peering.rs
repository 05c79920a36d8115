//! What a host needs to serve more than peers on the membership's port.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::{ServerConfig, pki_types::CertificateDer, sign::CertifiedKey};
use tokio::sync::{mpsc::UnboundedSender, watch};
use tonic::{service::Routes, transport::Channel};

use super::process_lock::ProcessLock;
use crate::ids::{RingError, RingId};
use crate::inspect::{KcmHolder, MemberView, RingView};
use crate::leases::LeaseSnapshot;
use crate::machine::Input;
use crate::peers;
use crate::tls::{Fingerprint, PeerCredentials, PinnedCertificates, SERVER_NAME};

/// A replica's credentials, and what it knows of its peers.
///
/// A host that accepts connections itself makes one, and gives a clone to [`Membership::start_with`]. Nothing
/// that the host does with it runs on the membership's thread.
///
/// [`Membership::start_with`]: crate::Membership::start_with
#[derive(Clone)]
pub struct Peering(pub(crate) Arc<PeeringState>);

pub(crate) struct PeeringState {
    pub credentials: PeerCredentials,
    pub pins: Arc<PinnedCertificates>,
    /// Set when the membership starts.
    pub inputs: OnceLock<UnboundedSender<Input>>,
    pub snapshot: watch::Sender<LeaseSnapshot>,
    /// A process that has provably ended.
    pub predecessor: OnceLock<Fingerprint>,
}

impl Peering {
    /// The TLS server name that peers ask for.
    pub const SERVER_NAME: &str = SERVER_NAME;

    /// Makes up this process's certificate.
    pub fn new() -> Result<Self, RingError> {
        Ok(Self(Arc::new(PeeringState {
            credentials: PeerCredentials::generate()?,
            pins: Arc::default(),
            inputs: OnceLock::new(),
            snapshot: watch::Sender::default(),
            predecessor: OnceLock::new(),
        })))
    }

    /// Locks a file until this process ends. That proves its last holder dead, which the membership then revokes at once.
    /// Call it before the membership starts.
    #[doc(hidden)]
    pub fn lock(&self, file: &Path) -> std::io::Result<()> {
        let mut lock = ProcessLock::take(file, self.0.credentials.fingerprint())?;
        if let Some(predecessor) = lock.predecessor.take() {
            self.0.predecessor.get_or_init(|| predecessor);
        }
        // A release before the process ends would be a false proof.
        std::mem::forget(lock);
        Ok(())
    }

    /// TLS that lets only the ring's members in.
    pub fn server_config(&self) -> Result<ServerConfig, RingError> {
        self.0.credentials.server(self.0.pins.clone()).map_err(|error| RingError::local("set up TLS", error))
    }

    /// The certificate whose fingerprint is in the member Lease, with its key.
    pub fn certificate(&self) -> Result<CertifiedKey, RingError> {
        self.0.credentials.certified().map_err(|error| RingError::local("set up TLS", error))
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

    /// The ring as this member last saw it. The holder of KCM's Lease is not part of that.
    pub fn view(&self, ring: &RingId) -> Result<RingView, RingError> {
        let snapshot = self.0.snapshot.borrow().clone();
        RingView::of(ring, &snapshot, KcmHolder::Unknown)
    }

    /// Completes at the first change to the ring's Leases after this call, renewals included.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut snapshots = self.0.snapshot.subscribe();
        async move { drop(snapshots.changed().await) }
    }
}
