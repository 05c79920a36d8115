//! The feeds of one process, by kind.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use shoal_shard::Marks;

use super::feed::Listener;
use super::{Batch, Feed};
use crate::discovery::is_lower_case_of;
use crate::{Kind, Resource, Text};

#[derive(Default)]
pub(crate) struct Feeds {
    state: RwLock<State>,
    everything: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Versions of one kind share their objects and revisions, and so their feed.
    by_kind: HashMap<(Text, Text), Arc<Feed>>,
    /// Those who listen to every feed, present and future.
    listeners: Vec<Listener>,
}

fn id(resource: &Resource) -> (Text, Text) {
    (resource.group().clone(), resource.kind().clone())
}

impl Feeds {
    /// The feed that holds views of type `K`; `None` if its resource already has another view.
    pub fn of<K: Kind>(&self) -> Option<Arc<Feed>> {
        let feed = self.get(&K::resource()).unwrap_or_else(|| self.add(Feed::of::<K>()));
        (feed.view == Some(TypeId::of::<K>())).then_some(feed)
    }

    /// Adds a metadata-only feed. It takes over from the feed of that kind, if there is one.
    pub fn add_discovered(&self, resource: Resource) -> Arc<Feed> {
        let Some(earlier) = self.get(&resource) else { return self.add(Feed::discovered(resource)) };
        let feed = self.add(earlier.successor(resource));
        earlier.retire();
        feed
    }

    pub fn remove(&self, resource: &Resource) {
        let removed = self.state.write().by_kind.remove(&id(resource));
        removed.inspect(|feed| feed.retire());
    }

    pub fn get(&self, resource: &Resource) -> Option<Arc<Feed>> {
        self.by_kind(resource.group(), resource.kind())
    }

    pub fn by_kind(&self, group: &Text, kind: &Text) -> Option<Arc<Feed>> {
        self.state.read().by_kind.get(&(group.clone(), kind.clone())).cloned()
    }

    /// The feed of a kind as a reference may spell it, by the rule of `Discovery::resolve`.
    pub fn resolve(&self, group: &str, kind: &Text) -> Option<Arc<Feed>> {
        self.by_kind(&group.into(), kind).or_else(|| {
            let state = self.state.read();
            let named = state
                .by_kind
                .iter()
                .filter(|((of, served), _)| *of == group && is_lower_case_of(kind, served));
            named.min_by_key(|((_, served), _)| served).map(|(_, feed)| feed.clone())
        })
    }

    pub fn all(&self) -> Vec<Arc<Feed>> {
        self.state.read().by_kind.values().cloned().collect()
    }

    /// Asks for a feed of each resource that discovery finds.
    pub fn want_everything(&self) {
        self.everything.store(true, Ordering::Relaxed);
    }

    pub fn wants_everything(&self) -> bool {
        self.everything.load(Ordering::Relaxed)
    }

    pub fn listen(&self, listener: impl Fn(&Batch) + Send + Sync + 'static) {
        let listener: Listener = Arc::new(listener);
        let mut state = self.state.write();
        state.by_kind.values().for_each(|feed| feed.listen(listener.clone()));
        state.listeners.push(listener);
    }

    pub fn marks(&self) -> Marks {
        self.all().iter().map(|feed| (feed.resource.name(), feed.mark())).collect()
    }

    fn add(&self, feed: Feed) -> Arc<Feed> {
        let (feed, mut state) = (Arc::new(feed), self.state.write());
        state.listeners.iter().for_each(|listener| feed.listen(listener.clone()));
        state.by_kind.insert(id(&feed.resource), feed.clone());
        feed
    }
}
