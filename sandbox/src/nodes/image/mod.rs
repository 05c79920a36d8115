//! Runs the pods of shoal's own image as local processes. No other image ever runs.

mod command;
mod supervisor;
mod volumes;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    net::SocketAddr,
    ops::Deref,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;

pub(super) use self::supervisor::{ContainerState, SupervisedProcess};
use crate::{
    Port, Process, Result, Signal, User,
    error::ActionContext,
    free_port,
    pki::{CA_CERT, CA_KEY, SERVICE_ACCOUNT_KEY},
};

/// Where a kubeadm node keeps the controller manager's kubeconfig.
const HOST_KUBECONFIG: &str = "/etc/kubernetes/controller-manager.conf";

/// Whether an image is shoal's, from whichever registry and with whichever tag.
pub(super) fn is_shoal(image: &str) -> bool {
    let untagged = image.split('@').next().and_then(|it| it.rsplit('/').next()?.split(':').next());
    untagged == Some("shoal")
}

/// The process of one of shoal's pods, to which it dereferences.
#[derive(Debug, Clone)]
pub struct PodProcess {
    process: Arc<Process>,
    listeners: command::Listeners,
}

impl Deref for PodProcess {
    type Target = Process;
    fn deref(&self) -> &Process {
        &self.process
    }
}

impl PodProcess {
    /// The loopback address that stands for its `--grpc-bind`.
    pub fn grpc(&self) -> SocketAddr {
        self.listeners.grpc
    }

    /// The loopback address that stands for its `--http-bind`.
    pub fn http(&self) -> SocketAddr {
        self.listeners.http
    }
}

/// What stands in for the image and for the nodes' disks.
pub(crate) struct ShoalImage {
    program: PathBuf,
    /// Holds the logs, and a directory for each pod.
    dir: PathBuf,
    server: String,
    /// The files that a `hostPath` volume can reach.
    host: BTreeMap<PathBuf, Vec<u8>>,
    slots: Mutex<HashMap<String, Arc<PodSlot>>>,
}

/// What successive pods of one name share, so that a replica keeps its addresses.
struct PodSlot {
    ports: [Port; 2],
    /// Locked while a pod exists, so that the next pod of that name waits for the ports.
    occupied: tokio::sync::Mutex<()>,
    running: Mutex<Option<PodProcess>>,
}

impl ShoalImage {
    /// The nodes get the sandbox's keys and the controller manager's kubeconfig, where kubeadm would put them.
    pub(crate) fn new(program: &Path, sandbox: &Path, controller_manager: &User) -> Result<Self> {
        let read = |file: &Path| fs::read(file).during(format_args!("read {}", file.display()));
        let mut host = BTreeMap::from([(HOST_KUBECONFIG.into(), read(controller_manager.kubeconfig())?)]);
        for name in [CA_CERT, CA_KEY, SERVICE_ACCOUNT_KEY, "front-proxy-ca.crt"] {
            host.insert(Path::new("/etc/kubernetes/pki").join(name), read(&sandbox.join(name))?);
        }
        Ok(Self {
            program: path::absolute(program).during("find shoal's program")?,
            dir: sandbox.join("pods"),
            server: controller_manager.config().cluster_url.to_string().trim_end_matches('/').to_owned(),
            host,
            slots: Mutex::default(),
        })
    }

    pub(super) fn process(&self, namespace: &str, name: &str) -> Option<PodProcess> {
        self.slots.lock().get(&file_stem(namespace, name))?.running.lock().clone()
    }

    pub(super) fn kill_all(&self) {
        for process in self.slots.lock().values().filter_map(|slot| slot.running.lock().take()) {
            let _ = process.signal(Signal::Kill);
        }
    }

    fn slot(&self, file_stem: &str) -> Result<Arc<PodSlot>> {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get(file_stem) {
            return Ok(slot.clone());
        }
        let slot = PodSlot {
            ports: [free_port()?, free_port()?],
            occupied: Default::default(),
            running: Mutex::default(),
        };
        Ok(slots.entry(file_stem.to_owned()).or_insert(Arc::new(slot)).clone())
    }
}

/// Names a pod's files. Neither part can hold an underscore or a slash.
fn file_stem(namespace: &str, name: &str) -> String {
    format!("{namespace}_{name}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_shoals_image_counts() {
        let ours =
            ["shoal", "shoal:0.1.0", "registry.example:5000/team/shoal:1", "a.example/shoal@sha256:0f"];
        let others =
            ["", "nginx", "shoal/nginx", "shoal:5000/nginx", "my-shoal:1", "shoal-demo", "app:shoal"];
        assert!(ours.into_iter().all(super::is_shoal) && !others.into_iter().any(super::is_shoal));
    }
}
