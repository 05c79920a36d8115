//! Binds claims to volumes, hands claims to provisioners, and releases volumes whose claim is gone.
//!
//! The counterpart of KCM's `persistentvolume-binder-controller`. It has four kinds of key. One for each StorageClass
//! chooses volumes for all unbound claims of the class, so that no volume is chosen twice. Each bound claim and each
//! volume is a key too, and so is the recycling of a volume. Every update is a compare-and-swap, and the volume is
//! written before the claim. No volume is released without a live read of its claim, and no claim is marked lost
//! without one of its volume.
//!
//! Unlike KCM, it never provisions or deletes storage itself, and says so on the object. A volume that is reserved for
//! a claim is always preferred to a free one. An Event is repeated every half hour, and not every 15 s.

mod classes;
mod execute;
mod matching;
mod recycle;
pub(super) mod recycler;
mod sync;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use shoal_actors::{
    Absent, Cache, Controller, ControllerDefinition, Error, Event, Key, Lookup, Namespace, Object, Reader,
    ReconcileRequest, Setup, Verb, Writer,
};

use self::classes::StorageClass;
use super::{Claim, StorageSettings, Volume, key_of};
use crate::Settings;
use crate::events::EventDeduplicator;
use crate::parallel::write_all;
use crate::views::claim::{self, ON_VOLUME, PersistentVolumeClaim, is_bound};
use crate::views::pod::Pod;
use crate::views::volume::{self, CLAIMED_BY, PersistentVolume, VolumePhase};

const CLASS_KEY: &str = "UnboundClaims";
/// How many claims of a class are written at once.
const CONCURRENCY: usize = 16;

const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
const PROVISIONER: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];
/// Holds a volume until an in-tree plugin has deleted its storage.
const IN_TREE_FINALIZER: &str = "kubernetes.io/pv-controller";
const IN_TREE_PREFIX: &str = "kubernetes.io/";

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let settings = settings.storage.clone();
    ControllerDefinition::new("persistentvolume-binder-controller", |setup| {
        setup.requires::<PersistentVolume>(&[Verb::GET, Verb::UPDATE, Verb::UPDATE_STATUS]);
        setup.requires::<PersistentVolumeClaim>(&[Verb::GET, Verb::UPDATE, Verb::UPDATE_STATUS]);
        setup.requires::<Pod>(&[Verb::CREATE, Verb::DELETE]);
        setup.shares_memory();
        let binder = Binder {
            claims: setup.reads(),
            volumes: setup.reads(),
            classes: setup.reads(),
            pods: setup.reads(),
            settings,
        };
        binder.watch(setup);
        binder
    })
    .account("persistent-volume-binder")
    .event_source("persistentvolume-controller")
}

#[derive(Default)]
struct Binder {
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
    classes: Cache<StorageClass>,
    pods: Cache<Pod>,
    settings: StorageSettings,
}

#[derive(Debug)]
enum Step {
    /// Points the two at each other, and marks the volume bound.
    Bind(Claim, Volume),
    /// Gives a claim the status that follows from its volume.
    MarkBound(Claim, Volume),
    /// Gives a claim a phase in which it has no volume.
    MarkClaim(Claim, VolumePhase, Option<Event>),
    /// Marks a claim lost, as its volume does not exist.
    MarkLost(Claim, Absent),
    SetClass(Claim, Arc<Object<StorageClass>>),
    /// Names the provisioner that is to make a claim's volume.
    SetProvisioner(Claim, String),
    MigrateClaim(Claim, Option<&'static str>),
    /// Sets the driver that a volume is migrated to, and drops the in-tree finalizer if that is `true`.
    MigrateVolume(Volume, Option<&'static str>, bool),
    MarkVolume(Volume, VolumePhase, Option<Event>),
    /// Marks a volume released, as its claim does not exist. That lets its provisioner delete it.
    Release(Volume, Absent),
    /// Releases a volume that was provisioned for a claim which took another.
    ReleaseSurplus(Volume),
    /// Frees a volume whose claim took another.
    Unbind(Volume),
}

#[derive(Debug, Default)]
struct Plan {
    /// No two concern the same object.
    steps: Vec<Step>,
    events: EventDeduplicator,
    recycle: Option<recycle::Plan>,
}

/// A live read of a volume's claim or a claim's volume, made when the cache suggests releasing the volume or marking
/// the claim lost.
///
/// It holds the key's own object too, because the result does not apply to a later version of that.
#[derive(Default)]
enum LiveRead {
    #[default]
    Unread,
    Claim(Volume, Lookup<Claim>),
    Volume(Claim, Lookup<Volume>),
    Recycle(recycle::Facts),
}

fn class_key(class: &str) -> Key {
    Key::synthetic(CLASS_KEY, class)
}

fn claim_key(claim: &Object<PersistentVolumeClaim>) -> Key {
    if is_bound(claim) { claim.meta.key() } else { class_key(claim::storage_class(claim)) }
}

impl Binder {
    fn watch(&self, setup: &mut Setup) {
        let volumes = self.volumes.clone();
        setup.watches::<PersistentVolumeClaim>(move |change, keys| {
            for claim in change.sides() {
                keys.push(claim_key(claim));
                let kept =
                    volumes.find(&CLAIMED_BY, &(claim.meta.namespace.clone(), claim.meta.name.clone()));
                keys.extend(kept.iter().map(|volume| volume.meta.key()));
            }
        });
        let claims = self.claims.clone();
        setup.watches::<PersistentVolume>(move |change, keys| {
            for volume in change.sides() {
                keys.push(volume.meta.key());
                keys.extend(recycle::is_due(volume).then(|| recycle::key(&volume.meta.name)));
                keys.extend(claims.find(&ON_VOLUME, &volume.meta.name).iter().map(|claim| claim_key(claim)));
                keys.extend(match &volume.spec.claim_ref {
                    Some(it) => claims.get(&it.namespace, &it.name).map(|claim| claim_key(&claim)),
                    None => Some(class_key(volume::storage_class(volume))),
                });
            }
        });
        // Any class may be the default for the claims that have none.
        setup.watches::<StorageClass>(|change, keys| {
            keys.extend(change.sides().map(|class| class_key(&class.meta.name)).chain([class_key("")]));
        });
        // A claim that waits for its first consumer says which pods those are.
        let claims = self.claims.clone();
        setup.watches::<Pod>(move |change, keys| {
            keys.extend(change.sides().next().and_then(|pod| recycle::key_of_pod(&pod.meta)));
            let Some(pod) = change.new.filter(|pod| change.old.is_none() && pod.spec.node_name.is_none())
            else {
                return;
            };
            let used = pod.spec.volumes.iter();
            let used = used.filter_map(|it| claims.get(&pod.meta.namespace, &it.claim_name(&pod.meta)?));
            keys.extend(used.filter(|claim| !is_bound(claim)).map(|claim| claim_key(&claim)));
        });
    }

    fn volume_at(&self, key: &Key) -> Option<Volume> {
        self.volumes.at(key).filter(|_| *key == key_of::<PersistentVolume>(&key.namespace, &key.name))
    }

    fn bound_claim_at(&self, key: &Key) -> Option<Claim> {
        self.claims.at(key).filter(|claim| is_bound(claim))
    }
}

impl Controller for Binder {
    type Facts = LiveRead;
    type Plan = Plan;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<LiveRead, Error> {
        let retry = |error| Error::from(error).retry_within(self.settings.binder_retry);
        if request.key.kind == recycle::KEY {
            let facts = self.observe_recycling(request, live).await.map_err(retry)?;
            return Ok(facts.map_or(LiveRead::Unread, LiveRead::Recycle));
        }
        if let Some(volume) = self.volume_at(&request.key)
            && let Some(claim) = self.claim_to_confirm(&volume)
        {
            let claim = live.lookup(&claim.namespace, &claim.name, Some(&claim.uid)).await.map_err(retry)?;
            return Ok(LiveRead::Claim(volume, claim));
        }
        if let Some(claim) = self.bound_claim_at(&request.key)
            && let Some(volume) = self.volume_to_confirm(&claim)
        {
            let volume = live.lookup(&Namespace::default(), volume, None).await.map_err(retry)?;
            return Ok(LiveRead::Volume(claim, volume));
        }
        Ok(LiveRead::Unread)
    }

    fn plan(&self, request: &ReconcileRequest, live: LiveRead) -> Result<Plan, Error> {
        if request.key.kind == CLASS_KEY {
            return Ok(self.plan_class(&request.key.name, request.memory()));
        }
        if request.key.kind == recycle::KEY {
            let facts = if let LiveRead::Recycle(facts) = live { Some(facts) } else { None };
            return Ok(Plan { recycle: Some(self.plan_recycling(request, facts)), ..Plan::default() });
        }
        let mut plan = Plan::default();
        let step = match (self.volume_at(&request.key), self.bound_claim_at(&request.key)) {
            (Some(volume), _) => self.plan_volume(volume, live, &mut |about, event| {
                plan.events.add(request.memory(), about, event);
            }),
            (_, Some(claim)) => self.plan_bound_claim(claim, live),
            _ => None,
        };
        plan.steps.extend(step);
        Ok(plan)
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        let retry = |error| Error::from(error).retry_within(self.settings.binder_retry);
        if let Some(plan) = plan.recycle {
            return plan.execute(writer).await.map_err(retry);
        }
        plan.events.emit_repeating(writer).remember(writer);
        let writes = plan.steps.into_iter().map(|step| step.execute(writer));
        write_all(CONCURRENCY, writes).await.first_error().map_err(retry)
    }
}
