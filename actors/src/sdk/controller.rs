//! Runs a [`Reconciler`] as a [`Controller`].
//!
//! The finalizer is stored before anything else is done for an object, so a deletion can never skip the
//! cleanup of work that has begun. The status is written after the children, so it never reports what was not
//! applied.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::cache_reader::typed;
use super::declarations::Declared;
use super::plan::{ObjectEdit, PlanWrite};
use super::status::shorten;
use super::supervise::supervise;
use super::{FencingToken, Plan, Reconciler, Typed};
use crate::api::RequestError;
use crate::client::{Deletion, Event, Patch, Propagation, Writer};
use crate::object::{Key, Meta, Uid, apply_edit};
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
    pub fn begin(&self, key: &Key, now: Timestamp) -> Result<Option<PlannedReconcile<R::Object>>, Error> {
        let Some(cached) = self.declared.object(key)? else { return Ok(None) };
        let is_terminating = cached.meta.is_terminating();
        if is_terminating && !self.declared.finalizer.is_some_and(|it| cached.meta.has_finalizer(it)) {
            return Ok(None);
        }
        let object = typed(&cached).map_err(Error::terminal)?;
        let mut plan = Plan::new(self.declared.clone(), cached, object.clone(), now);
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

    async fn execute_plan(
        &self,
        mut planned: PlannedReconcile<R::Object>,
        writer: &Writer,
    ) -> Result<(), Error> {
        let (read, declared) = (planned.plan.cached.meta.clone(), &self.declared);
        let (mut executor, is_dry_run) =
            (PlanExecutor { writer, latest: HashMap::new() }, writer.live().is_dry_run());
        if let Some(missing) = declared.finalizer.filter(|it| !read.has_finalizer(it)) {
            let finalizers = read.finalizers.iter().map(|it| it.as_str()).chain([missing]);
            set_finalizers(writer, &read, finalizers.collect()).await?;
            // That change triggers the next reconcile, which a dry run would never show.
            if !is_dry_run {
                return Ok(());
            }
        }
        if planned.result.is_ok() {
            executor.flush(&mut planned.plan).await?;
            if !is_dry_run || declared.supports_dry_run {
                let work = self.act_or_cleanup(planned.plan, FencingToken::of(writer.held()));
                planned = supervise(writer.held(), declared.deadline, work).await?;
            }
        }
        let PlannedReconcile { mut plan, result } = planned;
        if result.is_ok() {
            plan.plan_pruning();
            executor.flush(&mut plan).await?;
        }
        if let Some(edit) = plan.plan_status(result.as_ref().err())? {
            let replaced = executor.latest(&read).clone();
            if !is_dry_run {
                declared.own_status_writes.expect(&replaced);
            }
            let sent = executor.edit(edit).await;
            if !is_dry_run && executor.latest(&read).revision == replaced.revision {
                declared.own_status_writes.cancel(&replaced);
            }
            sent?;
        }
        if let Some(finalizer) = declared.finalizer.filter(|_| plan.is_cleaned_up(result.as_ref().err())) {
            let latest = executor.latest(&read);
            let others = latest.finalizers.iter().map(|it| it.as_str()).filter(|it| *it != finalizer);
            set_finalizers(writer, latest, others.collect()).await?;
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
        self.begin(&request.key, request.now)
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

/// Sends the writes of a plan.
struct PlanExecutor<'a> {
    writer: &'a Writer,
    /// What this reconcile's edits have made of each object, for the next edit to build on.
    latest: HashMap<Uid, (Meta, Value)>,
}

impl PlanExecutor<'_> {
    fn latest<'a>(&'a self, read: &'a Meta) -> &'a Meta {
        self.latest.get(&read.uid).map_or(read, |(meta, _)| meta)
    }

    async fn flush<K: Typed>(&mut self, plan: &mut Plan<K>) -> Result<(), RequestError> {
        for write in std::mem::take(&mut plan.writes) {
            match write {
                PlanWrite::Apply { resource, key, read, body } => {
                    self.writer.apply(&resource, &key, read.as_ref(), body).await?;
                }
                PlanWrite::ObjectEdit(edit) => self.edit(edit).await?,
                PlanWrite::Delete(read) => {
                    self.writer.delete(&read, Deletion::default().propagate(Propagation::Background)).await?;
                }
            }
        }
        Ok(())
    }

    async fn edit(
        &mut self,
        ObjectEdit { read, stored, subresource, old, new }: ObjectEdit,
    ) -> Result<(), RequestError> {
        let (read, before) = self.latest.get(&read.uid).cloned().unwrap_or((read, stored));
        let mut after = before.clone();
        apply_edit(&mut after, &old, &new);
        let written = self.writer.replace(&read, subresource, before, &after).await?;
        self.latest.insert(read.uid, written);
        Ok(())
    }
}
