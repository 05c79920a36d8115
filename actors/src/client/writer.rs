//! The writes of one reconcile.
//!
//! Each update, patch and deletion carries the UID, and often the revision, that its plan read. So one that
//! lands late cannot hit a new object of the same name, or undo a newer change. Each write also leaves an
//! expectation for the caches, even if its outcome is unknown or its future is dropped.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::sleep;

use super::dry_run::DryRun;
use super::expectations::{Expectation, Expectations};
use super::reason::Reason;
use super::{ClientContext, Deletion, Event, HeldPartition, Patch, PlannedWrite, Reader};
use crate::api::{Failure, Representation, Request, RequestError};
use crate::backoff::Backoff;
use crate::object::{HasStatus, Key, Kind, Meta, Namespace, Object, Resource, Whole, set_type};
use crate::trace::SpanHandle;

const DEFAULT_DEFERRAL: Duration = Duration::from_secs(5);
const CREATE_TRIES: u32 = 3;
const CREATE_RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(1));

/// Carries out one reconcile's writes.
///
/// Each request passes the write gate just before it is sent, and the key does not plan again until
/// the caches show what was written. Calls may run concurrently.
pub struct Writer {
    pub(super) live: Reader,
    /// The key that is being reconciled.
    pub(super) key: Key,
    pub(super) reason: Option<Reason>,
    may_defer: bool,
    effects: Arc<Mutex<ReconcileEffects>>,
}

/// What one reconcile of a key hands to the next.
pub(crate) type KeyMemory = Arc<dyn Any + Send + Sync>;

/// What a reconcile leaves for the runtime.
#[derive(Default)]
pub(crate) struct ReconcileEffects {
    pub expectations: Expectations,
    /// When its first write was sent.
    pub first_write: Option<Instant>,
    pub requeue: Option<Instant>,
    pub memory: Option<KeyMemory>,
    /// The JSON for the key's later owners.
    pub shared: Option<Arc<str>>,
    /// How long a write that it skipped may wait.
    pub deferred: Option<Duration>,
    /// The key does not plan again before this.
    pub cooldown: Option<Instant>,
    /// The writes of a dry run.
    pub planned_writes: Vec<PlannedWrite>,
}

impl Writer {
    /// If the ring did not grant the partition, this is a dry run.
    pub(crate) fn new(
        context: Arc<ClientContext>,
        key: Key,
        held: Arc<HeldPartition>,
        trace_span: SpanHandle,
        may_defer: bool,
    ) -> Self {
        let dry_run = held.grant().is_none().then(DryRun::default);
        let may_defer = may_defer && dry_run.is_none();
        Self {
            live: Reader { context, held, trace_span, dry_run },
            key,
            reason: None,
            may_defer,
            effects: Arc::default(),
        }
    }

    pub(super) fn with_reason(&self, reason: Reason) -> Self {
        let Reader { context, held, trace_span, dry_run } = &self.live;
        Self {
            live: Reader {
                context: context.clone(),
                held: held.clone(),
                trace_span: trace_span.clone(),
                dry_run: dry_run.clone(),
            },
            key: self.key.clone(),
            reason: Some(reason),
            may_defer: self.may_defer,
            effects: self.effects.clone(),
        }
    }

    pub(crate) fn finish(self) -> ReconcileEffects {
        let planned_writes = self.live.dry_run.map(DryRun::into_writes).unwrap_or_default();
        ReconcileEffects { planned_writes, ..std::mem::take(&mut self.effects.lock()) }
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.live.context.now()
    }

    pub(crate) fn set_cooldown(&self, time: Option<Instant>) {
        self.effects.lock().cooldown = time;
    }

    /// Live reads, for a check just before a write.
    pub fn live(&self) -> &Reader {
        &self.live
    }

    /// Creates an object; `apiVersion` and `kind` are filled in.
    ///
    /// If `body` has a `generateName` and no name, the name is drawn here. So a request that goes
    /// unanswered can be repeated without the risk of a second object.
    pub async fn create<K: Kind>(
        &self,
        namespace: &Namespace,
        mut body: Value,
    ) -> Result<Object<K>, RequestError> {
        let resource = self.live.served::<K>();
        set_type(&mut body, &resource);
        let metadata = &body["metadata"];
        let prefix =
            metadata["generateName"].as_str().filter(|_| metadata["name"].is_null()).map(str::to_owned);
        let mut unknown = None;
        let mut tries = 0;
        loop {
            if let (Some(prefix), None) = (&prefix, &unknown) {
                body["metadata"]["name"] = generate_name(prefix).into();
            }
            tries += 1;
            let request =
                Request::list(&resource, namespace).create(&body).accepting(Representation::of::<K>());
            let error = match self.send(&resource, None, &request).await {
                Ok(response) => return self.written(&resource, None, &request, &response),
                Err(error) => error,
            };
            let taken = error.is(Failure::AlreadyExists);
            if error.may_have_applied() && tries < CREATE_TRIES {
                unknown = Some(error);
                sleep(CREATE_RETRY.jittered(tries)).await;
            } else if let Some(earlier) = unknown {
                // The object that exists is most likely from the earlier try. The next plan sees it either
                // way.
                return Err(if taken { earlier } else { error });
            } else if !taken || prefix.is_none() || tries == CREATE_TRIES {
                return Err(error);
            }
        }
    }

    /// Creates an object from exactly these bytes, for a kind that stores part of them as sent.
    /// `body` must have its `apiVersion`, `kind` and name.
    pub async fn create_verbatim<K: Kind>(
        &self,
        namespace: &Namespace,
        body: &RawValue,
    ) -> Result<Object<K>, RequestError> {
        let resource = K::resource();
        let request = Request::list(&resource, namespace).create(&body);
        let response = self.send(&resource, None, &request).await?;
        self.written(&resource, None, &request, &response)
    }

    /// Replaces an object by an edited copy of its JSON, unless it changed after it was read.
    /// Returns `None`, and sends nothing, if `edit` changes nothing.
    pub async fn update<K: Kind<Keep = Whole>>(
        &self,
        object: &Object<K>,
        edit: impl FnOnce(&mut Value),
    ) -> Result<Option<Object<K>>, RequestError> {
        self.put(object, None, |json| {
            edit(json);
            Ok(())
        })
        .await
    }

    /// Like [`Writer::update`], for a subresource that takes the whole object, such as `status` or
    /// `finalize`.
    pub async fn update_subresource<K: Kind<Keep = Whole>>(
        &self,
        object: &Object<K>,
        subresource: &str,
        edit: impl FnOnce(&mut Value) -> serde_json::Result<()>,
    ) -> Result<Option<Object<K>>, RequestError> {
        self.put(object, Some(subresource), edit).await
    }

    /// Writes `status`, keeping the object's metadata and the status fields that the view does not know.
    /// Returns `None`, and sends nothing, if it is the status that was read.
    pub async fn update_status<K: HasStatus>(
        &self,
        object: &Object<K>,
        status: &K::Status,
    ) -> Result<Option<Object<K>>, RequestError> {
        if object.status() == status {
            return Ok(None);
        }
        self.put(object, Some("status"), |json| object.write_status(json, status)).await
    }

    /// Patches an object, and returns its new metadata without annotations.
    pub async fn patch(&self, object: &Meta, patch: Patch) -> Result<Meta, RequestError> {
        let mut request = Request::for_object(object).subresource(patch.subresource);
        if let Some(manager) = patch.applier {
            request = request.query("fieldManager", manager).query("force", true);
        }
        let request =
            request.patch(patch.content_type, &patch.body_for(object)).accepting(Representation::Metadata);
        let response = self.send(&object.resource, Some(object), &request).await?;
        let meta = request.decode_any(&response, |it| it.meta(&object.resource));
        self.note_response(&object.resource, Some(object), &request, meta.as_ref().ok());
        meta
    }

    /// Deletes an object. Returns `false` if it was gone already.
    pub async fn delete(&self, object: &Meta, how: Deletion) -> Result<bool, RequestError> {
        let request =
            Request::for_object(object).delete(&how.body_for(object)).accepting(Representation::Metadata);
        match self.send(&object.resource, Some(object), &request).await {
            Ok(_) => {
                self.add_to_history(&request, object, true);
                self.expect(&object.resource, Expectation::Deleted(object.clone()));
            }
            Err(error) if error.is(Failure::NotFound) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Records an Event about an object. It is sent later, behind real work, and may be dropped.
    pub fn record_event(&self, about: &Meta, event: Event) {
        if !self.live.is_dry_run() {
            self.live.context.events.push(&self.live.held, self.live.trace_span.clone(), about, event);
        }
    }

    /// Calls `report` to log or count a write that has been made, unless this is a dry run, which makes none.
    #[doc(hidden)]
    pub fn report(&self, report: impl FnOnce()) {
        if !self.live.is_dry_run() {
            report();
        }
    }

    /// Runs the key again after `delay` at the latest. Each reconcile sets its timers anew.
    pub fn requeue_after(&self, delay: Duration) {
        let at = Instant::now() + delay.min(Duration::from_hours(24 * 365));
        let requeue = &mut self.effects.lock().requeue;
        *requeue = Some(requeue.map_or(at, |earlier| earlier.min(at)));
    }

    /// Runs the key again at `time` at the latest; at once if that is past.
    pub fn requeue_at(&self, time: Timestamp) {
        self.requeue_after(self.now().duration_until(time).try_into().unwrap_or_default());
    }

    /// Hands `memory` to the key's next reconcile, as [`ReconcileRequest::memory`](crate::ReconcileRequest::memory).
    ///
    /// A reconcile that succeeds without this call forgets. So does a move of the key to another replica.
    pub fn remember(&self, memory: impl Any + Send + Sync) {
        self.effects.lock().memory = Some(Arc::new(memory));
    }

    /// Offers `value` to the key's later owners, in place of what was shared before. It may never reach them.
    ///
    /// Times in it must be relative to now, because the replicas' clocks differ. The controller must declare
    /// [`Setup::shares_memory`](crate::Setup::shares_memory).
    #[doc(hidden)]
    pub fn share(&self, value: &impl Serialize) {
        self.effects.lock().shared = serde_json::to_string(value).ok().map(Into::into);
    }

    /// Asks whether to skip a write that only reports progress, and that nothing waits for.
    ///
    /// True while keys queue in this replica, or writes at a busy API server. The key then runs again when the backlog ends, or after a
    /// few seconds, and then this returns false. So intermediate states coalesce.
    pub fn defer(&self) -> bool {
        self.defer_up_to(DEFAULT_DEFERRAL)
    }

    /// Like [`Writer::defer`], for a write that can wait for `longest`, up to an hour.
    pub fn defer_up_to(&self, longest: Duration) -> bool {
        let defer = self.may_defer && self.live.context.backlog.is_active(Instant::now());
        if defer {
            let deferred = &mut self.effects.lock().deferred;
            *deferred = Some(longest.min(deferred.unwrap_or(Duration::from_hours(1))));
        }
        defer
    }

    async fn put<K: Kind<Keep = Whole>>(
        &self,
        object: &Object<K>,
        subresource: Option<&str>,
        edit: impl FnOnce(&mut Value) -> serde_json::Result<()>,
    ) -> Result<Option<Object<K>>, RequestError> {
        let meta = &object.meta;
        let request = Request::for_object(meta).subresource(subresource);
        let before = object.json().map_err(|error| request.malformed(error))?;
        let mut after = before.clone();
        edit(&mut after).map_err(|error| request.malformed(error))?;
        if after == before {
            return Ok(None);
        }
        let mut request = request.update(&after).accepting(Representation::Json);
        request.before = self.live.is_dry_run().then(|| before.into());
        let response = self.send(&meta.resource, Some(meta), &request).await?;
        self.written(&meta.resource, Some(meta), &request, &response).map(Some)
    }

    /// Sends a write that was planned from the version `read`, and notes what a failure reveals.
    pub(super) async fn send(
        &self,
        resource: &Resource,
        read: Option<&Meta>,
        request: &Request,
    ) -> Result<Bytes, RequestError> {
        self.effects.lock().first_write.get_or_insert_with(Instant::now);
        // If this future is dropped on the way, the write may still land.
        let mut pending =
            ExpectationGuard { writer: self, resource, read, request, expect: Some(Expectation::FullSync) };
        let reasoned = self.reason.as_ref().map(|reason| {
            let mut request = request.clone();
            request.reason = Some(reason.text.clone());
            request
        });
        let response = self.live.send(reasoned.as_ref().unwrap_or(request)).await;
        pending.expect = match (&response, read) {
            (Err(error), _) if error.may_have_applied() => Some(Expectation::FullSync),
            (Err(error), Some(read)) if error.is(Failure::Conflict) || error.is(Failure::NotFound) => {
                Some(Expectation::Superseded(read.clone()))
            }
            _ => None,
        };
        response
    }

    fn written<K: Kind>(
        &self,
        resource: &Resource,
        read: Option<&Meta>,
        request: &Request,
        response: &[u8],
    ) -> Result<Object<K>, RequestError> {
        let object = request.decode_any(response, |it| it.object::<K>(resource));
        self.note_response(resource, read, request, object.as_ref().ok().map(|object| &object.meta));
        object
    }

    /// Notes a write that the API server has accepted. `response` is `None` if it did not decode.
    pub(super) fn note_response(
        &self,
        resource: &Resource,
        read: Option<&Meta>,
        request: &Request,
        response: Option<&Meta>,
    ) {
        let has_changed =
            read.zip(response).is_none_or(|(read, new)| read.revision != new.revision || is_finalized(new));
        if let Some(object) = response.or(read).filter(|_| has_changed) {
            self.add_to_history(request, object, true);
        }
        let expect = match (read, response) {
            (_, None) => Expectation::FullSync,
            // Lifting the last finalizer removes the object, and the response has no new revision.
            (Some(read), Some(response)) if !read.finalizers.is_empty() && is_finalized(response) => {
                Expectation::Superseded(response.clone())
            }
            (_, Some(response)) => Expectation::Revision(response.revision),
        };
        self.expect(resource, expect);
    }

    fn expect(&self, resource: &Resource, expect: Expectation) {
        // A cache that the controller does not read cannot mislead it, and must not stall it.
        if let Some(informer) = self.live.informer(resource).filter(|_| !self.live.is_dry_run()) {
            self.effects.lock().expectations.add(informer, expect);
        }
    }
}

/// Whether nothing keeps a terminating object in storage. A Namespace has finalizers in its spec too.
fn is_finalized(meta: &Meta) -> bool {
    let waits = meta.grace_seconds.unwrap_or(0) > 0 || *meta.resource.kind() == "Namespace";
    meta.is_terminating() && meta.finalizers.is_empty() && !waits
}

/// Adds a write's expectation when it is dropped, and its history if its outcome is unknown, so that cancellation cannot
/// lose them.
struct ExpectationGuard<'a> {
    writer: &'a Writer,
    resource: &'a Resource,
    read: Option<&'a Meta>,
    request: &'a Request,
    expect: Option<Expectation>,
}

impl Drop for ExpectationGuard<'_> {
    fn drop(&mut self) {
        if let (Some(Expectation::FullSync), Some(read)) = (&self.expect, self.read) {
            self.writer.add_to_history(self.request, read, false);
        }
        if let Some(expect) = self.expect.take() {
            self.writer.expect(self.resource, expect);
        }
    }
}

/// A name as the API server would generate it: at most 63 characters, the last five random.
fn generate_name(prefix: &str) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let random = (0..5).map(|_| char::from(ALPHABET[rand::random_range(0..ALPHABET.len())]));
    prefix.chars().take(58).chain(random).collect()
}
