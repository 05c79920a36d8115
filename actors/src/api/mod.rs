//! HTTP to the API server: requests, their errors, credentials and flow control.
//!
//! This layer sends each request exactly once, and always with a timeout. kube's own retries are off, because
//! a resent write would not pass the write gate again, and could be sent after the key has moved. Callers
//! decide what to retry, by the [`Failure`] of the error.

mod error;
mod flow_control;
mod list_limit;
mod pager;
mod redact;
mod request;
pub(crate) mod response;
mod token;
mod verb;
mod versions;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::HeaderValue;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http_body_util::BodyExt;
use kube::client::Body;
use shoal_connection::Connection;
use shoal_shard::RingId;
use tokio::time::timeout;

pub use self::error::{Failure, RequestError};
pub(crate) use self::flow_control::FlowControl;
pub use self::flow_control::RateLimit;
use self::list_limit::ListLimit;
pub(crate) use self::list_limit::ListPermit;
pub(crate) use self::pager::Pager;
pub use self::redact::without_quoted_objects;
pub(crate) use self::request::{PAGE_SIZE, Representation, Request};
use self::response::Framing;
pub(crate) use self::token::ServiceAccountToken;
pub use self::verb::Verb;
use crate::metrics::Metrics;

/// Long, because admission webhooks can be slow.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// A connection to the API server. It sends each request once.
#[derive(Clone)]
pub(crate) struct ApiServer {
    connection: Connection,
    url: Arc<http::Uri>,
    host: Arc<str>,
    namespace: Arc<str>,
    user_agent: HeaderValue,
    pub metrics: Arc<Metrics>,
    pub list_limit: Arc<ListLimit>,
}

impl ApiServer {
    pub fn new(
        mut config: kube::Config,
        connect: fn(kube::Config) -> Result<Connection, shoal_connection::Error>,
        user_agent: HeaderValue,
        metrics: Arc<Metrics>,
    ) -> Result<Self, shoal_connection::Error> {
        // kube would resend a write without asking the gate.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(5));
        let host = config.cluster_url.authority().map_or("", |authority| authority.as_str());
        let host = host.rsplit('@').next().unwrap_or_default().into();
        let namespace = config.default_namespace.as_str().into();
        let api = Self {
            url: config.cluster_url.clone().into(),
            connection: connect(config)?,
            host,
            namespace,
            user_agent,
            metrics,
            list_limit: Arc::new(ListLimit::new()),
        };
        api.metrics.expect_requests(&api.host);
        Ok(api)
    }

    /// The API server's host and port.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The API server as it is configured. This may hold a password.
    pub fn url(&self) -> &http::Uri {
        &self.url
    }

    pub async fn call(&self, request: &Request) -> Result<Bytes, RequestError> {
        self.exchange(request).await.map(|(_, body)| body)
    }

    /// Like [`ApiServer::call`], with the status code.
    pub async fn exchange(&self, request: &Request) -> Result<(http::StatusCode, Bytes), RequestError> {
        let response = async {
            let (head, body) = self.send(request).await?.into_parts();
            Ok((head.status, read_body(request, body).await?))
        };
        with_timeout(request, response).await
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        &self.namespace
    }

    /// Moves the watches to new connections, which behind a balancer may lead to another server.
    pub fn reconnect(&self) {
        self.connection.reconnect();
    }

    /// Counts a request that the write gate did not let through.
    pub fn count_gate_refusal(&self) {
        self.metrics.gate_refusals.inc();
    }

    /// Sends a request that a `kube` client made.
    pub async fn forward(&self, request: http::Request<Body>) -> Result<http::Response<Body>, kube::Error> {
        let (client, method, sent) = (self.connection.client()?, request.method().clone(), Instant::now());
        let response = client.send(request).await;
        let status = response.as_ref().ok().map(|it| it.status());
        self.metrics.count_request(&self.host, &method, status, sent.elapsed());
        response
    }

    /// Whether the ring certainly has no member and, with `leader_elect`, nobody holds KCM's Lease.
    pub async fn is_ring_vacant(&self, ring: &RingId, leader_elect: bool) -> bool {
        let Ok(client) = self.connection.client() else { return false };
        matches!(
            timeout(REQUEST_TIMEOUT, shoal_shard::is_vacant(client, ring, leader_elect)).await,
            Ok(Ok(true))
        )
    }

    /// Sends a request whose response is a stream, as that of a watch is.
    pub async fn open(&self, request: &Request) -> Result<(Framing, Body), RequestError> {
        let (head, body) = with_timeout(request, self.send(request)).await?.into_parts();
        let is_protobuf =
            head.headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(PROTOBUF.as_bytes()));
        Ok((if is_protobuf { Framing::LengthPrefixed } else { Framing::Lines }, body))
    }

    async fn send(&self, request: &Request) -> Result<http::Response<Body>, RequestError> {
        let client = self.connection.client().map_err(|error| unanswered(request, &error))?;
        let sent = Instant::now();
        let response = client.send(request.to_http(&self.user_agent)?).await;
        let status = response.as_ref().ok().map(|it| it.status());
        self.metrics.count_request(&self.host, &request.method, status, sent.elapsed());
        let (head, body) = response.map_err(|error| unanswered(request, &error))?.into_parts();
        if head.status.is_success() {
            return Ok(http::Response::from_parts(head, body));
        }
        if head.status == http::StatusCode::UNAUTHORIZED {
            self.connection.rejected();
        }
        let mut error =
            RequestError::from_response(request.action(), head.status, &read_body(request, body).await?);
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        error.retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(REQUEST_TIMEOUT));
        Err(error)
    }
}

async fn read_body(request: &Request, mut body: Body) -> Result<Bytes, RequestError> {
    let Some(max_response_bytes) = request.max_response_bytes else {
        return body.collect_bytes().await.map_err(|error| unanswered(request, &error));
    };
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(|error| unanswered(request, &error))?.into_data().unwrap_or_default();
        if whole.len() + data.len() > max_response_bytes {
            let mut error = request.error(Failure::Malformed, "the page is too large");
            error.is_too_large = true;
            return Err(error);
        }
        whole.extend_from_slice(&data);
    }
    Ok(whole.into())
}

async fn with_timeout<T>(
    request: &Request,
    response: impl Future<Output = Result<T, RequestError>>,
) -> Result<T, RequestError> {
    let late = |_| request.error(Failure::Unanswered, format_args!("no answer within {REQUEST_TIMEOUT:?}"));
    timeout(REQUEST_TIMEOUT, response).await.map_err(late)?
}

/// The outer errors of the HTTP stack say little; the innermost names the cause.
fn unanswered(request: &Request, error: &kube::Error) -> RequestError {
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    request.error(Failure::Unanswered, chain.last().unwrap_or(error))
}
