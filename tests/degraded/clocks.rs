//! Controllers keep their time while a replica is killed and restarted again and again.

use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind, deployment, pod_template};
use shoal_sandbox::{Metrics, Signal, SimulatedNode};
use tokio::time::{interval_at, sleep};

use crate::setup::report;

const NS: &str = "default";
/// Of each kind of object, so that some are nearly certain to be in the restarting replica's share.
const COUNT: usize = 12;
const RESTART_PERIOD: Duration = Duration::from_secs(30);
const FIRST_RESTART: Duration = Duration::from_secs(10);
/// What has not happened by then counts as never.
const PATIENCE: Duration = Duration::from_secs(130);
const FLAGS: [&str; 2] =
    ["--horizontal-pod-autoscaler-downscale-stabilization=60s", "--horizontal-pod-autoscaler-sync-period=5s"];

/// The seconds after which the first and the last object was dealt with.
type Span = RangeInclusive<f64>;

#[derive(Debug)]
struct Times {
    dead_nodes: Span,
    scale_downs: Span,
    pods_of_missing_nodes: Span,
    pods_of_tainted_nodes: Span,
}

#[tokio::test]
async fn clocks_go_on_while_a_replica_is_killed_every_30_s() -> Result<()> {
    with_a_restarting_replica(Signal::Kill, "SIGKILL every 30 s").await
}

/// A replica that leaves gracefully gets its partitions back at once, so it must learn what its peers have seen.
#[tokio::test]
async fn clocks_go_on_while_a_replica_restarts_gracefully_every_30_s() -> Result<()> {
    with_a_restarting_replica(Signal::Term, "SIGTERM every 30 s").await
}

/// The one that is killed is the leader at first, and may win the Lease again after each restart.
#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_killed_every_30_s() -> Result<()> {
    let cluster = start_cluster().await?;
    let mut restarting = cluster.start_kcm(&FLAGS).await?;
    cluster.namespace("led").await?;
    let _standby = cluster.start_kcm(&FLAGS).await?;
    let times = measure(&cluster, async || {
        restarting.stop(Signal::Kill).await?;
        restarting = cluster.start_kcm(&FLAGS).await?;
        Ok(())
    })
    .await?;
    report("SIGKILL every 30 s", "KCM", format!("{times:.1?}"));
    Ok(())
}

async fn start_cluster() -> Result<Cluster> {
    Cluster::bare(Cluster::sandbox().heartbeat(Duration::from_secs(2))).await
}

async fn with_a_restarting_replica(signal: Signal, fault: &str) -> Result<()> {
    let cluster = start_cluster().await?;
    cluster.start_ring(3, &FLAGS).await?;
    let mut restarting = cluster.replicas().remove(2);
    let times = measure(&cluster, async || {
        restarting.stop(signal).await?;
        restarting = cluster.start_replica(&restarting.identity, &FLAGS)?;
        Ok(())
    })
    .await?;
    report(fault, "shoal", format!("{times:.1?}"));
    // A wait counts from the last heartbeat or the last high metric, which is up to a period before the fault.
    let bounds = [
        (&times.dead_nodes, 50.0, 3.0),
        (&times.scale_downs, 60.0, 6.0),
        (&times.pods_of_missing_nodes, 40.0, 0.0),
        (&times.pods_of_tainted_nodes, 45.0, 0.0),
    ];
    for (span, due, period) in bounds {
        ensure!(*span.start() >= due - period && *span.end() <= due + 15.0, "due at {due} s: {span:.1?}");
    }
    Ok(())
}

/// Starts all four waits at once, and times them while `restart` is called every 30 s.
async fn measure(cluster: &Cluster, mut restart: impl AsyncFnMut() -> Result<()>) -> Result<Times> {
    let metrics = Metrics::start(cluster).await?;
    metrics.set_external(NS, "backlog", "queue=jobs", "20");
    let names = |prefix: &'static str| (0..COUNT).map(move |index| format!("{prefix}-{index}"));
    for name in names("web") {
        cluster.create::<Deployment>(NS, &deployment(&name, 1)).await?;
        cluster.create::<HorizontalPodAutoscaler>(NS, &autoscaler(&name)).await?;
    }
    for name in names("web") {
        cluster.wait_for::<Deployment>(NS, &name, "/status/readyReplicas", 2).await?;
    }
    for name in names("dead").chain(names("tainted")) {
        cluster.nodes().add(SimulatedNode::new(&name).label("group", group(&name))).await?;
        cluster.wait_for::<Node>("", &name, "/spec/taints", Value::Null).await?;
    }
    for name in names("tainted") {
        cluster.create::<Pod>(NS, &pod_on(&name)).await?;
    }

    let began = Instant::now();
    names("dead").try_for_each(|name| cluster.nodes().stop_heartbeats(&name))?;
    metrics.set_external(NS, "backlog", "queue=jobs", "1");
    for (tainted, missing) in names("tainted").zip(names("missing")) {
        let taints = json!({"spec": {"taints": [{"key": "test.example/closing", "effect": "NoExecute"}]}});
        cluster.patch::<Node>("", &tainted, &taints).await?;
        cluster.create::<Pod>(NS, &pod_on(&missing)).await?;
    }

    let is_ready = |node: &Value| {
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
    };
    let is_alive = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_null();
    let waits = async {
        tokio::try_join!(
            span::<Node>(cluster, "", "group=dead", began, is_ready),
            span::<Deployment>(cluster, NS, "", began, |it| it["spec"]["replicas"] == 2),
            span::<Pod>(cluster, NS, "app=missing", began, is_alive),
            span::<Pod>(cluster, NS, "app=tainted", began, is_alive),
        )
    };
    let restarts = async {
        let mut ticks = interval_at((began + FIRST_RESTART).into(), RESTART_PERIOD);
        loop {
            ticks.tick().await;
            if let Err(error) = restart().await {
                return Err::<Infallible, _>(error);
            }
        }
    };
    let (dead_nodes, scale_downs, pods_of_missing_nodes, pods_of_tainted_nodes) = tokio::select! {
        spans = waits => spans?,
        Err(error) = restarts => return Err(error),
    };
    let mut nodes = cluster.list::<Node>("", "group!=dead").await?;
    nodes.retain(|node| !is_ready(node));
    ensure!(nodes.is_empty(), "live nodes were marked: {nodes:?}");
    Ok(Times { dead_nodes, scale_downs, pods_of_missing_nodes, pods_of_tainted_nodes })
}

/// When the number of objects that still wait first fell, and when it reached zero.
async fn span<K: Kind>(
    cluster: &Cluster,
    namespace: &str,
    selector: &str,
    began: Instant,
    is_waiting: impl Fn(&Value) -> bool,
) -> Result<Span> {
    let mut first = f64::INFINITY;
    while began.elapsed() < PATIENCE {
        let waiting =
            cluster.list::<K>(namespace, selector).await?.iter().filter(|it| is_waiting(it)).count();
        let now = began.elapsed().as_secs_f64();
        if waiting < COUNT {
            first = first.min(now);
        }
        if waiting == 0 {
            return Ok(first..=now);
        }
        sleep(Duration::from_millis(500)).await;
    }
    Ok(first..=f64::INFINITY)
}

fn group(name: &str) -> &str {
    name.split('-').next().unwrap_or_default()
}

/// A pod that is named after its node, and tolerates any taint for 45 s.
fn pod_on(node: &str) -> Value {
    let mut pod = pod_template(group(node));
    pod["metadata"]["name"] = node.into();
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["tolerations"] =
        json!([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 45}]);
    pod
}

/// Asks for one replica for each 10 of the external metric `backlog`.
fn autoscaler(name: &str) -> Value {
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name});
    let metric = json!({"name": "backlog", "selector": {"matchLabels": {"queue": "jobs"}}});
    let external = json!({"metric": metric, "target": {"type": "AverageValue", "averageValue": "10"}});
    let metrics = json!([{"type": "External", "external": external}]);
    json!({"metadata": {"name": name}, "spec": {"scaleTargetRef": target, "maxReplicas": 6, "metrics": metrics}})
}
