//! The SELinux settings of a pod or a container.

use std::fmt;

use serde::Deserialize;
use shoal_actors::{Shared, Text};

/// The part of a security context that concerns SELinux.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SeLinuxContext {
    /// The label of its processes and files.
    pub se_linux_options: Option<Shared<SeLinuxLabel>>,
    /// How a pod's volumes get that label: `MountOption`, which is also what unset means, or `Recursive`.
    pub se_linux_change_policy: Option<Text>,
}

/// A label, of which any part may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(default)]
pub struct SeLinuxLabel {
    user: String,
    role: String,
    #[serde(rename = "type")]
    kind: String,
    level: String,
}

impl SeLinuxLabel {
    /// Whether it says nothing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the two are sure to differ on a node, which fills in all empty parts but the level.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let filled = [(&self.user, &other.user), (&self.role, &other.role), (&self.kind, &other.kind)];
        self.level != other.level || filled.iter().any(|(a, b)| a != b && !a.is_empty() && !b.is_empty())
    }
}

impl fmt::Display for SeLinuxLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}:{}", self.user, self.role, self.kind, self.level)
    }
}
