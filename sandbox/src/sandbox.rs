//! A running sandbox, which hands out its parts.

mod builder;

use std::{
    fs::{self, File},
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::api::DynamicObject;
use parking_lot::Mutex;

pub use self::builder::Builder;
use crate::{
    AuditEvent, Error, Manifest, Nodes, Output, Port, Process, Release, Result, User, audit, binaries,
    cleanup::ScratchDir,
    control_plane::{AUDIT_LOG, Launcher},
    error::ActionContext,
    etcd::{Etcd, EtcdSnapshot},
    pki::{self, Pki},
};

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
        Builder::new()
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
