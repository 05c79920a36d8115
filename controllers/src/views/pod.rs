//! Pods. They outnumber everything else, so what pods of one template have in common is interned.

use jiff::Timestamp;
use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Deserializer, Serialize};
use shoal_actors::protobuf::Schema;
use shoal_actors::{Index, Key, Kind, Object, Resource, Shared, SharedList, Slim, Terms, Text};

use super::address::PodIps;
use super::affinity::Affinity;
use super::pod_claims::{self, DeviceClaim, Volumes};
use super::quantity::Amounts;
use super::resources::Resources;
use super::selinux::SeLinuxContext;
use super::taint::Toleration;
use super::{ConditionStatus, ConditionView};

/// The annotation by which a pod asks to be deleted before or after its peers.
pub(crate) const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// The type of the condition that says that the cluster is about to end a pod.
pub(crate) const DISRUPTION_TARGET: &str = "DisruptionTarget";
/// Finds the pods that are bound to the node of that name.
pub const ON_NODE: Index<str> = Index::new("node");

/// The finalizer that keeps a pod until its Job has counted it.
pub(crate) const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";
/// The annotation, and label, with a pod's index in its Job.
pub(crate) const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";
/// The annotation that counts the earlier failures of that index.
pub(crate) const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
/// The same for failures that the Job's policy ignores.
pub(crate) const INDEX_IGNORED_FAILURES: &str = "batch.kubernetes.io/job-index-ignored-failure-count";

/// The pods with that finalizer, by the key of the Job that manages them. That Job may be gone.
pub(crate) const TRACKED_FOR: Index<Key> = Index::new("tracked for");

/// Finds the pods that have ended for good.
pub const FINISHED: Index<()> = Index::new("finished");

/// A pod.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    /// Its spec.
    pub spec: PodSpec,
    /// Its status.
    pub status: PodStatus,
}

/// A pod's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// Unset until it is scheduled.
    pub node_name: Option<Text>,
    /// When its containers are started again.
    pub restart_policy: Text,
    /// The nodes that it may be put on.
    pub affinity: Affinity,
    /// Its tolerations.
    pub tolerations: SharedList<Toleration>,
    /// Its host name, if not the pod's name.
    pub hostname: Option<Text>,
    /// The Service under whose DNS name `hostname` is published.
    pub subdomain: Option<Text>,
    /// Its claims to storage, and the disks that it names itself.
    pub volumes: Volumes,
    /// Its claims to devices.
    pub resource_claims: SharedList<DeviceClaim>,
    /// Its containers.
    pub containers: SharedList<Container>,
    /// Its init containers, sidecars among them.
    pub init_containers: SharedList<Container>,
    /// What it asks for as a whole, in place of its containers' sum.
    pub resources: Option<Shared<Resources>>,
    /// The overhead of its RuntimeClass.
    pub overhead: Amounts,
    /// Its PriorityClass.
    pub priority_class_name: Option<Text>,
    /// How long it may run.
    pub active_deadline_seconds: Option<i64>,
    /// Its SELinux settings.
    pub security_context: Option<Shared<SeLinuxContext>>,
}

/// A container's spec.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    /// Its name.
    pub name: Text,
    /// `Always` makes an init container a sidecar.
    pub restart_policy: Option<Text>,
    /// The ports that it declares.
    pub ports: SharedList<ContainerPort>,
    /// How its readiness is tested.
    pub readiness_probe: Probe,
    /// What it asks for.
    pub resources: Resources,
    /// Its own SELinux label.
    pub security_context: SeLinuxContext,
}

/// A test that the kubelet runs on a container.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Probe {
    /// How long after the container's start it first runs.
    pub initial_delay_seconds: i32,
}

/// A port that a container declares.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    /// The name by which a Service may target it.
    pub name: Option<Text>,
    /// Its number.
    pub container_port: i32,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: Text,
}

/// A pod's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    /// Its phase.
    pub phase: Phase,
    /// When its node took it on.
    pub start_time: Option<Timestamp>,
    /// Why it is in its phase, such as `Evicted`.
    pub reason: Option<Text>,
    /// The same in words.
    pub message: Text,
    /// Its addresses.
    #[serde(rename = "podIPs")]
    pub ips: PodIps,
    /// The ResourceClaims that were made for it.
    pub resource_claim_statuses: SharedList<DeviceClaim>,
    /// Its conditions.
    pub conditions: Box<[ConditionView]>,
    /// Its containers' states.
    #[serde(deserialize_with = "shared_statuses")]
    pub container_statuses: SharedList<ContainerStatus>,
    /// Its init containers' states.
    #[serde(deserialize_with = "shared_statuses")]
    pub init_container_statuses: SharedList<ContainerStatus>,
    /// The states of the containers that were added to debug it.
    #[serde(deserialize_with = "shared_statuses")]
    pub ephemeral_container_statuses: SharedList<ContainerStatus>,
}

/// A container's state.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    /// The container's name.
    pub name: Text,
    /// How often it was restarted.
    pub restart_count: i32,
    /// What it runs with, which differs from its spec during a resize.
    #[serde(skip_serializing)]
    pub resources: Option<Resources>,
    /// The requests that its node has granted.
    #[serde(skip_serializing)]
    pub allocated_resources: Amounts,
    /// What it does now.
    pub state: ContainerState,
    /// How its last run ended.
    pub last_state: ContainerState,
    /// Its image.
    pub image: Text,
    /// Whether its readiness probe passes.
    pub ready: bool,
    /// Whether its startup probe has passed.
    pub started: Option<bool>,
}

/// What a container does now.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerState {
    /// Set once it has ended.
    pub terminated: Option<Termination>,
    /// Set while it runs and is not ready.
    pub running: Option<Running>,
    /// Set until it starts, and between its runs.
    pub waiting: Option<Waiting>,
}

/// The state of a container that runs.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Running {
    /// Since when.
    pub started_at: Option<Timestamp>,
}

/// Drops when each ready container started, so that the healthy pods of a template can share one list.
fn shared_statuses<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<SharedList<ContainerStatus>, D::Error> {
    let mut statuses: Vec<ContainerStatus> = Option::deserialize(deserializer)?.unwrap_or_default();
    statuses.iter_mut().filter(|it| it.ready).for_each(|it| it.state.running = None);
    Ok(statuses.into())
}

/// The state of a container that has yet to run.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Waiting {
    /// Why, such as `ContainerCreating` or `ErrImagePull`.
    pub reason: Option<Text>,
    /// The same in words, which can quote the container's command and environment.
    pub message: Text,
}

/// How a container ended.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Termination {
    /// Its exit code.
    pub exit_code: i32,
    /// Why, such as `OOMKilled`.
    pub reason: Text,
    /// When that run began.
    pub started_at: Option<Timestamp>,
    /// When it ended.
    pub finished_at: Option<Timestamp>,
}

/// Where a pod is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Not all containers have started.
    #[default]
    Pending,
    /// It runs.
    Running,
    /// All containers ended well.
    Succeeded,
    /// It ended, and not well.
    Failed,
    /// Its node is unreachable, or the phase is newer than this code.
    #[serde(other)]
    Unknown,
}

impl Kind for Pod {
    type Keep = Slim;
    const PROTOBUF: Option<Schema> = Some(super::schemas::POD);
    const ANNOTATIONS: &[&str] = &[DELETION_COST, COMPLETION_INDEX, INDEX_FAILURES, INDEX_IGNORED_FAILURES];

    fn resource() -> Resource {
        Resource::of::<core::Pod>()
    }

    fn diagnostic_json(pod: &Object<Self>) -> Option<serde_json::Value> {
        Some(super::diagnostic_json::pod(pod))
    }

    fn disruption(&self) -> Option<String> {
        let target = self.condition(DISRUPTION_TARGET).filter(|it| it.status == ConditionStatus::True)?;
        Some(format!(
            "its condition {DISRUPTION_TARGET} says {}: {}",
            target.reason.as_ref()?,
            target.message
        ))
    }

    fn index(pod: &Object<Self>, terms: &mut Terms) {
        if pod.is_finished() {
            terms.add(&FINISHED, &());
        }
        pod_claims::index(pod, terms);
        if let Some(node) = &pod.spec.node_name {
            terms.add(&ON_NODE, node);
        }
        if pod.meta.has_finalizer(JOB_TRACKING)
            && let Some(job) = pod.meta.controller_key(&Resource::of::<batch::Job>())
        {
            terms.add(&TRACKED_FOR, &job);
        }
    }
}

impl Container {
    /// Whether this init container keeps running beside the others.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

impl Pod {
    /// Whether it has ended for good.
    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// The states of its containers, then those of its init containers.
    pub fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status.container_statuses.iter().chain(self.status.init_container_statuses.iter())
    }

    /// Its condition of that type.
    pub fn condition(&self, kind: &str) -> Option<&ConditionView> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// Whether its `Ready` condition holds.
    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == ConditionStatus::True)
    }

    /// When it became ready, if it is and says when.
    pub fn ready_since(&self) -> Option<Timestamp> {
        self.condition("Ready").filter(|ready| ready.status == ConditionStatus::True)?.last_transition_time
    }
}
