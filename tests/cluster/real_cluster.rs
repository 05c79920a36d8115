//! A cluster that `cluster.sh` made.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use shoal_harness::optimised_shoal;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const TMP: &str = env!("CARGO_TARGET_TMPDIR");
/// It ends a step that hangs.
const STEP_TIMEOUT: &str = "15m";

/// It is removed on drop. One that a killed test left behind is removed when that test next starts.
pub struct RealCluster {
    name: &'static str,
    kubernetes: PathBuf,
    shoal: PathBuf,
}

/// The directory of the `kubeadm` on `PATH`, which must have the other Kubernetes programs too.
pub fn current_kubernetes() -> Result<PathBuf> {
    let found =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).find(|dir| dir.join("kubeadm").exists());
    found.context("this suite needs kubeadm on PATH; see docs/testing.md")
}

impl RealCluster {
    /// One control plane, `cp`, with stock KCM in charge and shoal's image loaded.
    pub fn start(name: &'static str) -> Result<Self> {
        Self::start_with(name, current_kubernetes()?)
    }

    /// The same, from the Kubernetes programs in a directory.
    pub fn start_with(name: &'static str, kubernetes: PathBuf) -> Result<Self> {
        let cluster = Self { name, kubernetes, shoal: optimised_shoal(TMP)? };
        for command in [&["down"][..], &["prepare"], &["shoal", "0.1.0"], &["up"]] {
            cluster.control(command)?;
        }
        Ok(cluster)
    }

    pub fn join(&self, node: &str) -> Result<()> {
        self.control(&["join", node]).map(drop)
    }

    /// Runs a command of `cluster.sh`, and returns its output.
    pub fn control(&self, args: &[&str]) -> Result<String> {
        let what =
            args.last().filter(|_| args[0] == "run").map_or(args.join(" "), |script| script.to_string());
        println!("{:.0} {}: {what}", Timestamp::now(), self.name);
        let output = Command::new(Path::new(ROOT).join("tests/cluster/cluster.sh"))
            .args(args)
            .env("STATE", Path::new(TMP).join("cluster").join(self.name))
            .envs([("K8S", self.kubernetes.as_path()), ("SHOAL", &self.shoal), ("REPO", Path::new(ROOT))])
            .output()?;
        let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "{} from: {what}\n{out}{err}", output.status);
        Ok(out.into())
    }

    /// Runs a script on `cp`, with the functions of `steps.sh`.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.sh_on("cp", script)
    }

    pub fn sh_on(&self, node: &str, script: &str) -> Result<String> {
        let steps = "BASH_ENV=/repo/tests/cluster/steps.sh";
        self.control(&["run", node, "timeout", STEP_TIMEOUT, "env", steps, "bash", "-c", script])
    }

    /// Runs a step that prints a number of milliseconds, reports that time, and fails if it is over `limit`.
    pub fn measure(&self, fault: &str, step: &str, limit: Duration) -> Result<()> {
        let took = Duration::from_millis(self.sh(step)?.trim().parse()?);
        println!("measured | {fault} | {took:?}");
        ensure!(took <= limit, "{fault}: keys waited for {took:?}");
        Ok(())
    }

    /// Fails if a request to the app fails during `work`.
    pub fn under_traffic<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<()> {
        self.sh("start_traffic")?;
        work()?;
        println!("measured | {} | {} requests, none failed", self.name, self.sh("stop_traffic")?.trim());
        Ok(())
    }
}

impl Drop for RealCluster {
    fn drop(&mut self) {
        if let Err(error) = self.control(&["down"]) {
            eprintln!("cannot remove the cluster: {error:#}");
        }
    }
}
