//! HTTPS on loopback, which is all that the API server will call.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::server::TlsStream;

use crate::pki::{SERVING_CERT, SERVING_KEY};

/// A listener for `axum::serve` on a free port of loopback, for a webhook or an aggregated API.
pub struct TlsListener {
    socket: TcpListener,
    acceptor: TlsAcceptor,
    certificate: String,
}

impl TlsListener {
    /// Listens under a new self-signed certificate for `localhost` and `127.0.0.1`.
    pub async fn bind() -> io::Result<Self> {
        Self::offering(Vec::new()).await
    }

    /// The same, for a server that stands in for the API server, and so offers HTTP/2.
    #[doc(hidden)]
    pub async fn bind_http2() -> io::Result<Self> {
        Self::offering(vec![b"h2".into()]).await
    }

    async fn offering(protocols: Vec<Vec<u8>>) -> io::Result<Self> {
        let names = ["localhost".into(), "127.0.0.1".into()];
        let identity = rcgen::generate_simple_self_signed(names).map_err(io::Error::other)?;
        let (certificate, key) =
            (identity.cert.pem(), PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der()));
        let mut config = server_config(identity.cert.into(), key.into())?;
        config.alpn_protocols = protocols;
        Ok(Self {
            socket: TcpListener::bind("127.0.0.1:0").await?,
            acceptor: Arc::new(config).into(),
            certificate,
        })
    }

    /// Its certificate in PEM, for a `caBundle`.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, peer) = Listener::accept(&mut self.socket).await;
            if let Ok(Ok(stream)) =
                tokio::time::timeout(Duration::from_secs(10), self.acceptor.accept(stream)).await
            {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

/// Accepts HTTP/2 and HTTP/1.1 under the API server's certificate, which is in `dir`.
pub(crate) fn api_server_acceptor(dir: &Path) -> io::Result<TlsAcceptor> {
    let certificate = CertificateDer::from_pem_file(dir.join(SERVING_CERT)).map_err(io::Error::other)?;
    let key = PrivateKeyDer::from_pem_file(dir.join(SERVING_KEY)).map_err(io::Error::other)?;
    let mut config = server_config(certificate, key)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

fn server_config(
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
) -> io::Result<ServerConfig> {
    ServerConfig::builder_with_provider(shoal_connection::provider())
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate], key))
        .map_err(io::Error::other)
}
