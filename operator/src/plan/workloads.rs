//! Which workloads would replace pods, why, and how few would stay available.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use shoal_actors::Key;
use shoal_actors::inspect::InspectedObject;

use super::snapshot::{self, POD, Snapshot, kind_of, text};
use crate::diagnosis::{count, some_of};

/// The fewest available pods that each workload's status has shown.
#[derive(Default)]
pub struct Availability(BTreeMap<Key, u64>);

/// `None` for a kind that does not keep pods running.
fn available(key: &Key, object: &Value) -> Option<u64> {
    let field = match kind_of(key) {
        ("apps", "DaemonSet") => "numberAvailable",
        ("apps", "Deployment" | "StatefulSet" | "ReplicaSet") | ("", "ReplicationController") => {
            "availableReplicas"
        }
        _ => return None,
    };
    Some(object["status"][field].as_u64().unwrap_or(0))
}

impl Availability {
    pub fn observe(&mut self, key: &Key, object: &Value) {
        if let Some(now) = available(key, object) {
            self.0.entry(key.clone()).and_modify(|fewest| *fewest = now.min(*fewest)).or_insert(now);
        }
    }

    /// A sentence for each workload that would roll, or would lose pods and make others.
    pub fn restarts(&self, snapshot: &Snapshot) -> Vec<String> {
        let mut turnover = BTreeMap::<Key, [usize; 2]>::new();
        for (side, pods) in
            [Vec::from_iter(snapshot.created()), Vec::from_iter(snapshot.deleted())].into_iter().enumerate()
        {
            let pods = pods.into_iter().map(InspectedObject::meta).filter(|it| kind_of(&it.key()) == POD);
            pods.filter_map(|pod| snapshot.workload_of(pod))
                .for_each(|key| turnover.entry(key).or_default()[side] += 1);
        }
        let sentence = |(key, [made, deleted]): (Key, [usize; 2])| {
            let (old, new) = (snapshot::json(snapshot.original(&key)?), snapshot::json(snapshot.get(&key)?));
            let mut fields = Vec::new();
            diff("spec.template", &old["spec"]["template"], &new["spec"]["template"], &mut fields);
            let had = available(&key, &old)?;
            let fewest = self.0.get(&key).map_or(had, |fewest| had.min(*fewest));
            let what = match &fields[..] {
                [] if made > 0 && deleted > 0 => "would replace pods".into(),
                [_, ..] if deleted > 0 || key.kind == "Deployment" && had > 0 => {
                    format!("would roll, for {}", some_of(&fields))
                }
                _ => return None,
            };
            Some(format!(
                "{key} {what}: {} made and {deleted} deleted, with no fewer than {fewest} of {had} available",
                count(made, "pod")
            ))
        };
        turnover.into_iter().filter_map(sentence).collect()
    }
}

/// Adds the paths at which two templates differ. Only an image is quoted, since any other value may be a secret.
fn diff(path: &str, old: &Value, new: &Value, paths: &mut Vec<String>) {
    let by_name = |list: &Value| -> Option<BTreeMap<String, Value>> {
        let items = list.as_array().map(Vec::as_slice).or(list.is_null().then_some(&[]))?;
        items.iter().map(|item| Some((item["name"].as_str()?.to_owned(), item.clone()))).collect()
    };
    if old == new {
        return;
    }
    let is_map = |it: &Value| {
        it.is_object() || it.is_null() && (path.ends_with("annotations") || path.ends_with("labels"))
    };
    if is_map(old) && is_map(new) {
        let names =
            BTreeSet::from_iter([old, new].into_iter().filter_map(Value::as_object).flat_map(|it| it.keys()));
        names.into_iter().for_each(|name| diff(&format!("{path}.{name}"), &old[name], &new[name], paths));
    } else if let Some((old, new)) = by_name(old).zip(by_name(new)).filter(|(old, new)| old != new) {
        for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
            let [old, new] = [&old, &new].map(|side| side.get(name).unwrap_or(&Value::Null));
            diff(&format!("{path}[{name}]"), old, new, paths);
        }
    } else if path.ends_with("].image") {
        paths.push(format!("{path} ({} to {})", text(old), text(new)));
    } else {
        paths.push(path.into());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_changed_field_is_named_and_only_an_image_is_quoted() {
        let template = |image, env| json!({"containers": [{"name": "app", "image": image, "env": env, "args": [image]}]});
        let mut new = template("a:2", json!([{"name": "PASSWORD", "value": "hunter2"}]));
        new["annotations"] = json!({"restarted": "now"});
        let mut paths = Vec::new();
        diff("t", &template("a:1", Value::Null), &new, &mut paths);
        let expected = [
            "t.annotations.restarted",
            "t.containers[app].args",
            "t.containers[app].env[PASSWORD]",
            "t.containers[app].image (a:1 to a:2)",
        ];
        assert_eq!(paths, expected);
    }
}
