//! Typed read access to an informer's store, as a client-go lister gives.
//!
//! A query holds the store's lock only while it copies its results, so a slow plan never holds up a watch.

use std::any::Any;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::RwLock;

use super::{CachedObject, Informer, Store, SyncState};
use crate::object::{Index, IndexTerm, Key, Kind, Labels, Meta, Name, Namespace, Object, Resource, Selector};

/// Read access to the cached objects of one kind. A controller gets it from [`Setup`](crate::Setup).
///
/// Queries return a snapshot and hold no lock. Lists come sorted by namespace and name, so every
/// replica plans from the same order.
pub struct Cache<K> {
    resource: Resource,
    pub(super) store: Arc<RwLock<Store>>,
    /// `None` if no watch fills it.
    sync_state: Option<tokio::sync::watch::Receiver<SyncState>>,
    kind: PhantomData<fn() -> K>,
}

impl<K> Clone for Cache<K> {
    fn clone(&self) -> Self {
        let Self { resource, store, sync_state, kind } = self;
        Self { resource: resource.clone(), store: store.clone(), sync_state: sync_state.clone(), kind: *kind }
    }
}

impl<K: Kind> Cache<K> {
    pub(crate) fn of(informer: &Informer) -> Self {
        Self { sync_state: Some(informer.sync_state.subscribe()), ..Self::new(informer.store.clone()) }
    }

    fn new(store: Arc<RwLock<Store>>) -> Self {
        Self { resource: K::resource(), store, sync_state: None, kind: PhantomData }
    }

    /// Whether its resource is not served, so that what it shows may be long out of date.
    pub(crate) fn is_unserved_with_objects(&self) -> bool {
        let sync_state = self.sync_state.as_ref().map(|sync_state| *sync_state.borrow());
        sync_state.is_some_and(|sync_state| sync_state.is_unserved_with_objects(&self.store))
    }

    /// The resource that it holds.
    pub fn resource(&self) -> &Resource {
        &self.resource
    }

    /// The object of that name. `namespace` is ignored for a cluster-scoped kind.
    pub fn get(&self, namespace: &Namespace, name: &Name) -> Option<Arc<Object<K>>> {
        let store = self.store.read();
        if self.resource.is_namespaced() {
            typed(store.get(namespace, name)?)
        } else {
            typed(store.get(&Namespace::default(), name)?)
        }
    }

    /// The object with the namespace and name of `key`.
    pub fn at(&self, key: &Key) -> Option<Arc<Object<K>>> {
        self.get(&key.namespace, &key.name)
    }

    /// Every object. This is a scan: prefer an index.
    pub fn all(&self) -> Vec<Arc<Object<K>>> {
        sorted(self.store.read().all(), |_| true)
    }

    /// The objects of one namespace.
    pub fn in_namespace(&self, namespace: &Namespace) -> Vec<Arc<Object<K>>> {
        sorted(self.store.read().in_namespace(namespace), |_| true)
    }

    /// The objects that `owner` manages.
    pub fn controlled_by(&self, owner: &Meta) -> Vec<Arc<Object<K>>> {
        sorted(self.store.read().find(IndexTerm::owner(&owner.uid)), |it| it.meta.is_controlled_by(owner))
    }

    /// The objects of `namespace` whose labels match `selector`.
    pub fn select(&self, namespace: &Namespace, selector: &Selector) -> Vec<Arc<Object<K>>> {
        let terms: Vec<_> = selector.required().map(|pair| IndexTerm::label(namespace, pair)).collect();
        let matches = |object: &Object<K>| selector.matches(&object.meta.labels);
        let store = self.store.read();
        match store.most_selective(&terms) {
            Some(term) => sorted(store.find(term), matches),
            None => sorted(store.in_namespace(namespace), matches),
        }
    }

    /// The objects of `namespace` whose own [`Kind::selector`] matches `labels`.
    pub fn selecting(&self, namespace: &Namespace, labels: &Labels) -> Vec<Arc<Object<K>>> {
        let store = self.store.read();
        let pairs = labels.iter().map(Some).chain([None]);
        let candidates = pairs.flat_map(|pair| store.find(IndexTerm::selector(namespace, pair)));
        sorted(candidates, |object: &Object<K>| {
            object.selector().is_some_and(|selector| selector.matches(labels))
        })
    }

    /// The objects that [`Kind::index`] indexed under `value`.
    pub fn find<T: Hash + ?Sized>(&self, index: &Index<T>, value: &T) -> Vec<Arc<Object<K>>> {
        sorted(self.store.read().find(index.term(value)), |_| true)
    }
}

/// A cache with fixed content, for testing a plan without a cluster.
impl<K: Kind, O: Into<Arc<Object<K>>>> FromIterator<O> for Cache<K> {
    fn from_iter<I: IntoIterator<Item = O>>(objects: I) -> Self {
        let mut store = Store::default();
        for object in objects {
            store.put(object.into(), &mut Vec::new());
        }
        Self::new(Arc::new(RwLock::new(store)))
    }
}

impl<K: Kind> Default for Cache<K> {
    fn default() -> Self {
        Self::new(Arc::default())
    }
}

fn typed<K: Kind>(entry: &CachedObject) -> Option<Arc<Object<K>>> {
    (entry.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
}

fn sorted<'a, K: Kind>(
    entries: impl Iterator<Item = &'a CachedObject>,
    wanted: impl Fn(&Object<K>) -> bool,
) -> Vec<Arc<Object<K>>> {
    let mut objects: Vec<_> = entries.filter_map(typed).filter(|object| wanted(object)).collect();
    objects
        .sort_unstable_by(|a, b| (&a.meta.namespace, &a.meta.name).cmp(&(&b.meta.namespace, &b.meta.name)));
    objects
}
