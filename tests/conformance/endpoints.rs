//! The 2 tests of upstream's `test/e2e/network/endpointslice.go`, and 1 each of `endpointslicemirroring.go` and
//! `service_latency.go` beside it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Endpoints, ReplicationController, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};
use shoal_harness::name;
use tokio::time::timeout;

use crate::support::{
    Scene, Watch, expect, fits, items, pod, ready, replication_controller, scenarios, service,
};

scenarios! {
    Parallel: come_and_go_with_a_service, list_the_matching_pods, are_mirrored_into_a_slice;
    Serial: appear_soon_for_many_services;
}

const SERVICE: &str = "kubernetes.io/service-name";

/// A Service that selects no pod has empty Endpoints and an empty slice, for as long as it exists.
async fn come_and_go_with_a_service(scene: &Scene) -> Result<()> {
    let (endpoints, slices) = (scene.all::<Endpoints>().within(30), scene.all::<EndpointSlice>());
    let web = scene.create::<Service>(service("web")).await?;
    endpoints.wait(1, &json!({"metadata": {"name": "web"}, "subsets": []})).await?;
    let labels =
        json!({SERVICE: "web", "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"});
    slices.within(30).wait(1, &json!({"metadata": {"labels": labels}, "endpoints": []})).await?;
    web.delete().await?;
    endpoints.emptied().await?;
    slices.within(90).emptied().await
}

/// Waits until a Service has an address for each of these pods, and checks its port and its target.
async fn serves(scene: &Scene, service: &str, backends: &[(&Value, u16)]) -> Result<()> {
    let counted = async || {
        let subsets = scene.all::<Endpoints>().named(service).get().await?["subsets"].take();
        let mut slices = scene.all::<EndpointSlice>().list().await?;
        slices.retain(|it| it["metadata"]["labels"][SERVICE] == service);
        let addresses = items(&subsets).iter().flat_map(|it| items(&it["addresses"])).count();
        let endpoints = slices.iter().flat_map(|it| items(&it["endpoints"]));
        // An address may be in two slices for a while.
        let distinct = BTreeSet::from_iter(endpoints.map(|it| it["addresses"].to_string())).len();
        let counts = [items(&subsets).len(), addresses, distinct];
        ensure!(counts == [backends.len(); 3] && !slices.is_empty(), "{service} has {counts:?}");
        Ok((subsets, Value::from(slices)))
    };
    let (subsets, slices) = scene.all::<Endpoints>().until(counted).await?;
    let ports = Vec::from_iter(items(&slices).iter().map(|it| items(&it["ports"]).len()));
    ensure!(if backends.is_empty() { ports == [0] } else { ports.iter().all(|&it| it == 1) }, "{slices}");
    for (pod, port) in backends {
        let (ip, ports) =
            (&pod["status"]["podIP"], json!([{"name": "http", "port": port, "protocol": "TCP"}]));
        let uid = &pod["metadata"]["uid"];
        let target = json!({"kind": "Pod", "namespace": scene.namespace, "name": name(pod), "uid": uid});
        expect(&subsets, &json!([{"ports": ports, "addresses": [{"ip": ip, "targetRef": target}]}]))?;
        expect(&slices, &json!([{"ports": ports, "endpoints": [{"addresses": [ip], "targetRef": target}]}]))?;
    }
    Ok(())
}

/// Endpoints and slices name the selected pods at their numbered or named ports, and deleted slices come back.
async fn list_the_matching_pods(scene: &Scene) -> Result<()> {
    let named = |name, port| json!({"name": name, "containerPort": port});
    for (name, ports) in
        [("a", vec![named("main", 3000)]), ("b", vec![named("main", 3001), named("other", 3002)])]
    {
        let mut pod = pod(name);
        (pod["metadata"]["labels"]["pod"], pod["spec"]["containers"][0]["ports"]) =
            (name.into(), ports.into());
        scene.pods().create(pod).await?;
    }
    let services = [
        ("numbered", json!({"pod": "a"}), json!(3000)),
        ("named", json!({"app": "web"}), json!("main")),
        ("unmatched", json!({"pod": "c"}), json!(8080)),
    ];
    for (name, selector, target) in services {
        let ports = json!([{"name": "http", "port": 80, "targetPort": target}]);
        let spec = json!({"selector": selector, "publishNotReadyAddresses": true, "ports": ports});
        scene.create::<Service>(json!({"metadata": {"name": name}, "spec": spec})).await?;
    }
    let pods = scene.pods().wait(2, &ready()).await?;
    let both = [(&pods[0], 3000), (&pods[1], 3001)];
    serves(scene, "numbered", &both[..1]).await?;
    serves(scene, "named", &both).await?;
    serves(scene, "unmatched", &[]).await?;
    let slices = scene.all::<EndpointSlice>();
    for slice in slices.list().await?.iter().filter(|it| it["metadata"]["labels"][SERVICE] == "named") {
        slices.named(name(slice)).delete().await?;
    }
    serves(scene, "named", &both).await
}

/// A slice follows custom Endpoints through their creation, update and deletion, each within 12 s.
async fn are_mirrored_into_a_slice(scene: &Scene) -> Result<()> {
    let (slices, mut manual) = (scene.all::<EndpointSlice>().within(12), service("manual"));
    manual["spec"]["selector"].take();
    scene.create::<Service>(manual).await?;
    let subset = |ip| json!({"addresses": [{"ip": ip}], "ports": [{"port": 80}]});
    let at = |ip| json!({"metadata": {"name": "manual"}, "subsets": [subset(ip)]});
    let mirrored = async |ip| {
        let mut pattern = json!({"ports": [{"port": 80}], "endpoints": [{"addresses": [ip]}]});
        pattern["metadata"]["labels"][SERVICE] = "manual".into();
        let slice = slices.wait(1, &pattern).await?.remove(0);
        let lists = [&slice["ports"], &slice["endpoints"], &slice["endpoints"][0]["addresses"]];
        ensure!(lists.iter().all(|it| items(it).len() == 1), "the slice has more: {slice}");
        Ok(())
    };
    let endpoints = scene.create::<Endpoints>(at("10.1.2.3")).await?;
    mirrored("10.1.2.3").await?;
    endpoints.put(&at("10.2.3.4")).await?;
    mirrored("10.2.3.4").await?;
    endpoints.delete().await?;
    slices.emptied().await
}

/// Of 200 Services, made 15 at a time, half have their endpoints within 20 s, and 99% within 50 s.
async fn appear_soon_for_many_services(scene: &Scene) -> Result<()> {
    scene.create::<ReplicationController>(replication_controller("web", 1)).await?;
    let ip = scene.pods().wait(1, &ready()).await?[0]["status"]["podIP"].take();
    let filled = tokio::sync::watch::Sender::new(BTreeSet::new());
    let note = async |mut watch: Watch, kind: &'static str, pattern: Value| -> Result<()> {
        loop {
            let object = watch.next().await?["object"].take();
            let service = object["metadata"]["labels"][SERVICE].as_str().unwrap_or(name(&object));
            filled.send_if_modified(|it| fits(&object, &pattern) && it.insert((kind, service.to_owned())));
        }
    };
    let trial = async |index: usize| {
        let (name, start) = (format!("web-{index}"), Instant::now());
        scene.create::<Service>(service(&name)).await?;
        let keys = ["endpoints", "slice"].map(|kind| (kind, name.clone()));
        filled.subscribe().wait_for(|it| keys.iter().all(|key| it.contains(key))).await?;
        anyhow::Ok(start.elapsed())
    };
    let (endpoints, slices) =
        (scene.all::<Endpoints>().watch().await?, scene.all::<EndpointSlice>().watch().await?);
    let trials = stream::iter(0..200).map(&trial).buffer_unordered(15).try_collect::<Vec<_>>();
    let mut times = tokio::select! {
        times = timeout(Duration::from_secs(300), trials) => times.context("a Service got no endpoints")??,
        broken = note(endpoints, "endpoints", json!({"subsets": [{"addresses": [{"ip": ip}]}]})) => return broken,
        broken = note(slices, "slice", json!({"endpoints": [{"addresses": [ip]}]})) => return broken,
    };
    times.sort();
    let (median, tail) = (times[100].as_secs_f64(), times[198].as_secs_f64());
    ensure!(median <= 20.0 && tail <= 50.0, "the median is {median} s, and the 99th percentile {tail} s");
    Ok(())
}
