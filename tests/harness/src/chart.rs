//! shoal as its chart installs it: pods that the sandbox's nodes run as processes.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::{Value, json};
use shoal_sandbox::{Builder, Manifest};
use shoal_shard::PARTITIONS;

use crate::{Cluster, shoal, until};

/// The chart, rendered with its default values.
pub fn manifests() -> Result<Manifest> {
    Ok(Manifest::parse(include_str!("../../../deploy/kustomize/base/shoal.yaml"))?)
}

impl Cluster {
    /// The usual sandbox, with nodes that run shoal's own pods.
    pub fn sandbox_for_chart() -> Builder {
        Self::sandbox().shoal_image(shoal().get_program())
    }

    /// Applies the chart and its keys. Some controller manager must then make the pods.
    pub async fn install(&self) -> Result<()> {
        self.apply(&self.keys_secret("shoal-keys")?, "kube-system").await?;
        self.apply(&manifests()?, "kube-system").await?;
        Ok(())
    }

    /// Applies only the chart's account and roles, and returns a kubeconfig for that account.
    pub async fn chart_account(&self) -> Result<PathBuf> {
        let chart = manifests()?;
        let grants = |object: &&Value| {
            object["kind"] == "ServiceAccount" || object["apiVersion"] == "rbac.authorization.k8s.io/v1"
        };
        let items: Vec<_> = chart.objects().filter(grants).collect();
        self.apply_yaml(&json!({"kind": "List", "items": items}).to_string(), "kube-system").await?;
        let request = json!({"spec": {"expirationSeconds": 86400}});
        let path = <ServiceAccount as kube::Resource>::url_path(&(), Some("kube-system")) + "/shoal/token";
        let issued = self.request(http::Method::POST, &path, Some(&request)).await?;
        let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(self.admin().kubeconfig())?)?;
        kubeconfig["users"][0]["user"] = json!({"token": issued["status"]["token"]});
        let file = self.dir().join("chart.kubeconfig");
        std::fs::write(&file, kubeconfig.to_string())?;
        Ok(file)
    }

    /// Waits until the StatefulSet has rolled out `replicas` pods, and just those share all partitions fairly.
    pub async fn wait_for_chart_pods(&self, replicas: usize) -> Result<()> {
        until(&format!("{replicas} pods to share the ring"), async || {
            let set = self.get::<StatefulSet>("kube-system", "shoal").await?;
            let status = &set["status"];
            let counted =
                ["replicas", "readyReplicas", "updatedReplicas"].iter().all(|it| status[it] == replicas);
            ensure!(counted && status["observedGeneration"] == set["metadata"]["generation"], "{status}");
            let ring = self.ring().await?;
            ensure!(ring.unowned.is_empty() && ring.members.len() == replicas, "{ring:?}");
            for name in (0..replicas).map(|index| format!("shoal-{index}")) {
                let member =
                    ring.members.iter().find(|it| it.identity.as_str() == name).context(name.clone())?;
                let share = member.partitions.len();
                ensure!((1..=PARTITIONS.div_ceil(replicas)).contains(&share), "{name} holds {share}");
            }
            Ok(())
        })
        .await
    }

    /// The name and text of the log of each pod that ever had a process.
    pub fn pod_logs(&self) -> Vec<(String, String)> {
        let files = std::fs::read_dir(self.dir().join("pods")).into_iter().flatten().flatten();
        let log = |file: std::fs::DirEntry| {
            Some((file.file_name().into_string().ok()?, std::fs::read_to_string(file.path()).ok()?))
        };
        files.filter_map(log).collect()
    }
}
