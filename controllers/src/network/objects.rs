//! The views of EndpointSlices and Endpoints. Their parts also serve to write them.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1 as discovery;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use shoal_actors::{Kind, Name, Namespace, Resource, Shared, SharedList, Text, Uid, Whole};

use crate::patch::set_annotation;
use crate::views::address::{IpFamily, parse_ip};

pub const TRIGGER_TIME: &str = "endpoints.kubernetes.io/last-change-trigger-time";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSlice {
    pub address_type: IpFamily,
    pub ports: Ports,
    #[serde(deserialize_with = "list")]
    pub endpoints: Vec<Endpoint>,
}

impl Kind for EndpointSlice {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<discovery::EndpointSlice>()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Endpoints {
    #[serde(deserialize_with = "list")]
    pub subsets: Vec<Subset>,
}

impl Kind for Endpoints {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::Endpoints>()
    }
}

/// An entry of an EndpointSlice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    /// The controllers write one address, so any other number of them is read as an invalid one.
    #[serde(deserialize_with = "sole")]
    pub addresses: [Ip; 1],
    pub conditions: EndpointConditions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_ref: Option<ObjectReference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hints: Option<Shared<Hints>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EndpointConditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

/// Whose traffic an endpoint should get.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub for_zones: Vec<HintTarget>,
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub for_nodes: Vec<HintTarget>,
}

/// A zone or a node.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct HintTarget {
    pub name: Text,
}

/// Addresses of an Endpoints object that have the same ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subset {
    #[serde(deserialize_with = "list")]
    pub addresses: Vec<Address>,
    #[serde(deserialize_with = "list")]
    pub not_ready_addresses: Vec<Address>,
    pub ports: Ports,
}

/// An entry of a subset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Address {
    pub ip: Ip,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_ref: Option<ObjectReference>,
}

/// The object behind an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectReference {
    pub kind: Option<Text>,
    pub namespace: Option<Namespace>,
    pub name: Option<Name>,
    pub uid: Option<Uid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_version: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field_path: Option<Text>,
}

/// An IP address; `None` if the text was not one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Ip(pub Option<IpAddr>);

impl From<String> for Ip {
    fn from(text: String) -> Self {
        Self(parse_ip(&text))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: Text,
    pub port: Option<i32>,
    pub protocol: Text,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_protocol: Option<Text>,
}

/// A set of ports: the order in which they were written means nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Option<Vec<Port>>")]
pub struct Ports(SharedList<Port>);

impl From<Option<Vec<Port>>> for Ports {
    fn from(ports: Option<Vec<Port>>) -> Self {
        ports.into_iter().flatten().collect()
    }
}

impl FromIterator<Port> for Ports {
    fn from_iter<I: IntoIterator<Item = Port>>(ports: I) -> Self {
        let mut ports = Vec::from_iter(ports);
        ports.sort_unstable();
        Self(ports.into())
    }
}

impl std::ops::Deref for Ports {
    type Target = [Port];
    fn deref(&self) -> &[Port] {
        &self.0
    }
}

/// What stays the same while an entry changes. Pods on the host's network share an IP.
pub type EndpointId<'a> = (Ip, Option<&'a Uid>);

impl Endpoint {
    pub fn identity(&self) -> EndpointId<'_> {
        (self.addresses[0], self.target_ref.as_ref().and_then(|target| target.uid.as_ref()))
    }

    pub fn is_ready(&self) -> bool {
        self.conditions.ready == Some(true)
    }
}

impl Address {
    pub fn identity(&self) -> EndpointId<'_> {
        (self.ip, self.target_ref.as_ref().and_then(|target| target.uid.as_ref()))
    }
}

impl Subset {
    /// Each address and whether it is ready, the ready ones first.
    pub fn entries(&self) -> impl Iterator<Item = (&Address, bool)> {
        let ready = self.addresses.iter().map(|address| (address, true));
        ready.chain(self.not_ready_addresses.iter().map(|address| (address, false)))
    }

    pub fn add(&mut self, address: Address, ready: bool) {
        if ready { &mut self.addresses } else { &mut self.not_ready_addresses }.push(address);
    }
}

/// Sets the annotation that says when the cause of a write happened. kube-proxy measures its latency from it.
pub fn set_trigger_time(object: &mut Value, trigger_time: Option<Timestamp>) {
    set_annotation(object, TRIGGER_TIME, trigger_time.map(|time| time.to_string()).as_deref());
}

fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let mut items: Vec<T> = Option::deserialize(deserializer)?.unwrap_or_default();
    items.shrink_to_fit();
    Ok(items)
}

fn sole<'de, D: Deserializer<'de>>(deserializer: D) -> Result<[Ip; 1], D::Error> {
    let ips: Option<Vec<Ip>> = Option::deserialize(deserializer)?;
    Ok(ips.and_then(|ips| ips.try_into().ok()).unwrap_or_default())
}
