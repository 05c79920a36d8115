//! The storage behind a volume, as far as attaching it to a node needs to know.

use serde::Deserialize;
use shoal_actors::{Index, Labels, Name, Text};

/// Finds the objects that have to do with the disk of that [`Disk::name`].
pub const BY_DISK: Index<str> = Index::new("disk");

const CSI_PREFIX: &str = "kubernetes.io/csi/";
const ISCSI_PREFIX: &str = "kubernetes.io/iscsi/";
const FC_PREFIX: &str = "kubernetes.io/fc/";

/// An in-tree volume plugin whose work has moved to a CSI driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MigratedPlugin {
    /// The plugin's name.
    pub plugin: &'static str,
    /// The driver's name.
    pub driver: &'static str,
}

pub(super) const EBS: MigratedPlugin =
    MigratedPlugin { plugin: "kubernetes.io/aws-ebs", driver: "ebs.csi.aws.com" };
pub(super) const GCE: MigratedPlugin =
    MigratedPlugin { plugin: "kubernetes.io/gce-pd", driver: "pd.csi.storage.gke.io" };
pub(super) const AZURE_DISK: MigratedPlugin =
    MigratedPlugin { plugin: "kubernetes.io/azure-disk", driver: "disk.csi.azure.com" };
const AZURE_FILE: MigratedPlugin =
    MigratedPlugin { plugin: "kubernetes.io/azure-file", driver: "file.csi.azure.com" };
const CINDER: MigratedPlugin =
    MigratedPlugin { plugin: "kubernetes.io/cinder", driver: "cinder.csi.openstack.org" };
pub(super) const VSPHERE: MigratedPlugin =
    MigratedPlugin { plugin: "kubernetes.io/vsphere-volume", driver: "csi.vsphere.vmware.com" };
pub(super) const PORTWORX: MigratedPlugin =
    MigratedPlugin { plugin: "kubernetes.io/portworx-volume", driver: "pxd.portworx.com" };

impl MigratedPlugin {
    /// The migration of the plugin of that name, if it has one.
    pub fn of(plugin: &str) -> Option<Self> {
        [EBS, GCE, AZURE_DISK, AZURE_FILE, CINDER, VSPHERE, PORTWORX]
            .into_iter()
            .find(|it| it.plugin == plugin)
    }
}

/// Something that is attached to a node before a kubelet mounts it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Disk(Name);

impl Disk {
    /// Reads a name from a node's status. `None` if it belongs to a plugin that shoal does not know.
    pub fn parse(name: &str) -> Option<Self> {
        let disk = Self(name.into());
        (disk.csi().is_some() || name.starts_with(ISCSI_PREFIX) || name.starts_with(FC_PREFIX))
            .then_some(disk)
    }

    /// What kubelets and KCM call it in a node's status.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// Its driver and handle. iSCSI and Fibre Channel have none: the kubelet attaches those, once told to.
    pub fn csi(&self) -> Option<(&str, &str)> {
        self.0.strip_prefix(CSI_PREFIX)?.split_once('^')
    }
}

/// The storage of a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum VolumeSource {
    /// A CSI driver's volume.
    Csi(Disk),
    /// An in-tree volume, with its ID, which a CSI driver serves.
    MigratedPlugin(MigratedPlugin, Name),
    /// An iSCSI or Fibre Channel device.
    Direct(Disk),
    /// Anything else.
    #[default]
    Other,
}

impl VolumeSource {
    /// Whether a PersistentVolume with these access modes may be attached to several nodes.
    pub fn is_shareable(&self, modes: &[Text]) -> bool {
        let has = |wanted: &str| modes.iter().any(|mode| mode == wanted);
        match self {
            // The in-tree plugin never had several writers, whatever a volume said, and its driver is told so.
            Self::MigratedPlugin(GCE, _) => {
                has("ReadOnlyMany") && !has("ReadWriteOnce") && !has("ReadWriteMany")
            }
            _ => modes.is_empty() || has("ReadWriteMany") || has("ReadOnlyMany"),
        }
    }

    /// What to attach, if anything. `labels` are those of the PersistentVolume.
    pub fn disk(&self, labels: &Labels) -> Option<Disk> {
        match self {
            Self::Csi(disk) | Self::Direct(disk) => Some(disk.clone()),
            Self::MigratedPlugin(AZURE_FILE, _) | Self::Other => None,
            Self::MigratedPlugin(GCE, name) => Some(csi_disk(GCE.driver, &gce_handle(name, labels))),
            // The long form is `aws://zone/id`.
            Self::MigratedPlugin(EBS, id) => {
                Some(csi_disk(EBS.driver, id.trim_end_matches('/').rsplit('/').next()?))
            }
            Self::MigratedPlugin(migrated, id) => Some(csi_disk(migrated.driver, id)),
        }
    }
}

fn csi_disk(driver: &str, handle: &str) -> Disk {
    Disk(format!("{CSI_PREFIX}{driver}^{handle}").into())
}

fn gce_handle(name: &str, labels: &Labels) -> String {
    let keys = ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"];
    let zones = keys.into_iter().filter_map(|key| labels.get(key)).find(|it| !it.is_empty());
    let zones = zones.unwrap_or("UNSPECIFIED");
    let place = match zones.split_once("__") {
        Some((zone, _)) => format!("regions/{}", zone.rsplit_once('-').map_or(zone, |(region, _)| region)),
        None => format!("zones/{zones}"),
    };
    format!("projects/UNSPECIFIED/{place}/disks/{name}")
}

/// The source fields of a volume in a pod or a PersistentVolume. One struct serves both, since flattening would make
/// the decoder buffer every volume of every pod.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct RawVolume {
    pub name: Name,
    pub persistent_volume_claim: Option<SourceFields>,
    pub ephemeral: Option<SourceFields>,
    pub secret: Option<MountedData>,
    pub config_map: Option<MountedData>,
    csi: Option<SourceFields>,
    aws_elastic_block_store: Option<SourceFields>,
    gce_persistent_disk: Option<SourceFields>,
    azure_disk: Option<SourceFields>,
    azure_file: Option<SourceFields>,
    cinder: Option<SourceFields>,
    vsphere_volume: Option<SourceFields>,
    portworx_volume: Option<SourceFields>,
    iscsi: Option<SourceFields>,
    fc: Option<SourceFields>,
}

/// The Secret or the ConfigMap that a volume shows.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct MountedData {
    #[serde(alias = "secretName")]
    pub name: Name,
    pub optional: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct SourceFields {
    /// What tells it from others of its type.
    #[serde(rename = "claimName", alias = "volumeHandle", alias = "volumeID", alias = "pdName")]
    #[serde(alias = "diskURI", alias = "volumePath", alias = "iqn")]
    pub id: Option<Name>,
    pub volume_claim_template: serde_json::Value,
    driver: Option<Text>,
    target_portal: Option<Name>,
    lun: i32,
    #[serde(rename = "targetWWNs")]
    targets: Vec<String>,
    wwids: Vec<String>,
    pub fs_type: Option<Name>,
    pub read_only: Option<bool>,
    pub partition: Option<i32>,
    /// Whether an Azure disk is `Managed`.
    pub kind: Option<Name>,
    pub caching_mode: Option<Name>,
    pub storage_policy_name: Option<Name>,
}

impl RawVolume {
    /// Its plugin and details, if it is an in-tree volume that a CSI driver serves.
    pub fn migrated(&self) -> Option<(MigratedPlugin, &SourceFields)> {
        let in_tree = [
            (EBS, &self.aws_elastic_block_store),
            (GCE, &self.gce_persistent_disk),
            (AZURE_DISK, &self.azure_disk),
            (AZURE_FILE, &self.azure_file),
            (CINDER, &self.cinder),
            (VSPHERE, &self.vsphere_volume),
            (PORTWORX, &self.portworx_volume),
        ];
        in_tree.into_iter().find_map(|(plugin, details)| Some((plugin, details.as_ref()?)))
    }
}

impl From<RawVolume> for VolumeSource {
    fn from(source: RawVolume) -> Self {
        let direct = |name: String| Self::Direct(Disk(name.into()));
        if let Some((plugin, details)) = source.migrated() {
            return Self::MigratedPlugin(plugin, details.id.clone().unwrap_or_default());
        }
        // A pod's own `csi` volume has no handle, and is never attached.
        if let Some(SourceFields { driver: Some(driver), id: Some(handle), .. }) = source.csi {
            Self::Csi(csi_disk(&driver, &handle))
        } else if let Some(SourceFields { target_portal: Some(portal), id: Some(iqn), lun, .. }) =
            source.iscsi
        {
            direct(format!("{ISCSI_PREFIX}{portal}:{iqn}:{lun}"))
        } else if let Some(SourceFields { targets, wwids, lun, .. }) = source.fc {
            match targets.is_empty() {
                true => direct(format!("{FC_PREFIX}[{}]", wwids.join(" "))),
                false => direct(format!("{FC_PREFIX}[{}]:{lun}", targets.join(" "))),
            }
        } else {
            Self::Other
        }
    }
}

impl<'de> Deserialize<'de> for VolumeSource {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RawVolume::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_name_that_is_read_is_kept_and_splits_without_loss() {
        let mut read = 0;
        for name in crate::testing::mutations("kubernetes.io/csi/a.example^pool^volume-1", 5000) {
            let Some(disk) = Disk::parse(&name) else { continue };
            let (driver, handle) = disk.csi().unwrap();
            assert_eq!([disk.name(), &format!("{CSI_PREFIX}{driver}^{handle}")], [&name; 2]);
            read += 1;
        }
        assert!((100..4900).contains(&read), "{read}");
    }

    #[test]
    fn disks_have_the_names_that_kubelets_use() {
        let gce = json!({"gcePersistentDisk": {"pdName": "d"}});
        let cases = [
            (json!({"csi": {"driver": "x.io", "volumeHandle": "a^b"}}), "", Some("csi/x.io^a^b")),
            (json!({"csi": {"driver": "x.io"}}), "", None),
            (
                json!({"awsElasticBlockStore": {"volumeID": "aws://z/vol-1"}}),
                "",
                Some("csi/ebs.csi.aws.com^vol-1"),
            ),
            (gce.clone(), "us-a", Some("csi/pd.csi.storage.gke.io^projects/UNSPECIFIED/zones/us-a/disks/d")),
            (gce, "us-a__us-b", Some("csi/pd.csi.storage.gke.io^projects/UNSPECIFIED/regions/us/disks/d")),
            (
                json!({"azureDisk": {"diskName": "d", "diskURI": "/s/d"}}),
                "",
                Some("csi/disk.csi.azure.com^/s/d"),
            ),
            (json!({"iscsi": {"targetPortal": "p:1", "iqn": "q", "lun": 2}}), "", Some("iscsi/p:1:q:2")),
            (json!({"fc": {"targetWWNs": ["a", "b"], "lun": 0}}), "", Some("fc/[a b]:0")),
            (json!({"fc": {"wwids": ["w"]}}), "", Some("fc/[w]")),
            (json!({"azureFile": {"shareName": "s"}}), "", None),
            (json!({"nfs": {"server": "s"}}), "", None),
        ];
        for (source, zones, expected) in cases {
            let labels = Labels::deserialize(json!({"topology.kubernetes.io/zone": zones})).unwrap();
            let disk = VolumeSource::deserialize(&source).unwrap().disk(&labels);
            assert_eq!(
                disk,
                expected.map(|it| Disk::parse(&format!("kubernetes.io/{it}")).unwrap()),
                "{source}"
            );
        }
    }
}
