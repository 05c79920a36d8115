//! What a reconciler does to the cluster, while other keys fail.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::json;
use shoal_harness::until;

use crate::cluster::{NS, OperatorCluster};
use crate::operators::{Gadget, Widget};

/// Each mode, and what `keys --failing` says of it.
const TROUBLES: [(&str, &str); 8] = [
    ("act-blocks", ""),
    ("act-fails", "the other system is down"),
    ("act-hangs", ""),
    ("act-panics", "panicked"),
    ("misfit", "invalid IP address"),
    ("plan-blocks", ""),
    ("plan-panics", "panicked"),
    ("terminal", "no such widget can be"),
];

pub async fn failing_objects_are_created(cluster: &OperatorCluster) -> Result<()> {
    for (mode, _) in TROUBLES {
        cluster
            .make::<Widget>(mode, json!({"mode": mode, "address": (mode == "misfit").then_some("no")}))
            .await?;
    }
    cluster.wait_for_entry("act-blocks", "act", |_| true).await?;
    cluster.wait_for_repeats("act-panics", "act", 2).await?;
    cluster.wait_for::<Widget>(NS, "terminal", "/status/conditions/0/type", "Stalled").await?;
    ensure!(cluster.wait_for_event(NS, "act-fails", "ReconcileFailed").await? == "the other system is down");
    ensure!(cluster.get::<Widget>(NS, "act-fails").await?["status"]["observedGeneration"] != 1);
    Ok(())
}

pub async fn a_failure_affects_only_its_key(cluster: &OperatorCluster) -> Result<()> {
    // Enough to reach both replicas, and every thread of each.
    for index in 0..20 {
        cluster.make::<Widget>(&format!("well-{index}"), json!({})).await?;
    }
    for index in 0..20 {
        cluster.wait_for::<Widget>(NS, &format!("well-{index}"), "/status/observedGeneration", 1).await?;
    }
    until("`keys --failing` to show each trouble and nothing else", async || {
        let table = cluster.run_command("widgets", &["keys", "--failing"]).await?;
        let rows: Vec<_> = table.lines().skip(1).collect();
        let shows = |(mode, cause): &(&str, &str)| {
            rows.iter().any(|row| row.contains(&format!("default/{mode} ")) && row.contains(cause))
        };
        ensure!(rows.len() == TROUBLES.len() && TROUBLES.iter().all(shows), "{table}");
        Ok(())
    })
    .await?;
    for mode in ["terminal", "plan-panics", "misfit"] {
        cluster.patch::<Widget>(NS, mode, &json!({"spec": {"mode": "mended", "address": null}})).await?;
        let widget = cluster.wait_for::<Widget>(NS, mode, "/status/observedGeneration", 2).await?;
        ensure!(!widget["status"].to_string().contains("Stalled"), "{widget}");
    }
    Ok(())
}

pub async fn children_follow_the_plan(cluster: &OperatorCluster) -> Result<()> {
    let set_parts =
        async |parts: &[&str]| cluster.patch::<Widget>(NS, "kit", &json!({"spec": {"parts": parts}})).await;
    cluster.make::<Widget>("kit", json!({"parts": ["a", "b"]})).await?;
    let kit = cluster.wait_for::<Widget>(NS, "kit", "/status/observedGeneration", 1).await?;
    let child = cluster.get::<ConfigMap>(NS, "a").await?;
    ensure!(child["metadata"]["ownerReferences"][0]["uid"] == kit["metadata"]["uid"], "{child}");
    ensure!(child["metadata"]["managedFields"][0]["manager"] == "widgets", "{child}");

    cluster.patch::<ConfigMap>(NS, "a", &json!({"data": {"a": "drift", "theirs": "y"}})).await?;
    cluster.wait_for::<ConfigMap>(NS, "a", "/data", json!({"a": "x", "b": "x", "theirs": "y"})).await?;
    set_parts(&["a"]).await?;
    cluster.wait_for::<ConfigMap>(NS, "a", "/data", json!({"a": "x", "theirs": "y"})).await?;
    cluster.wait_gone::<ConfigMap>(NS, "b").await?;
    cluster.wait_for::<Widget>(NS, "kit", "/status/observedGeneration", 2).await?;
    let writes = cluster.writes()?.into_iter().filter(|(_, it)| it.object.name == "a").count();
    ensure!(writes == 3, "{writes} writes to make, mend and change one child");
    cluster.delete::<ConfigMap>(NS, "a").await?;
    cluster.wait_for::<ConfigMap>(NS, "a", "/data", json!({"a": "x"})).await?;

    let theirs = cluster.create::<ConfigMap>(NS, &json!({"metadata": {"name": "taken"}})).await?;
    set_parts(&["taken"]).await?;
    ensure!(cluster.wait_for_event(NS, "kit", "ReconcileFailed").await?.contains("does not belong to"));
    ensure!(
        cluster.get::<ConfigMap>(NS, "taken").await? == theirs
            && cluster.exists::<ConfigMap>(NS, "a").await?
    );
    set_parts(&[]).await?;
    cluster.wait_gone::<ConfigMap>(NS, "a").await
}

pub async fn only_changes_and_timers_trigger(cluster: &OperatorCluster) -> Result<()> {
    let passes = async || {
        Ok::<_, anyhow::Error>(cluster.get::<Widget>(NS, "count").await?["status"]["passes"].as_u64())
    };
    cluster.make::<Widget>("count", json!({"mode": "count", "secret": "key"})).await?;
    cluster.wait_for::<Widget>(NS, "count", "/status/conditions/0/status", "False").await?;
    cluster.make::<Widget>("again", json!({"mode": "again"})).await?;
    cluster.wait_for_repeats("again", "act", 10).await?;
    // A reconcile that its own status triggered would have run dozens of times by now.
    ensure!(passes().await? <= Some(3), "{:?} passes", passes().await?);

    cluster.create::<Secret>(NS, &json!({"metadata": {"name": "key"}})).await?;
    cluster.wait_for::<Widget>(NS, "count", "/status/conditions/0/status", "True").await?;
    cluster.patch::<Widget>(NS, "count/status", &json!({"status": {"conditions": []}})).await?;
    cluster.wait_for::<Widget>(NS, "count", "/status/conditions/0/status", "True").await.map(drop)
}

pub async fn a_finalizer_waits_for_cleanup(cluster: &OperatorCluster) -> Result<()> {
    let finalizers = json!({"metadata": {"finalizers": ["example.com/forget", "example.com/theirs"]}});
    cluster.patch::<Widget>(NS, "again", &finalizers).await?;
    cluster.delete::<Widget>(NS, "again").await?;
    cluster.wait_for_repeats("again", "cleanup", 3).await?;
    let widget = cluster.patch::<Widget>(NS, "again", &json!({"spec": {"mode": "done"}})).await?;
    ensure!(widget["metadata"]["finalizers"] == finalizers["metadata"]["finalizers"], "{widget}");
    cluster.wait_for::<Widget>(NS, "again", "/metadata/finalizers", json!(["example.com/theirs"])).await?;
    cluster.wait_for_event(NS, "again", "Forgotten").await.map(drop)
}

pub async fn the_adapter_runs_kube_runtime_code(cluster: &OperatorCluster) -> Result<()> {
    let slow = ["slow-0", "slow-1", "slow-2", "slow-3", "slow-4", "slow-5"];
    for name in slow {
        cluster.make::<Gadget>(name, json!({"mode": "slow"})).await?;
    }
    for name in slow {
        cluster.wait_for::<Gadget>(NS, name, "/status/passes", 1).await?;
    }
    let at_once = cluster.journal_entries("slow-").into_iter().scan(0, |inside, entry| {
        *inside += if entry.what == "in" { 1 } else { -1 };
        Some(*inside)
    });
    ensure!(at_once.max() <= Some(2), "more than --workers ran at once");
    cluster.delete::<Gadget>(NS, "slow-0").await?;
    cluster.wait_gone::<Gadget>(NS, "slow-0").await?;
    ensure!(cluster.count("slow-0", "cleanup") > 0);
    ensure!(
        cluster.writes()?.iter().any(|(writer, it)| writer.replica == "g-0" && it.object.name == "slow-0")
    );

    cluster.make::<Gadget>("hangs", json!({"mode": "hangs"})).await?;
    cluster.make::<Gadget>("fails", json!({"mode": "fails"})).await?;
    cluster.wait_for_repeats("fails", "policy", 4).await?;
    until("the deadline to end a pass", async || {
        ensure!(cluster.replicas[2].log().contains("no result within 2s"));
        Ok(())
    })
    .await
}

pub async fn an_unserved_kind_is_not_acted_on(cluster: &OperatorCluster) -> Result<()> {
    let serve = async |served: bool| {
        let mut versions = cluster.get::<Crd>("", "gadgets.example.com").await?["spec"]["versions"].take();
        versions[0]["served"] = served.into();
        cluster.patch::<Crd>("", "gadgets.example.com", &json!({"spec": {"versions": versions}})).await
    };
    let refusals = async |least: usize| {
        until("passes to be refused", async || {
            let logs = String::from_iter(cluster.replicas.iter().map(|replica| replica.log()));
            let refused = |line: &&str| line.contains("unseen") && line.contains("does not serve gadgets");
            let count = logs.lines().filter(refused).count();
            ensure!(count >= least, "{count}");
            Ok(count)
        })
        .await
    };
    // Its error policy runs it again and again, with no change.
    cluster.make::<Gadget>("unseen", json!({"mode": "fails"})).await?;
    cluster.wait_for_repeats("unseen", "policy", 1).await?;
    serve(false).await?;
    let (refused, passes) = (refusals(1).await?, cluster.count("unseen", "policy"));
    refusals(refused + 2).await?;
    ensure!(cluster.count("unseen", "policy") == passes && cluster.count("unseen", "cleanup") == 0);
    serve(true).await?;
    cluster.wait_for_repeats("unseen", "policy", 1).await?;
    cluster.delete::<Gadget>(NS, "unseen").await?;
    cluster.wait_gone::<Gadget>(NS, "unseen").await
}
