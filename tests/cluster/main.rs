//! shoal's image and chart on kubeadm clusters with real kubelets, containerd and kube-proxy.
//!
//! `cluster.sh` makes the nodes. The steps are shell functions that run on the first of them, as an operator's commands do.

mod manuals;
mod real_cluster;

use std::time::Duration;

use anyhow::Result;

use self::real_cluster::RealCluster;

/// From the SIGKILL of a replica until one of its keys has been reconciled by another.
const MAX_FAILOVER: Duration = Duration::from_millis(2500);
/// Nothing proves a machine dead, and etcd may have to elect a leader before the replica's Lease can expire.
const MAX_POWER_FAILOVER: Duration = Duration::from_secs(20);

#[test]
fn workloads_are_served_through_joins_rollouts_and_drains() -> Result<()> {
    let cluster = RealCluster::start("workloads")?;
    cluster.sh("adopt; replicas_are_spared_by_the_oom_killer; replicas_dial_their_own_node")?;
    cluster.join("w1")?;
    cluster.join("w2")?;
    cluster.sh("start_app")?;
    cluster.under_traffic(|| {
        cluster.sh("roll_app; roll_app; roll_shoal; drain w1; kubectl uncordon w1; roll_app")?;
        cluster.control(&["kubelet", "w2", "stop"])?;
        cluster.sh("app_leaves w2")?;
        cluster.control(&["kubelet", "w2", "start"])?;
        cluster.sh("node_returns w2; drain cp; ring_has 3; roll_app; kubectl uncordon cp")
    })?;
    cluster.sh("in_charge shoal").map(drop)
}

#[test]
fn peers_take_over_as_soon_as_a_killed_replica_restarts() -> Result<()> {
    let cluster = RealCluster::start("failover")?;
    cluster.sh("adopt")?;
    for replica in ["shoal-0", "shoal-1", "shoal-2"] {
        cluster.measure(
            &format!("SIGKILL of {replica}"),
            &format!("failover_millis {replica}"),
            MAX_FAILOVER,
        )?;
    }
    cluster.sh("in_charge shoal").map(drop)
}

#[test]
fn one_of_three_control_planes_loses_power() -> Result<()> {
    let cluster = RealCluster::start("power")?;
    for node in ["cp2", "cp3"] {
        cluster.control(&["join", node, "--control-plane"])?;
    }
    cluster.sh("allow_workloads_on_control_planes; adopt_with_a_secret; one_replica_on_each_node")?;
    for node in ["cp", "cp2", "cp3"] {
        cluster.sh_on(node, "replicas_dial_their_own_node")?;
    }
    cluster.sh("create_canaries")?;
    cluster.control(&["power", "cp3", "off"])?;
    cluster.measure("a control plane loses power", "canaries_millis", MAX_POWER_FAILOVER)?;
    cluster.sh("in_charge shoal; ring_has 2; node_is cp3 Unknown")?;
    cluster.control(&["power", "cp3", "on"])?;
    cluster
        .sh("node_is cp3 True; ring_has 3; in_charge shoal; controllers_work; drain_moves_the_replica cp2")
        .map(drop)
}

/// With `SHOAL_KUBELET_STATUSES=tests/integration/admin/kubelet-statuses.json` it also records what the kubelet reported.
#[test]
fn status_names_what_a_kubelet_reports() -> Result<()> {
    let cluster = RealCluster::start("status")?;
    cluster.sh("adopt")?;
    let statuses = cluster.sh("status_names_real_faults")?;
    if let Some(file) = std::env::var_os("SHOAL_KUBELET_STATUSES") {
        std::fs::write(file, statuses)?;
    }
    Ok(())
}

#[test]
fn operator_serves_its_webhooks_through_a_rollout() -> Result<()> {
    let args = ["--workspace", "--example=database"];
    let program = shoal_harness::build(env!("CARGO_TARGET_TMPDIR"), &args, "debug/examples/database")?;
    let cluster = RealCluster::start("operator")?;
    cluster.control(&["shoal", "database", &program.to_string_lossy()])?;
    cluster
        .sh("allow_workloads_on_control_planes; install_the_operator; operator_answers_through_a_rollout")
        .map(drop)
}

#[test]
fn conformance_scenarios_that_need_containers() -> Result<()> {
    let cluster = RealCluster::start("conformance")?;
    cluster.join("w1")?;
    cluster.sh("in_charge kcm; conformance 0")?;
    cluster.sh("adopt; conformance 0; conformance 0.04; in_charge shoal").map(drop)
}
