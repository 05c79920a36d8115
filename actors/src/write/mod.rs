//! Everything that a controller does to the cluster.

mod absence;
mod channel;
mod events;
mod expect;
mod options;
mod reader;
mod record;
mod rehearsal;
mod scale;
mod untyped;

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::sleep;

pub use self::absence::{Absent, LiveList, Lookup};
pub(crate) use self::channel::Channel;
pub use self::events::Event;
pub(crate) use self::events::{Outbox, deliver_events};
use self::expect::{Expect, Expectations};
pub use self::options::{Deletion, Patch, Propagation};
pub use self::reader::{CatchUp, Reader};
pub use self::record::Record;
pub(crate) use self::record::Shelf;
use self::rehearsal::Rehearsal;
pub use self::rehearsal::{Edit, Intent};
pub use self::scale::Scale;
use crate::api::{Failure, Request, RequestError};
use crate::backoff::Backoff;
use crate::controller::Memory;
use crate::object::{decode, set_type};
use crate::run::{Site, Tenure};
use crate::trace::Trail;
use crate::{HasStatus, Kind, Meta, Namespace, Object, Resource, Whole};

const USUAL_DEFERRAL: Duration = Duration::from_secs(5);
const CREATE_TRIES: u32 = 3;
const CREATE_RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(1));

/// Carries out one reconcile's writes.
///
/// Each request passes the ownership gate just before it is sent, and the key does not plan again until
/// the caches show what was written. Calls may run concurrently.
pub struct Writer {
    live: Reader,
    may_defer: bool,
    effects: RefCell<Effects>,
}

/// What a pass leaves for the runtime.
#[derive(Default)]
pub(crate) struct Effects {
    pub expectations: Expectations,
    pub requeue: Option<Instant>,
    pub memory: Option<Memory>,
    /// How long a write that it skipped may wait.
    pub deferred: Option<Duration>,
    /// The key does not plan again before this.
    pub rest: Option<Instant>,
    /// The writes of a rehearsal.
    pub intents: Vec<Intent>,
}

impl Writer {
    /// Under a tenure that was not granted, it rehearses.
    pub(crate) fn new(site: Arc<Site>, tenure: Arc<Tenure>, trail: Trail, may_defer: bool) -> Self {
        let rehearsal = tenure.grant().is_none().then(Rehearsal::default);
        let may_defer = may_defer && rehearsal.is_none();
        Self { live: Reader { site, tenure, trail, rehearsal }, may_defer, effects: RefCell::default() }
    }

    pub(crate) fn finish(self) -> Effects {
        let intents = self.live.rehearsal.map(Rehearsal::into_intents).unwrap_or_default();
        Effects { intents, ..self.effects.into_inner() }
    }

    pub(crate) fn rest_until(&self, time: Option<Instant>) {
        self.effects.borrow_mut().rest = time;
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
        let resource = K::resource();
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
            let request = Request::list(&resource, namespace).create(&body);
            let error = match self.send(&resource, None, &request).await {
                Ok(answer) => return self.written(&resource, None, &request, &answer),
                Err(error) => error,
            };
            let taken = error.is(Failure::AlreadyExists);
            if error.may_have_applied() && tries < CREATE_TRIES {
                unknown = Some(error);
                sleep(CREATE_RETRY.jittered(tries)).await;
            } else if let Some(earlier) = unknown {
                // What exists is most likely ours. The next plan sees it either way.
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
        let answer = self.send(&resource, None, &request).await?;
        self.written(&resource, None, &request, &answer)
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
        let mut request = Request::about(object).subresource(patch.subresource);
        if let Some(manager) = patch.applier {
            request = request.query("fieldManager", manager).query("force", true);
        }
        let request = request.patch(patch.content_type, &patch.body_for(object));
        let answer = self.send(&object.resource, Some(object), &request).await?;
        let meta = request.decode(&answer, |json| decode::meta(&object.resource, json));
        self.expect_answer(&object.resource, Some(object), meta.as_ref().ok());
        meta
    }

    /// Deletes an object. Returns `false` if it was gone already.
    pub async fn delete(&self, object: &Meta, how: Deletion) -> Result<bool, RequestError> {
        let request = Request::about(object).delete(&how.body_for(object));
        match self.send(&object.resource, Some(object), &request).await {
            Ok(_) => self.expect(&object.resource, Expect::Deleted(object.clone())),
            Err(error) if error.is(Failure::NotFound) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Records an Event about an object. It is sent later, behind real work, and may be dropped.
    pub fn record(&self, about: &Meta, event: Event) {
        if !self.live.is_rehearsal() {
            self.live.site.outbox.post(&self.live.tenure, self.live.trail.clone(), about, event);
        }
    }

    /// Runs the key again after `delay` at the latest. Each pass sets its timers anew.
    pub fn requeue_after(&self, delay: Duration) {
        let at = Instant::now() + delay.min(Duration::from_hours(24 * 365));
        let requeue = &mut self.effects.borrow_mut().requeue;
        *requeue = Some(requeue.map_or(at, |earlier| earlier.min(at)));
    }

    /// Runs the key again at `time` at the latest; at once if that is past.
    pub fn requeue_at(&self, time: Timestamp) {
        self.requeue_after(Timestamp::now().duration_until(time).try_into().unwrap_or_default());
    }

    /// Hands `memory` to the key's next pass, as [`Pass::memory`](crate::Pass::memory).
    ///
    /// A pass that succeeds without this call forgets. So does a move of the key to another replica.
    pub fn remember(&self, memory: impl Any + Send + Sync) {
        self.effects.borrow_mut().memory = Some(Arc::new(memory));
    }

    /// Asks whether to skip a write that only reports progress, and that nothing waits for.
    ///
    /// True while the replica has a backlog. The key then runs again when the backlog ends, or after a
    /// few seconds, and that time the answer is false. So intermediate states coalesce.
    pub fn defer(&self) -> bool {
        self.defer_up_to(USUAL_DEFERRAL)
    }

    /// Like [`Writer::defer`], for a write that can wait for `longest`, up to an hour.
    pub fn defer_up_to(&self, longest: Duration) -> bool {
        let defer = self.may_defer && self.live.site.load.is_backlog();
        if defer {
            let deferred = &mut self.effects.borrow_mut().deferred;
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
        let request = Request::about(meta).subresource(subresource);
        let before = object.json().map_err(|error| request.malformed(&error))?;
        let mut after = before.clone();
        edit(&mut after).map_err(|error| request.malformed(&error))?;
        if after == before {
            return Ok(None);
        }
        let mut request = request.update(&after);
        request.before = self.live.is_rehearsal().then(|| before.into());
        let answer = self.send(&meta.resource, Some(meta), &request).await?;
        self.written(&meta.resource, Some(meta), &request, &answer).map(Some)
    }

    /// Sends a write that was planned from the version `read`, and notes what a failure reveals.
    async fn send(
        &self,
        resource: &Resource,
        read: Option<&Meta>,
        request: &Request,
    ) -> Result<Bytes, RequestError> {
        // If this future is dropped on the way, the write may still land.
        let mut pending = Pending { writer: self, resource, expect: Some(Expect::Everything) };
        let answer = self.live.send(request).await;
        pending.expect = match (&answer, read) {
            (Err(error), _) if error.may_have_applied() => Some(Expect::Everything),
            (Err(error), Some(read)) if error.is(Failure::Conflict) || error.is(Failure::NotFound) => {
                Some(Expect::Superseded(read.clone()))
            }
            _ => None,
        };
        answer
    }

    fn written<K: Kind>(
        &self,
        resource: &Resource,
        read: Option<&Meta>,
        request: &Request,
        answer: &[u8],
    ) -> Result<Object<K>, RequestError> {
        let object = request.decode(answer, |json| decode::object::<K>(resource, json));
        self.expect_answer(resource, read, object.as_ref().ok().map(|object| &object.meta));
        object
    }

    fn expect_answer(&self, resource: &Resource, read: Option<&Meta>, answer: Option<&Meta>) {
        let expect = match (read, answer) {
            (_, None) => Expect::Everything,
            // Lifting the last finalizer removes the object, and the answer has no new revision.
            (Some(read), Some(answer)) if !read.finalizers.is_empty() && is_released(answer) => {
                Expect::Superseded(answer.clone())
            }
            (_, Some(answer)) => Expect::Revision(answer.revision),
        };
        self.expect(resource, expect);
    }

    fn expect(&self, resource: &Resource, expect: Expect) {
        // A cache that the controller does not read cannot mislead it, and must not stall it.
        if let Some(feed) = self.live.site.feed(resource).filter(|_| !self.live.is_rehearsal()) {
            self.effects.borrow_mut().expectations.add(feed, expect);
        }
    }
}

/// Whether nothing keeps a terminating object in storage. A Namespace has finalizers in its spec too.
fn is_released(meta: &Meta) -> bool {
    let waits = meta.grace_seconds.unwrap_or(0) > 0 || *meta.resource.kind() == "Namespace";
    meta.is_terminating() && meta.finalizers.is_empty() && !waits
}

struct Pending<'a> {
    writer: &'a Writer,
    resource: &'a Resource,
    expect: Option<Expect>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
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
