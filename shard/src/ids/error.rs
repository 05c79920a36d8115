//! What can stop a replica from taking part in a ring.

use std::time::Duration;

use super::RingId;

/// An error that retrying will not fix. The message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RingError {
    /// A name given by the user is not valid.
    #[error("{value:?} is not a valid {what}; use {rule}")]
    InvalidName {
        /// What the name was meant for.
        what: &'static str,
        /// The name.
        value: String,
        /// What a valid one looks like.
        rule: &'static str,
    },
    /// The Lease duration is out of range.
    #[error("a Lease duration of {0:?} is out of range; use between 2 seconds and 1 hour")]
    LeaseDuration(Duration),
    /// RBAC denies a request on Leases.
    #[error(
        "not allowed to {verb} Leases in namespace {namespace}; grant get, list, watch, create and update \
         on leases.coordination.k8s.io there (the API server said: {message})"
    )]
    Forbidden {
        /// The verb that was denied.
        verb: &'static str,
        /// Where.
        namespace: String,
        /// The API server's words.
        message: String,
    },
    /// The API server does not accept the credentials.
    #[error("the API server does not accept these credentials; renew the kubeconfig's certificate or token")]
    Unauthorized,
    /// The ring's namespace does not exist.
    #[error("the ring's namespace {0} does not exist; create it, or choose another")]
    NoNamespace(String),
    /// The ring was made with settings that this version cannot honour.
    #[error(
        "ring {ring} has {found}, but this version of shoal needs {needed}; run the version that made the \
         ring, or choose another ring name, or stop all its replicas and delete Lease {}-ring",
        ring.name()
    )]
    OtherSettings {
        /// The ring.
        ring: RingId,
        /// Its settings.
        found: String,
        /// Ours.
        needed: String,
    },
    /// There is no ring to inspect.
    #[error(
        "there is no ring {0}: Lease {name}-ring is missing or unreadable; start a replica with `shoal run`, \
         or check the ring's name and namespace and the kubeconfig's context",
        name = .0.name()
    )]
    NoRing(RingId),
    /// A request failed for another reason.
    #[error("cannot {verb} Leases: {cause}; check that the kubeconfig's API server is up and reachable")]
    Api {
        /// The request's verb.
        verb: &'static str,
        /// Why it failed.
        cause: String,
    },
    /// Something local could not be set up, or broke.
    #[error("cannot {action}: {cause}")]
    Local {
        /// What was being done.
        action: &'static str,
        /// Why it failed.
        cause: String,
    },
}

impl RingError {
    pub(crate) fn local(action: &'static str, cause: impl std::error::Error) -> Self {
        Self::Local { action, cause: causes(&cause) }
    }
}

/// An error with its sources, since the last (say, "connection refused") is often the useful one.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string) {
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}
