//! `shoal check` and `shoal run --shadow`, on a cluster that stock KCM made.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use serde_json::{Value, json};
use shoal_harness::{Cluster, daemon_set, deployment, name, shoal, stateful_set, until};
use shoal_sandbox::Signal;

#[tokio::test]
async fn a_takeover_is_predicted_and_nothing_is_written() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox()).await?;
    let (_, early) = check(cluster, &["-o=json"]).await?;
    ensure!(early.contains("unchecked controllers that can delete pods"), "without accounts: {early}");

    let kcm = cluster.start_kcm(&["--leader-elect=false", "--kube-api-qps=500"]).await?;
    cluster.namespace("shop").await?;
    cluster.create::<Deployment>("shop", &deployment("web", 3)).await?;
    cluster.create::<StatefulSet>("shop", &stateful_set("db", 2)).await?;
    cluster.create::<DaemonSet>("shop", &daemon_set("agent")).await?;
    cluster.wait_for::<Deployment>("shop", "web", "/status/availableReplicas", 3).await?;
    cluster.wait_for::<StatefulSet>("shop", "db", "/status/availableReplicas", 2).await?;
    cluster.wait_for::<DaemonSet>("shop", "agent", "/status/numberAvailable", 3).await?;
    until("KCM to leave shoal nothing to do", async || {
        let (passed, report) = check(cluster, &["--controllers=*,-ttl"]).await?;
        ensure!(passed && report.contains("Writes: none") && report.contains("  ttl-controller"), "{report}");
        Ok(())
    })
    .await?;
    kcm.stop(Signal::Kill).await?;

    cluster.patch::<Deployment>("shop", "web", &json!({"spec": {"replicas": 1}})).await?;
    let relabel = json!({"spec": {"template": {"metadata": {"labels": {"new": "yes"}}}}});
    cluster.patch::<StatefulSet>("shop", "db", &relabel).await?;
    let (passed, report) = check(cluster, &["-o=json"]).await?;
    let report: Value = serde_json::from_str(&report)?;
    let writes = report["writes"].as_array().into_iter().flatten();
    let harms = Vec::from_iter(writes.filter_map(|it| Some((it["key"].as_str()?, it["harm"].as_str()?))));
    for harm in [("Deployment shop/web", "scales down"), ("StatefulSet shop/db", "starts a rollout")] {
        ensure!(!passed && harms.contains(&harm), "{report:#}");
    }
    let (_, report) = check(cluster, &[]).await?;
    for line in
        ["+ spec.replicas: 1\n", "- status.observedGeneration: 1\n", "+ status.observedGeneration: 2\n"]
    {
        ensure!(report.contains(line), "{report}");
    }

    let shadow = cluster.start_replica("shadow", &["--shadow"])?;
    until("the shadow to plan", async || {
        ensure!(
            shadow.http("/readyz").await?.0 == 200 && shadow.log().contains("patch ReplicaSet shop/web-")
        );
        ensure!(shadow.metric("shoal_shadow_writes_total").await? > 0.0);
        Ok(())
    })
    .await?;
    cluster.stop_ring().await?;

    // Reviews and token requests store nothing.
    let mut writes = cluster.audit()?;
    writes.retain(|it| it.user_agent.starts_with("shoal"));
    ensure!(!writes.is_empty(), "the audit log does not show shoal");
    writes.retain(|it| !it.object.resource.ends_with("reviews") && it.object.subresource != "token");
    ensure!(writes.is_empty(), "{writes:#?}");
    let leases = cluster.list::<Lease>("kube-system", "").await?;
    ensure!(leases.iter().all(|lease| name(lease).starts_with("apiserver-")), "{leases:?}");

    cluster.delete::<ClusterRoleBinding>("", "system:controller:job-controller").await?;
    until("the missing permission to be named", async || {
        let (passed, report) = check(cluster, &["--controllers=job", "--leader-elect=false"]).await?;
        ensure!(!passed && report.contains("create pods (job-controller)"), "{report}");
        Ok(())
    })
    .await
}

/// Whether `shoal check` passes, and what it prints.
async fn check(cluster: &Cluster, args: &[&str]) -> Result<(bool, String)> {
    let mut command = tokio::process::Command::from(shoal());
    command.args(["check", "--use-service-account-credentials"]).args(args).kill_on_drop(true);
    let output = command.arg("--kubeconfig").arg(cluster.controller_manager().kubeconfig()).output().await?;
    ensure!(!output.stdout.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok((output.status.success(), String::from_utf8(output.stdout)?))
}
