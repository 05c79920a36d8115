//! The actor of one controller: turns cache changes into reconciles of the keys that this replica holds.
//!
//! It drops changes to a partition's keys until that has passed its freshness barrier, and then replays every
//! cached object, so none is missed. Timers and memory are discarded with a partition, even if a reconcile
//! reports them after the partition has come back, since another replica may have acted in between.

mod queries;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, SpawnHandle, WrapFuture};
use jiff::Timestamp;
use shoal_shard::Partition;

pub(crate) use self::queries::{CountKeys, DryRunKey, Enqueue, ListKeys};
use super::history::{DELETED_RETENTION, ReconcileHistory};
use super::key_actor::{KeyActor, RunReconcile};
use super::queue::{RequeueDecision, Trigger, WorkQueue, Workers};
use super::{Arbiters, ControllerContext};
use crate::cache::{CachedObject, ChangeBatch, FreshnessBarrier};
use crate::client::{HeldPartition, WorkKind};
use crate::failpoints::Failpoint;
use crate::object::{Key, Namespace};
use crate::runtime::LastReconcile;

/// How often to check whether the backlog has ended, while some key has deferred a write.
const BACKLOG_CHECK: Duration = Duration::from_millis(100);
/// How often failing keys are counted while there may be any.
const FAILURE_COUNT: Duration = Duration::from_secs(2);

pub(crate) struct ControllerActor {
    context: Arc<ControllerContext>,
    arbiters: Arc<Arbiters>,
    /// Partitions that were granted and wait at their barrier.
    syncing: HashMap<Partition, (Arc<HeldPartition>, Arc<FreshnessBarrier>)>,
    /// Partitions whose keys run.
    open: HashMap<Partition, Arc<HeldPartition>>,
    queue: WorkQueue,
    /// For a key that waits, the object whose change came first.
    causes: HashMap<Key, CachedObject>,
    history: ReconcileHistory,
    is_count_scheduled: bool,
    actors: HashMap<Key, Addr<KeyActor>>,
    workers: Workers,
    reported_waiting: usize,
    timer: Option<(Instant, SpawnHandle)>,
}

macro_rules! messages {
    ($($name:ident),*) => { $(impl Message for $name { type Result = (); })* };
}
messages!(
    AcquirePartitions,
    ReleasePartitions,
    Resync,
    CacheChanged,
    ReconcileIsSlow,
    WorkerFreed,
    ReconcileFinished
);

/// Serve these partitions, once the controller's caches pass the barrier.
pub(super) struct AcquirePartitions {
    pub held_partitions: Vec<Arc<HeldPartition>>,
    pub barrier: Arc<FreshnessBarrier>,
}

/// Start no more reconciles in these partitions.
pub(super) struct ReleasePartitions(pub HashSet<Partition>);

/// Run every key again.
pub(super) struct Resync;

/// The informer of the controller's mapping at this index has changed.
struct CacheChanged {
    mapping: usize,
    batch: ChangeBatch,
}

/// A reconcile in this namespace has become slow.
pub(super) struct ReconcileIsSlow(pub Namespace);

/// A reconcile no longer counts against the controller's workers. This has its namespace if it was slow.
pub(super) struct WorkerFreed(pub Option<Namespace>);

/// A reconcile has ended, and the caches show its writes.
pub(super) struct ReconcileFinished {
    pub key: Key,
    pub held: Arc<HeldPartition>,
    pub outcome: RequeueDecision,
    /// `None` if the reconcile was cancelled.
    pub last: Option<LastReconcile>,
}

impl Actor for ControllerActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        for (mapping, declared) in self.context.setup.mappings.iter().enumerate() {
            let (address, context) = (ctx.address(), Arc::downgrade(&self.context));
            let handler = move |batch: &ChangeBatch| {
                if context.upgrade().is_some_and(|context| context.setup.is_enabled()) {
                    address.do_send(CacheChanged { mapping, batch: batch.clone() });
                }
            };
            match &declared.informer {
                Some(informer) => informer.add_handler(Arc::new(handler)),
                None => self.context.informers().add_handler(handler),
            }
        }
        if !self.context.setup.soft_state.tables.is_empty() {
            ctx.run_interval(Duration::from_secs(1), |actor, _| actor.context.setup.soft_state.maintain());
        }
        ctx.run_interval(DELETED_RETENTION, |Self { history, context, .. }, _| {
            history.forget_deleted(Timestamp::now(), |key| context.cached(key).is_some());
        });
        ctx.run_interval(self.context.setup.resync, |actor, ctx| actor.handle(Resync, ctx));
    }
}

impl ControllerActor {
    pub fn new(context: Arc<ControllerContext>, arbiters: Arc<Arbiters>) -> Self {
        let (syncing, open, queue, causes, history, actors) = Default::default();
        Self {
            workers: Workers::new(context.setup.workers),
            context,
            arbiters,
            syncing,
            open,
            queue,
            causes,
            history,
            is_count_scheduled: false,
            actors,
            reported_waiting: 0,
            timer: None,
        }
    }

    /// Queues every key of `partitions`.
    fn resync(&mut self, partitions: HashSet<Partition>, ctx: &mut Context<Self>) {
        if partitions.is_empty() {
            return;
        }
        let context = self.context.clone();
        let search =
            tokio::task::spawn_blocking(move || context.replay(|key| partitions.contains(&key.partition())));
        ctx.spawn(search.into_actor(self).map(|keys, actor, ctx| {
            actor.trigger(keys.into_iter().flatten(), Trigger::Resync, ctx);
        }));
    }

    fn trigger(&mut self, keys: impl IntoIterator<Item = Key>, trigger: Trigger, ctx: &mut Context<Self>) {
        let now = Instant::now();
        for key in keys.into_iter().filter(|key| self.open.contains_key(&key.partition())) {
            self.queue.trigger(key, trigger, now);
        }
        self.advance(ctx);
    }

    /// Starts the keys that may run now, and sets the timer for those that must wait.
    fn advance(&mut self, ctx: &mut Context<Self>) {
        let now = Instant::now();
        self.queue.fire_timers(now);
        if self.queue.has_deferred() && self.context.backlog.has_ended(now) {
            self.queue.flush_deferred(now);
        }
        while let Some(item) = self.queue.next(&self.workers, now) {
            let cause = self.causes.remove(&item.key);
            let Some(held) = self.open.get(&item.key.partition()).filter(|held| held.is_active()) else {
                self.actors.remove(&item.key);
                self.queue.finish(item.key, RequeueDecision::default(), now);
                continue;
            };
            self.workers.begin();
            self.context.metrics.queue_time.observe(item.waited.as_secs_f64());
            self.history.begin(item.key.clone(), Timestamp::now());
            let actor = self.actors.entry(item.key.clone()).or_insert_with(|| {
                let actor = KeyActor { context: self.context.clone(), controller: ctx.address() };
                KeyActor::start_in_arbiter(self.arbiters.next(), |_| actor)
            });
            actor.do_send(RunReconcile { item, work: held.begin(WorkKind::Reconcile), cause });
        }
        self.update_metrics(ctx);
        let check = self.queue.has_deferred().then(|| now + BACKLOG_CHECK);
        if let Some(at) = self.queue.next_timer().into_iter().chain(check).min() {
            self.set_timer(at, now, ctx);
        }
    }

    fn update_metrics(&mut self, ctx: &mut Context<Self>) {
        let (metrics, waiting) = (&self.context.metrics, self.queue.waiting());
        let reported = std::mem::replace(&mut self.reported_waiting, waiting);
        if reported != waiting {
            self.context.backlog.on_queue_length(reported, waiting, Instant::now());
        }
        metrics.queued.iter().for_each(|queued| _ = queued.set(waiting as i64));
        metrics.adds.inc_by(self.queue.take_added());
        metrics.actors.set(self.actors.len() as i64);
        // Counting is a scan, and a reconcile that hangs sends no message, so a timer drives it.
        if (self.history.running() > 0 || metrics.failing.get() > 0) && !self.is_count_scheduled {
            self.is_count_scheduled = true;
            ctx.run_later(FAILURE_COUNT, |actor, ctx| {
                actor.context.metrics.failing.set(actor.history.failing(Timestamp::now()) as i64);
                actor.is_count_scheduled = false;
                actor.update_metrics(ctx);
            });
        }
    }

    fn set_timer(&mut self, at: Instant, now: Instant, ctx: &mut Context<Self>) {
        if self.timer.is_some_and(|(set_for, _)| set_for <= at) {
            return;
        }
        let timer = ctx.run_later(at - now, |actor, ctx| {
            actor.timer = None;
            actor.advance(ctx);
        });
        if let Some((_, later)) = self.timer.replace((at, timer)) {
            ctx.cancel_future(later);
        }
    }
}

impl Handler<AcquirePartitions> for ControllerActor {
    type Result = ();

    fn handle(
        &mut self,
        AcquirePartitions { held_partitions, barrier }: AcquirePartitions,
        ctx: &mut Context<Self>,
    ) {
        self.syncing
            .extend(held_partitions.into_iter().map(|held| (held.partition, (held, barrier.clone()))));
        let context = self.context.clone();
        let wait = async move {
            let began = Instant::now();
            barrier.wait_for_controller(&context.setup.reads).await;
            context.metrics.barrier_time.observe(began.elapsed().as_secs_f64());
            barrier
        };
        ctx.spawn(wait.into_actor(self).map(|passed, actor, ctx| {
            let mut opened = HashSet::new();
            for (partition, (held, _)) in
                actor.syncing.extract_if(|_, (_, barrier)| Arc::ptr_eq(barrier, &passed))
            {
                actor.open.insert(partition, held);
                opened.insert(partition);
            }
            actor.resync(opened, ctx);
        }));
    }
}

impl Handler<ReleasePartitions> for ControllerActor {
    type Result = ();

    fn handle(&mut self, ReleasePartitions(partitions): ReleasePartitions, ctx: &mut Context<Self>) {
        self.syncing.retain(|partition, _| !partitions.contains(partition));
        self.open.retain(|partition, _| !partitions.contains(partition));
        let lost = |key: &Key| partitions.contains(&key.partition());
        self.queue.forget(lost);
        self.history.forget(lost);
        self.causes.retain(|key, _| !lost(key));
        self.actors.retain(|key, _| !lost(key));
        self.advance(ctx);
    }
}

impl Handler<Resync> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Resync: Resync, ctx: &mut Context<Self>) {
        self.resync(self.open.keys().copied().collect(), ctx);
    }
}

impl Handler<CacheChanged> for ControllerActor {
    type Result = ();

    fn handle(&mut self, CacheChanged { mapping, batch }: CacheChanged, ctx: &mut Context<Self>) {
        // Mappings run even while no partition is held, as they may keep state that a later owner needs.
        let (now, mut keys) = (Instant::now(), Vec::new());
        for change in batch.iter() {
            let Some(object) = change.new.as_ref().or(change.old.as_ref()) else { continue };
            Failpoint::PanicController.strike_at(object.meta().resource.kind(), &object.meta().name);
            Failpoint::Hang.strike_at(object.meta().resource.kind(), &object.meta().name);
            self.context.map(&self.context.setup.mappings[mapping], change, &mut keys);
            for key in keys.drain(..) {
                let is_held = self.open.contains_key(&key.partition());
                if key.name == object.meta().name && key.kind == *object.meta().resource.kind() {
                    self.context.tracer.note(change, is_held);
                }
                if is_held {
                    self.causes.entry(key.clone()).or_insert_with(|| object.clone());
                    self.queue.trigger(key, Trigger::Change, now);
                }
            }
        }
        self.advance(ctx);
    }
}

impl Handler<ReconcileIsSlow> for ControllerActor {
    type Result = ();

    fn handle(&mut self, ReconcileIsSlow(namespace): ReconcileIsSlow, ctx: &mut Context<Self>) {
        self.workers.note_slow(namespace);
        self.advance(ctx);
    }
}

impl Handler<WorkerFreed> for ControllerActor {
    type Result = ();

    fn handle(&mut self, WorkerFreed(slow_in): WorkerFreed, ctx: &mut Context<Self>) {
        self.workers.end(slow_in.as_ref());
        self.advance(ctx);
    }
}

impl Handler<ReconcileFinished> for ControllerActor {
    type Result = ();

    fn handle(
        &mut self,
        ReconcileFinished { key, held, outcome, last }: ReconcileFinished,
        ctx: &mut Context<Self>,
    ) {
        // Timers and memory belong to one grant, as another replica may have acted since.
        let current = self.open.get(&key.partition()).is_some_and(|open| Arc::ptr_eq(open, &held));
        self.history.end(&key, last.filter(|_| current));
        if !self.queue.is_pending(&key) {
            // Dropping the key actor's last address stops it.
            self.actors.remove(&key);
        }
        self.queue.finish(key, if current { outcome } else { RequeueDecision::default() }, Instant::now());
        self.advance(ctx);
    }
}
