use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};
use shoal_harness::daemon_set;
use shoal_sandbox::SimulatedNode;

use crate::apps::sets::{annotate, end_a_pod, settled};
use crate::differential::{PairConfig, Scenario, Side};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("daemon-set-rollout", rollout),
        Scenario::new("daemon-set-nodes", nodes).on(PairConfig::new("daemon-nodes")),
    ]
}

async fn edit(side: &Side<'_>, spec: Value) -> Result<()> {
    side.patch::<DaemonSet>(side.ns, "agent", &json!({"spec": spec})).await.map(drop)
}

async fn rollout(side: &Side<'_>) -> Result<()> {
    let (ns, mut set) = (side.ns, daemon_set("agent"));
    set["spec"]["template"]["spec"]["hostNetwork"] = true.into();
    set["spec"]["template"]["spec"]["tolerations"] = json!([
        {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5},
    ]);
    side.create::<DaemonSet>(ns, &set).await?;
    settled::<DaemonSet>(side, ns, "agent", 3).await?;
    end_a_pod(side, ns, 0).await?;
    end_a_pod(side, ns, 1).await?;
    edit(side, json!({"minReadySeconds": 1})).await?;
    annotate::<DaemonSet>(side, ns, "agent", json!({"version": "2"})).await?;
    settled::<DaemonSet>(side, ns, "agent", 3).await?;
    side.checkpoint("a rolling update").await?;

    let surge = json!({"rollingUpdate": {"maxSurge": "50%", "maxUnavailable": 0}});
    // KCM can miss the moment when a surge pod has been ready for `minReadySeconds`, and then stalls.
    edit(side, json!({"updateStrategy": surge, "minReadySeconds": 0})).await?;
    annotate::<DaemonSet>(side, ns, "agent", json!(null)).await?;
    settled::<DaemonSet>(side, ns, "agent", 3).await?;
    side.checkpoint("a surge back to the first revision").await?;

    edit(
        side,
        json!({"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}, "revisionHistoryLimit": 0}),
    )
    .await?;
    annotate::<DaemonSet>(side, ns, "agent", json!({"version": "3"})).await?;
    side.wait_for::<DaemonSet>(ns, "agent", "/status/updatedNumberScheduled", Value::Null).await.map(drop)
}

async fn nodes(side: &Side<'_>) -> Result<()> {
    let (ns, mut set) = (side.ns, daemon_set("agent"));
    let term = json!({"matchExpressions": [{"key": "role", "operator": "NotIn", "values": ["spare"]}]});
    set["spec"]["template"]["spec"]["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    side.create::<DaemonSet>(ns, &set).await?;
    let names = side.nodes().names();
    side.nodes().add(SimulatedNode::new("late")).await?;
    settled::<DaemonSet>(side, ns, "agent", 4).await?;
    side.checkpoint("a node came").await?;

    for (node, effect) in names.iter().zip(["NoSchedule", "NoExecute"]) {
        side.patch::<Node>("", node, &json!({"spec": {"taints": [{"key": "mine", "effect": effect}]}}))
            .await?;
    }
    side.patch::<Node>("", "late", &json!({"metadata": {"labels": {"role": "spare"}}})).await?;
    settled::<DaemonSet>(side, ns, "agent", 1).await?;
    side.checkpoint("taints and labels").await?;

    side.nodes().remove("late").await?;
    let tolerant = json!({"template": {"spec": {"tolerations": [{"key": "mine", "operator": "Exists"}], "affinity": null}}});
    edit(side, tolerant).await?;
    settled::<DaemonSet>(side, ns, "agent", 3).await
}
