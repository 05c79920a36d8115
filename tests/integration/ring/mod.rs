//! The ring as operators meet it: commands, joining and leaving, and living beside stock KCM.

mod bad_input;
mod dev;
mod failover;
mod kcm;
mod membership;
mod runtime;

use std::process::Output;

use anyhow::{Result, ensure};
use shoal_harness::{Cluster, shoal};

/// Runs `shoal` to its end.
async fn run(args: &[&str]) -> Result<Output> {
    Ok(tokio::process::Command::from(shoal()).args(args).kill_on_drop(true).output().await?)
}

/// What an inspection command prints.
async fn inspect(cluster: &Cluster, args: &[&str]) -> Result<String> {
    let kubeconfig = cluster.admin().kubeconfig().to_string_lossy();
    let output = run(&[args, &["--kubeconfig", &kubeconfig]].concat()).await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
