//! Builds a replica's connections, caches and controllers, and starts them.

use std::sync::Arc;

use actix::Actor;
use shoal_connection::Connection;
use tokio::task::spawn_local;

use super::{Arbiters, ControllerActor, Load, Monitor, Options, RuntimeError, Site, Started, tenure};
use crate::api::{Api, Credentials, Flow};
use crate::cache::{Feed, keep_current};
use crate::discovery::Explorer;
use crate::trace::Tracer;
use crate::write::{Channel, Outbox, Shelf, deliver_events};
use crate::{Definition, Setup};

pub(super) struct Parts {
    /// The connection with the process's own credentials.
    pub api: Api,
    pub arbiters: Arc<Arbiters>,
    pub sites: Vec<Arc<Site>>,
    /// The feeds that some controller cannot work without.
    pub required: Vec<Arc<Feed>>,
    explorer: Arc<Explorer>,
    load: Arc<Load>,
}

impl Parts {
    /// Sends no request yet.
    pub fn build(
        options: &Options,
        controllers: Vec<Definition>,
        monitor: &Monitor,
    ) -> Result<Self, RuntimeError> {
        let connect = |how| {
            Api::new(
                options.kube.clone(),
                how,
                tenure::user_agent(&options.identity, ""),
                monitor.metrics.clone(),
            )
            .map_err(|error| RuntimeError::Client(error.to_string()))
        };
        let api = connect(Connection::new)?;
        let mut writes = api.clone();
        if options.service_account_credentials {
            // A client certificate would outrank the controllers' tokens.
            writes = connect(Connection::anonymous)?;
        }
        let channel = |api: &Api, credentials, rate| Channel {
            api: api.clone(),
            credentials,
            flow: Flow::new(rate),
            field_manager: options.field_manager.clone(),
        };
        let (feeds, arbiters, load) =
            (&monitor.feeds, Arc::new(Arbiters::start()), Arc::new(Load::default()));
        let explorer = Arc::new(Explorer::new(api.clone(), feeds.clone(), arbiters.clone(), load.clone()));
        let shelf = Arc::new(Shelf { ring: options.ring.clone(), channel: channel(&api, None, None) });
        let tracer = Arc::new(Tracer::new(&options.identity, options.spans.clone(), feeds.clone()));
        let build = |definition: Definition| {
            let name = definition.name();
            let mut setup = Setup::new(feeds.clone());
            let controller = (definition.build)(&mut setup);
            if let Some(resource) = setup.clash {
                return Err(RuntimeError::TwoViews { controller: name, resource });
            }
            let account = definition.account.filter(|_| options.service_account_credentials);
            let credentials = account.map(|it| Credentials::new(api.clone(), it.into(), !options.shadow));
            let (outbox, letters) = Outbox::new(monitor.metrics.dropped_events.clone());
            let site = Arc::new(Site {
                name,
                event_source: definition.event_source,
                rehearsable: definition.rehearsable,
                identity: options.identity.clone(),
                tracer: tracer.clone(),
                controller,
                setup,
                channel: channel(
                    if account.is_some() { &writes } else { &api },
                    credentials,
                    options.rate_limit,
                ),
                outbox,
                explorer: explorer.clone(),
                shelf: shelf.clone(),
                load: load.clone(),
                metrics: monitor.metrics.controller(name, definition.queue),
            });
            spawn_local(deliver_events(site.clone(), letters));
            Ok(site)
        };
        let sites = controllers.into_iter().map(build).collect::<Result<_, _>>()?;
        Ok(Self { api, arbiters, sites, required: feeds.all(), explorer, load })
    }

    /// Starts the controllers' actors, which hold no partition yet.
    pub fn start_actors(&self, monitor: &Monitor) {
        let start = |site: &Arc<Site>| {
            let actor = ControllerActor::new(site.clone(), self.arbiters.clone());
            Started {
                site: site.clone(),
                actor: ControllerActor::start_in_arbiter(self.arbiters.next(), |_| actor),
            }
        };
        monitor.stages.controllers.get_or_init(|| self.sites.iter().map(start).collect());
    }

    pub fn start_watches(&self, monitor: &Monitor) {
        for feed in &self.required {
            self.arbiters.next().spawn(keep_current(feed.clone(), self.api.clone(), self.load.clone()));
        }
        if monitor.feeds.wants_everything() {
            spawn_local(self.explorer.clone().keep_exploring());
        }
    }
}
