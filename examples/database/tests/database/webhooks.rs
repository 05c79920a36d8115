//! The webhooks, as the API server calls them.

use anyhow::{Result, ensure};
use database::{admission, v1, v1alpha1};
use http::Method;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use shoal_harness::until;
use shoal_sandbox::Signal;

use crate::installed::{HOME, Installed, NS, manifest};

const DRY_RUN: &str = "/apis/example.com/v1alpha1/namespaces/shop/databases?dryRun=All";

/// A creation in the old version takes all three webhooks.
async fn all_three_answer(cluster: &Installed) -> Result<()> {
    let old = |settings: Value| {
        let spec = json!({"servers": 1, "disk": "1Gi", "settings": settings});
        json!({"apiVersion": "example.com/v1alpha1", "kind": "Database", "metadata": {"name": "probe"}, "spec": spec})
    };
    until("the webhooks to answer", async || {
        let stored = cluster.request(Method::POST, DRY_RUN, Some(&old(json!({})))).await?;
        ensure!(stored["spec"]["image"] == admission::IMAGE && stored["spec"]["servers"] == 1, "{stored}");
        let refused =
            cluster.request(Method::POST, DRY_RUN, Some(&old(json!({"a": "1\nskip-grant-tables"})))).await;
        ensure!(format!("{refused:?}").contains("must be an option with a value of one line"), "{refused:?}");
        Ok(())
    })
    .await
}

pub async fn the_other_replica_serves_them_too(cluster: &Installed) -> Result<()> {
    cluster.replicas[1].process.stop(Signal::Kill).await?;
    cluster.send_webhooks_to(0).await?;
    all_three_answer(cluster).await
}

pub async fn one_replica_defaults_validates_and_converts(cluster: &Installed) -> Result<()> {
    all_three_answer(cluster).await?;
    let mut idle = manifest("idle", "1Gi");
    idle["spec"]["replicas"] = 0.into();
    cluster.create::<v1::Database>(NS, &idle).await?;
    let edited = cluster.patch::<v1alpha1::Database>(NS, "idle", &json!({"spec": {"cpu": "1"}})).await?;
    ensure!(edited["spec"]["disk"] == "1Gi" && edited["spec"]["servers"] == 0, "{edited}");
    let stored = cluster.get::<v1::Database>(NS, "idle").await?;
    ensure!(stored["spec"]["storage"]["class"] == "fast" && stored["spec"]["cpu"] == "1", "{stored}");
    ensure!(stored["metadata"]["annotations"].is_null(), "{stored}");

    let refused = cluster.patch::<v1alpha1::Database>(NS, "idle", &json!({"spec": {"disk": "2Gi"}})).await;
    ensure!(format!("{refused:?}").contains("spec.storage cannot be changed"), "{refused:?}");
    cluster.wait_for_condition("idle", "Ready", "True").await?;
    cluster.delete::<v1::Database>(NS, "idle").await?;
    cluster.wait_gone::<v1::Database>(NS, "idle").await
}

/// The API server then has what is left without the fields of the first apply converted, and that lacks required ones.
pub async fn a_server_side_apply_moves_to_the_newer_version(cluster: &Installed) -> Result<()> {
    let mut new = manifest("applied", "1Gi");
    new["spec"] = json!({"replicas": 0, "storage": {"size": "1Gi"}});
    let mut old = new.clone();
    (old["apiVersion"], old["spec"]) =
        ("example.com/v1alpha1".into(), json!({"servers": 0, "disk": "1Gi", "cpu": "1"}));
    cluster.apply_yaml(&old.to_string(), NS).await?;
    cluster.wait_for_condition("applied", "Ready", "True").await?;
    cluster.apply_yaml(&new.to_string(), NS).await?;
    let stored = cluster.wait_for_condition("applied", "Ready", "True").await?;
    ensure!(
        stored["spec"] == json!({"replicas": 0, "storage": {"size": "1Gi"}, "image": admission::IMAGE}),
        "{stored}"
    );
    cluster.delete::<v1::Database>(NS, "applied").await?;
    cluster.wait_gone::<v1::Database>(NS, "applied").await
}

pub async fn a_deleted_authority_is_replaced(cluster: &Installed) -> Result<()> {
    let authority = async || {
        Ok::<_, anyhow::Error>(cluster.get::<Secret>(HOME, "database-webhook-ca").await?["data"].take())
    };
    let old = authority().await?;
    cluster.delete::<Secret>(HOME, "database-webhook-ca").await?;
    until("every bundle to have the new authority", async || {
        let new = authority().await?;
        ensure!(new["tls.crt"] != old["tls.crt"]);
        let kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,crds";
        let all = cluster.kubectl(&["get", kinds, "-o=json"]).await?;
        ensure!(all.matches(new["tls.crt"].as_str().unwrap_or("none")).count() == 3);
        Ok(())
    })
    .await?;
    all_three_answer(cluster).await?;
    let has_key = |log: String| {
        log.contains("PRIVATE KEY") || old["tls.key"].as_str().is_none_or(|key| log.contains(key))
    };
    ensure!(!cluster.replicas.iter().any(|replica| has_key(replica.process.log())));
    Ok(())
}
