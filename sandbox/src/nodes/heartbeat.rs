//! Registers Nodes and keeps them ready.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};

use super::{Kubelet, NodeRegistry, timestamp};
use crate::binaries::KUBERNETES_VERSION;

pub(super) const LEASE_NAMESPACE: &str = "kube-node-lease";

/// How often a kubelet posts a status that has not changed.
const STATUS_PERIOD: SignedDuration = SignedDuration::from_mins(5);

pub(super) async fn register(client: &Client, name: &str, kubelet: &Kubelet) -> kube::Result<()> {
    let capacity = json!({"cpu": "10000", "memory": "100Ti", "ephemeral-storage": "100Ti", "pods": "100000"});
    let node = json!({
        "metadata": {
            "name": name,
            "labels": kubelet.labels,
            "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
        },
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": conditions(None),
            "addresses": [{"type": "InternalIP", "address": kubelet.ip}, {"type": "Hostname", "address": name}],
            "nodeInfo": {
                "kubeletVersion": format!("v{KUBERNETES_VERSION}"),
                "operatingSystem": "linux",
                "architecture": "amd64",
            },
        },
    });
    let nodes = Api::<Node>::all(client.clone());
    let node = serde_json::from_value(node).map_err(kube::Error::SerdeError)?;
    let node = nodes.create(&PostParams::default(), &node).await?;
    renew_lease(client, name, &node).await
}

pub(super) async fn run(client: Client, registry: Arc<NodeRegistry>, period: Duration) {
    let (client, registry) = (&client, &registry);
    loop {
        tokio::time::sleep(period).await;
        let names: Vec<_> = registry.kubelets.lock().keys().cloned().collect();
        let beats = stream::iter(names).for_each_concurrent(16, |name| async move {
            if !registry.kubelets.lock().get(&name).is_some_and(|kubelet| kubelet.alive) {
                return;
            }
            if let Ok(Err(error)) = tokio::time::timeout(Duration::from_secs(10), beat(client, &name)).await {
                tracing::debug!(node = name, %error, "heartbeat failed");
            }
        });
        beats.await;
    }
}

async fn beat(client: &Client, name: &str) -> kube::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let node = nodes.get(name).await?;
    renew_lease(client, name, &node).await?;
    let reported = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let ready =
        reported.into_iter().find(|condition| condition.type_ == "Ready" && condition.status == "True");
    let last_posted = ready.and_then(|ready| ready.last_heartbeat_time.as_ref());
    if last_posted.is_none_or(|time| Timestamp::now().duration_since(time.0) >= STATUS_PERIOD) {
        let since =
            ready.and_then(|ready| ready.last_transition_time.as_ref()).map(|time| time.0.to_string());
        let patch = Patch::Strategic(json!({"status": {"conditions": conditions(since)}}));
        nodes.patch_status(name, &PatchParams::default(), &patch).await?;
    }
    Ok(())
}

async fn renew_lease(client: &Client, name: &str, node: &Node) -> kube::Result<()> {
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {
            "name": name,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid}],
        },
        "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", Timestamp::now())},
    });
    let leases = Api::<Lease>::namespaced(client.clone(), LEASE_NAMESPACE);
    leases.patch(name, &PatchParams::apply("kubelet").force(), &Patch::Apply(lease)).await.map(drop)
}

fn conditions(healthy_since: Option<String>) -> Value {
    let now = timestamp();
    let healthy = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ];
    Value::from_iter(healthy.map(|(kind, status, reason)| {
        json!({
            "type": kind,
            "status": status,
            "reason": reason,
            "message": "simulated",
            "lastHeartbeatTime": now,
            "lastTransitionTime": healthy_since.as_ref().unwrap_or(&now),
        })
    }))
}
