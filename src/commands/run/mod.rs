//! `shoal run`: one replica.

mod addresses;
mod cloud;
mod identity;
mod nodes;
mod probes;
mod root_ca;
mod settings;
mod storage;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use clap::ArgAction;
use shoal_actors::{Identity, Options, RateLimit, Runtime};
use tracing::{info, warn};

use self::addresses::Advertise;
use crate::kubeconfig::Target;
use crate::{logging, signals};

/// kube-controller-manager's default.
const DEFAULT_BURST: u32 = 30;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// This replica's name among its peers [default: the host's name]
    #[arg(long, value_name = "NAME")]
    identity: Option<Identity>,
    /// Where to serve peers
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:10270")]
    grpc_bind: SocketAddr,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:10271")]
    http_bind: SocketAddr,
    /// The IP, or IP:PORT, at which peers reach this replica [default: from --grpc-bind, or the address that
    /// routes to the API server]
    #[arg(long, value_name = "ADDR")]
    advertise_address: Option<Advertise>,
    /// The controllers to run: `*` for the default ones, NAME to add one, -NAME to remove one
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "*", allow_hyphen_values = true)]
    controllers: Vec<String>,
    /// Hold kube-controller-manager's Lease, and wait while a stock one holds it
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    leader_elect: bool,
    /// Act as each controller's own ServiceAccount in kube-system
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    use_service_account_credentials: bool,
    /// Requests a second for each controller in this replica; 0 or less means no fixed limit [default: none]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    kube_api_qps: Option<f64>,
    /// Requests that may go at once within --kube-api-qps; no effect without it [default: 30]
    #[arg(long, value_name = "COUNT")]
    kube_api_burst: Option<u32>,
    /// How long peers wait for a silent replica before they take its partitions
    #[arg(long, value_name = "DURATION", default_value = "6s", value_parser = settings::duration)]
    member_lease_duration: std::time::Duration,
    #[command(flatten)]
    settings: settings::Flags,
}

pub async fn run(args: Args) -> Result<()> {
    let stop = signals::stop_requested()?;
    logging::init()?;
    // A fault in the flags is reported before one in the kubeconfig.
    let kube = args.target.config().await;
    let available = shoal_controllers::all(&args.settings.resolve(kube.as_ref().ok())?);
    let selection = shoal_controllers::select(available, &args.controllers)?;
    let (rate_limit, ring, kube) = (args.rate_limit()?, args.target.ring()?, kube?);
    let identity = args.identity.map_or_else(host_name, Ok)?;
    let grpc = addresses::listen(args.grpc_bind, "--grpc-bind")?;
    let http = addresses::listen(args.http_bind, "--http-bind")?;
    let advertise = addresses::advertised(args.advertise_address, grpc.local_addr()?, &kube.cluster_url);
    info!(%identity, %ring, grpc = %advertise, http = %http.local_addr()?, "starting");

    let mut options = Options::new(kube, identity, grpc, advertise);
    options.ring = ring;
    options.lease_duration = args.member_lease_duration;
    options.leader_elect = args.leader_elect;
    options.service_account_credentials = args.use_service_account_credentials;
    options.rate_limit = rate_limit;
    if args.leader_elect && !selection.unserved.is_empty() {
        let controllers = selection.unserved.join(",");
        warn!(
            controllers,
            "holding kube-controller-manager's Lease stops all of it, so nobody will run these"
        );
        options.unserved = selection.unserved.into_iter().map(Into::into).collect();
    }
    let runtime = Runtime::new(options, selection.controllers);
    let probes = probes::serve(http, runtime.monitor());
    tokio::select! {
        result = runtime.run(stop) => Ok(result?),
        result = probes => result.context("cannot serve on --http-bind"),
    }
}

impl Args {
    fn rate_limit(&self) -> Result<Option<RateLimit>> {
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

fn host_name() -> Result<Identity> {
    let system = rustix::system::uname();
    system
        .nodename()
        .to_string_lossy()
        .parse()
        .context("the host's name cannot be the identity; pass --identity")
}
