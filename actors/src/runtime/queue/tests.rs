use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::object::Key;
use crate::object::Kind;
use crate::object::tests::Pod;

const SECOND: Duration = Duration::from_secs(1);

fn key(text: &str) -> Key {
    let (namespace, name) = text.split_once('/').unwrap();
    Key::new(&Pod::resource(), &namespace.into(), &name.into())
}

fn order(queue: &mut WorkQueue, now: Instant) -> Vec<String> {
    std::iter::from_fn(|| queue.next(&Workers::new(None), now))
        .map(|item| format!("{}/{}", item.key.namespace, item.key.name))
        .collect()
}

/// Runs the one key `a/1` now, and ends its reconcile with `outcome`.
fn run(queue: &mut WorkQueue, now: Instant, outcome: RequeueDecision) -> WorkItem {
    queue.trigger(key("a/1"), Trigger::Change, now);
    let item = queue.next(&Workers::new(None), now).unwrap();
    queue.finish(key("a/1"), outcome, now);
    item
}

#[test]
fn triggers_during_a_reconcile_cause_exactly_one_more() {
    let (mut queue, now) = (WorkQueue::default(), Instant::now());
    queue.trigger(key("a/1"), Trigger::Change, now);
    assert_eq!(order(&mut queue, now), ["a/1"]);
    for trigger in [Trigger::Resync, Trigger::Change, Trigger::Change] {
        queue.trigger(key("a/1"), trigger, now);
    }
    assert!(queue.next(&Workers::new(None), now).is_none());
    queue.finish(key("a/1"), RequeueDecision::default(), now);
    assert_eq!(order(&mut queue, now), ["a/1"]);
    queue.finish(key("a/1"), RequeueDecision::default(), now);
    assert!(queue.entries.is_empty());
}

#[test]
fn changes_go_first_and_namespaces_take_turns() {
    let (mut queue, now) = (WorkQueue::default(), Instant::now());
    ["c/1", "b/1"].iter().for_each(|text| queue.trigger(key(text), Trigger::Resync, now));
    ["a/1", "a/2", "a/3", "b/1"].iter().for_each(|text| queue.trigger(key(text), Trigger::Change, now));
    assert_eq!(order(&mut queue, now), ["a/1", "b/1", "a/2", "a/3", "c/1"]);
}

#[test]
fn changes_do_not_starve_a_resync() {
    let (mut queue, now) = (WorkQueue::default(), Instant::now());
    queue.trigger(key("b/1"), Trigger::Resync, now);
    (0..100).for_each(|n| queue.trigger(key(&format!("a/{n}")), Trigger::Change, now));
    assert_eq!(order(&mut queue, now)[7], "b/1");
}

#[test]
fn failures_back_off_until_one_reconcile_succeeds() {
    let (mut queue, now) = (WorkQueue::default(), Instant::now());
    let mut delay = |result| {
        run(&mut queue, now, RequeueDecision { result, ..RequeueDecision::default() });
        queue.next_timer().map(|at| (at - now).as_millis())
    };
    let retry = ReconcileResult::Retry(Duration::MAX);
    assert_eq!([delay(retry), delay(retry), delay(retry)], [Some(5), Some(10), Some(20)]);
    assert_eq!((0..100).map(|_| delay(retry)).last(), Some(Some(300_000)));
    assert_eq!(delay(ReconcileResult::Retry(SECOND)), Some(1000));
    assert_eq!(
        [delay(ReconcileResult::Done), delay(retry), delay(ReconcileResult::Terminal)],
        [None, Some(5), None]
    );
}

#[test]
fn memory_outlives_a_failure_but_not_a_reconcile_that_drops_it() {
    let (mut queue, now) = (WorkQueue::default(), Instant::now());
    run(&mut queue, now, RequeueDecision { memory: Some(Arc::new(7)), ..RequeueDecision::default() });
    run(&mut queue, now, RequeueDecision { result: ReconcileResult::Terminal, ..RequeueDecision::default() });
    assert!(run(&mut queue, now, RequeueDecision::default()).memory.is_some());
    assert!(run(&mut queue, now, RequeueDecision::default()).memory.is_none());
}

#[test]
fn deferral_ends_with_the_backlog_or_at_its_limit() {
    const LONGEST_DEFERRAL: Duration = Duration::from_secs(5);
    let deferred = || RequeueDecision { deferred: Some(LONGEST_DEFERRAL), ..RequeueDecision::default() };
    let (mut queue, now) = (WorkQueue::default(), Instant::now());
    // Of several limits, the one that ends first holds.
    let patient = RequeueDecision { deferred: Some(LONGEST_DEFERRAL * 10), ..RequeueDecision::default() };
    assert!(run(&mut queue, now, patient).may_defer);
    assert!(run(&mut queue, now, deferred()).may_defer);
    assert!(run(&mut queue, now + SECOND, deferred()).may_defer);
    queue.fire_timers(now + LONGEST_DEFERRAL);
    assert!(!queue.next(&Workers::new(None), now + LONGEST_DEFERRAL).unwrap().may_defer);

    let mut queue = WorkQueue::default();
    run(&mut queue, now, deferred());
    queue.flush_deferred(now + SECOND);
    assert!(!queue.next(&Workers::new(None), now + SECOND).unwrap().may_defer);
}

#[test]
fn an_overdue_write_that_fails_is_retried_with_backoff_and_not_deferred_again() {
    let (mut queue, now) = (WorkQueue::default(), Instant::now());
    run(&mut queue, now, RequeueDecision { deferred: Some(SECOND), ..RequeueDecision::default() });
    let failed = RequeueDecision { result: ReconcileResult::Retry(SECOND), ..RequeueDecision::default() };
    let later = now + SECOND * 2;
    assert!(!run(&mut queue, later, failed).may_defer);
    assert!(queue.next_timer() > Some(later));
    assert!(!run(&mut queue, later, RequeueDecision::default()).may_defer);
    assert!(run(&mut queue, later, RequeueDecision::default()).may_defer);
}

#[test]
fn no_trigger_is_lost_and_no_key_runs_twice_at_once() {
    for seed in 0..200 {
        let (mut random, mut now) = (StdRng::seed_from_u64(seed), Instant::now());
        let mut queue = WorkQueue::default();
        let (mut owed, mut running) = (BTreeSet::new(), BTreeSet::new());
        for _ in 0..200 {
            now += SECOND / 10;
            let chosen = key(&format!("{}/{}", random.random_range(0..3), random.random_range(0..3)));
            match random.random_range(0..10) {
                0..4 => {
                    queue.trigger(
                        chosen.clone(),
                        if random.random() { Trigger::Change } else { Trigger::Resync },
                        now,
                    );
                    owed.insert(chosen);
                }
                4..6 => {
                    if let Some(item) = queue.next(&Workers::new(None), now) {
                        assert!(owed.remove(&item.key) && running.insert(item.key), "seed {seed}");
                    }
                }
                6..9 if running.remove(&chosen) => queue.finish(chosen, RequeueDecision::default(), now),
                9 => {
                    queue.forget(|key| key.namespace == chosen.namespace);
                    owed.retain(|key| key.namespace != chosen.namespace);
                }
                _ => {}
            }
            assert_eq!(queue.waiting(), owed.difference(&running).count(), "seed {seed}");
        }
        running.into_iter().for_each(|key| queue.finish(key, RequeueDecision::default(), now));
        let ran: BTreeSet<_> =
            std::iter::from_fn(|| queue.next(&Workers::new(None), now)).map(|item| item.key).collect();
        assert_eq!(ran, owed, "seed {seed}");
    }
}

#[test]
fn slow_keys_of_one_namespace_leave_workers_for_the_others() {
    // The limit that was set, and how many keys start in each namespace while all earlier ones are slow.
    for (limit, expected) in [(None, [16, 12, 8, 4, 0]), (Some(16), [16, 0, 0, 0, 0])] {
        let (mut queue, mut workers, now) = (WorkQueue::default(), Workers::new(limit), Instant::now());
        let started = ["a", "b", "c", "d", "e"].map(|namespace| {
            (0..40).for_each(|it| queue.trigger(key(&format!("{namespace}/{it}")), Trigger::Change, now));
            let start = || queue.next(&workers, now).inspect(|_| workers.begin());
            let items = Vec::from_iter(std::iter::from_fn(start));
            items.iter().for_each(|item| workers.note_slow(item.key.namespace.clone()));
            items.len()
        });
        assert_eq!(started, expected, "{limit:?}");
        (0..16).for_each(|_| workers.end(Some(&"a".into())));
        assert!(workers.has_room_for(&"a".into()));
    }
}
