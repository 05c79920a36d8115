//! What five replicas do beyond one, where a replica and not the API server is the limit.

use std::collections::HashMap;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::de::IgnoredAny;
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Kind, Name, Options, ReconcileRequest, Resource, Runtime,
    Slim, Writer,
};
use shoal_harness::{Cluster, replica_set, until};
use shoal_sandbox::Sandbox;

use crate::managers::wait_until_idle;
use crate::report::{Measurement, compare, measurement, quantile};
use crate::watch::Watch;

#[derive(Clone, Copy, Debug)]
enum ReplicaCount {
    One = 1,
    Five = 5,
}

const SIDES: &[ReplicaCount] = &[ReplicaCount::One, ReplicaCount::Five];
const SETS: usize = 400;

pub async fn by_rate(rounds: u32) -> Result<()> {
    compare(
        &format!("{SETS} ReplicaSets in one namespace, at 10 requests a second"),
        rounds,
        SIDES,
        async |replicas| {
            let cluster = &Cluster::bare(Sandbox::builder().scheduler(false)).await?;
            cluster.start_ring(replicas as usize, &["--kube-api-qps=10", "--kube-api-burst=10"]).await?;
            wait_until_idle(cluster).await?;
            let mut pods = Watch::<IgnoredAny>::start(cluster, "/api/v1/pods").await?;
            let began = Instant::now();
            let create = async |index| {
                cluster.create::<ReplicaSet>("default", &replica_set(&format!("set-{index}"), 1)).await
            };
            stream::iter(0..SETS).map(create).buffer_unordered(8).map_ok(drop).try_collect::<()>().await?;
            let (mut created, mut last) = (0, began);
            while created < SETS {
                let change = pods.next().await?;
                (created, last) = (created + usize::from(change.kind == "ADDED"), change.seen);
            }
            Ok(vec![measurement("Pods a second", 1, SETS as f64 / (last - began).as_secs_f64())])
        },
    )
    .await
}

const WORKERS: usize = 5;
const WAIT: Duration = Duration::from_millis(50);
const KEYS: usize = 3000;
/// The span over which the rate and the queue time are judged.
const WINDOW: Duration = Duration::from_secs(3);

pub async fn by_workers(rounds: u32) -> Result<()> {
    let cluster = &Cluster::bare(Sandbox::builder().scheduler(false).nodes(0)).await?;
    let create = async |index| {
        cluster.create::<ConfigMap>("default", &json!({"metadata": {"name": config_map_name(index)}})).await
    };
    stream::iter(0..KEYS).map(create).buffer_unordered(8).map_ok(drop).try_collect::<()>().await?;
    let title = format!("{WORKERS} workers a replica, {WAIT:?} a reconcile");
    compare(&title, rounds, SIDES, async |replicas| measure_ring(cluster, replicas as usize).await).await
}

fn config_map_name(index: usize) -> String {
    format!("map-{}", index % KEYS)
}

#[derive(Debug, serde::Deserialize)]
struct ConfigMapView {}

impl Kind for ConfigMapView {
    type Keep = Slim;
    fn resource() -> Resource {
        Resource::of::<ConfigMap>()
    }
}

#[derive(Default)]
struct QueueTimes {
    /// When the change that each key has yet to be reconciled for was sent.
    waiting: HashMap<Name, Instant>,
    /// When each reconcile began, and the seconds since its change.
    served: Vec<(Instant, f64)>,
}

/// Waits for [`WAIT`] in each reconcile that a change caused, and records how long the change was queued.
struct SlowController {
    config_maps: Cache<ConfigMapView>,
    queue_times: Arc<Mutex<QueueTimes>>,
}

impl Controller for SlowController {
    type Facts = ();
    type Plan = bool;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<bool, Error> {
        let mut queue_times = self.queue_times.lock().expect("nothing panics under this lock");
        let sent = self.config_maps.at(&request.key).and_then(|it| queue_times.waiting.remove(&it.meta.name));
        queue_times.served.extend(sent.map(|sent| (Instant::now(), sent.elapsed().as_secs_f64())));
        Ok(sent.is_some())
    }

    async fn execute(&self, is_new: bool, _: &Writer) -> Result<(), Error> {
        if is_new {
            tokio::time::sleep(WAIT).await;
        }
        Ok(())
    }
}

/// Runs a ring in this process, and measures its highest rate. The replicas share nothing but the queue times.
async fn measure_ring(cluster: &Cluster, replicas: usize) -> Result<Vec<Measurement>> {
    let (queue_times, mut runtimes) = (Arc::<Mutex<QueueTimes>>::default(), Vec::new());
    for index in 0..replicas {
        let (listener, queue_times) = (TcpListener::bind("127.0.0.1:0")?, queue_times.clone());
        let address = listener.local_addr()?;
        let controller = ControllerDefinition::new("slow", |setup| {
            setup.workers(WORKERS);
            SlowController { config_maps: setup.reconciles(), queue_times }
        });
        let options =
            Options::new(cluster.admin().config(), format!("shoal-{index}").parse()?, listener, address);
        runtimes.push(Runtime::new(options, vec![controller]));
    }
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let stopped = stopped.map(drop).shared();
    let serve = try_join_all(runtimes.into_iter().map(|runtime| runtime.run(stopped.clone())));
    let measure = async {
        let _stop = stop;
        until("the ring to balance", async || {
            let shares = Vec::from_iter(cluster.ring().await?.members.iter().map(|it| it.partitions.len()));
            ensure!(
                shares.iter().sum::<usize>() == 256
                    && shares.iter().max() == Some(&256_usize.div_ceil(replicas))
            );
            Ok(())
        })
        .await?;
        wait_until_idle(cluster).await?;
        ramp(cluster, &queue_times, (replicas * WORKERS) as f64 / WAIT.as_secs_f64()).await
    };
    let (served, rate) = tokio::join!(serve, measure);
    served?;
    Ok(vec![measurement("Reconciles a second, at p99 queue time under 1 s", 0, rate?)])
}

/// Changes ConfigMaps ever faster, from 70% of `capacity`, and returns the last rate that was served in time.
async fn ramp(cluster: &Cluster, queue_times: &Mutex<QueueTimes>, capacity: f64) -> Result<f64> {
    let lock = || queue_times.lock().expect("nothing panics under this lock");
    let (began, mut carried) = (Instant::now(), None);
    let paced = stream::iter(0..).then(async |index: usize| {
        // The rate rises by 1% of the capacity each second.
        let due = ((0.49 + 0.02 * index as f64 / capacity).sqrt() - 0.7) * 100.0;
        let due = began + Duration::from_secs_f64(due.max(0.0));
        tokio::time::sleep_until(due.into()).await;
        (config_map_name(index), due)
    });
    let changes = paced.map(async |(name, due)| {
        lock().waiting.entry(name.as_str().into()).or_insert(due);
        cluster.patch::<ConfigMap>("default", &name, &json!({"data": {"due": format!("{due:?}")}})).await
    });
    let mut changes = std::pin::pin!(changes.buffer_unordered(64).chunks(50));
    while let Some(batch) = changes.next().await {
        batch.into_iter().try_for_each(|changed| changed.map(drop))?;
        let mut queue_times = lock();
        queue_times.served.retain(|(at, _)| at.elapsed() < WINDOW);
        let mut times = Vec::from_iter(queue_times.served.iter().map(|(_, waited)| *waited));
        if began.elapsed() > WINDOW {
            if times.is_empty() || quantile(&mut times, 0.99) > 1.0 {
                break;
            }
            carried = Some(times.len() as f64 / WINDOW.as_secs_f64());
        }
    }
    carried.context("even the first rate was too high")
}
