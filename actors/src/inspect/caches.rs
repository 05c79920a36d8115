//! Read access to all of a replica's caches, whatever their views.
//!
//! A cache that is unserved, unlistable or far behind is not offered, so whatever one lacks in a namespace that it
//! [covers](KindCache::covers) does not exist.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use crate::cache::{CachedObject, Informer, Informers, Store};
use crate::object::{IndexTerm, Meta, Name, Namespace, Resource, Selector, UntypedObject};
use crate::runtime::{Outlook, OutlookSource, RuntimeHandle, Simulation};

/// A cache that is further behind no longer says how things are.
const MAX_LAG: Duration = Duration::from_secs(10);

/// An object of any kind.
#[derive(Clone)]
pub struct InspectedObject(CachedObject);

impl InspectedObject {
    /// An object of `resource`, with all of `json`.
    pub fn from_json(resource: &Resource, json: &Value) -> serde_json::Result<Self> {
        Self::from_text(resource, &json.to_string())
    }

    /// The same, from the text of its JSON.
    pub fn from_text(resource: &Resource, json: &str) -> serde_json::Result<Self> {
        Ok(Self(Arc::new(UntypedObject::whole(resource, json)?)))
    }

    /// Its metadata.
    pub fn meta(&self) -> &Meta {
        self.0.meta()
    }

    /// As much of its JSON as is kept; `None` if that is only the metadata. It may hold a Secret's data.
    pub fn json(&self) -> Option<Cow<'_, str>> {
        self.0.diagnostic_json()
    }
}

/// The caches of one replica.
#[derive(Clone, Default)]
pub struct Caches {
    informers: Arc<Informers>,
    outlooks: Vec<OutlookSource>,
}

/// The cache of one kind. Its lists are sorted by namespace and name.
pub struct KindCache(Arc<Informer>);

#[doc(hidden)]
impl RuntimeHandle {
    /// What this replica has cached.
    pub fn caches(&self) -> Caches {
        let outlooks = self.enabled().flat_map(|it| it.context.setup.outlooks.iter().cloned()).collect();
        Caches { informers: self.informers.clone(), outlooks }
    }
}

impl Simulation {
    /// What has been put into its caches.
    pub fn caches(&self) -> Caches {
        Caches { informers: self.informers.clone(), outlooks: Vec::new() }
    }
}

impl Caches {
    /// Gives `resource` a cache with fixed content, for a test.
    pub fn seed(&self, resource: &Resource, objects: impl IntoIterator<Item = InspectedObject>) {
        let informer =
            self.informers.get(resource).unwrap_or_else(|| self.informers.add_discovered(resource.clone()));
        informer.mark_seeded();
        objects.into_iter().for_each(|object| informer.seed(object.0));
    }

    /// The cache of a kind, if there is one that is current.
    pub fn kind(&self, group: &str, kind: &str) -> Option<KindCache> {
        self.informers.by_kind(&group.into(), &kind.into()).filter(is_current).map(KindCache)
    }

    /// Every cache that is current.
    pub fn kinds(&self) -> Vec<KindCache> {
        self.informers.all().into_iter().filter(is_current).map(KindCache).collect()
    }

    /// The resources that have or may have objects, and whose caches are not current.
    pub fn outdated(&self) -> Vec<Resource> {
        let has_objects = |it: &Arc<Informer>| !it.sync_state().unserved || it.store.read().len() > 0;
        let outdated = self
            .informers
            .all()
            .into_iter()
            .filter(|it| !is_current(it) && has_objects(it) && !it.is_metadata_only());
        outdated.map(|informer| informer.resource.clone()).collect()
    }

    /// What its controller makes of this generation of an object, if it says.
    pub fn outlook(&self, meta: &Meta, now: Timestamp) -> Option<Outlook> {
        let cached =
            self.informers.get(&meta.resource)?.store.read().get(&meta.namespace, &meta.name)?.clone();
        let is_same = (&cached.meta().uid, cached.meta().generation) == (&meta.uid, meta.generation);
        self.outlooks.iter().filter(|_| is_same).find_map(|source| source(&*cached, now))
    }
}

fn is_current(informer: &Arc<Informer>) -> bool {
    // The rules would take the fields that a metadata-only view lacks for empty ones.
    informer.sync_state().is_synced_and_served() && informer.lag() < MAX_LAG && !informer.is_metadata_only()
}

impl KindCache {
    /// The resource that it holds.
    pub fn resource(&self) -> &Resource {
        &self.0.resource
    }

    /// Whether it has all the objects of `namespace`.
    pub fn covers(&self, namespace: &str) -> bool {
        self.0.scope().covers(namespace)
    }

    /// The object of that name.
    pub fn get(&self, namespace: &Namespace, name: &Name) -> Option<InspectedObject> {
        self.0.store.read().get(namespace, name).cloned().map(InspectedObject)
    }

    /// Every object.
    pub fn all(&self) -> Vec<InspectedObject> {
        self.list(|store| store.all().cloned().collect(), |_| true)
    }

    /// The objects of a namespace, or of the cluster scope.
    pub fn in_namespace(&self, namespace: &Namespace) -> Vec<InspectedObject> {
        self.list(|store| store.in_namespace(namespace).cloned().collect(), |_| true)
    }

    /// The objects of that name, in any namespace.
    pub fn namesakes(&self, name: &Name) -> Vec<InspectedObject> {
        self.list(|store| store.by_name(name).cloned().collect(), |_| true)
    }

    /// The objects that name `owner` among their owners. A reference cannot cross namespaces.
    pub fn dependents(&self, owner: &Meta) -> Vec<InspectedObject> {
        let is_near = |it: &Meta| owner.namespace.is_empty() || owner.namespace == it.namespace;
        self.list(|store| store.find(IndexTerm::owner(&owner.uid)).cloned().collect(), is_near)
    }

    /// The objects of `namespace` whose labels match `selector`.
    pub fn select(&self, namespace: &Namespace, selector: &Selector) -> Vec<InspectedObject> {
        let terms = Vec::from_iter(selector.required().map(|pair| IndexTerm::label(namespace, pair)));
        let candidates = |store: &Store| {
            // Labels are indexed only where more than the metadata is kept.
            let is_indexed = store.in_namespace(namespace).next().is_some_and(|it| it.has_view());
            match store.most_selective(&terms).filter(|_| is_indexed) {
                Some(term) => store.find(term).cloned().collect(),
                None => store.in_namespace(namespace).cloned().collect(),
            }
        };
        self.list(candidates, |it| selector.matches(&it.labels))
    }

    /// Holds the lock only while it copies, so that no watch waits for the rest.
    fn list(
        &self,
        candidates: impl FnOnce(&Store) -> Vec<CachedObject>,
        wanted: impl Fn(&Meta) -> bool,
    ) -> Vec<InspectedObject> {
        let mut objects = candidates(&self.0.store.read());
        objects.retain(|it| wanted(it.meta()));
        objects.sort_unstable_by(|a, b| {
            (&a.meta().namespace, &a.meta().name).cmp(&(&b.meta().namespace, &b.meta().name))
        });
        objects.into_iter().map(InspectedObject).collect()
    }
}
