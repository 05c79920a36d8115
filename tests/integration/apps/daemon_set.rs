use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::json;
use shoal_harness::{Cluster, daemon_set, until};
use shoal_sandbox::annotations::{EXIT_AFTER, EXIT_CODE};

use super::sets::{annotate, end_a_pod, settled};

#[tokio::test]
async fn daemon_sets_explain_and_outlast_trouble() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(pods_that_keep_ending_back_off(&cluster), a_refused_pod_is_reported(&cluster)).map(drop)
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
