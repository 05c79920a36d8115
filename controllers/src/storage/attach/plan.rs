//! Decides, for one disk, where to attach it and where to detach it.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shoal_actors::{Absent, Event, FirstSeen, Meta, Name, Object, ReconcileRequest, Text};

use super::node_states::{DiskReference, DiskUser, NodeDiskState, NodeDiskStates};
use super::objects::attachment_name;
use crate::events::EventDeduplicator;
use crate::views::disk::Disk;
use crate::views::node::{CONTROLLER_ATTACHES, Node};
use crate::views::taint::{OUT_OF_SERVICE, Taint};

/// How long a node that is not ready gets to unmount a disk.
const UNMOUNT_TIMEOUT: Duration = Duration::from_mins(6);
/// How soon to reconcile again when a live read and the cache disagree. The cache may never show what the read found.
const RECHECK: SignedDuration = SignedDuration::from_secs(10);
/// The fact that a node has a disk which none of its pods needs.
pub const UNWANTED: &str = "unwanted";
const FAILED: &str = "FailedAttachVolume";

#[derive(Debug)]
pub enum Step {
    /// Creates the VolumeAttachment.
    Attach { name: Name, node: Text, volume: Name, source: Value, pods: Vec<Meta> },
    /// Adds the disk to the node's `volumesAttached`.
    MarkAttached { node: Arc<Object<Node>>, volume: Name, pods: Vec<Meta> },
    /// Removes it from there, because it is not attached after all.
    MarkDetached(Arc<Object<Node>>),
    /// Detaches the disk. If it may still be mounted, `forced` has the reason, and the evidence that no pod on the node
    /// needs it.
    Detach { from: Detach, forced: Option<(&'static str, Absent)> },
}

#[derive(Debug)]
pub enum Detach {
    /// Takes the disk out of the node's status, and then deletes the attachment.
    Node {
        reported_by: Option<Arc<Object<Node>>>,
        attachment: Option<Meta>,
    },
    DeletedNode {
        attachment: Meta,
        evidence: Absent,
    },
}

#[derive(Debug, Default)]
pub struct Plan {
    /// At most one for each node.
    pub steps: Vec<Step>,
    /// The nodes to detach from once a live read agrees with the cache, and whether it would be by force.
    pub unconfirmed: Vec<(Text, bool)>,
    pub events: EventDeduplicator,
    /// When the next forced detach is due.
    pub due: Option<Timestamp>,
}

/// How a disk on a node is named in the table of [`UNWANTED`] disks.
pub fn subject(disk: &Disk, node: &str) -> String {
    format!("{node} {}", disk.name())
}

pub fn is_out_of_service(node: &Node) -> bool {
    node.spec.taints.iter().any(Taint::is_out_of_service)
}

/// Whether its kubelet leaves attaching to a controller.
pub fn is_managed(node: &Object<Node>) -> bool {
    node.meta.annotations.get(CONTROLLER_ATTACHES).is_some()
}

pub fn attach_failed(volume: &str, cause: &str) -> Event {
    Event::warning(FAILED, format!("AttachVolume.Attach failed for volume {volume:?} : {cause}"))
}

impl NodeDiskState {
    fn reported_by(&self, disk: &Disk) -> Option<Arc<Object<Node>>> {
        self.node.clone().filter(|node| node.status.volumes_attached.iter().any(|it| it.name == disk.name()))
    }

    fn may_have_mounted(&self, disk: &Disk) -> bool {
        if let Some(node) = &self.node {
            return node.status.volumes_in_use.iter().any(|it| it == disk.name());
        }
        let known = self.last_seen.as_ref().and_then(|last| last.had_mounted(disk));
        known.unwrap_or_else(|| self.attachment.iter().any(|it| it.status.attached))
    }

    fn is_ready(&self) -> bool {
        self.node.iter().any(|node| node.is_ready())
    }

    fn is_out_of_service(&self) -> bool {
        self.node.iter().any(|node| is_out_of_service(node))
            || self.last_seen.iter().any(|last| last.out_of_service)
    }

    /// Whether only this replica's memory has the disk here. An iSCSI or Fibre Channel device has no attachment,
    /// so its one record is deleted with the Node.
    fn is_remembered(&self, disk: &Disk) -> bool {
        self.node.is_none() && disk.csi().is_none() && self.may_have_mounted(disk)
    }

    /// Whether the disk may be on this node. An attachment counts from its creation until it is gone.
    pub fn holds(&self, disk: &Disk) -> bool {
        self.attachment.is_some()
            || self.foreign.is_some()
            || self.reported_by(disk).is_some()
            || self.is_remembered(disk)
    }

    fn pods(&self) -> Vec<Meta> {
        self.users.iter().map(|user| user.pod.meta.clone()).collect()
    }

    /// The oldest pod here that the disk may be attached for.
    fn oldest_requesting_pod(&self) -> Option<&DiskUser> {
        let applies = |user: &&DiskUser| {
            !user.pod.meta.is_terminating() && !matches!(user.reference, DiskReference::IncompleteBinding)
        };
        self.users.iter().filter(applies).min_by_key(|user| user.pod.meta.created)
    }
}

impl DiskUser {
    fn volume_name(&self, disk: &Disk) -> Name {
        match &self.reference {
            DiskReference::Volume(volume) => volume.meta.name.clone(),
            DiskReference::Inline(Some(volume)) => volume.name.clone(),
            _ => disk.name().into(),
        }
    }

    fn is_exclusive(&self) -> bool {
        match &self.reference {
            DiskReference::Volume(volume) => !volume.spec.source.is_shareable(&volume.spec.access_modes),
            DiskReference::Inline(Some(volume)) => !volume.shareable,
            _ => false,
        }
    }

    /// How a VolumeAttachment names the disk.
    fn source(&self) -> Option<Value> {
        match &self.reference {
            DiskReference::Volume(volume) => Some(json!({"persistentVolumeName": volume.meta.name})),
            DiskReference::Inline(Some(volume)) => Some(json!({"inlineVolumeSpec": volume.spec()})),
            _ => None,
        }
    }
}

struct Planner<'a> {
    disk: &'a Disk,
    states: &'a NodeDiskStates,
    request: &'a ReconcileRequest,
    unwanted: &'a FirstSeen,
    force_on_timeout: bool,
    /// The nodes that hold the disk, or that this plan gives it to.
    holders: Vec<&'a Text>,
    plan: Plan,
}

pub fn plan(
    disk: &Disk,
    states: &NodeDiskStates,
    unwanted: &FirstSeen,
    force_on_timeout: bool,
    request: &ReconcileRequest,
) -> Plan {
    let holders = states.iter().filter(|(_, state)| state.holds(disk)).map(|(name, _)| name).collect();
    let mut planner =
        Planner { disk, states, request, unwanted, force_on_timeout, holders, plan: Plan::default() };
    let mut order: Vec<_> =
        states.iter().filter(|(_, state)| state.node.iter().all(|it| is_managed(it))).collect();
    // Of the nodes that want an exclusive disk, the one with the oldest pod gets it.
    order.sort_by_key(|(_, state)| state.oldest_requesting_pod().map(|user| user.pod.meta.created));
    for (name, state) in order {
        let step =
            if state.users.is_empty() { planner.unwanted(name, state) } else { planner.wanted(name, state) };
        planner.plan.steps.extend(step);
    }
    planner.plan
}

impl<'a> Planner<'a> {
    fn wanted(&mut self, name: &'a Text, state: &NodeDiskState) -> Option<Step> {
        let (disk, node) = (self.disk, state.node.clone()?);
        let attachment = state.attachment.as_ref();
        let attached = attachment.is_some_and(|it| it.status.attached && !it.meta.is_terminating());
        if let Some(node) = state.reported_by(disk) {
            let stale = disk.csi().is_some() && !attached;
            return stale.then_some(Step::MarkDetached(node));
        }
        let user = state.oldest_requesting_pod().or(state.users.first().filter(|_| attached))?;
        let volume = user.volume_name(disk);
        if let Some(attachment) = attachment {
            if let Some(error) = attachment.status.attach_error.as_ref().filter(|_| !attached) {
                self.add_pod_events(state, |_| attach_failed(&volume, &error.message));
            }
            return attached.then(|| Step::MarkAttached { node, volume, pods: state.pods() });
        }
        if user.is_exclusive() && self.holders.iter().any(|holder| *holder != name) {
            let holders = self.holders.iter().filter(|holder| **holder != name);
            let holders: Vec<_> = holders.filter_map(|holder| self.states.get_key_value(*holder)).collect();
            self.add_pod_events(state, |pod| multi_attach(disk, &volume, pod, &holders));
            return None;
        }
        let step = match (attachment_name(disk, name), user.source()) {
            (None, _) => Step::MarkAttached { node, volume, pods: state.pods() },
            (Some(attachment), Some(source)) => {
                Step::Attach { name: attachment, node: name.clone(), volume, source, pods: state.pods() }
            }
            (Some(_), None) => {
                let cause = "no CSI driver attaches this disk; an Azure disk must be of the kind Managed";
                self.add_pod_events(state, |_| attach_failed(&volume, cause));
                return None;
            }
        };
        self.holders.push(name);
        Some(step)
    }

    fn unwanted(&mut self, name: &Text, state: &NodeDiskState) -> Option<Step> {
        let reported_by = state.reported_by(self.disk);
        let attachment =
            state.attachment.as_ref().map(|it| it.meta.clone()).filter(|it| !it.is_terminating());
        if reported_by.is_none() && attachment.is_none() && !state.is_remembered(self.disk) {
            return None;
        }
        let force = if !state.may_have_mounted(self.disk) {
            None
        } else if state.is_out_of_service() {
            Some("its node is out of service")
        } else if state.is_ready() || !self.force_on_timeout {
            return None;
        } else {
            let left =
                self.unwanted.left(&subject(self.disk, name), UNWANTED, UNMOUNT_TIMEOUT, UNMOUNT_TIMEOUT);
            if !left.is_zero() {
                self.requeue_at(self.request.now.checked_add(left).ok()?);
                return None;
            }
            Some("its node is deleted or not ready, and has not unmounted it in six minutes")
        };
        // If the node's status is patched, that compare-and-swap is the live check of `volumesInUse`. Otherwise the
        // node must have been read live.
        let node_known = reported_by.is_some() || state.confirmed;
        let forced = force.zip(state.users_absent.clone());
        if !node_known || force.is_some() != forced.is_some() {
            self.plan.unconfirmed.push((name.clone(), force.is_some()));
            self.requeue_at(self.request.now.checked_add(RECHECK).ok()?);
            return None;
        }
        let from = match (state.node_absent.clone(), attachment) {
            (None, attachment) => Detach::Node { reported_by, attachment },
            (Some(evidence), Some(attachment)) => Detach::DeletedNode { attachment, evidence },
            // There is nothing to write, and the disk is free for the next node.
            (Some(_), None) => {
                self.holders.retain(|holder| *holder != name);
                return None;
            }
        };
        Some(Step::Detach { from, forced })
    }

    fn requeue_at(&mut self, due: Timestamp) {
        self.plan.due = Some(self.plan.due.map_or(due, |other| other.min(due)));
    }

    fn add_pod_events(&mut self, state: &NodeDiskState, event: impl Fn(&Meta) -> Event) {
        let previous_events = self.request.memory();
        for DiskUser { pod, .. } in &state.users {
            self.plan.events.add(previous_events, &pod.meta, event(&pod.meta));
        }
    }
}

/// The Event that says what keeps `pod` from the disk. It names no pod of another namespace.
fn multi_attach(disk: &Disk, volume: &str, pod: &Meta, holders: &[(&Text, &NodeDiskState)]) -> Event {
    let others = holders.iter().flat_map(|(_, state)| &state.users).map(|user| &user.pod.meta);
    let (near, far): (Vec<_>, Vec<_>) = others.partition(|other| other.namespace == pod.namespace);
    let names = Vec::from_iter(near.iter().take(10).map(|other| other.name.as_str())).join(", ");
    let mut cause = match (near.len(), far.len()) {
        (0, 0) => "already exclusively attached to one node and can't be attached to another".to_owned(),
        (_, 0) => format!("already used by pod(s) {names}"),
        (0, far) => format!("already used by {far} pod(s) in different namespaces"),
        (_, far) => format!("already used by pod(s) {names} and {far} pod(s) in different namespaces"),
    };
    if let Some(advice) = holders.iter().find_map(|(node, state)| advice(disk, node, state)) {
        cause = format!("{cause}; {advice}");
    }
    Event::warning(FAILED, format!("Multi-Attach error for volume {volume:?} Volume is {cause}"))
}

/// What an operator can do about a node that will not release the disk by itself.
fn advice(disk: &Disk, node: &str, state: &NodeDiskState) -> Option<String> {
    if let Some(foreign) = &state.foreign {
        return Some(format!(
            "something else attached it to node {node}: if it is not in use there, delete VolumeAttachment {foreign}"
        ));
    }
    if !state.may_have_mounted(disk) || state.is_ready() || state.is_out_of_service() {
        return None;
    }
    let (problem, remedy) = match (&state.node, &state.attachment) {
        (Some(_), _) => ("is not ready", format!("taint it {OUT_OF_SERVICE}")),
        (None, Some(it)) => ("was deleted", format!("delete VolumeAttachment {}", it.meta.name)),
        (None, None) => ("was deleted", "create that Node again and delete it".to_owned()),
    };
    Some(format!("node {node} {problem} and may have it mounted: if it is off, {remedy}"))
}
