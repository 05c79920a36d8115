//! Bounds the connections that a process has to API servers.
//!
//! A server allows about 100 streams on each connection, so the watches of 1,000 CRDs need a dozen. Those are
//! always granted. But on an overloaded server every one of them would look for a replacement at the same time, so
//! connections that are only on trial must wait for room.

use std::sync::LazyLock;

use tokio::sync::watch;

/// It leaves room for one that is still closing, within a limit of 16.
const MAX_OPEN: usize = 15;

/// The budget of this process.
pub(super) static BUDGET: LazyLock<Budget> = LazyLock::new(Budget::default);

#[derive(Clone, Default)]
pub(super) struct Budget(watch::Sender<Counts>);

#[derive(Default)]
struct Counts {
    open: usize,
    /// Those among them that requests need.
    needed: usize,
}

/// Counts one connection, until it is dropped.
pub(super) struct ConnectionPermit {
    budget: Budget,
    is_needed: bool,
}

impl Budget {
    /// For a connection that a request waits for.
    pub fn needed(&self) -> ConnectionPermit {
        self.0.send_modify(|counts| (counts.open, counts.needed) = (counts.open + 1, counts.needed + 1));
        ConnectionPermit { budget: self.clone(), is_needed: true }
    }

    /// For one that may replace another. There is always room for one such at a time.
    pub async fn on_trial(&self) -> ConnectionPermit {
        let take = |counts: &mut Counts| {
            let has_room = counts.open < MAX_OPEN.max(counts.needed + 1);
            counts.open += usize::from(has_room);
            has_room
        };
        let mut changes = self.0.subscribe();
        while !self.0.send_if_modified(take) {
            // The sender is `self`, so the channel cannot close.
            changes.changed().await.ok();
        }
        ConnectionPermit { budget: self.clone(), is_needed: false }
    }
}

impl ConnectionPermit {
    pub fn set_needed(&mut self, is_needed: bool) {
        let was_needed = std::mem::replace(&mut self.is_needed, is_needed);
        self.budget.0.send_modify(|counts| {
            counts.needed = counts.needed + usize::from(is_needed) - usize::from(was_needed)
        });
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.set_needed(false);
        self.budget.0.send_modify(|counts| counts.open -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn trials_get_what_is_left_and_at_least_one_connection() {
        for (needed, trials) in [(0, 15), (4, 11), (14, 1), (30, 1)] {
            let budget = Budget::default();
            let _needed = Vec::from_iter((0..needed).map(|_| budget.needed()));
            let fill = || Vec::from_iter((0..100).filter_map(|_| budget.on_trial().now_or_never())).len();
            assert_eq!([fill(), fill()], [trials; 2], "beside {needed}");
        }
    }
}
