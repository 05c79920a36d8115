//! One Secret cannot be decrypted, so Secrets cannot be listed, and then the controller managers restart.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Secret;
use shoal_harness::{Cluster, until};
use shoal_sandbox::Signal;

use crate::setup::{
    KCM_LIMIT, REPLICAS, as_strs, has_token, report, request_token, secs, start_leading_kcm, start_ring,
};

const FAULT: &str = "Secrets cannot be listed, from the restart";
const TOKEN_CONTROLLER: &str = "serviceaccount-token-controller";

async fn break_secrets(cluster: &Cluster) -> Result<()> {
    cluster.store_undecryptable_secret().await?;
    until("lists of Secrets to fail", async || {
        ensure!(cluster.list::<Secret>("", "").await.is_err());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn only_the_controllers_that_read_secrets_wait() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().encrypt_secrets(true)).await?;
    let keys = cluster.key_flags();
    let canaries = start_ring(&cluster, |_| keys.to_vec()).await?;
    break_secrets(&cluster).await?;
    // After SIGTERM the replicas find an empty ring, and after SIGKILL one whose members they must first revoke.
    for signal in [Signal::Kill, Signal::Term] {
        try_join_all(cluster.replicas().iter().map(|replica| replica.stop(signal))).await?;
        for index in 0..REPLICAS {
            cluster.start_replica(&format!("shoal-{index}"), &as_strs(&keys))?;
        }
        let waits = canaries.probe(secs(45)).await?;
        report(&format!("{FAULT} ({signal:?})"), "shoal", &waits);
        waits.longest()?;
        cluster.balanced().await?;
        canaries.served_within(secs(10)).await?;
    }

    request_token(&cluster, "late").await?;
    until("each replica to say what waits", async || {
        for replica in cluster.replicas() {
            let waiting = cluster.member(&replica.identity).await?["waiting"].take();
            ensure!(waiting[TOKEN_CONTROLLER] == "secrets", "{waiting}");
            ensure!(waiting["replicaset-controller"].is_null(), "{waiting}");
            ensure!(replica.series("shoal_controller_waiting", &[TOKEN_CONTROLLER, "secrets"]).await? > 0.0);
        }
        let text = cluster.shards(&[]).await?;
        ensure!(text.contains("secrets"), "{text}");
        Ok(())
    })
    .await?;

    cluster.remove_undecryptable_secret().await?;
    until("the token controller to go on", async || has_token(&cluster, "late").await).await?;
    until("nothing to wait", async || {
        let members = cluster.members().await?;
        ensure!(members.iter().all(|it| it["waiting"][TOKEN_CONTROLLER].is_null()), "{members:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_when_secrets_cannot_be_listed() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().encrypt_secrets(true)).await?;
    // A restarted KCM would first wait for its predecessor's Lease, which has nothing to do with this fault.
    let flags = ["--leader-elect=false"];
    let (kcm, canaries) = start_leading_kcm(&cluster, &flags).await?;
    break_secrets(&cluster).await?;
    kcm.stop(Signal::Kill).await?;
    let (restarted, waits) = tokio::join!(cluster.start_kcm(&flags), canaries.probe(KCM_LIMIT));
    let (_kcm, waits) = (restarted?, waits?);
    report(FAULT, "KCM", &waits);
    waits.longest().map(drop)
}
