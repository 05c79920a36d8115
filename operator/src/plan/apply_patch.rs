//! The patch with which `kubectl apply` or Helm would bring an object in line with a file.
//!
//! That is the file, and the removal of what an earlier version of it had. kubectl's annotation says which fields those
//! are, or else the object's `managedFields`.

use serde_json::{Map, Value, json};

use super::snapshot::{items, text};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The field managers that apply whole files.
const APPLIERS: [&str; 5] =
    ["kubectl", "kubectl-client-side-apply", "helm", "argocd-controller", "kustomize-controller"];
/// How the labels and annotations start that those add to what is in the file.
const THEIR_OWN: [&str; 3] = [LAST_APPLIED, "meta.helm.sh/", "app.kubernetes.io/managed-by"];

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
    let managers = items(&live["metadata"]["managedFields"]);
    let last = serde_json::from_str::<Value>(text(&live["metadata"]["annotations"][LAST_APPLIED])).ok();
    let last = last.map(|last| {
        fields_of(
            &last,
            &Owned {
                by_appliers: managers.iter().map(|it| &it["fieldsV1"]).collect(),
                by_others: Vec::new(),
            },
        )
    });
    let is_known = |it: &&Value| APPLIERS.contains(&text(&it["manager"])) && it["subresource"].is_null();
    let applies = |it: &&Value| it["operation"] == "Apply" && it["subresource"].is_null();
    let has_sole_applier =
        !managers.iter().any(|it| is_known(&it)) && managers.iter().filter(applies).count() == 1;
    let (appliers, others): (Vec<_>, Vec<_>) =
        managers.iter().partition(|it| is_known(it) || has_sole_applier && applies(it));
    let [by_appliers, by_others] = match &last {
        Some(last) => [vec![last], Vec::new()],
        None => [appliers, others].map(|all| all.into_iter().map(|it| &it["fieldsV1"]).collect()),
    };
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

/// The `fieldsV1` of one who applied `value`. What `known` has shows how the items of each list are told apart.
fn fields_of(value: &Value, known: &Owned) -> Value {
    let entry = |step: String, part| (step.clone(), fields_of(part, &known.below(&step)));
    match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(name, part)| entry(format!("f:{name}"), part))
            .chain([(".".into(), json!({}))])
            .collect(),
        _ => {
            let item = |step| {
                Some(entry(format!("k:{step}"), items(value).iter().find(|it| is_item(it, &identity(step)))?))
            };
            known.steps("k:").filter_map(item).collect()
        }
    }
}

fn identity(step: &str) -> Map<String, Value> {
    serde_json::from_str(step).unwrap_or_default()
}

/// A file may leave out a port's protocol.
fn is_item(item: &Value, identity: &Map<String, Value>) -> bool {
    !identity.is_empty()
        && identity
            .iter()
            .all(|(field, value)| item[field] == *value || field == "protocol" && item[field].is_null())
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
        let mut identity = identity(step);
        let is_same = |item: &Value| is_item(item, &identity);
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

    #[test]
    fn replicas_go_if_the_last_file_had_them_whoever_has_scaled_since() {
        let env = json!({"f:spec": {"f:env": {r#"k:{"name":"A"}"#: {}, r#"k:{"name":"B"}"#: {}}}});
        let managers = json!([
            {"manager": "kubectl-create", "fieldsV1": env},
            {"manager": "kubectl", "subresource": "scale", "fieldsV1": {"f:spec": {"f:replicas": {}}}},
        ]);
        let mut live = json!({"metadata": {"managedFields": managers}, "spec": {"replicas": 8, "env": [{"name": "A"}, {"name": "B"}]}});
        let file = json!({"spec": {"env": []}});
        assert_eq!(apply_patch(&file, &live, true), file);
        live["metadata"]["annotations"][LAST_APPLIED] =
            json!({"spec": {"replicas": 3, "env": [{"name": "A"}]}}).to_string().into();
        let expected = json!({"spec": {"replicas": null, "env": [{"name": "A", "$patch": "delete"}]}});
        assert_eq!(apply_patch(&file, &live, true), expected);
    }
}
