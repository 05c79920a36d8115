//! kube-controller-manager's flags for the storage controllers.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use shoal_controllers::StorageSettings;

use super::settings::duration;

#[derive(clap::Args)]
pub struct StorageFlags {
    /// Hand claims that match no volume to their class's provisioner
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    enable_dynamic_provisioning: bool,
    /// The longest wait before the volume binder repeats a write that failed
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = duration)]
    pvclaimbinder_sync_period: Duration,
    /// Never detach a volume that a node may have mounted, unless the node is out of service or deleted
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    disable_force_detach_on_timeout: bool,
    #[arg(long, hide = true, default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    enable_hostpath_provisioner: bool,
}

impl StorageFlags {
    pub fn resolve(&self) -> Result<StorageSettings> {
        ensure!(
            !self.enable_hostpath_provisioner,
            "shoal has no host-path provisioner; drop --enable-hostpath-provisioner, and run a CSI driver"
        );
        ensure!(!self.pvclaimbinder_sync_period.is_zero(), "--pvclaimbinder-sync-period must be more than 0");
        let mut settings = StorageSettings::default();
        settings.dynamic_provisioning = self.enable_dynamic_provisioning;
        settings.binder_retry = self.pvclaimbinder_sync_period;
        settings.force_detach_on_timeout = !self.disable_force_detach_on_timeout;
        Ok(settings)
    }
}
