//! One `shoal run` process.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use shoal_sandbox::{AuditEvent, Port, Process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// The `shoal` program that cargo built for this run, cut off from the user's own clusters.
///
/// `SHOAL_PROGRAM` names another build, to show that a test catches a fault of an earlier release.
pub fn shoal() -> Command {
    let program = std::env::var_os("SHOAL_PROGRAM").or_else(|| std::env::var_os("CARGO_BIN_EXE_shoal"));
    shoal_at(program.expect("run this through `cargo test` or `cargo bench`"))
}

/// Builds shoal as `cargo install` does, unless `SHOAL_PROGRAM` names a build. It takes the test's `CARGO_TARGET_TMPDIR`.
pub fn optimised_shoal(target_tmp: &str) -> Result<PathBuf> {
    if let Some(program) = std::env::var_os("SHOAL_PROGRAM") {
        return Ok(program.into());
    }
    build(target_tmp, &["--release", "--bin=shoal"], "release/shoal")
}

/// Runs `cargo build` with `args`, and returns the path of `program` in the target directory.
pub fn build(target_tmp: &str, args: &[&str], program: &str) -> Result<PathBuf> {
    let target = Path::new(target_tmp).parent().context("no target directory")?;
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--locked"]).args(args).arg("--target-dir").arg(target);
    // Cargo sets these for a test. Some build scripts watch them, and would have everything compiled again.
    let is_for_tests = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for name in std::env::vars().map(|(name, _)| name).filter(is_for_tests) {
        build.env_remove(name);
    }
    ensure!(build.status()?.success(), "cannot build {program}");
    Ok(target.join(program))
}

/// The same as [`shoal`], under a soft limit on open files.
pub fn shoal_with_file_limit(files: u32) -> Command {
    let mut command = shoal_at("/bin/sh");
    command.args(["-c", &format!(r#"ulimit -Sn {files} && exec "$0" "$@""#)]).arg(shoal().get_program());
    command
}

/// Some build of `shoal`, cut off from the user's own clusters.
pub fn shoal_at(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("KUBECONFIG", "/nonexistent/kubeconfig").env_remove("KUBERNETES_SERVICE_HOST");
    command
}

/// A replica. It dereferences to its process, and is killed when its cluster is dropped.
pub struct Replica {
    /// Its `--identity`.
    pub identity: String,
    pub(crate) process: Process,
    pub(crate) http: Port,
    pub(crate) may_panic: AtomicBool,
}

impl Deref for Replica {
    type Target = Process;
    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Replica {
    /// Keeps a panic in its log from failing the test, for a test that causes one.
    pub fn allow_panic(&self) {
        self.may_panic.store(true, Ordering::Relaxed);
    }

    /// Fails unless `/readyz` passes.
    pub async fn ready(&self) -> Result<()> {
        let (status, body) = self.http("/readyz").await?;
        ensure!(status == 200, "/readyz of {} says {status}: {body}", self.identity);
        Ok(())
    }

    /// The status and body of a GET on its HTTP address.
    pub async fn http(&self, path: &str) -> Result<(u16, String)> {
        http_get(self.http.addr(), path).await
    }

    /// See [`metric_sum`].
    pub async fn metric(&self, prefix: &str) -> Result<f64> {
        metric_sum(&self.http("/metrics").await?.1, prefix)
    }

    /// The highest value of the series of a metric that have all these labels, each written as `name="value"`.
    pub async fn series(&self, metric: &str, labels: &[&str]) -> Result<f64> {
        let (_, text) = self.http("/metrics").await?;
        let series =
            text.lines().filter(|line| line.starts_with(metric) && labels.iter().all(|it| line.contains(it)));
        let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        values.reduce(f64::max).with_context(|| format!("{} has no {metric} with {labels:?}", self.identity))
    }
}

/// The status and body of a GET.
pub async fn http_get(address: SocketAddr, path: &str) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    let (head, body) = answer.split_once("\r\n\r\n").context("no HTTP answer")?;
    Ok((head.split(' ').nth(1).context("no HTTP status")?.parse()?, body.to_owned()))
}

/// The sum of the series of `metrics` whose lines start with `prefix`, of which there must be one at least.
pub fn metric_sum(metrics: &str, prefix: &str) -> Result<f64> {
    let series = metrics.lines().filter(|line| line.starts_with(prefix));
    let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
    values.reduce(|a, b| a + b).with_context(|| format!("no metric {prefix}"))
}

/// The replica and grant under which a controller made a write, as its User-Agent tells.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteOrigin {
    /// The replica's identity.
    pub replica: String,
    /// Its incarnation.
    pub incarnation: String,
    /// The key's partition.
    pub partition: usize,
    /// That partition's epoch.
    pub epoch: u64,
}

/// One `name=value` of a shoal User-Agent.
pub fn agent_field<'a>(user_agent: &'a str, name: &str) -> Option<&'a str> {
    let details = user_agent.strip_prefix("shoal/")?.split_once('(')?.1.strip_suffix(')')?;
    details.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

impl WriteOrigin {
    /// `None` unless a shoal controller made the request.
    pub fn of(event: &AuditEvent) -> Option<Self> {
        let field = |name| agent_field(&event.user_agent, name);
        Some(Self {
            replica: field("replica")?.into(),
            incarnation: field("incarnation")?.into(),
            partition: field("partition")?.parse().ok()?,
            epoch: field("epoch")?.parse().ok()?,
        })
    }
}
