//! Tokens of a controller's own ServiceAccount, for `--use-service-account-credentials`.
//!
//! Concurrent requests share one token, which is renewed before it expires. A rejected token is dropped only
//! if it is still the current one, so a slow request cannot discard the token that replaced it.

use std::time::{Duration, Instant};

use http::HeaderValue;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use super::{ApiServer, Failure, Request, RequestError};
use crate::object::{Name, Namespace, Resource};

const LIFETIME: Duration = Duration::from_secs(3600);

/// Issues and renews the token of one account in `kube-system`, which it creates if need be.
pub(crate) struct ServiceAccountToken {
    issuer: ApiServer,
    account: Name,
    /// False in shadow mode, which writes nothing.
    may_create: bool,
    token: Mutex<Option<CachedToken>>,
}

struct CachedToken {
    header: HeaderValue,
    renew_at: Instant,
}

#[derive(Deserialize)]
struct TokenRequest {
    spec: TokenRequestSpec,
    status: TokenRequestStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenRequestSpec {
    expiration_seconds: u64,
}

#[derive(Deserialize)]
struct TokenRequestStatus {
    token: String,
}

impl ServiceAccountToken {
    pub fn new(issuer: ApiServer, account: Name, may_create: bool) -> Self {
        Self { issuer, account, may_create, token: Mutex::new(None) }
    }

    /// The value of the `Authorization` header.
    pub async fn header(&self) -> Result<HeaderValue, RequestError> {
        let mut token = self.token.lock().await;
        match &*token {
            Some(token) if Instant::now() < token.renew_at => Ok(token.header.clone()),
            _ => Ok(token.insert(self.issue().await?).header.clone()),
        }
    }

    /// Drops a token that the API server turned down, as after its account was deleted.
    pub async fn reject(&self, header: &HeaderValue) {
        self.token.lock().await.take_if(|token| token.header == header);
    }

    async fn issue(&self) -> Result<CachedToken, RequestError> {
        let (accounts, namespace) = (Resource::of::<ServiceAccount>(), Namespace::from("kube-system"));
        let request = Request::get(&accounts, &namespace, &self.account)
            .subresource(Some("token"))
            .create(&json!({"spec": {"expirationSeconds": LIFETIME.as_secs()}}));
        let asked = Instant::now();
        let mut response = self.issuer.call(&request).await;
        if self.may_create && response.as_ref().is_err_and(|error| error.is(Failure::NotFound)) {
            let create =
                Request::list(&accounts, &namespace).create(&json!({"metadata": {"name": self.account}}));
            match self.issuer.call(&create).await {
                Err(error) if !error.is(Failure::AlreadyExists) => return Err(error),
                _ => response = self.issuer.call(&request).await,
            }
        }
        let issued: TokenRequest = request.parse(&response?)?;
        let mut header = HeaderValue::try_from(format!("Bearer {}", issued.status.token))
            .map_err(|error| request.error(Failure::Malformed, error))?;
        header.set_sensitive(true);
        // The server may grant less than was asked for.
        let lifetime = Duration::from_secs(issued.spec.expiration_seconds).min(LIFETIME);
        Ok(CachedToken { header, renew_at: asked + lifetime.mul_f64(0.8) })
    }
}
