//! What can go wrong in a sandbox.

use std::{fmt, io, process::ExitStatus, time::Duration};

/// The result of a sandbox operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure in a sandbox. Each message includes its cause.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what the fields are")]
pub enum Error {
    /// A program of the control plane is neither here nor downloadable.
    #[error("cannot get {name}: {cause}; set KUBEBUILDER_ASSETS to a directory that holds it")]
    Binary { name: &'static str, cause: String },
    /// A program did not become ready.
    #[error("{name} {problem}; its log ends with:\n{log}")]
    Startup { name: String, problem: String, log: String },
    /// A manifest cannot be parsed, or the API server refused one of its objects.
    #[error("{place}: {cause}")]
    Manifest { place: String, cause: String },
    /// kubectl ran and failed.
    #[error("`kubectl {args}` failed ({status}): {stderr}")]
    Kubectl { args: String, status: ExitStatus, stderr: String },
    /// [`eventually`](crate::eventually) gave up.
    #[error("waited {timeout:?} for {what}; last saw: {last}")]
    Timeout { what: String, timeout: Duration, last: String },
    /// A request to the API server failed.
    #[error("cannot {action}: {cause}")]
    Api { action: String, cause: Box<kube::Error> },
    /// A file, socket or process operation failed.
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    /// A certificate could not be made.
    #[error("cannot make a certificate: {0}")]
    Certificate(rcgen::Error),
    /// The call does not fit the way the sandbox was set up.
    #[error("{0}")]
    Misuse(String),
}

// `unwrap` and failing tests print `Debug`, where a quoted log would become one escaped line.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<rcgen::Error> for Error {
    fn from(cause: rcgen::Error) -> Self {
        Self::Certificate(cause)
    }
}

/// Names the action that a lower-level error interrupted.
pub(crate) trait ActionContext<T> {
    fn during(self, action: impl fmt::Display) -> Result<T>;
}

impl<T> ActionContext<T> for io::Result<T> {
    fn during(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action.to_string(), cause })
    }
}

impl<T> ActionContext<T> for kube::Result<T> {
    fn during(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::Api { action: action.to_string(), cause: Box::new(cause) })
    }
}
