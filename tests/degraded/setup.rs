//! What the tests share: controller managers that are known to work before the fault, and the line of a result.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use shoal_harness::{Canaries, Cluster};
use shoal_sandbox::Process;
use shoal_sandbox::faults::Proxy;

pub const REPLICAS: usize = 3;
const CANARIES_A_SHARE: usize = 4;
/// The limit of a wait that is not being measured.
pub const EVENTUALLY: Duration = secs(90);
/// How long stock KCM is given to serve the canaries.
pub const KCM_LIMIT: Duration = secs(120);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Prints a measurement, in a line that is easy to find.
pub fn report(fault: &str, manager: &str, result: impl Display) {
    println!("measured | {fault} | {manager} | {result}");
}

/// The same for a time, or for the failure that came in its place.
pub fn report_time(fault: &str, manager: &str, time: &Result<Duration>) {
    match time {
        Ok(time) => report(fault, manager, format_args!("{:.1} s", time.as_secs_f64())),
        Err(error) => report(fault, manager, error),
    }
}

pub fn as_strs(flags: &[String]) -> Vec<&str> {
    flags.iter().map(String::as_str).collect()
}

/// Starts the replicas, each with the flags for its index, and returns canaries that they have served.
pub async fn start_ring(cluster: &Cluster, flags: impl Fn(usize) -> Vec<String>) -> Result<Canaries<'_>> {
    for index in 0..REPLICAS {
        cluster.start_replica(&format!("shoal-{index}"), &as_strs(&flags(index)))?;
    }
    working_canaries(cluster).await
}

/// Waits until the running replicas share the ring, and returns canaries that they have served.
pub async fn working_canaries(cluster: &Cluster) -> Result<Canaries<'_>> {
    cluster.balanced().await?;
    let canaries = Canaries::in_each_share(cluster, CANARIES_A_SHARE).await?;
    canaries.served_within(EVENTUALLY).await?;
    Ok(canaries)
}

/// A proxy that speaks HTTP/2, as the API server does.
pub async fn proxy(cluster: &Cluster) -> Result<Proxy> {
    Ok(Proxy::start_tls(cluster, &[cluster.api_server_address()]).await?)
}

/// The flag that sends a controller manager through a proxy.
pub fn through(proxy: &Proxy) -> String {
    format!("--kubeconfig={}", proxy.kubeconfig().display())
}

/// Like [`start_ring`], with a proxy for each replica.
pub async fn start_proxied_ring(cluster: &Cluster) -> Result<(Vec<Proxy>, Canaries<'_>)> {
    let mut proxies = Vec::new();
    for _ in 0..REPLICAS {
        proxies.push(proxy(cluster).await?);
    }
    let canaries = start_ring(cluster, |index| vec![through(&proxies[index])]).await?;
    Ok((proxies, canaries))
}

/// Starts a stock KCM as the leader, and returns as many canaries as a ring has, which it has served.
pub async fn start_leading_kcm<'a>(cluster: &'a Cluster, flags: &[&str]) -> Result<(Process, Canaries<'a>)> {
    let kcm = cluster.start_kcm(flags).await?;
    let canaries = Canaries::anywhere(cluster, REPLICAS * CANARIES_A_SHARE);
    canaries.served_within(EVENTUALLY).await?;
    Ok((kcm, canaries))
}

/// How many partitions a member of `shoal shards -o json` holds.
pub fn share(member: &Value) -> usize {
    member["partitions"].as_array().map_or(0, Vec::len)
}

/// Creates a Secret in `default` that the token controller has to fill in.
pub async fn request_token(cluster: &Cluster, name: &str) -> Result<()> {
    let metadata = json!({"name": name, "annotations": {"kubernetes.io/service-account.name": "default"}});
    let secret = json!({"metadata": metadata, "type": "kubernetes.io/service-account-token"});
    cluster.create::<Secret>("default", &secret).await.map(drop)
}

/// Fails unless that Secret has its token.
pub async fn has_token(cluster: &Cluster, name: &str) -> Result<()> {
    ensure!(
        cluster.get::<Secret>("default", name).await?["data"]["token"].is_string(),
        "{name} has no token"
    );
    Ok(())
}
