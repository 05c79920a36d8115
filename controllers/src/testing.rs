//! Shorthands for the table tests of plans.

use std::sync::Arc;

use jiff::Timestamp;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use shoal_actors::{Kind, Object};

/// A cached object, from JSON that needs only `metadata.name`.
pub fn object<K: Kind>(json: Value) -> Arc<Object<K>> {
    Arc::new(Object::from_json(&json).unwrap())
}

/// That many seconds after the start of 2030.
pub fn time(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_893_456_000 + seconds).unwrap()
}

/// `base` after a JSON merge patch.
pub fn merged(base: Value, patch: Value) -> Value {
    let Value::Object(patch) = patch else { return patch };
    let mut fields = base.as_object().cloned().unwrap_or_default();
    for (field, value) in patch {
        let old = fields.remove(&field).unwrap_or_default();
        if !value.is_null() {
            fields.insert(field, merged(old, value));
        }
    }
    fields.into()
}

/// That many copies of `text`, each with a few characters dropped, replaced or added. Every run draws the same.
pub fn mutations(text: &str, count: usize) -> impl Iterator<Item = String> {
    let mut rng = StdRng::seed_from_u64(1);
    let strange = "0123456789 \n\0+-*/.,:=!()[]{}'#é\u{1f41f}";
    let alphabet: Vec<_> = text.chars().chain(strange.chars()).collect();
    (0..count).map(move |_| {
        let mut letters: Vec<_> = text.chars().collect();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..=letters.len());
            let end = letters.len().min(at + rng.random_range(0..2));
            let letter = alphabet[rng.random_range(0..alphabet.len())];
            letters.splice(at..end, std::iter::repeat_n(letter, [0, 1, 1, 1, 20][rng.random_range(0..5)]));
        }
        String::from_iter(letters)
    })
}
