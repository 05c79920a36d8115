//! The HTTPS server of the webhooks.
//!
//! Like most webhook servers it does not ask who calls, since an answer reveals nothing and changes nothing.

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use http::StatusCode;
use rustls::ServerConfig;
use serde_json::{Value, json};
use shoal_actors::RingId;
use shoal_connection::provider;
use tokio_rustls::TlsAcceptor;
use tracing::info;

use super::certificates::{CertificateKeeper, ServingCertificate};
use super::{Webhooks, conversion_path};
use crate::server::{self, ConnectionPermit};

/// It answers as soon as the replica has a certificate.
pub const READY_PATH: &str = "/readyz";
/// Two versions of an object of the 3 MiB that the API server takes.
const MAX_ADMISSION_BYTES: usize = 7 << 20;
/// A whole list is converted in one request.
const MAX_CONVERSION_BYTES: usize = 64 << 20;

/// Serves `webhooks`, and keeps their certificates. With `own_url`, it also has the API server call this replica there, in
/// place of the Service.
pub async fn serve(
    webhooks: Webhooks,
    listener: TcpListener,
    client: kube::Client,
    ring: RingId,
    own_url: Option<String>,
) -> Result<Infallible> {
    info!(address = %listener.local_addr()?, "serving webhooks");
    let certificate = Arc::new(ServingCertificate::default());
    let keeper = CertificateKeeper::new(
        client,
        webhooks.configurations(&ring),
        ring.clone(),
        certificate.clone(),
        own_url,
    );
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    let (routes, acceptor) = (routes(webhooks, &ring), TlsAcceptor::from(Arc::new(config)));
    let handle = |socket, permit: ConnectionPermit| {
        let (handshake, routes) = (acceptor.accept(socket), routes.clone());
        async move {
            if let Ok(stream) = handshake.await {
                server::http(stream, permit.clone(), routes, permit).await;
            }
        }
    };
    tokio::select! {
        never = keeper.run() => Ok(never),
        Err(error) = server::accept(listener, handle) => Err(error.into()),
    }
}

fn routes(Webhooks { admission, conversions }: Webhooks, ring: &RingId) -> Router {
    let mut routes = Router::new().route(READY_PATH, get(async || "ok\n")).route(
        &conversion_path(ring),
        review(MAX_CONVERSION_BYTES, move |request| conversions.respond(request)),
    );
    for webhook in admission {
        let path = format!("/{}", webhook.name());
        routes = routes.route(&path, review(MAX_ADMISSION_BYTES, move |request| webhook.respond(request)));
    }
    routes
}

/// Both kinds of review have a `request`, and get a `response` with its `uid`.
fn review(max_bytes: usize, respond: impl Fn(&Value) -> Value + Send + Sync + 'static) -> MethodRouter {
    let respond = Arc::new(respond);
    let handler = async move |Extension(permit): Extension<ConnectionPermit>, body: Bytes| {
        permit.mark_authorized();
        let answer = move || {
            let review =
                serde_json::from_slice::<Value>(&body).ok().filter(|it| it["request"].is_object())?;
            let mut response = respond(&review["request"]);
            response["uid"] = review["request"]["uid"].clone();
            Some(json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
        };
        // A user's function may block, or panic.
        match tokio::task::spawn_blocking(answer).await {
            Ok(Some(review)) => Ok(Json(review)),
            Ok(None) => Err((StatusCode::BAD_REQUEST, "the body is not a review with a request")),
            Err(_) => Err((StatusCode::INTERNAL_SERVER_ERROR, "the webhook panicked")),
        }
    };
    post(handler).layer(DefaultBodyLimit::max(max_bytes))
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use k8s_openapi::api::core::v1::ConfigMap;
    use tower::ServiceExt;

    use super::*;
    use crate::server::ConnectionLimiter;
    use crate::webhook::AdmissionWebhook;

    #[tokio::test]
    async fn a_bad_request_or_a_panic_fails_only_its_own_call() {
        let mut webhooks = Webhooks::default();
        webhooks.add(AdmissionWebhook::validating(|it: &ConfigMap, _| {
            Ok(_ = it.metadata.name.as_ref().expect("a name"))
        }));
        let routes =
            routes(webhooks, &RingId::default()).layer(Extension(ConnectionLimiter::default().admit()));
        let review =
            |metadata| json!({"request": {"uid": "u", "object": {"metadata": metadata}}}).to_string();
        for (body, expected) in [
            (review(json!({})), 500),
            ("[]".into(), 400),
            ("{".into(), 400),
            (" ".repeat(MAX_ADMISSION_BYTES + 1), 413),
            (review(json!({"name": "a"})), 200),
        ] {
            let request = http::Request::post("/validate.configmaps.v1").body(Body::from(body)).unwrap();
            assert_eq!(routes.clone().oneshot(request).await.unwrap().status(), expected);
        }
    }
}
