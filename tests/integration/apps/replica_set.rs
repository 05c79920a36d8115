use anyhow::{Context, Result, ensure};
use jiff::SignedDuration;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, ResourceQuota};
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, name, pod_template, replica_set, until};
use shoal_sandbox::AuditEvent;
use shoal_sandbox::annotations::{EXIT_AFTER, EXIT_CODE};

use super::rollouts::{reports, rolled_out};

#[tokio::test]
async fn failures() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        pods_that_fail_at_once_are_replaced_with_back_off(&cluster),
        a_freed_quota_ends_the_back_off(&cluster),
        a_refused_replica_set_is_reported_and_retried(&cluster),
        a_pod_that_names_an_old_api_group_is_replaced(&cluster, "old-group"),
        a_halved_set_keeps_a_pod_in_each_zone(&cluster, "spread"),
    )
    .map(drop)
}

/// shoal's requests to create pods in a namespace.
fn creates(cluster: &Cluster, namespace: &str) -> Result<Vec<AuditEvent>> {
    let events = cluster.writes()?.into_iter().map(|(_, event)| event).filter(|event| event.verb == "create");
    Ok(events
        .filter(|event| event.object.resource == "pods" && event.object.namespace == namespace)
        .collect())
}

async fn limit(cluster: &Cluster, namespace: &str, hard: Value) -> Result<()> {
    cluster.namespace(namespace).await?;
    let quota = json!({"metadata": {"name": "limit"}, "spec": {"hard": hard}});
    cluster.create::<ResourceQuota>(namespace, &quota).await?;
    cluster.wait_for::<ResourceQuota>(namespace, "limit", "/status/hard", hard).await.map(drop)
}

async fn pods_that_fail_at_once_are_replaced_with_back_off(cluster: &Cluster) -> Result<()> {
    let ns = "failing";
    cluster.namespace(ns).await?;
    let mut set = replica_set("web", 1);
    set["spec"]["template"]["metadata"]["annotations"] = json!({EXIT_CODE: "1", EXIT_AFTER: "1ms"});
    cluster.create::<ReplicaSet>(ns, &set).await?;
    let (first, fifth) = until("five tries", async || {
        let tries = creates(cluster, ns)?;
        Ok((tries.first().context("none")?.received, tries.get(4).context("fewer")?.received))
    })
    .await?;
    // Waits of 1, 2, 4 and 8 s, each counted from a timestamp that is cut to whole seconds. A busy machine only adds
    // to them.
    ensure!(fifth.duration_since(first) >= SignedDuration::from_secs(11), "from {first} to {fifth}");
    Ok(())
}

async fn a_freed_quota_ends_the_back_off(cluster: &Cluster) -> Result<()> {
    let ns = "quota";
    limit(cluster, ns, json!({"pods": "1"})).await?;
    let mut squatter = pod_template("squatter");
    squatter["metadata"]["name"] = "squatter".into();
    cluster.create::<Pod>(ns, &squatter).await?;
    cluster.create::<ReplicaSet>(ns, &replica_set("web", 1)).await?;
    cluster.wait_for::<ReplicaSet>(ns, "web", "/status/conditions/0/reason", "FailedCreate").await?;
    ensure!(cluster.wait_for_event(ns, "web", "FailedCreate").await?.contains("exceeded quota"));
    // Each edit brings a try forward. After twenty refusals the next is a minute away.
    until("twenty refusals", async || {
        let refusals = creates(cluster, ns)?.len();
        let poke = json!({"metadata": {"annotations": {"poke": refusals.to_string()}}});
        cluster.patch::<ReplicaSet>(ns, "web", &poke).await?;
        ensure!(refusals >= 20, "{refusals}");
        Ok(())
    })
    .await?;

    cluster.delete::<Pod>(ns, "squatter").await?;
    let set = cluster.wait_for::<ReplicaSet>(ns, "web", "/status/availableReplicas", 1).await?;
    ensure!(set["status"]["conditions"].is_null(), "{}", set["status"]);
    let made = creates(cluster, ns)?.into_iter().find(AuditEvent::succeeded).context("no pod")?.received;
    let audit = cluster.audit()?;
    let mut earlier = audit.iter().filter(|event| event.object.namespace == ns && event.received < made);
    let freed = earlier.rfind(|event| event.object.resource == "resourcequotas").context("no quota write")?;
    ensure!(made.duration_since(freed.completed) < SignedDuration::from_secs(10), "{freed:?}, then {made}");
    Ok(())
}

async fn a_refused_replica_set_is_reported_and_retried(cluster: &Cluster) -> Result<()> {
    let ns = "no-sets";
    limit(cluster, ns, json!({"count/replicasets.apps": "0", "pods": "0"})).await?;
    cluster.create::<Deployment>(ns, &deployment("web", 40)).await?;
    reports(cluster, ns, "web", "ReplicaSetCreateError").await?;
    let raise = json!({"spec": {"hard": {"count/replicasets.apps": "1"}}});
    cluster.patch::<ResourceQuota>(ns, "limit", &raise).await?;
    reports(cluster, ns, "web", "FailedCreate").await?;
    // Slow start: a refused try is one request, and not one for each missing pod.
    let tries = creates(cluster, ns)?;
    ensure!(tries.len() < 40, "{} requests", tries.len());
    cluster.patch::<Deployment>(ns, "web", &json!({"spec": {"replicas": 2}})).await?;
    cluster.delete::<ResourceQuota>(ns, "limit").await?;
    rolled_out(cluster, ns, "web", 1).await
}

async fn a_pod_that_names_an_old_api_group_is_replaced(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<ReplicaSet>(ns, &replica_set("web", 1)).await?;
    // The second names no group that ReplicaSets ever had, and its UID is still the set's.
    for version in ["extensions/v1beta1", "v1"] {
        let pod = until("a running pod", async || {
            let pods = cluster.list::<Pod>(ns, "").await?;
            pods.into_iter().find(|pod| pod["status"]["phase"] == "Running").context("there is none")
        })
        .await?;
        let mut owners = pod["metadata"]["ownerReferences"].clone();
        owners[0]["apiVersion"] = version.into();
        cluster.patch::<Pod>(ns, name(&pod), &json!({"metadata": {"ownerReferences": owners}})).await?;
        // After this reconcile, nothing but the pod's deletion is left to wake the set.
        let poke = json!({"spec": {"template": {"metadata": {"annotations": {"poke": version}}}}});
        let generation =
            cluster.patch::<ReplicaSet>(ns, "web", &poke).await?["metadata"]["generation"].take();
        cluster.wait_for::<ReplicaSet>(ns, "web", "/status/observedGeneration", generation).await?;
        cluster.wait_for::<ReplicaSet>(ns, "web", "/status/availableReplicas", 1).await?;
        cluster.delete::<Pod>(ns, name(&pod)).await?;
        until("a replacement", async || {
            let pods = cluster.list::<Pod>(ns, "").await?;
            ensure!(matches!(&pods[..], [only] if name(only) != name(&pod)), "{} pods", pods.len());
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn a_halved_set_keeps_a_pod_in_each_zone(cluster: &Cluster, ns: &str) -> Result<()> {
    const ZONE: &str = "example.com/zone";
    let nodes = cluster.nodes().names();
    cluster.namespace(ns).await?;
    for (node, zone) in nodes.iter().zip(["a", "b", "b"]) {
        cluster.patch::<Node>("", node, &json!({"metadata": {"labels": {ZONE: zone}}})).await?;
    }
    // The pods of zone `a` share a node, for which both would go first if zones did not count.
    for (at, node) in [0, 0, 1, 2].into_iter().enumerate() {
        let mut pod = pod_template("web");
        pod["metadata"]["name"] = format!("web-{at}").into();
        pod["spec"]["nodeName"] = nodes[node].as_str().into();
        cluster.create::<Pod>(ns, &pod).await?;
        cluster.wait_for::<Pod>(ns, name(&pod), "/status/phase", "Running").await?;
    }
    let owner = cluster.create::<ConfigMap>(ns, &json!({"metadata": {"name": "owner"}})).await?;
    let mut set = replica_set("web", 4);
    // Only a set with a controller ranks its pods by how many share a node.
    set["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"], "controller": true,
    }]);
    set["spec"]["template"]["spec"]["topologySpreadConstraints"] = json!([{
        "topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }]);
    cluster.create::<ReplicaSet>(ns, &set).await?;
    cluster.wait_for::<ReplicaSet>(ns, "web", "/status/readyReplicas", 4).await?;

    cluster.patch::<ReplicaSet>(ns, "web", &json!({"spec": {"replicas": 2}})).await?;
    cluster.wait_for::<ReplicaSet>(ns, "web", "/status/replicas", 2).await?;
    let mut left = cluster.list::<Pod>(ns, "").await?;
    left.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    let in_first_zone = left.iter().filter(|pod| pod["spec"]["nodeName"] == *nodes[0]).count();
    ensure!((left.len(), in_first_zone) == (2, 1), "{:?}", Vec::from_iter(left.iter().map(name)));
    Ok(())
}
