//! The Kubernetes controllers built into shoal.
//!
//! Each is a [`Controller`](shoal_actors::Controller) that uses only the public API of `shoal-actors`.
//! Adding one takes a module and a line in [`all`].
//!
//! ```
//! use shoal_controllers::{Settings, all, select};
//!
//! // As `--controllers=*,-cronjob` does. A `shoal_actors::Runtime` runs the result.
//! let chosen = select(all(&Settings::default()), &["*", "-cronjob"])?;
//! assert!(chosen.controllers.iter().any(|it| it.name() == "deployment-controller"));
//! assert!(chosen.unserved.contains(&"cronjob-controller"));
//! # Ok::<(), shoal_controllers::SelectionError>(())
//! ```

mod apps;
mod batch;
mod catalog;
mod cloud;
mod condition;
mod deprecated;
mod events;
#[doc(hidden)]
pub mod features;
mod identity;
mod lifecycle;
mod network;
mod nodes;
mod parallel;
mod patch;
mod pods;
mod policy;
mod queues;
mod reservations;
mod storage;
#[cfg(test)]
mod testing;
mod unknown;
mod views;

use shoal_actors::ControllerDefinition;

pub use crate::catalog::{Listing, Selection, SelectionError, list_controllers, select};
#[doc(hidden)]
pub use crate::catalog::{aliases, list_controllers_with};
pub use crate::cloud::{
    Address, CloudProvider, CloudSettings, Machine, MachineState, NEXT_HOPS, ProviderFuture, StaticFileError,
    StaticProvider,
};
#[expect(deprecated, reason = "the old names stay usable")]
pub use crate::deprecated::{Answer, survey};
use crate::features::FeatureGates;
pub use crate::identity::{Authority, CredentialError, IdentitySettings, Signer, SigningKey};
pub use crate::network::SliceLimits;
pub use crate::nodes::{NodeSettings, PodRanges, PodRangesError};
pub use crate::policy::autoscaler::AutoscalerSettings;
pub use crate::policy::quota::QuotaSettings;
#[doc(hidden)]
pub use crate::policy::quota::charge_quota;
pub use crate::storage::{Recycler, RecyclerTemplateError, StorageSettings};
pub use crate::views::address::parse_range;
#[cfg(fuzzing)]
pub use crate::views::read_with_every_schema;

/// What the operator can tune in the built-in controllers. The defaults are kube-controller-manager's.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// The timing and tolerance of autoscaling.
    pub autoscaler: AutoscalerSettings,
    /// The provider of machines and addresses.
    pub cloud: CloudSettings,
    /// How often quotas are counted.
    pub quota: QuotaSettings,
    /// The keys and lifetimes of tokens and certificates.
    pub identity: IdentitySettings,
    /// The health of nodes, evictions and pod ranges.
    pub nodes: NodeSettings,
    /// The sizes of EndpointSlices.
    pub slice_limits: SliceLimits,
    /// Binding and attaching volumes.
    pub storage: StorageSettings,
    /// The PEM bundle that pods verify the API server with, if one is known.
    pub root_ca: Option<String>,
    /// What overrides the features of the cluster's version.
    #[doc(hidden)]
    pub gates: FeatureGates,
}

/// Every built-in controller. Each follows the cluster's version, and some run only in the later ones.
pub fn all(settings: &Settings) -> Vec<ControllerDefinition> {
    let gates = settings.gates;
    let mut all = vec![
        // Apps.
        apps::daemon_set::definition(),
        apps::deployment::definition(gates),
        apps::replica_set::definition(gates),
        apps::replica_set::replication_controller_definition(gates),
        apps::stateful_set::definition(gates),
        // Batch.
        batch::cron_job::definition(),
        batch::job::definition(gates),
        batch::ttl_after_finished::definition(),
        // Lifecycle.
        lifecycle::garbage::definition(),
        lifecycle::namespace::definition(),
        lifecycle::pod_group::definition(),
        // Storage.
        storage::attach::definition(settings),
        storage::binder::definition(settings),
        storage::device_claim::definition(gates),
        storage::device_taints::definition(gates),
        storage::ephemeral::definition(),
        storage::expand::definition(),
        storage::migration::definition(gates),
        storage::protection::claim_definition(gates),
        storage::protection::class_definition(),
        storage::protection::volume_definition(),
        storage::selinux::definition(),
        // Policy.
        policy::autoscaler::definition(&settings.autoscaler, gates),
        policy::disruption::definition(),
        policy::quota::definition(&settings.quota, gates),
        // Identity.
        identity::admission_policy::definition(),
        identity::aggregation::definition(),
        identity::bootstrap::cleaner_definition(),
        identity::bootstrap::signer_definition(),
        identity::certificates::approver::definition(),
        identity::certificates::cleaner::definition(),
        identity::legacy_token::definition(settings),
        identity::pod_certificates::cleaner_definition(),
        identity::root_ca::definition(settings),
        identity::service_account::definition(),
        identity::trust_bundle::definition(settings),
        // Network.
        network::endpoint_slice::definition(settings),
        network::endpoints::definition(),
        network::mirror::definition(settings),
        network::service_cidr::definition(),
        // Nodes.
        nodes::lifecycle::definition(settings),
        nodes::pod_gc::definition(settings),
        nodes::taint_eviction::definition(),
        nodes::ttl::definition(),
    ];
    // Those that a flag switches on.
    all.extend(identity::certificates::signer::definition(settings));
    all.extend(identity::token::definition(settings));
    all.extend(nodes::ipam::definition(settings));
    // The cloud controllers get no dry run, because a provider may act outside the cluster.
    all.into_iter()
        .map(ControllerDefinition::supports_dry_run)
        .chain(cloud::definitions(settings))
        .map(queues::named)
        .map(|definition| built_in(definition, gates))
        .collect()
}

/// The controllers that `shoal plan` runs: those whose work follows from a change at once, and can be told from the objects.
#[doc(hidden)]
pub fn for_prediction() -> Vec<ControllerDefinition> {
    let settings = &Settings::default();
    let gates = settings.gates;
    let chosen = [
        apps::daemon_set::definition(),
        apps::deployment::definition(gates),
        apps::replica_set::definition(gates),
        apps::replica_set::replication_controller_definition(gates),
        apps::stateful_set::definition(gates),
        batch::job::definition(gates),
        identity::root_ca::definition(settings),
        identity::service_account::definition(),
        lifecycle::garbage::definition(),
        lifecycle::namespace::definition(),
        network::endpoint_slice::definition(settings),
        network::endpoints::definition(),
        network::mirror::definition(settings),
        nodes::pod_gc::definition(settings),
        nodes::taint_eviction::definition(),
        policy::disruption::definition(),
        storage::binder::definition(settings),
        storage::ephemeral::definition(),
        storage::protection::claim_definition(gates),
        storage::protection::volume_definition(),
    ];
    chosen.into_iter().map(|definition| built_in(definition.supports_dry_run(), gates)).collect()
}

/// Adds what holds for every built-in controller.
fn built_in(definition: ControllerDefinition, gates: FeatureGates) -> ControllerDefinition {
    let gate = catalog::gate_of(definition.name());
    definition.with_setup_hooks(
        |setup| {
            setup.follows_version(features::BASELINE..=features::NEWEST);
            setup.gives_reasons();
        },
        move |setup| {
            gate.into_iter().for_each(|gate| setup.enabled_if(move |version| gates.at(version).has(gate)))
        },
    )
}
