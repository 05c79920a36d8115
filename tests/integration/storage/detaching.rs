//! When a volume leaves a node that is deleted or dead.

use http::Method;
use k8s_openapi::api::core::v1::Event;
use shoal_sandbox::CSI_DRIVER;

use super::*;

const PHASE: &str = "/status/phase";
const FLAGS: [&str; 2] = [
    "--controllers=serviceaccount,attachdetach,persistentvolume-binder",
    "--disable-force-detach-on-timeout",
];

async fn start() -> Result<Cluster> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(2).csi(true)).await?;
    cluster.start_ring(1, &FLAGS).await?;
    cluster.namespace("ready").await?;
    bound_claim(&cluster, "data", json!({"csi": {"driver": CSI_DRIVER, "volumeHandle": "data"}})).await?;
    Ok(cluster)
}

#[tokio::test]
async fn a_volume_stays_attached_to_a_deleted_node_that_had_it_mounted() -> Result<()> {
    let cluster = start().await?;
    create_pod(&cluster, "first", "data", "node-0").await?;
    cluster.wait_for::<Pod>(NS, "first", PHASE, "Running").await?;
    let attachment = name(&cluster.list::<VolumeAttachment>("", "").await?[0]).to_owned();

    cluster.nodes().remove("node-0").await?;
    let at_once = json!({"gracePeriodSeconds": 0});
    cluster.request(Method::DELETE, "/api/v1/namespaces/default/pods/first", Some(&at_once)).await?;
    // A refusal that names the attachment shows that the controller has seen both deletions.
    let refused = async |pod: &str| {
        create_pod(&cluster, pod, "data", "node-1").await?;
        until("the controller to refuse the volume or move it", async || {
            let events = cluster.list::<Event>(NS, "").await?;
            let refuses = |event: &Value| {
                event["involvedObject"]["name"] == pod
                    && event["message"].as_str().is_some_and(|it| it.ends_with(&attachment))
            };
            ensure!(
                events.iter().any(refuses) || cluster.created("volumeattachments", "")? > 1,
                "{events:?}"
            );
            Ok(())
        })
        .await?;
        let kept = cluster.list::<VolumeAttachment>("", "").await?;
        let is_kept = |it: &Value| name(it) == attachment && it["metadata"]["deletionTimestamp"].is_null();
        ensure!(matches!(&kept[..], [only] if is_kept(only)), "the volume left the deleted node: {kept:?}");
        Ok(())
    };
    refused("second").await?;

    // A replica that never saw the Node knows no better.
    cluster.stop_ring().await?;
    cluster.start_ring(1, &FLAGS).await?;
    refused("third").await?;

    cluster.delete::<VolumeAttachment>("", &attachment).await?;
    cluster.wait_for::<Pod>(NS, "second", PHASE, "Running").await.map(drop)
}

#[tokio::test]
async fn a_volume_leaves_a_dead_node_when_a_pod_that_never_started_is_deleted() -> Result<()> {
    let cluster = start().await?;
    cluster.nodes().stop_heartbeats("node-0")?;
    create_pod(&cluster, "first", "data", "node-0").await?;
    cluster.wait_for_event(NS, "first", "SuccessfulAttachVolume").await?;

    cluster.delete::<Pod>(NS, "first").await?;
    create_pod(&cluster, "second", "data", "node-1").await?;
    cluster.wait_for::<Pod>(NS, "second", PHASE, "Running").await?;
    ensure!(cluster.exists::<Pod>(NS, "first").await?, "no kubelet should have ended the first pod");
    Ok(())
}
