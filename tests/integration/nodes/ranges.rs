use std::collections::BTreeSet;

use super::*;
use crate::owner_failures::kill_then_freeze_owners;

/// There is room for 48 nodes.
const FLAGS: &[&str] = &[
    "--controllers=nodeipam,serviceaccount",
    "--allocate-node-cidrs",
    "--cluster-cidr=10.244.0.0/18,fd00:244::/56",
    "--service-cluster-ip-range=10.244.16.0/20",
    // The rate limit slows the work down, so that a replica can be killed in the middle of it.
    "--kube-api-qps=8",
    "--kube-api-burst=1",
];
const BATCH: usize = 24;

async fn ranges(cluster: &Cluster) -> Result<Vec<String>> {
    let nodes = cluster.list::<Node>("", "").await?;
    let ranges = nodes.iter().filter_map(|node| node["spec"]["podCIDRs"].as_array()).flatten();
    Ok(ranges.filter_map(Value::as_str).map(str::to_owned).collect())
}

async fn served(cluster: &Cluster, nodes: usize) -> Result<Vec<String>> {
    until(&format!("{nodes} nodes to have ranges"), async || {
        let ranges = ranges(cluster).await?;
        ensure!(ranges.len() >= 2 * nodes, "{ranges:?}");
        Ok(ranges)
    })
    .await
}

#[tokio::test]
async fn no_range_is_given_twice_while_replicas_die_or_freeze() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    cluster.start_ring(3, FLAGS).await?;
    let add = async |index| silent_node(&cluster, &format!("n-{index}"), "", "True").await;
    kill_then_freeze_owners(&cluster, ["PodRanges", "all"], BATCH, add, async |count| {
        served(&cluster, count).await
    })
    .await?;
    let given = BTreeSet::from_iter(ranges(&cluster).await?);
    assert_eq!(given.len(), 4 * BATCH, "{given:?}");
    assert!((16..32).all(|block| !given.contains(&format!("10.244.{block}.0/24"))), "{given:?}");
    let writers = cluster.writes()?.into_iter().filter(|(_, it)| it.object.resource == "nodes");
    assert!(BTreeSet::from_iter(writers.map(|(writer, _)| writer.replica)).len() > 1);

    silent_node(&cluster, "late", "", "True").await?;
    cluster.wait_for_event("default", "late", "CIDRNotAvailable").await?;
    let freed = cluster.get::<Node>("", "n-0").await?["spec"]["podCIDR"].take();
    cluster.delete::<Node>("", "n-0").await?;
    cluster
        .wait_for_log(&["gave a node its pod ranges", "node=late", freed.as_str().unwrap_or("none")])
        .await?;
    cluster.wait_for::<Node>("", "late", "/spec/podCIDR", freed).await.map(drop)
}
