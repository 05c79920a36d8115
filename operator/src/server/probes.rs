//! `/healthz`, `/readyz`, `/metrics` and `/metrics/slis`.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shoal_actors::RuntimeHandle;

use crate::server;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// One probe. Its `path` is also the `type` label of its metrics.
#[derive(Clone, Copy)]
struct Probe {
    path: &'static str,
    name: &'static str,
    check: fn(&RuntimeHandle) -> Result<(), String>,
}

const PROBES: [Probe; 3] = [
    Probe { path: "healthz", name: "controllers", check: RuntimeHandle::liveness },
    Probe { path: "livez", name: "controllers", check: RuntimeHandle::liveness },
    Probe { path: "readyz", name: "replica", check: RuntimeHandle::readiness },
];

/// Answers the probes, and keeps the health metrics that every Kubernetes component has.
struct Health {
    runtime: RuntimeHandle,
    registry: Registry,
    is_passing: Family<[(&'static str, &'static str); 2], Gauge>,
    results: Family<[(&'static str, &'static str); 3], Counter>,
}

pub async fn serve(listener: std::net::TcpListener, routes: Router) -> std::io::Result<Infallible> {
    server::accept(listener, |socket, permit| server::http(socket, permit, routes.clone(), ())).await
}

/// `metrics` renders what `/metrics` serves.
pub fn routes(
    runtime: RuntimeHandle,
    metrics: impl Fn() -> String + Clone + Send + Sync + 'static,
) -> Router {
    let open_metrics = [(CONTENT_TYPE, OPEN_METRICS)];
    let of_probes = open_metrics.clone();
    let mut routes = Router::new().route("/metrics", get(async move || (open_metrics, metrics()))).route(
        "/metrics/slis",
        get(async move |State(health): State<Arc<Health>>| (of_probes, health.metrics())),
    );
    for probe in PROBES {
        let answer = async move |State(health): State<Arc<Health>>| health.answer(probe);
        routes = routes.route(&format!("/{}", probe.path), get(answer));
    }
    routes.with_state(Arc::new(Health::new(runtime)))
}

impl Health {
    fn new(runtime: RuntimeHandle) -> Self {
        let (mut registry, is_passing, results) = (Registry::default(), Family::default(), Family::default());
        registry.register("kubernetes_healthcheck", "Whether a probe would pass now", is_passing.clone());
        registry.register("kubernetes_healthchecks", "Probes that were answered", results.clone());
        let health = Self { runtime, registry, is_passing, results };
        for probe in PROBES {
            for has_passed in [true, false] {
                health.results_of(probe, has_passed);
            }
        }
        health
    }

    fn results_of(&self, probe: Probe, has_passed: bool) -> Counter {
        let status = if has_passed { "success" } else { "error" };
        self.results.get_or_create_owned(&[("name", probe.name), ("status", status), ("type", probe.path)])
    }

    fn answer(&self, probe: Probe) -> (StatusCode, String) {
        let result = (probe.check)(&self.runtime);
        self.results_of(probe, result.is_ok()).inc();
        match result {
            Ok(()) => (StatusCode::OK, "ok\n".into()),
            Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        }
    }

    fn metrics(&self) -> String {
        for Probe { path, name, check } in PROBES {
            let is_passing = check(&self.runtime).is_ok();
            self.is_passing.get_or_create(&[("name", name), ("type", path)]).set(is_passing.into());
        }
        let mut text = String::new();
        // Writing to a `String` cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
