//! Very many kinds, and fields and values that shoal does not know.

use anyhow::{Result, ensure};
use http::Method;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind, daemon_set, deployment, name, stateful_set, until};

use crate::caps::{create_many, poll_slowly, restart_one, run_capped, scaled};

const NS: &str = "hard";

#[tokio::test]
async fn objects_of_hundreds_of_custom_kinds_are_collected() -> Result<()> {
    run_capped("CRDs", Cluster::sandbox(), async |cluster| {
        let count = scaled(500);
        // Names nearly as long as they can be, since the ring's record has one for each resource.
        let group = |at: usize| format!("g{at}.{}example", format!("{}.", "x".repeat(55)).repeat(4));
        let path = |at: usize| format!("/apis/{}/v1/namespaces/{NS}/things", group(at));
        cluster.namespace(NS).await?;
        let owner = cluster.create::<ConfigMap>(NS, &json!({"metadata": {"name": "owner"}})).await?;
        let owners = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]}]);
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
        create_many(count, async |at| {
            let names = json!({"kind": "Thing", "plural": "things"});
            let spec = json!({"group": group(at), "scope": "Namespaced", "names": names, "versions": [version]});
            cluster.create::<Crd>("", &json!({"metadata": {"name": format!("things.{}", group(at))}, "spec": spec})).await
        })
        .await?;
        create_many(2 * count, async |at| {
            let metadata = [json!({"name": "owned", "ownerReferences": owners}), json!({"name": "free"})];
            let thing = json!({"apiVersion": format!("{}/v1", group(at / 2)), "kind": "Thing", "metadata": metadata[at % 2]});
            until("a kind to be served", async || cluster.request(Method::POST, &path(at / 2), Some(&thing)).await).await
        })
        .await?;
        restart_one(cluster).await?;

        cluster.delete::<ConfigMap>(NS, "owner").await?;
        let left = async |expected: &[&str]| {
            for at in 0..count {
                let list = cluster.request(Method::GET, &path(at), None).await?;
                let names = Vec::from_iter(list["items"].as_array().into_iter().flatten().map(name));
                ensure!(names == expected, "kind {at} has {names:?}");
            }
            Ok(())
        };
        poll_slowly("the owned things to go", async || left(&["free"]).await).await?;
        cluster.delete::<Namespace>("", NS).await?;
        poll_slowly("the namespace to go", async || Ok(ensure!(!cluster.exists::<Namespace>("", NS).await?))).await?;
        left(&[]).await
    })
    .await
}

/// Stores a workload with another strategy and image, as only a newer API server would take it.
async fn store_with_newer_values<K: Kind>(cluster: &Cluster, name: &str, strategy: &str) -> Result<()> {
    let mut object = cluster.get::<K>(NS, name).await?;
    object["metadata"]["generation"] = 2.into();
    object["spec"][strategy] = json!({"type": "Novel"});
    object["spec"]["template"]["spec"]["containers"][0]["image"] = "app.example/app:2".into();
    cluster.store_in_etcd(&format!("{}/{NS}/{name}", K::plural(&())), &object).await?;
    cluster.wait_for::<K>(NS, name, "/status/observedGeneration", 2).await.map(drop)
}

#[tokio::test]
async fn newer_fields_reach_pods_and_newer_values_harm_none() -> Result<()> {
    let sandbox = Cluster::sandbox().nodes(1).api_server_arg("--feature-gates=HostnameOverride=true");
    run_capped("newer fields", sandbox, async |cluster| {
        cluster.namespace(NS).await?;
        let newer = |mut workload: Value| {
            workload["spec"]["template"]["spec"]["hostnameOverride"] = "novel".into();
            workload
        };
        cluster.create::<Deployment>(NS, &newer(deployment("web", 1))).await?;
        cluster.create::<StatefulSet>(NS, &newer(stateful_set("db", 1))).await?;
        cluster.create::<DaemonSet>(NS, &newer(daemon_set("agent"))).await?;
        cluster.wait_for::<Deployment>(NS, "web", "/status/availableReplicas", 1).await?;
        cluster.wait_for::<StatefulSet>(NS, "db", "/status/availableReplicas", 1).await?;
        cluster.wait_for::<DaemonSet>(NS, "agent", "/status/numberAvailable", 1).await?;
        let before = cluster.list::<Pod>(NS, "").await?;
        ensure!(before.len() == 3 && before.iter().all(|it| it["spec"]["hostnameOverride"] == "novel"));

        store_with_newer_values::<Deployment>(cluster, "web", "strategy").await?;
        store_with_newer_values::<StatefulSet>(cluster, "db", "updateStrategy").await?;
        store_with_newer_values::<DaemonSet>(cluster, "agent", "updateStrategy").await?;
        cluster.nodes().stop_heartbeats("node-0")?;
        for mut pod in before.clone() {
            pod["status"]["phase"] = "Novel".into();
            pod["status"]["conditions"] = json!([{"type": "Ready", "status": "Perhaps"}]);
            pod["spec"]["tolerations"] = json!([{"key": "a", "operator": "Novel", "effect": "Novel"}]);
            (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
            cluster.store_in_etcd(&format!("pods/{NS}/{}", name(&pod)), &pod).await?;
        }
        // The pods were read, or they would still count as ready.
        cluster.wait_for::<Deployment>(NS, "web", "/status/readyReplicas", Value::Null).await?;
        cluster.wait_for::<StatefulSet>(NS, "db", "/status/readyReplicas", Value::Null).await?;
        cluster.wait_for::<DaemonSet>(NS, "agent", "/status/numberReady", 0).await?;
        cluster.nodes().resume_heartbeats("node-0")?;
        restart_one(cluster).await?;
        let lives = |pods: &[Value]| {
            Value::from_iter(
                pods.iter().map(|it| json!([it["metadata"]["uid"], it["metadata"]["deletionTimestamp"]])),
            )
        };
        assert_eq!(lives(&cluster.list::<Pod>(NS, "").await?), lives(&before));
        Ok(())
    })
    .await
}
