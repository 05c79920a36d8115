//! Decides, for one disk, where to attach it and where to let it go.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shoal_actors::{Absent, Event, Meta, Name, Object, Pass, Text};

use super::objects::attachment_name;
use super::survey::{Site, Sites, User, Via};
use crate::events::EventDeduplicator;
use crate::views::disk::Disk;
use crate::views::node::{CONTROLLER_ATTACHES, Node};
use crate::views::taint::OUT_OF_SERVICE;

/// How long a node that is not ready gets to unmount a disk.
const UNMOUNT_TIMEOUT: SignedDuration = SignedDuration::from_mins(6);
/// How soon to look again when a live read and the cache disagree. The cache may never show what the read found.
const RECHECK: SignedDuration = SignedDuration::from_secs(10);
const FAILED: &str = "FailedAttachVolume";

#[derive(Debug)]
pub enum Step {
    /// Asks the driver for an attachment.
    Attach { name: Name, node: Text, volume: Name, source: Value, pods: Vec<Meta> },
    /// Tells the kubelet that the disk is there.
    Report { node: Arc<Object<Node>>, volume: Name, pods: Vec<Meta> },
    /// Takes that word back, as the disk is not attached after all.
    Unreport(Arc<Object<Node>>),
    /// Lets the disk go. If it may be mounted, `forced` says why, and shows that no pod of the node needs it.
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
    pub notices: EventDeduplicator,
    pub unwanted_since: BTreeMap<Text, Timestamp>,
    /// When the next forced detach is due.
    pub due: Option<Timestamp>,
}

/// Losing this only makes a forced detach later.
pub struct Memory {
    pub said: EventDeduplicator,
    pub unwanted_since: BTreeMap<Text, Timestamp>,
}

pub fn is_out_of_service(node: &Node) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE)
}

/// Whether its kubelet leaves attaching to a controller.
pub fn is_managed(node: &Object<Node>) -> bool {
    node.meta.annotations.get(CONTROLLER_ATTACHES).is_some()
}

pub fn attach_failed(volume: &str, cause: &str) -> Event {
    Event::warning(FAILED, format!("AttachVolume.Attach failed for volume {volume:?} : {cause}"))
}

impl Site {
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
    fn holds(&self, disk: &Disk) -> bool {
        self.attachment.is_some()
            || self.foreign.is_some()
            || self.reported_by(disk).is_some()
            || self.is_remembered(disk)
    }

    fn pods(&self) -> Vec<Meta> {
        self.users.iter().map(|user| user.pod.meta.clone()).collect()
    }

    /// The pod for whose sake the disk would be attached.
    fn applicant(&self) -> Option<&User> {
        let applies = |user: &&User| !user.pod.meta.is_terminating() && !matches!(user.via, Via::Doubtful);
        self.users.iter().filter(applies).min_by_key(|user| user.pod.meta.created)
    }
}

impl User {
    fn volume_name(&self, disk: &Disk) -> Name {
        match &self.via {
            Via::Volume(volume) => volume.meta.name.clone(),
            Via::Inline(Some(volume)) => volume.name.clone(),
            _ => disk.name().into(),
        }
    }

    fn is_exclusive(&self) -> bool {
        match &self.via {
            Via::Volume(volume) => !volume.spec.medium.is_shareable(&volume.spec.access_modes),
            Via::Inline(Some(volume)) => !volume.shareable,
            _ => false,
        }
    }

    /// How a VolumeAttachment names the disk.
    fn source(&self) -> Option<Value> {
        match &self.via {
            Via::Volume(volume) => Some(json!({"persistentVolumeName": volume.meta.name})),
            Via::Inline(Some(volume)) => Some(json!({"inlineVolumeSpec": volume.spec()})),
            _ => None,
        }
    }
}

struct Planner<'a> {
    disk: &'a Disk,
    sites: &'a Sites,
    pass: &'a Pass,
    force_on_timeout: bool,
    /// The nodes that hold the disk, or that this plan gives it to.
    holders: Vec<&'a Text>,
    plan: Plan,
}

pub fn plan(disk: &Disk, sites: &Sites, force_on_timeout: bool, pass: &Pass) -> Plan {
    let holders = sites.iter().filter(|(_, site)| site.holds(disk)).map(|(name, _)| name).collect();
    let mut planner = Planner { disk, sites, pass, force_on_timeout, holders, plan: Plan::default() };
    let mut order: Vec<_> =
        sites.iter().filter(|(_, site)| site.node.iter().all(|it| is_managed(it))).collect();
    // Of the nodes that want an exclusive disk, the one with the oldest pod gets it.
    order.sort_by_key(|(_, site)| site.applicant().map(|user| user.pod.meta.created));
    for (name, site) in order {
        let step =
            if site.users.is_empty() { planner.unwanted(name, site) } else { planner.wanted(name, site) };
        planner.plan.steps.extend(step);
    }
    planner.plan
}

impl<'a> Planner<'a> {
    fn wanted(&mut self, name: &'a Text, site: &Site) -> Option<Step> {
        let (disk, node) = (self.disk, site.node.clone()?);
        let attachment = site.attachment.as_ref();
        let attached = attachment.is_some_and(|it| it.status.attached && !it.meta.is_terminating());
        if let Some(node) = site.reported_by(disk) {
            let stale = disk.csi().is_some() && !attached;
            return stale.then_some(Step::Unreport(node));
        }
        let user = site.applicant().or(site.users.first().filter(|_| attached))?;
        let volume = user.volume_name(disk);
        if let Some(attachment) = attachment {
            if let Some(error) = attachment.status.attach_error.as_ref().filter(|_| !attached) {
                self.tell(site, |_| attach_failed(&volume, &error.message));
            }
            return attached.then(|| Step::Report { node, volume, pods: site.pods() });
        }
        if user.is_exclusive() && self.holders.iter().any(|holder| *holder != name) {
            let holders = self.holders.iter().filter(|holder| **holder != name);
            let holders: Vec<_> = holders.filter_map(|holder| self.sites.get_key_value(*holder)).collect();
            self.tell(site, |pod| multi_attach(disk, &volume, pod, &holders));
            return None;
        }
        let step = match (attachment_name(disk, name), user.source()) {
            (None, _) => Step::Report { node, volume, pods: site.pods() },
            (Some(attachment), Some(source)) => {
                Step::Attach { name: attachment, node: name.clone(), volume, source, pods: site.pods() }
            }
            (Some(_), None) => {
                let cause = "no CSI driver attaches this disk; an Azure disk must be of the kind Managed";
                self.tell(site, |_| attach_failed(&volume, cause));
                return None;
            }
        };
        self.holders.push(name);
        Some(step)
    }

    fn unwanted(&mut self, name: &Text, site: &Site) -> Option<Step> {
        let reported_by = site.reported_by(self.disk);
        let attachment = site.attachment.as_ref().map(|it| it.meta.clone()).filter(|it| !it.is_terminating());
        if reported_by.is_none() && attachment.is_none() && !site.is_remembered(self.disk) {
            return None;
        }
        let remembered = self.pass.memory::<Memory>().and_then(|memory| memory.unwanted_since.get(name));
        let since = remembered.copied().unwrap_or(self.pass.now);
        self.plan.unwanted_since.insert(name.clone(), since);
        let force = if !site.may_have_mounted(self.disk) {
            None
        } else if site.is_out_of_service() {
            Some("its node is out of service")
        } else if site.is_ready() || !self.force_on_timeout {
            return None;
        } else {
            let due = since.checked_add(UNMOUNT_TIMEOUT).ok()?;
            if self.pass.now < due {
                self.wake_at(due);
                return None;
            }
            Some("its node is deleted or not ready, and has not unmounted it in six minutes")
        };
        // Where the node's status is written, the compare-and-swap is the live check of `volumesInUse`.
        let node_known = reported_by.is_some() || site.confirmed;
        let forced = force.zip(site.users_absent.clone());
        if !node_known || force.is_some() != forced.is_some() {
            self.plan.unconfirmed.push((name.clone(), force.is_some()));
            self.wake_at(self.pass.now.checked_add(RECHECK).ok()?);
            return None;
        }
        let from = match (site.node_absent.clone(), attachment) {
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

    fn wake_at(&mut self, due: Timestamp) {
        self.plan.due = Some(self.plan.due.map_or(due, |other| other.min(due)));
    }

    fn tell(&mut self, site: &Site, event: impl Fn(&Meta) -> Event) {
        let said = self.pass.memory::<Memory>().map(|memory| &memory.said);
        for User { pod, .. } in &site.users {
            self.plan.notices.add(said, &pod.meta, event(&pod.meta));
        }
    }
}

/// Says what keeps `pod` from the disk. It names no pod of another namespace.
fn multi_attach(disk: &Disk, volume: &str, pod: &Meta, holders: &[(&Text, &Site)]) -> Event {
    let others = holders.iter().flat_map(|(_, site)| &site.users).map(|user| &user.pod.meta);
    let (near, far): (Vec<_>, Vec<_>) = others.partition(|other| other.namespace == pod.namespace);
    let names = Vec::from_iter(near.iter().take(10).map(|other| other.name.as_str())).join(", ");
    let mut cause = match (near.len(), far.len()) {
        (0, 0) => "already exclusively attached to one node and can't be attached to another".to_owned(),
        (_, 0) => format!("already used by pod(s) {names}"),
        (0, far) => format!("already used by {far} pod(s) in different namespaces"),
        (_, far) => format!("already used by pod(s) {names} and {far} pod(s) in different namespaces"),
    };
    if let Some(advice) = holders.iter().find_map(|(node, site)| advice(disk, node, site)) {
        cause = format!("{cause}; {advice}");
    }
    Event::warning(FAILED, format!("Multi-Attach error for volume {volume:?} Volume is {cause}"))
}

/// What an operator can do about a node that will not let go of the disk by itself.
fn advice(disk: &Disk, node: &str, site: &Site) -> Option<String> {
    if let Some(foreign) = &site.foreign {
        return Some(format!(
            "something else attached it to node {node}: if it is not in use there, delete VolumeAttachment {foreign}"
        ));
    }
    if !site.may_have_mounted(disk) || site.is_ready() || site.is_out_of_service() {
        return None;
    }
    let (state, cure) = match (&site.node, &site.attachment) {
        (Some(_), _) => ("is not ready", format!("taint it {OUT_OF_SERVICE}")),
        (None, Some(it)) => ("was deleted", format!("delete VolumeAttachment {}", it.meta.name)),
        (None, None) => ("was deleted", "create that Node again and delete it".to_owned()),
    };
    Some(format!("node {node} {state} and may have it mounted: if it is off, {cure}"))
}
