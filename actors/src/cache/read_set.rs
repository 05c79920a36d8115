//! The caches that one controller reads.
//!
//! A key waits only for the caches in its controller's read set, at the freshness barrier and after its own
//! writes. So once the replica is ready, a broken watch stops the controllers that read it, and no others.

use std::sync::Arc;

use super::{Informer, Informers};
use crate::object::Resource;

/// The informers that one controller has declared.
#[derive(Clone)]
pub(crate) struct ReadSet {
    /// The informers of the whole process.
    pub informers: Arc<Informers>,
    declared: Vec<Arc<Informer>>,
    /// The declared resources that the controller can work without.
    optional: Vec<Resource>,
    /// Those of them that it does not wait for even if they are served, and cannot be listed.
    dispensable: Vec<Resource>,
    /// Whether the controller also reads the metadata of every kind.
    has_all_kinds: bool,
}

impl ReadSet {
    pub fn new(informers: Arc<Informers>) -> Self {
        Self {
            informers,
            declared: Vec::new(),
            optional: Vec::new(),
            dispensable: Vec::new(),
            has_all_kinds: false,
        }
    }

    pub fn add(&mut self, informer: &Arc<Informer>) {
        if !self.is_declared(informer) {
            self.declared.push(informer.clone());
        }
    }

    pub fn add_all_kinds(&mut self) {
        self.informers.want_all_kinds();
        self.has_all_kinds = true;
    }

    pub fn make_optional(&mut self, resource: Resource) {
        self.optional.push(resource);
    }

    pub fn make_dispensable(&mut self, resource: Resource) {
        self.dispensable.push(resource.clone());
        self.make_optional(resource);
    }

    pub fn has_all_kinds(&self) -> bool {
        self.has_all_kinds
    }

    /// The informers of the kinds that the controller named.
    pub fn declared(&self) -> &[Arc<Informer>] {
        &self.declared
    }

    /// The informers that must be current if their resources are served.
    pub fn awaited(&self) -> impl Iterator<Item = &Arc<Informer>> {
        self.declared.iter().filter(|informer| !self.dispensable.contains(&informer.resource))
    }

    /// The informers that the controller cannot work without.
    pub fn essential(&self) -> impl Iterator<Item = &Arc<Informer>> {
        self.declared.iter().filter(|informer| !self.optional.contains(&informer.resource))
    }

    /// An essential resource that the API server does not serve, if there is one.
    pub fn unserved(&self) -> Option<&Resource> {
        self.essential()
            .find(|informer| informer.is_unserved_with_objects())
            .map(|informer| &informer.resource)
    }

    /// The informer of `resource`, if the controller reads it.
    pub fn get(&self, resource: &Resource) -> Option<Arc<Informer>> {
        self.informers.get(resource).filter(|informer| self.has_all_kinds || self.is_declared(informer))
    }

    fn is_declared(&self, informer: &Arc<Informer>) -> bool {
        self.declared.iter().any(|declared| Arc::ptr_eq(declared, informer))
    }
}
