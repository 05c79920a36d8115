//! The shared state of one watched resource: its store, how far that has synced, and its handlers.
//!
//! Handlers hear of a change before waiters do. So a key that waits for its own write has the resulting
//! trigger queued by the time it resumes, and runs once more instead of twice. The handover revision is read
//! under the same lock, so it never lags behind what a plan may have seen.

use std::any::TypeId;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use shoal_shard::Revision;
use tokio::sync::watch;

use super::deletion_log::DeletionLog;
use super::lag::LagEstimate;
use super::scope::metadata_of;
use super::{CacheScope, CachedObject, Loads, Store, SyncState, SyncTarget, UntypedChange};
use crate::api::{Representation, Request};
use crate::object::decode::{DecodeError, Encoded};
use crate::object::{Kind, Meta, Name, Namespace, Resource, UntypedObject};

/// Changes that were applied together.
pub(crate) type ChangeBatch = Arc<[UntypedChange]>;

/// Is called with each batch of changes, on the watch's own task.
pub(super) type ChangeHandler = Arc<dyn Fn(&ChangeBatch) + Send + Sync>;

/// What a watch reports.
pub(super) enum StoreUpdate {
    Put(CachedObject),
    Remove(Namespace, Name),
}

/// A consistent list, less the objects that the store already has.
pub(super) struct ListDiff {
    pub began: Instant,
    pub revision: Revision,
    pub changed: Vec<CachedObject>,
    pub names: HashSet<(Namespace, Name)>,
    /// It is the first list, or the first since etcd was restored, so no earlier revision counts.
    pub is_initial: bool,
}

/// What waiters ask of the watch loop.
#[derive(Clone, Copy, Default)]
pub(super) struct SyncRequests {
    pub target: Option<SyncTarget>,
    /// When the known revisions were last invalidated.
    pub invalidated_at: Option<Instant>,
    /// The kind is gated, and nothing has called for it yet.
    pub is_idle: bool,
}

/// The cache of one resource, and all that depends on it.
pub(crate) struct Informer {
    pub resource: Resource,
    /// The version that is watched. Only for a gated kind can it differ from `resource`.
    served: RwLock<Resource>,
    pub is_gated: bool,
    pub store: Arc<RwLock<Store>>,
    /// Enabled only for a resource that may stop being served, so that no read could show a deletion.
    pub deletions: Arc<DeletionLog>,
    /// The type of its views; `None` for a discovered resource, of which it holds only metadata.
    pub(super) view: Option<TypeId>,
    /// Set by the first controller that declares it.
    scope: OnceLock<CacheScope>,
    /// Only for an operator's cache in a simulation.
    pub loads: OnceLock<Loads>,
    representation: Representation,
    decode: fn(&Resource, Encoded<'_>) -> Result<CachedObject, DecodeError>,
    /// What the view makes of some JSON.
    #[cfg(feature = "testing")]
    pub describe: fn(&str) -> String,
    pub(super) sync_state: watch::Sender<SyncState>,
    pub(super) sync_requests: watch::Sender<SyncRequests>,
    pub(super) lag: Mutex<LagEstimate>,
    observed_time: Mutex<Duration>,
    handlers: Mutex<Vec<ChangeHandler>>,
}

impl Informer {
    pub fn of<K: Kind>() -> Self {
        Self {
            view: Some(TypeId::of::<K>()),
            representation: Representation::of::<K>(),
            decode: |resource, encoded| Ok(Arc::new(encoded.object::<K>(resource)?)),
            is_gated: K::IS_GATED,
            sync_state: watch::Sender::new(SyncState { unserved: K::IS_GATED, ..SyncState::default() }),
            sync_requests: watch::Sender::new(SyncRequests { is_idle: K::IS_GATED, ..Default::default() }),
            #[cfg(feature = "testing")]
            describe: |json| format!("{:?}", serde_json::from_str::<K>(json)),
            ..Self::discovered(K::resource())
        }
    }

    pub fn discovered(resource: Resource) -> Self {
        let keeps_json = UntypedObject::suits(&resource);
        Self {
            served: RwLock::new(resource.clone()),
            is_gated: false,
            #[cfg(feature = "testing")]
            describe: |_| String::new(),
            resource,
            store: Arc::default(),
            deletions: Arc::default(),
            view: None,
            scope: OnceLock::new(),
            loads: OnceLock::new(),
            representation: if keeps_json { Representation::Json } else { Representation::Metadata },
            decode: |resource, encoded| match encoded {
                Encoded::Json(json) if UntypedObject::suits(resource) => {
                    Ok(Arc::new(UntypedObject::slim(resource, json)?))
                }
                _ => Ok(Arc::new(encoded.meta(resource)?)),
            },
            sync_state: watch::Sender::default(),
            sync_requests: watch::Sender::default(),
            lag: Mutex::default(),
            observed_time: Mutex::default(),
            handlers: Mutex::default(),
        }
    }

    /// An informer of `resource` that starts with what this one holds of the same kind, so that its first list shows
    /// what was deleted meanwhile.
    pub(super) fn successor(&self, resource: Resource) -> Self {
        let store = Arc::new(RwLock::new(self.store.read().clone()));
        let informer = Self { store, deletions: self.deletions.clone(), ..Self::discovered(resource) };
        informer.sync_state.send_modify(|sync_state| sync_state.broken = self.sync_state().broken);
        informer
    }

    /// The resource in the version that requests must name.
    pub fn served(&self) -> Resource {
        self.served.read().clone()
    }

    pub(super) fn set_served(&self, resource: Resource) {
        *self.served.write() = resource;
    }

    /// Which objects it holds.
    pub fn scope(&self) -> CacheScope {
        self.scope.get().cloned().unwrap_or_default()
    }

    /// Gives it `scope`. Returns `false` if it already has another.
    pub fn claim_scope(&self, scope: &CacheScope) -> bool {
        self.scope.get_or_init(|| scope.clone()) == scope
    }

    pub fn is_metadata_only(&self) -> bool {
        self.scope.get().is_some_and(|scope| scope.is_metadata_only)
    }

    /// A list of the objects that it holds.
    pub fn list(&self) -> Request {
        self.scope().list(&self.served())
    }

    pub(super) fn representation(&self) -> Representation {
        if self.is_metadata_only() { Representation::MetadataJson } else { self.representation }
    }

    pub(super) fn decode(
        &self,
        resource: &Resource,
        encoded: Encoded<'_>,
    ) -> Result<CachedObject, DecodeError> {
        match encoded {
            Encoded::Json(json) if self.is_metadata_only() => {
                (self.decode)(resource, Encoded::Json(&metadata_of(json)?))
            }
            _ => (self.decode)(resource, encoded),
        }
    }

    /// Whether its watch has yet to be called for. Until then its resource counts as not served.
    pub fn is_idle(&self) -> bool {
        self.sync_requests.borrow().is_idle
    }

    /// Lets the watch of a gated kind start.
    pub fn activate(&self) {
        self.sync_requests.send_if_modified(|sync_requests| {
            self.sync_state.send_if_modified(|it| sync_requests.is_idle && std::mem::take(&mut it.unserved));
            std::mem::take(&mut sync_requests.is_idle)
        });
    }

    pub fn add_handler(&self, handler: ChangeHandler) {
        self.handlers.lock().push(handler);
    }

    pub fn sync_state(&self) -> SyncState {
        *self.sync_state.borrow()
    }

    /// How far the cache is known to be behind. A resource that is not served has nothing to be behind.
    pub fn lag(&self) -> Duration {
        if self.sync_state().unserved { Duration::ZERO } else { self.lag.lock().lag(Instant::now()) }
    }

    /// The same, but for the time of a list that a waiter asked for while the watch was current.
    pub fn unexcused_lag(&self) -> Duration {
        if self.lag.lock().is_excused() { Duration::ZERO } else { self.lag() }
    }

    /// A clock that runs only while this cache follows the cluster. It stands still while the watch is down or
    /// lags, while the process is frozen, and while the API server takes no writes.
    pub fn observed_time(&self) -> Duration {
        *self.observed_time.lock()
    }

    pub fn advance_observed_time(&self, by: Duration) {
        *self.observed_time.lock() += by;
    }

    /// Waits until `holds` is true, trying it after each change of the cache. It also returns if this informer is
    /// retired, or if its resource cannot be listed and no controller has a view of it.
    pub async fn wait_until(&self, mut holds: impl FnMut(&SyncState) -> bool) {
        let is_over = |sync_state: &SyncState| {
            sync_state.unlistable && self.view.is_none() || sync_state.retired || holds(sync_state)
        };
        // The sender is `self`, so the channel cannot close.
        let _ = self.sync_state.subscribe().wait_for(is_over).await;
    }

    /// Waits until the cache meets `target`. The watch loop lists again if that is the only way.
    pub async fn sync_to(&self, target: SyncTarget) {
        let sync_state = self.sync_state();
        if target.is_met(&sync_state) {
            return;
        }
        self.sync_requests.send_modify(|sync_requests| {
            let open = sync_requests.target.filter(|earlier| !earlier.is_met(&sync_state));
            sync_requests.target = Some(open.map_or(target, |earlier| earlier.and(target)));
        });
        self.wait_until(|sync_state| target.is_met(sync_state)).await;
    }

    /// The same, but it does not wait for a resource that the API server does not have.
    pub async fn sync_to_if_served(&self, target: SyncTarget) {
        tokio::select! {
            () = self.sync_to(target) => {}
            () = self.wait_until(|sync_state| sync_state.unserved) => {}
        }
    }

    /// The same, but neither does it wait for a resource that cannot be listed.
    pub async fn sync_to_if_listable(&self, target: SyncTarget) {
        tokio::select! {
            () = self.sync_to_if_served(target) => {}
            () = self.wait_until(|sync_state| sync_state.unlistable) => {}
        }
    }

    /// Whether its resource is not served, and may have objects.
    pub fn is_unserved_with_objects(&self) -> bool {
        self.sync_state().is_unserved_with_objects(&self.store)
    }

    /// Distrusts every revision seen so far, because etcd was restored. This forces a new list.
    pub fn invalidate(&self) {
        self.deletions.clear();
        // If that list fails, no barrier may pass on the strength of the old revisions.
        self.sync_state.send_modify(|sync_state| _ = sync_state.synced_at.take_if(|_| !sync_state.unserved));
        self.sync_requests.send_modify(|sync_requests| sync_requests.invalidated_at = Some(Instant::now()));
    }

    /// Releases the waiters of an informer that is no longer kept current.
    pub(super) fn retire(&self) {
        self.sync_state.send_modify(|sync_state| sync_state.retired = true);
    }

    /// Removes objects that are known to be deleted, although no watch or list can say so.
    pub fn remove<'a>(&self, deleted: impl Iterator<Item = &'a Meta>) {
        let (mut store, mut changes) = (self.store.write(), Vec::new());
        for Meta { namespace, name, uid, .. } in deleted {
            if store.get(namespace, name).is_some_and(|cached| cached.meta().uid == *uid) {
                store.remove(namespace, name, &mut changes);
            }
        }
        self.publish(store, changes, |_| {});
    }

    /// Whether a controller reads more than the metadata.
    pub fn has_view(&self) -> bool {
        self.view.is_some()
    }

    /// Whether the store holds exactly this version.
    pub(super) fn has(&self, meta: &Meta) -> bool {
        let store = self.store.read();
        let known = store.get(&meta.namespace, &meta.name).map(|entry| entry.meta());
        meta.revision != Revision(0)
            && known.is_some_and(|it| {
                (&it.uid, it.revision, &it.resource) == (&meta.uid, meta.revision, &meta.resource)
            })
    }

    /// Applies watch events; `revision` is that of the last event or bookmark among them.
    pub(super) fn apply(&self, updates: Vec<StoreUpdate>, revision: Revision) {
        let mut changes = Vec::with_capacity(updates.len());
        let mut store = self.store.write();
        for update in updates {
            match update {
                StoreUpdate::Put(entry) => store.put(entry, &mut changes),
                StoreUpdate::Remove(namespace, name) => store.remove(&namespace, &name, &mut changes),
            }
        }
        let changed = (!changes.is_empty()).then_some(revision);
        self.publish(store, changes, |sync_state| {
            sync_state.synced_revision = sync_state.synced_revision.max(revision);
            sync_state.last_change = sync_state.last_change.max(changed.unwrap_or_default());
        });
    }

    /// Makes the store equal to a list, in one step.
    pub(super) fn replace(&self, listing: ListDiff) {
        let mut changes = Vec::new();
        let mut store = self.store.write();
        let names = store.all().map(|entry| (entry.meta().namespace.clone(), entry.meta().name.clone()));
        let gone: Vec<_> = names.filter(|name| !listing.names.contains(name)).collect();
        for (namespace, name) in &gone {
            store.remove(namespace, name, &mut changes);
        }
        let newest = listing.changed.iter().map(|entry| entry.meta().revision).max().unwrap_or_default();
        for entry in listing.changed {
            store.put(entry, &mut changes);
        }
        self.publish(store, changes, |sync_state| {
            // A list does not say when an object went, only that it was no later than the list.
            let dated = gone.is_empty() && !listing.is_initial;
            sync_state.last_change =
                if dated { sync_state.last_change.max(newest) } else { listing.revision };
            sync_state.synced_revision = listing.revision;
            (sync_state.synced_at, sync_state.listed_at) = (Some(listing.began), Some(Instant::now()));
            (sync_state.unlistable, sync_state.unserved) = (false, false);
        });
    }

    /// The highest revision that a plan can have seen.
    pub fn handover_revision(&self) -> Revision {
        // `publish` holds this lock until the sync state covers what the store shows.
        let _handlers = self.handlers.lock();
        self.sync_state().last_change
    }

    fn publish(
        &self,
        store: parking_lot::RwLockWriteGuard<'_, Store>,
        changes: Vec<UntypedChange>,
        advance: impl FnOnce(&mut SyncState),
    ) {
        let handlers = self.handlers.lock();
        drop(store);
        self.deletions.note(&changes, Instant::now());
        // Handlers go first, so that a key that waits for its own writes folds them into its next reconcile.
        if !changes.is_empty() {
            let batch = changes.into();
            handlers.iter().for_each(|handler| handler(&batch));
        }
        self.sync_state.send_modify(advance);
    }
}
