//! A thousand CRDs, each of which the garbage collector watches, under the usual soft limit on open files.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use shoal_harness::{Cluster, shoal_with_file_limit, until};
use shoal_sandbox::eventually;
use shoal_sandbox::faults::Balancer;
use tokio::time::sleep;

use crate::setup::{REPLICAS, report, report_time, secs, start_leading_kcm, working_canaries};

const CRDS: usize = 1000;
const FILES: u32 = 1024;
const MOST_CONNECTIONS: usize = 16;
const CONNECTIONS: &str = "1,000 CRDs: most connections of one process";
const COLLECTED: &str = "1,000 CRDs: from the start until an object of each kind is collected";

fn group(index: usize) -> String {
    format!("g{index}.shoal.example")
}

fn things(index: usize) -> String {
    format!("/apis/{}/v1/namespaces/default/things", group(index))
}

/// A cluster in which each CRD has one object, whose owner is gone.
async fn cluster_with_garbage() -> Result<Cluster> {
    let cluster = Cluster::bare(Cluster::sandbox().audit(false)).await?;
    let owner = cluster.create::<ConfigMap>("default", &json!({"metadata": {"name": "owner"}})).await?;
    cluster.delete::<ConfigMap>("default", "owner").await?;
    let owners =
        json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]}]);
    let define = async |index| cluster.define_things(&group(index)).await.map(drop);
    stream::iter(0..CRDS).map(define).buffer_unordered(8).try_collect::<()>().await?;
    let create = async |index| {
        let metadata = json!({"name": "owned", "ownerReferences": owners});
        let thing =
            json!({"apiVersion": format!("{}/v1", group(index)), "kind": "Thing", "metadata": metadata});
        until("a kind to be served", async || {
            cluster.request(Method::POST, &things(index), Some(&thing)).await
        })
        .await
        .map(drop)
    };
    stream::iter(0..CRDS).map(create).buffer_unordered(32).try_collect::<()>().await?;
    Ok(cluster)
}

/// Waits until the object of each kind is gone, and returns the time since `began`.
async fn collected(cluster: &Cluster, began: Instant) -> Result<Duration> {
    let mut next = 0;
    eventually("the garbage to be collected", secs(240), async || {
        while next < CRDS {
            if !cluster.request(Method::GET, &things(next), None).await?["items"][0].is_null() {
                // Frequent looks would take the CPU that is being measured.
                sleep(secs(1)).await;
                anyhow::bail!("kind {next} has its object");
            }
            next += 1;
        }
        Ok(())
    })
    .await?;
    Ok(began.elapsed())
}

#[tokio::test]
async fn a_thousand_crds_need_few_connections() -> Result<()> {
    let cluster = cluster_with_garbage().await?;
    let (began, mut balancers) = (Instant::now(), Vec::new());
    for index in 0..REPLICAS {
        let balancer = Balancer::start(&[cluster.api_server_address()]).await?;
        let server = format!("--server={}", balancer.url());
        cluster.start_replica_from(shoal_with_file_limit(FILES), &format!("shoal-{index}"), &[&server])?;
        balancers.push(balancer);
    }
    let most = || balancers.iter().map(Balancer::most_connections).max().unwrap_or_default();
    // A replica that runs out of files would otherwise keep the test waiting for minutes.
    let out_of_files = async {
        while most() < FILES as usize / 2 {
            sleep(secs(1)).await;
        }
    };
    let time = tokio::select! {
        time = collected(&cluster, began) => time,
        () = out_of_files => Err(anyhow::anyhow!("given up at {} connections", most())),
    };
    report_time(COLLECTED, "shoal", &time);
    report(CONNECTIONS, "shoal", most());
    time?;
    working_canaries(&cluster).await?.served_within(secs(10)).await?;
    ensure!(cluster.replicas().len() == REPLICAS, "a replica has exited");
    ensure!(most() <= MOST_CONNECTIONS, "a replica had {} connections", most());
    Ok(())
}

#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_with_a_thousand_crds() -> Result<()> {
    let cluster = cluster_with_garbage().await?;
    let (began, balancer) = (Instant::now(), Balancer::start(&[cluster.api_server_address()]).await?);
    let _kcm = start_leading_kcm(&cluster, &[&format!("--master={}", balancer.url())]).await?;
    let time = collected(&cluster, began).await;
    report_time(COLLECTED, "KCM", &time);
    let open = balancer.connections(cluster.api_server_address());
    report(CONNECTIONS, "KCM", format_args!("{}, and {open} at the end", balancer.most_connections()));
    time.map(drop)
}
