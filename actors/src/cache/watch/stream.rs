//! Reads a watch, and applies its events to the store.
//!
//! The resource version advances only past events that were handled, so a reconnection misses none. An object
//! that does not decode is skipped. If an event itself cannot be parsed, the resource is listed again.

use std::time::{Duration, Instant};

use futures::FutureExt;
use http_body_util::BodyExt;
use kube::client::Body;
use shoal_shard::Revision;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::debug;

use super::{Reflector, ResourceVersion, WatchBackoff};
use crate::api::response::{EventBuffer, WatchEventType, status};
use crate::api::{Failure, RequestError};
use crate::cache::Informer;
use crate::cache::informer::StoreUpdate;
use crate::failpoints::Failpoint;
use crate::metrics::DecodeTimer;
use crate::object::decode::{DecodeError, parse_revision};

const MAX_BATCH_BYTES: usize = 1 << 20;
/// Bookmarks come every minute, so a longer silence may be a dead connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// Sets `watching` in the informer's sync state, until it is dropped.
struct WatchingGuard<'a>(&'a Informer);

impl<'a> WatchingGuard<'a> {
    fn new(informer: &'a Informer) -> Self {
        informer.sync_state.send_modify(|sync_state| sync_state.watching = true);
        informer.lag.lock().on_watch_opened(Instant::now());
        Self(informer)
    }
}

impl Drop for WatchingGuard<'_> {
    fn drop(&mut self) {
        self.0.sync_state.send_modify(|sync_state| sync_state.watching = false);
        self.0.lag.lock().on_watch_stopped(Instant::now());
    }
}

/// Why a stream cannot be trusted from here on.
#[derive(Debug, thiserror::Error)]
enum StreamError {
    #[error(transparent)]
    Decode(#[from] DecodeError),
    /// The server's own message.
    #[error("{0}")]
    Server(String),
}

impl Reflector {
    /// Watches, and reconnects at most once a second, until the watch cannot resume.
    pub(super) async fn watch_until_expired(&self, mut version: ResourceVersion) {
        let mut backoff = WatchBackoff::default();
        loop {
            let began = Instant::now();
            let next_attempt = began + Duration::from_secs(1);
            match self.watch(&mut version, &mut backoff).await {
                Ok(()) => sleep_until(next_attempt.into()).await,
                Err(error) if error.is(Failure::Expired) || error.is(Failure::NotServed) => {
                    debug!(resource = %self.informer.resource, %error, "the watch cannot resume; listing again");
                    return sleep_until(next_attempt.into()).await;
                }
                Err(error) => sleep(self.note_failure(&mut backoff, began, &error)).await,
            }
        }
    }

    async fn watch(
        &self,
        version: &mut ResourceVersion,
        backoff: &mut WatchBackoff,
    ) -> Result<(), RequestError> {
        let request = self.informer.list().watch(&version.0, rand::random_range(300..600));
        let request = request.accepting(self.informer.representation());
        let (framing, body) = self.api.open(&request).await?;
        self.note_success(backoff);
        let _open = WatchingGuard::new(&self.informer);
        let read = self.read_events(EventBuffer::new(framing), body, version).await;
        read.map_err(|why| request.error(Failure::Expired, why))
    }

    /// A broken stream is resumed like one that ended; if the server is gone, that fails and says so.
    async fn read_events(
        &self,
        mut buffer: EventBuffer,
        mut body: Body,
        version: &mut ResourceVersion,
    ) -> Result<(), StreamError> {
        loop {
            // Whatever has come by now is applied as one batch.
            let frame = match body.frame().now_or_never() {
                Some(frame) => frame,
                None => {
                    self.apply_events(&mut buffer, version)?;
                    timeout(IDLE_TIMEOUT, body.frame()).await.unwrap_or(None)
                }
            };
            // The last event may be the error that ended the stream.
            let Some(Ok(frame)) = frame else { return self.apply_events(&mut buffer, version) };
            buffer.push(&frame.into_data().unwrap_or_default())?;
            if buffer.complete() > MAX_BATCH_BYTES {
                self.apply_events(&mut buffer, version)?;
            }
        }
    }

    /// Applies the buffer's whole events.
    fn apply_events(
        &self,
        buffer: &mut EventBuffer,
        version: &mut ResourceVersion,
    ) -> Result<(), StreamError> {
        if buffer.complete() == 0 {
            return Ok(());
        }
        self.pacer.on_events(buffer.complete());
        let _timer = DecodeTimer::start(&self.api.metrics);
        let mut updates = Vec::new();
        let (mut last_version, mut last_change, skip_to) = (None, Revision(0), *self.skip_to.lock());
        buffer.drain(|event_type, object| {
            let (revision, update) = match event_type {
                WatchEventType::Added | WatchEventType::Modified => match self.decode(object) {
                    Some(entry) => {
                        Failpoint::PanicWatch.strike_at(self.informer.resource.kind(), &entry.meta().name);
                        (entry.meta().revision, Some(StoreUpdate::Put(entry)))
                    }
                    None => (Revision(0), None),
                },
                WatchEventType::Deleted => {
                    let meta = object.meta(&self.informer.resource)?;
                    (meta.revision, Some(StoreUpdate::Remove(meta.namespace, meta.name)))
                }
                WatchEventType::Bookmark => (Revision(0), None),
                WatchEventType::Error => return Err(StreamError::Server(status(object).message)),
            };
            if skip_to < Some(revision) {
                updates.extend(update);
                last_change = last_change.max(revision);
            }
            last_version = Some(match revision {
                Revision(0) => object.resource_version()?,
                Revision(number) => number.to_string(),
            });
            Ok(())
        })?;
        if last_change != Revision(0) {
            self.informer.lag.lock().on_event(Instant::now(), last_change);
        }
        if *self.informer.resource.kind() != "Lease" {
            self.pacer.backlog.on_changes(updates.len(), Instant::now());
        }
        if let Some(last_version) = last_version {
            version.0 = last_version;
            self.informer.apply(updates, parse_revision(&version.0));
        }
        Ok(())
    }
}
