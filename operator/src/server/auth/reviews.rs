//! TokenReviews and SubjectAccessReviews. Their results are cached for a few seconds.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{
    NonResourceAttributes, ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use shoal_connection::Source;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::debug;

use super::{AccessRequest, AuthError, AuthFlags, GROUP};
use crate::config::kubeconfig;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Anyone can cause a review, so this bounds the load that callers can pass on to the API server.
const MAX_CONCURRENT: usize = 4;
const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub(super) struct ReviewClient {
    authentication: kube::Client,
    authorization: kube::Client,
    permits: Semaphore,
    users: ReviewCache<Option<UserInfo>>,
    decisions: ReviewCache<bool>,
    token_ttl: Duration,
    allowed_ttl: Duration,
    denied_ttl: Duration,
}

impl ReviewClient {
    pub fn new(flags: &AuthFlags, own: &kube::Config) -> Result<Self> {
        let own = kubeconfig::client(own.clone()).context("cannot use the kubeconfig")?;
        let client = |file: &Option<PathBuf>, flag: &str| match file {
            Some(file) => {
                let config = Source { files: vec![file.clone()], ..Source::default() }.load();
                let client = config.map_err(anyhow::Error::from).and_then(kubeconfig::client);
                client.with_context(|| format!("cannot use {flag} {file:?}"))
            }
            None => Ok(own.clone()),
        };
        Ok(Self {
            authentication: client(&flags.authentication_kubeconfig, "--authentication-kubeconfig")?,
            authorization: client(&flags.authorization_kubeconfig, "--authorization-kubeconfig")?,
            permits: Semaphore::new(MAX_CONCURRENT),
            users: ReviewCache::new(),
            decisions: ReviewCache::new(),
            token_ttl: flags.authentication_token_webhook_cache_ttl,
            allowed_ttl: flags.authorization_webhook_cache_authorized_ttl,
            denied_ttl: flags.authorization_webhook_cache_unauthorized_ttl,
        })
    }

    pub async fn token(&self, token: &str) -> Result<UserInfo, AuthError> {
        let review = async {
            let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
            let (api, options) = (Api::all(self.authentication.clone()), Default::default());
            let review = TokenReview { spec, ..TokenReview::default() };
            let status = self.ask("create tokenreviews", api.create(&options, &review)).await?.status;
            let user = status.filter(|it| it.authenticated == Some(true)).and_then(|it| it.user);
            Ok((user, self.token_ttl))
        };
        let user = self.users.get_or_ask(token.as_bytes(), review).await?;
        user.ok_or_else(|| AuthError::Unauthenticated("the cluster does not accept this token".into()))
    }

    pub async fn allows(&self, user: &UserInfo, action: &AccessRequest<'_>) -> Result<bool, AuthError> {
        let review =
            SubjectAccessReview { spec: review_spec(user, action), ..SubjectAccessReview::default() };
        let asked = async {
            let (api, options) = (Api::all(self.authorization.clone()), Default::default());
            let response = self.ask("create subjectaccessreviews", api.create(&options, &review)).await?;
            let allowed = response.status.is_some_and(|status| status.allowed);
            Ok((allowed, if allowed { self.allowed_ttl } else { self.denied_ttl }))
        };
        self.decisions.get_or_ask(format!("{:?}", review.spec).as_bytes(), asked).await
    }

    /// What the API server publishes about the certificates that it accepts.
    pub async fn published(&self) -> Result<BTreeMap<String, String>, AuthError> {
        let api = Api::<ConfigMap>::namespaced(self.authentication.clone(), "kube-system");
        let what = "get ConfigMap kube-system/extension-apiserver-authentication";
        let map = self.ask(what, api.get_opt("extension-apiserver-authentication")).await?;
        Ok(map.and_then(|map| map.data).unwrap_or_default())
    }

    async fn ask<T>(&self, what: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T, AuthError> {
        let limited = async {
            let _permit = self.permits.acquire().await;
            call.await
        };
        // The caller is not known yet, so it is told only what it takes to fix the fault.
        let why = match timeout(TIMEOUT, limited).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => format!("is not allowed to {what}"),
            Ok(Err(error)) => {
                debug!(%error, "cannot {what}");
                format!("failed to {what}")
            }
            Err(_) => format!("got no answer when it tried to {what}"),
        };
        Err(AuthError::Unavailable(format!("the replica cannot check its callers, as it {why}")))
    }
}

fn review_spec(user: &UserInfo, action: &AccessRequest<'_>) -> SubjectAccessReviewSpec {
    let UserInfo { username: user, uid, groups, extra } = user.clone();
    let spec = SubjectAccessReviewSpec { user, uid, groups, extra, ..Default::default() };
    let (ring, verb, subresource) = match *action {
        AccessRequest::Read(ring) => (ring, "get", None),
        AccessRequest::Change(ring, subresource) => (ring, "create", Some(subresource.into())),
        AccessRequest::Get(path) => {
            let path = NonResourceAttributes { path: Some(path.into()), verb: Some("get".into()) };
            return SubjectAccessReviewSpec { non_resource_attributes: Some(path), ..spec };
        }
    };
    let resource = ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(GROUP.into()),
        resource: Some("rings".into()),
        subresource,
        namespace: Some(ring.namespace().into()),
        name: Some(ring.name().into()),
        ..ResourceAttributes::default()
    };
    SubjectAccessReviewSpec { resource_attributes: Some(resource), ..spec }
}

/// Results of reviews, by the hash of the request, so that no token is kept.
struct ReviewCache<T>(Mutex<LruCache<[u8; 32], (Instant, T)>>);

impl<T: Clone> ReviewCache<T> {
    fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(CACHE_SIZE)))
    }

    async fn get_or_ask(
        &self,
        review_spec: &[u8],
        ask: impl Future<Output = Result<(T, Duration), AuthError>>,
    ) -> Result<T, AuthError> {
        let (key, now) = (Sha256::digest(review_spec).into(), Instant::now());
        if let Some((_, response)) = self.0.lock().get(&key).filter(|(until, _)| now < *until) {
            return Ok(response.clone());
        }
        let (response, ttl) = ask.await?;
        self.0.lock().put(key, (now + ttl, response.clone()));
        Ok(response)
    }
}
