//! What one controller passes between replicas: its observations, and what its reconciles have shared.
//!
//! A replica that has just started may get keys before its peers have answered. Its first reconciles wait a
//! moment for them, since they would otherwise start their waits anew and share that.

use std::sync::OnceLock;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::shared_memory::SharedMemories;
use crate::cache::FirstSeen;

/// How long the first reconciles wait for peers that do not answer.
const PEER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct SoftState {
    /// Whether the controller has any.
    pub is_used: bool,
    pub tables: Vec<(&'static str, FirstSeen)>,
    /// Receivers are told of this replica's own values only.
    pub memories: watch::Sender<SharedMemories>,
    /// Whether all peers have told what they know.
    pub is_synced: watch::Sender<bool>,
    peer_deadline: OnceLock<Instant>,
}

impl SoftState {
    pub async fn wait_for_peers(&self) {
        if self.is_used && !*self.is_synced.borrow() {
            let deadline = *self.peer_deadline.get_or_init(|| Instant::now() + PEER_TIMEOUT);
            let _ = timeout_at(deadline, self.is_synced.subscribe().wait_for(|synced| *synced)).await;
        }
    }

    /// Must be called about once a second.
    pub fn maintain(&self) {
        self.tables.iter().for_each(|(_, table)| table.maintain());
    }
}
