//! The 2 tests of upstream's `test/e2e/node/taints.go`. Each has a spare node to itself.

use std::time::Instant;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use crate::support::{Object, SPARE_NODES, Scene, pod, push, ready, scenarios};

scenarios! {
    Waiting: evict_each_pod_when_its_toleration_ends, evict_nothing_once_removed;
}

const KEY: &str = "example.com/leave";

async fn run_tolerant_pod(scene: &Scene, name: &str, node: &Object, seconds: u64) -> Result<()> {
    let mut pod = pod(name);
    pod["spec"]["nodeName"] = node.name.as_str().into();
    pod["spec"]["tolerations"] =
        json!([{"key": KEY, "value": "now", "effect": "NoExecute", "tolerationSeconds": seconds}]);
    scene.pods().create(pod).await?.wait(&ready()).await.map(drop)
}

async fn taint(node: &Object) -> Result<()> {
    let now = format!("{:.0}", Timestamp::now());
    let taint = json!({"key": KEY, "value": "now", "effect": "NoExecute", "timeAdded": now});
    node.update(|it| push(&mut it["spec"]["taints"], &taint)).await.map(drop)
}

/// Pods that tolerate a taint for 5 s and for 25 s stay that long, and are both gone within 110 s.
async fn evict_each_pod_when_its_toleration_ends(scene: &Scene) -> Result<()> {
    let (node, pods) = (scene.cluster_wide::<Node>().named(SPARE_NODES[0]), [("brief", 5), ("patient", 25)]);
    for (name, seconds) in pods {
        run_tolerant_pod(scene, name, &node, seconds).await?;
    }
    let (mut watch, start) = (scene.pods().watch().await?, Instant::now());
    taint(&node).await?;
    for (name, seconds) in pods {
        watch.sees_in_order("DELETED", &[name]).await?;
        // The taint's time is rounded down to a second.
        let stayed = start.elapsed().as_secs();
        ensure!((seconds - 1..110).contains(&stayed), "{name} went after {stayed} s");
    }
    Ok(())
}

/// A pod that tolerates a taint for 10 s is still there 75 s after the taint was removed in time.
async fn evict_nothing_once_removed(scene: &Scene) -> Result<()> {
    let node = scene.cluster_wide::<Node>().named(SPARE_NODES[1]);
    run_tolerant_pod(scene, "web", &node, 10).await?;
    let (mut watch, before) = (scene.pods().watch().await?, node.get().await?);
    taint(&node).await?;
    watch.never(5, json!({"type": "DELETED"})).await?;
    node.merge(&json!({"spec": {"taints": before["spec"]["taints"]}})).await?;
    watch.never(75, json!({"type": "DELETED"})).await?;
    scene.pods().expect(1, &ready()).await.map(drop)
}
