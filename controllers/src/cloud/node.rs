//! Initialises each new node from its machine, and keeps its addresses current.
//!
//! The counterpart of cloud-controller-manager's `cloud-node-controller`. Unlike it, it writes the addresses before it
//! removes the taint, says by an Event why a node waits, and leaves alone the addresses of a node that has no provider
//! ID, as its kubelet sets those.

use serde_json::{Value, json};
use shoal_actors::{
    Controller, ControllerDefinition, Error, Event, Object, Patch, Reader, ReconcileRequest, Verb, Writer,
};

use super::{Address, CloudContext, Machine, MachineState, NodeAndMachine, NodeMachines, NodeRef, has_taint};
use crate::events::EventDeduplicator;
use crate::views::address::parse_ip;
use crate::views::node::{Node, NodeAddress, PROVIDED_IPS};

/// The taint with which a kubelet registers under `--cloud-provider=external`.
pub(super) const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub(super) fn definition(cloud: CloudContext) -> ControllerDefinition {
    let definition = ControllerDefinition::new("cloud-node-controller", |setup| {
        setup.requires::<Node>(&[Verb::PATCH, Verb::PATCH_STATUS]);
        CloudNodes(NodeMachines::new(cloud, setup))
    });
    definition.account("node-controller")
}

struct CloudNodes(NodeMachines);

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    SetAddresses(Vec<NodeAddress>),
    Initialize(Value),
    Wait(String),
}

pub(super) fn step(node: &Object<Node>, machine: Option<&Machine>) -> Option<Step> {
    let is_new = has_taint(node, UNINITIALIZED);
    let Some(machine) = machine.filter(|machine| machine.state != MachineState::Removed) else {
        let why = "the cloud provider has no machine with this node's name and provider ID";
        return is_new.then(|| Step::Wait(why.into()));
    };
    match addresses(node, machine) {
        Err(why) => Some(Step::Wait(why)),
        Ok(wanted) if *wanted != *node.status.addresses => Some(Step::SetAddresses(wanted)),
        Ok(_) => is_new.then(|| Step::Initialize(initialization(node, machine))),
    }
}

fn addresses(node: &Object<Node>, machine: &Machine) -> Result<Vec<NodeAddress>, String> {
    if machine.addresses.is_empty() {
        return Ok(node.status.addresses.to_vec());
    }
    let mut chosen = Vec::new();
    let provided = node.meta.annotations.get(PROVIDED_IPS).unwrap_or_default();
    for ip in provided.split(',').filter_map(|ip| parse_ip(ip.trim())).filter(|ip| !ip.is_unspecified()) {
        let before = chosen.len();
        chosen.extend(machine.addresses.iter().filter(|it| it.ip() == Some(ip)).map(entry));
        if chosen.len() == before {
            return Err(format!("the kubelet's --node-ip {ip} is not among the machine's addresses"));
        }
    }
    // Each source supplies only the types that those before it lack.
    let host_names = node.status.addresses.iter().filter(|it| it.kind == "Hostname").cloned().collect();
    for mut source in [Vec::from_iter(machine.addresses.iter().map(entry)), host_names] {
        source.retain(|address| chosen.iter().all(|it| it.kind != address.kind));
        chosen.extend(source);
    }
    Ok(chosen)
}

fn entry(address: &Address) -> NodeAddress {
    let (kind, address) = match address {
        Address::InternalIp(ip) => ("InternalIP", ip.to_string()),
        Address::ExternalIp(ip) => ("ExternalIP", ip.to_string()),
        Address::Hostname(name) => ("Hostname", name.clone()),
        Address::InternalDns(name) => ("InternalDNS", name.clone()),
        Address::ExternalDns(name) => ("ExternalDNS", name.clone()),
    };
    NodeAddress { kind: kind.into(), address: address.into() }
}

fn initialization(node: &Node, machine: &Machine) -> Value {
    let taints: Vec<_> = node.spec.taints.iter().filter(|taint| taint.key != UNINITIALIZED).collect();
    let mut patch = json!({"spec": {"taints": taints}});
    if node.spec.provider_id.is_empty() {
        patch["spec"]["providerID"] = machine.provider_id.as_str().into();
    }
    let labels = [
        (&machine.zone, ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"]),
        (&machine.region, ["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"]),
        (&machine.instance_type, ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"]),
    ];
    for (value, keys) in labels.into_iter().filter(|(value, _)| value.is_some()) {
        keys.into_iter().for_each(|key| patch["metadata"]["labels"][key] = json!(value));
    }
    patch
}

impl Controller for CloudNodes {
    type Facts = NodeAndMachine;
    /// The step, and the Events of the previous reconcile.
    type Plan = Option<(NodeRef, Step, Option<EventDeduplicator>)>;

    async fn observe(&self, request: &ReconcileRequest, _: &Reader) -> Result<NodeAndMachine, Error> {
        self.0
            .look_up(request, |node| has_taint(node, UNINITIALIZED) || !node.spec.provider_id.is_empty())
            .await
    }

    fn plan(&self, request: &ReconcileRequest, seen: NodeAndMachine) -> Result<Self::Plan, Error> {
        let Some((node, machine)) = seen else { return Ok(None) };
        Ok(step(&node, machine.as_ref()).map(|step| (node, step, request.memory().cloned())))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((node, step, previous_events)) = plan else { return Ok(()) };
        match step {
            Step::SetAddresses(addresses) => {
                let patch = Patch::merge(json!({"status": {"addresses": addresses}}));
                writer.patch(&node.meta, patch.of_status().if_unchanged()).await?;
            }
            Step::Initialize(patch) => {
                writer
                    .because("it waited for what the cloud provider knows of its machine")
                    .patch(&node.meta, Patch::merge(patch).if_unchanged())
                    .await?;
                writer.record_event(&node.meta, Event::normal("Synced", "Node synced successfully"));
            }
            Step::Wait(why) => {
                let mut events = EventDeduplicator::default();
                events.add(
                    previous_events.as_ref(),
                    &node.meta,
                    Event::warning("SyncFailed", format!("Cannot sync node: {why}")),
                );
                events.emit(writer).remember(writer);
            }
        }
        Ok(())
    }
}
