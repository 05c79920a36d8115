//! `shoal check`: what a takeover with these flags would do to the cluster as it is.

mod harm;
mod report;

use std::fs::File;

use anyhow::{Result, ensure};
use clap::parser::ValueSource;
use clap::{Args as _, FromArgMatches};
use shoal_operator::internal::{OutputFormat, stop_requested};

pub use self::report::Report;
use super::cluster_version::cluster_version;
use super::manager_pod::ManagerPod;
use super::run::{self, PreparedReplica};

#[derive(clap::Args)]
#[command(args_override_self = true)]
#[group(skip)]
pub struct Args {
    /// How to print the report
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    /// Start from the controller flags of kube-controller-manager's pod; those given here override them
    #[arg(long)]
    flags_from_kcm: bool,
    #[command(flatten)]
    run: run::Args,
}

pub async fn run(args: Args) -> Result<()> {
    let (args, lack_files) =
        if args.flags_from_kcm { with_kcm_flags(&args).await? } else { (args, Vec::new()) };
    let stop = stop_requested()?;
    let report = dry_run(args.run.prepare().await?, &lack_files, stop).await?;
    args.output.print(&report, Report::to_string)?;
    ensure!(report.objections.is_empty(), "do not take over yet: {}", report.objections.join("; "));
    Ok(())
}

/// Dry-runs every key. The controllers in `lack_files` are off only because their files are on other machines.
pub async fn dry_run(
    prepared: PreparedReplica,
    lack_files: &[&'static str],
    stop: impl Future<Output = ()>,
) -> Result<Report> {
    let PreparedReplica { replica, kube, controllers, adjust, .. } = prepared;
    Ok(Report::new(replica.dry_run_report(kube?, controllers, adjust, stop).await?, lack_files))
}

/// The command line again, with KCM's flags before the user's; and the controllers whose files are not here.
async fn with_kcm_flags(args: &Args) -> Result<(Args, Vec<&'static str>)> {
    let client = args.run.target().client().await?;
    let (pod, line) = ManagerPod::representative_kcm(ManagerPod::of_kcm(&client).await?)?;
    let mut flags = line.flags;
    let readable = |(flag, file): (String, String)| {
        Some((flag, pod.host_path(&file).filter(|it| File::open(it).is_ok())?))
    };
    let (mut flags, lack_files) = match flags.files().into_iter().map(readable).collect::<Option<Vec<_>>>() {
        Some(files) => {
            flags.0.extend(files);
            (flags, Vec::new())
        }
        None => flags.without_files(cluster_version(&client).await?)?,
    };
    let own = Vec::from_iter(crate::command_line().into_iter().skip(2));
    let command = Args::augment_args(clap::Command::new("shoal check").no_binary_name(true));
    // Of other repeated flags the last counts, but these lists would be joined.
    if command.clone().try_get_matches_from(&own)?.value_source("controllers")
        == Some(ValueSource::CommandLine)
    {
        flags.0.remove("controllers");
    }
    let matches = command.try_get_matches_from(flags.words().map(Into::into).chain(own))?;
    Ok((Args::from_arg_matches(&matches)?, lack_files))
}
