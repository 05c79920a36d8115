use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::json;
use shoal_harness::{Cluster, daemon_set, name, pod_template, until};
use shoal_sandbox::annotations::{EXIT_AFTER, EXIT_CODE, READY};
use shoal_sandbox::faults::Proxy;

use super::sets::{annotate, end_a_pod, settled};

#[tokio::test]
async fn daemon_sets_explain_and_outlast_trouble() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        pods_that_keep_ending_back_off(&cluster),
        a_refused_pod_is_reported(&cluster),
        a_copied_revision_stands_beside_the_original(&cluster, "copied"),
    )?;
    // Last, as one taints a node and the other ends the ring.
    a_surge_deletes_an_unready_pod_that_gets_no_successor(&cluster, "surge").await?;
    a_pod_outlasts_a_cache_that_lacks_its_node(&cluster, "unseen").await
}

async fn pods_that_keep_ending_back_off(cluster: &Cluster) -> Result<()> {
    let (ns, mut set) = ("ending", daemon_set("agent"));
    let template = &mut set["spec"]["template"];
    template["spec"]["nodeName"] = cluster.nodes().names()[0].as_str().into();
    template["metadata"]["annotations"] = json!({EXIT_CODE: "0", EXIT_AFTER: "0s"});
    cluster.namespace(ns).await?;
    cluster.create::<DaemonSet>(ns, &set).await?;
    let times = until("four pods", async || {
        let mut writes = cluster.audit()?;
        writes.retain(|it| it.verb == "create" && it.object.namespace == ns && it.object.resource == "pods");
        ensure!(writes.len() >= 4, "{}", writes.len());
        Ok(Vec::from_iter(writes.iter().map(|it| it.received)))
    })
    .await?;
    // The first is replaced at once, the second after 1 s and the third after 2 s more.
    ensure!(times[3].duration_since(times[0]).as_secs() >= 3, "{times:?}");

    annotate::<DaemonSet>(cluster, ns, "agent", json!(null)).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 1).await?;
    end_a_pod(cluster, ns, 0).await
}

async fn a_refused_pod_is_reported(cluster: &Cluster) -> Result<()> {
    let (ns, mut set) = ("refused", daemon_set("agent"));
    set["spec"]["template"]["spec"]["serviceAccountName"] = "missing".into();
    cluster.namespace(ns).await?;
    cluster.create::<DaemonSet>(ns, &set).await?;
    let message = cluster.wait_for_event(ns, "agent", "FailedCreate").await?;
    ensure!(message.contains(r#"serviceaccount "missing" not found"#), "{message}");
    cluster.wait_for::<DaemonSet>(ns, "agent", "/status/numberUnavailable", 3).await.map(drop)
}

async fn a_copied_revision_stands_beside_the_original(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<DaemonSet>(ns, &daemon_set("agent")).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 3).await?;
    let mut copy = cluster.list::<ControllerRevision>(ns, "").await?.remove(0);
    let labels = json!({"app": "agent", "controller-revision-hash": "copy"});
    copy["metadata"] = json!({"name": "agent-copy", "labels": labels, "ownerReferences": copy["metadata"]["ownerReferences"]});
    copy["revision"] = 2.into();
    cluster.create::<ControllerRevision>(ns, &copy).await?;
    until("the pods to name the copy", async || {
        ensure!(cluster.list::<Pod>(ns, "controller-revision-hash=copy").await?.len() == 3);
        Ok(())
    })
    .await?;
    // A whole reconcile then finds the original unused.
    cluster.patch::<DaemonSet>(ns, "agent", &json!({"spec": {"revisionHistoryLimit": 5}})).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 3).await?;
    let revisions = cluster.list::<ControllerRevision>(ns, "").await?;
    ensure!(revisions.len() == 2, "{:?}", Vec::from_iter(revisions.iter().map(name)));
    ensure!(cluster.created("pods", ns)? == 3, "a pod was replaced");
    Ok(())
}

async fn a_surge_deletes_an_unready_pod_that_gets_no_successor(cluster: &Cluster, ns: &str) -> Result<()> {
    let (node, mut set) = (&cluster.nodes().names()[0], daemon_set("agent"));
    set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
    set["spec"]["template"]["metadata"]["annotations"] = json!({READY: "false"});
    set["spec"]["template"]["spec"]["tolerations"] = json!([{"key": "mine", "operator": "Exists"}]);
    cluster.namespace(ns).await?;
    cluster
        .patch::<Node>("", node, &json!({"spec": {"taints": [{"key": "mine", "effect": "NoSchedule"}]}}))
        .await?;
    cluster.create::<DaemonSet>(ns, &set).await?;
    cluster.wait_for::<DaemonSet>(ns, "agent", "/status/currentNumberScheduled", 3).await?;

    let template = json!({"metadata": {"annotations": null}, "spec": {"tolerations": null}});
    cluster.patch::<DaemonSet>(ns, "agent", &json!({"spec": {"template": template}})).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 2).await?;
    until("only the two new pods to be left", async || {
        let pods = cluster.list::<Pod>(ns, "").await?;
        ensure!(
            pods.len() == 2 && pods.iter().all(|pod| pod["spec"]["nodeName"] != **node),
            "{}",
            pods.len()
        );
        Ok(())
    })
    .await
}

async fn a_pod_outlasts_a_cache_that_lacks_its_node(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.stop_ring().await?;
    let proxy = Proxy::start(cluster).await?;
    let kubeconfig = format!("--kubeconfig={}", proxy.kubeconfig().display());
    cluster.start_ring(1, &[&kubeconfig, "--controllers=daemonset"]).await?;
    let mut set = daemon_set("agent");
    set["spec"]["template"]["spec"]["nodeSelector"] = json!({"role": "new"});
    cluster.create::<DaemonSet>(ns, &set).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 0).await?;

    proxy.hold_watches("/nodes");
    cluster.create::<Node>("", &json!({"metadata": {"name": "unseen", "labels": {"role": "new"}}})).await?;
    for node in ["unseen", "absent"] {
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let mut pod = pod_template("agent");
        pod["metadata"]["name"] = node.into();
        pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!({"nodeSelectorTerms": [term]});
        cluster.create::<Pod>(ns, &pod).await?;
    }
    cluster.wait_gone::<Pod>(ns, "absent").await?;
    // The reconcile that deleted that one has ended once the next reports.
    cluster.patch::<DaemonSet>(ns, "agent", &json!({"spec": {"revisionHistoryLimit": 5}})).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 0).await?;
    ensure!(cluster.exists::<Pod>(ns, "unseen").await?, "it was deleted on the word of a cache");
    Ok(())
}
