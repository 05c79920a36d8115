//! A replica that joins no ring and writes nothing: it rehearses every key, for ever or once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use shoal_shard::{Identity, Partition};
use tracing::warn;

use super::controller_actor::Acquire;
use super::{Monitor, Rehearse, Started, Tenure};
use crate::inspect::Rehearsed;
use crate::{Everything, Key};

/// What a takeover would do to the cluster as it is.
#[derive(Debug, Default)]
pub struct Forecast {
    /// Each verb that RBAC denies, with its resource.
    pub missing_permissions: Vec<String>,
    /// The controllers whose reconciles may act outside the cluster, and so were not run.
    pub unrehearsed: Vec<&'static str>,
    /// How many keys were rehearsed.
    pub keys: usize,
    /// Those that would write, or that failed.
    pub findings: Vec<KeyForecast>,
}

/// What one reconcile would do.
#[derive(Debug)]
pub struct KeyForecast {
    /// The controller.
    pub controller: &'static str,
    /// The key.
    pub key: Key,
    /// Whether its object owns others already.
    pub has_dependents: bool,
    /// Its writes.
    pub rehearsed: Rehearsed,
}

/// Gives the controllers every partition, under tenures that let no write through.
pub(super) fn follow(identity: &Identity, controllers: &[Started]) {
    let tenures: Vec<_> = Partition::all().map(|it| Arc::new(Tenure::unheld(identity, it))).collect();
    for Started { site, actor } in controllers {
        if site.rehearsable {
            actor.do_send(Acquire { tenures: tenures.clone(), barrier: tenures[0].barrier.clone() });
        } else {
            warn!(
                controller = site.name,
                "it may act outside the cluster, so a shadow replica leaves it off"
            );
        }
    }
}

/// Rehearses each key once. The required caches must be filled.
pub(super) async fn forecast(monitor: &Monitor) -> Forecast {
    let (mut forecast, everything) = (Forecast::default(), Everything(monitor.feeds.clone()));
    if let Some(Started { site, .. }) = monitor.started().first().filter(|_| monitor.feeds.wants_everything())
    {
        while let Err(error) = site.explorer.since(Instant::now()).await {
            warn!(%error, "cannot ask the API server for its kinds; retrying");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        join_all(monitor.feeds.all().iter().map(|feed| feed.until(|progress| progress.as_of.is_some())))
            .await;
    }
    for Started { site, actor } in monitor.started() {
        if !site.rehearsable {
            forecast.unrehearsed.push(site.name);
            continue;
        }
        let mut keys = Vec::from_iter(site.replay(|_| true));
        keys.sort();
        forecast.keys += keys.len();
        let rehearse = async |key: Key| (actor.send(Rehearse(key.clone())).await, key);
        let mut results = stream::iter(keys).map(rehearse).buffered(site.setup.workers);
        while let Some((rehearsed, key)) = results.next().await {
            let rehearsed = rehearsed
                .unwrap_or_else(|error| Rehearsed { error: Some(error.to_string()), ..Default::default() });
            if !rehearsed.writes.is_empty() || rehearsed.error.is_some() {
                let has_dependents =
                    everything.at(&key).is_some_and(|it| !everything.dependents(&it).is_empty());
                forecast.findings.push(KeyForecast { controller: site.name, key, has_dependents, rehearsed });
            }
        }
    }
    forecast
}
