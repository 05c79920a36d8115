//! Deep, circular and wide ownership.

use anyhow::{Result, ensure};
use http::Method;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name};

use crate::caps::{create_many, poll_slowly, restart_one, run_capped, scaled};

const NS: &str = "default";
const MAPS: &str = "/api/v1/namespaces/default/configmaps";

fn reference(owner: &Value) -> Value {
    let uid = &owner["metadata"]["uid"];
    json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": name(owner), "uid": uid, "blockOwnerDeletion": true}])
}

async fn member(cluster: &Cluster, family: &str, at: usize, owner: Option<&Value>) -> Result<Value> {
    let (name, owners) = (format!("{family}-{at}"), owner.map(reference));
    let metadata = json!({"name": name, "labels": {"family": family}, "ownerReferences": owners});
    cluster.create::<ConfigMap>(NS, &json!({"metadata": metadata})).await
}

/// Each owns the next. Returns the last.
async fn chain(cluster: &Cluster, family: &str, length: usize) -> Result<Value> {
    let mut last = member(cluster, family, 0, None).await?;
    for at in 1..length {
        last = member(cluster, family, at, Some(&last)).await?;
    }
    Ok(last)
}

async fn delete(cluster: &Cluster, family: &str, policy: &str) -> Result<()> {
    let path = format!("{MAPS}/{family}-0?propagationPolicy={policy}");
    cluster.request(Method::DELETE, &path, None).await.map(drop)
}

/// Waits for the first member to go, and then for the last.
async fn collected(cluster: &Cluster, family: &str, last: usize) -> Result<()> {
    poll_slowly(&format!("the {family} to go"), async || {
        for at in [0, last] {
            ensure!(!cluster.exists::<ConfigMap>(NS, &format!("{family}-{at}")).await?, "{at} is there");
        }
        let left = cluster.list::<ConfigMap>(NS, &format!("family={family}")).await?.len();
        ensure!(left == 0, "{left} are left");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn deep_chains_and_long_cycles_are_collected() -> Result<()> {
    run_capped("chains", Cluster::sandbox(), async |cluster| {
        let depth = scaled(10_000);
        let (_, last) = tokio::try_join!(chain(cluster, "chain", depth), chain(cluster, "cycle", depth))?;
        let closed = json!({"metadata": {"ownerReferences": reference(&last)}});
        cluster.patch::<ConfigMap>(NS, "cycle-0", &closed).await?;
        restart_one(cluster).await?;
        for family in ["chain", "cycle"] {
            ensure!(cluster.list::<ConfigMap>(NS, &format!("family={family}")).await?.len() == depth);
        }
        tokio::try_join!(delete(cluster, "chain", "Background"), delete(cluster, "cycle", "Foreground"))?;
        tokio::try_join!(collected(cluster, "chain", depth - 1), collected(cluster, "cycle", depth - 1))
            .map(drop)
    })
    .await
}

#[tokio::test]
async fn a_wide_family_goes_before_its_owner() -> Result<()> {
    run_capped("dependents", Cluster::sandbox(), async |cluster| {
        let (width, owner) = (scaled(50_000), member(cluster, "family", 0, None).await?);
        create_many(width, async |at| member(cluster, "family", at + 1, Some(&owner)).await).await?;
        delete(cluster, "family", "Foreground").await?;
        poll_slowly("the owner to go", async || {
            Ok(ensure!(!cluster.exists::<ConfigMap>(NS, "family-0").await?))
        })
        .await?;
        ensure!(cluster.list::<ConfigMap>(NS, "family=family").await?.is_empty(), "the owner went first");
        Ok(())
    })
    .await
}
