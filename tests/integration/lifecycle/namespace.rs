use anyhow::ensure;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use shoal_harness::pod_template;
use shoal_sandbox::{annotations, free_port};

use super::*;

#[tokio::test]
async fn a_namespace_is_emptied_and_says_what_holds_it_up() -> Result<()> {
    let cluster = Cluster::start().await?;
    pods_go_first_then_everything_else(&cluster).await?;
    an_api_that_is_down_delays_only_the_end(&cluster).await
}

async fn pods_go_first_then_everything_else(cluster: &Cluster) -> Result<()> {
    let ns = "shop";
    cluster.namespace(ns).await?;
    let mut pod = pod_template("slow");
    pod["metadata"] = json!({"name": "slow", "annotations": {annotations::HOLD_TERMINATION: "true"}});
    cluster.create::<Pod>(ns, &pod).await?;
    cluster.wait_for::<Pod>(ns, "slow", "/status/phase", "Running").await?;
    config_map(cluster, ns, "plain", &[]).await?;
    config_map(cluster, ns, "held", &[]).await?;
    set_finalizers(cluster, ns, "held", &[HOLD]).await?;
    first_widget(cluster, "shop.example", ns, owned("widget", &[])).await?;

    cluster.delete::<Namespace>("", ns).await?;
    blocked_by(cluster, ns, "NamespaceContentRemaining", "pods. has 1 resource instances").await?;
    ensure!(cluster.exists::<ConfigMap>(ns, "plain").await?, "a ConfigMap went before the pods");
    cluster.patch::<Pod>(ns, "slow", &json!({"metadata": {"annotations": null}})).await?;
    blocked_by(cluster, ns, "NamespaceFinalizersRemaining", "test.example/hold in 1 resource").await?;
    set_finalizers(cluster, ns, "held", &[]).await?;
    cluster.wait_gone::<Namespace>("", ns).await?;
    let widgets = cluster.request(Method::GET, "/apis/shop.example/v1/widgets", None).await?;
    ensure!(
        widgets["items"] == json!([]) && cluster.list::<ConfigMap>(ns, "").await?.is_empty(),
        "{widgets}"
    );
    Ok(())
}

async fn an_api_that_is_down_delays_only_the_end(cluster: &Cluster) -> Result<()> {
    let (ns, dead) = ("stuck", free_port()?);
    let service =
        json!({"metadata": {"name": "down"}, "spec": {"type": "ExternalName", "externalName": "localhost"}});
    cluster.create::<Service>("default", &service).await?;
    let spec = json!({
        "group": "down.example", "version": "v1", "groupPriorityMinimum": 10, "versionPriority": 10,
        "insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "down", "port": dead.addr().port()},
    });
    cluster.create::<APIService>("", &json!({"metadata": {"name": "v1.down.example"}, "spec": spec})).await?;
    cluster.namespace(ns).await?;
    config_map(cluster, ns, "content", &[]).await?;

    cluster.delete::<Namespace>("", ns).await?;
    blocked_by(cluster, ns, "NamespaceDeletionDiscoveryFailure", "down.example/v1").await?;
    cluster.wait_gone::<ConfigMap>(ns, "content").await?;
    ensure!(cluster.exists::<Namespace>("", ns).await?);
    cluster.delete::<APIService>("", "v1.down.example").await?;
    cluster.wait_gone::<Namespace>("", ns).await
}
