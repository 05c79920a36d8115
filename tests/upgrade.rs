//! shoal takes a cluster over from KCM 1.31, gives it back, and stays in charge through an upgrade to 1.34.

#[path = "integration/apps/handover.rs"]
mod handover;
#[path = "integration/apps/workloads.rs"]
mod workloads;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use k8s_openapi::api::storage::v1::VolumeAttributesClass;
use serde_json::json;
use shoal_harness::{Cluster, pod_template};
use shoal_sandbox::Release;

use self::handover::{KCM, managers_in_order, to_shoal};
use self::workloads::{install, touch_workloads, undisturbed};

const RANGES: &[&str] = &["--allocate-node-cidrs", "--cluster-cidr=10.244.0.0/16"];
const WAITING: [&str; 3] =
    ["resourceclaim-controller", "service-cidr-controller", "volumeattributesclass-protection-controller"];

#[tokio::test]
async fn from_kcm_1_31_and_back_and_on_to_1_34() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox().release(Release::V1_31)).await?;
    let kcm = cluster.start_kcm(&[KCM, RANGES].concat()).await?;
    install(cluster, "shop").await?;

    let since = Timestamp::now();
    to_shoal(cluster, kcm, RANGES).await?;
    let kcm = cluster.start_standby_kcm(&[KCM, RANGES].concat()).await?;
    touch_workloads(cluster, "shop", 2).await?;
    install(cluster, "later").await?;
    let later = Timestamp::now();
    cluster.stop_ring().await?;
    tokio::try_join!(touch_workloads(cluster, "shop", 3), touch_workloads(cluster, "later", 3))?;
    to_shoal(cluster, kcm, RANGES).await?;

    let replicas = cluster.replicas();
    for replica in &replicas {
        let log = replica.log();
        let waits: Vec<_> =
            log.lines().filter(|line| line.contains("waits until the API server serves")).collect();
        let is_named = |name: &&str| waits.iter().any(|line| line.contains(name));
        ensure!(waits.len() == WAITING.len() && WAITING.iter().all(is_named), "{waits:#?}");
        assert_eq!(replica.http("/readyz").await?.0, 200);
    }

    // The garbage collector waits for every cache that can be filled.
    cluster.create::<ReplicaSet>("default", &shoal_harness::replica_set("orphans", 1)).await?;
    cluster.wait_for::<ReplicaSet>("default", "orphans", "/status/replicas", 1).await?;
    cluster.kubectl(&["delete", "replicaset", "orphans", "--cascade=orphan", "--timeout=90s"]).await?;
    // Node IPAM reads ServiceCIDRs, and does without them. The taint keeps the DaemonSets off the node.
    let node =
        json!({"metadata": {"name": "late"}, "spec": {"taints": [{"key": "x", "effect": "NoSchedule"}]}});
    cluster.create::<Node>("", &node).await?;
    cluster.wait_for::<Node>("", "late", "/spec/podCIDR", "10.244.3.0/24").await?;

    cluster.upgrade(Release::V1_34).await?;
    tokio::try_join!(touch_workloads(cluster, "shop", 4), touch_workloads(cluster, "later", 4))?;
    new_kinds_are_served(cluster).await?;
    undisturbed(cluster, "shop", since)?;
    undisturbed(cluster, "later", later)?;
    assert_eq!(managers_in_order(cluster)?, ["KCM", "shoal", "KCM", "shoal"]);
    assert!(replicas.iter().all(|replica| matches!(replica.exit_status(), Ok(None))));
    Ok(())
}

/// Each controller that waited now does its work.
async fn new_kinds_are_served(cluster: &Cluster) -> Result<()> {
    let range = json!({"metadata": {"name": "extra"}, "spec": {"cidrs": ["10.97.0.0/24"]}});
    cluster.create::<ServiceCIDR>("", &range).await?;
    cluster.wait_for::<ServiceCIDR>("", "extra", "/status/conditions/0/status", "True").await?;

    let class =
        json!({"metadata": {"name": "gold"}, "driverName": "disk.example", "parameters": {"iops": "1"}});
    cluster.create::<VolumeAttributesClass>("", &class).await?;
    cluster.delete::<VolumeAttributesClass>("", "gold").await?;
    cluster.wait_gone::<VolumeAttributesClass>("", "gold").await?;

    let template = json!({"metadata": {"name": "gpu"}, "spec": {"spec": {}}});
    cluster.create::<ResourceClaimTemplate>("default", &template).await?;
    let mut pod = pod_template("gpu");
    pod["metadata"]["name"] = "gpu".into();
    pod["spec"]["resourceClaims"] = json!([{"name": "own", "resourceClaimTemplateName": "gpu"}]);
    cluster.create::<Pod>("default", &pod).await?;
    cluster.wait_for::<Pod>("default", "gpu", "/status/resourceClaimStatuses/0/name", "own").await.map(drop)
}
