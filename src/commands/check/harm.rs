//! Which writes end in a pod's restart or deletion.

use serde_json::Value;
use shoal_actors::Verb;
use shoal_actors::inspect::{FieldChange, PlannedWrite};

/// What `write` does to pods, if anything. Its object owns `own_pods`, and the reconciled one `key_pods`.
pub fn harm(write: &PlannedWrite, own_pods: usize, key_pods: usize) -> Option<&'static str> {
    let kind = (write.object.group.as_str(), write.object.kind.as_str());
    let edits = |test: fn(&FieldChange, usize) -> bool| write.edits.iter().any(|edit| test(edit, own_pods));
    match (write.verb, kind) {
        (Verb::DELETE, ("", "Pod")) => Some("deletes a pod"),
        (Verb::DELETE, _) if own_pods > 0 => Some("deletes the owner of pods"),
        (Verb::CREATE, ("apps", "ReplicaSet" | "ControllerRevision")) if key_pods > 0 => {
            Some("starts a rollout")
        }
        (Verb::CREATE | Verb::DELETE, _) => None,
        (_, ("", "Node")) if edits(|edit, _| adds_eviction(edit)) => Some("evicts a node's pods"),
        _ => edits(scales_down).then_some("scales down"),
    }
}

fn scales_down(edit: &FieldChange, pods: usize) -> bool {
    // A patch does not say what was there, and an update leaves out a zero.
    let (old, new) = (edit.old.as_u64().unwrap_or(pods as u64), edit.new.as_u64().unwrap_or(0));
    edit.path == "spec.replicas" && new < old
}

fn adds_eviction(edit: &FieldChange) -> bool {
    let evicting = |taints: &Value| -> Vec<Value> {
        let all = taints.as_array().into_iter().flatten();
        all.filter(|it| it["effect"] == "NoExecute").map(|it| it["key"].clone()).collect()
    };
    edit.path.starts_with("spec.taints")
        && (edit.new == "NoExecute"
            || evicting(&edit.new).iter().any(|key| !evicting(&edit.old).contains(key)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shoal_actors::inspect::key;

    use super::*;

    #[test]
    fn only_what_ends_a_pod_is_harm() {
        let none = || ("", Value::Null, Value::Null);
        let replicas = |old: Value, new: Value| ("spec.replicas", old, new);
        let taints = |old: &str, new: &str| {
            ("spec.taints", json!([{"key": "a", "effect": old}]), json!([{"key": "a", "effect": new}]))
        };
        // The write, its edit, the pods of its object and of the key, and the harm.
        let cases = [
            ("delete  Pod", none(), 0, 0, Some("deletes a pod")),
            ("create  Pod", none(), 0, 3, None),
            ("delete batch Job", none(), 1, 1, Some("deletes the owner of pods")),
            ("delete apps ReplicaSet", none(), 0, 3, None),
            ("create apps ReplicaSet", replicas(Value::Null, json!(1)), 0, 3, Some("starts a rollout")),
            ("create apps ReplicaSet", replicas(Value::Null, json!(1)), 0, 0, None),
            ("create apps ControllerRevision", none(), 0, 1, Some("starts a rollout")),
            ("update apps ReplicaSet", replicas(json!(3), json!(2)), 3, 3, Some("scales down")),
            ("update apps Deployment", replicas(json!(1), Value::Null), 1, 0, Some("scales down")),
            ("patch apps ReplicaSet", replicas(Value::Null, json!(2)), 3, 3, Some("scales down")),
            ("update apps ReplicaSet", replicas(json!(2), json!(3)), 5, 5, None),
            ("update apps ReplicaSet", ("status.replicas", json!(3), json!(2)), 3, 3, None),
            ("patch  Node", taints("NoSchedule", "NoExecute"), 0, 0, Some("evicts a node's pods")),
            ("patch  Node", taints("NoExecute", "NoExecute"), 0, 0, None),
            ("patch  Node", taints("NoExecute", "NoSchedule"), 0, 0, None),
        ];
        for (line, (path, old, new), own_pods, key_pods, expected) in cases {
            let [verb, group, kind] = line.split(' ').collect::<Vec<_>>()[..] else { unreachable!() };
            let edits = vec![FieldChange { path: path.into(), old, new }];
            let write = PlannedWrite {
                verb: Verb::custom(verb),
                object: key(group, kind, "a", "b"),
                subresource: String::new(),
                edits,
            };
            assert_eq!(harm(&write, own_pods, key_pods), expected, "{write:?}");
        }
    }
}
