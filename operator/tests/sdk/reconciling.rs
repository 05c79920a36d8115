//! What a reconciler does to the cluster, while other keys are in trouble.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::json;
use shoal_harness::until;

use crate::operators::{Gadget, Widget};
use crate::rig::{NS, Rig};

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

pub async fn trouble_begins(rig: &Rig) -> Result<()> {
    for (mode, _) in TROUBLES {
        rig.make::<Widget>(mode, json!({"mode": mode, "address": (mode == "misfit").then_some("no")}))
            .await?;
    }
    rig.noted("act-blocks", "act", |_| true).await?;
    rig.repeats("act-panics", "act", 2).await?;
    rig.wait_for::<Widget>(NS, "terminal", "/status/conditions/0/type", "Stalled").await?;
    ensure!(rig.wait_for_event(NS, "act-fails", "ReconcileFailed").await? == "the other system is down");
    ensure!(rig.get::<Widget>(NS, "act-fails").await?["status"]["observedGeneration"] != 1);
    Ok(())
}

pub async fn trouble_stays_with_its_key(rig: &Rig) -> Result<()> {
    // Enough to reach both replicas, and every thread of each.
    for index in 0..20 {
        rig.make::<Widget>(&format!("well-{index}"), json!({})).await?;
    }
    for index in 0..20 {
        rig.wait_for::<Widget>(NS, &format!("well-{index}"), "/status/observedGeneration", 1).await?;
    }
    until("`keys --failing` to show each trouble and nothing else", async || {
        let table = rig.ask("widgets", &["keys", "--failing"]).await?;
        let rows: Vec<_> = table.lines().skip(1).collect();
        let shows = |(mode, cause): &(&str, &str)| {
            rows.iter().any(|row| row.contains(&format!("default/{mode} ")) && row.contains(cause))
        };
        ensure!(rows.len() == TROUBLES.len() && TROUBLES.iter().all(shows), "{table}");
        Ok(())
    })
    .await?;
    for mode in ["terminal", "plan-panics", "misfit"] {
        rig.patch::<Widget>(NS, mode, &json!({"spec": {"mode": "mended", "address": null}})).await?;
        let widget = rig.wait_for::<Widget>(NS, mode, "/status/observedGeneration", 2).await?;
        ensure!(!widget["status"].to_string().contains("Stalled"), "{widget}");
    }
    Ok(())
}

pub async fn children_follow_the_plan(rig: &Rig) -> Result<()> {
    let set_parts =
        async |parts: &[&str]| rig.patch::<Widget>(NS, "kit", &json!({"spec": {"parts": parts}})).await;
    rig.make::<Widget>("kit", json!({"parts": ["a", "b"]})).await?;
    let kit = rig.wait_for::<Widget>(NS, "kit", "/status/observedGeneration", 1).await?;
    let child = rig.get::<ConfigMap>(NS, "a").await?;
    ensure!(child["metadata"]["ownerReferences"][0]["uid"] == kit["metadata"]["uid"], "{child}");
    ensure!(child["metadata"]["managedFields"][0]["manager"] == "widgets", "{child}");

    rig.patch::<ConfigMap>(NS, "a", &json!({"data": {"a": "drift", "theirs": "y"}})).await?;
    rig.wait_for::<ConfigMap>(NS, "a", "/data", json!({"a": "x", "b": "x", "theirs": "y"})).await?;
    set_parts(&["a"]).await?;
    rig.wait_for::<ConfigMap>(NS, "a", "/data", json!({"a": "x", "theirs": "y"})).await?;
    rig.wait_gone::<ConfigMap>(NS, "b").await?;
    rig.wait_for::<Widget>(NS, "kit", "/status/observedGeneration", 2).await?;
    let writes = rig.writes()?.into_iter().filter(|(_, it)| it.object.name == "a").count();
    ensure!(writes == 3, "{writes} writes to make, mend and change one child");
    rig.delete::<ConfigMap>(NS, "a").await?;
    rig.wait_for::<ConfigMap>(NS, "a", "/data", json!({"a": "x"})).await?;

    let theirs = rig.create::<ConfigMap>(NS, &json!({"metadata": {"name": "taken"}})).await?;
    set_parts(&["taken"]).await?;
    ensure!(rig.wait_for_event(NS, "kit", "ReconcileFailed").await?.contains("does not belong to"));
    ensure!(rig.get::<ConfigMap>(NS, "taken").await? == theirs && rig.exists::<ConfigMap>(NS, "a").await?);
    set_parts(&[]).await?;
    rig.wait_gone::<ConfigMap>(NS, "a").await
}

pub async fn only_changes_and_timers_trigger(rig: &Rig) -> Result<()> {
    let passes =
        async || Ok::<_, anyhow::Error>(rig.get::<Widget>(NS, "count").await?["status"]["passes"].as_u64());
    rig.make::<Widget>("count", json!({"mode": "count", "secret": "key"})).await?;
    rig.wait_for::<Widget>(NS, "count", "/status/conditions/0/status", "False").await?;
    rig.make::<Widget>("again", json!({"mode": "again"})).await?;
    rig.repeats("again", "act", 10).await?;
    // A pass that its own status triggered would have run dozens of times by now.
    ensure!(passes().await? <= Some(3), "{:?} passes", passes().await?);

    rig.create::<Secret>(NS, &json!({"metadata": {"name": "key"}})).await?;
    rig.wait_for::<Widget>(NS, "count", "/status/conditions/0/status", "True").await?;
    rig.patch::<Widget>(NS, "count/status", &json!({"status": {"conditions": []}})).await?;
    rig.wait_for::<Widget>(NS, "count", "/status/conditions/0/status", "True").await.map(drop)
}

pub async fn a_finalizer_waits_for_cleanup(rig: &Rig) -> Result<()> {
    let finalizers = json!({"metadata": {"finalizers": ["example.com/forget", "example.com/theirs"]}});
    rig.patch::<Widget>(NS, "again", &finalizers).await?;
    rig.delete::<Widget>(NS, "again").await?;
    rig.repeats("again", "cleanup", 3).await?;
    let widget = rig.patch::<Widget>(NS, "again", &json!({"spec": {"mode": "done"}})).await?;
    ensure!(widget["metadata"]["finalizers"] == finalizers["metadata"]["finalizers"], "{widget}");
    rig.wait_for::<Widget>(NS, "again", "/metadata/finalizers", json!(["example.com/theirs"])).await?;
    rig.wait_for_event(NS, "again", "Forgotten").await.map(drop)
}

pub async fn the_adapter_runs_kube_runtime_code(rig: &Rig) -> Result<()> {
    let slow = ["slow-0", "slow-1", "slow-2", "slow-3", "slow-4", "slow-5"];
    for name in slow {
        rig.make::<Gadget>(name, json!({"mode": "slow"})).await?;
    }
    for name in slow {
        rig.wait_for::<Gadget>(NS, name, "/status/passes", 1).await?;
    }
    let at_once = rig.notes("slow-").into_iter().scan(0, |inside, note| {
        *inside += if note.what == "in" { 1 } else { -1 };
        Some(*inside)
    });
    ensure!(at_once.max() <= Some(2), "more than --workers ran at once");
    rig.delete::<Gadget>(NS, "slow-0").await?;
    rig.wait_gone::<Gadget>(NS, "slow-0").await?;
    ensure!(rig.count("slow-0", "cleanup") > 0);
    ensure!(rig.writes()?.iter().any(|(writer, it)| writer.replica == "g-0" && it.object.name == "slow-0"));

    rig.make::<Gadget>("hangs", json!({"mode": "hangs"})).await?;
    rig.make::<Gadget>("fails", json!({"mode": "fails"})).await?;
    rig.repeats("fails", "policy", 4).await?;
    until("the deadline to end a pass", async || {
        ensure!(rig.replicas[2].log().contains("no result within 2s"));
        Ok(())
    })
    .await
}

pub async fn an_unserved_kind_is_not_acted_on(rig: &Rig) -> Result<()> {
    let serve = async |served: bool| {
        let mut versions = rig.get::<Crd>("", "gadgets.example.com").await?["spec"]["versions"].take();
        versions[0]["served"] = served.into();
        rig.patch::<Crd>("", "gadgets.example.com", &json!({"spec": {"versions": versions}})).await
    };
    let refusals = async |least: usize| {
        until("passes to be refused", async || {
            let logs = String::from_iter(rig.replicas.iter().map(|replica| replica.log()));
            let refused = |line: &&str| line.contains("unseen") && line.contains("does not serve gadgets");
            let count = logs.lines().filter(refused).count();
            ensure!(count >= least, "{count}");
            Ok(count)
        })
        .await
    };
    // Its error policy runs it again and again, with no change.
    rig.make::<Gadget>("unseen", json!({"mode": "fails"})).await?;
    rig.repeats("unseen", "policy", 1).await?;
    serve(false).await?;
    let (refused, passes) = (refusals(1).await?, rig.count("unseen", "policy"));
    refusals(refused + 2).await?;
    ensure!(rig.count("unseen", "policy") == passes && rig.count("unseen", "cleanup") == 0);
    serve(true).await?;
    rig.repeats("unseen", "policy", 1).await?;
    rig.delete::<Gadget>(NS, "unseen").await?;
    rig.wait_gone::<Gadget>(NS, "unseen").await
}
