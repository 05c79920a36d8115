//! The one way from a controller to the API server: flow control, credentials, and then the write gate.
//!
//! The gate is checked last, after everything that can wait, and again for each retry. Otherwise a request
//! that had queued for a while could be sent after another replica has taken its key.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use http::Method;

use super::HeldPartition;
use super::request_span::end_span;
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
            let response = self.try_once(held, trace_span, &mut request, tries - 1).await;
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
        resends: u32,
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
        let response = self.api.exchange(request).await;
        let outcome = response.as_ref().map(|(status, _)| *status);
        span.inspect(|span| end_span(span, self.api.url(), request, resends, outcome));
        permit.finish(sent, response.as_ref().err());
        match (&response, &request.target) {
            (Ok(_), Some(target)) if request.is_write => {
                let kind = target.resource.kind().clone();
                self.backlog.on_write(kind, request.method.clone(), sent.elapsed(), Instant::now());
            }
            (Err(error), _) if error.is(Failure::Throttled) => self.backlog.on_throttled(Instant::now()),
            _ => {}
        }
        response.map(|(_, body)| body)
    }

    pub async fn authorize(&self, request: &mut Request) -> Result<(), RequestError> {
        if let Some(token) = &self.token {
            request.authorization = Some(token.header().await?);
        }
        Ok(())
    }
}
