//! How a controller declares its names, what it watches and what it writes.

use std::any::Any;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use crate::cache::{Batch, Feed, Feeds, RawChange};
use crate::object::Stored;
use crate::run::Reconcile;
use crate::{Cache, Controller, Everything, Key, Kind, Meta, Object, Resource};

type Build = Box<dyn FnOnce(&mut Setup) -> Arc<dyn Reconcile> + Send>;

/// A controller that has not been started: its name, and how to build it.
pub struct Definition {
    name: &'static str,
    /// `None` if it always acts as the kubeconfig's user.
    pub(crate) account: Option<&'static str>,
    pub(crate) event_source: &'static str,
    pub(crate) queue: &'static str,
    pub(crate) rehearsable: bool,
    pub(crate) build: Build,
}

impl Definition {
    /// A controller called `name`, which is also its ServiceAccount and the source of its Events.
    pub fn new<C: Controller>(
        name: &'static str,
        build: impl FnOnce(&mut Setup) -> C + Send + 'static,
    ) -> Self {
        let build: Build = Box::new(|setup| Arc::new(build(setup)));
        Self { name, account: Some(name), event_source: name, queue: name, rehearsable: false, build }
    }

    /// Names the account in `kube-system` that it writes as, when each controller has its own.
    pub fn account(self, account: &'static str) -> Self {
        Self { account: Some(account), ..self }
    }

    /// Makes it act as the kubeconfig's user, even when other controllers have accounts of their own.
    pub fn without_account(self) -> Self {
        Self { account: None, ..self }
    }

    /// Names the component that its Events come from.
    pub fn event_source(self, event_source: &'static str) -> Self {
        Self { event_source, ..self }
    }

    /// Names it in the `name` label of the `workqueue_*` metrics.
    pub fn queue_name(self, queue: &'static str) -> Self {
        Self { queue, ..self }
    }

    /// Vouches that its reconciles have no effect but through their [`Writer`](crate::Writer). They may
    /// then be run with one that sends nothing, to show what they would do.
    pub fn rehearsable(self) -> Self {
        Self { rehearsable: true, ..self }
    }

    /// Overrides how many of its keys may reconcile at once in one replica.
    pub fn workers(self, workers: usize) -> Self {
        self.tuned(|_| {}, move |setup| setup.workers(workers))
    }

    /// Changes its settings: `before` it makes its own declarations, and `after`.
    #[doc(hidden)]
    pub fn tuned(
        self,
        before: impl FnOnce(&mut Setup) + Send + 'static,
        after: impl FnOnce(&mut Setup) + Send + 'static,
    ) -> Self {
        let inner = self.build;
        let build: Build = Box::new(|setup| {
            before(setup);
            let controller = inner(setup);
            after(setup);
            controller
        });
        Self { build, ..self }
    }

    /// Builds it, to learn what it must be allowed: each API group, resource and verb.
    #[doc(hidden)]
    pub fn rules(self) -> BTreeSet<[String; 3]> {
        let mut setup = Setup::new(Arc::default());
        (self.build)(&mut setup);
        let mut read: Vec<_> =
            setup.reads.iter().map(|feed| [feed.resource.group().as_str(), feed.resource.plural()]).collect();
        read.extend(setup.feeds.wants_everything().then_some(["*", "*"]));
        let reads =
            read.into_iter().flat_map(|[group, plural]| ["list", "watch"].map(|verb| [group, plural, verb]));
        let events = ["create", "patch"].map(|verb| ["", "events", verb]);
        let writes = setup.permissions.iter().map(|Permission { verb, resource, subresource }| {
            let path = format!("{}/{subresource}", resource.plural());
            [resource.group(), path.trim_end_matches('/'), verb].map(str::to_owned)
        });
        reads.chain(events).map(|rule| rule.map(str::to_owned)).chain(writes).collect()
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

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

fn typed<K: Kind>(change: &RawChange) -> Change<'_, Object<K>> {
    let [old, new] = [&change.old, &change.new].map(|side| (side.as_deref()? as &dyn Any).downcast_ref());
    Change { old, new }
}

pub(crate) type Mapper = Box<dyn Fn(&RawChange, &mut Vec<Key>) + Send + Sync>;

pub(crate) struct Watch {
    /// `None` for every feed, present and future.
    pub feed: Option<Arc<Feed>>,
    pub map: Mapper,
}

/// A verb that a controller needs on a resource or one of its subresources.
pub(crate) struct Permission {
    pub verb: &'static str,
    pub resource: Resource,
    pub subresource: &'static str,
}

/// Collects a controller's declarations, and gives it its caches in return.
pub struct Setup {
    pub(crate) feeds: Arc<Feeds>,
    pub(crate) reads: Vec<Arc<Feed>>,
    /// The resources among those that it can work without.
    optional: Vec<Resource>,
    /// Its own lookups fail while their kind is not served, so passes that make none may go on.
    pub(crate) checks_lookups: bool,
    pub(crate) watches: Vec<Watch>,
    pub(crate) permissions: Vec<Permission>,
    pub(crate) workers: usize,
    pub(crate) resync: Duration,
    /// A resource for which it asked for a second view.
    pub(crate) clash: Option<Resource>,
}

impl Setup {
    pub(crate) fn new(feeds: Arc<Feeds>) -> Self {
        let (reads, watches, permissions) = Default::default();
        Self {
            feeds,
            reads,
            optional: Vec::new(),
            checks_lookups: false,
            watches,
            permissions,
            workers: 16,
            resync: Duration::from_hours(12),
            clash: None,
        }
    }

    /// A cache to plan from, whose changes trigger nothing.
    pub fn reads<K: Kind>(&mut self) -> Cache<K> {
        Cache::of(&self.feed::<K>())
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
        let map: Mapper = Box::new(move |change, keys| map(typed(change), keys));
        let feed = Some(self.feed::<K>());
        self.watches.push(Watch { feed, map });
        self.reads()
    }

    /// Shows `note` each change of a cache once, in order, and before it triggers any key.
    ///
    /// Unlike for a mapping, nothing is replayed. So it suits facts that must outlive a move, such as when
    /// something was first seen. It holds up the watch, so it must be quick, and must not read a cache.
    pub fn tracks<K: Kind>(&mut self, note: impl Fn(Change<'_, Object<K>>) + Send + Sync + 'static) {
        self.feed::<K>().listen(Arc::new(move |batch: &Batch| {
            for change in batch.iter() {
                if catch_unwind(AssertUnwindSafe(|| note(typed(change)))).is_err() {
                    warn!(resource = %K::resource(), "a controller panicked while tracking a change");
                }
            }
        }));
    }

    /// The metadata of all objects of all kinds, whose changes trigger the keys that `map` adds.
    ///
    /// Kinds that have a view share its cache, and the others are watched for their metadata alone.
    pub fn watches_everything(
        &mut self,
        map: impl Fn(Change<'_, Meta>, &Everything, &mut Vec<Key>) + Send + Sync + 'static,
    ) -> Everything {
        self.feeds.want_everything();
        let everything = Everything(self.feeds.clone());
        let cache = everything.clone();
        let map: Mapper = Box::new(move |change, keys| {
            let [old, new] = [&change.old, &change.new].map(|side| side.as_deref().map(Stored::meta));
            map(Change { old, new }, &cache, keys);
        });
        self.watches.push(Watch { feed: None, map });
        everything
    }

    /// Lets the controller run while the API server does not serve `K`. The cache then keeps what it last showed,
    /// which may be nothing. Otherwise the controller waits whenever a kind that it reads is not served.
    pub fn works_without<K: Kind>(&mut self) {
        self.optional.push(K::resource());
    }

    /// Declares verbs that it needs on `K`, such as `"create"`, or `"update status"` for a subresource.
    /// A replica that lacks one refuses to start, and says which.
    pub fn needs<K: Kind>(&mut self, verbs: &[&'static str]) {
        self.permissions.extend(verbs.iter().map(|verb| {
            let (verb, subresource) = verb.split_once(' ').unwrap_or((verb, ""));
            Permission { verb, resource: K::resource(), subresource }
        }));
    }

    /// How many of its keys may reconcile at once in one replica; 16 unless set.
    pub fn workers(&mut self, workers: usize) {
        self.workers = workers.max(1);
    }

    /// How often every key runs without a trigger; 12 hours unless set.
    pub fn resync(&mut self, period: Duration) {
        self.resync = period.clamp(Duration::from_millis(100), Duration::from_hours(24 * 365));
    }

    /// The feeds that it cannot work without.
    pub(crate) fn essential(&self) -> impl Iterator<Item = &Arc<Feed>> {
        self.reads.iter().filter(|feed| !self.optional.contains(&feed.resource))
    }

    /// A resource that it needs and that the API server does not serve.
    pub(crate) fn awaited(&self) -> Option<&Resource> {
        self.essential().find(|feed| feed.is_out_of_sight()).map(|feed| &feed.resource)
    }

    pub(crate) fn feed_of(&self, resource: &Resource) -> Option<Arc<Feed>> {
        let reads_all = self.watches.iter().any(|watch| watch.feed.is_none());
        self.feeds
            .get(resource)
            .filter(|feed| reads_all || self.reads.iter().any(|read| Arc::ptr_eq(read, feed)))
    }

    fn feed<K: Kind>(&mut self) -> Arc<Feed> {
        let feed = self.feeds.of::<K>().unwrap_or_else(|| {
            self.clash = Some(K::resource());
            Arc::new(Feed::of::<K>())
        });
        if !self.reads.iter().any(|read| Arc::ptr_eq(read, &feed)) {
            self.reads.push(feed.clone());
        }
        feed
    }
}
