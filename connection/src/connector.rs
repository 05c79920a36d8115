//! Opens TCP and TLS connections to the API server.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName};
use hyper_util::client::legacy::connect::HttpConnector;
use kube::client::ConfigExt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use secrecy::ExposeSecret;
use x509_parser::x509::X509Version;

use crate::{Error, PreferredServer};

/// How long an attempt to connect may take.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(3);
/// How long sent data, or a keepalive probe, may stay unacknowledged. The kernel's own limit is 15 minutes.
#[cfg(target_os = "linux")]
const UNACKNOWLEDGED_LIMIT: Duration = Duration::from_secs(9);

pub(crate) type Connector = HttpsConnector<HttpConnector>;

/// The ways to connect to one server.
#[derive(Clone)]
pub(crate) struct Connectors {
    pub server: http::Uri,
    /// Another address to try first, at which the server must prove the same name.
    pub preferred: Option<http::Uri>,
    /// Lets the server choose between HTTP/2 and HTTP/1.1.
    pub negotiating: Connector,
    pub http1: Connector,
}

impl Connectors {
    /// The configuration's certificate and key must be data, not files.
    pub fn new(config: &kube::Config) -> Result<Self, Error> {
        let mut anonymous = config.clone();
        anonymous.auth_info = Default::default();
        let mut tls = anonymous.rustls_client_config()?;
        if let Some(identity) = client_identity(config)? {
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        }
        let preferred = PreferredServer::of(config).map(|server| server.0);
        let host = preferred.as_ref().and(config.cluster_url.host());
        let name = config.tls_server_name.clone().or(host.map(|host| host.trim_matches(['[', ']']).into()));
        let name: Arc<dyn ResolveServerName + Send + Sync> = match name {
            Some(name) => {
                let invalid = |_| Error::Client("tls-server-name is not a host's name or address".into());
                Arc::new(FixedServerNameResolver::new(name.try_into().map_err(invalid)?))
            }
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        let http1 = HttpsConnector::new(tcp(), tls.clone(), false, name.clone());
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let negotiating = HttpsConnector::new(tcp(), tls, false, name);
        Ok(Self { server: config.cluster_url.clone(), preferred, negotiating, http1 })
    }
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(2));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(UNACKNOWLEDGED_LIMIT));
    tcp
}

/// kube would refuse an X.509 version 1 certificate, which `openssl x509 -req` makes and the API server takes.
fn client_identity(config: &kube::Config) -> Result<Option<CertifiedKey>, Error> {
    let fault = |what: &str| Error::Client(what.into());
    let (chain, key) = match (&config.auth_info.client_certificate_data, &config.auth_info.client_key_data) {
        (None, None) => return Ok(None),
        (Some(chain), Some(key)) => (STANDARD.decode(chain), STANDARD.decode(key.expose_secret())),
        (Some(_), None) => return Err(fault("the client certificate has no key")),
        (None, Some(_)) => return Err(fault("the client key has no certificate")),
    };
    // The parsers' own messages may quote the key.
    let chain: Option<Vec<_>> =
        chain.ok().and_then(|pem| CertificateDer::pem_slice_iter(&pem).map(Result::ok).collect());
    let chain = chain.unwrap_or_default();
    let leaf = chain.first().and_then(|der| x509_parser::parse_x509_certificate(der).ok());
    let (_, leaf) = leaf.ok_or_else(|| fault("the client certificate is not an X.509 certificate in PEM"))?;
    if config.proxy_url.is_some() && leaf.version() == X509Version::V1 {
        return Err(fault(
            "an X.509 version 1 client certificate cannot be used through a proxy; issue a version 3 one",
        ));
    }
    let key = key.ok().and_then(|pem| PrivateKeyDer::from_pem_slice(&pem).ok());
    let key = key.and_then(|key| crate::provider().key_provider.load_private_key(key).ok());
    let key =
        key.ok_or_else(|| fault("the client key is not an RSA, ECDSA or Ed25519 private key in PEM"))?;
    // This also rejects a new certificate whose key has not been written yet.
    if key.public_key().is_some_and(|public_key| *public_key != *leaf.public_key().raw) {
        return Err(fault("the client key does not belong to the client certificate"));
    }
    Ok(Some(CertifiedKey::new(chain, key)))
}
