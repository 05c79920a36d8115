//! Decides which trace a reconcile belongs to.
//!
//! A trace begins when an object is created, changed or deleted, and includes all that then happens to it and
//! to what it owns. Its ID is a hash of the object's UID and generation. Every replica sees the change in its
//! own cache, so all arrive at the same ID without talking to each other or annotating the object.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use opentelemetry::{SpanId, TraceId};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::cache::{Informers, UntypedChange};
use crate::digest::Digest;
use crate::object::{Meta, Namespace, Uid};

/// Long enough for a slow rollout. Later reconciles get traces of their own.
const MAX_TRACE_AGE: Duration = Duration::from_mins(30);
const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// Owners may form a cycle.
const MAX_OWNER_DEPTH: usize = 8;
/// Stands for the generation of an object that is gone.
const GONE: i64 = i64::MAX;

/// The IDs of a trace and of its root span, derived from the change that began it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TraceRoot(u128);

impl TraceRoot {
    fn new(object: &Uid, generation: i64) -> Self {
        Self(xxh3_128_with_seed(object.as_bytes(), generation.cast_unsigned()))
    }

    pub fn trace(self) -> TraceId {
        self.0.into()
    }

    pub fn span(self) -> SpanId {
        ((self.0 >> 64) as u64 | 1).into()
    }
}

/// The traces that are running, by the object whose change began each.
pub(super) struct TraceRoots {
    informers: Arc<Informers>,
    /// For each object, the generation that began its latest trace, and when that was.
    started: Mutex<LruCache<Digest, (i64, Instant)>>,
}

impl TraceRoots {
    pub fn new(informers: Arc<Informers>) -> Self {
        Self { informers, started: Mutex::new(LruCache::sparse(CACHE_SIZE)) }
    }

    /// The trace that `change` begins, with the object and what happened to it. Each is returned once.
    pub fn begin<'a>(&self, change: &'a UntypedChange) -> Option<(TraceRoot, &'a Meta, &'static str)> {
        let [old, new] = [&change.old, &change.new].map(|side| side.as_deref().map(|it| it.meta()));
        let (object, generation, verb) = match (old, new) {
            (None, Some(new)) => (new, new.generation, "created"),
            (Some(old), Some(new)) if old.generation != new.generation => (new, new.generation, "changed"),
            // For a terminating object, the request to delete it already began the trace.
            (Some(old), None) if !old.is_terminating() => (old, GONE, "deleted"),
            _ => return None,
        };
        if self.of_owners(object).is_some() {
            return None;
        }
        let (id, mut started) = (Digest::of(&object.uid), self.started.lock());
        // Several controllers report the change, each at its own pace.
        if started.peek(&id).is_some_and(|(known, _)| *known >= generation) {
            return None;
        }
        started.put(id, (generation, Instant::now()));
        Some((TraceRoot::new(&object.uid, generation), object, verb))
    }

    /// The running trace of the object's highest owner that has one, or else its own.
    pub fn of(&self, object: &Meta) -> Option<TraceRoot> {
        self.of_owners(object).or_else(|| self.running(&object.uid))
    }

    fn of_owners(&self, object: &Meta) -> Option<TraceRoot> {
        let (mut next, mut found) = (object.controller().cloned(), None);
        for _ in 0..MAX_OWNER_DEPTH {
            let Some(owner) = next.take() else { break };
            found = self.running(&owner.uid).or(found);
            if let Some(informer) = self.informers.resolve(owner.serving_group(), &owner.kind) {
                let scope =
                    if informer.resource.is_namespaced() { &object.namespace } else { &Namespace::default() };
                let store = informer.store.read();
                let cached = store.get(scope, &owner.name).map(|entry| entry.meta());
                next = cached.filter(|it| it.uid == owner.uid).and_then(|it| it.controller().cloned());
            }
        }
        found
    }

    fn running(&self, object: &Uid) -> Option<TraceRoot> {
        let (generation, began) = *self.started.lock().get(&Digest::of(object))?;
        (began.elapsed() < MAX_TRACE_AGE).then(|| TraceRoot::new(object, generation))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cache::MetadataCache;
    use crate::object::Resource;
    use crate::object::decode;

    fn object(name: &str, generation: i64, owner: Option<&str>) -> Meta {
        let owners = Vec::from_iter(owner.map(
            |it| json!({"apiVersion": "a/v1", "kind": "Thing", "name": it, "uid": it, "controller": true}),
        ));
        let metadata =
            json!({"name": name, "uid": name, "generation": generation, "ownerReferences": owners});
        let things = Resource::new("a", "v1", "Thing", "things", false);
        decode::meta(&things, &json!({"metadata": metadata}).to_string()).unwrap()
    }

    fn begin(roots: &TraceRoots, old: Option<&Meta>, new: Option<&Meta>) -> Option<TraceRoot> {
        let [old, new] = [old, new].map(|side| side.map(|meta| Arc::new(meta.clone()) as _));
        roots.begin(&UntypedChange { old, new }).map(|(root, ..)| root)
    }

    #[test]
    fn replicas_agree_on_the_trace_of_a_rollout() {
        let (before, after) = (object("web", 1, None), object("web", 2, None));
        let (set, pod) = (object("set", 1, Some("web")), object("pod", 1, Some("set")));
        let replica = || TraceRoots::new(MetadataCache::from_iter([after.clone(), set.clone()]).0);
        let (first, second) = (replica(), replica());
        assert_eq!(first.of(&pod), None);

        let created = begin(&first, None, Some(&before));
        let rollout = begin(&first, Some(&before), Some(&after));
        assert!(created.is_some() && rollout.is_some() && created != rollout);
        assert_eq!(begin(&second, Some(&before), Some(&after)), rollout);
        // Nothing begins with a status, a child, or a slower controller's report.
        assert_eq!(begin(&first, Some(&after), Some(&after)), None);
        assert_eq!(begin(&first, None, Some(&set)), None);
        assert_eq!(begin(&first, None, Some(&before)), None);
        assert_eq!([first.of(&pod), second.of(&set), second.of(&after)], [rollout; 3]);

        let deletion = begin(&first, Some(&after), None);
        assert!(deletion.is_some() && deletion != rollout && first.of(&pod) == deletion);
    }

    #[test]
    fn a_cycle_of_owners_ends() {
        let (a, b) = (object("a", 1, Some("b")), object("b", 1, Some("a")));
        let roots = TraceRoots::new(MetadataCache::from_iter([a.clone(), b.clone()]).0);
        let root = begin(&roots, None, Some(&a));
        assert!(root.is_some() && roots.of(&b) == root);
    }
}
