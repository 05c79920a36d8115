//! Keeps a feed current: list, watch, and list again when the watch cannot meet someone's need.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use shoal_shard::Revision;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};
use tracing::{debug, info, warn};

use super::feed::{Listing, Update};
use super::streak::Streak;
use super::{Entry, Feed, Need, census};
use crate::api::{Api, Failure, PAGE, Page, Pager, Request, RequestError, describe};
use crate::backoff::Backoff;
use crate::metrics::DecodeTimer;
use crate::object::decode::{self, parse_revision};
use crate::run::Load;

/// A watch that is silent this long is taken to have nothing more to deliver.
const QUIET: Duration = Duration::from_millis(100);
/// Under backlog, changes are applied in batches this far apart, as each batch costs passes and wake-ups.
const GATHER: Duration = Duration::from_millis(40);
const LARGEST_BATCH: usize = 1 << 20;
/// A watch that keeps delivering gets this long to catch up.
const PATIENCE: Duration = Duration::from_secs(5);
/// Bookmarks come every minute, so a longer silence may be a dead connection.
const SILENCE: Duration = Duration::from_secs(150);
/// A watch this young outlives a list that shows nothing new. Each new watch costs a TLS handshake, which would
/// add to the overload that makes a gate close again and again.
const TRUSTED: Duration = Duration::from_secs(30);
/// So many objects are listed again without a census first.
const FEW: usize = 32;
/// How often a resource that is not served is asked for. A CRD tends to come soon, and an upgrade late.
const UNSERVED: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

/// Runs until it is dropped.
pub(crate) async fn keep_current(feed: Arc<Feed>, api: Api, load: Arc<Load>) {
    let watcher = Watcher { feed, api, load, skip_to: Mutex::default() };
    let (mut streak, mut misses, mut paused) = (Streak::default(), 0_u32, None);
    loop {
        let (began, first) = (Instant::now(), watcher.feed.progress().as_of.is_none());
        let earlier: Option<(Instant, _)> = paused.take();
        let (cursor, was_current) = match watcher.list().await {
            Ok(listed) => listed,
            Err(error) if error.is(Failure::NotServed) => {
                watcher.feed.progress.send_if_modified(|progress| {
                    progress.given_up |= watcher.feed.view.is_none();
                    !std::mem::replace(&mut progress.unserved, true)
                });
                misses = misses.saturating_add(1);
                sleep(UNSERVED.jittered(misses / 8 + 1)).await;
                continue;
            }
            Err(error) => {
                let pause = watcher.failed(&mut streak, began, &error);
                if streak.is_broken && watcher.feed.view.is_none() {
                    watcher.feed.progress.send_modify(|progress| progress.given_up = true);
                }
                sleep(pause).await;
                continue;
            }
        };
        if std::mem::take(&mut misses) > 0 && watcher.feed.view.is_some() {
            info!(resource = %watcher.feed.resource, "the API server now serves this resource");
        }
        watcher.recovered(&mut streak);
        // However often it is asked for, listing takes at most a quarter of the time.
        let rest = if first { Duration::ZERO } else { (began.elapsed() * 3).min(PATIENCE) };
        let kept = earlier.filter(|(opened, _)| was_current && opened.elapsed() < TRUSTED);
        *watcher.skip_to.lock() = kept.is_some().then(|| parse_revision(&cursor.0));
        let (opened, mut watch) = kept.unwrap_or_else(|| (Instant::now(), Box::pin(watcher.follow(cursor))));
        tokio::select! {
            () = &mut watch => {}
            () = watcher.falls_short(Instant::now() + rest) => paused = Some((opened, watch)),
        }
    }
}

struct Watcher {
    feed: Arc<Feed>,
    api: Api,
    load: Arc<Load>,
    /// A list has overtaken the watch, whose events up to this revision would take the cache back in time.
    skip_to: Mutex<Option<Revision>>,
}

/// Shows in a feed's progress that a watch is open, until it ends or is dropped.
struct OpenWatch<'a>(&'a Feed);

impl<'a> OpenWatch<'a> {
    fn new(feed: &'a Feed) -> Self {
        feed.progress.send_modify(|progress| progress.watching = true);
        Self(feed)
    }
}

impl Drop for OpenWatch<'_> {
    fn drop(&mut self) {
        self.0.progress.send_modify(|progress| progress.watching = false);
    }
}

/// Where a watch resumes. It stays text, as an aggregated API may use more than numbers.
struct Cursor(String);

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    action: Action,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Action {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl Watcher {
    fn request(&self) -> Request {
        let request = Request::list(&self.feed.resource, &Default::default());
        if self.feed.view.is_some() { request } else { request.metadata_only() }
    }

    fn is_rewound(&self) -> bool {
        let rewound = self.feed.demand.borrow().rewound;
        rewound > self.feed.progress().as_of
    }

    /// Also tells whether the cache had missed nothing.
    async fn list(&self) -> Result<(Cursor, bool), RequestError> {
        let mut listing = Listing {
            began: Instant::now(),
            revision: Revision(0),
            changed: Vec::new(),
            names: HashSet::new(),
            from_scratch: self.feed.progress().as_of.is_none() || self.is_rewound(),
        };
        if !listing.from_scratch
            && self.feed.store.read().len() > FEW
            && let Some(revision) = census::confirm(&self.feed, &self.api).await
        {
            self.feed.progress.send_modify(|progress| {
                (progress.current, progress.as_of) = (revision, Some(listing.began));
                (progress.given_up, progress.unserved) = (false, false);
            });
            return Ok((Cursor(revision.0.to_string()), true));
        }
        let (list, mut pager, mut next) = (self.request(), Pager::new(), String::new());
        loop {
            let (request, body) =
                pager.fetch(&list, &next, |page| async move { self.api.call(&page).await }).await?;
            let _timer = DecodeTimer::start(&self.api.metrics);
            let page: Page = request.parse(&body)?;
            for item in page.items.unwrap_or_default() {
                if let Some(entry) = self.decode(item) {
                    let meta = entry.meta();
                    listing.names.insert((meta.namespace.clone(), meta.name.clone()));
                    if listing.from_scratch || !self.feed.has(meta) {
                        listing.changed.push(entry);
                    }
                } else if let Ok(meta) = decode::meta(&self.feed.resource, item.get()) {
                    // It still exists, so its last good version stays.
                    listing.names.insert((meta.namespace, meta.name));
                }
            }
            next = page.metadata.next;
            if next.is_empty() {
                listing.revision = parse_revision(&page.metadata.resource_version);
                let was_current = !listing.from_scratch
                    && listing.revision != Revision(0)
                    && listing.changed.is_empty()
                    && listing.names.len() == self.feed.store.read().len();
                self.feed.replace(listing);
                return Ok((Cursor(page.metadata.resource_version), was_current));
            }
        }
    }

    /// Watches until the cursor is of no more use.
    async fn follow(&self, mut cursor: Cursor) {
        let mut streak = Streak::default();
        loop {
            let began = Instant::now();
            let pace = began + Duration::from_secs(1);
            match self.watch(&mut cursor, &mut streak).await {
                Ok(()) => sleep_until(pace.into()).await,
                Err(error) if error.is(Failure::Expired) || error.is(Failure::NotServed) => {
                    debug!(resource = %self.feed.resource, %error, "the watch cannot resume; listing again");
                    return sleep_until(pace.into()).await;
                }
                Err(error) => sleep(self.failed(&mut streak, began, &error)).await,
            }
        }
    }

    async fn watch(&self, cursor: &mut Cursor, streak: &mut Streak) -> Result<(), RequestError> {
        let request = self.request().watch(&cursor.0, rand::random_range(300..600));
        let mut body = self.api.open(&request).await?;
        self.recovered(streak);
        let _open = OpenWatch::new(&self.feed);
        let (mut buffer, mut applied) = (Vec::new(), Instant::now());
        // How much of the buffer is whole events.
        let mut whole = 0;
        // A broken stream is resumed like one that ended; if the server is gone, that fails and says so.
        loop {
            let due = applied + if self.load.is_backlog() { GATHER } else { Duration::ZERO };
            if whole > 0 && (whole > LARGEST_BATCH || Instant::now() >= due) {
                self.consume(&buffer[..whole], cursor).map_err(|why| request.error(Failure::Expired, why))?;
                buffer.drain(..std::mem::take(&mut whole));
                buffer.shrink_to(16 << 10);
                applied = Instant::now();
            }
            let deadline = if whole > 0 { due } else { Instant::now() + SILENCE };
            match timeout_at(deadline.into(), body.frame()).await {
                Ok(Some(Ok(frame))) => {
                    let data = frame.into_data().unwrap_or_default();
                    whole = memchr::memrchr(b'\n', &data).map_or(whole, |at| buffer.len() + at + 1);
                    buffer.extend_from_slice(&data);
                }
                Err(_) if whole > 0 => {}
                // The last event may be the error that ended the stream.
                _ => {
                    return self
                        .consume(&buffer[..whole], cursor)
                        .map_err(|why| request.error(Failure::Expired, why));
                }
            }
        }
    }

    /// Applies whole events. An error means that the stream cannot be trusted from here on.
    fn consume(&self, events: &[u8], cursor: &mut Cursor) -> Result<(), String> {
        let _timer = DecodeTimer::start(&self.api.metrics);
        let mut updates = Vec::new();
        let (mut last, skip_to) = (None, *self.skip_to.lock());
        for event in serde_json::Deserializer::from_slice(events).into_iter::<Event>() {
            let Event { action, object } = event.map_err(|error| describe(&error))?;
            let (mut revision, before) = (Revision(0), updates.len());
            match action {
                Action::Added | Action::Modified => {
                    let entry = self.decode(object).inspect(|entry| revision = entry.meta().revision);
                    updates.extend(entry.map(Update::Put));
                }
                Action::Deleted => {
                    let meta =
                        decode::meta(&self.feed.resource, object.get()).map_err(|error| describe(&error))?;
                    revision = meta.revision;
                    updates.push(Update::Remove(meta.namespace, meta.name));
                }
                Action::Bookmark => {}
                Action::Error => return Err(object.get().to_owned()),
            }
            if skip_to >= Some(revision) {
                updates.truncate(before);
            }
            last = Some((object, revision));
        }
        match last {
            Some((object, Revision(0))) => {
                let page: Page = serde_json::from_str(object.get()).map_err(|error| describe(&error))?;
                cursor.0 = page.metadata.resource_version;
            }
            Some((_, revision)) => cursor.0 = revision.0.to_string(),
            None => return Ok(()),
        }
        self.feed.apply(updates, parse_revision(&cursor.0));
        Ok(())
    }

    fn decode(&self, json: &RawValue) -> Option<Entry> {
        let resource = &self.feed.resource;
        let report = |error: &serde_json::Error| {
            let object = decode::meta(resource, json.get()).map(|meta| meta.key()).ok();
            warn!(%resource, ?object, cause = describe(error), "skipping an object that cannot be decoded");
            self.api.metrics.undecodable.inc();
        };
        (self.feed.decode)(resource, json.get()).inspect_err(report).ok()
    }

    /// Returns when only a relist can give waiters what they need, but not before `earliest`.
    async fn falls_short(&self, earliest: Instant) {
        let mut demand = self.feed.demand.subscribe();
        loop {
            let need = demand.borrow_and_update().need;
            if self.is_rewound() {
                return;
            }
            match need.filter(|need| !need.is_met(&self.feed.progress())) {
                Some(need) if self.catches_up(need, earliest).await => {}
                Some(_) => return,
                None => drop(demand.changed().await),
            }
        }
    }

    async fn catches_up(&self, need: Need, earliest: Instant) -> bool {
        let began = Instant::now();
        let target = match need.revision {
            Some(revision) => Some(revision),
            // For one page, a list costs little more than asking for the revision.
            None if self.feed.store.read().len() <= PAGE => None,
            None => self.latest_revision().await,
        };
        let Some(target) = target else {
            sleep_until(earliest.into()).await;
            return false;
        };
        let mut progress = self.feed.progress.subscribe();
        while progress.borrow_and_update().current < target {
            let quiet = QUIET.max(earliest.saturating_duration_since(Instant::now()));
            if began.elapsed() > PATIENCE || timeout(quiet, progress.changed()).await.is_err() {
                return false;
            }
        }
        if need.revision.is_none() && !self.is_rewound() {
            self.feed.progress.send_modify(|progress| progress.as_of = Some(began));
        }
        true
    }

    async fn latest_revision(&self) -> Option<Revision> {
        let request = self.request().page(1, "");
        let body = self.api.call(&request).await.ok()?;
        let page: Page = request.parse(&body).ok()?;
        page.metadata.resource_version.parse().ok().map(Revision)
    }

    /// How long to wait. An outage is left for the mesh to report, once and not for each resource.
    fn failed(&self, streak: &mut Streak, began: Instant, error: &RequestError) -> Duration {
        let (resource, was_broken) = (&self.feed.resource, streak.is_broken);
        let pause = streak.fail(error.failure(), began, Instant::now());
        if streak.is_broken && !was_broken {
            self.feed.progress.send_modify(|progress| progress.broken = true);
            warn!(%resource, %error, "cannot keep a cache current; retrying");
        } else {
            debug!(%resource, %error, "a list or a watch failed");
        }
        // Controllers are stopped while a cache that they read is behind.
        if self.feed.view.is_some() { pause.min(Duration::from_secs(2)) } else { pause }
    }

    fn recovered(&self, streak: &mut Streak) {
        self.feed.progress.send_if_modified(|progress| std::mem::take(&mut progress.broken));
        if std::mem::take(streak).is_broken {
            info!(resource = %self.feed.resource, "the cache is current again");
        }
    }
}
