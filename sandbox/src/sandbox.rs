//! Assembles a sandbox and hands out its parts.

use std::{
    fs::{self, File},
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use kube::api::DynamicObject;
use parking_lot::Mutex;

use crate::{
    AuditEvent, Error, Manifest, Nodes, Output, Port, Process, Release, Result, SimulatedNode, User, audit,
    binaries,
    cleanup::ScratchDir,
    control_plane::{AUDIT_LOG, AUDIT_POLICY, Launcher},
    encryption,
    error::ActionContext,
    etcd::{Etcd, EtcdSnapshot},
    free_port,
    nodes::{self, ShoalImage},
    pki::{self, Pki},
};

/// The settings of a [`Sandbox`].
#[derive(Debug, Clone)]
#[must_use]
pub struct Builder {
    release: Option<Release>,
    nodes: usize,
    zones: Vec<String>,
    scheduler: bool,
    csi: bool,
    audit: bool,
    heartbeat: Duration,
    pod_requests_in_flight: usize,
    shoal: Option<PathBuf>,
    etcd: Option<PathBuf>,
    encrypt_secrets: bool,
    api_server_args: Vec<String>,
}

impl Builder {
    /// The release of Kubernetes. The default is [`Release::chosen`].
    pub fn release(self, release: Release) -> Self {
        Self { release: Some(release), ..self }
    }

    /// How many nodes to start with, named `node-0` and up. The default is 3.
    pub fn nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    /// Zones over which those nodes are spread, round-robin. By default they have none.
    pub fn zones(self, zones: &[&str]) -> Self {
        Self { zones: zones.iter().map(|&zone| zone.to_owned()).collect(), ..self }
    }

    /// Whether kube-scheduler runs, as it does by default. Without it the nodes bind pods themselves.
    pub fn scheduler(self, scheduler: bool) -> Self {
        Self { scheduler, ..self }
    }

    /// Whether a simulated CSI driver provisions and attaches volumes, and pods wait for theirs. Off by default.
    pub fn csi(self, csi: bool) -> Self {
        Self { csi, ..self }
    }

    /// Whether writes are recorded for [`Sandbox::audit`]. Off by default.
    pub fn audit(self, audit: bool) -> Self {
        Self { audit, ..self }
    }

    /// The time between a node's heartbeats. The default is the kubelet's, 10 s.
    pub fn heartbeat(self, heartbeat: Duration) -> Self {
        Self { heartbeat, ..self }
    }

    /// How many requests about pods all the nodes together have in flight at most. The default is 32.
    pub fn pod_requests_in_flight(self, requests: usize) -> Self {
        Self { pod_requests_in_flight: requests.max(1), ..self }
    }

    /// Makes the nodes run each pod of an image named `shoal` as a process of this program, and labels the first
    /// nodes as control-plane nodes. By default no pod has a process.
    pub fn shoal_image(self, program: impl Into<PathBuf>) -> Self {
        Self { shoal: Some(program.into()), ..self }
    }

    /// The absolute path of the etcd to run. By default it is found or downloaded like the other programs.
    pub fn etcd_program(self, program: impl Into<PathBuf>) -> Self {
        Self { etcd: Some(program.into()), ..self }
    }

    /// Whether Secrets are encrypted at rest, under a key that is made for this sandbox. Off by default.
    pub fn encrypt_secrets(self, encrypt_secrets: bool) -> Self {
        Self { encrypt_secrets, ..self }
    }

    /// Adds a flag to kube-apiserver's command line, after the sandbox's own.
    pub fn api_server_arg(mut self, arg: impl Into<String>) -> Self {
        self.api_server_args.push(arg.into());
        self
    }

    /// Returns once the built-in roles, the system namespaces and the nodes exist.
    pub async fn start(self) -> Result<Sandbox> {
        let mut retries = 0..4;
        loop {
            match self.try_start().await {
                // A program that knows nothing of `free_port` can still take a reserved port.
                Err(Error::Startup { log, .. })
                    if log.contains("address already in use") && retries.next().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    async fn try_start(&self) -> Result<Sandbox> {
        let dir = ScratchDir::new()?;
        let api_port = free_port()?;
        let url = format!("https://{api_port}").parse().expect("a socket address is a valid authority");
        let pki = Pki::create(dir.path())?;
        let admin = pki.user(&url, "admin", Some("system:masters"))?;
        let client = admin.client()?;

        let mut api_server_args = Vec::new();
        if self.audit {
            pki::write(&dir.path().join(AUDIT_POLICY), audit::POLICY)?;
            api_server_args.extend([
                format!("--audit-policy-file={AUDIT_POLICY}"),
                format!("--audit-log-path={AUDIT_LOG}"),
                // The size is in megabytes. It is huge because rotation would hide events from the reader.
                "--audit-log-maxsize=1000000".to_owned(),
            ]);
        }
        if self.encrypt_secrets {
            api_server_args.push(encryption::configure(dir.path())?);
        }
        let release = self.release.map_or_else(Release::chosen, Ok)?;
        let launcher = Launcher::new(dir.path(), release, self.etcd.clone());
        if !launcher.etcd_reports_progress().await? {
            // With this gate, a watch without a version waits for a current cache, which such an etcd cannot give.
            api_server_args.push("--feature-gates=WatchList=false".to_owned());
        }
        api_server_args.extend_from_slice(&self.api_server_args);

        let etcd = Etcd::start(&launcher).await?;
        let api_server = launcher.api_server(etcd.port.addr(), &api_port, &api_server_args, &client).await?;

        let controller_manager = pki.user(&url, "system:kube-controller-manager", None)?;
        let image =
            self.shoal.as_ref().map(|it| ShoalImage::new(it, dir.path(), &controller_manager)).transpose()?;
        let settings = nodes::NodeSettings {
            bind: !self.scheduler,
            csi: self.csi,
            heartbeat: self.heartbeat,
            pod_requests_in_flight: self.pod_requests_in_flight,
            image,
        };
        let nodes = Nodes::start(&pki.user(&url, Nodes::USER, Some("system:masters"))?, settings)?;
        for index in 0..self.nodes {
            let mut node = SimulatedNode::new(format!("node-{index}"));
            if self.shoal.is_some() {
                node = node.label("node-role.kubernetes.io/control-plane", "");
            }
            let zone = index.checked_rem(self.zones.len()).map(|zone| &self.zones[zone]);
            nodes.add(zone.into_iter().fold(node, SimulatedNode::zone)).await?;
        }
        let scheduler = match self.scheduler {
            true => Some(launcher.scheduler(&pki.user(&url, "system:kube-scheduler", None)?).await?),
            false => None,
        };
        Ok(Sandbox {
            nodes,
            scheduler,
            api_server: Mutex::new(Some(Arc::new(api_server))),
            etcd,
            controller_manager,
            admin,
            client,
            url,
            pki,
            launcher,
            api_server_args,
            audit: self.audit,
            api_port,
            dir,
        })
    }
}

/// A running control plane. Dropping it stops everything and deletes its files.
pub struct Sandbox {
    // Fields drop in order: clients before their servers, and processes before their files.
    nodes: Nodes,
    scheduler: Option<Process>,
    api_server: Mutex<Option<Arc<Process>>>,
    etcd: Etcd,
    controller_manager: User,
    admin: User,
    client: kube::Client,
    url: http::Uri,
    pki: Pki,
    launcher: Launcher,
    api_server_args: Vec<String>,
    audit: bool,
    api_port: Port,
    dir: ScratchDir,
}

impl Sandbox {
    /// The default settings: three nodes, a scheduler, no audit log.
    pub fn builder() -> Builder {
        Builder {
            release: None,
            nodes: 3,
            zones: Vec::new(),
            scheduler: true,
            csi: false,
            audit: false,
            heartbeat: Duration::from_secs(10),
            pod_requests_in_flight: 32,
            shoal: None,
            etcd: None,
            encrypt_secrets: false,
            api_server_args: Vec::new(),
        }
    }

    /// The administrator's client. It lives on the Tokio runtime that started the sandbox.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// The user `admin`, in `system:masters`.
    pub fn admin(&self) -> &User {
        &self.admin
    }

    /// The user `system:kube-controller-manager`, with only its built-in roles.
    pub fn controller_manager(&self) -> &User {
        &self.controller_manager
    }

    /// Issues credentials for any user name, optionally in a group.
    pub fn user(&self, name: &str, group: Option<&str>) -> Result<User> {
        self.pki.user(&self.url, name, group)
    }

    /// The directory with the keys, kubeconfigs and logs. Callers may put files of their own there.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The cluster CA's certificate, for `--root-ca-file`.
    pub fn ca_file(&self) -> PathBuf {
        self.dir().join(pki::CA_CERT)
    }

    /// The cluster CA's key, for `--cluster-signing-key-file`.
    pub fn ca_key_file(&self) -> PathBuf {
        self.dir().join(pki::CA_KEY)
    }

    /// The key that signs tokens, for `--service-account-private-key-file`.
    pub fn service_account_key_file(&self) -> PathBuf {
        self.dir().join(pki::SERVICE_ACCOUNT_KEY)
    }

    /// A Secret with `ca.crt`, `ca.key` and `sa.key`, as shoal's chart expects it.
    pub fn keys_secret(&self, name: &str) -> Result<Manifest> {
        let mut secret =
            serde_json::json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}});
        for key in [pki::CA_CERT, pki::CA_KEY, pki::SERVICE_ACCOUNT_KEY] {
            secret["stringData"][key] = fs::read_to_string(self.dir().join(key)).during("read a key")?.into();
        }
        Manifest::parse(&secret.to_string())
    }

    /// The simulated nodes.
    pub fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    /// Where the API server listens.
    pub fn api_server_address(&self) -> SocketAddr {
        self.api_port.addr()
    }

    /// Where etcd serves its clients, over plain HTTP.
    pub fn etcd_address(&self) -> SocketAddr {
        self.etcd.port.addr()
    }

    /// The etcd process.
    pub fn etcd(&self) -> &Process {
        self.etcd.process()
    }

    /// Copies etcd's data as it is now.
    #[doc(hidden)]
    pub fn snapshot_etcd(&self) -> Result<EtcdSnapshot> {
        self.etcd.snapshot()
    }

    /// Takes etcd back to a snapshot, revisions included. The API server is left stopped.
    #[doc(hidden)]
    pub async fn restore_etcd(&self, snapshot: EtcdSnapshot) -> Result<()> {
        self.stop_api_server().await?;
        self.etcd.restore(&self.launcher, snapshot).await
    }

    /// The kube-scheduler process, unless it was turned off.
    pub fn scheduler(&self) -> Option<&Process> {
        self.scheduler.as_ref()
    }

    /// The kube-apiserver process, unless it is stopped.
    pub fn api_server(&self) -> Option<Arc<Process>> {
        self.api_server.lock().clone()
    }

    /// Kills the API server. etcd keeps the data.
    pub async fn stop_api_server(&self) -> Result<()> {
        let server = self.api_server.lock().take();
        if let Some(server) = server {
            server.stop(crate::Signal::Kill).await?;
        }
        Ok(())
    }

    /// Starts the API server on its old port, after killing it if it still runs, and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.stop_api_server().await?;
        let server = self.launch_api_server(self.etcd_address(), &self.api_port, &self.client).await?;
        *self.api_server.lock() = Some(Arc::new(server));
        Ok(())
    }

    /// Starts an API server with this sandbox's flags, and waits until `admin` finds it ready.
    pub(crate) async fn launch_api_server(
        &self,
        etcd: SocketAddr,
        port: &Port,
        admin: &kube::Client,
    ) -> Result<Process> {
        self.launcher.api_server(etcd, port, &self.api_server_args, admin).await
    }

    /// The release of its API server.
    pub fn release(&self) -> Release {
        *self.launcher.release.lock()
    }

    /// Restarts the API server in a later release, which KCM and kubectl then have too.
    pub async fn upgrade(&self, release: Release) -> Result<()> {
        *self.launcher.release.lock() = release;
        self.restart_api_server().await
    }

    /// Starts a stock kube-controller-manager, which runs until the result is dropped or signalled.
    ///
    /// `args` follow the sandbox's own flags. Leader election is on unless they say `--leader-elect=false`.
    /// Returns once KCM has accepted its flags, which is before its controllers run.
    pub async fn start_kcm(&self, args: &[&str]) -> Result<Process> {
        self.launcher.kcm(&self.controller_manager, args).await
    }

    /// The writes so far, in order of completion. One may appear a moment after its response.
    pub fn audit(&self) -> Result<Vec<AuditEvent>> {
        Ok(self.audit_from(0)?.0)
    }

    /// The same from a position in the log on, and the position of the next write.
    #[doc(hidden)]
    pub fn audit_from(&self, position: u64) -> Result<(Vec<AuditEvent>, u64)> {
        if !self.audit {
            return Err(Error::Misuse("there is no audit log; build the sandbox with `.audit(true)`".into()));
        }
        audit::read(&self.dir().join(AUDIT_LOG), position)
    }

    /// Applies a manifest server-side as the administrator, and returns the objects as stored.
    ///
    /// Namespaced objects that name no namespace go into `namespace`, which must exist.
    pub async fn apply(&self, manifest: &Manifest, namespace: &str) -> Result<Vec<DynamicObject>> {
        manifest.apply(&self.client, namespace).await
    }

    /// Parses `yaml`, then does what [`apply`](Self::apply) does.
    pub async fn apply_yaml(&self, yaml: &str, namespace: &str) -> Result<Vec<DynamicObject>> {
        self.apply(&Manifest::parse(yaml)?, namespace).await
    }

    /// Runs kubectl as the administrator and returns its standard output.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        let mut command = self.launcher.command(binaries::KUBECTL).await?;
        let (stdout, stderr) = (self.launcher.log_file("kubectl-out"), self.launcher.log_file("kubectl-err"));
        let create = |path| File::create(path).during("create a file for kubectl's output");
        command.env("KUBECONFIG", self.admin.kubeconfig()).args(args);
        command.stdout(create(&stdout)?).stderr(create(&stderr)?);
        let status = Process::spawn(command, Output::Inherit)?.wait().await?;
        let read = |path| -> Result<String> {
            Ok(String::from_utf8_lossy(&fs::read(path).during("read kubectl's output")?).into_owned())
        };
        if !status.success() {
            return Err(Error::Kubectl {
                args: args.join(" "),
                status,
                stderr: read(&stderr)?.trim().to_owned(),
            });
        }
        read(&stdout)
    }
}
