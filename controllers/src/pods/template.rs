//! Pod templates as opaque JSON, so that a field newer than our types reaches the pod.

use std::fmt;

use serde_json::{Value, json};
use shoal_actors::{Kind, Meta, Object, Whole};

/// A whole pod template: `{"metadata": …, "spec": …}`.
#[derive(Clone, PartialEq)]
pub struct Template(pub Value);

impl Template {
    /// A workload's `spec.template`. This parses the object, so call it only when there is a pod to make.
    pub fn of<K: Kind<Keep = Whole>>(workload: &Object<K>) -> serde_json::Result<Self> {
        Ok(Self(workload.json()?.pointer_mut("/spec/template").map(Value::take).unwrap_or_default()))
    }

    /// The body of a pod that `owner` manages, with a `generateName` after it.
    ///
    /// The body, its `metadata`, `labels`, `annotations` and `spec` are all JSON objects, so a caller can
    /// give the pod a name, labels or an affinity of its own by plain indexing.
    pub fn pod(&self, owner: &Meta) -> Value {
        let object = |part: &Value| if part.is_object() { part.clone() } else { json!({}) };
        let metadata = &self.0["metadata"];
        // With the dash, the longest of names would be too long.
        let dash = if owner.name.len() < 253 { "-" } else { "" };
        json!({
            "metadata": {
                "generateName": format!("{}{dash}", owner.name),
                "labels": object(&metadata["labels"]),
                "annotations": object(&metadata["annotations"]),
                "finalizers": metadata["finalizers"].as_array().map_or(&[][..], Vec::as_slice),
                "ownerReferences": [owner.as_controller()],
            },
            "spec": object(&self.0["spec"]),
        })
    }
}

/// Hides the content, as plans are logged and an `env` may hold a secret.
impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Template")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::object;
    use crate::views::replica_set::ReplicaSet;

    #[test]
    fn a_pod_gets_unknown_spec_fields_but_not_the_templates_name() {
        let template = json!({"metadata": {"name": "x", "labels": {"a": "b"}}, "spec": {"novel": [1]}});
        let set = object::<ReplicaSet>(json!({"metadata": {"name": "web"}, "spec": {"template": template}}));
        let metadata = json!({
            "generateName": "web-", "labels": {"a": "b"}, "annotations": {}, "finalizers": [],
            "ownerReferences": [set.meta.as_controller()],
        });
        let pod = Template::of(&set).unwrap().pod(&set.meta);
        assert_eq!(pod, json!({"metadata": metadata, "spec": {"novel": [1]}}));
    }
}
