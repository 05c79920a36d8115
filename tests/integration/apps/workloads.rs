//! A workload of every kind, which a change of manager must leave undisturbed.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Endpoints, Pod, ReplicationController, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind, until};
use shoal_sandbox::{Manifest, Release};

/// Makes the workloads, and gives each that has revisions a second one.
pub async fn install(cluster: &Cluster, namespace: &str) -> Result<()> {
    cluster.namespace(namespace).await?;
    // Server-side apply would parse the text as YAML once more, and refuse some of it.
    for set in Manifest::parse(include_str!("takeover.yaml"))?.objects() {
        match set["kind"].as_str() {
            // KCM 1.31 alone does not round a huge integer here; see docs/compatibility.md.
            Some("DaemonSet") if cluster.release() == Release::V1_31 => {
                let mut set = set.clone();
                set["spec"]["template"]["spec"]["tolerations"][0]["tolerationSeconds"] = 3600.into();
                cluster.create::<DaemonSet>(namespace, &set).await?
            }
            Some("DaemonSet") => cluster.create::<DaemonSet>(namespace, set).await?,
            _ => cluster.create::<StatefulSet>(namespace, set).await?,
        };
    }
    cluster.apply_yaml(include_str!("workloads.yaml"), namespace).await?;
    settled(cluster, namespace).await?;
    let second = json!({"spec": {"template": {"metadata": {"annotations": {"second": "<ü>"}}}}});
    cluster.patch::<StatefulSet>(namespace, "ledger", &second).await?;
    cluster.patch::<DaemonSet>(namespace, "agent", &second).await?;
    cluster.patch::<Deployment>(namespace, "web", &second).await?;
    settled(cluster, namespace).await?;
    touch_workloads(cluster, namespace, 1).await
}

/// Waits until every workload has all its pods, of its present template, and no others.
pub async fn settled(cluster: &Cluster, namespace: &str) -> Result<()> {
    async fn has<K: Kind>(
        cluster: &Cluster,
        namespace: &str,
        name: &str,
        fields: &[&str],
        count: u32,
    ) -> Result<()> {
        let object = cluster.get::<K>(namespace, name).await?;
        let status = &object["status"];
        let is_seen =
            K::kind(&()) == "Job" || status["observedGeneration"] == object["metadata"]["generation"];
        ensure!(is_seen && fields.iter().all(|field| status[field] == count), "{name}: {status}");
        Ok(())
    }
    until("the workloads to settle", async || {
        let counts = ["replicas", "availableReplicas", "updatedReplicas"];
        has::<StatefulSet>(cluster, namespace, "ledger", &counts, 2).await?;
        has::<DaemonSet>(cluster, namespace, "agent", &["updatedNumberScheduled", "numberAvailable"], 3)
            .await?;
        has::<Deployment>(cluster, namespace, "web", &counts, 3).await?;
        has::<ReplicaSet>(cluster, namespace, "plain", &counts[..2], 1).await?;
        has::<ReplicationController>(cluster, namespace, "old", &counts[..2], 1).await?;
        has::<Job>(cluster, namespace, "running", &["active", "ready"], 2).await?;
        has::<Job>(cluster, namespace, "done", &["succeeded"], 1).await?;
        let pods = cluster.list::<Pod>(namespace, "").await?.len();
        ensure!(pods == 13, "{pods} pods");
        Ok(())
    })
    .await
}

/// Changes every workload and Service in a way that needs no new pod or slice, and waits until the manager
/// has answered each change. So it has looked at all of them. `round` must differ from the last.
pub async fn touch_workloads(cluster: &Cluster, namespace: &str, round: u32) -> Result<()> {
    let limit = json!({"spec": {"revisionHistoryLimit": 20 + round}});
    // In 1.31 a StatefulSet's limit cannot change.
    for seconds in [1, 0] {
        cluster
            .patch::<StatefulSet>(namespace, "ledger", &json!({"spec": {"minReadySeconds": seconds}}))
            .await?;
    }
    cluster.patch::<DaemonSet>(namespace, "agent", &limit).await?;
    cluster.patch::<Deployment>(namespace, "web", &limit).await?;
    let template = json!({"spec": {"template": {"metadata": {"annotations": {"round": round.to_string()}}}}});
    cluster.patch::<ReplicaSet>(namespace, "plain", &template).await?;
    cluster.patch::<ReplicationController>(namespace, "old", &template).await?;
    cluster.patch::<Job>(namespace, "running/status", &json!({"status": {"ready": 0}})).await?;
    let gone = json!({"kind": "Job", "namespace": namespace, "name": "gone", "uid": "gone"});
    cluster.patch::<CronJob>(namespace, "rare/status", &json!({"status": {"active": [gone]}})).await?;
    let label = json!({"metadata": {"labels": {"round": round.to_string()}}});
    for service in ["web", "ledger", "empty"] {
        cluster.patch::<Service>(namespace, service, &label).await?;
    }
    cluster.patch::<Endpoints>(namespace, "outside", &label).await?;

    settled(cluster, namespace).await?;
    cluster.wait_for::<CronJob>(namespace, "rare", "/status/active", Value::Null).await?;
    until("the slices to take the label", async || {
        let all = cluster.list::<EndpointSlice>(namespace, "").await?.len();
        let labelled = cluster.list::<EndpointSlice>(namespace, &format!("round={round}")).await?.len();
        ensure!(labelled == all && all >= 5, "{labelled} of {all}");
        Ok(())
    })
    .await
}

/// Fails if anyone has, since then, even tried to create or delete something that a user would miss.
pub fn undisturbed(cluster: &Cluster, namespace: &str, since: Timestamp) -> Result<()> {
    let precious =
        ["pods", "controllerrevisions", "replicasets", "endpointslices", "jobs", "persistentvolumeclaims"];
    let mut events = cluster.audit()?;
    events.retain(|event| {
        let is_precious = event.object.namespace == namespace && precious.contains(&&*event.object.resource);
        is_precious && event.received > since && !["update", "patch"].contains(&&*event.verb)
    });
    ensure!(events.is_empty(), "{events:#?}");
    Ok(())
}
