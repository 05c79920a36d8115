//! One replica: wires caches, actors and the mesh together, and runs them until told to stop.

mod controller_actor;
mod host;
mod key_actor;
mod preflight;
mod queue;
mod site;
mod tenure;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actix::Actor;
use futures::future::join_all;
use shoal_shard::{ControllerName, Identity, Mesh, MeshConfig, MeshError, RingId};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tracing::info;

use self::controller_actor::ControllerActor;
use self::host::Host;
pub(crate) use self::site::{Arbiters, Load, Reconcile, Site};
pub(crate) use self::tenure::{Tenure, Work, WorkKind};
use crate::api::{Api, Credentials, Flow};
use crate::cache::{Feed, Feeds, keep_current};
use crate::discovery::Explorer;
use crate::metrics::Metrics;
use crate::write::{Channel, Outbox, Shelf, deliver_events};
use crate::{Definition, RateLimit, RequestError, Resource, Setup};

/// How a replica reaches the cluster and its peers.
#[non_exhaustive]
pub struct Options {
    /// The API server, and the credentials for watches and Leases.
    pub kube: kube::Config,
    /// The replica's name among its peers.
    pub identity: Identity,
    /// Where it serves its peers.
    pub listener: TcpListener,
    /// Where its peers reach that listener.
    pub advertise: SocketAddr,
    /// The ring to join.
    pub ring: RingId,
    /// How long its peers wait for a silent replica; 6 s unless set.
    pub lease_duration: Duration,
    /// Whether the mesh holds kube-controller-manager's Lease; off unless set.
    pub leader_elect: bool,
    /// The controllers of kube-controller-manager that holding its Lease leaves unserved.
    pub unserved: BTreeSet<ControllerName>,
    /// Whether each controller acts as its own ServiceAccount in `kube-system`; off unless set.
    pub service_account_credentials: bool,
    /// A fixed limit for each controller. Without one, requests adapt to the API server.
    pub rate_limit: Option<RateLimit>,
}

impl Options {
    /// Options with every default.
    pub fn new(kube: kube::Config, identity: Identity, listener: TcpListener, advertise: SocketAddr) -> Self {
        Self {
            kube,
            identity,
            listener,
            advertise,
            ring: RingId::default(),
            lease_duration: shoal_shard::DEFAULT_LEASE_DURATION,
            leader_elect: false,
            unserved: BTreeSet::new(),
            service_account_credentials: false,
            rate_limit: None,
        }
    }
}

/// Why a replica could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RuntimeError {
    /// The kubeconfig does not make a client.
    #[error("cannot use the kubeconfig: {0}; check its certificates, keys and tokens")]
    Client(String),
    /// TLS with the API server fails.
    #[error("TLS with the API server at {host} fails: {cause}; check the certificates in the kubeconfig")]
    Untrusted {
        /// The API server.
        host: String,
        /// What TLS reported.
        cause: String,
    },
    /// The API server turned down a request that starting depends on.
    #[error(transparent)]
    Refused(#[from] RequestError),
    /// RBAC denies verbs that controllers need.
    #[error("not allowed to {}; {cure}", missing.join(", "))]
    MissingPermissions {
        /// Each verb with its resource.
        missing: Vec<String>,
        /// What an operator can do.
        cure: &'static str,
    },
    /// Two controllers use different views of one resource.
    #[error("{controller} brings a second view of {resource}; all controllers must share one `Kind` for it")]
    TwoViews {
        /// The controller that came second.
        controller: &'static str,
        /// The resource.
        resource: Resource,
    },
    /// The mesh cannot be joined.
    #[error(transparent)]
    Mesh(#[from] MeshError),
    /// The runtime's thread could not start, or died.
    #[error("the actor runtime stopped: {0}")]
    Thread(String),
}

/// A replica that has not started yet.
pub struct Runtime {
    options: Options,
    controllers: Vec<Definition>,
    monitor: Monitor,
}

/// A window on a replica, for probes and metrics.
#[derive(Clone)]
pub struct Monitor {
    metrics: Arc<Metrics>,
    feeds: Arc<Feeds>,
    /// Set once the required caches are filled.
    mesh: Arc<OnceLock<Mesh>>,
}

impl Monitor {
    /// Whether the replica has joined and its caches are filled, even if it holds nothing.
    pub fn is_ready(&self) -> bool {
        self.mesh.get().is_some_and(|mesh| mesh.status().joined)
    }

    /// The metrics, in the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        let status = self.mesh.get().map(Mesh::status);
        self.metrics.partitions.set(status.as_ref().map_or(0, |status| status.partitions as i64));
        self.metrics.gate_open.set(status.is_some_and(|status| status.gate_open).into());
        self.metrics.cached.clear();
        for feed in self.feeds.all() {
            let objects = feed.store.read().len() as i64;
            self.metrics.cached.get_or_create(&[("resource", feed.resource.to_string())]).set(objects);
        }
        self.metrics.render()
    }
}

impl Runtime {
    /// A replica that will run `controllers`.
    pub fn new(options: Options, controllers: Vec<Definition>) -> Self {
        let monitor =
            Monitor { metrics: Arc::new(Metrics::new()), feeds: Arc::default(), mesh: Arc::default() };
        Self { options, controllers, monitor }
    }

    /// A window on this replica, valid before and while it runs.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Runs on threads of its own until `shutdown` completes, then hands its partitions over.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), RuntimeError> {
        let (stop, stopped) = oneshot::channel::<()>();
        let (report, mut result) = oneshot::channel();
        let thread = std::thread::Builder::new().name("shoal-host".into()).spawn(move || {
            let system = actix::System::new();
            let _ = report.send(system.block_on(self.serve(async { drop(stopped.await) })));
            actix::System::current().stop();
            let _ = system.run();
        });
        thread.map_err(|error| RuntimeError::Thread(error.to_string()))?;
        let result = tokio::select! {
            result = &mut result => result,
            () = shutdown => {
                drop(stop);
                result.await
            }
        };
        result.map_err(|_| RuntimeError::Thread("it panicked".into()))?
    }

    async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<(), RuntimeError> {
        let Self { options, controllers, monitor } = self;
        let mut shutdown = pin!(shutdown);
        let arbiters = Arc::new(Arbiters::start());
        let api = connect(&options, options.kube.clone(), &monitor)?;
        let load = Arc::new(Load::default());
        let explorer =
            Arc::new(Explorer::new(api.clone(), monitor.feeds.clone(), arbiters.clone(), load.clone()));
        let sites = build_sites(&options, controllers, &api, &explorer, &load, &monitor)?;
        let required = monitor.feeds.all();
        tokio::select! {
            checked = preflight::check(&api, &required, &sites) => checked?,
            () = &mut shutdown => return Ok(()),
        }

        let start = |site: Arc<Site>| {
            let (name, actor) = (site.name.into(), ControllerActor::new(site, arbiters.clone()));
            (name, ControllerActor::start_in_arbiter(arbiters.next(), |_| actor))
        };
        let controllers: Vec<(ControllerName, _)> = sites.into_iter().map(start).collect();
        for feed in &required {
            arbiters.next().spawn(keep_current(feed.clone(), api.clone(), load.clone()));
        }
        if monitor.feeds.wants_everything() {
            spawn_local(explorer.keep_exploring());
        }
        let (mesh, mut events) = Mesh::start(MeshConfig {
            kube: options.kube,
            ring: options.ring,
            identity: options.identity.clone(),
            listener: options.listener,
            advertise: options.advertise,
            lease_duration: options.lease_duration,
            leader_elect: options.leader_elect,
            controllers: controllers.iter().map(|(name, _)| name.clone()).collect(),
            unserved: options.unserved,
        })?;
        spawn_local(pulse(mesh.clone(), arbiters));
        spawn_local(announce(mesh.clone(), required.clone(), monitor.clone()));

        let (serving, tenures) = Default::default();
        let (identity, feeds) = (options.identity, monitor.feeds);
        let mut host = Host { identity, mesh: mesh.clone(), feeds, required, controllers, serving, tenures };
        let mut left = pin!(async {
            shutdown.await;
            info!("handing over");
            mesh.leave().await;
        });
        loop {
            tokio::select! {
                Some(event) = events.recv() => host.handle(event)?,
                () = &mut left => return Ok(()),
            }
        }
    }
}

fn connect(options: &Options, config: kube::Config, monitor: &Monitor) -> Result<Api, RuntimeError> {
    Api::new(config, tenure::user_agent(&options.identity, ""), monitor.metrics.clone())
        .map_err(|error| RuntimeError::Client(error.to_string()))
}

fn build_sites(
    options: &Options,
    controllers: Vec<Definition>,
    api: &Api,
    explorer: &Arc<Explorer>,
    load: &Arc<Load>,
    monitor: &Monitor,
) -> Result<Vec<Arc<Site>>, RuntimeError> {
    let mut writes = api.clone();
    if options.service_account_credentials {
        // A client certificate would outrank the controllers' tokens.
        let mut anonymous = options.kube.clone();
        anonymous.auth_info = Default::default();
        writes = connect(options, anonymous, monitor)?;
    }
    let channel = Channel { api: api.clone(), credentials: None, flow: Flow::new(None) };
    let shelf = Arc::new(Shelf { ring: options.ring.clone(), channel });
    let build = |definition: Definition| {
        let name = definition.name();
        let mut setup = Setup::new(monitor.feeds.clone());
        let controller = (definition.build)(&mut setup);
        if let Some(resource) = setup.clash {
            return Err(RuntimeError::TwoViews { controller: name, resource });
        }
        let account = definition.account.filter(|_| options.service_account_credentials);
        let credentials = account.map(|account| Credentials::new(api.clone(), account.into()));
        let api = if credentials.is_some() { &writes } else { api };
        let channel = Channel { api: api.clone(), credentials, flow: Flow::new(options.rate_limit) };
        let (outbox, letters) = Outbox::new(monitor.metrics.dropped_events.clone());
        let site = Arc::new(Site {
            name,
            event_source: definition.event_source,
            controller,
            setup,
            channel,
            outbox,
            explorer: explorer.clone(),
            shelf: shelf.clone(),
            load: load.clone(),
            metrics: monitor.metrics.controller(name),
        });
        spawn_local(deliver_events(site.clone(), letters));
        Ok(site)
    };
    controllers.into_iter().map(build).collect()
}

/// Vouches for the runtime. If an arbiter stops answering, the member Lease lapses and peers take over.
async fn pulse(mesh: Mesh, arbiters: Arc<Arbiters>) {
    while arbiters.answer().await {
        mesh.pulse();
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn announce(mesh: Mesh, required: Vec<Arc<Feed>>, monitor: Monitor) {
    join_all(required.iter().map(|feed| feed.until(|progress| progress.as_of.is_some()))).await;
    info!(resources = required.len(), "caches are filled");
    mesh.set_ready(true);
    monitor.mesh.get_or_init(|| mesh);
}
