//! kube-controller-manager's command line, and the ways to reach a cluster.

mod controllers;
mod credentials;
mod honoured;
mod list;

use anyhow::Result;
use shoal_harness::shoal;

/// Runs `shoal` to its end. It gives the exit code, and all that was printed.
pub async fn run(args: &[impl AsRef<str>]) -> Result<(Option<i32>, String)> {
    let mut command = tokio::process::Command::from(shoal());
    let output = command.args(args.iter().map(AsRef::as_ref)).kill_on_drop(true).output().await?;
    Ok((output.status.code(), String::from_utf8([output.stdout, output.stderr].concat())?))
}
