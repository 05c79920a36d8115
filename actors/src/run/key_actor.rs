//! Runs the reconciles of one key.
//!
//! The actor lives while its key is busy. A pass that panics counts as a failed pass, and one whose
//! partition is lost is cancelled.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture};
use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::timeout;
use tracing::{Instrument, Span, debug, field, info_span, warn};

use super::controller_actor::{ControllerActor, Finished, WorkerFreed};
use super::queue::{Job, Outcome, Verdict};
use super::{Site, Work};
use crate::{Error, Pass, RequestError, Writer};

/// A pass that takes longer stops counting against the controller's workers.
const OVERDUE: Duration = Duration::from_secs(10);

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
}

impl Message for Run {
    type Result = ();
}

impl Handler<Run> for KeyActor {
    type Result = ();

    fn handle(&mut self, Run { job, work }: Run, ctx: &mut Context<Self>) {
        let (key, tenure) = (job.key.clone(), work.tenure().clone());
        let span = info_span!(
            "reconcile",
            controller = self.site.name,
            key = ?key.to_string(),
            partition = tenure.grant.partition().index(),
            epoch = %tenure.grant.epoch(),
            trigger = ?job.trigger,
            waited = ?job.waited,
            result = field::Empty,
        );
        let (site, worker) = (self.site.clone(), Worker(self.controller.clone()));
        let pass = async move {
            tokio::select! {
                biased;
                () = work.tenure().ended() => Outcome::default(),
                outcome = pass(site, job, &work, worker) => outcome,
            }
        };
        ctx.spawn(pass.instrument(span).into_actor(self).map(|outcome, actor, _| {
            actor.controller.do_send(Finished { key, tenure, outcome });
        }));
    }
}

/// One of the controller's workers, given back on drop.
struct Worker(Addr<ControllerActor>);

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.do_send(WorkerFreed);
    }
}

async fn pass(site: Arc<Site>, job: Job, work: &Work, worker: Worker) -> Outcome {
    let began = Instant::now();
    let writer = Writer::new(site.clone(), work.tenure().clone(), job.may_defer);
    let input = Pass { key: job.key, now: Timestamp::now(), memory: job.memory };
    let result = {
        let mut reconcile =
            pin!(AssertUnwindSafe(site.controller.clone().reconcile(input, &writer)).catch_unwind());
        let in_time = timeout(OVERDUE, &mut reconcile).await;
        drop(worker);
        match in_time {
            Ok(result) => result,
            Err(_) => reconcile.await,
        }
    };
    site.metrics.time.observe(began.elapsed().as_secs_f64());
    let verdict = judge(&site, result.unwrap_or_else(|_| Err(Error::new("the controller panicked"))));
    let effects = writer.finish();
    effects.expectations.settle().await;
    Outcome { verdict, requeue: effects.requeue, memory: effects.memory, deferred: effects.deferred }
}

fn judge(site: &Site, result: Result<(), Error>) -> Verdict {
    let Err(error) = result else {
        Span::current().record("result", "success");
        site.metrics.successes.inc();
        return Verdict::Done;
    };
    Span::current().record("result", "error");
    site.metrics.errors.inc();
    // Quoted, as the message may repeat a user's text.
    let cause = error.to_string();
    if error.request().is_some_and(RequestError::is_routine) {
        debug!(?cause, "the plan was overtaken");
    } else {
        warn!(?cause, "reconcile failed");
    }
    error.retry_within.map_or(Verdict::Stuck, Verdict::Retry)
}
