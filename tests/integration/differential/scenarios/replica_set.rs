use anyhow::Result;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{Pod, ReplicationController};
use serde_json::{Value, json};
use shoal_harness::{Kind, name, pod_template, replica_set};

use crate::differential::{Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("replica-set", async |side| life::<ReplicaSet>(side, replica_set("web", 3)).await),
        Scenario::new("replication-controller", async |side| {
            let spec = json!({"replicas": 3, "selector": {"app": "web"}, "template": pod_template("web")});
            life::<ReplicationController>(side, json!({"metadata": {"name": "web"}, "spec": spec})).await
        }),
        Scenario::new("replica-set-refused", refused),
    ]
}

async fn life<K: Kind>(side: &Side<'_>, mut set: Value) -> Result<()> {
    let mut orphan = pod_template("web");
    orphan["metadata"]["name"] = "orphan".into();
    orphan["metadata"]["annotations"] = json!({"controller.kubernetes.io/pod-deletion-cost": "5"});
    side.create::<Pod>(side.ns, &orphan).await?;
    side.wait_for::<Pod>(side.ns, "orphan", "/status/phase", "Running").await?;
    set["spec"]["minReadySeconds"] = 1.into();
    set["spec"]["template"]["metadata"]["labels"]["tier"] = "front".into();
    side.create::<K>(side.ns, &set).await?;
    side.wait_for::<K>(side.ns, "web", "/status/availableReplicas", 3).await?;
    side.checkpoint("one adopted, two made").await?;

    side.patch::<K>(side.ns, "web", &json!({"spec": {"replicas": 1}})).await?;
    side.wait_for::<K>(side.ns, "web", "/status/replicas", 1).await?;
    side.checkpoint("the costly pod stays").await?;

    side.patch::<Pod>(side.ns, "orphan", &json!({"metadata": {"labels": {"app": "debug"}}})).await?;
    side.wait_for::<K>(side.ns, "web", "/status/fullyLabeledReplicas", 1).await?;
    side.wait_for::<K>(side.ns, "web", "/status/availableReplicas", 1).await.map(drop)
}

async fn refused(side: &Side<'_>) -> Result<()> {
    let mut set = replica_set("web", 2);
    set["spec"]["template"]["spec"]["priorityClassName"] = "missing".into();
    side.create::<ReplicaSet>(side.ns, &set).await?;
    side.wait_for::<ReplicaSet>(side.ns, name(&set), "/status/conditions/0/reason", "FailedCreate")
        .await
        .map(drop)
}
