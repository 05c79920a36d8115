//! A ring follows the cluster's version while it runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::ensure;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use shoal_harness::deployment;
use shoal_sandbox::faults::{Balancer, Proxy, ProxyAction};
use shoal_sandbox::free_port;
use shoal_shard::Partition;

use super::*;
use crate::admin::{anonymous, get, with_certificate};
use crate::flags::run;

const NAMESPACE: &str = "shop";
const EVICTION: &str = "device-taint-eviction-controller";

async fn all_see(cluster: &Cluster, version: &str) -> Result<()> {
    until("all members to see the version", async || {
        let members = cluster.members().await?;
        ensure!(
            !members.is_empty() && members.iter().all(|it| it["kubernetes"]["version"] == version),
            "{members:?}"
        );
        Ok(())
    })
    .await
}

async fn counts_terminating(cluster: &Cluster, expected: Value) -> Result<()> {
    cluster.wait_for::<Deployment>(NAMESPACE, "web", "/status/terminatingReplicas", expected).await.map(drop)
}

async fn runs(cluster: &Cluster, controller: &str, expected: bool) -> Result<()> {
    until("the ring's controllers to change", async || {
        ensure!(cluster.ring().await?.controllers.iter().any(|it| it.as_str() == controller) == expected);
        Ok(())
    })
    .await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_ring_follows_the_oldest_server_without_a_restart() -> Result<()> {
    let cluster = Cluster::bare(gated_sandbox()).await?;
    let proxy = Proxy::start_tls(&cluster, &[cluster.api_server_address(); 2]).await?;
    let balancer = Balancer::start(proxy.addresses()).await?;
    let target =
        [format!("--kubeconfig={}", proxy.kubeconfig().display()), format!("--server={}", balancer.url())];
    let flags = Vec::from_iter(target.iter().cloned().chain(cluster.key_flags()));
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    proxy.set_rule(move |request| {
        count.fetch_add((request.path == "/version").into(), Ordering::Relaxed);
        ProxyAction::Pass
    });

    // The replicas' own connections lead to the server that is upgraded first, and only new ones find the other.
    balancer.set_servers(&proxy.addresses()[..1]);
    proxy.report_versions(&[34, 34]);
    let port = free_port()?;
    let secure = [
        "--bind-address=127.0.0.1",
        &format!("--secure-port={}", port.addr().port()),
        "--tls-curve-preferences=29",
    ];
    cluster.start_replica("secure", &[&flags[..], &secure].concat())?;
    cluster.start_ring(1, &flags).await?;
    cluster.namespace(NAMESPACE).await?;
    cluster.create::<Deployment>(NAMESPACE, &deployment("web", 1)).await?;
    cluster.wait_for::<Deployment>(NAMESPACE, "web", "/status/readyReplicas", 1).await?;
    let holdings = async || {
        let ring = cluster.ring().await?;
        let owners = Partition::all()
            .map(|partition| ring.owner(partition).map(|it| (it.member.incarnation, it.epoch)));
        anyhow::Ok(Vec::from_iter(owners))
    };
    let before = holdings().await?;
    balancer.set_servers(proxy.addresses());
    proxy.report_versions(&[37, 34]);
    asked.store(0, Ordering::Relaxed);
    until("each replica to have asked twice through new connections", async || {
        ensure!(asked.load(Ordering::Relaxed) > 80);
        Ok(())
    })
    .await?;
    let page = async |path, accept| {
        get(with_certificate(cluster.admin()), &format!("https://{port}{path}"), &[("accept", accept)]).await
    };
    assert!(cluster.replicas().iter().all(|it| !it.log().contains("kubernetes=1.37")));
    counts_terminating(&cluster, Value::Null).await?;
    trust_bundles(&cluster, 0).await?;
    runs(&cluster, EVICTION, false).await?;
    assert_eq!([page("/flagz", "*/*").await?.0, page("/statusz", "*/*").await?.0], [404; 2]);

    proxy.report_versions(&[37, 37]);
    all_see(&cluster, "1.37").await?;
    counts_terminating(&cluster, json!(0)).await?;
    trust_bundles(&cluster, 1).await?;
    runs(&cluster, EVICTION, true).await?;
    assert!(page("/flagz", "*/*").await?.1.contains("\nidentity=secure\n"));
    let status = page("/statusz", "application/json;v=v1beta1;g=config.k8s.io;as=Statusz").await?.1;
    assert_eq!(serde_json::from_str::<Value>(&status)?["emulationVersion"], "1.37");
    assert_eq!(page("/statusz", "application/json").await?.0, 406);
    assert_eq!(get(anonymous(), &format!("https://{port}/flagz"), &[]).await?.0, 403);
    assert_eq!(cluster.replicas()[0].http("/flagz").await?.0, 404);
    let command = async |words: &[&str]| run(&[words, &flags[..2]].concat()).await;
    assert!(command(&["controllers", "-o", "json"]).await?.1.contains("\"kubernetes\":\"1.37\""));

    proxy.report_versions(&[38, 38]);
    all_see(&cluster, "1.38").await?;
    let too_new = "Kubernetes 1.38 is newer than 1.37";
    assert!(cluster.shards(&[]).await?.contains(too_new));
    for replica in cluster.replicas() {
        until("the log to say so", async || {
            ensure!(replica.log().contains(too_new));
            Ok(())
        })
        .await?;
        assert_eq!(replica.metric("shoal_kubernetes_unknown").await?, 1.0);
    }
    let (code, said) = command(&["check", "--use-service-account-credentials"]).await?;
    ensure!(code == Some(1) && said.contains(&format!("do not take over yet: {too_new}")), "{said}");
    cluster.patch::<Deployment>(NAMESPACE, "web", &json!({"spec": {"replicas": 2}})).await?;
    cluster.wait_for::<Deployment>(NAMESPACE, "web", "/status/readyReplicas", 2).await?;

    // Only a third replica reaches a server that was rolled back, and the others follow it.
    balancer.set_servers(&proxy.addresses()[..1]);
    proxy.report_versions(&[38, 34]);
    assert!(holdings().await? == before, "partitions have moved");
    let direct = format!("--server=https://{}", proxy.addresses()[1]);
    let third = cluster.start_replica("third", &[&flags[..], &[&direct]].concat())?;
    cluster.balanced().await?;
    until("the others to follow", async || {
        ensure!(page("/flagz", "*/*").await?.0 == 404);
        Ok(())
    })
    .await?;
    counts_terminating(&cluster, Value::Null).await?;
    runs(&cluster, EVICTION, false).await?;
    assert_eq!(third.metric("shoal_kubernetes_unknown").await?, 0.0);

    // No balancer leads to the older server now, but the API servers' EndpointSlice names it.
    cluster.stop_ring().await?;
    let (ports, endpoints) =
        (json!([{"port": proxy.addresses()[1].port()}]), json!([{"addresses": ["127.0.0.1"]}]));
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"namespace": "default", "name": "kubernetes"}, "ports": ports, "endpoints": endpoints,
    });
    cluster.store_in_etcd("endpointslices/default/kubernetes", &slice).await?;
    let held = json!({"spec": {"holderIdentity": "kcm", "leaseDurationSeconds": 3600}});
    cluster.patch::<Lease>("kube-system", "kube-controller-manager", &held).await?;
    balancer.set_servers(&proxy.addresses()[..1]);
    proxy.report_versions(&[38, 36]);
    let replica = cluster.start_replica("waiting", &flags)?;
    all_see(&cluster, "1.36").await?;
    until("the replica to be ready", async || replica.ready().await).await?;
    let (code, said) = command(&["takeover", "--dry-run"]).await?;
    ensure!(
        code == Some(1) && said.contains("waiting knows Kubernetes only up to 1.37, and this is 1.38"),
        "{said}"
    );
    assert_eq!(command(&["takeover", "--dry-run", "--force"]).await?.0, Some(0));
    Ok(())
}
