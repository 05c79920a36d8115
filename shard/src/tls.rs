//! Mutual TLS between peers. Each process makes up a certificate, and publishes its fingerprint in its
//! member Lease; so whoever may write the ring's Leases decides who is a peer, and there is no CA.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::RwLock;
use rustls::{
    CertificateError, ClientConfig, DistinguishedName, Error, ServerConfig,
    client::danger::{ServerCertVerified, ServerCertVerifier},
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    sign::CertifiedKey,
    version::TLS13,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use shoal_connection::{provider, verify_signatures};

use crate::ids::RingError;

pub(crate) const SERVER_NAME: &str = "shoal-peer";

/// The SHA-256 of a certificate, in hex.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Fingerprint(String);

impl Fingerprint {
    pub fn of(certificate: &[u8]) -> Self {
        Self(hex::encode(Sha256::digest(certificate)))
    }
}

/// This process's certificate and key. The key never leaves memory.
pub(crate) struct PeerCredentials {
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

impl PeerCredentials {
    pub fn generate() -> Result<Self, RingError> {
        let make = || {
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let certificate = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&key)?;
            Ok(Self {
                certificate: certificate.into(),
                key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            })
        };
        make().map_err(|error: rcgen::Error| RingError::local("make a certificate for peers", error))
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.certificate)
    }

    pub fn certified(&self) -> Result<CertifiedKey, Error> {
        CertifiedKey::from_der(vec![self.certificate.clone()], self.key.clone_key(), &provider())
    }

    pub fn server(&self, clients: Arc<PinnedCertificates>) -> Result<ServerConfig, Error> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![self.certificate.clone()], self.key.clone_key())?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session would skip the check of the pins.
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    pub fn client(&self, server: Fingerprint) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(PinnedCertificates::only(server))
            .with_client_auth_cert(vec![self.certificate.clone()], self.key.clone_key())?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }
}

/// Accepts exactly the listed certificates, from a party that proves it has the key.
#[derive(Debug)]
pub(crate) struct PinnedCertificates {
    allowed: RwLock<BTreeSet<Fingerprint>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Default for PinnedCertificates {
    fn default() -> Self {
        Self { allowed: RwLock::default(), algorithms: provider().signature_verification_algorithms }
    }
}

impl PinnedCertificates {
    pub fn only(fingerprint: Fingerprint) -> Arc<Self> {
        Arc::new(Self { allowed: RwLock::new([fingerprint].into()), ..Self::default() })
    }

    pub fn set(&self, allowed: BTreeSet<Fingerprint>) {
        *self.allowed.write() = allowed;
    }

    pub fn check(&self, certificate: &CertificateDer<'_>) -> Result<(), Error> {
        let pinned = self.allowed.read().contains(&Fingerprint::of(certificate));
        pinned.then_some(()).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

impl ServerCertVerifier for PinnedCertificates {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(certificate).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for PinnedCertificates {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(certificate).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
