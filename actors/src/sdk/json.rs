//! Compares a wanted child with the stored one, as JSON.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::object::{Quantity, Resource};

/// The fields of the built-in kinds that map the names of resources to quantities.
const RESOURCE_LISTS: [&str; 10] = [
    "requests",
    "limits",
    "overhead",
    "hard",
    "capacity",
    "min",
    "max",
    "default",
    "defaultRequest",
    "maxLimitRequestRatio",
];
/// Their other quantities, each with the field that holds it.
const QUANTITIES: [(&str, &str); 4] = [
    ("emptyDir", "sizeLimit"),
    ("resourceFieldRef", "divisor"),
    ("target", "value"),
    ("target", "averageValue"),
];
/// A label that someone adds to one of these changes its meaning.
const SELECTORS: [&str; 2] = ["selector", "nodeSelector"];

pub(super) fn is_secret(resource: &Resource) -> bool {
    resource.group().is_empty() && *resource.kind() == "Secret"
}

/// Spells `object` as the API server would store it: with a Secret's `stringData` in its `data`, and with canonical quantities.
pub(super) fn normalise(resource: &Resource, object: &mut Value) {
    if is_secret(resource)
        && let Some(Value::Object(texts)) = object.as_object_mut().and_then(|it| it.remove("stringData"))
    {
        for (name, text) in texts {
            object["data"][name] = STANDARD.encode(text.as_str().unwrap_or_default()).into();
        }
    }
    // A custom resource is stored as it was spelled, and its group has a dot.
    if let Some(spec) = object.get_mut("spec").filter(|_| !resource.group().contains('.')) {
        respell_quantities("spec", spec);
    }
}

fn respell_quantities(holder: &str, value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                let is_quantity = RESOURCE_LISTS.contains(&holder) || QUANTITIES.contains(&(holder, name));
                match field.as_str().filter(|_| is_quantity).and_then(Quantity::parse) {
                    Some(quantity) => *field = quantity.to_string().into(),
                    None => respell_quantities(name, field),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| respell_quantities("", item)),
        _ => {}
    }
}

pub(super) fn fingerprint(mut value: Value) -> u64 {
    // With serde_json's `preserve_order`, a `HashMap` in a child would change it at each reconcile.
    value.sort_all_objects();
    xxh3_64(value.to_string().as_bytes())
}

/// Changes whenever `wanted` does, or a field of `stored` that it sets.
pub(super) fn fingerprint_pair(stored: &Value, wanted: &Value) -> u64 {
    fingerprint(Value::Array(vec![fields_set_by(wanted, stored), wanted.clone()]))
}

fn fields_set_by(wanted: &Value, stored: &Value) -> Value {
    let (Value::Object(want), Value::Object(have)) = (wanted, stored) else { return stored.clone() };
    let set = have.iter().filter_map(|(name, have)| Some((name, have, want.get(name)?)));
    set.map(|(name, have, want)| {
        (name, if SELECTORS.contains(&&**name) { have.clone() } else { fields_set_by(want, have) })
    })
    .collect()
}

/// Whether `stored` has all that `wanted` asks for. A wrong "no" costs one request that changes nothing.
pub(super) fn satisfies(stored: &Value, wanted: &Value) -> bool {
    match (stored, wanted) {
        (Value::Object(have), Value::Object(want)) => want.iter().all(|(name, want)| {
            let have = have.get(name).unwrap_or(&Value::Null);
            let is_selector = SELECTORS.contains(&name.as_str()) && want.is_object();
            satisfies(have, want) && (!is_selector || satisfies(want, have))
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
    fn only_what_the_api_server_respells_is_normalised() {
        let spec = |cpu, size| {
            let container =
                json!({"resources": {"limits": {"cpu": cpu, "odd": "x"}}, "env": [{"value": "0.5"}]});
            json!({"spec": {"containers": [container], "volumes": [{"emptyDir": {"sizeLimit": size}}]}})
        };
        let secret = json!({"data": {"a": "b2xk", "b": "Yg=="}, "stringData": {"a": "new"}});
        let cases = [
            ("", "Pod", spec("0.5", "1.5Gi"), spec("500m", "1536Mi")),
            ("example.com", "Pod", spec("0.5", "1.5Gi"), spec("0.5", "1.5Gi")),
            ("", "Secret", secret.clone(), json!({"data": {"a": "bmV3", "b": "Yg=="}})),
            ("example.com", "Secret", secret.clone(), secret),
        ];
        for (group, kind, mut object, expected) in cases {
            normalise(&Resource::new(group, "v1", kind, "any", true), &mut object);
            assert_eq!(object, expected, "{kind}.{group}");
        }
    }

    #[test]
    fn a_pair_changes_only_with_the_fields_that_are_wanted() {
        let wanted = json!({"spec": {"hostPID": false, "selector": {"a": "b"}}});
        let of = |spec| fingerprint_pair(&json!({"spec": spec}), &wanted);
        let stored = of(json!({"selector": {"a": "b"}}));
        assert_eq!(stored, of(json!({"selector": {"a": "b"}, "replicas": 3})));
        assert_ne!(stored, of(json!({"selector": {"a": "b"}, "hostPID": true})));
        assert_ne!(stored, of(json!({"selector": {"a": "b", "c": "d"}})));
    }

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
