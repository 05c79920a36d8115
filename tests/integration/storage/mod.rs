//! A StatefulSet's volumes while its nodes fail. The other storage controllers are in the differential test.

mod binding;
mod detaching;
mod recycling;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, until};

const NS: &str = "default";

#[tokio::test]
async fn a_volume_stays_on_a_silent_node_until_that_is_known_to_be_off() -> Result<()> {
    let cluster =
        Cluster::bare(Cluster::sandbox().nodes(4).csi(true).heartbeat(Duration::from_secs(1))).await?;
    cluster
        .start_ring(
            3,
            &["--node-monitor-grace-period=15s", "--node-monitor-period=1s", "--node-eviction-rate=10"],
        )
        .await?;
    cluster.apply_yaml(include_str!("ledger.yaml"), NS).await?;
    cluster.wait_for::<StatefulSet>(NS, "ledger", "/status/readyReplicas", 2).await?;
    let pods =
        [StatefulPod::find(&cluster, "ledger-0").await?, StatefulPod::find(&cluster, "ledger-1").await?];
    ensure!(pods[0].node != pods[1].node, "both pods are on {}", pods[0].node);

    for stateful in &pods {
        cluster.nodes().stop_heartbeats(&stateful.node)?;
    }
    for stateful in &pods {
        cluster.wait_for::<Pod>(NS, stateful.pod, "/metadata/deletionGracePeriodSeconds", 30).await?;
    }
    // A pod on a healthy node asks for the first volume. Its refusal shows that the controller has looked.
    let mut rival = shoal_harness::pod_template("rival");
    rival["metadata"]["name"] = "rival".into();
    rival["spec"]["volumes"] =
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data-ledger-0"}}]);
    cluster.create::<Pod>(NS, &rival).await?;
    let refusal = cluster.wait_for_event(NS, "rival", "FailedAttachVolume").await?;
    ensure!(refusal.contains("used by pod(s) ledger-0") && refusal.contains("out-of-service"), "{refusal}");
    cluster.delete::<Pod>(NS, "rival").await?;
    cluster.wait_gone::<Pod>(NS, "rival").await?;
    for stateful in &pods {
        ensure!(cluster.get::<Pod>(NS, stateful.pod).await?["metadata"]["uid"] == stateful.uid);
        ensure!(stateful.attached_to(&cluster).await? == [stateful.node.as_str()]);
    }
    ensure!(cluster.created("volumeattachments", "")? == 2);

    let taint = json!({"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"});
    cluster.patch::<Node>("", &pods[0].node, &json!({"spec": {"taints": [taint]}})).await?;
    cluster.patch::<Node>("", &pods[1].node, &json!({"spec": {"taints": [taint]}})).await?;
    // The taint still counts once its Node is deleted.
    cluster.nodes().remove(&pods[1].node).await?;
    for stateful in &pods {
        until("the pod and its volume to move", async || {
            let (pod, nodes) =
                (cluster.get::<Pod>(NS, stateful.pod).await?, stateful.attached_to(&cluster).await?);
            ensure!(
                pod["metadata"]["uid"] != stateful.uid && pod["status"]["phase"] == "Running",
                "{nodes:?}"
            );
            ensure!(
                json!(nodes) == json!([pod["spec"]["nodeName"]]) && nodes[0] != stateful.node,
                "{nodes:?}"
            );
            Ok(())
        })
        .await?;
    }
    ensure!(cluster.created("volumeattachments", "")? == 4);
    Ok(())
}

/// Creates a volume with that spec, and a claim of the same name that is bound to it.
async fn bound_claim(cluster: &Cluster, name: &str, mut spec: Value) -> Result<()> {
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let claim = json!({"volumeName": name, "accessModes": modes, "resources": {"requests": size}});
    (spec["accessModes"], spec["capacity"]) = (modes, size);
    cluster.create::<PersistentVolume>("", &json!({"metadata": {"name": name}, "spec": spec})).await?;
    cluster.create::<PersistentVolumeClaim>(NS, &json!({"metadata": {"name": name}, "spec": claim})).await?;
    cluster.wait_for::<PersistentVolumeClaim>(NS, name, "/status/phase", "Bound").await.map(drop)
}

async fn create_pod(cluster: &Cluster, name: &str, claim: &str, node: &str) -> Result<()> {
    let mut pod = shoal_harness::pod_template(name);
    pod["metadata"]["name"] = name.into();
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]);
    cluster.create::<Pod>(NS, &pod).await.map(drop)
}

/// A pod of the StatefulSet and its volume, as they first ran.
struct StatefulPod {
    pod: &'static str,
    uid: Value,
    node: String,
    volume: Value,
}

impl StatefulPod {
    async fn find(cluster: &Cluster, pod: &'static str) -> Result<Self> {
        let mut found = cluster.get::<Pod>(NS, pod).await?;
        let mut claim = cluster.get::<PersistentVolumeClaim>(NS, &format!("data-{}", name(&found))).await?;
        let node = found["spec"]["nodeName"].as_str().context("no node")?.to_owned();
        Ok(Self {
            pod,
            uid: found["metadata"]["uid"].take(),
            node,
            volume: claim["spec"]["volumeName"].take(),
        })
    }

    async fn attached_to(&self, cluster: &Cluster) -> Result<Vec<String>> {
        let all = cluster.list::<VolumeAttachment>("", "").await?;
        let its =
            all.iter().map(|it| &it["spec"]).filter(|it| it["source"]["persistentVolumeName"] == self.volume);
        Ok(its.filter_map(|it| it["nodeName"].as_str().map(str::to_owned)).collect())
    }
}
