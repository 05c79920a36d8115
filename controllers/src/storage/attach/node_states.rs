//! Collects, for each node, whether it has a disk and which of its pods need it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use shoal_actors::{Absent, LiveList, Lookup, Name, Namespace, Object, Text};

use super::deleted_nodes::LastNodeStatus;
use super::objects::{OF_VOLUME, VolumeAttachment, attachment_name};
use super::{AttachDetach, LiveNodes};
use crate::storage::{Claim, Volume, named};
use crate::views::claim::ON_VOLUME;
use crate::views::disk::{BY_DISK, Disk};
use crate::views::inline_volume::InlineVolume;
use crate::views::node::Node;
use crate::views::pod::{ON_NODE, Pod};
use crate::views::pod_claims::{self, USING_CLAIM, needs_volumes};

/// A node as a live read found it.
pub struct LiveNode {
    pub node: Lookup<Arc<Object<Node>>>,
    /// Its pods, if a detach is to be forced.
    pub pods: Option<LiveList<Pod>>,
}

/// The state of one disk on one node.
#[derive(Default)]
pub struct NodeDiskState {
    /// `None` if it does not seem to exist.
    pub node: Option<Arc<Object<Node>>>,
    /// Whether `node` comes from a live read.
    pub confirmed: bool,
    /// Set if that read found none.
    pub node_absent: Option<Absent>,
    /// What it showed before its deletion, if this replica saw that.
    pub last_seen: Option<LastNodeStatus>,
    pub attachment: Option<Arc<Object<VolumeAttachment>>>,
    /// An attachment that the volume has here under a name that is not ours.
    pub foreign: Option<Name>,
    /// The pods that need the disk.
    pub users: Vec<DiskUser>,
    /// Set if a live list of the node's pods has no such pod either.
    pub users_absent: Option<Absent>,
}

pub struct DiskUser {
    pub pod: Arc<Object<Pod>>,
    pub reference: DiskReference,
}

/// How a pod refers to a disk.
pub enum DiskReference {
    /// A claim that is bound to this volume, both ways.
    Volume(Volume),
    /// A volume in the pod's own spec.
    Inline(Option<Arc<InlineVolume>>),
    /// A claim whose binding is incomplete. That keeps an existing attachment, but creates none.
    IncompleteBinding,
}

pub type NodeDiskStates = BTreeMap<Text, NodeDiskState>;

impl AttachDetach {
    pub(super) fn node_states(&self, disk: &Disk, live: &LiveNodes) -> NodeDiskStates {
        let mut states = NodeDiskStates::new();
        let volumes = self.volumes.find(&BY_DISK, disk.name());
        let mut attachments = self.attachments.find(&BY_DISK, disk.name());
        attachments.extend(volumes.iter().flat_map(|it| self.attachments.find(&OF_VOLUME, &it.meta.name)));
        for node in self.nodes.find(&BY_DISK, disk.name()) {
            states.entry(node.meta.name.as_str().into()).or_default();
            // This finds an attachment even when its PersistentVolume is gone.
            attachments.extend(self.attachment(disk, &node.meta.name));
        }
        let mut volume_names: BTreeSet<Name> = volumes.iter().map(|it| it.meta.name.clone()).collect();
        for attachment in attachments {
            let node = &attachment.spec.node_name;
            let state = states.entry(node.clone()).or_default();
            if attachment_name(disk, node).as_ref() == Some(&attachment.meta.name) {
                volume_names.extend(attachment.spec.source.persistent_volume_name.clone());
            } else {
                state.foreign = Some(attachment.meta.name.clone());
            }
        }
        if disk.csi().is_none() {
            for node in self.deleted_nodes.that_mounted(disk) {
                states.entry(node.as_str().into()).or_default();
            }
        }
        let attachable = self.is_attachable(disk);
        let claims = self.claims_on(&volumes, &volume_names);
        let reference =
            |pod: &Object<Pod>| claims.reference(disk, pod).filter(|_| attachable && needs_volumes(pod));
        let claim_users = claims.names().flat_map(|claim| self.pods.find(&USING_CLAIM, &claim));
        let mut seen = HashSet::new();
        for pod in self.pods.find(&BY_DISK, disk.name()).into_iter().chain(claim_users) {
            if let (Some(node), Some(reference)) = (pod.spec.node_name.clone(), reference(&pod))
                && seen.insert((pod.meta.namespace.clone(), pod.meta.name.clone()))
            {
                states.entry(node).or_default().users.push(DiskUser { pod, reference });
            }
        }
        for (name, state) in &mut states {
            state.node = named(&self.nodes, name);
            if let Some(LiveNode { node, pods }) = live.get(name) {
                (state.confirmed, state.node) = (true, node.found().cloned());
                state.node_absent = node.clone().absent();
                state.users_absent = pods.as_ref().and_then(|pods| pods.none(|pod| reference(pod).is_some()));
            }
            state.last_seen = state.node.is_none().then(|| self.deleted_nodes.get(name)).flatten();
            state.attachment = self.attachment(disk, name);
        }
        states
    }

    /// Whether a node has the disk and no pod that needs it. Every replica asks this at each change, so it reads only
    /// that node's pods, of the thousands that may share the disk.
    pub(super) fn is_unwanted_on(&self, disk: &Disk, name: &str) -> bool {
        let node = named(&self.nodes, name);
        let last_seen = node.is_none().then(|| self.deleted_nodes.get(name)).flatten();
        let state =
            NodeDiskState { node, last_seen, attachment: self.attachment(disk, name), ..Default::default() };
        if !state.holds(disk) {
            return false;
        }
        let volumes = self.volumes.find(&BY_DISK, disk.name());
        let attached = state.attachment.and_then(|it| it.spec.source.persistent_volume_name.clone());
        let volume_names = volumes.iter().map(|it| it.meta.name.clone()).chain(attached).collect();
        let claims = self.claims_on(&volumes, &volume_names);
        let needs = |pod: &Arc<Object<Pod>>| needs_volumes(pod) && claims.reference(disk, pod).is_some();
        !(self.is_attachable(disk) && self.pods.find(&ON_NODE, name).iter().any(needs))
    }

    fn is_attachable(&self, disk: &Disk) -> bool {
        let driver = disk.csi().and_then(|(driver, _)| named(&self.drivers, driver));
        driver.is_none_or(|driver| driver.spec.attach_required != Some(false))
    }

    fn attachment(&self, disk: &Disk, node: &str) -> Option<Arc<Object<VolumeAttachment>>> {
        named(&self.attachments, &attachment_name(disk, node)?)
    }

    fn claims_on(&self, volumes: &[Volume], volume_names: &BTreeSet<Name>) -> DiskClaims {
        let mut claims = DiskClaims::default();
        for name in volume_names {
            for claim in self.claims.find(&ON_VOLUME, name) {
                let volume = volumes.iter().find(|it| it.meta.name == *name && it.is_bound_to(&claim.meta));
                let volume = volume.filter(|_| claim.status.phase.may_be_bound()).cloned();
                claims.cached.push((claim, volume));
            }
        }
        for claim in volumes.iter().flat_map(|volume| &volume.spec.claim_ref) {
            if self.claims.get(&claim.namespace, &claim.name).is_none() {
                claims.missing.push((claim.namespace.clone(), claim.name.clone()));
            }
        }
        claims
    }
}

/// The claims that lead to a disk.
#[derive(Default)]
struct DiskClaims {
    /// Each with its volume, if the two are bound both ways.
    cached: Vec<(Claim, Option<Volume>)>,
    /// Those that only a volume names. A claim can be deleted by force from under a running pod.
    missing: Vec<(Namespace, Name)>,
}

impl DiskClaims {
    fn names(&self) -> impl Iterator<Item = (Namespace, Name)> {
        let cached = self.cached.iter().map(|(it, _)| (it.meta.namespace.clone(), it.meta.name.clone()));
        cached.chain(self.missing.iter().cloned())
    }

    /// How `pod` uses the disk, if it does.
    fn reference(&self, disk: &Disk, pod: &Object<Pod>) -> Option<DiskReference> {
        let ways = pod.spec.volumes.iter().filter_map(|used| {
            if let pod_claims::Volume::Inline(named, translated) = used {
                return (named == disk).then(|| DiskReference::Inline(translated.clone()));
            }
            let is_used = |claim: &Claim| {
                claim.meta.namespace == pod.meta.namespace && used.uses(&pod.meta, &claim.meta)
            };
            if let Some((_, volume)) = self.cached.iter().find(|(claim, _)| is_used(claim)) {
                return Some(volume.clone().map_or(DiskReference::IncompleteBinding, DiskReference::Volume));
            }
            let claim = (pod.meta.namespace.clone(), used.claim_name(&pod.meta)?);
            self.missing.contains(&claim).then_some(DiskReference::IncompleteBinding)
        });
        ways.min_by_key(|reference| matches!(reference, DiskReference::IncompleteBinding))
    }
}
