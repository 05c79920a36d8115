//! A manager starts on a large cluster in which there is one thing to do.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::value_parser;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use serde::de::IgnoredAny;
use serde_json::json;
use shoal_harness::{name, replica_set};

use crate::apps::{Apps, in_parallel};
use crate::conditions::Conditions;
use crate::managers::{Link, RunningManager, Sides, server_cpu, wait_until_idle};
use crate::report::{compare, measurement};
use crate::watch::Watch;
use crate::writes::Writes;

/// By then a replica asks discovery only every half minute.
const WARM_UP: Duration = Duration::from_secs(12);
const REST: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many Deployments of 20 running pods
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..))]
    deployments: u32,
    #[command(flatten)]
    conditions: Conditions,
    #[command(flatten)]
    sides: Sides,
}

pub async fn run(args: Args, rounds: u32) -> Result<()> {
    let (cluster, apps) = &Apps::settled(args.deployments, args.conditions).await?;
    cluster.create::<ReplicaSet>("default", &replica_set("probe", 0)).await?;
    let mut replicas = 0;
    let changed_pods = cluster.list::<Pod>(&apps.namespace(0), "").await?;
    let title = format!("{} running {}", apps.total_pods(), args.conditions);
    compare(&title, rounds, &args.sides.managers(), async |manager| {
        replicas += 1;
        cluster.patch::<ReplicaSet>("default", "probe", &json!({"spec": {"replicas": replicas}})).await?;
        let mut pods = Watch::<IgnoredAny>::start(cluster, "/api/v1/namespaces/default/pods").await?;
        wait_until_idle(cluster).await?;
        let link = Link::new(cluster, Duration::ZERO).await?;
        let received = || link.proxy.bytes_received() as f64;
        let (began, server_before) = (Instant::now(), server_cpu(cluster)?);
        let running = RunningManager::start_over(cluster, manager, Some(&link)).await?;
        let first = running.during(pods.next()).await?.seen - began;
        cluster.wait_for::<ReplicaSet>("default", "probe", "/status/availableReplicas", replicas).await?;
        for replica in &running.replicas {
            replica.ready().await?;
        }
        wait_until_idle(cluster).await?;
        let (start_cpu, start_bytes) = (running.cpu()?, received());
        let server_start_cpu = server_cpu(cluster)? - server_before;

        tokio::time::sleep(WARM_UP).await;
        let (before, rested_cpu, rested_bytes) = (Writes::read(cluster).await?, running.cpu()?, received());
        tokio::time::sleep(REST).await;
        let (rest_cpu, rest_bytes) = (running.cpu()? - rested_cpu, received() - rested_bytes);
        let writes = Writes::read(cluster).await?.since(&before);
        writes.kinds().for_each(|kind| eprintln!("{manager:?} at rest: {kind}"));

        let touch = json!({"metadata": {"annotations": {"round": replicas.to_string()}}});
        let (before_events, touched, namespace) = (received(), Instant::now(), apps.namespace(0));
        in_parallel(&changed_pods, async |pod| cluster.patch::<Pod>(&namespace, name(pod), &touch).await)
            .await?;
        wait_until_idle(cluster).await?;
        let unrelated = rest_bytes * touched.elapsed().div_duration_f64(REST);
        let event_bytes = (received() - before_events - unrelated) / changed_pods.len() as f64;
        let measurements = vec![
            measurement("Start to first reconcile, s", 2, first.as_secs_f64()),
            measurement("CPU until settled, s", 2, start_cpu),
            measurement("API server's and etcd's CPU until settled, s", 2, server_start_cpu),
            measurement("Read until settled, MB", 1, start_bytes / 1e6),
            measurement("Read for each pod event, KB", 2, event_bytes / 1e3),
            measurement("Read at rest, KB a second", 1, rest_bytes / 1e3 / REST.as_secs_f64()),
            measurement("CPU at rest, thousandths of a core", 0, rest_cpu * 1e3 / REST.as_secs_f64()),
            measurement("Memory, MiB", 0, running.memory()?),
            measurement(format!("Writes other than Leases in {REST:?}"), 0, writes.count(|_, _| true) as f64),
        ];
        running.stop().await.map(|()| measurements)
    })
    .await
}
