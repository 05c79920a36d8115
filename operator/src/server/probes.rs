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
    let ready = get(async |State(runtime): State<RuntimeHandle>| answer(runtime.readiness()));
    let alive = get(async |State(runtime): State<RuntimeHandle>| answer(runtime.liveness()));
    let metrics =
        async |State(runtime): State<RuntimeHandle>| ([(CONTENT_TYPE, OPEN_METRICS)], runtime.metrics());
    Router::new()
        .route("/healthz", alive.clone())
        .route("/livez", alive)
        .route("/readyz", ready)
        .route("/metrics", get(metrics))
        .with_state(runtime)
}

fn answer(check: Result<(), String>) -> (StatusCode, String) {
    match check {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}
