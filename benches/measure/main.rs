//! The benchmarks of `docs/performance.md`.

mod apps;
mod backlog;
mod cgroup;
mod churn;
mod commands;
mod conditions;
mod endpoints;
mod failover;
mod growth;
mod latency;
mod managers;
mod production;
mod recording;
mod replay;
mod report;
mod settled;
mod shapes;
mod watch;
mod width;
mod writes;

use anyhow::Result;
use clap::{Parser, Subcommand, value_parser};

/// Measures shoal, beside a tuned stock kube-controller-manager (KCM) where that can do the same
#[derive(Parser)]
struct Args {
    /// How often each measurement is repeated
    #[arg(long, global = true, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// `cargo bench` passes this.
    #[arg(long, global = true, hide = true)]
    bench: bool,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Work off Deployments and Services that were created while no manager ran
    Backlog(backlog::Args),
    /// Signal a manager, add a pod to every ReplicaSet at once, and time the last new pod
    Failover(failover::Args),
    /// Start on a large settled cluster: time to the first reconcile, CPU, memory, bytes and writes
    Settled(settled::Args),
    /// Time from a scale-up to its pod, in a quiet cluster and beside a backlog
    Latency,
    /// Time from a pod's change of readiness to its EndpointSlice, in a quiet cluster
    Endpoints,
    /// Five replicas against one, each limited to 10 requests a second
    WidthByRate,
    /// Five replicas against one, with a controller that waits 50 ms in each reconcile
    WidthByWorkers,
    /// Memory, start time and the cost of an event, with up to a million replayed pods
    Growth(growth::Args),
    /// Memory while Jobs, namespaces and CRDs come and go
    Churn(churn::Args),
    /// One large Service, one large DaemonSet, and the deletion of one large namespace
    Shapes,
    /// The times of `shoal status` and `shoal plan`, beside that of `kubectl get pods -A`
    Commands(commands::Args),
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { rounds, benchmark, .. } = Args::parse();
    if cfg!(debug_assertions) {
        println!("This is a debug build of shoal. Use `cargo bench` for figures that mean something.");
    }
    match benchmark {
        Benchmark::Backlog(args) => backlog::run(args, rounds).await,
        Benchmark::Failover(args) => failover::run(args, rounds).await,
        Benchmark::Settled(args) => settled::run(args, rounds).await,
        Benchmark::Latency => latency::run(rounds).await,
        Benchmark::Endpoints => endpoints::run(rounds).await,
        Benchmark::WidthByRate => width::by_rate(rounds).await,
        Benchmark::WidthByWorkers => width::by_workers(rounds).await,
        Benchmark::Growth(args) => growth::run(args, rounds).await,
        Benchmark::Churn(args) => churn::run(args).await,
        Benchmark::Shapes => shapes::run(rounds).await,
        Benchmark::Commands(args) => commands::run(args, rounds).await,
    }
}
