//! Whether a ring's memory stays level while Jobs, namespaces and CRDs come and go, each under a new name.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use futures::future::try_join_all;
use http::Method;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Service};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::json;
use shoal_harness::{Cluster, deployment, name, until};

use crate::conditions::Conditions;
use crate::managers::{Manager, RunningManager};

const REPLICAS: u32 = 3;
const JOBS: u32 = 10;
const SAMPLES: u32 = 6;
/// How much more memory the last third of the run may end with than it began with.
const MAX_GROWTH: f64 = 1.05;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How long the churn lasts
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u64).range(1..=10_000))]
    minutes: u64,
}

pub async fn run(args: Args) -> Result<()> {
    let cluster = &Conditions::PLAIN.start_cluster().await?;
    let running = RunningManager::start(cluster, Manager::Shoal(REPLICAS)).await?;
    let (began, mut cycles, mut memory) = (Instant::now(), 0, Vec::new());
    println!(
        "| Minutes | Namespaces and CRDs | Jobs | Memory of {REPLICAS} replicas, MiB |\n| --- | --- | --- | --- |"
    );
    for elapsed in (1..=SAMPLES).map(|sample| Duration::from_mins(args.minutes) * sample / SAMPLES) {
        while began.elapsed() < elapsed {
            running.during(try_join_all([cycle(cluster, cycles), cycle(cluster, cycles + 1)])).await?;
            cycles += 2;
        }
        let used = running.memory()?;
        println!("| {:.0} | {cycles} | {} | {used:.1} |", elapsed.as_secs_f64() / 60.0, cycles * JOBS);
        memory.push(used);
    }
    let (earlier, last) = (memory[memory.len() * 2 / 3 - 1], running.memory()?);
    ensure!(last <= earlier * MAX_GROWTH, "memory still grew, from {earlier:.1} to {last:.1} MiB");
    Ok(())
}

/// Fills a new namespace, waits for the controllers' work in it, and deletes it and its CRD.
async fn cycle(cluster: &Cluster, number: u32) -> Result<()> {
    let (namespace, group) = (&format!("churn-{number}"), format!("churn-{number}.example"));
    cluster.namespace(namespace).await?;
    let crd = cluster.define_things(&group).await?;
    let app = format!("app-{number}");
    cluster.create::<Deployment>(namespace, &deployment(&app, 3)).await?;
    let spec = json!({"selector": {"app": app}, "ports": [{"port": 80}]});
    let service =
        cluster.create::<Service>(namespace, &json!({"metadata": {"name": app}, "spec": spec})).await?;
    let owner =
        json!({"apiVersion": "v1", "kind": "Service", "name": app, "uid": service["metadata"]["uid"]});
    let thing = json!({
        "apiVersion": format!("{group}/v1"), "kind": "Thing", "metadata": {"name": app, "ownerReferences": [owner]},
    });
    let things = format!("/apis/{group}/v1/namespaces/{namespace}/things");
    until("the CRD to be served", async || cluster.request(Method::POST, &things, Some(&thing)).await)
        .await?;

    try_join_all((0..JOBS).map(async |index| {
        let job = format!("job-{number}-{index}");
        let mut template = shoal_harness::pod_template(&job);
        template["spec"]["restartPolicy"] = "Never".into();
        let spec =
            json!({"completions": 2, "parallelism": 2, "ttlSecondsAfterFinished": 0, "template": template});
        cluster.create::<Job>(namespace, &json!({"metadata": {"name": job}, "spec": spec})).await?;
        cluster.wait_gone::<Job>(namespace, &job).await
    }))
    .await?;
    cluster.wait_for::<Deployment>(namespace, &app, "/status/availableReplicas", 3).await?;
    cluster.delete::<Namespace>("", namespace).await?;
    cluster.wait_gone::<Namespace>("", namespace).await?;
    cluster.delete::<Crd>("", name(&crd)).await
}
