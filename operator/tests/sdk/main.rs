//! Operators built on the SDK, as processes on a real API server. Two rings share one namespace.

mod cluster;
mod operators;
mod ownership;
mod reconciling;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use shoal_harness::name;

use crate::cluster::{OperatorCluster, ROLE};

fn main() -> ExitCode {
    if let Ok(operator) = std::env::var(ROLE) {
        return operators::main(&operator);
    }
    if shoal_harness::is_chosen("sdk") {
        test().expect("the SDK's test fails");
    }
    ExitCode::SUCCESS
}

#[tokio::main]
async fn test() -> Result<()> {
    let mut cluster = OperatorCluster::new().await?;
    let result = steps(&mut cluster).await;
    if result.is_err() {
        cluster.replicas.iter().for_each(|replica| eprintln!("---\n{}", replica.log_tail(30)));
    }
    result
}

async fn steps(cluster: &mut OperatorCluster) -> Result<()> {
    shoal_harness::steps!(
        cluster,
        each_operator_has_its_own_ring,
        reconciling::failing_objects_are_created,
        reconciling::children_follow_the_plan,
        reconciling::only_changes_and_timers_trigger,
        reconciling::a_finalizer_waits_for_cleanup,
        reconciling::the_adapter_runs_kube_runtime_code,
        reconciling::an_unserved_kind_is_not_acted_on,
        ownership::a_dry_run_does_nothing_outside,
        reconciling::a_failure_affects_only_its_key,
        ownership::a_frozen_owner_does_not_go_on,
        ownership::a_closed_gate_cancels,
        ownership::the_epoch_outlives_the_ring,
        the_printed_rbac_was_enough,
    );
    Ok(())
}

async fn each_operator_has_its_own_ring(cluster: &mut OperatorCluster) -> Result<()> {
    let refusals = [
        (
            cluster.start("widgets", "bare", &[])?,
            "watch widgets.example.com; apply what `widgets rbac` prints",
        ),
        (
            cluster.start("widgets", "astray", &["--ring=shoal", "--ring-namespace=kube-system"])?,
            "is shoal's own",
        ),
    ];
    for (process, expected) in refusals {
        ensure!(!process.wait().await?.success() && process.log().contains(expected), "{}", process.log());
    }
    let no_ring = format!("{:?}", cluster.run_command("widgets", &["shards"]).await);
    ensure!(no_ring.contains("start a replica with `widgets run`"), "{no_ring}");
    tokio::try_join!(cluster.install("widgets"), cluster.install("gadgets"))?;
    cluster.replicas = vec![
        cluster.start("widgets", "w-0", &[])?,
        cluster.start("widgets", "w-1", &[])?,
        cluster.start("gadgets", "g-0", &["--workers=2"])?,
    ];
    cluster.ring_of("widgets", &["w-0", "w-1"]).await?;
    cluster.ring_of("gadgets", &["g-0"]).await?;
    let shards = cluster.run_command("gadgets", &["shards"]).await?;
    ensure!(shards.contains("g-0") && !shards.contains("w-0"), "{shards}");
    Ok(())
}

async fn the_printed_rbac_was_enough(cluster: &mut OperatorCluster) -> Result<()> {
    let denied: Vec<_> = cluster.audit()?.into_iter().filter(|it| it.code == 403).collect();
    ensure!(denied.is_empty(), "{denied:?}");
    for replica in &cluster.replicas {
        ensure!(
            replica.exit_status()?.is_none() && !replica.log().contains("forbidden"),
            "a replica was denied"
        );
    }
    let leases = cluster.list::<Lease>("kube-system", "").await?;
    ensure!(leases.iter().all(|lease| name(lease).starts_with("apiserver-")), "{leases:?}");
    Ok(())
}
