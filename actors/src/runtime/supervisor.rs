//! Notices when a task of the runtime panics, or its threads hang.
//!
//! A replica whose watch or controller actor had died would go on holding keys that it no longer serves. So such
//! a panic ends the replica, and its peers take over as after a crash. A hang stops the renewals of the member
//! Lease, and later fails the liveness probe.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

use super::{Arbiters, RuntimeError, RuntimeHandle};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// It is long, so that a replica which is only short of CPU is not restarted.
const HANG: Duration = Duration::from_secs(30);

/// What is known of the runtime's tasks.
#[derive(Clone, Default)]
pub(crate) struct Supervisor {
    /// The first task that panicked.
    panicked: watch::Sender<Option<String>>,
    responded_at: Arc<Mutex<Option<Instant>>>,
}

impl Supervisor {
    /// Runs a task whose panic must end the replica.
    pub fn watch<F: Future>(&self, name: &'static str, task: F) -> impl Future<Output = F::Output> + use<F> {
        let supervisor = self.clone();
        async move {
            match AssertUnwindSafe(task).catch_unwind().await {
                Ok(output) => output,
                Err(_) => {
                    supervisor.report(name.into());
                    std::future::pending().await
                }
            }
        }
    }

    fn report(&self, task: String) {
        self.panicked.send_modify(|first| _ = first.get_or_insert(task));
    }

    /// Completes when a task has panicked.
    pub async fn until_panic(&self) -> RuntimeError {
        let mut panicked = self.panicked.subscribe();
        // The sender is `self`, so the channel cannot close.
        let task = panicked.wait_for(Option::is_some).await.ok().and_then(|task| task.clone());
        RuntimeError::Thread(format!("{} panicked; this is a bug", task.unwrap_or_default()))
    }

    /// For how long the threads have not responded, if that is long enough to call it a hang.
    pub fn hung_for(&self) -> Option<Duration> {
        self.responded_at.lock().map(|at| at.elapsed()).filter(|silence| *silence >= HANG)
    }

    /// Tells the ring that the actors are alive, for as long as they are.
    pub async fn send_heartbeats(self, handle: RuntimeHandle, arbiters: Arc<Arbiters>) {
        loop {
            *self.responded_at.lock() = Some(Instant::now());
            if !arbiters.are_responsive().await {
                return self.report("an arbiter".into());
            }
            if let Some(stopped) = handle.started().iter().find(|running| !running.actor.connected()) {
                return self.report(format!("the actor of {}", stopped.context.name));
            }
            handle.membership().inspect(|membership| membership.heartbeat());
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }
}
