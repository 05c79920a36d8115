//! Shorthands for the table tests of plans.

use std::sync::Arc;

use jiff::Timestamp;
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
