//! Reads this replica's soft state for a peer, and takes in that of a peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{self, BoxStream, StreamExt};
use tokio::time::sleep;

use crate::cache::{Informer, Observation};
use crate::runtime::{CountKeys, RunningController, RuntimeHandle, SharedMemory};

/// With these, a batch stays below 2 MiB.
const BATCH_OBSERVATIONS: usize = 2000;
const BATCH_MEMORY_BYTES: usize = 512 << 10;
/// The least time between two batches of news. What a replica shares in its last such interval is lost.
const BATCH_INTERVAL: Duration = Duration::from_millis(50);
/// A replica whose caches are further behind tells no observations.
const MAX_LAG: Duration = Duration::from_secs(4);

/// A part of one controller's soft state.
#[derive(Debug, Default)]
pub struct SoftStateBatch {
    /// The controller's name.
    pub controller: String,
    /// The table that the observations are from.
    pub table: String,
    /// How long the watches have shown some facts.
    pub observations: Vec<Observation>,
    /// What some reconciles have shared.
    pub memories: Vec<SharedMemory>,
    /// This batch is empty, and all that was known at the start came before it.
    pub is_synced: bool,
}

#[doc(hidden)]
impl RuntimeHandle {
    /// All that this replica knows now, and then what its own reconciles share.
    ///
    /// Observations come only once, because the peer's own watches keep them current.
    pub fn watch_soft_state(&self) -> BoxStream<'static, SoftStateBatch> {
        let (mut known, mut news) = (Vec::new(), Vec::new());
        for controller in self.started().iter().filter(|it| it.context.setup.soft_state.is_used) {
            let last_number = controller.context.setup.soft_state.memories.borrow().last_number();
            known.extend([controller.observations(), controller.known_memories(last_number)]);
            news.push(controller.new_memories(last_number));
        }
        let synced = SoftStateBatch { is_synced: true, ..SoftStateBatch::default() };
        stream::iter(known).flatten().chain(stream::iter([synced])).chain(stream::select_all(news)).boxed()
    }

    /// Takes in a batch from a peer. What is for a controller or a table that this replica lacks is ignored.
    pub async fn merge_soft_state(&self, batch: SoftStateBatch) {
        let Some(controller) = self.started().iter().find(|it| it.context.name == batch.controller) else {
            return;
        };
        let soft_state = &controller.context.setup.soft_state;
        if let Some((_, table)) = soft_state.tables.iter().find(|(name, _)| *name == batch.table) {
            // Mappings fill some tables. The actor answers only after it has mapped all earlier changes.
            let _ = controller.actor.send(CountKeys).await;
            batch.observations.iter().for_each(|told| table.merge(told));
        }
        soft_state.memories.send_if_modified(|memories| {
            let now = Instant::now();
            batch.memories.into_iter().for_each(|told| memories.merge(told, now));
            false
        });
    }

    /// Says that no peer has more to tell, so that the first reconciles need not wait.
    pub fn set_soft_state_synced(&self) {
        self.started().iter().for_each(|it| _ = it.context.setup.soft_state.is_synced.send_replace(true));
    }
}

impl RunningController {
    fn batch(&self) -> SoftStateBatch {
        SoftStateBatch { controller: self.context.name.into(), ..SoftStateBatch::default() }
    }

    fn observations(&self) -> BoxStream<'static, SoftStateBatch> {
        let mut batches = Vec::new();
        // A fact may rest on several caches, and only seem to hold because one of them lacks an object.
        let is_current =
            |informer: &Arc<Informer>| informer.sync_state().watching && informer.lag() < MAX_LAG;
        let is_reliable = self.context.setup.reads.essential().all(is_current);
        for (name, table) in self.context.setup.soft_state.tables.iter().filter(|_| is_reliable) {
            batches.extend(table.observations().chunks(BATCH_OBSERVATIONS).map(|chunk| SoftStateBatch {
                table: (*name).into(),
                observations: chunk.to_vec(),
                ..self.batch()
            }));
        }
        stream::iter(batches).boxed()
    }

    fn next_memories(&self, cursor: &mut u64, copies_until: u64) -> Option<SoftStateBatch> {
        let stored = self.context.setup.soft_state.memories.borrow();
        let memories = stored.page(cursor, copies_until, BATCH_MEMORY_BYTES, Instant::now());
        (!memories.is_empty()).then(|| SoftStateBatch { memories, ..self.batch() })
    }

    fn known_memories(&self, last_number: u64) -> BoxStream<'static, SoftStateBatch> {
        let (controller, mut cursor) = (self.clone(), 0);
        let next =
            move || (cursor < last_number).then(|| controller.next_memories(&mut cursor, last_number))?;
        stream::iter(std::iter::from_fn(next)).boxed()
    }

    fn new_memories(&self, after: u64) -> BoxStream<'static, SoftStateBatch> {
        let changes = self.context.setup.soft_state.memories.subscribe();
        let next = |(controller, mut changes, mut cursor): (Self, tokio::sync::watch::Receiver<_>, u64)| async move {
            sleep(BATCH_INTERVAL).await;
            loop {
                if let Some(batch) = controller.next_memories(&mut cursor, 0) {
                    return Some((batch, (controller, changes, cursor)));
                }
                changes.changed().await.ok()?;
            }
        };
        stream::unfold((self.clone(), changes, after), next).boxed()
    }
}
