//! Keeps an informer's store in step with the API server, by list and watch.
//!
//! Unlike kube's `watcher`, this loop exposes revisions, so a caller can wait until the cache shows a given
//! write. The watch of a quiet resource may never report such a revision, so the loop lists again when a
//! waiter needs that. A list that overtakes the watch must not be undone by the watch's older events, so those
//! are skipped. No failure empties the store: the loop removes an object only for a `DELETED` event or a
//! complete list without it.
//!
//! ```text
//!              ┌──► Unserved ────┐
//!              ├──► BackingOff ──┤
//!  start ──► Listing ◄───────────┘
//!             │   ▲
//!             ▼   │ the watch expired, or it cannot satisfy a waiter
//!            Watching
//! ```

mod backoff;
mod list;
mod metadata_check;
mod pacer;
mod relist;
mod sample;
mod served_version;
mod stream;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use shoal_shard::Revision;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use self::backoff::WatchBackoff;
pub(crate) use self::pacer::Pacer;

use super::{CachedObject, Informer};
use crate::api::{ApiServer, Failure, ListPermit, RequestError};
use crate::backoff::Backoff;
use crate::object::decode::{DecodeError, Encoded, parse_revision};

/// A watch younger than this is resumed after a list that shows nothing new. Opening them all anew would add to
/// the overload that makes a write gate close again and again.
const MAX_RESUMABLE_AGE: Duration = Duration::from_secs(30);
/// The longest that a relist is put off because the last list was slow.
const MAX_RELIST_DELAY: Duration = Duration::from_secs(5);
/// How often to ask for a resource that is not served. A CRD usually appears within seconds and an upgrade
/// much later, so the retries slow down.
const UNSERVED_RETRY: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
const VERSION_CHANGE_DELAY: Duration = Duration::from_millis(100);

/// What all watches of a replica share. They run on one thread, which the pacer lets rest.
#[derive(Clone)]
pub(crate) struct Watches {
    /// A connection that nothing else uses, as it rests with the thread.
    pub api: ApiServer,
    pub pacer: Arc<Pacer>,
}

impl Watches {
    /// Lists and watches the informer's resource until this future is dropped.
    pub async fn run(self, informer: Arc<Informer>) {
        // The sender is the informer, so the channel cannot close.
        let _ = informer.sync_requests.subscribe().wait_for(|sync_requests| !sync_requests.is_idle).await;
        let reflector = Reflector { informer, api: self.api, pacer: self.pacer, skip_to: Mutex::default() };
        tokio::join!(reflector.run(), reflector.sample_revisions());
    }
}

/// What the loop is doing.
enum ReflectorState<'a> {
    /// Makes the store equal to a consistent list, or confirms by a metadata check that it is.
    Listing {
        /// A watch that still works, but could not satisfy a waiter. It is not read during the list.
        paused: Option<RunningWatch<'a>>,
    },
    /// The API server does not serve the resource. The store keeps its objects, which may all still exist.
    Unserved,
    /// The list failed for another reason, and is tried again after `delay`.
    BackingOff { delay: Duration },
    /// Applies watch events, and reconnects from the last resource version whenever the stream ends.
    Watching {
        watch: RunningWatch<'a>,
        /// Waiters cannot cause a relist before this time.
        earliest_relist: Instant,
    },
}

/// A watch with its reconnections. It ends when it cannot resume: its resource version has expired, its
/// resource is no longer served, or an event could not be parsed.
struct RunningWatch<'a> {
    opened: Instant,
    run: BoxFuture<'a, ()>,
}

/// The lists that have failed since the last that succeeded.
#[derive(Default)]
struct ListFailures {
    backoff: WatchBackoff,
    /// How many found the resource not served.
    unserved: u32,
}

/// Mirrors one resource into its informer, as the client-go type of that name does.
struct Reflector {
    informer: Arc<Informer>,
    api: ApiServer,
    pacer: Arc<Pacer>,
    /// Set when a list has overtaken the watch. Events up to this revision would take the store back in time.
    skip_to: Mutex<Option<Revision>>,
}

/// Where a watch resumes. It stays text, as an aggregated API may use more than numbers.
struct ResourceVersion(String);

impl Reflector {
    async fn run(&self) -> Infallible {
        let (mut state, mut failures) = (ReflectorState::Listing { paused: None }, ListFailures::default());
        loop {
            state = self.step(state, &mut failures).await;
        }
    }

    /// Does the work of one state, and returns the next.
    async fn step<'a>(
        &'a self,
        state: ReflectorState<'a>,
        failures: &mut ListFailures,
    ) -> ReflectorState<'a> {
        match state {
            ReflectorState::Listing { paused } => self.relist(paused, failures).await,
            ReflectorState::Unserved => {
                failures.unserved = failures.unserved.saturating_add(1);
                sleep(UNSERVED_RETRY.jittered(failures.unserved / 8 + 1)).await;
                ReflectorState::Listing { paused: None }
            }
            ReflectorState::BackingOff { delay } => {
                sleep(delay).await;
                ReflectorState::Listing { paused: None }
            }
            ReflectorState::Watching { mut watch, earliest_relist } => tokio::select! {
                () = &mut watch.run => ReflectorState::Listing { paused: None },
                () = self.until_relist_is_needed(earliest_relist) => ReflectorState::Listing { paused: Some(watch) },
            },
        }
    }

    async fn relist<'a>(
        &'a self,
        paused: Option<RunningWatch<'a>>,
        failures: &mut ListFailures,
    ) -> ReflectorState<'a> {
        let permit = self.list_permit().await;
        let (began, is_first) = (Instant::now(), self.informer.sync_state().synced_at.is_none());
        // Nobody asked for a discovered resource by name, so nobody waits for one that cannot be listed.
        let is_discovered = self.informer.view.is_none();
        match paused {
            Some(_) => self.informer.lag.lock().on_watch_paused(began),
            None => self.informer.lag.lock().on_watch_stopped(began),
        }
        let (version, was_current) = match permit.run(self.list()).await {
            Ok(listed) => listed,
            Err(error) if error.is(Failure::NotServed) => {
                if self.informer.is_gated
                    && let Some(resource) = self.find_served_version().await
                {
                    self.informer.set_served(resource);
                    // During an upgrade, the next request may reach a server that has only the other version.
                    return ReflectorState::BackingOff { delay: VERSION_CHANGE_DELAY };
                }
                self.informer.sync_state.send_if_modified(|sync_state| {
                    (sync_state.unlistable, sync_state.failing) = (is_discovered, false);
                    !std::mem::replace(&mut sync_state.unserved, true)
                });
                return ReflectorState::Unserved;
            }
            Err(error) => {
                let delay = self.note_failure(&mut failures.backoff, began, &error);
                if failures.backoff.is_broken {
                    self.informer.sync_state.send_modify(|sync_state| sync_state.unlistable = true);
                }
                return ReflectorState::BackingOff { delay };
            }
        };
        if std::mem::take(&mut failures.unserved) > 0 && !is_discovered {
            info!(resource = %self.informer.resource, "the API server now serves this resource");
        }
        self.note_success(&mut failures.backoff);

        // However often waiters ask for a relist, listing takes at most a quarter of the time.
        let delay = if is_first { Duration::ZERO } else { (began.elapsed() * 3).min(MAX_RELIST_DELAY) };
        let resumed = paused.filter(|watch| was_current && watch.opened.elapsed() < MAX_RESUMABLE_AGE);
        *self.skip_to.lock() = resumed.is_some().then(|| parse_revision(&version.0));
        let is_watching = resumed.is_some() && self.informer.sync_state().watching;
        self.informer.lag.lock().on_list(Instant::now(), is_watching);
        let open =
            || RunningWatch { opened: Instant::now(), run: Box::pin(self.watch_until_expired(version)) };
        ReflectorState::Watching {
            watch: resumed.unwrap_or_else(open),
            earliest_relist: Instant::now() + delay,
        }
    }

    /// A resource that is broken may hang at every attempt, so it takes no permits from the others.
    async fn list_permit(&self) -> ListPermit<'_> {
        if self.informer.sync_state().broken {
            return ListPermit::default();
        }
        self.api.list_limit.acquire(self.informer.view.is_none()).await
    }

    fn is_invalidated(&self) -> bool {
        let invalidated_at = self.informer.sync_requests.borrow().invalidated_at;
        invalidated_at > self.informer.sync_state().synced_at
    }

    fn decode(&self, encoded: Encoded<'_>) -> Option<CachedObject> {
        let resource = &self.informer.served();
        let report = |error: &DecodeError| {
            let object = encoded.meta(resource).map(|meta| meta.key()).ok();
            warn!(%resource, ?object, cause = error.to_string(), "skipping an object that cannot be decoded");
            self.api.metrics.undecodable.inc();
        };
        self.informer.decode(resource, encoded).inspect_err(report).ok()
    }

    /// Returns how long to wait. An outage is left for the ring to report, once and not for each resource.
    fn note_failure(&self, backoff: &mut WatchBackoff, began: Instant, error: &RequestError) -> Duration {
        let (resource, was_broken) = (&self.informer.resource, backoff.is_broken);
        let pause = backoff.fail(error.failure(), began, Instant::now());
        self.set_failing(true);
        if backoff.is_broken && !was_broken {
            self.informer.sync_state.send_modify(|sync_state| sync_state.broken = true);
            warn!(%resource, %error, "cannot keep a cache current; retrying");
        } else {
            debug!(%resource, %error, "a list or a watch failed");
        }
        // Controllers are stopped while a cache that they read is behind.
        let pause = if self.informer.view.is_some() { pause.min(Duration::from_secs(2)) } else { pause };
        pause.max(error.retry_after.unwrap_or_default())
    }

    fn set_failing(&self, failing: bool) {
        self.informer
            .sync_state
            .send_if_modified(|sync_state| std::mem::replace(&mut sync_state.failing, failing) != failing);
    }

    fn note_success(&self, backoff: &mut WatchBackoff) {
        self.set_failing(false);
        self.informer.sync_state.send_if_modified(|sync_state| std::mem::take(&mut sync_state.broken));
        if std::mem::take(backoff).is_broken {
            info!(resource = %self.informer.resource, "the cache is current again");
        }
    }
}
