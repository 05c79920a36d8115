//! Keeps track of whether the caches follow the cluster, and acts when they do not.
//!
//! A replica must not hold keys that it cannot serve. When a cache falls behind, the replica first reconnects,
//! which may lead to another API server. It also tells the ring, which hands its partitions to a peer that does
//! better, or lets a standby KCM in if there is none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shoal_shard::HostReport;
use tokio::time::sleep;
use tracing::{info, warn};

use super::RuntimeHandle;
use crate::api::ApiServer;
use crate::backoff::Backoff;
use crate::cache::{CLOCK_STEP, Informer};

/// A longer tick means that the process was frozen.
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// A cache that is this far behind does not follow the cluster.
const BEHIND: Duration = Duration::from_secs(4);
/// The controllers that read a cache that is this far behind are reported as waiting for it.
const WAITING: Duration = Duration::from_secs(10);
/// How long caches must have kept failing, while the API server took writes, before the replica cannot work.
const DEAD: Duration = Duration::from_secs(60);
const RECONNECT: Backoff = Backoff::new(Duration::from_secs(15), Duration::from_secs(60));
/// If this many reconnections have not cured a cache, the cause lies elsewhere.
const MAX_RECONNECTIONS: u32 = 4;
/// After this long without a lag, the next one leads to a reconnection at once.
const CALM: Duration = Duration::from_secs(60);

/// Watches over the caches that controllers read.
pub(super) struct HealthMonitor {
    informers: Vec<Arc<Informer>>,
    /// The connection of their watches.
    api: ApiServer,
    handle: RuntimeHandle,
    flags: BTreeMap<String, String>,
    /// For how long too many controllers have had a cache that keeps failing.
    dead_for: Duration,
    /// For each informer, how often its lag has led to a reconnection, and when it last lagged.
    reconnections: Vec<(u32, Instant)>,
    reconnected_at: Instant,
}

/// The lag by which a replica is compared with its peers. A first list takes as long as it takes, but a cache
/// that cannot be filled at all is as far behind as can be.
fn comparable_lag(informer: &Informer) -> Duration {
    let sync_state = informer.sync_state();
    match sync_state.synced_at {
        Some(_) => informer.unexcused_lag(),
        None if sync_state.unlistable && !sync_state.unserved => Duration::MAX,
        None => Duration::ZERO,
    }
}

impl HealthMonitor {
    pub fn new(
        informers: Vec<Arc<Informer>>,
        api: ApiServer,
        handle: RuntimeHandle,
        flags: BTreeMap<String, String>,
    ) -> Self {
        let now = Instant::now();
        let reconnections = vec![(0, now); informers.len()];
        Self { informers, api, handle, flags, dead_for: Duration::ZERO, reconnections, reconnected_at: now }
    }

    pub async fn run(&mut self) {
        loop {
            let began = Instant::now();
            sleep(CLOCK_STEP).await;
            let elapsed = began.elapsed().min(LONGEST_TICK);
            // Without etcd the watches stay open and silent, and only failing writes show that.
            if self.handle.membership().is_none_or(|membership| membership.status().steady) {
                self.advance_clocks(elapsed);
                self.reconnect_if_behind(Instant::now());
            }
            self.report();
        }
    }

    fn advance_clocks(&mut self, elapsed: Duration) {
        let follows = |informer: &&Arc<Informer>| informer.sync_state().watching && informer.lag() < BEHIND;
        self.informers.iter().filter(follows).for_each(|informer| informer.advance_observed_time(elapsed));

        // A watch or a list that is merely slow does not count: KCM's would be as slow.
        let is_dead = |informer: &Arc<Informer>| informer.sync_state().failing;
        let controllers = self.handle.enabled();
        let stopped =
            controllers.clone().filter(|running| running.context.setup.reads.awaited().any(is_dead));
        self.dead_for =
            if stopped.count() * 3 > controllers.count() { self.dead_for + elapsed } else { Duration::ZERO };
    }

    fn reconnect_if_behind(&mut self, now: Instant) {
        for (informer, (count, lagged_at)) in self.informers.iter().zip(&mut self.reconnections) {
            let sync_state = informer.sync_state();
            let is_listing = !sync_state.watching && !sync_state.failing;
            if is_listing || comparable_lag(informer) < BEHIND {
                *count = if now - *lagged_at < CALM { *count } else { 0 };
                continue;
            }
            *lagged_at = now;
            // Caches often fall behind together, and one reconnection serves them all.
            if *count < MAX_RECONNECTIONS
                && now - self.reconnected_at >= RECONNECT.after(*count).max(BEHIND * 2)
            {
                info!(resource = %informer.resource, "a cache is behind; reconnecting to the API server");
                (*count, self.reconnected_at) = (*count + 1, now);
                self.api.reconnect();
            }
        }
    }

    /// Tells the ring, and the log, how things stand now.
    pub fn report(&self) {
        let mut report = HostReport::default();
        let lags = self.informers.iter().map(|informer| (informer, comparable_lag(informer)));
        let lags = lags.filter(|(_, lag)| *lag >= Duration::from_secs(1));
        report.lags = lags.map(|(informer, lag)| (informer.resource.name(), lag)).collect();
        for running in self.handle.enabled().filter(|_| !report.lags.is_empty()) {
            let mut reads = running.context.setup.reads.awaited();
            let awaited = reads.find(|informer| comparable_lag(informer) >= WAITING);
            report
                .waiting
                .extend(awaited.map(|informer| (running.context.name.into(), informer.resource.name())));
        }
        (report.cannot_work, report.flags) = (self.dead_for >= DEAD, self.flags.clone());
        report.controllers = Some(self.handle.enabled().map(|it| it.context.name.into()).collect());
        let disabled = self.handle.started().iter().filter(|it| !it.context.setup.is_enabled());
        report.disabled = disabled.map(|it| it.context.name.into()).collect();
        (report.unserved, report.kubernetes) =
            (Some(self.handle.unserved()), self.handle.kubernetes_support());

        let earlier = std::mem::replace(&mut *self.handle.startup.report.lock(), report.clone());
        let membership = self.handle.membership();
        // An outage is left for the ring to report, once and not for each controller.
        if membership
            .as_ref()
            .is_none_or(|membership| membership.status().gate_open || !membership.status().joined)
        {
            for (controller, resource) in
                report.waiting.iter().filter(|(name, _)| !earlier.waiting.contains_key(name))
            {
                warn!(%controller, %resource, "waits until its cache of this resource is current");
            }
        }
        if report.cannot_work && !earlier.cannot_work {
            warn!("many controllers have had no working cache for {DEAD:?}; a standby KCM may take over");
        }
        membership.inspect(|membership| membership.report(report));
    }
}
