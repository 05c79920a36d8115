//! Applies the patches that controllers send.

use serde_json::{Map, Value};

/// The lists that a controller's strategic merge patch can hold, each with the field that tells its items apart.
const MERGE_KEYS: [(&str, &str); 3] =
    [("conditions", "type"), ("ownerReferences", "uid"), ("resourceClaimStatuses", "name")];

/// Applies a JSON merge patch or, if it `is_strategic`, as much of a strategic one as the controllers use.
pub fn merge(target: &mut Value, patch: &Value, is_strategic: bool) {
    let Value::Object(changes) = patch else { return target.clone_from(patch) };
    let mut fields: Map<_, _> = serde_json::from_value(target.take()).unwrap_or_default();
    for (name, change) in changes {
        let merge_key = MERGE_KEYS.iter().find(|(list, _)| list == name).map(|(_, key)| *key);
        let removed_from = name.strip_prefix("$deleteFromPrimitiveList/");
        match change {
            Value::Null => drop(fields.remove(name)),
            Value::Array(changes)
                if is_strategic
                    && (merge_key.is_some() || removed_from.is_some() || name == "finalizers") =>
            {
                let name = removed_from.unwrap_or(name);
                let mut list: Vec<Value> =
                    fields.remove(name).and_then(|it| serde_json::from_value(it).ok()).unwrap_or_default();
                for change in changes {
                    let at = list
                        .iter()
                        .position(|it| merge_key.map_or(it == change, |key| it[key] == change[key]));
                    match (at, removed_from.is_some() || change["$patch"] == "delete") {
                        (Some(at), true) => drop(list.remove(at)),
                        (Some(at), false) => merge(&mut list[at], change, true),
                        (None, true) => {}
                        (None, false) => merge(list.push_mut(Value::Null), change, true),
                    }
                }
                fields.insert(name.into(), list.into());
            }
            _ => merge(fields.entry(name).or_insert(Value::Null), change, is_strategic),
        }
    }
    *target = fields.into();
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_strategic_patch_keeps_the_other_items_of_a_list() {
        let stored = json!({"a": 1, "finalizers": ["x", "y"], "conditions": [{"type": "A", "reason": "r"}, {"type": "B"}]});
        let cases = [
            (json!({"a": null, "b": {"c": null, "d": 1}}), false, "/b", json!({"d": 1})),
            (json!({"finalizers": ["z"]}), false, "/finalizers", json!(["z"])),
            (json!({"finalizers": ["z", "x"]}), true, "/finalizers", json!(["x", "y", "z"])),
            (json!({"$deleteFromPrimitiveList/finalizers": ["x", "z"]}), true, "/finalizers", json!(["y"])),
            (
                json!({"conditions": [{"type": "A", "reason": null}]}),
                true,
                "/conditions",
                json!([{"type": "A"}, {"type": "B"}]),
            ),
            (
                json!({"conditions": [{"type": "A", "$patch": "delete"}]}),
                true,
                "/conditions",
                json!([{"type": "B"}]),
            ),
        ];
        for (patch, is_strategic, pointer, expected) in cases {
            let mut merged = stored.clone();
            merge(&mut merged, &patch, is_strategic);
            assert_eq!(merged.pointer(pointer), Some(&expected), "{patch}");
        }
    }
}
