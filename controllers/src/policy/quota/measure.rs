//! What each name in a quota counts, and how much of it a namespace uses.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Cache, Object};

use super::devices::{self, IMPLICIT_PREFIX};
use crate::features::{Features, Gate};
use crate::views::claim::{PersistentVolumeClaim, storage_class};
use crate::views::pod::Pod;
use crate::views::quantity::Quantity;
use crate::views::quota::Scope;
use crate::views::resource_claim::{DeviceClass, ResourceClaim};
use crate::views::resources::{RequestOrLimit, Resources};
use crate::views::service::Service;

/// A resource, as its plural and its group.
pub type GroupResource<'a> = (&'a str, &'a str);

pub const PODS: GroupResource = ("pods", "");
pub const CLAIMS: GroupResource = ("persistentvolumeclaims", "");
pub const SERVICES: GroupResource = ("services", "");
pub const DEVICE_CLAIMS: GroupResource = ("resourceclaims", "resource.k8s.io");

/// The meaning of a name in a quota.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuotaResource<'a> {
    /// Pods in storage, whatever their state.
    AllPods,
    /// Pods that may still run.
    LivePods,
    Compute(RequestOrLimit, &'a str),
    /// The requests of an extended resource, which ResourceClaims may take as well as pods.
    Extended(&'a str),
    /// Of one StorageClass, or of all.
    Claims(Option<&'a str>),
    Storage(Option<&'a str>),
    LoadBalancers,
    NodePorts,
    /// Of one DeviceClass.
    Devices(&'a str),
    Objects(GroupResource<'a>),
}

impl<'a> QuotaResource<'a> {
    /// `None` for a name that Kubernetes does not count.
    pub fn of(name: &'a str, features: Features) -> Option<Self> {
        let charges_claims = features.is_at_least(35) && features.has(Gate::DRAExtendedResource);
        let is_compute = |name: &str| matches!(name, "cpu" | "memory" | "ephemeral-storage");
        let is_paged = |name: &str| name.starts_with("hugepages-");
        let is_extended = |name: &str| name.contains('/') && !name.contains("kubernetes.io/");
        Some(match name {
            "count/pods" => Self::AllPods,
            "pods" => Self::LivePods,
            "persistentvolumeclaims" | "count/persistentvolumeclaims" => Self::Claims(None),
            "requests.storage" => Self::Storage(None),
            "services.loadbalancers" => Self::LoadBalancers,
            "services.nodeports" => Self::NodePorts,
            "configmaps" | "replicationcontrollers" | "resourcequotas" | "secrets" | "services" => {
                Self::Objects((name, ""))
            }
            _ if is_compute(name) || is_paged(name) => Self::Compute(RequestOrLimit::Request, name),
            _ => match (name.split_once(".storageclass.storage.k8s.io/"), name.split_once(['.', '/'])) {
                (Some((class, "persistentvolumeclaims")), _) => Self::Claims(Some(class)),
                (Some((class, "requests.storage")), _) => Self::Storage(Some(class)),
                (_, Some(("count", it))) if name.starts_with("count/") => {
                    Self::Objects(it.split_once('.').unwrap_or((it, "")))
                }
                (_, Some(("limits", it))) if is_compute(it) => Self::Compute(RequestOrLimit::Limit, it),
                (_, Some(("requests", it)))
                    if charges_claims && (is_extended(it) || it.starts_with(IMPLICIT_PREFIX)) =>
                {
                    Self::Extended(it)
                }
                (_, Some(("requests", it))) if is_compute(it) || is_paged(it) || is_extended(it) => {
                    Self::Compute(RequestOrLimit::Request, it)
                }
                _ => Self::Devices(name.strip_suffix(".deviceclass.resource.k8s.io/devices")?),
            },
        })
    }

    /// Whether it counts the objects of that resource.
    pub fn counts(self, resource: GroupResource) -> bool {
        self.source() == resource || matches!(self, Self::Extended(_)) && resource == DEVICE_CLAIMS
    }

    /// The resource without which it cannot be counted.
    pub fn source(self) -> GroupResource<'a> {
        match self {
            Self::AllPods | Self::LivePods | Self::Compute(..) | Self::Extended(_) => PODS,
            Self::Claims(_) | Self::Storage(_) => CLAIMS,
            Self::LoadBalancers | Self::NodePorts => SERVICES,
            Self::Devices(_) => DEVICE_CLAIMS,
            Self::Objects(source) => source,
        }
    }
}

/// The objects that are within a quota's scopes.
pub struct ScopedObjects<'a> {
    pub pods: Vec<Arc<Object<Pod>>>,
    pub claims: Vec<Arc<Object<PersistentVolumeClaim>>>,
    pub services: Vec<Arc<Object<Service>>>,
    /// `None` if they are served and not known.
    pub device_claims: Option<Vec<Arc<Object<ResourceClaim>>>>,
    /// Likewise.
    pub device_classes: Option<&'a Cache<DeviceClass>>,
    pub features: Features,
    /// How many objects of a resource there are, if that is known.
    pub objects: &'a dyn Fn(GroupResource) -> Option<usize>,
    /// Only pods and volume claims can be within a scope.
    pub is_scoped: bool,
    pub now: Timestamp,
}

impl ScopedObjects<'_> {
    /// `None` if it cannot be counted.
    pub fn usage(&self, measure: QuotaResource) -> Option<Quantity> {
        let is_live = |pod: &Object<Pod>| !pod.is_finished() && !is_past_grace(pod, self.now);
        let live = || self.pods.iter().filter(|pod| is_live(pod));
        let total = |pod: &Pod, bound, resource| match self.features.is_at_least(37) {
            true => pod.total_by_stage_of_resize(bound, resource),
            false => pod.total(bound, resource),
        };
        let claims = |class: Option<&str>| {
            Vec::from_iter(
                self.claims.iter().filter(|it| class.is_none_or(|class| class == storage_class(it))),
            )
        };
        let unscoped = |amount: Quantity| if self.is_scoped { Quantity::ZERO } else { amount };
        let services = self.services.iter();
        Some(match measure {
            QuotaResource::AllPods => self.pods.len().into(),
            QuotaResource::LivePods => live().count().into(),
            QuotaResource::Compute(bound, resource) => live().map(|pod| total(pod, bound, resource)).sum(),
            QuotaResource::Extended(resource) => {
                let charged = |pod: &Object<Pod>| match is_live(pod) {
                    true => total(pod, RequestOrLimit::Request, resource),
                    false => Quantity::ZERO,
                };
                let claims = self.device_claims.as_ref()?;
                let of_claims =
                    devices::extended_usage(resource, claims, self.device_classes?, &self.pods, charged);
                self.pods.iter().map(|pod| charged(pod)).sum::<Quantity>() + unscoped(of_claims)
            }
            QuotaResource::Claims(class) => claims(class).len().into(),
            QuotaResource::Storage(class) => claims(class).into_iter().map(|claim| storage(claim)).sum(),
            QuotaResource::LoadBalancers => {
                unscoped(services.filter(|it| it.spec.kind == "LoadBalancer").count().into())
            }
            QuotaResource::NodePorts => unscoped(services.map(|it| node_ports(it)).sum::<usize>().into()),
            QuotaResource::Devices(class) => {
                let claims = (self.objects)(DEVICE_CLAIMS).and(self.device_claims.as_ref())?;
                unscoped(claims.iter().map(|claim| devices::requested(claim, |it| it == class)).sum())
            }
            QuotaResource::Objects(source) => unscoped((self.objects)(source)?.into()),
        })
    }

    /// When a terminating pod next stops counting. No watch event shows that.
    pub fn next_grace_end(&self) -> Option<Timestamp> {
        self.pods.iter().filter_map(|pod| grace_ends_at(pod)).filter(|at| *at > self.now).min()
    }
}

/// When a terminating pod has been so for twice its grace period, as on a dead node. It then stops counting, so that it
/// does not block its replacement.
fn grace_ends_at(pod: &Object<Pod>) -> Option<Timestamp> {
    pod.meta.deleted?.checked_add(SignedDuration::from_secs(pod.meta.grace_seconds?)).ok()
}

fn is_past_grace(pod: &Object<Pod>, now: Timestamp) -> bool {
    grace_ends_at(pod).is_some_and(|at| at <= now)
}

pub fn pod_is_in(scope: &Scope, pod: &Pod) -> bool {
    match scope.scope_name.as_str() {
        "Terminating" => pod.spec.active_deadline_seconds.is_some(),
        "NotTerminating" => pod.spec.active_deadline_seconds.is_none(),
        "BestEffort" => is_best_effort(pod),
        "NotBestEffort" => !is_best_effort(pod),
        "PriorityClass" => scope.admits(pod.spec.priority_class_name.as_deref()),
        "CrossNamespacePodAffinity" => pod.spec.affinity.crosses_namespaces(),
        _ => false,
    }
}

pub fn claim_is_in(scope: &Scope, claim: &PersistentVolumeClaim) -> bool {
    let mut classes = claim.attributes_classes().peekable();
    scope.scope_name == "VolumeAttributesClass"
        && if classes.peek().is_none() {
            scope.admits(None)
        } else {
            classes.any(|it| scope.admits(Some(it)))
        }
}

fn is_best_effort(pod: &Pod) -> bool {
    let asks = |resources: &Resources| {
        let halves = [&resources.requests, &resources.limits];
        halves.iter().any(|half| half.get("cpu").max(half.get("memory")) > Some(Quantity::ZERO))
    };
    let containers = pod.spec.containers.iter().chain(pod.spec.init_containers.iter());
    !containers.map(|it| &it.resources).chain(pod.spec.resources.as_deref()).any(asks)
}

/// A request that was lowered after a failed expansion frees nothing until the volume follows.
fn storage(claim: &PersistentVolumeClaim) -> Quantity {
    let requested = claim.spec.resources.requests.get("storage");
    claim.status.allocated_resources.get("storage").max(requested).unwrap_or_default().rounded_up()
}

fn node_ports(service: &Service) -> usize {
    let ports = service.spec.ports.iter().flatten();
    match (service.spec.kind.as_str(), service.spec.allocate_load_balancer_node_ports) {
        ("LoadBalancer", Some(false)) => ports.filter(|port| port.node_port != 0).count(),
        ("LoadBalancer" | "NodePort", _) => ports.count(),
        _ => 0,
    }
}
