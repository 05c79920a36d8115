use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::rbac::v1::ClusterRole;
use shoal_sandbox::free_port;

use super::*;

#[tokio::test]
async fn garbage_is_collected_and_nothing_else() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        background_goes_all_the_way_down(&cluster),
        foreground_waits_for_blocking_dependents(&cluster),
        orphans_stay(&cluster),
        one_live_owner_is_enough(&cluster),
        cycles_end(&cluster),
        references_do_not_cross_namespaces(&cluster),
        crds_come_and_go(&cluster),
        an_owner_of_an_unknown_kind_keeps_its_dependent(&cluster),
    )?;
    Ok(())
}

async fn background_goes_all_the_way_down(cluster: &Cluster) -> Result<()> {
    let ns = "background";
    cluster.namespace(ns).await?;
    let top = config_map(cluster, ns, "top", &[]).await?;
    let middle = cluster.create::<Secret>(ns, &owned("middle", &[&top])).await?;
    config_map(cluster, ns, "bottom", &[&middle]).await?;
    cascade(cluster, ns, "top", "Background").await?;
    // A new object under the owner's name is not the owner.
    config_map(cluster, ns, "top", &[]).await?;
    cluster.wait_gone::<ConfigMap>(ns, "bottom").await?;
    ensure!(!cluster.exists::<Secret>(ns, "middle").await? && cluster.exists::<ConfigMap>(ns, "top").await?);
    Ok(())
}

async fn foreground_waits_for_blocking_dependents(cluster: &Cluster) -> Result<()> {
    let ns = "foreground";
    cluster.namespace(ns).await?;
    let top = config_map(cluster, ns, "top", &[]).await?;
    let middle = config_map(cluster, ns, "middle", &[&top]).await?;
    config_map(cluster, ns, "bottom", &[&middle]).await?;
    set_finalizers(cluster, ns, "bottom", &[HOLD]).await?;
    let mut bystander = owned("bystander", &[&top]);
    bystander["metadata"]["ownerReferences"][0]["blockOwnerDeletion"] = false.into();
    bystander["metadata"]["finalizers"] = json!([HOLD]);
    cluster.create::<ConfigMap>(ns, &bystander).await?;

    cascade(cluster, ns, "top", "Foreground").await?;
    for name in ["bottom", "bystander"] {
        cluster.wait_for::<ConfigMap>(ns, name, "/metadata/deletionGracePeriodSeconds", 0).await?;
    }
    ensure!(
        cluster.exists::<ConfigMap>(ns, "top").await? && cluster.exists::<ConfigMap>(ns, "middle").await?
    );
    set_finalizers(cluster, ns, "bottom", &[]).await?;
    cluster.wait_gone::<ConfigMap>(ns, "top").await?;
    ensure!(
        !cluster.exists::<ConfigMap>(ns, "middle").await?
            && cluster.exists::<ConfigMap>(ns, "bystander").await?
    );
    Ok(())
}

async fn orphans_stay(cluster: &Cluster) -> Result<()> {
    let ns = "orphan";
    cluster.namespace(ns).await?;
    let top = config_map(cluster, ns, "top", &[]).await?;
    config_map(cluster, ns, "child", &[&top]).await?;
    // Its kind is so new that no replica can be watching it yet.
    first_widget(cluster, "orphan.example", ns, owned("late", &[&top])).await?;
    cascade(cluster, ns, "top", "Orphan").await?;
    cluster.wait_gone::<ConfigMap>(ns, "top").await?;
    let late =
        cluster.request(Method::GET, "/apis/orphan.example/v1/namespaces/orphan/widgets/late", None).await?;
    for orphan in [cluster.get::<ConfigMap>(ns, "child").await?, late] {
        ensure!(orphan["metadata"]["ownerReferences"].is_null(), "{orphan}");
    }
    Ok(())
}

async fn one_live_owner_is_enough(cluster: &Cluster) -> Result<()> {
    let ns = "several";
    cluster.namespace(ns).await?;
    let (first, second) =
        (config_map(cluster, ns, "first", &[]).await?, config_map(cluster, ns, "second", &[]).await?);
    let third = cluster.create::<ClusterRole>("", &owned("third", &[])).await?;
    config_map(cluster, ns, "child", &[&first, &second, &third]).await?;
    cascade(cluster, ns, "first", "Background").await?;
    cascade(cluster, ns, "second", "Foreground").await?;
    cluster
        .wait_for::<ConfigMap>(ns, "child", "/metadata/ownerReferences", json!([reference(&third)]))
        .await?;
    cluster.wait_gone::<ConfigMap>(ns, "second").await?;
    cluster.delete::<ClusterRole>("", "third").await?;
    cluster.wait_gone::<ConfigMap>(ns, "child").await
}

async fn cycles_end(cluster: &Cluster) -> Result<()> {
    let ns = "cycle";
    cluster.namespace(ns).await?;
    let a = config_map(cluster, ns, "a", &[]).await?;
    let b = config_map(cluster, ns, "b", &[&a]).await?;
    let c = config_map(cluster, ns, "c", &[&b]).await?;
    cluster.patch::<ConfigMap>(ns, "a", &owned("a", &[&c])).await?;
    cascade(cluster, ns, "a", "Foreground").await?;
    for name in ["a", "b", "c"] {
        cluster.wait_gone::<ConfigMap>(ns, name).await?;
    }
    Ok(())
}

async fn references_do_not_cross_namespaces(cluster: &Cluster) -> Result<()> {
    let (home, away) = ("home", "away");
    tokio::try_join!(cluster.namespace(home), cluster.namespace(away))?;
    let owner = config_map(cluster, home, "owner", &[]).await?;
    config_map(cluster, home, "true-dependent", &[&owner]).await?;
    cluster.create::<Secret>(away, &owned("stray", &[&owner])).await?;
    cluster.create::<ClusterRole>("", &owned("stray-role", &[&owner])).await?;

    cluster.wait_gone::<Secret>(away, "stray").await?;
    cluster.wait_for_event("default", "stray-role", "OwnerRefInvalidNamespace").await?;
    ensure!(cluster.exists::<ConfigMap>(home, "true-dependent").await?);
    cluster.delete::<ConfigMap>(home, "owner").await?;
    cluster.wait_gone::<ConfigMap>(home, "true-dependent").await?;
    // A change makes the collector look again, now that the owner is really gone.
    let mut touched = owned("stray-role", &[&owner]);
    touched["metadata"]["ownerReferences"][0]["name"] = "renamed".into();
    cluster.patch::<ClusterRole>("", "stray-role", &touched).await?;
    until("a second warning", async || {
        let events = cluster.list::<k8s_openapi::api::core::v1::Event>("default", "").await?;
        ensure!(
            events.iter().any(|event| event["message"].as_str().is_some_and(|it| it.contains("renamed")))
        );
        Ok(())
    })
    .await?;
    ensure!(cluster.exists::<ClusterRole>("", "stray-role").await?);
    Ok(())
}

async fn crds_come_and_go(cluster: &Cluster) -> Result<()> {
    let (ns, group) = ("crds", "come-and-go.example");
    cluster.namespace(ns).await?;
    for round in ["first", "second"] {
        let top = config_map(cluster, ns, round, &[]).await?;
        let widget = first_widget(cluster, group, ns, owned("widget", &[&top])).await?;
        config_map(cluster, ns, "bottom", &[&widget]).await?;
        if round == "first" {
            until("every replica to cache the Widget", async || {
                for replica in cluster.replicas() {
                    ensure!(
                        replica.metric(&format!("shoal_cache_objects{{resource=\"widgets.{group}\"")).await?
                            == 1.0
                    );
                }
                Ok(())
            })
            .await?;
            cluster.delete::<CustomResourceDefinition>("", &format!("widgets.{group}")).await?;
            cluster.wait_gone::<CustomResourceDefinition>("", &format!("widgets.{group}")).await?;
        } else {
            cluster.delete::<ConfigMap>(ns, round).await?;
        }
        cluster.wait_gone::<ConfigMap>(ns, "bottom").await?;
    }
    Ok(())
}

async fn an_owner_of_an_unknown_kind_keeps_its_dependent(cluster: &Cluster) -> Result<()> {
    let ns = "unknown";
    cluster.namespace(ns).await?;
    let owner = |version, kind, name| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "uid": "1"}});
    config_map(cluster, ns, "kept", &[&owner("nowhere.example/v1", "Ghost", "a")]).await?;
    config_map(cluster, ns, "misspelled", &[&owner("serving.example", "Service", "a")]).await?;
    config_map(cluster, ns, "odd-name", &[&owner("v1", "Secret", "a/b")]).await?;
    config_map(cluster, ns, "collected", &[&owner("v1", "Secret", "a")]).await?;
    config_map(cluster, ns, "lower-case", &[&owner("v1", "secret", "a")]).await?;
    config_map(cluster, ns, "old-group", &[&owner("extensions/v1beta1", "Deployment", "a")]).await?;
    for name in ["collected", "lower-case", "old-group"] {
        cluster.wait_gone::<ConfigMap>(ns, name).await?;
    }
    for name in ["kept", "misspelled", "odd-name"] {
        ensure!(cluster.exists::<ConfigMap>(ns, name).await?, "{name} was collected");
    }
    Ok(())
}

#[tokio::test]
async fn a_resource_that_cannot_be_listed_pauses_nothing_else() -> Result<()> {
    let (cluster, group, dead) = (Cluster::start().await?, "broken.example", free_port()?);
    first_widget(&cluster, group, "default", owned("stored-as-v1", &[])).await?;
    let mut broken = crd(group);
    let mut v2 = broken["spec"]["versions"][0].clone();
    (v2["name"], broken["spec"]["versions"][0]["served"], broken["spec"]["versions"][0]["storage"]) =
        ("v2".into(), false.into(), false.into());
    broken["spec"]["versions"] = json!([broken["spec"]["versions"][0], v2]);
    let webhook =
        json!({"conversionReviewVersions": ["v1"], "clientConfig": {"url": format!("https://{dead}/")}});
    broken["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
    cluster.patch::<CustomResourceDefinition>("", &format!("widgets.{group}"), &broken).await?;
    // Replicas that start now never get this cache filled.
    cluster.stop_ring().await?;
    cluster.start_ring(2, &[]).await?;
    until("the replicas to report the resource", async || {
        ensure!(cluster.replicas().iter().all(|replica| replica.log().contains("widgets.broken.example")));
        Ok(())
    })
    .await?;
    tokio::try_join!(
        background_goes_all_the_way_down(&cluster),
        foreground_waits_for_blocking_dependents(&cluster),
        orphans_stay(&cluster),
    )?;
    Ok(())
}
