//! kube-controller-manager's flags for the storage controllers.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use shoal_controllers::{Recycler, StorageSettings};

use shoal_operator::internal::duration;
use tracing::warn;

#[derive(clap::Args)]
pub struct StorageFlags {
    /// Hand claims that match no volume to their class's provisioner
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    enable_dynamic_provisioning: bool,
    /// The longest wait before the volume binder repeats a write that failed
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = duration)]
    pvclaimbinder_sync_period: Duration,
    /// Never detach a volume that a node may have mounted, unless the node is out of service
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    disable_force_detach_on_timeout: bool,
    /// A Pod that empties an NFS volume, in place of the built-in one. Its first volume is replaced
    #[arg(long, value_name = "FILE")]
    pv_recycler_pod_template_filepath_nfs: Option<String>,
    /// The least time that it gets
    #[arg(long, value_name = "SECONDS", default_value_t = 300, allow_negative_numbers = true)]
    pv_recycler_minimum_timeout_nfs: i64,
    /// The time that it gets for each GiB
    #[arg(long, value_name = "SECONDS", default_value_t = 30, allow_negative_numbers = true)]
    pv_recycler_increment_timeout_nfs: i64,
    /// A Pod that empties a host path volume, in place of the built-in one. Its first volume is replaced
    #[arg(long, value_name = "FILE")]
    pv_recycler_pod_template_filepath_hostpath: Option<String>,
    /// The least time that it gets
    #[arg(long, value_name = "SECONDS", default_value_t = 60, allow_negative_numbers = true)]
    pv_recycler_minimum_timeout_hostpath: i64,
    /// The time that it gets for each GiB
    #[arg(long, value_name = "SECONDS", default_value_t = 30, allow_negative_numbers = true)]
    pv_recycler_timeout_increment_hostpath: i64,
}

/// `None` if the template cannot be used: the built-in pod may remove what the operator's would keep.
fn with_template(recycler: Recycler, volume_type: &str, path: Option<&str>) -> Option<Recycler> {
    let Some(path) = path.filter(|path| !path.is_empty()) else { return Some(recycler) };
    let read = || anyhow::Ok(recycler.with_template(&std::fs::read_to_string(path)?)?);
    let log_warning = |error: &anyhow::Error| {
        let flag = format!("--pv-recycler-pod-template-filepath-{volume_type}={path:?}");
        warn!("{flag} cannot be used, so no such volume is recycled: {error}");
    };
    read().inspect_err(log_warning).ok()
}

impl StorageFlags {
    pub fn resolve(&self) -> Result<StorageSettings> {
        ensure!(!self.pvclaimbinder_sync_period.is_zero(), "--pvclaimbinder-sync-period must be more than 0");
        let mut settings = StorageSettings::default();
        settings.dynamic_provisioning = self.enable_dynamic_provisioning;
        settings.binder_retry = self.pvclaimbinder_sync_period;
        settings.force_detach_on_timeout = !self.disable_force_detach_on_timeout;
        settings.nfs_recycler = with_template(
            Recycler::new(self.pv_recycler_minimum_timeout_nfs, self.pv_recycler_increment_timeout_nfs),
            "nfs",
            self.pv_recycler_pod_template_filepath_nfs.as_deref(),
        );
        settings.host_path_recycler = with_template(
            Recycler::new(
                self.pv_recycler_minimum_timeout_hostpath,
                self.pv_recycler_timeout_increment_hostpath,
            ),
            "hostpath",
            self.pv_recycler_pod_template_filepath_hostpath.as_deref(),
        );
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
    fn flags_become_settings() {
        let line = "--enable-dynamic-provisioning=false --disable-force-detach-on-timeout --pvclaimbinder-sync-period=3s";
        let settings = resolve(line).unwrap();
        assert!(!settings.dynamic_provisioning && !settings.force_detach_on_timeout);
        assert_eq!(settings.binder_retry, Duration::from_secs(3));
        let refusal = resolve("--pvclaimbinder-sync-period=0").unwrap_err().to_string();
        assert!(refusal.contains("--pvclaimbinder-sync-period"), "{refusal}");
    }

    #[test]
    fn a_recycler_whose_template_cannot_be_read_is_off() {
        let line = "--pv-recycler-pod-template-filepath-nfs=/no/such/file \
                    --pv-recycler-pod-template-filepath-hostpath= --pv-recycler-minimum-timeout-hostpath=7";
        let settings = resolve(line).unwrap();
        assert!(settings.nfs_recycler.is_none());
        assert_eq!(settings.host_path_recycler.unwrap().minimum_timeout, 7);
    }
}
