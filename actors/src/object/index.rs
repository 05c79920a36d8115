//! The terms under which a store indexes its objects.
//!
//! A term is the hash of an owner's UID, a label, a selector's requirement, or a value that a kind chooses.
//! With them no reconcile has to scan a cache.

use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{AnyObject, Namespace, Selector, Uid};

/// Names a way to look objects up by a value of type `T`.
///
/// [`Kind::index`](crate::Kind::index) fills it and [`Cache::find`](crate::Cache::find) reads it.
pub struct Index<T: ?Sized> {
    name: &'static str,
    value: PhantomData<fn(&T)>,
}

impl<T: Hash + ?Sized> Index<T> {
    /// An index whose `name` no other index of the kind has.
    pub const fn new(name: &'static str) -> Self {
        Self { name, value: PhantomData }
    }

    pub(crate) fn term(&self, value: &T) -> IndexTerm {
        IndexTerm::of(&("custom", self.name, value))
    }
}

/// 96 bits of a hash with a secret seed. That is short enough to store for each label of each pod, and long
/// enough that two terms never collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct IndexTerm([u32; 3]);

impl IndexTerm {
    fn of(value: &impl Hash) -> Self {
        static SEED: LazyLock<u64> = LazyLock::new(rand::random);
        let mut bytes = TermHasher(Vec::with_capacity(128));
        value.hash(&mut bytes);
        let hash = xxh3_128_with_seed(&bytes.0, *SEED);
        Self([hash as u32, (hash >> 32) as u32, (hash >> 64) as u32])
    }

    pub fn owner(uid: &Uid) -> Self {
        Self::of(&("owner", uid))
    }

    pub fn label(namespace: &Namespace, pair: (&str, &str)) -> Self {
        Self::of(&("label", namespace, pair))
    }

    /// Indexes an object whose selector requires `pair`, or requires no pair at all.
    pub fn selector(namespace: &Namespace, pair: Option<(&str, &str)>) -> Self {
        Self::of(&("selector", namespace, pair))
    }
}

/// Gathers the bytes that a value hashes, as `Hasher` itself yields only 64 bits.
struct TermHasher(Vec<u8>);

impl std::hash::Hasher for TermHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.0)
    }
}

/// The terms of one object.
#[derive(Default, PartialEq)]
pub struct Terms {
    pub(crate) all: Vec<IndexTerm>,
    /// Any one of these finds the object, so the store uses only the one with the fewest objects.
    pub(crate) any: Vec<IndexTerm>,
}

impl Terms {
    /// Indexes the object under `value` in `index`.
    pub fn add<T: Hash + ?Sized>(&mut self, index: &Index<T>, value: &T) {
        self.all.push(index.term(value));
    }

    pub(crate) fn of(object: &dyn AnyObject) -> Self {
        let (meta, mut terms) = (object.meta(), Self::of_view(object));
        terms.all.extend(meta.owners.iter().map(|owner| IndexTerm::owner(&owner.uid)));
        if object.has_view() {
            terms.all.extend(meta.labels.iter().map(|pair| IndexTerm::label(&meta.namespace, pair)));
        }
        terms
    }

    /// Whether two versions of an object have the same terms. Most changes leave the labels and owners alone, and
    /// those are interned, so they are compared without being hashed.
    pub(crate) fn are_same(old: &dyn AnyObject, new: &dyn AnyObject) -> bool {
        let [before, after] = [old, new].map(|it| (&it.meta().labels, &it.meta().owners));
        before == after && Self::of_view(old) == Self::of_view(new)
    }

    fn of_view(object: &dyn AnyObject) -> Self {
        let mut terms = Self::default();
        object.index(&mut terms);
        terms
    }

    pub(crate) fn add_selector(&mut self, namespace: &Namespace, selector: &Selector) {
        self.any.extend(selector.required().map(|pair| IndexTerm::selector(namespace, Some(pair))));
        if self.any.is_empty() {
            self.any.push(IndexTerm::selector(namespace, None));
        }
    }
}
