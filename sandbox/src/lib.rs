//! A real local Kubernetes control plane with simulated nodes.
//!
//! A [`Sandbox`] runs etcd, kube-apiserver and kube-scheduler on loopback, and stock kube-controller-manager
//! on request. Only the kubelets are simulated; [`annotations`] steer what they do with a pod. Nothing
//! outlives the sandbox, even when the process that owns it is killed.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> shoal_sandbox::Result<()> {
//! let sandbox = shoal_sandbox::Sandbox::builder().nodes(2).scheduler(false).start().await?;
//! sandbox.apply_yaml("{apiVersion: v1, kind: ConfigMap, metadata: {name: hello}}", "default").await?;
//! assert_eq!(sandbox.kubectl(&["get", "configmap/hello", "-o=name"]).await?.trim(), "configmap/hello");
//! # Ok(())
//! # }
//! ```

pub mod annotations;
mod audit;
mod binaries;
mod cleanup;
mod control_plane;
mod csi;
mod encryption;
mod error;
mod etcd;
#[doc(hidden)]
pub mod faults;
mod manifest;
mod metrics;
mod nodes;
mod pki;
mod port;
mod process;
mod sandbox;
mod tls;
mod wait;

pub use audit::{AuditEvent, AuditObject};
pub use binaries::Release;
pub use csi::CSI_DRIVER;
pub use error::{Error, Result};
pub use manifest::Manifest;
pub use metrics::Metrics;
pub use nodes::{Nodes, PodProcess, SimulatedNode};
pub use pki::User;
pub use port::{Port, free_port};
pub use process::{Output, Process, Signal, Usage};
pub use sandbox::{Builder, Sandbox};
pub use tls::TlsListener;
pub use wait::eventually;
