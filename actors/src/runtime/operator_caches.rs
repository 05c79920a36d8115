//! The caches of an operator's controllers in a [`Simulation`](super::Simulation).
//!
//! They are apart from those of the built-in controllers, which have other views of the same kinds.

use std::sync::Arc;

use crate::cache::{CacheScope, Informers, LoadState};
use crate::object::{Namespace, Resource};

/// What an operator's controllers cache, and what of that has yet to be read.
#[derive(Default)]
pub struct OperatorCaches(pub(super) Arc<Informers>);

impl OperatorCaches {
    /// The version in which they read a kind, and how much of it; `None` if they do not read it.
    pub fn of_kind(&self, group: &str, kind: &str) -> Option<(Resource, CacheScope)> {
        self.0
            .by_kind(&group.into(), &kind.into())
            .map(|informer| (informer.resource.clone(), informer.scope()))
    }

    /// Asks for all that they would cache of `namespace`, and of the cluster scope.
    pub fn request_around(&self, namespace: &Namespace) {
        for informer in self.0.all() {
            let wanted =
                if informer.resource.is_namespaced() { namespace.clone() } else { Namespace::default() };
            if wanted.is_empty() || informer.scope().includes(&wanted) {
                informer.loads.get().map(|loads| loads.request(&wanted));
            }
        }
    }

    /// Each resource and namespace that has been asked for, and not read. The empty namespace is all that the scope has.
    pub fn requested(&self) -> Vec<(Resource, Namespace, CacheScope)> {
        let mut requested = Vec::new();
        for informer in self.0.all() {
            let namespaces = informer.loads.get().map(|loads| loads.wanted()).unwrap_or_default();
            requested
                .extend(namespaces.into_iter().map(|it| (informer.resource.clone(), it, informer.scope())));
        }
        requested
    }

    /// Answers one of those requests.
    pub fn note_read(&self, resource: &Resource, namespace: Namespace, could_be_read: bool) {
        let state = if could_be_read { LoadState::Loaded } else { LoadState::Unreadable };
        self.0
            .get(resource)
            .inspect(|informer| _ = informer.loads.get().map(|loads| loads.set(namespace, state)));
    }
}
