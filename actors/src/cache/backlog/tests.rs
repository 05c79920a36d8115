use super::*;

const MS: Duration = Duration::from_millis(1);

#[test]
fn a_gap_between_two_queues_does_not_end_the_backlog() {
    let (backlog, start) = (Backlog::default(), Instant::now());
    backlog.on_queue_length(0, MAX_WAITING, start);
    assert!(backlog.has_ended(start));
    backlog.on_queue_length(0, 500, start);
    let emptied = start + QUIET_PERIOD * 4;
    assert!(backlog.is_active(emptied) && !backlog.has_ended(emptied));
    backlog.on_queue_length(500, 0, emptied);
    let soon = emptied + QUIET_PERIOD / 2;
    backlog.on_queue_length(MAX_WAITING, 0, soon);
    assert!(!backlog.is_active(soon) && !backlog.has_ended(soon));
    assert!(backlog.has_ended(emptied + QUIET_PERIOD));
}

fn run(backlog: &Backlog, start: Instant, changes_a_second: usize, latencies: &[u32]) -> Instant {
    run_with(backlog, start, changes_a_second, latencies, &["Pod", "ReplicaSet"])
}

/// Runs for 20 s, with ten writes of each kind a second whose latencies repeat, and returns when that ended.
fn run_with(
    backlog: &Backlog,
    start: Instant,
    changes_a_second: usize,
    latencies: &[u32],
    kinds: &[&str],
) -> Instant {
    for (step, latency) in (0..200).zip(latencies.iter().cycle()) {
        backlog.on_changes(changes_a_second / 10, start + 100 * MS * step);
        for &kind in kinds {
            backlog.on_write(kind.into(), Method::POST, *latency * MS, start + 100 * MS * step);
        }
    }
    start + 20_000 * MS
}

#[test]
fn empty_queues_hide_no_backlog_at_the_api_server() {
    let cases: [(&str, usize, &[u32], bool); _] = [
        ("busy, and writes queue", 300, &[5, 40, 30, 60], true),
        ("busy, with room to spare", 3000, &[5, 6, 9, 7], false),
        ("busy, with a slow write now and then", 3000, &[5, 6, 9, 500], false),
        ("busy, and far away", 300, &[200, 230, 210], false),
        ("busy, and fast writes jitter", 300, &[2, 7, 9, 12], false),
        ("quiet, and writes are slow", 80, &[5, 40, 30, 60], false),
    ];
    for (case, rate, latencies, expected) in cases {
        let backlog = Backlog::default();
        let end = run(&backlog, Instant::now(), rate, latencies);
        assert_eq!(backlog.is_active(end), expected, "{case}");
    }
}

#[test]
fn it_ends_when_the_cluster_calms_down_or_writes_are_quick_again() {
    let backlog = Backlog::default();
    let end = run(&backlog, Instant::now(), 300, &[5, 40, 30, 60]);
    assert!(!backlog.has_ended(end) && backlog.has_ended(end + 2500 * MS));
    let end = run(&backlog, end + 2500 * MS, 300, &[5, 40, 30, 60]);
    assert!(!backlog.has_ended(end) && backlog.has_ended(run(&backlog, end, 300, &[5, 6])));
}

#[test]
fn a_slow_webhook_for_one_kind_is_no_backlog() {
    let backlog = Backlog::default();
    let end = run(&backlog, Instant::now(), 300, &[5]);
    assert!(!backlog.is_active(run_with(&backlog, end, 300, &[40], &["Pod"])));
}

#[test]
fn a_429_in_a_busy_cluster_is_a_backlog() {
    let backlog = Backlog::default();
    let end = run(&backlog, Instant::now(), 300, &[5]);
    assert!(!backlog.is_active(end));
    backlog.on_throttled(end);
    assert!(backlog.is_active(end));
}

#[test]
fn the_latencies_of_kinds_that_come_and_go_do_not_pile_up() {
    let (backlog, now) = (Backlog::default(), Instant::now());
    for number in 0..MAX_WRITE_KINDS * 2 {
        backlog.on_write(format!("Kind{number}").into(), Method::DELETE, MS, now);
    }
    assert!(backlog.0.lock().latencies.len() <= MAX_WRITE_KINDS);
}
