//! The controllers that tie a cluster to its machines, over a [`CloudProvider`].

mod balancer;
mod lifecycle;
mod node;
mod provider;
mod route;
mod static_provider;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use shoal_actors::{Cache, ControllerDefinition, Error, Object, ReconcileRequest, Setup};

pub use self::provider::{Address, CloudProvider, Machine, MachineState, ProviderFuture};
pub use self::static_provider::{StaticFileError, StaticProvider};
use crate::Settings;
pub use crate::views::node::NEXT_HOPS;
use crate::views::node::Node;

type NodeRef = Arc<Object<Node>>;

/// Which cloud controllers run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CloudSettings {
    /// Without one, none does.
    pub provider: Option<Arc<dyn CloudProvider>>,
    /// Whether the route controller is among them.
    pub routes: bool,
}

pub fn definitions(settings: &Settings) -> Vec<ControllerDefinition> {
    let Some(provider) = settings.cloud.provider.clone() else { return Vec::new() };
    let cloud = CloudContext { provider, period: settings.nodes.monitor_period };
    let mut all = vec![
        node::definition(cloud.clone()),
        lifecycle::definition(cloud.clone()),
        balancer::definition(cloud.clone()),
    ];
    all.extend(settings.cloud.routes.then(|| route::definition(cloud)));
    all
}

#[derive(Clone)]
struct CloudContext {
    provider: Arc<dyn CloudProvider>,
    /// How often it is asked again, as no watch shows its changes.
    period: Duration,
}

/// The node cache, and the provider that knows each node's machine.
struct NodeMachines {
    provider: Arc<dyn CloudProvider>,
    nodes: Cache<Node>,
}

/// A node, and the provider's answer for exactly that version of it.
type NodeAndMachine = Option<(NodeRef, Option<Machine>)>;

impl NodeMachines {
    fn new(cloud: CloudContext, setup: &mut Setup) -> Self {
        setup.resync(cloud.period);
        Self { provider: cloud.provider, nodes: setup.reconciles() }
    }

    /// Asks the provider about the node that is being reconciled, if that exists and `matters`.
    async fn look_up(
        &self,
        request: &ReconcileRequest,
        matters: impl Fn(&Node) -> bool,
    ) -> Result<NodeAndMachine, Error> {
        let Some(node) = self.nodes.at(&request.key).filter(|node| matters(node)) else { return Ok(None) };
        let id = Some(node.spec.provider_id.as_str()).filter(|id| !id.is_empty());
        let machine = self.provider.machine(&node.meta.name, id).await?;
        Ok(Some((node, machine)))
    }
}

fn has_taint(node: &Node, key: &str) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == key)
}
