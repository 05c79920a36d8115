//! Reconciles a bound claim against its volume, and a volume against its claim.

use shoal_actors::{Event, Lookup, Meta, Name};

use super::matching::modes_differ;
use super::{
    BOUND_BY_CONTROLLER, Binder, IN_TREE_FINALIZER, IN_TREE_PREFIX, LiveRead, MIGRATED_TO, PROVISIONED_BY,
    PROVISIONER, Step,
};
use crate::storage::{Claim, Volume, named};
use crate::views::disk::{MigratedPlugin, VolumeSource};
use crate::views::volume::VolumePhase::{Available, Bound, Failed, Lost, Released};
use crate::views::volume::{ClaimRef, PersistentVolume, VolumePhase};

impl Binder {
    /// The name of the claim's volume, if the cache suggests that the claim is lost.
    pub(super) fn volume_to_confirm<'a>(&self, claim: &'a Claim) -> Option<&'a Name> {
        let name = claim.volume_name().filter(|_| claim.status.phase != Lost)?;
        named(&self.volumes, name)
            .is_none_or(|volume| is_bound_to_other_claim(&volume, claim))
            .then_some(name)
    }

    /// The volume's claim, if the cache suggests that the volume should be released.
    pub(super) fn claim_to_confirm<'a>(&self, volume: &'a Volume) -> Option<&'a ClaimRef> {
        let reference =
            volume.spec.claim_ref.as_ref().filter(|it| !it.uid.is_empty() && !it.name.is_empty())?;
        let cached = self.claims.get(&reference.namespace, &reference.name);
        let missing = cached.is_none_or(|claim| claim.meta.uid != reference.uid);
        (missing && !is_released(volume) && !reference.namespace.is_empty()).then_some(reference)
    }

    pub(super) fn plan_bound_claim(&self, claim: Claim, live: LiveRead) -> Option<Step> {
        if let Some(step) = migrate_claim(&claim) {
            return Some(step);
        }
        let mark_lost =
            |reason, message| mark_claim(claim.clone(), Lost, Some(Event::warning(reason, message)));
        let Some(name) = claim.volume_name() else {
            return mark_lost(
                "ClaimLost",
                "Bound claim has lost reference to PersistentVolume. Data on the volume is lost!",
            );
        };
        let volume = match live {
            LiveRead::Volume(asked, volume) if asked == claim => volume,
            // If the cache changed after `observe`, that change triggers another reconcile.
            _ => Lookup::Found(
                named(&self.volumes, name).filter(|volume| !is_bound_to_other_claim(volume, &claim))?,
            ),
        };
        match volume {
            Lookup::Absent(evidence) => {
                (claim.status.phase != Lost).then_some(Step::MarkLost(claim, evidence))
            }
            Lookup::Found(volume) if is_bound_to_other_claim(&volume, &claim) => mark_lost(
                "ClaimMisbound",
                "Two claims are bound to the same volume, this one is bound incorrectly",
            ),
            Lookup::Found(volume) if volume.spec.claim_ref.is_none() => Some(Step::Bind(claim, volume)),
            Lookup::Found(volume)
                if claim.status.phase != Bound || claim.status.access_modes != volume.spec.access_modes =>
            {
                Some(Step::MarkBound(claim, volume))
            }
            Lookup::Found(_) => None,
        }
    }

    pub(super) fn plan_volume(
        &self,
        volume: Volume,
        live: LiveRead,
        add_event: &mut dyn FnMut(&Meta, Event),
    ) -> Option<Step> {
        if let Some(step) = migrate_volume(&volume) {
            return Some(step);
        }
        let Some(reference) = volume.spec.claim_ref.as_ref().filter(|it| !it.uid.is_empty()) else {
            return mark_volume(volume, Available, None);
        };
        let cached = self.claims.get(&reference.namespace, &reference.name);
        let claim = match (cached.filter(|claim| claim.meta.uid == reference.uid), live) {
            (Some(claim), _) => claim,
            (None, LiveRead::Claim(asked, claim)) if asked == volume => match claim {
                Lookup::Found(claim) => claim,
                Lookup::Absent(evidence) => return Some(Step::Release(volume, evidence)),
            },
            (None, _) if is_released(&volume) => return self.reclaim(volume),
            // Either the cache changed after `observe`, or the reference lacks a name by which to look.
            (None, _) => return None,
        };
        let annotations = &volume.meta.annotations;
        match claim.volume_name() {
            None if modes_differ(&claim, &volume) => {
                let mismatch = |volume: &str, claim: &str| {
                    let message = format!(
                        "Cannot bind PersistentVolume{volume} to requested PersistentVolumeClaim{claim} due to \
                         incompatible volumeMode."
                    );
                    Event::warning("VolumeMismatch", message)
                };
                add_event(&volume.meta, mismatch("", &format!(" {:?}", claim.meta.name)));
                add_event(&claim.meta, mismatch(&format!(" {:?}", volume.meta.name), ""));
                None
            }
            None => None,
            Some(name) if *name == volume.meta.name => mark_volume(volume, Bound, None),
            // A claim's `volumeName` is immutable, so even a stale cache proves that it is bound to another volume.
            Some(_)
                if annotations.get(PROVISIONED_BY).is_some() && volume.spec.reclaim_policy == "Delete" =>
            {
                if is_released(&volume) {
                    self.reclaim(volume)
                } else {
                    Some(Step::ReleaseSurplus(volume))
                }
            }
            Some(_) => Some(Step::Unbind(volume)),
        }
    }

    /// Fails a released volume if nothing will reclaim it as its policy asks.
    fn reclaim(&self, volume: Volume) -> Option<Step> {
        let annotations = &volume.meta.annotations;
        let provisioner = annotations.get(PROVISIONED_BY).filter(|name| !name.is_empty());
        let external = provisioner
            .map_or(matches!(volume.spec.source, VolumeSource::Csi(_)), |it| !it.starts_with(IN_TREE_PREFIX));
        let failure = match volume.spec.reclaim_policy.as_str() {
            _ if annotations.get(MIGRATED_TO).is_some() => return None,
            "Retain" => return None,
            "Delete" if external => return None,
            "Delete" => Event::warning(
                "VolumeFailedDelete",
                format!(
                    "error getting deleter volume plugin for volume {:?}: no deletable volume plugin matched",
                    volume.meta.name
                ),
            ),
            "Recycle" if self.recycler_pod(&volume).is_some() => return None,
            "Recycle" => Event::warning("VolumeFailedRecycle", "No recycler plugin found for the volume!"),
            _ => Event::warning(
                "VolumeUnknownReclaimPolicy",
                "Volume has unrecognized PersistentVolumeReclaimPolicy",
            ),
        };
        mark_volume(volume, Failed, Some(failure))
    }
}

fn is_bound_to_other_claim(volume: &Volume, claim: &Claim) -> bool {
    volume.spec.claim_ref.as_ref().is_some_and(|it| it.uid != claim.meta.uid)
}

pub(super) fn is_released(volume: &PersistentVolume) -> bool {
    matches!(volume.status.phase, Released | Failed)
}

fn mark_volume(volume: Volume, phase: VolumePhase, why: Option<Event>) -> Option<Step> {
    (volume.status.phase != phase).then_some(Step::MarkVolume(volume, phase, why))
}

pub(super) fn mark_claim(claim: Claim, phase: VolumePhase, why: Option<Event>) -> Option<Step> {
    (claim.status.phase != phase).then_some(Step::MarkClaim(claim, phase, why))
}

pub(super) fn migrate_claim(claim: &Claim) -> Option<Step> {
    let annotations = &claim.meta.annotations;
    let driver =
        MigratedPlugin::of(PROVISIONER.iter().find_map(|key| annotations.get(key))?).map(|it| it.driver);
    (annotations.get(MIGRATED_TO) != driver).then(|| Step::MigrateClaim(claim.clone(), driver))
}

fn migrate_volume(volume: &Volume) -> Option<Step> {
    let annotations = &volume.meta.annotations;
    let driver = MigratedPlugin::of(annotations.get(PROVISIONED_BY)?).map(|it| it.driver);
    // While an in-tree plugin has storage to delete, its finalizer stays.
    let remove_finalizer = volume.meta.has_finalizer(IN_TREE_FINALIZER)
        && (driver.is_some() || volume.spec.reclaim_policy != "Delete");
    (remove_finalizer || annotations.get(MIGRATED_TO) != driver)
        .then(|| Step::MigrateVolume(volume.clone(), driver, remove_finalizer))
}

/// Whether the binder, and not a user, set this object's `claimRef` or `volumeName`.
pub(super) fn is_bound_by_controller(object: &Meta) -> bool {
    object.annotations.get(BOUND_BY_CONTROLLER).is_some()
}
