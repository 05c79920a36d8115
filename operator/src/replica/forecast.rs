//! A replica that looks once at what it would do, and serves nobody.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result};
use shoal_actors::inspect::Forecast;
use shoal_actors::{Definition, Options, Runtime};

use super::ReplicaFlags;

impl ReplicaFlags {
    /// Rehearses every key of `controllers`. The flags' ports stay free, as a real replica may have them.
    pub async fn forecast(
        self,
        kube: kube::Config,
        controllers: Vec<Definition>,
        adjust: impl FnOnce(&mut Options),
        stop: impl Future<Output = ()>,
    ) -> Result<Forecast> {
        let unused = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = unused.local_addr()?;
        let mut options = Options::new(kube, "check".parse()?, unused, address);
        options.ring = self.target.ring()?;
        options.rate_limit = self.rate_limit()?;
        adjust(&mut options);
        Runtime::new(options, controllers).forecast(stop).await?.context("stopped before the check had ended")
    }
}
