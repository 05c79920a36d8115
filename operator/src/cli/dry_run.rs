//! A replica that dry-runs every key once, and serves nobody.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result};
use shoal_actors::inspect::DryRunReport;
use shoal_actors::{ControllerDefinition, Options, Runtime};

use super::ReplicaFlags;

impl ReplicaFlags {
    /// Dry-runs every key of `controllers`. The flags' ports stay free, as a real replica may have them.
    pub async fn dry_run_report(
        self,
        kube: kube::Config,
        controllers: Vec<ControllerDefinition>,
        adjust: impl FnOnce(&mut Options),
        stop: impl Future<Output = ()>,
    ) -> Result<DryRunReport> {
        let unused = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = unused.local_addr()?;
        let mut options = Options::new(kube, "check".parse()?, unused, address);
        options.ring = self.target.ring()?;
        options.rate_limit = self.rate_limit()?;
        adjust(&mut options);
        Runtime::new(options, controllers)
            .dry_run_report(stop)
            .await?
            .context("stopped before the check had ended")
    }
}
