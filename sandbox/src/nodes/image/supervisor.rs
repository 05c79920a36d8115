//! Starts, probes, restarts and stops the process of one pod.

use std::{env, fs, net::SocketAddr, path::Path, process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    HOST_KUBECONFIG, PodProcess, PodSlot, ShoalImage,
    command::{Listeners, PodEnvironment, invocation},
    file_stem,
    volumes::{Files, mounted},
};
use crate::{
    Output, Process, Signal,
    nodes::{NodeRegistry, pod, pods::Uid},
};

const TICK: Duration = Duration::from_millis(100);
const PROBE_PERIOD: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
/// How often volumes are refreshed: half the shortest lifetime that a token can have.
const REMOUNT: Duration = Duration::from_secs(300);
const ACCOUNT_DIR: &str = "var/run/secrets/kubernetes.io/serviceaccount";

/// What a pod's status must say of its process.
#[derive(Debug, Clone, Default, PartialEq)]
pub(in crate::nodes) struct ContainerState {
    pub started: bool,
    pub ready: bool,
    pub restarts: u16,
    /// Why it does not run.
    pub message: String,
    /// It was asked to stop, and has.
    pub ended: bool,
}

/// A supervised process. Dropping this kills it.
pub(in crate::nodes) struct SupervisedProcess {
    state: watch::Receiver<ContainerState>,
    grace: watch::Sender<Option<Duration>>,
}

impl SupervisedProcess {
    /// The pod's UID goes to `changed` whenever its state changes.
    pub fn start(
        client: &Client,
        registry: &Arc<NodeRegistry>,
        image: &Arc<ShoalImage>,
        pod: &pod::Pod,
        changed: &mpsc::UnboundedSender<Uid>,
    ) -> Self {
        let ((report, state), (grace, stop)) =
            (watch::channel(ContainerState::default()), watch::channel(None));
        let supervisor = Supervisor {
            pods: Api::namespaced(client.clone(), &pod.metadata.namespace),
            registry: registry.clone(),
            image: image.clone(),
            file_stem: file_stem(&pod.metadata.namespace, &pod.metadata.name),
            name: pod.metadata.name.clone(),
            node: pod.spec.node_name.clone(),
            uid: Uid::of(pod),
            report,
            changed: changed.clone(),
        };
        tokio::spawn(supervisor.run(stop));
        Self { state, grace }
    }

    pub fn state(&self) -> ContainerState {
        self.state.borrow().clone()
    }

    /// Sends SIGTERM, and SIGKILL after `grace`.
    pub fn stop(&self, grace: Duration) {
        self.grace.send_replace(Some(grace));
    }
}

struct Supervisor {
    pods: Api<Pod>,
    registry: Arc<NodeRegistry>,
    image: Arc<ShoalImage>,
    file_stem: String,
    name: String,
    node: String,
    uid: Uid,
    report: watch::Sender<ContainerState>,
    changed: mpsc::UnboundedSender<Uid>,
}

impl Supervisor {
    async fn run(self, mut stop: watch::Receiver<Option<Duration>>) {
        match self.image.slot(&self.file_stem) {
            Ok(slot) => {
                let _occupied = slot.occupied.lock().await;
                let grace = tokio::select! {
                    biased;
                    grace = stop.wait_for(Option::is_some) => grace.ok().and_then(|it| *it),
                    () = self.keep_running(&slot) => None,
                };
                self.update(|state| state.ready = false);
                end(&slot, grace.unwrap_or_default(), &mut stop).await;
                let _ = fs::remove_dir_all(self.image.dir.join(&self.file_stem));
            }
            Err(error) => self.update(|state| state.message = error.to_string()),
        }
        self.update(|state| state.ended = true);
    }

    fn update(&self, edit: impl FnOnce(&mut ContainerState)) {
        let before = self.report.borrow().clone();
        self.report.send_modify(edit);
        if *self.report.borrow() != before {
            let _ = self.changed.send(self.uid.clone());
        }
    }

    async fn keep_running(&self, slot: &PodSlot) {
        let mut backoff = TICK;
        loop {
            while !self.registry.is_alive(&self.node) {
                sleep(TICK).await;
            }
            let Err(error) = self.run_once(slot).await;
            if let Some(process) = slot.running.lock().take() {
                let _ = process.signal(Signal::Kill);
            }
            let was_ready = self.report.borrow().ready;
            self.update(|state| (state.ready, state.message) = (false, format!("{error:#}")));
            backoff = if was_ready { PROBE_PERIOD } else { LONGEST_BACKOFF.min(backoff * 2) };
            sleep(backoff).await;
        }
    }

    async fn run_once(&self, slot: &PodSlot) -> Result<std::convert::Infallible> {
        let pod = self.pods.get(&self.name).await?;
        let container = pod.spec.as_ref().and_then(|spec| spec.containers.first());
        let container =
            container.filter(|_| pod.uid().as_deref() == Some(&*self.uid.0)).context("it is gone")?;
        let (client, dir) = (self.pods.clone().into_client(), self.image.dir.join(&self.file_stem));
        let (root, kubeconfig) = (dir.join("root"), dir.join("kubeconfig"));

        let files = mounted(&client, &self.image.host, &pod, container).await?;
        let trusted = self.image.host.get(Path::new(HOST_KUBECONFIG));
        let kubeconfigs =
            files.iter().filter(|(_, bytes)| Some(*bytes) == trusted).map(|(path, _)| path.clone());
        let listeners = Listeners { grpc: slot.ports[0].addr(), http: slot.ports[1].addr() };
        let environment =
            PodEnvironment { root: &root, kubeconfigs: &Vec::from_iter(kubeconfigs), listeners };
        let invocation = invocation(&pod, container, &environment)?;
        write(&root, &files)?;
        fs::write(&kubeconfig, account_kubeconfig(&self.image.server, &root.join(ACCOUNT_DIR)))?;

        let mut command = Command::new(&self.image.program);
        let inherited = |name: &str| name.starts_with("OTEL_") || name.starts_with("RUST_");
        command.env_clear().envs(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(inherited)));
        command.envs(invocation.log_filter.map(|filter| ("RUST_LOG", filter)));
        // In-cluster configuration has a fixed path, so a kubeconfig leads to the same files.
        command.env("KUBECONFIG", kubeconfig).current_dir(&root).args(invocation.args);
        let log = self.image.dir.join(format!("{}.log", self.file_stem));
        let process = Arc::new(Process::spawn(command, Output::Log(log))?);
        *slot.running.lock() = Some(PodProcess { process: process.clone(), listeners });
        self.update(|state| {
            state.restarts = state.restarts.saturating_add(state.started.into());
            (state.started, state.message) = (true, String::new());
        });

        let (mut probe_at, mut remount_at) = (Instant::now(), Instant::now() + REMOUNT);
        loop {
            if let Some(status) = process.exit_status()? {
                // A usage text may follow the cause.
                let tail = process.log_tail(8);
                let cause =
                    tail.lines().rfind(|line| line.starts_with("error:")).filter(|_| status.code() > Some(0));
                bail!("the process ended ({status}) {}", cause.unwrap_or_default());
            }
            if !self.registry.is_alive(&self.node) {
                bail!("its node lost power");
            }
            if Instant::now() >= probe_at {
                let ready = match &invocation.readiness {
                    Some(path) => probe(listeners.http, path).await,
                    None => true,
                };
                self.update(|state| state.ready = ready);
                probe_at = Instant::now() + if ready { PROBE_PERIOD } else { TICK };
            }
            if Instant::now() >= remount_at {
                remount_at += REMOUNT;
                // A failure leaves the old files, as on a real node. A kubeconfig must stay the one that was checked.
                if let Ok(mut fresh) = mounted(&client, &self.image.host, &pod, container).await {
                    fresh.retain(|path, _| !environment.kubeconfigs.contains(path));
                    write(&root, &fresh)?;
                }
            }
            sleep(TICK).await;
        }
    }
}

/// Stops the slot's process. If the pod is removed by force meanwhile, the grace ends with it.
async fn end(slot: &PodSlot, grace: Duration, stop: &mut watch::Receiver<Option<Duration>>) {
    let Some(process) = slot.running.lock().clone() else { return };
    if !grace.is_zero() {
        tokio::select! {
            _ = timeout(grace, process.stop(Signal::Term)) => {}
            _ = stop.wait_for(|grace| *grace == Some(Duration::ZERO)) => {}
        }
    }
    let _ = process.stop(Signal::Kill).await;
    *slot.running.lock() = None;
}

fn write(root: &Path, files: &Files) -> Result<()> {
    fs::create_dir_all(root)?;
    for (path, bytes) in files {
        let target = root.join(path.strip_prefix("/")?);
        // The process may read at any moment, so a file is replaced whole.
        let written = fs::create_dir_all(target.parent().unwrap_or(root))
            .and_then(|()| fs::write(root.with_extension("new"), bytes))
            .and_then(|()| fs::rename(root.with_extension("new"), &target));
        written.with_context(|| format!("cannot mount {}", path.display()))?;
    }
    Ok(())
}

fn account_kubeconfig(server: &str, account: &Path) -> String {
    let file = |name| account.join(name).to_string_lossy().into_owned();
    let cluster = json!({"server": server, "certificate-authority": file("ca.crt")});
    crate::pki::kubeconfig(cluster, json!({"tokenFile": file("token")}))
}

async fn probe(address: SocketAddr, path: &str) -> bool {
    let status_line = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut line = [0; "HTTP/1.0 200".len()];
        stream.read_exact(&mut line).await.map(|_| line)
    };
    matches!(timeout(PROBE_TIMEOUT, status_line).await, Ok(Ok(line)) if line.ends_with(b" 200"))
}
