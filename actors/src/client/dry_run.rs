//! Stands in for the API server in a dry run: notes each write, and makes up its response.
//!
//! No write is sent, not even as a server-side dry run. The values of Secrets are withheld from what is
//! noted.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::api::{Failure, Request, RequestError, Verb};
use crate::object::Key;

/// A dry run is cut short after this many writes, as a reconcile that waits to see its writes would never
/// end.
const MAX_WRITES: usize = 2000;

/// A write that a reconcile would make.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedWrite {
    /// `create`, `update`, `patch` or `delete`.
    pub verb: Verb,
    /// The object. The name of one that would be generated ends with `*`.
    pub object: Key,
    /// The subresource, such as `status`; empty for the object itself.
    pub subresource: String,
    /// The fields that would change. They hold what the object holds, but never a Secret's values.
    pub edits: Vec<FieldChange>,
}

/// One field that a [`PlannedWrite`] changes.
#[derive(Clone, Debug, PartialEq)]
pub struct FieldChange {
    /// Where it is, such as `spec.replicas`.
    pub path: String,
    /// Its value now; null if it has none, and in a patch, which does not say.
    pub old: Value,
    /// Its value afterwards; null if it is removed.
    pub new: Value,
}

impl fmt::Display for PlannedWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subresource.as_str() {
            "" => write!(f, "{} {}", self.verb, self.object),
            subresource => write!(f, "{} the {subresource} of {}", self.verb, self.object),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct DryRun(Arc<Mutex<Vec<PlannedWrite>>>);

impl DryRun {
    pub fn into_writes(self) -> Vec<PlannedWrite> {
        std::mem::take(&mut self.0.lock())
    }

    pub fn response(&self, request: &Request) -> Result<Bytes, RequestError> {
        let mut planned_writes = self.0.lock();
        let (Some(target), true) = (&request.target, planned_writes.len() < MAX_WRITES) else {
            return Err(request.error(Failure::Refused, "the dry run ends here"));
        };
        let mut body: Value = request.parse(&request.body)?;
        let text = |field: &str| body["metadata"][field].as_str().map(str::to_owned);
        let name = target.name.clone().or(text("name").map(Into::into)).unwrap_or_default();
        let generated = text("generateName").filter(|_| target.name.is_none());
        let shown = generated.map_or(name.clone(), |prefix| format!("{prefix}*").into());
        let object = Key::new(&target.resource, &target.namespace, &shown);

        let mut edits = Vec::new();
        if request.verb != Verb::DELETE {
            diff("", request.before.as_deref().unwrap_or(&Value::Null), &body, &mut edits);
        }
        const ADDRESS: [&str; 6] = [
            "apiVersion",
            "kind",
            "metadata.name",
            "metadata.namespace",
            "metadata.uid",
            "metadata.resourceVersion",
        ];
        edits.retain(|edit| !ADDRESS.contains(&edit.path.as_str()));
        if object.group.is_empty() && object.kind == "Secret" {
            let values = edits.iter_mut().flat_map(|edit| [&mut edit.old, &mut edit.new]);
            values.filter(|value| !value.is_null()).for_each(|value| *value = "(withheld)".into());
        }
        planned_writes.push(PlannedWrite {
            verb: request.verb,
            object,
            subresource: target.subresource.clone(),
            edits,
        });

        if let Some(fields) = body.as_object_mut()
            && let Value::Object(metadata) = fields.entry("metadata").or_insert(json!({}))
        {
            metadata.insert("name".into(), name.as_str().into());
            metadata.insert("namespace".into(), target.namespace.as_str().into());
            metadata.entry("uid").or_insert("dry-run".into());
            // A patch's nulls and directives are not metadata.
            if request.verb == Verb::PATCH {
                metadata
                    .retain(|field, _| ["name", "namespace", "uid", "resourceVersion"].contains(&&**field));
            }
        }
        Ok(body.to_string().into())
    }
}

/// Where `old` is null, a null in `new` is a patch's order to remove the field.
fn diff(path: &str, old: &Value, new: &Value, edits: &mut Vec<FieldChange>) {
    let below = |field: &str| if path.is_empty() { field.to_owned() } else { format!("{path}.{field}") };
    match (old, new) {
        (Value::Object(_) | Value::Null, Value::Object(fields)) if !fields.is_empty() => {
            let removed = old.as_object().into_iter().flatten().filter(|(it, _)| !fields.contains_key(*it));
            for field in fields.keys().chain(removed.map(|(field, _)| field)) {
                if old.is_null() || old[field] != new[field] {
                    diff(&below(field), &old[field], &new[field], edits);
                }
            }
        }
        (Value::Array(before), Value::Array(after)) if before.len() == after.len() => {
            for (index, (old, new)) in before.iter().zip(after).enumerate().filter(|(_, (a, b))| a != b) {
                diff(&format!("{path}[{index}]"), old, new, edits);
            }
        }
        _ => edits.push(FieldChange { path: path.to_owned(), old: old.clone(), new: new.clone() }),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Pod, Secret};

    use super::*;
    use crate::object::Resource;

    fn dry_run_of(request: &Request) -> (String, Vec<String>, Value) {
        let dry_run = DryRun::default();
        let response = serde_json::from_slice(&dry_run.response(request).unwrap()).unwrap();
        let write = dry_run.into_writes().remove(0);
        let edits = write.edits.iter().map(|it| format!("{}: {} > {}", it.path, it.old, it.new)).collect();
        (write.to_string(), edits, response)
    }

    #[test]
    fn a_write_is_noted_with_what_it_changes() {
        let (pods, shop) = (Resource::of::<Pod>(), "shop".into());
        let one = || Request::get(&pods, &shop, &"a".into());

        let mut update = one().subresource(Some("status")).update(&json!({"status": {"a": [1, 3], "c": 1}}));
        update.before = Some(json!({"status": {"a": [1, 2], "b": true, "c": 1}}).into());
        let (line, edits, _) = dry_run_of(&update);
        assert_eq!(line, "update the status of Pod shop/a");
        assert_eq!(edits, ["status.a[1]: 2 > 3", "status.b: true > null"]);

        let patch = json!({"metadata": {"uid": "u", "labels": {"gone": null}}});
        let (_, edits, response) = dry_run_of(&one().patch("any", &patch));
        assert_eq!(edits, ["metadata.labels.gone: null > null"]);
        assert_eq!(response["metadata"], json!({"name": "a", "namespace": "shop", "uid": "u"}));

        let body = json!({"metadata": {"generateName": "web-", "name": "web-x"}});
        let (line, _, response) = dry_run_of(&Request::list(&pods, &shop).create(&body));
        assert_eq!((&*line, &response["metadata"]["name"]), ("create Pod shop/web-*", &json!("web-x")));
        assert_eq!(dry_run_of(&one().delete(&json!({"gracePeriodSeconds": 0}))).1, [""; 0]);
    }

    #[test]
    fn a_secret_keeps_its_values() {
        let secret = Request::get(&Resource::of::<Secret>(), &"shop".into(), &"a".into());
        let (_, edits, _) = dry_run_of(&secret.update(&json!({"data": {"token": "c2VjcmV0"}})));
        assert_eq!(edits, ["data.token: null > \"(withheld)\""]);
    }
}
