//! `shoal controllers`: which controllers `shoal run` would run.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use shoal_actors::KubernetesVersion;
use shoal_controllers::features::{BASELINE, NEWEST};
use shoal_operator::internal::{OutputFormat, plain, table};
use tokio::time::timeout;

use super::cluster_version::cluster_version;
use super::run;

const VERSION_TIMEOUT: Duration = Duration::from_secs(5);

/// The flags that `--help` shows. The others of `shoal run` are taken too, so that a whole line can be pasted.
const SHOWN_FLAGS: [&str; 11] = [
    "output",
    "kubeconfig",
    "emulated-version",
    "feature-gates",
    "controllers",
    "cloud-provider",
    "configure-cloud-routes",
    "allocate-node-cidrs",
    "cluster-signing-cert-file",
    "service-account-private-key-file",
    "enable-garbage-collector",
];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: OutputFormat,
    #[command(flatten)]
    run: run::Args,
}

/// Keeps the help to the flags that matter.
pub fn hide_unless_shown(flag: clap::Arg) -> clap::Arg {
    let is_shown = flag.get_long().is_some_and(|name| SHOWN_FLAGS.contains(&name));
    flag.hide(!is_shown).help_heading(None)
}

#[derive(Serialize)]
struct Report {
    /// The release that the list is for.
    kubernetes: String,
    controllers: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    aliases: Vec<&'static str>,
    enabled: bool,
    /// Why it is off.
    reason: Option<String>,
}

/// The version of the cluster that the flags name. A pasted line may name one that cannot be reached from here.
async fn version(args: &run::Args) -> Result<KubernetesVersion> {
    if !args.target().names_cluster() || args.gates()?.emulated().is_some() {
        return Ok(BASELINE);
    }
    let asked =
        timeout(VERSION_TIMEOUT, async { cluster_version(&args.target().client().await?).await }).await;
    let version = asked.map_err(Into::into).flatten().unwrap_or_else(|error: anyhow::Error| {
        eprintln!(
            "warning: {}; listing for {BASELINE}, unless you pass --emulated-version",
            plain(&format!("{error:#}"))
        );
        BASELINE
    });
    if version > NEWEST {
        eprintln!("warning: Kubernetes {version} is newer than {NEWEST}, the newest that this shoal knows");
    }
    Ok(version)
}

pub async fn run(args: &Args) -> Result<()> {
    let cluster = version(&args.run).await?;
    let kubernetes = args.run.features(cluster)?.version().to_string();
    let rows = args.run.list_controllers(cluster)?.into_iter().map(|listing| Row {
        name: listing.name,
        aliases: listing.alias.into_iter().collect(),
        enabled: listing.enabled,
        reason: listing.reason,
    });
    args.output.print(&Report { kubernetes, controllers: rows.collect() }, |report| {
        let cells = |row: &Row| {
            let state = if row.enabled { "on" } else { "off" };
            let aliases = if row.aliases.is_empty() { "-".into() } else { row.aliases.join(",") };
            [row.name.into(), aliases, state.into(), row.reason.clone().unwrap_or_default()]
        };
        table(["NAME", "ALIASES", "STATE", "REASON"], report.controllers.iter().map(cells))
    })
}
