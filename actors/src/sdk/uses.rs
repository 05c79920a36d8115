//! What a reconciler declares.

use std::any::TypeId;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kube::core::object::HasStatus;
use kube::runtime::reflector::ObjectRef;
use tracing::warn;

use super::status::Echoes;
use super::view::{Cached, Lazy, Postings, typed};
use super::{Typed, View};
use crate::{Error, Key, Resource, Setup};

/// Collects what a reconciler of `K` watches and writes. A replica refuses to start without the permissions
/// for it, and a [`Plan`](super::Plan) refuses what was not declared.
pub struct Uses<K> {
    setup: Setup,
    rules: Rules<K>,
    /// For the mappings, which are declared before the view is complete and run after.
    shared: Arc<OnceLock<Arc<Rules<K>>>>,
}

/// The finished declarations.
pub(super) struct Rules<K> {
    pub name: &'static str,
    pub view: View,
    pub owned: HashSet<TypeId>,
    pub verbs: HashSet<(TypeId, &'static str)>,
    pub finalizer: Option<&'static str>,
    /// Gives an object a status if it has none. `None` if the status is not this reconciler's.
    pub start_status: Option<fn(&mut K)>,
    pub echoes: Arc<Echoes>,
    pub rehearsable: bool,
    pub deadline: Duration,
}

impl<K: Typed> Rules<K> {
    /// The object to reconcile; `None` if it is gone.
    pub fn object(&self, key: &Key) -> Result<Option<Arc<Cached<K>>>, Error> {
        Ok(self.view.cache::<K>()?.at(key))
    }

    pub fn collect(name: &'static str, setup: &mut Setup, declare: impl FnOnce(&mut Uses<K>)) -> Arc<Self> {
        setup.checks_lookups = true;
        let echoes = Arc::new(Echoes::default());
        let heard = echoes.clone();
        setup.watches::<Lazy<K>>(move |change, keys| {
            if !heard.is_echo(change.old.map(|it| &it.meta), change.new.map(|it| &it.meta)) {
                keys.extend(change.sides().take(1).map(|object| object.meta.key()));
            }
        });
        let rules = Self {
            name,
            view: View { caches: HashMap::new(), indexes: HashMap::new() },
            owned: HashSet::new(),
            verbs: HashSet::new(),
            finalizer: None,
            start_status: None,
            echoes,
            rehearsable: false,
            deadline: Duration::from_mins(5),
        };
        let stand_in = Setup::new(setup.feeds.clone());
        let mut uses = Uses { setup: std::mem::replace(setup, stand_in), rules, shared: Arc::default() };
        declare(uses.reads::<K>());
        *setup = uses.setup;
        uses.shared.get_or_init(|| Arc::new(uses.rules)).clone()
    }
}

impl<K: Typed> Uses<K> {
    /// It makes children of kind `T` with [`Plan::own`](super::Plan::own). A change to one triggers its owner.
    pub fn owns<T: Typed>(&mut self) -> &mut Self {
        self.setup.owns::<Lazy<K>, Lazy<T>>();
        self.rules.owned.insert(TypeId::of::<T>());
        // Some clusters ask for this before they take an owner reference that blocks deletion.
        self.setup.needs::<Lazy<K>>(&["update finalizers"]);
        self.reads::<T>().needs::<T>(&["create", "patch", "delete"])
    }

    /// It looks up objects of kind `T`, whose changes trigger nothing.
    pub fn reads<T: Typed>(&mut self) -> &mut Self {
        self.rules.view.caches.insert(TypeId::of::<T>(), Box::new(self.setup.reads::<Lazy<T>>()));
        self
    }

    /// An object names others of kind `T`, in its own namespace or the cluster scope. It is triggered when one
    /// of them appears, changes or goes.
    pub fn refers_to<T: Typed>(
        &mut self,
        names: impl Fn(&K) -> Vec<String> + Send + Sync + 'static,
    ) -> &mut Self {
        let (owners, namespaced) = (Resource::of::<K>(), Resource::of::<T>().is_namespaced());
        let postings = self.postings::<K>(move |object| {
            let namespace = object.meta().namespace.as_deref().filter(|_| namespaced).unwrap_or_default();
            names(object).iter().map(|name| format!("{namespace}/{name}")).collect()
        });
        self.setup.watches::<Lazy<T>>(move |change, keys| {
            for named in change.sides().take(1) {
                let found = postings.find(&format!("{}/{}", named.meta.namespace, named.meta.name));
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
        map: impl Fn(&T, &View) -> Result<Vec<ObjectRef<K>>, Error> + Send + Sync + 'static,
    ) -> &mut Self {
        let (shared, resource) = (self.shared.clone(), Resource::of::<K>());
        self.setup.watches::<Lazy<T>>(move |change, keys| {
            let Some(rules) = shared.get() else { return };
            for side in change.sides() {
                match typed(side).and_then(|object| map(&object, &rules.view)) {
                    Ok(found) => keys.extend(found.into_iter().map(|it| {
                        let namespace = it.namespace.map_or_else(|| side.meta.namespace.clone(), Into::into);
                        Key::new(&resource, &namespace, &it.name.into())
                    })),
                    Err(error) => {
                        let (object, cause) = (side.meta.key().to_string(), error.to_string());
                        warn!(controller = rules.name, ?object, ?cause, "cannot map a change to keys");
                    }
                }
            }
        });
        self.reads::<T>()
    }

    /// Files each object of kind `T` under `values`, for [`View::find`]. Like a mapping, it must be quick.
    pub fn index<T: Typed>(
        &mut self,
        name: &'static str,
        values: impl Fn(&T) -> Vec<String> + Send + Sync + 'static,
    ) -> &mut Self {
        let postings = self.postings(values);
        self.rules.view.indexes.insert((TypeId::of::<T>(), name), postings);
        self.reads::<T>()
    }

    /// It needs these RBAC verbs on `T`, such as `"delete"`, or `"update status"` for a subresource.
    pub fn needs<T: Typed>(&mut self, verbs: &[&'static str]) -> &mut Self {
        self.setup.needs::<Lazy<T>>(verbs);
        self.rules.verbs.extend(verbs.iter().map(|verb| (TypeId::of::<T>(), *verb)));
        self
    }

    /// The status of `K` is this reconciler's.
    ///
    /// If the status type has `observedGeneration`, each pass that succeeds or fails for good sets it. If it
    /// has `conditions`, a terminal error shows there as `Stalled`. Writing the status triggers no pass.
    pub fn status(&mut self) -> &mut Self
    where
        K: HasStatus<Status: Default>,
    {
        self.rules.start_status = Some(|object| _ = object.status_mut().get_or_insert_default());
        self.needs::<K>(&["update status"])
    }

    /// Each object gets this finalizer, such as `example.com/cleanup`, before anything else is done for it,
    /// and keeps it until [`cleanup`](super::Reconciler::cleanup) is through.
    pub fn finalizer(&mut self, name: &'static str) -> &mut Self {
        self.rules.finalizer = Some(name);
        self.needs::<K>(&["patch"])
    }

    /// Vouches that `act` and `cleanup` have no effect but on their plan while
    /// [`Fence::is_rehearsal`](super::Fence::is_rehearsal), so that rehearsals may run them.
    pub fn rehearsable(&mut self) -> &mut Self {
        self.rules.rehearsable = true;
        self
    }

    /// How long `act` or `cleanup` may take before it is dropped and retried; 5 minutes unless set.
    pub fn deadline(&mut self, longest: Duration) -> &mut Self {
        self.rules.deadline = longest.min(Duration::from_hours(24 * 365));
        self
    }

    /// How many objects one replica reconciles at once; 16 unless set. A pass stops counting after 10 s.
    pub fn workers(&mut self, workers: usize) -> &mut Self {
        self.setup.workers(workers);
        self
    }

    /// How often every object is reconciled without a trigger; 12 hours unless set.
    pub fn resync(&mut self, period: Duration) -> &mut Self {
        self.setup.resync(period);
        self
    }

    fn postings<T: Typed>(
        &mut self,
        values: impl Fn(&T) -> Vec<String> + Send + Sync + 'static,
    ) -> Arc<Postings> {
        let postings = Arc::new(Postings::default());
        let filed = postings.clone();
        self.setup.tracks::<Lazy<T>>(move |change| filed.note(&change, &values));
        postings
    }
}
