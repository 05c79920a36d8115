//! The verbs of the Kubernetes API, as RBAC names them.

use std::fmt;

/// An RBAC verb on a resource, or on one of its subresources.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Verb {
    name: &'static str,
    /// Empty for the resource itself.
    subresource: &'static str,
}

impl Verb {
    /// `get`.
    pub const GET: Self = Self::custom("get");
    /// `list`.
    pub const LIST: Self = Self::custom("list");
    /// `watch`.
    pub const WATCH: Self = Self::custom("watch");
    /// `create`.
    pub const CREATE: Self = Self::custom("create");
    /// `update`.
    pub const UPDATE: Self = Self::custom("update");
    /// `patch`.
    pub const PATCH: Self = Self::custom("patch");
    /// `delete`.
    pub const DELETE: Self = Self::custom("delete");
    /// `update` on the `status` subresource.
    pub const UPDATE_STATUS: Self = Self::UPDATE.on("status");
    /// `patch` on the `status` subresource.
    pub const PATCH_STATUS: Self = Self::PATCH.on("status");

    /// A verb that has no constant here, such as `escalate`.
    pub const fn custom(name: &'static str) -> Self {
        Self { name, subresource: "" }
    }

    /// The same verb on a subresource, such as `scale`.
    pub const fn on(self, subresource: &'static str) -> Self {
        Self { subresource, ..self }
    }

    /// Reads the text that the deprecated methods take: `delete`, or `update status`.
    pub(crate) fn from_words(words: &'static str) -> Self {
        let (name, subresource) = words.split_once(' ').unwrap_or((words, ""));
        Self { name, subresource }
    }

    pub(crate) fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn subresource(self) -> &'static str {
        self.subresource
    }
}

/// Shows the verb alone, without its subresource.
impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Shows a Rust expression, so that an error can say what to declare.
impl fmt::Debug for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            "get" | "list" | "watch" | "create" | "update" | "patch" | "delete" => {
                write!(f, "Verb::{}", self.name.to_uppercase())?;
            }
            name => write!(f, "Verb::custom({name:?})")?,
        }
        if self.subresource.is_empty() { Ok(()) } else { write!(f, ".on({:?})", self.subresource) }
    }
}
