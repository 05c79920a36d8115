//! One story each, on a calm network. Times are virtual, so they are exact and can be asserted.

use super::*;
use crate::record::{KcmLease, Record};

type Outcome = Result<(), Violation>;

fn ring_of(setups: &[Setup]) -> Result<World, Violation> {
    let mut world = World::new(1);
    for (number, setup) in setups.iter().enumerate() {
        world.start(&format!("shoal-{number}"), setup.clone());
    }
    world.run(seconds(3.0))?;
    assert!(world.is_balanced(), "{:?}", world.shares());
    world.granted.fill(0);
    world.granted_with_marks = 0;
    Ok(world)
}

fn ring(size: usize) -> Result<World, Violation> {
    ring_of(&vec![Setup::default(); size])
}

impl World {
    /// The partitions granted since the ring settled, each of which must have been granted once.
    fn moved(&self) -> BTreeSet<usize> {
        assert!(self.granted.iter().all(|&times| times <= 1), "a partition moved twice");
        (0..PARTITIONS).filter(|&partition| self.granted[partition] == 1).collect()
    }

    fn owners(&self) -> Vec<Option<crate::Incarnation>> {
        self.store.snapshot().table().unwrap().owners().collect()
    }

    fn kcm_lease_is_free(&self) -> bool {
        self.store.leases[&LeaseKey::Kcm].record == Record::Kcm(KcmLease::Free)
    }
}

#[test]
fn a_fourth_replica_takes_64_partitions_and_nothing_else_moves() -> Outcome {
    let mut world = ring(3)?;
    let fourth = world.start("shoal-3", Setup::default());
    world.run(seconds(3.0))?;
    assert_eq!(world.shares(), [64; 4]);
    assert_eq!(world.moved(), world.passing(fourth));
    assert_eq!(world.granted_with_marks, 64);
    Ok(())
}

#[test]
fn a_leaver_hands_over_its_own_partitions_at_once() -> Outcome {
    for (watches, peers, limit) in
        [(true, true, 0.2), (true, false, 0.2), (false, true, 1.0), (false, false, 2.0)]
    {
        let mut world = ring(4)?;
        world.peers_reachable = peers;
        if !watches {
            world.replicas.iter_mut().for_each(|replica| replica.unwatched_until = Duration::MAX);
        }
        let leavers = world.passing(0);
        world.send(0, Input::Leave);
        world.run_until(seconds(limit), |world| !world.replicas[0].running && world.is_balanced())?;
        world.run(seconds(3.0))?;
        assert_eq!((world.moved(), world.granted_with_marks), (leavers, 64));
        assert!(!world.kcm_lease_is_free());
    }
    Ok(())
}

#[test]
fn a_drained_replica_hands_over_cleanly_and_stays_a_member() -> Outcome {
    let mut world = ring(4)?;
    let held = world.passing(0);
    world.drain(0, true)?;
    world.run_until(seconds(0.3), World::is_balanced)?;
    world.run(seconds(20.0))?;
    assert_eq!((world.moved(), world.granted_with_marks), (held, 64));
    let status = world.replicas[0].machine.status(world.clock(0));
    assert!(status.joined && status.partitions == 0 && status.members == 4);
    world.drain(0, false)?;
    world.run_until(seconds(0.3), |world| world.shares() == [64; 4]).map(drop)
}

#[test]
fn drains_never_leave_the_ring_without_an_owner() -> Outcome {
    let mut world = ring(2)?;
    world.drain(0, true)?;
    world.drain(1, true)?;
    world.run(seconds(3.0))?;
    assert_eq!(world.shares(), [128, 128]);
    world.drain(1, false)?;
    world.run_until(seconds(0.5), |world| world.shares() == [0, 256])?;
    world.replicas[1].running = false;
    world.run_until(seconds(6.5), |world| world.shares() == [256])?;
    world.start("shoal-2", Setup::default());
    world.run_until(seconds(3.0), |world| world.shares() == [0, 256]).map(drop)
}

#[test]
fn a_killed_replica_is_replaced_after_one_duration_and_can_return() -> Outcome {
    let mut world = ring(3)?;
    let orphans = world.passing(0);
    world.replicas[0].running = false;
    assert!(world.run_until(seconds(6.5), World::is_balanced)? >= seconds(4.8));
    assert_eq!((world.moved(), world.granted_with_marks), (orphans, 0));
    world.replicas[1].running = false;
    world.start("shoal-1", Setup::default());
    world.run_until(seconds(6.5), World::is_balanced)?;
    assert_eq!(world.shares(), [128, 128]);
    Ok(())
}

#[test]
fn after_an_outage_of_any_length_everyone_resumes_what_they_held() -> Outcome {
    for length in [2.0, 3.5, 4.5, 5.5, 7.0, 20.0] {
        let mut world = ring(3)?;
        let owners = world.owners();
        world.outage_until = world.now + seconds(length);
        // Replicas do not all find their way back at the same moment.
        world.replicas[0].cut_off_until = world.outage_until + seconds(1.0);
        world.run(seconds(length + 8.0))?;
        assert!(world.is_balanced() && world.owners() == owners, "after {length} s");
    }
    Ok(())
}

#[test]
fn renewals_that_hang_do_not_close_the_gate() -> Outcome {
    let mut world = ring(3)?;
    world.flakiness = 1.0;
    world.run(seconds(2.0))?;
    world.flakiness = 0.0;
    world.run(seconds(20.0))?;
    assert!(world.is_balanced() && world.moved().is_empty());
    Ok(())
}

#[test]
fn a_hung_host_loses_its_partitions() -> Outcome {
    let mut world = ring(2)?;
    world.replicas[0].host_hung_until = world.now + seconds(15.0);
    world.run_until(seconds(13.0), |world| world.shares() == [0, 256])?;
    world.run_until(seconds(6.0), |world| world.shares() == [128, 128]).map(drop)
}

#[test]
fn leaving_is_bounded_without_an_api_server() -> Outcome {
    let mut world = ring(2)?;
    world.outage_until = Duration::MAX;
    world.send(0, Input::Leave);
    world.run_until(seconds(6.5), |world| !world.replicas[0].running).map(drop)
}

#[test]
fn the_mesh_and_kcm_take_turns() -> Outcome {
    let mut world = ring(3)?;
    world.kcm = Some(StockKcm::default());
    world.run(seconds(20.0))?;
    assert!(world.is_balanced() && !world.kcm_acts());

    (0..3).for_each(|id| world.send(id, Input::Leave));
    world.run_until(seconds(0.5), |world| world.running().is_empty())?;
    world.run_until(StockKcm::PERIOD, World::kcm_acts)?;

    let next = world.start("shoal-0", Setup::default());
    world.run(seconds(20.0))?;
    let status = world.replicas[next].machine.status(world.clock(next));
    assert!(status.joined && status.waiting_for_kcm && !status.gate_open);
    (world.kcm, world.granted_with_marks) = (None, 0);
    assert!(world.run_until(seconds(16.5), World::is_balanced)? >= seconds(12.5));
    assert_eq!(world.granted_with_marks, 0);
    Ok(())
}

#[test]
fn beside_kcm_only_members_that_ignore_its_lease_own_partitions() -> Outcome {
    let mut world = ring_of(&[Setup { leader_elect: false, ..Setup::default() }])?;
    world.kcm = Some(StockKcm::default());
    world.run_until(seconds(3.0), World::kcm_acts)?;
    world.start("shoal-1", Setup::default());
    world.run(seconds(5.0))?;
    assert_eq!(world.shares(), [256, 0]);
    Ok(())
}

#[test]
fn members_serve_the_controllers_that_they_have_in_common() -> Outcome {
    let running = |controllers| Setup { controllers, ..Setup::default() };
    let mut world = ring_of(&[running(&["a", "b"]), running(&["b", "c"])])?;
    assert!(world.replicas.iter().all(|replica| replica.serving == Some(["b".into()].into())));
    world.send(0, Input::Leave);
    world.run(seconds(1.0))?;
    let agreed: BTreeSet<ControllerName> = ["b".into(), "c".into()].into();
    assert_eq!(world.store.snapshot().table().unwrap().controllers, agreed);
    assert_eq!(world.replicas[1].serving, Some(agreed));
    Ok(())
}

#[test]
fn other_settings_stop_a_newcomer_and_idle_a_member() -> Outcome {
    let mut world = ring(1)?;
    world.store.overwrite(LeaseKey::Table, r#"{"format":2,"partitions":256,"hash":1}"#);
    let newcomer = world.start("shoal-1", Setup::default());
    world.run(seconds(3.0))?;
    let failure = world.replicas[newcomer].failure.as_ref().unwrap().to_string();
    assert!(failure.contains("has format 2") && failure.contains("needs format 1"), "{failure}");
    assert_eq!((world.shares(), &world.replicas[0].failure), (vec![0], &None));
    Ok(())
}

#[test]
fn a_restored_etcd_makes_everyone_start_afresh() -> Outcome {
    for bump_revision in [true, false] {
        let mut world = ring(2)?;
        let backup = world.store.clone();
        world.start("shoal-2", Setup::default());
        world.run(seconds(5.0))?;
        world.restore(backup, bump_revision)?;
        world.run_until(seconds(15.0), World::is_balanced)?;
        assert!(world.replicas[..2].iter().all(|replica| replica.rewinds == 1));
    }
    Ok(())
}

#[test]
fn a_gate_without_a_margin_is_caught() -> Outcome {
    let cut_off_slow_replica = |timing| {
        let mut world = ring_of(&[Setup { timing, rate: 0.9, ..Setup::default() }, Setup::default()])?;
        world.replicas[0].cut_off_until = Duration::MAX;
        world.run(seconds(10.0))
    };
    let timing = Setup::default().timing;
    assert!(
        cut_off_slow_replica(Timing { term: timing.duration, ..timing }).unwrap_err().contains("two gates")
    );
    cut_off_slow_replica(timing)
}

#[test]
fn a_gate_that_outlasts_kcms_lease_is_caught() -> Outcome {
    let outage_beside_kcm = |timing| {
        let mut world = ring_of(&[Setup { timing, ..Setup::default() }])?;
        world.kcm = Some(StockKcm::default());
        world.replicas[0].cut_off_until = Duration::MAX;
        world.run(seconds(30.0))
    };
    let timing = Timing::new(seconds(60.0));
    assert!(
        outage_beside_kcm(Timing { kcm_term: seconds(30.0), ..timing }).unwrap_err().contains("beside KCM")
    );
    outage_beside_kcm(timing)
}
