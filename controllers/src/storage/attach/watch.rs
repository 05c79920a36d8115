//! Maps watch events to the keys of the disks that they affect.

use std::collections::HashSet;

use shoal_actors::{Change, Key, Kind, Name, Object, Setup};

use super::objects::{CsiDriver, TO_NODE, VolumeAttachment, attachment_name};
use super::plan::{UNWANTED, is_managed, is_out_of_service, subject};
use super::{AttachDetach, LiveNodes};
use crate::storage::named;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::disk::Disk;
use crate::views::node::Node;
use crate::views::pod::{ON_NODE, Pod};
use crate::views::pod_claims::{Volume, needs_volumes};
use crate::views::volume::{CLAIMED_BY, PersistentVolume, disk_of};

pub fn key(disk: Disk) -> Key {
    Key::synthetic("Disk", disk.name())
}

impl AttachDetach {
    pub(super) fn watch(&self, setup: &mut Setup) {
        let deleted_nodes = self.deleted_nodes.clone();
        setup.tracks::<Node>(move |change| deleted_nodes.note(&change));
        self.watches::<Pod>(
            setup,
            |pod| pod.spec.node_name.as_deref(),
            |this, change, keys| {
                if change.alters(|pod| (&pod.spec.node_name, needs_volumes(pod))) {
                    change.new.or(change.old).into_iter().for_each(|pod| this.of_pod(pod, keys));
                }
            },
        );
        self.watches::<PersistentVolumeClaim>(
            setup,
            |_| None,
            |this, change, keys| {
                keys.extend(change.sides().filter_map(|claim| this.of_volume(claim.volume_name()?)));
            },
        );
        self.watches::<PersistentVolume>(
            setup,
            |_| None,
            |_, change, keys| keys.extend(change.sides().filter_map(disk_of).map(key)),
        );
        self.watches::<VolumeAttachment>(
            setup,
            |it| Some(&it.spec.node_name),
            |this, change, keys| {
                change.new.or(change.old).into_iter().for_each(|it| this.of_attachment(it, keys));
            },
        );
        self.watches::<Node>(
            setup,
            |node| Some(&node.meta.name),
            |this, change, keys| this.of_node(&change, keys),
        );
        // A scan, but drivers are few and hardly ever change. A new one that needs attaching changes nothing.
        self.watches::<CsiDriver>(
            setup,
            |_| None,
            |this, change, keys| {
                if let Some(driver) = change.sides().find(|driver| driver.spec.attach_required == Some(false))
                {
                    let is_its = |disk: &Disk| disk.csi().is_some_and(|(name, _)| driver.meta.name == name);
                    keys.extend(
                        this.volumes.all().iter().filter_map(|it| disk_of(it)).filter(is_its).map(key),
                    );
                }
            },
        );
    }

    /// Declares a mapping, and notes whether the disks that it names are unwanted: on the node of the object that
    /// changed, or on all if that has none.
    fn watches<K: Kind>(
        &self,
        setup: &mut Setup,
        node_of: fn(&Object<K>) -> Option<&str>,
        map: fn(&Self, Change<'_, Object<K>>, &mut Vec<Key>),
    ) {
        let this = self.clone();
        setup.watches::<K>(move |change, keys| {
            let node = change.new.or(change.old).and_then(node_of);
            map(&this, change, keys);
            keys.sort_unstable();
            keys.dedup();
            for disk in keys.iter().filter_map(|key| Disk::parse(&key.name)) {
                match node {
                    Some(node) => this.note_unwanted(&disk, node),
                    None => this
                        .node_states(&disk, &LiveNodes::new())
                        .keys()
                        .for_each(|node| this.note_unwanted(&disk, node)),
                }
            }
        });
    }

    pub(super) fn note_unwanted(&self, disk: &Disk, node: &str) {
        let facts = || Vec::from_iter(self.is_unwanted_on(disk, node).then(|| UNWANTED.into()));
        self.unwanted.update(&subject(disk, node), facts);
    }

    fn of_volume(&self, name: &Name) -> Option<Key> {
        disk_of(&*named(&self.volumes, name)?).map(key)
    }

    fn of_pod(&self, pod: &Object<Pod>, keys: &mut Vec<Key>) {
        let Some(node) = &pod.spec.node_name else { return };
        for volume in pod.spec.volumes.iter() {
            if let Volume::Inline(disk, _) = volume {
                keys.push(key(disk.clone()));
            }
            let Some(name) = volume.claim_name(&pod.meta) else { continue };
            let claim = self.claims.get(&pod.meta.namespace, &name);
            match claim.as_ref().map(|claim| claim.volume_name().map(|name| named(&self.volumes, name))) {
                Some(None) => {}
                Some(Some(Some(volume))) => keys.extend(disk_of(&volume).map(key)),
                // The PersistentVolume is deleted, so only the node's status still names the disk.
                Some(Some(None)) => keys.extend(self.reported_on(node).into_iter().map(key)),
                None => {
                    let volumes = self.volumes.find(&CLAIMED_BY, &(pod.meta.namespace.clone(), name));
                    keys.extend(volumes.iter().filter_map(|it| disk_of(it)).map(key));
                }
            }
        }
    }

    fn of_attachment(&self, attachment: &Object<VolumeAttachment>, keys: &mut Vec<Key>) {
        let (node, volume) = (&attachment.spec.node_name, &attachment.spec.source.persistent_volume_name);
        let known = volume.as_ref().and_then(|name| self.of_volume(name));
        keys.extend(known.or_else(|| {
            let is_its = |disk: &Disk| attachment_name(disk, node).as_ref() == Some(&attachment.meta.name);
            attachment.inline_disk().or_else(|| self.reported_on(node).into_iter().find(is_its)).map(key)
        }));
    }

    fn reported_on(&self, node: &str) -> Vec<Disk> {
        let Some(node) = named(&self.nodes, node) else { return Vec::new() };
        node.status.volumes_attached.iter().filter_map(|it| Disk::parse(&it.name)).collect()
    }

    fn of_node(&self, change: &Change<'_, Object<Node>>, keys: &mut Vec<Key>) {
        let state_changed =
            change.alters(|node| (node.is_ready(), is_out_of_service(node), is_managed(node)));
        if !state_changed
            && !change.alters(|node| (&node.status.volumes_attached, &node.status.volumes_in_use))
        {
            return;
        }
        let [old, new] = [change.old, change.new].map(|side| {
            let attached =
                side.iter().flat_map(|node| node.status.volumes_attached.iter().map(|it| (&it.name, false)));
            let mounted = side.iter().flat_map(|node| node.status.volumes_in_use.iter().map(|it| (it, true)));
            attached.chain(mounted).collect::<HashSet<_>>()
        });
        let touched = old.union(&new).filter(|it| state_changed || old.contains(*it) != new.contains(*it));
        keys.extend(touched.filter_map(|(name, _)| Disk::parse(name)).map(key));
        if let Some(node) = change.sides().next().filter(|_| state_changed) {
            self.pods.find(&ON_NODE, &node.meta.name).iter().for_each(|pod| self.of_pod(pod, keys));
            self.attachments
                .find(&TO_NODE, &node.meta.name)
                .iter()
                .for_each(|it| self.of_attachment(it, keys));
        }
    }
}
