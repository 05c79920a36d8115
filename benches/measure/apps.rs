//! The usual load: Deployments that each have a Service.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Endpoints, Namespace, Pod, Service, ServiceAccount};
use serde::Deserialize;
use serde_json::json;
use shoal_harness::{Cluster, deployment, name};

use crate::conditions::Conditions;
use crate::managers::{Manager, RunningManager};
use crate::production;
use crate::watch::Watch;

/// Sends a request for each item, eight at a time.
pub async fn in_parallel<I: IntoIterator, T>(
    items: I,
    send: impl AsyncFn(I::Item) -> Result<T>,
) -> Result<()> {
    stream::iter(items).map(|item| send(item)).buffer_unordered(8).map_ok(drop).try_collect().await
}

/// Creates a namespace with its `default` ServiceAccount. Otherwise the first pod would race the ServiceAccount
/// controller, and back off.
pub async fn create_namespace(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.create::<Namespace>("", &json!({"metadata": {"name": name}})).await?;
    cluster.create::<ServiceAccount>(name, &json!({"metadata": {"name": "default"}})).await.map(drop)
}

/// A number of Deployments, each with a Service, spread over namespaces.
#[derive(Clone, Copy)]
pub struct Apps {
    pub deployments: u32,
    /// The pods of each Deployment.
    pub pods: u32,
    pub namespaces: u32,
    pub conditions: Conditions,
}

/// Watches the Deployments and EndpointSlices of some [`Apps`] until they are complete.
pub struct ProgressWatcher {
    apps: Apps,
    deployments: Watch<WatchedObject>,
    slices: Watch<WatchedObject>,
}

impl ProgressWatcher {
    /// When every Deployment was available, and every EndpointSlice listed its ready pods.
    pub async fn finished(self) -> Result<Instant> {
        let ends = tokio::try_join!(
            all_available(self.deployments, &self.apps),
            all_listed(self.slices, &self.apps)
        )?;
        Ok(ends.0.max(ends.1))
    }
}

impl Apps {
    /// With tiny pods that are ready at once.
    pub const fn tiny(deployments: u32, pods: u32, namespaces: u32) -> Self {
        Self { deployments, pods, namespaces, conditions: Conditions::PLAIN }
    }

    pub fn total_pods(&self) -> u64 {
        u64::from(self.deployments) * u64::from(self.pods)
    }

    pub fn namespace(&self, index: u32) -> String {
        format!("team-{}", index % self.namespaces)
    }

    pub async fn create_namespaces(&self, cluster: &Cluster) -> Result<()> {
        for index in 0..self.namespaces {
            create_namespace(cluster, &self.namespace(index)).await?;
        }
        Ok(())
    }

    pub async fn observe(&self, cluster: &Cluster) -> Result<ProgressWatcher> {
        let deployments = Watch::start(cluster, "/apis/apps/v1/deployments").await?;
        let slices = Watch::start(cluster, "/apis/discovery.k8s.io/v1/endpointslices").await?;
        Ok(ProgressWatcher { apps: *self, deployments, slices })
    }

    pub async fn create(&self, cluster: &Cluster) -> Result<()> {
        in_parallel(0..self.deployments, async |index| {
            let (namespace, name) = (self.namespace(index), format!("app-{index:06}"));
            let spec = json!({"selector": {"app": name}, "ports": [{"port": 80}]});
            let mut deployment = deployment(&name, self.pods);
            deployment["spec"]["template"] = self.conditions.pod_template(&name)?;
            if self.conditions.production {
                production::create_helm_secrets(cluster, &namespace, &name).await?;
            }
            cluster.create::<Deployment>(&namespace, &deployment).await?;
            cluster.create::<Service>(&namespace, &json!({"metadata": {"name": name}, "spec": spec})).await
        })
        .await
    }

    /// Brings them all up, and leaves no manager running.
    pub async fn populate(&self, cluster: &Cluster) -> Result<()> {
        self.create_namespaces(cluster).await?;
        self.create(cluster).await?;
        let progress = self.observe(cluster).await?;
        let running = RunningManager::start(cluster, Manager::Shoal(1)).await?;
        running.during(progress.finished()).await?;
        running.stop().await
    }

    /// A cluster in which these many Deployments of 20 pods run, and no manager.
    pub async fn settled(deployments: u32, conditions: Conditions) -> Result<(Cluster, Self)> {
        let cluster = conditions.start_cluster().await?;
        let apps = Self { deployments, pods: 20, namespaces: 10, conditions };
        apps.populate(&cluster).await.map(|()| (cluster, apps))
    }

    /// Checks that exactly the right pods run, and that each Deployment and Endpoints says so.
    pub async fn verify(&self, cluster: &Cluster) -> Result<()> {
        let (wanted, mut running, mut listed) = (self.total_pods(), 0, 0);
        for namespace in (0..self.namespaces).map(|index| self.namespace(index)) {
            let pods = cluster.list::<Pod>(&namespace, "").await?;
            running += pods.iter().filter(|pod| pod["status"]["phase"] == "Running").count() as u64;
            for it in cluster.list::<Deployment>(&namespace, "").await? {
                let whole = ["replicas", "updatedReplicas", "availableReplicas"]
                    .map(|field| it["status"][field] == self.pods);
                ensure!(whole == [true; 3], "{} ends with {}", name(&it), it["status"]);
            }
            for it in cluster.list::<Endpoints>(&namespace, "").await? {
                listed += it["subsets"][0]["addresses"].as_array().map_or(0, Vec::len) as u64;
            }
        }
        ensure!(
            running == wanted && listed == wanted,
            "of {wanted} pods, {running} run and Endpoints list {listed}"
        );
        Ok(())
    }
}

/// The few fields that are decoded of a Deployment or an EndpointSlice. Names are unique across namespaces.
#[derive(Default, Deserialize)]
#[serde(default)]
struct WatchedObject {
    metadata: Metadata,
    status: Status,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    labels: Labels,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(default, rename = "kubernetes.io/service-name")]
    service: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    available_replicas: u32,
}

#[derive(Deserialize)]
struct Endpoint {
    conditions: EndpointConditions,
}

#[derive(Deserialize)]
struct EndpointConditions {
    ready: Option<bool>,
}

/// When every Deployment had all its pods available.
async fn all_available(mut watch: Watch<WatchedObject>, apps: &Apps) -> Result<Instant> {
    let mut available = HashSet::new();
    loop {
        let change =
            watch.next().await.with_context(|| format!("{} Deployments are available", available.len()))?;
        match change.object.status.available_replicas == apps.pods {
            true => available.insert(change.object.metadata.name),
            false => available.remove(&change.object.metadata.name),
        };
        if available.len() == apps.deployments as usize {
            return Ok(change.seen);
        }
    }
}

/// When every Service's slices listed all its pods as ready.
async fn all_listed(mut watch: Watch<WatchedObject>, apps: &Apps) -> Result<Instant> {
    let (mut ready, mut complete) = (HashMap::<String, HashMap<String, usize>>::new(), HashSet::new());
    loop {
        let change =
            watch.next().await.with_context(|| format!("{} Services are complete", complete.len()))?;
        let WatchedObject { metadata: Metadata { name, labels }, endpoints, .. } = change.object;
        let count = endpoints.iter().flatten().filter(|it| it.conditions.ready == Some(true)).count();
        let slices = ready.entry(labels.service.clone()).or_default();
        slices.insert(name, if change.kind == "DELETED" { 0 } else { count });
        match slices.values().sum::<usize>() == apps.pods as usize {
            true => complete.insert(labels.service),
            false => complete.remove(&labels.service),
        };
        if complete.len() == apps.deployments as usize {
            return Ok(change.seen);
        }
    }
}
