//! Stands in for the API server when a reconcile is only rehearsed: notes each write, and makes up its answer.

use std::cell::RefCell;
use std::fmt;

use bytes::Bytes;
use serde_json::{Value, json};

use crate::Key;
use crate::api::{Failure, Request, RequestError};

/// A pass that would write more is cut short, as one that waits to see its writes would never end.
const MOST: usize = 2000;

/// A write that a reconcile would make.
#[derive(Clone, Debug, PartialEq)]
pub struct Intent {
    /// `create`, `update`, `patch` or `delete`.
    pub verb: &'static str,
    /// The object. The name of one that would be generated ends with `*`.
    pub object: Key,
    /// The subresource, such as `status`; empty for the object itself.
    pub subresource: String,
    /// The fields that would change. They hold what the object holds, but never a Secret's values.
    pub edits: Vec<Edit>,
}

/// One field of an [`Intent`].
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    /// Where it is, such as `spec.replicas`.
    pub path: String,
    /// Its value now; null if it has none, and in a patch, which does not say.
    pub old: Value,
    /// Its value afterwards; null if it is removed.
    pub new: Value,
}

impl fmt::Display for Intent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subresource.as_str() {
            "" => write!(f, "{} {}", self.verb, self.object),
            subresource => write!(f, "{} the {subresource} of {}", self.verb, self.object),
        }
    }
}

#[derive(Default)]
pub(crate) struct Rehearsal(RefCell<Vec<Intent>>);

impl Rehearsal {
    pub fn into_intents(self) -> Vec<Intent> {
        self.0.into_inner()
    }

    pub fn answer(&self, request: &Request) -> Result<Bytes, RequestError> {
        let mut intents = self.0.borrow_mut();
        let (Some(target), true) = (&request.target, intents.len() < MOST) else {
            return Err(request.error(Failure::Refused, "the rehearsal ends here"));
        };
        let mut body: Value = request.parse(&request.body)?;
        let text = |field: &str| body["metadata"][field].as_str().map(str::to_owned);
        let name = target.name.clone().or(text("name").map(Into::into)).unwrap_or_default();
        let generated = text("generateName").filter(|_| target.name.is_none());
        let shown = generated.map_or(name.clone(), |prefix| format!("{prefix}*").into());
        let object = Key::new(&target.resource, &target.namespace, &shown);

        let mut edits = Vec::new();
        if request.verb != "delete" {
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
        intents.push(Intent { verb: request.verb, object, subresource: target.subresource.clone(), edits });

        if let Some(fields) = body.as_object_mut()
            && let Value::Object(metadata) = fields.entry("metadata").or_insert(json!({}))
        {
            metadata.insert("name".into(), name.as_str().into());
            metadata.insert("namespace".into(), target.namespace.as_str().into());
            metadata.entry("uid").or_insert("rehearsed".into());
            // A patch's nulls and directives are not metadata.
            if request.verb == "patch" {
                metadata
                    .retain(|field, _| ["name", "namespace", "uid", "resourceVersion"].contains(&&**field));
            }
        }
        Ok(body.to_string().into())
    }
}

/// Where `old` is null, a null in `new` is a patch's order to remove the field.
fn diff(path: &str, old: &Value, new: &Value, edits: &mut Vec<Edit>) {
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
        _ => edits.push(Edit { path: path.to_owned(), old: old.clone(), new: new.clone() }),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Pod, Secret};

    use super::*;
    use crate::Resource;

    fn rehearse(request: &Request) -> (String, Vec<String>, Value) {
        let rehearsal = Rehearsal::default();
        let answer = serde_json::from_slice(&rehearsal.answer(request).unwrap()).unwrap();
        let intent = rehearsal.into_intents().remove(0);
        let edits = intent.edits.iter().map(|it| format!("{}: {} > {}", it.path, it.old, it.new)).collect();
        (intent.to_string(), edits, answer)
    }

    #[test]
    fn a_write_is_noted_with_what_it_changes() {
        let (pods, shop) = (Resource::of::<Pod>(), "shop".into());
        let one = || Request::get(&pods, &shop, &"a".into());

        let mut update = one().subresource(Some("status")).update(&json!({"status": {"a": [1, 3], "c": 1}}));
        update.before = Some(json!({"status": {"a": [1, 2], "b": true, "c": 1}}).into());
        let (line, edits, _) = rehearse(&update);
        assert_eq!(line, "update the status of Pod shop/a");
        assert_eq!(edits, ["status.a[1]: 2 > 3", "status.b: true > null"]);

        let patch = json!({"metadata": {"uid": "u", "labels": {"gone": null}}});
        let (_, edits, answer) = rehearse(&one().patch("any", &patch));
        assert_eq!(edits, ["metadata.labels.gone: null > null"]);
        assert_eq!(answer["metadata"], json!({"name": "a", "namespace": "shop", "uid": "u"}));

        let body = json!({"metadata": {"generateName": "web-", "name": "web-x"}});
        let (line, _, answer) = rehearse(&Request::list(&pods, &shop).create(&body));
        assert_eq!((&*line, &answer["metadata"]["name"]), ("create Pod shop/web-*", &json!("web-x")));
        assert_eq!(rehearse(&one().delete(&json!({"gracePeriodSeconds": 0}))).1, [""; 0]);
    }

    #[test]
    fn a_secret_keeps_its_values() {
        let secret = Request::get(&Resource::of::<Secret>(), &"shop".into(), &"a".into());
        let (_, edits, _) = rehearse(&secret.update(&json!({"data": {"token": "c2VjcmV0"}})));
        assert_eq!(edits, ["data.token: null > \"(withheld)\""]);
    }
}
