//! What the admin API asks of a controller actor.
//!
//! Only the actor touches its queue and history, so each answer shows one consistent moment.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Context, Handler, Message, MessageResult, ResponseFuture};
use jiff::Timestamp;
use shoal_shard::Partition;
use tokio::time::timeout;

use super::ControllerActor;
use crate::client::{HeldPartition, Writer};
use crate::object::Key;
use crate::runtime::queue::Trigger;
use crate::runtime::{DryRunResult, Error, KeyCounts, KeyFilter, KeyReport};
use crate::trace::SpanHandle;

const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(8);

/// Asks for the partitions whose keys run, and the keys that the actor knows of.
pub(crate) struct ListKeys(pub KeyFilter);

impl Message for ListKeys {
    type Result = (HashSet<Partition>, Vec<KeyReport>);
}

impl Handler<ListKeys> for ControllerActor {
    type Result = MessageResult<ListKeys>;

    fn handle(&mut self, ListKeys(filter): ListKeys, _: &mut Context<Self>) -> Self::Result {
        let keys: HashSet<_> =
            self.queue.keys().chain(self.history.keys()).filter(|key| filter.matches_key(key)).collect();
        let now = Timestamp::now();
        let held = keys.into_iter().filter(|key| self.open.contains_key(&key.partition()));
        let reports = held.map(|key| self.history.report(self.context.name, key, &self.queue, now)).collect();
        MessageResult((self.open.keys().copied().collect(), reports))
    }
}

/// Asks how many keys are queued, running and failing.
pub(crate) struct CountKeys;

impl Message for CountKeys {
    type Result = KeyCounts;
}

impl Handler<CountKeys> for ControllerActor {
    type Result = MessageResult<CountKeys>;

    fn handle(&mut self, _: CountKeys, _: &mut Context<Self>) -> Self::Result {
        MessageResult(KeyCounts {
            queued: self.queue.waiting(),
            running: self.history.running(),
            failing: self.history.failing(Timestamp::now()),
            reconciles: self.context.metrics.successes.get() + self.context.metrics.errors[0].get(),
        })
    }
}

/// Queues a key, if the replica holds it.
pub(crate) struct Enqueue(pub Key);

impl Message for Enqueue {
    type Result = ();
}

impl Handler<Enqueue> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Enqueue(key): Enqueue, ctx: &mut Context<Self>) {
        self.trigger([key], Trigger::Request, ctx);
    }
}

/// Dry-runs a key. That has no side effect, so it may overlap with a real reconcile.
pub(crate) struct DryRunKey(pub Key);

impl Message for DryRunKey {
    type Result = DryRunResult;
}

impl Handler<DryRunKey> for ControllerActor {
    type Result = ResponseFuture<DryRunResult>;

    fn handle(&mut self, DryRunKey(key): DryRunKey, _: &mut Context<Self>) -> Self::Result {
        let (context, memory) = (self.context.clone(), self.queue.memory(&key));
        Box::pin(async move {
            if !context.supports_dry_run {
                let error = Some("this controller may act outside the cluster, so it has no dry run".into());
                return DryRunResult { error, ..DryRunResult::default() };
            }
            let held = Arc::new(HeldPartition::for_dry_run(&context.identity, key.partition()));
            let writer = Writer::new(context.client.clone(), key.clone(), held, SpanHandle::none(), false);
            let reconcile = context.reconcile(context.request(key, memory), &writer);
            let late = |_| Err(Error::new(format!("no result within {DRY_RUN_TIMEOUT:?}")));
            let result = timeout(DRY_RUN_TIMEOUT, reconcile).await.unwrap_or_else(late);
            let effects = writer.finish();
            DryRunResult {
                writes: effects.planned_writes,
                error: result.err().map(|error| error.to_string()),
                requeue_after: effects.requeue.map(|at| at.saturating_duration_since(Instant::now())),
            }
        })
    }
}
