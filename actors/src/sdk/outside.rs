//! Runs a user's future for as long as the replica holds its key.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tracing::Span;

use crate::run::Tenure;
use crate::{Error, Failure, RequestError};

/// Users' futures and the tasks that they spawn stay off the arbiters, where one that blocked would stop the
/// whole replica.
static THREADS: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().thread_name("shoal-outside").max_blocking_threads(4096).enable_all().build()
});

/// The right to act for one object, to show to systems outside the cluster.
#[derive(Clone)]
pub struct Fence {
    pub(super) epoch: u64,
    /// `None` in a trial.
    pub(super) tenure: Option<Arc<Tenure>>,
}

impl Fence {
    pub(super) fn of(tenure: &Arc<Tenure>) -> Self {
        Self { epoch: tenure.grant().map_or(0, |grant| grant.epoch().get()), tenure: Some(tenure.clone()) }
    }

    /// The fencing token: each replica that takes the object over gets a higher one. It is 0 in a rehearsal.
    ///
    /// A request that is already on its way cannot be cancelled. A system that keeps the highest token that it
    /// has seen *for each object*, and refuses lower ones, is safe from those too.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Whether this replica may still act for the object. Only code that is not cancelled with the pass, such
    /// as a spawned task, needs to ask.
    pub fn is_held(&self) -> bool {
        self.tenure.as_ref().is_none_or(|tenure| tenure.may_send(true))
    }

    /// Whether the pass is only [rehearsed](super::Uses::rehearsable), so that it must leave no mark.
    pub fn is_rehearsal(&self) -> bool {
        self.tenure.as_ref().is_some_and(|tenure| tenure.grant().is_none())
    }
}

impl std::fmt::Debug for Fence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fence").field("epoch", &self.epoch).finish_non_exhaustive()
    }
}

pub(super) fn not_owner(action: &str) -> RequestError {
    RequestError::new(Failure::NotOwner, action.into(), "this replica no longer holds the key".into())
}

/// Runs `work` until it ends, `tenure` does, or `longest` has passed.
///
/// Each poll gets a thread of its own, so work that blocks harms no other, and work that waits costs no thread.
/// Each passes the gate first, so a process that wakes from a freeze does not go on for even one step.
pub(super) async fn supervise<T: Send + 'static>(
    tenure: &Arc<Tenure>,
    longest: Duration,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Error> {
    let threads = THREADS.as_ref().map_err(|error| Error::new(format!("cannot start threads: {error}")))?;
    let (alarm, deadline) = (Arc::new(Alarm::default()), Instant::now() + longest);
    let mut work = Parked { future: Some(Box::pin(work)), threads };
    loop {
        let (held, waker, span) = (tenure.clone(), alarm.clone().into(), Span::current());
        let step = threads.spawn_blocking(move || {
            let mut context = Context::from_waker(&waker);
            let future = work.future.as_mut().filter(|_| held.may_send(false));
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
            () = tenure.closed() => return Err(not_owner("go on").into()),
            () = sleep_until(deadline) => return Err(Error::new(format!("no result within {longest:?}"))),
            () = alarm.0.notified() => {}
        }
    }
}

#[derive(Default)]
struct Alarm(Notify);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Dropping a future runs its author's code too.
struct Parked<T: 'static> {
    future: Option<Pin<Box<dyn Future<Output = T> + Send>>>,
    threads: &'static Runtime,
}

impl<T> Drop for Parked<T> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take() {
            self.threads.spawn_blocking(move || drop(future));
        }
    }
}
