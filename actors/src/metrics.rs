//! The runtime's Prometheus metrics.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use http::{Method, StatusCode};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use rustix::time::{ClockId, clock_gettime};

type By<const N: usize, M> = Family<[(&'static str, String); N], M>;

pub(crate) struct Metrics {
    registry: Registry,
    requests: By<3, Counter>,
    reconciles: By<2, Counter>,
    reconcile_time: By<1, Histogram>,
    queued: By<1, Gauge>,
    decode_time: Counter<f64, AtomicU64>,
    pub cached: By<1, Gauge>,
    pub undecodable: Counter,
    pub dropped_events: Counter,
    pub partitions: Gauge,
    pub gate_open: Gauge,
}

/// One controller's series.
pub(crate) struct ControllerMetrics {
    pub successes: Counter,
    pub errors: Counter,
    pub time: Histogram,
    pub queued: Gauge,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::default();
        let r = &mut registry;
        let seconds = By::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9)));
        Self {
            requests: add(r, "rest_client_requests", "API requests, apart from the ring's", By::default()),
            reconciles: add(r, "controller_runtime_reconcile", "Reconciles by result", By::default()),
            reconcile_time: add(
                r,
                "controller_runtime_reconcile_time_seconds",
                "Length of reconciles",
                seconds,
            ),
            queued: add(r, "shoal_keys_queued", "Keys that wait for a worker", By::default()),
            decode_time: add(
                r,
                "shoal_watch_decode_seconds",
                "CPU time spent filling caches",
                Counter::default(),
            ),
            cached: add(r, "shoal_cache_objects", "Objects in each cache", By::default()),
            undecodable: add(
                r,
                "shoal_cache_undecodable",
                "Objects skipped as undecodable",
                Counter::default(),
            ),
            dropped_events: add(
                r,
                "shoal_events_dropped",
                "Events that were never stored",
                Counter::default(),
            ),
            partitions: add(
                r,
                "shoal_partitions_owned",
                "Partitions that this replica holds",
                Gauge::default(),
            ),
            gate_open: add(r, "shoal_gate_open", "Whether this replica may write", Gauge::default()),
            registry,
        }
    }

    pub fn controller(&self, name: &str) -> ControllerMetrics {
        let label = || ("controller", name.to_owned());
        let result =
            |result: &str| self.reconciles.get_or_create_owned(&[label(), ("result", result.to_owned())]);
        ControllerMetrics {
            successes: result("success"),
            errors: result("error"),
            time: self.reconcile_time.get_or_create_owned(&[label()]),
            queued: self.queued.get_or_create_owned(&[label()]),
        }
    }

    pub fn count_request(&self, host: &str, method: &Method, status: Option<StatusCode>) {
        let code = status.as_ref().map_or("<error>", StatusCode::as_str);
        let labels = [("code", code), ("host", host), ("method", method.as_str())];
        self.requests.get_or_create(&labels.map(|(name, value)| (name, value.to_owned()))).inc();
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a `String` cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}

/// Counts this thread's CPU time as decoding, until it is dropped. Never hold it across an `await`.
pub(crate) struct DecodeTimer<'a> {
    metrics: &'a Metrics,
    began: Duration,
}

impl<'a> DecodeTimer<'a> {
    pub fn start(metrics: &'a Metrics) -> Self {
        Self { metrics, began: thread_time() }
    }
}

impl Drop for DecodeTimer<'_> {
    fn drop(&mut self) {
        self.metrics.decode_time.inc_by(thread_time().saturating_sub(self.began).as_secs_f64());
    }
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
