//! The threads that run actors and watches.
//!
//! The member Lease is renewed only while all of them respond, so a replica with a stuck thread loses its
//! keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use actix::ArbiterHandle;

use crate::cache::Pacer;
use crate::failpoints::Failpoint;

const MAX_ARBITERS: usize = 8;

/// Threads for actors, handed out in turn. They are few, as plans run elsewhere and each message between two
/// of them costs a wake-up.
pub(crate) struct Arbiters {
    all: Vec<ArbiterHandle>,
    turn: AtomicUsize,
    /// The thread of all watches.
    pub watches: ArbiterHandle,
}

impl Arbiters {
    pub fn start(pacer: Arc<Pacer>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count =
            if Failpoint::ManyArbiters.is_on() { MAX_ARBITERS } else { (cores / 2).clamp(1, MAX_ARBITERS) };
        let watches = actix::Arbiter::with_tokio_rt(|| {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            builder.enable_all().on_thread_park(move || std::thread::sleep(pacer.pause(Instant::now())));
            builder.build().expect("a runtime fails to start only without file descriptors")
        });
        let all = (0..count).map(|_| actix::Arbiter::new().handle()).collect();
        Self { all, turn: AtomicUsize::new(0), watches: watches.handle() }
    }

    pub fn next(&self) -> &ArbiterHandle {
        &self.all[self.turn.fetch_add(1, Ordering::Relaxed) % self.all.len()]
    }

    /// Whether every arbiter still runs tasks. It never returns if one is stuck.
    pub async fn are_responsive(&self) -> bool {
        for arbiter in self.all.iter().chain([&self.watches]) {
            let (reply, response) = tokio::sync::oneshot::channel::<()>();
            arbiter.spawn_fn(move || reply.send(()).unwrap_or_default());
            if response.await.is_err() {
                return false;
            }
        }
        true
    }
}
