use serde_json::json;
use shoal_actors::Patch;

use super::*;
use crate::testing::{object, time};
use crate::views::ConditionStatus;
use crate::views::pod::Pod;

#[test]
fn edits_give_the_patches_that_the_api_server_expects() {
    let pod = object::<Pod>(json!({"metadata": {"name": "p", "uid": "u", "finalizers": ["a", "b"]}}));
    let (meta, owners) = (&pod.meta, [pod.meta.as_controller()]);
    let strategic = |metadata| Patch::strategic(json!({"metadata": metadata}));
    let merge = |metadata| Patch::merge(json!({"metadata": metadata})).if_unchanged();
    let removal = "$deleteFromPrimitiveList/finalizers";
    let cases = [
        (FinalizerEdit::Add("c").strategic_patch(), strategic(json!({"finalizers": ["c"]}))),
        (FinalizerEdit::Remove("a").strategic_patch(), strategic(json!({removal: ["a"]}))),
        (FinalizerEdit::Add("a").merge_patch(meta), merge(json!({"finalizers": ["b", "a"]}))),
        (FinalizerEdit::Remove("a").merge_patch(meta), merge(json!({"finalizers": ["b"]}))),
        (OwnerReferences(&[]).merge_patch(), merge(json!({"ownerReferences": []}))),
        (
            ControllerRefEdit::Adopt(meta).strategic_patch(None),
            strategic(json!({"ownerReferences": owners})).if_unchanged(),
        ),
        (
            ControllerRefEdit::Release(meta).strategic_patch(Some("a")),
            strategic(json!({removal: ["a"], "ownerReferences": [{"$patch": "delete", "uid": "u"}]}))
                .if_unchanged(),
        ),
    ];
    for (patch, expected) in cases {
        assert_eq!(patch, expected);
    }
}

#[test]
fn a_condition_sends_only_the_fields_that_are_set_or_cleared() {
    let ready = || ConditionPatch::new("Ready", ConditionStatus::False);
    assert_eq!(json!(ready()), json!({"type": "Ready", "status": "False"}));
    assert_eq!(
        json!(ready().clear_reason().observed_generation(0)),
        json!({"type": "Ready", "status": "False", "reason": null, "message": null, "observedGeneration": 0})
    );
    assert_eq!(
        json!(ready().reason("", "why").last_update_time(time(0))),
        json!({"type": "Ready", "status": "False", "reason": "", "message": "why", "lastUpdateTime": "2030-01-01T00:00:00Z"})
    );
}
