//! A cache of the metadata of every resource that discovery finds, for the garbage collector and quotas.
//!
//! Its informers lag independently of each other, so a dependent can appear before its owner. A missing
//! object therefore proves nothing.

use std::sync::Arc;

use super::Informers;
use crate::object::{IndexTerm, Key, Meta, Name, Namespace, Resource, Text, Uid};

/// The metadata of every object of every resource that can be watched, Events apart.
///
/// Any one of these caches may be behind or, if its resource cannot be listed, empty.
/// [`Reader::catch_up`](crate::Reader::catch_up) waits for them. The objects of a resource that is no longer
/// served stay as they were last seen, as that says nothing about them.
#[derive(Clone, Default)]
pub struct MetadataCache(pub(crate) Arc<Informers>);

impl MetadataCache {
    /// The object of that key.
    pub fn at(&self, key: &Key) -> Option<Meta> {
        self.get(&key.group, &key.kind, &key.namespace, &key.name)
    }

    /// The object of that kind, which may be in lower case, and that name. `namespace`
    /// is ignored for a cluster-scoped kind.
    pub fn get(&self, group: &str, kind: &Text, namespace: &Namespace, name: &Name) -> Option<Meta> {
        let informer = self.0.resolve(group, kind)?;
        let scope = if informer.resource.is_namespaced() { namespace.clone() } else { Namespace::default() };
        informer.store.read().get(&scope, name).map(|entry| entry.meta().clone())
    }

    /// The objects of that kind and name, in any namespace. It visits each namespace.
    pub fn namesakes(&self, group: &str, kind: &Text, name: &Name) -> Vec<Meta> {
        let Some(informer) = self.0.resolve(group, kind) else { return Vec::new() };
        informer.store.read().by_name(name).map(|entry| entry.meta().clone()).collect()
    }

    /// The objects that name `owner` among their owners. A reference cannot cross namespaces.
    pub fn dependents(&self, owner: &Meta) -> Vec<Meta> {
        self.some_dependents(owner, usize::MAX, |_| true)
    }

    /// Up to `most` of the [dependents](Self::dependents) that are `wanted`, which must not read a cache.
    pub fn some_dependents(&self, owner: &Meta, most: usize, wanted: impl Fn(&Meta) -> bool) -> Vec<Meta> {
        let (term, mut found) = (IndexTerm::owner(&owner.uid), Vec::new());
        for informer in self.0.all() {
            let store = informer.store.read();
            let metas = store.find(term).map(|entry| entry.meta());
            let near = metas.filter(|it| owner.namespace.is_empty() || owner.namespace == it.namespace);
            found.extend(near.filter(|it| wanted(it)).take(most - found.len()).cloned());
        }
        found
    }

    /// Whether any object, in any namespace, has an owner reference with this UID.
    pub fn has_dependents(&self, owner: &Uid) -> bool {
        let term = IndexTerm::owner(owner);
        self.0.all().iter().any(|informer| informer.store.read().find(term).next().is_some())
    }

    /// Whether some resource is served and cannot be listed, so that its objects are not known.
    #[doc(hidden)]
    pub fn has_unlistable(&self) -> bool {
        self.0
            .all()
            .iter()
            .map(|informer| informer.sync_state())
            .any(|state| state.unlistable && !state.unserved)
    }

    /// How many objects of a resource a namespace has; `None` unless that resource is served and was listed.
    pub fn count(&self, resource: &Resource, namespace: &Namespace) -> Option<usize> {
        let informer =
            self.0.get(resource).filter(|informer| informer.sync_state().is_synced_and_served())?;
        Some(informer.store.read().count(namespace))
    }
}

/// Fixed content, for testing a plan without a cluster.
impl FromIterator<Meta> for MetadataCache {
    fn from_iter<I: IntoIterator<Item = Meta>>(objects: I) -> Self {
        let informers = Informers::default();
        for meta in objects {
            let informer = informers
                .get(&meta.resource)
                .unwrap_or_else(|| informers.add_discovered(meta.resource.clone()));
            informer.seed(Arc::new(meta));
        }
        Self(Arc::new(informers))
    }
}
