//! What the admin API asks of a controller actor.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Context, Handler, Message, MessageResult, ResponseFuture};
use jiff::Timestamp;
use shoal_shard::Partition;
use tokio::time::timeout;

use super::ControllerActor;
use crate::inspect::{Filter, KeyReport, Load, Rehearsed};
use crate::run::Tenure;
use crate::run::queue::Trigger;
use crate::trace::Trail;
use crate::{Error, Key, Pass, Writer};

const LONGEST_REHEARSAL: Duration = Duration::from_secs(8);

/// Asks for the partitions whose keys run, and the keys that the actor knows of.
pub(crate) struct Survey(pub Filter);

impl Message for Survey {
    type Result = (HashSet<Partition>, Vec<KeyReport>);
}

impl Handler<Survey> for ControllerActor {
    type Result = MessageResult<Survey>;

    fn handle(&mut self, Survey(filter): Survey, _: &mut Context<Self>) -> Self::Result {
        let keys: HashSet<_> =
            self.queue.keys().chain(self.ledger.keys()).filter(|key| filter.passes_key(key)).collect();
        let now = Timestamp::now();
        let held = keys.into_iter().filter(|key| self.open.contains_key(&key.partition()));
        let reports = held.map(|key| self.ledger.report(self.site.name, key, &self.queue, now)).collect();
        MessageResult((self.open.keys().copied().collect(), reports))
    }
}

pub(crate) struct Tally;

impl Message for Tally {
    type Result = Load;
}

impl Handler<Tally> for ControllerActor {
    type Result = MessageResult<Tally>;

    fn handle(&mut self, _: Tally, _: &mut Context<Self>) -> Self::Result {
        MessageResult(Load {
            queued: self.queue.waiting(),
            running: self.ledger.running(),
            failing: self.ledger.failing(Timestamp::now()),
            reconciles: self.site.metrics.successes.get() + self.site.metrics.errors[0].get(),
        })
    }
}

/// Queues a key, if the replica holds it.
pub(crate) struct Wake(pub Key);

impl Message for Wake {
    type Result = ();
}

impl Handler<Wake> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Wake(key): Wake, ctx: &mut Context<Self>) {
        self.trigger([key], Trigger::Request, ctx);
    }
}

/// Runs a pass that sends no write and leaves no mark, beside any real one.
pub(crate) struct Rehearse(pub Key);

impl Message for Rehearse {
    type Result = Rehearsed;
}

impl Handler<Rehearse> for ControllerActor {
    type Result = ResponseFuture<Rehearsed>;

    fn handle(&mut self, Rehearse(key): Rehearse, _: &mut Context<Self>) -> Self::Result {
        let (site, memory) = (self.site.clone(), self.queue.memory(&key));
        Box::pin(async move {
            if !site.rehearsable {
                let error =
                    Some("this controller may act outside the cluster, so it is not rehearsed".into());
                return Rehearsed { error, ..Rehearsed::default() };
            }
            let tenure = Arc::new(Tenure::unheld(&site.identity, key.partition()));
            let writer = Writer::new(site.clone(), tenure, Trail::none(), false);
            let pass = site.reconcile(Pass { key, now: Timestamp::now(), memory }, &writer);
            let late = |_| Err(Error::new(format!("no result within {LONGEST_REHEARSAL:?}")));
            let result = timeout(LONGEST_REHEARSAL, pass).await.unwrap_or_else(late);
            let effects = writer.finish();
            Rehearsed {
                writes: effects.intents,
                error: result.err().map(|error| error.to_string()),
                again_in: effects.requeue.map(|at| at.saturating_duration_since(Instant::now())),
            }
        })
    }
}
