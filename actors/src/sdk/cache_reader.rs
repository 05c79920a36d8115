//! The caches of a reconciler, as whole typed objects.

use std::any::{Any, TypeId};
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::Typed;
use crate::cache::{Cache, CacheScope, Informer, LoadState};
use crate::object::{Key, Kind, Labels, Meta, Name, Namespace, Object, Resource, Whole};
use crate::runtime::{Change, Error, Setup};

/// The cache keeps JSON, and decodes it when it is first read. So an object that does not fit its type fails
/// its own key, where it would otherwise be skipped in silence.
pub(super) struct LazyTyped<T>(OnceLock<Result<Arc<T>, String>>);

pub(super) type CachedJson<T> = Object<LazyTyped<T>>;

impl<'de, T> Deserialize<'de> for LazyTyped<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        IgnoredAny::deserialize(deserializer).map(|_| Self(OnceLock::new()))
    }
}

impl<T> fmt::Debug for LazyTyped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(std::any::type_name::<T>())
    }
}

impl<T: Typed> Kind for LazyTyped<T> {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<T>()
    }
}

pub(super) fn typed<T: Typed>(object: &CachedJson<T>) -> Result<Arc<T>, Error> {
    let decode = || object.json().and_then(serde_json::from_value).map(Arc::new).map_err(|it| it.to_string());
    let type_error = |cause| Error::new(format!("{:?} does not fit {:?}: {cause}", object.meta, **object));
    object.0.get_or_init(decode).clone().map_err(type_error)
}

/// The objects of one kind, by the values that a function gives for each.
#[derive(Default)]
pub(super) struct ValueIndex(Mutex<HashMap<String, BTreeSet<(Namespace, Name)>>>);

impl ValueIndex {
    pub fn note<T: Typed>(&self, change: &Change<'_, CachedJson<T>>, values: impl Fn(&T) -> Vec<String>) {
        let Some(object) = change.sides().next() else { return };
        let id = (object.meta.namespace.clone(), object.meta.name.clone());
        let [old, new] =
            [change.old, change.new].map(|side| side.and_then(|it| Some(values(&*typed(it).ok()?))));
        let mut value_index = self.0.lock();
        for value in old.into_iter().flatten() {
            if value_index.get_mut(&value).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                value_index.remove(&value);
            }
        }
        for value in new.into_iter().flatten() {
            value_index.entry(value).or_default().insert(id.clone());
        }
    }

    pub fn find(&self, value: &str) -> BTreeSet<(Namespace, Name)> {
        self.0.lock().get(value).cloned().unwrap_or_default()
    }
}

/// A `Cache` of some kind, and its informer. That is `None` if the kind has a second view, which the replica refuses.
type DeclaredCache = (Box<dyn Any + Send + Sync>, Option<Arc<Informer>>);

/// The cached objects of the kinds that a reconciler [uses](super::Declarations). Reading costs no request.
///
/// A lookup fails if its kind was not declared or is not served, if it reaches beyond the limits of its cache, or if an object
/// does not fit its Rust type. The empty namespace is the cluster scope.
pub struct CacheReader {
    caches: HashMap<TypeId, DeclaredCache>,
    pub(super) indexes: HashMap<(TypeId, &'static str), Arc<ValueIndex>>,
}

impl CacheReader {
    /// The object of that name. `namespace` is ignored for a cluster-scoped kind.
    ///
    /// A cache that is [limited by a label](super::Declarations::only_with_label) cannot tell that an object is absent, so a
    /// miss there is an error.
    pub fn get<T: Typed>(&self, namespace: &str, name: &str) -> Result<Option<Arc<T>>, Error> {
        match self.cache::<T>(namespace)?.get(&namespace.into(), &name.into()) {
            Some(found) => typed(&found).map(Some),
            None if self.scope::<T>()?.labels.is_empty() => Ok(None),
            None => {
                let key = Key::new(&Resource::of::<T>(), &namespace.into(), &name.into());
                Err(self.beyond_scope::<T>(format_args!("tell whether {key} exists")))
            }
        }
    }

    /// The objects of one namespace, by name. If the cache is limited by a label, use [`select`](Self::select).
    pub fn list<T: Typed>(&self, namespace: &str) -> Result<Vec<Arc<T>>, Error> {
        self.select(namespace, &[])
    }

    /// The objects of one namespace that have all of `labels`, by name. Those must include the labels that limit the cache.
    pub fn select<T: Typed>(&self, namespace: &str, labels: &[(&str, &str)]) -> Result<Vec<Arc<T>>, Error> {
        let (cache, labels) = (self.cache::<T>(namespace)?, Labels::from_iter(labels.iter().copied()));
        if !self.scope::<T>()?.matches(&labels) {
            return Err(
                self.beyond_scope::<T>(format_args!("list {} without their labels", cache.resource()))
            );
        }
        cache.select(&namespace.into(), &labels.into()).iter().map(|it| typed(it)).collect()
    }

    /// The objects that an [index](super::Declarations::index) has under `value`, by namespace and name. It indexes what
    /// its cache holds.
    pub fn find<T: Typed>(&self, index: &'static str, value: &str) -> Result<Vec<Arc<T>>, Error> {
        let value_index = self.indexes.get(&(TypeId::of::<T>(), index));
        let value_index = value_index.ok_or_else(|| undeclared::<T>("index", &format!("{index:?}, ..")))?;
        let cache = self.cache::<T>(&self.scope::<T>()?.namespace)?;
        value_index
            .find(value)
            .iter()
            .filter_map(|(namespace, name)| cache.get(namespace, name))
            .map(|it| typed(&it))
            .collect()
    }

    pub(super) fn new() -> Self {
        Self { caches: HashMap::new(), indexes: HashMap::new() }
    }

    pub(super) fn add<T: Typed>(&mut self, setup: &mut Setup) {
        let cache = Box::new(setup.reads::<LazyTyped<T>>());
        self.caches.insert(TypeId::of::<T>(), (cache, setup.reads.get(&Resource::of::<T>())));
    }

    pub(super) fn scope<T: Typed>(&self) -> Result<CacheScope, Error> {
        Ok(self.declared::<T>()?.1.scope())
    }

    pub(super) fn controlled_by<T: Typed>(&self, owner: &Meta) -> Result<Vec<Arc<CachedJson<T>>>, Error> {
        // An owner in the cluster scope can have children wherever the cache reaches.
        let namespace =
            if owner.namespace.is_empty() { self.scope::<T>()?.namespace } else { owner.namespace.clone() };
        Ok(self.cache::<T>(&namespace)?.controlled_by(owner))
    }

    /// The cache of `T`, if it can answer for `namespace`.
    pub(super) fn cache<T: Typed>(&self, namespace: &str) -> Result<&Cache<LazyTyped<T>>, Error> {
        let (cache, informer) = self.declared::<T>()?;
        let resource = cache.resource();
        let namespace = if resource.is_namespaced() { namespace } else { "" };
        if !informer.scope().includes(namespace) {
            return Err(self
                .beyond_scope::<T>(format_args!("look up {resource} in namespace {namespace:?}"))
                .terminal());
        }
        if informer.loads.get().is_some_and(|loads| loads.request(&namespace.into()) != LoadState::Loaded) {
            return Err(Error::new(format!("{resource} cannot be read")));
        }
        if cache.is_unserved_with_objects() { Err(Error::unserved(resource)) } else { Ok(cache) }
    }

    /// The same, for a write that would erase whatever the cache lacks of an object.
    pub(super) fn whole_cache<T: Typed>(&self, namespace: &str) -> Result<&Cache<LazyTyped<T>>, Error> {
        if self.scope::<T>()?.is_metadata_only {
            let why = format!("cannot write a {}, as only its metadata is cached", T::kind(&()));
            return Err(Error::new(why).terminal());
        }
        self.cache(namespace)
    }

    fn declared<T: Typed>(&self) -> Result<(&Cache<LazyTyped<T>>, &Informer), Error> {
        let entry = self.caches.get(&TypeId::of::<T>());
        let declared =
            entry.and_then(|(cache, informer)| Some((cache.downcast_ref()?, informer.as_deref()?)));
        declared.ok_or_else(|| undeclared::<T>("reads", ""))
    }

    fn beyond_scope<T: Typed>(&self, action: fmt::Arguments<'_>) -> Error {
        Error::new(format!(
            "cannot {action}: the cache holds only those {}",
            self.scope::<T>().unwrap_or_default()
        ))
    }
}

/// The error for a use that `declare` left out. It says what to add.
pub(super) fn undeclared<T: Typed>(method: &str, arguments: &str) -> Error {
    Error::new(format!("`declare` lacks `uses.{method}::<{}>({arguments})`", T::kind(&()))).terminal()
}
