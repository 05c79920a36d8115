//! Objects as large as etcd takes, and workloads as large as the API can spell.

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, ReplicationController};
use serde_json::{Value, json};
use shoal_harness::{Cluster, daemon_set, deployment, name, pod_template, replica_set, stateful_set, until};
use shoal_sandbox::annotations::{PENDING, READY};

use crate::caps::{create_many, poll_slowly, restart_one, run_capped, scaled};

const NS: &str = "hard";
/// etcd takes requests of up to 1.5 MiB.
const NEAR: usize = 1_500_000;

fn job(name: &str, mut spec: Value) -> Value {
    spec["template"] = pod_template(name);
    spec["template"]["spec"]["restartPolicy"] = "Never".into();
    json!({"metadata": {"name": name}, "spec": spec})
}

fn padded(mut workload: Value, bytes: usize) -> Value {
    workload["spec"]["template"]["spec"]["containers"][0]["args"] = json!(["x".repeat(bytes)]);
    workload
}

async fn empty(cluster: &Cluster) -> Result<()> {
    cluster.delete::<Namespace>("", NS).await?;
    poll_slowly("the namespace to go", async || Ok(ensure!(!cluster.exists::<Namespace>("", NS).await?)))
        .await
}

#[tokio::test]
async fn objects_near_the_size_limit_work() -> Result<()> {
    run_capped("large objects", Cluster::sandbox().nodes(1), async |cluster| {
        cluster.namespace(NS).await?;
        cluster.create::<Deployment>(NS, &padded(deployment("web", 2), NEAR)).await?;
        cluster.create::<StatefulSet>(NS, &padded(stateful_set("db", 2), NEAR)).await?;
        cluster.create::<DaemonSet>(NS, &padded(daemon_set("agent"), NEAR)).await?;
        cluster.create::<Job>(NS, &padded(job("once", json!({})), NEAR)).await?;
        cluster.wait_for::<Deployment>(NS, "web", "/status/availableReplicas", 2).await?;
        cluster.wait_for::<StatefulSet>(NS, "db", "/status/readyReplicas", 2).await?;
        cluster.wait_for::<DaemonSet>(NS, "agent", "/status/numberReady", 1).await?;
        cluster.wait_for::<Job>(NS, "once", "/status/succeeded", 1).await?;

        // The largest that fits, to within 64 bytes. Its pods do not.
        let mut bytes = 3 << 19;
        while cluster.create::<ReplicaSet>(NS, &padded(replica_set("over", 1), bytes)).await.is_err() {
            bytes -= 64;
            ensure!(bytes > NEAR, "no ReplicaSet fits");
        }
        let refusal = cluster.wait_for_event(NS, "over", "FailedCreate").await?;
        ensure!(refusal.contains("too large"), "{refusal}");

        // Together they are larger than a replica may be.
        let data = json!({"a": "x".repeat(1_000_000)});
        let map = async |at| {
            cluster
                .create::<ConfigMap>(NS, &json!({"metadata": {"name": format!("m-{at}")}, "data": data}))
                .await
        };
        create_many(scaled(400), map).await?;
        restart_one(cluster).await?;
        empty(cluster).await
    })
    .await
}

#[tokio::test]
async fn absurd_sizes_get_a_warning_and_a_bounded_number_of_pods() -> Result<()> {
    const MOST: u32 = i32::MAX as u32;
    let stuck = |mut workload: Value| {
        workload["spec"]["template"]["metadata"]["annotations"] = json!({PENDING: "true", READY: "false"});
        workload
    };
    run_capped("absurd sizes", Cluster::sandbox(), async |cluster| {
        cluster.namespace(NS).await?;
        let mut parallel = stuck(stateful_set("db", MOST));
        parallel["spec"]["podManagementPolicy"] = "Parallel".into();
        let legacy =
            json!({"metadata": {"name": "rc"}, "spec": {"replicas": MOST, "template": pod_template("rc")}});
        let indexed = json!({"completions": MOST, "parallelism": 2, "completionMode": "Indexed"});
        cluster.create::<Deployment>(NS, &stuck(deployment("web", MOST))).await?;
        cluster.create::<ReplicaSet>(NS, &stuck(replica_set("rs", MOST))).await?;
        cluster.create::<ReplicationController>(NS, &stuck(legacy)).await?;
        cluster.create::<StatefulSet>(NS, &parallel).await?;
        cluster
            .create::<Job>(NS, &stuck(job("wide", json!({"completions": MOST, "parallelism": MOST}))))
            .await?;
        cluster.create::<Job>(NS, &job("long", indexed)).await?;

        let web = cluster.wait_for::<Deployment>(NS, "web", "/status/replicas", 500);
        poll_slowly("the pods", async || cluster.wait_for::<Job>(NS, "wide", "/status/active", 500).await)
            .await?;
        web.await?;
        let sets = cluster.list::<ReplicaSet>(NS, "app=web").await?;
        for workload in [name(&sets[0]), "rs", "rc", "db", "wide"] {
            let warning = cluster.wait_for_event(NS, workload, "TooManyReplicas").await?;
            ensure!(warning.contains("150000"), "{warning}");
        }
        until("the long Job to get on", async || {
            Ok(ensure!(cluster.get::<Job>(NS, "long").await?["status"]["succeeded"].as_u64() > Some(4)))
        })
        .await?;
        cluster.delete::<Job>(NS, "long").await?;
        restart_one(cluster).await?;
        cluster.wait_for::<ReplicaSet>(NS, "rs", "/status/replicas", 500).await?;
        cluster.wait_for::<ReplicationController>(NS, "rc", "/status/replicas", 500).await?;
        for (app, expected) in [("web", 500), ("rs", 500), ("rc", 500), ("wide", 500), ("db", 1)] {
            let found = cluster.list::<Pod>(NS, &format!("app={app}")).await?.len();
            ensure!(found == expected, "{app} has {found} pods");
        }
        cluster.patch::<Deployment>(NS, "web", &json!({"spec": {"replicas": 3}})).await?;
        cluster.wait_for::<Deployment>(NS, "web", "/status/replicas", 3).await.map(drop)
    })
    .await
}
