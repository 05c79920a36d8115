//! One replica: starts its caches and actors, joins the ring, and runs until it is told to stop.
//!
//! It checks its permissions before it joins. Unless it is the first of an empty ring, it takes partitions
//! only once its caches are filled. So a replica that cannot work does not take keys from one that can.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use shoal_shard::{ControllerName, Membership, MembershipConfig};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tracing::{info, warn};

use super::cluster_version::VersionMonitor;
use super::components::ReplicaComponents;
use super::health::HealthMonitor;
use super::partitions::PartitionManager;
use super::{
    ControllerDefinition, DryRunReport, Options, RunningController, RuntimeError, RuntimeHandle, Setup,
    SkippedController, preflight, shadow,
};
use crate::cache::Informer;

/// How long the first replica of an empty ring delays its lists while it waits for its partitions.
const FIRST_CLAIM: Duration = Duration::from_secs(1);

/// A replica that has not started yet.
pub struct Runtime {
    options: Options,
    controllers: Vec<ControllerDefinition>,
    handle: RuntimeHandle,
}

impl Runtime {
    /// A replica that will run `controllers`.
    pub fn new(options: Options, controllers: Vec<ControllerDefinition>) -> Self {
        Self { handle: RuntimeHandle::new(&options), options, controllers }
    }

    /// A handle for probes and metrics, valid before and while the replica runs.
    pub fn handle(&self) -> RuntimeHandle {
        self.handle.clone()
    }

    /// Runs on threads of its own until `shutdown` completes, then hands its partitions over.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), RuntimeError> {
        let supervisor = self.handle.supervisor.clone();
        on_own_threads(shutdown, async move |stopped| {
            tokio::select! {
                result = self.serve(async { drop(stopped.await) }) => result,
                error = supervisor.until_panic() => Err(error),
            }
        })
        .await
    }

    /// Dry-runs every key once, as a shadow replica would. `None` if `shutdown` completes first.
    #[doc(hidden)]
    pub async fn dry_run_report(
        mut self,
        shutdown: impl Future<Output = ()>,
    ) -> Result<Option<DryRunReport>, RuntimeError> {
        self.options.shadow = true;
        let Self { options, controllers, handle } = self;
        let run_once = async move || {
            let components = ReplicaComponents::build(&options, controllers, &handle)?;
            VersionMonitor::start(&components, &options, &handle).await?;
            let (selected, skipped) = shadow::select_controllers(&components).await?;
            let awaited = components.awaited_by(Setup::is_enabled);
            let mut missing_permissions = match preflight::check(&components.api, &awaited, &selected).await {
                Err(RuntimeError::MissingPermissions { missing, .. }) => missing,
                checked => checked.map(|()| Vec::new())?,
            };
            // Without `list` and `watch`, the caches would never fill.
            let is_cache_denied =
                |it: &String| !it.ends_with(')') && (it.starts_with("list ") || it.starts_with("watch "));
            let mut report = DryRunReport::default();
            if !missing_permissions.iter().any(is_cache_denied) {
                missing_permissions
                    .extend(preflight::denied_in_this_version(&components.api, &selected).await?);
                components.start_actors(&handle);
                components.start_watches(&handle);
                until_synced(&awaited).await;
                report = shadow::dry_run_report(&handle, &selected).await;
            }
            let unserved = handle.unserved().iter().map(ToString::to_string).collect();
            let kubernetes = handle.kubernetes_support();
            Ok(DryRunReport { missing_permissions, skipped, unserved, kubernetes, ..report })
        };
        on_own_threads(shutdown, async |stopped| {
            tokio::select! {
                report = run_once() => report.map(Some),
                _ = stopped => Ok(None),
            }
        })
        .await
    }

    async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<(), RuntimeError> {
        let Self { options, controllers, handle } = self;
        let mut shutdown = pin!(shutdown);
        let components = ReplicaComponents::build(&options, controllers, &handle)?;
        let prepare = async {
            let versions = VersionMonitor::start(&components, &options, &handle).await?;
            let mut selected = components.contexts.clone();
            if options.shadow {
                let skipped;
                (selected, skipped) = shadow::select_controllers(&components).await?;
                for SkippedController { controller, reason, .. } in skipped {
                    warn!(controller, reason, "a shadow replica leaves this controller off");
                }
            }
            let awaited = components.awaited_by(|setup| setup.enabled_in.is_none());
            preflight::check(&components.api, &awaited, &selected).await?;
            let is_first =
                !options.shadow && components.api.is_ring_vacant(&options.ring, options.leader_elect).await;
            Ok::<_, RuntimeError>((versions, selected, is_first))
        };
        let (versions, selected, is_first) = tokio::select! {
            selected = prepare => selected?,
            () = &mut shutdown => return Ok(()),
        };
        components.start_actors(&handle);
        if let Some(versions) = versions {
            spawn_local(handle.supervisor.watch("the version monitor", versions.run()));
            spawn_local(preflight::warn_of_denials(components.api.clone(), selected.clone()));
        }
        let required = components.required.clone();
        let monitor = HealthMonitor::new(
            required.clone(),
            components.watches.api.clone(),
            handle.clone(),
            options.shared_flags.clone(),
        );
        let monitored = |monitor| {
            handle.supervisor.watch(
                "the health monitor",
                become_ready(components.required.clone(), handle.clone(), monitor),
            )
        };
        if options.shadow {
            components.start_watches(&handle);
            info!("running as a shadow: it joins no ring and writes nothing");
            shadow::acquire_all(&options.identity, &handle, &selected);
            spawn_local(monitored(monitor));
            shutdown.await;
            return Ok(());
        }

        let controllers: Vec<(ControllerName, _)> =
            handle.started().iter().map(|it| (it.context.name.into(), it.actor.clone())).collect();
        let config = MembershipConfig {
            kube: options.kube,
            ring: options.ring,
            identity: options.identity.clone(),
            listener: options.listener,
            advertise: options.advertise,
            lease_duration: options.lease_duration,
            leader_elect: options.leader_elect,
            controllers: handle.enabled().map(|it| it.context.name.into()).collect(),
            unserved: handle.unserved(),
        };
        let (membership, mut events) = Membership::start_with(config, options.peering)?;
        handle.startup.membership.get_or_init(|| membership.clone());
        monitor.report();
        spawn_local(monitored(monitor));

        let (serving, held_partitions) = Default::default();
        let (identity, informers, metrics) =
            (options.identity, handle.informers.clone(), handle.metrics.clone());
        let mut partitions = PartitionManager {
            identity,
            membership: membership.clone(),
            informers,
            metrics,
            required,
            controllers,
            serving,
            held_partitions,
        };
        if is_first {
            // No other replica could use the partitions, so they are claimed before the caches are filled.
            // The first lists then begin after the claim, and pass the freshness barrier without being
            // repeated.
            membership.set_ready(true);
            timeout(FIRST_CLAIM, partitions.until_acquired(&mut events)).await.unwrap_or(Ok(()))?;
        }
        components.start_watches(&handle);
        let mut leave = pin!(async {
            shutdown.await;
            info!("handing over");
            membership.leave().await;
        });
        loop {
            tokio::select! {
                Some(event) = events.recv() => partitions.handle(event)?,
                () = &mut leave => return Ok(()),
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

/// Waits for the required caches, and then says that the replica is ready. A resource that cannot be listed holds
/// up only the controllers that read it, provided that some other controller can work.
async fn become_ready(required: Vec<Arc<Informer>>, handle: RuntimeHandle, mut monitor: HealthMonitor) {
    let until_filled = async {
        join_all(required.iter().map(|informer| {
            informer.wait_until(|sync_state| sync_state.has_synced() || sync_state.unlistable)
        }))
        .await;
        let reads = Vec::from_iter(
            handle.enabled().map(|it| Vec::from_iter(it.context.setup.reads.awaited().cloned())),
        );
        let controllers = reads.iter().filter(|informers| !informers.is_empty()).map(|it| until_synced(it));
        controllers.collect::<FuturesUnordered<_>>().next().await;
    };
    tokio::select! {
        () = until_filled => {}
        () = monitor.run() => {}
    }
    info!(
        resources = required.iter().filter(|informer| informer.sync_state().has_synced()).count(),
        "caches are filled"
    );
    for RunningController { context, .. } in handle.enabled() {
        if let Some(resource) = context.setup.reads.unserved() {
            let (controller, version) = (context.name, resource.api_version().as_str());
            warn!(controller, %resource, version, "waits until the API server serves this resource");
        }
    }
    // The ring must know what this replica lacks before it gives it partitions.
    monitor.report();
    handle.membership().inspect(|membership| membership.set_ready(true));
    handle.startup.filled.get_or_init(|| ());
    monitor.run().await;
}

async fn until_synced(informers: &[Arc<Informer>]) {
    join_all(informers.iter().map(|informer| informer.wait_until(|sync_state| sync_state.has_synced())))
        .await;
}
