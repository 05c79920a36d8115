//! What the users do in one round of the soak: a few steps that give every family of controllers work.
//!
//! Faults are injected during each step, so every request here is repeated until it has had its effect.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use jiff::Timestamp;
use jiff::tz::Offset;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler as Autoscaler;
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{
    ConfigMap, Namespace, Node, PersistentVolume as Volume, PersistentVolumeClaim as Claim, Pod,
    ResourceQuota, Secret, Service,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget as Budget;
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind, daemon_set, deployment, name, replica_set, stateful_set, until};
use shoal_sandbox::CSI_DRIVER;

use super::bystanders::Bystander;
use super::oracles::{GROWS, KEPT};
use crate::apps::rollouts::{rolled_out, version};
use crate::apps::sets::{annotate, settled};
use crate::batch::{back_date, cron_job, daily, hours_before, job, reaches};
use crate::lifecycle::owned;
use crate::policy::autoscaler::{autoscaler, cpu, wait_for_reason};

pub const STEPS: u32 = 8;
/// The zone of the nodes that have kubelets.
pub const ZONE: &str = "a";
const GROWING_SETS: u32 = 6;
/// The Jobs of a round, with their completions.
const JOBS: [(&str, usize); 2] = [("counted", 6), ("indexed", 4)];
/// How many pods the Deployments, the StatefulSets and the DaemonSet have at the end.
const OTHER_PODS: u32 = 13;
/// How many nodes, load balancers and claims compete for pod ranges, addresses and volumes.
const CONTENDERS: usize = 4;

/// Creates an object unless it exists.
pub async fn put<K: Kind>(cluster: &Cluster, namespace: &str, object: Value) -> Result<Value> {
    until(&format!("{} {} to be created", K::kind(&()), name(&object)), async || {
        match cluster.create::<K>(namespace, &object).await {
            Err(error) => cluster.get::<K>(namespace, name(&object)).await.map_err(|_| error),
            created => created,
        }
    })
    .await
}

async fn edit<K: Kind>(cluster: &Cluster, namespace: &str, name: &str, spec: Value) -> Result<()> {
    let patch = json!({"spec": spec});
    until("an edit", async || cluster.patch::<K>(namespace, name, &patch).await.map(drop)).await
}

/// Asks for an object's deletion, unless it is gone.
pub async fn remove<K: Kind>(cluster: &Cluster, namespace: &str, name: &str, policy: &str) -> Result<()> {
    let path = format!("{}/{name}", K::url_path(&(), Some(namespace).filter(|it| !it.is_empty())));
    until("a deletion", async || {
        let answer =
            cluster.request(Method::DELETE, &path, Some(&json!({"propagationPolicy": policy}))).await;
        ensure!(answer.is_ok() || !cluster.exists::<K>(namespace, name).await?, "{answer:?}");
        Ok(())
    })
    .await
}

/// Keeps a workload on the nodes with kubelets, and has any taint evict its pods at once.
fn pinned(mut workload: Value) -> Value {
    let spec = &mut workload["spec"]["template"]["spec"];
    spec["nodeSelector"] = json!({"topology.kubernetes.io/zone": ZONE});
    spec["tolerations"] = json!([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}]);
    workload
}

pub fn claim_spec(class: &str) -> Value {
    json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}})
}

pub fn volume(name: &str, class: &str) -> Value {
    let spec = json!({
        "storageClassName": class, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
        "csi": {"driver": CSI_DRIVER, "volumeHandle": name},
    });
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Whether an action up to that step names the object, so that it may go.
pub fn is_named(object: &Bystander, step: u32) -> bool {
    match (object.kind.as_str(), object.app.as_str()) {
        (_, "fleeting") => true,
        ("Pod", "web") => step >= 4,
        ("Pod", "agent" | "db") => step >= 6,
        ("ConfigMap", _) => !object.name.starts_with(KEPT),
        _ => false,
    }
}

pub struct SoakRound<'a> {
    pub cluster: &'a Cluster,
    /// Its namespace. Objects whose values differ between rounds are in [`Self::allocations_ns`] instead.
    pub ns: String,
    /// The time from which schedules count. It is the same for all rounds.
    pub base_time: Timestamp,
}

impl SoakRound<'_> {
    fn allocations_ns(&self) -> String {
        format!("{}-allocations", self.ns)
    }

    fn contenders(&self) -> impl Iterator<Item = String> {
        (0..CONTENDERS).map(|index| format!("{}-{index}", self.ns))
    }

    /// Waits for what a step builds on. Without that, a fault could change the revisions that it makes.
    pub async fn prepare(&self, step: u32) -> Result<()> {
        let Self { cluster, ns, .. } = self;
        match step {
            0 => cluster.namespace(ns).await.and(cluster.namespace(&self.allocations_ns()).await),
            4 => rolled_out(cluster, ns, "web", 1).await,
            6 => {
                settled::<DaemonSet>(cluster, ns, "agent", 3).await?;
                settled::<StatefulSet>(cluster, ns, "db", 2).await
            }
            7 => rolled_out(cluster, ns, "web", 2).await,
            _ => Ok(()),
        }
    }

    pub async fn run_step(&self, step: u32) -> Result<()> {
        tokio::try_join!(self.grow(step + 1), self.step_action(step)).map(drop)
    }

    /// Scales the sets up one after the other, so that pods are being made whenever a fault begins.
    async fn grow(&self, replicas: u32) -> Result<()> {
        for index in 0..GROWING_SETS {
            let name = format!("{GROWS}{index}");
            match replicas {
                1 => put::<ReplicaSet>(self.cluster, &self.ns, pinned(replica_set(&name, 1)))
                    .await
                    .map(drop)?,
                _ => edit::<ReplicaSet>(self.cluster, &self.ns, &name, json!({"replicas": replicas})).await?,
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    }

    async fn step_action(&self, step: u32) -> Result<()> {
        let Self { cluster, ns, base_time } = self;
        let named = |name: &str, spec: Value| json!({"metadata": {"name": name}, "spec": spec});
        match step {
            0 => {
                put::<Deployment>(cluster, ns, pinned(deployment("web", 3))).await?;
                put::<DaemonSet>(cluster, ns, pinned(daemon_set("agent"))).await?;
                let service = json!({"selector": {"app": "web"}, "ports": [{"port": 80}]});
                put::<Service>(cluster, ns, named("web", service)).await?;
                let budget = json!({"selector": {"matchLabels": {"app": "web"}}, "maxUnavailable": 1});
                put::<Budget>(cluster, ns, named("web", budget)).await?;
                put::<ResourceQuota>(cluster, ns, named("all", json!({"hard": {"pods": "999"}}))).await?;
                put::<Secret>(cluster, ns, crate::identity::credentials::token("token", "default")).await?;
            }
            1 => self.request_allocations().await?,
            2 => {
                let class = json!({"metadata": {"name": "dynamic"}, "provisioner": CSI_DRIVER});
                put::<StorageClass>(cluster, "", class).await?;
                let mut set = pinned(stateful_set("db", 2));
                set["spec"]["volumeClaimTemplates"] = json!([named("data", claim_spec("dynamic"))]);
                put::<StatefulSet>(cluster, ns, set).await?;
                put::<StatefulSet>(cluster, ns, pinned(stateful_set(&format!("{GROWS}db"), 3))).await?;
            }
            3 => {
                let indexed = json!({"completions": 4, "parallelism": 2, "completionMode": "Indexed"});
                put::<Job>(cluster, ns, job("indexed", indexed, &[])).await?;
                put::<Job>(cluster, ns, job("counted", json!({"completions": 6, "parallelism": 2}), &[]))
                    .await?;
                put::<Job>(cluster, ns, job("fleeting", json!({"ttlSecondsAfterFinished": 0}), &[])).await?;
                let schedule = json!({"schedule": daily(hours_before(*base_time, 2), Offset::UTC)});
                put::<CronJob>(cluster, ns, cron_job("nightly", schedule, &[])).await?;
                until("a start", async || {
                    back_date(cluster, ns, "nightly", hours_before(*base_time, 3)).await
                })
                .await?;
            }
            4 | 7 => edit::<Deployment>(cluster, ns, "web", version(step)).await?,
            5 => self.delete_owners().await?,
            _ => {
                let news = json!({"version": "2"});
                until("an edit", async || annotate::<DaemonSet>(cluster, ns, "agent", news.clone()).await)
                    .await?;
                until("an edit", async || annotate::<StatefulSet>(cluster, ns, "db", news.clone()).await)
                    .await?;
                put::<Deployment>(cluster, ns, pinned(deployment("scaled", 1))).await?;
                let mut scaler = autoscaler("scaled", "scaled", &[cpu(50)]);
                scaler["spec"]["minReplicas"] = 2.into();
                put::<Autoscaler>(cluster, ns, scaler).await?;
            }
        }
        Ok(())
    }

    /// Creates nodes that need pod ranges, Services that need addresses, and claims that need volumes.
    async fn request_allocations(&self) -> Result<()> {
        let (cluster, allocations_ns) = (self.cluster, &self.allocations_ns());
        for contender in self.contenders() {
            let metadata = json!({"name": contender, "labels": {"topology.kubernetes.io/zone": "mute"}});
            put::<Node>(cluster, "", json!({"metadata": metadata})).await?;
            let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
            put::<Service>(cluster, allocations_ns, json!({"metadata": metadata, "spec": spec})).await?;
            put::<Volume>(cluster, "", volume(&contender, allocations_ns)).await?;
            put::<Claim>(
                cluster,
                allocations_ns,
                json!({"metadata": metadata, "spec": claim_spec(allocations_ns)}),
            )
            .await?;
        }
        Ok(())
    }

    async fn delete_owners(&self) -> Result<()> {
        let Self { cluster, ns, .. } = self;
        let map =
            async |name: String, owners: &[&Value]| put::<ConfigMap>(cluster, ns, owned(&name, owners)).await;
        let alive = map(format!("{KEPT}owner"), &[]).await?;
        for policy in ["Orphan", "Foreground", "Background"] {
            let label = policy.to_lowercase();
            let owner = map(label.clone(), &[]).await?;
            let prefix = if policy == "Orphan" { KEPT } else { "" };
            let child = map(format!("{prefix}{label}-child"), &[&owner]).await?;
            map(format!("{prefix}{label}-grandchild"), &[&child]).await?;
            map(format!("{KEPT}{label}-shared"), &[&owner, &alive]).await?;
            remove::<ConfigMap>(cluster, ns, &label, policy).await?;
        }
        Ok(())
    }

    /// Deletes pods, so that the controllers have work that does not change the end state.
    pub async fn delete_pods(&self) -> Result<()> {
        self.finish().await?;
        for pod in self.cluster.list::<Pod>(&self.ns, "app%20in%20(web,db,agent)").await? {
            remove::<Pod>(self.cluster, &self.ns, name(&pod), "Background").await?;
        }
        Ok(())
    }

    /// Waits for the end of all the work, and checks what a comparison with another round cannot.
    pub async fn finish(&self) -> Result<()> {
        let Self { cluster, ns, .. } = self;
        rolled_out(cluster, ns, "web", 3).await?;
        settled::<DaemonSet>(cluster, ns, "agent", 3).await?;
        settled::<StatefulSet>(cluster, ns, "db", 2).await?;
        wait_for_reason(cluster, ns, "scaled", "FailedGetResourceMetric").await?;
        cluster.wait_gone::<Job>(ns, "fleeting").await?;
        cluster.wait_gone::<ConfigMap>(ns, "foreground").await?;
        for (job, completions) in JOBS {
            let status = reaches(cluster, ns, job, "Complete", "CompletionsReached").await?["status"].take();
            let pods = cluster.list::<Pod>(ns, &format!("app={job}")).await?.len();
            let most = if status["completedIndexes"].is_null() { pods } else { pods.min(completions) };
            let exact =
                (completions..=most).any(|it| status["succeeded"] == it) && status["failed"].is_null();
            ensure!(exact, "Job {job} has {pods} pods, and the status {status}");
        }
        // A quota keeps a charge for a while, and that state could be mistaken for the final one.
        let pods = GROWING_SETS * STEPS + OTHER_PODS;
        cluster.wait_for::<ResourceQuota>(ns, "all", "/status/used/pods", pods.to_string()).await?;
        let allocations_ns = &self.allocations_ns();
        self.all_differ::<Node>("", "/spec/podCIDR").await?;
        self.all_differ::<Service>(allocations_ns, "/status/loadBalancer/ingress/0/ip").await?;
        self.all_differ::<Claim>(allocations_ns, "/spec/volumeName").await?;
        self.all_differ::<Volume>("", "/spec/claimRef/uid").await
    }

    /// The pods that Jobs have run beyond their completions.
    pub async fn spare_job_pods(&self) -> Result<usize> {
        let pods = self.cluster.list::<Pod>(&self.ns, "job-name").await?.len();
        // The CronJob's Job has one pod.
        Ok(pods.saturating_sub(JOBS.iter().map(|(_, completions)| completions).sum::<usize>() + 1))
    }

    /// Waits until each contender has a value at `pointer`, which no other object of its kind may have.
    async fn all_differ<K: Kind>(&self, namespace: &str, pointer: &str) -> Result<()> {
        for contender in self.contenders() {
            crate::identity::credentials::wait_for_text::<K>(self.cluster, namespace, &contender, pointer)
                .await?;
        }
        let objects = self.cluster.list::<K>(namespace, "").await?;
        let given = Vec::from_iter(objects.iter().filter_map(|it| it.pointer(pointer)?.as_str()));
        ensure!(BTreeSet::from_iter(&given).len() == given.len(), "{pointer} was given twice: {given:?}");
        Ok(())
    }

    pub async fn clean_up(&self) -> Result<()> {
        let (cluster, namespaces) = (self.cluster, [self.ns.clone(), self.allocations_ns()]);
        for namespace in &namespaces {
            remove::<Namespace>(cluster, "", namespace, "Background").await?;
        }
        for contender in self.contenders() {
            remove::<Node>(cluster, "", &contender, "Background").await?;
            remove::<Volume>(cluster, "", &contender, "Background").await?;
        }
        for namespace in &namespaces {
            cluster.wait_gone::<Namespace>("", namespace).await?;
        }
        Ok(())
    }
}
