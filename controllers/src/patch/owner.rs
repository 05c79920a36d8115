//! Changes owner references.

use serde_json::{Value, json};
use shoal_actors::{Meta, Owner, Patch};

use super::FinalizerEdit;

/// The adoption or release of an object by this owner. The object's other owner references stay.
#[derive(Clone, Copy, Debug)]
pub enum ControllerRefEdit<'a> {
    Adopt(&'a Meta),
    Release(&'a Meta),
}

impl ControllerRefEdit<'_> {
    /// A strategic merge patch, which also adds `finalizer` on adoption and removes it on release.
    ///
    /// It applies only if the object has not changed, because other labels or owners could call for another decision.
    pub fn strategic_patch(self, finalizer: Option<&'static str>) -> Patch {
        let (reference, finalizer) = match self {
            Self::Adopt(owner) => (json!(owner.as_controller()), finalizer.map(FinalizerEdit::Add)),
            Self::Release(owner) => {
                (json!({"$patch": "delete", "uid": owner.uid}), finalizer.map(FinalizerEdit::Remove))
            }
        };
        let mut metadata = finalizer.map(FinalizerEdit::strategic_metadata).unwrap_or_default();
        metadata["ownerReferences"] = json!([reference]);
        Patch::strategic(json!({"metadata": metadata})).if_unchanged()
    }
}

/// The owner references that replace all that an object has.
#[derive(Clone, Copy, Debug)]
pub struct OwnerReferences<'a>(pub &'a [Owner]);

impl OwnerReferences<'_> {
    /// A JSON merge patch. It replaces the whole list, so it applies only if the object has not changed.
    pub fn merge_patch(self) -> Patch {
        Patch::merge(json!({"metadata": {"ownerReferences": self.0}})).if_unchanged()
    }

    /// Edits an object's JSON for an update.
    pub fn apply_to(self, json: &mut Value) {
        json["metadata"]["ownerReferences"] = json!(self.0);
    }
}
