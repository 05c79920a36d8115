//! What the cloud controllers ask of a provider.

use std::fmt::Debug;
use std::net::IpAddr;
use std::pin::Pin;

use ipnet::IpNet;
use shoal_actors::Error;

/// The result of a call to a provider. An error changes nothing in the cluster, and the call is retried.
pub type ProviderFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send + 'a>>;

/// The source of facts about the machines and addresses of a cluster.
///
/// Each question is repeated for every node at each [monitor period](crate::NodeSettings::monitor_period), so
/// a provider with a remote API should cache. Methods that are added later will have defaults.
pub trait CloudProvider: Debug + Send + Sync + 'static {
    /// The machine behind the Node of that name, which has that `spec.providerID` if it has one.
    ///
    /// `None` means that the provider does not know it, and the Node is left alone. A machine that is known
    /// to be gone is [`MachineState::Removed`].
    fn machine<'a>(
        &'a self,
        node: &'a str,
        provider_id: Option<&'a str>,
    ) -> ProviderFuture<'a, Option<Machine>>;

    /// The addresses that load balancers may be given. shoal keeps track of which are in use.
    fn address_pools(&self) -> ProviderFuture<'_, Vec<IpNet>> {
        Box::pin(async { Ok(Vec::new()) })
    }
}

/// The machine behind a Node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Machine {
    /// Its `spec.providerID`.
    pub provider_id: String,
    /// Whether it runs.
    pub state: MachineState,
    /// Its zone.
    pub zone: Option<String>,
    /// Its region.
    pub region: Option<String>,
    /// Its model or size.
    pub instance_type: Option<String>,
    /// Its addresses, the preferred first. With none, the Node keeps those that it has.
    pub addresses: Vec<Address>,
}

impl Machine {
    /// A running machine of which nothing else is known.
    pub fn new(provider_id: impl Into<String>) -> Self {
        Self {
            provider_id: provider_id.into(),
            state: MachineState::Running,
            zone: None,
            region: None,
            instance_type: None,
            addresses: Vec::new(),
        }
    }
}

/// Whether a machine runs. It matters only while its Node is not ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MachineState {
    /// It should be running.
    Running,
    /// It is off, and may come back. Its Node is tainted.
    ShutDown,
    /// It is gone for good. Its Node is deleted.
    Removed,
}

/// An address of a machine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// One that the other nodes reach. The first of each family is the next hop to the node's pods.
    InternalIp(IpAddr),
    /// One that is reached from outside the cluster.
    ExternalIp(IpAddr),
    /// The host's name.
    Hostname(String),
    /// A name that resolves inside the cluster.
    InternalDns(String),
    /// A name that resolves outside it.
    ExternalDns(String),
}

impl Address {
    pub(super) fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::InternalIp(ip) | Self::ExternalIp(ip) => Some(*ip),
            _ => None,
        }
    }
}
