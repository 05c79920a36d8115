//! Typed edits of finalizers, owner references and conditions.
//!
//! An edit says what changes, and its methods give that change in each form that some controller needs. The built-in
//! kinds take a strategic merge patch, which names only the entry that changes. Custom resources take only a JSON merge
//! patch, which replaces the whole list. Some of KCM's roles allow no patch at all, and then the edit is applied to the
//! object's JSON for an update.

mod condition;
mod fields;
mod finalizer;
mod owner;
#[cfg(test)]
mod tests;

pub use self::condition::ConditionPatch;
pub use self::fields::{set_annotation, set_field};
pub use self::finalizer::FinalizerEdit;
pub use self::owner::{ControllerRefEdit, OwnerReferences};
