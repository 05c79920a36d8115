//! Assembles a sandbox.

use std::{path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::Sandbox;
use crate::{
    Error, Nodes, Release, Result, SimulatedNode, audit,
    cleanup::ScratchDir,
    control_plane::{AUDIT_LOG, AUDIT_POLICY, Launcher},
    encryption,
    etcd::Etcd,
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
    pub(super) fn new() -> Self {
        Self {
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
