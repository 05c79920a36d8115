//! PersistentVolumes.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::{
    Index, Kind, Meta, Name, Namespace, Object, Resource, SharedList, Terms, Text, Uid, Whole,
};

use super::disk::{BY_DISK, Disk, VolumeSource};
use super::quantity::{Amounts, Quantity};

/// Finds the volumes whose `claimRef` has that name.
pub const CLAIMED_BY: Index<(Namespace, Name)> = Index::new("claim");
/// Finds the volumes of that StorageClass which any claim may take.
pub const FREE_IN_CLASS: Index<str> = Index::new("free");
/// Finds the volumes or claims that use the VolumeAttributesClass of that name.
pub const WITH_ATTRIBUTES: Index<str> = Index::new("attributes");

/// Overrides `storageClassName`, on volumes and claims.
pub(crate) const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// A PersistentVolume. The built-in roles may change one only by PUT.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PersistentVolume {
    /// Its spec.
    pub spec: VolumeSpec,
    /// Its status.
    pub status: VolumeStatus,
}

/// A volume's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    /// Its size, as `storage`.
    pub capacity: Amounts,
    /// How it can be mounted.
    pub access_modes: SharedList<Text>,
    /// `Filesystem`, which is also what unset means, or `Block`.
    pub volume_mode: Option<Text>,
    /// Its StorageClass, unless an annotation overrides it: see [`storage_class`].
    pub storage_class_name: Option<Text>,
    /// Its VolumeAttributesClass.
    pub volume_attributes_class_name: Option<Text>,
    /// The claim that it is bound to or reserved for.
    pub claim_ref: Option<ClaimRef>,
    /// What becomes of it after its claim: `Retain`, `Delete` or `Recycle`.
    #[serde(rename = "persistentVolumeReclaimPolicy")]
    pub reclaim_policy: Text,
    /// Its storage.
    #[serde(flatten)]
    pub source: VolumeSource,
}

/// A volume's reference to a claim.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ClaimRef {
    /// The claim's namespace.
    pub namespace: Namespace,
    /// The claim's name.
    pub name: Name,
    /// Empty while the volume is only reserved for a claim of that name.
    pub uid: Uid,
}

/// A volume's status.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeStatus {
    /// Its phase.
    pub phase: VolumePhase,
}

/// Where a volume or a claim is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, Deserialize)]
pub enum VolumePhase {
    /// The volume is not bound.
    Available,
    /// It is bound.
    Bound,
    /// The volume's claim is gone.
    Released,
    /// The volume cannot be reclaimed.
    Failed,
    /// The claim's volume is gone.
    Lost,
    /// It is new, or the claim waits for a volume.
    #[default]
    #[serde(alias = "")]
    Pending,
    /// It is newer than this code.
    #[serde(other)]
    Unknown,
}

impl VolumePhase {
    /// Whether the volume or the claim is bound, or nobody can tell here that it is not.
    pub fn may_be_bound(self) -> bool {
        matches!(self, Self::Bound | Self::Unknown)
    }
}

impl ClaimRef {
    /// Whether it refers to `claim`.
    pub fn means(&self, claim: &Meta) -> bool {
        (&self.namespace, &self.name) == (&claim.namespace, &claim.name)
            && (self.uid.is_empty() || self.uid == claim.uid)
    }
}

impl PersistentVolume {
    /// Its size.
    pub fn size(&self) -> Quantity {
        self.spec.capacity.get("storage").unwrap_or_default()
    }

    /// Whether it is bound to exactly that claim, and not just reserved for one of its name.
    pub fn is_bound_to(&self, claim: &Meta) -> bool {
        self.spec.claim_ref.as_ref().is_some_and(|it| it.means(claim) && !it.uid.is_empty())
    }
}

/// The name of a volume's StorageClass; empty if it has none.
pub fn storage_class(volume: &Object<PersistentVolume>) -> &str {
    let annotated = volume.meta.annotations.get(CLASS_ANNOTATION);
    annotated.or(volume.spec.storage_class_name.as_deref()).unwrap_or_default()
}

/// What is attached for a volume, if anything.
pub fn disk_of(volume: &Object<PersistentVolume>) -> Option<Disk> {
    volume.spec.source.disk(&volume.meta.labels)
}

impl Kind for PersistentVolume {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<core::PersistentVolume>()
    }

    fn index(volume: &Object<Self>, terms: &mut Terms) {
        match &volume.spec.claim_ref {
            Some(claim) => terms.add(&CLAIMED_BY, &(claim.namespace.clone(), claim.name.clone())),
            None if volume.status.phase == VolumePhase::Available => {
                terms.add(&FREE_IN_CLASS, storage_class(volume))
            }
            None => {}
        }
        if let Some(class) = &volume.spec.volume_attributes_class_name {
            terms.add(&WITH_ATTRIBUTES, class);
        }
        if let Some(disk) = disk_of(volume) {
            terms.add(&BY_DISK, disk.name());
        }
    }
}
