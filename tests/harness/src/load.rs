//! Load on the API server that gives the controllers no work.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::{Value, json};
use tokio::time::interval;

use crate::{Cluster, pod_template};

impl Cluster {
    /// Sends 400 KB a second to each pod watch, by changing one large pod. Runs `work` from when 3.2 MB have been
    /// sent, of which a watch that gets 100 KB a second still needs 24 s, and stops when `work` ends.
    pub async fn with_pod_events<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut pod = pod_template("large");
        pod["metadata"]["generateName"] = "large-".into();
        pod["metadata"]["annotations"] = json!({"padding": "x".repeat(50_000)});
        pod["spec"]["schedulingGates"] = json!([{"name": "shoal.example/load"}]);
        let pod = self.create::<Pod>("default", &pod).await?;
        let mut ticks = interval(Duration::from_millis(125));
        let mut change = async |times: usize| {
            for _ in 0..times {
                let patch = json!({"metadata": {"annotations": {"at": format!("{:?}", ticks.tick().await)}}});
                self.patch::<Pod>("default", crate::name(&pod), &patch).await?;
            }
            anyhow::Ok(())
        };
        change(64).await?;
        let outcome = tokio::select! {
            outcome = work => outcome?,
            Err(error) = change(usize::MAX) => return Err(error),
        };
        self.delete::<Pod>("default", crate::name(&pod)).await.map(|()| outcome)
    }

    /// Creates the CRD `things.GROUP`, of the namespaced kind `Thing` in version `v1`.
    pub async fn define_things(&self, group: &str) -> Result<Value> {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        let spec = json!({
            "group": group, "scope": "Namespaced", "names": {"kind": "Thing", "plural": "things"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        });
        self.create::<Crd>("", &json!({"metadata": {"name": format!("things.{group}")}, "spec": spec})).await
    }
}
