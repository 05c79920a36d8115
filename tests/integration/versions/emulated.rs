//! Features that KCM 1.34 lacks or takes minutes for, under `--emulated-version`.

use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler as Autoscaler;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use shoal_harness::name;
use shoal_sandbox::faults::{Proxy, ProxyAction};
use shoal_sandbox::{Metrics, eventually};

use super::*;
use crate::policy::autoscaler::{autoscaler, backlog, wait_for_reason};
use crate::policy::quota::limit;
use crate::policy::{deploy, pod};

/// What the built-in roles of 1.37 have, and those of 1.34 lack.
const NEWER_ROLES: [(&str, &str, &str, &str); 3] = [
    ("pvc-protection-controller", "", "persistentvolumeclaims/status", "update"),
    ("storage-version-migrator-controller", "apiextensions.k8s.io", "customresourcedefinitions", "get"),
    (
        "storage-version-migrator-controller",
        "apiextensions.k8s.io",
        "customresourcedefinitions/status",
        "patch",
    ),
];

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_features_of_1_37_work_on_a_real_server() -> Result<()> {
    let cluster = Cluster::bare(gated_sandbox()).await?;
    for (number, (account, group, resource, verb)) in NEWER_ROLES.into_iter().enumerate() {
        let header = |kind| {
            format!(
                "apiVersion: rbac.authorization.k8s.io/v1\nkind: {kind}\nmetadata: {{name: newer-{number}}}"
            )
        };
        let yaml = format!(
            "{}\nrules: [{{apiGroups: ['{group}'], resources: [{resource}], verbs: [{verb}]}}]\n---\n{}\n\
             roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: newer-{number}}}\n\
             subjects: [{{kind: ServiceAccount, name: {account}, namespace: kube-system}}]",
            header("ClusterRole"),
            header("ClusterRoleBinding"),
        );
        cluster.apply_yaml(&yaml, "default").await?;
    }
    store_certificate_requests(&cluster).await?;

    let flags = [
        &format!("--kubeconfig={}", cluster.chart_account().await?.display()),
        "--emulated-version=1.37",
        // No PodGroups are served, which must hold up nothing else.
        "--feature-gates=GenericWorkload=true",
        "--horizontal-pod-autoscaler-sync-period=500ms",
        "--horizontal-pod-autoscaler-downscale-stabilization=0s",
    ];
    cluster.start_ring(2, &flags).await?;
    tokio::try_join!(
        until("the old requests to go", async || only_young_requests_stay(&cluster).await),
        a_claim_says_whether_it_is_unused(&cluster, "unused"),
        a_quota_counts_claimed_devices(&cluster, "quota"),
        only_what_the_autoscaler_stopped_is_woken(&cluster, "zero"),
        a_migration_reports_on_its_crd(&cluster, "migrated.example"),
    )?;
    let log = cluster.replicas()[0].log();
    ensure!(
        log.contains("patch devicetaintrules.resource.k8s.io/status (device-taint-eviction-controller)"),
        "{log}"
    );
    Ok(())
}

#[tokio::test]
#[ignore = "KCM sweeps only every five minutes"]
async fn kcm_keeps_certificate_requests_as_long() -> Result<()> {
    let cluster = Cluster::bare(gated_sandbox().nodes(0)).await?;
    let _kcm = cluster.start_kcm(&[GATES, "--controllers=podcertificaterequest-cleaner-controller"]).await?;
    store_certificate_requests(&cluster).await?;
    eventually("KCM's sweep", Duration::from_mins(7), async || only_young_requests_stay(&cluster).await)
        .await?;
    Ok(())
}

async fn store_certificate_requests(cluster: &Cluster) -> Result<()> {
    for minutes in [8, 16, 40] {
        let (name, created) = (format!("aged-{minutes}"), Timestamp::now() - Duration::from_mins(minutes));
        let metadata = json!({"namespace": "default", "name": name, "uid": name, "creationTimestamp": format!("{created:.0}")});
        let request = json!({"apiVersion": "certificates.k8s.io/v1alpha1", "kind": "PodCertificateRequest", "metadata": metadata});
        cluster.store_in_etcd(&format!("podcertificaterequests/default/{name}"), &request).await?;
    }
    Ok(())
}

async fn only_young_requests_stay(cluster: &Cluster) -> Result<()> {
    let path = served(cluster, "certificates.k8s.io", "podcertificaterequests").await?;
    let list = cluster.request(Method::GET, &path, None).await?;
    let names = Vec::from_iter(list["items"].as_array().into_iter().flatten().map(name));
    ensure!(names == ["aged-8"], "{names:?}");
    Ok(())
}

async fn a_claim_says_whether_it_is_unused(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let volume = json!({"accessModes": modes, "capacity": size, "hostPath": {"path": "/data"}});
    cluster.create::<PersistentVolume>("", &json!({"metadata": {"name": ns}, "spec": volume})).await?;
    let claim = json!({"metadata": {"name": "data"}, "spec": {"accessModes": modes, "resources": {"requests": size}}});
    cluster.create::<PersistentVolumeClaim>(ns, &claim).await?;
    let says = async |reason| {
        cluster.wait_for::<PersistentVolumeClaim>(ns, "data", "/status/conditions/0/reason", reason).await
    };
    says("NoPodsUsingPVC").await?;
    let mut user = pod("user", "user");
    user["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    cluster.create::<Pod>(ns, &user).await?;
    says("PodUsingPVC").await?;
    cluster.delete::<Pod>(ns, "user").await?;
    says("NoPodsUsingPVC").await.map(drop)
}

async fn a_quota_counts_claimed_devices(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": "gpu", "count": 3}}]);
    cluster
        .create::<ResourceClaim>(
            ns,
            &json!({"metadata": {"name": "three"}, "spec": {"devices": {"requests": requests}}}),
        )
        .await?;
    limit(cluster, ns, "gpus", json!({"hard": {"requests.example.com/gpu": "4"}})).await?;
    let uses = async |count| {
        cluster.wait_for::<ResourceQuota>(ns, "gpus", "/status/used/requests.example.com~1gpu", count).await
    };
    uses("0").await?;
    let class = json!({"metadata": {"name": "gpu"}, "spec": {"extendedResourceName": "example.com/gpu"}});
    cluster.create::<DeviceClass>("", &class).await?;
    uses("3").await?;
    let mut greedy = pod("greedy", "greedy");
    greedy["spec"]["containers"][0]["resources"] = json!({"limits": {"example.com/gpu": "2"}});
    assert!(
        cluster
            .create::<Pod>(ns, &greedy)
            .await
            .is_err_and(|it| format!("{it:#}").contains("exceeded quota"))
    );
    cluster.delete::<ResourceClaim>(ns, "three").await?;
    uses("0").await.map(drop)
}

async fn only_what_the_autoscaler_stopped_is_woken(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    let metrics = Metrics::start(cluster).await?;
    let queue = |length| metrics.set_external(ns, "backlog", "queue=jobs", length);
    let has = async |replicas| cluster.wait_for::<Deployment>(ns, "web", "/spec/replicas", replicas).await;
    let says =
        async |reason| cluster.wait_for::<Autoscaler>(ns, "web", "/status/conditions/3/reason", reason).await;
    queue("10");
    deploy(cluster, ns, "web", 1).await?;
    let mut scaler = autoscaler("web", "web", &[backlog()]);
    scaler["spec"]["minReplicas"] = 0.into();
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    wait_for_reason(cluster, ns, "web", "ValidMetricFound").await?;
    queue("0");
    says("ScaledToZero").await?;
    has(0).await?;
    queue("10");
    says("NotScaledToZero").await?;
    has(1).await?;
    cluster.patch::<Deployment>(ns, "web", &json!({"spec": {"replicas": 0}})).await?;
    wait_for_reason(cluster, ns, "web", "ScalingDisabled").await?;
    has(0).await.map(drop)
}

/// A CRD's condition has no generation in 1.34, so nothing shows that the CRD is unchanged, and its versions must stay.
async fn a_migration_reports_on_its_crd(cluster: &Cluster, group: &str) -> Result<()> {
    store_outdated_flock(cluster, group).await?;
    migrate_flocks(cluster, group).await?;
    let status = cluster.get::<Crd>("", &format!("flocks.{group}")).await?["status"].take();
    let mark =
        status["conditions"].as_array().into_iter().flatten().find(|it| it["type"] == "StorageMigrating");
    assert_eq!(
        mark.map(|it| [&it["status"], &it["reason"]]),
        Some([&json!("False"), &json!("MigrationSucceeded")])
    );
    assert_eq!(status["storedVersions"], json!(["v1", "v2"]));
    Ok(())
}

#[tokio::test]
async fn quotas_are_counted_though_devices_cannot_be_listed() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    let proxy = Proxy::start(&cluster).await?;
    proxy.set_rule(|request| match request.path.starts_with("/apis/resource.k8s.io/") {
        true => ProxyAction::Refuse(403),
        false => ProxyAction::Pass,
    });
    let flags = [&format!("--kubeconfig={}", proxy.kubeconfig().display()), "--controllers=resourcequota"];
    cluster.start_replica("alone", &flags)?;
    cluster
        .create::<ResourceQuota>(
            "default",
            &json!({"metadata": {"name": "few"}, "spec": {"hard": {"pods": "1"}}}),
        )
        .await?;
    cluster.wait_for::<ResourceQuota>("default", "few", "/status/used/pods", "0").await.map(drop)
}
