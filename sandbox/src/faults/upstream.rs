//! How a proxy reaches the API server on behalf of one user.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use http::{Request, Response, Uri, Version};
use http_body_util::Full;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::client::ConfigExt;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;

use crate::Result;
use crate::error::ActionContext;

/// So large that watches which are held back cannot use it up, and stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// A clone that is made before the first request gets an HTTP/2 connection of its own.
#[derive(Clone)]
pub(super) enum Upstream {
    /// A pool of HTTP/1.1 connections, which clones share.
    Http1(kube::Client),
    /// One connection. A handshake for each watch would slow a client's reconnect down far more than a server does.
    Http2 { server: SocketAddr, tls: TlsConnector, sender: OnceCell<SendRequest<Full<Bytes>>> },
}

impl Upstream {
    pub fn http1(config: &kube::Config) -> Result<Self> {
        kube::Client::try_from(config.clone()).map(Self::Http1).during("build a client")
    }

    pub fn http2(config: &kube::Config, server: SocketAddr) -> Result<Self> {
        let mut tls = config.rustls_client_config().during("build a client")?;
        tls.alpn_protocols = vec![b"h2".into()];
        Ok(Self::Http2 { server, tls: Arc::new(tls).into(), sender: OnceCell::new() })
    }

    pub async fn send(&self, mut request: Request<Bytes>) -> io::Result<Response<Body>> {
        match self {
            Self::Http1(client) => {
                let answer = client.send(request.map(Into::into)).await.map_err(io::Error::other)?;
                Ok(answer.map(Body::new))
            }
            Self::Http2 { server, tls, sender } => {
                let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
                let uri = Uri::try_from(format!("https://{server}{path}")).map_err(io::Error::other)?;
                (*request.uri_mut(), *request.version_mut()) = (uri, Version::HTTP_2);
                let mut sender = sender.get_or_try_init(|| connect(*server, tls)).await?.clone();
                let answer = sender.send_request(request.map(Full::new)).await.map_err(io::Error::other)?;
                Ok(answer.map(Body::new))
            }
        }
    }
}

async fn connect(server: SocketAddr, tls: &TlsConnector) -> io::Result<SendRequest<Full<Bytes>>> {
    let socket = TcpStream::connect(server).await?;
    socket.set_nodelay(true)?;
    let stream = TokioIo::new(tls.connect(server.ip().into(), socket).await?);
    let mut builder = Builder::new(TokioExecutor::new());
    builder.initial_connection_window_size(CONNECTION_WINDOW);
    let (sender, connection) = builder.handshake(stream).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}
