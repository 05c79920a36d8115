use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};
use shoal_sandbox::SimulatedNode;

use crate::differential::{PairConfig, Scenario, Side};
use crate::nodes::{UNREACHABLE, pod_on, wait_for_condition, wait_for_taint};

pub fn scenarios() -> Vec<Scenario> {
    let sandbox = Cluster::sandbox().nodes(1).heartbeat(Duration::from_secs(1));
    let flags = &[
        "--node-monitor-grace-period=20s",
        "--node-monitor-period=1s",
        "--terminated-pod-gc-threshold=2",
        "--allocate-node-cidrs",
        "--cluster-cidr=10.244.0.0/16,fd00:244::/56",
        "--service-cluster-ip-range=10.244.0.0/24",
        "--node-cidr-mask-size-ipv4=25",
    ];
    let config = PairConfig { flags, sandbox, ..PairConfig::new("nodes") };
    // While a second range exists, any Service may be given an address from it.
    vec![
        Scenario::new("nodes", life_of_a_node).on(config.clone()),
        Scenario::new("service-cidr", service_cidr).on(config),
    ]
}

async fn life_of_a_node(side: &Side<'_>) -> Result<()> {
    let ns = side.ns;
    side.include::<Node>("", "*");
    for name in ["silent", "tainted"] {
        side.nodes().add(SimulatedNode::new(name)).await?;
        let range = until("a pod range", async || {
            let node = side.get::<Node>("", name).await?;
            node["spec"]["podCIDR"].as_str().map(str::to_owned).context("it has none")
        })
        .await?;
        ensure!(range.starts_with("10.244.") && !range.starts_with("10.244.0."), "{range}");
        side.wait_for::<Node>("", name, "/spec/taints", Value::Null).await?;
        side.wait_for_event("default", name, "RegisteredNode").await?;
    }
    let pods = [("silent", "evicted", Some(1)), ("silent", "kept", None), ("tainted", "held", Some(0))];
    for (node, name, seconds) in pods {
        let mut pod = pod_on(node, name, seconds);
        pod["metadata"]["finalizers"] = json!(["test.example/hold"]);
        side.create::<Pod>(ns, &pod).await?;
        wait_for_condition(side, ns, name, ["Ready", "status", "True"]).await?;
    }
    side.checkpoint("new nodes").await?;

    side.nodes().stop_heartbeats("silent")?;
    let spec = json!({"unschedulable": true, "taints": [{"key": "mine", "effect": "NoExecute"}]});
    side.patch::<Node>("", "tainted", &json!({"spec": spec})).await?;
    wait_for_taint(side, "tainted", "node.kubernetes.io/unschedulable", "NoSchedule").await?;
    side.wait_for::<Pod>(ns, "held", "/metadata/deletionGracePeriodSeconds", 0).await?;
    wait_for_taint(side, "silent", UNREACHABLE, "NoExecute").await?;
    side.wait_for::<Pod>(ns, "evicted", "/metadata/deletionGracePeriodSeconds", 30).await?;
    side.checkpoint("evictions").await?;

    let mut taints = side.get::<Node>("", "silent").await?["spec"]["taints"].take();
    let retired = json!({"key": "node.kubernetes.io/out-of-service", "effect": "NoSchedule"});
    taints.as_array_mut().into_iter().for_each(|taints| taints.push(retired.clone()));
    side.patch::<Node>("", "silent", &json!({"spec": {"taints": taints}})).await?;
    side.wait_for::<Pod>(ns, "evicted", "/metadata/deletionGracePeriodSeconds", 0).await?;
    side.checkpoint("out of service").await?;

    for name in ["held", "evicted"] {
        side.patch::<Pod>(ns, name, &json!({"metadata": {"finalizers": null}})).await?;
    }
    for name in ["ended-0", "ended-1", "ended-2"] {
        let mut pod = pod_on("node-0", name, None);
        pod["spec"]["restartPolicy"] = "Never".into();
        side.create::<Pod>(ns, &pod).await?;
    }
    side.nodes().resume_heartbeats("silent")?;
    wait_for_condition(side, ns, "kept", ["Ready", "status", "True"]).await?;
    side.wait_for::<Node>("", "silent", "/spec/taints", json!([retired])).await?;
    side.wait_gone::<Pod>(ns, "ended-0").await
}

async fn service_cidr(side: &Side<'_>) -> Result<()> {
    const STATUS: &str = "/status/conditions/0/status";
    side.include::<ServiceCIDR>("", "*");
    let range = json!({"metadata": {"name": "extra"}, "spec": {"cidrs": ["10.200.0.0/24"]}});
    side.create::<ServiceCIDR>("", &range).await?;
    side.wait_for::<ServiceCIDR>("", "extra", STATUS, "True").await?;
    let service =
        json!({"metadata": {"name": "web"}, "spec": {"clusterIP": "10.200.0.9", "ports": [{"port": 80}]}});
    until("the range to be used", async || side.create::<Service>(side.ns, &service).await).await?;
    side.checkpoint("ready").await?;
    side.delete::<ServiceCIDR>("", "extra").await?;
    side.wait_for::<ServiceCIDR>("", "extra", STATUS, "False").await?;
    side.checkpoint("in use").await?;
    side.delete::<Service>(side.ns, "web").await?;
    side.wait_gone::<ServiceCIDR>("", "extra").await
}
