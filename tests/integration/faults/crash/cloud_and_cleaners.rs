//! The crash scenarios that need a cluster of their own, with listed machines and with back-dated tokens.

use anyhow::{Result, ensure};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::core::v1::{
    ConfigMap, Node, PersistentVolume as Volume, PersistentVolumeClaim as Claim, Secret, ServiceAccount,
};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};

use super::scenarios::{CrashScenario, named, namespace, nothing, scenarios};
use super::tag;
use crate::cloud::register;
use crate::faults::proxied::ProxiedCluster;
use crate::faults::round::{claim_spec, volume};
use crate::identity::cleaners::{store_request, track_tokens_since};
use crate::identity::credentials::{INVALID_SINCE, token, wait_for_text};

const FLAGS: &[&str] = &[
    "--controllers=serviceaccount,root-ca-cert-publisher,persistentvolume-binder,persistentvolume-expander",
    "--controllers=bootstrapsigner,tokencleaner,csrcleaner,legacy-service-account-token-cleaner",
    "--controllers=cloud-node,cloud-node-lifecycle,route",
    "--cloud-provider=static",
    "--cloud-config={dir}/machines.yaml",
    "--leader-elect=false",
];
const LONG_AGO: &str = "2020-01-01";

pub fn all() -> Vec<CrashScenario> {
    let mut all = scenarios! {
        nothing, machines: ["cloud-node", "cloud-node-lifecycle", "node-route"];
        a_claim, expansion: ["persistentvolume-expander"];
        an_account, cleaners: ["certificatesigningrequest-cleaner", "legacy-serviceaccount-token-cleaner"];
    };
    // Every copy writes the same `cluster-info`, so the copies cannot run at once.
    let signing = scenarios! { nothing, bootstrap: ["bootstrap-signer", "token-cleaner"]; };
    all.extend(signing.into_iter().map(|scenario| CrashScenario { alone: true, ..scenario }));
    all
}

pub async fn start_cluster() -> Result<ProxiedCluster> {
    let cluster = ProxiedCluster::start(Cluster::sandbox().nodes(0), 1, FLAGS).await?;
    let machine = |name: String, state: &str, address: String| {
        let addresses = json!([{"type": "InternalIP", "address": address}]);
        json!({"name": name, "providerID": format!("static://{name}"), "state": state, "addresses": addresses})
    };
    let machines = Value::from_iter((0..200).flat_map(|copy| {
        [
            machine(tag(copy), "shutdown", format!("192.0.2.{copy}")),
            machine(format!("{}-gone", tag(copy)), "removed", format!("203.0.113.{copy}")),
        ]
    }));
    std::fs::write(cluster.dir().join("machines.yaml"), format!("machines: {machines}\n...\n"))?;
    track_tokens_since(&cluster, LONG_AGO).await?;
    let info = json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": "clusters: []"}});
    cluster.create::<ConfigMap>("kube-public", &info).await?;
    Ok(cluster)
}

async fn machines(cluster: &Cluster, tag: &str) -> Result<()> {
    let cloud_taints = async |expected: &[&str]| {
        until(&format!("the cloud's taints to be {expected:?}"), async || {
            let node = cluster.get::<Node>("", tag).await?;
            let keys = node["spec"]["taints"].as_array().into_iter().flatten().map(|it| it["key"].as_str());
            let found =
                Vec::from_iter(keys.filter_map(|it| it?.strip_prefix("node.cloudprovider.kubernetes.io/")));
            ensure!(found == expected, "{found:?}");
            Ok(())
        })
        .await
    };
    register(cluster, tag, "False").await?;
    cloud_taints(&["shutdown"]).await?;
    cluster.wait_for::<Node>("", tag, "/spec/providerID", format!("static://{tag}")).await?;
    let address = wait_for_text::<Node>(cluster, "", tag, "/status/addresses/0/address").await?;
    cluster.wait_for::<Node>("", tag, "/metadata/annotations/shoal.dev~1next-hops", address).await?;
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    cluster.patch::<Node>("", &format!("{tag}/status"), &ready).await?;
    cloud_taints(&[]).await?;
    let gone = format!("{tag}-gone");
    register(cluster, &gone, "Unknown").await?;
    cluster.wait_gone::<Node>("", &gone).await
}

/// Only the claim of an in-tree volume gets a write from the expander.
async fn a_claim(cluster: &Cluster, ns: &str) -> Result<()> {
    namespace(cluster, ns).await?;
    let class = json!({"metadata": {"name": ns}, "provisioner": "kubernetes.io/no-provisioner", "allowVolumeExpansion": true});
    cluster.create::<StorageClass>("", &class).await?;
    let mut disk = volume(ns, ns);
    (disk["spec"]["csi"], disk["spec"]["cinder"]) = (Value::Null, json!({"volumeID": ns}));
    cluster.create::<Volume>("", &disk).await?;
    cluster.create::<Claim>(ns, &named("data", claim_spec(ns))).await?;
    cluster.wait_for::<Claim>(ns, "data", "/status/phase", "Bound").await.map(drop)
}

async fn expansion(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster
        .patch::<Claim>(ns, "data", &json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}}))
        .await?;
    let resizer = "/metadata/annotations/volume.kubernetes.io~1storage-resizer";
    cluster.wait_for::<Claim>(ns, "data", resizer, "cinder.csi.openstack.org").await.map(drop)
}

async fn an_account(cluster: &Cluster, ns: &str) -> Result<()> {
    namespace(cluster, ns).await?;
    let account = json!({"metadata": {"name": "old"}, "secrets": [{"name": "idle"}, {"name": "invalid"}]});
    cluster.create::<ServiceAccount>(ns, &account).await?;
    // Once the replica has seen this later change, its cache has the account.
    cluster.delete::<ServiceAccount>(ns, "default").await?;
    wait_for_text::<ServiceAccount>(cluster, ns, "default", "/metadata/uid").await.map(drop)
}

async fn cleaners(cluster: &Cluster, ns: &str) -> Result<()> {
    for (name, labels) in [("idle", json!({})), ("invalid", json!({INVALID_SINCE: LONG_AGO}))] {
        let mut secret = token(name, "old");
        (secret["apiVersion"], secret["kind"]) = ("v1".into(), "Secret".into());
        let meta = &mut secret["metadata"];
        (meta["namespace"], meta["uid"], meta["labels"]) = (ns.into(), format!("{ns}-{name}").into(), labels);
        meta["creationTimestamp"] = format!("{LONG_AGO}T00:00:00Z").into();
        cluster.store_in_etcd(&format!("secrets/{ns}/{name}"), &secret).await?;
    }
    let label = format!("/metadata/labels/{}", INVALID_SINCE.replace('/', "~1"));
    wait_for_text::<Secret>(cluster, ns, "idle", &label).await?;
    cluster.wait_gone::<Secret>(ns, "invalid").await?;
    store_request(cluster, ns, "Denied", 61).await?;
    cluster.wait_gone::<Csr>("", ns).await
}

async fn bootstrap(cluster: &Cluster, tag: &str) -> Result<()> {
    let (name, signature) = (format!("bootstrap-token-{tag}"), format!("/data/jws-kubeconfig-{tag}"));
    let data =
        json!({"token-id": tag, "token-secret": "0123456789abcdef", "usage-bootstrap-signing": "true"});
    let secret =
        json!({"metadata": {"name": name}, "type": "bootstrap.kubernetes.io/token", "stringData": data});
    cluster.create::<Secret>("kube-system", &secret).await?;
    wait_for_text::<ConfigMap>(cluster, "kube-public", "cluster-info", &signature).await?;
    let expired = json!({"stringData": {"expiration": format!("{LONG_AGO}T00:00:00Z")}});
    cluster.patch::<Secret>("kube-system", &name, &expired).await?;
    cluster.wait_gone::<Secret>("kube-system", &name).await?;
    cluster.wait_for::<ConfigMap>("kube-public", "cluster-info", &signature, Value::Null).await.map(drop)
}
