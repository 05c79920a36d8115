//! Makes the API server trust every replica.
//!
//! The replicas share a certificate authority, which the first of them puts into a Secret. Each signs a serving certificate
//! for itself, and each keeps the authority in every `caBundle`. All of them work towards the same state and write by
//! compare-and-swap, so none needs to lead.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::{StreamExt, future, stream};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde_json::{Value, json};
use shoal_actors::{Backoff, RingId};
use shoal_connection::provider;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Configuration, conversion_path, service_name};

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));
const MIN_PAUSE: Duration = Duration::from_millis(200);
const SYNC_TIMEOUT: Duration = Duration::from_secs(30);
/// A watch that has fallen silent must not leave a wrong bundle for good.
const RESYNC: Duration = Duration::from_mins(1);

/// The Secret of the certificate authority, in the ring's namespace.
pub fn secret_name(ring: &RingId) -> String {
    format!("{}-webhook-ca", ring.name())
}

/// What this replica presents. Until it has one, every handshake fails.
#[derive(Debug, Default)]
pub struct ServingCertificate(Mutex<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for ServingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().clone()
    }
}

pub struct CertificateKeeper {
    secrets: Api<DynamicObject>,
    configurations: Vec<(Api<DynamicObject>, Configuration)>,
    ring: RingId,
    certificate: Arc<ServingCertificate>,
    own_url: Option<String>,
    /// The authority's certificate and the hosts with which `certificate` was made.
    issued: Option<(String, BTreeSet<String>)>,
    has_synced: bool,
}

/// A certificate authority, in PEM.
struct Authority {
    certificate: String,
    key: String,
}

impl CertificateKeeper {
    pub fn new(
        client: kube::Client,
        configurations: Vec<Configuration>,
        ring: RingId,
        certificate: Arc<ServingCertificate>,
        own_url: Option<String>,
    ) -> Self {
        let with_api = |it: Configuration| {
            let resource =
                ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(it.group, "v1", it.kind), it.plural);
            (Api::all_with(client.clone(), &resource), it)
        };
        let configurations = configurations.into_iter().map(with_api).collect();
        let secrets = Api::namespaced_with(client, ring.namespace(), &ApiResource::erase::<Secret>(&()));
        Self { secrets, configurations, ring, certificate, own_url, issued: None, has_synced: false }
    }

    pub async fn run(mut self) -> Infallible {
        let watched = self.configurations.iter().map(|(api, it)| (api.clone(), it.name.clone()));
        let watches = watched.chain([(self.secrets.clone(), secret_name(&self.ring))]).map(|(api, name)| {
            watcher(api, watcher::Config::default().fields(&format!("metadata.name={name}")))
                .default_backoff()
                .boxed()
        });
        let mut changes = stream::select_all(watches).filter(|it| future::ready(it.is_ok())).ready_chunks(64);
        let mut failures = 0_u32;
        loop {
            match timeout(SYNC_TIMEOUT, self.sync()).await.context("the API server does not answer").flatten()
            {
                Ok(()) => {
                    (failures, self.has_synced) = (0, true);
                    // Someone who keeps undoing its writes must not make it spin.
                    sleep(MIN_PAUSE).await;
                    let _ = timeout(RESYNC, changes.next()).await;
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    // The first failure is mostly a race that another replica has won.
                    if failures > 1 {
                        warn!(
                            cause = format!("{error:#}"),
                            "cannot keep the webhooks' certificates; retrying"
                        );
                    }
                    sleep(RETRY.after(failures)).await;
                }
            }
        }
    }

    async fn sync(&mut self) -> Result<()> {
        // These are read before the authority, so that an old authority cannot replace a new one in them.
        let mut found = Vec::new();
        for (api, Configuration { kind, name, .. }) in &self.configurations {
            let object = api.get_opt(name).await.with_context(|| format!("cannot read {kind} {name}"))?;
            if object.is_none() && !self.has_synced {
                warn!(
                    kind,
                    name,
                    "the API server calls no webhook of this missing object; apply what `manifests` prints"
                );
            }
            found.extend(object.map(|object| (api.clone(), format!("{kind} {name}"), object)));
        }
        let authority = self.authority().await?;
        let mut hosts =
            BTreeSet::from([format!("{}.{}.svc", service_name(&self.ring), self.ring.namespace())]);
        found.retain_mut(|(_, _, object)| {
            let before = object.data.clone();
            for config in client_configs(&mut object.data, &self.ring) {
                self.redirect(config);
                config["caBundle"] = STANDARD.encode(&authority.certificate).into();
                let url = config["url"].as_str().and_then(|it| it.parse::<http::Uri>().ok());
                hosts.extend(url.and_then(|it| Some(it.host()?.trim_matches(['[', ']']).to_owned())));
            }
            object.data != before
        });
        let wanted = (authority.certificate.clone(), hosts);
        if self.issued.as_ref() != Some(&wanted) {
            let issued = authority.issue(&wanted.1).with_context(|| self.unusable_secret())?;
            (*self.certificate.0.lock(), self.issued) = (Some(issued.into()), Some(wanted));
        }
        for (api, title, object) in found {
            let name = object.metadata.name.as_deref().unwrap_or_default();
            api.replace(name, &self.write_params(), &object)
                .await
                .with_context(|| format!("cannot update {title}"))?;
            info!(object = title, "put the webhooks' certificate authority into its caBundle");
        }
        Ok(())
    }

    /// The replica that started last keeps the calls, so that two never take them from each other in turn.
    fn redirect(&self, config: &mut Value) {
        let Some(own) = self.own_url.as_ref().filter(|_| !self.has_synced || config["service"].is_object())
        else {
            return;
        };
        *config = json!({"url": format!("{own}/{}", called(config).rsplit('/').next().unwrap_or_default())});
    }

    async fn authority(&self) -> Result<Authority> {
        let name = secret_name(&self.ring);
        let secret = match self
            .secrets
            .get_opt(&name)
            .await
            .with_context(|| format!("cannot read Secret {name}"))?
        {
            Some(secret) => secret,
            None => {
                let Authority { certificate, key } = Authority::generate(&name)?;
                let secret = serde_json::from_value(json!({
                    "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": "kubernetes.io/tls",
                    "stringData": {"tls.crt": certificate, "tls.key": key},
                }))?;
                self.secrets
                    .create(&self.write_params(), &secret)
                    .await
                    .with_context(|| format!("cannot create Secret {name}"))?
            }
        };
        let text =
            |key: &str| String::from_utf8(STANDARD.decode(secret.data["data"][key].as_str()?).ok()?).ok();
        let (certificate, key) =
            text("tls.crt").zip(text("tls.key")).with_context(|| self.unusable_secret())?;
        Ok(Authority { certificate, key })
    }

    fn unusable_secret(&self) -> String {
        format!(
            "Secret {} holds no authority with a PKCS #8 key; delete it to get a new one",
            secret_name(&self.ring)
        )
    }

    fn write_params(&self) -> PostParams {
        PostParams { field_manager: Some(self.ring.name().into()), ..PostParams::default() }
    }
}

impl Authority {
    /// It does not expire, since an expiry that nobody noticed would stop every write of the operator's kinds.
    fn generate(name: &str) -> Result<Self> {
        let (key, mut params) = (KeyPair::generate()?, CertificateParams::default());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// It gives no cause, since a parser's message can quote a line of the key.
    fn issue(&self, hosts: &BTreeSet<String>) -> Option<CertifiedKey> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key).ok()?).ok()?;
        let (key, mut params) =
            (KeyPair::generate().ok()?, CertificateParams::new(Vec::from_iter(hosts.clone())).ok()?);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &issuer).ok()?.into()];
        CertifiedKey::from_der(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into(), &provider()).ok()
    }
}

/// The path or the URL of a `clientConfig`.
fn called(config: &Value) -> &str {
    config["service"]["path"].as_str().or(config["url"].as_str()).unwrap_or_default()
}

/// Those of a webhook configuration, or that of a CRD unless another ring converts for it.
fn client_configs<'a>(object: &'a mut Value, ring: &RingId) -> Vec<&'a mut Value> {
    if object.get("webhooks").is_none() {
        let config = object.pointer_mut("/spec/conversion/webhook/clientConfig");
        return Vec::from_iter(config.filter(|it| called(it).ends_with(&conversion_path(ring))));
    }
    object["webhooks"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter_map(|it| it.get_mut("clientConfig"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_rings_only_the_one_that_a_crd_calls_writes_its_bundle() {
        let [first, second] = ["first", "second"].map(|name| RingId::new(name, "operators").unwrap());
        let path = conversion_path(&first);
        for config in [json!({"service": {"path": path}}), json!({"url": format!("https://a.example{path}")})]
        {
            let mut crd = json!({"spec": {"conversion": {"webhook": {"clientConfig": config}}}});
            assert_eq!([&first, &second].map(|ring| client_configs(&mut crd, ring).len()), [1, 0]);
        }
    }
}
