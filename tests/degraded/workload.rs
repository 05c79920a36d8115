//! One workload, on the paths that the other suites never take on a small machine.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::json;
use shoal_harness::{Cluster, daemon_set, deployment, pod_template, shoal, stateful_set, until};
use shoal_sandbox::{AuditEvent, Signal};

use crate::setup::{REPLICAS, report_time, secs, working_canaries};

const NS: &str = "shop";
const DEPLOYMENTS: usize = 20;
const PODS_EACH: usize = 5;
/// The pods of the Deployments, and of one each of StatefulSet, Job and DaemonSet.
const PODS: usize = (DEPLOYMENTS + 2) * PODS_EACH + 3;

fn names() -> impl Iterator<Item = String> {
    (0..DEPLOYMENTS).map(|index| format!("web-{index}"))
}

async fn create(cluster: &Cluster) -> Result<()> {
    cluster.namespace(NS).await?;
    try_join_all(names().map(async |name| {
        let spec = json!({"selector": {"app": name}, "ports": [{"port": 80}]});
        cluster.create::<Service>(NS, &json!({"metadata": {"name": name}, "spec": spec})).await?;
        cluster.create::<Deployment>(NS, &deployment(&name, PODS_EACH as u32)).await
    }))
    .await?;
    cluster.create::<StatefulSet>(NS, &stateful_set("db", PODS_EACH as u32)).await?;
    cluster.create::<DaemonSet>(NS, &daemon_set("agent")).await?;
    let mut template = pod_template("batch");
    template["spec"]["restartPolicy"] = "Never".into();
    let spec = json!({"completions": PODS_EACH, "parallelism": 2, "template": template});
    cluster.create::<Job>(NS, &json!({"metadata": {"name": "batch"}, "spec": spec})).await.map(drop)
}

/// Waits until each Deployment has rolled out that generation, and its Service has exactly its pods.
async fn rolled_out(cluster: &Cluster, generation: u32) -> Result<()> {
    for name in names() {
        until(&format!("{name} to roll out"), async || {
            let status = cluster.get::<Deployment>(NS, &name).await?["status"].take();
            let is_whole =
                ["replicas", "updatedReplicas", "availableReplicas"].iter().all(|it| status[it] == PODS_EACH);
            ensure!(status["observedGeneration"] == generation && is_whole, "{status}");
            let slices =
                cluster.list::<EndpointSlice>(NS, &format!("kubernetes.io/service-name={name}")).await?;
            let endpoints = slices.iter().filter_map(|it| it["endpoints"].as_array()).flatten().count();
            ensure!(endpoints == PODS_EACH, "{endpoints} endpoints");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Creates workloads across a clean handover, rolls them out across a crash, and deletes their namespace.
async fn run(cluster: &Cluster, setting: &str, failpoints: &str) -> Result<()> {
    let start = |index: usize| {
        let mut command = shoal();
        command.env("SHOAL_FAILPOINTS", failpoints);
        cluster.start_replica_from(command, &format!("shoal-{index}"), &[])
    };
    let replicas: Vec<_> = (0..REPLICAS).map(start).collect::<Result<_>>()?;
    let (canaries, began) = (working_canaries(cluster).await?, Instant::now());

    create(cluster).await?;
    ensure!(replicas[0].stop(Signal::Term).await?.success());
    start(0)?;
    rolled_out(cluster, 1).await?;
    cluster.wait_for::<StatefulSet>(NS, "db", "/status/readyReplicas", PODS_EACH).await?;
    cluster.wait_for::<DaemonSet>(NS, "agent", "/status/numberReady", 3).await?;
    cluster.wait_for::<Job>(NS, "batch", "/status/succeeded", PODS_EACH).await?;
    // The audit log cannot count the creations: one whose sender has exited may be applied, and logged as failed.
    let pods = cluster.list::<Pod>(NS, "").await?.len();
    let is_pod_deletion =
        |it: &&AuditEvent| it.verb == "delete" && it.object.resource == "pods" && it.object.namespace == NS;
    let deleted = cluster.audit()?.iter().filter(is_pod_deletion).count();
    ensure!((pods, deleted) == (PODS, 0), "{pods} pods exist, and {deleted} were deleted");

    let change = json!({"spec": {"template": {"metadata": {"annotations": {"version": "2"}}}}});
    try_join_all(names().map(async |name| cluster.patch::<Deployment>(NS, &name, &change).await)).await?;
    replicas[1].stop(Signal::Kill).await?;
    rolled_out(cluster, 2).await?;
    let revisions = cluster.list::<ReplicaSet>(NS, "").await?.len();
    ensure!(revisions == 2 * DEPLOYMENTS, "{DEPLOYMENTS} Deployments have {revisions} revisions");

    cluster.delete::<Namespace>("", NS).await?;
    cluster.wait_gone::<Namespace>("", NS).await?;
    report_time(&format!("a workload with {setting}"), "shoal", &Ok(began.elapsed()));
    ensure!(cluster.replicas().len() == REPLICAS - 1, "a replica has exited");
    canaries.served_within(secs(10)).await.map(drop)
}

/// The sum of the API server's series of a metric whose lines contain `label`.
async fn api_server_metric(cluster: &Cluster, metric: &str, label: &str) -> Result<f64> {
    let text = cluster.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
    let series = text.lines().filter(|line| line.starts_with(metric) && line.contains(label));
    Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}

#[tokio::test]
async fn with_several_arbiters() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    run(&cluster, "8 arbiters", "many-arbiters").await?;
    let threads = std::fs::read_dir(format!("/proc/{}/task", cluster.replicas()[0].pid()))?;
    let names = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("comm")).ok());
    let arbiters = names.filter(|name| name.starts_with("actix-rt")).count();
    ensure!(arbiters >= 8, "a replica has {arbiters} arbiters");
    Ok(())
}

#[tokio::test]
async fn with_few_seats_in_priority_and_fairness() -> Result<()> {
    // The two limits add up to the seats of all priority levels. The controllers' level gets 2 of these 10.
    let sandbox = Cluster::sandbox().api_server_arg("--max-requests-inflight=7");
    let cluster = Cluster::bare(sandbox.api_server_arg("--max-mutating-requests-inflight=3")).await?;
    run(&cluster, "10 seats", "").await?;
    let queued = "apiserver_flowcontrol_request_wait_duration_seconds_sum";
    let seconds = api_server_metric(&cluster, queued, "priority_level=\"workload-high\"").await?;
    ensure!(seconds > 1.0, "the controllers' requests were queued for only {seconds} s in all");
    Ok(())
}

#[tokio::test]
async fn on_etcd_3_5() -> Result<()> {
    let program = std::env::var_os("SHOAL_ETCD_3_5").map(PathBuf::from).filter(|it| it.is_file()).context(
        "set SHOAL_ETCD_3_5 to the path of an etcd of version 3.5.13 or later; docs/testing.md says where to get one",
    )?;
    let cluster = Cluster::bare(Cluster::sandbox().etcd_program(std::path::absolute(program)?)).await?;
    run(&cluster, "etcd 3.5", "").await?;
    let reads = "apiserver_watch_cache_consistent_read_total";
    let from_cache = api_server_metric(&cluster, reads, "success=\"true\"").await?;
    ensure!(
        from_cache > 0.0,
        "the API server served no consistent list from its cache; is this etcd too old?"
    );
    Ok(())
}
