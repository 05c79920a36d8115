//! An orphaning deletion loses no dependent, and costs the API server little.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Secret};
use shoal_sandbox::Signal;

use super::*;
use crate::batch::{ENDLESS, job};
use crate::faults::bystanders::Bystanders;
use crate::faults::crd::WidgetCrd;
use crate::faults::proxied::ProxiedCluster;

const RECORD: &str = "shoal-record-orphaning-owners";
const JOBS: usize = 20;

/// What the API server has answered, by its own metrics.
#[derive(Debug, Default)]
struct RequestCost {
    cluster_wide_lists: f64,
    bytes: f64,
    /// By verb and resource.
    requests: BTreeMap<String, f64>,
}

impl RequestCost {
    /// Adds all that the API server has answered so far, or takes it away if `sign` is negative.
    async fn add(&mut self, cluster: &Cluster, sign: f64) -> Result<()> {
        let metrics = cluster.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
        for line in metrics.lines().filter(|line| !line.contains("/metrics")) {
            let label = |name: &str| line.split(&format!(",{name}=\"")).nth(1)?.split('"').next();
            let value = || anyhow::Ok(sign * line.rsplit(' ').next().context("no value")?.parse::<f64>()?);
            if line.starts_with("apiserver_request_total{") {
                let [verb, resource, scope] =
                    ["verb", "resource", "scope"].map(|it| label(it).unwrap_or_default());
                *self.requests.entry(format!("{verb} {resource}")).or_default() += value()?;
                self.cluster_wide_lists += if (verb, scope) == ("LIST", "cluster") { value()? } else { 0.0 };
            } else if line.starts_with("apiserver_response_sizes_sum{") {
                self.bytes += value()?;
            }
        }
        self.requests.retain(|_, count| *count != 0.0);
        Ok(())
    }
}

/// Makes Jobs with a running pod each, beside 1,500 Secrets.
async fn populate(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let secret =
        async |index| cluster.create::<Secret>(ns, &owned(&format!("secret-{index}"), &[])).await.map(drop);
    stream::iter(0..1500).map(secret).buffer_unordered(8).try_collect::<()>().await?;
    try_join_all((0..JOBS).map(async |index| {
        let name = format!("job-{index}");
        cluster.create::<Job>(ns, &job(&name, json!({}), &[ENDLESS])).await?;
        cluster.wait_for::<Job>(ns, &name, "/status/ready", 1).await
    }))
    .await
    .map(drop)
}

/// Deletes the Jobs one after the other, with no policy, and returns what that cost.
async fn orphan_pods(cluster: &Cluster, ns: &str) -> Result<RequestCost> {
    let mut bystanders = Bystanders::new(cluster, ns);
    bystanders.check().await?;
    ensure!(bystanders.count() == 1500 + JOBS, "{}", bystanders.count());
    let mut cost = RequestCost::default();
    cost.add(cluster, -1.0).await?;
    for name in (0..JOBS).map(|index| format!("job-{index}")) {
        cluster.delete::<Job>(ns, &name).await?;
        cluster.wait_gone::<Job>(ns, &name).await?;
    }
    cost.add(cluster, 1.0).await?;
    bystanders.check().await?;
    let pods = cluster.list::<Pod>(ns, "").await?;
    ensure!(pods.iter().all(|pod| pod["metadata"]["ownerReferences"].is_null()), "a pod has an owner");
    Ok(cost)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn orphaning_takes_no_more_than_one_list_for_each_deletion() -> Result<()> {
    let cluster = Cluster::start().await?;
    populate(&cluster, "jobs").await?;
    let cost = orphan_pods(&cluster, "jobs").await?;
    ensure!(
        cost.requests["DELETE jobs"] == JOBS as f64 && cost.cluster_wide_lists <= JOBS as f64,
        "{cost:?}"
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "it makes 120 CRDs; docs/performance.md has its command"]
async fn the_cost_beside_many_crds_and_under_kcm() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let define = async |index| {
        WidgetCrd::define(&cluster, &format!("group-{index}.example"), "default").await.map(drop)
    };
    stream::iter(0..120).map(define).buffer_unordered(8).try_collect::<()>().await?;
    let kcm =
        cluster.start_kcm(&["--leader-elect=false", "--kube-api-qps=5000", "--kube-api-burst=10000"]).await?;
    populate(&cluster, "theirs").await?;
    let theirs = orphan_pods(&cluster, "theirs").await?;
    drop(kcm);
    cluster.start_ring(3, &[]).await?;
    populate(&cluster, "ours").await?;
    let ours = orphan_pods(&cluster, "ours").await?;
    eprintln!("{JOBS} deletions under KCM: {theirs:?}\n{JOBS} deletions under shoal: {ours:?}");
    ensure!(ours.cluster_wide_lists <= JOBS as f64);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_dependent_that_a_slow_watch_hides_is_orphaned_too() -> Result<()> {
    let (ns, flags) = ("default", ["--controllers=garbagecollector,serviceaccount", "--leader-elect=false"]);
    let cluster = &ProxiedCluster::start(Cluster::sandbox().nodes(0), 1, &flags).await?;
    let slot = &cluster.slots[0];
    cluster.start_in(slot)?;
    let orphan = async |name: &str| {
        let owner = config_map(cluster, ns, name, &[]).await?;
        cluster.create::<Secret>(ns, &owned(name, &[&owner])).await?;
        cascade(cluster, ns, name, "Orphan").await?;
        cluster.wait_gone::<ConfigMap>(ns, name).await.map(|()| owner["metadata"]["uid"].clone())
    };
    let disowned =
        async |name| cluster.wait_for::<Secret>(ns, name, "/metadata/ownerReferences", Value::Null).await;
    orphan("seen").await?;
    disowned("seen").await?;

    // The replica that lets the owner go never sees the dependent, and its successor never sees the owner.
    slot.proxy.hold_watches("/secrets");
    orphan("hidden").await?;
    slot.stop_replica(Signal::Term).await?;
    slot.proxy.heal();
    cluster.start_in(slot)?;
    disowned("hidden").await?;

    // When the record is full, it must not forget an owner whose dependent is still hidden.
    slot.proxy.hold_watches("/secrets");
    let old = orphan("old").await?;
    let owners = Vec::from_iter([old].into_iter().chain((0..400).map(|index| json!(index.to_string()))));
    let full =
        json!({"metadata": {"annotations": {"shoal.dev/record": json!({"owners": owners}).to_string()}}});
    cluster.patch::<Lease>("kube-system", RECORD, &full).await?;
    orphan("new").await?;
    slot.proxy.heal();
    tokio::try_join!(disowned("old"), disowned("new"))?;
    let record = cluster.get::<Lease>("kube-system", RECORD).await?;
    let record = record["metadata"]["annotations"]["shoal.dev/record"].as_str().context("no record")?;
    let left = serde_json::from_str::<Value>(record)?["owners"].as_array().map(Vec::len);
    ensure!(left.is_some_and(|left| left <= 52), "{record}");
    Ok(())
}
