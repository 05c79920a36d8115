//! `/healthz`, `/readyz` and `/metrics`.

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use shoal_actors::Monitor;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: std::net::TcpListener, monitor: Monitor) -> std::io::Result<()> {
    let ready = async |State(monitor): State<Monitor>| {
        if monitor.is_ready() {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not joined, or caches not filled\n")
        }
    };
    let metrics = async |State(monitor): State<Monitor>| ([(CONTENT_TYPE, OPEN_METRICS)], monitor.metrics());
    let routes = Router::new()
        // An API outage must not restart replicas, so this does not depend on the API server.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    listener.set_nonblocking(true)?;
    axum::serve(tokio::net::TcpListener::from_std(listener)?, routes.with_state(monitor)).await
}
