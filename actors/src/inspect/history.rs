//! Reads this replica's history for a user or a peer, and takes in that of a peer.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use jiff::Timestamp;
use tokio::time::sleep;

use crate::cache::MetadataCache;
use crate::history::HistoryEntry;
use crate::object::Key;
use crate::runtime::RuntimeHandle;

/// With this, a batch stays below 2 MiB.
const BATCH_ENTRIES: usize = 400;
/// The least time between two batches of news. What a replica that is killed wrote in its last such interval is lost.
const BATCH_INTERVAL: Duration = Duration::from_millis(50);
/// By when the peers have been told of a write, unless something is wrong.
const SPREAD_TIME: Duration = Duration::from_millis(400);

#[doc(hidden)]
impl RuntimeHandle {
    /// What happened to an object and its children, the oldest first.
    pub async fn history(&self, key: &Key) -> Vec<Arc<HistoryEntry>> {
        let cache = MetadataCache(self.informers.clone());
        // A watch can show a deletion before the peer that made it has said so.
        let asked = Timestamp::now();
        sleep(SPREAD_TIME).await;
        let mut entries = self.history.about(key, &cache);
        entries.retain(|entry| entry.author.is_some() || entry.time <= asked);
        entries
    }

    /// The known writes of this replica, or `with_copies` all known entries, and then its new writes.
    ///
    /// It ends if its reader falls too far behind.
    pub fn watch_history(&self, with_copies: bool) -> BoxStream<'static, Vec<Arc<HistoryEntry>>> {
        let news = self.history.subscribe();
        let mut known = self.history.entries();
        known.retain(|it| {
            with_copies || it.author.as_ref().is_some_and(|it| it.replica == self.identity.as_str())
        });
        let known = Vec::from_iter(known.chunks(BATCH_ENTRIES).map(<[_]>::to_vec));
        let news = stream::unfold(news, async |mut news| {
            if news.len() < BATCH_ENTRIES {
                sleep(BATCH_INTERVAL).await;
            }
            let mut batch = vec![news.recv().await.ok()?];
            while batch.len() < BATCH_ENTRIES && !news.is_empty() {
                batch.push(news.try_recv().ok()?);
            }
            Some((batch, news))
        });
        stream::iter(known).chain(news).boxed()
    }

    /// Takes in an entry from a peer.
    pub fn merge_history(&self, entry: HistoryEntry) {
        self.history.merge(entry);
    }

    /// Gives the peers the time to hear of this replica's last writes, before its process ends.
    pub async fn flush_history(&self) {
        let is_own = |it: &&Arc<HistoryEntry>| {
            it.author.as_ref().is_some_and(|it| it.replica == self.identity.as_str())
        };
        if let Some(last) = self.history.entries().iter().rfind(is_own) {
            let age = Timestamp::now().duration_since(last.time).unsigned_abs();
            sleep((BATCH_INTERVAL * 3).saturating_sub(age)).await;
        }
    }
}
