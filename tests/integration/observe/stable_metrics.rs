//! The metrics that Kubernetes declares stable, compared with a stock KCM's after the same work.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::tz::Offset;
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::json;
use shoal_harness::{Cluster, until};
use shoal_sandbox::free_port;

use crate::admin::{anonymous, get};
use crate::batch::{back_date, cron_job, daily, hours_before, job, reaches};
use crate::nodes::{silent_node, wait_for_taint};

const NS: &str = "default";
const FLAGS: [&str; 3] =
    ["--node-eviction-rate=5", "--node-monitor-grace-period=10m", "--node-monitor-period=1s"];
/// The series whose values follow from the work alone, and not from its timing.
const OUTCOMES: [&str; 4] = [
    "cronjob_controller_job_creation_skew_duration_seconds_count",
    "job_controller_job_pods_finished_total",
    "job_controller_jobs_finished_total",
    "node_collector_evictions_total",
];

/// One line of a scrape.
struct Sample<'a> {
    name: &'a str,
    labels: BTreeMap<&'a str, &'a str>,
    value: f64,
}

#[tokio::test]
async fn kcms_stable_metrics_have_the_same_shape_and_count_the_same() -> Result<()> {
    let (stock, ours) =
        tokio::try_join!(Cluster::bare(Cluster::sandbox()), Cluster::bare(Cluster::sandbox()))?;
    let port = free_port()?;
    let secure = format!("--secure-port={}", port.addr().port());
    let open = ["--bind-address=127.0.0.1", &secure, "--authorization-always-allow-paths=/healthz,/metrics*"];
    let _kcm = stock.start_kcm(&[&FLAGS[..], &open].concat()).await?;
    ours.start_ring(2, &FLAGS).await?;
    tokio::try_join!(work(&stock), work(&ours))?;

    until("the metrics to agree", async || {
        let (mut expected, mut found) = (String::new(), String::new());
        for path in ["/healthz", "/metrics", "/metrics/slis"] {
            expected += &get(anonymous(), &format!("https://{port}{path}"), &[]).await?.1;
            expected.push('\n');
            for replica in ours.replicas() {
                found += &replica.http(path).await?.1;
            }
        }
        let stable = expected.lines().filter(|line| line.contains(" [STABLE] "));
        let stable = BTreeSet::from_iter(stable.filter_map(|line| line.split(' ').nth(2)));
        ensure!(stable.len() >= 8, "KCM has only {stable:?}");
        let (expected, found) = (samples(&expected), samples(&found));
        for family in stable {
            let [expected, found] = [&expected, &found].map(|it| shape(it, family));
            ensure!(expected == found, "{family}: KCM has {expected:?}, and shoal {found:?}");
        }
        for name in OUTCOMES {
            let [expected, found] = [&expected, &found].map(|it| totals(it, name));
            ensure!(
                !expected.is_empty() && expected == found,
                "{name}: KCM has {expected:?}, and shoal {found:?}"
            );
        }
        let [expected, found] = [&expected, &found].map(|it| totals(it, "job_controller_job_syncs_total"));
        let is_timing = |labels: &&String| labels.contains("error");
        ensure!(!found.is_empty(), "shoal counts no sync");
        for labels in found.keys().filter(|it| !is_timing(it)) {
            expected.get(labels).with_context(|| format!("KCM has no sync with {labels}"))?;
        }
        Ok(())
    })
    .await
}

/// Jobs that complete and fail, a CronJob's start, and a node's failure.
async fn work(cluster: &Cluster) -> Result<()> {
    cluster.wait_for::<ServiceAccount>(NS, "default", "/metadata/name", "default").await?;
    let indexed = json!({"completions": 3, "parallelism": 3, "completionMode": "Indexed"});
    cluster.create::<Job>(NS, &job("indexed", indexed, &[])).await?;
    cluster.create::<Job>(NS, &job("plain", json!({"completions": 2}), &[])).await?;
    cluster.create::<Job>(NS, &job("broken", json!({"backoffLimit": 0}), &[("exit-code", "1")])).await?;
    let start = hours_before(Timestamp::now(), 1);
    cluster
        .create::<CronJob>(NS, &cron_job("daily", json!({"schedule": daily(start, Offset::UTC)}), &[]))
        .await?;
    back_date(cluster, NS, "daily", hours_before(start, 1)).await?;
    silent_node(cluster, "failed", "east", "False").await?;

    reaches(cluster, NS, "broken", "Failed", "BackoffLimitExceeded").await?;
    cluster.wait_for::<Job>(NS, "indexed", "/status/succeeded", 3).await?;
    cluster.wait_for::<Job>(NS, "plain", "/status/succeeded", 2).await?;
    cluster.wait_for_event(NS, "daily", "SawCompletedJob").await?;
    wait_for_taint(cluster, "failed", "node.kubernetes.io/not-ready", "NoExecute").await.map(drop)
}

fn samples(text: &str) -> Vec<Sample<'_>> {
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    Vec::from_iter(lines.filter_map(|line| {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
        let labels = labels.split(',').filter_map(|pair| pair.split_once('='));
        let labels = labels.map(|(name, value)| (name, value.trim_matches('"'))).collect();
        Some(Sample { name, labels, value: value.parse().ok()? })
    }))
}

/// What a query relies on: the names of a family's series and of their labels, and the bounds of its buckets.
fn shape(samples: &[Sample], family: &str) -> BTreeSet<String> {
    let is_member =
        |it: &&Sample| matches!(it.name.strip_prefix(family), Some("" | "_bucket" | "_sum" | "_count"));
    let describe = |it: &Sample| {
        let bound = it.labels.get("le").and_then(|bound| bound.parse::<f64>().ok());
        format!("{} {:?} {bound:?}", it.name, it.labels.keys())
    };
    samples.iter().filter(is_member).map(describe).collect()
}

/// The series above zero by their labels, summed over the replicas.
fn totals(samples: &[Sample], name: &str) -> BTreeMap<String, f64> {
    let mut totals = BTreeMap::new();
    for sample in samples.iter().filter(|it| it.name == name && it.value > 0.0) {
        *totals.entry(format!("{:?}", sample.labels)).or_default() += sample.value;
    }
    totals
}
