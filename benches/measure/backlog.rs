//! How fast, and at what cost, each manager works off a backlog.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use futures::future::OptionFuture;
use serde::de::IgnoredAny;
use tokio::time::timeout;

use crate::apps::Apps;
use crate::cgroup::CpuQuota;
use crate::conditions::Conditions;
use crate::managers::{Link, Manager, RunningManager, Sides, server_cpu, wait_until_idle};
use crate::report::{Measurement, compare, measurement};
use crate::watch::Watch;
use crate::writes::Writes;

/// A manager that has written nothing for this long holds nothing back, since the backlog is over by then.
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
    #[command(flatten)]
    conditions: Conditions,
    #[command(flatten)]
    sides: Sides,
    /// Milliseconds that the network adds to each of the manager's round trips
    #[arg(long)]
    delay: Option<u64>,
    /// Confines each of the manager's processes to so many thousandths of a core; needs root
    #[arg(long, value_parser = value_parser!(u32).range(10..=100_000))]
    millicores: Option<u32>,
}

pub async fn run(args: Args, rounds: u32) -> Result<()> {
    let title = format!("{} Deployments of {} {}", args.deployments, args.pods, args.conditions);
    compare(&title, rounds, &args.sides.managers(), async |manager| round(manager, &args).await).await
}

async fn round(manager: Manager, args: &Args) -> Result<Vec<Measurement>> {
    let Args { deployments, pods, conditions, .. } = *args;
    let apps = Apps { deployments, pods, namespaces: 10, conditions };
    // The quotas are dropped after the cluster, which ends their processes.
    let mut quotas = Vec::new();
    let cluster = &conditions.start_cluster().await?;
    let link = OptionFuture::from(args.delay.map(|delay| Link::new(cluster, Duration::from_millis(delay))));
    let link = link.await.transpose()?;
    apps.create_namespaces(cluster).await?;
    apps.create(cluster).await?;
    let progress = apps.observe(cluster).await?;
    wait_until_idle(cluster).await?;
    let (writes_before, cpu_before) = (Writes::read(cluster).await?, server_cpu(cluster)?);
    let written = async || anyhow::Ok(Writes::read(cluster).await?.since(&writes_before));
    let each = |writes: &Writes, events| {
        writes.count(|kind, _| kind.ends_with(" events") == events) as f64 / f64::from(apps.deployments)
    };

    let began = Instant::now();
    let running = RunningManager::start_over(cluster, manager, link.as_ref()).await?;
    for process in running.processes() {
        quotas.extend(args.millicores.map(|limit| CpuQuota::apply(process.pid(), limit)).transpose()?);
    }
    let seconds = (running.during(progress.finished()).await? - began).as_secs_f64();
    let mut measurements = vec![
        measurement("Pods a second", 0, apps.total_pods() as f64 / seconds),
        measurement("Manager's CPU, s", 2, running.cpu()?),
        measurement("CPU of its busiest process, s", 2, running.busiest_cpu()?),
        measurement("API server's and etcd's CPU, s", 1, server_cpu(cluster)? - cpu_before),
        measurement("Manager's memory, MiB", 0, running.memory()?),
    ];
    let mut events = Watch::<IgnoredAny>::start(cluster, "/api/v1/events").await?;
    let mut writes = written().await?;
    eprintln!("{manager:?} wrote, for each Deployment: {}", writes.breakdown(deployments));
    measurements.push(measurement("Writes per Deployment, without Events", 1, each(&writes, false)));
    measurements.push(measurement("Events per Deployment", 1, each(&writes, true)));

    // shoal sends most Events after the backlog, and that work must be counted somewhere.
    let mut until_last_event = seconds;
    for attempt in 0.. {
        ensure!(attempt < 50, "the manager never stops writing");
        while let Ok(event) = timeout(QUIET, events.next()).await {
            until_last_event = (event?.seen - began).as_secs_f64();
            ensure!(until_last_event < seconds + 600.0, "the manager never stops recording Events");
        }
        let earlier = std::mem::replace(&mut writes, written().await?);
        if each(&earlier, false) == each(&writes, false) {
            break;
        }
    }
    measurements.extend([
        measurement(
            "Once quiet: pods a second, up to the last Event",
            0,
            apps.total_pods() as f64 / until_last_event,
        ),
        measurement("Once quiet: manager's CPU, s", 2, running.cpu()?),
        measurement("Once quiet: CPU of its busiest process, s", 2, running.busiest_cpu()?),
        measurement("Once quiet: API server's and etcd's CPU, s", 1, server_cpu(cluster)? - cpu_before),
    ]);
    measurements.push(measurement("Once quiet: Events per Deployment", 1, each(&writes, true)));
    measurements.push(measurement(
        "Once quiet: writes per Deployment, without Events",
        1,
        each(&writes, false),
    ));
    if let Some(collector) = &running.collector {
        let spans = collector.spans().len();
        ensure!(spans > 0, "no span arrived");
        measurements.push(measurement("Once quiet: spans received", 0, spans as f64));
    }
    let (created, wanted) = (writes.count(|kind, ok| ok && kind == "POST pods"), apps.total_pods());
    ensure!(created <= wanted, "{created} pods were created, not {wanted}");
    // A creation whose connection closed counts as refused, although its pod may exist. So a surplus pod may show only
    // as a deletion here, or in the final state.
    let deleted = writes.count(|kind, _| kind == "DELETE pods");
    ensure!(deleted == 0, "{deleted} surplus pods were deleted");
    apps.verify(cluster).await?;
    Ok(measurements)
}
