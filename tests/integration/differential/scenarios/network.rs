use anyhow::Result;
use k8s_openapi::api::core::v1::{Endpoints, Pod, Service};
use serde_json::json;
use shoal_harness::Cluster;

use crate::differential::{PairConfig, Scenario, Side};
use crate::network::fixtures::{create_pods_and_services, distribution, pod, ready, service, slices, steer};

pub fn scenarios() -> Vec<Scenario> {
    let zoned =
        PairConfig { sandbox: Cluster::sandbox().zones(&["a", "b", "c"]), ..PairConfig::new("zones") };
    vec![Scenario::new("network-services", services), Scenario::new("network-hints", hints).on(zoned)]
}

async fn services(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    create_pods_and_services(side, ns).await?;
    side.checkpoint("every shape of Service").await?;

    side.delete::<Pod>(ns, "sidecar").await?;
    steer(side, ns, "unready", "ready", "true").await?;
    ready(side, ns, "plain", &["named", "unready"]).await?;
    side.checkpoint("one pod terminates and one gets ready").await?;

    let edits = [
        ("ports", json!({"metadata": {"labels": {"tier": null, "new": "yes"}}})),
        ("dual", json!({"spec": {"ipFamilyPolicy": "SingleStack"}})),
        ("near", json!({"spec": {"trafficDistribution": null}})),
        ("eager", json!({"spec": {"selector": null}})),
        ("manual", json!({"spec": {"selector": {"app": "web"}}})),
        ("plain", json!({"spec": {"selector": {"app": "none"}}})),
    ];
    for (name, edit) in edits {
        side.patch::<Service>(ns, name, &edit).await?;
    }
    ready(side, ns, "plain", &[]).await?;
    side.checkpoint("edited Services").await?;

    side.delete::<Endpoints>(ns, "eager").await?;
    slices(side, ns, "eager", &[1, 2]).await.map(drop)
}

async fn hints(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    let mode = |mode| json!({"metadata": {"annotations": {"service.kubernetes.io/topology-mode": mode}}});
    for zone in ["a", "b", "c"] {
        let mut pod = pod(zone, &[]);
        pod["spec"]["nodeSelector"] = json!({"topology.kubernetes.io/zone": zone});
        side.create::<Pod>(ns, &pod).await?;
    }
    for (name, distribution) in
        [("auto", None), ("few", Some("PreferClose")), ("near", Some(distribution(side, "PreferSameNode")))]
    {
        side.create::<Service>(ns, &service(name, json!({"trafficDistribution": distribution}))).await?;
        ready(side, ns, name, &["a", "b", "c"]).await?;
    }
    side.checkpoint("hints by distribution").await?;

    for name in ["auto", "few"] {
        side.patch::<Service>(ns, name, &mode("Auto")).await?;
    }
    side.wait_for_event(ns, "few", "TopologyAwareHintsEnabled").await?;
    side.patch::<Service>(ns, "few", &json!({"spec": {"selector": {"app": "none"}}})).await?;
    side.note("too few", side.wait_for_event(ns, "few", "TopologyAwareHintsDisabled").await?);
    side.note("enabled", side.wait_for_event(ns, "auto", "TopologyAwareHintsEnabled").await?);
    side.checkpoint("hints by CPU").await?;

    side.patch::<Service>(ns, "auto", &mode("Disabled")).await?;
    side.note("disabled", side.wait_for_event(ns, "auto", "TopologyAwareHintsDisabled").await?);
    Ok(())
}
