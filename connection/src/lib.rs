//! Reads kubeconfigs as kubectl does, keeps their credentials current, and keeps connections to an API server that
//! works.
//!
//! It serves shoal's other crates, and may change in any release.
//!
//! ```
//! let file = tempfile::NamedTempFile::new()?;
//! let kubeconfig = "
//! current-context: local
//! contexts: [{name: local, context: {cluster: proxy}}]
//! clusters: [{name: proxy, cluster: {server: 'http://127.0.0.1:8001'}}]";
//! std::fs::write(&file, kubeconfig)?;
//! let source = shoal_connection::Source { files: vec![file.path().into()], ..Default::default() };
//! assert_eq!(source.load()?.cluster_url.port_u16(), Some(8001));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod client;
mod connection;
mod connector;
mod credentials;
#[doc(hidden)]
pub mod manifest;
mod plugin;
mod pool;
mod preferred;
mod refusals;
mod source;
#[cfg(test)]
mod tests;
mod tls;
mod warnings;

use std::path::PathBuf;

pub use crate::connection::Connection;
pub use crate::preferred::PreferredServer;
pub use crate::refusals::Refusals;
pub use crate::source::Source;
pub use crate::tls::provider;

/// Why a cluster cannot be reached. No message quotes a token or a key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what the fields are")]
pub enum Error {
    /// A kubeconfig cannot be opened.
    #[error("cannot read kubeconfig {file:?}: {cause}; pass a readable file with --kubeconfig")]
    Unreadable { file: PathBuf, cause: String },
    /// It is not a kubeconfig.
    #[error("kubeconfig {file:?} is malformed{place}; mend it, or pass another with --kubeconfig")]
    Malformed { file: PathBuf, place: String },
    /// It does not lead to a cluster.
    #[error("cannot use kubeconfig {files:?}: {cause}")]
    Unusable { files: String, cause: String },
    /// A file that it names cannot be used.
    #[error("cannot read the {what} in {file:?}: {cause}")]
    File { what: &'static str, file: PathBuf, cause: String },
    /// Its exec plugin gave no credentials.
    #[error("the credential plugin {command:?} {problem}")]
    Plugin { command: String, problem: String },
    /// Its certificates, keys or tokens do not make a client.
    #[error("{0}")]
    Client(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Client(error.to_string())
    }
}
