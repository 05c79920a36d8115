//! Keeps each ResourceQuota's status in line with its spec and with what its namespace holds.
//!
//! The counterpart of KCM's `resourcequota-controller`. It differs on purpose in four ways:
//!
//! - Usage that admission has charged is not released before the object has had time to appear; see [`usage_entry`].
//! - The charge for a creation that then failed is released within seconds, not at the next resync.
//! - So is the charge for a pod that is still terminating long after its grace period.
//! - A name that cannot be counted gets an Event.

mod charge;
mod devices;
mod measure;
#[cfg(test)]
mod tests;
mod usage_entry;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{
    Cache, CacheFreshness, Controller, ControllerDefinition, Error, Event, Failure, Key, Kind, Meta,
    MetadataCache, Object, Reader, ReconcileRequest, Resource, Setup, Text, Uid, Verb, Writer,
};
use tracing::warn;

pub use self::charge::charge_quota;
use self::measure::{CLAIMS, DEVICE_CLAIMS, GroupResource, PODS, QuotaResource, SERVICES, ScopedObjects};
use self::usage_entry::{MAX_STORE_DELAY, UsageEntry};
use super::DISCOVERY_AGE;
use crate::events::EventDeduplicator;
use crate::features::{FeatureGates, Features};
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::quota::{QuotaStatus, ResourceQuota};
use crate::views::resource_claim::{DeviceClass, ResourceClaim};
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

pub fn definition(settings: &QuotaSettings, gates: FeatureGates) -> ControllerDefinition {
    let period = settings.sync_period;
    ControllerDefinition::new("resourcequota-controller", move |setup| {
        if !period.is_zero() {
            setup.resync(period);
        }
        Quotas::new(setup, gates)
    })
}

#[derive(Default)]
struct Quotas {
    quotas: Cache<ResourceQuota>,
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
    services: Cache<Service>,
    device_claims: Cache<ResourceClaim>,
    device_classes: Cache<DeviceClass>,
    everything: MetadataCache,
    gates: FeatureGates,
}

#[derive(Default)]
struct Facts {
    /// The served resources that the quota counts.
    resources: Vec<Resource>,
    /// The quota's names for which a live check has just shown the caches to be current.
    confirmed_live: BTreeSet<Text>,
}

/// What one reconcile hands to the next.
#[derive(Clone, Debug, Default)]
struct UsageHistory {
    quota: Uid,
    entries: BTreeMap<Text, UsageEntry>,
    /// The Events about names that cannot be counted.
    events: EventDeduplicator,
}

#[derive(Debug)]
struct Plan {
    quota: Arc<Object<ResourceQuota>>,
    status: QuotaStatus,
    history: UsageHistory,
    events: Vec<Event>,
    requeue: Option<Timestamp>,
}

impl Quotas {
    fn new(setup: &mut Setup, gates: FeatureGates) -> Self {
        setup.requires::<ResourceQuota>(&[Verb::UPDATE_STATUS]);
        let quotas = setup.reconciles::<ResourceQuota>();
        let (all, features) = (quotas.clone(), gates.live(setup));
        // Enqueues the quotas that count objects like this one.
        let enqueue = move |object: &Meta, keys: &mut Vec<Key>| {
            let mut quotas = all.in_namespace(&object.namespace);
            quotas.retain(|quota| counts(quota, source_of(&object.resource), features()));
            keys.extend(quotas.iter().map(|quota| quota.meta.key()));
        };
        let enqueue_quotas = enqueue.clone();
        let everything = setup.watches_everything(move |change, _, keys| {
            if let (Some(object), None) | (None, Some(object)) = (change.old, change.new) {
                enqueue_quotas(object, keys);
            }
        });
        let enqueue_quotas = enqueue.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            let Some((_, pod)) = change.old.zip(change.new) else { return };
            if change.alters(|it| (it.is_finished(), it.meta.deleted, it.spec.active_deadline_seconds))
                || change.alters(|it| (&it.spec.containers, &it.spec.init_containers, &it.spec.resources))
                || change.alters(|it| (&it.status.container_statuses, &it.status.init_container_statuses))
                || change.alters(|it| it.cannot_resize())
            {
                enqueue_quotas(&pod.meta, keys);
            }
        });
        let (claims, services) = (on_update(setup, enqueue.clone()), on_update(setup, enqueue));
        let (all, features) = (quotas.clone(), gates.live(setup));
        let device_classes = setup.watches::<DeviceClass>(move |change, keys| {
            if change.alters(|class| &class.spec.extended_resource_name) {
                keys.extend(
                    all.all()
                        .iter()
                        .filter(|it| counts(it, DEVICE_CLAIMS, features()))
                        .map(|it| it.meta.key()),
                );
            }
        });
        // Most quotas have no use for these, and must not wait for them.
        setup.works_without_listing::<ResourceClaim>();
        setup.works_without_listing::<DeviceClass>();
        Self {
            quotas,
            pods,
            claims,
            services,
            device_claims: setup.reads(),
            device_classes,
            everything,
            gates,
        }
    }
}

fn on_update<K: Kind>(
    setup: &mut Setup,
    enqueue: impl Fn(&Meta, &mut Vec<Key>) + Send + Sync + 'static,
) -> Cache<K> {
    setup.watches::<K>(move |change, keys| {
        if let Some((_, object)) = change.old.zip(change.new) {
            enqueue(&object.meta, keys);
        }
    })
}

fn source_of(resource: &Resource) -> GroupResource<'_> {
    (resource.plural(), resource.group())
}

fn is_counted_in(name: &str, source: GroupResource, features: Features) -> bool {
    QuotaResource::of(name, features).is_some_and(|measure| measure.counts(source))
}

fn counts(quota: &ResourceQuota, source: GroupResource, features: Features) -> bool {
    quota.spec.hard.keys().any(|name| is_counted_in(name, source, features))
}

fn history<'a>(request: &'a ReconcileRequest, quota: &Meta) -> Option<&'a UsageHistory> {
    request.memory::<UsageHistory>().filter(|history| history.quota == quota.uid)
}

impl Controller for Quotas {
    type Facts = Facts;
    type Plan = Option<Plan>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Facts, Error> {
        let mut facts = Facts::default();
        let Some(quota) = self.quotas.at(&request.key) else { return Ok(facts) };
        let (namespace, history) = (&quota.meta.namespace, history(request, &quota.meta));
        if history.is_none() {
            live.catch_up(CacheFreshness::Predecessor).await?;
        }
        // A first count needs a live check too, because one that is too low would admit too much.
        let needs_live_check = |name: &&Text| {
            let due = history.and_then(|history| history.entries.get(*name)?.due());
            !quota.status.used.contains_key(*name) || due.is_some_and(|due| due <= request.now)
        };
        let (features, mut unconfirmed) = (self.gates.of(request), Vec::new());
        for served in live.discover(DISCOVERY_AGE).await?.resources() {
            let (resource, source) = (&served.resource, source_of(&served.resource));
            if !resource.is_namespaced() || !counts(&quota, source, features) {
                continue;
            }
            facts.resources.push(resource.clone());
            let names = quota.spec.hard.keys().filter(|name| is_counted_in(name, source, features));
            let names: Vec<_> = names.filter(needs_live_check).cloned().collect();
            if !names.is_empty() && self.everything.count(resource, namespace).is_some() {
                // One resource that cannot be listed must not hold up the others.
                match live.catch_up_in(resource, namespace).await {
                    Ok(()) => facts.confirmed_live.extend(names),
                    Err(error) => {
                        warn!(cause = ?error.to_string(), "cannot check a quota's count");
                        unconfirmed.extend(names);
                    }
                }
            }
        }
        facts.confirmed_live.retain(|name| !unconfirmed.contains(name));
        Ok(facts)
    }

    fn plan(&self, request: &ReconcileRequest, facts: Facts) -> Result<Option<Plan>, Error> {
        let Some(quota) = self.quotas.at(&request.key) else { return Ok(None) };
        let (namespace, scopes, now) = (&quota.meta.namespace, quota.spec.scopes(), request.now);
        let resource =
            |source: GroupResource| facts.resources.iter().find(|it| source_of(it) == source).cloned();
        let objects = |source: GroupResource| self.everything.count(&resource(source)?, namespace);
        let features = self.gates.of(request);
        let has_device_claims = resource(DEVICE_CLAIMS).is_some_and(|it| it.version() == "v1");
        let mut scoped = ScopedObjects {
            pods: counted(&self.pods, &quota, PODS, features),
            claims: counted(&self.claims, &quota, CLAIMS, features),
            services: counted(&self.services, &quota, SERVICES, features),
            device_claims: (!has_device_claims || objects(DEVICE_CLAIMS).is_some())
                .then(|| counted(&self.device_claims, &quota, DEVICE_CLAIMS, features)),
            device_classes: (!has_device_claims
                || self.everything.count(&DeviceClass::resource(), namespace).is_some())
            .then_some(&self.device_classes),
            features,
            objects: &objects,
            is_scoped: !scopes.is_empty(),
            now,
        };
        scoped.pods.retain(|pod| scopes.iter().all(|scope| measure::pod_is_in(scope, pod)));
        scoped.claims.retain(|claim| scopes.iter().all(|scope| measure::claim_is_in(scope, claim)));

        let before = history(request, &quota.meta).cloned().unwrap_or_default();
        let mut history = UsageHistory { quota: quota.meta.uid.clone(), ..UsageHistory::default() };
        let mut status = QuotaStatus { hard: quota.spec.hard.clone(), ..QuotaStatus::default() };
        let mut requeues = Vec::from_iter(scoped.next_grace_end());
        let soon = now.checked_add(MAX_STORE_DELAY)?;
        for name in quota.spec.hard.keys() {
            let (measure, used) = (QuotaResource::of(name, features), quota.status.used.get(name).copied());
            let confirmed_live = facts.confirmed_live.contains(name);
            let count = measure.and_then(|it| scoped.usage(it)).filter(|_| used.is_some() || confirmed_live);
            if let Some(count) = count {
                let entry = before.entries.get(name).copied().unwrap_or_default();
                let entry = entry.next(used.unwrap_or_default(), count, confirmed_live, now);
                requeues.extend(entry.due().map(|due| if due > now { due } else { soon }));
                status.used.insert(name.clone(), entry.used);
                history.entries.insert(name.clone(), entry);
                continue;
            }
            status.used.extend(used.map(|used| (name.clone(), used)));
            // A newly served resource without objects triggers no reconcile, so poll. That costs no request.
            requeues.extend(measure.map(|_| soon));
            if used.is_none() && measure.is_none_or(|it| resource(it.source()).is_none()) {
                let message = format!(
                    "Cannot count {name:?}, as it names nothing that this cluster serves in namespaces; \
                     objects are counted as count/PLURAL.GROUP, and extended resources as requests.NAME"
                );
                history.events.add(
                    Some(&before.events),
                    &quota.meta,
                    Event::warning("UnknownResource", message),
                );
            }
        }
        let events = history.events.take_unsent().into_iter().map(|(_, event)| event).collect();
        Ok(Some(Plan { status, history, events, requeue: requeues.into_iter().min(), quota: quota.clone() }))
    }

    async fn execute(&self, plan: Option<Plan>, writer: &Writer) -> Result<(), Error> {
        let Some(Plan { quota, status, mut history, events, requeue }) = plan else { return Ok(()) };
        events.into_iter().for_each(|event| writer.record_event(&quota.meta, event));
        requeue.into_iter().for_each(|time| writer.requeue_at(time));
        let outcome = writer.update_status(&quota, &status).await;
        if let Err(error) = &outcome {
            for (name, entry) in &mut history.entries {
                // If the write may have landed, measure the next rise from the lower value.
                let read = quota.status.used.get(name).copied().unwrap_or_default();
                entry.used = if error.is(Failure::Conflict) { read } else { read.min(entry.used) };
            }
        }
        writer.remember(history);
        Ok(outcome.map(drop)?)
    }
}

/// The namespace's objects, if the quota has a use for them.
fn counted<K: Kind>(
    cache: &Cache<K>,
    quota: &Object<ResourceQuota>,
    source: GroupResource,
    features: Features,
) -> Vec<Arc<Object<K>>> {
    if counts(quota, source, features) { cache.in_namespace(&quota.meta.namespace) } else { Vec::new() }
}
