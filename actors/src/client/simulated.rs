//! Hands the requests of a simulated reconcile to whoever stands in for the API server.

use bytes::Bytes;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use crate::api::{Failure, Request, RequestError};
use crate::object::{Name, Namespace, Resource};

/// A request that is never sent.
#[derive(Debug)]
pub struct SimulatedRequest {
    /// `get`, `list`, `create`, `update`, `patch` or `delete`.
    pub verb: &'static str,
    /// The resource.
    pub resource: Resource,
    /// Empty in the cluster scope, and for a list of all namespaces.
    pub namespace: Namespace,
    /// Empty for a list or a creation.
    pub name: Name,
    /// Empty for the object itself.
    pub subresource: String,
    /// That of a list; empty if it has none.
    pub field_selector: String,
    /// Whether its body is a strategic merge patch.
    pub is_strategic: bool,
    /// Whether its body is a server-side apply.
    pub is_apply: bool,
    /// Null if it has none.
    pub body: Value,
}

/// The JSON of a response, or the `Status` of a failure.
pub type SimulatedResponse = Result<String, Value>;

pub(crate) type Exchange = (SimulatedRequest, oneshot::Sender<SimulatedResponse>);

/// What the controllers of a simulation have in place of a connection and a clock.
pub(crate) struct Simulator {
    pub requests: mpsc::UnboundedSender<Exchange>,
    /// How far the virtual clock is ahead of the real one.
    pub skipped: Mutex<SignedDuration>,
    /// What the real controllers would do, and the simulation cannot.
    pub gaps: Mutex<Vec<String>>,
}

impl Simulator {
    pub fn now(&self) -> Timestamp {
        Timestamp::now().checked_add(*self.skipped.lock()).unwrap_or(Timestamp::MAX)
    }

    pub async fn send(&self, request: &Request) -> Result<Bytes, RequestError> {
        let unanswered = || request.error(Failure::Refused, "a simulation cannot answer that");
        let target = request.target.clone().ok_or_else(unanswered)?;
        let selector = request.uri.split(['?', '&']).find_map(|pair| pair.strip_prefix("fieldSelector="));
        let simulated = SimulatedRequest {
            verb: request.verb.name(),
            resource: target.resource,
            namespace: target.namespace,
            name: target.name.unwrap_or_default(),
            subresource: target.subresource,
            field_selector: percent_decode_str(selector.unwrap_or_default()).decode_utf8_lossy().into(),
            is_strategic: request.content_type.contains("strategic"),
            is_apply: request.content_type.contains("apply"),
            body: if request.body.is_empty() { Value::Null } else { request.parse(&request.body)? },
        };
        let (reply, response) = oneshot::channel();
        self.requests.send((simulated, reply)).map_err(|_| unanswered())?;
        response.await.map_err(|_| unanswered())?.map(Bytes::from).map_err(|status| {
            let code =
                status["code"].as_u64().and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
            RequestError::from_response(
                request.action(),
                code.unwrap_or(StatusCode::BAD_REQUEST),
                status.to_string().as_bytes(),
            )
        })
    }
}
