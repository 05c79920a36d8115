//! The commands and flags of an operator's program.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::num::NonZeroUsize;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, FromArgMatches, Subcommand};
use shoal_actors::{Namespace, RingId};

use super::Operator;
use crate::cli::{AdminCommand, CompletionsArgs, PlanArgs, ReplicaFlags, subcommand_first};

/// The commands that take the flags of `run` after a `--`, where a program's own cannot clash with theirs.
const WITH_RUN_FLAGS: [&str; 2] = ["manifests", "plan"];
const RUN_FLAGS_HELP: &str = "The flags with which the replicas run go last, after `--`.";
/// Flags that a program may already have of its own, each with the name that ours then takes.
const YIELDING_FLAGS: [(&str, &str); 2] =
    [("watch-namespace", "shoal-watch-namespace"), ("webhook-bind", "shoal-webhook-bind")];

#[derive(Subcommand)]
pub enum Command {
    /// Run one replica
    Run(Box<RunArgs>),
    /// Print all that installs the operator: definitions, roles, webhooks and a Deployment
    #[command(after_help = RUN_FLAGS_HELP)]
    Manifests(ManifestsArgs),
    /// Print the CustomResourceDefinitions
    Crds(RingArgs),
    /// Print the ServiceAccount, roles and bindings that the replicas need
    Rbac {
        #[command(flatten)]
        ring: RingArgs,
        #[command(flatten)]
        watch: WatchFlag,
    },
    #[command(flatten)]
    Admin(Box<AdminCommand>),
    /// Show what applying a file, deleting an object or draining a node would do, and change nothing
    #[command(mut_args = PlanArgs::global_flag, after_help = RUN_FLAGS_HELP)]
    Plan(Box<PlanArgs>),
    /// Print a script that completes commands and flags in a shell
    Completions(CompletionsArgs),
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct RunArgs {
    #[command(flatten)]
    pub replica: ReplicaFlags,
    /// How many objects each controller reconciles at once in this replica [default: what it declares, or 16]
    #[arg(long, value_name = "COUNT")]
    pub workers: Option<NonZeroUsize>,
    #[command(flatten)]
    pub watch: WatchFlag,
    /// Where to serve the webhooks; no effect if there are none
    #[arg(
        id = "shoal-webhook-bind",
        long = "webhook-bind",
        value_name = "ADDR",
        default_value = "0.0.0.0:10272"
    )]
    pub webhook_bind: SocketAddr,
}

#[derive(Args)]
#[group(skip)]
pub struct WatchFlag {
    /// Cache and reconcile only this namespace [default: all]
    #[arg(id = "shoal-watch-namespace", long = "watch-namespace", value_name = "NAMESPACE", value_parser = namespace)]
    pub namespace: Option<Namespace>,
}

#[derive(Args)]
#[group(skip)]
pub struct RingArgs {
    /// The ring's name
    #[arg(long, value_name = "NAME", required = false)]
    ring: String,
    /// The namespace of the ring's Leases and of the ServiceAccount; it must exist
    #[arg(long, value_name = "NAMESPACE", required = false)]
    ring_namespace: String,
}

#[derive(Args)]
pub struct ManifestsArgs {
    /// The image whose entry point is this program; without it there is no Deployment
    #[arg(long, value_name = "IMAGE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub image: Option<String>,
    /// How many replicas the Deployment runs
    #[arg(long, value_name = "COUNT", default_value_t = 2, requires = "image")]
    pub replicas: u16,
    /// Where the API server reaches the webhooks of a replica outside the cluster, such as https://127.0.0.1:10272
    #[arg(long, value_name = "URL", value_parser = https_url)]
    pub webhook_url: Option<String>,
}

impl RingArgs {
    pub fn ring(&self) -> Result<RingId> {
        Ok(RingId::new(&self.ring, &self.ring_namespace)?)
    }
}

/// What the program was asked to do.
pub struct Invocation {
    program: clap::Command,
    matches: clap::ArgMatches,
    /// What came after `--`.
    run_flags: Vec<OsString>,
}

impl Invocation {
    /// Like clap, this exits on a mistake, and after it has printed help.
    pub fn parse(program: clap::Command, arguments: impl IntoIterator<Item = OsString>) -> Self {
        let mut arguments = subcommand_first(&program, arguments);
        let takes_run_flags =
            arguments.get(1).is_some_and(|given| WITH_RUN_FLAGS.iter().any(|it| given == it));
        let end = arguments.iter().position(|it| takes_run_flags && it == "--").unwrap_or(arguments.len());
        let run_flags = arguments.drain(end..).skip(1).collect();
        Self { matches: program.clone().get_matches_from(arguments), program, run_flags }
    }

    pub fn command(&self) -> Result<Command> {
        Ok(Command::from_arg_matches(&self.matches)?)
    }

    /// The program's own flags, as `run` or `rbac` has them.
    pub fn own_flags<Flags: Args>(&self) -> Result<Flags> {
        Ok(Flags::from_arg_matches(self.matches.subcommand().map_or(&self.matches, |(_, flags)| flags))?)
    }

    /// What `run` would make of the flags after `--`.
    pub fn as_run<Flags: Args>(&self) -> Result<(RunArgs, Flags)> {
        let arguments =
            [self.program.get_name().into(), "run".into()].into_iter().chain(self.run_flags.clone());
        let matches = self.program.clone().get_matches_from(arguments);
        let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
        Ok((RunArgs::from_arg_matches(flags)?, Flags::from_arg_matches(flags)?))
    }

    pub fn run_flags(&self) -> Result<Vec<String>> {
        self.run_flags
            .iter()
            .map(|it| it.clone().into_string().map_err(|it| anyhow!("{it:?} is not UTF-8")))
            .collect()
    }
}

impl Operator {
    pub(super) fn command_line<Flags: Args>(&self) -> clap::Command {
        let own = Flags::augment_args(clap::Command::new(self.name));
        let is_taken = |long: &str| {
            own.get_arguments().any(|it| {
                it.get_long() == Some(long) || it.get_all_aliases().is_some_and(|it| it.contains(&long))
            })
        };
        let yielded = |flag: clap::Arg| match YIELDING_FLAGS
            .iter()
            .find(|(long, _)| flag.get_long() == Some(long) && is_taken(long))
        {
            Some((_, other)) => flag.long(*other),
            None => flag,
        };
        // clap takes a command's description from the doc comment of what was last added to it.
        let with_flags = |command: clap::Command| {
            let about = command.get_about().cloned().unwrap_or_default();
            Flags::augment_args(command.mut_args(yielded)).about(about).long_about(None)
        };
        let own_ring = |flag: clap::Arg| match flag.get_long() {
            Some("ring") => flag.default_value(self.name),
            Some("ring-namespace") => flag.default_value(self.namespace),
            _ => flag,
        };
        let version = format!("{} (shoal {})", self.version, env!("CARGO_PKG_VERSION"));
        Command::augment_subcommands(clap::Command::new(self.name))
            .about("A Kubernetes operator in which every replica works")
            .version(version.leak().trim_start())
            .subcommand_required(true)
            .arg_required_else_help(true)
            .mut_subcommands(|command| match command.get_name() {
                "run" | "rbac" => with_flags(command).mut_args(own_ring),
                _ => command.mut_args(own_ring),
            })
    }
}

fn namespace(text: &str) -> Result<Namespace> {
    let is_label = text.len() <= 63
        && text.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-');
    ensure!(is_label, "expected the name of one namespace");
    Ok(text.into())
}

fn https_url(text: &str) -> Result<String> {
    let is_plain = |url: http::Uri| url.scheme_str() == Some("https") && url.query().is_none();
    ensure!(text.parse().is_ok_and(is_plain), "expected a URL such as https://127.0.0.1:10272");
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Args)]
    struct Own {
        #[arg(long)]
        watch_namespace: Option<String>,
        #[arg(short, long)]
        namespace: Option<String>,
        #[arg(long)]
        image: Option<String>,
    }

    #[test]
    fn the_flags_of_a_program_keep_their_names() {
        let program = Operator::new("a", "b").command_line::<Own>();
        program.clone().debug_assert();
        let parse = |line: &str| Invocation::parse(program.clone(), line.split(' ').map(Into::into));
        let own: Own = parse("a rbac --watch-namespace=x,y").own_flags().unwrap();
        assert_eq!(own.watch_namespace.as_deref(), Some("x,y"));

        let invocation = parse("a plan -n shop delete pod web -- -n mine --shoal-watch-namespace=shop");
        let (run, own) = invocation.as_run::<Own>().unwrap();
        assert_eq!((run.watch.namespace, own.namespace), (Some("shop".into()), Some("mine".into())));
        assert!(matches!(invocation.command(), Ok(Command::Plan(_))));
    }
}
