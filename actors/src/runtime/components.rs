//! Builds a replica's connections, informers and controllers, and starts them.
//!
//! Every controller declares its caches before any watch starts, so all share one informer for each kind. A
//! change that comes before a controller's actor runs is not lost, as the caches are replayed when a
//! partition is acquired.

use std::sync::Arc;

use actix::Actor;
use shoal_connection::Connection;
use tokio::task::spawn_local;

use super::controller_actor::ControllerActor;
use super::{
    Arbiters, ControllerContext, ControllerDefinition, Options, RunningController, RuntimeError,
    RuntimeHandle, Setup,
};
use crate::api::{ApiServer, FlowControl, ServiceAccountToken};
use crate::cache::{Backlog, DiscoveryWatcher, Informer, Pacer, Watches};
use crate::client::{ClientContext, EventQueue, GatedClient, RecordLeases, deliver_events, user_agent};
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
        let as_replica = Arc::new(gated(&api, None, None));
        let tracer = Arc::new(Tracer::new(&options.identity, options.spans.clone(), informers.clone()));

        handle.history.watch_deletions(informers);

        let build = |definition: ControllerDefinition| {
            let name = definition.name();
            let mut setup = Setup::new(informers.clone());
            setup.version = handle.version.clone();
            let controller = (definition.build)(&mut setup);
            if let Some(resource) = setup.conflicting_view {
                return Err(RuntimeError::TwoViews { controller: name, resource });
            }
            let account = definition.account.filter(|_| options.service_account_credentials);
            let token = account.map(|it| ServiceAccountToken::new(api.clone(), it.into(), !options.shadow));
            let (events, queued_events) = EventQueue::new(handle.metrics.dropped_events.clone());
            let client = Arc::new(ClientContext {
                as_controller: gated(
                    if account.is_some() { &writes } else { &api },
                    token,
                    options.rate_limit,
                ),
                as_replica: as_replica.clone(),
                leases: RecordLeases { ring: options.ring.clone() },
                reads: setup.reads.clone(),
                discovery: discovery.clone(),
                backlog: backlog.clone(),
                events,
                event_source: definition.event_source,
                controller: name.into(),
                replica: options.identity.as_str().into(),
                history: handle.history.clone(),
                gives_reasons: setup.gives_reasons,
            });
            spawn_local(
                handle.supervisor.watch("an Event recorder", deliver_events(client.clone(), queued_events)),
            );
            Ok(Arc::new(ControllerContext {
                name,
                supports_dry_run: definition.supports_dry_run,
                identity: options.identity.clone(),
                tracer: tracer.clone(),
                controller,
                setup,
                client,
                backlog: backlog.clone(),
                metrics: handle.metrics.controller(name, definition.queue),
                supervisor: handle.supervisor.clone(),
            }))
        };
        let contexts = controllers.into_iter().map(build).collect::<Result<_, _>>()?;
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
