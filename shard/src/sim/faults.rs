//! Random runs: a storm of faults, then calm in which the ring must settle.

use std::sync::Mutex;
use std::{env, thread};

use super::*;

const FAULTS: usize = 14;

/// Which Leases a run may delete or overwrite. Losing the table together with a member's Lease leaves a
/// new process no trace of that member, and a stock KCM takes its deleted Lease at once.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Victims {
    Slots,
    Table,
    Kcm,
}

struct Storm {
    world: World,
    victims: Victims,
    backup: Option<Store>,
    /// Lets a test break the protocol.
    sabotage: fn(&mut Timing),
    timeline: Vec<String>,
}

impl Storm {
    fn start_replica(&mut self) -> usize {
        let rng = &mut self.world.rng;
        // Few names, so that some come back while their last incarnation still holds its Lease.
        let identity = format!("shoal-{}", rng.random_range(0..6));
        let mut timing = Timing::new(seconds([6.0, 6.0, 6.0, 3.0, 12.0][rng.random_range(0..5)]));
        (self.sabotage)(&mut timing);
        let leader_elect = self.victims != Victims::Kcm || rng.random_bool(0.7);
        let setup = Setup { timing, leader_elect, rate: rng.random_range(0.93..1.07), ..Setup::default() };
        self.world.start(&identity, setup)
    }

    fn strike(&mut self) -> Result<String, Violation> {
        let running = self.world.running();
        if running.is_empty() {
            return Ok(format!("start {}", self.start_replica()));
        }
        let world = &mut self.world;
        let id = running[world.rng.random_range(0..running.len())];
        let until = world.now + seconds(world.rng.random_range(0.5..20.0));
        let (what, fault) = match world.rng.random_range(0..20) {
            0 => ("pause", &mut world.replicas[id].paused_until),
            1 => ("cut off", &mut world.replicas[id].cut_off_until),
            2 => ("stall the watch of", &mut world.replicas[id].unwatched_until),
            3 => ("hang the host of", &mut world.replicas[id].host_hung_until),
            4 => ("cut off all, with", &mut world.outage_until),
            5 => ("make unready", &mut world.replicas[id].unready_until),
            6..=9 if running.len() < 5 => return Ok(format!("start {}", self.start_replica())),
            10 | 11 => {
                let drained = !world.replicas[id].drained;
                world.drain(id, drained)?;
                return Ok(format!("drained {id}: {drained}"));
            }
            _ => return self.strike_once(id),
        };
        *fault = until.max(*fault);
        Ok(format!("{what} {id} until {until:?}"))
    }

    fn strike_once(&mut self, id: usize) -> Result<String, Violation> {
        let world = &mut self.world;
        Ok(match world.rng.random_range(0..12) {
            0 | 1 => {
                world.replicas[id].running = false;
                format!("kill {id}")
            }
            2 | 3 => {
                world.send(id, Input::Leave);
                format!("stop {id}")
            }
            4 => {
                world.running().into_iter().for_each(|id| world.send(id, Input::Leave));
                "stop all".into()
            }
            5..=7 if self.victims != Victims::Kcm => {
                world.kcm = world.kcm.is_none().then(StockKcm::default);
                format!("stock KCM runs: {}", world.kcm.is_some())
            }
            8 => match self.backup.take() {
                Some(backup) => {
                    world.restore(backup, true)?;
                    "restore etcd".into()
                }
                None => {
                    self.backup = Some(world.store.clone());
                    "back up etcd".into()
                }
            },
            _ => {
                let key = match self.victims {
                    Victims::Slots => LeaseKey::Slot(world.rng.random_range(0..4)),
                    Victims::Table => LeaseKey::Table,
                    Victims::Kcm => LeaseKey::Kcm,
                };
                if world.rng.random_bool(0.5) {
                    world.store.delete(key)
                } else {
                    world.store.overwrite(key, "{nonsense")
                }
                world.broadcast();
                format!("destroy {key:?}")
            }
        })
    }

    fn run(&mut self) -> Result<(), Violation> {
        for _ in 0..3 {
            self.start_replica();
        }
        for _ in 0..FAULTS {
            let most = if self.world.rng.random_bool(0.3) { 0.05 } else { 8.0 };
            let lull = seconds(self.world.rng.random_range(0.0..most));
            self.world.run(lull)?;
            let fault = self.strike()?;
            self.timeline.push(format!("{:?}: {fault}", self.world.now));
        }
        self.world.flakiness = 0.0;
        self.world.run(seconds(27.0))?;
        self.world.kcm = None;
        self.start_replica();
        self.world.run_until(seconds(45.0), World::is_balanced)?;
        Ok(())
    }
}

fn storm(seed: u64, sabotage: fn(&mut Timing)) -> Result<(), Violation> {
    let mut world = World::new(seed);
    world.flakiness = [0.0, 0.02, 0.1][world.rng.random_range(0..3)];
    world.peers_reachable = world.rng.random_bool(0.7);
    let victims = [Victims::Slots, Victims::Table, Victims::Kcm][world.rng.random_range(0..3)];
    let mut storm = Storm { world, victims, backup: None, sabotage, timeline: Vec::new() };
    storm.run().map_err(|violation| format!("seed {seed}: {violation}\n{}", storm.timeline.join("\n")))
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
            let violations = own.filter_map(|seed| storm(seed, |_| {}).err()).take(3);
            scope.spawn(|| violations.for_each(|violation| failed.lock().unwrap().push(violation)));
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "{}", failed.join("\n\n"));
}

#[test]
fn a_gate_that_outlasts_its_lease_is_caught() {
    let violation = (0..100).find_map(|seed| storm(seed, |timing| timing.term = timing.duration * 2).err());
    assert!(violation.as_ref().is_some_and(|violation| violation.contains("two gates")), "{violation:?}");
}
