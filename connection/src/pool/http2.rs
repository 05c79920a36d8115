//! One HTTP/2 connection, and the count of its streams.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::future::OptionFuture;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::client::conn::{TrySendError, http2};
use hyper_util::client::legacy::connect::Connection;
use hyper_util::rt::TokioTimer;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tower::{BoxError, ServiceExt};
use tracing::debug;

use super::ResponseBody;
use super::budget::ConnectionPermit;
use super::observed_stream::ObservedStream;
use crate::connector::{CONNECT_TIMEOUT, Connectors};

/// How long the server may be silent before it gets a ping.
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// It is as long as client-go's, so that a starved server keeps its connections. The health check leaves a silent
/// server sooner, if another is ready.
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// How much of one response may wait unread.
const STREAM_WINDOW: u32 = 1 << 20;
/// It is large, so that watches which are not being read cannot stop the other streams.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// The limit on streams that HTTP/2 recommends, and that holds until the server has stated its own.
const INITIAL_MAX_STREAMS: usize = 100;

pub(super) struct Http2Connection {
    pub sender: http2::SendRequest<Body>,
    /// It leads to the preferred server, and not to the usual address.
    pub is_preferred: bool,
    max_streams: Arc<AtomicUsize>,
    pub watches: AtomicUsize,
    /// The open streams that are not watches.
    pub requests: AtomicUsize,
    /// Set whenever a request starts, or gets a part of its response.
    pub has_progressed: AtomicBool,
    /// Set whenever the server sends anything, if only the answer to a ping.
    pub has_received: Arc<AtomicBool>,
    /// The credentials of the last request, with which the connection is checked.
    pub authorization: Mutex<Option<HeaderValue>>,
    pub replace: Notify,
    /// `None` once it is aborted.
    permit: Mutex<Option<ConnectionPermit>>,
    /// Ends the connection's tasks, and so all its streams, when set or dropped.
    aborted: watch::Sender<bool>,
}

/// One of a connection's streams, until this is dropped.
pub(super) struct StreamPermit {
    connection: Arc<Http2Connection>,
    is_watch: bool,
}

impl Http2Connection {
    /// `None` if the server does not speak HTTP/2.
    pub async fn open(
        connectors: &Connectors,
        tries_preferred: bool,
        permit: ConnectionPermit,
    ) -> Result<Option<Arc<Self>>, BoxError> {
        let connect = async |address: &Uri| {
            let connect = timeout(CONNECT_TIMEOUT, connectors.negotiating.clone().oneshot(address.clone()));
            connect.await.map_err(|_| format!("no connection within {CONNECT_TIMEOUT:?}"))?
        };
        let preferred = connectors.preferred.as_ref().filter(|_| tries_preferred);
        let (stream, is_preferred) = match OptionFuture::from(preferred.map(connect)).await {
            Some(Ok(stream)) => (stream, true),
            failed => {
                failed
                    .and_then(Result::err)
                    .inspect(|error| debug!(%error, "cannot reach the preferred server"));
                (connect(&connectors.server).await?, false)
            }
        };
        if !stream.connected().is_negotiated_h2() {
            return Ok(None);
        }
        let has_received = Arc::<AtomicBool>::default();
        let stream = ObservedStream { stream, has_received: has_received.clone() };
        let (aborted, executor) = watch::channel(false);
        let executor = AbortableExecutor(executor);
        let (sender, driver) = http2::Builder::new(executor.clone())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(INITIAL_MAX_STREAMS)
            .handshake(stream)
            .await?;
        let max_streams = Arc::new(AtomicUsize::new(INITIAL_MAX_STREAMS));
        let stated = max_streams.clone();
        hyper::rt::Executor::execute(&executor, async move {
            let mut driver = pin!(driver);
            let drive = std::future::poll_fn(|context| {
                stated.store(driver.current_max_send_streams(), Relaxed);
                driver.as_mut().poll(context)
            });
            // Each stream reports the failure to its own caller.
            drive.await.ok();
        });
        let (watches, requests, has_progressed, authorization, replace) = Default::default();
        Ok(Some(Arc::new(Self {
            sender,
            is_preferred,
            max_streams,
            watches,
            requests,
            has_progressed,
            has_received,
            authorization,
            replace,
            permit: Mutex::new(Some(permit)),
            aborted,
        })))
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn streams(&self) -> usize {
        self.watches.load(Relaxed) + self.requests.load(Relaxed)
    }

    /// Says whether requests depend on it, or it only finishes those that it has.
    pub fn set_needed(&self, is_needed: bool) {
        self.permit.lock().iter_mut().for_each(|permit| permit.set_needed(is_needed));
    }

    pub fn abort(&self) {
        self.aborted.send_replace(true);
        self.permit.lock().take();
    }

    /// A stream, unless the server's limit is reached. A request over the limit would wait for a watch to end.
    pub fn reserve(self: &Arc<Self>, request: &Request<Body>) -> Option<StreamPermit> {
        // One stream is kept for the health check.
        if self.streams() >= self.max_streams.load(Relaxed).saturating_sub(1).max(1) {
            return None;
        }
        let is_watch =
            request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let permit = StreamPermit { connection: self.clone(), is_watch };
        permit.count().fetch_add(1, Relaxed);
        permit.note_progress();
        *self.authorization.lock() = request.headers().get(AUTHORIZATION).cloned();
        Some(permit)
    }
}

impl StreamPermit {
    pub async fn send(
        self,
        request: Request<Body>,
    ) -> Result<Response<ResponseBody>, Box<TrySendError<Request<Body>>>> {
        let response = self.connection.sender.clone().try_send_request(request).await?;
        Ok(response.map(|body| {
            let body = body.map_frame(move |frame| {
                self.note_progress();
                frame
            });
            body.boxed()
        }))
    }

    fn note_progress(&self) {
        self.connection.has_progressed.fetch_or(!self.is_watch, Relaxed);
    }

    fn count(&self) -> &AtomicUsize {
        if self.is_watch { &self.connection.watches } else { &self.connection.requests }
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.count().fetch_sub(1, Relaxed);
    }
}

/// Spawns a connection's tasks so that they can be ended. hyper itself keeps them while any stream is open.
#[derive(Clone)]
struct AbortableExecutor(watch::Receiver<bool>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for AbortableExecutor {
    fn execute(&self, task: F) {
        let mut aborted = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = task => {}
                _ = aborted.changed() => {}
            }
        });
    }
}
