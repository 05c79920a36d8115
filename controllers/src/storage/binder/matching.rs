//! Finds a volume for each unbound claim of one class.

use shoal_actors::{Event, Text};

use super::classes::{StorageClass, default_class};
use super::sync::{mark_claim, migrate_claim};
use super::{Binder, IN_TREE_PREFIX, PROVISIONER, Plan, Step};
use crate::events::EventDeduplicator;
use crate::storage::{Claim, Volume, named, users};
use crate::views::claim::{self, UNBOUND_IN_CLASS};
use crate::views::disk::MigratedPlugin;
use crate::views::volume::{self, CLAIMED_BY, CLASS_ANNOTATION, FREE_IN_CLASS, VolumePhase};

/// The annotation with which the scheduler asks for a volume to be provisioned for a node.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// What to do for a claim, or why it waits.
enum ClaimOutcome {
    Act(Step),
    Wait(Option<Event>),
}

/// Why a volume cannot serve a claim, in KCM's words and order.
#[derive(Clone, Copy, PartialEq)]
enum Mismatch {
    Deleted,
    Size,
    Class,
    Attributes,
    Mode,
    Access,
}

fn mismatches(claim: &Claim, volume: &Volume) -> impl Iterator<Item = Mismatch> {
    let (wants, has) = (&claim.spec, &volume.spec);
    let attributes = [&wants.volume_attributes_class_name, &has.volume_attributes_class_name];
    let [wanted, given] = attributes.map(|it| it.as_deref().unwrap_or_default());
    let checks = [
        (Mismatch::Deleted, volume.meta.is_terminating()),
        (Mismatch::Size, volume.size() < claim.request()),
        (Mismatch::Class, volume::storage_class(volume) != claim::storage_class(claim)),
        (Mismatch::Attributes, wanted != given),
        (Mismatch::Mode, modes_differ(claim, volume)),
        (Mismatch::Access, !wants.access_modes.iter().all(|mode| has.access_modes.contains(mode))),
    ];
    checks.into_iter().filter_map(|(mismatch, applies)| applies.then_some(mismatch))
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
    pub(super) fn plan_class(&self, name: &str, previous_events: Option<&EventDeduplicator>) -> Plan {
        let mut plan = Plan::default();
        let mut claims = self.claims.find(&UNBOUND_IN_CLASS, name);
        if claims.is_empty() {
            return plan;
        }
        // Those that ask for a volume by name come first, so that no other takes it. Then the oldest.
        claims.sort_by_key(|claim| (claim.volume_name().is_none(), claim.meta.created));
        let class = named(&self.classes, name);
        let class = class.as_ref().map(|class| &***class);
        // The best match has the fewest access modes, and then the smallest size.
        let mut free = self.volumes.find(&FREE_IN_CLASS, name);
        free.sort_by_key(|volume| (volume.spec.access_modes.len(), volume.size()));
        let mut taken = std::collections::HashSet::new();
        for claim in claims {
            let outcome = match (migrate_claim(&claim), claim.volume_name()) {
                (Some(step), _) => ClaimOutcome::Act(step),
                (_, Some(volume)) => self.requested(&claim, volume),
                (_, None) => {
                    let open = !class.is_some_and(StorageClass::waits_for_consumer);
                    let free = free.iter().take_while(|_| open).filter(|it| !taken.contains(&it.meta.name));
                    match self.choose(&claim, free) {
                        Some(volume) => ClaimOutcome::Act(Step::Bind(claim.clone(), volume)),
                        None => self.unmatched(&claim, class),
                    }
                }
            };
            match outcome {
                // Two claims ask for one volume. The first one's write triggers another reconcile.
                ClaimOutcome::Act(Step::Bind(_, volume)) if !taken.insert(volume.meta.name.clone()) => {}
                ClaimOutcome::Act(Step::SetProvisioner(claim, name)) => {
                    // Emit it now, because a quick provisioner may bind the claim before the next reconcile.
                    plan.events.add(previous_events, &claim.meta, awaits_provisioner(&name));
                    plan.steps.push(Step::SetProvisioner(claim, name));
                }
                ClaimOutcome::Act(step) => plan.steps.push(step),
                ClaimOutcome::Wait(why) => {
                    if let Some(why) = why {
                        plan.events.add(previous_events, &claim.meta, why);
                    }
                    plan.steps.extend(mark_claim(claim, VolumePhase::Pending, None));
                }
            }
        }
        plan
    }

    /// A volume whose `claimRef` names the claim, whatever its class and labels, or else the first of `free` that fits.
    fn choose<'a>(&self, claim: &Claim, mut free: impl Iterator<Item = &'a Volume>) -> Option<Volume> {
        let mut kept =
            self.volumes.find(&CLAIMED_BY, &(claim.meta.namespace.clone(), claim.meta.name.clone()));
        kept.retain(|volume| volume.spec.claim_ref.as_ref().is_some_and(|it| it.means(&claim.meta)));
        kept.retain(|volume| mismatches(claim, volume).all(|mismatch| mismatch == Mismatch::Class));
        // Prefer a volume whose binding to this claim was begun and not finished.
        kept.into_iter().min_by_key(|volume| !volume.is_bound_to(&claim.meta)).or_else(|| {
            let selected =
                |volume: &Volume| claim.spec.selector.iter().all(|it| it.matches(&volume.meta.labels));
            free.find(|volume| mismatches(claim, volume).next().is_none() && selected(volume)).cloned()
        })
    }

    fn requested(&self, claim: &Claim, name: &str) -> ClaimOutcome {
        let Some(volume) = named(&self.volumes, name) else { return ClaimOutcome::Wait(None) };
        let refusal = match &volume.spec.claim_ref {
            Some(reference) if reference.means(&claim.meta) => None,
            Some(_) => Some(Event::warning(
                "FailedBinding",
                format!("volume {name:?} already bound to a different claim."),
            )),
            None => mismatches(claim, &volume).next().map(|mismatch| {
                let why = match mismatch {
                    Mismatch::Deleted => &format!("the volume is marked for deletion {name:?}"),
                    Mismatch::Size => "requested PV is too small",
                    Mismatch::Class => "storageClassName does not match",
                    Mismatch::Attributes => "volumeAttributesClassName does not match",
                    Mismatch::Mode => "incompatible volumeMode",
                    Mismatch::Access => "incompatible accessMode",
                };
                Event::warning("VolumeMismatch", format!("Cannot bind to requested volume {name:?}: {why}"))
            }),
        };
        if refusal.is_some() {
            ClaimOutcome::Wait(refusal)
        } else {
            ClaimOutcome::Act(Step::Bind(claim.clone(), volume))
        }
    }

    fn unmatched(&self, claim: &Claim, class: Option<&StorageClass>) -> ClaimOutcome {
        let annotations = &claim.meta.annotations;
        // An empty name asks for no class, so only an unset one gets the default.
        if claim.spec.storage_class_name.is_none()
            && annotations.get(CLASS_ANNOTATION).is_none()
            && let Some(default) = default_class(&self.classes)
        {
            return ClaimOutcome::Act(Step::SetClass(claim.clone(), default));
        }
        let failed = |message: String| Event::warning("ProvisioningFailed", message);
        ClaimOutcome::Wait(Some(match (claim::storage_class(claim), class) {
            ("", _) => Event::normal(
                "FailedBinding",
                "no persistent volumes available for this claim and no storage class is set",
            ),
            (_, Some(class)) if class.waits_for_consumer() && annotations.get(SELECTED_NODE).is_none() => {
                self.awaited_consumers(claim)
            }
            _ if !self.settings.dynamic_provisioning => return ClaimOutcome::Wait(None),
            (name, None) => failed(format!("storageclass.storage.k8s.io {name:?} not found")),
            (_, Some(class)) => {
                let name =
                    MigratedPlugin::of(&class.provisioner).map_or(class.provisioner.as_str(), |it| it.driver);
                if name.starts_with(IN_TREE_PREFIX) {
                    failed(format!("no volume plugin matched name: {name}"))
                } else if annotations.get(PROVISIONER[0]) != Some(name) {
                    return ClaimOutcome::Act(Step::SetProvisioner(claim.clone(), name.into()));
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
