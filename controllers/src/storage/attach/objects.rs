//! VolumeAttachments and CSIDrivers.

use k8s_openapi::api::storage::v1 as storage;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use shoal_actors::{Index, Kind, Labels, Name, Object, Resource, Slim, Terms, Text};

use crate::views::disk::{BY_DISK, Disk, VolumeSource};

/// Finds the attachments of the PersistentVolume of that name.
pub const OF_VOLUME: Index<str> = Index::new("volume");
/// Finds the attachments to the node of that name.
pub const TO_NODE: Index<str> = Index::new("node");

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct VolumeAttachment {
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub node_name: Text,
    pub source: Source,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Source {
    pub persistent_volume_name: Option<Name>,
    inline_volume_spec: Option<VolumeSource>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub attached: bool,
    pub attach_error: Option<VolumeError>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeError {
    pub message: Box<str>,
}

impl VolumeAttachment {
    /// Its disk, if a pod and not a PersistentVolume names that.
    pub fn inline_disk(&self) -> Option<Disk> {
        self.spec.source.inline_volume_spec.as_ref()?.disk(&Labels::default())
    }
}

impl Kind for VolumeAttachment {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<storage::VolumeAttachment>()
    }

    fn index(attachment: &Object<Self>, terms: &mut Terms) {
        terms.add(&TO_NODE, &attachment.spec.node_name);
        if let Some(volume) = &attachment.spec.source.persistent_volume_name {
            terms.add(&OF_VOLUME, volume);
        } else if let Some(disk) = attachment.inline_disk() {
            terms.add(&BY_DISK, disk.name());
        }
    }
}

/// The name under which the kubelet looks for the attachment of a CSI disk.
pub fn attachment_name(disk: &Disk, node: &str) -> Option<Name> {
    let (driver, handle) = disk.csi()?;
    Some(format!("csi-{}", hex::encode(Sha256::digest([handle, driver, node].concat()))).into())
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CsiDriver {
    pub spec: CsiDriverSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiDriverSpec {
    pub attach_required: Option<bool>,
    pub se_linux_mount: bool,
}

impl Kind for CsiDriver {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<storage::CSIDriver>()
    }
}
