//! Single objects with very many dependents.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use serde_json::{Value, json};
use shoal_harness::{Cluster, daemon_set};
use shoal_sandbox::{Sandbox, SimulatedNode};

use crate::apps::{Apps, create_namespace, in_parallel};
use crate::managers::{Manager, RunningManager, wait_until_idle};
use crate::report::{Measurement, compare, measurement};
use crate::watch::Watch;

const NODES: usize = 1000;
const OBJECTS: usize = 10_000;
const SERVICE: Apps = Apps::tiny(1, 5000, 1);

pub async fn run(rounds: u32) -> Result<()> {
    compare("One large object", rounds, Manager::COMPARED, round).await
}

async fn round(manager: Manager) -> Result<Vec<Measurement>> {
    let cluster =
        &Cluster::bare(Sandbox::builder().scheduler(false).heartbeat(Duration::from_secs(30))).await?;
    SERVICE.create_namespaces(cluster).await?;
    create_namespace(cluster, "doomed").await?;
    let create = async |index| {
        cluster.create::<ConfigMap>("doomed", &json!({"metadata": {"name": format!("map-{index}")}})).await
    };
    in_parallel(0..OBJECTS, create).await?;
    let running = RunningManager::start(cluster, manager).await?;
    cluster.namespace("agents").await?;

    let mut measurements = Vec::new();
    let mut time = async |label: &str, work: std::pin::Pin<Box<dyn Future<Output = Result<()>> + '_>>| {
        wait_until_idle(cluster).await?;
        let (began, cpu) = (Instant::now(), running.cpu()?);
        running.during(work).await.context(label.to_owned())?;
        measurements.push(measurement(format!("{label}, s"), 1, began.elapsed().as_secs_f64()));
        measurements.push(measurement(format!("{label}, manager's CPU, s"), 1, running.cpu()? - cpu));
        anyhow::Ok(())
    };
    let deletion = async {
        let mut namespaces = Watch::<Value>::start(cluster, "/api/v1/namespaces").await?;
        cluster.delete::<Namespace>("", "doomed").await?;
        while namespaces.next().await?.kind != "DELETED" {}
        Ok(())
    };
    time(&format!("Deleting a namespace with {OBJECTS} objects"), Box::pin(deletion)).await?;
    let service = async {
        let progress = SERVICE.observe(cluster).await?;
        SERVICE.create(cluster).await.and(progress.finished().await).map(drop)
    };
    time(&format!("A Service with {} new pods", SERVICE.pods), Box::pin(service)).await?;

    let more =
        (cluster.nodes().names().len()..NODES).map(|index| SimulatedNode::new(format!("node-{index}")));
    in_parallel(more, async |node| Ok(cluster.nodes().add(node).await?)).await?;
    let daemons = async {
        let mut sets = Watch::<Value>::start(cluster, "/apis/apps/v1/daemonsets").await?;
        cluster.create::<DaemonSet>("agents", &daemon_set("agent")).await?;
        while sets.next().await?.object["status"]["numberAvailable"] != NODES {}
        Ok(())
    };
    time(&format!("A DaemonSet on {NODES} nodes"), Box::pin(daemons)).await?;
    Ok(measurements)
}
