//! Evidence that an object does not exist.
//!
//! A cache that lacks an object may be behind, unserved or unable to decode it. So a write that destroys because
//! something is missing takes an [`Absent`], which no cache lookup can make.

use std::fmt;
use std::sync::Arc;

use super::Reader;
use crate::api::{Request, RequestError};
use crate::cache::{Cache, MetadataCache};
use crate::object::{Key, Kind, Meta, Name, Namespace, Object, Owner, Resource, Uid};

/// Evidence that an object is gone or never was, or that no object of some description exists.
///
/// Only three things make one: a 404 for the object itself ([`Reader::lookup`]), a complete list of a served
/// resource ([`LiveList::none`]), and a deletion that a cache was told of
/// ([`MetadataCache::deletion_of`](crate::MetadataCache::deletion_of)). A resource that is not served makes none.
///
/// It speaks of the moment of the read. So read the object that is to be destroyed first, and write it
/// [`if_unchanged`](crate::Deletion::if_unchanged). Its `Display` suits a log line about that write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Absent(Arc<str>);

impl Absent {
    fn not_found(key: &Key) -> Self {
        Self(format!("a live read did not find {key}").into())
    }

    fn deleted(key: &Key) -> Self {
        Self(format!("{key} was seen to be deleted").into())
    }

    /// Evidence of nothing, for testing a plan. A production build does not have this.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn assumed() -> Self {
        Self("a test assumes it".into())
    }
}

impl fmt::Display for Absent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a live read of one object showed.
#[derive(Clone, Debug, PartialEq)]
pub enum Lookup<T> {
    /// The object, as it is now.
    Found(T),
    /// There is no such object.
    Absent(Absent),
}

impl<T> Lookup<T> {
    /// The object, if it exists.
    pub fn found(&self) -> Option<&T> {
        match self {
            Self::Found(object) => Some(object),
            Self::Absent(_) => None,
        }
    }

    /// The evidence, if it does not.
    pub fn absent(self) -> Option<Absent> {
        match self {
            Self::Found(_) => None,
            Self::Absent(absent) => Some(absent),
        }
    }

    fn new(key: &Key, object: Option<T>) -> Self {
        object.map_or_else(|| Self::Absent(Absent::not_found(key)), Self::Found)
    }
}

/// Every object that a complete, live list held.
#[derive(Debug)]
pub struct LiveList<K: Kind>(Vec<Arc<Object<K>>>);

impl<K: Kind> LiveList<K> {
    /// Evidence that no listed object `matches`, unless one does.
    pub fn none(&self, matches: impl Fn(&Object<K>) -> bool) -> Option<Absent> {
        let found = self.0.iter().any(|object| matches(object));
        (!found).then(|| Absent(format!("a live list of {} had none that counts", K::resource()).into()))
    }

    /// The objects.
    #[doc(hidden)]
    pub fn iter(&self) -> impl Iterator<Item = &Object<K>> {
        self.0.iter().map(Arc::as_ref)
    }

    /// A list with fixed content, for testing a plan. A production build does not have this.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn assumed(objects: impl IntoIterator<Item = Arc<Object<K>>>) -> Self {
        Self(objects.into_iter().collect())
    }
}

impl MetadataCache {
    /// Evidence that a custom object was deleted. Once its CRD is gone too, no read can show that.
    ///
    /// A deletion is remembered for a few minutes, and for as long as the object has dependents.
    pub fn deletion_of(&self, owner: &Owner) -> Option<Absent> {
        let informer = self.0.resolve(owner.serving_group(), &owner.kind)?;
        informer.deletions.get(&owner.uid).map(|key| Absent::deleted(&key))
    }
}

impl Reader {
    /// The object as it is now, or evidence that there is none. With a `uid`, another object of that name
    /// counts as none. It needs the verb `get`; a controller without it uses [`Reader::list_now`].
    pub async fn lookup<K: Kind>(
        &self,
        namespace: &Namespace,
        name: &Name,
        uid: Option<&Uid>,
    ) -> Result<Lookup<Arc<Object<K>>>, RequestError> {
        let object = self.get::<K>(namespace, name).await?.filter(|object| has_uid(&object.meta, uid));
        Ok(Lookup::new(&Key::new(&K::resource(), namespace, name), object.map(Arc::new)))
    }

    /// Like [`Reader::lookup`], for the metadata of an object of any resource.
    pub async fn lookup_metadata(
        &self,
        resource: &Resource,
        namespace: &Namespace,
        name: &Name,
        uid: Option<&Uid>,
    ) -> Result<Lookup<Meta>, RequestError> {
        let object =
            self.get_metadata(resource, namespace, name).await?.filter(|object| has_uid(object, uid));
        Ok(Lookup::new(&Key::new(resource, namespace, name), object))
    }

    /// The objects of `namespace`, or of all if it is empty, that match a field selector such as
    /// `metadata.name=web` or `spec.nodeName=a`. An empty selector matches all.
    ///
    /// It lists only metadata, and fetches the objects that `cache` does not show as they are. Both use the caches'
    /// credentials, so the controller needs no verb. An object that cannot be decoded is an error.
    pub async fn list_now<K: Kind>(
        &self,
        cache: &Cache<K>,
        namespace: &Namespace,
        field_selector: &str,
    ) -> Result<LiveList<K>, RequestError> {
        let resource = &self.served::<K>();
        let mut list = Request::list(resource, namespace);
        if !field_selector.is_empty() {
            list = list.query("fieldSelector", field_selector);
        }
        let send = async |request: &Request| self.send_through(&self.context.as_replica, request).await;
        let mut objects = Vec::new();
        for listed in Self::list_through(send, resource, list).await? {
            let cached = cache.get(&listed.namespace, &listed.name);
            match cached.filter(|it| it.meta.uid == listed.uid && it.meta.revision == listed.revision) {
                Some(current) => objects.push(current),
                None => {
                    objects.extend(self.get_as_replica(&listed.namespace, &listed.name).await?.map(Arc::new))
                }
            }
        }
        Ok(LiveList(objects))
    }

    /// Like [`Reader::list_now`], for a view that no cache holds. It fetches every object of the namespace.
    #[doc(hidden)]
    pub async fn list_uncached<K: Kind>(&self, namespace: &Namespace) -> Result<LiveList<K>, RequestError> {
        Ok(LiveList(self.list_as_replica(namespace).await?.into_iter().map(Arc::new).collect()))
    }
}

fn has_uid(object: &Meta, uid: Option<&Uid>) -> bool {
    uid.is_none_or(|uid| object.uid == *uid)
}
