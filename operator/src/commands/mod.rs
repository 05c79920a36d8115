//! The commands that look into a running ring, one module each.

mod locate;
pub mod shards;

use anyhow::Result;

/// A command that looks into a ring.
#[derive(clap::Subcommand)]
pub enum Inspection {
    /// Show the replicas and the partitions that each holds
    Shards(shards::Args),
    /// Show which replica reconciles an object
    Locate(locate::Args),
}

impl Inspection {
    /// Runs it, and prints what it finds.
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Shards(args) => shards::run(args).await,
            Self::Locate(args) => locate::run(args).await,
        }
    }
}
