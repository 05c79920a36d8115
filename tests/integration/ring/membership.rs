use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use shoal_harness::{deployment, until};
use shoal_sandbox::Signal;
use shoal_shard::{KcmHolder, Partition};

use super::*;

#[tokio::test]
async fn every_replica_works_and_each_key_has_one_writer() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (namespaces, names) = (["a", "b", "c"], Vec::from_iter((0..12).map(|n| format!("app-{n}"))));
    for ns in namespaces {
        cluster.namespace(ns).await?;
        for name in &names {
            cluster.create::<Deployment>(ns, &deployment(name, 1)).await?;
        }
    }
    for ns in namespaces {
        for name in &names {
            cluster.wait_for::<Deployment>(ns, name, "/status/availableReplicas", 1).await?;
        }
        assert_eq!(cluster.created("pods", ns)?, 12);
    }

    let mut writers = BTreeMap::<_, BTreeSet<_>>::new();
    for (writer, event) in cluster.writes()? {
        let object = event.object;
        let parent = event.owner.filter(|owner| owner.kind == "Deployment").map(|owner| owner.name);
        if let Some(name) = parent.or((object.resource == "deployments").then_some(object.name)) {
            writers.entry(format!("{}/{name}", object.namespace)).or_default().insert(writer);
        }
    }
    assert_eq!(writers.len(), 36);
    assert_eq!(writers.values().flatten().map(|it| &it.replica).collect::<BTreeSet<_>>().len(), 3);
    for (object, writers) in &writers {
        assert_eq!(writers.len(), 1, "{object}: {writers:?}");
    }
    for ((object, writers), kind) in writers.iter().zip(["deployment", "deploy", "Deployments.apps"]) {
        let located: Value =
            serde_json::from_str(&inspect(&cluster, &["locate", kind, object, "-o", "json"]).await?)?;
        let writer = writers.first().context("a writer")?;
        assert_eq!(
            located,
            json!({"partition": writer.partition, "owner": writer.replica, "epoch": writer.epoch})
        );
    }

    for replica in cluster.replicas() {
        assert_eq!([replica.http("/healthz").await?.0, replica.http("/readyz").await?.0], [200; 2]);
        let series =
            r#"controller_runtime_reconcile_total{controller="deployment-controller",result="success""#;
        assert!(replica.metric(series).await? > 0.0);
        assert!(replica.metric("shoal_partitions_owned").await? >= 84.0);
    }
    Ok(())
}

#[tokio::test]
async fn replicas_join_return_and_leave() -> Result<()> {
    let cluster = Cluster::start().await?;
    let three = cluster.balanced().await?;
    cluster.start_replica("shoal-3", &[])?;
    let four = cluster.balanced().await?;
    let mut moved = 0;
    for partition in Partition::all() {
        let (before, after) =
            (three.owner(partition).context("before")?, four.owner(partition).context("after")?);
        if before.epoch != after.epoch {
            assert_eq!(after.member.identity.as_str(), "shoal-3", "{partition:?} moved between old replicas");
            moved += 1;
        }
    }
    assert_eq!(moved, 64);

    let shards: Value = serde_json::from_str(&inspect(&cluster, &["shards", "-o", "json"]).await?)?;
    assert_eq!(shards["partitions"], 256);
    assert_eq!(shards["members"][3]["identity"], "shoal-3");
    assert_eq!(shards["members"][3]["partitions"].as_array().map(Vec::len), Some(64));
    let table = inspect(&cluster, &["shards"]).await?;
    assert!(table.contains("shoal-3") && table.contains("256 of 256"), "{table}");

    for (replica, signal) in cluster.replicas().into_iter().zip([Signal::Term, Signal::Kill]) {
        let old =
            cluster.ring().await?.members.into_iter().find(|it| it.identity.as_str() == replica.identity);
        let old = old.context("a member")?.incarnation;
        assert_eq!(replica.stop(signal).await?.success(), signal == Signal::Term);
        cluster.start_replica(&replica.identity, &[])?;
        until("the old incarnation to end", async || {
            ensure!(cluster.ring().await?.members.iter().all(|member| member.incarnation != old));
            Ok(())
        })
        .await?;
        assert_eq!(cluster.balanced().await?.members.len(), 4);
    }

    assert_eq!(cluster.ring().await?.kcm, KcmHolder::Mesh);
    cluster.stop_ring().await?;
    let ring = cluster.ring().await?;
    assert_eq!((ring.kcm, ring.members.len()), (KcmHolder::Nobody, 0));
    Ok(())
}
