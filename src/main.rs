//! The `shoal` command.

mod commands;
mod kubeconfig;
mod logging;
mod output;
mod signals;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::commands::{dev, locate, routes, run, shards};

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
    /// Show the replicas and the partitions that each holds
    Shards(shards::Args),
    /// Show which replica reconciles an object
    Locate(locate::Args),
    /// Keep this node's routes to the pods of other nodes
    Routes(routes::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Dev(args) => dev::run(args).await,
        Command::Run(args) => run::run(*args).await,
        Command::Shards(args) => shards::run(args).await,
        Command::Locate(args) => locate::run(args).await,
        Command::Routes(args) => routes::run(args).await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
