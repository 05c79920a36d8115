//! The time from a pod's change of readiness to its EndpointSlice, in a quiet cluster.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::name;
use shoal_sandbox::annotations::READY;

use crate::apps::Apps;
use crate::managers::{Manager, RunningManager, wait_until_idle};
use crate::report::{Measurement, compare, measurement, quantile};
use crate::watch::Watch;

const APPS: Apps = Apps::tiny(60, 5, 1);
/// The least time from one change to the next.
const PACE: Duration = Duration::from_millis(50);
/// The first pass over all keys is a backlog, and a replica expects more of it for some seconds.
const WARM_UP: Duration = Duration::from_secs(6);

pub async fn run(rounds: u32) -> Result<()> {
    compare("From a pod's change to its EndpointSlice, ms", rounds, Manager::COMPARED, round).await
}

async fn round(manager: Manager) -> Result<Vec<Measurement>> {
    let cluster = &APPS.conditions.start_cluster().await?;
    APPS.populate(cluster).await?;
    let running = RunningManager::start(cluster, manager).await?;
    let namespace = APPS.namespace(0);
    // Neighbours in this order belong to different Services.
    let mut all = cluster.list::<Pod>(&namespace, "").await?;
    all.sort_by_key(|pod| pod["metadata"]["uid"].to_string());
    let mut pods = Watch::<Value>::start(cluster, "/api/v1/pods").await?;
    let mut slices = Watch::<Value>::start(cluster, "/apis/discovery.k8s.io/v1/endpointslices").await?;

    let mut turn = async |pod: &str, ready: bool| {
        let patch = json!({"metadata": {"annotations": {READY: ready.to_string()}}});
        cluster.patch::<Pod>(&namespace, pod, &patch).await?;
        let reported = loop {
            let change = pods.next().await?;
            if name(&change.object) == pod
                && change.object["status"]["containerStatuses"][0]["ready"] == ready
            {
                break change.seen;
            }
        };
        loop {
            let change = slices.next().await?;
            let mut endpoints = change.object["endpoints"].as_array().into_iter().flatten();
            if endpoints.any(|it| it["targetRef"]["name"] == pod && it["conditions"]["ready"] == ready) {
                return anyhow::Ok(change.seen.saturating_duration_since(reported).as_secs_f64() * 1000.0);
            }
        }
    };
    // The first change also waits for the manager to start.
    for ready in [false, true] {
        running.during(turn(name(&all[0]), ready)).await?;
    }
    wait_until_idle(cluster).await?;
    tokio::time::sleep(WARM_UP).await;

    let mut measurements = Vec::new();
    for (ready, label) in [(false, "Turning unready"), (true, "Turning ready")] {
        let mut samples = Vec::new();
        for pod in &all {
            let (took, ()) = tokio::join!(running.during(turn(name(pod), ready)), tokio::time::sleep(PACE));
            samples.push(took?);
        }
        measurements.push(measurement(format!("{label}, median"), 1, quantile(&mut samples, 0.5)));
        measurements.push(measurement(format!("{label}, p99"), 1, quantile(&mut samples, 0.99)));
    }
    Ok(measurements)
}
