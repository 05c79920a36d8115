//! Signs `cluster-info` with each bootstrap token, and deletes the tokens that have expired.
//!
//! The counterparts of KCM's `bootstrap-signer-controller` and `token-cleaner-controller`. Unlike KCM, the signer
//! withdraws a signature as soon as its token expires. Their roles hold in single namespaces, which the check
//! of permissions at the start does not cover.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64_URL, Engine};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use ring::hmac;
use serde::Deserialize;
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Key, Kind, Object, Reader, ReconcileRequest, Writer,
};

use super::Expiry;
use crate::views::config_map::{CLUSTER_INFO, ConfigMap};
use crate::views::secret::{BOOTSTRAP_TYPE, Secret, expiry};

const SYSTEM: &str = "kube-system";
const SIGNATURE: &str = "jws-kubeconfig-";

fn is_token(secret: &Object<Secret>) -> bool {
    matches!(**secret, Secret::Bootstrap { .. }) && secret.meta.namespace == SYSTEM
}

pub fn signer_definition() -> ControllerDefinition {
    ControllerDefinition::new("bootstrap-signer-controller", |setup| {
        let key = || Key::new(&ConfigMap::resource(), &"kube-public".into(), &CLUSTER_INFO.into());
        setup.watches::<Secret>(move |change, keys| keys.extend(change.sides().any(is_token).then(key)));
        BootstrapSigner(setup.watches::<ConfigMap>(move |change, keys| {
            keys.extend(
                change
                    .new
                    .filter(|map| map.meta.name == CLUSTER_INFO && map.meta.key() == key())
                    .map(|_| key()),
            );
        }))
    })
    .account("bootstrap-signer")
}

pub fn cleaner_definition() -> ControllerDefinition {
    ControllerDefinition::new("token-cleaner-controller", |setup| {
        TokenCleaner(setup.watches::<Secret>(|change, keys| {
            keys.extend(change.new.filter(|it| is_token(it)).map(|it| it.meta.key()));
        }))
    })
    .account("token-cleaner")
}

struct TokenCleaner(Cache<Secret>);

impl Controller for TokenCleaner {
    type Facts = ();
    type Plan = Expiry;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Expiry, Error> {
        let Some(secret) = self.0.at(&request.key) else { return Ok(Expiry::Never) };
        let Secret::Bootstrap { expires } = **secret else { return Ok(Expiry::Never) };
        Ok(Expiry::of(&secret.meta, expires, request.now))
    }

    async fn execute(&self, plan: Expiry, writer: &Writer) -> Result<(), Error> {
        plan.execute(writer).await
    }
}

pub(super) struct BootstrapSigner(pub Cache<ConfigMap>);

/// The bootstrap tokens. They are read for each reconcile, so that no cache holds them.
#[derive(Default, Deserialize)]
pub(super) struct BootstrapTokens {
    items: Option<Vec<core::Secret>>,
}

#[derive(Debug)]
pub(super) struct Plan {
    map: Arc<Object<ConfigMap>>,
    pub signatures: Signatures,
    pub next_expiry: Option<Timestamp>,
}

/// By their keys in the map.
#[derive(Default)]
pub(super) struct Signatures(pub BTreeMap<String, String>);

impl std::fmt::Debug for Signatures {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

/// A JSON Web Signature without its payload.
fn detached_signature(id: &str, secret: &[u8], content: &str) -> String {
    let header = BASE64_URL.encode(json!({"alg": "HS256", "kid": id}).to_string());
    let message = format!("{header}.{}", BASE64_URL.encode(content));
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), message.as_bytes());
    format!("{header}..{}", BASE64_URL.encode(tag))
}

impl Controller for BootstrapSigner {
    type Facts = Option<BootstrapTokens>;
    type Plan = Option<Plan>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        if self.0.at(&request.key).is_none() {
            return Ok(None);
        }
        let (path, selector) =
            (["api", "v1", "namespaces", SYSTEM, "secrets"], format!("type={BOOTSTRAP_TYPE}"));
        Ok(Some(live.get_path(&path, &[("fieldSelector", &selector)]).await?))
    }

    fn plan(&self, request: &ReconcileRequest, tokens: Self::Facts) -> Result<Self::Plan, Error> {
        let (Some(map), Some(tokens)) = (self.0.at(&request.key), tokens) else { return Ok(None) };
        let json = map.json()?;
        let Some(content) = json["data"]["kubeconfig"].as_str() else { return Ok(None) };
        let mut plan = Plan { map, signatures: Signatures::default(), next_expiry: None };
        for token in tokens.items.iter().flatten() {
            let field =
                |name: &str| token.data.as_ref().and_then(|data| data.get(name)).map_or(&[][..], |it| &it.0);
            let name = token.metadata.name.as_deref().unwrap_or_default();
            let id = name.strip_prefix("bootstrap-token-").unwrap_or_default();
            let named = id.len() == 6
                && id.bytes().all(|it| it.is_ascii_alphanumeric())
                && field("token-id") == id.as_bytes();
            let (secret, expires) = (field("token-secret"), expiry(field("expiration")));
            let signs = field("usage-bootstrap-signing") == b"true" && !secret.is_empty();
            if named && signs && expires.is_none_or(|end| request.now < end) {
                plan.signatures.0.insert(format!("{SIGNATURE}{id}"), detached_signature(id, secret, content));
                plan.next_expiry = plan.next_expiry.into_iter().chain(expires).min();
            }
        }
        Ok(Some(plan))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some(Plan { map, signatures, next_expiry }) = plan else { return Ok(()) };
        if let Some(time) = next_expiry {
            writer.requeue_at(time);
        }
        let sign = |map: &mut serde_json::Value| {
            if let Some(data) = map["data"].as_object_mut() {
                data.retain(|field, _| !field.starts_with(SIGNATURE));
                data.extend(signatures.0.into_iter().map(|(field, value)| (field, value.into())));
            }
        };
        writer.because("its signatures must match the bootstrap tokens").update(&map, sign).await?;
        Ok(())
    }
}
