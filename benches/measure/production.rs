//! Objects of the size that production has, and what surrounds them there.
//!
//! With its status and `managedFields` such a pod is 22 KB of JSON, and a ReplicaSet or a node 13 KB.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use k8s_openapi::api::core::v1::{Node, Secret};
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};

use crate::apps::{create_namespace, in_parallel};

const CRDS: u32 = 120;
/// How many revisions Helm has kept of each release, and the size of each.
const REVISIONS: u32 = 3;
const RELEASE_BYTES: usize = 10_000;

/// A template with probes, volumes and environment.
pub fn pod_template(app: &str) -> Result<Value> {
    Ok(serde_json::from_str(&include_str!("production/pod-template.json").replace("APP", app))?)
}

/// Gives the nodes their labels and 50 images, defines the CRDs, and installs a service mesh's webhook.
pub async fn furnish(cluster: &Cluster) -> Result<()> {
    for (index, name) in cluster.nodes().names().iter().enumerate() {
        let node = include_str!("production/node.json").replace("NODE", name);
        let node: Value = serde_json::from_str(&node.replace("ZONE", &format!("zone-{}", index % 3)))?;
        cluster.patch::<Node>("", name, &json!({"metadata": node["metadata"]})).await?;
        let status = json!({"images": node["status"]["images"], "nodeInfo": node["status"]["nodeInfo"]});
        cluster.patch::<Node>("", &format!("{name}/status"), &json!({"status": status})).await?;
    }
    in_parallel(0..CRDS, async |index| cluster.define_things(&format!("group-{index}.example")).await)
        .await?;
    install_mesh(cluster).await
}

/// Adds a proxy and its volumes to each new pod.
async fn install_mesh(cluster: &Cluster) -> Result<()> {
    let injected: Value = serde_json::from_str(include_str!("production/pod-injected.json"))?;
    let add = |path: String, value: &Value| json!({"op": "add", "path": path, "value": value});
    let items = ["containers", "volumes"].into_iter().flat_map(|list| {
        injected[list].as_array().into_iter().flatten().map(move |item| add(format!("/spec/{list}/-"), item))
    });
    let annotations = injected["annotations"].as_object().into_iter().flatten();
    let annotations = annotations
        .map(|(key, value)| add(format!("/metadata/annotations/{}", key.replace('/', "~1")), value));
    let patch = Value::from_iter(items.chain(annotations));
    let scope = json!({
        "objectSelector": {"matchLabels": {"env": "prod"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
    });
    cluster.install_webhook("mesh", scope, move |_| patch.clone()).await?;

    create_namespace(cluster, "mesh").await?;
    let mut probe = pod_template("probe")?;
    probe["metadata"]["name"] = "probe".into();
    until("the mesh's webhook to be called", async || {
        let pod =
            cluster.request(Method::POST, "/api/v1/namespaces/mesh/pods?dryRun=All", Some(&probe)).await?;
        ensure!(pod["spec"]["containers"][2]["name"] == "proxy");
        Ok(())
    })
    .await
}

/// The Secrets in which Helm keeps the history of one release. Their content is compressed, so it looks random.
pub async fn create_helm_secrets(cluster: &Cluster, namespace: &str, app: &str) -> Result<()> {
    for revision in 1..=REVISIONS {
        let release = Vec::from_iter(rand::random_iter::<u8>().take(RELEASE_BYTES));
        let labels =
            json!({"owner": "helm", "name": app, "status": "superseded", "version": revision.to_string()});
        let secret = json!({
            "metadata": {"name": format!("sh.helm.release.v1.{app}.v{revision}"), "labels": labels},
            "type": "helm.sh/release.v1",
            "data": {"release": BASE64_STANDARD.encode(release)},
        });
        cluster.create::<Secret>(namespace, &secret).await?;
    }
    Ok(())
}
