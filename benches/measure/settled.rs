//! A manager starts on a large cluster in which there is one thing to do.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::value_parser;
use k8s_openapi::api::apps::v1::ReplicaSet;
use serde::de::IgnoredAny;
use serde_json::json;
use shoal_harness::replica_set;

use crate::apps::Apps;
use crate::managers::{Manager, RunningManager, wait_until_idle};
use crate::report::{compare, measurement};
use crate::watch::Watch;
use crate::writes::Writes;

const REST: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many Deployments of 20 running pods
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..))]
    deployments: u32,
}

pub async fn run(args: Args, rounds: u32) -> Result<()> {
    let (cluster, apps) = &Apps::settled(args.deployments).await?;
    cluster.create::<ReplicaSet>("default", &replica_set("probe", 0)).await?;
    let mut replicas = 0;
    compare(&format!("{} running pods", apps.total_pods()), rounds, Manager::COMPARED, async |manager| {
        replicas += 1;
        cluster.patch::<ReplicaSet>("default", "probe", &json!({"spec": {"replicas": replicas}})).await?;
        let mut pods = Watch::<IgnoredAny>::start(cluster, "/api/v1/namespaces/default/pods").await?;
        wait_until_idle(cluster).await?;
        let began = Instant::now();
        let running = RunningManager::start(cluster, manager, 1).await?;
        let first = running.during(pods.next()).await?.seen - began;
        cluster.wait_for::<ReplicaSet>("default", "probe", "/status/availableReplicas", replicas).await?;
        wait_until_idle(cluster).await?;
        let (start_cpu, before) = (running.cpu()?, Writes::read(cluster).await?);
        tokio::time::sleep(REST).await;
        let writes = Writes::read(cluster).await?.since(&before);
        writes.kinds().for_each(|kind| eprintln!("{manager:?} at rest: {kind}"));
        let measurements = vec![
            measurement("Start to first reconcile, s", 2, first.as_secs_f64()),
            measurement("CPU until settled, s", 2, start_cpu),
            measurement("Memory, MiB", 0, running.memory()?),
            measurement(format!("Writes other than Leases in {REST:?}"), 0, writes.count(|_, _| true) as f64),
        ];
        running.stop().await.map(|()| measurements)
    })
    .await
}
