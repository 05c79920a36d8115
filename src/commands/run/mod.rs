//! `shoal run`: one replica.

mod cloud;
mod concurrency;
mod controller_flags;
mod election;
mod features;
mod flag_names;
mod identity;
mod nodes;
mod root_ca;
mod settings;
mod shared_flags;
mod storage;
mod unused;
mod zpages;

use std::sync::Arc;

use anyhow::Result;
use clap::ArgAction;
use shoal_actors::{ControllerDefinition, KubernetesVersion, Options};
use shoal_controllers::Listing;
use shoal_controllers::features::{FeatureGates, Features};
use shoal_operator::internal::{ClusterFlags, ReplicaFlags, stop_requested};
use tracing::warn;

pub use self::controller_flags::{CommandLine, ControllerFlags, Difference};
pub use self::flag_names::normalize_flags;
pub use self::shared_flags::root_ca_digest;

#[derive(clap::Args)]
#[command(args_override_self = true, version)]
#[command(
    after_help = "kube-controller-manager's other flags are accepted with a warning, or refused by name."
)]
pub struct Args {
    #[command(flatten)]
    replica: ReplicaFlags,
    /// The controllers to run: `*` for the default ones, NAME to add one, -NAME to remove one
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "*", allow_hyphen_values = true)]
    controllers: Vec<String>,
    /// `false` is the same as `-garbagecollector` in --controllers
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    enable_garbage_collector: bool,
    #[command(flatten)]
    features: features::FeatureFlags,
    /// Act as each controller's own ServiceAccount in kube-system
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    use_service_account_credentials: bool,
    #[command(flatten)]
    settings: settings::Flags,
    #[command(flatten)]
    election: election::ElectionFlags,
    #[command(flatten)]
    concurrency: concurrency::ConcurrencyFlags,
    #[command(flatten)]
    unused: unused::UnusedFlags,
}

/// A replica as its flags describe it.
pub struct PreparedReplica {
    pub replica: ReplicaFlags,
    /// The error is kept for later, so that a mistake in the flags is reported before one in the kubeconfig.
    pub kube: Result<kube::Config>,
    pub controllers: Vec<ControllerDefinition>,
    /// KCM's default controllers that nobody would run.
    pub unserved: Vec<String>,
    pub adjust: Box<dyn FnOnce(&mut Options)>,
}

impl Args {
    /// Lists each controller, and whether it would run in a cluster of that version. It reads no file.
    pub fn list_controllers(&self, cluster: KubernetesVersion) -> Result<Vec<Listing>> {
        self.settings.list_controllers(self.features(cluster)?, &self.list())
    }

    /// What the controllers would do in a cluster of that version.
    pub fn features(&self, cluster: KubernetesVersion) -> Result<Features> {
        Ok(self.gates()?.at(cluster))
    }

    pub fn gates(&self) -> Result<FeatureGates> {
        Ok(self.features.resolve()?.0)
    }

    pub fn target(&self) -> &ClusterFlags {
        &self.replica.target
    }

    pub fn with_target(mut self, target: ClusterFlags) -> Self {
        self.replica.target = target;
        self
    }

    fn list(&self) -> Vec<&str> {
        let first = (!self.enable_garbage_collector).then_some("-garbagecollector");
        first.into_iter().chain(self.controllers.iter().map(String::as_str)).collect()
    }

    pub async fn prepare(self) -> Result<PreparedReplica> {
        self.replica.logs.init()?;
        self.unused.validate()?;
        let (gates, warnings) = self.features.resolve()?;
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let ring = self.election.resolve(self.replica.target.ring()?)?;
        let kube = self.replica.target.config().await;
        let mut settings = self.settings.resolve(kube.as_ref().ok())?;
        settings.gates = gates;
        let (available, mut shared_flags) =
            (shoal_controllers::all(&settings), self.settings.shared(&settings)?);
        shared_flags.extend(shared_flags::of_features(gates));
        let selection = shoal_controllers::select(available, &self.list())?;
        let controllers = selection.controllers.into_iter().map(|it| self.concurrency.apply(it)).collect();
        let unserved = selection.unserved.iter().filter(|_| self.election.leader_elect);
        let unserved: Vec<_> = unserved.map(ToString::to_string).collect();
        let announced = unserved.iter().map(|name| name.as_str().into()).collect();
        let unserved_if = if self.election.leader_elect { selection.unserved_if } else { Vec::new() };
        let unserved_in = Arc::new(move |version| {
            unserved_if
                .iter()
                .filter(|(_, gate)| gates.at(version).has(*gate))
                .map(|(name, _)| (*name).into())
                .collect()
        });
        let adjust = Box::new(move |options: &mut Options| {
            options.ring = ring;
            options.leader_elect = self.election.leader_elect;
            options.service_account_credentials = self.use_service_account_credentials;
            options.unserved = announced;
            options.unserved_in = Some(unserved_in);
            options.shared_flags = shared_flags;
        });
        Ok(PreparedReplica { replica: self.replica, kube, controllers, unserved, adjust })
    }
}

pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    let gates = args.gates()?;
    let PreparedReplica { replica, kube, controllers, unserved, adjust } = args.prepare().await?;
    let pages = zpages::of_this_process(gates)?;
    if !unserved.is_empty() {
        let controllers = unserved.join(",");
        warn!(
            controllers,
            "holding kube-controller-manager's Lease stops all of it, so nobody will run these"
        );
    }
    replica.serve(kube, controllers, adjust, Some(pages), stop).await
}
