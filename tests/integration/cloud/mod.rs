//! The cloud controllers over the `static` provider.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Node, Service};
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};

use crate::owner_failures::kill_then_freeze_owners;

const EXAMPLE: &str = include_str!("../../../examples/machines.yaml");
const ADDRESS: &str = "/status/loadBalancer/ingress/0/ip";

async fn start(config: &str, more: &[&str]) -> Result<(Cluster, PathBuf)> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    let file = cluster.dir().join("machines.yaml");
    fs::write(&file, config)?;
    let flags = [
        "--controllers=cloud-node,cloud-node-lifecycle,route,service,serviceaccount",
        "--cloud-provider=static",
        &format!("--cloud-config={}", file.display()),
        "--node-monitor-period=500ms",
    ];
    cluster.start_ring(3, &[&flags, more].concat()).await?;
    Ok((cluster, file))
}

pub async fn register(cluster: &Cluster, name: &str, ready: &str) -> Result<Value> {
    let taint = json!({"key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule"});
    let node = json!({
        "metadata": {"name": name},
        "spec": {"taints": [taint], "podCIDRs": ["10.244.1.0/24"]},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    });
    cluster.create::<Node>("", &node).await
}

async fn balancer(cluster: &Cluster, name: &str) -> Result<Value> {
    let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
    cluster.create::<Service>("default", &json!({"metadata": {"name": name}, "spec": spec})).await
}

async fn all_log(cluster: &Cluster, text: &str) -> Result<()> {
    until(&format!("each replica to log {text:?}"), async || {
        ensure!(cluster.replicas().iter().all(|replica| replica.log().contains(text)), "not yet");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn nodes_follow_the_file_and_outlive_its_faults() -> Result<()> {
    let (cluster, file) = start(EXAMPLE, &[]).await?;
    for (name, ready) in [("metal-1", "False"), ("metal-2", "True"), ("metal-3", "False")] {
        register(&cluster, name, ready).await?;
    }
    let node = cluster.wait_for::<Node>("", "metal-1", "/spec/providerID", "static://rack-a/1").await?;
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], "rack-a");
    assert_eq!(node["status"]["addresses"][0], json!({"type": "InternalIP", "address": "192.0.2.11"}));
    assert!(!node["spec"]["taints"].to_string().contains("uninitialized"));
    let hops = "/metadata/annotations/shoal.dev~1next-hops";
    let node = cluster.wait_for::<Node>("", "metal-1", hops, "192.0.2.11").await?;
    assert!(node["status"]["conditions"].to_string().contains("RouteCreated"));
    cluster.wait_for_event("default", "metal-3", "SyncFailed").await?;

    let doomed = EXAMPLE.replace("zone: rack-a", "state: removed");
    let faults = [
        (String::new(), "is empty"),
        (doomed.replace("...", ""), "half-written"),
        (doomed.replace("region", "regoin"), "regoin"),
    ];
    for (text, complaint) in faults {
        fs::write(&file, text)?;
        all_log(&cluster, complaint).await?;
    }
    balancer(&cluster, "web").await?;
    cluster.wait_for::<Service>("default", "web", ADDRESS, "198.51.100.10").await?;

    // The name of the first machine is mistyped, and the third is new.
    let third = "  - {name: metal-3, providerID: 'static://3', state: shutdown}\npools:";
    let edited = doomed.replace("metal-1", "metal-l").replace("pools:", third);
    fs::write(&file, format!("\u{feff}{}", edited.replace('\n', "\r\n")))?;
    all_log(&cluster, "reloaded the cloud config").await?;
    cluster.wait_for::<Node>("", "metal-3", "/spec/providerID", "static://3").await?;
    crate::nodes::wait_for_taint(
        &cluster,
        "metal-3",
        "node.cloudprovider.kubernetes.io/shutdown",
        "NoSchedule",
    )
    .await?;
    assert!(cluster.writes()?.iter().all(|(_, it)| it.verb != "delete" || it.object.resource != "nodes"));

    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    cluster.patch::<Node>("", "metal-2/status", &unready).await?;
    cluster.wait_gone::<Node>("", "metal-2").await?;
    cluster.wait_for_event("default", "metal-2", "DeletingNode").await?;
    cluster.wait_for::<Node>("", "metal-1", hops, "192.0.2.11").await.map(drop)
}

async fn served(cluster: &Cluster, count: usize) -> Result<Vec<String>> {
    until(&format!("{count} Services to have addresses"), async || {
        let services = cluster.list::<Service>("default", "").await?;
        let given: Vec<_> = services.iter().filter_map(|it| Some(it.pointer(ADDRESS)?.to_string())).collect();
        ensure!(given.len() >= count, "{given:?}");
        Ok(given)
    })
    .await
}

#[tokio::test]
async fn no_address_is_given_twice_while_replicas_die_or_freeze() -> Result<()> {
    const BATCH: usize = 16;
    // The rate limit slows the work down, so that a replica can be killed in the middle of it.
    let config = "pools: [{name: p, addresses: [198.51.100.32/27]}]\n";
    let (cluster, _) = start(config, &["--kube-api-qps=8", "--kube-api-burst=1"]).await?;
    let add = async |index| balancer(&cluster, &format!("s-{index}")).await;
    kill_then_freeze_owners(&cluster, ["LoadBalancers", "all"], BATCH, add, async |count| {
        served(&cluster, count).await
    })
    .await?;
    assert_eq!(BTreeSet::from_iter(served(&cluster, 2 * BATCH).await?).len(), 2 * BATCH);
    let writers = cluster.writes()?.into_iter().filter(|(_, it)| it.object.resource == "services");
    assert!(BTreeSet::from_iter(writers.map(|(writer, _)| writer.replica)).len() > 1);

    let address =
        async |name| anyhow::Ok(cluster.get::<Service>("default", name).await?.pointer(ADDRESS).cloned());
    let (first, second) = (address("s-0").await?, address("s-1").await?);
    balancer(&cluster, "late").await?;
    cluster.wait_for_event("default", "late", "SyncLoadBalancerFailed").await?;
    cluster.delete::<Service>("default", "s-0").await?;
    cluster.wait_gone::<Service>("default", "s-0").await?;
    let late = cluster.wait_for::<Service>("default", "late", ADDRESS, first).await?;
    assert_eq!(late["metadata"]["finalizers"], json!(["service.kubernetes.io/load-balancer-cleanup"]));

    cluster.patch::<Service>("default", "s-1", &json!({"spec": {"type": "NodePort"}})).await?;
    cluster.wait_for::<Service>("default", "s-1", "/metadata/finalizers", Value::Null).await?;
    balancer(&cluster, "later").await?;
    cluster.wait_for::<Service>("default", "later", ADDRESS, second).await.map(drop)
}
