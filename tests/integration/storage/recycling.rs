//! A volume under the reclaim policy `Recycle`, with an operator's own recycler pod.

use shoal_sandbox::annotations::{EXIT_AFTER, EXIT_CODE};

use super::*;

const PHASE: &str = "/status/phase";
const RECYCLER: &str = "recycler-for-share";

#[tokio::test]
async fn a_volume_is_recycled_after_its_last_pod_and_offered_once_it_is_empty() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(1)).await?;
    let flags = [
        "--controllers=serviceaccount,persistentvolume-binder",
        "--pvclaimbinder-sync-period=1s",
        "--pv-recycler-minimum-timeout-nfs=700",
        concat!(
            "--pv-recycler-pod-template-filepath-nfs=",
            env!("CARGO_MANIFEST_DIR"),
            "/tests/integration/storage/recycler.yaml"
        ),
    ];
    cluster.start_ring(1, &flags).await?;
    cluster.namespace("recyclers").await?;
    let nfs = json!({"server": "nfs.example", "path": "/share"});
    bound_claim(&cluster, "share", json!({"nfs": nfs, "persistentVolumeReclaimPolicy": "Recycle"})).await?;
    create_pod(&cluster, "user", "share", "node-0").await?;

    // The claim is deleted by force from under its pod.
    cluster.patch::<PersistentVolumeClaim>(NS, "share", &json!({"metadata": {"finalizers": null}})).await?;
    cluster.delete::<PersistentVolumeClaim>(NS, "share").await?;
    let refusal = cluster.wait_for_event(NS, "share", "VolumeFailedRecycle").await?;
    ensure!(refusal == "Volume is used by pods: default/user", "{refusal}");
    ensure!(cluster.created("pods", "recyclers")? == 0);

    cluster.delete::<Pod>(NS, "user").await?;
    for (exit_code, phase) in [("1", "Failed"), ("0", "Available")] {
        let pod = cluster.wait_for::<Pod>("recyclers", RECYCLER, PHASE, "Running").await?;
        ensure!(pod["spec"]["volumes"][0] == json!({"name": "spent", "nfs": nfs}), "{pod}");
        ensure!(pod["spec"]["activeDeadlineSeconds"] == 700, "{pod}");
        ensure!(cluster.get::<PersistentVolume>("", "share").await?["spec"]["claimRef"]["uid"].is_string());
        let exit = json!({"metadata": {"annotations": {EXIT_AFTER: null, EXIT_CODE: exit_code}}});
        cluster.patch::<Pod>("recyclers", RECYCLER, &exit).await?;
        cluster.wait_for::<PersistentVolume>("", "share", PHASE, phase).await?;
    }
    cluster.wait_gone::<Pod>("recyclers", RECYCLER).await?;
    ensure!(cluster.created("pods", "recyclers")? == 2);
    Ok(())
}
