//! A resource that leaves discovery has not lost its objects.

use anyhow::ensure;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{ResourceQuota, Secret};
use shoal_sandbox::faults::{HiddenApis, WatchEnd};
use shoal_sandbox::{Signal, free_port};

use super::*;
use crate::faults::aggregated::AggregatedApi;
use crate::faults::bystanders::Bystanders;
use crate::faults::crd::{WidgetCrd, collected, is_not_found};
use crate::faults::proxied::ProxiedCluster;

const CONTROLLERS: &str =
    "--controllers=garbagecollector,namespace,resourcequota,serviceaccount,pvc-protection";

async fn start_cluster() -> Result<ProxiedCluster> {
    let cluster = ProxiedCluster::start(Cluster::sandbox().nodes(0), 2, &[CONTROLLERS]).await?;
    cluster.slots.iter().try_for_each(|slot| cluster.start_in(slot))?;
    cluster.balanced().await?;
    Ok(cluster)
}

/// Waits until every replica has cached `count` objects of a resource.
async fn cached(cluster: &ProxiedCluster, resource: &str, count: usize) -> Result<()> {
    until(&format!("every replica to cache {count} of {resource}"), async || {
        for replica in cluster.replicas() {
            let cached = replica.metric(&format!("shoal_cache_objects{{resource=\"{resource}\"")).await?;
            ensure!(cached == count as f64, "{} has {cached}", replica.identity);
        }
        Ok(())
    })
    .await
}

/// Returns once every replica has asked discovery anew, and the collector has worked since.
async fn collector_has_looked(cluster: &ProxiedCluster, ns: &str, name: &str) -> Result<()> {
    let sentinels = WidgetCrd::define(cluster, &format!("{name}.{ns}.example"), ns).await?;
    sentinels.add_owner(name).await?;
    cached(cluster, &sentinels.name(), 1).await?;
    cluster.request(Method::DELETE, &format!("{}/{name}", sentinels.path(0)), None).await?;
    collected(cluster, ns, name).await
}

/// Makes 20 owners as `v1beta1`, adds `v1`, and retires the first.
async fn upgrade<'a>(cluster: &'a ProxiedCluster, ns: &str) -> Result<(WidgetCrd<'a>, Bystanders<'a>)> {
    cluster.namespace(ns).await?;
    let mut widgets = WidgetCrd::define(cluster, &format!("{ns}.example"), ns).await?;
    try_join_all((0..20).map(async |index| widgets.add_owner(&format!("owner-{index}")).await)).await?;
    cached(cluster, &widgets.name(), 20).await?;
    let mut bystanders = Bystanders::new(cluster, ns);
    bystanders.check().await?;
    ensure!(bystanders.count() == 40);
    widgets.serve(1, true).await?;
    widgets.serve(0, false).await?;
    collector_has_looked(cluster, ns, "sentinel").await?;
    Ok((widgets, bystanders))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_resource_that_leaves_discovery_keeps_its_objects() -> Result<()> {
    let cluster = &start_cluster().await?;
    let (retired, deleted, unserved, aggregated, held, broken) = tokio::join!(
        a_retired_version_deletes_nothing(cluster, "retired"),
        references_to_a_retired_version_are_followed(cluster, "followed"),
        an_unserved_kind_is_unknown_until_its_crd_is_deleted(cluster, "unserved"),
        an_api_service_comes_and_goes(cluster, "aggregated"),
        a_crd_that_is_deleted_by_force_proves_nothing(cluster, "held", false),
        a_crd_that_is_deleted_by_force_proves_nothing(cluster, "broken", true),
    );
    let shadowed = a_crd_behind_an_api_service_holds_no_namespace(cluster, "shadowed").await;
    let unloaded = a_namespace_waits_for_a_crd_that_is_not_loaded(cluster, "unloaded").await;
    let failures = [retired, deleted, unserved, aggregated, held, broken, shadowed, unloaded]
        .into_iter()
        .filter_map(Result::err);
    let failures = Vec::from_iter(failures.map(|error| format!("{error:#}")));
    ensure!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

async fn a_retired_version_deletes_nothing(cluster: &ProxiedCluster, ns: &str) -> Result<()> {
    let (widgets, mut bystanders) = upgrade(cluster, ns).await?;
    bystanders.check().await?;

    // The CRD's deletion collects all, which also shows that the oracle sees a loss.
    widgets.delete().await?;
    try_join_all((0..20).map(async |index| collected(cluster, ns, &format!("owner-{index}")).await)).await?;
    ensure!(bystanders.lost().await?.len() == 40);
    Ok(())
}

async fn references_to_a_retired_version_are_followed(cluster: &ProxiedCluster, ns: &str) -> Result<()> {
    let (widgets, _) = upgrade(cluster, ns).await?;
    for (name, policy) in [("owner-0", "Background"), ("owner-1", "Foreground")] {
        let path = format!("{}/{name}", widgets.path(1));
        // This one is made after the upgrade, so that only the owner's deletion can explain its end.
        let mut late = owned(&format!("{name}-late"), &[&cluster.request(Method::GET, &path, None).await?]);
        late["metadata"]["ownerReferences"][0]["apiVersion"] = format!("{}/v1beta1", widgets.group).into();
        cluster.create::<Secret>(ns, &late).await?;
        // An owner that no cache ever showed can only be judged by a live read.
        late["metadata"]["name"] = format!("{name}-stray").into();
        late["metadata"]["ownerReferences"][0]["uid"] = "never-seen".into();
        cluster.create::<Secret>(ns, &late).await?;
        cluster.request(Method::DELETE, &format!("{path}?propagationPolicy={policy}"), None).await?;
        collected(cluster, ns, name).await?;
        for suffix in ["late", "stray"] {
            cluster.wait_gone::<Secret>(ns, &format!("{name}-{suffix}")).await?;
        }
        until("the owner to go", async || {
            ensure!(cluster.request(Method::GET, &path, None).await.is_err_and(|error| is_not_found(&error)));
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn an_unserved_kind_is_unknown_until_its_crd_is_deleted(
    cluster: &ProxiedCluster,
    ns: &str,
) -> Result<()> {
    cluster.namespace(ns).await?;
    let mut widgets = WidgetCrd::define(cluster, &format!("{ns}.example"), ns).await?;
    widgets.add_owner("owner").await?;
    let count = format!("count/{}", widgets.name());
    let quota =
        json!({"metadata": {"name": "all"}, "spec": {"hard": {&count: "5", "count/configmaps": "5"}}});
    cluster.create::<ResourceQuota>(ns, &quota).await?;
    let used = |name: &str| format!("/status/used/{}", name.replace('/', "~1"));
    cluster.wait_for::<ResourceQuota>(ns, "all", &used(&count), "1").await?;
    cached(cluster, &widgets.name(), 1).await?;
    let mut bystanders = Bystanders::new(cluster, ns);
    bystanders.check().await?;

    config_map(cluster, ns, "counted", &[]).await?;
    widgets.serve(0, false).await?;
    collector_has_looked(cluster, ns, "sentinel").await?;
    cluster.delete::<ConfigMap>(ns, "counted").await?;
    let quota = cluster.wait_for::<ResourceQuota>(ns, "all", &used("count/configmaps"), "0").await?;
    ensure!(quota["status"]["used"][&count] == "1", "{}", quota["status"]);
    bystanders.check().await?;

    // The watches must have ended, so that only the CRD's deletion tells of the owner's.
    cluster.slots.iter().for_each(|slot| slot.proxy.cut_watches(WatchEnd::Broken));
    widgets.delete().await?;
    collected(cluster, ns, "owner").await
}

/// The API server's cleanup hangs on a finalizer or on a dead conversion webhook, and a user cuts it short.
async fn a_crd_that_is_deleted_by_force_proves_nothing(
    cluster: &ProxiedCluster,
    ns: &str,
    is_broken: bool,
) -> Result<()> {
    cluster.namespace(ns).await?;
    let (mut widgets, dead) = (WidgetCrd::define(cluster, &format!("{ns}.example"), ns).await?, free_port()?);
    let crd = widgets.name();
    let logged = async |text: &str| {
        until(text, async || {
            let has_line = |log: String| log.lines().any(|line| line.contains(text) && line.contains(&crd));
            ensure!(cluster.replicas().iter().all(|replica| has_line(replica.log())));
            Ok(())
        })
        .await
    };
    widgets.add_owner("owner").await?;
    cached(cluster, &crd, 1).await?;
    let mut bystanders = Bystanders::new(cluster, ns);
    bystanders.check().await?;
    if is_broken {
        (widgets.served, widgets.storage) = (vec![false, true], 1);
        let client = json!({"url": format!("https://{dead}/")});
        let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": client});
        let spec = json!({"versions": widgets.versions(), "conversion": {"strategy": "Webhook", "webhook": webhook}});
        cluster.patch::<CustomResourceDefinition>("", &crd, &json!({"spec": spec})).await?;
        logged("cannot keep a cache current").await?;
    } else {
        let hold = json!({"metadata": {"finalizers": [HOLD]}});
        cluster.request(Method::PATCH, &format!("{}/owner", widgets.path(0)), Some(&hold)).await?;
    }
    cluster.delete::<CustomResourceDefinition>("", &crd).await?;
    cluster.patch::<CustomResourceDefinition>("", &crd, &json!({"metadata": {"finalizers": null}})).await?;
    logged("its objects may not be").await?;
    collector_has_looked(cluster, ns, "sentinel").await?;
    bystanders.check().await?;
    // The owner was there all along.
    let widgets = WidgetCrd::define(cluster, &widgets.group, ns).await?;
    cluster.request(Method::GET, &format!("{}/owner", widgets.path(0)), None).await.map(drop)
}

async fn a_crd_behind_an_api_service_holds_no_namespace(cluster: &ProxiedCluster, ns: &str) -> Result<()> {
    let group = format!("{ns}.example");
    tokio::try_join!(cluster.namespace(ns), cluster.namespace("doomed"))?;
    let gadgets = AggregatedApi::start(cluster, &group, ns).await?;
    cluster.create::<CustomResourceDefinition>("", &crd(&group)).await?;
    collector_has_looked(cluster, ns, "sentinel").await?;
    cluster.delete::<Namespace>("", "doomed").await?;
    cluster.wait_gone::<Namespace>("", "doomed").await?;
    gadgets.unregister().await
}

async fn an_api_service_comes_and_goes(cluster: &ProxiedCluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let gadgets = AggregatedApi::start(cluster, &format!("{ns}.example"), ns).await?;
    cached(cluster, &format!("gadgets.{}", gadgets.group), 1).await?;
    let mut bystanders = Bystanders::new(cluster, ns);
    bystanders.check().await?;
    let _dead = gadgets.fail().await?;
    collector_has_looked(cluster, ns, "down").await?;
    bystanders.check().await?;
    gadgets.unregister().await?;
    collector_has_looked(cluster, ns, "unregistered").await?;
    bystanders.check().await
}

async fn a_namespace_waits_for_a_crd_that_is_not_loaded(cluster: &ProxiedCluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let widgets = WidgetCrd::define(cluster, &format!("{ns}.example"), ns).await?;
    widgets.add_owner("owner").await?;
    // Replicas that start now have never seen the kind.
    for slot in &cluster.slots {
        slot.stop_replica(Signal::Term).await?;
        slot.proxy.hide(HiddenApis { unloaded: vec![widgets.group.clone()], ..HiddenApis::default() });
    }
    cluster.start_in(&cluster.slots[0])?;
    cluster.delete::<Namespace>("", ns).await?;
    blocked_by(cluster, ns, "NamespaceDeletionContentFailure", &widgets.name()).await?;
    cluster.slots[0].proxy.hide(HiddenApis::default());
    cluster.wait_gone::<Namespace>("", ns).await?;
    let left = cluster.request(Method::GET, &widgets.path(0), None).await?;
    ensure!(left["items"] == json!([]), "{left}");
    Ok(())
}
