//! Asks the API server what it serves, and keeps a metadata-only cache of each resource.
//!
//! Discovery only ever starts a watch or moves it to another version. A resource that leaves discovery keeps its
//! cache, because its objects may all still exist.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{AbortHandle, BoxFuture, abortable};
use kube::core::discovery::v2::APIGroupDiscoveryList;
use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::crds::{self, UndiscoveredCrds};
use super::{Discovery, ServedResource};
use crate::api::{ApiServer, Request, RequestError, Verb};
use crate::backoff::Backoff;
use crate::cache::seed::FOR_GOOD;
use crate::cache::{ChangeBatch, Informer, Informers, MetadataCache, Pacer, Watches};
use crate::object::{Name, Resource, Text};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
/// Discovery lags a CRD's change by a moment, so it is asked soon after one, and then ever less often.
const INTERVAL: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// How old a response may be while no CRD or APIService has changed.
const MAX_AGE: Duration = Duration::from_secs(60);
/// How long to wait for the first list of CRDs. It outlasts the refusals of an API server that is starting.
const CRD_LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// A resource that discovery still shows this long after its CRD's deletion has a new CRD, or another server.
const DISCOVERY_LAG: Duration = Duration::from_secs(10);

/// Starts the list-and-watch loop of a discovered resource on some thread.
type SpawnWatch = Box<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

/// Follows discovery, and starts an informer for each resource that it shows.
pub(crate) struct DiscoveryWatcher {
    /// The connection of the caches, with the process's own credentials.
    api: ApiServer,
    informers: Arc<Informers>,
    spawn: SpawnWatch,
    watches: Watches,
    latest: parking_lot::Mutex<Option<(Instant, Arc<Discovery>)>>,
    changes: Arc<ApiChanges>,
    /// Held while asking, so that concurrent callers share one response.
    state: Mutex<WatcherState>,
}

/// What the caches of CRDs and APIServices have shown.
#[derive(Default)]
struct ApiChanges {
    notify: Notify,
    last: parking_lot::Mutex<Option<Instant>>,
    /// The CRDs that were deleted, until the caches of their resources agree.
    deleted: parking_lot::Mutex<HashMap<Name, Instant>>,
}

#[derive(Default)]
struct WatcherState {
    /// By group and kind.
    resources: HashMap<(Text, Text), DiscoveredResource>,
    crds: UndiscoveredCrds,
}

/// The cache of a resource that discovery has shown.
struct DiscoveredResource {
    served: ServedResource,
    informer: Arc<Informer>,
    /// `None` if a controller has a view of the resource, as that watch runs for good.
    watch: Option<AbortHandle>,
}

impl ApiChanges {
    fn note(&self, batch: &ChangeBatch) {
        let Some(first) = batch.iter().find_map(|change| change.new.as_ref().or(change.old.as_ref())) else {
            return;
        };
        let (resource, now) = (&first.meta().resource, Instant::now());
        if !matches!(resource.group().as_str(), "apiextensions.k8s.io" | "apiregistration.k8s.io") {
            return;
        }
        if *resource == crds::resource() {
            let gone = batch.iter().filter(|it| it.new.is_none()).filter_map(|it| it.old.as_ref());
            self.deleted.lock().extend(gone.map(|definition| (definition.meta().name.clone(), now)));
        }
        *self.last.lock() = Some(now);
        self.notify.notify_one();
    }
}

impl DiscoveryWatcher {
    pub fn new(api: ApiServer, informers: Arc<Informers>, spawn: SpawnWatch, watches: Watches) -> Self {
        let (latest, changes, state) = Default::default();
        Self { api, informers, spawn, watches, latest, changes, state }
    }

    /// Asks once, keeps that answer for good, and starts no watch.
    pub async fn frozen(api: ApiServer, informers: Arc<Informers>) -> Result<Self, RequestError> {
        let watches = Watches { api: api.clone(), pacer: Arc::new(Pacer::new(Arc::default())) };
        let watcher = Self::new(api, informers, Box::new(drop), watches);
        let discovery = watcher.since(Instant::now()).await?;
        *watcher.latest.lock() = Some((Instant::now() + FOR_GOOD, discovery));
        Ok(watcher)
    }

    /// Keeps the watches in step with discovery, for as long as the process runs.
    pub async fn run(self: Arc<Self>) {
        let changes = self.changes.clone();
        self.informers.add_handler(move |batch| changes.note(batch));
        let mut quiet_rounds = 0_u32;
        loop {
            if let Err(error) = self.refresh().await {
                debug!(%error, "discovery failed; retrying");
                quiet_rounds = quiet_rounds.min(3);
            }
            quiet_rounds = quiet_rounds.saturating_add(1);
            if timeout(INTERVAL.after(quiet_rounds + 1), self.changes.notify.notified()).await.is_ok() {
                quiet_rounds = 0;
                sleep(INTERVAL.after(1)).await;
            }
        }
    }

    /// What the API server serves, going by the last change of a CRD or an APIService that the caches showed.
    pub async fn current(&self) -> Result<Arc<Discovery>, RequestError> {
        let now = Instant::now();
        let oldest = now.checked_sub(MAX_AGE).unwrap_or(now);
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
        if self.informers.wants_all_kinds() {
            // Without the CRDs, nothing could show that this answer lacks something.
            discovery.add_missing(&[crds::served()]);
            self.start_watches(&mut state, &discovery, asked);
            if let Some(informer) = self.informers.get(&crds::resource()) {
                let _ = timeout(CRD_LIST_TIMEOUT, informer.wait_until(|sync_state| sync_state.has_synced()))
                    .await;
            }
            state.crds.complete(&mut discovery, &self.informers, &self.api).await?;
            self.start_watches(&mut state, &discovery, asked);
            // A watch that still works shows that its resource is served, whatever this one response says.
            for discovered in
                state.resources.values().filter(|it| it.informer.sync_state().is_synced_and_served())
            {
                discovery.add_missing(std::slice::from_ref(&discovered.served));
            }
            discovery.mark_custom(|resource| crds::is_custom(&self.informers, resource));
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

    fn start_watches(&self, state: &mut WatcherState, discovery: &Discovery, asked: Instant) {
        for served in discovery.resources().filter(|it| it.has_verbs(&[Verb::LIST, Verb::WATCH])) {
            let resource = &served.resource;
            if is_event(resource) {
                continue;
            }
            let name = crds::name_of(resource);
            self.changes
                .deleted
                .lock()
                .retain(|deleted, seen| *deleted != name || asked < *seen + DISCOVERY_LAG);
            let id = (resource.group().clone(), resource.kind().clone());
            let (informer, watch) = match (state.resources.remove(&id), self.informers.get(resource)) {
                (None, Some(informer)) => (informer, None),
                (None, None) => self.watch(resource),
                (Some(DiscoveredResource { informer, watch: Some(watch), .. }), _)
                    if is_superseded(&informer, resource, discovery) =>
                {
                    watch.abort();
                    self.watch(resource)
                }
                (Some(DiscoveredResource { informer, watch, .. }), _) => (informer, watch),
            };
            informer.activate();
            if watch.is_some() && !resource.group().is_empty() || crds::is_custom(&self.informers, resource) {
                informer.deletions.enable();
            }
            state.resources.insert(id, DiscoveredResource { served: served.clone(), informer, watch });
        }
    }

    fn watch(&self, resource: &Resource) -> (Arc<Informer>, Option<AbortHandle>) {
        let informer = self.informers.add_discovered(resource.clone());
        let (watch, handle) = abortable(self.watches.clone().run(informer.clone()));
        (self.spawn)(watch.map(drop).boxed());
        (informer, Some(handle))
    }

    /// Asks once, and then drops what is known to be gone.
    async fn refresh(&self) -> Result<(), RequestError> {
        self.since(Instant::now()).await?;
        let mut state = self.state.lock().await;
        self.remove_objects_of_deleted_crds(&state).await?;
        let metadata = MetadataCache(self.informers.clone());
        state.resources.retain(|_, DiscoveredResource { informer, watch, .. }| {
            informer.deletions.expire(Instant::now(), |owner| metadata.has_dependents(owner));
            let is_unused = informer.sync_state().unserved
                && informer.store.read().len() == 0
                && informer.deletions.is_empty();
            let Some(watch) = watch.as_ref().filter(|_| is_unused) else { return true };
            watch.abort();
            self.informers.remove(&informer.resource);
            false
        });
        Ok(())
    }

    /// Removes the objects that went with their CRD, if no watch told of that: it may have been down, or the
    /// resource was no longer served.
    ///
    /// The API server deletes a CRD's objects before the CRD, unless a user cuts that short because it hangs.
    /// It can hang on a finalizer, or on a resource that cannot be listed, so in those cases the objects stay.
    async fn remove_objects_of_deleted_crds(&self, state: &WatcherState) -> Result<(), RequestError> {
        let deleted = Vec::from_iter(self.changes.deleted.lock().keys().cloned());
        for name in deleted {
            let mut informers = state.resources.values().map(|discovered| &discovered.informer);
            if let Some(informer) = informers.find(|informer| crds::name_of(&informer.resource) == name) {
                let sync_state = informer.sync_state();
                if !sync_state.unserved {
                    continue;
                }
                let cached = Vec::from_iter(informer.store.read().all().map(|entry| entry.meta().clone()));
                if !cached.is_empty() && !crds::exists(&self.api, &name).await? {
                    let (gone, doubtful): (Vec<_>, Vec<_>) =
                        cached.iter().partition(|object| object.finalizers.is_empty() && !sync_state.broken);
                    informer.remove(gone.into_iter());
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

/// Whether an informer's watch should start anew, on the `preferred` version of its resource.
fn is_superseded(informer: &Informer, preferred: &Resource, discovery: &Discovery) -> bool {
    // Another version may have another server, whose list would not show that anything was deleted.
    let is_down = discovery.failed().contains(informer.resource.api_version());
    // An unserved resource is asked for only now and then, and discovery says that it is back.
    !is_down && (informer.resource != *preferred || informer.sync_state().unserved)
}

/// Events are many, change all the time, and expire by themselves.
fn is_event(resource: &Resource) -> bool {
    *resource.kind() == "Event" && matches!(resource.group().as_str(), "" | "events.k8s.io")
}
