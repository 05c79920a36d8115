//! A replica's HTTP servers: connection limits, TLS, authentication, probes and metrics.
//!
//! Connections are bounded in number, and one that sends no allowed request is closed after a few seconds. So
//! slow or silent clients cannot exhaust a replica, or keep out its peers and probes.

pub mod addresses;
pub mod auth;
mod limiter;
pub mod probes;
pub mod secure;
pub mod zpages;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::time::Duration;

use axum::{Extension, Router};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tower::Layer;

pub use self::limiter::{ConnectionLimiter, ConnectionPermit};

/// How long a connection is served before a request on it has been allowed.
const UNAUTHORIZED_TIMEOUT: Duration = Duration::from_secs(8);
/// How much longer it then gets to finish a request that it has begun.
const GRACE: Duration = Duration::from_secs(6);
const IDLE: Duration = Duration::from_secs(60);
/// A token with many groups takes tens of kilobytes.
const HEADER_BYTES: u32 = 64 << 10;
const STREAMS: u32 = 64;

/// Gives each connection to `handle`, which is cancelled if the connection is evicted.
pub async fn accept<F>(
    listener: std::net::TcpListener,
    handle: impl Fn(TcpStream, ConnectionPermit) -> F,
) -> io::Result<Infallible>
where
    F: Future<Output: Send> + Send + 'static,
{
    listener.set_nonblocking(true)?;
    let (listener, limiter) = (TcpListener::from_std(listener)?, ConnectionLimiter::default());
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        socket.set_nodelay(true).ok();
        let permit = limiter.admit();
        let work = handle(socket, permit.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = work => {}
                () = permit.evicted() => {}
                () = permit.unauthorized_for(UNAUTHORIZED_TIMEOUT + GRACE) => {}
            }
            permit.release();
        });
        // In a flood, yielding lets each connection be served before it can be evicted.
        tokio::task::yield_now().await;
    }
}

/// Speaks HTTP/1 or HTTP/2 on one connection. Each request gets `context` as an extension.
pub async fn http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    permit: ConnectionPermit,
    routes: Router,
    context: impl Clone + Send + Sync + 'static,
) {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(HEADER_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE)
        .max_concurrent_streams(STREAMS)
        .max_header_list_size(HEADER_BYTES);
    let service = TowerToHyperService::new(Extension(context).layer(routes));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        () = permit.unauthorized_for(UNAUTHORIZED_TIMEOUT) => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}
