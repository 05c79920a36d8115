//! Adds and removes finalizers.

use serde_json::{Value, json};
use shoal_actors::{Meta, Patch, Text};

/// The addition or removal of one finalizer. The object's other finalizers stay.
#[derive(Clone, Copy, Debug)]
pub enum FinalizerEdit {
    Add(&'static str),
    Remove(&'static str),
}

impl FinalizerEdit {
    /// A strategic merge patch. It names only this finalizer, so it is safe without a precondition.
    pub fn strategic_patch(self) -> Patch {
        Patch::strategic(json!({"metadata": self.strategic_metadata()}))
    }

    /// A JSON merge patch. It replaces the whole list, so it applies only if `object` has not changed.
    pub fn merge_patch(self, object: &Meta) -> Patch {
        self.merge_patch_with(object, json!({}))
    }

    /// Like [`Self::merge_patch`], with the other changes in `body` in the same request.
    pub fn merge_patch_with(self, object: &Meta, mut body: Value) -> Patch {
        body["metadata"]["finalizers"] = self.edited(&object.finalizers).into();
        Patch::merge(body).if_unchanged()
    }

    /// Edits the JSON of `object` for an update. If there is nothing to change, the JSON stays as it is.
    pub fn apply_to(self, json: &mut Value, object: &Meta) {
        let is_needed = match self {
            Self::Add(name) => !object.has_finalizer(name),
            Self::Remove(name) => object.has_finalizer(name),
        };
        if is_needed {
            json["metadata"]["finalizers"] = self.edited(&object.finalizers).into();
        }
    }

    /// `finalizers` after this edit. One that is added comes last.
    pub fn edited(self, finalizers: &[Text]) -> Vec<&str> {
        let (Self::Add(name) | Self::Remove(name)) = self;
        let others = finalizers.iter().map(|it| it.as_str()).filter(|it| *it != name);
        others.chain(matches!(self, Self::Add(_)).then_some(name)).collect()
    }

    pub(super) fn strategic_metadata(self) -> Value {
        match self {
            Self::Add(name) => json!({"finalizers": [name]}),
            Self::Remove(name) => json!({"$deleteFromPrimitiveList/finalizers": [name]}),
        }
    }
}
