//! `shoal run`: one replica.

mod cloud;
mod identity;
mod nodes;
mod root_ca;
mod settings;
mod storage;

use anyhow::Result;
use clap::ArgAction;
use shoal_actors::{Definition, Options};
use shoal_operator::internal::{ReplicaFlags, stop_requested};
use tracing::warn;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    replica: ReplicaFlags,
    /// The controllers to run: `*` for the default ones, NAME to add one, -NAME to remove one
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "*", allow_hyphen_values = true)]
    controllers: Vec<String>,
    /// Hold kube-controller-manager's Lease, and wait while a stock one holds it
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    leader_elect: bool,
    /// Act as each controller's own ServiceAccount in kube-system
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    use_service_account_credentials: bool,
    #[command(flatten)]
    settings: settings::Flags,
}

/// A replica as its flags describe it.
pub struct Prepared {
    pub replica: ReplicaFlags,
    /// A fault in the flags is reported before one in the kubeconfig.
    pub kube: Result<kube::Config>,
    pub controllers: Vec<Definition>,
    /// KCM's default controllers that nobody would run.
    pub unserved: Vec<String>,
    pub adjust: Box<dyn FnOnce(&mut Options)>,
}

impl Args {
    pub async fn prepare(self) -> Result<Prepared> {
        self.replica.logs.init()?;
        let kube = self.replica.target.config().await;
        let available = shoal_controllers::all(&self.settings.resolve(kube.as_ref().ok())?);
        let selection = shoal_controllers::select(available, &self.controllers)?;
        let unserved = selection.unserved.iter().filter(|_| self.leader_elect);
        let unserved: Vec<_> = unserved.map(ToString::to_string).collect();
        let announced = unserved.iter().map(|name| name.as_str().into()).collect();
        let adjust = Box::new(move |options: &mut Options| {
            options.leader_elect = self.leader_elect;
            options.service_account_credentials = self.use_service_account_credentials;
            options.unserved = announced;
        });
        Ok(Prepared { replica: self.replica, kube, controllers: selection.controllers, unserved, adjust })
    }
}

pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    let Prepared { replica, kube, controllers, unserved, adjust } = args.prepare().await?;
    if !unserved.is_empty() {
        let controllers = unserved.join(",");
        warn!(
            controllers,
            "holding kube-controller-manager's Lease stops all of it, so nobody will run these"
        );
    }
    replica.serve(kube, controllers, adjust, stop).await
}
