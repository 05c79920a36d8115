//! The command lines of the control plane's programs, and how to tell that each is up.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Error, Output, Port, Process, Release, Result, User,
    binaries::{self, locate},
    error::ActionContext,
    pki::{CA_CERT, CA_KEY, FRONT_PROXY_USER, SERVICE_ACCOUNT_KEY},
};

pub(crate) const AUDIT_POLICY: &str = "audit-policy.yaml";
pub(crate) const AUDIT_LOG: &str = "audit.log";

/// Generous, since many sandboxes may start at once on few cores.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(240);

/// Trades memory for CPU. Never set for KCM, which benchmarks measure as it ships.
const LAZY_GC: (&str, &str) = ("GOGC", "300");

/// Starts programs in the sandbox's directory, against which the file names in their flags resolve.
pub(crate) struct Launcher {
    dir: PathBuf,
    started: AtomicU32,
    /// Replaces the etcd that would be found or downloaded.
    etcd: Option<PathBuf>,
    /// The release of the programs that start from now on.
    pub(crate) release: Mutex<Release>,
}

impl Launcher {
    pub(crate) fn new(dir: &Path, release: Release, etcd: Option<PathBuf>) -> Self {
        Self { dir: dir.to_owned(), started: AtomicU32::new(0), etcd, release: Mutex::new(release) }
    }

    /// A command that sees none of the user's kubeconfig, proxy or `ETCD_*` settings.
    pub(crate) async fn command(&self, name: &'static str) -> Result<Command> {
        let release = *self.release.lock();
        let mut command = Command::new(match &self.etcd {
            Some(program) if name == binaries::ETCD => program.clone(),
            _ => locate(name, release).await?,
        });
        command.env_clear().env("HOME", &self.dir).envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        Ok(command)
    }

    /// A path for a program's output that no other start uses.
    pub(crate) fn log_file(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}-{}.log", self.started.fetch_add(1, Ordering::Relaxed)))
    }

    fn spawn(&self, name: &str, mut command: Command) -> Result<Process> {
        command.current_dir(&self.dir);
        Process::spawn(command, Output::Log(self.log_file(name)))
    }

    pub(crate) async fn etcd(&self, data: &Path, client: &Port, peer: &Port) -> Result<Process> {
        let mut command = self.command(binaries::ETCD).await?;
        command.envs([LAZY_GC]).arg("--data-dir").arg(data.join("etcd")).args([
            format!("--listen-client-urls=http://{client}"),
            format!("--advertise-client-urls=http://{client}"),
            format!("--listen-peer-urls=http://{peer}"),
            format!("--initial-advertise-peer-urls=http://{peer}"),
            format!("--initial-cluster=default=http://{peer}"),
        ]);
        command.args(["--unsafe-no-fsync", "--quota-backend-bytes=8589934592"]);
        let etcd = self.spawn(binaries::ETCD, command)?;
        // An API server that finds etcd's port closed backs off for a second.
        until_logged(&etcd, "ready to serve client requests").await?;
        Ok(etcd)
    }

    /// Whether etcd reports a watch's progress on request, which keeps the API server's caches current.
    pub(crate) async fn etcd_reports_progress(&self) -> Result<bool> {
        let mut command = tokio::process::Command::from(self.command(binaries::ETCD).await?);
        let output = command.arg("--version").output().await.during("run etcd --version")?;
        Ok(reports_progress(&String::from_utf8_lossy(&output.stdout)))
    }

    pub(crate) async fn api_server(
        &self,
        etcd: SocketAddr,
        port: &Port,
        extra: &[String],
        admin: &kube::Client,
    ) -> Result<Process> {
        let mut command = self.command(binaries::API_SERVER).await?;
        command.envs([LAZY_GC]).args([
            format!("--etcd-servers=http://{etcd}"),
            format!("--secure-port={}", port.addr().port()),
            format!("--client-ca-file={CA_CERT}"),
            format!("--service-account-signing-key-file={SERVICE_ACCOUNT_KEY}"),
            format!("--requestheader-allowed-names={FRONT_PROXY_USER}"),
        ]);
        command.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=apiserver.crt",
            "--tls-private-key-file=apiserver.key",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:10:96::/112",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=sa.pub",
            "--requestheader-client-ca-file=front-proxy-ca.crt",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            "--proxy-client-cert-file=front-proxy-client.crt",
            "--proxy-client-key-file=front-proxy-client.key",
            // No simulated node has such an address, so `kubectl logs` fails without dialling out.
            "--kubelet-preferred-address-types=ExternalDNS",
            "--profiling=false",
        ]);
        command.args(extra);
        let server = self.spawn(binaries::API_SERVER, command)?;
        // `/readyz` covers the built-in roles, but not the system namespaces.
        let namespaces = ["default", "kube-system", "kube-public", "kube-node-lease"];
        let namespaces = namespaces.map(|name| format!("/api/v1/namespaces/{name}"));
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        for path in ["/readyz".to_owned()].into_iter().chain(namespaces) {
            while !answers(admin, &path).await {
                keep_waiting(&server, deadline).await?;
            }
        }
        Ok(server)
    }

    pub(crate) async fn scheduler(&self, user: &User) -> Result<Process> {
        let mut command = self.command(binaries::SCHEDULER).await?;
        command.envs([LAZY_GC]).arg("--kubeconfig").arg(user.kubeconfig());
        command.args([
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=5000",
            "--kube-api-burst=10000",
        ]);
        let scheduler = self.spawn(binaries::SCHEDULER, command)?;
        until_logged(&scheduler, "Starting Kubernetes Scheduler").await?;
        Ok(scheduler)
    }

    pub(crate) async fn kcm(&self, user: &User, extra: &[&str]) -> Result<Process> {
        let mut command = self.command(binaries::KCM).await?;
        command.arg("--kubeconfig").arg(user.kubeconfig()).args([
            format!("--root-ca-file={CA_CERT}"),
            format!("--service-account-private-key-file={SERVICE_ACCOUNT_KEY}"),
            format!("--cluster-signing-cert-file={CA_CERT}"),
            format!("--cluster-signing-key-file={CA_KEY}"),
        ]);
        // By default KCM creates the plugin directory under /usr.
        command.args([
            "--secure-port=0",
            "--use-service-account-credentials",
            "--flex-volume-plugin-dir=flex",
        ]);
        command.args(extra);
        let kcm = self.spawn(binaries::KCM, command)?;
        until_logged(&kcm, "\"Starting\"").await?;
        Ok(kcm)
    }
}

/// `version` is what etcd prints for `--version`.
fn reports_progress(version: &str) -> bool {
    let mut numbers = version.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse::<u32>().ok());
    !matches!(
        [(); 3].map(|()| numbers.next()),
        [Some(3), Some(4), Some(..31)] | [Some(3), Some(5), Some(..13)]
    )
}

/// Whether a GET succeeds within 10 s.
pub(crate) async fn answers(client: &kube::Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(Vec::new().into()) else { return false };
    let response = timeout(Duration::from_secs(10), client.send(request)).await;
    matches!(response, Ok(Ok(response)) if response.status().is_success())
}

async fn until_logged(process: &Process, text: &str) -> Result<()> {
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    while !process.log().contains(text) {
        keep_waiting(process, deadline).await?;
    }
    Ok(())
}

/// Pauses between two looks at a starting process, or fails if it has exited or is too late.
async fn keep_waiting(process: &Process, deadline: Instant) -> Result<()> {
    let problem = match process.exit_status()? {
        Some(status) => format!("stopped while starting ({status})"),
        None if Instant::now() > deadline => format!("was not ready after {STARTUP_TIMEOUT:?}"),
        None => {
            sleep(Duration::from_millis(50)).await;
            return Ok(());
        }
    };
    Err(Error::Startup { name: process.name().to_owned(), problem, log: process.log_tail(20) })
}
