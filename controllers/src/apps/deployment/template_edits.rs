//! Tells whether a ReplicaSet's template differs from its Deployment's because of a mutating webhook, or because a user
//! edited it.
//!
//! The API server records who set each field before it calls mutating webhooks. So their changes never show
//! in `managedFields`, and everyone else's do.

use serde_json::{Map, Value};
use shoal_actors::{Failure, Meta, Reader, RequestError};

/// Whether someone has changed the template of `set`, which was made from `wanted`. No cache keeps
/// `managedFields`, so this reads the set live.
pub async fn is_edited(live: &Reader, set: &Meta, wanted: &Value) -> Result<bool, RequestError> {
    let path = ["apis", "apps", "v1", "namespaces", &set.namespace, "replicasets", &set.name];
    match live.get_path::<Value>(&path, &[]).await {
        Ok(found) => Ok(found["metadata"]["uid"] == set.uid.as_str() && shows_edit(&found, wanted)),
        Err(error) if error.is(Failure::NotFound) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Without `managedFields` the answer is no. Mistaking a webhook for an edit would create ReplicaSets without end.
fn shows_edit(set: &Value, wanted: &Value) -> bool {
    let managers = set["metadata"]["managedFields"].as_array().into_iter().flatten();
    let specs = Vec::from_iter(managers.map(|manager| &manager["fieldsV1"]["f:spec"]));
    // The selector is immutable, so its field manager is the one that created the set.
    let Some(creator) = specs.iter().position(|spec| !spec["f:selector"].is_null()) else { return false };
    let has_editor =
        specs.iter().enumerate().any(|(at, spec)| at != creator && !spec["f:template"].is_null());
    has_editor || shows_removal(wanted, &set["spec"]["template"], &specs[creator]["f:template"])
}

/// Whether a part of `wanted` is missing both from `stored` and from `owned`, the creator's fields. That is the only
/// trace of an edit that removes a field: the editor owns nothing afterwards, but the creator loses the field.
fn shows_removal(wanted: &Value, stored: &Value, owned: &Value) -> bool {
    let Some(owned) = owned.as_object() else { return stored.is_null() && !wanted.is_null() };
    // `managedFields` lists no parts of an atomic value. Any edit of one shows as another manager instead.
    if owned.is_empty() && stored.as_object().is_none_or(|fields| !fields.is_empty()) {
        return false;
    }
    match wanted {
        Value::Object(fields) => fields.iter().any(|(name, value)| {
            shows_removal(value, &stored[name], owned.get(&format!("f:{name}")).unwrap_or(&Value::Null))
        }),
        Value::Array(items) => {
            let keyed = owned.iter().filter_map(|(key, fields)| {
                Some((serde_json::from_str::<Map<_, _>>(key.strip_prefix("k:")?).ok()?, fields))
            });
            let keyed = Vec::from_iter(keyed);
            let stored = stored.as_array().map_or(&[][..], Vec::as_slice);
            items.iter().filter(|item| item.is_object()).any(|item| {
                let Some((key, fields)) = keyed.iter().find(|(key, _)| has_key(item, key)) else {
                    return true;
                };
                stored.iter().find(|it| has_key(it, key)).is_some_and(|it| shows_removal(item, it, fields))
            })
        }
        _ => false,
    }
}

/// A key also lists the fields that an item leaves to their defaults.
fn has_key(item: &Value, key: &Map<String, Value>) -> bool {
    key.iter().all(|(field, value)| item.get(field).is_none_or(|it| it == value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::merged;

    #[test]
    fn only_a_change_that_is_on_record_is_an_edit() {
        let app = json!({"name": "app", "image": "a", "env": [{"name": "A"}], "resources": {"limits": {"cpu": "1"}}});
        let template = |app: Value| json!({"metadata": {"creationTimestamp": null}, "spec": {"nodeSelector": {"a": "b"}, "containers": [app]}});
        let app_fields = json!({
            "f:name": {}, "f:image": {}, "f:env": {".": {}, r#"k:{"name":"A"}"#: {"f:name": {}}},
            "f:resources": {"f:limits": {"f:cpu": {}}},
        });
        let manager = |spec: Value| json!({"fieldsV1": {"f:spec": spec}});
        let creator = |lost: Value| {
            let containers = json!({r#"k:{"name":"app"}"#: merged(app_fields.clone(), lost)});
            manager(
                json!({"f:selector": {}, "f:template": {"f:spec": {"f:nodeSelector": {}, "f:containers": containers}}}),
            )
        };
        let (intact, editor) = (creator(json!({})), manager(json!({"f:template": {"f:spec": {}}})));
        let (image, no_limits) = (json!({"image": "b"}), json!({"resources": {"limits": null}}));
        let cases = [
            ("a webhook's image", image.clone(), vec![intact.clone()], false),
            (
                "a webhook's removals",
                merged(no_limits.clone(), json!({"env": []})),
                vec![intact.clone()],
                false,
            ),
            (
                "scaled by hand",
                image.clone(),
                vec![intact.clone(), manager(json!({"f:replicas": {}}))],
                false,
            ),
            ("no record", image.clone(), vec![], false),
            ("an edited image", image, vec![editor, intact], true),
            ("a removed list", json!({"env": null}), vec![creator(json!({"f:env": null}))], true),
            (
                "a removed item",
                json!({"env": []}),
                vec![creator(json!({"f:env": {r#"k:{"name":"A"}"#: null}}))],
                true,
            ),
            ("an emptied object", no_limits, vec![creator(json!({"f:resources": {"f:limits": null}}))], true),
        ];
        for (case, change, managers, expected) in cases {
            let mut stored = template(merged(app.clone(), change));
            stored["spec"]["nodeSelector"] = json!({"set": "by a webhook"});
            let set = json!({"metadata": {"managedFields": managers}, "spec": {"template": stored}});
            assert_eq!(shows_edit(&set, &template(app.clone())), expected, "{case}");
        }
    }
}
