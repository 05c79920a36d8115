//! Services.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Deserializer, Serialize};
use shoal_actors::protobuf::Schema;
use shoal_actors::{Index, Kind, Labels, Object, Resource, Selector, SharedList, Slim, Terms, Text};

use super::address::{IpFamily, parse_ip};

/// Finds the Services for which [`wants_auto_hints`] holds.
pub const WITH_AUTO_HINTS: Index<()> = Index::new("auto-hints");

/// Finds the Services for which [`concerns_balancers`] holds.
pub const BALANCED: Index<()> = Index::new("balanced");

/// The finalizer that keeps a Service until its load balancer is gone.
pub const BALANCER_CLEANUP: &str = "service.kubernetes.io/load-balancer-cleanup";

/// A Service.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    /// Its spec.
    pub spec: ServiceSpec,
    /// Its status.
    pub status: ServiceStatus,
}

/// A Service's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    /// Its load balancer.
    pub load_balancer: BalancerStatus,
}

/// The status of a load balancer.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct BalancerStatus {
    /// Where it is reached.
    pub ingress: SharedList<Ingress>,
}

/// One way into a load balancer.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Ingress {
    /// Its address; empty if it has only a name.
    pub ip: Text,
}

/// A Service's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    /// Its `type`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// Its selector, unless that is empty.
    #[serde(deserialize_with = "selector")]
    pub selector: Option<Selector>,
    /// Its ports.
    pub ports: Option<Box<[ServicePort]>>,
    /// Its first address, or `None` in words.
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Box<str>,
    /// Its families, the primary first.
    pub ip_families: SharedList<IpFamily>,
    /// Whether pods count as ready whatever they report.
    pub publish_not_ready_addresses: bool,
    /// Which endpoints its clients prefer.
    pub traffic_distribution: Option<Text>,
    /// Whether a load balancer gets node ports that it does not name; unset means that it does.
    pub allocate_load_balancer_node_ports: Option<bool>,
    /// Who makes its load balancer, if not the cloud provider.
    pub load_balancer_class: Option<Text>,
    /// The address that it asks for; empty for any.
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: Text,
    /// Addresses that its author routes to the nodes.
    #[serde(rename = "externalIPs")]
    pub external_ips: SharedList<Text>,
}

/// A port of a Service.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    /// Its name, which a sole port may lack.
    pub name: Text,
    /// Its number.
    pub port: i32,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: Text,
    /// What is spoken on it.
    pub app_protocol: Option<Text>,
    /// The number or name of the pods' port.
    pub target_port: IntOrString,
    /// Its port on every node; zero if it has none.
    pub node_port: i32,
}

fn selector<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Selector>, D::Error> {
    Ok(Some(Labels::deserialize(deserializer)?).filter(|labels| !labels.is_empty()).map(Selector::from))
}

impl Kind for Service {
    type Keep = Slim;
    const PROTOBUF: Option<Schema> = Some(super::schemas::SERVICE);
    // In order of precedence.
    const ANNOTATIONS: &[&str] =
        &["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];

    fn resource() -> Resource {
        Resource::of::<core::Service>()
    }

    /// An ExternalName Service selects nothing, whatever its spec says.
    fn selector(&self) -> Option<&Selector> {
        self.spec.selector.as_ref().filter(|_| self.spec.kind != "ExternalName")
    }

    fn diagnostic_json(service: &Object<Self>) -> Option<serde_json::Value> {
        Some(super::diagnostic_json::service(service))
    }

    fn index(service: &Object<Self>, terms: &mut Terms) {
        if wants_auto_hints(service) {
            terms.add(&WITH_AUTO_HINTS, &());
        }
        if concerns_balancers(service) {
            terms.add(&BALANCED, &());
        }
    }
}

impl Service {
    /// Whether it has no address of its own.
    pub fn is_headless(&self) -> bool {
        matches!(&*self.spec.cluster_ip, "" | "None")
    }

    /// The families that it serves, the primary first.
    pub fn families(&self) -> &[IpFamily] {
        if !self.spec.ip_families.is_empty() {
            return &self.spec.ip_families;
        }
        match parse_ip(&self.spec.cluster_ip).map(IpFamily::of) {
            Some(IpFamily::IPv6) => &[IpFamily::IPv6],
            Some(_) => &[IpFamily::IPv4],
            None => &[IpFamily::IPv4, IpFamily::IPv6],
        }
    }
}

/// Whether it has or had a load balancer, or holds an address that one could be given.
pub fn concerns_balancers(service: &Object<Service>) -> bool {
    service.spec.kind == "LoadBalancer"
        || service.meta.has_finalizer(BALANCER_CLEANUP)
        || !service.spec.external_ips.is_empty()
}

/// Whether its annotation asks for endpoints to be shared among zones by their CPU.
pub fn wants_auto_hints(service: &Object<Service>) -> bool {
    let mode = Service::ANNOTATIONS.iter().find_map(|key| service.meta.annotations.get(key));
    matches!(mode, Some("Auto" | "auto"))
}
