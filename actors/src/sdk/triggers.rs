//! Filters on the changes that trigger a reconcile.

use std::sync::Arc;

use super::Typed;
use super::cache_reader::{CachedJson, LazyTyped};
use super::ownership::ANNOTATIONS;
use crate::cache::UntypedChange;
use crate::object::{Meta, Resource};
use crate::runtime::{Setup, typed_change};

type Filter = Arc<dyn Fn(&UntypedChange) -> bool + Send + Sync>;

/// The filters of one reconciler. A change of a kind that has some must pass one of them.
#[derive(Default)]
pub(super) struct TriggerFilters(Vec<(Resource, Filter)>);

impl TriggerFilters {
    /// Lets an update of a `T` through if `matters` says so of its old version and its new.
    pub fn add<T: Typed>(
        &mut self,
        matters: impl Fn(&CachedJson<T>, &CachedJson<T>) -> bool + Send + Sync + 'static,
    ) {
        let passes = move |change: &UntypedChange| {
            let change = typed_change::<LazyTyped<T>>(change);
            change
                .old
                .zip(change.new)
                .is_none_or(|(old, new)| concerns_runtime(&old.meta, &new.meta) || matters(old, new))
        };
        self.0.push((Resource::of::<T>(), Arc::new(passes)));
    }

    /// Puts them in front of the mappings that have been declared.
    pub fn install(self, setup: &mut Setup) {
        for mapping in &mut setup.mappings {
            let applies = |(resource, _): &&(Resource, Filter)| {
                mapping.informer.as_ref().is_some_and(|it| it.resource == *resource)
            };
            let filters = Vec::from_iter(self.0.iter().filter(applies).map(|(_, filter)| filter.clone()));
            if !filters.is_empty() {
                let map = std::mem::replace(&mut mapping.map, Box::new(|_, _| {}));
                mapping.map = Box::new(move |change, keys| {
                    if filters.iter().any(|passes| passes(change)) {
                        map(change, keys);
                    }
                });
            }
        }
    }
}

/// Finalizers, adoption and [`Child::current`](super::Child::current) wait for these changes, so no filter may hide them.
fn concerns_runtime(old: &Meta, new: &Meta) -> bool {
    (old.deleted, &old.finalizers, &old.owners) != (new.deleted, &new.finalizers, &new.owners)
        || ANNOTATIONS.iter().any(|name| old.annotations.get(name) != new.annotations.get(name))
}
