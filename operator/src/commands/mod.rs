//! The commands that look into a running ring or steer it, one module each.

mod completions;
mod connect;
mod drain;
mod explain;
mod keys;
mod locate;
mod object;
mod reconcile;
pub mod shards;
mod tunnel;

use anyhow::Result;
use shoal_proto::v1::Unreachable;

pub use self::completions::Completions;
use self::connect::Cluster;
use crate::kubeconfig::Target;
use crate::output::{Format, plain};

/// A command that looks into a ring, or steers it.
#[derive(clap::Subcommand)]
pub enum Inspection {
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

impl Inspection {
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
struct Common {
    #[command(flatten)]
    target: Target,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

impl Common {
    async fn open(&self) -> Result<Cluster> {
        let (config, client) = (self.target.config().await?, self.target.client().await?);
        let ring = shoal_shard::inspect(client.clone(), &self.target.ring()?).await?;
        Ok(Cluster { config, client, ring })
    }
}

/// Says on standard error whose part of an answer is missing.
fn warn_of<'a>(unreachable: impl IntoIterator<Item = &'a Unreachable>) {
    for Unreachable { identity, reason } in unreachable {
        eprintln!("{}", plain(&format!("warning: this lacks what {identity} knows: {reason}")));
    }
}
