//! Comparing and merging objects as JSON.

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
pub(super) fn covers(stored: &Value, wanted: &Value) -> bool {
    match (stored, wanted) {
        (Value::Object(have), Value::Object(want)) => want.iter().all(|(name, want)| {
            let have = have.get(name).unwrap_or(&Value::Null);
            match name.as_str() {
                // A label that someone adds to a selector changes its meaning.
                "selector" | "nodeSelector" if want.is_object() => covers(have, want) && covers(want, have),
                _ => covers(have, want),
            }
        }),
        (Value::Array(have), Value::Array(want)) => {
            have.len() == want.len() && have.iter().zip(want).all(|(have, want)| covers(have, want))
        }
        // The API server leaves out most empty values.
        (Value::Null, Value::Array(want)) => want.is_empty(),
        (Value::Null, Value::Object(want)) => want.is_empty(),
        (Value::Null, Value::String(want)) => want.is_empty(),
        _ => stored == wanted,
    }
}

/// Makes in `stored` the edit that led from `old` to `new`. Those two went through a Rust type, so `stored`
/// may have fields that they lack, which stay, and lack fields that the type defaults, which are added.
pub(super) fn replay(stored: &mut Value, old: &Value, new: &Value) {
    match (stored, old, new) {
        _ if old == new => {}
        (Value::Object(stored), Value::Object(old), Value::Object(new)) => {
            stored.retain(|name, _| new.contains_key(name) || !old.contains_key(name));
            for (name, value) in new {
                let before = old.get(name).unwrap_or(&Value::Null);
                if !value.is_null() {
                    replay(stored.entry(name).or_insert_with(|| value.clone()), before, value);
                } else if !before.is_null() {
                    stored.remove(name);
                }
            }
        }
        (Value::Array(stored), Value::Array(old), Value::Array(new)) if stored.len() == old.len() => {
            let carried = |item: &Value| {
                let namesake = |it: &Value| !item["name"].is_null() && it["name"] == item["name"];
                let at = old.iter().position(|it| it == item).or_else(|| old.iter().position(namesake))?;
                let mut kept = stored[at].clone();
                replay(&mut kept, &old[at], item);
                Some(kept)
            };
            *stored = new.iter().map(|item| carried(item).unwrap_or_else(|| item.clone())).collect();
        }
        (stored, ..) => *stored = new.clone(),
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
            assert_eq!(covers(&stored, &wanted), expected, "{stored} {wanted}");
        }
    }

    #[test]
    fn an_edit_keeps_the_fields_that_the_type_does_not_know() {
        let mut stored =
            json!({"new": 1, "gone": 1, "list": [{"name": "a", "new": 1}, {"name": "b", "v": 1, "new": 2}]});
        let old = json!({"gone": 1, "zero": 0, "list": [{"name": "a"}, {"name": "b", "v": 1}]});
        let new = json!({"gone": null, "zero": 0, "list": [{"name": "b", "v": 2}, {"name": "c"}]});
        replay(&mut stored, &old, &new);
        let list = json!([{"name": "b", "v": 2, "new": 2}, {"name": "c"}]);
        assert_eq!(stored, json!({"new": 1, "zero": 0, "list": list}));
    }
}
