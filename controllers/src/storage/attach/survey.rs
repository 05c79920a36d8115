//! Gathers, node by node, who has a disk and who wants it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shoal_actors::{Name, Object, Text};

use super::objects::{Attachment, OF_VOLUME, attachment_name};
use super::{Attacher, LiveNodes};
use crate::storage::{Volume, named, users};
use crate::views::claim::ON_VOLUME;
use crate::views::disk::{BY_DISK, Disk};
use crate::views::node::Node;
use crate::views::pod::Pod;
use crate::views::pod_claims::USING_CLAIM;
use crate::views::volume::VolumePhase;

/// What a disk has to do with one node.
#[derive(Default)]
pub struct Site {
    /// `None` if it does not exist.
    pub node: Option<Arc<Object<Node>>>,
    /// Whether `node` comes from a live read.
    pub confirmed: bool,
    pub attachment: Option<Arc<Object<Attachment>>>,
    /// Whether the volume has an attachment here under a name that is not ours.
    pub foreign: bool,
    /// The pods that have not ended.
    pub users: Vec<User>,
}

pub struct User {
    pub pod: Arc<Object<Pod>>,
    pub via: Via,
}

/// How a pod comes to use a disk.
pub enum Via {
    /// A claim that is bound to this volume, both ways.
    Volume(Volume),
    /// Its own spec.
    Inline,
    /// A binding of which a part is missing. That keeps an attachment, and makes none.
    Doubtful,
}

pub type Sites = BTreeMap<Text, Site>;

impl Attacher {
    pub(super) fn survey(&self, disk: &Disk, live: &LiveNodes) -> Sites {
        let mut sites = Sites::new();
        let volumes = self.volumes.find(&BY_DISK, disk.name());
        let mut attachments = self.attachments.find(&BY_DISK, disk.name());
        attachments.extend(volumes.iter().flat_map(|it| self.attachments.find(&OF_VOLUME, &it.meta.name)));
        for node in self.nodes.find(&BY_DISK, disk.name()) {
            sites.entry(node.meta.name.as_str().into()).or_default();
            // This finds an attachment even when its PersistentVolume is gone.
            attachments.extend(self.attachment(disk, &node.meta.name));
        }
        let mut volume_names: BTreeSet<Name> = volumes.iter().map(|it| it.meta.name.clone()).collect();
        for attachment in attachments {
            let node = &attachment.spec.node_name;
            let site = sites.entry(node.clone()).or_default();
            if attachment_name(disk, node).as_ref() == Some(&attachment.meta.name) {
                volume_names.extend(attachment.spec.source.persistent_volume_name.clone());
            } else {
                site.foreign = true;
            }
        }
        let driver = disk.csi().and_then(|(driver, _)| named(&self.drivers, driver));
        if driver.is_none_or(|driver| driver.spec.attach_required != Some(false)) {
            for user in self.users(disk, &volumes, &volume_names) {
                if let Some(node) = user.pod.spec.node_name.clone().filter(|_| !user.pod.is_finished()) {
                    sites.entry(node).or_default().users.push(user);
                }
            }
        }
        for (name, site) in &mut sites {
            site.confirmed = live.contains_key(name);
            site.node = live.get(name).cloned().unwrap_or_else(|| named(&self.nodes, name));
            site.attachment = self.attachment(disk, name);
        }
        sites
    }

    fn attachment(&self, disk: &Disk, node: &str) -> Option<Arc<Object<Attachment>>> {
        named(&self.attachments, &attachment_name(disk, node)?)
    }

    fn users(&self, disk: &Disk, volumes: &[Volume], volume_names: &BTreeSet<Name>) -> Vec<User> {
        let inline = self.pods.find(&BY_DISK, disk.name()).into_iter();
        let mut found: Vec<_> = inline.map(|pod| User { pod, via: Via::Inline }).collect();
        for name in volume_names {
            for claim in self.claims.find(&ON_VOLUME, name) {
                let volume = volumes.iter().find(|it| it.meta.name == *name && it.is_bound_to(&claim.meta));
                let volume = volume.filter(|_| claim.status.phase == VolumePhase::Bound);
                let via = || volume.cloned().map_or(Via::Doubtful, Via::Volume);
                found.extend(users(&self.pods, &claim.meta).into_iter().map(|pod| User { pod, via: via() }));
            }
        }
        // A claim can be deleted by force from under a running pod.
        for claim in volumes.iter().flat_map(|volume| &volume.spec.claim_ref) {
            if self.claims.get(&claim.namespace, &claim.name).is_none() {
                let pods = self.pods.find(&USING_CLAIM, &(claim.namespace.clone(), claim.name.clone()));
                found.extend(pods.into_iter().map(|pod| User { pod, via: Via::Doubtful }));
            }
        }
        found
    }
}
