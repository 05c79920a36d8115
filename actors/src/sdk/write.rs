//! The writes that a plan asks for, and their failures.

use std::fmt;

use serde_json::Value;

use super::Typed;
use super::ownership::{Link, Ownership};
use crate::object::{Key, Meta, Resource};
use crate::runtime::Error;

/// A write that a plan asks for.
pub(super) enum PlanWrite {
    Child(Box<ChildWrite>),
    Link(Link),
    ObjectEdit(ObjectEdit),
    Delete(Meta),
    /// The deletion of a child that is no longer wanted.
    Prune(Meta),
}

/// A child that is missing or differs.
pub(super) struct ChildWrite {
    pub resource: Resource,
    pub key: Key,
    /// `None` if the cache lacks it.
    pub read: Option<Meta>,
    pub body: Value,
    pub ownership: Ownership,
}

/// The change from `old` to `new`, to be made in `stored`.
pub(super) struct ObjectEdit {
    pub read: Meta,
    pub stored: Value,
    pub subresource: Option<&'static str>,
    pub old: Value,
    pub new: Value,
}

impl PlanWrite {
    pub fn key(&self) -> Key {
        match self {
            Self::Child(child) => child.key.clone(),
            Self::Link(Link { child: read, .. })
            | Self::ObjectEdit(ObjectEdit { read, .. })
            | Self::Delete(read)
            | Self::Prune(read) => read.key(),
        }
    }

    /// Whether it is still made after these have failed. Only other children are, since an edit or a deletion may be safe
    /// only once the writes before it are made.
    pub fn may_follow(&self, failures: &[WriteFailure]) -> bool {
        match self {
            Self::Child(_) | Self::Link(_) => failures.iter().all(|failure| failure.key != self.key()),
            _ => failures.is_empty(),
        }
    }
}

/// Says which objects and not what is in them, as plans are logged.
impl fmt::Display for PlanWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = match self {
            Self::Child(child) if child.read.is_none() => "create",
            Self::Child(_) | Self::ObjectEdit(ObjectEdit { subresource: None, .. }) => "update",
            Self::Link(_) => "adopt",
            Self::ObjectEdit(_) => "update the status of",
            Self::Delete(_) | Self::Prune(_) => "delete",
        };
        write!(f, "{action} {}", self.key())
    }
}

/// A write that the API server did not take, as for an immutable field, a quota or a webhook.
///
/// It is displayed as a sentence that names the action, the object and the cause.
#[derive(Debug)]
pub struct WriteFailure {
    pub(super) key: Key,
    pub(super) error: Error,
}

impl WriteFailure {
    /// Whether the object is of kind `T`.
    pub fn is<T: Typed>(&self) -> bool {
        self.key.group == *T::group(&()) && self.key.kind == *T::kind(&())
    }

    /// The object's kind.
    pub fn kind(&self) -> &str {
        &self.key.kind
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        &self.key.name
    }
}

impl fmt::Display for WriteFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}
