//! What the ring's controllers wrote and why, and what others deleted, for `shoal history`.
//!
//! Every replica keeps the entries of all, so none depends on who owns a key. Memory is bounded, and the oldest entries
//! go first. Destructive writes have their own share of it, so that a burst of creations cannot push them out.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use opentelemetry::TraceId;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::cache::{ChangeBatch, Informers, MetadataCache, UntypedChange};
use crate::object::{Key, Meta, Text, Uid};

/// For destructive entries, and again for the others.
const MAX_BYTES: usize = 4 << 20;
/// A reason may quote a user's text, of any length.
const MAX_REASON_CHARS: usize = 600;
/// An object can name any number of owners.
const MAX_OWNERS: usize = 4;
/// How many of this replica's entries may wait for a slow peer.
const FEED_LENGTH: usize = 4096;
/// A CronJob's pods are two levels below it, and an operator's objects add one or two.
const MAX_LEVELS: usize = 6;

/// A write of a controller, or a deletion by someone else.
#[derive(Clone, Debug, PartialEq)]
pub struct HistoryEntry {
    /// Tells it from others of the same time.
    pub id: u64,
    /// When its response came, or when a watch showed it.
    pub time: Timestamp,
    /// `create`, `update`, `patch` or `delete`.
    pub verb: Text,
    /// The object.
    pub object: Key,
    /// The object's UID, if this is known to have begun its deletion. Watches show the same deletion.
    pub deleted: Option<Uid>,
    /// Empty for the object itself.
    pub subresource: Text,
    /// The object's owners.
    pub owners: Box<[Key]>,
    /// Why, or what is known of someone else's deletion. It holds nothing of an object's content.
    pub reason: Text,
    /// Whether it removes something, or lets something be removed.
    pub is_destructive: bool,
    /// `None` if someone else did it.
    pub author: Option<Author>,
}

/// The reconcile that made a write.
#[derive(Clone, Debug, PartialEq)]
pub struct Author {
    /// Its controller.
    pub controller: Text,
    /// Its replica.
    pub replica: Text,
    /// Its key.
    pub key: Key,
    /// Its trace.
    pub trace_id: TraceId,
}

type Position = (Timestamp, u64);

/// The entries that one replica knows.
pub(crate) struct History {
    logs: Mutex<Logs>,
    own: broadcast::Sender<Arc<HistoryEntry>>,
}

#[derive(Default)]
struct Logs {
    destructive: Log,
    others: Log,
    /// The entry of each object's deletion. Every replica's watch shows it, and the deleter tells of it too.
    deletions: HashMap<Uid, Position>,
}

#[derive(Default)]
struct Log {
    entries: BTreeMap<Position, Arc<HistoryEntry>>,
    bytes: usize,
}

impl HistoryEntry {
    /// An entry of now, whose author is yet to be filled in.
    pub(crate) fn new(verb: &str, object: &Meta, reason: Text, informers: &Informers) -> Self {
        let owners = object.owners.iter().take(MAX_OWNERS).filter_map(|owner| {
            let resource = &informers.resolve(owner.serving_group(), &owner.kind)?.resource;
            Some(Key::new(resource, &object.namespace, &owner.name))
        });
        Self {
            id: rand::random(),
            time: Timestamp::now(),
            verb: verb.into(),
            object: object.key(),
            deleted: None,
            subresource: Text::default(),
            owners: owners.collect(),
            reason,
            is_destructive: verb == "delete",
            author: None,
        }
    }

    fn position(&self) -> Position {
        (self.time, self.id)
    }

    /// An upper bound, as names and reasons are mostly shared.
    fn bytes(&self) -> usize {
        /// Its places in the maps, and the headers of its allocations.
        const OVERHEAD: usize = 160;
        let keys = self.owners.iter().chain([&self.object]).chain(self.author.as_ref().map(|it| &it.key));
        let text = keys.map(|key| key.name.len()).sum::<usize>()
            + self.deleted.as_ref().map_or(0, |uid| uid.len())
            + self.reason.len();
        size_of::<Self>() + size_of_val(&*self.owners) + text + OVERHEAD
    }
}

/// Cuts a reason to the length that an entry may have.
pub(crate) fn reason(text: &str) -> Text {
    text.char_indices()
        .nth(MAX_REASON_CHARS)
        .map_or(text.into(), |(at, _)| format!("{}…", &text[..at]).into())
}

impl Default for History {
    fn default() -> Self {
        Self { logs: Mutex::default(), own: broadcast::Sender::new(FEED_LENGTH) }
    }
}

impl History {
    /// Notes each deletion that the caches show from now on.
    pub fn watch_deletions(self: &Arc<Self>, informers: &Arc<Informers>) {
        let (history, weak) = (self.clone(), Arc::downgrade(informers));
        informers.add_handler(move |batch: &ChangeBatch| {
            for UntypedChange { old, new } in batch.iter() {
                let Some(old) = old.as_ref().filter(|old| !old.meta().is_terminating()) else { continue };
                if new.as_ref().is_none_or(|new| new.meta().is_terminating())
                    && let Some(informers) = weak.upgrade()
                {
                    let last = new.as_ref().unwrap_or(old);
                    let grace = last.meta().grace_seconds.filter(|it| *it > 0);
                    let mut known = vec!["no controller of this ring is known to have deleted it".to_owned()];
                    // A watch shows an object that leaves its selector as deleted.
                    let scope = informers.get(&last.meta().resource).map(|it| it.scope()).unwrap_or_default();
                    if new.is_none() && !scope.labels.is_empty() {
                        known.push(format!("it may only have lost the labels {}", scope.label_selector()));
                    }
                    known.extend(last.disruption());
                    known.extend(grace.map(|seconds| format!("it was given {seconds}s to stop")));
                    let entry =
                        HistoryEntry::new("delete", last.meta(), reason(&known.join("; ")), &informers);
                    history.merge(HistoryEntry { deleted: Some(last.meta().uid.clone()), ..entry });
                }
            }
        });
    }

    /// Adds a write of this replica, and passes it on to the peers.
    pub fn record(&self, entry: HistoryEntry) {
        let entry = Arc::new(entry);
        self.logs.lock().insert(entry.clone());
        // It fails only if no peer listens.
        let _ = self.own.send(entry);
    }

    /// Adds an entry that a peer has told, or that a watch has shown, unless it is known.
    pub fn merge(&self, entry: HistoryEntry) {
        self.logs.lock().insert(Arc::new(entry));
    }

    /// This replica's writes from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Arc<HistoryEntry>> {
        self.own.subscribe()
    }

    /// Every entry, the oldest first.
    pub fn entries(&self) -> Vec<Arc<HistoryEntry>> {
        let mut entries = {
            let logs = self.logs.lock();
            Vec::from_iter(logs.destructive.entries.values().chain(logs.others.entries.values()).cloned())
        };
        entries.sort_by_key(|entry| entry.position());
        entries
    }

    /// The entries about `key` and all below it, and those that its own reconciles made.
    pub fn about(&self, key: &Key, cache: &MetadataCache) -> Vec<Arc<HistoryEntry>> {
        let mut entries = self.entries();
        let mut by_owner = HashMap::<&Key, Vec<&Key>>::new();
        for entry in &entries {
            entry.owners.iter().for_each(|owner| by_owner.entry(owner).or_default().push(&entry.object));
        }
        let (mut family, mut level) = (HashSet::from([key.clone()]), vec![key.clone()]);
        for _ in 0..MAX_LEVELS {
            // An object in between may be too old to have an entry of its own.
            let cached =
                level.iter().filter_map(|key| cache.at(key)).flat_map(|owner| cache.dependents(&owner));
            let recorded =
                level.iter().filter_map(|key| by_owner.get(key)).flatten().map(|key| (*key).clone());
            let children = cached.map(|child| child.key()).chain(recorded);
            level = children.filter(|child| family.insert(child.clone())).collect();
        }
        let is_namespace = key.group.is_empty() && key.kind == "Namespace";
        entries.retain(|entry| {
            family.contains(&entry.object)
                || entry.author.as_ref().is_some_and(|author| author.key == *key)
                || is_namespace && entry.object.namespace == *key.name
        });
        entries
    }
}

impl Logs {
    fn insert(&mut self, entry: Arc<HistoryEntry>) {
        if let Some(uid) = &entry.deleted {
            let known = self.deletions.get(uid).and_then(|at| self.destructive.entries.get(at));
            match known.map(|known| (known.position(), known.author.is_some())) {
                Some(_) if entry.author.is_none() => return,
                Some((seen, false)) => self.destructive.remove(seen),
                _ => {}
            }
            self.deletions.insert(uid.clone(), entry.position());
        }
        let log = if entry.is_destructive { &mut self.destructive } else { &mut self.others };
        log.remove(entry.position());
        log.bytes += entry.bytes();
        log.entries.insert(entry.position(), entry);
        while log.bytes > MAX_BYTES
            && let Some((position, oldest)) = log.entries.pop_first()
        {
            log.bytes -= oldest.bytes();
            if let Some(uid) =
                oldest.deleted.as_ref().filter(|uid| self.deletions.get(uid) == Some(&position))
            {
                self.deletions.remove(uid);
            }
        }
    }
}

impl Log {
    fn remove(&mut self, position: Position) {
        self.bytes -= self.entries.remove(&position).map_or(0, |entry| entry.bytes());
    }
}
