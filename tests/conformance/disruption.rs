//! The 5 tests of upstream's `test/e2e/apps/disruption.go`.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};
use shoal_harness::{name, replica_set};

use crate::support::{Object, Scene, expect, pod, ready, refused, scenarios};

scenarios! {
    Parallel: observes_each_edit, is_listed_across_namespaces, allows_what_it_can_spare, keeps_a_noted_disruption,
        blocks_evictions_until_relaxed;
}

/// Creates a budget, and waits until the controller has seen it.
async fn budget(scene: &Scene, name: &str, least: Value) -> Result<Object> {
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "minAvailable": least});
    let budget =
        scene.create::<PodDisruptionBudget>(json!({"metadata": {"name": name}, "spec": spec})).await?;
    budget.reports(json!({})).await?;
    Ok(budget)
}

/// The status follows a budget through its creation, an update and a patch.
async fn observes_each_edit(scene: &Scene) -> Result<()> {
    let budget = budget(scene, "web", json!("1%")).await?;
    budget.update(|it| it["spec"]["minAvailable"] = "2%".into()).await?;
    budget.reports(json!({"observedGeneration": 2})).await?;
    budget.merge(&json!({"spec": {"minAvailable": "3%"}})).await?;
    budget.reports(json!({"observedGeneration": 3})).await?;
    budget.delete().await?;
    budget.gone().await
}

/// Budgets in two namespaces all get a status, and can be listed together and deleted by namespace.
async fn is_listed_across_namespaces(scene: &Scene) -> Result<()> {
    let (annex, budgets) = (scene.annex(), scene.all::<PodDisruptionBudget>());
    annex.open().await?;
    for (scene, name, least) in [(scene, "a", json!(2)), (scene, "b", json!("1%")), (&annex, "c", json!(2))] {
        budget(scene, name, least).await?;
    }
    budgets.expect_listed(3).await?;
    budgets.expect(2, &json!({})).await?;
    budgets.delete_created(Value::Null).await?;
    budgets.emptied().await
}

/// With three pods of which one must stay, the status allows two disruptions within a minute.
async fn allows_what_it_can_spare(scene: &Scene) -> Result<()> {
    let budget = budget(scene, "web", json!(1)).await?;
    for name in ["a", "b", "c"] {
        scene.pods().create(pod(name)).await?;
    }
    scene.pods().wait(3, &ready()).await?;
    budget.within(60).reports(json!({"disruptionsAllowed": 2})).await.map(drop)
}

/// A running pod that a client notes as disrupted stays in the status until the client removes it.
async fn keeps_a_noted_disruption(scene: &Scene) -> Result<()> {
    let status = budget(scene, "web", json!(1)).await?.part("status");
    scene.pods().create(pod("a")).await?.wait(&ready()).await?;
    let noted = json!({"a": format!("{:.0}", Timestamp::now())});
    status.update(|it| it["status"]["disruptedPods"] = noted.clone()).await?;
    // Upstream reads twice, which gives the controller time to drop the note.
    status.reports(json!({})).await?;
    status.expect(&json!({"status": {"disruptedPods": noted}})).await?;
    let cleared = json!({"status": {"disruptedPods": null}});
    expect(&status.merge(&cleared).await?, &cleared)
}

/// An eviction is refused or allowed at the first try, as the budget is relaxed, tightened and deleted.
async fn blocks_evictions_until_relaxed(scene: &Scene) -> Result<()> {
    let budget = budget(scene, "web", json!(3)).await?;
    scene.create::<ReplicaSet>(replica_set("web", 3)).await?;
    let a_pod = async || anyhow::Ok(scene.pods().named(name(&scene.pods().wait(3, &ready()).await?[0])));
    let pod = a_pod().await?;
    refused(pod.evict().await, 429, "DisruptionBudget")?;
    budget.update(|it| it["spec"]["minAvailable"] = 2.into()).await?;
    budget.within(30).reports(json!({"currentHealthy": 3, "desiredHealthy": 2})).await?;
    pod.evict().await?;

    budget.merge(&json!({"spec": {"minAvailable": null, "maxUnavailable": 0}})).await?;
    budget.reports(json!({})).await?;
    let pod = a_pod().await?;
    refused(pod.evict().await, 429, "DisruptionBudget")?;
    budget.delete().await?;
    budget.gone().await?;
    pod.evict().await
}
