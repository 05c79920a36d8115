//! Makes a program of shoal controllers: flags, admin API, telemetry and inspection commands.
//!
//! Implement [`Reconciler`] for a custom resource or a built-in kind, and give it to an [`Operator`]. The
//! program's replicas share the objects among them, and take over from each other. [`adapt`] does the same for
//! a kube-runtime controller, and a [`ReconcilerTest`] tests a reconciler without a cluster.
//! `docs/writing-a-controller.md` in the repository is the guide.
//!
//! ```
//! use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
//! use serde_json::{from_value, json};
//! use shoal_operator::{Error, Operator, Plan, Reconciler, ReconcilerTest, Declarations};
//!
//! /// Gives each ServiceAccount a Secret.
//! struct Lockers;
//!
//! impl Reconciler for Lockers {
//!     type Object = ServiceAccount;
//!
//!     fn declare(&self, uses: &mut Declarations<ServiceAccount>) {
//!         uses.owns::<Secret>();
//!     }
//!
//!     fn plan(&self, account: &ServiceAccount, plan: &mut Plan<ServiceAccount>) -> Result<(), Error> {
//!         plan.own::<Secret>(from_value(json!({"metadata": {"name": account.metadata.name}}))?)?;
//!         Ok(())
//!     }
//! }
//!
//! let mut trial = ReconcilerTest::new(Lockers, from_value(json!({"metadata": {"name": "web"}}))?);
//! assert_eq!(trial.plan().writes, ["create Secret default/web"]);
//! assert!(trial.plan().writes.is_empty());
//!
//! // A program's `main` ends with `operator.main()`.
//! let operator = Operator::new("lockers", "lockers-system").reconciler("locker", Lockers);
//! assert!(operator.manifests()?.contains("kind: ClusterRole"));
//! # Ok::<(), anyhow::Error>(())
//! ```

mod admin;
mod cli;
mod config;
mod diagnosis;
mod plan;
mod sdk;
mod server;
mod telemetry;
mod webhook;

pub use kube::runtime::reflector::ObjectRef;
/// The crate whose metrics [`Declarations::metric`] takes.
pub use prometheus_client;
pub use shoal_actors::sdk::{
    CacheReader, Child, ChildOptions, Declarations, FencingToken, Outcome, Plan, Reconciler, ReconcilerTest,
    Typed, WriteFailure, adapt,
};
pub use shoal_actors::{ControllerDefinition, Error, Event, Verb};
#[expect(deprecated, reason = "programs written against earlier releases use these names")]
pub use shoal_actors::{
    Definition,
    sdk::{Fence, Trial, Uses, View},
};

pub use crate::sdk::Operator;

/// The parts that the `shoal` program shares with every operator. They may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::cli::ReplicaFlags;
    pub use crate::cli::output::{OutputFormat, emit, plain, table};
    pub use crate::cli::shards::members;
    pub use crate::cli::stop_requested;
    pub use crate::cli::{AdminCommand, CompletionsArgs, PlanArgs, subcommand_first, with_viewer_advice};
    pub use crate::config::duration::{duration, period};
    pub use crate::config::kubeconfig::ClusterFlags;
    pub use crate::server::zpages::{ZPageSettings, ZPages};
    pub use crate::telemetry::{LogFlags, init_logging};
}
