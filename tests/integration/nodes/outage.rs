use std::time::Duration;

use super::*;

/// `SHOAL_FULL_OUTAGE=1` makes it a minute, under the default flags and heartbeat.
#[tokio::test]
async fn an_outage_longer_than_the_grace_period_evicts_nothing() -> Result<()> {
    let (outage, heartbeat, flags) = match std::env::var_os("SHOAL_FULL_OUTAGE") {
        Some(_) => (60, 10, &[][..]),
        None => (21, 1, &["--node-monitor-grace-period=20s", "--node-monitor-period=1s"][..]),
    };
    let cluster = Cluster::bare(Cluster::sandbox().heartbeat(Duration::from_secs(heartbeat))).await?;
    cluster.start_ring(3, flags).await?;
    let nodes = cluster.nodes().names();
    for node in &nodes {
        cluster.create::<Pod>("default", &pod_on(node, node, Some(0))).await?;
        wait_for_condition(&cluster, "default", node, ["Ready", "status", "True"]).await?;
    }

    nodes.iter().try_for_each(|node| cluster.nodes().stop_heartbeats(node))?;
    cluster.stop_api_server().await?;
    tokio::time::sleep(Duration::from_secs(outage)).await;
    cluster.restart_api_server().await?;
    // The kubelets come back only after shoal has, so it first sees nothing but old heartbeats.
    until("the API server to take writes", async || silent_node(&cluster, "witness", "", "True").await)
        .await?;
    cluster.wait_for::<Node>("", "witness", "/spec/taints", Value::Null).await?;
    nodes.iter().try_for_each(|node| cluster.nodes().resume_heartbeats(node))?;

    wait_for_taint(&cluster, "witness", UNREACHABLE, "NoSchedule").await?;
    let mut harm = cluster.writes()?;
    harm.retain(|(_, event)| {
        nodes.contains(&event.object.name) && (event.verb == "delete" || event.object.subresource == "status")
    });
    assert_eq!(harm, []);
    assert_eq!(cluster.list::<Pod>("default", "").await?.len(), nodes.len());
    Ok(())
}
