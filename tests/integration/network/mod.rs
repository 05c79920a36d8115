pub mod fixtures;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Endpoints, Event, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use shoal_harness::{Cluster, WriteOrigin, name, until};

use self::fixtures::{create_pods_and_services, distribution, items, pod, ready, service, slices, steer};

/// The writes to slices and Endpoints in a namespace by shoal, or else by KCM, as `verb resource name`.
fn writes(cluster: &Cluster, ns: &str, by_shoal: bool) -> Result<Vec<String>> {
    let events = cluster.audit()?.into_iter().filter(|event| {
        let by_manager = event.user.contains("controller") && WriteOrigin::of(event).is_some() == by_shoal;
        by_manager && event.object.namespace == ns && event.object.resource.starts_with("endpoint")
    });
    Ok(events.map(|it| format!("{} {} {}", it.verb, it.object.resource, it.object.name)).collect())
}

#[tokio::test]
async fn services_list_their_pods() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().zones(&["a", "b"])).await?;
    cluster.start_ring(3, &["--max-endpoints-per-slice=2", "--mirroring-max-endpoints-per-subset=1"]).await?;
    tokio::try_join!(
        ended_pods_are_not_published(&cluster, "ended"),
        one_pods_change_rewrites_one_slice(&cluster, "packed"),
        mirroring_stops_at_the_limit(&cluster, "mirrored"),
        edits_are_undone(&cluster, "edited"),
        restored_endpoints_wait_for_their_service(&cluster, "restored"),
    )?;
    zones_follow_the_node(&cluster, "zoned").await?;
    leftovers_go_after_an_outage(&cluster, "left").await
}

async fn ended_pods_are_not_published(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<Service>(ns, &service("web", json!({"publishNotReadyAddresses": true}))).await?;
    for name in ["fails", "succeeds", "unready"] {
        cluster.create::<Pod>(ns, &pod(name, &[("ready", "false")])).await?;
    }
    ready(cluster, ns, "web", &["fails", "succeeds", "unready"]).await?;
    steer(cluster, ns, "fails", "exit-code", "1").await?;
    steer(cluster, ns, "succeeds", "exit-code", "0").await?;
    slices(cluster, ns, "web", &[1]).await?;
    ready(cluster, ns, "web", &["unready"]).await?;
    cluster.wait_for::<Endpoints>(ns, "web", "/subsets/0/notReadyAddresses", Value::Null).await.map(drop)
}

async fn one_pods_change_rewrites_one_slice(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<Service>(ns, &service("web", json!({}))).await?;
    let pods = ["a", "b", "c", "d", "e"];
    for name in pods {
        cluster.create::<Pod>(ns, &pod(name, &[])).await?;
    }
    ready(cluster, ns, "web", &pods).await?;
    let before = slices(cluster, ns, "web", &[1, 2, 2]).await?;
    steer(cluster, ns, "a", "ready", "false").await?;
    ready(cluster, ns, "web", &pods[1..]).await?;
    let after = slices(cluster, ns, "web", &[1, 2, 2]).await?;
    ensure!(after.iter().filter(|slice| !before.contains(slice)).count() == 1, "{before:?} {after:?}");
    Ok(())
}

async fn mirroring_stops_at_the_limit(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let subsets = json!([{"addresses": [{"ip": "192.0.2.1"}, {"ip": "192.0.2.2"}]}]);
    cluster.create::<Endpoints>(ns, &json!({"metadata": {"name": "db"}, "subsets": subsets})).await?;
    cluster.create::<Service>(ns, &service("db", json!({"selector": null}))).await?;
    slices(cluster, ns, "db", &[1]).await?;
    let message = cluster.wait_for_event(ns, "db", "TooManyAddressesToMirror").await?;
    ensure!(message.ends_with("1 addresses were skipped"), "{message}");
    cluster.delete::<Endpoints>(ns, "db").await?;
    slices(cluster, ns, "db", &[]).await.map(drop)
}

async fn restored_endpoints_wait_for_their_service(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let labels = json!({"endpoints.kubernetes.io/managed-by": "endpoint-controller"});
    let subsets = json!([{"addresses": [{"ip": "192.0.2.1"}]}]);
    let restored = json!({"metadata": {"name": "db", "labels": labels}, "subsets": subsets});
    let uid = cluster.create::<Endpoints>(ns, &restored).await?["metadata"]["uid"].take();
    // Meanwhile the controller shows that it works, on Endpoints that a late write left of a deleted Service.
    cluster.create::<Service>(ns, &service("web", json!({}))).await?;
    ready(cluster, ns, "web", &[]).await?;
    cluster.delete::<Service>(ns, "web").await?;
    let late = json!({"metadata": {"name": "web", "labels": labels}});
    until("a late write", async || cluster.create::<Endpoints>(ns, &late).await).await?;
    cluster.wait_gone::<Endpoints>(ns, "web").await?;

    cluster.create::<Service>(ns, &service("db", json!({"selector": null}))).await?;
    ensure!(cluster.get::<Endpoints>(ns, "db").await?["metadata"]["uid"] == uid);
    let mirrored = slices(cluster, ns, "db", &[1]).await?;
    ensure!(mirrored[0]["endpoints"][0]["addresses"] == json!(["192.0.2.1"]), "{mirrored:?}");
    Ok(())
}

async fn edits_are_undone(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<Service>(ns, &service("web", json!({}))).await?;
    cluster.create::<Pod>(ns, &pod("a", &[])).await?;
    ready(cluster, ns, "web", &["a"]).await?;
    let slice = slices(cluster, ns, "web", &[1]).await?.remove(0);
    cluster.patch::<EndpointSlice>(ns, name(&slice), &json!({"endpoints": []})).await?;
    cluster.patch::<Endpoints>(ns, "web", &json!({"subsets": []})).await?;
    ready(cluster, ns, "web", &["a"]).await?;
    cluster.delete::<EndpointSlice>(ns, name(&slice)).await?;
    cluster.delete::<Endpoints>(ns, "web").await?;
    ready(cluster, ns, "web", &["a"]).await
}

async fn zones_follow_the_node(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let spec = json!({"trafficDistribution": distribution(cluster, "PreferSameZone")});
    cluster.create::<Service>(ns, &service("web", spec)).await?;
    cluster.create::<Pod>(ns, &pod("a", &[])).await?;
    let slice = slices(cluster, ns, "web", &[1]).await?.remove(0);
    let node = slice["endpoints"][0]["nodeName"].as_str().unwrap_or_default();
    let labels = json!({"topology.kubernetes.io/zone": "moved"});
    cluster.patch::<Node>("", node, &json!({"metadata": {"labels": labels}})).await?;
    let hint = "/endpoints/0/hints/forZones/0/name";
    cluster.wait_for::<EndpointSlice>(ns, name(&slice), hint, "moved").await.map(drop)
}

async fn leftovers_go_after_an_outage(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    cluster.create::<Service>(ns, &service("web", json!({}))).await?;
    cluster.create::<Service>(ns, &service("db", json!({"selector": null}))).await?;
    for name in ["db", "alone"] {
        let endpoints =
            json!({"metadata": {"name": name}, "subsets": [{"addresses": [{"ip": "192.0.2.1"}]}]});
        cluster.create::<Endpoints>(ns, &endpoints).await?;
    }
    ready(cluster, ns, "web", &[]).await?;
    slices(cluster, ns, "db", &[1]).await?;
    let labels = cluster.get::<Endpoints>(ns, "web").await?["metadata"]["labels"].take();

    cluster.stop_ring().await?;
    cluster.delete::<Service>(ns, "web").await?;
    cluster.delete::<Endpoints>(ns, "db").await?;
    // The API server deletes a Service's Endpoints, but a late write may bring them back.
    cluster.create::<Endpoints>(ns, &json!({"metadata": {"name": "web", "labels": labels}})).await?;
    cluster.start_ring(1, &[]).await?;
    slices(cluster, ns, "web", &[]).await?;
    slices(cluster, ns, "db", &[]).await?;
    cluster.wait_gone::<Endpoints>(ns, "web").await?;
    ensure!(cluster.exists::<Endpoints>(ns, "alone").await?, "a user's Endpoints were deleted");
    Ok(())
}

#[tokio::test]
async fn kcm_and_shoal_take_over_each_others_objects() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().zones(&["a", "b", "c"])).await?;
    let controllers = "--controllers=serviceaccount,endpoint,endpointslice,endpointslicemirroring";
    let flags = ["--leader-elect=false", controllers];
    let populate = async |ns| {
        cluster.namespace(ns).await?;
        create_pods_and_services(&cluster, ns).await?;
        // All in one zone, so that the hints assign two of them to the other zones.
        let mut auto = service("auto", json!({"selector": {"app": "auto"}}));
        auto["metadata"]["annotations"] = json!({"service.kubernetes.io/topology-mode": "Auto"});
        cluster.create::<Service>(ns, &auto).await?;
        for name in ["x", "y", "z"] {
            let mut pod = pod(name, &[]);
            pod["metadata"]["labels"]["app"] = "auto".into();
            pod["spec"]["nodeSelector"] = json!({"topology.kubernetes.io/zone": "a"});
            cluster.create::<Pod>(ns, &pod).await?;
        }
        ready(&cluster, ns, "auto", &["x", "y", "z"]).await?;
        let slice = slices(&cluster, ns, "auto", &[3]).await?.remove(0);
        let hints = items(&slice["endpoints"]).filter_map(|it| it["hints"]["forZones"][0]["name"].as_str());
        let zones = std::collections::BTreeSet::from_iter(hints);
        ensure!(zones.len() == 3, "{zones:?}");
        Ok(())
    };

    let kcm = cluster.start_kcm(&[flags[0], flags[1], "--kube-api-qps=500"]).await?;
    populate("theirs").await?;
    drop(kcm);
    cluster.start_ring(3, &flags).await?;
    populate("ours").await?;
    cluster.stop_ring().await?;
    let mut rewritten = writes(&cluster, "theirs", true)?;
    if cluster.release() == shoal_sandbox::Release::V1_31 {
        // Each Endpoints object gets the `managed-by` label, once.
        let mut labelled = std::collections::HashSet::new();
        rewritten.retain(|write| !write.starts_with("update endpoints ") || !labelled.insert(write.clone()));
    }
    ensure!(rewritten.is_empty(), "shoal rewrote KCM's objects: {rewritten:?}");

    let shoals_events = cluster.list::<Event>("ours", "").await?;
    let _kcm = cluster.start_kcm(&[flags[0], flags[1], "--kube-api-qps=500"]).await?;
    populate("later").await?;
    until("KCM's writes to be audited", async || {
        ensure!(!writes(&cluster, "later", false)?.is_empty(), "none");
        Ok(())
    })
    .await?;
    // KCM orders ports and subsets by a hash of its own, and so may put Endpoints in that order. It also updates
    // slices that have endpoints and no ports at every reconcile.
    let habits = ["update endpoints ", "update endpointslices headless-", "update endpointslices unmatched-"];
    let mut rewritten = writes(&cluster, "ours", false)?;
    rewritten.retain(|write| !habits.iter().any(|habit| write.starts_with(habit)));
    // A KCM that starts may look at a Service when it has seen no node, or only those of one zone. It then drops the
    // hints, and says so later.
    if rewritten.extract_if(.., |write| write.starts_with("update endpointslices auto-")).count() > 0 {
        until("KCM to say why it rewrote the slice", async || {
            let events = cluster.list::<Event>("ours", "").await?;
            let kcms_events = events.iter().filter(|it| !shoals_events.contains(it));
            let messages = Vec::from_iter(kcms_events.filter_map(|it| it["message"].as_str()));
            let causes = ["Insufficient Node information", "Nodes only ready in one zone"];
            ensure!(
                messages.iter().any(|it| causes.iter().any(|cause| it.starts_with(cause))),
                "{messages:?}"
            );
            Ok(())
        })
        .await?;
    }
    ensure!(rewritten.is_empty(), "KCM rewrote shoal's objects: {rewritten:?}");
    Ok(())
}
