//! A mutating admission webhook on loopback that rewrites the image in ReplicaSets' templates.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::serve::Listener;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use shoal_harness::{Cluster, replica_set, until};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

pub const IMAGE: &str = "/spec/template/spec/containers/0/image";
pub const MIRROR: &str = "mirror.example/";

/// Serves until the test's runtime ends. Returns once the API server calls it for `namespace`.
pub async fn rewrite_images(cluster: &Cluster, namespace: &str) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    #[expect(deprecated, reason = "it is the provider that the Kubernetes client is built with")]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    let listener = Tls(TcpListener::bind("127.0.0.1:0").await?, Arc::new(config).into());
    let url = format!("https://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().fallback(review)).into_future());

    let webhook = json!({
        "name": "images.shoal.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": url, "caBundle": STANDARD.encode(identity.cert.pem())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [{
            "apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["replicasets"],
            "operations": ["CREATE", "UPDATE"],
        }],
    });
    let configuration = json!({"metadata": {"name": namespace}, "webhooks": [webhook]});
    cluster.create::<MutatingWebhookConfiguration>("", &configuration).await?;
    until("the webhook to be called", async || {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/replicasets?dryRun=All");
        let set = cluster.request(http::Method::POST, &path, Some(&replica_set("probe", 0))).await?;
        ensure!(image(&set).starts_with(MIRROR), "{}", image(&set));
        Ok(())
    })
    .await
}

pub fn image(workload: &Value) -> &str {
    workload.pointer(IMAGE).and_then(Value::as_str).unwrap_or_default()
}

async fn review(Json(mut review): Json<Value>) -> Json<Value> {
    let request = review["request"].take();
    let image = format!("{MIRROR}{}", image(&request["object"]).trim_start_matches(MIRROR));
    let patch = STANDARD.encode(json!([{"op": "replace", "path": IMAGE, "value": image}]).to_string());
    review["response"] =
        json!({"uid": request["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    Json(review)
}

struct Tls(TcpListener, TlsAcceptor);

impl Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, peer) = Listener::accept(&mut self.0).await;
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
