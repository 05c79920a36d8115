//! Turns one controller's cache changes into passes of the keys that this replica holds.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, SpawnHandle, WrapFuture};
use shoal_shard::Partition;
use tracing::warn;

use super::key_actor::{KeyActor, Run};
use super::queue::{Outcome, Queue, Trigger};
use super::{Arbiters, Site, Tenure, WorkKind};
use crate::Key;
use crate::cache::{Barrier, Batch, RawChange};
use crate::setup::Mapper;

/// How often keys that deferred a write look whether the backlog has ended.
const BACKLOG_CHECK: Duration = Duration::from_millis(100);

pub(super) struct ControllerActor {
    site: Arc<Site>,
    arbiters: Arc<Arbiters>,
    /// Partitions that were granted and wait at their barrier.
    syncing: HashMap<Partition, (Arc<Tenure>, Arc<Barrier>)>,
    /// Partitions whose keys run.
    open: HashMap<Partition, Arc<Tenure>>,
    queue: Queue,
    actors: HashMap<Key, Addr<KeyActor>>,
    busy_workers: usize,
    reported_waiting: usize,
    alarm: Option<(Instant, SpawnHandle)>,
}

macro_rules! messages {
    ($($name:ident),*) => { $(impl Message for $name { type Result = (); })* };
}
messages!(Acquire, Release, Changed, WorkerFreed, Finished);

/// Serve these partitions, once the controller's caches pass the barrier.
pub(super) struct Acquire {
    pub tenures: Vec<Arc<Tenure>>,
    pub barrier: Arc<Barrier>,
}

/// Start no more passes in these partitions.
pub(super) struct Release(pub HashSet<Partition>);

struct Changed {
    watch: usize,
    batch: Batch,
}

pub(super) struct WorkerFreed;

pub(super) struct Finished {
    pub key: Key,
    pub tenure: Arc<Tenure>,
    pub outcome: Outcome,
}

impl Actor for ControllerActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        for (watch, declared) in self.site.setup.watches.iter().enumerate() {
            let address = ctx.address();
            let listener = move |batch: &Batch| address.do_send(Changed { watch, batch: batch.clone() });
            match &declared.feed {
                Some(feed) => feed.listen(Arc::new(listener)),
                None => self.site.setup.feeds.listen(listener),
            }
        }
        ctx.run_interval(self.site.setup.resync, |actor, ctx| {
            actor.sweep(actor.open.keys().copied().collect(), ctx)
        });
    }
}

impl ControllerActor {
    pub fn new(site: Arc<Site>, arbiters: Arc<Arbiters>) -> Self {
        let (syncing, open, queue, actors) = Default::default();
        Self {
            site,
            arbiters,
            syncing,
            open,
            queue,
            actors,
            busy_workers: 0,
            reported_waiting: 0,
            alarm: None,
        }
    }

    /// Queues every key of `partitions`, by replaying each cached object through the controller's own
    /// mappings. That also finds the keys that are known only from their children.
    fn sweep(&mut self, partitions: HashSet<Partition>, ctx: &mut Context<Self>) {
        if partitions.is_empty() {
            return;
        }
        let site = self.site.clone();
        let search = tokio::task::spawn_blocking(move || {
            let mut found = HashSet::new();
            for watch in &site.setup.watches {
                let feeds = watch.feed.clone().map_or_else(|| site.setup.feeds.all(), |feed| vec![feed]);
                for object in feeds.iter().flat_map(|feed| Vec::from_iter(feed.store.read().all().cloned())) {
                    let keys = map(&site, &watch.map, &[RawChange { old: None, new: Some(object) }]);
                    found.extend(keys.into_iter().filter(|key| partitions.contains(&key.partition())));
                }
            }
            found
        });
        ctx.spawn(search.into_actor(self).map(|keys, actor, ctx| {
            actor.trigger(keys.into_iter().flatten(), Trigger::Sweep, ctx);
        }));
    }

    fn trigger(&mut self, keys: impl IntoIterator<Item = Key>, trigger: Trigger, ctx: &mut Context<Self>) {
        let now = Instant::now();
        for key in keys.into_iter().filter(|key| self.open.contains_key(&key.partition())) {
            self.queue.trigger(key, trigger, now);
        }
        self.advance(ctx);
    }

    /// Starts what may start, and sets the alarm for what must wait.
    fn advance(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        self.queue.fire_timers(now);
        if !self.site.load.is_backlog() {
            self.queue.flush_deferred(now);
        }
        while self.busy_workers < self.site.setup.workers {
            let Some(job) = self.queue.next(now) else { break };
            let Some(tenure) = self.open.get(&job.key.partition()).filter(|tenure| tenure.is_active()) else {
                self.actors.remove(&job.key);
                self.queue.finish(job.key, Outcome::default(), now);
                continue;
            };
            self.busy_workers += 1;
            let actor = self.actors.entry(job.key.clone()).or_insert_with(|| {
                let actor = KeyActor { site: self.site.clone(), controller: ctx.address() };
                KeyActor::start_in_arbiter(self.arbiters.next(), |_| actor)
            });
            actor.do_send(Run { job, work: tenure.begin(WorkKind::Pass) });
        }
        let waiting = self.queue.waiting();
        self.site.load.shift(std::mem::replace(&mut self.reported_waiting, waiting), waiting);
        self.site.metrics.queued.set(waiting as i64);
        let check = self.queue.has_deferred().then(|| now + BACKLOG_CHECK);
        if let Some(at) = self.queue.next_timer().into_iter().chain(check).min() {
            self.wake_by(at, now, ctx);
        }
    }

    fn wake_by(&mut self, at: Instant, now: Instant, ctx: &mut Context<Self>) {
        if self.alarm.is_some_and(|(set_for, _)| set_for <= at) {
            return;
        }
        let alarm = ctx.run_later(at - now, |actor, ctx| {
            actor.alarm = None;
            actor.advance(ctx);
        });
        if let Some((_, later)) = self.alarm.replace((at, alarm)) {
            ctx.cancel_future(later);
        }
    }
}

/// A mapping that panics loses that one change, and the controller goes on.
fn map(site: &Site, mapper: &Mapper, changes: &[RawChange]) -> Vec<Key> {
    let mut keys = Vec::new();
    for change in changes {
        if catch_unwind(AssertUnwindSafe(|| mapper(change, &mut keys))).is_err() {
            let object =
                change.new.as_ref().or(change.old.as_ref()).map(|object| object.meta().key().to_string());
            warn!(controller = site.name, ?object, "the controller panicked while mapping a change to keys");
        }
    }
    keys.dedup();
    keys
}

impl Handler<Acquire> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Acquire { tenures, barrier }: Acquire, ctx: &mut Context<Self>) {
        self.syncing
            .extend(tenures.into_iter().map(|tenure| (tenure.grant.partition(), (tenure, barrier.clone()))));
        let site = self.site.clone();
        let wait = async move {
            barrier.pass(&site.setup.reads).await;
            barrier
        };
        ctx.spawn(wait.into_actor(self).map(|passed, actor, ctx| {
            let mut opened = HashSet::new();
            for (partition, (tenure, _)) in
                actor.syncing.extract_if(|_, (_, barrier)| Arc::ptr_eq(barrier, &passed))
            {
                actor.open.insert(partition, tenure);
                opened.insert(partition);
            }
            actor.sweep(opened, ctx);
        }));
    }
}

impl Handler<Release> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Release(partitions): Release, ctx: &mut Context<Self>) {
        self.syncing.retain(|partition, _| !partitions.contains(partition));
        self.open.retain(|partition, _| !partitions.contains(partition));
        let lost = |key: &Key| partitions.contains(&key.partition());
        self.queue.forget(lost);
        self.actors.retain(|key, _| !lost(key));
        self.advance(ctx);
    }
}

impl Handler<Changed> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Changed { watch, batch }: Changed, ctx: &mut Context<Self>) {
        if !self.open.is_empty() {
            let keys = map(&self.site, &self.site.setup.watches[watch].map, &batch);
            self.trigger(keys, Trigger::Change, ctx);
        }
    }
}

impl Handler<WorkerFreed> for ControllerActor {
    type Result = ();

    fn handle(&mut self, _: WorkerFreed, ctx: &mut Context<Self>) {
        self.busy_workers -= 1;
        self.advance(ctx);
    }
}

impl Handler<Finished> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Finished { key, tenure, outcome }: Finished, ctx: &mut Context<Self>) {
        // Timers and memory belong to one tenure: another replica may have acted since.
        let current = self.open.get(&key.partition()).is_some_and(|open| Arc::ptr_eq(open, &tenure));
        if !self.queue.is_pending(&key) {
            // Without an address, the actor stops.
            self.actors.remove(&key);
        }
        self.queue.finish(key, if current { outcome } else { Outcome::default() }, Instant::now());
        self.advance(ctx);
    }
}
