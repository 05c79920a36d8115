//! Runs plans off the actors' threads, so that one which never returns holds up only its own key.
//!
//! Waking a thread costs more than most plans. So one thread runs all the plans that an arbiter has queued,
//! and another is started only when that one is stuck.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::oneshot;
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::timeout;

/// How long a plan may hold up those behind it.
const STALL: Duration = Duration::from_millis(10);
/// After a plan that takes more CPU time than this, its key waits `COOLDOWN_FACTOR` times as long.
const HEAVY: Duration = Duration::from_millis(1);
const COOLDOWN_FACTOR: u32 = 30;
const MAX_COOLDOWN: Duration = Duration::from_millis(300);

#[derive(Default)]
struct PlanRunner {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    /// When a thread was last started or took a plan. Unset once it has ended.
    last_progress: Option<Instant>,
}

thread_local! {
    static RUNNER: Arc<Mutex<PlanRunner>> = Arc::default();
}

/// `None` if `plan` panics.
pub(super) async fn run<T: Send + 'static>(plan: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (runner, (reply, mut response)) = (RUNNER.with(Arc::clone), oneshot::channel());
    runner.lock().waiting.push_back(Box::new(move || {
        let _ = catch_unwind(AssertUnwindSafe(|| reply.send(plan())));
    }));
    // The other reconciles that are ready join the batch.
    yield_now().await;
    while ensure_thread(&runner) {
        if let Ok(response) = timeout(STALL, &mut response).await {
            return response.ok();
        }
    }
    response.await.ok()
}

/// Runs `plan`, and if it was heavy, also tells until when its key should not plan again.
///
/// A key with thousands of dependents reads them all whenever one changes. The cooldown folds those changes
/// into few reconciles.
pub(super) fn with_cooldown<T>(plan: impl FnOnce() -> T) -> (T, Option<Instant>) {
    let before = cpu_time();
    let planned = plan();
    let cost = cpu_time().saturating_sub(before);
    (planned, (cost > HEAVY).then(|| Instant::now() + MAX_COOLDOWN.min(cost * COOLDOWN_FACTOR)))
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Starts a thread if none is making progress, and tells whether any plan still waits.
fn ensure_thread(runner: &Arc<Mutex<PlanRunner>>) -> bool {
    let mut state = runner.lock();
    if state.waiting.is_empty() {
        return false;
    }
    if state.last_progress.is_none_or(|at| at.elapsed() >= STALL) {
        state.last_progress = Some(Instant::now());
        drop(state);
        let runner = runner.clone();
        let next = move || {
            let mut state = runner.lock();
            state.last_progress = (!state.waiting.is_empty()).then(Instant::now);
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
    async fn a_plan_that_hangs_or_panics_holds_up_no_other() {
        let (release, released) = std::sync::mpsc::channel();
        let hangs = run(move || released.recv().unwrap());
        let outcomes =
            tokio::join!(hangs, run(|| panic!("on purpose")), run(move || release.send(7).is_ok()));
        assert_eq!(outcomes, (Some(7), None::<()>, Some(true)));
    }

    #[test]
    fn only_cpu_time_causes_a_cooldown_and_it_is_bounded() {
        let work = |cost| {
            let until = cpu_time() + cost;
            with_cooldown(|| while cpu_time() < until {}).1
        };
        assert_eq!(with_cooldown(|| std::thread::sleep(HEAVY * 5)).1, None);
        let began = Instant::now();
        assert!(work(HEAVY * 3) >= Some(began + HEAVY * COOLDOWN_FACTOR));
        assert!(work(HEAVY * 50).unwrap() <= Instant::now() + MAX_COOLDOWN);
    }
}
