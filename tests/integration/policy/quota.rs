use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};
use shoal_sandbox::Signal;

use super::{ScalableCrd, pod};

#[tokio::test]
async fn quotas() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        a_failed_creation_is_refunded(&cluster, "refund"),
        custom_resources_are_counted_once_they_exist(&cluster, "custom"),
    )?;
    churn_and_moves_never_admit_too_much(&cluster, "churn").await
}

/// Creates a quota, and waits until it is in force.
pub async fn limit(cluster: &Cluster, ns: &str, name: &str, spec: Value) -> Result<()> {
    cluster.create::<ResourceQuota>(ns, &json!({"metadata": {"name": name}, "spec": spec})).await?;
    cluster.wait_for::<ResourceQuota>(ns, name, "/status/hard", spec["hard"].clone()).await.map(drop)
}

async fn used(cluster: &Cluster, ns: &str, expected: Value) -> Result<()> {
    cluster.wait_for::<ResourceQuota>(ns, "limit", "/status/used", expected).await.map(drop)
}

/// Admission charges for a pod before storage finds that its name is taken.
async fn a_failed_creation_is_refunded(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<Pod>(ns, &pod("a", "web")).await?;
    limit(cluster, ns, "limit", json!({"hard": {"pods": "2"}})).await?;
    used(cluster, ns, json!({"pods": "1"})).await?;
    let charged = until("a charge for nothing", async || {
        let asked = Timestamp::now();
        ensure!(cluster.create::<Pod>(ns, &pod("a", "web")).await.is_err(), "two pods share a name");
        let status = cluster.get::<ResourceQuota>(ns, "limit").await?["status"].take();
        ensure!(status["used"]["pods"] == "2", "{status}");
        Ok(asked)
    })
    .await?;
    let refunded = until("the refund", async || {
        let writes = cluster.writes()?.into_iter().map(|(_, it)| it).filter(|it| it.succeeded());
        let writes = writes.filter(|it| it.object.namespace == ns && it.object.resource == "resourcequotas");
        writes.map(|it| it.received).find(|sent| *sent > charged).context("none yet")
    })
    .await?;
    ensure!(refunded.duration_since(charged).as_secs() >= 2, "the pod might still have been on its way");
    used(cluster, ns, json!({"pods": "1"})).await
}

async fn custom_resources_are_counted_once_they_exist(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let (name, flocks) = (format!("count/flocks.{ns}.example"), ScalableCrd(cluster, ns));
    limit(cluster, ns, "limit", json!({"hard": {&name: "1", "pods": "1"}})).await?;
    used(cluster, ns, json!({"pods": "0"})).await?;
    let message = cluster.wait_for_event(ns, "limit", "UnknownResource").await?;
    ensure!(message.contains(&name), "{message}");
    flocks.define().await?;
    used(cluster, ns, json!({&name: "0", "pods": "0"})).await?;
    flocks.create("geese", 1).await?;
    used(cluster, ns, json!({&name: "1", "pods": "0"})).await?;
    cluster.request(Method::DELETE, &format!("{}/geese", flocks.path()), None).await?;
    used(cluster, ns, json!({&name: "0", "pods": "0"})).await
}

/// Six clients compete for three places. Each looks at how many pods exist while its own does.
async fn churn_and_moves_never_admit_too_much(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    limit(cluster, ns, "limit", json!({"hard": {"cpu": "300m"}})).await?;
    until("admission to know the quota", async || {
        let mut probe = pod("probe", "web");
        probe["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "1".into();
        let path = format!("/api/v1/namespaces/{ns}/pods?dryRun=All");
        let refusal = cluster.request(Method::POST, &path, Some(&probe)).await.err().context("admitted")?;
        ensure!(format!("{refusal:#}").contains("exceeded quota"), "{refusal:#}");
        Ok(())
    })
    .await?;
    let clients = (0..6).map(async |client| {
        for round in 0..5 {
            let name = format!("pod-{client}-{round}");
            until("room", async || cluster.create::<Pod>(ns, &pod(&name, "web")).await).await?;
            let pods = cluster.list::<Pod>(ns, "").await?;
            let live = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).count();
            ensure!(live <= 3, "{live} pods under a quota of 3");
            if (client, round) == (0, 1) {
                cluster.owner("", "ResourceQuota", ns, "limit").await?.signal(Signal::Term)?;
            }
            cluster.delete::<Pod>(ns, &name).await?;
        }
        Ok(())
    });
    try_join_all(clients).await?;
    used(cluster, ns, json!({"cpu": "0"})).await
}
