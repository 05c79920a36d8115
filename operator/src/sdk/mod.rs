//! [`Operator`]: makes a program of a user's controllers.

mod rbac;

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::{Args, FromArgMatches, Subcommand};
use kube::CustomResourceExt;
use serde_json::Value;
use shoal_actors::sdk::Reconciler;
use shoal_actors::{ControllerDefinition, Options, RingId, Runtime, RuntimeError};

use crate::cli::ReplicaFlags;
use crate::cli::stop_requested;
use crate::cli::{AdminCommand, CompletionsArgs, subcommand_first};

/// A program that runs controllers on a ring of its own. It never holds kube-controller-manager's Lease.
///
/// Its commands are `run`, `crds`, `rbac`, and those with which `shoal` looks into a ring.
#[must_use]
pub struct Operator {
    name: &'static str,
    namespace: &'static str,
    crds: Vec<Value>,
    controllers: Vec<ControllerDefinition>,
}

#[derive(Subcommand)]
enum Command {
    /// Run one replica
    Run(Box<RunArgs>),
    /// Print the CustomResourceDefinitions
    Crds,
    /// Print the ServiceAccount, roles and bindings that the replicas need
    Rbac(rbac::Args),
    #[command(flatten)]
    Admin(Box<AdminCommand>),
    /// Print a script that completes commands and flags in a shell
    Completions(CompletionsArgs),
}

#[derive(Args)]
#[command(args_override_self = true)]
struct RunArgs {
    #[command(flatten)]
    replica: ReplicaFlags,
    /// How many objects each controller reconciles at once in this replica [default: what it declares, or 16]
    #[arg(long, value_name = "COUNT")]
    workers: Option<NonZeroUsize>,
}

#[derive(Args)]
struct NoFlags {}

impl Operator {
    /// An operator whose `name` is also that of its ring, its ServiceAccount and its field manager.
    ///
    /// The ring's Leases are in `namespace`, where the operator may write every Lease: give it one of its own.
    /// `--ring` and `--ring-namespace` override the two.
    pub fn new(name: &'static str, namespace: &'static str) -> Self {
        Self { name, namespace, crds: Vec::new(), controllers: Vec::new() }
    }

    /// Adds the definition of `K` to those that the `crds` command prints.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        self.crds.push(serde_json::json!(K::crd()));
        self
    }

    /// Adds a reconciler. Its Events, metrics and keys bear `name`.
    pub fn reconciler(self, name: &'static str, reconciler: impl Reconciler) -> Self {
        self.controller(ControllerDefinition::of(name, reconciler))
    }

    /// Adds a controller from [`adapt`](crate::adapt), or one that implements [`shoal_actors::Controller`].
    pub fn controller(mut self, controller: ControllerDefinition) -> Self {
        self.controllers.push(controller);
        self
    }

    /// Carries out the command line. Call it from a plain `fn main`: it brings its own Tokio runtime.
    pub fn main(self) -> ExitCode {
        self.main_with(|operator, NoFlags {}| operator)
    }

    /// Like [`main`](Self::main), with flags of your own on `run` and `rbac`. `finish` gets them, inside the Tokio
    /// runtime, and adds the controllers that depend on them.
    pub fn main_with<Flags: Args>(self, finish: impl FnOnce(Self, Flags) -> Self) -> ExitCode {
        let result = || {
            ensure!(
                tokio::runtime::Handle::try_current().is_err(),
                "`Operator::main` brings its own Tokio runtime; remove `#[tokio::main]`"
            );
            RingId::new(self.name, self.namespace)?;
            let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let result = threads.block_on(self.run_command(finish));
            threads.shutdown_background();
            result
        };
        match result() {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            }
        }
    }

    /// What `crds` and `rbac` print, as YAML for a test to apply.
    pub fn manifests(self) -> Result<String> {
        let ring = RingId::new(self.name, self.namespace)?;
        yaml(&[self.crds, rbac::objects(self.name, &ring, self.controllers)?].concat())
    }

    /// Runs one replica inside a test, until this future is dropped. It listens only on loopback, and has no
    /// probes and no admin API.
    pub async fn serve(self, cluster: kube::Config) -> Result<()> {
        let (name, ring) = (self.name, RingId::new(self.name, self.namespace)?);
        self.check(&ring)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        let mut options =
            Options::new(cluster, format!("test-{}", address.port()).parse()?, listener, address);
        (options.ring, options.field_manager) = (ring, name.into());
        let result = Runtime::new(options, self.controllers).run(std::future::pending()).await;
        result.map_err(|error| with_rbac_advice(name, error.into()))
    }

    async fn run_command<Flags: Args>(self, finish: impl FnOnce(Self, Flags) -> Self) -> Result<()> {
        let program = self.command_line::<Flags>();
        let arguments = subcommand_first(&program, std::env::args_os());
        let matches = program.get_matches_from(arguments);
        let flags = || Flags::from_arg_matches(matches.subcommand().map_or(&matches, |(_, flags)| flags));
        match Command::from_arg_matches(&matches)? {
            Command::Run(run) => finish(self, flags()?).run(*run).await,
            Command::Crds => print(&self.crds),
            Command::Rbac(args) => {
                let Self { name, controllers, .. } = finish(self, flags()?);
                print(&rbac::objects(name, &args.ring()?, controllers)?)
            }
            Command::Admin(command) => command.run(&[]).await,
            Command::Completions(args) => args.print(self.command_line::<Flags>()),
        }
    }

    fn command_line<Flags: Args>(&self) -> clap::Command {
        // clap takes a command's description from the doc comment of what was last added to it.
        let with_flags = |command: clap::Command| {
            let about = command.get_about().cloned().unwrap_or_default();
            Flags::augment_args(command).about(about).long_about(None)
        };
        let own_ring = |flag: clap::Arg| match flag.get_long() {
            Some("ring") => flag.default_value(self.name),
            Some("ring-namespace") => flag.default_value(self.namespace),
            _ => flag,
        };
        Command::augment_subcommands(clap::Command::new(self.name))
            .about("A Kubernetes operator in which every replica works")
            .subcommand_required(true)
            .arg_required_else_help(true)
            .mut_subcommands(|command| match command.get_name() {
                "run" | "rbac" => with_flags(command).mut_args(own_ring),
                _ => command.mut_args(own_ring),
            })
    }

    async fn run(self, RunArgs { replica, workers }: RunArgs) -> Result<()> {
        let (name, stop) = (self.name, stop_requested()?);
        self.check(&replica.target.ring()?)?;
        let limit = |definition: ControllerDefinition| {
            if let Some(workers) = workers { definition.workers(workers.get()) } else { definition }
        };
        let controllers = self.controllers.into_iter().map(limit).collect();
        let kube = replica.target.config().await;
        let result =
            replica.serve(kube, controllers, |options| options.field_manager = name.into(), None, stop).await;
        result.map_err(|error| with_rbac_advice(name, error))
    }

    fn check(&self, ring: &RingId) -> Result<()> {
        ensure!(!self.controllers.is_empty(), "there is no controller; add one with `Operator::reconciler`");
        let mut names = std::collections::HashSet::new();
        if let Some(twice) =
            self.controllers.iter().map(ControllerDefinition::name).find(|it| !names.insert(*it))
        {
            bail!("two controllers are called {twice:?}; give each a name of its own");
        }
        check_ring(ring)
    }
}

/// The runtime's own advice is about the flags of `shoal run`.
fn with_rbac_advice(name: &str, error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(RuntimeError::MissingPermissions { missing, .. }) => {
            anyhow::anyhow!("not allowed to {}; apply what `{name} rbac` prints", missing.join(", "))
        }
        _ => error,
    }
}

/// A ring runs only the controllers that all its members have, so joining shoal's would stop the cluster's.
fn check_ring(ring: &RingId) -> Result<()> {
    ensure!(*ring != RingId::default(), "the ring {ring} is shoal's own; choose another with --ring");
    Ok(())
}

fn yaml(objects: &[Value]) -> Result<String> {
    objects.iter().map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?))).collect()
}

fn print(objects: &[Value]) -> Result<()> {
    match std::io::stdout().write_all(yaml(objects)?.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
