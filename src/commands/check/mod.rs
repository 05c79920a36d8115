//! `shoal check`: what a takeover with these flags would do to the cluster as it is.

mod harm;
mod report;

use anyhow::{Result, ensure};
use shoal_operator::internal::{OutputFormat, stop_requested};

use self::report::Report;
use super::run;

#[derive(clap::Args)]
#[command(args_override_self = true)]
#[group(skip)]
pub struct Args {
    /// How to print the report
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    run: run::Args,
}

pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    let run::PreparedReplica { replica, kube, controllers, unserved, adjust } = args.run.prepare().await?;
    let report = Report::new(replica.dry_run_report(kube?, controllers, adjust, stop).await?, unserved);
    args.output.print(&report, Report::to_string)?;
    ensure!(report.objections.is_empty(), "do not take over yet: {}", report.objections.join("; "));
    Ok(())
}
