//! PersistentVolumeClaims.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Index, Kind, Name, Object, Resource, Selector, SharedList, Terms, Text, Whole};

use super::quantity::{Amounts, Quantity};
use super::resources::Resources;
use super::volume::{CLASS_ANNOTATION, VolumePhase, WITH_ATTRIBUTES};
use crate::condition::Conditions;

/// Finds the claims that name that volume.
pub const ON_VOLUME: Index<str> = Index::new("volume");
/// Finds the claims of that StorageClass which have never been bound.
pub const UNBOUND_IN_CLASS: Index<str> = Index::new("unbound");
/// Finds the claims of that namespace whose deletion was asked for.
pub const IN_DELETION: Index<str> = Index::new("deleted");

/// The annotation that marks a claim as having been bound.
pub(crate) const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";

/// A PersistentVolumeClaim. The built-in roles may change one only by PUT.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PersistentVolumeClaim {
    /// Its spec.
    pub spec: ClaimSpec,
    /// Its status.
    pub status: ClaimStatus,
}

/// A claim's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    /// The volume that it has or asks for. It never changes once set.
    pub volume_name: Option<Name>,
    /// The ways in which its volume must be mountable.
    pub access_modes: SharedList<Text>,
    /// `Filesystem`, which is also what unset means, or `Block`.
    pub volume_mode: Option<Text>,
    /// The labels that its volume must have.
    pub selector: Option<Selector>,
    /// The size that it asks for, as `storage`.
    pub resources: Resources,
    /// Its StorageClass, unless an annotation overrides it: see [`storage_class`].
    pub storage_class_name: Option<Text>,
    /// The VolumeAttributesClass that it asks for.
    pub volume_attributes_class_name: Option<Text>,
}

/// A claim's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    /// Its phase.
    pub phase: VolumePhase,
    /// Its volume's access modes.
    pub access_modes: SharedList<Text>,
    /// The size that it has, as `storage`.
    pub capacity: Amounts,
    /// The size that an expansion has set aside, as `storage`.
    pub allocated_resources: Amounts,
    /// The VolumeAttributesClass that its volume has.
    pub current_volume_attributes_class_name: Option<Text>,
    /// The change of that class which is under way.
    pub modify_volume_status: Option<ModifyVolumeStatus>,
    /// Its conditions.
    pub conditions: Conditions,
}

/// A change of a volume's attributes.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ModifyVolumeStatus {
    /// The VolumeAttributesClass that it leads to.
    pub target_volume_attributes_class_name: Option<Text>,
}

impl PersistentVolumeClaim {
    /// The volume that it has or asks for, if any.
    pub fn volume_name(&self) -> Option<&Name> {
        self.spec.volume_name.as_ref().filter(|name| !name.is_empty())
    }

    /// The size that it asks for.
    pub fn request(&self) -> Quantity {
        self.spec.resources.requests.get("storage").unwrap_or_default()
    }

    /// The VolumeAttributesClasses that it asks for, has, or is moving to.
    pub fn attributes_classes(&self) -> impl Iterator<Item = &Text> {
        let target = self.status.modify_volume_status.iter();
        let target = target.flat_map(|it| &it.target_volume_attributes_class_name);
        let named = self.spec.volume_attributes_class_name.iter();
        named
            .chain(&self.status.current_volume_attributes_class_name)
            .chain(target)
            .filter(|it| !it.is_empty())
    }
}

/// The name of a claim's StorageClass; empty if it has none.
pub fn storage_class(claim: &Object<PersistentVolumeClaim>) -> &str {
    let annotated = claim.meta.annotations.get(CLASS_ANNOTATION);
    annotated.or(claim.spec.storage_class_name.as_deref()).unwrap_or_default()
}

/// Whether a claim has been bound, though it may have lost its volume since.
pub fn is_bound(claim: &Object<PersistentVolumeClaim>) -> bool {
    claim.meta.annotations.get(BIND_COMPLETED).is_some()
}

impl Kind for PersistentVolumeClaim {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::PersistentVolumeClaim>()
    }

    fn index(claim: &Object<Self>, terms: &mut Terms) {
        if let Some(volume) = claim.volume_name() {
            terms.add(&ON_VOLUME, volume);
        }
        if !is_bound(claim) {
            terms.add(&UNBOUND_IN_CLASS, storage_class(claim));
        }
        if claim.meta.is_terminating() {
            terms.add(&IN_DELETION, &claim.meta.namespace);
        }
        for class in claim.attributes_classes() {
            terms.add(&WITH_ATTRIBUTES, class);
        }
    }
}
