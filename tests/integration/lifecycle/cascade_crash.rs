//! A replica dies in the middle of each kind of cascade.

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, stream};
use shoal_sandbox::Signal;

use super::*;

const CHILDREN: usize = 60;

#[tokio::test]
async fn a_killed_replica_loses_no_orphan_and_leaves_no_dependent() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    // The rate limit slows the work down, so that a replica can be killed in the middle of it.
    cluster.start_ring(3, &["--kube-api-qps=40", "--kube-api-burst=1"]).await?;
    let victim = cluster.replicas().remove(0);
    let ring = cluster.ring().await?;
    let held = |kind: &str, namespace: &str, name: &str| {
        let owner = ring.owner(shoal_shard::Partition::of("", kind, namespace, name));
        owner.is_some_and(|it| it.member.identity.as_str() == victim.identity)
    };
    let name_where =
        |fits: &dyn Fn(&str) -> bool| (0..).map(|n| format!("top-{n}")).find(|it| fits(it)).unwrap();
    let doomed = name_where(&|name| held("Namespace", "", name));
    let mut tops = Vec::new();
    for ns in ["background", "foreground", "orphan", &doomed] {
        cluster.namespace(ns).await?;
        let top = config_map(&cluster, ns, &name_where(&|name| held("ConfigMap", ns, name)), &[]).await?;
        let child = async |n| config_map(&cluster, ns, &format!("child-{n}"), &[&top]).await.map(drop);
        stream::iter(0..CHILDREN).map(child).buffer_unordered(8).try_collect::<()>().await?;
        tops.push(name(&top).to_owned());
    }

    cascade(&cluster, "background", &tops[0], "Background").await?;
    cascade(&cluster, "foreground", &tops[1], "Foreground").await?;
    cascade(&cluster, "orphan", &tops[2], "Orphan").await?;
    cluster.delete::<Namespace>("", &doomed).await?;
    let written = |ns: &str| -> Result<usize> {
        let writes = cluster.writes()?;
        let mine =
            writes.iter().filter(|(writer, _)| writer.replica == victim.identity).map(|(_, it)| &it.object);
        Ok(mine.filter(|it| it.namespace == ns && it.name.starts_with("child-")).count())
    };
    let children = async |ns| -> Result<Vec<Value>> {
        let all = cluster.list::<ConfigMap>(ns, "").await?;
        Ok(all.into_iter().filter(|it| name(it).starts_with("child-")).collect())
    };
    let owned_children = async |ns| -> Result<usize> {
        Ok(children(ns).await?.iter().filter(|it| !it["metadata"]["ownerReferences"].is_null()).count())
    };
    until("the victim to be at work", async || {
        ensure!(written("orphan")? > 0 && written(&doomed)? > 0);
        Ok(())
    })
    .await?;
    victim.stop(Signal::Kill).await?;
    for ns in ["background", "foreground", "orphan", &doomed] {
        ensure!(owned_children(ns).await? > 0, "the cascade in {ns} ended before the kill");
    }

    cluster.wait_gone::<ConfigMap>("foreground", &tops[1]).await?;
    ensure!(children("foreground").await?.is_empty(), "the owner went before its dependents");
    cluster.wait_gone::<ConfigMap>("orphan", &tops[2]).await?;
    cluster.wait_gone::<Namespace>("", &doomed).await?;
    ensure!(children(&doomed).await?.is_empty(), "objects outlived their namespace");
    until("the background cascade to end", async || {
        ensure!(children("background").await?.is_empty());
        Ok(())
    })
    .await?;
    ensure!(children("orphan").await?.len() == CHILDREN && owned_children("orphan").await? == 0);
    Ok(())
}
