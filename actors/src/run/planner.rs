//! Runs plans off the arbiters, so that one which never returns holds up only its own key.
//!
//! Waking a thread costs more than most plans. So one thread works off all plans that an arbiter has queued, and
//! another is called only when that one is stuck.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::timeout;

/// How long a plan may hold up those behind it.
const STALL: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Desk {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    /// When a thread was last called or took a plan. Unset once it has left.
    attended: Option<Instant>,
}

thread_local! {
    static DESK: Arc<Mutex<Desk>> = Arc::default();
}

/// `None` if `plan` panics.
pub(super) async fn run<T: Send + 'static>(plan: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (desk, (reply, mut answer)) = (DESK.with(Arc::clone), oneshot::channel());
    desk.lock().waiting.push_back(Box::new(move || {
        let _ = catch_unwind(AssertUnwindSafe(|| reply.send(plan())));
    }));
    // The other passes that are ready join the batch.
    yield_now().await;
    while attend(&desk) {
        if let Ok(answer) = timeout(STALL, &mut answer).await {
            return answer.ok();
        }
    }
    answer.await.ok()
}

/// Calls a thread if need be, and tells whether any plan still waits for one.
fn attend(desk: &Arc<Mutex<Desk>>) -> bool {
    let mut state = desk.lock();
    if state.waiting.is_empty() {
        return false;
    }
    if state.attended.is_none_or(|at| at.elapsed() >= STALL) {
        state.attended = Some(Instant::now());
        drop(state);
        let desk = desk.clone();
        let next = move || {
            let mut state = desk.lock();
            state.attended = (!state.waiting.is_empty()).then(Instant::now);
            state.waiting.pop_front()
        };
        spawn_blocking(move || std::iter::from_fn(next).for_each(|plan| plan()));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn plans_pass_one_that_hangs_or_panics() {
        let (release, released) = std::sync::mpsc::channel();
        let hangs = run(move || released.recv().unwrap());
        let outcomes =
            tokio::join!(hangs, run(|| panic!("on purpose")), run(move || release.send(7).is_ok()));
        assert_eq!(outcomes, (Some(7), None::<()>, Some(true)));
    }
}
