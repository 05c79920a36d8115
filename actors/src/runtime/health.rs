//! Keeps track of whether the caches follow the cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::RuntimeHandle;
use crate::cache::Informer;

const TICK: Duration = Duration::from_millis(250);
/// A longer tick means that the process was frozen.
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// A cache that is this far behind does not follow the cluster.
const BEHIND: Duration = Duration::from_secs(4);

/// Runs each informer's observed time while it follows the cluster.
pub(super) async fn advance_observed_time(informers: Vec<Arc<Informer>>, handle: RuntimeHandle) {
    let mut last = Instant::now();
    loop {
        sleep(TICK).await;
        let now = Instant::now();
        let elapsed = (now - std::mem::replace(&mut last, now)).min(LONGEST_TICK);
        // Without etcd the watches stay open and silent, and only failing writes show that.
        if handle.membership().is_none_or(|membership| membership.status().renewing) {
            let follows =
                |informer: &&Arc<Informer>| informer.sync_state().watching && informer.lag() < BEHIND;
            informers.iter().filter(follows).for_each(|informer| informer.advance_observed_time(elapsed));
        }
    }
}
