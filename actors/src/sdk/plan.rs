//! What one reconcile wants, collected without any request.

use std::any::TypeId;
use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::cache_reader::{CachedJson, undeclared};
use super::declarations::Declared;
use super::json::normalise;
use super::status::DesiredCondition;
use super::write::{ObjectEdit, PlanWrite};
use super::{CacheReader, Typed};
use crate::api::Verb;
use crate::client::Event;
use crate::object::{Key, Meta, Resource, decode};
use crate::runtime::Error;

/// What should be true of one object of kind `K` and of its children.
///
/// Its methods send nothing. The runtime makes the writes afterwards, in order. After one has
/// [failed](super::Reconciler::write_failed), it still writes the other children and the status, but edits and deletes nothing.
pub struct Plan<K: Typed> {
    pub(super) declared: Arc<Declared<K>>,
    pub(super) cached: Arc<CachedJson<K>>,
    pub(super) object: Arc<K>,
    /// The object with the status that it should have.
    pub(super) draft: Option<K>,
    pub(super) conditions: Vec<DesiredCondition>,
    pub(super) now: Timestamp,
    pub(super) writes: Vec<PlanWrite>,
    pub(super) kept: HashSet<Key>,
    /// Children that go unless they are kept.
    pub(super) prunable: Vec<Meta>,
    /// Fingerprints of children, each with an apply that is known to leave it as it is, although the two look different.
    pub(super) no_op_applies: HashSet<u64>,
    /// Those that the last reconcile knew.
    pub(super) earlier_no_op_applies: HashSet<u64>,
    pub(super) events: Vec<Event>,
    pub(super) requeue: Option<Duration>,
}

impl<K: Typed> fmt::Debug for Plan<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.writes.iter().map(PlanWrite::to_string)).finish()
    }
}

impl<K: Typed> Plan<K> {
    pub(super) fn new(
        declared: Arc<Declared<K>>,
        cached: Arc<CachedJson<K>>,
        object: Arc<K>,
        now: Timestamp,
    ) -> Self {
        let (draft, conditions, writes, kept, prunable, events, requeue) = Default::default();
        let (no_op_applies, earlier_no_op_applies) = Default::default();
        Self {
            declared,
            cached,
            object,
            draft,
            conditions,
            now,
            writes,
            kept,
            prunable,
            no_op_applies,
            earlier_no_op_applies,
            events,
            requeue,
        }
    }

    /// When the reconcile began. Use this and not the clock, so that a test can set it.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// The cached object of that name, in this object's namespace or the cluster scope, as [`CacheReader::get`] gives it.
    pub fn get<T: Typed>(&self, name: &str) -> Result<Option<Arc<T>>, Error> {
        self.view().get(&self.cached.meta.namespace, name)
    }

    /// All that is cached.
    pub fn view(&self) -> &CacheReader {
        &self.declared.view
    }

    /// Edits an object that was read from the cache, unless it has changed since. Fields that `T` does not know
    /// stay, and an edit that changes nothing sends nothing.
    ///
    /// It [requires](super::Declarations::requires) [`Verb::UPDATE`] on `T`, or [`Verb::UPDATE_STATUS`] for a change
    /// to the status.
    pub fn update<T: Typed>(&mut self, object: &T, edit: impl FnOnce(&mut T)) -> Result<(), Error> {
        let mut edited = object.clone();
        edit(&mut edited);
        let (old, mut new) = (serde_json::to_value(object)?, serde_json::to_value(edited)?);
        if old != new {
            normalise(&Resource::of::<T>(), &mut new);
        }
        if old == new {
            return Ok(());
        }
        let read = meta_of(object)?;
        let cached = self.view().whole_cache::<T>(&read.namespace)?.get(&read.namespace, &read.name);
        let mut stored = cached.map_or_else(|| Ok(old.clone()), |it| it.json())?;
        // If the cache has moved on, the write must conflict.
        stored["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
        let mut with_status = old.clone();
        if old["status"] != new["status"] {
            with_status["status"] = std::mem::replace(&mut new["status"], old["status"].clone());
        }
        for (verb, subresource, mut new) in
            [(Verb::UPDATE, None, new), (Verb::UPDATE_STATUS, Some("status"), with_status)]
        {
            if new["status"].is_null() && old.get("status").is_none() {
                new.as_object_mut().map(|fields| fields.remove("status"));
            }
            if new != old {
                self.check::<T>(verb)?;
                let (read, stored, old) = (read.clone(), stored.clone(), old.clone());
                self.writes.push(PlanWrite::ObjectEdit(ObjectEdit { read, stored, subresource, old, new }));
            }
        }
        Ok(())
    }

    /// Deletes an object that was read from the cache, and never a later one of its name. It
    /// [requires](super::Declarations::requires) [`Verb::DELETE`] on `T`.
    pub fn delete<T: Typed>(&mut self, object: &T) -> Result<(), Error> {
        self.check::<T>(Verb::DELETE)?;
        let read = meta_of(object)?;
        if !read.is_terminating() {
            self.writes.push(PlanWrite::Delete(read));
        }
        Ok(())
    }

    /// Records an Event about the object. Repeats are counted, and a flood is cut off.
    pub fn event(&mut self, event: Event) {
        self.events.push(event);
    }

    /// Runs the object again after `delay` at the latest. Each reconcile sets its timer anew.
    pub fn requeue_after(&mut self, delay: Duration) {
        self.requeue = Some(self.requeue.map_or(delay, |earlier| earlier.min(delay)));
    }

    pub(super) fn check<T: Typed>(&self, verb: Verb) -> Result<(), Error> {
        let is_declared = self.declared.verbs.contains(&(TypeId::of::<T>(), verb));
        if is_declared { Ok(()) } else { Err(undeclared::<T>("requires", &format!("&[{verb:?}]"))) }
    }
}

fn meta_of<T: Typed>(object: &T) -> Result<Meta, Error> {
    let json = serde_json::json!({"metadata": object.meta()});
    let read = decode::meta(&Resource::of::<T>(), &json.to_string()).ok().filter(|it| !it.uid.is_empty());
    let unread = || format!("this {} has no name or no UID; take it from the cache", T::kind(&()));
    read.ok_or_else(|| Error::new(unread()).terminal())
}
