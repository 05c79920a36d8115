//! The connections to one API server address, on which all requests are multiplexed.
//!
//! The address may be a balancer's, with several servers behind it, and a client cannot tell which of them a
//! connection has reached. So each connection is checked by itself, and is replaced when another does better. A
//! request is never sent twice: only one that surely was not sent moves to another connection.

mod budget;
mod health_check;
mod http2;
mod observed_stream;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, Shared};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use http::header::UPGRADE;
use http::uri::Scheme;
use http::{Request, Response};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::timeout;
use tower::BoxError;

use self::budget::BUDGET;
use self::http2::{Http2Connection, StreamPermit};
use crate::connector::{Connector, Connectors};

/// How long an attempt to connect gets before another starts beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(750);
const MAX_ATTEMPTS: usize = 4;

pub(crate) type ResponseBody = BoxBody<Bytes, hyper::Error>;

/// One failure to connect, reported to every request that waited for it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot connect")]
struct ConnectError(#[source] Arc<dyn std::error::Error + Send + Sync>);

type Connecting = Shared<BoxFuture<'static, Result<(), ConnectError>>>;

#[derive(Clone)]
pub(crate) struct Pool(Arc<PoolState>);

struct PoolState {
    connectors: Connectors,
    connections: Mutex<Vec<Arc<Http2Connection>>>,
    connecting: Mutex<Option<Connecting>>,
    /// For upgrades, and for a server that does not speak HTTP/2.
    http1: legacy::Client<Connector, Body>,
    is_http1: AtomicBool,
}

impl Pool {
    pub fn new(connectors: Connectors) -> Self {
        let mut http1 = legacy::Client::builder(TokioExecutor::new());
        Self(Arc::new(PoolState {
            http1: http1.pool_timer(TokioTimer::new()).build(connectors.http1.clone()),
            is_http1: AtomicBool::new(connectors.server.scheme() != Some(&Scheme::HTTPS)),
            connectors,
            connections: Mutex::default(),
            connecting: Mutex::default(),
        }))
    }

    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<ResponseBody>, BoxError> {
        let mut unsent = 0;
        loop {
            if self.0.is_http1.load(Ordering::Relaxed) || request.headers().contains_key(UPGRADE) {
                return Ok(self.0.http1.request(request).await?.map(BodyExt::boxed));
            }
            let Some(permit) = self.reserve(&request) else {
                self.connect().await?;
                continue;
            };
            let mut error = match permit.send(request).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            unsent += 1;
            match error.take_message().filter(|_| unsent < MAX_ATTEMPTS) {
                Some(same) => request = same,
                None => return Err(error.into_error().into()),
            }
        }
    }

    /// Asks for each connection to be replaced by one whose server is ready.
    pub fn reconnect(&self) {
        self.0.connections.lock().iter().for_each(|connection| connection.replace.notify_one());
    }

    fn reserve(&self, request: &Request<Body>) -> Option<StreamPermit> {
        let mut connections = self.0.connections.lock();
        connections.retain(|connection| !connection.is_closed());
        connections.iter().find_map(|connection| connection.reserve(request))
    }

    /// Adds one connection, however many requests wait for it.
    async fn connect(&self) -> Result<(), ConnectError> {
        let start = || {
            let pool = self.clone();
            let task = tokio::spawn(async move {
                let connectors = &pool.0.connectors;
                let opened = first_success(|is_first| async move {
                    let permit = if is_first { BUDGET.needed() } else { BUDGET.on_trial().await };
                    Http2Connection::open(connectors, is_first, permit).await
                })
                .await;
                match opened.map_err(|error| ConnectError(error.into()))? {
                    Some(connection) => pool.add(connection, 0),
                    None => pool.0.is_http1.store(true, Ordering::Relaxed),
                }
                Ok(())
            });
            task.map(|joined| joined.unwrap_or_else(|error| Err(ConnectError(Arc::new(error)))))
                .boxed()
                .shared()
        };
        let attempt = {
            let mut connecting = self.0.connecting.lock();
            // The outcome of an attempt that nobody waited for to its end says nothing of the present.
            connecting.take_if(|earlier| earlier.clone().now_or_never().is_some());
            connecting.get_or_insert_with(start).clone()
        };
        attempt.await
    }

    /// `replacements` counts the connections that were replaced in quick succession up to this one. A replacement is
    /// used before the others, which may be as ill as its predecessor.
    fn add(&self, connection: Arc<Http2Connection>, replacements: u32) {
        connection.set_needed(true);
        let mut connections = self.0.connections.lock();
        let place = if replacements > 0 { 0 } else { connections.len() };
        connections.insert(place, connection.clone());
        tokio::spawn(health_check::run(Arc::downgrade(&self.0), connection, replacements));
    }
}

/// Starts further attempts while the earlier ones hang, as a balancer may have sent those to a dead machine. It
/// fails once all that were started have failed. `attempt` is told whether it is the first.
async fn first_success<T, F: Future<Output = Result<T, BoxError>>>(
    attempt: impl Fn(bool) -> F,
) -> Result<T, BoxError> {
    let (mut running, mut started) = (FuturesUnordered::from_iter([attempt(true)]), 1);
    loop {
        match timeout(ATTEMPT_DELAY, running.next()).await {
            Ok(Some(result)) if result.is_ok() || running.is_empty() => return result,
            Err(_) if started < MAX_ATTEMPTS => {
                running.push(attempt(false));
                started += 1;
            }
            _ => {}
        }
    }
}
