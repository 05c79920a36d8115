//! A resource that leaves discovery has not lost its objects.

use anyhow::ensure;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{ResourceQuota, Secret};
use shoal_sandbox::faults::{Cut, Hidden};
use shoal_sandbox::{Signal, free_port};

use super::*;
use crate::faults::aggregated::Gadgets;
use crate::faults::bystanders::Bystanders;
use crate::faults::custom::{Widgets, collected, is_not_found};
use crate::faults::rig::Rig;

const CONTROLLERS: &str =
    "--controllers=garbagecollector,namespace,resourcequota,serviceaccount,pvc-protection";

async fn rig() -> Result<Rig> {
    let rig = Rig::start(Cluster::sandbox().nodes(0), 2, &[CONTROLLERS]).await?;
    rig.seats.iter().try_for_each(|seat| rig.fill(seat))?;
    rig.balanced().await?;
    Ok(rig)
}

/// Waits until every replica has cached `count` objects of a resource.
async fn cached(rig: &Rig, resource: &str, count: usize) -> Result<()> {
    until(&format!("every replica to cache {count} of {resource}"), async || {
        for replica in rig.replicas() {
            let cached = replica.metric(&format!("shoal_cache_objects{{resource=\"{resource}\"")).await?;
            ensure!(cached == count as f64, "{} has {cached}", replica.identity);
        }
        Ok(())
    })
    .await
}

/// Returns once every replica has asked discovery anew, and the collector has worked since.
async fn collector_has_looked(rig: &Rig, ns: &str, name: &str) -> Result<()> {
    let sentinels = Widgets::define(rig, &format!("{name}.{ns}.example"), ns).await?;
    sentinels.add_owner(name).await?;
    cached(rig, &sentinels.name(), 1).await?;
    rig.request(Method::DELETE, &format!("{}/{name}", sentinels.path(0)), None).await?;
    collected(rig, ns, name).await
}

/// Makes 20 owners as `v1beta1`, adds `v1`, and retires the first.
async fn upgrade<'a>(rig: &'a Rig, ns: &str) -> Result<(Widgets<'a>, Bystanders<'a>)> {
    rig.namespace(ns).await?;
    let mut widgets = Widgets::define(rig, &format!("{ns}.example"), ns).await?;
    try_join_all((0..20).map(async |index| widgets.add_owner(&format!("owner-{index}")).await)).await?;
    cached(rig, &widgets.name(), 20).await?;
    let mut bystanders = Bystanders::new(rig, ns);
    bystanders.check().await?;
    ensure!(bystanders.count() == 40);
    widgets.serve(1, true).await?;
    widgets.serve(0, false).await?;
    collector_has_looked(rig, ns, "sentinel").await?;
    Ok((widgets, bystanders))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_resource_that_leaves_discovery_keeps_its_objects() -> Result<()> {
    let rig = &rig().await?;
    let (retired, deleted, unserved, aggregated, held, broken) = tokio::join!(
        a_retired_version_deletes_nothing(rig, "retired"),
        references_to_a_retired_version_are_followed(rig, "followed"),
        an_unserved_kind_is_unknown_until_its_crd_is_deleted(rig, "unserved"),
        an_api_service_comes_and_goes(rig, "aggregated"),
        a_crd_that_is_deleted_by_force_proves_nothing(rig, "held", false),
        a_crd_that_is_deleted_by_force_proves_nothing(rig, "broken", true),
    );
    let shadowed = a_crd_behind_an_api_service_holds_no_namespace(rig, "shadowed").await;
    let unloaded = a_namespace_waits_for_a_crd_that_is_not_loaded(rig, "unloaded").await;
    let failures = [retired, deleted, unserved, aggregated, held, broken, shadowed, unloaded]
        .into_iter()
        .filter_map(Result::err);
    let failures = Vec::from_iter(failures.map(|error| format!("{error:#}")));
    ensure!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

async fn a_retired_version_deletes_nothing(rig: &Rig, ns: &str) -> Result<()> {
    let (widgets, mut bystanders) = upgrade(rig, ns).await?;
    bystanders.check().await?;

    // The CRD's deletion collects all, which also shows that the oracle sees a loss.
    widgets.delete().await?;
    try_join_all((0..20).map(async |index| collected(rig, ns, &format!("owner-{index}")).await)).await?;
    ensure!(bystanders.lost().await?.len() == 40);
    Ok(())
}

async fn references_to_a_retired_version_are_followed(rig: &Rig, ns: &str) -> Result<()> {
    let (widgets, _) = upgrade(rig, ns).await?;
    for (name, policy) in [("owner-0", "Background"), ("owner-1", "Foreground")] {
        let path = format!("{}/{name}", widgets.path(1));
        // This one is made after the upgrade, so that only the owner's deletion can explain its end.
        let mut late = owned(&format!("{name}-late"), &[&rig.request(Method::GET, &path, None).await?]);
        late["metadata"]["ownerReferences"][0]["apiVersion"] = format!("{}/v1beta1", widgets.group).into();
        rig.create::<Secret>(ns, &late).await?;
        // An owner that no cache ever showed can only be judged by a live read.
        late["metadata"]["name"] = format!("{name}-stray").into();
        late["metadata"]["ownerReferences"][0]["uid"] = "never-seen".into();
        rig.create::<Secret>(ns, &late).await?;
        rig.request(Method::DELETE, &format!("{path}?propagationPolicy={policy}"), None).await?;
        collected(rig, ns, name).await?;
        for suffix in ["late", "stray"] {
            rig.wait_gone::<Secret>(ns, &format!("{name}-{suffix}")).await?;
        }
        until("the owner to go", async || {
            ensure!(rig.request(Method::GET, &path, None).await.is_err_and(|error| is_not_found(&error)));
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn an_unserved_kind_is_unknown_until_its_crd_is_deleted(rig: &Rig, ns: &str) -> Result<()> {
    rig.namespace(ns).await?;
    let mut widgets = Widgets::define(rig, &format!("{ns}.example"), ns).await?;
    widgets.add_owner("owner").await?;
    let count = format!("count/{}", widgets.name());
    let quota =
        json!({"metadata": {"name": "all"}, "spec": {"hard": {&count: "5", "count/configmaps": "5"}}});
    rig.create::<ResourceQuota>(ns, &quota).await?;
    let used = |name: &str| format!("/status/used/{}", name.replace('/', "~1"));
    rig.wait_for::<ResourceQuota>(ns, "all", &used(&count), "1").await?;
    cached(rig, &widgets.name(), 1).await?;
    let mut bystanders = Bystanders::new(rig, ns);
    bystanders.check().await?;

    config_map(rig, ns, "counted", &[]).await?;
    widgets.serve(0, false).await?;
    collector_has_looked(rig, ns, "sentinel").await?;
    rig.delete::<ConfigMap>(ns, "counted").await?;
    let quota = rig.wait_for::<ResourceQuota>(ns, "all", &used("count/configmaps"), "0").await?;
    ensure!(quota["status"]["used"][&count] == "1", "{}", quota["status"]);
    bystanders.check().await?;

    // The watches must have ended, so that only the CRD's deletion tells of the owner's.
    rig.seats.iter().for_each(|seat| seat.proxy.cut_watches(Cut::Broken));
    widgets.delete().await?;
    collected(rig, ns, "owner").await
}

/// The API server's cleanup hangs on a finalizer or on a dead conversion webhook, and a user cuts it short.
async fn a_crd_that_is_deleted_by_force_proves_nothing(rig: &Rig, ns: &str, is_broken: bool) -> Result<()> {
    rig.namespace(ns).await?;
    let (mut widgets, dead) = (Widgets::define(rig, &format!("{ns}.example"), ns).await?, free_port()?);
    let crd = widgets.name();
    let logged = async |text: &str| {
        until(text, async || {
            let has_line = |log: String| log.lines().any(|line| line.contains(text) && line.contains(&crd));
            ensure!(rig.replicas().iter().all(|replica| has_line(replica.log())));
            Ok(())
        })
        .await
    };
    widgets.add_owner("owner").await?;
    cached(rig, &crd, 1).await?;
    let mut bystanders = Bystanders::new(rig, ns);
    bystanders.check().await?;
    if is_broken {
        (widgets.served, widgets.storage) = (vec![false, true], 1);
        let client = json!({"url": format!("https://{dead}/")});
        let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": client});
        let spec = json!({"versions": widgets.versions(), "conversion": {"strategy": "Webhook", "webhook": webhook}});
        rig.patch::<CustomResourceDefinition>("", &crd, &json!({"spec": spec})).await?;
        logged("cannot keep a cache current").await?;
    } else {
        let hold = json!({"metadata": {"finalizers": [HOLD]}});
        rig.request(Method::PATCH, &format!("{}/owner", widgets.path(0)), Some(&hold)).await?;
    }
    rig.delete::<CustomResourceDefinition>("", &crd).await?;
    rig.patch::<CustomResourceDefinition>("", &crd, &json!({"metadata": {"finalizers": null}})).await?;
    logged("its objects may not be").await?;
    collector_has_looked(rig, ns, "sentinel").await?;
    bystanders.check().await?;
    // The owner was there all along.
    let widgets = Widgets::define(rig, &widgets.group, ns).await?;
    rig.request(Method::GET, &format!("{}/owner", widgets.path(0)), None).await.map(drop)
}

async fn a_crd_behind_an_api_service_holds_no_namespace(rig: &Rig, ns: &str) -> Result<()> {
    let group = format!("{ns}.example");
    tokio::try_join!(rig.namespace(ns), rig.namespace("doomed"))?;
    let gadgets = Gadgets::start(rig, &group, ns).await?;
    rig.create::<CustomResourceDefinition>("", &crd(&group)).await?;
    collector_has_looked(rig, ns, "sentinel").await?;
    rig.delete::<Namespace>("", "doomed").await?;
    rig.wait_gone::<Namespace>("", "doomed").await?;
    gadgets.unregister().await
}

async fn an_api_service_comes_and_goes(rig: &Rig, ns: &str) -> Result<()> {
    rig.namespace(ns).await?;
    let gadgets = Gadgets::start(rig, &format!("{ns}.example"), ns).await?;
    cached(rig, &format!("gadgets.{}", gadgets.group), 1).await?;
    let mut bystanders = Bystanders::new(rig, ns);
    bystanders.check().await?;
    let _dead = gadgets.fail().await?;
    collector_has_looked(rig, ns, "down").await?;
    bystanders.check().await?;
    gadgets.unregister().await?;
    collector_has_looked(rig, ns, "unregistered").await?;
    bystanders.check().await
}

async fn a_namespace_waits_for_a_crd_that_is_not_loaded(rig: &Rig, ns: &str) -> Result<()> {
    rig.namespace(ns).await?;
    let widgets = Widgets::define(rig, &format!("{ns}.example"), ns).await?;
    widgets.add_owner("owner").await?;
    // Replicas that start now have never seen the kind.
    for seat in &rig.seats {
        seat.vacate(Signal::Term).await?;
        seat.proxy.hide(Hidden { unloaded: vec![widgets.group.clone()], ..Hidden::default() });
    }
    rig.fill(&rig.seats[0])?;
    rig.delete::<Namespace>("", ns).await?;
    blocked_by(rig, ns, "NamespaceDeletionContentFailure", &widgets.name()).await?;
    rig.seats[0].proxy.hide(Hidden::default());
    rig.wait_gone::<Namespace>("", ns).await?;
    let left = rig.request(Method::GET, &widgets.path(0), None).await?;
    ensure!(left["items"] == json!([]), "{left}");
    Ok(())
}
