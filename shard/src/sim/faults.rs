//! Random runs: a series of faults, and then a time without any, in which the ring must settle.

use std::sync::Mutex;
use std::{env, thread};

use super::*;

use crate::leases::LeaseKey;

const FAULTS: usize = 14;

/// Which Leases a run may delete or overwrite. Losing the table together with a member's Lease leaves a
/// new process no trace of that member, and a stock KCM takes its deleted Lease at once.
#[derive(Clone, Copy, Debug, PartialEq)]
enum DamagedLeases {
    Slots,
    Table,
    Kcm,
}

struct FaultRun {
    sim: Simulation,
    damaged: DamagedLeases,
    backup: Option<LeaseStore>,
    /// Lets a test break the protocol.
    sabotage: fn(&mut LeaseTiming),
    timeline: Vec<String>,
}

impl FaultRun {
    fn start_replica(&mut self) -> usize {
        let rng = &mut self.sim.rng;
        // Few names, so that some come back while their last incarnation still holds its Lease.
        let identity = format!("shoal-{}", rng.random_range(0..6));
        let mut timing = LeaseTiming::new(seconds([6.0, 6.0, 6.0, 3.0, 12.0][rng.random_range(0..5)]));
        (self.sabotage)(&mut timing);
        let leader_elect = self.damaged != DamagedLeases::Kcm || rng.random_bool(0.7);
        let config = ReplicaConfig {
            timing,
            leader_elect,
            rate: rng.random_range(0.93..1.07),
            ..ReplicaConfig::default()
        };
        self.sim.start(&identity, config)
    }

    fn inject_fault(&mut self) -> Result<String, Violation> {
        let running = self.sim.running();
        if running.is_empty() {
            return Ok(format!("start {}", self.start_replica()));
        }
        let sim = &mut self.sim;
        let id = running[sim.rng.random_range(0..running.len())];
        let until = sim.now + seconds(sim.rng.random_range(0.5..20.0));
        let (what, fault) = match sim.rng.random_range(0..23) {
            0 => ("pause", &mut sim.replicas[id].paused_until),
            1 => ("cut off", &mut sim.replicas[id].cut_off_until),
            2 => ("stall the watch of", &mut sim.replicas[id].unwatched_until),
            3 => ("hang the host of", &mut sim.replicas[id].host_hung_until),
            4 => ("cut off all, with", &mut sim.outage_until),
            5 => ("make unready", &mut sim.replicas[id].unready_until),
            6..=9 if running.len() < 5 => return Ok(format!("start {}", self.start_replica())),
            10 | 11 => {
                let drained = !sim.replicas[id].drained;
                sim.drain(id, drained)?;
                return Ok(format!("drained {id}: {drained}"));
            }
            12 => {
                sim.replicas[id].lagging = sim.now..until;
                return Ok(format!("lag {id} until {until:?}"));
            }
            13 | 14 => {
                sim.etcd_latency = if sim.etcd_latency.is_zero() {
                    seconds(sim.rng.random_range(0.5..7.0))
                } else {
                    Duration::ZERO
                };
                return Ok(format!("etcd takes {:?}", sim.etcd_latency));
            }
            _ => return self.inject_instant_fault(id),
        };
        *fault = until.max(*fault);
        Ok(format!("{what} {id} until {until:?}"))
    }

    fn inject_instant_fault(&mut self, id: usize) -> Result<String, Violation> {
        let sim = &mut self.sim;
        Ok(match sim.rng.random_range(0..12) {
            0 | 1 => {
                sim.replicas[id].running = false;
                let successor = sim.rng.random_bool(0.5).then(|| sim.start_successor(id));
                format!("kill {id}, with the successor {successor:?}")
            }
            2 | 3 => {
                sim.send(id, Input::Leave);
                format!("stop {id}")
            }
            4 => {
                sim.running().into_iter().for_each(|id| sim.send(id, Input::Leave));
                "stop all".into()
            }
            5..=7 if self.damaged != DamagedLeases::Kcm => {
                sim.kcm = sim.kcm.is_none().then(StockKcm::default);
                format!("stock KCM runs: {}", sim.kcm.is_some())
            }
            8 => match self.backup.take() {
                Some(backup) => {
                    sim.restore(backup, true)?;
                    "restore etcd".into()
                }
                None => {
                    self.backup = Some(sim.store.clone());
                    "back up etcd".into()
                }
            },
            _ => {
                let key = match self.damaged {
                    DamagedLeases::Slots => LeaseKey::Slot(sim.rng.random_range(0..4)),
                    DamagedLeases::Table => LeaseKey::Table,
                    DamagedLeases::Kcm => LeaseKey::Kcm,
                };
                if sim.rng.random_bool(0.5) {
                    sim.store.delete(key)
                } else {
                    sim.store.overwrite(key, "{nonsense")
                }
                sim.broadcast();
                format!("destroy {key:?}")
            }
        })
    }

    fn run(&mut self) -> Result<(), Violation> {
        for _ in 0..3 {
            self.start_replica();
        }
        for _ in 0..FAULTS {
            let most = if self.sim.rng.random_bool(0.3) { 0.05 } else { 8.0 };
            let pause = seconds(self.sim.rng.random_range(0.0..most));
            self.sim.run(pause)?;
            let fault = self.inject_fault()?;
            self.timeline.push(format!("{:?}: {fault}", self.sim.now));
        }
        (self.sim.flakiness, self.sim.etcd_latency) = (0.0, Duration::ZERO);
        self.sim.run(seconds(27.0))?;
        self.sim.kcm = None;
        self.start_replica();
        self.sim.run_until(seconds(45.0), |sim| sim.shares().iter().sum::<usize>() == PARTITIONS)?;
        // A member that was revoked again and again waits up to five minutes for its share.
        self.sim.run_until(seconds(300.0), Simulation::is_balanced)?;
        Ok(())
    }
}

fn run_with_faults(seed: u64, sabotage: fn(&mut LeaseTiming)) -> Result<(), Violation> {
    let mut sim = Simulation::new(seed);
    sim.flakiness = [0.0, 0.02, 0.1][sim.rng.random_range(0..3)];
    sim.peers_reachable = sim.rng.random_bool(0.7);
    let damaged =
        [DamagedLeases::Slots, DamagedLeases::Table, DamagedLeases::Kcm][sim.rng.random_range(0..3)];
    let mut run_with_faults = FaultRun { sim, damaged, backup: None, sabotage, timeline: Vec::new() };
    run_with_faults
        .run()
        .map_err(|violation| format!("seed {seed}: {violation}\n{}", run_with_faults.timeline.join("\n")))
}

/// `SHOAL_SIM_SEEDS` is a count, or a range such as `41..42`.
#[test]
fn promises_hold_under_random_faults() {
    let seeds = env::var("SHOAL_SIM_SEEDS").unwrap_or("12".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let number = |text: &str| text.parse::<u64>().expect("SHOAL_SIM_SEEDS is a count or FIRST..END");
    let seeds = number(first)..number(end);
    assert!(!seeds.is_empty(), "SHOAL_SIM_SEEDS names no seed");
    let (cores, failed) = (thread::available_parallelism().map_or(1, usize::from), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for core in 0..cores {
            let own = seeds.clone().skip(core).step_by(cores);
            let run = |seed| match seed % 4 {
                3 => illness::run_with_illnesses(seed),
                _ => run_with_faults(seed, |_| {}),
            };
            let violations = own.filter_map(move |seed| run(seed).err()).take(3);
            scope.spawn(|| violations.for_each(|violation| failed.lock().unwrap().push(violation)));
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "{}", failed.join("\n\n"));
}

#[test]
fn a_gate_that_outlasts_its_lease_is_caught() {
    let violation =
        (0..100).find_map(|seed| run_with_faults(seed, |timing| timing.term = timing.duration * 2).err());
    assert!(violation.as_ref().is_some_and(|violation| violation.contains("two gates")), "{violation:?}");
}
