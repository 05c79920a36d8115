//! Limits how many informers of one replica list at the same time.
//!
//! Over HTTP/2 nothing else paces them. Replicas that start together would send a thousand lists at once, which
//! would all time out and be sent again.
//!
//! Watches take no permits. A watch is not polled while its informer lists, so it would keep one that the list needs.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

const FOR_VIEWS: usize = 8;
const FOR_DISCOVERED: usize = 4;
/// A request that takes longer stops counting, so that a few which hang cannot stop the others.
const LONGEST_TURN: Duration = Duration::from_secs(5);

/// The caches that controllers wait for never queue behind those of discovered resources.
pub(crate) struct ListLimit {
    views: Semaphore,
    discovered: Semaphore,
}

/// The right to one list. The default is one that counts against no limit.
#[derive(Default)]
pub(crate) struct ListPermit<'a>(Option<SemaphorePermit<'a>>);

impl ListLimit {
    pub fn new() -> Self {
        Self { views: Semaphore::new(FOR_VIEWS), discovered: Semaphore::new(FOR_DISCOVERED) }
    }

    pub async fn acquire(&self, is_discovered: bool) -> ListPermit<'_> {
        ListPermit(if is_discovered { &self.discovered } else { &self.views }.acquire().await.ok())
    }
}

impl ListPermit<'_> {
    pub async fn run<T>(self, request: impl Future<Output = T>) -> T {
        let mut request = pin!(request);
        if let Ok(result) = timeout(LONGEST_TURN, &mut request).await {
            return result;
        }
        drop(self.0);
        request.await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn discovered_resources_leave_room_for_views() {
        let limit = ListLimit::new();
        let fill = |is_discovered| {
            Vec::from_iter((0..100).filter_map(|_| limit.acquire(is_discovered).now_or_never()))
        };
        let (discovered, views) = (fill(true), fill(false));
        assert_eq!((discovered.len(), views.len()), (FOR_DISCOVERED, FOR_VIEWS));
    }
}
