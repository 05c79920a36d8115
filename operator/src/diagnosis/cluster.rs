//! The cluster as the rules see it: a replica's caches, and the ring's failing reconciles.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::inspect::{self, Caches, InspectedObject};
use shoal_actors::{Key, Meta, Namespace, Selector};
use shoal_proto::v1::Health;

use super::fields::Fields;
use super::network::NamespaceLabels;
use super::nodes::BlockedEvictions;
use super::root_cause::Assessment;
use super::{Failures, human_duration, is_plain_data, near_miss};

/// An API group and a kind.
pub type GroupKind = (&'static str, &'static str);

pub const POD: GroupKind = ("", "Pod");

/// The cluster at one moment. It remembers what many objects would otherwise work out again.
#[derive(Default)]
pub struct Cluster {
    pub caches: Caches,
    pub now: Timestamp,
    pub(super) failures: Failures,
    /// `None` while one is being made, as objects can wait for each other in a circle.
    pub(super) assessments: RefCell<HashMap<Key, Option<Rc<Assessment>>>>,
    pub(super) depth: Cell<usize>,
    pub(super) labels: RefCell<HashMap<Namespace, Rc<NamespaceLabels>>>,
    /// Each webhook's name, with those of the configurations that hold it.
    pub(super) webhooks: RefCell<HashMap<String, String>>,
    pub(super) blocked_evictions: OnceCell<BlockedEvictions>,
    hints: RefCell<HashMap<Key, String>>,
    claim_users: RefCell<HashMap<Namespace, HashMap<String, Vec<InspectedObject>>>>,
}

/// What a cache says about one name.
pub enum Presence {
    Found(Box<Examined>),
    Missing,
    /// No current cache would hold it.
    Unknown,
}

/// An object, with the fields that the rules read.
pub struct Examined {
    object: InspectedObject,
    fields: Fields,
    /// Whether more than its metadata is known.
    pub has_fields: bool,
}

impl From<InspectedObject> for Examined {
    fn from(object: InspectedObject) -> Self {
        let json = (!is_plain_data(object.meta())).then(|| object.json()).flatten();
        let fields = json.and_then(|json| serde_json::from_str(&json).ok());
        Self { has_fields: fields.is_some(), fields: fields.unwrap_or_default(), object }
    }
}

impl Deref for Examined {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        &self.fields
    }
}

impl Examined {
    pub fn meta(&self) -> &Meta {
        self.object.meta()
    }

    pub fn key(&self) -> Key {
        self.meta().key()
    }

    pub fn is_terminating(&self) -> bool {
        self.meta().is_terminating()
    }

    /// The key of another object in its namespace.
    pub fn sibling(&self, (group, kind): (&str, &str), name: &str) -> Key {
        inspect::key(group, kind, &self.meta().namespace, name)
    }
}

impl Cluster {
    pub fn new(caches: Caches, failures: Failures, now: Timestamp) -> Self {
        Self { caches, now, failures, ..Self::default() }
    }

    /// The cached object, without decoding it.
    pub fn cached(&self, key: &Key) -> Option<InspectedObject> {
        self.caches.kind(&key.group, &key.kind)?.get(&key.namespace, &key.name)
    }

    pub(super) fn get(&self, key: &Key) -> Presence {
        let Some(cache) = self.caches.kind(&key.group, &key.kind) else { return Presence::Unknown };
        match cache.get(&key.namespace, &key.name) {
            Some(object) => Presence::Found(Box::new(object.into())),
            None if cache.covers(&key.namespace) => Presence::Missing,
            None => Presence::Unknown,
        }
    }

    /// The objects of a kind in a namespace. There are none if its cache is not current.
    pub fn list(&self, (group, kind): GroupKind, namespace: &Namespace) -> Vec<InspectedObject> {
        self.caches.kind(group, kind).map(|cache| cache.in_namespace(namespace)).unwrap_or_default()
    }

    /// Those whose labels match; `None` if their cache is not current, or may lack some.
    pub fn select(
        &self,
        (group, kind): GroupKind,
        namespace: &Namespace,
        selector: &Selector,
    ) -> Option<Vec<InspectedObject>> {
        Some(self.caches.kind(group, kind).filter(|it| it.covers(namespace))?.select(namespace, selector))
    }

    /// The objects of a kind that `owner` manages.
    pub(super) fn controlled(&self, (group, kind): GroupKind, owner: &Meta) -> Vec<InspectedObject> {
        let mut dependents = self.caches.kind(group, kind).map(|it| it.dependents(owner)).unwrap_or_default();
        dependents.retain(|it| it.meta().is_controlled_by(owner));
        dependents
    }

    /// The objects of any kind that name `owner`.
    pub fn dependents(&self, owner: &Meta) -> Vec<InspectedObject> {
        self.caches.kinds().iter().flat_map(|cache| cache.dependents(owner)).collect()
    }

    /// The objects of any kind in a namespace.
    pub fn contents(&self, namespace: &str) -> Vec<InspectedObject> {
        self.caches.kinds().iter().flat_map(|cache| cache.in_namespace(&namespace.into())).collect()
    }

    /// The keys of the object that manages `meta`, of the one that manages that, and so on.
    pub fn controllers(&self, meta: &Meta) -> impl Iterator<Item = Key> {
        /// Owner references can form a circle.
        const MAX_OWNERS: usize = 5;
        let controller = |meta: &Meta| {
            // A node does not manage the static pods that name it.
            let owner = meta.controller().filter(|it| it.kind != "Node")?;
            let cache = self.caches.kind(owner.serving_group(), &owner.kind)?;
            Some(Key::new(cache.resource(), &meta.namespace, &owner.name))
        };
        std::iter::successors(controller(meta), move |key| controller(self.cached(key)?.meta()))
            .take(MAX_OWNERS)
    }

    /// Offers an object whose name is close to that of `key`, or one of that name in another namespace.
    pub(super) fn namesake_hint(&self, key: &Key) -> String {
        /// Each goes through all the names of its kind in a namespace.
        const MAX_HINTS: usize = 200;
        let mut hints = self.hints.borrow_mut();
        if hints.len() < MAX_HINTS && !hints.contains_key(key) {
            hints.insert(key.clone(), self.find_namesake(key));
        }
        hints.get(key).cloned().unwrap_or_default()
    }

    /// The pods that name a claim.
    pub(super) fn users_of(&self, claim: &Meta) -> Vec<InspectedObject> {
        let index = || {
            let mut users = HashMap::<String, Vec<_>>::new();
            for pod in self.list(POD, &claim.namespace) {
                for name in Examined::from(pod.clone()).claim_names() {
                    users.entry(name.into()).or_default().push(pod.clone());
                }
            }
            users
        };
        let mut known = self.claim_users.borrow_mut();
        known
            .entry(claim.namespace.clone())
            .or_insert_with(index)
            .get(&*claim.name)
            .cloned()
            .unwrap_or_default()
    }

    fn find_namesake(&self, key: &Key) -> String {
        let Some(cache) = self.caches.kind(&key.group, &key.kind) else { return String::new() };
        let neighbours = cache.in_namespace(&key.namespace);
        let near = near_miss::nearest(&key.name, neighbours.iter().map(|it| it.meta().name.as_str()));
        let elsewhere = || {
            let namesakes = cache.namesakes(&key.name);
            let others = Vec::from_iter(namesakes.iter().map(|it| it.meta().namespace.as_str()));
            let sole = others.first().copied().filter(|it| others.len() == 1 && key.namespace != *it);
            Some(format!("{}/{}", near_miss::nearest(&key.namespace, others).or(sole)?, key.name))
        };
        near_miss::hint(near.map(str::to_owned).or_else(elsewhere))
    }

    /// `Stuck` once `limit` has passed since `since`, and `Waiting` before.
    pub(super) fn health_after(&self, since: Timestamp, limit: SignedDuration) -> Health {
        if self.now.duration_since(since) > limit { Health::Stuck } else { Health::Waiting }
    }

    pub(super) fn ago(&self, time: Option<Timestamp>) -> Option<String> {
        Some(format!("{} ago", human_duration(self.now.duration_since(time?))))
    }
}

pub fn keys<'a>(objects: impl IntoIterator<Item = &'a InspectedObject>) -> Vec<Key> {
    objects.into_iter().map(|object| object.meta().key()).collect()
}
