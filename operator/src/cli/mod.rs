//! The commands that every shoal program has, one module each, and how they print.

mod completions;
mod connect;
mod drain;
mod dry_run;
mod explain;
mod keys;
mod locate;
mod object;
pub mod output;
mod reconcile;
mod run;
pub mod shards;
mod signals;
mod tunnel;

use anyhow::Result;
use shoal_proto::v1::Unreachable;

pub use self::completions::CompletionsArgs;
use self::connect::ClusterConnection;
pub use self::run::ReplicaFlags;
pub use self::signals::stop_requested;
use crate::cli::output::{OutputFormat, plain};
use crate::config::kubeconfig::ClusterFlags;

/// A command that inspects or changes a ring.
#[derive(clap::Subcommand)]
pub enum AdminCommand {
    /// Say how an object is doing, what it waits for, and what happens next
    Explain(explain::Args),
    /// List the keys that controllers reconcile, such as those that fail
    Keys(keys::Args),
    /// Show the replicas and the partitions that each holds
    Shards(shards::Args),
    /// Show which replica reconciles an object
    Locate(locate::Args),
    /// Reconcile an object now, without waiting for its next retry
    Reconcile(reconcile::Args),
    /// Move a replica's partitions to the others, and leave it running
    Drain(drain::Args),
    /// Let a drained replica take its share again
    Undrain(drain::Args),
}

impl AdminCommand {
    /// Runs it, and prints what it finds.
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Explain(args) => explain::run(args).await,
            Self::Keys(args) => keys::run(args).await,
            Self::Shards(args) => shards::run(args).await,
            Self::Locate(args) => locate::run(args).await,
            Self::Reconcile(args) => reconcile::run(args).await,
            Self::Drain(args) => drain::run(args, true).await,
            Self::Undrain(args) => drain::run(args, false).await,
        }
    }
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
        let ring = shoal_shard::inspect(client.clone(), &self.target.ring()?).await?;
        Ok(ClusterConnection { config, client, ring })
    }
}

/// Says on standard error whose part of an answer is missing.
fn warn_of_unreachable<'a>(unreachable: impl IntoIterator<Item = &'a Unreachable>) {
    for Unreachable { identity, reason } in unreachable {
        eprintln!("{}", plain(&format!("warning: this lacks what {identity} knows: {reason}")));
    }
}
