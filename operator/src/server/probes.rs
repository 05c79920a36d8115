//! `/healthz`, `/readyz` and `/metrics`.

use std::convert::Infallible;

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use shoal_actors::RuntimeHandle;

use crate::server;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: std::net::TcpListener, routes: Router) -> std::io::Result<Infallible> {
    server::accept(listener, |socket, permit| server::http(socket, permit, routes.clone(), ())).await
}

pub fn routes(runtime: RuntimeHandle) -> Router {
    let ready = async |State(runtime): State<RuntimeHandle>| {
        if runtime.is_ready() {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not joined, or caches not filled\n")
        }
    };
    let metrics =
        async |State(runtime): State<RuntimeHandle>| ([(CONTENT_TYPE, OPEN_METRICS)], runtime.metrics());
    Router::new()
        // An API outage must not restart replicas, so this does not depend on the API server.
        .route("/healthz", get(async || "ok\n"))
        .route("/livez", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(runtime)
}
