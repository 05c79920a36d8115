//! Runs the reconciles of one key.
//!
//! The actor lives while its key is busy. A pass that panics counts as a failed pass, and one whose
//! partition is lost is cancelled.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture};
use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanKind, Status};
use tokio::time::{sleep_until, timeout};
use tracing::{Instrument, debug, error_span, info, warn};

use super::controller_actor::{ControllerActor, Finished, WorkerFreed};
use super::ledger::OVERDUE;
use super::queue::{Job, Outcome, Verdict};
use super::{Site, Tenure, Work};
use crate::cache::Entry;
use crate::inspect::{Intent, LastPass};
use crate::trace::Trail;
use crate::write::Effects;
use crate::{Error, Pass, RequestError, Writer};

/// An error may repeat a user's text, of any length.
const LONGEST_ERROR: usize = 2000;
/// What a shadow replica plans never comes about, so a key that asks to run again at once would spin.
const SHADOW_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct KeyActor {
    pub site: Arc<Site>,
    pub controller: Addr<ControllerActor>,
}

impl Actor for KeyActor {
    type Context = Context<Self>;
}

pub(super) struct Run {
    pub job: Job,
    pub work: Work,
    /// The object whose change queued the key.
    pub cause: Option<Entry>,
}

impl Message for Run {
    type Result = ();
}

impl Handler<Run> for KeyActor {
    type Result = ();

    fn handle(&mut self, Run { job, work, cause }: Run, ctx: &mut Context<Self>) {
        let (site, worker) = (self.site.clone(), Worker(self.controller.clone()));
        let (key, tenure) = (job.key.clone(), work.tenure().clone());
        let object = site.cached(&key);
        let trail = site.tracer.begin(cause.iter().chain(&object).map(|entry| entry.meta()));
        // At this level the span names the key in every line that a filter lets through.
        let span =
            error_span!("reconcile", controller = site.name, key = key.to_string(), trace_id = %trail.trace);
        let pass = async move {
            let (outcome, last) = tokio::select! {
                biased;
                () = work.tenure().ended() => (Outcome::default(), None),
                (outcome, last) = pass(&site, &job, work.tenure(), &trail, worker) => (outcome, Some(last)),
            };
            trail.end(SpanKind::Internal, || {
                let (result, status) = match &last {
                    None => ("cancelled", Status::Unset),
                    Some(LastPass { error: None, .. }) => ("success", Status::Unset),
                    Some(LastPass { overtaken: true, .. }) => ("overtaken", Status::Unset),
                    Some(LastPass { error: Some(error), .. }) => ("error", Status::error(error.clone())),
                };
                let mut attributes = attributes(&site, &job, work.tenure());
                attributes.push(KeyValue::new("shoal.result", result));
                attributes.extend(cause.map(|it| KeyValue::new("shoal.cause", it.meta().key().to_string())));
                (format!("reconcile {}", site.name).into(), attributes, status)
            });
            // A handover need not wait for the rest.
            drop(work);
            if let Some(until) = outcome.rest {
                sleep_until(until.into()).await;
            }
            (outcome, last)
        };
        ctx.spawn(pass.instrument(span).into_actor(self).map(|(outcome, last), actor, _| {
            actor.controller.do_send(Finished { key, tenure, outcome, last });
        }));
    }
}

fn attributes(site: &Site, job: &Job, tenure: &Tenure) -> Vec<KeyValue> {
    vec![
        KeyValue::new("shoal.controller", site.name),
        KeyValue::new("shoal.key", job.key.to_string()),
        site.tracer.replica(),
        KeyValue::new("shoal.partition", tenure.partition.index() as i64),
        KeyValue::new("shoal.trigger", job.trigger.name()),
        KeyValue::new("shoal.queue_seconds", job.waited.as_secs_f64()),
    ]
}

/// One of the controller's workers, given back on drop.
struct Worker(Addr<ControllerActor>);

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.do_send(WorkerFreed);
    }
}

async fn pass(
    site: &Arc<Site>,
    job: &Job,
    tenure: &Arc<Tenure>,
    trail: &Trail,
    worker: Worker,
) -> (Outcome, LastPass) {
    let began = Instant::now();
    let writer = Writer::new(site.clone(), tenure.clone(), trail.clone(), job.may_defer);
    let input = Pass { key: job.key.clone(), now: Timestamp::now(), memory: job.memory.clone() };
    let result = {
        let mut reconcile = pin!(site.reconcile(input, &writer));
        let in_time = timeout(OVERDUE, &mut reconcile).await;
        drop(worker);
        match in_time {
            Ok(result) => result,
            Err(_) => reconcile.await,
        }
    };
    let (verdict, last) = judge(site, result, began.elapsed(), trail);
    let mut effects = writer.finish();
    if tenure.grant().is_none() {
        report_shadow(site, &effects.intents);
        effects.requeue = effects.requeue.map(|at| at.max(began + SHADOW_PAUSE));
    }
    effects.expectations.settle().await;
    let Effects { requeue, memory, deferred, rest, .. } = effects;
    (Outcome { verdict, requeue, memory, deferred, rest }, last)
}

fn report_shadow(site: &Site, intents: &[Intent]) {
    site.channel.api.metrics.shadow_writes.inc_by(intents.len() as u64);
    for same in intents.chunk_by(|a, b| (a.verb, &a.object) == (b.verb, &b.object)) {
        let fields: Vec<_> = same[0].edits.iter().take(8).map(|edit| &edit.path).collect();
        info!(write = same[0].to_string(), times = same.len(), ?fields, "would write");
    }
}

fn judge(site: &Site, result: Result<(), Error>, took: Duration, trail: &Trail) -> (Verdict, LastPass) {
    let metrics = &site.metrics;
    metrics.time.iter().for_each(|time| time.observe(took.as_secs_f64()));
    let last = LastPass { at: Timestamp::now(), took, error: None, overtaken: false, trace_id: trail.trace };
    let Err(error) = result else {
        metrics.successes.inc();
        return (Verdict::Done, last);
    };
    metrics.errors.iter().for_each(|errors| _ = errors.inc());
    metrics.retries.inc_by(error.retry_within.is_some().into());
    let cause: String = error.to_string().chars().take(LONGEST_ERROR).collect();
    let overtaken = error.request().is_some_and(RequestError::is_routine);
    // Quoted, as the message may repeat a user's text.
    if overtaken {
        debug!(cause, "the plan was overtaken");
    } else {
        warn!(cause, "reconcile failed");
    }
    let verdict = error.retry_within.map_or(Verdict::Stuck, Verdict::Retry);
    (verdict, LastPass { error: Some(cause), overtaken, ..last })
}
