//! Warns pods whose SELinux settings would keep them from sharing a volume on one node.
//!
//! The counterpart of KCM's `selinux-warning-controller`, which runs only when it is named. It writes nothing but
//! Events. The pod cache has SELinux labels but not mounts, so a pod is read live, once, if a conflict is possible.
//! Unlike KCM, it emits an Event for each conflicting setting and not for each conflicting pod, and it has no metric.

mod conflicts;
mod mounts;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Key, Meta, Object, Reader, ReconcileRequest, Uid, Verb,
    Writer,
};

use self::mounts::Mounts;
use super::attach::objects::CsiDriver;
use super::{named, users};
use crate::events::EventDeduplicator;
use crate::pods::PodRef;
use crate::views::claim::{ON_VOLUME, PersistentVolumeClaim};
use crate::views::disk::{BY_DISK, Disk};
use crate::views::pod::Pod;
use crate::views::pod_claims::Volume;
use crate::views::volume::{PersistentVolume, disk_of};

const DISK: &str = "SELinuxDisk";

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("selinux-warning-controller", |setup| {
        setup.requires::<Pod>(&[Verb::GET]);
        let controller = SeLinuxWarnings {
            pods: setup.reads(),
            claims: setup.reads(),
            volumes: setup.reads(),
            drivers: setup.reads(),
        };
        let this = controller.clone();
        setup.watches::<Pod>(move |change, keys| {
            if let Some(pod) = change.sides().next().filter(|_| change.alters(|pod| pod.is_finished())) {
                keys.extend(has_labelled_container(pod).then(|| pod.meta.key()));
                keys.extend(pod.spec.volumes.iter().filter_map(|it| this.disk(&pod.meta, it)).map(key));
            }
        });
        let this = controller.clone();
        setup.watches::<PersistentVolumeClaim>(move |change, keys| {
            keys.extend(change.new.and_then(|claim| this.disk_of_claim(claim)).map(key));
        });
        setup.watches::<PersistentVolume>(|change, keys| keys.extend(change.new.and_then(disk_of).map(key)));
        // A scan, but drivers are few and hardly ever change.
        let volumes = controller.volumes.clone();
        setup.watches::<CsiDriver>(move |change, keys| {
            if let Some(driver) = change.new.filter(|driver| driver.spec.se_linux_mount) {
                let is_its = |disk: &Disk| disk.csi().is_some_and(|(name, _)| driver.meta.name == name);
                keys.extend(volumes.all().iter().filter_map(|it| disk_of(it)).filter(is_its).map(key));
            }
        });
        controller
    })
    .event_source("selinux_warning")
}

fn key(disk: Disk) -> Key {
    Key::synthetic(DISK, disk.name())
}

fn has_labelled_container(pod: &Pod) -> bool {
    let mut containers = pod.spec.containers.iter().chain(pod.spec.init_containers.iter());
    containers.any(|it| it.security_context.se_linux_options.is_some())
}

#[derive(Clone)]
struct SeLinuxWarnings {
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
    drivers: Cache<CsiDriver>,
}

/// The pods that were read live. Their mounts and labels are immutable, so each is read once.
type PodMounts = HashMap<Uid, Arc<Object<Mounts>>>;

#[derive(Debug, Default)]
struct PodsAndEvents {
    read: PodMounts,
    events: EventDeduplicator,
}

impl SeLinuxWarnings {
    fn disk_of_claim(&self, claim: &PersistentVolumeClaim) -> Option<Disk> {
        disk_of(&*named(&self.volumes, claim.volume_name()?)?)
    }

    fn disk(&self, pod: &Meta, volume: &Volume) -> Option<Disk> {
        if let Volume::Inline(disk, _) = volume {
            return Some(disk.clone());
        }
        let claim = self.claims.get(&pod.namespace, &volume.claim_name(pod)?)?;
        self.disk_of_claim(&claim).filter(|_| volume.uses(pod, &claim.meta))
    }

    /// The pods of a key that may be in conflict, with one another or each with itself.
    fn possible_conflicts(&self, key: &Key) -> Vec<PodRef> {
        if key.kind != DISK {
            return Vec::from_iter(self.pods.at(key).filter(|pod| !pod.is_finished()));
        }
        // Without a mount option each pod relabels the files itself.
        let driver = Disk::parse(&key.name).and_then(|disk| Some(named(&self.drivers, disk.csi()?.0)));
        if driver.is_some_and(|driver| driver.is_none_or(|it| !it.spec.se_linux_mount)) {
            return Vec::new();
        }
        let mut pods = self.pods.find(&BY_DISK, &key.name);
        for volume in self.volumes.find(&BY_DISK, &key.name) {
            let claims = self.claims.find(&ON_VOLUME, &volume.meta.name);
            let bound = claims.iter().filter(|claim| volume.is_bound_to(&claim.meta));
            pods.extend(bound.flat_map(|claim| users(&self.pods, &claim.meta)));
        }
        pods.retain(|pod| !pod.is_finished());
        let differs = |pod: &PodRef| {
            has_labelled_container(pod) || pod.spec.security_context != pods[0].spec.security_context
        };
        if pods.len() > 1 && pods.iter().any(differs) { pods } else { Vec::new() }
    }
}

impl Controller for SeLinuxWarnings {
    type Facts = PodMounts;
    type Plan = PodsAndEvents;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<PodMounts, Error> {
        let mut read = PodMounts::new();
        for pod in self.possible_conflicts(&request.key) {
            let found = match request.memory().and_then(|it: &PodsAndEvents| it.read.get(&pod.meta.uid)) {
                Some(known) => Some(known.clone()),
                None => live.get(&pod.meta.namespace, &pod.meta.name).await?.map(Arc::new),
            };
            read.extend(found.filter(|it| it.meta.uid == pod.meta.uid).map(|it| (pod.meta.uid.clone(), it)));
        }
        Ok(read)
    }

    fn plan(&self, request: &ReconcileRequest, read: PodMounts) -> Result<PodsAndEvents, Error> {
        let mut pods: Vec<_> = read.values().map(Arc::as_ref).collect();
        pods.sort_by_key(|pod| (pod.meta.created, &pod.meta.namespace, &pod.meta.name));
        let found = match request.key.kind == DISK {
            true => conflicts::between(&pods, |pod, volume| {
                self.disk(pod, volume).is_some_and(|disk| request.key.name == disk.name())
            }),
            false => pods.into_iter().flat_map(conflicts::within).collect(),
        };
        let (before, mut events) =
            (request.memory().map(|it: &PodsAndEvents| &it.events), EventDeduplicator::default());
        for (pod, event) in found {
            events.add(before, pod, event);
        }
        Ok(PodsAndEvents { read, events })
    }

    async fn execute(
        &self,
        PodsAndEvents { read, events }: PodsAndEvents,
        writer: &Writer,
    ) -> Result<(), Error> {
        let events = events.emit_repeating(writer);
        if !read.is_empty() {
            writer.remember(PodsAndEvents { read, events });
        }
        Ok(())
    }
}
