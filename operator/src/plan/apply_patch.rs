//! The patch with which `kubectl apply` or Helm would bring an object in line with a file.
//!
//! That is the file, and the removal of what an earlier version of it had. The object's `managedFields` say which fields those are.

use serde_json::{Map, Value, json};

use super::snapshot::{items, text};

/// The field managers that apply whole files.
const APPLIERS: [&str; 5] =
    ["kubectl", "kubectl-client-side-apply", "helm", "argocd-controller", "kustomize-controller"];
/// How the labels and annotations start that those add to what is in the file.
const THEIR_OWN: [&str; 3] =
    ["kubectl.kubernetes.io/last-applied", "meta.helm.sh/", "app.kubernetes.io/managed-by"];

/// The parts of some managers' `fieldsV1` that are about one place in an object.
#[derive(Default)]
struct Owned<'a> {
    by_appliers: Vec<&'a Value>,
    by_others: Vec<&'a Value>,
}

impl<'a> Owned<'a> {
    fn below(&self, step: &str) -> Self {
        let below = |all: &[&'a Value]| all.iter().filter_map(|it| it.get(step)).collect();
        Self { by_appliers: below(&self.by_appliers), by_others: below(&self.by_others) }
    }

    /// The steps that start with `prefix`, of what the appliers own.
    fn steps(&self, prefix: &'static str) -> impl Iterator<Item = &'a str> {
        let all = self.by_appliers.iter().filter_map(|it| it.as_object()).flat_map(|it| it.keys());
        std::collections::BTreeSet::from_iter(all.filter_map(move |it| it.strip_prefix(prefix))).into_iter()
    }
}

/// A strategic merge patch or, for a custom resource, a JSON merge patch.
pub fn apply_patch(file: &Value, live: &Value, is_strategic: bool) -> Value {
    let managers = Vec::from_iter(
        items(&live["metadata"]["managedFields"]).iter().filter(|it| it["subresource"] != "status"),
    );
    let applies = |manager: &&&Value| manager["operation"] == "Apply";
    let is_sole_applier =
        |manager: &&Value| applies(&manager) && managers.iter().filter(applies).count() == 1;
    let (appliers, others): (Vec<_>, Vec<_>) = managers
        .iter()
        .copied()
        .partition(|it| APPLIERS.contains(&text(&it["manager"])) || is_sole_applier(it));
    let [by_appliers, by_others] =
        [appliers, others].map(|all| all.into_iter().map(|it| &it["fieldsV1"]).collect());
    let mut patch = file.clone();
    add_removals(&mut patch, live, &Owned { by_appliers, by_others }, is_strategic);
    // kubectl drops what belongs to another strategy, whoever set it.
    if let Some(Value::Object(strategy)) =
        patch.pointer_mut("/spec/strategy").filter(|it| it["type"] == "Recreate")
    {
        strategy.entry("rollingUpdate").or_insert(Value::Null);
    }
    patch
}

fn add_removals(patch: &mut Value, live: &Value, owned: &Owned, is_strategic: bool) {
    match (patch, live) {
        (Value::Object(fields), Value::Object(live)) => remove_fields(fields, live, owned, is_strategic),
        // A JSON merge patch replaces a list whole.
        (Value::Array(list), Value::Array(live)) if is_strategic => remove_items(list, live, owned),
        _ => {}
    }
}

fn remove_fields(
    fields: &mut Map<String, Value>,
    live: &Map<String, Value>,
    owned: &Owned,
    is_strategic: bool,
) {
    // A map that is owned as a whole, such as a selector, lists no fields.
    let is_atomic = owned.by_appliers.iter().any(|it| *it == &json!({})) && owned.by_others.is_empty();
    for (name, value) in live.iter().filter(|(name, _)| !THEIR_OWN.iter().any(|it| name.starts_with(it))) {
        let below = owned.below(&format!("f:{name}"));
        let is_shared = !below.by_others.is_empty() || ["labels", "annotations"].contains(&name.as_str());
        match fields.get_mut(name) {
            Some(wanted) => add_removals(wanted, value, &below, is_strategic),
            None if !is_atomic && below.by_appliers.is_empty() => {}
            None if !is_shared => drop(fields.insert(name.clone(), Value::Null)),
            None => {
                let mut part = if value.is_array() { json!([]) } else { json!({}) };
                add_removals(&mut part, value, &below, is_strategic);
                if part != json!([]) && part != json!({}) {
                    fields.insert(name.clone(), part);
                }
            }
        }
    }
}

fn remove_items(list: &mut Vec<Value>, live: &[Value], owned: &Owned) {
    for step in owned.steps("k:") {
        let Ok(mut identity) = serde_json::from_str::<Map<String, Value>>(step) else { continue };
        // A file may leave out a port's protocol.
        let is_same = |item: &Value| {
            identity
                .iter()
                .all(|(field, value)| item[field] == *value || field == "protocol" && item[field].is_null())
        };
        let (below, Some(stored)) = (owned.below(&format!("k:{step}")), live.iter().find(|it| is_same(it)))
        else {
            continue;
        };
        match list.iter_mut().find(|it| is_same(it)) {
            Some(wanted) => add_removals(wanted, stored, &below, true),
            None => {
                identity.insert("$patch".into(), "delete".into());
                list.push(identity.into());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_removes_what_the_applier_set_and_nothing_of_others() {
        let applied = json!({
            "f:metadata": {"f:annotations": {".": {}, "f:kubectl.kubernetes.io/last-applied-configuration": {}, "f:old": {}}},
            "f:spec": {"f:selector": {}, "f:probe": {"f:path": {}}, "f:env": {r#"k:{"name":"A"}"#: {}, r#"k:{"name":"B"}"#: {"f:value": {}}}},
        });
        let live = json!({
            "metadata": {
                "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "", "old": "", "theirs": ""},
                "managedFields": [
                    {"manager": "kubectl-client-side-apply", "fieldsV1": applied},
                    {"manager": "autoscaler", "fieldsV1": {"f:spec": {"f:replicas": {}}}},
                ],
            },
            "spec": {"replicas": 7, "selector": {"a": "1", "b": "2"}, "probe": {"path": "/"}, "env": [{"name": "A"}, {"name": "B", "value": "x"}]},
        });
        let file = json!({"metadata": {}, "spec": {"selector": {"a": "1"}, "env": [{"name": "B"}]}});
        let env = json!([{"name": "B", "value": null}, {"name": "A", "$patch": "delete"}]);
        let mut expected = json!({"metadata": {"annotations": {"old": null}}, "spec": {"selector": {"a": "1", "b": null}, "probe": null, "env": env}});
        assert_eq!(apply_patch(&file, &live, true), expected);
        expected["spec"]["env"] = file["spec"]["env"].clone();
        assert_eq!(apply_patch(&file, &live, false), expected);
    }
}
