//! Runs plans off the arbiters, so that one which never returns holds up only its own key.
//!
//! Waking a thread costs more than most plans. So one thread works off all plans that an arbiter has queued, and
//! another is called only when that one is stuck.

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
/// A plan that takes more CPU than this earns its key a rest, of so many times that.
const HEAVY: Duration = Duration::from_millis(1);
const REST_FACTOR: u32 = 30;
const LONGEST_REST: Duration = Duration::from_millis(300);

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

/// Also tells until when the key should not plan again, if the plan was heavy.
///
/// A key with thousands of dependents reads them all for each that changes. Resting folds those changes into few passes.
pub(super) fn with_rest<T>(plan: impl FnOnce() -> T) -> (T, Option<Instant>) {
    let before = cpu_time();
    let planned = plan();
    let cost = cpu_time().saturating_sub(before);
    (planned, (cost > HEAVY).then(|| Instant::now() + LONGEST_REST.min(cost * REST_FACTOR)))
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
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

    #[test]
    fn only_work_earns_a_rest_and_it_is_bounded() {
        let work = |cost| {
            let until = cpu_time() + cost;
            with_rest(|| while cpu_time() < until {}).1
        };
        assert_eq!(with_rest(|| std::thread::sleep(HEAVY * 5)).1, None);
        let began = Instant::now();
        assert!(work(HEAVY * 3) >= Some(began + HEAVY * REST_FACTOR));
        assert!(work(HEAVY * 50).unwrap() <= Instant::now() + LONGEST_REST);
    }
}
