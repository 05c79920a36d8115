//! Runs a user's `act`, `cleanup` or kube-runtime `reconcile` for as long as the replica holds its key.
//!
//! The write gate is checked before each poll, so a process that wakes from a freeze takes no further step
//! for a key that has moved.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tracing::Span;

use crate::api::{Failure, RequestError};
use crate::client::HeldPartition;
use crate::runtime::Error;

/// Users' futures and the tasks that they spawn stay off the arbiters, where one that blocked would stop the
/// whole replica.
static THREADS: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().thread_name("shoal-outside").max_blocking_threads(4096).enable_all().build()
});

pub(super) fn not_owner(action: &str) -> RequestError {
    RequestError::new(Failure::NotOwner, action.into(), "this replica no longer holds the key".into())
}

/// Runs `work` until it ends, the partition is lost, or `longest` has passed.
///
/// Each poll gets a thread of its own, so work that blocks harms no other, and work that waits costs no
/// thread.
pub(super) async fn supervise<T: Send + 'static>(
    held: &Arc<HeldPartition>,
    longest: Duration,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Error> {
    let threads = THREADS.as_ref().map_err(|error| Error::new(format!("cannot start threads: {error}")))?;
    let (wakeups, deadline) = (Arc::new(NotifyWaker::default()), Instant::now() + longest);
    let mut work = UserFuture { future: Some(Box::pin(work)), threads };
    loop {
        let (partition, waker, span) = (held.clone(), wakeups.clone().into(), Span::current());
        let step = threads.spawn_blocking(move || {
            let mut context = Context::from_waker(&waker);
            let future = work.future.as_mut().filter(|_| partition.may_send(false));
            let step = future.map(|future| span.in_scope(|| future.as_mut().poll(&mut context)));
            work.future.take_if(|_| !matches!(step, Some(Poll::Pending)));
            (work, step)
        });
        work = match step.await? {
            (_, None) => return Err(not_owner("go on").into()),
            (_, Some(Poll::Ready(output))) => return Ok(output),
            (work, Some(Poll::Pending)) => work,
        };
        tokio::select! {
            biased;
            () = held.closed() => return Err(not_owner("go on").into()),
            () = sleep_until(deadline) => return Err(Error::new(format!("no result within {longest:?}"))),
            () = wakeups.0.notified() => {}
        }
    }
}

#[derive(Default)]
struct NotifyWaker(Notify);

impl Wake for NotifyWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// A user's future between two polls. It is dropped on a blocking thread too, as that runs the user's code.
struct UserFuture<T: 'static> {
    future: Option<Pin<Box<dyn Future<Output = T> + Send>>>,
    threads: &'static Runtime,
}

impl<T> Drop for UserFuture<T> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            self.threads.spawn_blocking(move || drop(future));
        }
    }
}
