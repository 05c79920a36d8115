//! Keeps each ResourceQuota's status in line with its spec and with what its namespace holds.
//!
//! The counterpart of KCM's `resourcequota-controller`. It differs on purpose in four ways:
//!
//! - Usage that admission has charged is not released before the object has had time to show; see
//!   [`ledger`].
//! - The charge for a creation that then failed is released within seconds, not at the next resync.
//! - So is that of a pod that has outstayed its grace period.
//! - A name that cannot be counted gets an Event.

mod ledger;
mod measure;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::resource::v1::ResourceClaim;
use shoal_actors::{
    Cache, CatchUp, Controller, Definition, Error, Event, Everything, Failure, Key, Kind, Meta, Object, Pass,
    Reader, Resource, Setup, Text, Uid, Writer,
};
use tracing::warn;

use self::ledger::{Line, STORAGE_TIME};
use self::measure::{CLAIMS, DEVICE_CLAIMS, Inventory, Measure, PODS, SERVICES, Source};
use super::DISCOVERY_AGE;
use crate::events::EventDeduplicator;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::quota::{QuotaStatus, ResourceQuota};
use crate::views::service::Service;

/// The tuning of the ResourceQuota controller.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuotaSettings {
    /// How often every quota is counted again, whether or not anything changed.
    pub sync_period: Duration,
}

impl Default for QuotaSettings {
    fn default() -> Self {
        Self { sync_period: Duration::from_mins(5) }
    }
}

pub fn definition(settings: &QuotaSettings) -> Definition {
    let period = settings.sync_period;
    Definition::new("resourcequota-controller", move |setup| {
        if !period.is_zero() {
            setup.resync(period);
        }
        Quotas::new(setup)
    })
}

#[derive(Default)]
struct Quotas {
    quotas: Cache<ResourceQuota>,
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    services: Cache<Service>,
    everything: Everything,
}

#[derive(Default)]
struct Facts {
    /// The served resources that the quota counts.
    resources: Vec<Resource>,
    /// The names whose objects the caches were just seen to hold.
    looked: BTreeSet<Text>,
    device_claims: Option<Vec<ResourceClaim>>,
}

/// What one pass hands to the next.
#[derive(Clone, Debug, Default)]
struct Books {
    quota: Uid,
    lines: BTreeMap<Text, Line>,
    /// The names that were reported as impossible to count.
    events: EventDeduplicator,
}

#[derive(Debug)]
struct Plan {
    quota: Arc<Object<ResourceQuota>>,
    status: QuotaStatus,
    books: Books,
    events: Vec<Event>,
    wake: Option<Timestamp>,
}

impl Quotas {
    fn new(setup: &mut Setup) -> Self {
        setup.needs::<ResourceQuota>(&["update status"]);
        let quotas = setup.reconciles::<ResourceQuota>();
        let all = quotas.clone();
        let everything = setup.watches_everything(move |change, _, keys| {
            if let (Some(object), None) | (None, Some(object)) = (change.old, change.new) {
                counting(&all, object, keys);
            }
        });
        let all = quotas.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            let Some((_, pod)) = change.old.zip(change.new) else { return };
            if change.alters(|it| (it.is_finished(), it.meta.deleted, it.spec.active_deadline_seconds))
                || change.alters(|it| (&it.spec.containers, &it.spec.init_containers, &it.spec.resources))
                || change.alters(|it| (&it.status.container_statuses, &it.status.init_container_statuses))
                || change.alters(|it| it.cannot_resize())
            {
                counting(&all, &pod.meta, keys);
            }
        });
        let (claims, services) = (on_update(setup, &quotas), on_update(setup, &quotas));
        Self { quotas, pods, claims, services, everything }
    }
}

fn on_update<K: Kind>(setup: &mut Setup, quotas: &Cache<ResourceQuota>) -> Cache<K> {
    let quotas = quotas.clone();
    setup.watches::<K>(move |change, keys| {
        if let Some((_, object)) = change.old.zip(change.new) {
            counting(&quotas, &object.meta, keys);
        }
    })
}

/// Adds the quotas that count objects like this one.
fn counting(quotas: &Cache<ResourceQuota>, object: &Meta, keys: &mut Vec<Key>) {
    let mut quotas = quotas.in_namespace(&object.namespace);
    quotas.retain(|quota| counts(quota, source_of(&object.resource)));
    keys.extend(quotas.iter().map(|quota| quota.meta.key()));
}

fn source_of(resource: &Resource) -> Source<'_> {
    (resource.plural(), resource.group())
}

fn is_counted_in(name: &str, source: Source) -> bool {
    Measure::of(name).is_some_and(|measure| measure.source() == source)
}

fn counts(quota: &ResourceQuota, source: Source) -> bool {
    quota.spec.hard.keys().any(|name| is_counted_in(name, source))
}

fn books<'a>(pass: &'a Pass, quota: &Meta) -> Option<&'a Books> {
    pass.memory::<Books>().filter(|books| books.quota == quota.uid)
}

impl Controller for Quotas {
    type Facts = Facts;
    type Plan = Option<Plan>;

    async fn observe(&self, pass: &Pass, live: &Reader) -> Result<Facts, Error> {
        let mut facts = Facts::default();
        let Some(quota) = self.quotas.at(&pass.key) else { return Ok(facts) };
        let (namespace, books) = (&quota.meta.namespace, books(pass, &quota.meta));
        if books.is_none() {
            live.catch_up(CatchUp::Predecessor).await?;
        }
        // A first count that is too low would admit too much, just as a hasty release would.
        let wants_look = |name: &&Text| {
            let due = books.and_then(|books| books.lines.get(*name)?.due());
            !quota.status.used.contains_key(*name) || due.is_some_and(|due| due <= pass.now)
        };
        for served in live.discover(DISCOVERY_AGE).await?.resources() {
            let (resource, source) = (&served.resource, source_of(&served.resource));
            if !resource.is_namespaced() || !counts(&quota, source) {
                continue;
            }
            facts.resources.push(resource.clone());
            let names = quota.spec.hard.keys().filter(|name| is_counted_in(name, source));
            let names: Vec<_> = names.filter(wants_look).cloned().collect();
            if !names.is_empty() && self.everything.count(resource, namespace).is_some() {
                // One resource that cannot be listed must not hold up the others.
                match live.catch_up_in(resource, namespace).await {
                    Ok(()) => facts.looked.extend(names),
                    Err(error) => warn!(cause = ?error.to_string(), "cannot check a quota's count"),
                }
            }
            let has_devices = |name: &Text| matches!(Measure::of(name), Some(Measure::Devices(_)));
            if source == DEVICE_CLAIMS && quota.spec.hard.keys().any(has_devices) {
                // Read live, as a view would stall every quota in a cluster that has this API switched off.
                let path = ["apis", source.1, "v1", "namespaces", namespace, source.0];
                facts.device_claims = Some(live.read::<k8s_openapi::List<_>>(&path, &[]).await?.items);
            }
        }
        Ok(facts)
    }

    fn plan(&self, pass: &Pass, facts: Facts) -> Result<Option<Plan>, Error> {
        let Some(quota) = self.quotas.at(&pass.key) else { return Ok(None) };
        let (namespace, scopes, now) = (&quota.meta.namespace, quota.spec.scopes(), pass.now);
        let resource = |source: Source| facts.resources.iter().find(|it| source_of(it) == source).cloned();
        let objects = |source: Source| self.everything.count(&resource(source)?, namespace);
        let mut inventory = Inventory {
            pods: counted(&self.pods, &quota, PODS),
            claims: counted(&self.claims, &quota, CLAIMS),
            services: counted(&self.services, &quota, SERVICES),
            device_claims: facts.device_claims,
            objects: &objects,
            is_scoped: !scopes.is_empty(),
            now,
        };
        inventory.pods.retain(|pod| scopes.iter().all(|scope| measure::pod_is_in(scope, pod)));
        inventory.claims.retain(|claim| scopes.iter().all(|scope| measure::claim_is_in(scope, claim)));

        let before = books(pass, &quota.meta).cloned().unwrap_or_default();
        let mut books = Books { quota: quota.meta.uid.clone(), ..Books::default() };
        let mut status = QuotaStatus { hard: quota.spec.hard.clone(), ..QuotaStatus::default() };
        let mut wakes = Vec::from_iter(inventory.next_loss());
        let soon = now.checked_add(STORAGE_TIME)?;
        for name in quota.spec.hard.keys() {
            let (measure, used) = (Measure::of(name), quota.status.used.get(name).copied());
            let looked = facts.looked.contains(name);
            let count = measure.and_then(|it| inventory.usage(it)).filter(|_| used.is_some() || looked);
            if let Some(count) = count {
                let line = before.lines.get(name).copied().unwrap_or_default();
                let line = line.next(used.unwrap_or_default(), count, looked, now);
                wakes.extend(line.due().map(|due| if due > now { due } else { soon }));
                status.used.insert(name.clone(), line.used);
                books.lines.insert(name.clone(), line);
                continue;
            }
            status.used.extend(used.map(|used| (name.clone(), used)));
            // A new resource with no objects yet triggers nothing. Looking again costs no request.
            wakes.extend(measure.map(|_| soon));
            if used.is_none() && measure.is_none_or(|it| resource(it.source()).is_none()) {
                let message = format!(
                    "Cannot count {name:?}, as it names nothing that this cluster serves in namespaces; \
                     objects are counted as count/PLURAL.GROUP, and extended resources as requests.NAME"
                );
                books.events.add(
                    Some(&before.events),
                    &quota.meta,
                    Event::warning("UnknownResource", message),
                );
            }
        }
        let events = books.events.take_unsent().into_iter().map(|(_, event)| event).collect();
        Ok(Some(Plan { status, books, events, wake: wakes.into_iter().min(), quota: quota.clone() }))
    }

    async fn execute(&self, plan: Option<Plan>, writer: &Writer) -> Result<(), Error> {
        let Some(Plan { quota, status, mut books, events, wake }) = plan else { return Ok(()) };
        events.into_iter().for_each(|event| writer.record(&quota.meta, event));
        wake.into_iter().for_each(|time| writer.requeue_at(time));
        let outcome = writer.update_status(&quota, &status).await;
        if let Err(error) = &outcome {
            for (name, line) in &mut books.lines {
                // If the write may have landed, measure the next rise from the lower figure.
                let read = quota.status.used.get(name).copied().unwrap_or_default();
                line.used = if error.is(Failure::Conflict) { read } else { read.min(line.used) };
            }
        }
        writer.remember(books);
        Ok(outcome.map(drop)?)
    }
}

/// The namespace's objects, if the quota has a use for them.
fn counted<K: Kind>(cache: &Cache<K>, quota: &Object<ResourceQuota>, source: Source) -> Vec<Arc<Object<K>>> {
    if counts(quota, source) { cache.in_namespace(&quota.meta.namespace) } else { Vec::new() }
}
