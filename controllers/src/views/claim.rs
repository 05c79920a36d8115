//! PersistentVolumeClaims.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{Kind, Object, Resource, Text, Whole};

use super::quantity::Amounts;
use super::resources::Resources;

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
    /// The size that an expansion has set aside, as `storage`.
    pub allocated_resources: Amounts,
    /// The VolumeAttributesClass that its volume has.
    pub current_volume_attributes_class_name: Option<Text>,
    /// The change of that class which is under way.
    pub modify_volume_status: Option<Modification>,
}

/// A change of a volume's attributes.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Modification {
    /// The VolumeAttributesClass that it leads to.
    pub target_volume_attributes_class_name: Option<Text>,
}

impl PersistentVolumeClaim {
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
    let annotated = claim.meta.annotations.get("volume.beta.kubernetes.io/storage-class");
    annotated.or(claim.spec.storage_class_name.as_deref()).unwrap_or_default()
}

impl Kind for PersistentVolumeClaim {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::PersistentVolumeClaim>()
    }
}
