//! The 11 tests of upstream's `test/e2e/apimachinery/resource_quota.go`.

use anyhow::Result;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{ConfigMap, ReplicationController, ResourceQuota, Secret, Service};
use serde_json::{Value, json};
use shoal_harness::replica_set;

use crate::support::{Collection, Object, Scene, expect, pod, refused, replication_controller, scenarios};
use crate::support::{service, workload};

scenarios! {
    Parallel: counts_itself, counts_secrets, counts_config_maps, counts_replication_controllers, counts_replica_sets,
        counts_services_and_node_ports, sums_the_requests_of_pods, tells_pods_apart_by_deadline,
        tells_pods_apart_by_requests, lives_through_edits;
    Waiting: undoes_a_foreign_status;
}

/// Creates a quota. Upstream gives each change of its usage a minute.
async fn create(scene: &Scene, name: &str, spec: Value) -> Result<Object> {
    scene.all::<ResourceQuota>().within(60).create(json!({"metadata": {"name": name}, "spec": spec})).await
}

async fn uses(quota: &Object, used: &Value) -> Result<()> {
    quota.wait(&json!({"status": {"used": used}})).await.map(drop)
}

fn none_of(resources: &Value) -> Value {
    resources.as_object().into_iter().flatten().map(|(key, _)| (key.clone(), "0")).collect()
}

/// Creates a quota on many resources, and waits until it has counted itself.
async fn broad_quota(scene: &Scene) -> Result<Object> {
    let hard = json!({
        "resourcequotas": "1", "pods": "5", "cpu": "1", "memory": "500Mi", "ephemeral-storage": "50Gi",
        "services": "10", "services.nodeports": "1", "services.loadbalancers": "1", "configmaps": "2", "secrets": "1",
        "replicationcontrollers": "10", "count/replicasets.apps": "5", "requests.example.com/dongle": "3",
        "persistentvolumeclaims": "10", "requests.storage": "10Gi",
    });
    let quota = create(scene, "broad", json!({"hard": hard})).await?;
    quota.wait(&json!({"status": {"hard": hard, "used": {"resourcequotas": "1"}}})).await?;
    Ok(quota)
}

/// The usage of `resource` must go up by one for as long as `object` exists.
async fn counts(scene: &Scene, resource: &str, kind: Collection, object: Value) -> Result<()> {
    let (before, quota) = (kind.list().await?.len(), broad_quota(scene).await?);
    let used = |count: usize| json!({resource: count.to_string()});
    uses(&quota, &used(before)).await?;
    let object = kind.create(object).await?;
    uses(&quota, &used(before + 1)).await?;
    object.delete_with(json!({"propagationPolicy": "Background"})).await?;
    uses(&quota, &used(before)).await
}

/// A pod that no node takes, so that only its deletion frees its quota.
fn idle_pod(name: &str, resources: Value) -> Value {
    let mut pod = pod(name);
    pod["spec"]["nodeSelector"] = json!({"node": "none"});
    pod["spec"]["containers"][0]["resources"] = resources;
    pod
}

/// A new quota gets its status within a minute.
async fn counts_itself(scene: &Scene) -> Result<()> {
    broad_quota(scene).await.map(drop)
}

/// A Secret is charged, and released when deleted.
async fn counts_secrets(scene: &Scene) -> Result<()> {
    counts(scene, "secrets", scene.all::<Secret>(), json!({"metadata": {"name": "web"}})).await
}

/// A ConfigMap is charged beside the root certificate's, and released when deleted.
async fn counts_config_maps(scene: &Scene) -> Result<()> {
    counts(scene, "configmaps", scene.all::<ConfigMap>(), json!({"metadata": {"name": "web"}})).await
}

/// A ReplicationController is charged, and released when deleted.
async fn counts_replication_controllers(scene: &Scene) -> Result<()> {
    let kind = scene.all::<ReplicationController>();
    counts(scene, "replicationcontrollers", kind, replication_controller("web", 0)).await
}

/// A ReplicaSet is charged under its generic name, and released when deleted.
async fn counts_replica_sets(scene: &Scene) -> Result<()> {
    counts(scene, "count/replicasets.apps", scene.all::<ReplicaSet>(), replica_set("web", 0)).await
}

/// Services and their node ports are charged and released, and one port too many is refused.
async fn counts_services_and_node_ports(scene: &Scene) -> Result<()> {
    let (quota, services) = (broad_quota(scene).await?, scene.all::<Service>());
    let create = async |kind: &str| {
        let mut service = service(&kind.to_lowercase());
        service["spec"]["type"] = kind.into();
        services.create(service).await
    };
    create("ClusterIP").await?;
    create("NodePort").await?;
    refused(create("LoadBalancer").await, 403, "exceeded quota")?;
    let used = json!({"services": "2", "services.nodeports": "1"});
    uses(&quota, &used).await?;
    services.delete_created(Value::Null).await?;
    uses(&quota, &none_of(&used)).await
}

/// A pod's requests are charged and released, and pods that do not fit beside it are refused.
async fn sums_the_requests_of_pods(scene: &Scene) -> Result<()> {
    let (quota, pods, dongles) =
        (broad_quota(scene).await?, scene.pods(), json!({"example.com/dongle": "2"}));
    let requests = json!({"cpu": "500m", "memory": "252Mi", "ephemeral-storage": "30Gi"});
    let pod = pods.create(idle_pod("fits", json!({"requests": requests, "limits": dongles}))).await?;
    let mut used = requests;
    (used["pods"], used["requests.example.com/dongle"]) = ("1".into(), "2".into());
    uses(&quota, &used).await?;
    for (cpu, limits) in [("600m", json!({})), ("500m", dongles)] {
        let resources = json!({"requests": {"cpu": cpu, "memory": "100Mi"}, "limits": limits});
        refused(pods.create(idle_pod("excess", resources)).await, 403, "exceeded quota")?;
    }
    let less = json!({"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "100m"}}}]}});
    refused(pod.patch(&less).await, 422, "Forbidden")?;
    uses(&quota, &used).await?;
    pod.delete_with(json!({"gracePeriodSeconds": 0})).await?;
    uses(&quota, &none_of(&used)).await
}

/// Each case is a scope and a pod in it, which must be charged as `used` to the quota of that scope alone.
async fn tells_apart(scene: &Scene, hard: Value, used: Value, cases: [(&str, Value); 2]) -> Result<()> {
    let (mut quotas, nothing) = (Vec::new(), none_of(&used));
    for (scope, _) in &cases {
        let quota = create(scene, &scope.to_lowercase(), json!({"hard": hard, "scopes": [scope]})).await?;
        uses(&quota, &nothing).await?;
        quotas.push(quota);
    }
    for (index, (_, pod)) in cases.into_iter().enumerate() {
        let pod = scene.pods().create(pod).await?;
        uses(&quotas[index], &used).await?;
        quotas[1 - index].expect(&json!({"status": {"used": nothing}})).await?;
        pod.delete_with(json!({"gracePeriodSeconds": 0})).await?;
        uses(&quotas[index], &nothing).await?;
    }
    Ok(())
}

fn burstable_pod(name: &str) -> Value {
    idle_pod(
        name,
        json!({"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "400Mi"}}),
    )
}

/// The scopes `Terminating` and `NotTerminating` each count only their own pods.
async fn tells_pods_apart_by_deadline(scene: &Scene) -> Result<()> {
    let amounts = |values: [&str; 5]| {
        let keys = ["pods", "requests.cpu", "requests.memory", "limits.cpu", "limits.memory"];
        Value::from_iter(keys.into_iter().zip(values))
    };
    let (hard, used) =
        (amounts(["5", "1", "500Mi", "2", "1Gi"]), amounts(["1", "500m", "200Mi", "1", "400Mi"]));
    let mut bounded = burstable_pod("bounded");
    bounded["spec"]["activeDeadlineSeconds"] = 3600.into();
    tells_apart(scene, hard, used, [("NotTerminating", burstable_pod("endless")), ("Terminating", bounded)])
        .await
}

/// The scopes `BestEffort` and `NotBestEffort` each count only their own pods.
async fn tells_pods_apart_by_requests(scene: &Scene) -> Result<()> {
    let cases =
        [("BestEffort", idle_pod("modest", json!({}))), ("NotBestEffort", burstable_pod("demanding"))];
    tells_apart(scene, json!({"pods": "5"}), json!({"pods": "1"}), cases).await
}

/// A quota can be patched, listed and deleted by label while the controller writes its status.
async fn lives_through_edits(scene: &Scene) -> Result<()> {
    let quota = create(scene, "edited", json!({"hard": {"cpu": "1", "memory": "500Mi"}})).await?;
    quota.patch(&json!({"spec": {"hard": {"memory": "750Mi"}}})).await?;
    quota.wait(&json!({"status": {"hard": {"cpu": "1", "memory": "750Mi"}}})).await?;
    workload::goes_with_its_collection(&quota).await
}

/// A client can write the limits in the status, and limits that differ from the spec are undone in six minutes.
async fn undoes_a_foreign_status(scene: &Scene) -> Result<()> {
    let [small, medium, large] = [("500m", "500Mi"), ("1", "1Gi"), ("2", "2Gi")]
        .map(|(cpu, memory)| json!({"status": {"hard": {"cpu": cpu, "memory": memory}}}));
    let mut watch = scene.all::<ResourceQuota>().watch().await?;
    let quota = create(scene, "edited", small["status"].clone()).await?;
    let status = quota.part("status");
    status.update(|it| it["status"] = small["status"].clone()).await?;
    watch.sees("MODIFIED", &small).await?;
    quota.patch(&json!({"spec": medium["status"]})).await?;
    status.patch(&medium).await?;
    watch.sees("MODIFIED", &medium).await?;
    status.expect(&medium).await?;
    expect(&status.patch(&large).await?, &large)?;
    watch.sees("MODIFIED", &large).await?;
    quota.within(360).wait(&json!({"spec": medium["status"], "status": medium["status"]})).await.map(drop)
}
