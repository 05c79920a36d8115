//! `shoal explain` on objects in real trouble.

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, ResourceQuota, Secret, Service};
use shoal_harness::{deployment, name, pod_template, stateful_set};

use super::*;

/// Waits until the first line has all of `parts`, and returns the whole output.
pub async fn verdict(cluster: &Cluster, object: &str, parts: &[&str]) -> Result<String> {
    until(&format!("the verdict on {object} to say {parts:?}"), async || {
        let said = run(cluster, &format!("explain {object}")).await?;
        ensure!(parts.iter().all(|part| said.lines().next().is_some_and(|it| it.contains(part))), "{said}");
        Ok(said)
    })
    .await
}

/// Leaves `shop/web` stuck, for the checks that follow.
pub async fn names_the_quota(cluster: &Cluster) -> Result<()> {
    cluster.namespace("shop").await?;
    let quota = json!({"metadata": {"name": "compute"}, "spec": {"hard": {"pods": "2"}}});
    cluster.create::<ResourceQuota>("shop", &quota).await?;
    cluster.wait_for::<ResourceQuota>("shop", "compute", "/status/used/pods", "0").await?;
    let mut web = deployment("web", 5);
    web["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "PASSWORD", "value": "hunter2"}]);
    cluster.create::<Deployment>("shop", &web).await?;
    cluster.wait_for::<Deployment>("shop", "web", "/status/availableReplicas", 2).await?;

    let stuck = ["Deployment shop/web is stuck: ReplicaSet shop/web-", "room in ResourceQuota shop/compute"];
    let said = verdict(cluster, "deployment shop/web", &stuck).await?;
    for part in
        ["It wants 5 pods, and has 2", "pods: 2 of 2 in use", "it would create 3 Pods", "─ Pod shop/web-"]
    {
        ensure!(said.contains(part), "no {part:?} in:\n{said}");
    }
    for spelling in ["deploy/web -n shop", "-n shop deployments.v1.apps web --context sandbox", "ns shop"] {
        verdict(cluster, spelling, &stuck[1..]).await?;
    }
    fails(run(cluster, "explain deploy shop/web -n other").await, "different namespaces");
    fails(run(cluster, "explain deploy").await, "name the object");
    verdict(cluster, "deploy web", &["Deployment default/web does not exist"]).await?;
    verdict(cluster, "clusterrole a,b=c\\?#", &["does not exist"]).await?;
    ensure!(cluster.created("pods", "shop")? == 2, "a dry run must write nothing");

    let secret = json!({"metadata": {"name": "login", "annotations": {"a": "hunter2"}}, "stringData": {"a": "hunter2"}});
    cluster.create::<Secret>("shop", &secret).await?;
    for line in ["explain secret shop/login", "explain ns shop", "explain deploy shop/web", "keys -n shop"] {
        let said = run_json(cluster, line).await?.to_string();
        ensure!(!said.contains("hunter2") && !said.contains("aHVudGVyMg") && said.contains("shop"), "{said}");
    }
    Ok(())
}

pub async fn follows_children(cluster: &Cluster) -> Result<()> {
    cluster.namespace("yard").await?;
    let mut set = stateful_set("db", 2);
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    set["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    set["spec"]["template"]["metadata"]["annotations"] = json!({shoal_sandbox::annotations::PENDING: "true"});
    cluster.create::<StatefulSet>("yard", &set).await?;
    let mut template = pod_template("batch");
    template["metadata"]["annotations"] = json!({shoal_sandbox::annotations::EXIT_CODE: "3"});
    template["spec"]["restartPolicy"] = "Never".into();
    let job = json!({"metadata": {"name": "batch"}, "spec": {"backoffLimit": 0, "template": template}});
    cluster.create::<Job>("yard", &job).await?;
    let service =
        json!({"metadata": {"name": "lone"}, "spec": {"selector": {"app": "x"}, "ports": [{"port": 1}]}});
    cluster.create::<Service>("yard", &service).await?;
    cluster.create::<Deployment>("yard", &deployment("many", 12)).await?;

    verdict(cluster, "sts yard/db", &["stuck: PersistentVolumeClaim yard/data-db-0", "no StorageClass"])
        .await?;
    verdict(cluster, "job yard/batch", &["stuck: Pod yard/batch-", "exited with 3"]).await?;
    verdict(cluster, "svc yard/lone", &["a pod with the labels app=x"]).await?;
    verdict(cluster, "deploy yard/many", &["Deployment yard/many is healthy."]).await?;

    // One pod among many is found.
    let pod = name(&cluster.list::<Pod>("yard", "app=many").await?[7]).to_owned();
    let unready = json!({"metadata": {"annotations": {shoal_sandbox::annotations::READY: "false"}}});
    cluster.patch::<Pod>("yard", &pod, &unready).await?;
    let said = verdict(cluster, "deploy yard/many", &["has not settled", &pod, "readiness"]).await?;
    ensure!(said.contains("9 more, no worse than these"), "{said}");

    // Any kind can own, even in a circle.
    cluster.namespace("old").await?;
    let owned_by = |it: &Value| json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": name(it), "uid": it["metadata"]["uid"]}]);
    let a = cluster.create::<ConfigMap>("old", &json!({"metadata": {"name": "a"}})).await?;
    let b = json!({"metadata": {"name": "b", "ownerReferences": owned_by(&a), "finalizers": ["example.com/keep"]}});
    let b = cluster.create::<ConfigMap>("old", &b).await?;
    cluster.patch::<ConfigMap>("old", "a", &json!({"metadata": {"ownerReferences": owned_by(&b)}})).await?;
    cluster.delete::<ConfigMap>("old", "b").await?;
    verdict(cluster, "cm old/a", &["is healthy, but ConfigMap old/b", "finalizer example.com/keep"]).await?;
    cluster.delete::<Namespace>("", "old").await?;
    verdict(cluster, "ns old", &["Namespace old is", "ConfigMap old/b", "finalizer example.com/keep"])
        .await
        .map(drop)
}
