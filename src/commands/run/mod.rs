//! `shoal run`: one replica.

mod cloud;
mod identity;
mod nodes;
mod root_ca;
mod settings;
mod storage;

use anyhow::Result;
use clap::ArgAction;
use shoal_actors::Options;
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

pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    args.replica.logs.init()?;
    // A fault in the flags is reported before one in the kubeconfig.
    let kube = args.replica.target.config().await;
    let available = shoal_controllers::all(&args.settings.resolve(kube.as_ref().ok())?);
    let selection = shoal_controllers::select(available, &args.controllers)?;
    let adjust = |options: &mut Options| {
        options.leader_elect = args.leader_elect;
        options.service_account_credentials = args.use_service_account_credentials;
        if args.leader_elect && !selection.unserved.is_empty() {
            let controllers = selection.unserved.join(",");
            warn!(
                controllers,
                "holding kube-controller-manager's Lease stops all of it, so nobody will run these"
            );
            options.unserved = selection.unserved.into_iter().map(Into::into).collect();
        }
    };
    args.replica.serve(kube, selection.controllers, adjust, stop).await
}
