//! What the passes of one controller share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use actix::ArbiterHandle;
use futures::future::LocalBoxFuture;
use jiff::Timestamp;
use tracing::{Span, debug};

use crate::cache::Feed;
use crate::discovery::Explorer;
use crate::metrics::ControllerMetrics;
use crate::setup::Setup;
use crate::write::{Channel, Outbox, Shelf};
use crate::{Controller, Error, Pass, Resource, Writer};

/// More keys than this waiting for a worker, in all controllers together, make a backlog.
const BACKLOG: usize = 16;

/// One running controller.
pub(crate) struct Site {
    pub name: &'static str,
    pub event_source: &'static str,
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
}

/// How busy the replica is.
#[derive(Default)]
pub(crate) struct Load {
    waiting: AtomicUsize,
}

impl Load {
    pub fn is_backlog(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > BACKLOG
    }

    /// Reports that one controller's queue went from one length to another.
    pub fn shift(&self, from: usize, to: usize) {
        self.waiting.fetch_add(to.wrapping_sub(from), Ordering::Relaxed);
    }
}

/// One arbiter per core, handed out in turn.
pub(crate) struct Arbiters {
    all: Vec<ArbiterHandle>,
    turn: AtomicUsize,
}

impl Arbiters {
    pub fn start() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { all: (0..cores).map(|_| actix::Arbiter::new().handle()).collect(), turn: AtomicUsize::new(0) }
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
            let (planner, span) = (self.clone(), Span::current());
            // Off the arbiter, so that a plan which never returns holds up only its own key.
            let planned = tokio::task::spawn_blocking(move || span.in_scope(|| planner.plan(&pass, facts)));
            let plan = planned.await??;
            debug!(?plan, "planned");
            self.execute(plan, writer).await
        })
    }
}
