//! Hands a claim that asks for more room to the CSI resizer.
//!
//! The counterpart of KCM's `persistentvolume-expander-controller`. Unlike KCM, it does not expand a FlexVolume
//! itself.

use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Meta, Patch, ReconcileRequest, Verb, Writer,
};

use super::{PRE_RESIZE_CAPACITY, key_of, named};
use crate::events::EventDeduplicator;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::disk::VolumeSource;
use crate::views::volume::{PersistentVolume, VolumePhase};

/// Names the driver that resizes a migrated in-tree volume.
const RESIZER: &str = "volume.kubernetes.io/storage-resizer";

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("persistentvolume-expander-controller", |setup| {
        setup.requires::<PersistentVolumeClaim>(&[Verb::PATCH_STATUS]);
        let volumes = setup.watches::<PersistentVolume>(|change, keys| {
            let claim = change.new.and_then(|volume| volume.spec.claim_ref.as_ref());
            keys.extend(claim.map(|it| key_of::<PersistentVolumeClaim>(&it.namespace, &it.name)));
        });
        VolumeExpander { claims: setup.reconciles(), volumes }
    })
    .account("expand-controller")
    .event_source("volume_expand")
}

struct VolumeExpander {
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
}

#[derive(Debug, Default)]
struct Plan {
    resizer: Option<(Meta, &'static str)>,
    events: EventDeduplicator,
}

impl VolumeExpander {
    fn plan_claim(&self, request: &ReconcileRequest) -> Option<Plan> {
        let claim = self.claims.at(&request.key).filter(|claim| claim.status.phase == VolumePhase::Bound)?;
        let volume = named(&self.volumes, claim.volume_name()?).filter(|it| it.is_bound_to(&claim.meta))?;
        let grows = Some(claim.request()) > claim.status.capacity.get("storage");
        if !grows && volume.meta.annotations.get(PRE_RESIZE_CAPACITY).is_none() {
            return None;
        }
        let mut plan = Plan::default();
        let message = match volume.spec.source {
            VolumeSource::MigratedPlugin(to, _) => {
                let unnamed = claim.meta.annotations.get(RESIZER) != Some(to.driver);
                plan.resizer = unnamed.then(|| (claim.meta.clone(), to.driver));
                format!(
                    "CSI migration enabled for {}; waiting for external resizer to expand the pvc",
                    to.plugin
                )
            }
            _ => "waiting for an external controller to expand this PVC".to_owned(),
        };
        plan.events.add(request.memory(), &claim.meta, Event::normal("ExternalExpanding", message));
        Some(plan)
    }
}

impl Controller for VolumeExpander {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Plan, Error> {
        Ok(self.plan_claim(request).unwrap_or_default())
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        plan.events.emit_repeating(writer).remember(writer);
        if let Some((claim, driver)) = plan.resizer {
            // The role may patch only the status subresource, which accepts changes of annotations too.
            let patch = Patch::merge(json!({"metadata": {"annotations": {RESIZER: driver}}}));
            writer.patch(&claim, patch.of_status()).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::fixtures::*;
    use crate::testing::time;

    #[test]
    fn a_claim_that_grows_waits_for_its_resizer() {
        let grown = spec(bound_claim(), json!({"resources": {"requests": {"storage": "2Gi"}}}));
        let in_tree = spec(bound_volume(), json!({"csi": null, "cinder": {"volumeID": "a"}}));
        let cinder = "cinder.csi.openstack.org";
        let cases = [
            (bound_claim(), bound_volume(), 0, None),
            (grown.clone(), bound_volume(), 1, None),
            (grown.clone(), volume("v", "1Gi"), 0, None),
            (grown.clone(), in_tree.clone(), 1, Some(cinder)),
            (annotated(grown, RESIZER, cinder), in_tree, 1, None),
        ];
        let request = ReconcileRequest::new(key_of::<PersistentVolumeClaim>(&"shop".into(), "c"), time(0));
        for (index, (claim, volume, events, resizer)) in cases.into_iter().enumerate() {
            let plan = VolumeExpander { claims: cache([claim]), volumes: cache([volume]) }
                .plan(&request, ())
                .unwrap();
            assert_eq!((plan.events.unsent.len(), plan.resizer.map(|it| it.1)), (events, resizer), "{index}");
        }
    }
}
