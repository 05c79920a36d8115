//! Decides how far a quota's usage may be lowered.
//!
//! Admission raises `status.used` before the object is stored, and the caches show the object later still. Writing the
//! bare count in between would let the same quota be used twice. So each rise stays reserved on top of the count until
//! the count has caught up with it, or until it is old and a live check has found no object. What a deletion frees is
//! released at once.

use jiff::{SignedDuration, Timestamp};

use crate::views::quantity::Quantity;

/// How long an admitted object may take to be stored. No plugin or webhook runs after quota admission.
pub const MAX_STORE_DELAY: SignedDuration = SignedDuration::from_secs(2);

/// What is known of one resource's usage. The default, as after a handover, reserves all that the count does not
/// explain.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UsageEntry {
    /// The usage as it was last read or written.
    pub used: Quantity,
    /// The part of it that may belong to objects that were admitted and are not in the cache yet.
    reserved: Quantity,
    /// The part of `reserved` that was first seen after `since`.
    recent: Quantity,
    since: Timestamp,
}

impl UsageEntry {
    /// From when a live check can release the reserved amount.
    pub fn due(&self) -> Option<Timestamp> {
        self.since.checked_add(MAX_STORE_DELAY).ok().filter(|_| self.reserved > Quantity::ZERO)
    }

    /// The next entry, whose `used` should be written. `confirmed_live` says that `count` includes every object which
    /// existed at some time after [`UsageEntry::due`].
    pub fn next(self, used: Quantity, count: Quantity, confirmed_live: bool, now: Timestamp) -> Self {
        let [rise, unexplained] = [used - self.used, used - count].map(|it| it.max(Quantity::ZERO));
        let starts_over = confirmed_live || self.due().is_none();
        let reserved = (if confirmed_live { self.recent } else { self.reserved } + rise).min(unexplained);
        // Which of the objects have arrived is unknown, so take it to be the older ones.
        let recent = if starts_over { Quantity::ZERO } else { (self.recent + rise).min(reserved) };
        Self { used: count + reserved, reserved, recent, since: if starts_over { now } else { self.since } }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::testing::time;

    #[test]
    fn deletions_free_usage_at_once_and_admitted_usage_only_after_a_live_check() {
        // Second, usage as read, count, whether there was a live check, usage to write.
        let steps = [
            (0, 3, 3, false, 3),
            (1, 3, 2, false, 2),
            (2, 3, 2, false, 3),
            (3, 3, 1, false, 2),
            (3, 3, 1, false, 3),
            (4, 3, 1, true, 2),
            (6, 2, 1, true, 1),
            (7, 1, 4, false, 4),
        ];
        let mut entry = UsageEntry::default();
        for (second, used, count, confirmed_live, expected) in steps {
            entry = entry.next(Quantity::from(used), Quantity::from(count), confirmed_live, time(second));
            assert_eq!(entry.used, Quantity::from(expected), "at {second}");
        }
        assert_eq!(entry.due(), None);
    }

    /// Objects are admitted, stored or refused, and deleted, while the cache trails and the key moves.
    #[test]
    fn usage_never_falls_below_what_exists_or_is_on_its_way() {
        for seed in 0..300 {
            let mut random = StdRng::seed_from_u64(seed);
            let (mut used, mut stored, mut cached) = (0_usize, 0_usize, 0_usize);
            let (mut admitted, mut unseen) = (Vec::new(), std::collections::VecDeque::new());
            let mut entry = UsageEntry::default();
            for tick in 0..400 {
                let (now, calm) = (time(0) + SignedDuration::from_millis(100 * tick), tick >= 300);
                if !calm && random.random_bool(0.3) {
                    used += 1;
                    admitted.push(tick + random.random_range(0..19));
                }
                for _ in admitted.extract_if(.., |at| *at <= tick) {
                    if random.random_bool(0.8) {
                        stored += 1;
                        unseen.push_back(stored);
                    }
                }
                if !calm && stored > 0 && random.random_bool(0.2) {
                    stored -= 1;
                    unseen.push_back(stored);
                }
                let moves = !calm && random.random_bool(0.02);
                if moves {
                    entry = UsageEntry::default();
                }
                let confirmed_live = entry.due().is_some_and(|due| due <= now);
                let seen = if confirmed_live || calm {
                    unseen.len()
                } else {
                    random.random_range(0..=unseen.len()) / 2
                };
                cached = unseen.drain(..seen).next_back().unwrap_or(cached);
                if calm || random.random_bool(0.5) {
                    entry = entry.next(used.into(), cached.into(), confirmed_live, now);
                    used = usize::try_from(entry.used.millis() / 1000).unwrap();
                }
                assert!(used >= stored + admitted.len(), "seed {seed}, tick {tick}");
            }
            assert_eq!(used, stored, "seed {seed}");
        }
    }
}
