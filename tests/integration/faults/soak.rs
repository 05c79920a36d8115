//! Rounds of work under random faults, each judged by the oracles and compared with a round without faults.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use shoal_harness::Cluster;

use super::apis::{ApiFault, Apis};
use super::bystanders::{Bystander, Bystanders};
use super::kinds::{Fault, OF_PROCESSES, OF_THE_NETWORK};
use super::portrait::{SPARE_JOB_PODS, at_rest, converges};
use super::rig::Rig;
use super::round::{Round, STEPS, ZONE, is_named};
use crate::differential::setting;
use crate::differential::snapshot::Camera;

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
/// A slow machine goes on for longer, until it has dealt as many faults as this allows for.
const SECONDS_A_FAULT: u64 = 6;
const MACHINES: &str = "machines: []\npools: [{name: all, addresses: [198.51.100.0/24]}]\n...\n";

/// A rig with every controller that needs no listed machine.
pub async fn full_rig(seats: usize, more: &[&str]) -> Result<Rig> {
    let sandbox = Cluster::sandbox().zones(&[ZONE]).csi(true).heartbeat(Duration::from_secs(1));
    let rig = Rig::start(sandbox, seats, &[FLAGS, more].concat()).await?;
    std::fs::write(rig.dir().join("machines.yaml"), MACHINES)?;
    Ok(rig)
}

/// One round, unless `SHOAL_SOAK_MINUTES` asks for more.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "it is long; docs/guarantees.md has its command"]
async fn the_promises_hold() -> Result<()> {
    let seed = setting("SHOAL_SOAK_SEED")?.unwrap_or(1);
    let length = Duration::from_mins(setting("SHOAL_SOAK_MINUTES")?.unwrap_or(0));
    let rig = full_rig(4, &[]).await?;
    let outcome = soak(&rig, seed, length).await;
    outcome.with_context(|| format!("with SHOAL_SOAK_SEED={seed}, after:\n{}", rig.timeline()))
}

async fn soak(rig: &Rig, seed: u64, length: Duration) -> Result<()> {
    rig.seats[..3].iter().try_for_each(|seat| rig.fill(seat))?;
    rig.balanced().await?;
    let (epoch, mut camera) = (Timestamp::now(), Camera::new(rig)?);
    let round = |number: usize| Round { cluster: rig, ns: format!("round{number:03}"), epoch };
    let calm = round(0);
    for step in 0..STEPS {
        calm.prepare(step).await?;
        calm.play(step).await?;
    }
    calm.finish().await?;
    ensure!(calm.spare_job_pods().await? == 0, "a Job ran a pod too many, without any fault");
    let expected = at_rest(&mut camera, &calm.ns).await?;
    calm.clean_up().await?;

    let (mut dealer, mut apis) = (Dealer::new(seed), Apis::start(rig, "apis").await?);
    let (began, mut memory, mut slowest) = (Instant::now(), Vec::new(), Duration::ZERO);
    let (mut surplus, mut spares, mut watched, mut excused) = (0, 0, 0, 0);
    let least = (length.as_secs() / SECONDS_A_FAULT).max(1) as usize;
    while dealer.total() < least || began.elapsed() < length {
        let round = round(memory.len() + 1);
        let mut bystanders = Bystanders::new(rig, &round.ns);
        let mut lost = storm(rig, &round, &mut dealer, &mut apis, &mut bystanders).await?;
        // Last, as it would undo what the users do after its snapshot.
        if memory.len() % 3 == 1 {
            dealer.count(Fault::RestoreEtcd);
            round.unsettle().await?;
            Fault::RestoreEtcd.strike(rig, dealer.random.random()).await?;
        }
        let calmed = Instant::now();
        let settled = async {
            round.finish().await?;
            let spare = round.spare_job_pods().await?;
            let fields = if spare > 0 { SPARE_JOB_PODS } else { &[] };
            converges(&mut camera, &round.ns, &expected, fields).await.map(|()| spare)
        };
        let settled = settled.await;
        slowest = slowest.max(calmed.elapsed());
        rig.nobody_has_exited()?;
        rig.read_audit()?;
        let verdict = rig.history.borrow().judge(&round.ns);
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
        rig.balanced().await?;
        surplus += verdict.surplus;
        memory.push(rig.seats[0].replica().context("an empty seat")?.usage()?.rss_anon >> 10);
        let (faults, minutes) = (dealer.total(), began.elapsed().as_secs_f64() / 60.0);
        rig.note(format_args!(
            "{} passed: {minutes:.1} min, {faults} faults, {} writes, {} of them late, {surplus} surplus pods, \
             {spares} more of Jobs, {watched} bystanders, {excused} of them surplus, settled within {slowest:.0?}, {} KiB",
            round.ns,
            verdict.writes,
            verdict.late,
            memory[memory.len() - 1],
        ));
    }
    eprintln!("faults: {:?}\nRssAnon of the oldest replica after each round, KiB: {memory:?}", dealer.dealt);
    // The first third fills the allocator's pools and the bounded caches.
    let third = memory.len() / 3;
    let [middle, last] =
        [third, 2 * third].map(|from| memory[from..from + third].iter().min().copied().unwrap_or(0));
    ensure!(last <= middle + middle / 10, "memory grew from {middle} KiB to {last} KiB");
    Ok(())
}

/// Plays the steps of a round under faults, and returns the round's bystanders that were lost.
async fn storm(
    rig: &Rig,
    round: &Round<'_>,
    dealer: &mut Dealer,
    apis: &mut Apis<'_>,
    bystanders: &mut Bystanders<'_>,
) -> Result<Vec<Bystander>> {
    let (mut lost, proxies) = (Vec::new(), Vec::from_iter(rig.seats.iter().map(|seat| &seat.proxy)));
    for step in 0..STEPS {
        round.prepare(step).await?;
        lost.extend(bystanders.lost().await?);
        bystanders.excuse(|object| is_named(object, step));
        let ([(first, a), (second, b)], (third, c)) = dealer.deal();
        rig.note(format_args!("step {step} of {}, with {third:?}", round.ns));
        tokio::try_join!(
            round.play(step),
            first.strike(rig, a),
            second.strike(rig, b),
            apis.strike(third, c, &proxies)
        )?;
        rig.nobody_has_exited()?;
        apis.check().await?;
        if first.destroys_a_lease() {
            rig.balanced().await?;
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

/// Deals from shuffled decks, so that every kind of fault soon has its turn.
struct Dealer {
    random: StdRng,
    decks: ([Vec<Fault>; 2], Vec<ApiFault>),
    dealt: BTreeMap<String, usize>,
}

impl Dealer {
    fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), decks: Default::default(), dealt: BTreeMap::new() }
    }

    fn total(&self) -> usize {
        self.dealt.values().sum()
    }

    fn count(&mut self, fault: impl Debug) {
        *self.dealt.entry(format!("{fault:?}")).or_default() += 1;
    }

    /// One fault of each deck, each with its seed.
    fn deal(&mut self) -> ([(Fault, u64); 2], (ApiFault, u64)) {
        let (([processes, network], apis), random) = (&mut self.decks, &mut self.random);
        let faults = [draw(processes, OF_PROCESSES, random), draw(network, OF_THE_NETWORK, random)];
        let of_apis = draw(apis, ApiFault::ALL, random);
        faults.iter().for_each(|(fault, _)| self.count(fault));
        self.count(of_apis.0);
        (faults, of_apis)
    }
}

fn draw<T: Copy>(deck: &mut Vec<T>, all: &[T], random: &mut StdRng) -> (T, u64) {
    if deck.is_empty() {
        deck.extend(all);
        deck.shuffle(random);
    }
    (deck.remove(0), random.random())
}
