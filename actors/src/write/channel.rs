//! The one way from a controller to the API server: flow control, credentials, then the gate.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Method;
use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanKind, Status};

use crate::api::{Api, Credentials, Failure, Flow, Request, RequestError};
use crate::rig::{self, Switch};
use crate::run::Tenure;
use crate::trace::Trail;

const THROTTLED_TRIES: u32 = 5;

/// One controller's connection.
pub(crate) struct Channel {
    pub api: Api,
    pub credentials: Option<Credentials>,
    pub flow: Flow,
    pub field_manager: String,
}

impl Channel {
    /// Sends a request for a key. It is sent again only if it surely had no effect, and each try
    /// passes the gate.
    pub async fn send(
        &self,
        tenure: &Tenure,
        trail: &Trail,
        request: &Request,
    ) -> Result<Bytes, RequestError> {
        let mut request = match request.method {
            Method::GET | Method::DELETE => request.clone(),
            _ => request.clone().default_query("fieldManager", &self.field_manager),
        };
        request.user_agent = Some(tenure.user_agent.clone());
        let mut tries = 0;
        loop {
            tries += 1;
            let answer = self.try_once(tenure, trail, &mut request).await;
            match (answer.as_ref().map_err(RequestError::failure), &self.credentials, &request.authorization)
            {
                (Err(Failure::Throttled), ..) if tries < THROTTLED_TRIES => {}
                (Err(Failure::Unauthenticated), Some(credentials), Some(token)) if tries == 1 => {
                    credentials.reject(token).await;
                }
                _ => return answer,
            }
        }
    }

    async fn try_once(
        &self,
        tenure: &Tenure,
        trail: &Trail,
        request: &mut Request,
    ) -> Result<Bytes, RequestError> {
        let not_owner = |request: &Request| {
            self.api.metrics.gate_refusals.inc();
            request.error(Failure::NotOwner, "this replica no longer holds the key")
        };
        let turn = tokio::select! {
            biased;
            turn = self.flow.turn() => turn,
            () = tenure.closed() => return Err(not_owner(request)),
        };
        self.authorize(request).await?;
        let span = trail.child();
        request.traceparent = span.as_ref().and_then(Trail::traceparent);
        if Switch::Stamp.is_on() {
            request.user_agent = rig::stamped(&tenure.user_agent);
        }
        // Nothing may wait between this check and the send.
        if !tenure.may_send(request.is_write) {
            return Err(not_owner(request));
        }
        let sent = Instant::now();
        let answer = self.api.call(request).await;
        span.inspect(|span| end(span, request, answer.as_ref().err()));
        let throttled = answer.as_ref().err().filter(|error| error.is(Failure::Throttled));
        turn.finish(
            sent.elapsed(),
            throttled.map(|error| error.retry_after.unwrap_or(Duration::from_secs(1))),
        );
        answer
    }

    pub async fn authorize(&self, request: &mut Request) -> Result<(), RequestError> {
        if let Some(credentials) = &self.credentials {
            request.authorization = Some(credentials.header().await?);
        }
        Ok(())
    }
}

/// The span has neither bodies nor the server's message, which may quote one.
fn end(span: &Trail, request: &Request, error: Option<&RequestError>) {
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
