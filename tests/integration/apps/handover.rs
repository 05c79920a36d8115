//! Hands a cluster back and forth between KCM and shoal, by KCM's Lease alone.

use anyhow::{Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use shoal_harness::{Cluster, WriteOrigin, until};
use shoal_sandbox::{AuditEvent, Process, Signal};

pub const KCM: &[&str] = &["--kube-api-qps=1000", "--kube-api-burst=1000"];

/// Starts two replicas beside KCM, sees that they wait, and then takes KCM away.
pub async fn to_shoal(cluster: &Cluster, kcm: Process, args: &[&str]) -> Result<()> {
    let replicas = [cluster.start_replica("shoal-0", args)?, cluster.start_replica("shoal-1", args)?];
    until("the replicas to wait for KCM", async || {
        ensure!(replicas.iter().all(|it| it.log().contains("waiting for kube-controller-manager's Lease")));
        Ok(())
    })
    .await?;
    kcm.stop(Signal::Term).await?;
    // Spares the test the 15 s in which KCM's Lease would lapse.
    let lapsed = json!({"spec": {"leaseDurationSeconds": 1}});
    cluster.patch::<Lease>("kube-system", "kube-controller-manager", &lapsed).await?;
    cluster.balanced().await.map(drop)
}

/// Which manager wrote, in order, with each unbroken run of writes named once. If both acted at once, the list would
/// be long.
pub fn managers_in_order(cluster: &Cluster) -> Result<Vec<&'static str>> {
    let by = |event: &AuditEvent| match WriteOrigin::of(event) {
        Some(_) => Some("shoal"),
        None if event.object.resource == "leases" => None,
        None => event.user_agent.starts_with("kube-controller-manager").then_some("KCM"),
    };
    let mut events = cluster.audit()?;
    events.sort_by_key(|event| event.received);
    let mut managers: Vec<_> = events.iter().filter_map(by).collect();
    managers.dedup();
    Ok(managers)
}
