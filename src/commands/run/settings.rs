//! The flags that tune controllers. Their names and defaults are kube-controller-manager's.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use shoal_controllers::features::Features;
use shoal_controllers::{Listing, Settings, SliceLimits};
use shoal_operator::internal::{duration, period};

use super::shared_flags::{self, SharedFlags};
use super::{nodes, root_ca};

#[derive(clap::Args)]
#[command(next_help_heading = "Controllers")]
pub struct Flags {
    /// How often each autoscaler reads its metrics
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = period)]
    horizontal_pod_autoscaler_sync_period: Duration,
    /// How long a higher demand keeps a workload from being scaled down
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    horizontal_pod_autoscaler_downscale_stabilization: Duration,
    /// The share by which a metric may miss its target without a change of scale
    #[arg(long, value_name = "SHARE", default_value = "0.1", value_parser = share)]
    horizontal_pod_autoscaler_tolerance: f64,
    /// How long after a pod's start only CPU figures from after it became ready count
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    horizontal_pod_autoscaler_cpu_initialization_period: Duration,
    /// A pod that last became unready this soon after its start is taken never to have been ready
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    horizontal_pod_autoscaler_initial_readiness_delay: Duration,
    /// How often every quota is counted again, whether or not anything changed
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    resource_quota_sync_period: Duration,
    #[command(flatten)]
    nodes: nodes::Flags,
    /// The most endpoints that go into one EndpointSlice
    #[arg(long, value_name = "COUNT", default_value_t = SliceLimits::default().per_slice)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    max_endpoints_per_slice: u16,
    /// The most addresses of one Endpoints subset that are mirrored to EndpointSlices
    #[arg(long, value_name = "COUNT", default_value_t = SliceLimits::default().per_mirrored_subset)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    mirroring_max_endpoints_per_subset: u16,
    /// The PEM bundle that pods verify the API server with [default: the kubeconfig's]
    #[arg(long, value_name = "FILE")]
    root_ca_file: Option<OsString>,
    #[command(flatten)]
    credentials: super::identity::IdentityFlags,
    #[command(flatten)]
    storage: super::storage::StorageFlags,
    #[command(flatten)]
    cloud: super::cloud::CloudFlags,
}

impl Flags {
    /// Lists each controller, and whether it would run under these flags and a `--controllers` list. It reads no file.
    pub fn list_controllers(&self, features: Features, list: &[&str]) -> Result<Vec<Listing>> {
        self.cloud.is_static()?;
        let has_flag = |controller: &str| match controller {
            "certificatesigningrequest-signing-controller" => self.credentials.has_authority(),
            "serviceaccount-token-controller" => self.credentials.has_token_key(),
            "node-ipam-controller" => self.nodes.allocate_node_cidrs,
            _ => self.cloud.enables(controller),
        };
        Ok(shoal_controllers::list_controllers_with(features, has_flag, list)?)
    }

    /// The flags on which all replicas should agree, given what [`Flags::resolve`] made of them.
    pub fn shared(&self, settings: &Settings) -> Result<SharedFlags> {
        Ok(shared_flags::of_files(settings).into_iter().chain(self.nodes.shared()?).collect())
    }

    /// Reads the files that the flags name, and checks the values against each other.
    pub fn resolve(&self, kube: Option<&kube::Config>) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.identity = self.credentials.resolve()?;
        settings.storage = self.storage.resolve()?;
        settings.cloud = self.cloud.resolve()?;
        let autoscaler = &mut settings.autoscaler;
        autoscaler.sync_period = self.horizontal_pod_autoscaler_sync_period;
        autoscaler.downscale_stabilization = self.horizontal_pod_autoscaler_downscale_stabilization;
        autoscaler.tolerance = self.horizontal_pod_autoscaler_tolerance;
        autoscaler.cpu_initialization_period = self.horizontal_pod_autoscaler_cpu_initialization_period;
        autoscaler.initial_readiness_delay = self.horizontal_pod_autoscaler_initial_readiness_delay;
        settings.quota.sync_period = self.resource_quota_sync_period;
        settings.nodes = self.nodes.resolve()?;
        settings.slice_limits.per_slice = self.max_endpoints_per_slice;
        settings.slice_limits.per_mirrored_subset = self.mirroring_max_endpoints_per_subset;
        settings.root_ca = match self.root_ca_file.as_ref().filter(|file| !file.is_empty()) {
            Some(file) => Some(root_ca::read(file.as_ref())?),
            None => kube.and_then(root_ca::of_kubeconfig),
        };
        Ok(settings)
    }
}

fn share(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
    share.ok_or_else(|| "expected a number of 0 or more, such as 0.1".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_and_shares_that_cannot_work_are_refused() {
        assert!(period("0s").is_err() && period("1s").is_ok());
        assert!(["-0.1", "NaN", "inf", "10%"].iter().all(|text| share(text).is_err()) && share("0").is_ok());
    }
}
