//! The shared state of one watched resource: its store, its age, and who listens or waits.

use std::any::TypeId;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use shoal_shard::Revision;
use tokio::sync::watch;

use super::deletions::Deletions;
use super::freshness::{Need, Progress};
use super::{Entry, RawChange, Store};
use crate::object::decode;
use crate::{Kind, Meta, Name, Namespace, Resource};

/// Changes that were applied together.
pub(crate) type Batch = Arc<[RawChange]>;

pub(super) type Listener = Arc<dyn Fn(&Batch) + Send + Sync>;

/// What a watch reports.
pub(super) enum Update {
    Put(Entry),
    Remove(Namespace, Name),
}

/// A consistent list, less the objects that the store already has.
pub(super) struct Listing {
    pub began: Instant,
    pub revision: Revision,
    pub changed: Vec<Entry>,
    pub names: HashSet<(Namespace, Name)>,
    /// Nothing known before it counts: it is the first list, or etcd was restored.
    pub from_scratch: bool,
}

/// What waiters ask of the watch loop.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    pub need: Option<Need>,
    /// When the revisions known so far were last declared void.
    pub rewound: Option<Instant>,
}

pub(crate) struct Feed {
    pub resource: Resource,
    pub store: Arc<RwLock<Store>>,
    /// Enabled only for a resource that may stop being served, so that no read could show a deletion.
    pub deletions: Arc<Deletions>,
    /// The type of its views; `None` for a discovered resource, of which it holds only metadata.
    pub(super) view: Option<TypeId>,
    pub(super) decode: fn(&Resource, &str) -> serde_json::Result<Entry>,
    pub(super) progress: watch::Sender<Progress>,
    pub(super) demand: watch::Sender<Demand>,
    listeners: Mutex<Vec<Listener>>,
}

impl Feed {
    pub fn of<K: Kind>() -> Self {
        Self {
            view: Some(TypeId::of::<K>()),
            decode: |resource, json| Ok(Arc::new(decode::object::<K>(resource, json)?)),
            ..Self::discovered(K::resource())
        }
    }

    pub fn discovered(resource: Resource) -> Self {
        Self {
            resource,
            store: Arc::default(),
            deletions: Arc::default(),
            view: None,
            decode: |resource, json| Ok(Arc::new(decode::meta(resource, json)?)),
            progress: watch::Sender::default(),
            demand: watch::Sender::default(),
            listeners: Mutex::default(),
        }
    }

    /// A feed of `resource` that starts with what this one holds of the same kind, so that its first list shows
    /// what was deleted meanwhile.
    pub(super) fn successor(&self, resource: Resource) -> Self {
        let store = Arc::new(RwLock::new(self.store.read().clone()));
        let feed = Self { store, deletions: self.deletions.clone(), ..Self::discovered(resource) };
        feed.progress.send_modify(|progress| progress.broken = self.progress().broken);
        feed
    }

    pub fn listen(&self, listener: Listener) {
        self.listeners.lock().push(listener);
    }

    pub fn progress(&self) -> Progress {
        *self.progress.borrow()
    }

    /// Waits until `holds` is true, trying it after each change of the cache, or until the feed is given up.
    pub async fn until(&self, mut holds: impl FnMut(&Progress) -> bool) {
        let is_over = |progress: &Progress| progress.given_up || progress.retired || holds(progress);
        // The sender is `self`, so the channel cannot close.
        let _ = self.progress.subscribe().wait_for(is_over).await;
    }

    /// Waits until the cache meets `need`, which the watch loop brings about by a relist if it must.
    pub async fn reach(&self, need: Need) {
        let progress = self.progress();
        if need.is_met(&progress) {
            return;
        }
        self.demand.send_modify(|demand| {
            let open = demand.need.filter(|earlier| !earlier.is_met(&progress));
            demand.need = Some(open.map_or(need, |earlier| earlier.and(need)));
        });
        self.until(|progress| need.is_met(progress)).await;
    }

    /// The same, but it does not wait for a resource that the API server does not have.
    pub async fn reach_if_served(&self, need: Need) {
        tokio::select! {
            () = self.reach(need) => {}
            () = self.until(|progress| progress.unserved) => {}
        }
    }

    /// Whether its resource is not served, and may have objects.
    pub fn is_out_of_sight(&self) -> bool {
        self.progress().is_out_of_sight(&self.store)
    }

    /// Declares every revision seen so far void, which only a new list mends.
    pub fn rewind(&self) {
        self.deletions.clear();
        self.demand.send_modify(|demand| demand.rewound = Some(Instant::now()));
    }

    /// Lets the waiters of a feed go that is no longer kept current.
    pub(super) fn retire(&self) {
        self.progress.send_modify(|progress| progress.retired = true);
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

    /// Adds an object to a feed that no watch fills.
    pub fn seed(&self, entry: Entry) {
        self.apply(vec![Update::Put(entry)], Revision(0));
        self.progress.send_modify(|progress| progress.as_of = Some(Instant::now()));
    }

    /// Like [`Feed::seed`], for an object that is yet to be decoded.
    pub fn seed_json(&self, json: &str) -> serde_json::Result<Entry> {
        (self.decode)(&self.resource, json).inspect(|entry| self.seed(entry.clone()))
    }

    /// Removes an object from a feed that no watch fills.
    pub fn unseed(&self, object: &Meta) {
        self.apply(vec![Update::Remove(object.namespace.clone(), object.name.clone())], Revision(0));
    }

    /// Whether the store holds exactly this version.
    pub(super) fn has(&self, meta: &Meta) -> bool {
        let store = self.store.read();
        let known = store.get(&meta.namespace, &meta.name).map(|entry| entry.meta());
        meta.revision != Revision(0)
            && known.is_some_and(|it| it.uid == meta.uid && it.revision == meta.revision)
    }

    /// Applies watch events; `revision` is that of the last event or bookmark among them.
    pub(super) fn apply(&self, updates: Vec<Update>, revision: Revision) {
        let mut changes = Vec::with_capacity(updates.len());
        let mut store = self.store.write();
        for update in updates {
            match update {
                Update::Put(entry) => store.put(entry, &mut changes),
                Update::Remove(namespace, name) => store.remove(&namespace, &name, &mut changes),
            }
        }
        let changed = (!changes.is_empty()).then_some(revision);
        self.publish(store, changes, |progress| {
            progress.current = progress.current.max(revision);
            progress.changed = progress.changed.max(changed.unwrap_or_default());
        });
    }

    /// Makes the store equal to a list, in one step.
    pub(super) fn replace(&self, listing: Listing) {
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
        self.publish(store, changes, |progress| {
            // A list does not say when an object went, only that it was no later than the list.
            let dated = gone.is_empty() && !listing.from_scratch;
            progress.changed = if dated { progress.changed.max(newest) } else { listing.revision };
            progress.current = listing.revision;
            progress.as_of = Some(listing.began);
            (progress.given_up, progress.unserved) = (false, false);
        });
    }

    /// The highest revision that a plan can have seen.
    pub fn mark(&self) -> Revision {
        // `publish` holds this lock until the progress covers what the store shows.
        let _listeners = self.listeners.lock();
        self.progress().changed
    }

    fn publish(
        &self,
        store: parking_lot::RwLockWriteGuard<'_, Store>,
        changes: Vec<RawChange>,
        advance: impl FnOnce(&mut Progress),
    ) {
        let listeners = self.listeners.lock();
        drop(store);
        self.deletions.note(&changes, Instant::now());
        // Triggers go first, so that a key waiting for its own writes folds them into its next pass.
        if !changes.is_empty() {
            let batch = changes.into();
            listeners.iter().for_each(|listener| listener(&batch));
        }
        self.progress.send_modify(advance);
    }
}
