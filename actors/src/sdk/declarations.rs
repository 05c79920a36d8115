//! What a reconciler declares.

use std::any::TypeId;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use kube::core::PartialObjectMeta;
use kube::core::object::HasStatus;
use kube::runtime::reflector::ObjectRef;
use prometheus_client::registry::Metric;
use tracing::warn;

use super::cache_reader::{CachedJson, LazyTyped, ValueIndex, typed};
use super::ownership::owner_key;
use super::status::OwnStatusWrites;
use super::triggers::TriggerFilters;
use super::{CacheReader, Typed};
use crate::api::Verb;
use crate::cache::CacheScope;
use crate::object::{Key, Resource};
use crate::runtime::{Error, Setup};

/// Collects what a reconciler of `K` watches and writes. A replica refuses to start without the permissions
/// for it, and a [`Plan`](super::Plan) refuses what was not declared.
pub struct Declarations<K> {
    setup: Setup,
    declared: Declared<K>,
    filters: TriggerFilters,
    /// For the mappings, which are declared before the view is complete and run after.
    shared: Arc<OnceLock<Arc<Declared<K>>>>,
}

/// The finished declarations.
pub(super) struct Declared<K> {
    pub name: &'static str,
    pub view: CacheReader,
    pub owned: HashSet<TypeId>,
    /// The kinds of children that it may create. It may change only those that are also `owned`.
    pub created: HashSet<TypeId>,
    pub verbs: HashSet<(TypeId, Verb)>,
    pub finalizer: Option<&'static str>,
    /// Gives an object a status if it has none. `None` if the status is not this reconciler's.
    pub init_status: Option<fn(&mut K)>,
    pub own_status_writes: Arc<OwnStatusWrites>,
    pub supports_dry_run: bool,
    pub deadline: Duration,
}

impl<K: Typed> Declared<K> {
    /// The object to reconcile; `None` if it is gone, or beyond the limits of its cache.
    pub fn object(&self, key: &Key) -> Result<Option<Arc<CachedJson<K>>>, Error> {
        let is_within = self.view.scope::<K>()?.includes(&key.namespace);
        Ok(if is_within { self.view.cache::<K>(&key.namespace)?.at(key) } else { None })
    }

    pub fn collect(
        name: &'static str,
        setup: &mut Setup,
        declare: impl FnOnce(&mut Declarations<K>),
    ) -> Arc<Self> {
        setup.checks_lookups = true;
        setup.event_subject = Some(Resource::of::<K>());
        let own_status_writes = Arc::new(OwnStatusWrites::default());
        let own_writes = own_status_writes.clone();
        setup.watches::<LazyTyped<K>>(move |change, keys| {
            if !own_writes.is_own_write(change.old.map(|it| &it.meta), change.new.map(|it| &it.meta)) {
                keys.extend(change.sides().take(1).map(|object| object.meta.key()));
            }
        });
        let declared = Self {
            name,
            view: CacheReader::new(),
            owned: HashSet::new(),
            created: HashSet::new(),
            verbs: HashSet::new(),
            finalizer: None,
            init_status: None,
            own_status_writes,
            supports_dry_run: false,
            deadline: Duration::from_mins(5),
        };
        let stand_in = Setup::new(setup.reads.informers.clone());
        let mut uses = Declarations {
            setup: std::mem::replace(setup, stand_in),
            declared,
            filters: TriggerFilters::default(),
            shared: Arc::default(),
        };
        declare(uses.reads::<K>());
        *setup = uses.setup;
        uses.filters.install(setup);
        uses.shared.get_or_init(|| Arc::new(uses.declared)).clone()
    }
}

impl<K: Typed> Declarations<K> {
    /// It makes children of kind `T` with [`Plan::own`](super::Plan::own). A change to one triggers its owner.
    pub fn owns<T: Typed>(&mut self) -> &mut Self {
        self.declared.owned.insert(TypeId::of::<T>());
        self.creates::<T>().requires::<T>(&[Verb::PATCH, Verb::DELETE])
    }

    /// Like [`owns`](Self::owns), for children that are all [created once](super::ChildOptions::create_once). It then needs no
    /// right to change or delete a `T`.
    pub fn creates<T: Typed>(&mut self) -> &mut Self {
        let owners = Resource::of::<K>();
        self.setup.watches::<LazyTyped<T>>(move |change, keys| {
            keys.extend(change.sides().filter_map(|child| owner_key(&child.meta, &owners)));
        });
        self.declared.created.insert(TypeId::of::<T>());
        // Some clusters ask for this before they take an owner reference that blocks deletion.
        self.setup.requires::<LazyTyped<K>>(&[Verb::UPDATE.on("finalizers")]);
        self.reads::<T>().requires::<T>(&[Verb::CREATE])
    }

    /// It looks up objects of kind `T`, whose changes trigger nothing.
    pub fn reads<T: Typed>(&mut self) -> &mut Self {
        self.declared.view.add::<T>(&mut self.setup);
        self
    }

    /// Like [`reads`](Self::reads), but only the metadata is fetched and cached, without kubectl's copy of the object. Name the kind
    /// as `kube::core::PartialObjectMeta<T>` everywhere else.
    pub fn reads_metadata<T: Typed>(&mut self) -> &mut Self {
        self.scope::<T>().is_metadata_only = true;
        self.reads::<PartialObjectMeta<T>>()
    }

    /// The cache of `T` holds one namespace, and the printed RBAC grants nothing on a `T` elsewhere.
    pub fn only_in_namespace<T: Typed<Scope = NamespaceResourceScope>>(
        &mut self,
        namespace: &str,
    ) -> &mut Self {
        self.scope::<T>().namespace = namespace.into();
        self
    }

    /// The cache of `T` holds the objects with this label, which each child of that kind is given. Further calls add further
    /// labels.
    pub fn only_with_label<T: Typed>(&mut self, key: &str, value: &str) -> &mut Self {
        let labels = &mut self.scope::<T>().labels;
        *labels = labels.iter().chain([(key, value)]).collect();
        self
    }

    /// An update of a `T` triggers a reconcile only if it changes what `part` gives, or passes another such filter.
    ///
    /// No filter hides a creation, a deletion, a change of finalizers or owners, or a child's new content as the
    /// controller wrote it. Like a mapping, `part` must be quick.
    pub fn triggers_on<T: Typed, Part: PartialEq>(
        &mut self,
        part: impl Fn(&T) -> Part + Send + Sync + 'static,
    ) -> &mut Self {
        self.filters.add::<T>(move |old, new| match (typed(old), typed(new)) {
            (Ok(old), Ok(new)) => part(&old) != part(&new),
            _ => true,
        });
        self
    }

    /// The [filter](Self::triggers_on) for a changed `metadata.generation`. It lets all through for a kind that has none.
    pub fn triggers_on_generation<T: Typed>(&mut self) -> &mut Self {
        self.filters
            .add::<T>(|old, new| old.meta.generation != new.meta.generation || new.meta.generation == 0);
        self
    }

    /// Serves `metric` at `/metrics`. Keep a clone of it, to set it. A counter's name gets `_total` at its end.
    pub fn metric(&mut self, name: &str, help: &str, metric: impl Metric) -> &mut Self {
        self.setup.metrics().register(name, help, metric);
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

    fn scope<T: Typed>(&mut self) -> &mut CacheScope {
        self.setup.scopes.entry(Resource::of::<T>()).or_default()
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
