//! Seeded properties of the parsers of flags.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::config::duration::duration;

#[test]
fn a_duration_is_the_sum_of_its_parts() {
    let mut rng = StdRng::seed_from_u64(1);
    let units = [("us", 1), ("ms", 1000), ("s", 1_000_000), ("m", 60_000_000), ("h", 3_600_000_000_u64)];
    for _ in 0..5000 {
        let (mut text, mut nanos) = (String::new(), 0);
        for _ in 0..rng.random_range(1..4) {
            let ((unit, micros), thousandths) = (units[rng.random_range(0..5)], rng.random_range(0..100_000));
            text += &format!("{}.{:03}{unit}", thousandths / 1000, thousandths % 1000);
            nanos += thousandths * micros;
        }
        assert!(duration(&text).unwrap().abs_diff(Duration::from_nanos(nanos)).as_nanos() <= 1, "{text}");
    }
}

#[test]
fn any_text_is_refused_or_is_a_duration_that_go_can_hold() {
    let mut rng = StdRng::seed_from_u64(1);
    let parts = ["0", "1", "9999999", ".", "h", "m", "s", "µ", "n", "e", "-", " ", "inf", "é"];
    let mut draw = || (0..rng.random_range(0..6)).map(|_| parts[rng.random_range(0..14)]).collect::<String>();
    let read: Vec<_> = (0..20_000).map(|_| draw()).filter_map(|it| Some((duration(&it).ok()?, it))).collect();
    assert!(read.len() > 100);
    for (span, text) in read {
        assert!(i64::try_from(span.as_nanos()).is_ok() && !text.contains([' ', 'e', 'é', 'i']), "{text:?}");
    }
}
