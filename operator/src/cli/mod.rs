//! The commands that every shoal program has, one module each, and how they print.

mod arguments;
mod completions;
mod connect;
mod drain;
mod dry_run;
mod explain;
mod history;
mod keys;
mod locate;
mod object;
mod object_session;
pub mod output;
mod plan;
mod reconcile;
mod run;
pub mod shards;
mod signals;
mod status;
mod tunnel;
mod watch;

use anyhow::{Result, anyhow};
use shoal_proto::v1::Unreachable;
use shoal_shard::RingError;

pub use self::arguments::subcommand_first;
pub use self::completions::CompletionsArgs;
use self::connect::ClusterConnection;
use self::object::ObjectArgs;
pub use self::plan::PlanArgs;
pub use self::run::ReplicaFlags;
pub use self::signals::stop_requested;
use self::watch::WatchFlag;
use crate::cli::output::{OutputFormat, plain};
use crate::config::kubeconfig::ClusterFlags;

/// A command that inspects or changes a ring.
#[derive(clap::Subcommand)]
pub enum AdminCommand {
    /// List all that is stuck, grouped by root cause
    Status(status::Args),
    /// Say how an object is doing, what it waits for, and what happens next
    Explain(ObjectQueryArgs),
    /// List what happened to an object and its children, and why
    History(ObjectQueryArgs),
    /// List the keys that controllers reconcile, such as those that fail
    Keys(keys::Args),
    /// Show the replicas and the partitions that each holds
    Shards(shards::Args),
    /// Show which replica reconciles an object
    Locate(ObjectQueryArgs),
    /// Reconcile an object now, without waiting for its next retry
    Reconcile(reconcile::Args),
    /// Move a replica's partitions to the others, and leave it running
    Drain(drain::Args),
    /// Let a drained replica take its share again
    Undrain(drain::Args),
}

impl AdminCommand {
    /// Runs it, and prints what it finds. `aliases` has pairs of a controller's other name and its name.
    pub async fn run(self, aliases: &[(&str, &str)]) -> Result<()> {
        match self {
            Self::Status(args) => status::run(args).await,
            Self::History(args) => history::run(args).await,
            Self::Explain(args) => explain::run(args).await,
            Self::Keys(args) => keys::run(args, aliases).await,
            Self::Shards(args) => shards::run(args).await,
            Self::Locate(args) => locate::run(args).await,
            Self::Reconcile(args) => reconcile::run(args, aliases).await,
            Self::Drain(args) => drain::run(args, true).await,
            Self::Undrain(args) => drain::run(args, false).await,
        }
    }
}

/// The arguments of a command that asks about some objects.
#[derive(clap::Args)]
pub struct ObjectQueryArgs {
    #[command(flatten)]
    objects: ObjectArgs,
    #[command(flatten)]
    watch: WatchFlag,
    #[command(flatten)]
    common: CommonArgs,
}

/// The flags that all of them have.
#[derive(clap::Args)]
struct CommonArgs {
    #[command(flatten)]
    target: ClusterFlags,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
}

impl CommonArgs {
    async fn open(&self) -> Result<ClusterConnection> {
        let (config, client) = (self.target.config().await?, self.target.client().await?);
        let ring =
            shoal_shard::inspect(client.clone(), &self.target.ring()?).await.map_err(with_viewer_advice)?;
        Ok(ClusterConnection { config, client, ring })
    }
}

/// The ring's own advice is for replicas. A caller who followed it could write the Leases, and so pose as one.
pub fn with_viewer_advice(error: RingError) -> anyhow::Error {
    match error {
        RingError::Forbidden { verb, namespace, message } => anyhow!(
            "not allowed to {verb} Leases in namespace {namespace}; bind the ClusterRole shoal-viewer to this user \
             there, or a Role that may list Leases and get rings.shoal.dev (the API server said: {})",
            plain(&message)
        ),
        error => error.into(),
    }
}

/// Says on standard error whose part of an answer is missing.
fn warn_of_unreachable<'a>(unreachable: impl IntoIterator<Item = &'a Unreachable>) {
    for Unreachable { identity, reason } in unreachable {
        eprintln!("{}", plain(&format!("warning: this lacks what {identity} knows: {reason}")));
    }
}
