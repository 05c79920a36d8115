//! The life of one database, `orders`.

use anyhow::{Result, ensure};
use database::v1::Database;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Pod, Secret, Service};
use serde_json::{Value, json};
use shoal_harness::until;
use shoal_sandbox::annotations::READY;

use crate::installed::{Installed, NS, condition, manifest};

const ORDERS: &str = "orders";
const PASSWORD: &str = "orders-root";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

async fn pod_uids(cluster: &Installed) -> Result<Vec<Value>> {
    let pods = cluster.list::<Pod>(NS, "example.com/database=orders").await?;
    Ok(pods.into_iter().map(|mut pod| pod["metadata"]["uid"].take()).collect())
}

/// Triggers one reconcile through the watch of databases.
async fn reconcile_once_more(cluster: &Installed) -> Result<()> {
    let (before, database) = (cluster.reconciles().await?, cluster.get::<Database>(NS, ORDERS).await?);
    // No filter hides a change of owners.
    let namespace = cluster.get::<Namespace>("", NS).await?;
    let reference =
        json!({"apiVersion": "v1", "kind": "Namespace", "name": NS, "uid": namespace["metadata"]["uid"]});
    let owners =
        if database["metadata"]["ownerReferences"].is_null() { json!([reference]) } else { Value::Null };
    cluster.patch::<Database>(NS, ORDERS, &json!({"metadata": {"ownerReferences": owners}})).await?;
    until("the reconcile to end", async || {
        ensure!(cluster.reconciles().await? > before);
        Ok(())
    })
    .await
}

pub async fn a_database_starts_and_rolls_with_its_settings(cluster: &Installed) -> Result<()> {
    let before = cluster.reconciles().await?;
    cluster.create::<Database>(NS, &manifest(ORDERS, "1Gi")).await?;
    cluster.wait_for_condition(ORDERS, "Ready", "True").await?;
    let first = pod_uids(cluster).await?;
    cluster.patch::<Database>(NS, ORDERS, &json!({"spec": {"settings": {"max_connections": "50"}}})).await?;
    cluster.wait_for_condition(ORDERS, "Ready", "True").await?;
    let second = pod_uids(cluster).await?;
    ensure!(
        first.len() == 2 && second.len() == 2 && second.iter().all(|it| !first.contains(it)),
        "{first:?} {second:?}"
    );
    ensure!(
        cluster.get::<ConfigMap>(NS, ORDERS).await?["data"]["my.cnf"] == "[mysqld]\nmax_connections=50\n"
    );
    println!("one creation and one roll took {} reconciles", cluster.reconciles().await? - before);
    Ok(())
}

pub async fn nothing_is_written_that_would_be_stored_the_same(cluster: &Installed) -> Result<()> {
    let set = cluster.get::<StatefulSet>(NS, ORDERS).await?;
    let container = &set["spec"]["template"]["spec"]["containers"][0];
    // The operator sends `0.5` and `readOnly: false`.
    ensure!(
        container["resources"]["requests"]["cpu"] == "500m"
            && container["volumeMounts"][0]["readOnly"].is_null()
    );
    reconcile_once_more(cluster).await?;
    let writes =
        [("statefulsets", ORDERS), ("configmaps", ORDERS), ("services", ORDERS), ("secrets", PASSWORD)];
    let writes = writes.map(|(resource, name)| cluster.writes_to(resource, name).ok());
    ensure!(writes == [2, 2, 1, 1].map(Some), "{writes:?} writes for one creation and one roll");

    cluster.patch::<StatefulSet>(NS, ORDERS, &json!({"spec": {"replicas": 3}})).await?;
    cluster.wait_for::<StatefulSet>(NS, ORDERS, "/status/observedGeneration", 4).await?;
    cluster.wait_for::<StatefulSet>(NS, ORDERS, "/status/replicas", 2).await?;
    cluster.wait_for_condition(ORDERS, "Ready", "True").await.map(drop)
}

pub async fn filters_hide_what_the_plan_does_not_read(cluster: &Installed) -> Result<()> {
    // The step before may have left a reconcile on its way, so this can take a second try.
    until("a wrong status to outlast the whole life of another database", async || {
        cluster.patch::<Database>(NS, "orders/status", &json!({"status": {"readyReplicas": 7}})).await?;
        let label = json!({"metadata": {"labels": {"edit": cluster.reconciles().await?.to_string()}}});
        cluster.patch::<StatefulSet>(NS, ORDERS, &label).await?;
        cluster.patch::<Database>(NS, ORDERS, &label).await?;
        let mut idle = manifest("idle", "1Gi");
        idle["spec"]["replicas"] = 0.into();
        cluster.create::<Database>(NS, &idle).await?;
        cluster.wait_for_condition("idle", "Ready", "True").await?;
        cluster.kubectl(&["delete", "database", "idle", "-n", NS, "--cascade=foreground"]).await?;
        ensure!(
            cluster.get::<Database>(NS, ORDERS).await?["status"]["readyReplicas"] == 7,
            "it was reconciled"
        );
        Ok(())
    })
    .await?;
    reconcile_once_more(cluster).await?;
    cluster.wait_for::<Database>(NS, ORDERS, "/status/readyReplicas", 2).await.map(drop)
}

pub async fn the_caches_hold_only_its_own_objects(cluster: &Installed) -> Result<()> {
    let secret = |name: &str, labels: Value| json!({"metadata": {"name": name, "labels": labels}, "stringData": {"a": "b"}});
    cluster.create::<Secret>("default", &secret("elsewhere", json!({MANAGED_BY: "database"}))).await?;
    let theirs = cluster.create::<Secret>(NS, &secret("taken-root", json!({}))).await?;
    // The cache lacks that Secret and this Service, which must not be taken for absent and overwritten.
    let service = json!({"metadata": {"name": "taken"}, "spec": {"selector": {"app": "theirs"}, "ports": [{"port": 80}]}});
    let service = cluster.create::<Service>(NS, &service).await?;
    cluster.create::<Database>(NS, &manifest("taken", "1Gi")).await?;
    let taken = cluster.wait_for_condition("taken", "Applied", "False").await?;
    let expected = "Service shop/taken exists, and does not belong to Database shop/taken";
    ensure!(condition(&taken, "Applied")["message"] == expected, "{taken}");
    ensure!(cluster.get::<Secret>(NS, "taken-root").await? == theirs);
    ensure!(
        cluster
            .wait_for_event(NS, "taken", "ReconcileFailed")
            .await?
            .starts_with("Secret shop/taken-root exists")
    );
    cluster.delete::<Database>(NS, "taken").await?;
    cluster.wait_gone::<ConfigMap>(NS, "taken").await?;
    ensure!(
        cluster.get::<Service>(NS, "taken").await? == service
            && cluster.writes_to("statefulsets", "taken")? == 0
    );
    // Each replica has the passwords of `idle`, `applied` and `orders`.
    let cached = cluster.metric(r#"shoal_cache_objects{resource="secrets"}"#).await?;
    ensure!(cached == 6.0, "{cached} Secrets are cached");

    let uid = cluster
        .patch::<Service>(NS, ORDERS, &json!({"metadata": {"labels": {MANAGED_BY: null}}}))
        .await?["metadata"]["uid"]
        .take();
    let mended =
        cluster.wait_for::<Service>(NS, ORDERS, "/metadata/labels", json!({MANAGED_BY: "database"})).await?;
    ensure!(mended["metadata"]["uid"] == uid);
    Ok(())
}

pub async fn the_password_outlives_the_database(cluster: &Installed) -> Result<()> {
    let password = cluster.get::<Secret>(NS, PASSWORD).await?;
    let claim = cluster.get::<PersistentVolumeClaim>(NS, "data-orders-0").await?;
    cluster.delete::<Database>(NS, ORDERS).await?;
    cluster.wait_gone::<StatefulSet>(NS, ORDERS).await?;
    for pod in ["orders-0", "orders-1"] {
        cluster.wait_gone::<Pod>(NS, pod).await?;
    }
    cluster.create::<Database>(NS, &manifest(ORDERS, "1Gi")).await?;
    cluster.wait_for_condition(ORDERS, "Ready", "True").await?;
    ensure!(
        cluster.get::<Secret>(NS, PASSWORD).await? == password && password["data"]["password"].is_string()
    );
    ensure!(
        cluster.get::<PersistentVolumeClaim>(NS, "data-orders-0").await?["metadata"]["uid"]
            == claim["metadata"]["uid"]
    );
    Ok(())
}

pub async fn orphans_are_adopted_and_a_refusal_does_not_freeze_the_status(cluster: &Installed) -> Result<()> {
    let pods = pod_uids(cluster).await?;
    cluster.kubectl(&["delete", "database", ORDERS, "-n", NS, "--cascade=orphan"]).await?;
    ensure!(cluster.get::<StatefulSet>(NS, ORDERS).await?["metadata"]["ownerReferences"].is_null());
    // The Service comes after the StatefulSet in the plan.
    cluster.delete::<Service>(NS, ORDERS).await?;
    // No webhook can know that the size was another, and the StatefulSet refuses the new one.
    let uid = cluster.create::<Database>(NS, &manifest(ORDERS, "2Gi")).await?["metadata"]["uid"].take();
    let refused = cluster.wait_for_condition(ORDERS, "Applied", "False").await?;
    let message = condition(&refused, "Applied")["message"].to_string();
    ensure!(message.contains("StatefulSet shop/orders") && message.contains("Forbidden"), "{message}");
    let owner = "/metadata/ownerReferences/0/uid";
    cluster.wait_for::<StatefulSet>(NS, ORDERS, owner, uid.clone()).await?;
    cluster.wait_for::<ConfigMap>(NS, ORDERS, owner, uid.clone()).await?;
    cluster.wait_for::<Service>(NS, ORDERS, owner, uid).await?;
    ensure!(cluster.metric(r#"database_failed_writes_total{kind="StatefulSet"}"#).await? >= 1.0);

    cluster.wait_for::<Database>(NS, ORDERS, "/status/readyReplicas", 2).await?;
    for pod in ["orders-0", "orders-1"] {
        cluster.patch::<Pod>(NS, pod, &json!({"metadata": {"annotations": {READY: "false"}}})).await?;
    }
    let database = cluster.wait_for::<Database>(NS, ORDERS, "/status/readyReplicas", 0).await?;
    ensure!(
        condition(&database, "Ready")["status"] == "False"
            && condition(&database, "Applied")["status"] == "False"
    );
    ensure!(pod_uids(cluster).await? == pods, "the adoption restarted a server");
    Ok(())
}
