//! A short crash scenario for each controller. Every object that a copy makes has the copy's tag as its name or
//! namespace.

use anyhow::Result;
use futures::future::LocalBoxFuture;
use jiff::Timestamp;
use jiff::tz::Offset;
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy as Policy;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler as Autoscaler;
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::core::v1::{
    ConfigMap, Endpoints, Namespace, Node, PersistentVolume as Volume, PersistentVolumeClaim as Claim, Pod,
    ReplicationController, Secret, Service,
};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use k8s_openapi::api::rbac::v1::ClusterRole;
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use k8s_openapi::api::storage::v1::VolumeAttributesClass as Attributes;
use serde_json::{Value, json};
use shoal_harness::{Cluster, daemon_set, deployment, pod_template, replica_set, stateful_set};
use shoal_sandbox::{CSI_DRIVER, SimulatedNode};

use crate::apps::rollouts::{edit, rolled_out, version};
use crate::apps::sets::{annotate, settled};
use crate::batch::{back_date, cron_job, daily, hours_before, job, reaches};
use crate::faults::round::{claim_spec, remove, volume};
use crate::identity::credentials::{KUBELET, request, token, wait_for_text};
use crate::lifecycle::{HOLD, cascade, config_map};
use crate::network::fixtures::{ready, service, slices};
use crate::nodes::pod_on;
use crate::policy::autoscaler::{autoscaler, cpu, wait_for_reason};
use crate::policy::disruption::{allows, protect};
use crate::policy::{pod, quota};

type Script = for<'a> fn(&'a Cluster, &'a str) -> LocalBoxFuture<'a, Result<()>>;

pub struct CrashScenario {
    pub name: &'static str,
    /// The controllers that it exercises, without the suffix `-controller`.
    pub controllers: &'static [&'static str],
    /// Prepares the copy. No crash is injected here.
    pub set_up: Script,
    /// The part that is crashed. It returns when the controllers have nearly finished.
    pub act: Script,
    /// Its copies cannot be told apart by their writes, so they take turns.
    pub alone: bool,
}

macro_rules! scenarios {
    ($($set_up:ident, $act:ident: [$($controller:literal),*];)*) => {
        vec![$(CrashScenario {
            name: stringify!($act),
            controllers: &[$($controller),*],
            set_up: |cluster, tag| Box::pin($set_up(cluster, tag)),
            act: |cluster, tag| Box::pin($act(cluster, tag)),
            alone: false,
        }),*]
    };
}
pub(super) use scenarios;

pub fn all() -> Vec<CrashScenario> {
    scenarios! {
        namespace, sets: ["replicaset", "replicationcontroller"];
        a_deployment, rollout: ["deployment"];
        namespace, stateful: ["statefulset"];
        namespace, daemons: ["daemonset"];
        namespace, jobs: ["job", "ttl-after-finished"];
        namespace, cron: ["cronjob"];
        namespace, network: ["endpoints", "endpointslice", "endpointslice-mirroring", "service-cidr"];
        namespace, balancer: ["service-lb"];
        namespace, garbage: ["garbage-collector", "pod-garbage-collector"];
        nothing, tenancy: ["namespace", "serviceaccount", "root-ca-certificate-publisher"];
        a_deployment, policy: ["resourcequota", "disruption", "horizontal-pod-autoscaler"];
        namespace, node: ["node-ipam", "node-lifecycle", "ttl", "taint-eviction"];
        a_node, storage: [
            "persistentvolume-binder", "persistentvolume-attach-detach", "ephemeral-volume",
            "persistentvolume-protection", "persistentvolumeclaim-protection"
        ];
        namespace, devices: ["resourceclaim", "volumeattributesclass-protection"];
        namespace, identity: [
            "serviceaccount-token", "certificatesigningrequest-approving", "certificatesigningrequest-signing",
            "clusterrole-aggregation", "validatingadmissionpolicy-status"
        ];
    }
}

/// Removes what would slow down the scenarios that follow.
pub async fn clean_up(cluster: &Cluster, tag: &str) -> Result<()> {
    if cluster.nodes().names().iter().any(|node| node == tag) {
        cluster.nodes().remove(tag).await?;
    }
    remove::<Namespace>(cluster, "", tag, "Background").await
}

pub fn named(name: &str, spec: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": spec})
}

pub async fn nothing(_: &Cluster, _: &str) -> Result<()> {
    Ok(())
}

pub async fn namespace(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.namespace(ns).await?;
    wait_for_text::<ConfigMap>(cluster, ns, "kube-root-ca.crt", "/data/ca.crt").await.map(drop)
}

/// A node's status lists all its volumes, so on a shared node one copy's crash would hold up the others.
async fn a_node(cluster: &Cluster, tag: &str) -> Result<()> {
    namespace(cluster, tag).await?;
    join(cluster, tag).await
}

async fn a_deployment(cluster: &Cluster, ns: &str) -> Result<()> {
    namespace(cluster, ns).await?;
    cluster.create::<Deployment>(ns, &deployment("web", 1)).await?;
    rolled_out(cluster, ns, "web", 1).await
}

async fn sets(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.create::<Pod>(ns, &pod("orphan", "old")).await?;
    cluster.wait_for::<Pod>(ns, "orphan", "/status/phase", "Running").await?;
    let spec = json!({"replicas": 2, "selector": {"app": "old"}, "template": pod_template("old")});
    cluster.create::<ReplicationController>(ns, &named("old", spec)).await?;
    cluster.wait_for::<ReplicationController>(ns, "old", "/status/availableReplicas", 2).await?;
    cluster.create::<ReplicaSet>(ns, &replica_set("web", 2)).await?;
    cluster.wait_for::<ReplicaSet>(ns, "web", "/status/availableReplicas", 2).await?;
    cluster.patch::<ReplicaSet>(ns, "web", &json!({"spec": {"replicas": 1}})).await?;
    cluster.wait_for::<ReplicaSet>(ns, "web", "/status/replicas", 1).await.map(drop)
}

async fn rollout(cluster: &Cluster, ns: &str) -> Result<()> {
    edit(cluster, ns, "web", version(2)).await?;
    rolled_out(cluster, ns, "web", 2).await
}

async fn stateful(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.create::<StatefulSet>(ns, &stateful_set("db", 2)).await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await?;
    annotate::<StatefulSet>(cluster, ns, "db", json!({"version": "2"})).await?;
    settled::<StatefulSet>(cluster, ns, "db", 2).await
}

async fn daemons(cluster: &Cluster, ns: &str) -> Result<()> {
    let mut set = daemon_set("agent");
    set["spec"]["template"]["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": "node-0"});
    cluster.create::<DaemonSet>(ns, &set).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 1).await?;
    annotate::<DaemonSet>(cluster, ns, "agent", json!({"version": "2"})).await?;
    settled::<DaemonSet>(cluster, ns, "agent", 1).await
}

async fn jobs(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.create::<Job>(ns, &job("twice", json!({"completions": 2}), &[])).await?;
    reaches(cluster, ns, "twice", "Complete", "CompletionsReached").await?;
    cluster
        .create::<Job>(ns, &job("fleeting", json!({"completions": 0, "ttlSecondsAfterFinished": 0}), &[]))
        .await?;
    cluster.wait_gone::<Job>(ns, "fleeting").await
}

async fn cron(cluster: &Cluster, ns: &str) -> Result<()> {
    static NOW: std::sync::LazyLock<Timestamp> = std::sync::LazyLock::new(Timestamp::now);
    let start = hours_before(*NOW, 2);
    cluster
        .create::<CronJob>(ns, &cron_job("daily", json!({"schedule": daily(start, Offset::UTC)}), &[]))
        .await?;
    back_date(cluster, ns, "daily", hours_before(start, 1)).await?;
    wait_for_text::<CronJob>(cluster, ns, "daily", "/status/lastSuccessfulTime").await.map(drop)
}

async fn network(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.create::<Pod>(ns, &crate::network::fixtures::pod("only", &[])).await?;
    cluster.create::<Service>(ns, &service("web", json!({}))).await?;
    ready(cluster, ns, "web", &["only"]).await?;
    cluster.create::<Service>(ns, &service("manual", json!({"selector": null}))).await?;
    let subset = json!({"addresses": [{"ip": "192.0.2.1"}], "ports": [{"name": "http", "port": 80}]});
    cluster.create::<Endpoints>(ns, &json!({"metadata": {"name": "manual"}, "subsets": [subset]})).await?;
    slices(cluster, ns, "manual", &[1]).await?;
    cluster.create::<ServiceCIDR>("", &named(ns, json!({"cidrs": ["10.96.0.0/24"]}))).await?;
    cluster.wait_for::<ServiceCIDR>("", ns, "/status/conditions/0/status", "True").await.map(drop)
}

async fn balancer(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster
        .create::<Service>(ns, &named("front", json!({"type": "LoadBalancer", "ports": [{"port": 80}]})))
        .await?;
    wait_for_text::<Service>(cluster, ns, "front", "/status/loadBalancer/ingress/0/ip").await?;
    cluster.delete::<Service>(ns, "front").await?;
    cluster.wait_gone::<Service>(ns, "front").await
}

async fn garbage(cluster: &Cluster, ns: &str) -> Result<()> {
    let alive = config_map(cluster, ns, "alive", &[]).await?;
    for policy in ["Orphan", "Foreground", "Background"] {
        let label = policy.to_lowercase();
        let owner = config_map(cluster, ns, &label, &[]).await?;
        config_map(cluster, ns, &format!("{label}-child"), &[&owner]).await?;
        config_map(cluster, ns, &format!("{label}-shared"), &[&owner, &alive]).await?;
        cascade(cluster, ns, &label, policy).await?;
        cluster.wait_gone::<ConfigMap>(ns, &label).await?;
    }
    cluster.wait_gone::<ConfigMap>(ns, "background-child").await?;
    let mut unplaced = pod("unplaced", "none");
    unplaced["metadata"]["finalizers"] = json!([HOLD]);
    unplaced["spec"]["nodeSelector"] = json!({"no": "such"});
    cluster.create::<Pod>(ns, &unplaced).await?;
    cluster.delete::<Pod>(ns, "unplaced").await?;
    cluster.wait_for::<Pod>(ns, "unplaced", "/status/phase", "Failed").await.map(drop)
}

async fn tenancy(cluster: &Cluster, ns: &str) -> Result<()> {
    namespace(cluster, ns).await?;
    cluster.create::<Pod>(ns, &pod("tenant", "none")).await?;
    cluster.delete::<Namespace>("", ns).await?;
    cluster.wait_gone::<Namespace>("", ns).await
}

async fn policy(cluster: &Cluster, ns: &str) -> Result<()> {
    quota::limit(cluster, ns, "all", json!({"hard": {"pods": "9"}})).await?;
    protect(cluster, ns, "web", json!({"minAvailable": 1})).await?;
    let mut scaler = autoscaler("web", "web", &[cpu(50)]);
    scaler["spec"]["minReplicas"] = 2.into();
    cluster.create::<Autoscaler>(ns, &scaler).await?;
    allows(cluster, ns, "web", 1).await?;
    wait_for_reason(cluster, ns, "web", "FailedGetResourceMetric").await
}

async fn join(cluster: &Cluster, tag: &str) -> Result<()> {
    cluster.nodes().add(SimulatedNode::new(tag)).await?;
    wait_for_text::<Node>(cluster, "", tag, "/spec/podCIDR").await?;
    wait_for_text::<Node>(cluster, "", tag, "/metadata/annotations/node.alpha.kubernetes.io~1ttl").await?;
    cluster.wait_for::<Node>("", tag, "/spec/taints", Value::Null).await.map(drop)
}

async fn node(cluster: &Cluster, tag: &str) -> Result<()> {
    join(cluster, tag).await?;
    cluster.create::<Pod>(tag, &pod_on(tag, "evicted", Some(0))).await?;
    cluster
        .patch::<Node>("", tag, &json!({"spec": {"taints": [{"key": "mine", "effect": "NoExecute"}]}}))
        .await?;
    cluster.wait_gone::<Pod>(tag, "evicted").await
}

async fn storage(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.create::<Volume>("", &volume(ns, ns)).await?;
    let mut user = pod_on(ns, "user", None);
    user["spec"]["volumes"] =
        json!([{"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec(ns)}}}]);
    cluster.create::<Pod>(ns, &user).await?;
    cluster.wait_for::<Pod>(ns, "user", "/status/phase", "Running").await?;
    cluster.delete::<Pod>(ns, "user").await?;
    cluster.wait_gone::<Claim>(ns, "user-data").await?;
    cluster.wait_for::<Volume>("", ns, "/status/phase", "Released").await?;
    cluster.delete::<Volume>("", ns).await?;
    cluster.wait_gone::<Volume>("", ns).await
}

async fn devices(cluster: &Cluster, ns: &str) -> Result<()> {
    let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}});
    cluster.create::<ResourceClaimTemplate>(ns, &named("gpu", json!({"spec": spec}))).await?;
    let mut user = pod_on("node-0", "user", None);
    user["spec"]["resourceClaims"] = json!([{"name": "own", "resourceClaimTemplateName": "gpu"}]);
    cluster.create::<Pod>(ns, &user).await?;
    cluster.wait_for::<Pod>(ns, "user", "/status/resourceClaimStatuses/0/name", "own").await?;
    let class = json!({"metadata": {"name": ns}, "driverName": CSI_DRIVER, "parameters": {"iops": "9"}});
    cluster.create::<Attributes>("", &class).await?;
    cluster.delete::<Attributes>("", ns).await?;
    cluster.wait_gone::<Attributes>("", ns).await
}

async fn identity(cluster: &Cluster, tag: &str) -> Result<()> {
    cluster.create::<Secret>(tag, &token("token", "default")).await?;
    wait_for_text::<Secret>(cluster, tag, "token", "/data/token").await?;
    let signing = request(tag, KUBELET, ["system:nodes", "system:node:a"], &rcgen::KeyPair::generate()?)?;
    cluster.create::<Csr>("", &signing).await?;
    wait_for_text::<Csr>(cluster, "", tag, "/status/certificate").await?;
    let rule = json!({"clusterRoleSelectors": [{"matchLabels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"}}]});
    cluster.create::<ClusterRole>("", &json!({"metadata": {"name": tag}, "aggregationRule": rule})).await?;
    wait_for_text::<ClusterRole>(cluster, "", tag, "/rules/0/verbs/0").await?;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]});
    let spec =
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "true"}]});
    cluster.create::<Policy>("", &named(tag, spec)).await?;
    cluster.wait_for::<Policy>("", tag, "/status/observedGeneration", 1).await.map(drop)
}
