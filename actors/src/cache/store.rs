//! The objects of one resource, with their indexes.
//!
//! An object that is deleted and created again under the same name is reported as two changes. So no handler
//! can mistake the new object for an update of the old one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::object::{AnyObject, IndexTerm, Name, Namespace, Terms};

/// A cached object of any kind.
pub(crate) type CachedObject = Arc<dyn AnyObject>;

/// One object's change, with its kind erased. Both sides, when present, have the same UID. Without `new`, the
/// object was deleted: a cache never reports one that it has only lost sight of.
pub(crate) struct UntypedChange {
    pub old: Option<CachedObject>,
    pub new: Option<CachedObject>,
}

/// An object's position in [`Store::slots`], by which the indexes refer to it.
type Slot = u32;

#[derive(Clone, Default)]
pub(crate) struct Store {
    slots: Vec<Option<CachedObject>>,
    free: Vec<Slot>,
    names: BTreeMap<Namespace, BTreeMap<Name, Slot>>,
    postings: BTreeSet<(IndexTerm, Slot)>,
}

impl Store {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn get(&self, namespace: &Namespace, name: &Name) -> Option<&CachedObject> {
        self.at(*self.names.get(namespace)?.get(name)?)
    }

    pub fn all(&self) -> impl Iterator<Item = &CachedObject> {
        self.slots.iter().flatten()
    }

    pub fn in_namespace(&self, namespace: &Namespace) -> impl Iterator<Item = &CachedObject> {
        self.names.get(namespace).into_iter().flat_map(BTreeMap::values).filter_map(|slot| self.at(*slot))
    }

    pub fn count(&self, namespace: &Namespace) -> usize {
        self.names.get(namespace).map_or(0, BTreeMap::len)
    }

    pub fn by_name(&self, name: &Name) -> impl Iterator<Item = &CachedObject> {
        self.names.values().filter_map(|names| self.at(*names.get(name)?))
    }

    pub fn find(&self, term: IndexTerm) -> impl Iterator<Item = &CachedObject> {
        self.postings.range((term, 0)..=(term, Slot::MAX)).filter_map(|(_, slot)| self.at(*slot))
    }

    /// The term with the fewest objects, found in time proportional to that number.
    pub fn most_selective(&self, terms: &[IndexTerm]) -> Option<IndexTerm> {
        if let [] | [_] = terms {
            return terms.first().copied();
        }
        let mut cursors: Vec<_> = terms.iter().map(|term| self.find(*term)).collect();
        loop {
            if let Some(at) = cursors.iter_mut().position(|cursor| cursor.next().is_none()) {
                return Some(terms[at]);
            }
        }
    }

    /// Adds or replaces an object. A new object under an old name is a removal and an addition.
    pub fn put(&mut self, new: CachedObject, changes: &mut Vec<UntypedChange>) {
        let meta = new.meta();
        if self.get(&meta.namespace, &meta.name).is_some_and(|old| old.meta().uid != meta.uid) {
            self.remove(&meta.namespace, &meta.name, changes);
        }
        let names = self.names.entry(meta.namespace.clone()).or_default();
        let slot = *names.entry(meta.name.clone()).or_insert_with(|| {
            self.free.pop().unwrap_or_else(|| {
                self.slots.push(None);
                (self.slots.len() - 1) as Slot
            })
        });
        let old = self.slots[slot as usize].replace(new.clone());
        if !old.as_deref().is_some_and(|old| Terms::are_same(old, &*new)) {
            let (mut before, mut after) =
                (old.as_deref().map(Terms::of).unwrap_or_default(), Terms::of(&*new));
            // A pod that is bound gains one term, and keeps a dozen.
            after.all.sort_unstable();
            before.all.retain(|term| after.all.binary_search(term).is_err());
            self.unindex(&before, slot);
            let chosen = self.most_selective(&after.any);
            self.postings.extend(after.all.into_iter().chain(chosen).map(|term| (term, slot)));
        }
        changes.push(UntypedChange { old, new: Some(new) });
    }

    pub fn remove(&mut self, namespace: &Namespace, name: &Name, changes: &mut Vec<UntypedChange>) {
        let Some(names) = self.names.get_mut(namespace) else { return };
        let Some(slot) = names.remove(name) else { return };
        if names.is_empty() {
            self.names.remove(namespace);
        }
        self.free.push(slot);
        if let Some(old) = self.slots[slot as usize].take() {
            self.unindex(&Terms::of(&*old), slot);
            changes.push(UntypedChange { old: Some(old), new: None });
        }
    }

    fn at(&self, slot: Slot) -> Option<&CachedObject> {
        self.slots.get(slot as usize)?.as_ref()
    }

    fn unindex(&mut self, terms: &Terms, slot: Slot) {
        for term in terms.all.iter().chain(&terms.any) {
            self.postings.remove(&(*term, slot));
        }
    }
}
