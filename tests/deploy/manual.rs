//! Follows `docs/operations.md` from top to bottom, beside an app that must not notice.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_harness::{WriteOrigin, pod_template, replica_set, until};
use shoal_sandbox::Signal;

use super::kubelet::{Kubelet, MANIFEST};
use super::*;

pub const PAGE: &str = include_str!("../../docs/operations.md");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Manager {
    Kcm,
    Shoal,
}

/// The sections that have commands: the replicas afterwards, and who then runs Jobs and ReplicaSets.
const SECTIONS: [(&str, usize, [Manager; 2]); 9] = {
    use Manager::*;
    [
        ("Prepare", 0, [Kcm, Kcm]),
        ("Check", 0, [Kcm, Kcm]),
        ("Take over a few controllers", 3, [Shoal, Kcm]),
        ("Take over everything", 3, [Shoal, Shoal]),
        ("Scale", 5, [Shoal, Shoal]),
        ("Upgrade", 5, [Shoal, Shoal]),
        ("Recover with the standby", 5, [Shoal, Shoal]),
        ("Recover without a standby", 5, [Shoal, Shoal]),
        ("Go back", 0, [Kcm, Kcm]),
    ]
};

/// Each heading with its `sh` blocks, if it has any.
fn sections() -> Vec<(&'static str, Vec<&'static str>)> {
    let sections = PAGE.split("\n## ").map(|section| {
        let blocks = section.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        (section.lines().next().unwrap_or_default(), Vec::from_iter(blocks))
    });
    sections.filter(|(_, blocks)| !blocks.is_empty()).collect()
}

#[tokio::test]
async fn the_manual_works_as_written() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox_for_chart().scheduler(true).csi(true)).await?;
    let kubelet = Kubelet::new(&cluster)?;
    tokio::select! {
        result = follow(&cluster, &kubelet) => result,
        Err(error) = kubelet.run() => Err(error),
    }
}

async fn follow(cluster: &Cluster, kubelet: &Kubelet<'_>) -> Result<()> {
    let mut terminal = Terminal::new(Some(cluster)).await?;
    terminal
        .env
        .extend([("KUBE", kubelet.dir.clone().into()), ("REPOSITORY", "images.example/shoal".into())]);
    cluster.namespace("shop").await?;
    cluster.apply_yaml(include_str!("../../examples/shop.yaml"), "shop").await?;
    terminal.run("kubectl -n shop rollout status deployment,statefulset,daemonset --timeout=2m").await?;
    let before = inventory(&terminal).await?;

    let sections = sections();
    assert_eq!(Vec::from_iter(sections.iter().map(|it| it.0)), SECTIONS.map(|it| it.0));
    for (index, ((heading, blocks), (_, replicas, managers))) in
        sections.into_iter().zip(SECTIONS).enumerate()
    {
        eprintln!("{}: {heading}", Timestamp::now());
        match heading {
            "Recover with the standby" => lose_every_replica(cluster).await?,
            "Recover without a standby" => {
                std::fs::remove_file(kubelet.manifest())?;
                kubelet.sync().await?;
                lose_every_replica(cluster).await?;
            }
            "Go back" => std::fs::write(kubelet.manifest(), MANIFEST)?,
            _ => {}
        }
        for block in blocks {
            kubelet.sync().await?;
            terminal.run(block).await?;
        }
        if replicas > 0 {
            cluster.wait_for_chart_pods(replicas).await?;
        }
        assert_eq!(who_works(cluster, &format!("probe-{index}")).await?, managers, "{heading}");
        assert_eq!(inventory(&terminal).await?, before, "{heading}");
    }
    assert!(!cluster.exists::<StatefulSet>(SYSTEM, "shoal").await?);
    Ok(())
}

/// What a change of manager must neither make nor delete.
async fn inventory(terminal: &Terminal) -> Result<BTreeSet<String>> {
    let kinds = "pods,replicasets,controllerrevisions,endpointslices";
    // The app's CronJob makes pods as time passes.
    let script =
        format!("kubectl -n shop get {kinds} -l '!job-name' -o custom-columns=:metadata.name,:metadata.uid");
    Ok(terminal.run(&script).await?.lines().map(Into::into).collect())
}

async fn lose_every_replica(cluster: &Cluster) -> Result<()> {
    // Frozen, none can replace another before all are gone.
    for pod in cluster.list::<Pod>(SYSTEM, "").await? {
        let process = cluster.nodes().process(SYSTEM, shoal_harness::name(&pod));
        process.context("a replica has no process")?.signal(Signal::Stop)?;
    }
    let all = format!("/api/v1/namespaces/{SYSTEM}/pods?gracePeriodSeconds=0");
    cluster.request(http::Method::DELETE, &all, None).await.map(drop)
}

/// Who makes the pod of a new Job, and of a new ReplicaSet. Each must get exactly one.
async fn who_works(cluster: &Cluster, name: &str) -> Result<[Manager; 2]> {
    let mut template = pod_template("job");
    template["spec"]["restartPolicy"] = "Never".into();
    cluster
        .create::<Job>("default", &json!({"metadata": {"name": name}, "spec": {"template": template}}))
        .await?;
    cluster.create::<ReplicaSet>("default", &replica_set(name, 1)).await?;
    cluster.wait_for::<Job>("default", name, "/status/succeeded", 1).await?;
    cluster.wait_for::<ReplicaSet>("default", name, "/status/readyReplicas", 1).await?;
    until("one pod of each in the audit log", async || {
        let audit = cluster.audit()?;
        let maker = |kind: &str| {
            let made = audit
                .iter()
                .filter(|it| it.owner.as_ref().is_some_and(|it| it.kind == kind && it.name == name));
            let makers =
                Vec::from_iter(made.map(|it| WriteOrigin::of(it).map_or(Manager::Kcm, |_| Manager::Shoal)));
            ensure!(makers.len() == 1, "the {kind} got pods from {makers:?}");
            Ok(makers[0])
        };
        Ok([maker("Job")?, maker("ReplicaSet")?])
    })
    .await
}
