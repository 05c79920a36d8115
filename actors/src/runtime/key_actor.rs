//! The actor of one busy key, which runs its reconciles.
//!
//! It reports the end of a reconcile only when the caches show that reconcile's writes, so the next one
//! cannot plan from older data. A reconcile is cancelled when its partition is lost.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture};
use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanKind, Status};
use tokio::time::{sleep_until, timeout};
use tracing::{Instrument, debug, error_span, info, warn};

use super::controller_actor::{ControllerActor, ReconcileFinished, ReconcileIsSlow, WorkerFreed};
use super::history::OVERDUE;
use super::queue::{ReconcileResult, RequeueDecision, SLOW_RECONCILE, WorkItem};
use super::{ControllerContext, Error, LastReconcile};
use crate::cache::CachedObject;
use crate::client::{HeldPartition, PlannedWrite, ReconcileEffects, WorkGuard, Writer};
use crate::object::Namespace;
use crate::trace::{SpanHandle, key_attributes};

/// An error may repeat a user's text, of any length.
const MAX_ERROR_CHARS: usize = 2000;
/// A shadow replica's writes never happen, so a key that asks to run again at once would spin.
const SHADOW_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct KeyActor {
    pub context: Arc<ControllerContext>,
    pub controller: Addr<ControllerActor>,
}

impl Actor for KeyActor {
    type Context = Context<Self>;
}

pub(super) struct RunReconcile {
    pub item: WorkItem,
    pub work: WorkGuard,
    /// The object whose change queued the key.
    pub cause: Option<CachedObject>,
}

impl Message for RunReconcile {
    type Result = ();
}

impl Handler<RunReconcile> for KeyActor {
    type Result = ();

    fn handle(&mut self, RunReconcile { item, work, cause }: RunReconcile, ctx: &mut Context<Self>) {
        let context = self.context.clone();
        let worker = WorkerSlot { controller: self.controller.clone(), slow_in: None };
        let (key, held) = (item.key.clone(), work.held().clone());
        let object = context.cached(&key);
        let trace_span = context.tracer.begin(cause.iter().chain(&object).map(|entry| entry.meta()));
        // At this level the span names the key in every line that a filter lets through.
        let span = error_span!("reconcile", controller = context.name, key = key.to_string(), trace_id = %trace_span.trace);
        let reconcile = async move {
            let (outcome, last) = tokio::select! {
                biased;
                () = work.held().ended() => (RequeueDecision::default(), None),
                (outcome, last) = run_reconcile(&context, &item, work.held(), &trace_span, worker) => (outcome, Some(last)),
            };
            trace_span.end(SpanKind::Internal, || {
                let (result, status) = match &last {
                    None => ("cancelled", Status::Unset),
                    Some(LastReconcile { error: None, .. }) => ("success", Status::Unset),
                    Some(LastReconcile { conflicted: true, .. }) => ("overtaken", Status::Unset),
                    Some(LastReconcile { error: Some(error), .. }) => ("error", Status::error(error.clone())),
                };
                let mut attributes = attributes(&context, &item, work.held());
                attributes.push(KeyValue::new("shoal.result", result));
                attributes.extend(cause.map(|it| KeyValue::new("shoal.cause", it.meta().key().to_string())));
                (format!("reconcile {}", context.name).into(), attributes, status)
            });
            // A handover need not wait for the cooldown.
            drop(work);
            if let Some(until) = outcome.cooldown {
                sleep_until(until.into()).await;
            }
            (outcome, last)
        };
        let reconcile = self.context.supervisor.watch("a key actor", reconcile);
        ctx.spawn(reconcile.instrument(span).into_actor(self).map(|(outcome, last), actor, _| {
            actor.controller.do_send(ReconcileFinished { key, held, outcome, last });
        }));
    }
}

fn attributes(context: &ControllerContext, item: &WorkItem, held: &HeldPartition) -> Vec<KeyValue> {
    let mut attributes = key_attributes(&item.key);
    attributes.extend([
        KeyValue::new("shoal.controller", context.name),
        context.tracer.replica(),
        KeyValue::new("shoal.partition", held.partition.index() as i64),
        KeyValue::new("shoal.trigger", item.trigger.name()),
        KeyValue::new("shoal.queue_seconds", item.waited.as_secs_f64()),
    ]);
    attributes
}

/// One of the controller's workers, given back on drop.
struct WorkerSlot {
    controller: Addr<ControllerActor>,
    /// The reconcile's namespace, once it has been reported as slow.
    slow_in: Option<Namespace>,
}

impl WorkerSlot {
    /// Runs a reconcile, which stops counting against the workers once it is overdue.
    async fn run<T>(mut self, namespace: &Namespace, reconcile: impl Future<Output = T>) -> T {
        let mut reconcile = pin!(reconcile);
        if let Ok(result) = timeout(SLOW_RECONCILE, &mut reconcile).await {
            return result;
        }
        self.controller.do_send(ReconcileIsSlow(self.slow_in.insert(namespace.clone()).clone()));
        if let Ok(result) = timeout(OVERDUE - SLOW_RECONCILE, &mut reconcile).await {
            return result;
        }
        drop(self);
        reconcile.await
    }
}

impl Drop for WorkerSlot {
    fn drop(&mut self) {
        self.controller.do_send(WorkerFreed(self.slow_in.take()));
    }
}

async fn run_reconcile(
    context: &Arc<ControllerContext>,
    item: &WorkItem,
    held: &Arc<HeldPartition>,
    trace_span: &SpanHandle,
    worker: WorkerSlot,
) -> (RequeueDecision, LastReconcile) {
    let soft_state = &context.setup.soft_state;
    if held.grant().is_some() {
        soft_state.wait_for_peers().await;
    }
    let began = Instant::now();
    let writer = Writer::new(
        context.client.clone(),
        item.key.clone(),
        held.clone(),
        trace_span.clone(),
        item.may_defer,
    );
    let request = context.request(item.key.clone(), item.memory.clone());
    let result = worker.run(&item.key.namespace, context.reconcile(request, &writer)).await;
    let (result, last) = record_result(context, result, began.elapsed(), trace_span);
    let mut effects = writer.finish();
    if held.grant().is_none() {
        report_shadow(context, &effects.planned_writes);
        effects.requeue = effects.requeue.map(|at| at.max(began + SHADOW_PAUSE));
    } else if let Some(json) = effects.shared.take() {
        soft_state.memories.send_modify(|memories| memories.put(item.key.clone(), json, Instant::now()));
    }
    effects.expectations.settle().await;
    // A failure is retried anyway, and must keep its back-off.
    let is_unseen = effects.first_write.is_some_and(|sent| effects.expectations.were_listed_since(sent));
    if is_unseen && result == ReconcileResult::Done {
        effects.requeue = Some(Instant::now());
    }
    let ReconcileEffects { requeue, memory, deferred, cooldown, .. } = effects;
    (RequeueDecision { result, requeue, memory, deferred, cooldown }, last)
}

fn report_shadow(context: &ControllerContext, planned_writes: &[PlannedWrite]) {
    context.metrics.shadow_writes.inc_by(planned_writes.len() as u64);
    for same in planned_writes.chunk_by(|a, b| (a.verb, &a.object) == (b.verb, &b.object)) {
        let fields: Vec<_> = same[0].edits.iter().take(8).map(|edit| &edit.path).collect();
        info!(write = same[0].to_string(), times = same.len(), ?fields, "would write");
    }
}

fn record_result(
    context: &ControllerContext,
    result: Result<(), Error>,
    took: Duration,
    trace_span: &SpanHandle,
) -> (ReconcileResult, LastReconcile) {
    let metrics = &context.metrics;
    metrics.time.iter().for_each(|time| time.observe(took.as_secs_f64()));
    let last = LastReconcile {
        at: Timestamp::now(),
        took,
        error: None,
        conflicted: false,
        trace_id: trace_span.trace,
    };
    let Err(error) = result else {
        metrics.successes.inc();
        return (ReconcileResult::Done, last);
    };
    metrics.errors.iter().for_each(|errors| _ = errors.inc());
    metrics.retries.inc_by(error.retry_within.is_some().into());
    let cause: String = error.to_string().chars().take(MAX_ERROR_CHARS).collect();
    let conflicted = error.is_routine();
    // The cause is logged as a quoted field, as it may repeat a user's text.
    if conflicted {
        debug!(cause, "the plan was overtaken");
    } else {
        warn!(cause, "reconcile failed");
    }
    let result = error.retry_within.map_or(ReconcileResult::Terminal, ReconcileResult::Retry);
    (result, LastReconcile { error: Some(cause), conflicted, ..last })
}
