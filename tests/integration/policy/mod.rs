//! Quotas, disruption budgets and autoscaling.

pub mod autoscaler;
mod autoscaler_sizes;
pub mod disruption;
pub mod quota;

use anyhow::Result;
use http::Method;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, pod_template, until};

/// A pod with the label `app=APP`, which requests 100m of CPU.
pub fn pod(name: &str, app: &str) -> Value {
    let mut pod = pod_template(app);
    pod["metadata"]["name"] = name.into();
    pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "100m", "memory": "512Mi"}});
    pod
}

/// Creates a Deployment of such pods, and waits until they are ready.
pub async fn deploy(cluster: &Cluster, ns: &str, name: &str, replicas: u32) -> Result<()> {
    let mut deployment = deployment(name, replicas);
    deployment["spec"]["template"]["spec"] = pod(name, name)["spec"].take();
    cluster.create::<Deployment>(ns, &deployment).await?;
    cluster.wait_for::<Deployment>(ns, name, "/status/readyReplicas", replicas).await.map(drop)
}

/// A CRD with a `/scale` subresource, in a group of its own for each namespace.
struct ScalableCrd<'a>(&'a Cluster, &'a str);

impl ScalableCrd<'_> {
    fn api_version(&self) -> String {
        format!("{}.example/v1", self.1)
    }

    fn path(&self) -> String {
        format!("/apis/{}/namespaces/{}/flocks", self.api_version(), self.1)
    }

    async fn define(&self) -> Result<()> {
        let scale = json!({
            "specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size", "labelSelectorPath": ".status.pods",
        });
        let version = json!({
            "name": "v1", "served": true, "storage": true, "subresources": {"scale": scale},
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        });
        let group = format!("{}.example", self.1);
        let names = json!({"kind": "Flock", "plural": "flocks"});
        let spec = json!({"group": group, "scope": "Namespaced", "names": names, "versions": [version]});
        let crd = json!({"metadata": {"name": format!("flocks.{group}")}, "spec": spec});
        self.0.create::<CustomResourceDefinition>("", &crd).await.map(drop)
    }

    /// Creates one as soon as the API server takes it.
    async fn create(&self, name: &str, size: u32) -> Result<Value> {
        let flock = json!({
            "apiVersion": self.api_version(), "kind": "Flock", "metadata": {"name": name},
            "spec": {"size": size}, "status": {"size": size, "pods": format!("app={name}")},
        });
        until("a Flock to be taken", async || self.0.request(Method::POST, &self.path(), Some(&flock)).await)
            .await
    }
}

/// How often shoal has tried to write a resource in a namespace.
fn writes(cluster: &Cluster, ns: &str, resource: &str) -> Result<usize> {
    let writes = cluster.writes()?.into_iter().map(|(_, event)| event.object);
    Ok(writes.filter(|object| object.namespace == ns && object.resource == resource).count())
}
