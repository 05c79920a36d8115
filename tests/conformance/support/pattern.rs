//! Compares objects with patterns, which are JSON that names only the fields that matter.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

/// Whether `value` has everything in `pattern`.
///
/// Each element of a list must fit some element of the value's. Null, 0 and the empty list fit an absent field,
/// as the API server omits them.
pub fn fits(value: &Value, pattern: &Value) -> bool {
    match pattern {
        Value::Object(fields) => fields.iter().all(|(key, field)| fits(&value[key], field)),
        Value::Array(wanted) if wanted.is_empty() => items(value).is_empty(),
        Value::Array(wanted) => wanted.iter().all(|one| items(value).iter().any(|it| fits(it, one))),
        _ => value == pattern || value.is_null() && *pattern == 0,
    }
}

/// Fails unless `value` fits `pattern`.
pub fn expect(value: &Value, pattern: &Value) -> Result<()> {
    ensure!(fits(value, pattern), "wanted {pattern}, found {}", excerpt(value, pattern));
    Ok(())
}

fn excerpt(value: &Value, pattern: &Value) -> Value {
    let Some(fields) = pattern.as_object() else { return value.clone() };
    fields.iter().map(|(key, field)| (key.clone(), excerpt(&value[key], field))).collect()
}

/// The pattern of an object with a true condition of that type.
pub fn condition(kind: &str) -> Value {
    json!({"status": {"conditions": [{"type": kind, "status": "True"}]}})
}

/// The elements of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Appends to a list that may be absent.
pub fn push(list: &mut Value, item: &Value) {
    *list = items(list).iter().chain([item]).cloned().collect();
}
