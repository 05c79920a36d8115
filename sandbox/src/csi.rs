//! Simulated storage: a CSI driver's provisioner and attacher, and the kubelets' mounts.
//!
//! It decides nothing that a controller manager decides. Each change starts a round, which reads all storage
//! objects anew: simple, and enough for the few hundred volumes of a test.

mod plan;

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{AsyncBufReadExt, StreamExt, stream};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::Client;
use serde_json::Value;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use self::plan::{StorageState, Write};
use crate::nodes::NodeRegistry;

/// The name of the simulated CSI driver, for volumes written by hand.
pub const CSI_DRIVER: &str = "csi.sandbox.shoal.dev";

const CLAIMS: &str = "/api/v1/persistentvolumeclaims";
const VOLUMES: &str = "/api/v1/persistentvolumes";
const PODS: &str = "/api/v1/pods";
const NODES: &str = "/api/v1/nodes";
const CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
const DRIVERS: &str = "/apis/storage.k8s.io/v1/csidrivers";
const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";

/// The least time between two rounds.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(500);
/// Resuming a node's heartbeats changes no object at once, so rounds also run on this timer.
const RESYNC: Duration = Duration::from_secs(10);
const ROUND_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn run(client: Client, registry: Arc<NodeRegistry>) {
    let changed = Arc::new(Notify::new());
    for path in [CLAIMS, VOLUMES, PODS, NODES, CLASSES, DRIVERS, ATTACHMENTS] {
        tokio::spawn(watch(client.clone(), path, changed.clone()));
    }
    loop {
        let wait = match timeout(ROUND_TIMEOUT, round(&client, &registry)).await {
            Ok(Ok(())) => RESYNC,
            outcome => {
                tracing::debug!(?outcome, "a round of the simulated storage failed");
                RETRY
            }
        };
        sleep(PAUSE).await;
        let _ = timeout(wait, changed.notified()).await;
    }
}

async fn watch(client: Client, path: &str, changed: Arc<Notify>) {
    loop {
        if let Ok(request) = Request::get(format!("{path}?watch=true")).body(Vec::new())
            && let Ok(events) = client.request_stream(request).await
        {
            let mut lines = pin!(events.lines());
            while let Some(Ok(_)) = lines.next().await {
                changed.notify_one();
            }
        }
        sleep(RETRY).await;
    }
}

async fn round(client: &Client, registry: &NodeRegistry) -> anyhow::Result<()> {
    let list = async |path| {
        let mut list: Value = client.request(Request::get(path).body(Vec::new())?).await?;
        anyhow::Ok(list["items"].as_array_mut().map(std::mem::take).unwrap_or_default())
    };
    let (claims, volumes, attachments) = tokio::try_join!(list(CLAIMS), list(VOLUMES), list(ATTACHMENTS))?;
    if claims.is_empty() && volumes.is_empty() && attachments.is_empty() {
        return Ok(());
    }
    let (pods, mut nodes, classes, drivers) =
        tokio::try_join!(list(PODS), list(NODES), list(CLASSES), list(DRIVERS))?;
    nodes.retain(|node| node["metadata"]["name"].as_str().is_some_and(|name| registry.is_alive(name)));
    let (writes, mounted) =
        StorageState { claims, volumes, attachments, pods, nodes, classes, drivers }.plan();
    registry.set_mounted(mounted);
    let outcomes = stream::iter(writes).map(|write| send(client, write)).buffer_unordered(16);
    outcomes.collect::<Vec<_>>().await.into_iter().collect()
}

async fn send(client: &Client, Write { method, path, body }: Write) -> anyhow::Result<()> {
    let format = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, format);
    client.request_text(request.body(body.to_string().into_bytes())?).await?;
    Ok(())
}
