//! `shoal run`: one replica.

mod cloud;
mod concurrency;
mod controller_flags;
mod election;
mod flag_names;
mod gates;
mod identity;
mod nodes;
mod root_ca;
mod settings;
mod shared_flags;
mod storage;
mod unused;

use anyhow::Result;
use clap::ArgAction;
use shoal_actors::{ControllerDefinition, Options};
use shoal_controllers::Listing;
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
    /// NAME=BOOL pairs; one that would change what a controller does is refused
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    feature_gates: Vec<String>,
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
    /// Lists each controller, and whether it would run. It reads no file.
    pub fn list_controllers(&self) -> Result<Vec<Listing>> {
        self.settings.list_controllers(&self.list())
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
        gates::validate(&self.feature_gates)?;
        let ring = self.election.resolve(self.replica.target.ring()?)?;
        let kube = self.replica.target.config().await;
        let settings = self.settings.resolve(kube.as_ref().ok())?;
        let (available, shared_flags) = (shoal_controllers::all(&settings), self.settings.shared(&settings)?);
        let selection = shoal_controllers::select(available, &self.list())?;
        let controllers = selection.controllers.into_iter().map(|it| self.concurrency.apply(it)).collect();
        let unserved = selection.unserved.iter().filter(|_| self.election.leader_elect);
        let unserved: Vec<_> = unserved.map(ToString::to_string).collect();
        let announced = unserved.iter().map(|name| name.as_str().into()).collect();
        let adjust = Box::new(move |options: &mut Options| {
            options.ring = ring;
            options.leader_elect = self.election.leader_elect;
            options.service_account_credentials = self.use_service_account_credentials;
            options.unserved = announced;
            options.shared_flags = shared_flags;
        });
        Ok(PreparedReplica { replica: self.replica, kube, controllers, unserved, adjust })
    }
}

pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    let PreparedReplica { replica, kube, controllers, unserved, adjust } = args.prepare().await?;
    if !unserved.is_empty() {
        let controllers = unserved.join(",");
        warn!(
            controllers,
            "holding kube-controller-manager's Lease stops all of it, so nobody will run these"
        );
    }
    replica.serve(kube, controllers, adjust, stop).await
}
