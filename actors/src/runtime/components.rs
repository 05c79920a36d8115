//! Builds a replica's connections, informers and controllers, and starts them.
//!
//! Every controller declares its caches before any watch starts, so all share one informer for each kind. A
//! change that comes before a controller's actor runs is not lost, as the caches are replayed when a
//! partition is acquired.

use std::sync::Arc;

use actix::Actor;
use shoal_connection::Connection;
use shoal_shard::{Identity, RingId};
use tokio::task::spawn_local;

use super::controller_actor::ControllerActor;
use super::{
    Arbiters, ClusterVersion, ControllerContext, ControllerDefinition, Options, RunningController,
    RuntimeError, RuntimeHandle, Setup, Supervisor,
};
use crate::api::{ApiServer, FlowControl, ServiceAccountToken};
use crate::cache::{Backlog, DiscoveryWatcher, Informer, Informers, Pacer, Watches};
use crate::client::{
    ClientContext, EventQueue, GatedClient, RecordLeases, Simulator, deliver_events, user_agent,
};
use crate::history::History;
use crate::metrics::Metrics;
use crate::trace::Tracer;

pub(super) struct ReplicaComponents {
    /// The connection with the process's own credentials.
    pub api: ApiServer,
    arbiters: Arc<Arbiters>,
    pub contexts: Vec<Arc<ControllerContext>>,
    /// The informers that some controller cannot work without.
    pub required: Vec<Arc<Informer>>,
    discovery: Arc<DiscoveryWatcher>,
    pub watches: Watches,
}

/// What all controllers of a replica, or of a simulation, have in common.
pub(super) struct SharedParts {
    pub identity: Identity,
    pub ring: RingId,
    pub informers: Arc<Informers>,
    pub version: ClusterVersion,
    pub as_replica: Arc<GatedClient>,
    pub discovery: Arc<DiscoveryWatcher>,
    pub history: Arc<History>,
    pub tracer: Arc<Tracer>,
    pub metrics: Arc<Metrics>,
    pub supervisor: Supervisor,
    pub simulator: Option<Arc<Simulator>>,
}

impl SharedParts {
    /// Builds a controller, and the task that sends its Events.
    pub fn controller(
        &self,
        definition: ControllerDefinition,
        as_controller: GatedClient,
    ) -> Result<(Arc<ControllerContext>, impl Future<Output = ()> + use<>), RuntimeError> {
        let (name, backlog) = (definition.name(), as_controller.backlog.clone());
        let mut setup = Setup::new(self.informers.clone());
        setup.version = self.version.clone();
        let controller = (definition.build)(&mut setup);
        setup.finish(name)?;
        let (events, queued_events) = EventQueue::new(self.metrics.dropped_events.clone());
        let client = Arc::new(ClientContext {
            as_controller,
            as_replica: self.as_replica.clone(),
            leases: RecordLeases { ring: self.ring.clone() },
            reads: setup.reads.clone(),
            discovery: self.discovery.clone(),
            backlog: backlog.clone(),
            events,
            event_source: definition.event_source,
            controller: name.into(),
            replica: self.identity.as_str().into(),
            history: self.history.clone(),
            gives_reasons: setup.gives_reasons,
            simulator: self.simulator.clone(),
        });
        let context = ControllerContext {
            name,
            supports_dry_run: definition.supports_dry_run,
            identity: self.identity.clone(),
            tracer: self.tracer.clone(),
            controller,
            setup,
            client: client.clone(),
            backlog,
            metrics: self.metrics.controller(name, definition.queue),
            supervisor: self.supervisor.clone(),
        };
        Ok((Arc::new(context), deliver_events(client, queued_events)))
    }
}

impl ReplicaComponents {
    /// Sends no request yet.
    pub fn build(
        options: &Options,
        controllers: Vec<ControllerDefinition>,
        handle: &RuntimeHandle,
    ) -> Result<Self, RuntimeError> {
        let connect = |how| {
            ApiServer::new(
                options.kube.clone(),
                how,
                user_agent(&options.identity, ""),
                handle.metrics.clone(),
            )
            .map_err(|error| RuntimeError::Client(error.to_string()))
        };
        let api = connect(Connection::new)?;
        let mut writes = api.clone();
        if options.service_account_credentials {
            // A client certificate would outrank the controllers' tokens.
            writes = connect(Connection::anonymous)?;
        }
        let (informers, backlog) = (&handle.informers, Arc::new(Backlog::default()));
        let watches =
            Watches { api: connect(Connection::new)?, pacer: Arc::new(Pacer::new(backlog.clone())) };
        let arbiters = Arc::new(Arbiters::start(watches.pacer.clone()));
        let gated = |api: &ApiServer, token, rate| GatedClient {
            api: api.clone(),
            token,
            flow: FlowControl::new(rate),
            backlog: backlog.clone(),
            field_manager: options.field_manager.clone(),
        };
        let (threads, supervisor) = (arbiters.clone(), handle.supervisor.clone());
        let spawn = Box::new(move |watch| _ = threads.watches.spawn(supervisor.watch("a watch", watch)));
        let discovery =
            Arc::new(DiscoveryWatcher::new(api.clone(), informers.clone(), spawn, watches.clone()));
        let parts = SharedParts {
            identity: options.identity.clone(),
            ring: options.ring.clone(),
            informers: informers.clone(),
            version: handle.version.clone(),
            as_replica: Arc::new(gated(&api, None, None)),
            discovery: discovery.clone(),
            history: handle.history.clone(),
            tracer: Arc::new(Tracer::new(&options.identity, options.spans.clone(), informers.clone())),
            metrics: handle.metrics.clone(),
            supervisor: handle.supervisor.clone(),
            simulator: None,
        };
        handle.history.watch_deletions(informers);

        let build = |definition: ControllerDefinition| {
            let account = definition.account.filter(|_| options.service_account_credentials);
            let token = account.map(|it| ServiceAccountToken::new(api.clone(), it.into(), !options.shadow));
            let client = gated(if account.is_some() { &writes } else { &api }, token, options.rate_limit);
            let (context, deliver_events) = parts.controller(definition, client)?;
            spawn_local(handle.supervisor.watch("an Event recorder", deliver_events));
            Ok(context)
        };
        let contexts = controllers.into_iter().map(build).collect::<Result<_, RuntimeError>>()?;
        Ok(Self { api, arbiters, contexts, required: informers.all(), discovery, watches })
    }

    /// The informers that the `chosen` controllers wait for, each once.
    pub fn awaited_by(&self, chosen: impl Fn(&Setup) -> bool) -> Vec<Arc<Informer>> {
        let is_awaited = |informer: &&Arc<Informer>| {
            let setups = self.contexts.iter().map(|context| &context.setup).filter(|setup| chosen(setup));
            setups.flat_map(|setup| setup.reads.awaited()).any(|it| Arc::ptr_eq(it, informer))
        };
        self.required.iter().filter(is_awaited).cloned().collect()
    }

    /// Starts the controllers' actors, which hold no partition yet.
    pub fn start_actors(&self, handle: &RuntimeHandle) {
        let start = |context: &Arc<ControllerContext>| {
            let actor = ControllerActor::new(context.clone(), self.arbiters.clone());
            RunningController {
                context: context.clone(),
                actor: ControllerActor::start_in_arbiter(self.arbiters.next(), |_| actor),
            }
        };
        handle.startup.api.get_or_init(|| self.api.clone());
        handle.startup.controllers.get_or_init(|| self.contexts.iter().map(start).collect());
        spawn_local(handle.supervisor.clone().send_heartbeats(handle.clone(), self.arbiters.clone()));
    }

    pub fn start_watches(&self, handle: &RuntimeHandle) {
        for informer in &self.required {
            let watch = self.watches.clone().run(informer.clone());
            self.arbiters.watches.spawn(handle.supervisor.watch("a watch", watch));
        }
        if handle.informers.wants_all_kinds() {
            spawn_local(handle.supervisor.watch("discovery", self.discovery.clone().run()));
        }
    }
}
