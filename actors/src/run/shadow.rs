//! A replica that joins no ring and writes nothing: it rehearses every key, for ever or once.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use shoal_shard::{Identity, Partition};
use tracing::warn;

use super::controller_actor::Acquire;
use super::{Monitor, Parts, Rehearse, RuntimeError, Site, Started, Tenure, preflight};
use crate::inspect::{Intent, Rehearsed};
use crate::{Everything, Failure, Key};

/// What a takeover would do to the cluster as it is.
#[derive(Debug, Default)]
pub struct Forecast {
    /// Each verb that RBAC denies, with its resource.
    pub missing_permissions: Vec<String>,
    /// The controllers that were not run.
    pub unrehearsed: Vec<Unrehearsed>,
    /// How many keys were rehearsed.
    pub keys: usize,
    /// Those that would write, or that failed.
    pub findings: Vec<KeyForecast>,
}

/// A controller that a shadow replica leaves off.
#[derive(Debug)]
pub struct Unrehearsed {
    /// Its name.
    pub controller: &'static str,
    /// Why.
    pub reason: String,
    /// Whether it is allowed to delete pods, or to write what decides over them.
    pub governs_pods: bool,
}

/// What one reconcile would do.
#[derive(Debug)]
pub struct KeyForecast {
    /// The controller.
    pub controller: &'static str,
    /// The key.
    pub key: Key,
    /// The pods that its object owns, directly or not.
    pub pods: usize,
    /// Its writes, each with the pods that the written object owns.
    pub writes: Vec<(Intent, usize)>,
    /// Why it failed.
    pub error: Option<String>,
}

/// Parts the controllers that can be rehearsed from those that cannot.
pub(super) async fn cast(parts: &Parts) -> Result<(Vec<Arc<Site>>, Vec<Unrehearsed>), RuntimeError> {
    preflight::reach(&parts.api).await?;
    let (mut cast, mut unrehearsed) = (Vec::new(), Vec::new());
    for site in &parts.sites {
        match objection(site).await {
            None => cast.push(site.clone()),
            Some(reason) => unrehearsed.push(Unrehearsed {
                controller: site.name,
                reason,
                governs_pods: governs_pods(site),
            }),
        }
    }
    Ok((cast, unrehearsed))
}

async fn objection(site: &Site) -> Option<String> {
    if !site.rehearsable {
        return Some("it may act outside the cluster".into());
    }
    // The check of permissions reports any other failure.
    let error = site.channel.credentials.as_ref()?.header().await.err()?;
    error.is(Failure::NotFound).then(|| format!("{}, and only a real replica creates it", error.message()))
}

fn governs_pods(site: &Site) -> bool {
    site.setup.permissions.iter().any(|it| match (it.resource.plural().as_str(), it.subresource) {
        (_, "scale") | ("replicasets" | "controllerrevisions", "") => true,
        ("pods" | "jobs", "") => it.verb == "delete",
        _ => false,
    }) || site.setup.watches.iter().any(|watch| watch.feed.is_none())
}

fn started<'a>(monitor: &'a Monitor, cast: &'a [Arc<Site>]) -> impl Iterator<Item = &'a Started> {
    monitor.started().iter().filter(|it| cast.iter().any(|site| Arc::ptr_eq(site, &it.site)))
}

/// Gives the controllers every partition, under tenures that let no write through.
pub(super) fn follow(identity: &Identity, monitor: &Monitor, cast: &[Arc<Site>]) {
    let tenures: Vec<_> = Partition::all().map(|it| Arc::new(Tenure::unheld(identity, it))).collect();
    for Started { actor, .. } in started(monitor, cast) {
        actor.do_send(Acquire { tenures: tenures.clone(), barrier: tenures[0].barrier.clone() });
    }
}

/// Rehearses each key once. The required caches must be filled.
pub(super) async fn forecast(monitor: &Monitor, cast: &[Arc<Site>]) -> Forecast {
    let (mut forecast, everything) = (Forecast::default(), Everything(monitor.feeds.clone()));
    if let Some(site) = cast.first().filter(|_| monitor.feeds.wants_everything()) {
        while let Err(error) = site.explorer.since(Instant::now()).await {
            warn!(%error, "cannot ask the API server for its kinds; retrying");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        join_all(monitor.feeds.all().iter().map(|feed| feed.until(|progress| progress.is_filled()))).await;
    }
    for Started { site, actor } in started(monitor, cast) {
        if site.setup.awaited().is_some() {
            continue;
        }
        let mut keys = Vec::from_iter(site.replay(|_| true));
        keys.sort();
        forecast.keys += keys.len();
        let rehearse = async |key: Key| (actor.send(Rehearse(key.clone())).await, key);
        let mut results = stream::iter(keys).map(rehearse).buffered(site.setup.workers);
        while let Some((rehearsed, key)) = results.next().await {
            let Rehearsed { writes, error, .. } = rehearsed
                .unwrap_or_else(|error| Rehearsed { error: Some(error.to_string()), ..Default::default() });
            if !writes.is_empty() || error.is_some() {
                let weigh = |write: Intent| {
                    let pods = pods_under(&everything, &write.object);
                    (write, pods)
                };
                let (pods, writes) = (pods_under(&everything, &key), writes.into_iter().map(weigh).collect());
                forecast.findings.push(KeyForecast { controller: site.name, key, pods, writes, error });
            }
        }
    }
    forecast
}

fn pods_under(everything: &Everything, key: &Key) -> usize {
    let (mut unvisited, mut seen, mut pods) = (Vec::from_iter(everything.at(key)), HashSet::new(), 0);
    while let Some(owner) = unvisited.pop() {
        for dependent in everything.dependents(&owner).into_iter().filter(|it| seen.insert(it.uid.clone())) {
            pods += usize::from(dependent.resource.group().is_empty() && dependent.resource.kind() == "Pod");
            unvisited.push(dependent);
        }
    }
    pods
}
