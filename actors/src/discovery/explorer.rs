//! Asks the API server what it serves, and keeps a metadata-only cache of each resource.
//!
//! Discovery only ever starts a watch or moves it to another version. A resource that leaves discovery keeps its
//! cache, because its objects may all still exist.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{AbortHandle, abortable};
use kube::core::discovery::v2::APIGroupDiscoveryList;
use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::definitions::{self, Definitions};
use super::{Discovery, Everything, Served};
use crate::api::{Api, Request, RequestError};
use crate::backoff::Backoff;
use crate::cache::{Batch, Feed, Feeds, keep_current};
use crate::run::{Arbiters, Load};
use crate::{Name, Resource, Text};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
/// Discovery trails a CRD's change by a moment, so look soon after one, then ever less often.
const INTERVAL: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// How old an answer may be while no CRD or APIService has changed.
const USUAL_AGE: Duration = Duration::from_secs(60);
/// Longer than a starting API server refuses the list of CRDs before nobody waits for it.
const FIRST_LIST: Duration = Duration::from_secs(30);
/// A resource that discovery still shows this long after its CRD's deletion has a new CRD, or another server.
const TRAILING: Duration = Duration::from_secs(10);

pub(crate) struct Explorer {
    /// The connection of the caches, with the process's own credentials.
    pub api: Api,
    feeds: Arc<Feeds>,
    arbiters: Arc<Arbiters>,
    load: Arc<Load>,
    latest: parking_lot::Mutex<Option<(Instant, Arc<Discovery>)>>,
    changes: Arc<Changes>,
    /// Held while asking, so that concurrent callers share one answer.
    state: Mutex<State>,
}

/// What the caches of CRDs and APIServices have shown.
#[derive(Default)]
struct Changes {
    notify: Notify,
    last: parking_lot::Mutex<Option<Instant>>,
    /// The CRDs that were deleted, until the caches of their resources agree.
    deleted: parking_lot::Mutex<HashMap<Name, Instant>>,
}

#[derive(Default)]
struct State {
    /// By group and kind.
    informers: HashMap<(Text, Text), Informer>,
    definitions: Definitions,
}

/// The cache of a resource that discovery has shown.
struct Informer {
    served: Served,
    feed: Arc<Feed>,
    /// `None` if a controller has a view of the resource, as that watch runs for good.
    watch: Option<AbortHandle>,
}

impl Changes {
    fn note(&self, batch: &Batch) {
        let Some(first) = batch.iter().find_map(|change| change.new.as_ref().or(change.old.as_ref())) else {
            return;
        };
        let (resource, now) = (&first.meta().resource, Instant::now());
        if !matches!(resource.group().as_str(), "apiextensions.k8s.io" | "apiregistration.k8s.io") {
            return;
        }
        if *resource == definitions::resource() {
            let gone = batch.iter().filter(|it| it.new.is_none()).filter_map(|it| it.old.as_ref());
            self.deleted.lock().extend(gone.map(|definition| (definition.meta().name.clone(), now)));
        }
        *self.last.lock() = Some(now);
        self.notify.notify_one();
    }
}

impl Explorer {
    pub fn new(api: Api, feeds: Arc<Feeds>, arbiters: Arc<Arbiters>, load: Arc<Load>) -> Self {
        let (latest, changes, state) = Default::default();
        Self { api, feeds, arbiters, load, latest, changes, state }
    }

    /// Keeps the watches in step with discovery, for as long as the process runs.
    pub async fn keep_exploring(self: Arc<Self>) {
        let changes = self.changes.clone();
        self.feeds.listen(move |batch| changes.note(batch));
        let mut calm = 0_u32;
        loop {
            if let Err(error) = self.explore().await {
                debug!(%error, "discovery failed; retrying");
                calm = calm.min(3);
            }
            calm = calm.saturating_add(1);
            if timeout(INTERVAL.after(calm + 1), self.changes.notify.notified()).await.is_ok() {
                calm = 0;
                sleep(INTERVAL.after(1)).await;
            }
        }
    }

    /// What the API server serves, going by the last change of a CRD or an APIService that the caches showed.
    pub async fn current(&self) -> Result<Arc<Discovery>, RequestError> {
        let now = Instant::now();
        let oldest = now.checked_sub(USUAL_AGE).unwrap_or(now);
        let since = self.changes.last.lock().map_or(oldest, |changed| changed.max(oldest));
        self.since(since).await
    }

    /// What the API server served at some moment after `since`.
    pub async fn since(&self, since: Instant) -> Result<Arc<Discovery>, RequestError> {
        let known =
            || self.latest.lock().clone().filter(|(asked, _)| *asked >= since).map(|(_, found)| found);
        if let Some(discovery) = known() {
            return Ok(discovery);
        }
        let mut state = self.state.lock().await;
        if let Some(discovery) = known() {
            return Ok(discovery);
        }
        let asked = Instant::now();
        let (core, others) = tokio::try_join!(self.groups("/api"), self.groups("/apis"))?;
        let mut discovery = Discovery::new(core.items.into_iter().chain(others.items));
        if self.feeds.wants_everything() {
            // Without the CRDs, nothing could show that this answer lacks something.
            discovery.add_missing(&[definitions::served()]);
            self.start_watches(&mut state, &discovery, asked);
            if let Some(feed) = self.feeds.get(&definitions::resource()) {
                let _ = timeout(FIRST_LIST, feed.until(|progress| progress.is_filled())).await;
            }
            state.definitions.complete(&mut discovery, &self.feeds, &self.api).await?;
            self.start_watches(&mut state, &discovery, asked);
            // A watch that still works shows that its resource is served, whatever this one answer says.
            for informer in state.informers.values().filter(|it| it.feed.progress().is_in_sight()) {
                discovery.add_missing(std::slice::from_ref(&informer.served));
            }
            discovery.mark_custom(|resource| definitions::is_custom(&self.feeds, resource));
        }
        let discovery = Arc::new(discovery);
        *self.latest.lock() = Some((asked, discovery.clone()));
        Ok(discovery)
    }

    async fn groups(&self, path: &str) -> Result<APIGroupDiscoveryList, RequestError> {
        let mut request = Request::path(path);
        request.accept = AGGREGATED;
        request.parse(&self.api.call(&request).await?)
    }

    fn start_watches(&self, state: &mut State, discovery: &Discovery, asked: Instant) {
        for served in discovery.resources().filter(|it| it.supports(&["list", "watch"])) {
            let resource = &served.resource;
            if is_event(resource) {
                continue;
            }
            let name = definitions::name_of(resource);
            self.changes.deleted.lock().retain(|deleted, seen| *deleted != name || asked < *seen + TRAILING);
            let id = (resource.group().clone(), resource.kind().clone());
            let (feed, watch) = match (state.informers.remove(&id), self.feeds.get(resource)) {
                (None, Some(feed)) => (feed, None),
                (None, None) => self.watch(resource),
                (Some(Informer { feed, watch: Some(watch), .. }), _)
                    if is_superseded(&feed, resource, discovery) =>
                {
                    watch.abort();
                    self.watch(resource)
                }
                (Some(Informer { feed, watch, .. }), _) => (feed, watch),
            };
            if watch.is_some() && !resource.group().is_empty()
                || definitions::is_custom(&self.feeds, resource)
            {
                feed.deletions.enable();
            }
            state.informers.insert(id, Informer { served: served.clone(), feed, watch });
        }
    }

    fn watch(&self, resource: &Resource) -> (Arc<Feed>, Option<AbortHandle>) {
        let feed = self.feeds.add_discovered(resource.clone());
        let (watch, handle) = abortable(keep_current(feed.clone(), self.api.clone(), self.load.clone()));
        self.arbiters.next().spawn(watch.map(drop));
        (feed, Some(handle))
    }

    /// Asks once, and then drops what is known to be gone.
    async fn explore(&self) -> Result<(), RequestError> {
        self.since(Instant::now()).await?;
        let mut state = self.state.lock().await;
        self.follow_deleted_definitions(&state).await?;
        let everything = Everything(self.feeds.clone());
        state.informers.retain(|_, Informer { feed, watch, .. }| {
            feed.deletions.expire(Instant::now(), |owner| everything.has_dependents(owner));
            let is_spent =
                feed.progress().unserved && feed.store.read().len() == 0 && feed.deletions.is_empty();
            let Some(watch) = watch.as_ref().filter(|_| is_spent) else { return true };
            watch.abort();
            self.feeds.remove(&feed.resource);
            false
        });
        Ok(())
    }

    /// Removes the objects that went with their CRD, if no watch told of that: it may have been down, or the
    /// resource was no longer served.
    ///
    /// The API server deletes a CRD's objects before the CRD, unless a user cuts that short because it hangs.
    /// It can hang on a finalizer, or on a resource that cannot be listed, so in those cases the objects stay.
    async fn follow_deleted_definitions(&self, state: &State) -> Result<(), RequestError> {
        let deleted = Vec::from_iter(self.changes.deleted.lock().keys().cloned());
        for name in deleted {
            let mut feeds = state.informers.values().map(|informer| &informer.feed);
            if let Some(feed) = feeds.find(|feed| definitions::name_of(&feed.resource) == name) {
                let progress = feed.progress();
                if !progress.unserved {
                    continue;
                }
                let cached = Vec::from_iter(feed.store.read().all().map(|entry| entry.meta().clone()));
                if !cached.is_empty() && !definitions::exists(&self.api, &name).await? {
                    let (gone, doubtful): (Vec<_>, Vec<_>) =
                        cached.iter().partition(|object| object.finalizers.is_empty() && !progress.broken);
                    feed.remove(gone.into_iter());
                    if !doubtful.is_empty() {
                        let (definition, objects) = (name.as_str(), doubtful.len());
                        warn!(
                            definition,
                            objects, "a CRD is gone, but its objects may not be; their dependents stay"
                        );
                    }
                }
            }
            self.changes.deleted.lock().remove(&name);
        }
        Ok(())
    }
}

/// Whether a feed's watch should start anew, on the `preferred` version of its resource.
fn is_superseded(feed: &Feed, preferred: &Resource, discovery: &Discovery) -> bool {
    // Another version may have another server, whose list would not show that anything was deleted.
    let is_down = discovery.failed().contains(feed.resource.api_version());
    // An unserved resource is asked for only now and then, and discovery says that it is back.
    !is_down && (feed.resource != *preferred || feed.progress().unserved)
}

/// Events are many, change all the time, and expire by themselves.
fn is_event(resource: &Resource) -> bool {
    *resource.kind() == "Event" && matches!(resource.group().as_str(), "" | "events.k8s.io")
}
