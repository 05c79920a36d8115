//! The runtime's Prometheus metrics, under the names that existing dashboards use where there are such.

mod process;

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use http::{Method, StatusCode};
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use rustix::time::{ClockId, clock_gettime};

type Labeled<const N: usize, M> = Family<[(&'static str, String); N], M>;

pub(crate) struct Metrics {
    registry: Registry,
    requests: Labeled<3, Counter>,
    request_time: Labeled<2, Histogram>,
    reconciles: Labeled<2, Counter>,
    reconcile_errors: Labeled<1, Counter>,
    reconcile_time: Labeled<1, Histogram>,
    depth: Labeled<1, Gauge>,
    adds: Labeled<1, Counter>,
    retries: Labeled<1, Counter>,
    queue_time: Labeled<1, Histogram>,
    work_time: Labeled<1, Histogram>,
    queued: Labeled<1, Gauge>,
    failing: Labeled<1, Gauge>,
    actors: Labeled<1, Gauge>,
    decode_time: Counter<f64, AtomicU64>,
    handovers: Labeled<1, Counter>,
    pub cached: Labeled<1, Gauge>,
    pub cache_lag: Labeled<1, Gauge<f64, AtomicU64>>,
    pub controller_waiting: Labeled<2, Gauge>,
    pub flag_differs: Labeled<2, Gauge>,
    pub standby: Labeled<1, Gauge>,
    pub undecodable: Counter,
    pub dropped_events: Counter,
    shadow_writes: Counter,
    pub partitions: Gauge,
    pub members: Gauge,
    pub ready: Gauge,
    pub gate_open: Gauge,
    pub gate_refusals: Counter,
    barrier_time: Histogram,
    pub leading: Labeled<1, Gauge>,
    pub waiting_for_kcm: Gauge,
    pub unserved: Gauge,
    pub kubernetes: Labeled<2, Gauge>,
    pub kubernetes_unknown: Gauge,
}

/// One controller's series. Where KCM and controller-runtime name a figure differently, it has both.
pub(crate) struct ControllerMetrics {
    pub successes: Counter,
    pub errors: [Counter; 2],
    pub time: [Histogram; 2],
    pub queued: [Gauge; 2],
    pub adds: Counter,
    pub retries: Counter,
    pub queue_time: Histogram,
    pub failing: Gauge,
    pub actors: Gauge,
    // These two are shared by all controllers.
    pub barrier_time: Histogram,
    pub shadow_writes: Counter,
}

/// What became of partitions.
#[derive(Clone, Copy)]
pub(crate) enum HandoverKind {
    Acquired,
    Released,
    Lost,
}

impl HandoverKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Acquired => "acquired",
            Self::Released => "released",
            Self::Lost => "lost",
        }
    }
}

fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 9))
}

struct RegistryBuilder(Registry);

impl RegistryBuilder {
    fn with<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.0.register(name, help, metric.clone());
        metric
    }

    fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        self.with(name, help, M::default())
    }

    fn times<const N: usize>(&mut self, name: &str, help: &str) -> Labeled<N, Histogram> {
        self.with(name, help, Labeled::new_with_constructor(seconds))
    }
}

impl Metrics {
    pub fn new() -> Self {
        let mut b = RegistryBuilder(Registry::default());
        b.0.register_collector(Box::new(process::ProcessCollector::default()));
        let version: Labeled<1, Gauge> = b.add("shoal_build_info", "The version of shoal");
        version.get_or_create(&[("version", env!("CARGO_PKG_VERSION").into())]).set(1);
        let metrics = Self {
            requests: b.add("rest_client_requests", "API requests, apart from the ring's"),
            request_time: b.times("rest_client_request_duration_seconds", "Time until an answer begins"),
            reconciles: b.add("controller_runtime_reconcile", "Reconciles by result"),
            reconcile_errors: b.add("controller_runtime_reconcile_errors", "Reconciles that failed"),
            reconcile_time: b.times("controller_runtime_reconcile_time_seconds", "Length of reconciles"),
            depth: b.add("workqueue_depth", "Keys that wait for a worker"),
            adds: b.add("workqueue_adds", "Keys that were queued"),
            retries: b.add("workqueue_retries", "Keys that were set to run again after a failure"),
            queue_time: b.times("workqueue_queue_duration_seconds", "Time from a trigger to its reconcile"),
            work_time: b.times("workqueue_work_duration_seconds", "Length of reconciles"),
            queued: b.add("shoal_keys_queued", "Keys that wait for a worker"),
            failing: b.add("shoal_keys_failing", "Keys whose reconciles fail or hang"),
            actors: b.add("shoal_key_actors", "Keys that have an actor"),
            decode_time: b.add("shoal_watch_decode_seconds", "CPU time spent filling caches"),
            handovers: b.add("shoal_partition_handovers", "Partitions that came or went"),
            cached: b.add("shoal_cache_objects", "Objects in each cache"),
            cache_lag: b.add("shoal_cache_lag_seconds", "How far each cache is behind the API server"),
            controller_waiting: b.add("shoal_controller_waiting", "Controllers that wait for a cache"),
            flag_differs: b.add("shoal_flag_differs", "Flags on which this replica disagrees with others"),
            standby: b.add("shoal_standby", "Why this replica takes no partitions"),
            undecodable: b.add("shoal_cache_undecodable", "Objects skipped as undecodable"),
            dropped_events: b.add("shoal_events_dropped", "Events that were never stored"),
            shadow_writes: b.add("shoal_shadow_writes", "Writes that a shadow replica would have made"),
            partitions: b.add("shoal_partitions_owned", "Partitions that this replica holds"),
            members: b.add("shoal_ring_members", "Members of the ring, as this replica sees it"),
            ready: b.add("shoal_ready", "Whether this replica could work"),
            gate_open: b.add("shoal_gate_open", "Whether this replica may write"),
            gate_refusals: b.add("shoal_gate_refusals", "Requests stopped because their key had moved"),
            barrier_time: b.with(
                "shoal_barrier_wait_seconds",
                "Waits for caches after a handover",
                seconds(),
            ),
            leading: b.add("leader_election_master_status", "Whether this replica acts"),
            waiting_for_kcm: b.add("shoal_waiting_for_kcm", "Whether another holds KCM's Lease"),
            unserved: b.add("shoal_controllers_unserved", "Default controllers that nobody runs"),
            kubernetes: b.add("shoal_kubernetes_info", "The oldest API server's version"),
            kubernetes_unknown: b.add("shoal_kubernetes_unknown", "Whether that is newer than shoal knows"),
            registry: b.0,
        };
        for handover in [HandoverKind::Acquired, HandoverKind::Released, HandoverKind::Lost] {
            metrics.count_handover(handover, 0);
        }
        metrics
    }

    /// `queue` is the name that KCM gives the controller's work queue.
    pub fn controller(&self, name: &str, queue: &str) -> ControllerMetrics {
        let (label, queue) = (&[("controller", name.to_owned())], &[("name", queue.to_owned())]);
        let result = |result: &str| {
            self.reconciles.get_or_create_owned(&[label[0].clone(), ("result", result.into())])
        };
        ControllerMetrics {
            successes: result("success"),
            errors: [result("error"), self.reconcile_errors.get_or_create_owned(label)],
            time: [self.reconcile_time.get_or_create_owned(label), self.work_time.get_or_create_owned(queue)],
            queued: [self.queued.get_or_create_owned(label), self.depth.get_or_create_owned(queue)],
            adds: self.adds.get_or_create_owned(queue),
            retries: self.retries.get_or_create_owned(queue),
            queue_time: self.queue_time.get_or_create_owned(queue),
            failing: self.failing.get_or_create_owned(label),
            actors: self.actors.get_or_create_owned(label),
            barrier_time: self.barrier_time.clone(),
            shadow_writes: self.shadow_writes.clone(),
        }
    }

    pub fn count_handover(&self, handover: HandoverKind, partitions: usize) {
        self.handovers.get_or_create(&[("event", handover.name().into())]).inc_by(partitions as u64);
    }

    /// Makes the usual series of a server exist at zero, so that a rate sees their first step.
    pub fn expect_requests(&self, host: &str) {
        for method in [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE] {
            let success = if method == Method::POST { "201" } else { "200" };
            for code in [success, "409", "429", "500", "<error>"] {
                self.request_series(host, &method, code);
            }
        }
    }

    pub fn count_request(&self, host: &str, method: &Method, status: Option<StatusCode>, took: Duration) {
        let (count, time) =
            self.request_series(host, method, status.as_ref().map_or("<error>", |it| it.as_str()));
        count.inc();
        time.observe(took.as_secs_f64());
    }

    fn request_series(&self, host: &str, method: &Method, code: &str) -> (Counter, Histogram) {
        let label = |name, value: &str| (name, value.to_owned());
        let (host, method) = (label("host", host), method.as_str());
        (
            self.requests.get_or_create_owned(&[label("code", code), host.clone(), label("method", method)]),
            self.request_time.get_or_create_owned(&[host, label("verb", method)]),
        )
    }

    /// These metrics, and the controllers' own.
    pub fn render<'a>(&'a self, others: impl Iterator<Item = &'a Registry>) -> String {
        let mut text = String::new();
        // Writing to a `String` cannot fail.
        for registry in std::iter::once(&self.registry).chain(others) {
            let _ = encode_registry(&mut text, registry);
        }
        let _ = encode_eof(&mut text);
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
