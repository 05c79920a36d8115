//! Edits of objects as JSON.
//!
//! A PUT erases every field that it omits, and a Rust type omits the fields that it does not know. So an edit
//! that was made on a typed value is applied to the stored JSON, and newer fields survive.

use serde_json::Value;

use super::Resource;

/// Applies to `stored` the edit that led from `old` to `new`.
///
/// `old` and `new` went through a Rust type. Fields that only `stored` has are kept, and fields that the type
/// defaulted are added, as the API server may require them. List items are matched by value, or else by
/// `name`.
pub fn apply_edit(stored: &mut Value, old: &Value, new: &Value) {
    match (stored, old, new) {
        _ if old == new => {}
        (Value::Object(stored), Value::Object(old), Value::Object(new)) => {
            stored.retain(|name, _| new.contains_key(name) || !old.contains_key(name));
            for (name, value) in new {
                let before = old.get(name).unwrap_or(&Value::Null);
                if !value.is_null() {
                    apply_edit(stored.entry(name).or_insert_with(|| value.clone()), before, value);
                } else if !before.is_null() {
                    stored.remove(name);
                }
            }
        }
        (Value::Array(stored), Value::Array(old), Value::Array(new)) if stored.len() == old.len() => {
            let edited = |item: &Value| {
                let has_same_name = |it: &Value| !item["name"].is_null() && it["name"] == item["name"];
                let at =
                    old.iter().position(|it| it == item).or_else(|| old.iter().position(has_same_name))?;
                let mut kept = stored[at].clone();
                apply_edit(&mut kept, &old[at], item);
                Some(kept)
            };
            *stored = new.iter().map(|item| edited(item).unwrap_or_else(|| item.clone())).collect();
        }
        (stored, ..) => *stored = new.clone(),
    }
}

/// Removes the fields that are null, which the API server does not store, and an apply would claim.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Items of a list come without `apiVersion` and `kind`.
pub(crate) fn set_type(json: &mut Value, resource: &Resource) {
    if let Some(object) = json.as_object_mut() {
        object.insert("apiVersion".into(), resource.api_version().as_str().into());
        object.insert("kind".into(), resource.kind().as_str().into());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_edit_keeps_the_fields_that_the_type_does_not_know() {
        let mut stored =
            json!({"new": 1, "gone": 1, "list": [{"name": "a", "new": 1}, {"name": "b", "v": 1, "new": 2}]});
        let old = json!({"gone": 1, "zero": 0, "list": [{"name": "a"}, {"name": "b", "v": 1}]});
        let new = json!({"gone": null, "zero": 0, "list": [{"name": "b", "v": 2}, {"name": "c"}]});
        apply_edit(&mut stored, &old, &new);
        let list = json!([{"name": "b", "v": 2, "new": 2}, {"name": "c"}]);
        assert_eq!(stored, json!({"new": 1, "zero": 0, "list": list}));
    }

    #[test]
    fn a_value_that_the_type_cannot_read_stays() {
        let mut stored = json!({"count": 1, "phase": "FromTheFuture"});
        apply_edit(&mut stored, &json!({"count": 1, "phase": null}), &json!({"count": 2, "phase": null}));
        assert_eq!(stored, json!({"count": 2, "phase": "FromTheFuture"}));
    }
}
