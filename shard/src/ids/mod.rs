//! The identifiers of the protocol, and the error that checking one or using it can give.

mod error;

use std::{collections::BTreeMap, fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::error::RingError;
pub(crate) use self::error::causes;

/// The duration that the ring writes in KCM's Lease: KCM's own default.
pub(crate) const KCM_DURATION: Duration = Duration::from_secs(15);

/// Grows each time that a partition is given to a replica, even if the ring's Leases were deleted meanwhile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub(crate) u64);

impl Epoch {
    /// The number, for use as a fencing token.
    pub fn get(self) -> u64 {
        self.0
    }
}

/// A `resourceVersion`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Revision(pub u64);

/// One unbroken membership of one process. A restart or a rejoin takes a new one, at random.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Incarnation(u64);

impl Incarnation {
    pub(crate) fn random(rng: &mut impl rand::Rng) -> Self {
        Self(rng.next_u64() >> 16)
    }
}

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

impl fmt::Debug for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Incarnation> for String {
    fn from(incarnation: Incarnation) -> Self {
        incarnation.to_string()
    }
}

impl TryFrom<String> for Incarnation {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

/// What a replica is called, usually its pod's name. Safe in a User-Agent, a metric's label and a table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Identity(String);

impl TryFrom<String> for Identity {
    type Error = RingError;

    fn try_from(value: String) -> Result<Self, RingError> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        if (1..=253).contains(&value.len()) && value.chars().all(allowed) {
            return Ok(Self(value));
        }
        let rule = "1 to 253 ASCII letters, digits, '-', '_' or '.'";
        Err(RingError::InvalidName { what: "identity", value, rule })
    }
}

impl FromStr for Identity {
    type Err = RingError;

    fn from_str(text: &str) -> Result<Self, RingError> {
        text.to_owned().try_into()
    }
}

/// A controller's name, as `--controllers` spells it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ControllerName(String);

/// A resource's plural and group, such as `replicasets.apps` or `pods`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceName(String);

/// Per resource, the highest revision that earlier owners saw or wrote.
pub type HandoverRevisions = BTreeMap<ResourceName, Revision>;

pub(crate) fn merge_revisions(into: &mut HandoverRevisions, from: &HandoverRevisions) {
    for (resource, revision) in from {
        let highest = into.entry(resource.clone()).or_default();
        *highest = (*highest).max(*revision);
    }
}

macro_rules! display_inner {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }
    )*};
}
display_inner!(Epoch, Revision, Identity, ControllerName, ResourceName);

macro_rules! as_str {
    ($($name:ty),*) => {$(
        impl $name {
            /// The name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }
    )*};
}
as_str!(Identity, ControllerName, ResourceName);

macro_rules! from_text {
    ($($name:ty),*) => {$(
        impl From<String> for $name {
            fn from(name: String) -> Self {
                Self(name)
            }
        }

        impl From<&str> for $name {
            fn from(name: &str) -> Self {
                Self(name.to_owned())
            }
        }
    )*};
}
from_text!(ControllerName, ResourceName);

/// Names a ring. Rings with different names or namespaces know nothing of each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct RingId {
    name: String,
    namespace: String,
    #[serde(skip)]
    pub(crate) kcm: Box<KcmLeaseConfig>,
}

/// Where KCM's Lease is, and for how long the ring claims it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KcmLeaseConfig {
    pub namespace: String,
    pub name: String,
    pub duration: Duration,
}

impl KcmLeaseConfig {
    /// Its namespace and name, unless they are KCM's defaults.
    pub fn custom_location(&self) -> Option<[String; 2]> {
        let place = |lock: &Self| [lock.namespace.clone(), lock.name.clone()];
        Some(place(self)).filter(|ours| *ours != place(&Self::default()))
    }
}

impl Default for KcmLeaseConfig {
    fn default() -> Self {
        Self {
            namespace: "kube-system".into(),
            name: "kube-controller-manager".into(),
            duration: KCM_DURATION,
        }
    }
}

impl RingId {
    /// Checks that both parts are DNS labels.
    pub fn new(name: impl Into<String>, namespace: impl Into<String>) -> Result<Self, RingError> {
        Ok(Self {
            name: dns_label("ring name", name.into())?,
            namespace: dns_label("ring namespace", namespace.into())?,
            kcm: Box::default(),
        })
    }

    /// The same ring, for a KCM whose Lease is not the default one. The ring claims that Lease for 15 s at
    /// least, as every member counts on that, whatever its own flags.
    #[doc(hidden)]
    pub fn beside_kcm(self, namespace: &str, name: &str, duration: Duration) -> Result<Self, RingError> {
        let namespace = dns_label("Lease namespace", namespace.into())?;
        let is_valid = name.len() <= 253 && name.split('.').all(|part| dns_label("", part.into()).is_ok());
        let is_ours = namespace == self.namespace
            && name.strip_prefix(&self.name).is_some_and(|it| it == "-ring" || it.starts_with("-member-"));
        if !is_valid || is_ours {
            let rule = "DNS labels with dots between them, and not the name of one of the ring's own Leases";
            return Err(RingError::InvalidName { what: "Lease name", value: name.into(), rule });
        }
        let duration = duration.clamp(KCM_DURATION, Duration::from_secs(i32::MAX as u64));
        Ok(Self { kcm: KcmLeaseConfig { namespace, name: name.into(), duration }.into(), ..self })
    }

    /// The name, with which the names of the ring's Leases begin.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The namespace of the ring's Leases.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }
}

fn dns_label(what: &'static str, value: String) -> Result<String, RingError> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&value.len()) && value.chars().all(allowed) && value.trim_matches('-') == value {
        return Ok(value);
    }
    let rule = "1 to 63 lower-case letters, digits or '-', with no '-' at either end";
    Err(RingError::InvalidName { what, value, rule })
}

impl Default for RingId {
    fn default() -> Self {
        Self { name: "shoal".into(), namespace: "kube-system".into(), kcm: Box::default() }
    }
}

impl fmt::Display for RingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_could_break_a_header_or_a_path_are_refused() {
        for bad in ["", "a b", "a(b)", "a\n", "a/b", "é", &"a".repeat(254)] {
            assert!(bad.parse::<Identity>().is_err(), "{bad:?}");
            assert!(RingId::new(bad, "default").is_err(), "{bad:?}");
            assert!(RingId::new("shoal", bad).is_err(), "{bad:?}");
        }
        assert!(RingId::new("-a", "default").is_err());
        assert_eq!("Node_1.a-b".parse::<Identity>().unwrap().as_str(), "Node_1.a-b");
        assert_eq!(RingId::new("shoal", "kube-system").unwrap(), RingId::default());
    }
}
