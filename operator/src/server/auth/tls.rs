//! TLS towards users. The handshake only proves that a caller holds its key; each request checks the rest.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use rustls::{DistinguishedName, Error, ServerConfig};
use shoal_connection::{provider, verify_signatures};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;
use tracing::warn;

use super::{AuthFlags, CertificateChain};

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// The server's side of TLS.
#[derive(Clone)]
pub struct ServerTls(pub Arc<ServerConfig>);

impl ServerTls {
    /// A caller that asks for this server name gets the certificate whose fingerprint is in the member Lease.
    pub const PINNED_NAME: &str = "shoal-admin";

    pub fn new(flags: &AuthFlags, own: CertifiedKey) -> Result<Self> {
        let files = flags.tls_cert_file.clone().zip(flags.tls_private_key_file.clone());
        let given =
            files.map(|(chain, key)| ReloadingFile::new(move || read_pair(&chain, &key))).transpose()?;
        let versions: &[_] =
            if flags.tls_min_version == "VersionTLS13" { &[&TLS13] } else { &[&TLS13, &TLS12] };
        let provider = with_curves(with_suites(&flags.tls_cipher_suites)?, &flags.tls_curve_preferences)?;
        let anyone =
            Arc::new(AcceptAnyClientCertificate { algorithms: provider.signature_verification_algorithms });
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(anyone)
            .with_cert_resolver(Arc::new(CertificateResolver { own: own.into(), given }));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self(config.into()))
    }

    /// What the caller on `stream` presented.
    pub fn chain(stream: &TlsStream<TcpStream>) -> CertificateChain {
        CertificateChain(stream.get_ref().1.peer_certificates().unwrap_or_default().into())
    }
}

/// As in Go, the order of the list does not count.
fn with_curves(mut provider: CryptoProvider, numbers: &[String]) -> Result<CryptoProvider> {
    let parse = |text: &str| {
        text.parse().with_context(|| format!("--tls-curve-preferences: {text:?} is not a number"))
    };
    let numbers = numbers
        .iter()
        .map(|it| it.trim())
        .filter(|it| !it.is_empty())
        .map(parse)
        .collect::<Result<Vec<u16>>>()?;
    provider.kx_groups.retain(|group| numbers.is_empty() || numbers.contains(&group.name().into()));
    ensure!(
        !provider.kx_groups.is_empty(),
        "--tls-curve-preferences names none of 23 (P-256), 24 (P-384) and 29 (X25519), which are all that shoal has"
    );
    Ok(provider)
}

/// As in Go, the list does not concern TLS 1.3.
fn with_suites(names: &[String]) -> Result<CryptoProvider> {
    let mut provider = CryptoProvider::clone(&provider());
    let names: Vec<_> = names.iter().filter(|it| !it.is_empty()).collect();
    if let Some(odd) = names.iter().find(|name| !name.starts_with("TLS_")) {
        anyhow::bail!("--tls-cipher-suites: {odd:?} is not the name of a cipher suite");
    }
    provider.cipher_suites.retain(|suite| {
        let ours = suite.suite().as_str().unwrap_or_default();
        let is_named =
            |name: &&String| ours.strip_prefix(*name).is_some_and(|it| ["", "_SHA256"].contains(&it));
        suite.tls13().is_some() || names.is_empty() || names.iter().any(is_named)
    });
    if provider.cipher_suites.iter().all(|suite| suite.tls13().is_some()) {
        warn!("--tls-cipher-suites names no ECDHE suite with AES-GCM or ChaCha20, so only TLS 1.3 is served");
    }
    Ok(provider)
}

fn read_pair(chain: &Path, key: &Path) -> Result<Arc<CertifiedKey>> {
    // The parser's own messages can quote a line of the key.
    let pem = std::fs::read(chain).with_context(|| format!("cannot read --tls-cert-file {chain:?}"))?;
    let certificates =
        CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    ensure!(!certificates.is_empty(), "--tls-cert-file {chain:?} holds no certificate in valid PEM");
    let pem = std::fs::read(key).with_context(|| format!("cannot read --tls-private-key-file {key:?}"))?;
    let secret = PrivateKeyDer::from_pem_slice(&pem)
        .ok()
        .with_context(|| format!("--tls-private-key-file {key:?} holds no unencrypted key in valid PEM"))?;
    let pair = CertifiedKey::from_der(certificates, secret, &provider());
    Ok(pair.with_context(|| format!("cannot use --tls-cert-file {chain:?} with the key in {key:?}"))?.into())
}

/// What some files hold. They are read again as they are used, and a bad version leaves the last good one.
pub(super) struct ReloadingFile<T> {
    load: Box<dyn Fn() -> Result<T> + Send + Sync>,
    last: Mutex<LastLoad<T>>,
}

struct LastLoad<T> {
    value: T,
    tried: Instant,
    failed: bool,
}

impl<T: Clone> ReloadingFile<T> {
    pub fn new(load: impl Fn() -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        let last = Mutex::new(LastLoad { value: load()?, tried: Instant::now(), failed: false });
        Ok(Self { load: Box::new(load), last })
    }

    pub fn get(&self) -> T {
        let mut last = self.last.lock();
        if last.tried.elapsed() >= RELOAD_INTERVAL {
            let loaded = (self.load)().map(|value| last.value = value);
            if let (Err(error), false) = (&loaded, last.failed) {
                warn!(error = format!("{error:#}"), "keeping the certificates that were read before");
            }
            (last.tried, last.failed) = (Instant::now(), loaded.is_err());
        }
        last.value.clone()
    }
}

struct CertificateResolver {
    own: Arc<CertifiedKey>,
    given: Option<ReloadingFile<Arc<CertifiedKey>>>,
}

impl fmt::Debug for CertificateResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Certificates")
    }
}

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let given = self.given.as_ref().filter(|_| hello.server_name() != Some(ServerTls::PINNED_NAME));
        Some(given.map_or_else(|| self.own.clone(), ReloadingFile::get))
    }
}

#[derive(Debug)]
struct AcceptAnyClientCertificate {
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for AcceptAnyClientCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suites_are_chosen_by_their_names_in_go() {
        let old = |list: &str| {
            let suites = with_suites(&Vec::from_iter(list.split(',').map(Into::into))).ok()?.cipher_suites;
            Some(suites.iter().filter(|suite| suite.tls13().is_none()).count())
        };
        assert_eq!(old(""), Some(6));
        assert_eq!(
            old("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305,TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384"),
            Some(2)
        );
        assert_eq!(old("TLS_RSA_WITH_AES_128_CBC_SHA"), Some(0));
        assert_eq!(old("aes"), None);
    }
}
