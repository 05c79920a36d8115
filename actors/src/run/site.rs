//! What the passes of one controller share.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use actix::ArbiterHandle;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use jiff::Timestamp;
use shoal_shard::Identity;
use tracing::{Span, debug, warn};

use super::{Load, planner};
use crate::cache::{Entry, Feed, RawChange};
use crate::discovery::Explorer;
use crate::metrics::ControllerMetrics;
use crate::setup::{Setup, Watch};
use crate::trace::Tracer;
use crate::write::{Channel, Outbox, Shelf};
use crate::{Controller, Error, Key, Pass, Resource, Writer};

const MOST_ARBITERS: usize = 8;
const PANICKED: &str = "the controller panicked";

/// One running controller.
pub(crate) struct Site {
    pub name: &'static str,
    pub event_source: &'static str,
    pub rehearsable: bool,
    pub identity: Identity,
    pub tracer: Arc<Tracer>,
    pub controller: Arc<dyn Reconcile>,
    pub setup: Setup,
    pub channel: Channel,
    pub outbox: Outbox,
    pub explorer: Arc<Explorer>,
    pub shelf: Arc<Shelf>,
    pub load: Arc<Load>,
    pub metrics: ControllerMetrics,
}

impl Site {
    /// The feed of `resource`, if this controller plans from it.
    pub fn feed(&self, resource: &Resource) -> Option<Arc<Feed>> {
        self.setup.feed_of(resource)
    }

    pub fn cached(&self, key: &Key) -> Option<Entry> {
        self.setup.feeds.by_kind(&key.group, &key.kind)?.store.read().get(&key.namespace, &key.name).cloned()
    }

    /// One reconcile, in which a panic is a failure.
    pub async fn reconcile(&self, pass: Pass, writer: &Writer) -> Result<(), Error> {
        if let Some(resource) = self.setup.awaited().filter(|_| !self.setup.checks_lookups) {
            return Err(Error::unserved(resource));
        }
        let reconcile = AssertUnwindSafe(self.controller.clone().reconcile(pass, writer));
        reconcile.catch_unwind().await.unwrap_or_else(|_| Err(Error::new(PANICKED)))
    }

    /// Adds the keys that `change` triggers. A mapping that panics loses that one change.
    pub fn map(&self, watch: &Watch, change: &RawChange, keys: &mut Vec<Key>) {
        if catch_unwind(AssertUnwindSafe(|| (watch.map)(change, keys))).is_err() {
            let object = change.new.as_ref().or(change.old.as_ref()).map(|it| it.meta().key().to_string());
            warn!(controller = self.name, ?object, "the controller panicked while mapping a change to keys");
        }
        keys.dedup();
    }

    /// Finds keys by replaying each cached object through the controller's own mappings. That also finds
    /// those that are known only from their children.
    pub fn replay(&self, wanted: impl Fn(&Key) -> bool) -> HashSet<Key> {
        let (mut found, mut keys) = (HashSet::new(), Vec::new());
        for watch in &self.setup.watches {
            let feeds = watch.feed.clone().map_or_else(|| self.setup.feeds.all(), |feed| vec![feed]);
            for object in feeds.iter().flat_map(|feed| Vec::from_iter(feed.store.read().all().cloned())) {
                self.map(watch, &RawChange { old: None, new: Some(object) }, &mut keys);
                found.extend(keys.drain(..).filter(&wanted));
            }
        }
        found
    }

    /// Whether the controller reconciles `key`. Only a key that has no object costs a replay.
    pub fn has_key(&self, key: &Key) -> bool {
        let Some(object) = self.cached(key) else { return !self.replay(|it| it == key).is_empty() };
        let resource = object.meta().resource.clone();
        let (change, mut keys) = (RawChange { old: None, new: Some(object) }, Vec::new());
        let sees = |watch: &&Watch| watch.feed.as_ref().is_none_or(|feed| feed.resource == resource);
        self.setup.watches.iter().filter(sees).for_each(|watch| self.map(watch, &change, &mut keys));
        keys.contains(key)
    }
}

/// Threads for actors, handed out in turn. They are few, as plans run elsewhere and each message between two
/// of them costs a wake-up.
pub(crate) struct Arbiters {
    all: Vec<ArbiterHandle>,
    turn: AtomicUsize,
}

impl Arbiters {
    pub fn start() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = (cores / 2).clamp(1, MOST_ARBITERS);
        Self { all: (0..count).map(|_| actix::Arbiter::new().handle()).collect(), turn: AtomicUsize::new(0) }
    }

    pub fn next(&self) -> &ArbiterHandle {
        &self.all[self.turn.fetch_add(1, Ordering::Relaxed) % self.all.len()]
    }

    /// Whether every arbiter still runs tasks. It never returns if one is stuck.
    pub async fn answer(&self) -> bool {
        for arbiter in &self.all {
            let (reply, answer) = tokio::sync::oneshot::channel::<()>();
            arbiter.spawn_fn(move || reply.send(()).unwrap_or_default());
            if answer.await.is_err() {
                return false;
            }
        }
        true
    }
}

/// A [`Controller`] with its types erased.
pub(crate) trait Reconcile: Send + Sync {
    fn reconcile(self: Arc<Self>, pass: Pass, writer: &Writer) -> LocalBoxFuture<'_, Result<(), Error>>;
}

impl<C: Controller> Reconcile for C {
    fn reconcile(self: Arc<Self>, mut pass: Pass, writer: &Writer) -> LocalBoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            let facts = self.observe(&pass, writer.live()).await?;
            pass.now = Timestamp::now();
            let (controller, span) = (self.clone(), Span::current());
            let plan = move || planner::with_rest(|| span.in_scope(|| controller.plan(&pass, facts)));
            let (plan, rested) = planner::run(plan).await.ok_or_else(|| Error::new(PANICKED))?;
            writer.rest_until(rested);
            let plan = plan?;
            debug!(?plan, "planned");
            self.execute(plan, writer).await
        })
    }
}
