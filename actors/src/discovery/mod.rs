//! Kinds that are known only at run time: what the API server serves, and a cache of all of it.

mod explorer;

use std::collections::HashMap;
use std::sync::Arc;

use kube::core::discovery::v2::{APIGroupDiscovery, APIResourceDiscovery};

pub(crate) use self::explorer::Explorer;
use crate::cache::{Feeds, Term};
use crate::{Key, Meta, Name, Namespace, Resource, Text};

/// One version of a resource, as discovery describes it.
#[derive(Clone, Debug)]
pub struct Served {
    /// The resource.
    pub resource: Resource,
    verbs: Vec<Text>,
    subresources: Vec<Text>,
}

impl Served {
    /// Whether it has all of these verbs.
    pub fn supports(&self, verbs: &[&str]) -> bool {
        verbs.iter().all(|verb| self.verbs.iter().any(|it| it == verb))
    }

    /// Whether it has that subresource, such as `scale`.
    pub fn has_subresource(&self, name: &str) -> bool {
        self.subresources.iter().any(|it| it == name)
    }

    fn new(group: &str, version: &str, found: &APIResourceDiscovery) -> Option<Self> {
        let (kind, plural) = (found.response_kind.as_ref()?.kind.as_ref()?, found.resource.as_ref()?);
        Some(Self {
            resource: Resource::new(
                group,
                version,
                kind,
                plural,
                found.scope.as_deref() == Some("Namespaced"),
            ),
            verbs: found.verbs.iter().map(|verb| verb.as_str().into()).collect(),
            subresources: found
                .subresources
                .iter()
                .filter_map(|it| Some(it.subresource.as_deref()?.into()))
                .collect(),
        })
    }
}

/// What the API server served at one moment.
#[derive(Debug, Default)]
pub struct Discovery {
    /// By group and kind, the preferred version first.
    kinds: HashMap<(Text, Text), Vec<Served>>,
    failed: Vec<Text>,
}

impl Discovery {
    fn new(groups: impl IntoIterator<Item = APIGroupDiscovery>) -> Self {
        let mut discovery = Self::default();
        for group in groups {
            let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
            for version in group.versions {
                let number = version.version.unwrap_or_default();
                if version.freshness.as_deref() == Some("Stale") {
                    discovery.failed.push(format!("{name}/{number}").into());
                    continue;
                }
                for served in version.resources.iter().filter_map(|it| Served::new(&name, &number, it)) {
                    let id = (served.resource.group().clone(), served.resource.kind().clone());
                    discovery.kinds.entry(id).or_default().push(served);
                }
            }
        }
        discovery.failed.sort();
        discovery
    }

    /// Each resource once, in its preferred version, and in no particular order.
    pub fn resources(&self) -> impl Iterator<Item = &Served> {
        self.kinds.values().filter_map(|versions| versions.first())
    }

    /// Every served version of a kind, the preferred one first.
    pub fn versions(&self, group: &str, kind: &Text) -> &[Served] {
        self.kinds.get(&(group.into(), kind.clone())).map_or(&[], Vec::as_slice)
    }

    /// The `group/version` of each API that could not be asked, as when an APIService is down.
    pub fn failed(&self) -> &[Text] {
        &self.failed
    }
}

/// The metadata of every object of every resource that can be watched, Events apart.
///
/// Resources come and go, and any one of these caches may be behind or, if its resource cannot be listed,
/// empty. [`Reader::catch_up`](crate::Reader::catch_up) waits for them.
#[derive(Clone, Default)]
pub struct Everything(pub(crate) Arc<Feeds>);

impl Everything {
    /// The object of that key.
    pub fn at(&self, key: &Key) -> Option<Meta> {
        self.get(&key.group, &key.kind, &key.namespace, &key.name)
    }

    /// The object of that kind and name. `namespace` is ignored for a cluster-scoped kind.
    pub fn get(&self, group: &str, kind: &Text, namespace: &Namespace, name: &Name) -> Option<Meta> {
        let feed = self.0.by_kind(&group.into(), kind)?;
        let scope = if feed.resource.is_namespaced() { namespace.clone() } else { Namespace::default() };
        feed.store.read().get(&scope, name).map(|entry| entry.meta().clone())
    }

    /// The objects of that kind and name, in any namespace. It visits each namespace.
    pub fn namesakes(&self, group: &str, kind: &Text, name: &Name) -> Vec<Meta> {
        let Some(feed) = self.0.by_kind(&group.into(), kind) else { return Vec::new() };
        feed.store.read().namesakes(name).map(|entry| entry.meta().clone()).collect()
    }

    /// The objects that name `owner` among their owners. A reference cannot cross namespaces.
    pub fn dependents(&self, owner: &Meta) -> Vec<Meta> {
        self.some_dependents(owner, usize::MAX, |_| true)
    }

    /// Up to `most` of the [dependents](Self::dependents) that are `wanted`, which must not read a cache.
    pub fn some_dependents(&self, owner: &Meta, most: usize, wanted: impl Fn(&Meta) -> bool) -> Vec<Meta> {
        let (term, mut found) = (Term::owner(&owner.uid), Vec::new());
        for feed in self.0.all() {
            let store = feed.store.read();
            let metas = store.find(term).map(|entry| entry.meta());
            let near = metas.filter(|it| owner.namespace.is_empty() || owner.namespace == it.namespace);
            found.extend(near.filter(|it| wanted(it)).take(most - found.len()).cloned());
        }
        found
    }

    /// How many objects of a resource a namespace has; `None` until that resource has been listed.
    pub fn count(&self, resource: &Resource, namespace: &Namespace) -> Option<usize> {
        let feed = self.0.get(resource).filter(|feed| feed.progress().as_of.is_some())?;
        Some(feed.store.read().count(namespace))
    }
}

/// Fixed content, for testing a plan without a cluster.
impl FromIterator<Meta> for Everything {
    fn from_iter<I: IntoIterator<Item = Meta>>(objects: I) -> Self {
        let feeds = Feeds::default();
        for meta in objects {
            let feed =
                feeds.get(&meta.resource).unwrap_or_else(|| feeds.add_discovered(meta.resource.clone()));
            feed.seed(Arc::new(meta));
        }
        Self(Arc::new(feeds))
    }
}
