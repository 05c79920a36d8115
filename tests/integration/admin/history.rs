//! `shoal history`, through a scale-down, a stranger's eviction, a deletion and the loss of replicas.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Secret};
use shoal_harness::{deployment, name};
use shoal_sandbox::Signal;
use shoal_sandbox::annotations::READY;

use super::*;

/// Waits until some line of an object's history has all of `parts`, and returns that line.
async fn entry(cluster: &Cluster, object: &str, parts: &[&str]) -> Result<String> {
    until(&format!("the history of {object} to say {parts:?}"), async || {
        let said = run(cluster, &format!("history {object}")).await?;
        let line = said.lines().find(|line| parts.iter().all(|part| line.contains(part)));
        line.map(str::to_owned).with_context(|| said.clone())
    })
    .await
}

#[tokio::test]
async fn history_says_who_did_what_and_outlasts_replicas() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox()).await?;
    let keys = cluster.key_flags();
    let flags = &keys.each_ref().map(String::as_str);
    cluster.start_ring(3, flags).await?;
    cluster.namespace("shop").await?;
    cluster.create::<Deployment>("shop", &deployment("web", 5)).await?;
    cluster.wait_for::<Deployment>("shop", "web", "/status/availableReplicas", 5).await?;
    let unready = name(&cluster.list::<Pod>("shop", "").await?[2]).to_owned();
    cluster.patch::<Pod>("shop", &unready, &json!({"metadata": {"annotations": {READY: "false"}}})).await?;
    cluster.wait_for::<Deployment>("shop", "web", "/status/availableReplicas", 4).await?;
    cluster.patch::<Deployment>("shop", "web", &json!({"spec": {"replicas": 3}})).await?;
    cluster.wait_gone::<Pod>("shop", &unready).await?;

    let reason = "Deployment shop/web went from 5 to 3; chosen as it was not ready";
    let deleted = format!("Pod shop/{unready} deleted by replicaset-controller on shoal-");
    let line = entry(cluster, &format!("pod shop/{unready}"), &[&deleted, reason]).await?;
    let trace = line.rsplit_once("(trace ").context("no trace")?.1.trim_end_matches(')');
    cluster.wait_for_log(&["made a destructive write", &unready, reason, trace]).await?;

    cluster.wait_for::<Deployment>("shop", "web", "/status/replicas", 3).await?;
    let pods = cluster.list::<Pod>("shop", "").await?;
    let evicted =
        name(pods.iter().find(|it| it["metadata"]["deletionTimestamp"].is_null()).context("no pod")?);
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}});
    let path = format!("/api/v1/namespaces/shop/pods/{evicted}/eviction");
    cluster.request(http::Method::POST, &path, Some(&eviction)).await?;
    entry(cluster, "deploy shop/web", &[evicted, "deleted by someone else", "EvictionByEvictionAPI"]).await?;
    entry(cluster, "deploy shop/web", &["created by replicaset-controller", "wants 3 and had 2"]).await?;
    cluster.wait_for::<Deployment>("shop", "web", "/status/availableReplicas", 3).await?;

    let token = json!({
        "metadata": {"name": "token", "annotations": {"kubernetes.io/service-account.name": "default", "a": "hunter2"}},
        "type": "kubernetes.io/service-account-token", "stringData": {"a": "hunter2"},
    });
    cluster.create::<Secret>("shop", &token).await?;
    entry(cluster, "secret shop/token", &["changed by serviceaccount-token-controller"]).await?;
    let all = run_json(cluster, "history ns shop").await?.to_string();
    ensure!(
        all.contains("token") && !["hunter2", "aHVudGVyMg", "eyJ", "ZXlK"].iter().any(|it| all.contains(it)),
        "{all}"
    );

    cluster.delete::<Deployment>("shop", "web").await?;
    let whole = until("the collection of its pods", async || {
        let answer = run_json(cluster, "history deploy shop/web").await?;
        let deletions =
            answer["entries"].as_array().into_iter().flatten().filter(|it| it["verb"] == "delete");
        let mut by = Vec::from_iter(
            deletions.filter_map(|it| it["controller"].as_str().unwrap_or("?").split('-').next()),
        );
        by.sort_unstable();
        ensure!(
            by == ["", "", "garbage", "garbage", "garbage", "garbage", "replicaset", "replicaset"],
            "{answer}"
        );
        Ok(answer["entries"].clone())
    })
    .await?;

    // No replica that saw any of this is left at the end.
    for (index, signal) in [Signal::Kill, Signal::Term, Signal::Term].into_iter().enumerate() {
        let identity = format!("shoal-{index}");
        let replica =
            cluster.replicas().into_iter().find(|it| it.identity == identity).context("no replica")?;
        replica.stop(signal).await?;
        cluster.start_replica(&format!("later-{index}"), flags)?;
        cluster.balanced().await?;
    }
    // Each replica has its own time for a deletion that it only saw.
    let untimed = |entries: &Value| {
        let mut lines = Vec::from_iter(
            entries
                .as_array()
                .into_iter()
                .flatten()
                .map(|it| incidents::with(it.clone(), "time", "").to_string()),
        );
        lines.sort();
        lines
    };
    until("the same history", async || {
        let answer = run_json(cluster, "history deploy shop/web").await?;
        ensure!(
            untimed(&answer["entries"]) == untimed(&whole) && answer["unreachable"] == json!([]),
            "{answer}"
        );
        Ok(())
    })
    .await
}
