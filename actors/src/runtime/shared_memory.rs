//! What reconciles have shared with their keys' later owners: those of this replica, and copies from its peers.
//!
//! A copy may be missing or outdated, since it travels over gRPC and nothing waits for it. The controller that
//! reads one must therefore check it against the objects. The store is bounded in size and in age. Time is an
//! argument.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::object::Key;

/// A larger value is not shared.
const MAX_VALUE_BYTES: usize = 64 << 10;
/// Above this, for one controller, the oldest values are dropped.
const MAX_TOTAL_BYTES: usize = 32 << 20;
/// Nothing else removes the value of a key whose object is gone.
const MAX_AGE: Duration = Duration::from_hours(1);
/// Roughly what a value costs beyond its text.
const OVERHEAD_BYTES: usize = 256;

/// What one reconcile shared.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedMemory {
    /// Its key.
    pub key: Key,
    /// The value, as JSON.
    pub json: Arc<str>,
    /// How long ago it was shared.
    pub age: Duration,
}

struct Entry {
    key: Key,
    json: Arc<str>,
    shared_at: Instant,
    is_own: bool,
}

impl Entry {
    fn bytes(&self) -> usize {
        self.json.len() + self.key.namespace.len() + self.key.name.len() + OVERHEAD_BYTES
    }

    fn at(&self, now: Instant) -> Option<SharedMemory> {
        let age = now - self.shared_at;
        (age < MAX_AGE).then(|| SharedMemory { key: self.key.clone(), json: self.json.clone(), age })
    }
}

/// The latest value of each of one controller's keys, numbered in the order of their arrival.
#[derive(Default)]
pub(crate) struct SharedMemories {
    entries: BTreeMap<u64, Entry>,
    numbers: HashMap<Key, u64>,
    last_number: u64,
    bytes: usize,
}

impl SharedMemories {
    pub fn get(&self, key: &Key, now: Instant) -> Option<SharedMemory> {
        self.entries.get(self.numbers.get(key)?)?.at(now)
    }

    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    /// Stores what a reconcile of this replica has shared.
    pub fn put(&mut self, key: Key, json: Arc<str>, now: Instant) {
        self.insert(Entry { key, json, shared_at: now, is_own: true }, now);
    }

    /// Stores a peer's copy, unless a later value is known.
    pub fn merge(&mut self, told: SharedMemory, now: Instant) {
        let is_news =
            self.get(&told.key, now).is_none_or(|known| told.age < known.age && told.json != known.json);
        if let Some(shared_at) = now.checked_sub(told.age).filter(|_| is_news) {
            self.insert(Entry { key: told.key, json: told.json, shared_at, is_own: false }, now);
        }
    }

    /// About `bytes` of the values after number `cursor`, which is advanced. Copies from peers are included only up
    /// to number `copies_until`: each replica sends its own news to all.
    pub fn page(&self, cursor: &mut u64, copies_until: u64, bytes: usize, now: Instant) -> Vec<SharedMemory> {
        let (mut page, mut size) = (Vec::new(), 0);
        for (&number, entry) in self.entries.range((Excluded(*cursor), Unbounded)) {
            if size >= bytes {
                return page;
            }
            *cursor = number;
            if let Some(memory) = entry.at(now).filter(|_| entry.is_own || number <= copies_until) {
                size += entry.bytes();
                page.push(memory);
            }
        }
        *cursor = self.last_number;
        page
    }

    fn insert(&mut self, entry: Entry, now: Instant) {
        self.remove(&entry.key);
        if entry.json.len() <= MAX_VALUE_BYTES {
            self.last_number += 1;
            self.bytes += entry.bytes();
            self.numbers.insert(entry.key.clone(), self.last_number);
            self.entries.insert(self.last_number, entry);
        }
        while let Some((_, oldest)) = self.entries.first_key_value()
            && (self.bytes > MAX_TOTAL_BYTES || now - oldest.shared_at >= MAX_AGE)
        {
            self.remove(&oldest.key.clone());
        }
    }

    fn remove(&mut self, key: &Key) {
        let removed = self.numbers.remove(key).and_then(|number| self.entries.remove(&number));
        self.bytes -= removed.map_or(0, |entry| entry.bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn key(name: impl ToString) -> Key {
        Key::synthetic("Test", &name.to_string())
    }

    #[test]
    fn the_latest_value_wins_until_it_is_too_old() {
        let (mut memories, start) = (SharedMemories::default(), Instant::now());
        memories.put(key("a"), "own".into(), start);
        let now = start + SECOND * 10;
        for (json, seconds, expected) in [("older", 11, "own"), ("newer", 9, "newer")] {
            memories.merge(SharedMemory { key: key("a"), json: json.into(), age: SECOND * seconds }, now);
            assert_eq!(&*memories.get(&key("a"), now).unwrap().json, expected);
        }
        memories.merge(SharedMemory { key: key("b"), json: "1".into(), age: Duration::MAX }, now);
        assert_eq!([memories.get(&key("a"), now + MAX_AGE), memories.get(&key("b"), now)], [None, None]);
    }

    #[test]
    fn a_peer_gets_everything_once_and_then_only_this_replicas_own_values() {
        let (mut memories, now, mut cursor) = (SharedMemories::default(), Instant::now(), 0);
        let copy = |name| SharedMemory { key: key(name), json: "1".into(), age: Duration::ZERO };
        memories.merge(copy("early"), now);
        let copies_until = memories.last_number();
        memories.merge(copy("late"), now);
        memories.put(key("own"), "1".into(), now);
        let pages = [(); 3].map(|()| memories.page(&mut cursor, copies_until, 1, now));
        assert_eq!(pages, [vec![copy("early")], vec![copy("own")], vec![]]);
    }

    #[test]
    fn the_size_is_bounded() {
        let (mut memories, now) = (SharedMemories::default(), Instant::now());
        let largest: Arc<str> = "x".repeat(MAX_VALUE_BYTES).into();
        (0..1000).for_each(|name| memories.put(key(name), largest.clone(), now));
        memories.put(key(999), format!("{largest}x").into(), now);
        assert_eq!([0, 998, 999].map(|name| memories.get(&key(name), now).is_some()), [false, true, false]);
        assert!(memories.bytes <= MAX_TOTAL_BYTES);
    }
}
