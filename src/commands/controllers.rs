//! `shoal controllers`: which controllers `shoal run` would run.

use anyhow::Result;
use serde::Serialize;
use shoal_operator::internal::{OutputFormat, table};

use super::run;

/// The flags that `--help` shows. The others of `shoal run` are taken too, so that a whole line can be pasted.
const SHOWN_FLAGS: [&str; 8] = [
    "output",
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

pub fn run(args: &Args) -> Result<()> {
    let rows = args.run.list_controllers()?.into_iter().map(|listing| Row {
        name: listing.name,
        aliases: listing.alias.into_iter().collect(),
        enabled: listing.enabled,
        reason: listing.reason,
    });
    args.output.print(&Report { controllers: rows.collect() }, |report| {
        let cells = |row: &Row| {
            let state = if row.enabled { "on" } else { "off" };
            let aliases = if row.aliases.is_empty() { "-".into() } else { row.aliases.join(",") };
            [row.name.into(), aliases, state.into(), row.reason.clone().unwrap_or_default()]
        };
        table(["NAME", "ALIASES", "STATE", "REASON"], report.controllers.iter().map(cells))
    })
}
