//! How long keys go unserved after a manager is stopped or killed: three shoal replicas, and two stock KCMs.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use futures::FutureExt;
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::ReplicaSet;
use serde::Deserialize;
use serde_json::json;
use shoal_harness::{Cluster, replica_set, until};
use shoal_sandbox::{Process, Signal};

use crate::apps::Apps;
use crate::conditions::Conditions;
use crate::managers::{Manager, start_kcm, wait_until_idle};
use crate::report::{Measurement, measurement, print};
use crate::watch::{Watch, WatchEvent};

const NAMESPACE: &str = "default";
const SIGNALS: [(&str, Signal); 2] = [("SIGTERM", Signal::Term), ("SIGKILL", Signal::Kill)];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many ReplicaSets
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    replica_sets: u32,
    /// Idle Deployments of 20 pods beside them
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..))]
    deployments: u32,
}

pub async fn run(args: Args, rounds: u32) -> Result<()> {
    let (cluster, apps) = &Apps::settled(args.deployments, Conditions::PLAIN).await?;
    let shoal = under_shoal(cluster, &args, rounds).await.context("under shoal")?;
    let kcm = under_kcm(cluster, &args, rounds).await.context("under KCM")?;
    let title = format!(
        "Seconds until every key is served, with {} pods; median of {rounds} (range)",
        apps.total_pods()
    );
    print(&title, Manager::COMPARED, &[kcm, shoal]);
    Ok(())
}

async fn under_shoal(cluster: &Cluster, args: &Args, rounds: u32) -> Result<Vec<Measurement>> {
    let flags = cluster.key_flags();
    let flags = &flags.each_ref().map(String::as_str);
    cluster.start_ring(3, flags).await?;
    let mut load = ReplicaSetLoad::create(cluster, args, "shoal").await?;
    for round in 0..rounds {
        load.grow("No signal", Instant::now()).await?;
        for (label, signal) in SIGNALS {
            // A replica that holds none of the keys would prove nothing.
            let victim = cluster
                .owner("apps", "ReplicaSet", NAMESPACE, &load.names[round as usize % load.names.len()])
                .await?;
            load.fail_over(&victim, label, signal).await?;
            cluster.start_replica(&victim.identity, flags)?;
            cluster.balanced().await?;
            wait_until_idle(cluster).await?;
            load.verify().await?;
        }
    }
    cluster.stop_ring().await?;
    Ok(load.times)
}

async fn under_kcm(cluster: &Cluster, args: &Args, rounds: u32) -> Result<Vec<Measurement>> {
    let start = async |sign: &str| {
        let kcm = start_kcm(cluster, &[]).await?;
        until(sign, async || kcm.log().to_lowercase().find(sign).context("not in KCM's log")).await?;
        anyhow::Ok(kcm)
    };
    let start_standby = async || start("attempting to acquire leader lease").await;
    // The leader is at the front.
    let mut managers = VecDeque::from([start("successfully acquired lease").await?, start_standby().await?]);
    let mut load = ReplicaSetLoad::create(cluster, args, "kcm").await?;
    for _ in 0..rounds {
        load.grow("No signal", Instant::now()).await?;
        for (label, signal) in SIGNALS {
            load.fail_over(&managers.pop_front().context("no leader")?, label, signal).await?;
            managers.push_back(start_standby().await?);
            wait_until_idle(cluster).await?;
            load.verify().await?;
        }
    }
    Ok(load.times)
}

#[derive(Deserialize)]
struct WatchedPod {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    generate_name: String,
}

/// The ReplicaSets, and every pod that they ever had.
struct ReplicaSetLoad<'a> {
    cluster: &'a Cluster,
    names: Vec<String>,
    /// Of each ReplicaSet.
    replicas: usize,
    pods: Watch<WatchedPod>,
    created: HashMap<String, usize>,
    times: Vec<Measurement>,
}

impl<'a> ReplicaSetLoad<'a> {
    async fn create(cluster: &'a Cluster, args: &Args, prefix: &str) -> Result<Self> {
        let names: Vec<_> = (0..args.replica_sets).map(|index| format!("{prefix}-{index}")).collect();
        let pods = Watch::start(cluster, "/api/v1/pods").await?;
        for name in &names {
            cluster.create::<ReplicaSet>(NAMESPACE, &replica_set(name, 1)).await?;
        }
        let mut load = Self { cluster, names, replicas: 1, pods, created: HashMap::new(), times: Vec::new() };
        load.last_pod().await?;
        load.verify().await?;
        wait_until_idle(cluster).await?;
        Ok(load)
    }

    async fn fail_over(&mut self, victim: &Process, label: &'static str, signal: Signal) -> Result<()> {
        let sent = Instant::now();
        victim.signal(signal)?;
        self.grow(label, sent).await?;
        until("the manager to exit", async || victim.exit_status()?.context("it runs")).await.map(drop)
    }

    /// Adds a pod to every ReplicaSet, and notes how long after `since` the last one was created.
    async fn grow(&mut self, label: &'static str, since: Instant) -> Result<()> {
        self.replicas += 1;
        let patch = json!({"spec": {"replicas": self.replicas}});
        try_join_all(self.names.iter().map(|name| self.cluster.patch::<ReplicaSet>(NAMESPACE, name, &patch)))
            .await?;
        let seconds = (self.last_pod().await? - since).as_secs_f64();
        eprintln!("{label}: {seconds:.2} s");
        self.times.push(measurement(label, 2, seconds));
        self.verify().await
    }

    async fn last_pod(&mut self) -> Result<Instant> {
        loop {
            let change = self.pods.next().await?;
            let seen = change.seen;
            self.count(change)?;
            if self.created.values().sum::<usize>() == self.replicas * self.names.len() {
                return Ok(seen);
            }
        }
    }

    fn count(&mut self, change: WatchEvent<WatchedPod>) -> Result<()> {
        let prefix = change.object.metadata.generate_name;
        ensure!(change.kind != "DELETED", "a pod {prefix}* was deleted");
        let created = self.created.entry(prefix.clone()).or_default();
        *created += usize::from(change.kind == "ADDED");
        ensure!(
            *created <= self.replicas,
            "{created} pods {prefix}* were created, for {} replicas",
            self.replicas
        );
        Ok(())
    }

    /// Waits until all pods are ready, and checks that there never were more.
    async fn verify(&mut self) -> Result<()> {
        for name in &self.names {
            self.cluster
                .wait_for::<ReplicaSet>(NAMESPACE, name, "/status/readyReplicas", self.replicas)
                .await?;
        }
        while let Some(change) = tokio::task::unconstrained(self.pods.next()).now_or_never() {
            self.count(change?)?;
        }
        Ok(())
    }
}
