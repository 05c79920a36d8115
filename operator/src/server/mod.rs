//! Serves HTTP so that no number of slow or silent clients can wear a replica down.

mod seats;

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

use self::seats::Room;
pub use self::seats::Seat;

/// How long a connection is served before a request on it has been allowed.
const PATIENCE: Duration = Duration::from_secs(8);
/// How much longer it then gets to finish a request that it has begun.
const GRACE: Duration = Duration::from_secs(6);
const IDLE: Duration = Duration::from_secs(60);
/// A token with many groups takes tens of kilobytes.
const HEADER_BYTES: u32 = 64 << 10;
const STREAMS: u32 = 64;

/// Gives each connection to `handle`, for as long as it keeps its seat.
pub async fn accept<F>(
    listener: std::net::TcpListener,
    handle: impl Fn(TcpStream, Seat) -> F,
) -> io::Result<Infallible>
where
    F: Future<Output: Send> + Send + 'static,
{
    listener.set_nonblocking(true)?;
    let (listener, room) = (TcpListener::from_std(listener)?, Room::default());
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        socket.set_nodelay(true).ok();
        let seat = room.enter();
        let work = handle(socket, seat.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = work => {}
                () = seat.lost() => {}
                () = seat.overstays(PATIENCE + GRACE) => {}
            }
            seat.leave();
        });
        // In a flood, this lets each connection be served before it is the oldest.
        tokio::task::yield_now().await;
    }
}

/// Speaks HTTP/1 or HTTP/2 on one connection. Each request gets `context` as an extension.
pub async fn http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    seat: Seat,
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
        () = seat.overstays(PATIENCE) => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}
