//! Which trace a reconcile belongs to.
//!
//! A story begins when an object is made, changed or deleted, and takes in all that then happens to it and
//! to what it owns. Its trace ID is a hash of the object's UID and generation. Every replica sees the change
//! in its own cache, so all arrive at the same ID without a word to each other or a mark on the object.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use opentelemetry::{SpanId, TraceId};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::cache::{Feeds, RawChange};
use crate::{Meta, Namespace, Uid};

/// Long enough for a slow rollout. What happens later is another matter, and a trace must end.
const LENGTH: Duration = Duration::from_mins(30);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// Owners may form a cycle.
const DEEPEST: usize = 8;
/// Stands for the generation of an object that is gone.
const GONE: i64 = i64::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Story(u128);

impl Story {
    fn new(object: &Uid, generation: i64) -> Self {
        Self(xxh3_128_with_seed(object.as_bytes(), generation.cast_unsigned()))
    }

    pub fn trace(self) -> TraceId {
        self.0.into()
    }

    pub fn root(self) -> SpanId {
        ((self.0 >> 64) as u64 | 1).into()
    }
}

pub(super) struct Stories {
    feeds: Arc<Feeds>,
    /// For each object, the generation of its latest story, and when that began.
    begun: Mutex<LruCache<Uid, (i64, Instant)>>,
}

impl Stories {
    pub fn new(feeds: Arc<Feeds>) -> Self {
        Self { feeds, begun: Mutex::new(LruCache::sparse(REMEMBERED)) }
    }

    /// The story that `change` begins, with its object and what happened to that. Each is returned once.
    pub fn begin<'a>(&self, change: &'a RawChange) -> Option<(Story, &'a Meta, &'static str)> {
        let [old, new] = [&change.old, &change.new].map(|side| side.as_deref().map(|it| it.meta()));
        let (object, generation, verb) = match (old, new) {
            (None, Some(new)) => (new, new.generation, "created"),
            (Some(old), Some(new)) if old.generation != new.generation => (new, new.generation, "changed"),
            // The request to delete it began the story.
            (Some(old), None) if !old.is_terminating() => (old, GONE, "deleted"),
            _ => return None,
        };
        if self.of_owners(object).is_some() {
            return None;
        }
        let mut begun = self.begun.lock();
        // Several controllers report the change, each at its own pace.
        if begun.peek(&object.uid).is_some_and(|(known, _)| *known >= generation) {
            return None;
        }
        begun.put(object.uid.clone(), (generation, Instant::now()));
        Some((Story::new(&object.uid, generation), object, verb))
    }

    /// The running story of the object's highest owner that has one, or else its own.
    pub fn of(&self, object: &Meta) -> Option<Story> {
        self.of_owners(object).or_else(|| self.running(&object.uid))
    }

    fn of_owners(&self, object: &Meta) -> Option<Story> {
        let (mut next, mut found) = (object.controller().cloned(), None);
        for _ in 0..DEEPEST {
            let Some(owner) = next.take() else { break };
            found = self.running(&owner.uid).or(found);
            if let Some(feed) = self.feeds.resolve(owner.serving_group(), &owner.kind) {
                let scope =
                    if feed.resource.is_namespaced() { &object.namespace } else { &Namespace::default() };
                let store = feed.store.read();
                let cached = store.get(scope, &owner.name).map(|entry| entry.meta());
                next = cached.filter(|it| it.uid == owner.uid).and_then(|it| it.controller().cloned());
            }
        }
        found
    }

    fn running(&self, object: &Uid) -> Option<Story> {
        let (generation, began) = *self.begun.lock().get(object)?;
        (began.elapsed() < LENGTH).then(|| Story::new(object, generation))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::object::decode;
    use crate::{Everything, Resource};

    fn object(name: &str, generation: i64, owner: Option<&str>) -> Meta {
        let owners = Vec::from_iter(owner.map(
            |it| json!({"apiVersion": "a/v1", "kind": "Thing", "name": it, "uid": it, "controller": true}),
        ));
        let metadata =
            json!({"name": name, "uid": name, "generation": generation, "ownerReferences": owners});
        let things = Resource::new("a", "v1", "Thing", "things", false);
        decode::meta(&things, &json!({"metadata": metadata}).to_string()).unwrap()
    }

    fn begin(stories: &Stories, old: Option<&Meta>, new: Option<&Meta>) -> Option<Story> {
        let [old, new] = [old, new].map(|side| side.map(|meta| Arc::new(meta.clone()) as _));
        stories.begin(&RawChange { old, new }).map(|(story, ..)| story)
    }

    #[test]
    fn replicas_agree_on_the_story_of_a_rollout() {
        let (before, after) = (object("web", 1, None), object("web", 2, None));
        let (set, pod) = (object("set", 1, Some("web")), object("pod", 1, Some("set")));
        let replica = || Stories::new(Everything::from_iter([after.clone(), set.clone()]).0);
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
        let stories = Stories::new(Everything::from_iter([a.clone(), b.clone()]).0);
        let story = begin(&stories, None, Some(&a));
        assert!(story.is_some() && stories.of(&b) == story);
    }
}
