use jiff::SignedDuration;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::*;

fn key(name: &str) -> Key {
    Key::synthetic("Thing", name)
}

/// A write of the controller `test`, `second` seconds into the test.
fn entry(second: i64, verb: &str, name: &str, owner: &str) -> HistoryEntry {
    let (controller, replica) = ("test".into(), "a".into());
    HistoryEntry {
        id: 0,
        time: Timestamp::UNIX_EPOCH + SignedDuration::from_secs(second),
        verb: verb.into(),
        object: key(name),
        deleted: (verb == "delete").then(|| name.into()),
        subresource: Text::default(),
        owners: [key(owner)].into(),
        reason: reason(&"é".repeat(5000)),
        is_destructive: verb == "delete",
        author: Some(Author { controller, replica, key: key("reconciled"), trace_id: TraceId::INVALID }),
    }
}

#[test]
fn a_deletion_is_someone_elses_only_if_no_replica_tells_of_it() {
    let seen = |second, name| HistoryEntry { author: None, ..entry(second, "delete", name, "") };
    // The ring ends a deletion that someone else began.
    let (own, forced) =
        (entry(2, "delete", "own", ""), HistoryEntry { deleted: None, ..entry(9, "delete", "other", "") });
    let mut told =
        [&own, &own, &forced, &seen(1, "own"), &seen(3, "own"), &seen(4, "other"), &seen(5, "other")]
            .map(Clone::clone);
    for seed in 0..200 {
        told.shuffle(&mut StdRng::seed_from_u64(seed));
        let history = History::default();
        told.iter().for_each(|entry| history.merge(entry.clone()));
        let found = Vec::from_iter(
            history.entries().iter().map(|it| (it.object.name.to_string(), it.author.is_some())),
        );
        assert_eq!(
            found,
            [("own".into(), true), ("other".into(), false), ("other".into(), true)],
            "seed {seed}"
        );
    }
}

#[test]
fn memory_is_bounded_and_creations_push_out_no_deletion() {
    let history = History::default();
    for (verb, start) in [("delete", 0), ("create", 10_000)] {
        (start..start + 10_000).for_each(|at| history.record(entry(at, verb, &at.to_string(), "")));
    }
    // A peer that still has an old entry must not push a newer one out.
    let before = history.entries();
    history.merge(entry(0, "delete", "0", ""));
    assert_eq!(history.entries(), before);
    let logs = history.logs.lock();
    for (log, newest) in [(&logs.destructive, "9999"), (&logs.others, "19999")] {
        assert_eq!(log.bytes, log.entries.values().map(|it| it.bytes()).sum::<usize>());
        assert!(log.bytes <= MAX_BYTES && log.entries.len() > 2000, "{}", log.entries.len());
        assert_eq!(log.entries.last_key_value().unwrap().1.object.name, newest);
    }
    assert_eq!(logs.deletions.len(), logs.destructive.entries.len());
}

#[test]
fn an_object_has_the_entries_of_all_below_it_though_they_are_gone() {
    let history = History::default();
    let entries = [("pod", "set"), ("set", "top"), ("top", "pod"), ("stranger", "other")];
    (0..).zip(entries).for_each(|(at, (name, owner))| history.record(entry(at, "delete", name, owner)));
    let about = |name| history.about(&key(name), &MetadataCache::default()).len();
    assert_eq!(["top", "other", "reconciled", "nothing"].map(about), [3, 1, 4, 0]);
}
