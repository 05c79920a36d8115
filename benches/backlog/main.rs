//! How fast, and at what cost, shoal and a tuned stock KCM work off a backlog of Deployments and Services.

#[path = "../common/mod.rs"]
mod common;
mod round;
mod writes;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use clap::{Parser, value_parser};

use self::common::{Summary, print_table};
use self::round::{Manager, Reading, Round};

/// Creates Deployments, each with a Service, while no manager runs. The clock runs from the manager's start
/// until every Deployment is available and every EndpointSlice lists its ready pods.
#[derive(Parser)]
struct Args {
    /// How many Deployments, dealt over ten namespaces
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..))]
    deployments: u32,
    /// Pods in each
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    pods: u32,
    /// Runs of each manager, each on a fresh sandbox
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// shoal replicas; their CPU and memory are added up
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    replicas: u32,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn total_pods(&self) -> u64 {
        u64::from(self.deployments) * u64::from(self.pods)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let (mut kcm, mut shoal) = (Vec::new(), Vec::new());
    for number in 1..=args.rounds {
        let mut turns = [(Manager::Kcm, &mut kcm), (Manager::Shoal, &mut shoal)];
        // Taking turns to go first evens out a machine that drifts.
        turns.rotate_left(usize::from(number % 2 == 0));
        for (manager, rounds) in turns {
            let round =
                round::run(manager, &args).await.with_context(|| format!("round {number} of {manager:?}"))?;
            eprintln!("round {number}: {manager:?} took {:.1} s", round.seconds);
            rounds.push(round);
        }
    }
    report(&args, &kcm, &shoal);
    Ok(())
}

fn report(args: &Args, kcm: &[Round], shoal: &[Round]) {
    let row = |label: &str, digits, figure: &dyn Fn(&Round) -> f64| {
        let [kcm, shoal] = [kcm, shoal].map(|rounds| Summary::of(rounds.iter().map(figure)));
        [label.to_owned(), kcm.show(digits), shoal.show(digits), shoal.over(&kcm)]
    };
    let each = |count: u64| count as f64 / f64::from(args.deployments);
    let writes = |at: &Reading, events| each(at.writes.count(|kind, _| kind.ends_with(" events") == events));
    let Args { deployments, pods, rounds, replicas, .. } = args;
    println!(
        "{deployments} Deployments of {pods} pods; shoal replicas: {replicas}; rounds: {rounds}; median (range)"
    );
    print_table(
        "Until the clock stops",
        [
            row("Seconds", 1, &|it| it.seconds),
            row("Pods a second", 1, &|it| args.total_pods() as f64 / it.seconds),
            row("Writes per Deployment, without Events", 1, &|it| writes(&it.done, false)),
            row("Event writes per Deployment", 1, &|it| writes(&it.done, true)),
            row("Manager CPU, s", 2, &|it| it.done.manager_cpu),
            row("API server and etcd CPU, s", 1, &|it| it.done.server_cpu),
            row("Manager RssAnon, MiB", 1, &|it| it.done.rss_anon as f64 / f64::from(1 << 20)),
        ],
    );
    let mut rows = vec![
        row("Manager CPU, s", 2, &|it| it.quiet.manager_cpu),
        row("Writes per Deployment, without Events", 1, &|it| writes(&it.quiet, false)),
        row("Event writes per Deployment", 1, &|it| writes(&it.quiet, true)),
        row("Refused, of both", 1, &|it| each(it.quiet.writes.count(|_, ok| !ok))),
    ];
    let kinds: BTreeSet<_> = kcm.iter().chain(shoal).flat_map(|it| it.quiet.writes.kinds()).collect();
    for kind in kinds {
        let figure = |it: &Round| each(it.quiet.writes.count(|other, _| other == kind));
        // The rest is start-up, such as the controllers' accounts.
        if kcm.iter().chain(shoal).any(|it| figure(it) >= 0.25) {
            rows.push(row(&format!("- {kind}"), 1, &figure));
        }
    }
    print_table("Until all is quiet", rows);
    let share = Summary::of(shoal.iter().map(|it| 100.0 * it.decoding / it.quiet.manager_cpu));
    println!("\nShare of shoal's CPU spent decoding watch events, %: {}", share.show(1));
    println!("Writes include refused ones, and leave out Leases, tokens and access reviews.");
}
