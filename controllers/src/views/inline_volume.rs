//! Translates an in-tree cloud disk that a pod names itself for the CSI driver that serves it.

use serde_json::{Value, json};
use shoal_actors::{Labels, Name};

use super::disk::{AZURE_DISK, Disk, EBS, GCE, PORTWORX, RawVolume, VSPHERE, VolumeSource};

/// What stands in for the PersistentVolume that such a disk lacks.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct InlineVolume {
    /// What Events call it.
    pub name: Name,
    /// Whether it may be attached to several nodes.
    pub shareable: bool,
    disk: Disk,
    read_only: bool,
    fs_type: Option<Name>,
    attributes: Vec<(&'static str, String)>,
}

impl InlineVolume {
    /// `None` if no CSI driver attaches it.
    pub(super) fn of(source: &RawVolume) -> Option<Self> {
        let (plugin, details) = source.migrated()?;
        let id = details.id.clone()?;
        let disk = VolumeSource::MigratedPlugin(plugin, id.clone()).disk(&Labels::default())?;
        let (driver, handle) = disk.csi()?;
        let (read_only, partition) = (details.read_only == Some(true), details.partition.unwrap_or(0));
        let given = |key, value: &Option<Name>| value.as_ref().map(|value| (key, value.to_string()));
        let attributes = match plugin {
            EBS => vec![("partition", partition.to_string())],
            GCE => vec![("partition", if partition == 0 { String::new() } else { partition.to_string() })],
            AZURE_DISK if details.kind.iter().any(|kind| !kind.eq_ignore_ascii_case("Managed")) => {
                return None;
            }
            AZURE_DISK => {
                let options =
                    [given("cachingmode", &details.caching_mode), given("fstype", &details.fs_type)];
                options.into_iter().flatten().chain([("kind", "Managed".to_owned())]).collect()
            }
            VSPHERE => Vec::from_iter(given("storagepolicyname", &details.storage_policy_name)),
            _ => Vec::new(),
        };
        let name = match plugin {
            AZURE_DISK => id,
            GCE => format!("{driver}-{id}").into(),
            _ => format!("{driver}-{handle}").into(),
        };
        Some(Self {
            name,
            shareable: read_only && matches!(plugin, GCE | PORTWORX),
            // Portworx's driver learns this from the access mode alone.
            read_only: read_only && plugin != PORTWORX,
            fs_type: details.fs_type.clone(),
            disk,
            attributes,
        })
    }

    /// The `inlineVolumeSpec` of its VolumeAttachment.
    pub fn spec(&self) -> Value {
        let (driver, handle) = self.disk.csi().unzip();
        let csi = json!({
            "driver": driver, "volumeHandle": handle, "readOnly": self.read_only, "fsType": self.fs_type,
            "volumeAttributes": Value::from_iter(self.attributes.iter().cloned()),
        });
        let mode = if self.shareable { "ReadOnlyMany" } else { "ReadWriteOnce" };
        json!({"csi": csi, "accessModes": [mode], "volumeMode": "Filesystem"})
    }
}
