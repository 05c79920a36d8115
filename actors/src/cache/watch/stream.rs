//! Reads a watch, and applies its events to the store.
//!
//! The resource version advances only past events that were handled, so a reconnection misses none. An object
//! that does not decode is skipped. If an event itself cannot be parsed, the resource is listed again.

use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;
use shoal_shard::Revision;
use tokio::time::{sleep, sleep_until, timeout_at};
use tracing::debug;

use super::{Reflector, ResourceVersion, WatchBackoff};
use crate::api::{Failure, ListPage, RequestError, describe};
use crate::cache::Informer;
use crate::cache::informer::StoreUpdate;
use crate::failpoints::Failpoint;
use crate::metrics::DecodeTimer;
use crate::object::decode;
use crate::object::decode::parse_revision;

/// Under backlog, events are applied in batches this far apart, as each batch costs reconciles and wake-ups.
const BATCH_INTERVAL: Duration = Duration::from_millis(40);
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

#[derive(Deserialize)]
struct WatchEvent<'a> {
    #[serde(rename = "type")]
    event_type: WatchEventType,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum WatchEventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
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
        let request = self.request().watch(&version.0, rand::random_range(300..600));
        let mut body = self.api.open(&request).await?;
        self.note_success(backoff);
        let _open = WatchingGuard::new(&self.informer);
        let (mut buffer, mut applied) = (Vec::new(), Instant::now());
        // How much of the buffer is whole events.
        let mut complete = 0;
        // A broken stream is resumed like one that ended; if the server is gone, that fails and says so.
        loop {
            let due = applied + if self.backlog.is_active() { BATCH_INTERVAL } else { Duration::ZERO };
            if complete > 0 && (complete > MAX_BATCH_BYTES || Instant::now() >= due) {
                self.apply_events(&buffer[..complete], version)
                    .map_err(|why| request.error(Failure::Expired, why))?;
                buffer.drain(..std::mem::take(&mut complete));
                buffer.shrink_to(16 << 10);
                applied = Instant::now();
            }
            let deadline = if complete > 0 { due } else { Instant::now() + IDLE_TIMEOUT };
            match timeout_at(deadline.into(), body.frame()).await {
                Ok(Some(Ok(frame))) => {
                    let data = frame.into_data().unwrap_or_default();
                    complete = memchr::memrchr(b'\n', &data).map_or(complete, |at| buffer.len() + at + 1);
                    buffer.extend_from_slice(&data);
                }
                Err(_) if complete > 0 => {}
                // The last event may be the error that ended the stream.
                _ => {
                    return self
                        .apply_events(&buffer[..complete], version)
                        .map_err(|why| request.error(Failure::Expired, why));
                }
            }
        }
    }

    /// Applies whole events. An error means that the stream cannot be trusted from here on.
    fn apply_events(&self, events: &[u8], version: &mut ResourceVersion) -> Result<(), String> {
        let _timer = DecodeTimer::start(&self.api.metrics);
        let mut updates = Vec::new();
        let (mut last, mut last_change, skip_to) = (None, Revision(0), *self.skip_to.lock());
        for event in serde_json::Deserializer::from_slice(events).into_iter::<WatchEvent>() {
            let WatchEvent { event_type, object } = event.map_err(|error| describe(&error))?;
            let (mut revision, before) = (Revision(0), updates.len());
            match event_type {
                WatchEventType::Added | WatchEventType::Modified => {
                    let entry = self.decode(object).inspect(|entry| revision = entry.meta().revision);
                    entry.iter().for_each(|entry| {
                        Failpoint::PanicWatch.strike_at(self.informer.resource.kind(), &entry.meta().name)
                    });
                    updates.extend(entry.map(StoreUpdate::Put));
                }
                WatchEventType::Deleted => {
                    let meta = decode::meta(&self.informer.resource, object.get())
                        .map_err(|error| describe(&error))?;
                    revision = meta.revision;
                    updates.push(StoreUpdate::Remove(meta.namespace, meta.name));
                }
                WatchEventType::Bookmark => {}
                WatchEventType::Error => return Err(object.get().to_owned()),
            }
            if skip_to >= Some(revision) {
                updates.truncate(before);
            } else {
                last_change = last_change.max(revision);
            }
            last = Some((object, revision));
        }
        if last_change != Revision(0) {
            self.informer.lag.lock().on_event(Instant::now(), last_change);
        }
        match last {
            Some((object, Revision(0))) => {
                let page: ListPage = serde_json::from_str(object.get()).map_err(|error| describe(&error))?;
                version.0 = page.metadata.resource_version;
            }
            Some((_, revision)) => version.0 = revision.0.to_string(),
            None => return Ok(()),
        }
        self.informer.apply(updates, parse_revision(&version.0));
        Ok(())
    }
}
