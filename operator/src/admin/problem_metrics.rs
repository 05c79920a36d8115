//! What `shoal status` finds, as metrics.
//!
//! A count goes through every cached object. So only the owner of the first partition counts, and only while someone
//! scrapes it. A scrape never waits: it gets the last count, and causes the next.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use shoal_shard::Partition;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::AdminService;
use crate::diagnosis::ProblemFilter;

const MIN_PAUSE: Duration = Duration::from_secs(5);
/// Counting takes at most one part in this many of a core's time.
const PAUSE_FACTOR: u32 = 50;

/// The series, and the signal that someone has read them.
pub struct ProblemMetrics {
    registry: Registry,
    problems: Gauge,
    stuck: Family<[(&'static str, String); 1], Gauge>,
    scraped: Notify,
}

impl Default for ProblemMetrics {
    fn default() -> Self {
        let (mut registry, problems, stuck) = (Registry::default(), Gauge::default(), Family::default());
        registry.register("shoal_problems", "Root causes that shoal status lists", problems.clone());
        registry.register("shoal_stuck_objects", "Objects that shoal status lists", stuck.clone());
        Self { registry, problems, stuck, scraped: Notify::new() }
    }
}

impl AdminService {
    /// All metrics of this replica, in the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        self.problem_metrics.scraped.notify_one();
        self.runtime.metrics_with(&self.problem_metrics.registry)
    }

    pub(super) async fn count_problems(&self) -> Infallible {
        let metrics = &self.problem_metrics;
        loop {
            metrics.scraped.notified().await;
            let began = Instant::now();
            let is_first = |it: &Partition| it.index() == 0;
            let counts = self.view().is_ok_and(|view| {
                view.members.iter().any(|it| self.peering.is_self(it) && it.partitions.iter().any(is_first))
            });
            let found =
                if counts { self.problems(ProblemFilter::default()).await } else { Ok(Default::default()) };
            // A count that fails must not end an alert.
            if let Ok((problems, _)) = found {
                metrics.problems.set(problems.len() as i64);
                metrics.stuck.clear();
                for key in BTreeSet::from_iter(problems.iter().flat_map(|problem| &problem.objects)) {
                    metrics.stuck.get_or_create(&[("kind", key.kind.to_string())]).inc();
                }
            }
            sleep(MIN_PAUSE.max(began.elapsed() * PAUSE_FACTOR)).await;
        }
    }
}
