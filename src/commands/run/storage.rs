//! kube-controller-manager's flags for the storage controllers.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use shoal_controllers::StorageSettings;

use shoal_operator::internal::duration;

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
}

impl StorageFlags {
    pub fn resolve(&self) -> Result<StorageSettings> {
        ensure!(!self.pvclaimbinder_sync_period.is_zero(), "--pvclaimbinder-sync-period must be more than 0");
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
    fn flags_become_settings() {
        let line = "--enable-dynamic-provisioning=false --disable-force-detach-on-timeout --pvclaimbinder-sync-period=3s";
        let settings = resolve(line).unwrap();
        assert!(!settings.dynamic_provisioning && !settings.force_detach_on_timeout);
        assert_eq!(settings.binder_retry, Duration::from_secs(3));
        let refusal = resolve("--pvclaimbinder-sync-period=0").unwrap_err().to_string();
        assert!(refusal.contains("--pvclaimbinder-sync-period"), "{refusal}");
    }
}
