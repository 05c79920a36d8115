//! One manager works off the backlog on a fresh sandbox.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Endpoints, Namespace, Pod, Service, ServiceAccount};
use serde::Deserialize;
use serde_json::json;
use shoal_harness::{Cluster, deployment, name};
use shoal_sandbox::{Process, Sandbox};

use crate::Args;
use crate::common::{Watch, start_kcm};
use crate::writes::Writes;

const NAMESPACES: u32 = 10;
/// Longer than either manager holds a write back.
const QUIET: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manager {
    Kcm,
    Shoal,
}

/// What had been used at one moment.
pub struct Reading {
    pub writes: Writes,
    pub manager_cpu: f64,
    pub server_cpu: f64,
    pub rss_anon: u64,
}

pub struct Round {
    pub seconds: f64,
    /// When the clock stopped.
    pub done: Reading,
    /// When the manager had stopped writing.
    pub quiet: Reading,
    /// shoal's CPU seconds spent on decoding watch events, when it had stopped writing.
    pub decoding: f64,
}

pub async fn run(manager: Manager, args: &Args) -> Result<Round> {
    let cluster = Cluster::bare(Sandbox::builder().scheduler(false).nodes(10)).await?;
    create_backlog(&cluster, args).await?;
    let deployments = Watch::start(&cluster, "/apis/apps/v1/deployments").await?;
    let slices = Watch::start(&cluster, "/apis/discovery.k8s.io/v1/endpointslices").await?;
    let (writes_before, cpu_before) = (Writes::read(&cluster).await?, server_cpu(&cluster)?);

    let began = Instant::now();
    let (kcm, replicas) = match manager {
        Manager::Kcm => (Some(start_kcm(&cluster).await?), Vec::new()),
        Manager::Shoal => {
            let start = |index| cluster.start_replica(&format!("shoal-{index}"), &[]);
            (None, (0..args.replicas).map(start).collect::<Result<_>>()?)
        }
    };
    let processes: Vec<&Process> = kcm.iter().chain(replicas.iter().map(|replica| &***replica)).collect();
    let read = async || {
        let usage = processes.iter().map(|process| process.usage()).collect::<Result<Vec<_>, _>>()?;
        anyhow::Ok(Reading {
            manager_cpu: usage.iter().map(|usage| usage.cpu.as_secs_f64()).sum(),
            rss_anon: usage.iter().map(|usage| usage.rss_anon).sum(),
            server_cpu: server_cpu(&cluster)? - cpu_before,
            writes: Writes::read(&cluster).await?.since(&writes_before),
        })
    };
    let finished = tokio::select! {
        both = async { tokio::try_join!(all_available(deployments, args), all_listed(slices, args)) } => both?,
        (_, index, _) = futures::future::select_all(processes.iter().map(|it| Box::pin(it.wait()))) => {
            anyhow::bail!("the manager exited:\n{}", processes[index].log_tail(20));
        }
    };
    let seconds = (finished.0.max(finished.1) - began).as_secs_f64();
    let done = read().await?;

    let mut quiet = read().await?;
    for attempt in 0.. {
        ensure!(attempt < 50, "the manager never stops writing");
        tokio::time::sleep(QUIET).await;
        if std::mem::replace(&mut quiet, read().await?).writes == quiet.writes {
            break;
        }
    }
    let mut decoding = 0.0;
    for replica in &replicas {
        decoding += replica.metric("shoal_watch_decode_seconds_total").await?;
    }
    verify(&cluster, &quiet.writes, args).await?;
    Ok(Round { seconds, done, quiet, decoding })
}

fn server_cpu(cluster: &Cluster) -> Result<f64> {
    let api_server = cluster.api_server().context("the API server is stopped")?;
    Ok((api_server.usage()?.cpu + cluster.etcd().usage()?.cpu).as_secs_f64())
}

fn namespace(index: u32) -> String {
    format!("team-{}", index % NAMESPACES)
}

async fn create_backlog(cluster: &Cluster, args: &Args) -> Result<()> {
    for namespace in (0..NAMESPACES).map(namespace) {
        cluster.create::<Namespace>("", &json!({"metadata": {"name": namespace}})).await?;
        // Otherwise the first pods race the ServiceAccount controller, and back off.
        cluster.create::<ServiceAccount>(&namespace, &json!({"metadata": {"name": "default"}})).await?;
    }
    let creates = stream::iter(0..args.deployments).map(async |index| {
        let (namespace, name) = (namespace(index), format!("app-{index}"));
        let service =
            json!({"metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 80}]}});
        cluster.create::<Deployment>(&namespace, &deployment(&name, args.pods)).await?;
        cluster.create::<Service>(&namespace, &service).await.map(drop)
    });
    creates.buffer_unordered(8).try_collect().await
}

/// The little that the observer decodes of a Deployment or an EndpointSlice. Names are unique across namespaces.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Seen {
    metadata: Metadata,
    status: Status,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    labels: Labels,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(default, rename = "kubernetes.io/service-name")]
    service: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    available_replicas: u32,
}

#[derive(Deserialize)]
struct Endpoint {
    conditions: Conditions,
}

#[derive(Deserialize)]
struct Conditions {
    ready: Option<bool>,
}

/// When every Deployment had all its pods available.
async fn all_available(mut watch: Watch<Seen>, args: &Args) -> Result<Instant> {
    let mut available = HashSet::new();
    loop {
        let change =
            watch.next().await.with_context(|| format!("{} Deployments are available", available.len()))?;
        match change.object.status.available_replicas == args.pods {
            true => available.insert(change.object.metadata.name),
            false => available.remove(&change.object.metadata.name),
        };
        if available.len() == args.deployments as usize {
            return Ok(change.seen);
        }
    }
}

/// When every Service's slices listed all its pods as ready.
async fn all_listed(mut watch: Watch<Seen>, args: &Args) -> Result<Instant> {
    let (mut ready, mut complete) = (HashMap::<String, HashMap<String, usize>>::new(), HashSet::new());
    loop {
        let change =
            watch.next().await.with_context(|| format!("{} Services are complete", complete.len()))?;
        let Seen { metadata: Metadata { name, labels }, endpoints, .. } = change.object;
        let count = endpoints.iter().flatten().filter(|it| it.conditions.ready == Some(true)).count();
        let slices = ready.entry(labels.service.clone()).or_default();
        slices.insert(name, if change.kind == "DELETED" { 0 } else { count });
        match slices.values().sum::<usize>() == args.pods as usize {
            true => complete.insert(labels.service),
            false => complete.remove(&labels.service),
        };
        if complete.len() == args.deployments as usize {
            return Ok(change.seen);
        }
    }
}

/// Exactly the right pods were ever created, and each Deployment and Endpoints says so.
async fn verify(cluster: &Cluster, writes: &Writes, args: &Args) -> Result<()> {
    let (created, wanted) = (writes.count(|kind, ok| ok && kind == "POST pods"), args.total_pods());
    ensure!(created == wanted, "{created} pods were created, not {wanted}");
    let (mut running, mut listed) = (0, 0);
    for namespace in (0..NAMESPACES).map(namespace) {
        let pods = cluster.list::<Pod>(&namespace, "").await?;
        running += pods.iter().filter(|pod| pod["status"]["phase"] == "Running").count() as u64;
        for it in cluster.list::<Deployment>(&namespace, "").await? {
            let whole = ["replicas", "updatedReplicas", "availableReplicas"]
                .map(|field| it["status"][field] == args.pods);
            ensure!(whole == [true; 3], "{} ends with {}", name(&it), it["status"]);
        }
        for it in cluster.list::<Endpoints>(&namespace, "").await? {
            listed += it["subsets"][0]["addresses"].as_array().map_or(0, Vec::len) as u64;
        }
    }
    ensure!(
        running == wanted && listed == wanted,
        "of {wanted} pods, {running} run and Endpoints list {listed}"
    );
    Ok(())
}
