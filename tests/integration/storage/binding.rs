//! Binding beside the real scheduler, across a switch of managers, and while replicas die.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{PersistentVolume as Volume, PersistentVolumeClaim as Claim};
use k8s_openapi::api::storage::v1::StorageClass;
use shoal_harness::pod_template;
use shoal_sandbox::{CSI_DRIVER, Signal};

use super::*;
use crate::owner_failures::kill_then_freeze_owners;

const PHASE: &str = "/status/phase";

async fn volume(cluster: &Cluster, name: &str, class: &str, affinity: Value) -> Result<Value> {
    let spec = json!({
        "storageClassName": class, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
        "csi": {"driver": CSI_DRIVER, "volumeHandle": name}, "nodeAffinity": affinity,
    });
    cluster.create::<Volume>("", &json!({"metadata": {"name": name}, "spec": spec})).await
}

async fn claim(cluster: &Cluster, name: &str, class: &str) -> Result<Value> {
    let size = json!({"requests": {"storage": "1Gi"}});
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": size});
    cluster.create::<Claim>(NS, &json!({"metadata": {"name": name}, "spec": spec})).await
}

/// Runs a pod on a new claim of a class that waits for it, and returns the pod's node and the claim.
async fn consume(cluster: &Cluster, name: &str, class: &str) -> Result<(Value, Value)> {
    claim(cluster, name, class).await?;
    cluster.wait_for_event(NS, name, "WaitForFirstConsumer").await?;
    cluster.wait_for::<Claim>(NS, name, "/spec/volumeName", Value::Null).await?;
    let mut pod = pod_template(name);
    pod["metadata"]["name"] = name.into();
    pod["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    cluster.create::<Pod>(NS, &pod).await?;
    let node = cluster.wait_for::<Pod>(NS, name, PHASE, "Running").await?["spec"]["nodeName"].take();
    Ok((node, cluster.wait_for::<Claim>(NS, name, PHASE, "Bound").await?))
}

#[tokio::test]
async fn scheduled_volumes_stay_attached_when_kcm_and_shoal_take_turns() -> Result<()> {
    const CONTROLLERS: &str =
        "--controllers=serviceaccount,nodelifecycle,attachdetach,persistentvolume-binder";
    let flags = [CONTROLLERS, "--leader-elect=false"];
    let cluster = Cluster::bare(Cluster::sandbox().scheduler(true).csi(true)).await?;
    for (name, provisioner) in [("late", CSI_DRIVER), ("local", "kubernetes.io/no-provisioner")] {
        let class = json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"});
        cluster.create::<StorageClass>("", &class).await?;
    }
    let kcm = cluster.start_kcm(&flags).await?;
    cluster.namespace("ready").await?;
    consume(&cluster, "by-kcm", "late").await?;
    kcm.stop(Signal::Kill).await?;

    cluster.start_ring(2, &flags).await?;
    let host = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-2"]});
    volume(
        &cluster,
        "near",
        "local",
        json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [host]}]}}),
    )
    .await?;
    let ((node, provisioned), (host, matched)) =
        tokio::try_join!(consume(&cluster, "provisioned", "late"), consume(&cluster, "matched", "local"))?;
    assert_eq!(provisioned["metadata"]["annotations"]["volume.kubernetes.io/selected-node"], node);
    assert_eq!([&host, &matched["spec"]["volumeName"]], ["node-2", "near"]);
    cluster.stop_ring().await?;

    // Each manager has looked at all disks by the time that it has attached a new one.
    let _kcm = cluster.start_kcm(&flags).await?;
    consume(&cluster, "by-kcm-again", "late").await?;
    let mut writes = cluster.audit()?;
    writes.retain(|it| it.object.resource == "volumeattachments" && it.verb == "delete");
    assert_eq!((writes, cluster.created("volumeattachments", "")?), (vec![], 4));
    let nodes = cluster.list::<Node>("", "").await?;
    assert_eq!(nodes.iter().filter_map(|it| it["status"]["volumesAttached"].as_array()).flatten().count(), 4);
    let mut reports = cluster.writes()?;
    reports.retain(|(_, event)| {
        event.user.ends_with("attachdetach-controller")
            && event.object.resource == "nodes"
            && event.succeeded()
    });
    assert_eq!(reports.len(), 2, "shoal rewrote what KCM had reported: {reports:?}");
    Ok(())
}

#[tokio::test]
async fn no_volume_is_given_twice_while_replicas_die_or_freeze() -> Result<()> {
    const BATCH: usize = 8;
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    // Two more than are needed, so that a claim could take a second.
    let add = async |index| volume(&cluster, &format!("v-{index}"), "pool", Value::Null).await;
    try_join_all((0..2 * BATCH + 2).map(add)).await?;
    let flags =
        ["--controllers=serviceaccount,persistentvolume-binder", "--kube-api-qps=10", "--kube-api-burst=1"];
    cluster.start_ring(3, &flags).await?;
    for index in 0..2 * BATCH + 2 {
        cluster.wait_for::<Volume>("", &format!("v-{index}"), PHASE, "Available").await?;
    }
    let count = async |pointer: &str, least: usize| {
        until(&format!("{least} volumes with {pointer}"), async || {
            let mut volumes = cluster.list::<Volume>("", "").await?;
            volumes.retain(|it| it.pointer(pointer).is_some());
            ensure!(volumes.len() >= least, "{}", volumes.len());
            Ok(volumes)
        })
        .await
    };
    let add = async |index| claim(&cluster, &format!("c-{index}"), "pool").await;
    let bound = async |index| cluster.wait_for::<Claim>(NS, &format!("c-{index}"), PHASE, "Bound").await;
    let key = ["UnboundClaims", "pool"];
    kill_then_freeze_owners(&cluster, key, BATCH, add, async |least| count("/spec/claimRef", least).await)
        .await?;

    let claims = try_join_all((0..2 * BATCH).map(bound)).await?;
    let asked = claims.iter().map(|it| format!("{} {}", it["metadata"]["uid"], it["spec"]["volumeName"]));
    let volumes = count("/spec/claimRef", 0).await?;
    let given =
        volumes.iter().map(|it| format!("{} {}", it["spec"]["claimRef"]["uid"], it["metadata"]["name"]));
    assert_eq!(BTreeSet::from_iter(asked), BTreeSet::from_iter(given));
    Ok(())
}
