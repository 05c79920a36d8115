//! One replica: wires caches, actors and the mesh together, and runs them until told to stop.

mod controller_actor;
mod host;
mod key_actor;
mod ledger;
mod load;
mod monitor;
mod parts;
mod planner;
mod preflight;
mod queue;
mod rules;
mod shadow;
mod site;
mod tenure;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use shoal_shard::{ControllerName, Identity, Mesh, MeshConfig, MeshError, Peering, RingId};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tracing::{info, warn};

use self::controller_actor::ControllerActor;
pub(crate) use self::controller_actor::{Rehearse, Survey, Tally, Wake};
use self::host::Host;
pub(crate) use self::load::Load;
pub use self::monitor::Monitor;
pub(crate) use self::monitor::Started;
use self::parts::Parts;
pub use self::shadow::{Forecast, KeyForecast, Unrehearsed};
pub(crate) use self::site::{Arbiters, Reconcile, Site};
pub(crate) use self::tenure::{Tenure, Work, WorkKind};
use crate::cache::Feed;
use crate::trace::Sink;
use crate::{Definition, RateLimit, RequestError, Resource};

/// How long the first replica of an idle ring holds its lists back for its partitions.
const FIRST_CLAIM: Duration = Duration::from_secs(1);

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
    /// The field manager of its writes; unless set, KCM's, which tools such as Argo CD are told to ignore.
    pub field_manager: String,
    /// Whether it only logs what it would write, and joins no ring; off unless set.
    pub shadow: bool,
    #[doc(hidden)]
    pub spans: Option<Arc<dyn Sink>>,
    /// Set by a program that accepts the peers' connections itself.
    #[doc(hidden)]
    pub peering: Option<Peering>,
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
            field_manager: "kube-controller-manager".into(),
            shadow: false,
            spans: None,
            peering: None,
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

impl Runtime {
    /// A replica that will run `controllers`.
    pub fn new(options: Options, controllers: Vec<Definition>) -> Self {
        Self { monitor: Monitor::new(&options), options, controllers }
    }

    /// A window on this replica, valid before and while it runs.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Runs on threads of its own until `shutdown` completes, then hands its partitions over.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), RuntimeError> {
        on_own_threads(shutdown, async |stopped| self.serve(async { drop(stopped.await) }).await).await
    }

    /// Rehearses every key once, as a shadow replica would. `None` if `shutdown` completes first.
    #[doc(hidden)]
    pub async fn forecast(
        mut self,
        shutdown: impl Future<Output = ()>,
    ) -> Result<Option<Forecast>, RuntimeError> {
        self.options.shadow = true;
        let Self { options, controllers, monitor } = self;
        let look = async move || {
            let parts = Parts::build(&options, controllers, &monitor)?;
            let (cast, unrehearsed) = shadow::cast(&parts).await?;
            let missing_permissions = match preflight::check(&parts.api, &parts.required, &cast).await {
                Err(RuntimeError::MissingPermissions { missing, .. }) => missing,
                checked => checked.map(|()| Vec::new())?,
            };
            // Its caches would never fill.
            let blind =
                |it: &String| !it.ends_with(')') && (it.starts_with("list ") || it.starts_with("watch "));
            if missing_permissions.iter().any(blind) {
                return Ok(Forecast { missing_permissions, unrehearsed, ..Forecast::default() });
            }
            parts.start_actors(&monitor);
            parts.start_watches(&monitor);
            fill(parts.required, monitor.clone()).await;
            Ok(Forecast { missing_permissions, unrehearsed, ..shadow::forecast(&monitor, &cast).await })
        };
        on_own_threads(shutdown, async |stopped| {
            tokio::select! {
                forecast = look() => forecast.map(Some),
                _ = stopped => Ok(None),
            }
        })
        .await
    }

    async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<(), RuntimeError> {
        let Self { options, controllers, monitor } = self;
        let mut shutdown = pin!(shutdown);
        let parts = Parts::build(&options, controllers, &monitor)?;
        let prepare = async {
            let mut cast = parts.sites.clone();
            if options.shadow {
                let unrehearsed;
                (cast, unrehearsed) = shadow::cast(&parts).await?;
                for Unrehearsed { controller, reason, .. } in unrehearsed {
                    warn!(controller, reason, "a shadow replica leaves this controller off");
                }
            }
            preflight::check(&parts.api, &parts.required, &cast).await?;
            let is_first =
                !options.shadow && parts.api.finds_vacant(&options.ring, options.leader_elect).await;
            Ok::<_, RuntimeError>((cast, is_first))
        };
        let (cast, is_first) = tokio::select! {
            cast = prepare => cast?,
            () = &mut shutdown => return Ok(()),
        };
        parts.start_actors(&monitor);
        let required = parts.required.clone();
        if options.shadow {
            parts.start_watches(&monitor);
            info!("running as a shadow: it joins no ring and writes nothing");
            shadow::follow(&options.identity, &monitor, &cast);
            spawn_local(fill(required, monitor));
            shutdown.await;
            return Ok(());
        }

        let controllers: Vec<(ControllerName, _)> =
            monitor.started().iter().map(|it| (it.site.name.into(), it.actor.clone())).collect();
        let config = MeshConfig {
            kube: options.kube,
            ring: options.ring,
            identity: options.identity.clone(),
            listener: options.listener,
            advertise: options.advertise,
            lease_duration: options.lease_duration,
            leader_elect: options.leader_elect,
            controllers: controllers.iter().map(|(name, _)| name.clone()).collect(),
            unserved: options.unserved,
        };
        let (mesh, mut events) = Mesh::start_with(config, options.peering)?;
        spawn_local(pulse(mesh.clone(), parts.arbiters.clone()));
        monitor.stages.mesh.get_or_init(|| mesh.clone());
        spawn_local(fill(required.clone(), monitor.clone()));

        let (serving, tenures) = Default::default();
        let (identity, feeds, metrics) = (options.identity, monitor.feeds.clone(), monitor.metrics.clone());
        let mut host =
            Host { identity, mesh: mesh.clone(), feeds, metrics, required, controllers, serving, tenures };
        if is_first {
            // Nobody loses by an early claim, and lists that begin after it need no second for the barrier.
            mesh.set_ready(true);
            timeout(FIRST_CLAIM, host.until_acquired(&mut events)).await.unwrap_or(Ok(()))?;
        }
        parts.start_watches(&monitor);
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

/// Runs `work` in an actor system of its own, and tells it when `shutdown` has completed.
async fn on_own_threads<T: Send + 'static>(
    shutdown: impl Future<Output = ()>,
    work: impl AsyncFnOnce(oneshot::Receiver<()>) -> Result<T, RuntimeError> + Send + 'static,
) -> Result<T, RuntimeError> {
    let (stop, stopped) = oneshot::channel::<()>();
    let (report, mut result) = oneshot::channel();
    let thread = std::thread::Builder::new().name("shoal-host".into()).spawn(move || {
        let system = actix::System::new();
        let _ = report.send(system.block_on(work(stopped)));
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

/// Vouches for the runtime. If an arbiter stops answering, the member Lease lapses and peers take over.
async fn pulse(mesh: Mesh, arbiters: Arc<Arbiters>) {
    while arbiters.answer().await {
        mesh.pulse();
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Waits for the required caches, and then says that the replica is ready.
async fn fill(required: Vec<Arc<Feed>>, monitor: Monitor) {
    join_all(required.iter().map(|feed| feed.until(|progress| progress.is_filled()))).await;
    info!(resources = required.len(), "caches are filled");
    for Started { site, .. } in monitor.started() {
        if let Some(resource) = site.setup.awaited() {
            let (controller, version) = (site.name, resource.api_version().as_str());
            warn!(controller, %resource, version, "waits until the API server serves this resource");
        }
    }
    monitor.mesh().inspect(|mesh| mesh.set_ready(true));
    monitor.stages.filled.get_or_init(|| ());
}
