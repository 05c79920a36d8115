//! The questions that go to the API server. Their answers are kept for a few seconds.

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

use super::{AccessFlags, Action, GROUP, Refusal};
use crate::kubeconfig;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Strangers can cause reviews, so this bounds the load that they can pass on to the API server.
const AT_ONCE: usize = 4;
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub(super) struct Reviews {
    authentication: kube::Client,
    authorization: kube::Client,
    turns: Semaphore,
    users: Memory<Option<UserInfo>>,
    verdicts: Memory<bool>,
    token_ttl: Duration,
    allowed_ttl: Duration,
    denied_ttl: Duration,
}

impl Reviews {
    pub fn new(flags: &AccessFlags, own: &kube::Config) -> Result<Self> {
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
            turns: Semaphore::new(AT_ONCE),
            users: Memory::new(),
            verdicts: Memory::new(),
            token_ttl: flags.authentication_token_webhook_cache_ttl,
            allowed_ttl: flags.authorization_webhook_cache_authorized_ttl,
            denied_ttl: flags.authorization_webhook_cache_unauthorized_ttl,
        })
    }

    pub async fn token(&self, token: &str) -> Result<UserInfo, Refusal> {
        let review = async {
            let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
            let (api, options) = (Api::all(self.authentication.clone()), Default::default());
            let review = TokenReview { spec, ..TokenReview::default() };
            let status = self.ask("create tokenreviews", api.create(&options, &review)).await?.status;
            let user = status.filter(|it| it.authenticated == Some(true)).and_then(|it| it.user);
            Ok((user, self.token_ttl))
        };
        let user = self.users.recall(token.as_bytes(), review).await?;
        user.ok_or_else(|| Refusal::Unauthenticated("the cluster does not accept this token".into()))
    }

    pub async fn allows(&self, user: &UserInfo, action: &Action<'_>) -> Result<bool, Refusal> {
        let review = SubjectAccessReview { spec: question(user, action), ..SubjectAccessReview::default() };
        let asked = async {
            let (api, options) = (Api::all(self.authorization.clone()), Default::default());
            let answer = self.ask("create subjectaccessreviews", api.create(&options, &review)).await?;
            let allowed = answer.status.is_some_and(|status| status.allowed);
            Ok((allowed, if allowed { self.allowed_ttl } else { self.denied_ttl }))
        };
        self.verdicts.recall(format!("{:?}", review.spec).as_bytes(), asked).await
    }

    /// What the API server publishes about the certificates that it accepts.
    pub async fn published(&self) -> Result<BTreeMap<String, String>, Refusal> {
        let api = Api::<ConfigMap>::namespaced(self.authentication.clone(), "kube-system");
        let what = "get ConfigMap kube-system/extension-apiserver-authentication";
        let map = self.ask(what, api.get_opt("extension-apiserver-authentication")).await?;
        Ok(map.and_then(|map| map.data).unwrap_or_default())
    }

    async fn ask<T>(&self, what: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
        let in_turn = async {
            let _turn = self.turns.acquire().await;
            call.await
        };
        // The caller is not known yet, so it is told no more than it takes to mend the fault.
        let why = match timeout(TIMEOUT, in_turn).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => format!("is not allowed to {what}"),
            Ok(Err(error)) => {
                debug!(%error, "cannot {what}");
                format!("failed to {what}")
            }
            Err(_) => format!("got no answer when it tried to {what}"),
        };
        Err(Refusal::Unavailable(format!("the replica cannot check its callers, as it {why}")))
    }
}

fn question(user: &UserInfo, action: &Action<'_>) -> SubjectAccessReviewSpec {
    let UserInfo { username: user, uid, groups, extra } = user.clone();
    let spec = SubjectAccessReviewSpec { user, uid, groups, extra, ..Default::default() };
    let (ring, verb, subresource) = match *action {
        Action::Read(ring) => (ring, "get", None),
        Action::Steer(ring, subresource) => (ring, "create", Some(subresource.into())),
        Action::Get(path) => {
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

/// Answers, by the hash of their question, so that no token is kept.
struct Memory<T>(Mutex<LruCache<[u8; 32], (Instant, T)>>);

impl<T: Clone> Memory<T> {
    fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }

    async fn recall(
        &self,
        question: &[u8],
        ask: impl Future<Output = Result<(T, Duration), Refusal>>,
    ) -> Result<T, Refusal> {
        let (key, now) = (Sha256::digest(question).into(), Instant::now());
        if let Some((_, answer)) = self.0.lock().get(&key).filter(|(until, _)| now < *until) {
            return Ok(answer.clone());
        }
        let (answer, ttl) = ask.await?;
        self.0.lock().put(key, (now + ttl, answer.clone()));
        Ok(answer)
    }
}
