//! One scenario each, on a reliable network. Times are virtual, so they are exact and can be asserted.

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;

use super::*;
use crate::leases::{KcmLease, LeaseContent, LeaseKey, kcm_lease};

pub(super) type Outcome = Result<(), Violation>;

pub(super) fn ring_of(configs: &[ReplicaConfig]) -> Result<Simulation, Violation> {
    let mut sim = Simulation::new(1);
    for (number, config) in configs.iter().enumerate() {
        sim.start(&format!("shoal-{number}"), config.clone());
    }
    sim.run(seconds(3.0))?;
    assert!(sim.is_balanced(), "{:?}", sim.shares());
    sim.granted.fill(0);
    sim.granted_with_revisions = 0;
    Ok(sim)
}

pub(super) fn ring(size: usize) -> Result<Simulation, Violation> {
    ring_of(&vec![ReplicaConfig::default(); size])
}

impl Simulation {
    /// The partitions granted since the ring settled, each of which must have been granted once.
    pub(super) fn moved(&self) -> BTreeSet<usize> {
        assert!(self.granted.iter().all(|&times| times <= 1), "a partition moved twice");
        (0..PARTITIONS).filter(|&partition| self.granted[partition] == 1).collect()
    }

    fn owners(&self) -> Vec<Option<crate::ids::Incarnation>> {
        self.store.snapshot().table().unwrap().owners().collect()
    }

    fn kcm_lease_is_free(&self) -> bool {
        self.store.leases[&LeaseKey::Kcm].content == LeaseContent::Kcm(KcmLease::Free)
    }
}

#[test]
fn a_fourth_replica_takes_64_partitions_and_nothing_else_moves() -> Outcome {
    let mut sim = ring(3)?;
    let fourth = sim.start("shoal-3", ReplicaConfig::default());
    sim.run(seconds(3.0))?;
    assert_eq!(sim.shares(), [64; 4]);
    assert_eq!(sim.moved(), sim.passing(fourth));
    assert_eq!(sim.granted_with_revisions, 64);
    Ok(())
}

#[test]
fn a_leaver_hands_over_its_own_partitions_at_once() -> Outcome {
    for (watches, peers, limit) in
        [(true, true, 0.2), (true, false, 0.2), (false, true, 1.0), (false, false, 2.0)]
    {
        let mut sim = ring(4)?;
        sim.peers_reachable = peers;
        if !watches {
            sim.replicas.iter_mut().for_each(|replica| replica.unwatched_until = Duration::MAX);
        }
        let leavers = sim.passing(0);
        sim.send(0, Input::Leave);
        sim.run_until(seconds(limit), |sim| !sim.replicas[0].running && sim.is_balanced())?;
        sim.run(seconds(3.0))?;
        assert_eq!((sim.moved(), sim.granted_with_revisions), (leavers, 64));
        assert!(!sim.kcm_lease_is_free());
    }
    Ok(())
}

#[test]
fn a_drained_replica_hands_over_cleanly_and_stays_a_member() -> Outcome {
    let mut sim = ring(4)?;
    let held = sim.passing(0);
    sim.drain(0, true)?;
    sim.run_until(seconds(0.3), Simulation::is_balanced)?;
    sim.run(seconds(20.0))?;
    assert_eq!((sim.moved(), sim.granted_with_revisions), (held, 64));
    let status = sim.replicas[0].machine.status(sim.clock(0));
    assert!(status.joined && status.partitions == 0 && status.members == 4);
    sim.drain(0, false)?;
    sim.run_until(seconds(0.3), |sim| sim.shares() == [64; 4]).map(drop)
}

#[test]
fn drains_never_leave_the_ring_without_an_owner() -> Outcome {
    let mut sim = ring(2)?;
    sim.drain(0, true)?;
    sim.drain(1, true)?;
    sim.run(seconds(3.0))?;
    assert_eq!(sim.shares(), [128, 128]);
    sim.drain(1, false)?;
    sim.run_until(seconds(0.5), |sim| sim.shares() == [0, 256])?;
    sim.replicas[1].running = false;
    sim.run_until(seconds(6.5), |sim| sim.shares() == [256])?;
    sim.start("shoal-2", ReplicaConfig::default());
    sim.run_until(seconds(3.0), |sim| sim.shares() == [0, 256]).map(drop)
}

#[test]
fn a_killed_replica_is_replaced_after_one_duration_and_can_return() -> Outcome {
    let mut sim = ring(3)?;
    let orphans = sim.passing(0);
    sim.replicas[0].running = false;
    assert!(sim.run_until(seconds(6.5), Simulation::is_balanced)? >= seconds(4.8));
    assert_eq!((sim.moved(), sim.granted_with_revisions), (orphans, 0));
    sim.replicas[1].running = false;
    sim.start("shoal-1", ReplicaConfig::default());
    sim.run_until(seconds(6.5), Simulation::is_balanced)?;
    assert_eq!(sim.shares(), [128, 128]);
    Ok(())
}

#[test]
fn a_replica_that_is_proved_dead_is_replaced_at_once() -> Outcome {
    for size in [1, 3] {
        let mut sim = ring(size)?;
        sim.replicas[0].running = false;
        let successor = sim.start_successor(0);
        // Peers do not wait for the successor's caches.
        sim.replicas[successor].unready_until = if size > 1 { Duration::MAX } else { Duration::ZERO };
        sim.run_until(seconds(0.5), |sim| sim.shares().iter().sum::<usize>() == PARTITIONS)?;
        assert_eq!(sim.granted_with_revisions, 0);
    }
    Ok(())
}

#[test]
fn a_proof_of_death_spares_a_namesake() -> Outcome {
    let mut sim = ring(2)?;
    sim.replicas[0].running = false;
    let namesake = sim.start("shoal-0", ReplicaConfig::default());
    sim.run_until(seconds(7.0), Simulation::is_balanced)?;
    let incarnation =
        |sim: &Simulation| sim.replicas[namesake].machine.status(sim.clock(namesake)).incarnation;
    let before = incarnation(&sim);
    sim.start_successor(0);
    sim.run(seconds(3.0))?;
    assert!(sim.is_open(namesake) && incarnation(&sim) == before);
    Ok(())
}

#[test]
fn a_false_proof_of_death_is_caught() -> Outcome {
    let mut sim = ring(3)?;
    sim.replicas[0].cut_off_until = Duration::MAX;
    sim.start_successor(0);
    assert!(sim.run(seconds(3.0)).unwrap_err().contains("two gates"));
    Ok(())
}

#[test]
fn after_an_outage_of_any_length_everyone_resumes_what_they_held() -> Outcome {
    for length in [2.0, 3.5, 4.5, 5.5, 7.0, 20.0] {
        let mut sim = ring(3)?;
        let owners = sim.owners();
        sim.outage_until = sim.now + seconds(length);
        // Replicas do not all find their way back at the same moment.
        sim.replicas[0].cut_off_until = sim.outage_until + seconds(1.0);
        sim.run(seconds(length + 8.0))?;
        assert!(sim.is_balanced() && sim.owners() == owners, "after {length} s");
    }
    Ok(())
}

#[test]
fn renewals_that_hang_do_not_close_the_gate() -> Outcome {
    let mut sim = ring(3)?;
    sim.flakiness = 1.0;
    sim.run(seconds(2.0))?;
    sim.flakiness = 0.0;
    sim.run(seconds(20.0))?;
    assert!(sim.is_balanced() && sim.moved().is_empty());
    Ok(())
}

#[test]
fn a_hung_host_loses_its_partitions() -> Outcome {
    let mut sim = ring(2)?;
    sim.replicas[0].host_hung_until = sim.now + seconds(15.0);
    sim.run_until(seconds(13.0), |sim| sim.shares() == [0, 256])?;
    sim.run_until(seconds(6.0), |sim| sim.shares() == [128, 128]).map(drop)
}

#[test]
fn leaving_is_bounded_without_an_api_server() -> Outcome {
    let mut sim = ring(2)?;
    sim.outage_until = Duration::MAX;
    sim.send(0, Input::Leave);
    sim.run_until(seconds(6.5), |sim| !sim.replicas[0].running).map(drop)
}

#[test]
fn the_ring_and_kcm_take_turns() -> Outcome {
    let mut sim = ring(3)?;
    sim.kcm = Some(StockKcm::default());
    sim.run(seconds(20.0))?;
    assert!(sim.is_balanced() && !sim.kcm_acts());

    (0..3).for_each(|id| sim.send(id, Input::Leave));
    sim.run_until(seconds(0.5), |sim| sim.running().is_empty())?;
    sim.run_until(StockKcm::PERIOD, Simulation::kcm_acts)?;

    let next = sim.start("shoal-0", ReplicaConfig::default());
    sim.run(seconds(20.0))?;
    let status = sim.replicas[next].machine.status(sim.clock(next));
    assert!(status.joined && status.waiting_for_kcm && !status.gate_open);
    (sim.kcm, sim.granted_with_revisions) = (None, 0);
    assert!(sim.run_until(seconds(16.5), Simulation::is_balanced)? >= seconds(12.5));
    assert_eq!(sim.granted_with_revisions, 0);
    Ok(())
}

#[test]
fn a_lease_that_was_handed_back_is_left_to_kcm_until_it_is_handed_over() -> Outcome {
    let assign = |sim: &mut Simulation, holder: &str| {
        let mut lease = Lease::clone(&sim.store.leases[&LeaseKey::Kcm].lease);
        lease.spec.get_or_insert_default().holder_identity = Some(holder.into());
        lease.annotations_mut().insert(kcm_lease::HANDED_BACK.into(), "true".into());
        sim.store.write(LeaseKey::Kcm, lease);
    };
    let mut sim = ring(3)?;
    sim.kcm = Some(StockKcm::default());
    assign(&mut sim, kcm_lease::HAND_BACK);
    sim.run_until(seconds(19.0), Simulation::kcm_acts)?;
    sim.kcm = None;
    sim.run(seconds(60.0))?;
    assert_eq!(sim.shares(), [0; 3]);

    assign(&mut sim, kcm_lease::HAND_OVER);
    sim.run_until(seconds(17.0), Simulation::is_balanced)?;
    assert!(!sim.store.leases[&LeaseKey::Kcm].lease.annotations().contains_key(kcm_lease::HANDED_BACK));

    assign(&mut sim, kcm_lease::HAND_BACK);
    sim.run_until(seconds(5.0), |sim| sim.shares() == [0; 3])?;
    sim.store.delete(LeaseKey::Kcm);
    sim.run_until(seconds(17.0), Simulation::is_balanced).map(drop)
}

#[test]
fn beside_kcm_only_members_that_ignore_its_lease_own_partitions() -> Outcome {
    let mut sim = ring_of(&[ReplicaConfig { leader_elect: false, ..ReplicaConfig::default() }])?;
    sim.kcm = Some(StockKcm::default());
    sim.run_until(seconds(3.0), Simulation::kcm_acts)?;
    sim.start("shoal-1", ReplicaConfig::default());
    sim.run(seconds(5.0))?;
    assert_eq!(sim.shares(), [256, 0]);
    Ok(())
}

#[test]
fn other_settings_stop_a_newcomer_and_idle_a_member() -> Outcome {
    let mut sim = ring(1)?;
    sim.store.overwrite(LeaseKey::Table, r#"{"format":2,"partitions":256,"hash":1}"#);
    let newcomer = sim.start("shoal-1", ReplicaConfig::default());
    sim.run(seconds(3.0))?;
    let failure = sim.replicas[newcomer].failure.as_ref().unwrap().to_string();
    assert!(failure.contains("has format 2") && failure.contains("needs format 1"), "{failure}");
    assert_eq!((sim.shares(), &sim.replicas[0].failure), (vec![0], &None));
    Ok(())
}

#[test]
fn a_restored_etcd_makes_everyone_start_afresh() -> Outcome {
    for bump_revision in [true, false] {
        let mut sim = ring(2)?;
        let backup = sim.store.clone();
        sim.start("shoal-2", ReplicaConfig::default());
        sim.run(seconds(5.0))?;
        sim.restore(backup, bump_revision)?;
        sim.run_until(seconds(15.0), Simulation::is_balanced)?;
        assert!(sim.replicas[..2].iter().all(|replica| replica.rewinds == 1));
    }
    Ok(())
}

#[test]
fn a_gate_without_a_margin_is_caught() -> Outcome {
    let cut_off_slow_replica = |timing| {
        let mut sim = ring_of(&[
            ReplicaConfig { timing, rate: 0.9, ..ReplicaConfig::default() },
            ReplicaConfig::default(),
        ])?;
        sim.replicas[0].cut_off_until = Duration::MAX;
        sim.run(seconds(10.0))
    };
    let timing = ReplicaConfig::default().timing;
    assert!(
        cut_off_slow_replica(LeaseTiming { term: timing.duration, ..timing })
            .unwrap_err()
            .contains("two gates")
    );
    cut_off_slow_replica(timing)
}

#[test]
fn a_gate_that_outlasts_kcms_lease_is_caught() -> Outcome {
    let outage_beside_kcm = |timing| {
        let mut sim = ring_of(&[ReplicaConfig { timing, ..ReplicaConfig::default() }])?;
        sim.kcm = Some(StockKcm::default());
        sim.replicas[0].cut_off_until = Duration::MAX;
        sim.run(seconds(30.0))
    };
    let timing = LeaseTiming::new(seconds(60.0));
    assert!(
        outage_beside_kcm(LeaseTiming { kcm_term: seconds(30.0), ..timing })
            .unwrap_err()
            .contains("beside KCM")
    );
    outage_beside_kcm(timing)
}
