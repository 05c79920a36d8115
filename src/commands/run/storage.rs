//! kube-controller-manager's flags for the storage controllers.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use shoal_controllers::StorageSettings;
use tracing::warn;

use shoal_operator::internal::duration;

const RECYCLER_FLAGS: [&str; 6] = [
    "pv-recycler-increment-timeout-nfs",
    "pv-recycler-minimum-timeout-hostpath",
    "pv-recycler-minimum-timeout-nfs",
    "pv-recycler-pod-template-filepath-hostpath",
    "pv-recycler-pod-template-filepath-nfs",
    "pv-recycler-timeout-increment-hostpath",
];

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
    #[arg(long, hide = true, alias = "disable-attach-detach-reconcile-sync")]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    attach_detach_reconcile_sync_period: Vec<String>,
    #[arg(long = "flex-volume-plugin-dir", hide = true, aliases = RECYCLER_FLAGS)]
    in_tree_plugins: Vec<String>,
}

impl StorageFlags {
    pub fn resolve(&self) -> Result<StorageSettings> {
        ensure!(
            !self.enable_hostpath_provisioner,
            "shoal has no host-path provisioner; drop --enable-hostpath-provisioner, and run a CSI driver"
        );
        ensure!(!self.pvclaimbinder_sync_period.is_zero(), "--pvclaimbinder-sync-period must be more than 0");
        if !self.attach_detach_reconcile_sync_period.is_empty() {
            warn!(
                "--attach-detach-reconcile-sync-period and --disable-attach-detach-reconcile-sync have no \
                 effect; shoal watches every VolumeAttachment"
            );
        }
        if !self.in_tree_plugins.is_empty() {
            warn!(
                "--flex-volume-plugin-dir and --pv-recycler-* have no effect; shoal runs no in-tree plugin"
            );
        }
        let mut settings = StorageSettings::default();
        settings.dynamic_provisioning = self.enable_dynamic_provisioning;
        settings.binder_retry = self.pvclaimbinder_sync_period;
        settings.force_detach_on_timeout = !self.disable_force_detach_on_timeout;
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn resolve(line: &str) -> Result<StorageSettings> {
        let command = StorageFlags::augment_args(clap::Command::new("run").no_binary_name(true));
        StorageFlags::from_arg_matches(&command.try_get_matches_from(line.split(' '))?)?.resolve()
    }

    #[test]
    fn flags_are_honoured_accepted_or_refused_by_name() {
        let settings = resolve(
            "--enable-dynamic-provisioning=false --disable-force-detach-on-timeout \
             --pvclaimbinder-sync-period=3s --disable-attach-detach-reconcile-sync \
             --attach-detach-reconcile-sync-period=1m --flex-volume-plugin-dir=/x \
             --pv-recycler-minimum-timeout-nfs=1",
        )
        .unwrap();
        assert!(!settings.dynamic_provisioning && !settings.force_detach_on_timeout);
        assert_eq!(settings.binder_retry, Duration::from_secs(3));
        for flag in ["--enable-hostpath-provisioner=true", "--pvclaimbinder-sync-period=0"] {
            let (name, _) = flag.split_once('=').unwrap();
            assert!(resolve(flag).unwrap_err().to_string().contains(name), "{flag}");
        }
    }
}
