//! Keys for what is remembered of objects beyond their deletion.
//!
//! A name or a UID shares its allocation with the cached object. Kept after that is gone, it would split the free memory of
//! the thread that decodes, and the process would grow by several times the bytes that it keeps.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3Default;

/// Stands for a value, and keeps none of its allocations alive. It is not cryptographic, so no write that destroys may depend on it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Digest(u64);

impl Digest {
    pub fn of(value: &impl Hash) -> Self {
        let mut hasher = Xxh3Default::new();
        value.hash(&mut hasher);
        Self(hasher.digest())
    }
}
