//! Deletes an unready node whose machine is gone, and taints one whose machine is off.
//!
//! The counterpart of `cloud-node-lifecycle-controller`. Unlike it, this does not treat a machine that the provider
//! cannot find as deleted, and it waits until the node has a `Ready` condition.

use serde_json::json;
use shoal_actors::{
    Controller, ControllerDefinition, Deletion, Error, Event, Patch, Reader, ReconcileRequest, Verb, Writer,
};

use super::{CloudContext, MachineState, NodeAndMachine, NodeMachines, NodeRef, has_taint};
use crate::views::node::Node;
use crate::views::taint::{NO_SCHEDULE, Taint};

pub(super) const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";

pub(super) fn definition(cloud: CloudContext) -> ControllerDefinition {
    let definition = ControllerDefinition::new("cloud-node-lifecycle-controller", |setup| {
        setup.requires::<Node>(&[Verb::PATCH, Verb::DELETE]);
        CloudNodeLifecycle(NodeMachines::new(cloud, setup))
    });
    definition.account("node-controller")
}

struct CloudNodeLifecycle(NodeMachines);

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Delete,
    Taint,
    Untaint,
}

pub(super) fn step(node: &Node, state: Option<MachineState>) -> Option<Step> {
    let tainted = has_taint(node, SHUTDOWN);
    if node.is_ready() {
        return tainted.then_some(Step::Untaint);
    }
    match node.readiness().and(state)? {
        MachineState::Removed => Some(Step::Delete),
        MachineState::ShutDown => (!tainted).then_some(Step::Taint),
        MachineState::Running => None,
    }
}

impl Controller for CloudNodeLifecycle {
    type Facts = NodeAndMachine;
    type Plan = Option<(Step, NodeRef)>;

    async fn observe(&self, request: &ReconcileRequest, _: &Reader) -> Result<NodeAndMachine, Error> {
        self.0.look_up(request, |node| !node.is_ready() || has_taint(node, SHUTDOWN)).await
    }

    fn plan(&self, _: &ReconcileRequest, seen: NodeAndMachine) -> Result<Self::Plan, Error> {
        let seen = seen.filter(|(node, _)| !node.meta.is_terminating());
        Ok(seen.and_then(|(node, machine)| Some((step(&node, machine.map(|it| it.state))?, node))))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((step, node)) = plan else { return Ok(()) };
        let mut taints = node.spec.taints.to_vec();
        match step {
            Step::Delete => return delete(&node, writer).await,
            Step::Taint => {
                taints.push(Taint { key: SHUTDOWN.into(), effect: NO_SCHEDULE.into(), ..Taint::default() })
            }
            Step::Untaint => taints.retain(|taint| taint.key != SHUTDOWN),
        }
        writer
            .because("its taint must show whether its machine is shut down")
            .patch(&node.meta, Patch::merge(json!({"spec": {"taints": taints}})).if_unchanged())
            .await?;
        Ok(())
    }
}

async fn delete(node: &NodeRef, writer: &Writer) -> Result<(), Error> {
    // The precondition spares a node that has become ready meanwhile.
    if writer
        .because("it is not ready, and the cloud provider no longer has its machine")
        .delete(&node.meta, Deletion::default().if_unchanged())
        .await?
    {
        let name = &node.meta.name;
        let message = format!("Deleting node {name} because it does not exist in the cloud provider");
        writer.record_event(&node.meta, Event::normal("DeletingNode", message));
    }
    Ok(())
}
