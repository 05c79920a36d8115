//! The one way from a controller to the API server: flow control, credentials, and then the write gate.
//!
//! The gate is checked last, after everything that can wait, and again for each retry. Otherwise a request
//! that had queued for a while could be sent after another replica has taken its key.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::Method;
use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanKind, Status};

use super::HeldPartition;
use crate::api::{ApiServer, Failure, FlowControl, Request, RequestError, ServiceAccountToken};
use crate::cache::Backlog;
use crate::failpoints::{self, Failpoint};
use crate::trace::SpanHandle;

const THROTTLED_TRIES: u32 = 5;

/// A connection whose every request passes the write gate.
pub(crate) struct GatedClient {
    pub api: ApiServer,
    pub token: Option<ServiceAccountToken>,
    pub flow: FlowControl,
    pub backlog: Arc<Backlog>,
    pub field_manager: String,
}

impl GatedClient {
    /// Sends a request for a key. It is sent again only if it surely had no effect, and each try
    /// passes the gate.
    pub async fn send(
        &self,
        held: &HeldPartition,
        trace_span: &SpanHandle,
        request: &Request,
    ) -> Result<Bytes, RequestError> {
        let mut request = match request.method {
            Method::GET | Method::DELETE => request.clone(),
            _ => request.clone().default_query("fieldManager", &self.field_manager),
        };
        request.user_agent = Some(held.user_agent.clone());
        let mut tries = 0;
        loop {
            tries += 1;
            let response = self.try_once(held, trace_span, &mut request).await;
            match (response.as_ref().map_err(RequestError::failure), &self.token, &request.authorization) {
                (Err(Failure::Throttled), ..) if tries < THROTTLED_TRIES => {}
                (Err(Failure::Unauthenticated), Some(token), Some(header)) if tries == 1 => {
                    token.reject(header).await;
                }
                _ => return response,
            }
        }
    }

    async fn try_once(
        &self,
        held: &HeldPartition,
        trace_span: &SpanHandle,
        request: &mut Request,
    ) -> Result<Bytes, RequestError> {
        let not_owner = |request: &Request| {
            self.api.count_gate_refusal();
            request.error(Failure::NotOwner, "this replica no longer holds the key")
        };
        let permit = tokio::select! {
            biased;
            permit = self.flow.acquire(request) => permit,
            () = held.closed() => return Err(not_owner(request)),
        };
        self.authorize(request).await?;
        let span = trace_span.child();
        request.traceparent = span.as_ref().and_then(SpanHandle::traceparent);
        if Failpoint::Stamp.is_on() {
            request.user_agent = failpoints::stamped(&held.user_agent);
        }
        // Nothing may wait between this check and the send.
        if !held.may_send(request.is_write) {
            return Err(not_owner(request));
        }
        let sent = Instant::now();
        let response = self.api.call(request).await;
        span.inspect(|span| end_span(span, request, response.as_ref().err()));
        permit.finish(sent, response.as_ref().err());
        match (&response, &request.target) {
            (Ok(_), Some(target)) if request.is_write => {
                let kind = target.resource.kind().clone();
                self.backlog.on_write(kind, request.method.clone(), sent.elapsed(), Instant::now());
            }
            (Err(error), _) if error.is(Failure::Throttled) => self.backlog.on_throttled(Instant::now()),
            _ => {}
        }
        response
    }

    pub async fn authorize(&self, request: &mut Request) -> Result<(), RequestError> {
        if let Some(token) = &self.token {
            request.authorization = Some(token.header().await?);
        }
        Ok(())
    }
}

/// The span has neither bodies nor the server's message, which may quote one.
fn end_span(span: &SpanHandle, request: &Request, error: Option<&RequestError>) {
    span.end(SpanKind::Client, || {
        let path = request.uri.split('?').next().unwrap_or_default();
        let mut attributes = vec![
            KeyValue::new("http.request.method", request.method.to_string()),
            KeyValue::new("url.path", path.to_owned()),
        ];
        attributes.extend(error.map(|error| KeyValue::new("error.type", format!("{:?}", error.failure()))));
        let name = match &request.target {
            Some(it) if it.subresource.is_empty() => format!("{} {}", request.method, it.resource),
            Some(it) => format!("{} {}/{}", request.method, it.resource, it.subresource),
            None => request.method.to_string(),
        };
        let failed = error.is_some_and(|error| !error.is_routine());
        (name.into(), attributes, if failed { Status::error("") } else { Status::Unset })
    });
}
