//! Attaches each disk to the nodes whose pods use it, and detaches it once they have let go.
//!
//! The counterpart of KCM's `persistentvolume-attach-detach-controller`. The key is the disk, so one pass sees
//! every node that has it or wants it. All state is in VolumeAttachments and in the nodes' status. A disk leaves
//! a node's `volumesAttached` by compare-and-swap before its attachment is deleted: a kubelet reports a disk in
//! use before it mounts it, so one of the two writes must see the other.
//!
//! A deleted Node counts as one that is not ready, with the disks that it last had in use. Unlike KCM, it lists a
//! node's pods live before it forces a detach.

mod deleted_nodes;
pub(super) mod objects;
mod plan;
mod survey;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;
use shoal_actors::{
    Cache, Controller, Definition, Deletion, Error, Event, Failure, Namespace, Object, Pass, Patch, Reader,
    RequestError, Text, Writer,
};

use self::deleted_nodes::DeletedNodes;
use self::objects::{Attachment, Driver};
use self::plan::{Detach, Memory, Plan, Step};
use self::survey::LiveNode;
use super::LONGEST_RETRY;
use crate::Settings;
use crate::parallel::write_all;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::disk::Disk;
use crate::views::node::{AttachedVolume, Node};
use crate::views::pod::Pod;
use crate::views::volume::PersistentVolume;

/// The disks of one node compete for its status, so a lost race is soon run again.
const CONFLICT_RETRY: Duration = Duration::from_secs(1);

pub fn definition(settings: &Settings) -> Definition {
    let force_on_timeout = settings.storage.force_detach_on_timeout;
    Definition::new("persistentvolume-attach-detach-controller", move |setup| {
        setup.needs::<Attachment>(&["create", "delete"]);
        setup.needs::<Node>(&["get", "patch status"]);
        let attacher = Attacher {
            pods: setup.reads(),
            claims: setup.reads(),
            volumes: setup.reads(),
            nodes: setup.reads(),
            attachments: setup.reads(),
            drivers: setup.reads(),
            deleted_nodes: DeletedNodes::default(),
            force_on_timeout,
        };
        attacher.watch(setup);
        attacher
    })
    .account("attachdetach-controller")
    .event_source("attachdetach-controller")
}

#[derive(Clone, Default)]
struct Attacher {
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
    nodes: Cache<Node>,
    attachments: Cache<Attachment>,
    drivers: Cache<Driver>,
    deleted_nodes: DeletedNodes,
    force_on_timeout: bool,
}

/// The nodes that the disk is to be detached from, as they are now.
type LiveNodes = BTreeMap<Text, LiveNode>;

impl Controller for Attacher {
    type Facts = LiveNodes;
    type Plan = Option<(Disk, Plan)>;

    async fn observe(&self, pass: &Pass, live: &Reader) -> Result<LiveNodes, Error> {
        let mut nodes = LiveNodes::new();
        let unconfirmed = self.plan(pass, LiveNodes::new())?.map(|(_, plan)| plan.unconfirmed);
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

    fn plan(&self, pass: &Pass, live: LiveNodes) -> Result<Self::Plan, Error> {
        Ok(Disk::parse(&pass.key.name).map(|disk| {
            let plan = plan::plan(&disk, &self.survey(&disk, &live), self.force_on_timeout, pass);
            (disk, plan)
        }))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((disk, Plan { steps, notices, unwanted_since, due, .. })) = plan else { return Ok(()) };
        let said = notices.emit_repeating(writer);
        if !said.is_empty() || !unwanted_since.is_empty() {
            writer.remember(Memory { said, unwanted_since });
        }
        due.into_iter().for_each(|due| writer.requeue_at(due));
        // No limit, so that a slow write for one node does not delay the other nodes.
        let writes = steps.into_iter().map(|step| execute(&disk, step, writer));
        write_all(usize::MAX, writes).await.first_error().map_err(retry)
    }
}

fn retry(error: RequestError) -> Error {
    let longest = if error.is(Failure::Conflict) { CONFLICT_RETRY } else { LONGEST_RETRY };
    Error::from(error).retry_within(longest)
}

async fn execute(disk: &Disk, step: Step, writer: &Writer) -> Result<(), RequestError> {
    match step {
        Step::Attach { name, node, volume, source, pods } => {
            let attacher = disk.csi().map(|(driver, _)| driver);
            let spec = json!({"attacher": attacher, "nodeName": node, "source": source});
            let body = json!({"metadata": {"name": name}, "spec": spec});
            let created = writer.create::<Attachment>(&Namespace::default(), body).await;
            if let Some(error) = created.as_ref().err().filter(|error| !error.is_routine()) {
                pods.iter().for_each(|pod| writer.record(pod, plan::attach_failed(&volume, error.message())));
            }
            created?;
        }
        Step::Report { node, volume, pods } => {
            report(writer, &node, disk, true).await?;
            let message = format!("AttachVolume.Attach succeeded for volume {volume:?} ");
            pods.iter().for_each(|pod| writer.record(pod, Event::normal("SuccessfulAttachVolume", &message)));
        }
        Step::Unreport(node) => report(writer, &node, disk, false).await?,
        Step::Detach { from, forced } => {
            if let Some((why, no_user)) = forced {
                let (disk, evidence) = (disk.name(), no_user);
                tracing::warn!(?disk, why, %evidence, "detaching a volume that may still be mounted");
            }
            match from {
                Detach::Node { reported_by, attachment } => {
                    if let Some(node) = reported_by {
                        report(writer, &node, disk, false).await?;
                    }
                    if let Some(attachment) = attachment {
                        writer.delete(&attachment, Deletion::default()).await?;
                    }
                }
                Detach::DeletedNode { attachment, evidence } => {
                    tracing::info!(disk = ?disk.name(), %evidence, "detaching a volume from a deleted node");
                    // The plan may rest on the attachment being unfinished.
                    writer.delete(&attachment, Deletion::default().if_unchanged()).await?;
                }
            }
        }
    }
    Ok(())
}

/// Tells a kubelet whether it may mount the disk.
async fn report(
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
