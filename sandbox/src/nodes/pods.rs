//! Watches all pods and carries out each one's [`plan`].

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::Ipv4Addr,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::{AsyncBufReadExt, StreamExt};
use http::{Method, Request, StatusCode, header::CONTENT_TYPE};
use kube::Client;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    NodeRegistry,
    image::{SupervisedProcess, is_shoal},
    plan::{Step, plan},
    pod::{Metadata, Pod},
    timestamp,
};

const RETRY: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Timers are set no further ahead than this, so that no annotation overflows the clock.
const LONGEST_TIMER: Duration = Duration::from_secs(3600);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Uid(pub(super) Arc<str>);

impl Uid {
    pub(super) fn of(pod: &Pod) -> Self {
        Self(pod.metadata.uid.as_str().into())
    }
}

enum PodChange {
    Listed(Vec<Pod>),
    Changed(Box<Pod>),
    Deleted(Uid),
}

#[derive(Default)]
struct PodEntry {
    pod: Pod,
    running_since: Option<Instant>,
    writing: bool,
    /// A write has outdated the cached pod, and the watch has yet to bring the new one.
    stale: bool,
    /// Only a pod of shoal's image has one.
    container: Option<SupervisedProcess>,
}

struct PodSimulator {
    client: Client,
    /// Where supervised processes report that their state has changed.
    container_changed: mpsc::UnboundedSender<Uid>,
    registry: Arc<NodeRegistry>,
    bind: bool,
    pods: HashMap<Uid, PodEntry>,
    queue: VecDeque<Uid>,
    timers: BTreeSet<(Instant, Uid)>,
    /// How many pods have been bound, which picks the next node in round-robin order.
    bound: usize,
    /// How many pods have started, which gives each its own addresses.
    started: u32,
}

pub(super) async fn run(client: Client, registry: Arc<NodeRegistry>, bind: bool, max_in_flight: usize) {
    let (sender, mut changes) = mpsc::unbounded_channel();
    tokio::spawn(watch(client.clone(), sender));
    let (pods, queue, timers) = Default::default();
    let (container_changed, mut container_changes) = mpsc::unbounded_channel();
    let mut simulator = PodSimulator {
        client: client.clone(),
        container_changed,
        registry: registry.clone(),
        bind,
        pods,
        queue,
        timers,
        bound: 0,
        started: 0,
    };
    let mut writes = JoinSet::new();
    loop {
        while writes.len() < max_in_flight
            && let Some(uid) = simulator.queue.pop_front()
        {
            if let Some(request) = simulator.next_request(&uid) {
                let client = client.clone();
                writes.spawn(async move { (uid, send(&client, request).await) });
            }
        }
        let wake = simulator.timers.first().map_or_else(|| Instant::now() + LONGEST_TIMER, |&(at, _)| at);
        tokio::select! {
            biased;
            Some(change) = changes.recv() => simulator.observe(change),
            Some(Ok((uid, settled))) = writes.join_next() => simulator.finish(uid, settled),
            Some(uid) = container_changes.recv() => simulator.queue.push_back(uid),
            () = registry.recheck_pods.notified() => simulator.queue.extend(simulator.pods.keys().cloned()),
            () = sleep_until(wake) => simulator.queue.extend(simulator.timers.pop_first().map(|(_, uid)| uid)),
        }
    }
}

impl PodSimulator {
    fn observe(&mut self, change: PodChange) {
        match change {
            PodChange::Listed(pods) => {
                let listed: BTreeSet<_> = pods.iter().map(Uid::of).collect();
                self.pods.retain(|uid, _| listed.contains(uid));
                pods.into_iter().for_each(|pod| self.update(pod));
            }
            PodChange::Changed(pod) => self.update(*pod),
            PodChange::Deleted(uid) => drop(self.pods.remove(&uid)),
        }
    }

    fn update(&mut self, pod: Pod) {
        let uid = Uid::of(&pod);
        let entry = self.pods.entry(uid.clone()).or_default();
        if pod.status.phase == "Running" {
            entry.running_since.get_or_insert_with(Instant::now);
        }
        (entry.pod, entry.stale) = (pod, false);
        self.queue.push_back(uid);
    }

    fn finish(&mut self, uid: Uid, settled: bool) {
        let Some(entry) = self.pods.get_mut(&uid) else { return };
        entry.writing = false;
        if settled {
            self.queue.push_back(uid);
        } else {
            entry.stale = false;
            self.timers.insert((Instant::now() + RETRY, uid));
        }
    }

    fn next_request(&mut self, uid: &Uid) -> Option<Request<Vec<u8>>> {
        let entry = self.pods.get_mut(uid).filter(|entry| !entry.writing && !entry.stale)?;
        let pod = &entry.pod;
        let Metadata { name, resource_version, .. } = &pod.metadata;
        let kubelets = self.registry.kubelets.lock();
        let request = if pod.spec.node_name.is_empty() {
            if !self.bind || pod.is_finished() || pod.metadata.deletion_grace_period_seconds.is_some() {
                return None;
            }
            let fitting = kubelets.iter().filter(|(name, node)| node.alive && pod.fits(name, &node.labels));
            let (node, _) = fitting.clone().nth(self.bound.checked_rem(fitting.count())?)?;
            self.bound += 1;
            let binding =
                json!({"metadata": {"name": name, "uid": pod.metadata.uid}, "target": {"name": node}});
            request(Method::POST, pod, "/binding", &binding)
        } else {
            let host: Ipv4Addr = kubelets.get(&pod.spec.node_name).filter(|node| node.alive)?.ip;
            if pod.needs_mounts()
                && self.registry.mounted.lock().iter().any(|it| !it.contains(&pod.metadata.uid))
            {
                return None;
            }
            match (&entry.container, pod.metadata.deletion_grace_period_seconds, &self.registry.image) {
                (Some(container), Some(grace), _) => {
                    container.stop(Duration::from_secs(grace.unsigned_abs()).min(LONGEST_TIMER));
                }
                (None, None, Some(image))
                    if !pod.is_finished()
                        && matches!(&*pod.spec.containers, [only] if is_shoal(&only.image)) =>
                {
                    entry.container = Some(SupervisedProcess::start(
                        &self.client,
                        &self.registry,
                        image,
                        pod,
                        &self.container_changed,
                    ));
                }
                _ => {}
            }
            let age = entry.running_since.map_or(Duration::ZERO, |since| since.elapsed());
            match plan(pod, age, entry.container.as_ref().map(SupervisedProcess::state)) {
                Step::Wait(age) => {
                    let since = entry.running_since?;
                    self.timers.insert((since + age?.min(since.elapsed() + LONGEST_TIMER), uid.clone()));
                    return None;
                }
                Step::Report(report) => {
                    self.started += u32::from(pod.status.pod_ip.is_none());
                    let status = report.status(pod, host, self.started, &timestamp());
                    // The version keeps a late report from undoing what someone else wrote.
                    let patch = json!({"metadata": {"resourceVersion": resource_version}, "status": status});
                    request(Method::PATCH, pod, "/status", &patch)
                }
                Step::Delete => {
                    let options =
                        json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.metadata.uid}});
                    request(Method::DELETE, pod, "", &options)
                }
            }
        }?;
        (entry.writing, entry.stale) = (true, true);
        Some(request)
    }
}

fn request(method: Method, pod: &Pod, subresource: &str, body: &Value) -> Option<Request<Vec<u8>>> {
    let Metadata { namespace, name, .. } = &pod.metadata;
    let format =
        if method == Method::PATCH { "application/strategic-merge-patch+json" } else { "application/json" };
    let uri = format!("/api/v1/namespaces/{namespace}/pods/{name}{subresource}?fieldManager=kubelet");
    Request::builder()
        .method(method)
        .uri(uri)
        .header(CONTENT_TYPE, format)
        .body(body.to_string().into_bytes())
        .ok()
}

/// Returns whether the pod has changed, by this write or by another, so that the watch will tell of it.
async fn send(client: &Client, request: Request<Vec<u8>>) -> bool {
    let uri = request.uri().clone();
    let exchange = async {
        let response = client.send(request.map(Into::into)).await?;
        // Reading the body to its end lets the connection be used again.
        Ok::<_, kube::Error>((response.status(), response.into_body().collect_bytes().await?))
    };
    let Ok(Ok((code, body))) = timeout(REQUEST_TIMEOUT, exchange).await else { return false };
    let settled = code.is_success() || code == StatusCode::CONFLICT || code == StatusCode::NOT_FOUND;
    if !settled {
        tracing::warn!(%uri, %code, answer = %String::from_utf8_lossy(&body), "a simulated node's write was refused");
    }
    settled
}

async fn watch(client: Client, changes: mpsc::UnboundedSender<PodChange>) {
    loop {
        if let Err(error) = list_and_watch(&client, &changes).await {
            tracing::debug!(%error, "the simulated nodes lost their watch");
        }
        sleep(RETRY).await;
    }
}

async fn list_and_watch(client: &Client, changes: &mpsc::UnboundedSender<PodChange>) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct List {
        metadata: Metadata,
        items: Vec<Pod>,
    }
    #[derive(Deserialize)]
    #[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
    enum Event {
        Added(Box<Pod>),
        Modified(Box<Pod>),
        Deleted(Box<Pod>),
        Error(Value),
    }
    let get = |query: &str| Request::get(format!("/api/v1/pods{query}")).body(Vec::new());
    let list: List = client.request(get("")?).await?;
    changes.send(PodChange::Listed(list.items))?;
    let query = format!("?watch=true&resourceVersion={}", list.metadata.resource_version);
    let mut lines = pin!(client.request_stream(get(&query)?).await?.lines());
    while let Some(line) = lines.next().await {
        changes.send(match serde_json::from_str(&line?)? {
            Event::Added(pod) | Event::Modified(pod) => PodChange::Changed(pod),
            Event::Deleted(pod) => PodChange::Deleted(Uid::of(&pod)),
            Event::Error(status) => anyhow::bail!("{}", status["message"]),
        })?;
    }
    Ok(())
}
