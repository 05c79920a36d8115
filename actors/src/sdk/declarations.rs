//! What a reconciler declares.

use std::any::TypeId;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kube::core::object::HasStatus;
use kube::runtime::reflector::ObjectRef;
use tracing::warn;

use super::cache_reader::{CachedJson, LazyTyped, ValueIndex, typed};
use super::status::OwnStatusWrites;
use super::{CacheReader, Typed};
use crate::api::Verb;
use crate::object::{Key, Resource};
use crate::runtime::{Error, Setup};

/// Collects what a reconciler of `K` watches and writes. A replica refuses to start without the permissions
/// for it, and a [`Plan`](super::Plan) refuses what was not declared.
pub struct Declarations<K> {
    setup: Setup,
    declared: Declared<K>,
    /// For the mappings, which are declared before the view is complete and run after.
    shared: Arc<OnceLock<Arc<Declared<K>>>>,
}

/// The finished declarations.
pub(super) struct Declared<K> {
    pub name: &'static str,
    pub view: CacheReader,
    pub owned: HashSet<TypeId>,
    pub verbs: HashSet<(TypeId, Verb)>,
    pub finalizer: Option<&'static str>,
    /// Gives an object a status if it has none. `None` if the status is not this reconciler's.
    pub init_status: Option<fn(&mut K)>,
    pub own_status_writes: Arc<OwnStatusWrites>,
    pub supports_dry_run: bool,
    pub deadline: Duration,
}

impl<K: Typed> Declared<K> {
    /// The object to reconcile; `None` if it is gone.
    pub fn object(&self, key: &Key) -> Result<Option<Arc<CachedJson<K>>>, Error> {
        Ok(self.view.cache::<K>()?.at(key))
    }

    pub fn collect(
        name: &'static str,
        setup: &mut Setup,
        declare: impl FnOnce(&mut Declarations<K>),
    ) -> Arc<Self> {
        setup.checks_lookups = true;
        let own_status_writes = Arc::new(OwnStatusWrites::default());
        let own_writes = own_status_writes.clone();
        setup.watches::<LazyTyped<K>>(move |change, keys| {
            if !own_writes.is_own_write(change.old.map(|it| &it.meta), change.new.map(|it| &it.meta)) {
                keys.extend(change.sides().take(1).map(|object| object.meta.key()));
            }
        });
        let declared = Self {
            name,
            view: CacheReader { caches: HashMap::new(), indexes: HashMap::new() },
            owned: HashSet::new(),
            verbs: HashSet::new(),
            finalizer: None,
            init_status: None,
            own_status_writes,
            supports_dry_run: false,
            deadline: Duration::from_mins(5),
        };
        let stand_in = Setup::new(setup.reads.informers.clone());
        let mut uses =
            Declarations { setup: std::mem::replace(setup, stand_in), declared, shared: Arc::default() };
        declare(uses.reads::<K>());
        *setup = uses.setup;
        uses.shared.get_or_init(|| Arc::new(uses.declared)).clone()
    }
}

impl<K: Typed> Declarations<K> {
    /// It makes children of kind `T` with [`Plan::own`](super::Plan::own). A change to one triggers its owner.
    pub fn owns<T: Typed>(&mut self) -> &mut Self {
        self.setup.owns::<LazyTyped<K>, LazyTyped<T>>();
        self.declared.owned.insert(TypeId::of::<T>());
        // Some clusters ask for this before they take an owner reference that blocks deletion.
        self.setup.requires::<LazyTyped<K>>(&[Verb::UPDATE.on("finalizers")]);
        self.reads::<T>().requires::<T>(&[Verb::CREATE, Verb::PATCH, Verb::DELETE])
    }

    /// It looks up objects of kind `T`, whose changes trigger nothing.
    pub fn reads<T: Typed>(&mut self) -> &mut Self {
        self.declared.view.caches.insert(TypeId::of::<T>(), Box::new(self.setup.reads::<LazyTyped<T>>()));
        self
    }

    /// An object names others of kind `T`, in its own namespace or the cluster scope. It is triggered when one
    /// of them appears, changes or goes.
    pub fn refers_to<T: Typed>(
        &mut self,
        names: impl Fn(&K) -> Vec<String> + Send + Sync + 'static,
    ) -> &mut Self {
        let (owners, namespaced) = (Resource::of::<K>(), Resource::of::<T>().is_namespaced());
        let value_index = self.value_index::<K>(move |object| {
            let namespace = object.meta().namespace.as_deref().filter(|_| namespaced).unwrap_or_default();
            names(object).iter().map(|name| format!("{namespace}/{name}")).collect()
        });
        self.setup.watches::<LazyTyped<T>>(move |change, keys| {
            for named in change.sides().take(1) {
                let found = value_index.find(&format!("{}/{}", named.meta.namespace, named.meta.name));
                keys.extend(found.iter().map(|(namespace, name)| Key::new(&owners, namespace, name)));
            }
        });
        self.reads::<T>()
    }

    /// A change to an object of kind `T` triggers the objects that `map` gives, for the old version and the
    /// new. A reference without a namespace means that of the `T`.
    ///
    /// `map` runs on every replica for every change, and holds up the controller meanwhile: keep it quick.
    pub fn watches<T: Typed>(
        &mut self,
        map: impl Fn(&T, &CacheReader) -> Result<Vec<ObjectRef<K>>, Error> + Send + Sync + 'static,
    ) -> &mut Self {
        let (shared, resource) = (self.shared.clone(), Resource::of::<K>());
        self.setup.watches::<LazyTyped<T>>(move |change, keys| {
            let Some(declared) = shared.get() else { return };
            for side in change.sides() {
                match typed(side).and_then(|object| map(&object, &declared.view)) {
                    Ok(found) => keys.extend(found.into_iter().map(|reference| {
                        let namespace =
                            reference.namespace.map_or_else(|| side.meta.namespace.clone(), Into::into);
                        Key::new(&resource, &namespace, &reference.name.into())
                    })),
                    Err(error) => {
                        let (object, cause) = (side.meta.key().to_string(), error.to_string());
                        warn!(controller = declared.name, ?object, ?cause, "cannot map a change to keys");
                    }
                }
            }
        });
        self.reads::<T>()
    }

    /// Indexes each object of kind `T` under `values`, for [`CacheReader::find`]. Like a mapping, it must be quick.
    pub fn index<T: Typed>(
        &mut self,
        name: &'static str,
        values: impl Fn(&T) -> Vec<String> + Send + Sync + 'static,
    ) -> &mut Self {
        let value_index = self.value_index(values);
        self.declared.view.indexes.insert((TypeId::of::<T>(), name), value_index);
        self.reads::<T>()
    }

    /// It needs these RBAC verbs on `T`, such as [`Verb::DELETE`] or [`Verb::UPDATE_STATUS`].
    pub fn requires<T: Typed>(&mut self, verbs: &[Verb]) -> &mut Self {
        self.setup.requires::<LazyTyped<T>>(verbs);
        self.declared.verbs.extend(verbs.iter().map(|verb| (TypeId::of::<T>(), *verb)));
        self
    }

    /// The status of `K` is this reconciler's.
    ///
    /// If the status type has `observedGeneration`, each reconcile that succeeds or fails for good sets it. If it
    /// has `conditions`, a terminal error shows there as `Stalled`. Writing the status triggers no reconcile.
    pub fn status(&mut self) -> &mut Self
    where
        K: HasStatus<Status: Default>,
    {
        self.declared.init_status = Some(|object| _ = object.status_mut().get_or_insert_default());
        self.requires::<K>(&[Verb::UPDATE_STATUS])
    }

    /// Each object gets this finalizer, such as `example.com/cleanup`, before anything else is done for it,
    /// and keeps it until [`cleanup`](super::Reconciler::cleanup) has succeeded.
    pub fn finalizer(&mut self, name: &'static str) -> &mut Self {
        self.declared.finalizer = Some(name);
        self.requires::<K>(&[Verb::PATCH])
    }

    /// Declares that `act` and `cleanup` change nothing but their plan while
    /// [`FencingToken::is_dry_run`](super::FencingToken::is_dry_run), so that dry runs may call them.
    pub fn supports_dry_run(&mut self) -> &mut Self {
        self.declared.supports_dry_run = true;
        self
    }

    /// How long `act` or `cleanup` may take before it is dropped and retried; 5 minutes unless set.
    pub fn deadline(&mut self, longest: Duration) -> &mut Self {
        self.declared.deadline = longest.min(Duration::from_hours(24 * 365));
        self
    }

    /// How many objects one replica reconciles at once; 16 unless set. A reconcile stops counting after 10 s.
    pub fn workers(&mut self, workers: usize) -> &mut Self {
        self.setup.workers(workers);
        self
    }

    /// How often every object is reconciled without a trigger; 12 hours unless set.
    pub fn resync(&mut self, period: Duration) -> &mut Self {
        self.setup.resync(period);
        self
    }

    fn value_index<T: Typed>(
        &mut self,
        values: impl Fn(&T) -> Vec<String> + Send + Sync + 'static,
    ) -> Arc<ValueIndex> {
        let value_index = Arc::new(ValueIndex::default());
        let filed = value_index.clone();
        self.setup.tracks::<LazyTyped<T>>(move |change| filed.note(&change, &values));
        value_index
    }
}
