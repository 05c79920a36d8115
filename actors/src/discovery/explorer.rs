//! Asks the API server what it serves, and starts and stops metadata-only watches to match.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{AbortHandle, abortable};
use kube::core::discovery::v2::APIGroupDiscoveryList;
use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::{Discovery, Served};
use crate::Resource;
use crate::api::{Api, Request, RequestError};
use crate::backoff::Backoff;
use crate::cache::{Feeds, keep_current};
use crate::run::{Arbiters, Load};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
/// Discovery trails a CRD's change by a moment, so look soon after one, then ever less often.
const INTERVAL: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

pub(crate) struct Explorer {
    /// The connection of the caches, with the process's own credentials.
    pub api: Api,
    feeds: Arc<Feeds>,
    arbiters: Arc<Arbiters>,
    load: Arc<Load>,
    latest: parking_lot::Mutex<Option<(Instant, Arc<Discovery>)>>,
    /// Held while asking, so that concurrent callers share one answer.
    watches: Mutex<HashMap<Resource, AbortHandle>>,
}

impl Explorer {
    pub fn new(api: Api, feeds: Arc<Feeds>, arbiters: Arc<Arbiters>, load: Arc<Load>) -> Self {
        Self { api, feeds, arbiters, load, latest: Default::default(), watches: Mutex::default() }
    }

    /// Keeps the watches in step with discovery, for as long as the process runs.
    pub async fn keep_exploring(self: Arc<Self>) {
        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        self.feeds.listen(move |batch| {
            let kinds = batch.iter().filter_map(|change| change.new.as_ref().or(change.old.as_ref()));
            let mut groups = kinds.map(|object| object.meta().resource.group().as_str());
            if matches!(groups.next(), Some("apiextensions.k8s.io" | "apiregistration.k8s.io")) {
                notify.notify_one();
            }
        });
        let mut calm = 0_u32;
        loop {
            if let Err(error) = self.since(Instant::now()).await {
                debug!(%error, "discovery failed; retrying");
                calm = calm.min(3);
            }
            calm = calm.saturating_add(1);
            if timeout(INTERVAL.after(calm + 1), changed.notified()).await.is_ok() {
                calm = 0;
                sleep(INTERVAL.after(1)).await;
            }
        }
    }

    /// What the API server served at some moment after `since`.
    pub async fn since(&self, since: Instant) -> Result<Arc<Discovery>, RequestError> {
        let known =
            || self.latest.lock().clone().filter(|(asked, _)| *asked >= since).map(|(_, found)| found);
        if let Some(discovery) = known() {
            return Ok(discovery);
        }
        let mut watches = self.watches.lock().await;
        if let Some(discovery) = known() {
            return Ok(discovery);
        }
        let asked = Instant::now();
        let (core, others) = tokio::try_join!(self.groups("/api"), self.groups("/apis"))?;
        let discovery = Arc::new(Discovery::new(core.items.into_iter().chain(others.items)));
        if self.feeds.wants_everything() {
            self.adjust(&mut watches, &discovery);
        }
        *self.latest.lock() = Some((asked, discovery.clone()));
        Ok(discovery)
    }

    async fn groups(&self, path: &str) -> Result<APIGroupDiscoveryList, RequestError> {
        let mut request = Request::path(path);
        request.accept = AGGREGATED;
        request.parse(&self.api.call(&request).await?)
    }

    fn adjust(&self, watches: &mut HashMap<Resource, AbortHandle>, discovery: &Discovery) {
        watches.retain(|resource, watch| {
            let served = discovery
                .versions(resource.group(), resource.kind())
                .iter()
                .any(|it| it.resource == *resource);
            // An API that is down has not lost its objects.
            let keep = served || discovery.failed().contains(resource.api_version());
            if !keep {
                watch.abort();
                self.feeds.remove(resource);
            }
            keep
        });
        for Served { resource, .. } in discovery.resources().filter(|it| it.supports(&["list", "watch"])) {
            // Events are many, change all the time, and expire by themselves.
            let is_event =
                *resource.kind() == "Event" && matches!(resource.group().as_str(), "" | "events.k8s.io");
            if !is_event && self.feeds.get(resource).is_none() {
                let feed = self.feeds.add_discovered(resource.clone());
                let (watch, handle) = abortable(keep_current(feed, self.api.clone(), self.load.clone()));
                self.arbiters.next().spawn(watch.map(drop));
                watches.insert(resource.clone(), handle);
            }
        }
    }
}
