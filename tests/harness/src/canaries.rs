//! The oracle for progress: ReplicaSets that are scaled to see whether, and how soon, their keys are served.
//!
//! A canary counts as served when its status shows the new number of pods. That takes the whole path: the ReplicaSet
//! watch, a write of a pod, the pod watch, and a write of the status. Having an owner is not enough.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http::Method;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_sandbox::eventually;
use shoal_shard::Partition;
use tokio::time::sleep;

use crate::{Cluster, name, replica_set, until};

/// Every cluster has it, so the canaries need no controller but those for ServiceAccounts and ReplicaSets.
const NAMESPACE: &str = "kube-public";

/// Some canaries of a cluster. Their pods are never scheduled.
pub struct Canaries<'a> {
    cluster: &'a Cluster,
    canaries: Vec<Canary>,
}

#[derive(Clone, Debug)]
struct Canary {
    name: String,
    /// The member in whose share it was when it was chosen.
    share: String,
}

/// How long each canary took to be served.
#[derive(Debug)]
pub struct Waits {
    limit: Duration,
    waits: Vec<(Canary, Option<Duration>)>,
}

fn names() -> impl Iterator<Item = String> {
    (0..).map(|index| format!("canary-{index}"))
}

impl<'a> Canaries<'a> {
    /// So many canaries in the share of each member that has one now.
    pub async fn in_each_share(cluster: &'a Cluster, count: usize) -> Result<Self> {
        let canaries = until("a member to hold partitions", async || {
            let (ring, mut canaries) = (cluster.ring().await?, Vec::new());
            for member in ring.members.iter().filter(|it| !it.partitions.is_empty()) {
                let is_held = |name: &String| {
                    member.partitions.contains(&Partition::of("apps", "ReplicaSet", NAMESPACE, name))
                };
                let share = member.identity.to_string();
                canaries.extend(
                    names().filter(is_held).take(count).map(|name| Canary { name, share: share.clone() }),
                );
            }
            ensure!(!canaries.is_empty(), "none does");
            Ok(canaries)
        });
        Ok(Self { cluster, canaries: canaries.await? })
    }

    /// So many canaries, for a controller manager that has no shares.
    pub fn anywhere(cluster: &'a Cluster, count: usize) -> Self {
        let canaries = names().take(count).map(|name| Canary { name, share: "any".into() });
        Self { cluster, canaries: canaries.collect() }
    }

    /// Gives each canary work, and fails unless all are served within `limit`. Returns the longest wait.
    pub async fn served_within(&self, limit: Duration) -> Result<Duration> {
        self.probe(limit).await?.longest()
    }

    /// Gives the canaries work again and again, for `length` at least. Returns the longest wait.
    pub async fn always_served_within(&self, limit: Duration, length: Duration) -> Result<Duration> {
        let (began, mut longest) = (Instant::now(), Duration::ZERO);
        while began.elapsed() < length {
            longest = longest.max(self.served_within(limit).await?);
            sleep(Duration::from_millis(500)).await;
        }
        Ok(longest)
    }

    /// Gives each canary work, and waits for `limit` at most.
    pub async fn probe(&self, limit: Duration) -> Result<Waits> {
        let (began, mut goals) = (Instant::now(), Vec::new());
        for canary in &self.canaries {
            goals.push(until("a canary to be scaled", async || self.scale(&canary.name).await).await?);
        }
        let served = async || {
            let sets = self.cluster.list::<ReplicaSet>(NAMESPACE, "").await?;
            let is_served = |(canary, (generation, replicas)): (&Canary, &(u64, u64))| {
                let mut statuses =
                    sets.iter().filter(|set| name(set) == canary.name).map(|set| &set["status"]);
                statuses.any(|it| it["observedGeneration"] == *generation && it["replicas"] == *replicas)
            };
            Ok(self.canaries.iter().zip(&goals).map(is_served).collect())
        };
        Ok(self.wait(began, limit, served).await)
    }

    /// Deletes the pods of canaries that were served before, and waits for `limit` at most until each has a new one.
    ///
    /// Only the pod watch shows this work. Scaling would not do for a slow watch, as a replica that waits for its own
    /// write lists the pods again.
    pub async fn probe_pod_watch(&self, limit: Duration) -> Result<Waits> {
        let began = Instant::now();
        self.cluster
            .request(
                Method::DELETE,
                &format!("/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={}", self.selector()),
                None,
            )
            .await?;
        let served = async || {
            let pods = self.cluster.list::<Pod>(NAMESPACE, "").await?;
            let has_pod =
                |canary: &Canary| pods.iter().any(|pod| pod["metadata"]["labels"]["app"] == canary.name);
            Ok(self.canaries.iter().map(has_pod).collect())
        };
        Ok(self.wait(began, limit, served).await)
    }

    /// The label selector of their pods, encoded for a query.
    fn selector(&self) -> String {
        format!("app%20in%20({})", Vec::from_iter(self.canaries.iter().map(|it| it.name.as_str())).join(","))
    }

    /// Notes when `served`, which has an answer for each canary, first says so of each.
    async fn wait(
        &self,
        began: Instant,
        limit: Duration,
        served: impl AsyncFn() -> Result<Vec<bool>>,
    ) -> Waits {
        let mut waits = Vec::from_iter(self.canaries.iter().map(|canary| (canary.clone(), None)));
        // When the time runs out, the waits say which canaries were not served.
        let _ = eventually("the canaries", limit.saturating_sub(began.elapsed()), async || {
            for ((_, wait), _) in waits.iter_mut().zip(served().await?).filter(|(_, is_served)| *is_served) {
                wait.get_or_insert(began.elapsed());
            }
            ensure!(waits.iter().all(|(_, wait)| wait.is_some()));
            Ok(())
        })
        .await;
        Waits { limit, waits }
    }

    /// Asks for another number of pods than the status shows. Returns the generation and that number.
    async fn scale(&self, name: &str) -> Result<(u64, u64)> {
        let cluster = self.cluster;
        let (set, replicas) = if cluster.exists::<ReplicaSet>(NAMESPACE, name).await? {
            let set = cluster.get::<ReplicaSet>(NAMESPACE, name).await?;
            let replicas = set["status"]["replicas"].as_u64().unwrap_or(0) % 3 + 1;
            (
                cluster
                    .patch::<ReplicaSet>(NAMESPACE, name, &json!({"spec": {"replicas": replicas}}))
                    .await?,
                replicas,
            )
        } else {
            let mut set = replica_set(name, 1);
            set["spec"]["template"]["spec"]["schedulingGates"] = json!([{"name": "shoal.example/canary"}]);
            (cluster.create::<ReplicaSet>(NAMESPACE, &set).await?, 1)
        };
        Ok((set["metadata"]["generation"].as_u64().context("no generation")?, replicas))
    }
}

impl Waits {
    /// The longest wait. Fails if a canary was not served.
    pub fn longest(&self) -> Result<Duration> {
        let unserved = BTreeSet::from_iter(
            self.waits.iter().filter(|(_, wait)| wait.is_none()).map(|(it, _)| &it.share),
        );
        ensure!(unserved.is_empty(), "{self}; the others were in the shares of {unserved:?}");
        Ok(self.waits.iter().filter_map(|(_, wait)| *wait).max().unwrap_or_default())
    }

    /// The waits of the canaries in the shares of some members.
    pub fn in_shares(&self, of: impl Fn(&str) -> bool) -> Self {
        Self {
            limit: self.limit,
            waits: self.waits.iter().filter(|(it, _)| of(&it.share)).cloned().collect(),
        }
    }
}

impl fmt::Display for Waits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let served = Vec::from_iter(self.waits.iter().filter_map(|(_, wait)| *wait));
        match served.iter().max() {
            Some(longest) if served.len() == self.waits.len() => write!(f, "{:.1} s", longest.as_secs_f64()),
            Some(longest) => write!(
                f,
                "{} of {} canaries served in {longest:.1?}, and no more in {:?}",
                served.len(),
                self.waits.len(),
                self.limit
            ),
            None => write!(f, "no canary served in {:?}", self.limit),
        }
    }
}
