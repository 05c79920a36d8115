use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use shoal_sandbox::SimulatedNode;

use super::*;

const NS: &str = "default";

#[tokio::test]
async fn failed_nodes_lose_their_pods_and_live_ones_never_do() -> Result<()> {
    let sandbox = Cluster::sandbox().nodes(2).zones(&["live", "half"]).heartbeat(Duration::from_secs(1));
    let cluster = Cluster::bare(sandbox).await?;
    let flags = [
        "--node-monitor-grace-period=20s",
        "--node-monitor-period=4s",
        "--node-eviction-rate=0.25",
        // On a busy machine the gate would close now and then, which restarts every clock.
        "--member-lease-duration=30s",
    ];
    cluster.start_ring(3, &flags).await?;
    heartbeats_cause_no_reconcile(&cluster).await?;
    tokio::try_join!(
        a_silent_node_is_drained_and_may_come_back(&cluster),
        an_unready_node_that_falls_silent_has_no_ready_pods(&cluster),
        zones_evict_at_their_own_pace(&cluster),
        pods_of_a_node_that_is_gone_are_collected(&cluster),
    )?;
    assert!(cluster.get::<Node>("", "node-0").await?["spec"]["taints"].is_null());
    let judged =
        cluster.writes()?.into_iter().map(|(_, it)| it.object).filter(|it| it.subresource == "status");
    assert_eq!(judged.filter(|it| it.name.starts_with("node-")).count(), 0);
    Ok(())
}

async fn heartbeats_cause_no_reconcile(cluster: &Cluster) -> Result<()> {
    const BEATS: u32 = 100;
    let reconciles = async || -> Result<f64> {
        let series = "controller_runtime_reconcile_total{controller=\"node-lifecycle-controller\"";
        let replicas = cluster.replicas();
        Ok(try_join_all(replicas.iter().map(|replica| replica.metric(series))).await?.into_iter().sum())
    };
    cluster.wait_for::<Node>("", "node-0", "/spec/taints", Value::Null).await?;
    let before = reconciles().await?;
    for _ in 0..BEATS {
        let renewal = json!({"spec": {"renewTime": format!("{:.6}", Timestamp::now())}});
        cluster.patch::<Lease>("kube-node-lease", "node-0", &renewal).await?;
    }
    let caused = reconciles().await? - before;
    ensure!(caused < f64::from(BEATS / 4), "{caused} reconciles");
    Ok(())
}

async fn a_silent_node_is_drained_and_may_come_back(cluster: &Cluster) -> Result<()> {
    cluster.nodes().add(SimulatedNode::new("flaky").zone("flaky")).await?;
    for (name, seconds) in [("brief", Some(2)), ("patient", Some(3600))] {
        cluster.create::<Pod>(NS, &pod_on("flaky", name, seconds)).await?;
        wait_for_condition(cluster, NS, name, ["Ready", "status", "True"]).await?;
    }
    cluster.nodes().stop_heartbeats("flaky")?;
    wait_for_taint(cluster, "flaky", UNREACHABLE, "NoExecute").await?;
    wait_for_condition(cluster, NS, "patient", ["Ready", "status", "False"]).await?;
    wait_for_condition(cluster, NS, "brief", ["DisruptionTarget", "reason", "DeletionByTaintManager"])
        .await?;
    // With no kubelet to confirm its end, the pod stays.
    cluster.wait_for::<Pod>(NS, "brief", "/metadata/deletionGracePeriodSeconds", 30).await?;

    cluster.nodes().resume_heartbeats("flaky")?;
    cluster.wait_for::<Node>("", "flaky", "/spec/taints", Value::Null).await?;
    wait_for_condition(cluster, NS, "patient", ["Ready", "status", "True"]).await?;
    cluster.wait_gone::<Pod>(NS, "brief").await?;
    cluster.wait_for_log(&["node=flaky", &format!("added=[\"{UNREACHABLE}:NoExecute\"]")]).await?;
    cluster.wait_for_log(&["node=flaky", "added=[]", UNREACHABLE]).await?;
    cluster
        .wait_for_log(&["made a destructive write", "Pod default/brief", "it is evicted from Node"])
        .await?;
    ensure!(cluster.get::<Pod>(NS, "patient").await?["metadata"]["deletionTimestamp"].is_null());
    Ok(())
}

async fn an_unready_node_that_falls_silent_has_no_ready_pods(cluster: &Cluster) -> Result<()> {
    cluster.create::<Pod>(NS, &pod_on("ailing", "stale", None)).await?;
    let running =
        json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    cluster.patch::<Pod>(NS, "stale/status", &running).await?;
    silent_node(cluster, "ailing", "ailing", "False").await?;
    wait_for_condition(cluster, NS, "stale", ["Ready", "status", "False"]).await?;
    wait_for_taint(cluster, "ailing", UNREACHABLE, "NoExecute").await?;

    cluster.delete::<Pod>(NS, "stale").await?;
    let retired = json!([{"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}]);
    cluster.patch::<Node>("", "ailing", &json!({"spec": {"taints": retired}})).await?;
    cluster.wait_gone::<Pod>(NS, "stale").await
}

async fn zones_evict_at_their_own_pace(cluster: &Cluster) -> Result<()> {
    for index in 0..3 {
        silent_node(cluster, &format!("dark-{index}"), "dark", "Unknown").await?;
    }
    let mut times = Vec::new();
    for index in 0..3 {
        let taint = wait_for_taint(cluster, &format!("dark-{index}"), UNREACHABLE, "NoExecute").await?;
        times.push(serde_json::from_value::<Timestamp>(taint["timeAdded"].clone())?.as_second());
    }
    times.sort_unstable();
    // The nodes of a zone are tainted 4 s apart, and the times are cut to whole seconds.
    ensure!(times.is_sorted_by(|a, b| b - a >= 3), "{times:?}");

    // With these, three of the four nodes of a small zone are down.
    let moved = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "half"}}});
    for index in 0..2 {
        cluster.patch::<Node>("", &format!("dark-{index}"), &moved).await?;
    }
    silent_node(cluster, "spared", "half", "Unknown").await?;
    silent_node(cluster, "witness", "dark", "Unknown").await?;
    wait_for_taint(cluster, "witness", UNREACHABLE, "NoExecute").await?;
    let taints = cluster.get::<Node>("", "spared").await?["spec"]["taints"].to_string();
    ensure!(!taints.contains("NoExecute"), "{taints}");
    ensure!(cluster.replicas().iter().any(|it| it.log().contains("past --unhealthy-zone-threshold")));
    Ok(())
}

async fn pods_of_a_node_that_is_gone_are_collected(cluster: &Cluster) -> Result<()> {
    let mut pod = pod_on("never-was", "orphan", None);
    pod["metadata"]["finalizers"] = json!(["test.example/hold"]);
    cluster.create::<Pod>(NS, &pod).await?;
    wait_for_condition(cluster, NS, "orphan", ["DisruptionTarget", "reason", "DeletionByPodGC"]).await?;
    let pod = cluster.wait_for::<Pod>(NS, "orphan", "/metadata/deletionGracePeriodSeconds", 0).await?;
    ensure!(pod["status"]["phase"] == "Failed");
    Ok(())
}
