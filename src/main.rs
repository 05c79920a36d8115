//! The `shoal` command.
//!
//! This starts a local control plane and three replicas, rolls a sample app out, and exits:
//!
//! ```sh
//! shoal dev --exit-when-ready
//! ```

mod commands;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use shoal_operator::internal::{AdminCommand, CompletionsArgs, PlanArgs, subcommand_first};

use crate::commands::{check, controllers, dev, routes, run, transfer, values, version};

/// A replacement for kube-controller-manager in which every replica works.
#[derive(Parser)]
#[command(name = "shoal", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a local cluster, three replicas and a sample app
    Dev(dev::Args),
    /// Run one replica
    Run(Box<run::Args>),
    /// Report what `shoal run` with the same flags would do to the cluster, and change nothing
    Check(Box<check::Args>),
    /// Print the chart's values that match this cluster's kube-controller-manager
    Values(values::Args),
    /// Compare the installed replicas with kube-controller-manager, check, and put them in charge
    Takeover(transfer::Args),
    /// Put kube-controller-manager in charge again, and leave shoal installed
    Handback(transfer::Args),
    /// List the controllers, and whether `shoal run` with the same flags would run each
    #[command(mut_args = controllers::hide_unless_shown, after_help = "It takes the other flags of `shoal run` too.")]
    Controllers(Box<controllers::Args>),
    #[command(flatten)]
    Inspection(AdminCommand),
    /// Show what applying a file, deleting an object or draining a node would do, and change nothing
    #[command(mut_args = PlanArgs::global_flag)]
    Plan(Box<PlanArgs>),
    /// Keep this node's routes to the pods of other nodes
    Routes(routes::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(CompletionsArgs),
    /// Print the version of this program, and the versions of Kubernetes that it knows
    Version(version::Args),
}

/// The program's name, the subcommand and its arguments, in that order and spelled as clap takes them.
fn command_line() -> Vec<OsString> {
    subcommand_first(&Cli::command(), run::normalize_flags(std::env::args_os()))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match Cli::parse_from(command_line()).command {
        Command::Dev(args) => dev::run(args).await,
        Command::Run(args) => run::run(*args).await,
        Command::Check(args) => check::run(*args).await,
        Command::Values(args) => values::run(args).await,
        Command::Takeover(args) => transfer::take_over(args).await,
        Command::Handback(args) => transfer::hand_back(args).await,
        Command::Controllers(args) => controllers::run(&args).await,
        Command::Inspection(command) => command.run(&shoal_controllers::aliases()).await,
        Command::Plan(args) => match args.run().await {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Routes(args) => routes::run(args).await,
        Command::Completions(args) => args.print(Cli::command()),
        Command::Version(args) => version::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
