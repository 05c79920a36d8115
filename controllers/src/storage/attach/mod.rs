//! Attaches each disk to the nodes whose pods use it, and detaches it once they have unmounted it.
//!
//! The counterpart of KCM's `persistentvolume-attach-detach-controller`. The key is the disk, so one reconcile sees
//! every node that has it or wants it. All state is in VolumeAttachments and in the nodes' status. A disk is removed
//! from a node's `volumesAttached` by compare-and-swap before its attachment is deleted. A kubelet reports a disk in
//! use before it mounts it, so one of the two writes must see the other.
//!
//! A deleted Node counts as one that is not ready, with the disks that it last had in use. Unlike KCM, it lists a
//! node's pods live before it forces a detach.

mod deleted_nodes;
mod node_states;
pub(super) mod objects;
mod plan;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Event, Failure, FirstSeen, Namespace, Object,
    Patch, Reader, ReconcileRequest, RequestError, Text, Verb, Writer,
};

use self::deleted_nodes::DeletedNodes;
use self::node_states::LiveNode;
use self::objects::{CsiDriver, VolumeAttachment};
use self::plan::{Detach, Plan, Step};
use super::MAX_RETRY_DELAY;
use crate::Settings;
use crate::parallel::write_all;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::disk::Disk;
use crate::views::node::{AttachedVolume, Node};
use crate::views::pod::Pod;
use crate::views::volume::PersistentVolume;

/// All disks of a node write its status, so conflicts are common and are retried soon.
const CONFLICT_RETRY: Duration = Duration::from_secs(1);

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let force_on_timeout = settings.storage.force_detach_on_timeout;
    ControllerDefinition::new("persistentvolume-attach-detach-controller", move |setup| {
        setup.requires::<VolumeAttachment>(&[Verb::CREATE, Verb::DELETE]);
        setup.requires::<Node>(&[Verb::GET, Verb::PATCH_STATUS]);
        let attacher = AttachDetach {
            pods: setup.reads(),
            claims: setup.reads(),
            volumes: setup.reads(),
            nodes: setup.reads(),
            attachments: setup.reads(),
            drivers: setup.reads(),
            deleted_nodes: DeletedNodes::default(),
            unwanted: setup.first_seen::<Pod>("unwanted"),
            force_on_timeout,
        };
        attacher.watch(setup);
        attacher
    })
    .account("attachdetach-controller")
    .event_source("attachdetach-controller")
}

#[derive(Clone, Default)]
struct AttachDetach {
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
    nodes: Cache<Node>,
    attachments: Cache<VolumeAttachment>,
    drivers: Cache<CsiDriver>,
    deleted_nodes: DeletedNodes,
    /// Since when each node has had a disk without needing it. Every replica notes this.
    unwanted: FirstSeen,
    force_on_timeout: bool,
}

/// The nodes that the disk is to be detached from, as they are now.
type LiveNodes = BTreeMap<Text, LiveNode>;

impl Controller for AttachDetach {
    type Facts = LiveNodes;
    type Plan = Option<(Disk, Plan)>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<LiveNodes, Error> {
        let mut nodes = LiveNodes::new();
        let unconfirmed = self.plan(request, LiveNodes::new())?.map(|(_, plan)| plan.unconfirmed);
        let everywhere = Namespace::default();
        for (name, forced) in unconfirmed.unwrap_or_default() {
            let node = live.lookup(&everywhere, &name.as_str().into(), None).await.map_err(retry)?;
            let mut pods = None;
            if forced {
                let on_node = format!("spec.nodeName={name}");
                pods = Some(live.list_now(&self.pods, &everywhere, &on_node).await.map_err(retry)?);
            }
            nodes.insert(name, LiveNode { node, pods });
        }
        Ok(nodes)
    }

    fn plan(&self, request: &ReconcileRequest, live: LiveNodes) -> Result<Self::Plan, Error> {
        Ok(Disk::parse(&request.key.name).map(|disk| {
            let plan = plan::plan(
                &disk,
                &self.node_states(&disk, &live),
                &self.unwanted,
                self.force_on_timeout,
                request,
            );
            (disk, plan)
        }))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((disk, Plan { steps, events, due, .. })) = plan else { return Ok(()) };
        events.emit_repeating(writer).remember(writer);
        due.into_iter().for_each(|due| writer.requeue_at(due));
        // No limit, so that a slow write for one node does not delay the other nodes.
        let writes = steps.into_iter().map(|step| execute(&disk, step, writer));
        write_all(usize::MAX, writes).await.first_error().map_err(retry)
    }
}

fn retry(error: RequestError) -> Error {
    let longest = if error.is(Failure::Conflict) { CONFLICT_RETRY } else { MAX_RETRY_DELAY };
    Error::from(error).retry_within(longest)
}

async fn execute(disk: &Disk, step: Step, writer: &Writer) -> Result<(), RequestError> {
    match step {
        Step::Attach { name, node, volume, source, pods } => {
            let attacher = disk.csi().map(|(driver, _)| driver);
            let spec = json!({"attacher": attacher, "nodeName": node, "source": source});
            let body = json!({"metadata": {"name": name}, "spec": spec});
            let created = writer
                .because(format!("a pod on Node {node} needs the volume {volume}"))
                .create::<VolumeAttachment>(&Namespace::default(), body)
                .await;
            if let Some(error) = created.as_ref().err().filter(|error| !error.is_routine()) {
                pods.iter()
                    .for_each(|pod| writer.record_event(pod, plan::attach_failed(&volume, error.message())));
            }
            created?;
        }
        Step::MarkAttached { node, volume, pods } => {
            set_attached(writer, &node, disk, true).await?;
            let message = format!("AttachVolume.Attach succeeded for volume {volume:?} ");
            pods.iter()
                .for_each(|pod| writer.record_event(pod, Event::normal("SuccessfulAttachVolume", &message)));
        }
        Step::MarkDetached(node) => set_attached(writer, &node, disk, false).await?,
        Step::Detach { from, forced } => {
            let name = disk.name();
            let mut reason = match &from {
                Detach::Node { .. } => format!("no pod on its node needs the volume {name}"),
                Detach::DeletedNode { evidence, .. } => {
                    format!("the node that had the volume {name} is gone: {evidence}")
                }
            };
            if let Some((why, evidence)) = forced {
                writer.report(
                    || tracing::warn!(disk = ?name, why, "detaching a volume that may still be mounted"),
                );
                reason += &format!("; it may still be mounted, but {why}, and {evidence}");
            }
            let writer = &writer.because(reason);
            match from {
                Detach::Node { reported_by, attachment } => {
                    if let Some(node) = reported_by {
                        set_attached(writer, &node, disk, false).await?;
                    }
                    if let Some(attachment) = attachment {
                        writer.delete(&attachment, Deletion::default()).await?;
                    }
                }
                Detach::DeletedNode { attachment, .. } => {
                    // The plan may depend on the attachment not being attached yet, so it must not have changed.
                    writer.delete(&attachment, Deletion::default().if_unchanged()).await?;
                }
            }
        }
    }
    Ok(())
}

/// Adds the disk to the node's `volumesAttached` or removes it, which tells the kubelet whether it may mount it.
async fn set_attached(
    writer: &Writer,
    node: &Object<Node>,
    disk: &Disk,
    attached: bool,
) -> Result<(), RequestError> {
    let mut list = node.status.volumes_attached.to_vec();
    list.retain(|it| it.name != disk.name());
    list.extend(attached.then(|| AttachedVolume { name: disk.name().into(), device_path: Text::default() }));
    let patch = Patch::merge(json!({"status": {"volumesAttached": (!list.is_empty()).then_some(list)}}));
    writer.patch(&node.meta, patch.of_status().if_unchanged()).await.map(drop)
}
