//! Steady work whose outcome is known exactly: it only ever asks for more pods.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_harness::{Cluster, deployment, pod_template, until};

const NS: &str = "load";
const DEPLOYMENTS: usize = 16;
/// Steps that may be unfinished at once, so that a slow machine gets less work and not a growing backlog.
const WINDOW: usize = 4;
const PACE: Duration = Duration::from_millis(200);

pub struct Load<'a> {
    cluster: &'a Cluster,
    /// Each step adds a pod to a Deployment, and a Job of one pod.
    steps: usize,
}

impl<'a> Load<'a> {
    pub async fn start(cluster: &'a Cluster) -> Result<Self> {
        cluster.namespace(NS).await?;
        for index in 0..DEPLOYMENTS {
            cluster.create::<Deployment>(NS, &deployment(&format!("app-{index}"), 0)).await?;
        }
        Ok(Self { cluster, steps: 0 })
    }

    /// Keeps the work coming until `change` is complete.
    pub async fn during(&mut self, change: impl Future<Output = Result<()>>) -> Result<()> {
        let done = Cell::new(false);
        let steps = async {
            while !done.get() {
                self.step().await?;
                tokio::time::sleep(PACE).await;
            }
            Ok(())
        };
        tokio::try_join!(steps, async { change.await.map(|()| done.set(true)) }).map(drop)
    }

    async fn step(&mut self) -> Result<()> {
        if let Some(earlier) = self.steps.checked_sub(WINDOW) {
            self.cluster.wait_for::<Job>(NS, &format!("job-{earlier}"), "/status/succeeded", 1).await?;
        }
        let (app, replicas) = (format!("app-{}", self.steps % DEPLOYMENTS), self.steps / DEPLOYMENTS + 1);
        self.cluster.patch::<Deployment>(NS, &app, &json!({"spec": {"replicas": replicas}})).await?;
        let mut template = pod_template("job");
        template["spec"]["restartPolicy"] = "Never".into();
        let job =
            json!({"metadata": {"name": format!("job-{}", self.steps)}, "spec": {"template": template}});
        self.cluster.create::<Job>(NS, &job).await?;
        self.steps += 1;
        Ok(())
    }

    /// All the work was done, and no more than that.
    pub async fn check(&self) -> Result<()> {
        let cluster = self.cluster;
        until("all the work to be done", async || {
            let count =
                |it: &serde_json::Value, path| it.pointer(path).and_then(|it| it.as_u64()).unwrap_or(0);
            for app in cluster.list::<Deployment>(NS, "").await? {
                ensure!(count(&app, "/status/availableReplicas") == count(&app, "/spec/replicas"), "{app}");
            }
            for job in cluster.list::<Job>(NS, "").await? {
                ensure!(
                    job["status"]["succeeded"] == 1 && job["status"]["completionTime"].is_string(),
                    "{job}"
                );
            }
            Ok(())
        })
        .await?;
        assert_eq!(cluster.list::<Pod>(NS, "").await?.len(), 2 * self.steps);
        assert_eq!(cluster.created("replicasets", NS)?, DEPLOYMENTS);
        let deleted =
            cluster.audit()?.into_iter().find(|it| it.verb == "delete" && it.object.namespace == NS);
        assert_eq!(deleted, None);
        eprintln!("{} pods were asked for and made", 2 * self.steps);
        Ok(())
    }
}
