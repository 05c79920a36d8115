//! Rounds of work under random faults, each judged by the oracles and compared with a round without faults.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use shoal_harness::{Canaries, Cluster};
use shoal_sandbox::Builder;
use tokio::time::sleep;

use super::apis::{ApiFault, UnstableApis};
use super::bystanders::{Bystander, Bystanders};
use super::degraded::DegradedFault;
use super::end_state::{SPARE_JOB_PODS, stable_state, wait_for_state};
use super::injection::{Fault, LATEST_BEGINNING, OF_PROCESSES, OF_THE_NETWORK};
use super::progress::{DURING_THREE_FAULTS, Progress};
use super::proxied::ProxiedCluster;
use super::round::{STEPS, SoakRound, ZONE, is_named};
use crate::differential::setting;
use crate::differential::snapshot::SnapshotReader;

pub const FLAGS: &[&str] = &[
    "--controllers=*,bootstrapsigner,tokencleaner,-cloud-node-controller,-cloud-node-lifecycle-controller,-route",
    "--allocate-node-cidrs",
    "--cluster-cidr=10.128.0.0/12",
    "--cloud-provider=static",
    "--cloud-config={dir}/machines.yaml",
    "--node-monitor-period=1s",
    "--node-monitor-grace-period=10s",
    "--node-startup-grace-period=1h",
    "--horizontal-pod-autoscaler-sync-period=2s",
];
/// The soak injects at least one fault for this many seconds of its length, so a slow machine runs for longer.
const SECONDS_A_FAULT: u64 = 6;
const MACHINES: &str = "machines: []\npools: [{name: all, addresses: [198.51.100.0/24]}]\n...\n";

/// A cluster with every controller that needs no listed machine.
pub async fn full_cluster(slots: usize, more: &[&str]) -> Result<ProxiedCluster> {
    with_machines(ProxiedCluster::start(full_sandbox(), slots, &[FLAGS, more].concat()).await?)
}

fn full_sandbox() -> Builder {
    Cluster::sandbox().zones(&[ZONE]).csi(true).heartbeat(Duration::from_secs(1))
}

fn with_machines(cluster: ProxiedCluster) -> Result<ProxiedCluster> {
    std::fs::write(cluster.dir().join("machines.yaml"), MACHINES)?;
    Ok(cluster)
}

/// One round, unless `SHOAL_SOAK_MINUTES` asks for more.
// All traffic of the replicas goes through proxies on these threads, and one would starve on a busy machine.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "it is long; docs/guarantees.md has its command"]
async fn the_promises_hold() -> Result<()> {
    let seed = setting("SHOAL_SOAK_SEED")?.unwrap_or(1);
    let length = Duration::from_mins(setting("SHOAL_SOAK_MINUTES")?.unwrap_or(0));
    let cluster = with_machines(
        ProxiedCluster::start_with_two_servers(full_sandbox().encrypt_secrets(true), 4, FLAGS).await?,
    )?;
    let outcome = soak(&cluster, seed, length).await;
    outcome.with_context(|| format!("with SHOAL_SOAK_SEED={seed}, after:\n{}", cluster.timeline()))
}

async fn soak(cluster: &ProxiedCluster, seed: u64, length: Duration) -> Result<()> {
    cluster.slots[..3].iter().try_for_each(|slot| cluster.start_in(slot))?;
    cluster.balanced().await?;
    let (base_time, mut reader) = (Timestamp::now(), SnapshotReader::new(cluster)?);
    let round = |number: usize| SoakRound { cluster, ns: format!("round{number:03}"), base_time };
    let baseline = round(0);
    for step in 0..STEPS {
        baseline.prepare(step).await?;
        baseline.run_step(step).await?;
    }
    baseline.finish().await?;
    ensure!(baseline.spare_job_pods().await? == 0, "a Job ran a pod too many, without any fault");
    let expected = stable_state(&mut reader, &baseline.ns).await?;
    baseline.clean_up().await?;

    let (mut schedule, mut apis) = (FaultSchedule::new(seed), UnstableApis::start(cluster, "apis").await?);
    let (began, mut memory, mut slowest) = (Instant::now(), Vec::new(), Duration::ZERO);
    let (mut surplus, mut spares, mut watched, mut excused) = (0, 0, 0, 0);
    let mut progress = Progress::default();
    let least = (length.as_secs() / SECONDS_A_FAULT).max(1) as usize;
    while schedule.total() < least || began.elapsed() < length {
        let round = round(memory.len() + 1);
        let mut bystanders = Bystanders::new(cluster, &round.ns);
        let mut lost =
            run_under_faults(cluster, &round, &mut schedule, &mut apis, &mut bystanders, &mut progress)
                .await?;
        // A restore of etcd comes last, as it would undo what the users do after its snapshot.
        if memory.len() % 3 == 1 {
            schedule.count(Fault::RestoreEtcd);
            round.delete_pods().await?;
            Fault::RestoreEtcd.inject(cluster, schedule.random.random()).await?;
            progress.after(cluster, Fault::RestoreEtcd).await?;
        }
        let faults_ended = Instant::now();
        let settled = async {
            round.finish().await?;
            let spare = round.spare_job_pods().await?;
            let fields = if spare > 0 { SPARE_JOB_PODS } else { &[] };
            wait_for_state(&mut reader, &round.ns, &expected, fields).await.map(|()| spare)
        };
        let settled = settled.await;
        slowest = slowest.max(faults_ended.elapsed());
        cluster.nobody_has_exited()?;
        cluster.read_audit()?;
        let verdict = cluster.history.borrow().judge(&round.ns);
        ensure!(verdict.violations.is_empty(), "{:#?}", verdict.violations);
        let (spare, late) = (settled?, verdict.late_job_pods);
        ensure!(
            spare <= late,
            "Jobs ran {spare} pods too many, and only {late} of their creations were late"
        );
        spares += spare;
        apis.collected().await?;
        apis.check().await?;
        watched += bystanders.count();
        lost.extend(bystanders.lost().await?);
        excused += lost.len();
        only_surplus_pods(lost, verdict.late_pod_owners)?;
        round.clean_up().await?;
        cluster.settled().await?;
        surplus += verdict.surplus;
        memory.push(cluster.slots[0].replica().context("an empty slot")?.usage()?.rss_anon >> 10);
        let (faults, minutes) = (schedule.total(), began.elapsed().as_secs_f64() / 60.0);
        cluster.note(format_args!(
            "{} passed: {minutes:.1} min, {faults} faults, {} writes, {} of them late, {surplus} surplus pods, \
             {spares} more of Jobs, {watched} bystanders, {excused} of them surplus, settled within {slowest:.0?}, {} KiB",
            round.ns,
            verdict.writes,
            verdict.late,
            memory[memory.len() - 1],
        ));
    }
    eprintln!(
        "faults: {:?}\nRssAnon of the oldest replica after each round, KiB: {memory:?}",
        schedule.counts
    );
    eprintln!("the longest wait of a canary:\n{progress}");
    // The first third fills the allocator's pools and the bounded caches.
    let third = memory.len() / 3;
    let [middle, last] =
        [third, 2 * third].map(|from| memory[from..from + third].iter().min().copied().unwrap_or(0));
    ensure!(last <= middle + middle / 10, "memory grew from {middle} KiB to {last} KiB");
    Ok(())
}

/// Runs the steps of a round under faults, and returns the round's bystanders that were lost.
async fn run_under_faults(
    cluster: &ProxiedCluster,
    round: &SoakRound<'_>,
    schedule: &mut FaultSchedule,
    apis: &mut UnstableApis<'_>,
    bystanders: &mut Bystanders<'_>,
    progress: &mut Progress,
) -> Result<Vec<Bystander>> {
    let (mut lost, proxies) = (Vec::new(), Vec::from_iter(cluster.slots.iter().map(|slot| &slot.proxy)));
    for step in 0..STEPS {
        round.prepare(step).await?;
        lost.extend(bystanders.lost().await?);
        bystanders.excuse(|object| is_named(object, step));
        let ([(first, a), (second, b)], (third, c)) = schedule.next_faults();
        cluster.note(format_args!("step {step} of {}, with {third:?}", round.ns));
        let canaries = Canaries::in_each_share(cluster, 1).await?;
        let probe = async {
            sleep(LATEST_BEGINNING).await;
            canaries.served_within(DURING_THREE_FAULTS).await.context("during three faults")
        };
        let (longest, ..) = tokio::try_join!(
            probe,
            round.run_step(step),
            first.inject(cluster, a),
            second.inject(cluster, b),
            apis.inject(third, c, &proxies)
        )?;
        progress.record("during three faults", longest);
        progress.after(cluster, format_args!("{first:?}, {second:?} and {third:?}")).await?;
        cluster.nobody_has_exited()?;
        apis.check().await?;
        for (fault, seed) in schedule.next_degraded_faults() {
            // Two Leases that are destroyed before the ring has settled are beyond what `docs/ownership.md` promises.
            cluster.settled().await?;
            let longest = fault.inject(cluster, seed).await.with_context(|| format!("during {fault:?}"))?;
            longest.into_iter().for_each(|longest| progress.record(&format!("during {fault:?}"), longest));
            progress.after(cluster, fault).await?;
            cluster.nobody_has_exited()?;
        }
    }
    lost.extend(bystanders.lost().await?);
    bystanders.excuse(|object| is_named(object, STEPS));
    Ok(lost)
}

/// Fails unless each lost bystander is a pod whose workload had one too many, which a late request had made.
fn only_surplus_pods(lost: Vec<Bystander>, mut late_pod_owners: Vec<String>) -> Result<()> {
    for bystander in &lost {
        let excuse =
            late_pod_owners.iter().position(|owner| bystander.kind == "Pod" && *owner == bystander.owner);
        late_pod_owners.swap_remove(excuse.with_context(|| format!("{bystander} was deleted, of {lost:?}"))?);
    }
    Ok(())
}

/// Picks faults in shuffled order, without repeats until a list is used up, so that every kind soon occurs.
struct FaultSchedule {
    random: StdRng,
    remaining: ([Vec<Fault>; 2], Vec<ApiFault>),
    remaining_degraded: Vec<DegradedFault>,
    counts: BTreeMap<String, usize>,
}

impl FaultSchedule {
    fn new(seed: u64) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            remaining: Default::default(),
            remaining_degraded: Vec::new(),
            counts: BTreeMap::new(),
        }
    }

    fn total(&self) -> usize {
        self.counts.values().sum()
    }

    fn count(&mut self, fault: impl Debug) {
        *self.counts.entry(format!("{fault:?}")).or_default() += 1;
    }

    /// One fault of each list, each with its seed.
    fn next_faults(&mut self) -> ([(Fault, u64); 2], (ApiFault, u64)) {
        let (([processes, network], apis), random) = (&mut self.remaining, &mut self.random);
        let faults = [draw(processes, OF_PROCESSES, random), draw(network, OF_THE_NETWORK, random)];
        let of_apis = draw(apis, ApiFault::ALL, random);
        faults.iter().for_each(|(fault, _)| self.count(fault));
        self.count(of_apis.0);
        (faults, of_apis)
    }

    /// One degraded fault, or two until each kind has occurred, so that the first round has them all.
    fn next_degraded_faults(&mut self) -> Vec<(DegradedFault, u64)> {
        let has_had_all =
            DegradedFault::ALL.iter().all(|fault| self.counts.contains_key(&format!("{fault:?}")));
        let next = |_| draw(&mut self.remaining_degraded, DegradedFault::ALL, &mut self.random);
        let faults = Vec::from_iter((0..if has_had_all { 1 } else { 2 }).map(next));
        faults.iter().for_each(|(fault, _)| self.count(fault));
        faults
    }
}

fn draw<T: Copy>(remaining: &mut Vec<T>, all: &[T], random: &mut StdRng) -> (T, u64) {
    if remaining.is_empty() {
        remaining.extend(all);
        remaining.shuffle(random);
    }
    (remaining.remove(0), random.random())
}
