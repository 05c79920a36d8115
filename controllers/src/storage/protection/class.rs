//! Keeps a VolumeAttributesClass while a volume or a claim names it.

use std::sync::Arc;

use k8s_openapi::api::storage::v1 as storage;
use serde::Deserialize;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Kind, LiveList, Meta, Namespace, Object, Reader,
    ReconcileRequest, Resource, Verb, Whole, Writer,
};

use super::{Step, Steps, execute, is_held, protect};
use crate::storage::key_of;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::volume::{PersistentVolume, WITH_ATTRIBUTES};

const CLASS_FINALIZER: &str = "kubernetes.io/vac-protection";

#[derive(Debug, Deserialize)]
struct AttributesClass {}

impl Kind for AttributesClass {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<storage::VolumeAttributesClass>()
    }
}

pub fn class_definition() -> ControllerDefinition {
    const NAME: &str = "volumeattributesclass-protection-controller";
    ControllerDefinition::new(NAME, |setup| {
        setup.requires::<AttributesClass>(&[Verb::UPDATE]);
        let key = |class: &shoal_actors::Text| key_of::<AttributesClass>(&Namespace::default(), class);
        let volumes = setup.watches::<PersistentVolume>(move |change, keys| {
            keys.extend(change.old.iter().flat_map(|it| &it.spec.volume_attributes_class_name).map(key));
        });
        let claims = setup.watches::<PersistentVolumeClaim>(move |change, keys| {
            keys.extend(change.old.iter().flat_map(|claim| claim.attributes_classes()).map(key));
        });
        AttributesClassProtection { classes: setup.reconciles(), volumes, claims }
    })
}

struct AttributesClassProtection {
    classes: Cache<AttributesClass>,
    volumes: Cache<PersistentVolume>,
    claims: Cache<PersistentVolumeClaim>,
}

/// A class that seemed unused, and all volumes and claims as they were after that.
struct ClassUsers {
    class: Arc<Object<AttributesClass>>,
    volumes: LiveList<PersistentVolume>,
    claims: LiveList<PersistentVolumeClaim>,
}

impl AttributesClassProtection {
    fn seems_unused(&self, class: &Meta) -> bool {
        is_held(class, CLASS_FINALIZER)
            && self.volumes.find(&WITH_ATTRIBUTES, &class.name).is_empty()
            && self.claims.find(&WITH_ATTRIBUTES, &class.name).is_empty()
    }
}

impl Controller for AttributesClassProtection {
    type Facts = Option<ClassUsers>;
    type Plan = Steps<AttributesClass>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        let Some(class) = self.classes.at(&request.key).filter(|class| self.seems_unused(&class.meta)) else {
            return Ok(None);
        };
        let everywhere = Namespace::default();
        let volumes = live.list_now(&self.volumes, &everywhere, "").await?;
        Ok(Some(ClassUsers { class, volumes, claims: live.list_now(&self.claims, &everywhere, "").await? }))
    }

    fn plan(&self, request: &ReconcileRequest, users: Self::Facts) -> Result<Self::Plan, Error> {
        let Some(ClassUsers { class, volumes, claims }) = users else {
            return Ok(protect(&self.classes, &request.key, CLASS_FINALIZER));
        };
        let is_it = |name: &shoal_actors::Text| name.as_str() == class.meta.name.as_str();
        let no_volume = volumes.none(|volume| volume.spec.volume_attributes_class_name.iter().any(is_it));
        let no_claim = claims.none(|claim| claim.attributes_classes().any(is_it));
        let evidence = no_volume.and(no_claim).filter(|_| self.seems_unused(&class.meta));
        Ok(Vec::from_iter(evidence.map(|evidence| (class, Step::RemoveUnused(evidence)))))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        execute(plan, CLASS_FINALIZER, writer).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::storage::fixtures::*;
    use crate::storage::protection::tests::held;
    use crate::testing::{merged, object, time};

    #[test]
    fn a_class_goes_only_once_a_live_read_finds_no_user() {
        let user = merged(claim("c", "1"), json!({"status": {"currentVolumeAttributesClassName": "gold"}}));
        let tuned = spec(volume("v", "1"), json!({"volumeAttributesClassName": "gold"}));
        let cases = [
            // A cached claim, and the claim and the volume that a live list has, if one was made.
            (None, Some((None, None)), 1),
            (None, None, 0),
            (Some(&user), Some((None, None)), 0),
            (None, Some((Some(&user), None)), 0),
            (None, Some((None, Some(&tuned))), 0),
        ];
        let request =
            ReconcileRequest::new(key_of::<AttributesClass>(&Namespace::default(), "gold"), time(0));
        let class = held(json!({"metadata": {"name": "gold"}}), CLASS_FINALIZER);
        for (cached, live, writes) in cases {
            let users = live.map(|(claim, volume)| ClassUsers {
                class: object(class.clone()),
                claims: LiveList::assumed(claim.cloned().map(object)),
                volumes: LiveList::assumed(volume.cloned().map(object)),
            });
            let classes = AttributesClassProtection {
                classes: cache([class.clone()]),
                volumes: Cache::default(),
                claims: cache(cached.cloned()),
            };
            assert_eq!(classes.plan(&request, users).unwrap().len(), writes, "{cached:?} {live:?}");
        }
    }
}
