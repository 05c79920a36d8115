//! Compares a wanted child with the stored one, as JSON.

use serde_json::Value;

/// Removes the fields that are null, which an apply would claim.
pub(super) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Whether `stored` has all that `wanted` asks for. A wrong "no" costs a request that changes nothing.
pub(super) fn satisfies(stored: &Value, wanted: &Value) -> bool {
    match (stored, wanted) {
        (Value::Object(have), Value::Object(want)) => want.iter().all(|(name, want)| {
            let have = have.get(name).unwrap_or(&Value::Null);
            match name.as_str() {
                // A label that someone adds to a selector changes its meaning.
                "selector" | "nodeSelector" if want.is_object() => {
                    satisfies(have, want) && satisfies(want, have)
                }
                _ => satisfies(have, want),
            }
        }),
        (Value::Array(have), Value::Array(want)) => {
            have.len() == want.len() && have.iter().zip(want).all(|(have, want)| satisfies(have, want))
        }
        // The API server leaves out most empty values.
        (Value::Null, Value::Array(want)) => want.is_empty(),
        (Value::Null, Value::Object(want)) => want.is_empty(),
        (Value::Null, Value::String(want)) => want.is_empty(),
        _ => stored == wanted,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_are_no_drift_and_changes_are() {
        let cases = [
            (json!({"a": 1, "default": 2}), json!({"a": 1}), true),
            (json!({"ports": [{"port": 80, "protocol": "TCP"}]}), json!({"ports": [{"port": 80}]}), true),
            (json!({}), json!({"args": [], "labels": {}, "value": ""}), true),
            (json!({"a": 2}), json!({"a": 1}), false),
            (json!({}), json!({"automount": false}), false),
            (json!({"args": ["a", "b"]}), json!({"args": ["a"]}), false),
            (json!({"selector": {"app": "a", "more": "b"}}), json!({"selector": {"app": "a"}}), false),
        ];
        for (stored, wanted, expected) in cases {
            assert_eq!(satisfies(&stored, &wanted), expected, "{stored} {wanted}");
        }
    }
}
