//! The informers of one process, by kind, like client-go's `SharedInformerFactory`.
//!
//! There is one informer for each kind, whatever its version. When a kind moves to another version, the new
//! informer starts with the objects of the old one, so the move reports no deletion. Handlers of all kinds
//! are attached under the lock that adds an informer, so they miss none of its changes.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use shoal_shard::HandoverRevisions;

use super::discovery::is_lower_case_of;
use super::informer::ChangeHandler;
use super::{ChangeBatch, Informer};
use crate::object::{Kind, Resource, Text};

#[derive(Default)]
pub(crate) struct Informers {
    registry: RwLock<InformerMap>,
    wants_all_kinds: AtomicBool,
}

#[derive(Default)]
struct InformerMap {
    /// Versions of one kind share their objects and revisions, and so their informer.
    by_kind: HashMap<(Text, Text), Arc<Informer>>,
    /// The handlers of every informer, present and future.
    handlers: Vec<ChangeHandler>,
}

fn id(resource: &Resource) -> (Text, Text) {
    (resource.group().clone(), resource.kind().clone())
}

impl Informers {
    /// The informer that holds views of type `K`; `None` if its resource already has another view.
    pub fn of<K: Kind>(&self) -> Option<Arc<Informer>> {
        let informer = self.get(&K::resource()).unwrap_or_else(|| self.add(Informer::of::<K>()));
        (informer.view == Some(TypeId::of::<K>())).then_some(informer)
    }

    /// Adds a metadata-only informer. It takes over from the informer of that kind, if there is one.
    pub fn add_discovered(&self, resource: Resource) -> Arc<Informer> {
        let Some(earlier) = self.get(&resource) else { return self.add(Informer::discovered(resource)) };
        let informer = self.add(earlier.successor(resource));
        earlier.retire();
        informer
    }

    pub fn remove(&self, resource: &Resource) {
        let removed = self.registry.write().by_kind.remove(&id(resource));
        removed.inspect(|informer| informer.retire());
    }

    pub fn get(&self, resource: &Resource) -> Option<Arc<Informer>> {
        self.by_kind(resource.group(), resource.kind())
    }

    pub fn by_kind(&self, group: &Text, kind: &Text) -> Option<Arc<Informer>> {
        self.registry.read().by_kind.get(&(group.clone(), kind.clone())).cloned()
    }

    /// The informer of a kind as a reference may spell it, by the rule of `Discovery::resolve`.
    pub fn resolve(&self, group: &str, kind: &Text) -> Option<Arc<Informer>> {
        self.by_kind(&group.into(), kind).or_else(|| {
            let registry = self.registry.read();
            let named = registry
                .by_kind
                .iter()
                .filter(|((of, served), _)| *of == group && is_lower_case_of(kind, served));
            named.min_by_key(|((_, served), _)| served).map(|(_, informer)| informer.clone())
        })
    }

    pub fn all(&self) -> Vec<Arc<Informer>> {
        self.registry.read().by_kind.values().cloned().collect()
    }

    /// Asks for an informer of each resource that discovery finds.
    pub fn want_all_kinds(&self) {
        self.wants_all_kinds.store(true, Ordering::Relaxed);
    }

    pub fn wants_all_kinds(&self) -> bool {
        self.wants_all_kinds.load(Ordering::Relaxed)
    }

    pub fn add_handler(&self, handler: impl Fn(&ChangeBatch) + Send + Sync + 'static) {
        let handler: ChangeHandler = Arc::new(handler);
        let mut registry = self.registry.write();
        registry.by_kind.values().for_each(|informer| informer.add_handler(handler.clone()));
        registry.handlers.push(handler);
    }

    pub fn handover_revisions(&self) -> HandoverRevisions {
        self.all().iter().map(|informer| (informer.resource.name(), informer.handover_revision())).collect()
    }

    fn add(&self, informer: Informer) -> Arc<Informer> {
        let (informer, mut registry) = (Arc::new(informer), self.registry.write());
        registry.handlers.iter().for_each(|handler| informer.add_handler(handler.clone()));
        registry.by_kind.insert(id(&informer.resource), informer.clone());
        informer
    }
}
