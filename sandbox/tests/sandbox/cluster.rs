use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use futures::{AsyncBufReadExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use shoal_sandbox::{Sandbox, Signal, SimulatedNode, annotations::*, eventually};

use crate::PATIENCE;

const APP: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 4
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      initContainers: [{name: setup, image: setup}, {name: sidecar, image: proxy, restartPolicy: Always}]
      containers: [{name: web, image: web}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: work}
spec:
  completions: 2
  template:
    spec: {restartPolicy: Never, containers: [{name: work, image: work}]}
";

/// Waits until the object at `path` has `expected` at the JSON pointer `field`. A missing object has `null`.
async fn shows(sandbox: &Sandbox, path: &str, field: &str, expected: Value) -> Result<()> {
    let check = async || {
        let response = sandbox.client().send(http::Request::get(path).body(Vec::new().into())?).await?;
        let object: Value = serde_json::from_slice(&response.into_body().collect_bytes().await?)?;
        ensure!(object.pointer(field).unwrap_or(&Value::Null) == &expected, "{object}");
        Ok(())
    };
    Ok(eventually(&format!("{field} of {path} to be {expected}"), PATIENCE, check).await?)
}

#[tokio::test]
async fn workloads_run_under_stock_kcm() -> Result<()> {
    // Spawned, to show that callers can.
    let builder =
        Sandbox::builder().zones(&["a", "b"]).audit(true).heartbeat(std::time::Duration::from_secs(1));
    let sandbox = tokio::spawn(builder.start()).await??;
    let kcm = sandbox.start_kcm(&["--node-monitor-period=1s", "--node-monitor-grace-period=10s"]).await?;
    assert_eq!(sandbox.apply_yaml(APP, "default").await?.len(), 2);
    shows(
        &sandbox,
        "/apis/apps/v1/namespaces/default/deployments/web",
        "/status/availableReplicas",
        json!(4),
    )
    .await?;
    shows(&sandbox, "/apis/batch/v1/namespaces/default/jobs/work", "/status/succeeded", json!(2)).await?;

    let pods = Api::<Pod>::default_namespaced(sandbox.client())
        .list(&ListParams::default().labels("app=web"))
        .await?;
    let ips =
        pods.iter().flat_map(|pod| pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten()));
    assert_eq!(ips.map(|ip| &ip.ip).collect::<BTreeSet<_>>().len(), 8);

    let mut writes = sandbox.audit()?;
    writes.retain(|write| write.user.ends_with(":replicaset-controller") && write.object.resource == "pods");
    assert!(
        writes.iter().all(|write| write.verb == "create" && write.user_agent.starts_with("kube-controller"))
    );
    writes.retain(|write| {
        write.succeeded() && write.owner.as_ref().is_some_and(|owner| owner.kind == "ReplicaSet")
    });
    let created: BTreeSet<_> = writes.into_iter().map(|write| write.object.name).collect();
    assert_eq!(created, pods.iter().map(ResourceExt::name_any).collect());

    assert_eq!(
        sandbox.kubectl(&["get", "nodes", "-oname", "-ltopology.kubernetes.io/zone=b"]).await?,
        "node/node-1\n"
    );
    let refusal = sandbox.kubectl(&["get", "pod", "absent"]).await.unwrap_err().to_string();
    assert!(refusal.contains("not found"), "{refusal}");
    let stranger =
        Api::<Pod>::all(sandbox.user("stranger", None)?.client()?).list(&ListParams::default()).await;
    assert!(matches!(stranger, Err(kube::Error::Api(status)) if status.is_forbidden()));

    sandbox.nodes().stop_heartbeats("node-2")?;
    shows(&sandbox, "/api/v1/nodes/node-2", "/status/conditions/3/status", json!("Unknown")).await?;
    sandbox.nodes().resume_heartbeats("node-2")?;
    shows(&sandbox, "/api/v1/nodes/node-2", "/status/conditions/3/status", json!("True")).await?;

    if cfg!(target_os = "linux") {
        let usage = kcm.usage()?;
        assert!(!usage.cpu.is_zero() && usage.rss_anon > 1 << 20, "{usage:?}");
    }
    kcm.stop(Signal::Term).await?;
    Ok(())
}

/// KCM's volume recycler opens such a watch, and waits for ever if it ends without an event.
#[tokio::test]
async fn a_watch_without_a_version_starts_on_a_quiet_resource() -> Result<()> {
    let sandbox = Sandbox::builder().scheduler(false).nodes(1).start().await?;
    // The node's Lease was written after the node, so the cache of nodes is behind etcd's revision.
    let request = http::Request::get("/api/v1/nodes?watch=true").body(Vec::new())?;
    let first = std::pin::pin!(sandbox.client().request_stream(request).await?.lines()).try_next().await?;
    ensure!(first.as_ref().is_some_and(|event| event.starts_with(r#"{"type":"ADDED""#)), "{first:?}");
    Ok(())
}

#[tokio::test]
async fn nodes_follow_annotations_across_an_outage() -> Result<()> {
    let sandbox = Sandbox::builder().nodes(0).scheduler(false).start().await?;
    let pods = Api::<Pod>::default_namespaced(sandbox.client());
    let patch = async |patch: Value| pods.patch("p", &PatchParams::default(), &Patch::Merge(patch)).await;
    let annotate = async |annotations: Value| patch(json!({"metadata": {"annotations": annotations}})).await;
    let pod_shows =
        async |field, value| shows(&sandbox, "/api/v1/namespaces/default/pods/p", field, value).await;
    let is_ready = async |expected: &str| {
        let check = async || {
            let conditions =
                pods.get("p").await?.status.and_then(|status| status.conditions).unwrap_or_default();
            ensure!(
                conditions.iter().any(|it| it.type_ == "Ready" && it.status == expected),
                "{conditions:?}"
            );
            Ok(())
        };
        eventually(&format!("Ready={expected}"), PATIENCE, check).await
    };

    let refusal =
        sandbox.apply_yaml("{apiVersion: v1, kind: Pdo, metadata: {name: p}}", "default").await.unwrap_err();
    assert!(refusal.to_string().contains("Pdo \"p\": v1 has no such kind"), "{refusal}");
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p", "finalizers": ["example.com/keep"], "annotations": {PENDING: "true"}},
        "spec": {"containers": [{"name": "c", "image": "i"}], "readinessGates": [{"conditionType": "example.com/lb"}]},
    });
    sandbox.apply_yaml(&format!("{account}{pod}"), "default").await?;
    sandbox.nodes().add(SimulatedNode::new("late")).await?;
    pod_shows("/spec/nodeName", json!("late")).await?;
    pod_shows("/status/phase", json!("Pending")).await?;

    annotate(json!({PENDING: null, READY_AFTER: "300ms", RESTARTS: "many", HOLD_TERMINATION: "true"}))
        .await?;
    pod_shows("/status/containerStatuses/0/ready", json!(true)).await?;
    pod_shows("/status/message", json!(format!("ignoring the annotation {RESTARTS}: cannot read \"many\"")))
        .await?;
    is_ready("False").await?;
    let gate = json!({"status": {"conditions": [{"type": "example.com/lb", "status": "True"}]}});
    pods.patch_status("p", &PatchParams::default(), &Patch::Strategic(gate)).await?;
    is_ready("True").await?;

    sandbox.stop_api_server().await?;
    assert!(pods.get("p").await.is_err());
    sandbox.restart_api_server().await?;

    pods.delete("p", &DeleteParams::default()).await?;
    annotate(json!({READY: "false", RESTARTS: "2"})).await?;
    pod_shows("/status/containerStatuses/0/restartCount", json!(2)).await?;
    is_ready("False").await?;
    pod_shows("/status/phase", json!("Running")).await?;

    annotate(json!({HOLD_TERMINATION: null})).await?;
    pod_shows("/metadata/deletionGracePeriodSeconds", json!(0)).await?;
    pod_shows("/status/phase", json!("Failed")).await?;
    pod_shows("/status/containerStatuses/0/state/terminated/exitCode", json!(143)).await?;
    patch(json!({"metadata": {"finalizers": null}})).await?;
    pod_shows("/code", json!(404)).await?;

    sandbox.nodes().remove("late").await?;
    shows(&sandbox, "/api/v1/nodes/late", "/code", json!(404)).await
}
