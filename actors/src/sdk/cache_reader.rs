//! The caches of a reconciler, as whole typed objects.

use std::any::{Any, TypeId};
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::Typed;
use crate::cache::Cache;
use crate::object::{Kind, Name, Namespace, Object, Resource, Whole};
use crate::runtime::{Change, Error};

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

/// The cached objects of the kinds that a reconciler [uses](super::Declarations). Reading costs no request.
///
/// A lookup fails if its kind was not declared or is not served, or if an object does not fit its Rust type. The
/// empty namespace is the cluster scope.
pub struct CacheReader {
    pub(super) caches: HashMap<TypeId, Box<dyn Any + Send + Sync>>,
    pub(super) indexes: HashMap<(TypeId, &'static str), Arc<ValueIndex>>,
}

impl CacheReader {
    /// The object of that name. `namespace` is ignored for a cluster-scoped kind.
    pub fn get<T: Typed>(&self, namespace: &str, name: &str) -> Result<Option<Arc<T>>, Error> {
        self.cache::<T>()?.get(&namespace.into(), &name.into()).map(|it| typed(&it)).transpose()
    }

    /// The objects of one namespace, by name.
    pub fn list<T: Typed>(&self, namespace: &str) -> Result<Vec<Arc<T>>, Error> {
        self.cache::<T>()?.in_namespace(&namespace.into()).iter().map(|it| typed(it)).collect()
    }

    /// The objects that an [index](super::Declarations::index) has under `value`, by namespace and name.
    pub fn find<T: Typed>(&self, index: &'static str, value: &str) -> Result<Vec<Arc<T>>, Error> {
        let value_index = self.indexes.get(&(TypeId::of::<T>(), index));
        let value_index = value_index.ok_or_else(|| undeclared::<T>("index", &format!("{index:?}, ..")))?;
        self.cache::<T>()?;
        let ids = value_index.find(value);
        ids.iter().filter_map(|(namespace, name)| self.get(namespace, name).transpose()).collect()
    }

    pub(super) fn cache<T: Typed>(&self) -> Result<&Cache<LazyTyped<T>>, Error> {
        let cache = self.caches.get(&TypeId::of::<T>()).and_then(|cache| cache.downcast_ref());
        let cache: &Cache<LazyTyped<T>> = cache.ok_or_else(|| undeclared::<T>("reads", ""))?;
        if cache.is_unserved_with_objects() { Err(Error::unserved(cache.resource())) } else { Ok(cache) }
    }
}

/// The error for a use that `declare` left out. It says what to add.
pub(super) fn undeclared<T: Typed>(method: &str, arguments: &str) -> Error {
    Error::new(format!("`declare` lacks `uses.{method}::<{}>({arguments})`", T::kind(&()))).terminal()
}
