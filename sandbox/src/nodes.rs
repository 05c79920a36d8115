//! Simulated kubelets: they keep their Nodes alive and run pods, on a thread of their own.

mod heartbeat;
mod image;
mod plan;
mod pod;
mod pods;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
    thread,
    time::Duration,
};

use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, PostParams},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

pub use self::image::PodProcess;
pub(crate) use self::image::ShoalImage;
use crate::{Error, Manifest, Result, User, error::ActionContext};

/// A node to [add](Nodes::add).
#[derive(Debug, Clone)]
#[must_use]
pub struct SimulatedNode {
    name: String,
    labels: BTreeMap<String, String>,
}

impl SimulatedNode {
    /// A Linux node with the labels that a kubelet sets, and room for any test.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { name: name.clone(), labels: BTreeMap::new() }
            .label("kubernetes.io/hostname", name)
            .label("kubernetes.io/os", "linux")
            .label("kubernetes.io/arch", "amd64")
    }

    /// Sets a label.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Sets the label `topology.kubernetes.io/zone`.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        self.label("topology.kubernetes.io/zone", zone)
    }
}

pub(crate) struct NodeSettings {
    /// There is no scheduler, so the nodes bind pods.
    pub(crate) bind: bool,
    pub(crate) csi: bool,
    pub(crate) heartbeat: Duration,
    pub(crate) pod_requests_in_flight: usize,
    pub(crate) image: Option<ShoalImage>,
}

#[derive(Clone)]
struct Kubelet {
    labels: BTreeMap<String, String>,
    ip: Ipv4Addr,
    alive: bool,
}

/// The state of the simulated kubelets, which [`Nodes`] shares with the simulation's thread.
#[derive(Default)]
pub(crate) struct NodeRegistry {
    kubelets: Mutex<BTreeMap<String, Kubelet>>,
    /// Notified when a node joins or resumes, or a volume is mounted, since waiting pods may then start.
    recheck_pods: Notify,
    /// The UIDs of the pods whose claims are mounted; `None` if storage is not simulated.
    mounted: Mutex<Option<BTreeSet<String>>>,
    /// `None` if shoal's pods are simulated like any other.
    image: Option<Arc<ShoalImage>>,
}

impl NodeRegistry {
    pub(crate) fn is_alive(&self, node: &str) -> bool {
        self.kubelets.lock().get(node).is_some_and(|kubelet| kubelet.alive)
    }

    pub(crate) fn set_mounted(&self, pods: BTreeSet<String>) {
        if self.mounted.lock().replace(pods.clone()) != Some(pods) {
            self.recheck_pods.notify_one();
        }
    }
}

/// The simulated nodes of a sandbox.
pub struct Nodes {
    registry: Arc<NodeRegistry>,
    client: Client,
    addresses: Mutex<std::ops::RangeFrom<u32>>,
    /// The thread ends when the sender is dropped.
    thread: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Drop for Nodes {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            // Once it has ended, no process can start.
            let _ = thread.join();
        }
        self.registry.image.iter().for_each(|image| image.kill_all());
    }
}

impl Nodes {
    /// The user as whom all nodes write, as the audit log shows it.
    pub const USER: &str = "sandbox:nodes";

    pub(crate) fn start(user: &User, settings: NodeSettings) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.during("start the nodes' runtime")?;
        let client = {
            let _context = runtime.enter();
            user.client()?
        };
        let registry =
            Arc::new(NodeRegistry { image: settings.image.map(Arc::new), ..NodeRegistry::default() });
        let (stop, stopped) = oneshot::channel();
        runtime.spawn(heartbeat::run(client.clone(), registry.clone(), settings.heartbeat));
        runtime.spawn(pods::run(
            client.clone(),
            registry.clone(),
            settings.bind,
            settings.pod_requests_in_flight,
        ));
        if settings.csi {
            registry.set_mounted(BTreeSet::new());
            runtime.spawn(crate::csi::run(client.clone(), registry.clone()));
        }
        let thread = thread::Builder::new().name("sandbox-nodes".into());
        let thread =
            thread.spawn(move || drop(runtime.block_on(stopped))).during("start the nodes' thread")?;
        // 198.18.0.0/15 is set aside for benchmarks, so it names no real host.
        let addresses = Mutex::new(Ipv4Addr::new(198, 18, 0, 1).to_bits()..);
        Ok(Self { registry, client, addresses, thread: Some((stop, thread)) })
    }

    /// The nodes' names, sorted.
    pub fn names(&self) -> Vec<String> {
        self.registry.kubelets.lock().keys().cloned().collect()
    }

    /// Registers a ready node. It has the `not-ready` taint until a controller lifts that.
    pub async fn add(&self, node: SimulatedNode) -> Result<()> {
        let ip = Ipv4Addr::from_bits(self.addresses.lock().next().unwrap_or_default());
        let kubelet = Kubelet { labels: node.labels, ip, alive: true };
        let registered = heartbeat::register(&self.client, &node.name, &kubelet);
        registered.await.during(format_args!("register node {}", node.name))?;
        self.registry.kubelets.lock().insert(node.name, kubelet);
        self.registry.recheck_pods.notify_one();
        Ok(())
    }

    /// Stops a node's kubelet and deletes its Node and Lease. Its pods are left to the controllers.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.registry.kubelets.lock().remove(name).ok_or_else(|| unknown(name))?;
        let params = DeleteParams::default();
        let nodes = Api::<Node>::all(self.client.clone());
        let leases = Api::<Lease>::namespaced(self.client.clone(), heartbeat::LEASE_NAMESPACE);
        for deleted in
            [nodes.delete(name, &params).await.map(drop), leases.delete(name, &params).await.map(drop)]
        {
            if !matches!(&deleted, Err(kube::Error::Api(status)) if status.is_not_found()) {
                deleted.during(format_args!("delete node {name}"))?;
            }
        }
        Ok(())
    }

    /// Makes a node fall silent, as if it had lost power: it sends no heartbeats and leaves its pods as they are.
    pub fn stop_heartbeats(&self, name: &str) -> Result<()> {
        self.set_alive(name, false)
    }

    /// Brings a silent node back. Its next heartbeat reports it ready.
    pub fn resume_heartbeats(&self, name: &str) -> Result<()> {
        self.set_alive(name, true)?;
        self.registry.recheck_pods.notify_one();
        Ok(())
    }

    /// The process of a pod of [shoal's image](crate::Builder::shoal_image), while it runs.
    pub fn process(&self, namespace: &str, name: &str) -> Option<PodProcess> {
        self.registry.image.as_ref()?.process(namespace, name)
    }

    /// Runs a manifest's pod as a static pod of `node`, and returns its name, which ends in the node's.
    ///
    /// Unlike a real one, it stops when its mirror pod is deleted.
    pub async fn run_static_pod(&self, node: &str, manifest: &Manifest) -> Result<String> {
        let pod = manifest.objects().next().and_then(|pod| serde_json::from_value(pod.clone()).ok());
        let mut pod: Pod =
            pod.ok_or_else(|| Error::Misuse("a static pod's manifest must hold a Pod".into()))?;
        let name = format!("{}-{node}", pod.name_any());
        pod.metadata.name = Some(name.clone());
        pod.annotations_mut().insert("kubernetes.io/config.mirror".into(), "sandbox".into());
        pod.spec.get_or_insert_default().node_name = Some(node.into());
        let pods =
            Api::namespaced(self.client.clone(), pod.metadata.namespace.as_deref().unwrap_or("default"));
        pods.create(&PostParams::default(), &pod).await.during(format_args!("create pod {name}"))?;
        Ok(name)
    }

    fn set_alive(&self, name: &str, alive: bool) -> Result<()> {
        self.registry.kubelets.lock().get_mut(name).ok_or_else(|| unknown(name))?.alive = alive;
        Ok(())
    }
}

fn unknown(name: &str) -> Error {
    Error::Misuse(format!("the sandbox has no node named {name:?}"))
}

/// Now, at the precision of the API's `Time`.
fn timestamp() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
