//! The pods of a Service, as both its EndpointSlices and its Endpoints see them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use shoal_actors::{Cache, Key, Kind, Labels, Object, Setup, Text, Uid, Writer};

use super::objects::{Address, Ip, ObjectReference, Port, Ports};
use crate::views::ConditionStatus;
use crate::views::address::IpFamily;
use crate::views::pod::Pod;
use crate::views::service::{Service, ServicePort};

const HEADLESS: &str = "service.kubernetes.io/headless";
/// A pod that is not ready at this age is no longer expected to be so soon.
const MAX_STARTUP_TIME: SignedDuration = SignedDuration::from_mins(2);
/// A list without a ready endpoint routes no traffic, so its write can wait through a long backlog.
const MAX_PLACEHOLDER_DELAY: Duration = Duration::from_mins(1);

/// The pod cache, whose changes trigger the Services that list the pod or should.
pub fn watch_pods(setup: &mut Setup, services: Cache<Service>) -> Cache<Pod> {
    setup.watches::<Pod>(move |change, keys| {
        let matters = change.alters(|pod| {
            let state = (pod.is_ready(), awaits_gates(pod), pod.is_finished(), pod.meta.is_terminating());
            (state, pod.status.ips, &pod.meta.labels, &pod.spec.node_name)
        });
        let mut seen = None;
        for pod in change.sides().filter(|pod| matters && is_reachable(pod)) {
            if seen.replace(&pod.meta.labels) != Some(&pod.meta.labels) {
                keys.extend(services_of(&services, pod));
            }
        }
    })
}

pub fn services_of(services: &Cache<Service>, pod: &Object<Pod>) -> impl Iterator<Item = Key> + use<> {
    services.selecting(&pod.meta.namespace, &pod.meta.labels).into_iter().map(|service| service.meta.key())
}

fn is_reachable(pod: &Pod) -> bool {
    !pod.is_finished() && !pod.status.ips.is_empty()
}

/// Whether only its readiness gates keep it unready. A load balancer opens such a gate once it has found the pod
/// among the endpoints.
fn awaits_gates(pod: &Pod) -> bool {
    !pod.is_ready() && pod.condition("ContainersReady").is_some_and(|it| it.status == ConditionStatus::True)
}

/// How long a change may wait during a backlog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Urgency {
    /// It removes an endpoint, or no further change is expected.
    #[default]
    Now,
    /// It only adds, and other pods are still starting.
    Progress,
    /// It only says that no endpoint is ready yet.
    Placeholder,
}

impl Urgency {
    pub fn defers(self, writer: &Writer) -> bool {
        match self {
            Self::Now => false,
            Self::Progress => writer.defer(),
            Self::Placeholder => writer.defer_up_to(MAX_PLACEHOLDER_DELAY),
        }
    }
}

/// A Service with a selector, and the pods that it selects.
pub struct ServicePods {
    pub service: Arc<Object<Service>>,
    pods: Vec<Arc<Object<Pod>>>,
    pod_kind: Text,
}

impl ServicePods {
    /// `None` if the Service's endpoints are not made from pods.
    pub fn of(service: Arc<Object<Service>>, pods: &Cache<Pod>) -> Option<Self> {
        let pods = pods.select(&service.meta.namespace, service.selector()?);
        Some(Self { service, pods, pod_kind: "Pod".into() })
    }

    /// The pods that run and have an address, grouped by the ports that they serve.
    pub fn by_ports(&self) -> Vec<(Ports, Vec<&Object<Pod>>)> {
        let mut groups: Vec<(Ports, Vec<_>)> = Vec::new();
        let mut positions = HashMap::new();
        let mut last = None;
        for pod in self.pods.iter().filter(|pod| is_reachable(pod)) {
            // Pods come sorted by name, so those of one template are neighbours.
            let template = (&pod.spec.containers, &pod.spec.init_containers);
            let at = last.filter(|(known, _)| *known == template).map(|(_, at)| at).unwrap_or_else(|| {
                let ports = self.service.spec.ports.iter().flatten().filter_map(|port| resolve(port, pod));
                *positions.entry(ports.collect::<Ports>()).or_insert_with_key(|ports| {
                    groups.push((ports.clone(), Vec::new()));
                    groups.len() - 1
                })
            });
            groups[at].1.push(&**pod);
            last = Some((template, at));
        }
        groups
    }

    /// How the pod is reached in that family, if it is.
    pub fn address(&self, pod: &Object<Pod>, family: IpFamily) -> Option<Address> {
        let published = pod.spec.subdomain.as_deref() == Some(&self.service.meta.name);
        Some(Address {
            ip: Ip(Some(pod.status.ips.of(family)?)),
            hostname: pod.spec.hostname.clone().filter(|_| published),
            node_name: pod.spec.node_name.clone(),
            target_ref: Some(ObjectReference {
                kind: Some(self.pod_kind.clone()),
                namespace: Some(pod.meta.namespace.clone()),
                name: Some(pod.meta.name.clone()),
                uid: Some(pod.meta.uid.clone()),
                ..ObjectReference::default()
            }),
        })
    }

    /// The Service's labels, the headless label where it applies, and `own`.
    pub fn labels(&self, own: &[(&str, &str)]) -> Labels {
        let inherited = self.service.meta.labels.iter().filter(|(key, _)| *key != HEADLESS);
        let headless = self.service.is_headless().then_some((HEADLESS, ""));
        inherited.chain(headless).chain(own.iter().copied()).collect()
    }

    /// The urgency of a change that removes no endpoint.
    pub fn urgency_of_additions(&self, now: Timestamp) -> Urgency {
        let is_wanted = |pod: &Arc<Object<Pod>>| {
            is_reachable(pod)
                && (pod.is_ready() || awaits_gates(pod) || self.service.spec.publish_not_ready_addresses)
        };
        let is_starting = |pod: &Arc<Object<Pod>>| {
            !(pod.is_finished() || pod.meta.is_terminating() || is_wanted(pod))
                && now.duration_since(pod.meta.created) < MAX_STARTUP_TIME
        };
        if self.pods.iter().any(is_starting) {
            if self.pods.iter().any(is_wanted) { Urgency::Progress } else { Urgency::Placeholder }
        } else if !self.pods.iter().any(|pod| is_reachable(pod)) {
            Urgency::Placeholder
        } else {
            Urgency::Now
        }
    }

    /// The earliest change of readiness among the pods whose entries are about to change.
    pub fn earliest_transition(&self, changed: &HashSet<&Uid>) -> Option<Timestamp> {
        let pods = self.pods.iter().filter(|pod| changed.contains(&pod.meta.uid));
        pods.filter_map(|pod| pod.condition("Ready")?.last_transition_time).min()
    }
}

/// The pod's end of a Service's port; `None` if it has no port of that name and protocol.
fn resolve(port: &ServicePort, pod: &Pod) -> Option<Port> {
    let number = match &port.target_port {
        IntOrString::Int(number) => *number,
        IntOrString::String(name) => {
            let sidecars = pod.spec.init_containers.iter().filter(|container| container.is_sidecar());
            let mut declared = pod.spec.containers.iter().chain(sidecars).flat_map(|it| it.ports.iter());
            declared
                .find(|it| it.name.as_deref() == Some(name) && it.protocol == port.protocol)?
                .container_port
        }
    };
    Some(Port {
        name: port.name.clone(),
        port: Some(number),
        protocol: port.protocol.clone(),
        app_protocol: port.app_protocol.clone(),
    })
}
