//! HTTP to the API server: requests, their errors, credentials and flow control.

mod credentials;
mod error;
mod flow;
mod pager;
mod request;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::HeaderValue;
use http::header::RETRY_AFTER;
use http_body_util::BodyExt;
use kube::client::Body;
use shoal_connection::Connection;
use shoal_shard::RingId;
use tokio::time::timeout;

pub(crate) use self::credentials::Credentials;
pub use self::error::{Failure, RequestError};
pub(crate) use self::flow::Flow;
pub use self::flow::RateLimit;
pub(crate) use self::pager::Pager;
pub(crate) use self::request::{PAGE, Page, Request};
use crate::metrics::Metrics;

/// Long, because admission webhooks can be slow.
const DEADLINE: Duration = Duration::from_secs(30);

/// Connections to the API server. It sends each request once.
#[derive(Clone)]
pub(crate) struct Api {
    connection: Connection,
    host: Arc<str>,
    namespace: Arc<str>,
    agent: HeaderValue,
    pub metrics: Arc<Metrics>,
}

impl Api {
    pub fn new(
        mut config: kube::Config,
        connect: fn(kube::Config) -> Result<Connection, shoal_connection::Error>,
        agent: HeaderValue,
        metrics: Arc<Metrics>,
    ) -> Result<Self, shoal_connection::Error> {
        // kube would resend a write without asking the gate.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(5));
        let host = config.cluster_url.authority().map_or("", |authority| authority.as_str());
        let host = host.rsplit('@').next().unwrap_or_default().into();
        let namespace = config.default_namespace.as_str().into();
        let api = Self { connection: connect(config)?, host, namespace, agent, metrics };
        api.metrics.expect_requests(&api.host);
        Ok(api)
    }

    /// The API server's host and port.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub async fn call(&self, request: &Request) -> Result<Bytes, RequestError> {
        within_deadline(request, async { collect(request, self.send(request).await?).await }).await
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        &self.namespace
    }

    /// Sends a request that a `kube` client made.
    pub async fn forward(&self, request: http::Request<Body>) -> Result<http::Response<Body>, kube::Error> {
        let (client, method, sent) = (self.connection.client()?, request.method().clone(), Instant::now());
        let answer = client.send(request).await;
        let status = answer.as_ref().ok().map(|it| it.status());
        self.metrics.count_request(&self.host, &method, status, sent.elapsed());
        answer
    }

    /// Whether it is certain that nobody does the work of `ring` now.
    pub async fn finds_vacant(&self, ring: &RingId, leader_elect: bool) -> bool {
        let Ok(client) = self.connection.client() else { return false };
        matches!(timeout(DEADLINE, shoal_shard::is_vacant(client, ring, leader_elect)).await, Ok(Ok(true)))
    }

    /// For an answer that keeps coming.
    pub async fn open(&self, request: &Request) -> Result<Body, RequestError> {
        within_deadline(request, self.send(request)).await
    }

    async fn send(&self, request: &Request) -> Result<Body, RequestError> {
        let client = self.connection.client().map_err(|error| unanswered(request, &error))?;
        let sent = Instant::now();
        let answer = client.send(request.to_http(&self.agent)?).await;
        let status = answer.as_ref().ok().map(|it| it.status());
        self.metrics.count_request(&self.host, &request.method, status, sent.elapsed());
        let (head, body) = answer.map_err(|error| unanswered(request, &error))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        if head.status == http::StatusCode::UNAUTHORIZED {
            self.connection.rejected();
        }
        let mut error =
            RequestError::from_answer(request.action(), head.status, &collect(request, body).await?);
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        error.retry_after = seconds.map(|seconds| Duration::from_secs(seconds).min(DEADLINE));
        Err(error)
    }
}

async fn collect(request: &Request, mut body: Body) -> Result<Bytes, RequestError> {
    let Some(largest) = request.largest else {
        return body.collect_bytes().await.map_err(|error| unanswered(request, &error));
    };
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(|error| unanswered(request, &error))?.into_data().unwrap_or_default();
        if whole.len() + data.len() > largest {
            let mut error = request.error(Failure::Malformed, "the page is too large");
            error.is_too_large = true;
            return Err(error);
        }
        whole.extend_from_slice(&data);
    }
    Ok(whole.into())
}

async fn within_deadline<T>(
    request: &Request,
    answer: impl Future<Output = Result<T, RequestError>>,
) -> Result<T, RequestError> {
    let late = |_| request.error(Failure::Unanswered, format_args!("no answer within {DEADLINE:?}"));
    timeout(DEADLINE, answer).await.map_err(late)?
}

/// The outer errors of the HTTP stack say little; the innermost names the cause.
fn unanswered(request: &Request, error: &kube::Error) -> RequestError {
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    request.error(Failure::Unanswered, chain.last().unwrap_or(error))
}

/// serde's own message quotes the offending value, which could be a secret.
pub(crate) fn describe(error: &serde_json::Error) -> String {
    format!("unexpected JSON ({:?}) at byte {}", error.classify(), error.column())
}
