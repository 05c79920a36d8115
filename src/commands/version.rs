//! `shoal version`: this program's version. It asks no cluster.

use anyhow::Result;
use serde_json::json;
use shoal_controllers::features::{NEWEST, OLDEST};
use shoal_operator::internal::OutputFormat;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// Has no effect, as the command never asks a cluster; kubectl has it
    #[arg(long)]
    client: bool,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
}

pub fn run(args: &Args) -> Result<()> {
    let kubernetes = json!({"oldest": OLDEST.to_string(), "newest": NEWEST.to_string()});
    args.output.print(&json!({"version": VERSION, "kubernetes": kubernetes}), |_| {
        format!("shoal {VERSION}, for Kubernetes {OLDEST} to {NEWEST}")
    })
}
