//! The objects that one cache saw deleted.
//!
//! Once a CRD is gone, no request can show that one of its objects was deleted. The garbage collector then
//! relies on this log. It is cleared when etcd is restored, as the objects may be back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::UntypedChange;
use crate::object::{Key, Uid};

/// How long a deletion is kept although nothing refers to it, as a slow watch may yet show a dependent.
const RETENTION: Duration = Duration::from_mins(2);

#[derive(Default)]
pub(crate) struct DeletionLog {
    enabled: AtomicBool,
    seen: Mutex<HashMap<Uid, (Key, Instant)>>,
}

impl DeletionLog {
    /// Starts to note deletions. Whoever calls this must [expire](Self::expire) them.
    pub fn enable(&self) {
        self.enabled.store(true, Ordering::Relaxed);
    }

    pub(super) fn note(&self, changes: &[UntypedChange], now: Instant) {
        if !self.enabled.load(Ordering::Relaxed) {
            return;
        }
        let mut deletions = self.seen.lock();
        for UntypedChange { old, new } in changes {
            match (old, new) {
                (Some(old), None) => _ = deletions.insert(old.meta().uid.clone(), (old.meta().key(), now)),
                // An aggregated API's storage can be restored on its own.
                (None, Some(new)) => _ = deletions.remove(&new.meta().uid),
                _ => {}
            }
        }
    }

    pub fn get(&self, uid: &Uid) -> Option<Key> {
        self.seen.lock().get(uid).map(|(key, _)| key.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.seen.lock().is_empty()
    }

    pub(super) fn clear(&self) {
        self.seen.lock().clear();
    }

    /// Forgets the old deletions that are not `needed`, which may read a cache.
    pub fn expire(&self, now: Instant, needed: impl Fn(&Uid) -> bool) {
        let is_old = |(_, (_, seen)): &(&Uid, &(Key, Instant))| now - *seen > RETENTION;
        let mut old = Vec::from_iter(self.seen.lock().iter().filter(is_old).map(|(uid, _)| uid.clone()));
        old.retain(|uid| !needed(uid));
        let mut deletions = self.seen.lock();
        old.iter().for_each(|uid| _ = deletions.remove(uid));
        deletions.shrink_to_fit();
    }
}
