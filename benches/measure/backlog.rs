//! How fast, and at what cost, each manager works off a backlog.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;

use crate::apps::{Apps, quiet_cluster};
use crate::managers::{Manager, RunningManager, server_cpu};
use crate::report::{Measurement, compare, measurement};
use crate::writes::Writes;

/// Longer than either manager holds a write back.
const QUIET: Duration = Duration::from_secs(6);

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many Deployments, spread over ten namespaces
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..))]
    deployments: u32,
    /// Pods in each
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    pods: u32,
    /// shoal replicas; their CPU and memory are added up
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    replicas: u32,
    /// Only shoal, untraced, as for a profile
    #[arg(long)]
    alone: bool,
}

pub async fn run(args: Args, rounds: u32) -> Result<()> {
    let apps = Apps { deployments: args.deployments, pods: args.pods, namespaces: 10 };
    let title = format!("{} Deployments of {} pods", args.deployments, args.pods);
    let sides: &[_] =
        if args.alone { &[Manager::Shoal] } else { &[Manager::Kcm, Manager::Shoal, Manager::Traced] };
    compare(&title, rounds, sides, async |manager| round(manager, apps, args.replicas).await).await
}

async fn round(manager: Manager, apps: Apps, replicas: u32) -> Result<Vec<Measurement>> {
    let cluster = &quiet_cluster().await?;
    apps.create_namespaces(cluster).await?;
    apps.create(cluster).await?;
    let progress = apps.observe(cluster).await?;
    let (writes_before, cpu_before) = (Writes::read(cluster).await?, server_cpu(cluster)?);
    let written = async || anyhow::Ok(Writes::read(cluster).await?.since(&writes_before));
    let each = |writes: &Writes, events| {
        writes.count(|kind, _| kind.ends_with(" events") == events) as f64 / f64::from(apps.deployments)
    };

    let began = Instant::now();
    let running = RunningManager::start(cluster, manager, replicas).await?;
    let seconds = (running.during(progress.finished()).await? - began).as_secs_f64();
    let mut measurements = vec![
        measurement("Pods a second", 0, apps.total_pods() as f64 / seconds),
        measurement("Manager's CPU, s", 2, running.cpu()?),
        measurement("API server's and etcd's CPU, s", 1, server_cpu(cluster)? - cpu_before),
        measurement("Manager's memory, MiB", 0, running.memory()?),
    ];
    let mut writes = written().await?;
    measurements.push(measurement("Writes per Deployment, without Events", 1, each(&writes, false)));
    measurements.push(measurement("Events per Deployment", 1, each(&writes, true)));

    for attempt in 0.. {
        ensure!(attempt < 50, "the manager never stops writing");
        tokio::time::sleep(QUIET).await;
        if std::mem::replace(&mut writes, written().await?) == writes {
            break;
        }
    }
    let cpu = running.cpu()?;
    measurements.push(measurement("Once quiet: manager's CPU, s", 2, cpu));
    measurements.push(measurement("Once quiet: Events per Deployment", 1, each(&writes, true)));
    for replica in &running.replicas {
        let decoding = replica.metric("shoal_watch_decode_seconds_total").await?;
        let share = decoding / replica.usage()?.cpu.as_secs_f64();
        measurements.push(measurement("Once quiet: CPU spent decoding, %", 1, 100.0 * share));
    }
    if let Some(collector) = &running.collector {
        let spans = collector.spans().len();
        ensure!(spans > 0, "no span arrived");
        measurements.push(measurement("Once quiet: spans received", 0, spans as f64));
    }
    let (created, wanted) = (writes.count(|kind, ok| ok && kind == "POST pods"), apps.total_pods());
    ensure!(created == wanted, "{created} pods were created, not {wanted}");
    apps.verify(cluster).await?;
    Ok(measurements)
}
