//! Why a replica could not start or go on.

use shoal_shard::RingError;

use crate::api::RequestError;
use crate::object::Resource;

/// Why a replica could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RuntimeError {
    /// The kubeconfig does not make a client.
    #[error("cannot use the kubeconfig: {0}; check its certificates, keys and tokens")]
    Client(String),
    /// TLS with the API server fails.
    #[error("TLS with the API server at {host} fails: {cause}; check the certificates in the kubeconfig")]
    Untrusted {
        /// The API server.
        host: String,
        /// What TLS reported.
        cause: String,
    },
    /// The API server turned down a request that starting depends on.
    #[error(transparent)]
    Refused(#[from] RequestError),
    /// RBAC denies verbs that controllers need.
    #[error("not allowed to {}; {cure}", missing.join(", "))]
    MissingPermissions {
        /// Each verb with its resource.
        missing: Vec<String>,
        /// What an operator can do.
        cure: &'static str,
    },
    /// Two controllers use different views of one resource.
    #[error("{controller} brings a second view of {resource}; all controllers must share one `Kind` for it")]
    TwoViews {
        /// The controller that came second.
        controller: &'static str,
        /// The resource.
        resource: Resource,
    },
    /// The ring cannot be joined. "Mesh" is its former name, which this variant keeps for compatibility.
    #[error(transparent)]
    Mesh(#[from] RingError),
    /// The runtime's thread could not start, or died.
    #[error("the actor runtime stopped: {0}")]
    Thread(String),
    /// Two controllers limit the cache of one resource in different ways.
    #[error(
        "{controller} limits the cache of {resource} differently from another controller; they share it, so declare the same limits in each"
    )]
    TwoScopes {
        /// The controller that came second.
        controller: &'static str,
        /// The resource.
        resource: Resource,
    },
    /// A controller would take the objects of other namespaces for absent.
    #[error("{controller} implements `Controller`, and so cannot be limited to one namespace")]
    NeedsAllNamespaces {
        /// The controller.
        controller: &'static str,
    },
}
