//! Runs a [`Reconciler`] as a [`Controller`].

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::json::replay;
use super::outside::supervise;
use super::plan::{Edit, Write};
use super::status::shorten;
use super::uses::Rules;
use super::view::typed;
use super::{Fence, Plan, Reconciler, Typed};
use crate::{
    Controller, Deletion, Error, Event, Key, Meta, Pass, Patch, Propagation, RequestError, Setup, Uid, Writer,
};

pub(super) struct Driver<R: Reconciler> {
    pub reconciler: Arc<R>,
    pub rules: Arc<Rules<R::Object>>,
}

/// A pass, up to its first write.
pub(super) struct Begun<K: Typed> {
    pub plan: Plan<K>,
    pub result: Result<(), Error>,
}

impl<K: Typed> std::fmt::Debug for Begun<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.plan.fmt(f)
    }
}

impl<R: Reconciler> Driver<R> {
    pub fn new(name: &'static str, reconciler: R, setup: &mut Setup) -> Self {
        let rules = Rules::collect(name, setup, |uses| reconciler.declare(uses));
        Self { reconciler: Arc::new(reconciler), rules }
    }

    /// Runs the reconciler's `plan`. `None` if there is nothing to do for the key.
    pub fn begin(&self, key: &Key, now: Timestamp) -> Result<Option<Begun<R::Object>>, Error> {
        let Some(cached) = self.rules.object(key)? else { return Ok(None) };
        let is_going = cached.meta.is_terminating();
        if is_going && !self.rules.finalizer.is_some_and(|it| cached.meta.has_finalizer(it)) {
            return Ok(None);
        }
        let object = typed(&cached).map_err(Error::terminal)?;
        let mut plan = Plan::new(self.rules.clone(), cached, object.clone(), now);
        let result = if is_going { Ok(()) } else { self.reconciler.plan(&object, &mut plan) };
        Ok(Some(Begun { plan, result }))
    }

    /// The reconciler's `act` or `cleanup`.
    pub fn outside(
        &self,
        mut plan: Plan<R::Object>,
        fence: Fence,
    ) -> impl Future<Output = Begun<R::Object>> + Send + use<R> {
        let reconciler = self.reconciler.clone();
        async move {
            let object = plan.object.clone();
            let result = if plan.cached.meta.is_terminating() {
                reconciler.cleanup(&object, &mut plan, fence).await
            } else {
                reconciler.act(&object, &mut plan, fence).await
            };
            Begun { plan, result }
        }
    }

    async fn carry_out(&self, mut begun: Begun<R::Object>, writer: &Writer) -> Result<(), Error> {
        let (read, rules) = (begun.plan.cached.meta.clone(), &self.rules);
        let (mut sender, is_rehearsal) =
            (Sender { writer, latest: HashMap::new() }, writer.live().is_rehearsal());
        if let Some(missing) = rules.finalizer.filter(|it| !read.has_finalizer(it)) {
            let finalizers = read.finalizers.iter().map(|it| it.as_str()).chain([missing]);
            set_finalizers(writer, &read, finalizers.collect()).await?;
            // That change triggers the next pass, which a rehearsal would never show.
            if !is_rehearsal {
                return Ok(());
            }
        }
        if begun.result.is_ok() {
            sender.flush(&mut begun.plan).await?;
            if !is_rehearsal || rules.rehearsable {
                let work = self.outside(begun.plan, Fence::of(writer.tenure()));
                begun = supervise(writer.tenure(), rules.deadline, work).await?;
            }
        }
        let Begun { mut plan, result } = begun;
        if result.is_ok() {
            plan.settle_children();
            sender.flush(&mut plan).await?;
        }
        if let Some(edit) = plan.settle_status(result.as_ref().err())? {
            let replaced = sender.latest(&read).clone();
            if !is_rehearsal {
                rules.echoes.expect(&replaced);
            }
            let sent = sender.edit(edit).await;
            if !is_rehearsal && sender.latest(&read).revision == replaced.revision {
                rules.echoes.cancel(&replaced);
            }
            sent?;
        }
        if let Some(finalizer) = rules.finalizer.filter(|_| plan.is_cleaned_up(result.as_ref().err())) {
            let latest = sender.latest(&read);
            let others = latest.finalizers.iter().map(|it| it.as_str()).filter(|it| *it != finalizer);
            set_finalizers(writer, latest, others.collect()).await?;
        }
        plan.events.drain(..).for_each(|event| writer.record(&read, event));
        plan.requeue.inspect(|delay| writer.requeue_after(*delay));
        result
    }
}

impl<K: Typed> Plan<K> {
    pub(super) fn is_cleaned_up(&self, error: Option<&Error>) -> bool {
        self.cached.meta.is_terminating() && error.is_none() && self.requeue.is_none()
    }
}

impl<R: Reconciler> Controller for Driver<R> {
    type Facts = ();
    type Plan = Option<Begun<R::Object>>;

    fn plan(&self, pass: &Pass, (): ()) -> Result<Self::Plan, Error> {
        self.begin(&pass.key, pass.now)
    }

    async fn execute(&self, begun: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some(begun) = begun else { return Ok(()) };
        let cached = begun.plan.cached.clone();
        self.carry_out(begun, writer).await.inspect_err(|error| {
            if !error.request().is_some_and(RequestError::is_routine) {
                writer.record(&cached.meta, Event::warning("ReconcileFailed", shorten(&error.to_string())));
            }
        })
    }
}

async fn set_finalizers(writer: &Writer, read: &Meta, finalizers: Vec<&str>) -> Result<Meta, RequestError> {
    writer.patch(read, Patch::merge(json!({"metadata": {"finalizers": finalizers}})).if_unchanged()).await
}

struct Sender<'a> {
    writer: &'a Writer,
    /// What this pass's edits have made of each object, for the next edit to build on.
    latest: HashMap<Uid, (Meta, Value)>,
}

impl Sender<'_> {
    fn latest<'a>(&'a self, read: &'a Meta) -> &'a Meta {
        self.latest.get(&read.uid).map_or(read, |(meta, _)| meta)
    }

    async fn flush<K: Typed>(&mut self, plan: &mut Plan<K>) -> Result<(), RequestError> {
        for write in std::mem::take(&mut plan.writes) {
            match write {
                Write::Apply { resource, key, read, body } => {
                    self.writer.apply(&resource, &key, read.as_ref(), body).await?;
                }
                Write::Edit(edit) => self.edit(edit).await?,
                Write::Delete(read) => {
                    self.writer.delete(&read, Deletion::default().propagate(Propagation::Background)).await?;
                }
            }
        }
        Ok(())
    }

    async fn edit(&mut self, Edit { read, stored, subresource, old, new }: Edit) -> Result<(), RequestError> {
        let (read, before) = self.latest.get(&read.uid).cloned().unwrap_or((read, stored));
        let mut after = before.clone();
        replay(&mut after, &old, &new);
        let written = self.writer.replace(&read, subresource, before, &after).await?;
        self.latest.insert(read.uid, written);
        Ok(())
    }
}
