//! How a controller declares what it watches and writes.
//!
//! A controller gets a cache only by declaring it. So the runtime knows every cache that a plan can read, and
//! makes the key wait for each of them after a handover or a write.

use std::any::Any;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use prometheus_client::registry::Registry;
use tracing::warn;

use super::soft_state::SoftState;
use super::{ClusterVersion, Outlook, RuntimeError};
use crate::api::Verb;
use crate::cache::{
    Cache, CacheScope, ChangeBatch, FirstSeen, Informer, Informers, MetadataCache, ReadSet, UntypedChange,
};
use crate::object::{AnyObject, Key, Kind, KubernetesVersion, Meta, Namespace, Object, Resource};

/// One object before and after a change. Both sides, when present, have the same UID.
///
/// When a replica takes keys over, and at each resync, every cached object is replayed as new.
#[non_exhaustive]
pub struct Change<'a, T> {
    /// `None` if the object is new.
    pub old: Option<&'a T>,
    /// `None` if the object was deleted. One whose resource is no longer served does not count as that.
    pub new: Option<&'a T>,
}

impl<'a, T> Change<'a, T> {
    /// A change, for testing a mapping.
    pub fn new(old: Option<&'a T>, new: Option<&'a T>) -> Self {
        Self { old, new }
    }

    /// The one or two versions.
    pub fn sides(&self) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.old.into_iter().chain(self.new)
    }

    /// Whether the object came, went, or differs in `part`.
    pub fn alters<P: PartialEq>(&self, part: impl Fn(&'a T) -> P) -> bool {
        self.old.map(&part) != self.new.map(&part)
    }
}

pub(crate) fn typed<K: Kind>(change: &UntypedChange) -> Change<'_, Object<K>> {
    let [old, new] = [&change.old, &change.new].map(|side| (side.as_deref()? as &dyn Any).downcast_ref());
    Change { old, new }
}

/// Adds the keys that a change triggers.
pub(crate) type KeyMapper = Box<dyn Fn(&UntypedChange, &mut Vec<Key>) + Send + Sync>;

/// An informer, and how its changes map to keys.
pub(crate) struct KeyMapping {
    /// `None` for every informer, present and future.
    pub informer: Option<Arc<Informer>>,
    pub map: KeyMapper,
}

/// A verb that a controller needs on a resource or one of its subresources.
#[derive(Clone)]
pub(crate) struct Permission {
    pub verb: Verb,
    pub resource: Resource,
    /// Empty if it is needed in all of them.
    pub namespace: Namespace,
}

impl Permission {
    pub fn everywhere(verb: Verb, resource: Resource) -> Self {
        Self { verb, resource, namespace: Namespace::default() }
    }
}

/// Whether something applies in a cluster of some version.
type VersionTest = Box<dyn Fn(KubernetesVersion) -> bool + Send + Sync>;

/// Gives the outlook of an object at some time, if it is of the right kind.
pub(crate) type OutlookSource = Arc<dyn Fn(&dyn AnyObject, Timestamp) -> Option<Outlook> + Send + Sync>;

/// Collects a controller's declarations, and gives it its caches in return.
pub struct Setup {
    pub(crate) reads: ReadSet,
    /// The controller checks for unserved kinds at each lookup, so the runtime need not hold back its
    /// reconciles.
    pub(crate) checks_lookups: bool,
    pub(crate) mappings: Vec<KeyMapping>,
    pub(crate) permissions: Vec<Permission>,
    /// Those that it needs only in some versions.
    pub(crate) conditional_permissions: Vec<(Permission, VersionTest)>,
    pub(crate) version: ClusterVersion,
    /// `None` if it does not depend on the cluster's version.
    pub(crate) known_versions: Option<RangeInclusive<KubernetesVersion>>,
    /// `None` if it runs in every version.
    pub(crate) enabled_in: Option<VersionTest>,
    /// `None` unless a limit was set.
    pub(crate) workers: Option<usize>,
    pub(crate) resync: Duration,
    pub(crate) soft_state: SoftState,
    pub(crate) metrics: Registry,
    pub(crate) gives_reasons: bool,
    pub(crate) outlooks: Vec<OutlookSource>,
    /// A resource for which it asked for a second view.
    pub(crate) conflicting_view: Option<Resource>,
    /// The limits that it has declared for its caches.
    pub(crate) scopes: HashMap<Resource, CacheScope>,
    /// The namespace of the caches that have declared none; empty for all.
    pub(crate) watch_namespace: Namespace,
    /// The kind that its Events are about, if there is only one.
    pub(crate) event_subject: Option<Resource>,
}

impl Setup {
    pub(crate) fn new(informers: Arc<Informers>) -> Self {
        let (mappings, permissions) = Default::default();
        Self {
            reads: ReadSet::new(informers),
            checks_lookups: false,
            mappings,
            permissions,
            conditional_permissions: Vec::new(),
            version: ClusterVersion::default(),
            known_versions: None,
            enabled_in: None,
            workers: None,
            resync: Duration::from_hours(12),
            soft_state: SoftState::default(),
            metrics: Registry::default(),
            gives_reasons: false,
            outlooks: Vec::new(),
            conflicting_view: None,
            scopes: HashMap::new(),
            watch_namespace: Namespace::default(),
            event_subject: None,
        }
    }

    /// A cache to plan from, whose changes trigger nothing.
    pub fn reads<K: Kind>(&mut self) -> Cache<K> {
        Cache::of(&self.informer::<K>())
    }

    /// A cache whose every object is a key.
    pub fn reconciles<K: Kind>(&mut self) -> Cache<K> {
        self.watches::<K>(|change, keys| keys.extend(change.sides().take(1).map(|object| object.meta.key())))
    }

    /// A cache whose objects trigger the `Owner` that manages them.
    pub fn owns<Owner: Kind, K: Kind>(&mut self) -> Cache<K> {
        let owners = Owner::resource();
        self.watches::<K>(move |change, keys| {
            keys.extend(change.sides().filter_map(|object| object.meta.controller_key(&owners)));
        })
    }

    /// A cache whose changes trigger the keys that `map` adds.
    ///
    /// `map` runs for every change on every replica, also on one that holds no key, so it must be quick. It may
    /// read other caches.
    pub fn watches<K: Kind>(
        &mut self,
        map: impl Fn(Change<'_, Object<K>>, &mut Vec<Key>) + Send + Sync + 'static,
    ) -> Cache<K> {
        let map: KeyMapper = Box::new(move |change, keys| map(typed(change), keys));
        let informer = Some(self.informer::<K>());
        self.mappings.push(KeyMapping { informer, map });
        self.reads()
    }

    /// Shows `note` each change of a cache once, in order, and before it triggers any key.
    ///
    /// Unlike for a mapping, nothing is replayed. So it suits facts that must outlive a move, such as when
    /// something was first seen. It holds up the watch, so it must be quick, and must not read a cache.
    pub fn tracks<K: Kind>(&mut self, note: impl Fn(Change<'_, Object<K>>) + Send + Sync + 'static) {
        self.informer::<K>().add_handler(Arc::new(move |batch: &ChangeBatch| {
            for change in batch.iter() {
                if catch_unwind(AssertUnwindSafe(|| note(typed(change)))).is_err() {
                    warn!(resource = %K::resource(), "a controller panicked while tracking a change");
                }
            }
        }));
    }

    /// Notes since when each of the `facts` about each object has held, under the object's UID. Peers know the
    /// table by `name`. `facts` is called as by [`Setup::tracks`].
    #[doc(hidden)]
    pub fn tracks_first_seen<K: Kind>(
        &mut self,
        name: &'static str,
        facts: impl Fn(&Object<K>) -> Vec<String> + Send + Sync + 'static,
    ) -> FirstSeen {
        let table = self.first_seen::<K>(name);
        let noted = table.clone();
        self.tracks::<K>(move |change| {
            let Some(Object { meta, .. }) = change.new.or(change.old) else { return };
            noted.update_at(&meta.uid, meta.revision, || change.new.map(&facts).unwrap_or_default());
        });
        table
    }

    /// A table for facts that span objects, which the controller's mappings keep current. Its time is that which
    /// the cache of `K` has observed.
    #[doc(hidden)]
    pub fn first_seen<K: Kind>(&mut self, name: &'static str) -> FirstSeen {
        let table = FirstSeen::of(&self.informer::<K>());
        self.soft_state.is_used = true;
        self.soft_state.tables.push((name, table.clone()));
        table
    }

    /// Declares that the controller calls [`Writer::share`](crate::Writer::share).
    #[doc(hidden)]
    pub fn shares_memory(&mut self) {
        self.soft_state.is_used = true;
    }

    /// The metadata of all objects of all kinds, whose changes trigger the keys that `map` adds.
    ///
    /// Kinds that have a view share its cache, and the others are watched for their metadata alone.
    pub fn watches_everything(
        &mut self,
        map: impl Fn(Change<'_, Meta>, &MetadataCache, &mut Vec<Key>) + Send + Sync + 'static,
    ) -> MetadataCache {
        self.reads.add_all_kinds();
        let metadata = MetadataCache(self.reads.informers.clone());
        let cache = metadata.clone();
        let map: KeyMapper = Box::new(move |change, keys| {
            let [old, new] = [&change.old, &change.new].map(|side| side.as_deref().map(AnyObject::meta));
            map(Change { old, new }, &cache, keys);
        });
        self.mappings.push(KeyMapping { informer: None, map });
        metadata
    }

    /// Lets the controller run while the API server does not serve `K`. The cache then keeps what it last showed,
    /// which may be nothing. Otherwise the controller waits whenever a kind that it reads is not served.
    pub fn works_without<K: Kind>(&mut self) {
        self.reads.make_optional(K::resource());
    }

    /// Like [`Setup::works_without`], also while `K` is served and cannot be listed. The plan must then find that out
    /// from [`MetadataCache::count`].
    #[doc(hidden)]
    pub fn works_without_listing<K: Kind>(&mut self) {
        self.reads.make_dispensable(K::resource());
    }

    /// Declares RBAC verbs that the controller needs on `K`. A replica that lacks one refuses to start, and says
    /// which.
    pub fn requires<K: Kind>(&mut self, verbs: &[Verb]) {
        self.permissions.extend(verbs.iter().map(|&verb| Permission::everywhere(verb, K::resource())));
    }

    /// Declares a verb that it needs only in clusters whose version `applies`. A replica that lacks it says so and goes
    /// on, just as it would if the cluster were upgraded while it runs.
    #[doc(hidden)]
    pub fn requires_if<K: Kind>(
        &mut self,
        verb: Verb,
        applies: impl Fn(KubernetesVersion) -> bool + Send + Sync + 'static,
    ) {
        self.conditional_permissions.push((Permission::everywhere(verb, K::resource()), Box::new(applies)));
    }

    /// Makes the replica follow the cluster's version, which each [`ReconcileRequest`](crate::ReconcileRequest) then
    /// has, and run every key again when it changes. The controller must act alike in all versions up to the start of
    /// `known`. Past its end, the replica warns.
    #[doc(hidden)]
    pub fn follows_version(&mut self, known: RangeInclusive<KubernetesVersion>) {
        self.known_versions = Some(known);
    }

    /// The cluster's version, for a mapping.
    #[doc(hidden)]
    pub fn cluster_version(&self) -> ClusterVersion {
        self.version.clone()
    }

    /// Lets the controller run only while the cluster's version `applies`. All its permissions are then conditional.
    #[doc(hidden)]
    pub fn enabled_if(&mut self, applies: impl Fn(KubernetesVersion) -> bool + Send + Sync + 'static) {
        self.enabled_in = Some(Box::new(applies));
    }

    /// Where the controller registers metrics of its own, which `/metrics` then serves.
    #[doc(hidden)]
    pub fn metrics(&mut self) -> &mut Registry {
        &mut self.metrics
    }

    /// Declares that every write but that of a status has a [reason](crate::Writer::because). A build for tests
    /// logs any that has none.
    #[doc(hidden)]
    pub fn gives_reasons(&mut self) {
        self.gives_reasons = true;
    }

    /// Lets `shoal status` and `shoal explain` ask the controller about a cached object, on any replica.
    #[doc(hidden)]
    pub fn explains<K: Kind>(
        &mut self,
        outlook: impl Fn(&Object<K>, Timestamp) -> Outlook + Send + Sync + 'static,
    ) {
        self.outlooks
            .push(Arc::new(move |object, now| Some(outlook((object as &dyn Any).downcast_ref()?, now))));
    }

    pub(crate) fn is_enabled_in(&self, version: KubernetesVersion) -> bool {
        self.enabled_in.as_ref().is_none_or(|applies| applies(version))
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.enabled_in.as_ref().is_none_or(|applies| applies(self.version.get()))
    }

    /// How many of its keys may reconcile at once in one replica.
    ///
    /// Unless this is set it is 16, and more may run while one namespace has many slow reconciles.
    pub fn workers(&mut self, workers: usize) {
        self.workers = Some(workers.max(1));
    }

    /// How often every key runs without a trigger; 12 hours unless set.
    pub fn resync(&mut self, period: Duration) {
        self.resync = period.clamp(Duration::from_millis(100), Duration::from_hours(24 * 365));
    }

    pub(crate) fn scope_of(&self, resource: &Resource) -> CacheScope {
        let mut scope = self.scopes.get(resource).cloned().unwrap_or_default();
        if resource.is_namespaced() && scope.namespace.is_empty() {
            scope.namespace = self.watch_namespace.clone();
        }
        scope
    }

    /// Ends the declarations of `controller`: gives its caches their scopes, and narrows its permissions to those.
    pub(crate) fn finish(&mut self, controller: &'static str) -> Result<(), RuntimeError> {
        if let Some(resource) = self.conflicting_view.clone() {
            return Err(RuntimeError::TwoViews { controller, resource });
        }
        if !self.watch_namespace.is_empty() && !self.checks_lookups {
            return Err(RuntimeError::NeedsAllNamespaces { controller });
        }
        if let Some(informer) =
            self.reads.declared().iter().find(|it| !it.claim_scope(&self.scope_of(&it.resource)))
        {
            return Err(RuntimeError::TwoScopes { controller, resource: informer.resource.clone() });
        }
        let narrowed =
            |it: &Permission| Permission { namespace: self.scope_of(&it.resource).namespace, ..it.clone() };
        self.permissions = self.permissions.iter().map(narrowed).collect();
        Ok(())
    }

    fn informer<K: Kind>(&mut self) -> Arc<Informer> {
        let informer = self.reads.informers.of::<K>().unwrap_or_else(|| {
            self.conflicting_view = Some(K::resource());
            Arc::new(Informer::of::<K>())
        });
        self.reads.add(&informer);
        informer
    }
}
