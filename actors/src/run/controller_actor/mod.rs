//! Turns one controller's cache changes into passes of the keys that this replica holds.

mod questions;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, SpawnHandle, WrapFuture};
use jiff::Timestamp;
use shoal_shard::Partition;

pub(crate) use self::questions::{Rehearse, Survey, Tally, Wake};
use super::key_actor::{KeyActor, Run};
use super::ledger::Ledger;
use super::queue::{Outcome, Queue, Trigger};
use super::{Arbiters, Site, Tenure, WorkKind};
use crate::Key;
use crate::cache::{Barrier, Batch, Entry};
use crate::inspect::LastPass;

/// How often keys that deferred a write look whether the backlog has ended.
const BACKLOG_CHECK: Duration = Duration::from_millis(100);
/// How often failing keys are counted while there may be any.
const FAILURE_COUNT: Duration = Duration::from_secs(2);

pub(crate) struct ControllerActor {
    site: Arc<Site>,
    arbiters: Arc<Arbiters>,
    /// Partitions that were granted and wait at their barrier.
    syncing: HashMap<Partition, (Arc<Tenure>, Arc<Barrier>)>,
    /// Partitions whose keys run.
    open: HashMap<Partition, Arc<Tenure>>,
    queue: Queue,
    /// For a key that waits, the object whose change came first.
    causes: HashMap<Key, Entry>,
    ledger: Ledger,
    will_count: bool,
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
    /// `None` if the pass was cancelled.
    pub last: Option<LastPass>,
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
        let (syncing, open, queue, causes, ledger, actors) = Default::default();
        Self {
            site,
            arbiters,
            syncing,
            open,
            queue,
            causes,
            ledger,
            will_count: false,
            actors,
            busy_workers: 0,
            reported_waiting: 0,
            alarm: None,
        }
    }

    /// Queues every key of `partitions`.
    fn sweep(&mut self, partitions: HashSet<Partition>, ctx: &mut Context<Self>) {
        if partitions.is_empty() {
            return;
        }
        let site = self.site.clone();
        let search =
            tokio::task::spawn_blocking(move || site.replay(|key| partitions.contains(&key.partition())));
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
        if self.queue.has_deferred() && self.site.load.is_calm(now) {
            self.queue.flush_deferred(now);
        }
        while self.busy_workers < self.site.setup.workers {
            let Some(job) = self.queue.next(now) else { break };
            let cause = self.causes.remove(&job.key);
            let Some(tenure) = self.open.get(&job.key.partition()).filter(|tenure| tenure.is_active()) else {
                self.actors.remove(&job.key);
                self.queue.finish(job.key, Outcome::default(), now);
                continue;
            };
            self.busy_workers += 1;
            self.site.metrics.queue_time.observe(job.waited.as_secs_f64());
            self.ledger.begin(job.key.clone(), Timestamp::now());
            let actor = self.actors.entry(job.key.clone()).or_insert_with(|| {
                let actor = KeyActor { site: self.site.clone(), controller: ctx.address() };
                KeyActor::start_in_arbiter(self.arbiters.next(), |_| actor)
            });
            actor.do_send(Run { job, work: tenure.begin(WorkKind::Pass), cause });
        }
        self.publish(ctx);
        let check = self.queue.has_deferred().then(|| now + BACKLOG_CHECK);
        if let Some(at) = self.queue.next_timer().into_iter().chain(check).min() {
            self.wake_by(at, now, ctx);
        }
    }

    fn publish(&mut self, ctx: &mut Context<Self>) {
        let (metrics, waiting) = (&self.site.metrics, self.queue.waiting());
        self.site.load.shift(std::mem::replace(&mut self.reported_waiting, waiting), waiting, Instant::now());
        metrics.queued.iter().for_each(|queued| _ = queued.set(waiting as i64));
        metrics.adds.inc_by(self.queue.take_added());
        metrics.actors.set(self.actors.len() as i64);
        // Counting is a scan, and a pass that hangs sends no word, so it goes by the clock.
        if (self.ledger.running() > 0 || metrics.failing.get() > 0) && !self.will_count {
            self.will_count = true;
            ctx.run_later(FAILURE_COUNT, |actor, ctx| {
                actor.site.metrics.failing.set(actor.ledger.failing(Timestamp::now()) as i64);
                actor.will_count = false;
                actor.publish(ctx);
            });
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

impl Handler<Acquire> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Acquire { tenures, barrier }: Acquire, ctx: &mut Context<Self>) {
        self.syncing.extend(tenures.into_iter().map(|tenure| (tenure.partition, (tenure, barrier.clone()))));
        let site = self.site.clone();
        let wait = async move {
            let began = Instant::now();
            barrier.admit(&site.setup).await;
            site.channel.api.metrics.barrier_time.observe(began.elapsed().as_secs_f64());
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
        self.ledger.forget(lost);
        self.causes.retain(|key, _| !lost(key));
        self.actors.retain(|key, _| !lost(key));
        self.advance(ctx);
    }
}

impl Handler<Changed> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Changed { watch, batch }: Changed, ctx: &mut Context<Self>) {
        // Mappings run even while no partition is held, as they may keep state that a later owner needs.
        let (now, mut keys) = (Instant::now(), Vec::new());
        for change in batch.iter() {
            let Some(object) = change.new.as_ref().or(change.old.as_ref()) else { continue };
            self.site.map(&self.site.setup.watches[watch], change, &mut keys);
            for key in keys.drain(..) {
                let held = self.open.contains_key(&key.partition());
                if key.name == object.meta().name && key.kind == *object.meta().resource.kind() {
                    self.site.tracer.note(change, held);
                }
                if held {
                    self.causes.entry(key.clone()).or_insert_with(|| object.clone());
                    self.queue.trigger(key, Trigger::Change, now);
                }
            }
        }
        self.advance(ctx);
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

    fn handle(&mut self, Finished { key, tenure, outcome, last }: Finished, ctx: &mut Context<Self>) {
        // Timers and memory belong to one tenure: another replica may have acted since.
        let current = self.open.get(&key.partition()).is_some_and(|open| Arc::ptr_eq(open, &tenure));
        self.ledger.end(&key, last.filter(|_| current));
        if !self.queue.is_pending(&key) {
            // Without an address, the actor stops.
            self.actors.remove(&key);
        }
        self.queue.finish(key, if current { outcome } else { Outcome::default() }, Instant::now());
        self.advance(ctx);
    }
}
