//! A cache of the metadata of every resource that discovery finds.

use std::sync::Arc;

use crate::cache::{Feeds, Term};
use crate::{Absent, Key, Meta, Name, Namespace, Owner, Resource, Text, Uid};

/// The metadata of every object of every resource that can be watched, Events apart.
///
/// Any one of these caches may be behind or, if its resource cannot be listed, empty.
/// [`Reader::catch_up`](crate::Reader::catch_up) waits for them. The objects of a resource that is no longer
/// served stay as they were last seen, as that says nothing about them.
#[derive(Clone, Default)]
pub struct Everything(pub(crate) Arc<Feeds>);

impl Everything {
    /// The object of that key.
    pub fn at(&self, key: &Key) -> Option<Meta> {
        self.get(&key.group, &key.kind, &key.namespace, &key.name)
    }

    /// The object of that kind, which may be in lower case, and that name. `namespace`
    /// is ignored for a cluster-scoped kind.
    pub fn get(&self, group: &str, kind: &Text, namespace: &Namespace, name: &Name) -> Option<Meta> {
        let feed = self.0.resolve(group, kind)?;
        let scope = if feed.resource.is_namespaced() { namespace.clone() } else { Namespace::default() };
        feed.store.read().get(&scope, name).map(|entry| entry.meta().clone())
    }

    /// The objects of that kind and name, in any namespace. It visits each namespace.
    pub fn namesakes(&self, group: &str, kind: &Text, name: &Name) -> Vec<Meta> {
        let Some(feed) = self.0.resolve(group, kind) else { return Vec::new() };
        feed.store.read().namesakes(name).map(|entry| entry.meta().clone()).collect()
    }

    /// The objects that name `owner` among their owners. A reference cannot cross namespaces.
    pub fn dependents(&self, owner: &Meta) -> Vec<Meta> {
        self.some_dependents(owner, usize::MAX, |_| true)
    }

    /// Up to `most` of the [dependents](Self::dependents) that are `wanted`, which must not read a cache.
    pub fn some_dependents(&self, owner: &Meta, most: usize, wanted: impl Fn(&Meta) -> bool) -> Vec<Meta> {
        let (term, mut found) = (Term::owner(&owner.uid), Vec::new());
        for feed in self.0.all() {
            let store = feed.store.read();
            let metas = store.find(term).map(|entry| entry.meta());
            let near = metas.filter(|it| owner.namespace.is_empty() || owner.namespace == it.namespace);
            found.extend(near.filter(|it| wanted(it)).take(most - found.len()).cloned());
        }
        found
    }

    /// Whether any object, in any namespace, has an owner reference with this UID.
    pub fn has_dependents(&self, owner: &Uid) -> bool {
        let term = Term::owner(owner);
        self.0.all().iter().any(|feed| feed.store.read().find(term).next().is_some())
    }

    /// Evidence that a custom object was deleted. Once its CRD is gone too, no read can show that.
    ///
    /// A deletion is remembered for a few minutes, and for as long as the object has dependents.
    pub fn deletion_of(&self, owner: &Owner) -> Option<Absent> {
        let feed = self.0.resolve(owner.serving_group(), &owner.kind)?;
        feed.deletions.get(&owner.uid).map(|key| Absent::deleted(&key))
    }

    /// How many objects of a resource a namespace has; `None` unless that resource is served and was listed.
    pub fn count(&self, resource: &Resource, namespace: &Namespace) -> Option<usize> {
        let feed = self.0.get(resource).filter(|feed| feed.progress().is_in_sight())?;
        Some(feed.store.read().count(namespace))
    }
}

/// Fixed content, for testing a plan without a cluster.
impl FromIterator<Meta> for Everything {
    fn from_iter<I: IntoIterator<Item = Meta>>(objects: I) -> Self {
        let feeds = Feeds::default();
        for meta in objects {
            let feed =
                feeds.get(&meta.resource).unwrap_or_else(|| feeds.add_discovered(meta.resource.clone()));
            feed.seed(Arc::new(meta));
        }
        Self(Arc::new(feeds))
    }
}
