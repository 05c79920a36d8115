//! The `run` command: the flags of every replica, and its listeners.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shoal_actors::{ControllerDefinition, Identity, Options, RateLimit, Runtime};
use shoal_connection::PreferredServer;
use shoal_shard::Peering;
use tracing::{info, warn};

use crate::admin::{self, AdminService};
use crate::config::kubeconfig::ClusterFlags;
use crate::server::addresses::{self, AdvertiseAddress};
use crate::server::auth::{AuthFlags, DelegatedAuth, ServerTls};
use crate::server::zpages::{self, ZPages};
use crate::server::{probes, secure};
use crate::telemetry::{LogFlags, TraceExport};

/// kube-controller-manager's default.
const DEFAULT_BURST: u32 = 30;

/// The flags of every replica.
#[derive(clap::Args)]
pub struct ReplicaFlags {
    /// The cluster and the ring.
    #[command(flatten)]
    pub target: ClusterFlags,
    /// This replica's name among its peers [default: the host's name]
    #[arg(long, value_name = "NAME")]
    identity: Option<Identity>,
    /// Where to serve peers, the admin API and the live page
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:10270")]
    pub(crate) grpc_bind: SocketAddr,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:10271")]
    pub(crate) http_bind: SocketAddr,
    /// The IP, or IP:PORT, at which peers reach this replica [default: from --grpc-bind, or the address that
    /// routes to the API server]
    #[arg(long, value_name = "ADDR")]
    advertise_address: Option<AdvertiseAddress>,
    /// Requests a second for each controller in this replica; 0 or less means no fixed limit [default: none]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    kube_api_qps: Option<f64>,
    /// Requests that may go at once within --kube-api-qps; no effect without it [default: 30]
    #[arg(long, value_name = "COUNT")]
    kube_api_burst: Option<u32>,
    /// How long peers wait for a silent replica before they take its partitions
    #[arg(long, value_name = "DURATION", default_value = "6s", value_parser = crate::config::duration::duration)]
    member_lease_duration: std::time::Duration,
    /// A file that only this replica and its restarts lock; after a crash, peers then need not wait for its Lease to expire
    #[arg(long, value_name = "FILE", env = "SHOAL_LOCK_FILE")]
    lock_file: Option<PathBuf>,
    /// An API server to try first, such as this node's; its certificate must be valid for the usual address
    #[arg(long, value_name = "HOST:PORT", env = "SHOAL_PREFERRED_SERVER")]
    preferred_server: Option<PreferredServer>,
    /// Plan everything and log each write that would follow, but write nothing and join no ring
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) shadow: bool,
    /// What to log, and how.
    #[command(flatten)]
    pub logs: LogFlags,
    #[command(flatten)]
    auth: AuthFlags,
}

impl ReplicaFlags {
    /// Runs `controllers` until `stop` completes. `adjust` sets the options that have no flag here.
    pub async fn serve(
        self,
        kube: Result<kube::Config>,
        controllers: Vec<ControllerDefinition>,
        adjust: impl FnOnce(&mut Options),
        pages: Option<ZPages>,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        self.logs.init()?;
        raise_file_limit();
        let (rate_limit, ring, mut kube) = (self.rate_limit()?, self.target.ring()?, kube?);
        self.preferred_server.iter().for_each(|server| server.apply_to(&mut kube));
        let identity = self.identity.map_or_else(host_name, Ok)?;
        let grpc = addresses::listen(self.grpc_bind, "--grpc-bind")?;
        let http = addresses::listen(self.http_bind, "--http-bind")?;
        let peering = Peering::new()?;
        // It only speeds up a failover, which is not worth a replica.
        if let Some(Err(error)) = self.lock_file.as_ref().map(|file| peering.lock(file)) {
            warn!(%error, "cannot use --lock-file, so after a crash peers will wait for the Lease to expire");
        }
        let tls = ServerTls::new(&self.auth, peering.certificate()?)?;
        let auth = Arc::new(DelegatedAuth::new(self.auth, &kube)?);
        let https =
            auth.flags.secure_address().map(|it| addresses::listen(it, "--secure-port")).transpose()?;
        let advertise = addresses::advertised(self.advertise_address, grpc.local_addr()?, &kube.cluster_url);
        info!(%identity, %ring, grpc = %advertise, http = %http.local_addr()?, "starting");

        let mut options = Options::new(kube, identity, grpc.try_clone()?, advertise);
        options.peering = Some(peering.clone());
        options.ring = ring;
        options.lease_duration = self.member_lease_duration;
        options.rate_limit = rate_limit;
        options.shadow = self.shadow;
        let traces = TraceExport::from_env(&options)?;
        options.spans = traces.sink();
        adjust(&mut options);
        let ring = options.ring.clone();
        let runtime = Runtime::new(options, controllers);
        let (admin, handle) = (AdminService::new(ring, runtime.handle(), peering), runtime.handle());
        let scraped = admin.clone();
        let probes = probes::routes(runtime.handle(), move || scraped.metrics());
        // Flags say more than probes and metrics do, so they are only on the port that checks its callers.
        let pages = pages.map(|pages| zpages::routes(pages, runtime.handle())).unwrap_or_default();
        let secure =
            https.map(|https| secure::serve(https, probes.clone().merge(pages), auth.clone(), tls.clone()));
        let run = async {
            runtime.run(stop).await?;
            handle.flush_history().await;
            Ok(())
        };
        tokio::select! {
            result = run => result,
            Err(error) = admin::serve(grpc, admin, auth, tls) => Err(error).context("cannot serve on --grpc-bind"),
            Err(error) = probes::serve(http, probes) => Err(error).context("cannot serve on --http-bind"),
            Some(Err(error)) = OptionFuture::from(secure) => Err(error).context("cannot serve on --secure-port"),
        }
    }

    pub(super) fn rate_limit(&self) -> Result<Option<RateLimit>> {
        let Some(qps) = self.kube_api_qps.filter(|qps| *qps > 0.0 || qps.is_nan()) else {
            if self.kube_api_burst.is_some() {
                warn!("--kube-api-burst has no effect without a positive --kube-api-qps");
            }
            return Ok(None);
        };
        let burst = self.kube_api_burst.unwrap_or(DEFAULT_BURST);
        let limit = RateLimit::new(qps, burst).with_context(|| {
            format!("--kube-api-qps={qps} with --kube-api-burst={burst} allows no requests; raise them")
        })?;
        Ok(Some(limit))
    }
}

/// A server without HTTP/2 takes a socket for each watch, and the usual soft limit is only 1,024 files.
fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    // macOS refuses an unlimited soft limit.
    let current = limit.current.map(|current| current.max(limit.maximum.unwrap_or(10_240)));
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, ..limit }) {
        warn!(%error, "cannot raise the limit on open files");
    }
}

fn host_name() -> Result<Identity> {
    let system = rustix::system::uname();
    system
        .nodename()
        .to_string_lossy()
        .parse()
        .context("the host's name cannot be the identity; pass --identity")
}
