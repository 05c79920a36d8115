//! The time from a Deployment's scale-up to its new pod.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment};

use crate::apps::{Apps, create_namespace};
use crate::managers::{Manager, RunningManager, wait_until_idle};
use crate::report::{Measurement, compare, measurement, quantile};
use crate::watch::Watch;

const PROBES: usize = 100;
/// Scale-ups go at this pace whatever the answers, so a stall is sampled as often as its length deserves.
const PACE: Duration = Duration::from_millis(100);
const BACKLOG: Apps = Apps::tiny(300, 10, 1);

pub async fn run(rounds: u32) -> Result<()> {
    compare("From a scale-up to its pod, ms", rounds, Manager::COMPARED, round).await
}

async fn round(manager: Manager) -> Result<Vec<Measurement>> {
    let cluster = &BACKLOG.conditions.start_cluster().await?;
    create_namespace(cluster, "quiet").await?;
    BACKLOG.create_namespaces(cluster).await?;
    let running = RunningManager::start(cluster, manager).await?;
    for index in 0..PROBES {
        cluster.create::<Deployment>("quiet", &deployment(&format!("probe-{index}"), 0)).await?;
    }
    let last = format!("probe-{}", PROBES - 1);
    cluster.wait_for::<Deployment>("quiet", &last, "/status/observedGeneration", 1).await?;
    wait_until_idle(cluster).await?;

    let mut prober = LatencyProbe {
        cluster,
        pods: Watch::start(cluster, "/api/v1/namespaces/quiet/pods").await?,
        sent: 0,
    };
    let mut quiet = running.during(prober.probe(tokio::time::sleep(PACE * 150).map(Ok))).await?;
    let progress = BACKLOG.observe(cluster).await?;
    let backlog = async { BACKLOG.create(cluster).await.and(progress.finished().await).map(drop) };
    let mut busy = running.during(prober.probe(backlog)).await?;
    Ok(vec![
        measurement("Quiet cluster, median", 0, quantile(&mut quiet, 0.5)),
        measurement("Quiet cluster, p99", 0, quantile(&mut quiet, 0.99)),
        measurement("Beside a backlog, median", 0, quantile(&mut busy, 0.5)),
        measurement("Beside a backlog, p99", 0, quantile(&mut busy, 0.99)),
    ])
}

struct LatencyProbe<'a> {
    cluster: &'a Cluster,
    pods: Watch<Value>,
    sent: usize,
}

impl LatencyProbe<'_> {
    /// Scales the probes up in turn until `end`, and returns how long each took.
    async fn probe(&mut self, end: impl Future<Output = Result<()>>) -> Result<Vec<f64>> {
        let (mut end, mut ticks, mut patches) =
            (pin!(end), tokio::time::interval(PACE), FuturesUnordered::new());
        let (mut waiting, mut samples) = (HashMap::<String, VecDeque<Instant>>::new(), Vec::new());
        let (cluster, mut ended) = (self.cluster, false);
        while !ended || waiting.values().any(|times| !times.is_empty()) {
            tokio::select! {
                outcome = &mut end, if !ended => ended = outcome.map(|()| true)?,
                _ = ticks.tick(), if !ended => {
                    let name = format!("probe-{}", self.sent % PROBES);
                    let patch = json!({"spec": {"replicas": self.sent / PROBES + 1}});
                    self.sent += 1;
                    waiting.entry(name.clone()).or_default().push_back(Instant::now());
                    patches.push(async move { cluster.patch::<Deployment>("quiet", &name, &patch).await });
                }
                Some(patched) = patches.next() => drop(patched?),
                change = self.pods.next() => {
                    let change = change?;
                    if change.kind == "ADDED" {
                        let app = change.object["metadata"]["labels"]["app"].as_str().unwrap_or_default();
                        let sent = waiting.get_mut(app).and_then(VecDeque::pop_front).context("a pod too many")?;
                        samples.push((change.seen - sent).as_secs_f64() * 1000.0);
                    }
                }
            }
        }
        Ok(samples)
    }
}
