//! Faults that leave a working API server and a healthy member, under which every partition must still be served.

use super::scenarios::{Outcome, ring, ring_of};
use super::*;
use crate::inspect::{KcmHolder, RingView};

impl Simulation {
    /// Runs for `duration`, in which no partition may go unserved for longer than `bound`.
    fn run_served(&mut self, duration: Duration, bound: Duration) -> Outcome {
        let end = self.now + duration;
        while self.now < end {
            self.run(seconds(1.0))?;
            if let Some(partition) = self.served.iter().position(|&at| self.now - at > bound) {
                return Err(format!(
                    "at {:?}, partition {partition} is unserved for over {bound:?}",
                    self.now
                ));
            }
        }
        Ok(())
    }

    /// Kills a replica, and starts another of the same name.
    fn restart(&mut self, id: usize, name: &str, config: ReplicaConfig) -> usize {
        self.replicas[id].running = false;
        self.start(name, config)
    }

    fn lease_durations(&self) -> Vec<u64> {
        self.store.snapshot().members().map(|(slot, _)| slot.duration().as_secs()).collect()
    }

    fn standby(&self, name: &str) -> Option<String> {
        let view = RingView::of(&RingId::default(), &self.store.snapshot(), KcmHolder::Unknown).unwrap();
        view.members.into_iter().find(|member| member.identity.as_str() == name)?.standby
    }
}

fn running(controllers: &'static [&'static str]) -> ReplicaConfig {
    ReplicaConfig { controllers, ..ReplicaConfig::default() }
}

/// The second promise, at random. `shoal-0` stays healthy, while etcd is slow and the others fail in any way.
pub(super) fn run_with_illnesses(seed: u64) -> Outcome {
    let mut sim = Simulation::new(seed);
    sim.peers_reachable = sim.rng.random_bool(0.7);
    let mut ids = [0, 1, 2].map(|number| sim.start(&format!("shoal-{number}"), ReplicaConfig::default()));
    sim.run(seconds(8.0))?;
    let latency = if sim.rng.random_bool(0.5) { sim.rng.random_range(0.0..4.5) } else { 0.0 };
    sim.etcd_latency = seconds(latency);
    // A second fault may strike the member that has just taken over from the first.
    let bound = seconds(30.0 + 25.0 * latency);
    let mut timeline = vec![format!("etcd takes {latency} s")];
    for _ in 0..4 {
        let number = sim.rng.random_range(1..3);
        let (id, name) = (ids[number], format!("shoal-{number}"));
        let fault = sim.rng.random_range(0..5);
        match fault {
            0 => sim.replicas[id].lagging = sim.now..sim.now + seconds(sim.rng.random_range(5.0..90.0)),
            1 => ids[number] = sim.restart(id, &name, running(&[])),
            2 => {
                ids[number] = sim.restart(
                    id,
                    &name,
                    ReplicaConfig { flag: ["one", "two"][number - 1], ..ReplicaConfig::default() },
                )
            }
            _ => ids[number] = sim.restart(id, &name, ReplicaConfig::default()),
        }
        timeline.push(format!("{:?}: fault {fault} of {name}", sim.now));
        let pause = seconds(sim.rng.random_range(8.0..30.0));
        sim.run_served(pause, bound)
            .map_err(|violation| format!("seed {seed}: {violation}\n{}", timeline.join("\n")))?;
    }
    Ok(())
}

#[test]
fn a_partition_that_has_an_owner_but_is_not_served_is_caught() -> Outcome {
    let mut sim = ring(1)?;
    sim.replicas[0].lagging = sim.now..Duration::MAX / 2;
    assert!(sim.run_served(seconds(40.0), seconds(30.0)).unwrap_err().contains("unserved"));
    assert_eq!(sim.shares(), [256]);
    Ok(())
}

#[test]
fn gates_stay_open_at_any_latency_below_the_lease_duration() -> Outcome {
    // KCM's Lease lasts 15 s whatever the latency, which leaves room for two round trips of 5 s.
    for (latency, leader_elect, duration) in
        [(1.6, true, 6), (2.4, true, 18), (3.2, true, 18), (4.9, true, 18), (5.9, false, 18)]
    {
        let mut sim = ring_of(&vec![ReplicaConfig { leader_elect, ..ReplicaConfig::default() }; 3])?;
        sim.etcd_latency = seconds(latency);
        sim.run(seconds(25.0 * latency))?;
        assert!(
            sim.is_balanced() && sim.lease_durations() == [duration; 3],
            "{latency} s: {:?}",
            sim.shares()
        );
        sim.granted.fill(0);
        sim.run(seconds(120.0))?;
        assert!(sim.is_balanced() && sim.moved().is_empty(), "{latency} s");

        sim.replicas[0].running = false;
        sim.run_until(seconds(duration as f64 + 1.0 + 4.0 * latency), Simulation::is_balanced)?;
        sim.etcd_latency = Duration::ZERO;
        sim.run(seconds(20.0))?;
        sim.served.fill(sim.now);
        sim.run_served(seconds(320.0), seconds(3.0))?;
        assert!(sim.is_balanced() && sim.lease_durations() == [6; 2], "{latency} s");
    }
    Ok(())
}

#[test]
fn a_member_stays_active_while_it_lengthens_its_lease() -> Outcome {
    let mut sim = ring(3)?;
    sim.etcd_latency = seconds(2.4);
    let all_active = |sim: &Simulation| sim.store.snapshot().members().all(|(_, member)| member.active);
    sim.run_until(seconds(30.0), |sim| {
        !all_active(sim) || sim.lease_durations() == [18; 3] && sim.is_balanced()
    })?;
    assert!(all_active(&sim));
    Ok(())
}

#[test]
fn many_members_start_at_once_and_lose_nothing() -> Outcome {
    let mut sim = Simulation::new(1);
    sim.etcd_latency = seconds(0.5);
    (0..16).for_each(|number| _ = sim.start(&format!("shoal-{number}"), ReplicaConfig::default()));
    sim.run_until(seconds(20.0), Simulation::is_balanced)?;
    sim.granted.fill(0);
    sim.start("shoal-16", ReplicaConfig::default());
    sim.run(seconds(60.0))?;
    assert!(sim.is_balanced() && sim.moved().len() == 15, "{:?}", sim.shares());
    Ok(())
}

#[test]
fn a_lagging_member_hands_over_and_comes_back() -> Outcome {
    let mut sim = ring(3)?;
    sim.run(seconds(10.0))?;
    sim.replicas[0].lagging = sim.now..sim.now + seconds(20.0);
    sim.run_until(seconds(9.0), |sim| sim.shares() == [0, 128, 128])?;
    assert!(sim.standby("shoal-0").unwrap().contains("cache of pods is behind"));
    assert!(sim.run_until(seconds(45.0), Simulation::is_balanced)? > seconds(40.0));
    Ok(())
}

#[test]
fn a_lagging_member_and_a_drained_one_do_not_keep_yielding_to_each_other() -> Outcome {
    let mut sim = ring(3)?;
    sim.run(seconds(10.0))?;
    sim.drain(0, true)?;
    sim.replicas[1].lagging = sim.now..sim.now + seconds(50.0);
    sim.run_until(seconds(9.0), |sim| sim.shares() == [0, 0, 256])?;
    sim.run(seconds(2.0))?;
    sim.replicas[2].running = false;
    sim.run_served(seconds(30.0), seconds(8.0))?;
    assert_eq!(sim.shares(), [256, 0]);
    Ok(())
}

#[test]
fn members_do_not_hand_over_to_a_peer_that_is_current_only_because_it_was_idle() -> Outcome {
    let mut sim = ring(3)?;
    sim.run(seconds(10.0))?;
    sim.replicas[0].lagging = sim.now..sim.now + seconds(10.0);
    sim.run_until(seconds(9.0), |sim| sim.shares()[0] == 0)?;
    sim.run(seconds(22.0))?;
    sim.replicas[1..].iter_mut().for_each(|replica| replica.lagging = sim.now..sim.now + seconds(20.0));
    let end = sim.now + seconds(90.0);
    sim.run_until(seconds(91.0), |sim| sim.now >= end || sim.shares()[0] > 86)?;
    assert!(sim.is_balanced(), "{:?}", sim.shares());
    Ok(())
}

#[test]
fn a_member_that_is_alone_at_work_for_a_moment_adds_no_controller_to_the_ring() -> Outcome {
    let mut sim = ring(2)?;
    sim.start("shoal-2", running(&["a", "extra"]));
    for drained in [true, false] {
        sim.run(seconds(3.0))?;
        (0..2).try_for_each(|id| sim.drain(id, drained))?;
    }
    sim.run_until(seconds(3.0), Simulation::is_balanced).map(drop)
}

#[test]
fn if_all_lag_alike_nothing_moves() -> Outcome {
    let mut sim = ring(3)?;
    sim.run(seconds(10.0))?;
    for (id, replica) in sim.replicas.iter_mut().enumerate() {
        replica.lagging = sim.now + seconds(id as f64)..sim.now + seconds(20.0 + 10.0 * id as f64);
    }
    sim.run(seconds(100.0))?;
    assert!(sim.is_balanced() && sim.moved().is_empty());
    Ok(())
}

#[test]
fn a_flapping_member_waits_ever_longer_until_it_is_stable() -> Outcome {
    let (mut sim, mut id) = (ring(3)?, 0);
    for expected in [0.0, 15.0, 30.0, 60.0] {
        id = sim.restart(id, "shoal-0", ReplicaConfig::default());
        let waited =
            sim.run_until(seconds(expected + 7.0), |sim| sim.is_balanced() && sim.passing(id).len() > 80)?;
        assert!(waited >= seconds(expected), "{waited:?}");
    }
    sim.run(seconds(601.0))?;
    sim.restart(id, "shoal-0", ReplicaConfig::default());
    sim.run_until(seconds(7.0), Simulation::is_balanced).map(drop)
}

#[test]
fn a_flapping_member_does_not_wait_if_it_is_needed() -> Outcome {
    let (mut sim, mut id) = (ring(1)?, 0);
    for _ in 0..4 {
        id = sim.restart(id, "shoal-0", ReplicaConfig::default());
        sim.run_until(seconds(8.0), Simulation::is_balanced)?;
    }
    Ok(())
}

#[test]
fn a_member_that_lacks_a_controller_stands_by_while_another_has_it() -> Outcome {
    let mut sim = ring_of(&[running(&["a", "b"])])?;
    let unready = sim.start("shoal-1", running(&["b"]));
    sim.replicas[unready].unready_until = sim.now + seconds(10.0);
    sim.start("shoal-2", running(&["b"]));
    sim.run_served(seconds(20.0), seconds(1.0))?;
    assert_eq!(sim.shares(), [256, 0, 0]);
    assert_eq!(sim.standby("shoal-2").unwrap(), "it lacks controllers that the ring runs: a");

    // The others work while it restarts, and the ring does not forget its controller meanwhile.
    sim.send(0, Input::Leave);
    sim.run_until(seconds(1.0), |sim| sim.shares() == [128, 128])?;
    sim.run(seconds(60.0))?;
    sim.granted_with_revisions = 0;
    let back = sim.start("shoal-0", running(&["a", "b"]));
    sim.run_until(seconds(3.0), |sim| sim.shares() == [0, 0, 256])?;
    assert_eq!(sim.granted_with_revisions, 0);
    sim.run(seconds(1.0))?;
    sim.run_served(seconds(5.0), seconds(1.0))?;

    sim.send(back, Input::Leave);
    sim.run(seconds(305.0))?;
    assert_eq!(sim.store.snapshot().table().unwrap().controllers, ["b".into()].into());
    Ok(())
}

#[test]
fn a_majority_with_other_controllers_stops_none_that_run() -> Outcome {
    let mut sim = ring(1)?;
    sim.start("shoal-1", running(&["b"]));
    sim.start("shoal-2", running(&["b"]));
    sim.run_served(seconds(20.0), seconds(1.0))
}

#[test]
fn rolling_changes_of_controllers_and_flags_complete() -> Outcome {
    let other_flag = ReplicaConfig { flag: "new", ..running(&["a", "b"]) };
    for new in [running(&["a"]), running(&["a", "b", "c"]), running(&["a", "c"]), other_flag] {
        let mut sim = ring_of(&vec![running(&["a", "b"]); 3])?;
        for id in 0..3 {
            sim.send(id, Input::Leave);
            sim.run_served(seconds(3.0), seconds(1.5))?;
            sim.start(&format!("shoal-{id}"), new.clone());
            sim.run_served(seconds(5.0), seconds(1.5))?;
        }
        let expected = Some(new.controllers.iter().map(|&name| name.into()).collect());
        assert!(sim.is_balanced() && sim.replicas[3..].iter().all(|replica| replica.serving == expected));
    }
    Ok(())
}

#[test]
fn a_member_with_another_flag_stands_by_for_a_majority() -> Outcome {
    let mut sim =
        ring_of(&[ReplicaConfig::default(), ReplicaConfig { flag: "other", ..ReplicaConfig::default() }])?;
    let disputed = |sim: &Simulation| {
        Vec::from_iter(sim.replicas.iter().map(|replica| replica.machine.problems().disputed_flags.len()))
    };
    assert_eq!(disputed(&sim), [1, 1]);
    sim.start("shoal-2", ReplicaConfig::default());
    sim.run(seconds(3.0))?;
    assert_eq!((sim.shares(), disputed(&sim)), (vec![128, 0, 128], vec![0, 1, 0]));
    assert_eq!(sim.standby("shoal-1").unwrap(), "most members have another --flag");
    Ok(())
}

#[test]
fn a_ring_that_cannot_work_lets_a_standby_kcm_in() -> Outcome {
    let mut sim = ring(3)?;
    sim.kcm = Some(StockKcm::default());
    sim.refuses_ring_writes = true;
    sim.run_until(seconds(30.0), Simulation::kcm_acts)?;

    let mut sim = ring(3)?;
    sim.kcm = Some(StockKcm::default());
    for id in 0..3 {
        assert!(!sim.kcm_acts());
        sim.replicas[id].lagging = sim.now..Duration::MAX / 2;
        sim.run(seconds(85.0))?;
    }
    assert!(sim.kcm_acts());
    Ok(())
}

#[test]
fn without_a_standby_kcm_the_ring_goes_on_with_what_it_can_do() -> Outcome {
    let mut sim = ring(3)?;
    sim.replicas.iter_mut().for_each(|replica| replica.lagging = sim.now..Duration::MAX / 2);
    sim.run_until(seconds(80.0), |sim| sim.shares() == [0; 3])?;
    sim.run_until(seconds(25.0), Simulation::is_balanced).map(drop)
}
