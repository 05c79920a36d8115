//! Runs a [`Reconciler`] as a [`Controller`].
//!
//! The finalizer is stored before anything else is done for an object, so a deletion can never skip the
//! cleanup of work that has begun. The status is written after the children, so the reconciler can report a write
//! that failed.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::json;

use super::cache_reader::typed;
use super::declarations::Declared;
use super::executor::PlanExecutor;
use super::status::shorten;
use super::supervise::supervise;
use super::{FencingToken, Plan, Reconciler, Typed, WriteFailure};
use crate::api::RequestError;
use crate::client::{Event, Patch, Writer};
use crate::object::Meta;
use crate::runtime::{Controller, Error, ReconcileRequest, Setup};

pub(super) struct ReconcilerController<R: Reconciler> {
    pub reconciler: Arc<R>,
    pub declared: Arc<Declared<R::Object>>,
}

/// A reconcile that has been planned, and has not written yet.
pub(super) struct PlannedReconcile<K: Typed> {
    pub plan: Plan<K>,
    pub result: Result<(), Error>,
}

impl<K: Typed> std::fmt::Debug for PlannedReconcile<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.plan.fmt(f)
    }
}

impl<R: Reconciler> ReconcilerController<R> {
    pub fn new(name: &'static str, reconciler: R, setup: &mut Setup) -> Self {
        let declared = Declared::collect(name, setup, |uses| reconciler.declare(uses));
        Self { reconciler: Arc::new(reconciler), declared }
    }

    /// Runs the reconciler's `plan`. `None` if there is nothing to do for the key.
    pub fn begin(&self, request: &ReconcileRequest) -> Result<Option<PlannedReconcile<R::Object>>, Error> {
        let Some(cached) = self.declared.object(&request.key)? else { return Ok(None) };
        let is_terminating = cached.meta.is_terminating();
        if is_terminating && !self.declared.finalizer.is_some_and(|it| cached.meta.has_finalizer(it)) {
            return Ok(None);
        }
        let object = typed(&cached).map_err(Error::terminal)?;
        let mut plan = Plan::new(self.declared.clone(), cached, object.clone(), request.now);
        plan.earlier_no_op_applies = request.memory::<HashSet<u64>>().cloned().unwrap_or_default();
        let result = if is_terminating { Ok(()) } else { self.reconciler.plan(&object, &mut plan) };
        Ok(Some(PlannedReconcile { plan, result }))
    }

    /// The reconciler's `act` or `cleanup`.
    pub fn act_or_cleanup(
        &self,
        mut plan: Plan<R::Object>,
        fence: FencingToken,
    ) -> impl Future<Output = PlannedReconcile<R::Object>> + Send + use<R> {
        let reconciler = self.reconciler.clone();
        async move {
            let object = plan.object.clone();
            let result = if plan.cached.meta.is_terminating() {
                reconciler.cleanup(&object, &mut plan, fence).await
            } else {
                reconciler.act(&object, &mut plan, fence).await
            };
            PlannedReconcile { plan, result }
        }
    }

    /// Shows the reconciler the writes that failed. The reconcile fails with the first.
    pub fn report_failures(
        &self,
        PlannedReconcile { mut plan, result }: PlannedReconcile<R::Object>,
        failures: Vec<WriteFailure>,
    ) -> impl FnOnce() -> PlannedReconcile<R::Object> + Send + use<R> {
        let reconciler = self.reconciler.clone();
        move || {
            let object = plan.object.clone();
            failures.iter().for_each(|failure| reconciler.write_failed(&object, failure, &mut plan));
            PlannedReconcile { plan, result: failures.into_iter().next().map_or(result, |it| Err(it.error)) }
        }
    }

    async fn execute_plan(
        &self,
        mut planned: PlannedReconcile<R::Object>,
        writer: &Writer,
    ) -> Result<(), Error> {
        let (read, declared) = (planned.plan.cached.meta.clone(), &self.declared);
        let (mut executor, is_dry_run) =
            (PlanExecutor::new(writer, read.clone()), writer.live().is_dry_run());
        let reaches_caches = !is_dry_run || writer.is_simulated();
        if let Some(missing) = declared.finalizer.filter(|it| !read.has_finalizer(it)) {
            let finalizers = read.finalizers.iter().map(|it| it.as_str()).chain([missing]);
            let writer = writer.because("it must not go before its cleanup");
            set_finalizers(&writer, &read, finalizers.collect()).await?;
            // That change triggers the next reconcile.
            if reaches_caches {
                return Ok(());
            }
        }
        if planned.result.is_ok() {
            executor.flush(&mut planned.plan).await?;
            if executor.failures.is_empty() && (!is_dry_run || declared.supports_dry_run) {
                let work = self.act_or_cleanup(planned.plan, FencingToken::of(writer.held()));
                planned = supervise(writer.held(), declared.deadline, work).await?;
            } else if read.is_terminating() {
                let (name, kind) = (declared.name, read.resource.kind());
                writer.note_gap(format!("cannot know what the controller {name} deletes in its cleanup of a {kind}, as that has no dry run"));
            }
        }
        if planned.result.is_ok() {
            planned.plan.plan_pruning();
            executor.flush(&mut planned.plan).await?;
        }
        if !executor.failures.is_empty() {
            let report = self.report_failures(planned, std::mem::take(&mut executor.failures));
            planned = supervise(writer.held(), declared.deadline, async { report() }).await?;
        }
        let PlannedReconcile { mut plan, result } = planned;
        if let Some(edit) = plan.plan_status(result.as_ref().err())? {
            let replaced = executor.owner().clone();
            if reaches_caches {
                declared.own_status_writes.expect(&replaced);
            }
            let sent = executor.edit(edit).await;
            if reaches_caches && executor.owner().revision == replaced.revision {
                declared.own_status_writes.cancel(&replaced);
            }
            sent?;
        }
        if let Some(finalizer) = declared.finalizer.filter(|_| plan.is_cleaned_up(result.as_ref().err())) {
            let latest = executor.owner();
            let others = latest.finalizers.iter().map(|it| it.as_str()).filter(|it| *it != finalizer);
            set_finalizers(&writer.destroying_because("its cleanup is done"), latest, others.collect())
                .await?;
        }
        plan.events.drain(..).for_each(|event| writer.record_event(&read, event));
        plan.requeue.inspect(|delay| writer.requeue_after(*delay));
        result
    }
}

impl<K: Typed> Plan<K> {
    pub(super) fn is_cleaned_up(&self, error: Option<&Error>) -> bool {
        self.cached.meta.is_terminating() && error.is_none() && self.requeue.is_none()
    }
}

impl<R: Reconciler> Controller for ReconcilerController<R> {
    type Facts = ();
    type Plan = Option<PlannedReconcile<R::Object>>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        self.begin(request)
    }

    async fn execute(&self, planned: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some(planned) = planned else { return Ok(()) };
        let cached = planned.plan.cached.clone();
        self.execute_plan(planned, writer).await.inspect_err(|error| {
            if !error.is_routine() {
                writer.record_event(
                    &cached.meta,
                    Event::warning("ReconcileFailed", shorten(&error.to_string())),
                );
            }
        })
    }
}

async fn set_finalizers(writer: &Writer, read: &Meta, finalizers: Vec<&str>) -> Result<Meta, RequestError> {
    writer.patch(read, Patch::merge(json!({"metadata": {"finalizers": finalizers}})).if_unchanged()).await
}
