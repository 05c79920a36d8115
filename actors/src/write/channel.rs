//! The one way from a controller to the API server: flow control, credentials, then the gate.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Method;
use tracing::{Instrument, debug_span};

use crate::api::{Api, Credentials, Failure, Flow, Request, RequestError};
use crate::run::Tenure;

/// KCM's name, which tools such as Argo CD are told to ignore.
const FIELD_MANAGER: &str = "kube-controller-manager";
const THROTTLED_TRIES: u32 = 5;

/// One controller's connection.
pub(crate) struct Channel {
    pub api: Api,
    pub credentials: Option<Credentials>,
    pub flow: Flow,
}

impl Channel {
    /// Sends a request for a key. It is sent again only if it surely had no effect, and each try
    /// passes the gate.
    pub async fn send(&self, tenure: &Tenure, request: &Request) -> Result<Bytes, RequestError> {
        let mut request = match request.method {
            Method::GET | Method::DELETE => request.clone(),
            _ => request.clone().default_query("fieldManager", FIELD_MANAGER),
        };
        request.user_agent = Some(tenure.user_agent.clone());
        let mut tries = 0;
        loop {
            tries += 1;
            let answer = self.try_once(tenure, &mut request).await;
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

    async fn try_once(&self, tenure: &Tenure, request: &mut Request) -> Result<Bytes, RequestError> {
        let not_owner =
            |request: &Request| request.error(Failure::NotOwner, "this replica no longer holds the key");
        let turn = tokio::select! {
            biased;
            turn = self.flow.turn() => turn,
            () = tenure.closed() => return Err(not_owner(request)),
        };
        self.authorize(request).await?;
        // Nothing may wait between this check and the send.
        if !tenure.may_send() {
            return Err(not_owner(request));
        }
        let sent = Instant::now();
        let answer =
            self.api.call(request).instrument(debug_span!("request", method = %request.method)).await;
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
