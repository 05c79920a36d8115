//! Finds a volume for each unbound claim of one class.

use shoal_actors::{Event, Text};

use super::classes::{StorageClass, default_class};
use super::upkeep::{mark_claim, migrate_claim};
use super::{Binder, IN_TREE_PREFIX, PROVISIONER, Plan, Step};
use crate::events::EventDeduplicator;
use crate::storage::{Claim, Volume, named, users};
use crate::views::claim::{self, UNBOUND_IN_CLASS};
use crate::views::disk::Migrated;
use crate::views::volume::{self, CLAIMED_BY, CLASS_ANNOTATION, FREE_IN_CLASS, VolumePhase};

/// The scheduler's word that a volume is to be provisioned for a node.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// What to do for a claim, or why it waits.
enum Outcome {
    Act(Step),
    Wait(Option<Event>),
}

/// Why a volume cannot serve a claim, in KCM's words and order.
#[derive(Clone, Copy, PartialEq)]
enum Misfit {
    Deleted,
    Size,
    Class,
    Attributes,
    Mode,
    Access,
}

fn misfits(claim: &Claim, volume: &Volume) -> impl Iterator<Item = Misfit> {
    let (wants, has) = (&claim.spec, &volume.spec);
    let attributes = [&wants.volume_attributes_class_name, &has.volume_attributes_class_name];
    let [wanted, given] = attributes.map(|it| it.as_deref().unwrap_or_default());
    let checks = [
        (Misfit::Deleted, volume.meta.is_terminating()),
        (Misfit::Size, volume.size() < claim.request()),
        (Misfit::Class, volume::storage_class(volume) != claim::storage_class(claim)),
        (Misfit::Attributes, wanted != given),
        (Misfit::Mode, modes_differ(claim, volume)),
        (Misfit::Access, !wants.access_modes.iter().all(|mode| has.access_modes.contains(mode))),
    ];
    checks.into_iter().filter_map(|(misfit, applies)| applies.then_some(misfit))
}

pub(super) fn modes_differ(claim: &Claim, volume: &Volume) -> bool {
    let mode = |mode: &Option<Text>| mode.as_deref() == Some("Block");
    mode(&claim.spec.volume_mode) != mode(&volume.spec.volume_mode)
}

fn awaits_provisioner(name: &str) -> Event {
    let message = format!(
        "Waiting for a volume to be created either by the external provisioner '{name}' or manually by the system \
         administrator. If volume creation is delayed, please verify that the provisioner is running and correctly \
         registered."
    );
    Event::normal("ExternalProvisioning", message)
}

impl Binder {
    pub(super) fn plan_class(&self, name: &str, said: Option<&EventDeduplicator>) -> Plan {
        let mut plan = Plan::default();
        let mut claims = self.claims.find(&UNBOUND_IN_CLASS, name);
        if claims.is_empty() {
            return plan;
        }
        // Those that ask for a volume by name come first, so that no other takes it. Then the oldest.
        claims.sort_by_key(|claim| (claim.volume_name().is_none(), claim.meta.created));
        let class = named(&self.classes, name);
        let class = class.as_ref().map(|class| &***class);
        // The best match wastes the fewest access modes, and then the least room.
        let mut free = self.volumes.find(&FREE_IN_CLASS, name);
        free.sort_by_key(|volume| (volume.spec.access_modes.len(), volume.size()));
        let mut taken = std::collections::HashSet::new();
        for claim in claims {
            let outcome = match (migrate_claim(&claim), claim.volume_name()) {
                (Some(step), _) => Outcome::Act(step),
                (_, Some(volume)) => self.requested(&claim, volume),
                (_, None) => {
                    let open = !class.is_some_and(StorageClass::waits_for_consumer);
                    let free = free.iter().take_while(|_| open).filter(|it| !taken.contains(&it.meta.name));
                    match self.choose(&claim, free) {
                        Some(volume) => Outcome::Act(Step::Bind(claim.clone(), volume)),
                        None => self.unmatched(&claim, class),
                    }
                }
            };
            match outcome {
                // Two claims ask for one volume. The first one's write brings another pass.
                Outcome::Act(Step::Bind(_, volume)) if !taken.insert(volume.meta.name.clone()) => {}
                Outcome::Act(Step::HandOff(claim, name)) => {
                    // A quick provisioner leaves no later pass in which to say it.
                    plan.notices.add(said, &claim.meta, awaits_provisioner(&name));
                    plan.steps.push(Step::HandOff(claim, name));
                }
                Outcome::Act(step) => plan.steps.push(step),
                Outcome::Wait(why) => {
                    if let Some(why) = why {
                        plan.notices.add(said, &claim.meta, why);
                    }
                    plan.steps.extend(mark_claim(claim, VolumePhase::Pending, None));
                }
            }
        }
        plan
    }

    /// A volume that is kept for the claim, whatever its class and labels, or else the first of `free` that fits.
    fn choose<'a>(&self, claim: &Claim, mut free: impl Iterator<Item = &'a Volume>) -> Option<Volume> {
        let mut kept =
            self.volumes.find(&CLAIMED_BY, &(claim.meta.namespace.clone(), claim.meta.name.clone()));
        kept.retain(|volume| volume.spec.claim_ref.as_ref().is_some_and(|it| it.means(&claim.meta)));
        kept.retain(|volume| misfits(claim, volume).all(|misfit| misfit == Misfit::Class));
        // A binding that was begun is finished.
        kept.into_iter().min_by_key(|volume| !volume.is_bound_to(&claim.meta)).or_else(|| {
            let selected =
                |volume: &Volume| claim.spec.selector.iter().all(|it| it.matches(&volume.meta.labels));
            free.find(|volume| misfits(claim, volume).next().is_none() && selected(volume)).cloned()
        })
    }

    fn requested(&self, claim: &Claim, name: &str) -> Outcome {
        let Some(volume) = named(&self.volumes, name) else { return Outcome::Wait(None) };
        let refusal = match &volume.spec.claim_ref {
            Some(reference) if reference.means(&claim.meta) => None,
            Some(_) => Some(Event::warning(
                "FailedBinding",
                format!("volume {name:?} already bound to a different claim."),
            )),
            None => misfits(claim, &volume).next().map(|misfit| {
                let why = match misfit {
                    Misfit::Deleted => &format!("the volume is marked for deletion {name:?}"),
                    Misfit::Size => "requested PV is too small",
                    Misfit::Class => "storageClassName does not match",
                    Misfit::Attributes => "volumeAttributesClassName does not match",
                    Misfit::Mode => "incompatible volumeMode",
                    Misfit::Access => "incompatible accessMode",
                };
                Event::warning("VolumeMismatch", format!("Cannot bind to requested volume {name:?}: {why}"))
            }),
        };
        if refusal.is_some() {
            Outcome::Wait(refusal)
        } else {
            Outcome::Act(Step::Bind(claim.clone(), volume))
        }
    }

    fn unmatched(&self, claim: &Claim, class: Option<&StorageClass>) -> Outcome {
        let annotations = &claim.meta.annotations;
        // An empty name is a choice: no class.
        if claim.spec.storage_class_name.is_none()
            && annotations.get(CLASS_ANNOTATION).is_none()
            && let Some(default) = default_class(&self.classes)
        {
            return Outcome::Act(Step::SetClass(claim.clone(), default));
        }
        let failed = |message: String| Event::warning("ProvisioningFailed", message);
        Outcome::Wait(Some(match (claim::storage_class(claim), class) {
            ("", _) => Event::normal(
                "FailedBinding",
                "no persistent volumes available for this claim and no storage class is set",
            ),
            (_, Some(class)) if class.waits_for_consumer() && annotations.get(SELECTED_NODE).is_none() => {
                self.awaited_consumers(claim)
            }
            _ if !self.settings.dynamic_provisioning => return Outcome::Wait(None),
            (name, None) => failed(format!("storageclass.storage.k8s.io {name:?} not found")),
            (_, Some(class)) => {
                let name =
                    Migrated::of(&class.provisioner).map_or(class.provisioner.as_str(), |it| it.driver);
                if name.starts_with(IN_TREE_PREFIX) {
                    failed(format!("no volume plugin matched name: {name}"))
                } else if annotations.get(PROVISIONER[0]) != Some(name) {
                    return Outcome::Act(Step::HandOff(claim.clone(), name.into()));
                } else {
                    awaits_provisioner(name)
                }
            }
        }))
    }

    fn awaited_consumers(&self, claim: &Claim) -> Event {
        let mut pods = users(&self.pods, &claim.meta);
        pods.retain(|pod| pod.spec.node_name.is_none() && !pod.is_finished());
        let names = Vec::from_iter(pods.iter().take(10).map(|pod| pod.meta.name.as_str())).join(",");
        match pods.len() {
            0 => Event::normal(
                "WaitForFirstConsumer",
                "waiting for first consumer to be created before binding",
            ),
            1 => Event::normal("WaitForPodScheduled", format!("waiting for pod {names} to be scheduled")),
            _ => Event::normal("WaitForPodScheduled", format!("waiting for pods {names} to be scheduled")),
        }
    }
}
