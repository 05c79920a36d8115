//! The volumes and ResourceClaims that a pod uses.

use std::sync::Arc;

use serde::Deserialize;
use shoal_actors::{Index, Labels, Meta, Name, Namespace, Object, SharedList, Terms, Text};

use super::disk::{BY_DISK, Disk, MountedData, RawVolume, VolumeSource};
use super::inline_volume::InlineVolume;
use super::pod::{ContainerStatus, Pod};

/// Finds the pods that use the PersistentVolumeClaim of that name.
pub const USING_CLAIM: Index<(Namespace, Name)> = Index::new("volume claim");
/// Finds the pods that use the ResourceClaim of that name.
pub const USING_DEVICES: Index<(Namespace, Name)> = Index::new("resource claim");
/// Finds the pods that use the ResourceClaimTemplate of that name.
pub const USING_TEMPLATE: Index<(Namespace, Name)> = Index::new("resource claim template");

/// Those of a pod's volumes that some controller acts on.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Option<Vec<RawVolume>>")]
pub struct Volumes {
    acted_on: SharedList<Volume>,
    /// The Secrets and ConfigMaps without which it cannot start.
    pub(super) required: SharedList<RequiredData>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum RequiredData {
    Secret(Name),
    ConfigMap(Name),
}

/// One of [`Volumes`].
#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Volume {
    /// The claim of that name.
    Claim(Name),
    /// A claim that is made for the pod.
    Ephemeral {
        /// The volume's name.
        name: Name,
        /// The claim's template, as JSON.
        template: Text,
    },
    /// A disk that the pod names itself, and its translation if a CSI driver serves it.
    Inline(Disk, Option<Arc<InlineVolume>>),
}

impl From<Option<Vec<RawVolume>>> for Volumes {
    fn from(sources: Option<Vec<RawVolume>>) -> Self {
        let required = |data: &Option<MountedData>| {
            Some(data.as_ref().filter(|it| it.optional != Some(true))?.name.clone())
        };
        let required = Vec::from_iter(sources.iter().flatten().filter_map(|source| {
            required(&source.secret)
                .map(RequiredData::Secret)
                .or_else(|| required(&source.config_map).map(RequiredData::ConfigMap))
        }));
        let volume =
            |mut source: RawVolume| match (source.persistent_volume_claim.take(), source.ephemeral.take()) {
                (Some(claim), _) => claim.id.map(Volume::Claim),
                (_, Some(it)) => Some(Volume::Ephemeral {
                    name: source.name,
                    template: it.volume_claim_template.to_string().into(),
                }),
                _ => {
                    let translated = InlineVolume::of(&source).map(Arc::new);
                    Some(Volume::Inline(VolumeSource::from(source).disk(&Labels::default())?, translated))
                }
            };
        Self {
            acted_on: Vec::from_iter(sources.into_iter().flatten().filter_map(volume)).into(),
            required: required.into(),
        }
    }
}

impl std::ops::Deref for Volumes {
    type Target = [Volume];
    fn deref(&self) -> &[Volume] {
        &self.acted_on
    }
}

impl Volume {
    /// The name of its claim, when it is a volume of `pod`.
    pub fn claim_name(&self, pod: &Meta) -> Option<Name> {
        match self {
            Self::Claim(name) => Some(name.clone()),
            Self::Ephemeral { name, .. } => Some(format!("{}-{name}", pod.name).into()),
            Self::Inline(..) => None,
        }
    }

    /// Whether `pod` uses `claim` through it. An ephemeral volume takes only a claim that was made for it.
    pub fn uses(&self, pod: &Meta, claim: &Meta) -> bool {
        self.claim_name(pod).as_ref() == Some(&claim.name)
            && (matches!(self, Self::Claim(_)) || claim.is_controlled_by(pod))
    }
}

/// An entry of a pod's `resourceClaims` or `resourceClaimStatuses`.
#[derive(Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceClaim {
    /// Its name within the pod.
    pub name: Text,
    /// Its ResourceClaim.
    pub resource_claim_name: Option<Name>,
    /// The template to make a ResourceClaim from.
    pub resource_claim_template_name: Option<Name>,
}

impl Pod {
    /// The ResourceClaims that it names, and those that were made for it.
    pub fn device_claims(&self) -> impl Iterator<Item = &Name> {
        let entries = self.spec.resource_claims.iter().chain(self.status.resource_claim_statuses.iter());
        entries.flat_map(|it| &it.resource_claim_name)
    }
}

/// Whether a pod still has a use for its volumes. One that is being deleted starts no container, so it has none
/// once no container runs. Only its node can say whether they are still mounted.
pub fn needs_volumes(pod: &Object<Pod>) -> bool {
    let mut containers = pod.container_statuses().chain(pod.status.ephemeral_container_statuses.iter());
    let may_run = |it: &ContainerStatus| it.state.terminated.is_none() && it.state.waiting.is_none();
    !pod.is_finished() && (!pod.meta.is_terminating() || containers.any(may_run))
}

pub(super) fn index(pod: &Object<Pod>, terms: &mut Terms) {
    let here = |name: &Name| (pod.meta.namespace.clone(), name.clone());
    for volume in pod.spec.volumes.iter() {
        if let Some(claim) = volume.claim_name(&pod.meta) {
            terms.add(&USING_CLAIM, &here(&claim));
        } else if let Volume::Inline(disk, _) = volume {
            terms.add(&BY_DISK, disk.name());
        }
    }
    pod.device_claims().for_each(|claim| terms.add(&USING_DEVICES, &here(claim)));
    for template in pod.spec.resource_claims.iter().flat_map(|it| &it.resource_claim_template_name) {
        terms.add(&USING_TEMPLATE, &here(template));
    }
}
