//! Moves off a connection whose server cannot work.
//!
//! A server that has lost etcd still answers pings, and its watches stay open and silent. Its `/readyz` fails,
//! so each connection asks for that. A connection is given up only for one whose server is ready: if
//! all servers are ill alike, nothing is dropped.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::header::{AUTHORIZATION, USER_AGENT};
use http::{HeaderValue, Request};
use kube::client::Body;
use tokio::time::{Instant, sleep, timeout};
use tower::BoxError;
use tracing::{info, warn};

use super::budget::BUDGET;
use super::http2::Http2Connection;
use super::{Pool, PoolState, first_success};

const INTERVAL: Duration = Duration::from_millis(1500);
/// A balancer may have sent a new connection to a server that has long been ill.
const FIRST_CHECK: Duration = Duration::from_millis(250);
/// The API server gives etcd two seconds to answer its own check.
const SLOW_ANSWER: Duration = Duration::from_millis(2500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(7);
/// After this many searches in vain, the pause between them grows no further.
const MAX_FAILED_SEARCHES: u32 = 3;
/// A connection that lasted this long was a good replacement.
const SETTLED: Duration = Duration::from_secs(40);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the requests on a replaced connection get to finish.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// On an ill server's connection, they are given up once none has made progress for this long.
const STALL: Duration = Duration::from_secs(1);

/// Checks a connection for as long as it is used, and then closes it.
pub(super) async fn run(pool: Weak<PoolState>, connection: Arc<Http2Connection>, replacements: u32) {
    let (mut failed_searches, mut used_at, mut is_ill) = (0, Instant::now(), false);
    let (opened_at, mut was_ready) = (Instant::now(), replacements > 0);
    // If replacing connections does not help, it only adds to the server's load, so it slows down.
    let mut pause =
        replacements.checked_sub(1).map_or(FIRST_CHECK, |earlier| INTERVAL * 2_u32.pow(earlier.min(4)));
    loop {
        let is_asked = timeout(pause, connection.replace.notified()).await.is_ok();
        let is_idle = !connection.has_progressed.swap(false, Relaxed) && connection.streams() == 0;
        used_at = if is_idle { used_at } else { Instant::now() };
        // Without its pool, the connection has credentials that were replaced.
        let Some(pool) = pool.upgrade().map(Pool) else { break };
        if connection.is_closed() || used_at.elapsed() >= IDLE_TIMEOUT || is_idle && is_asked {
            break;
        }
        let began = Instant::now();
        let found = if is_asked {
            search(&pool, &connection).await.map(Some)
        } else {
            check(&pool, &connection, was_ready).await
        };
        match found {
            Ok(None) => (failed_searches, was_ready) = (0, true),
            Err(_) => failed_searches = MAX_FAILED_SEARCHES.min(failed_searches + 1),
            Ok(Some(better)) => {
                connection.set_needed(false);
                pool.add(
                    better,
                    if opened_at.elapsed() < SETTLED { replacements.saturating_add(1) } else { 1 },
                );
                is_ill = !is_asked;
                if is_ill {
                    warn!("left a connection to an API server that was not ready, for one that is");
                } else {
                    info!("reconnected to the API server");
                }
                break;
            }
        }
        // A server that is slow to answer is asked less often.
        pause = (INTERVAL * (failed_searches + 1)).max(began.elapsed().min(ANSWER_TIMEOUT) * 2);
    }
    if let Some(pool) = pool.upgrade() {
        pool.connections.lock().retain(|other| !Arc::ptr_eq(other, &connection));
    }
    connection.set_needed(false);
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    while connection.requests.load(Relaxed) > 0 && Instant::now() < deadline {
        connection.has_progressed.store(false, Relaxed);
        sleep(STALL).await;
        if is_ill && !connection.has_progressed.load(Relaxed) {
            break;
        }
    }
    connection.abort();
}

/// A better connection, or `None` if this one's server is ready. It fails if no server is.
async fn check(
    pool: &Pool,
    connection: &Http2Connection,
    was_ready: bool,
) -> Result<Option<Arc<Http2Connection>>, BoxError> {
    let ask = || ask_readiness(pool, connection, connection.authorization.lock().clone());
    let mut answer = pin!(ask());
    connection.has_received.store(false, Relaxed);
    match timeout(SLOW_ANSWER, &mut answer).await {
        Ok(Ok(())) => Ok(None),
        Ok(Err(_)) if !was_ready => search(pool, connection).await.map(Some),
        // One failure may be a slow moment of etcd, which a new connection to the same server would just miss.
        Ok(Err(_)) => match tokio::join!(timeout(SLOW_ANSWER, ask()), search(pool, connection)) {
            (Ok(Ok(())), _) => Ok(None),
            (_, found) => found.map(Some),
        },
        // A server that answers pings is only busy, and new connections would add to its load. But behind a proxy
        // that answers them itself, a server that never replies must be left too.
        Err(_) if connection.has_received.load(Relaxed) => match answer.await {
            Ok(()) => Ok(None),
            Err(_) => search(pool, connection).await.map(Some),
        },
        Err(_) => tokio::select! {
            Ok(()) = answer => Ok(None),
            found = search(pool, connection) => found.map(Some),
        },
    }
}

/// A new connection, whose server is ready. The preferred server is no better than itself, however ready it is.
async fn search(pool: &Pool, old: &Http2Connection) -> Result<Arc<Http2Connection>, BoxError> {
    let attempt = |tries_preferred| async move {
        let permit = timeout(ANSWER_TIMEOUT, BUDGET.on_trial()).await?;
        let new =
            Http2Connection::open(&pool.0.connectors, tries_preferred, permit).await?.ok_or("no HTTP/2")?;
        let authorization = old.authorization.lock().clone();
        ask_readiness(pool, &new, authorization).await?;
        Ok(new)
    };
    // A server that knows that it is not ready says so at once, and the balancer may then choose another.
    match first_success(|is_first| attempt(is_first && !old.is_preferred)).await {
        Err(_) => first_success(|_| attempt(false)).await,
        found => found,
    }
}

/// The request has credentials, because the API server closes an HTTP/2 connection after an anonymous one.
async fn ask_readiness(
    pool: &Pool,
    connection: &Http2Connection,
    authorization: Option<HeaderValue>,
) -> Result<(), BoxError> {
    let mut request =
        Request::get(format!("{}/readyz", pool.0.connectors.server.to_string().trim_end_matches('/')))
            .header(USER_AGENT, concat!("shoal-connection/", env!("CARGO_PKG_VERSION")))
            .body(Body::empty())?;
    request.headers_mut().extend(authorization.map(|value| (AUTHORIZATION, value)));
    let response = timeout(ANSWER_TIMEOUT, connection.sender.clone().send_request(request)).await??;
    // A refusal to answer says nothing against the server.
    if response.status().is_server_error() { Err("not ready".into()) } else { Ok(()) }
}
