//! Decides how far a quota's usage may be lowered.
//!
//! Admission raises `status.used` before it stores the object, and the caches show the object later still.
//! Writing the bare count in between would hand the same room out twice. So each rise is held on top of the
//! count until the count has caught up with it, or until it is old and a live look has found no object.
//! What a deletion frees is not held, so it is released at once.

use jiff::{SignedDuration, Timestamp};

use crate::views::quantity::Quantity;

/// How long an admitted object may take to be stored. No plugin or webhook runs after quota admission.
pub const STORAGE_TIME: SignedDuration = SignedDuration::from_secs(2);

/// What is known of one name's usage. The default, as after a move, holds all that the count does not explain.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Line {
    /// The usage as it was last read or written.
    pub used: Quantity,
    /// The part of it that may belong to objects on their way.
    held: Quantity,
    /// The part of `held` that was first seen after `since`.
    recent: Quantity,
    since: Timestamp,
}

impl Line {
    /// From when a live look can release something.
    pub fn due(&self) -> Option<Timestamp> {
        self.since.checked_add(STORAGE_TIME).ok().filter(|_| self.held > Quantity::ZERO)
    }

    /// The line whose `used` should be written. `looked` says that `count` includes every object which
    /// existed at some time after [`Line::due`].
    pub fn next(self, used: Quantity, count: Quantity, looked: bool, now: Timestamp) -> Self {
        let [rise, unexplained] = [used - self.used, used - count].map(|it| it.max(Quantity::ZERO));
        let starts_over = looked || self.due().is_none();
        let held = (if looked { self.recent } else { self.held } + rise).min(unexplained);
        // Which of the objects have arrived is unknown, so take it to be the older ones.
        let recent = if starts_over { Quantity::ZERO } else { (self.recent + rise).min(held) };
        Self { used: count + held, held, recent, since: if starts_over { now } else { self.since } }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::testing::time;

    #[test]
    fn what_went_is_released_at_once_and_what_was_admitted_only_after_a_look() {
        // Second, usage as read, count, whether there was a look, usage to write.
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
        let mut line = Line::default();
        for (second, used, count, looked, expected) in steps {
            line = line.next(Quantity::from(used), Quantity::from(count), looked, time(second));
            assert_eq!(line.used, Quantity::from(expected), "at {second}");
        }
        assert_eq!(line.due(), None);
    }

    /// Objects are admitted, stored or refused, and deleted, while the cache trails and the key moves.
    #[test]
    fn usage_never_falls_below_what_exists_or_is_on_its_way() {
        for seed in 0..300 {
            let mut random = StdRng::seed_from_u64(seed);
            let (mut used, mut stored, mut cached) = (0_usize, 0_usize, 0_usize);
            let (mut admitted, mut unseen) = (Vec::new(), std::collections::VecDeque::new());
            let mut line = Line::default();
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
                    line = Line::default();
                }
                let looked = line.due().is_some_and(|due| due <= now);
                let seen =
                    if looked || calm { unseen.len() } else { random.random_range(0..=unseen.len()) / 2 };
                cached = unseen.drain(..seen).next_back().unwrap_or(cached);
                if calm || random.random_bool(0.5) {
                    line = line.next(used.into(), cached.into(), looked, now);
                    used = usize::try_from(line.used.millis() / 1000).unwrap();
                }
                assert!(used >= stored + admitted.len(), "seed {seed}, tick {tick}");
            }
            assert_eq!(used, stored, "seed {seed}");
        }
    }
}
