//! Lists the pods of each Service that has a selector in EndpointSlices.
//!
//! The counterpart of KCM's `endpointslice-controller`. The deliberate differences:
//!
//! - Under backlog, placeholders and additions wait for the pods that are still starting.
//! - A node's arrival, removal or new zone, and an edit of a slice, take effect at once and not at the
//!   Service's next change.
//! - The slices of a deleted Service go without waiting for the garbage collector.
//! - Hints for nodes go when `Auto` takes over from `PreferSameNode`. KCM keeps them until it next writes.
//! - An Event about a lasting state is sent when that state begins, not at every reconcile.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Key, Kind, Namespace, ReconcileRequest, Text,
    Verb, Writer,
};

use super::hints::{self, ZoneShares, capacity_of, zone_of};
use super::objects::{Endpoint, EndpointConditions, EndpointSlice};
use super::pack::pack;
use super::service_pods::{ServicePods, Urgency, services_of, watch_pods};
use super::slices::{self, Annotations, ManagedBy, Slice, SliceContent, SliceMetadata, SliceWrites};
use super::write_history::WriteHistory;
use crate::Settings;
use crate::views::address::IpFamily;
use crate::views::node::Node;
use crate::views::pod::{ON_NODE, Pod};
use crate::views::service::{Service, WITH_AUTO_HINTS, wants_auto_hints};

const MANAGER: ManagedBy = ManagedBy("endpointslice-controller.k8s.io");
const HINTS_ON: &str = "TopologyAwareHintsEnabled";
const HINTS_OFF: &str = "TopologyAwareHintsDisabled";

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let limit = settings.slice_limits.per_slice.into();
    ControllerDefinition::new("endpointslice-controller", move |setup| {
        setup.requires::<Service>(&[Verb::GET]);
        let services = setup.reconciles::<Service>();
        let pods = watch_pods(setup, services.clone());
        let shares = ZoneSharesCache::default();
        let nodes = setup.watches::<Node>({
            let (services, pods, shares) = (services.clone(), pods.clone(), shares.clone());
            move |change, keys| {
                if change.alters(capacity_of) {
                    shares.forget();
                    keys.extend(services.find(&WITH_AUTO_HINTS, &()).iter().map(|it| it.meta.key()));
                }
                if let Some(node) = change.sides().next().filter(|_| change.alters(zone_of)) {
                    let residents = pods.find(&ON_NODE, node.meta.name.as_str());
                    keys.extend(residents.iter().flat_map(|pod| services_of(&services, pod)));
                }
            }
        });
        EndpointSlices {
            slices: MANAGER.watch(setup, Service::resource()),
            services,
            pods,
            nodes,
            shares,
            limit,
        }
    })
    .event_source("endpoint-slice-controller")
}

/// The zones' shares, worked out once for each change of the nodes and not for each reconcile.
#[derive(Clone, Default)]
pub(super) struct ZoneSharesCache(Arc<Mutex<Option<Arc<ZoneShares>>>>);

impl ZoneSharesCache {
    fn forget(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn get(&self, nodes: &Cache<Node>) -> Arc<ZoneShares> {
        let mut shares = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        shares.get_or_insert_with(|| ZoneShares::of(nodes.all().iter().map(|node| &**node)).into()).clone()
    }
}

pub(super) struct EndpointSlices {
    pub services: Cache<Service>,
    pub pods: Cache<Pod>,
    pub nodes: Cache<Node>,
    pub slices: Cache<EndpointSlice>,
    pub shares: ZoneSharesCache,
    pub limit: usize,
}

#[derive(Debug)]
pub(super) enum Plan {
    /// The Service has no selector, so this controller does not manage its endpoints.
    Ignore,
    /// The Service is not in the cache. Its slices are deleted if a live read does not find it either.
    DeleteIfOwnerIsGone(Key, Vec<Slice>),
    Sync(Box<SliceSync>),
}

#[derive(Debug)]
pub(super) struct SliceSync {
    pub metadata: SliceMetadata,
    pub changes: SliceWrites,
    pub urgency: Urgency,
    pub events: Vec<Event>,
    write_history: WriteHistory,
}

impl Controller for EndpointSlices {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Plan, Error> {
        let mut slices = MANAGER.slices(&self.slices, &request.key);
        let Some(service) = self.services.at(&request.key) else {
            let services = self.services.resource();
            slices.retain(|slice| {
                slice.meta.owners.len() == 1
                    && slice.meta.controller_key(services).as_ref() == Some(&request.key)
            });
            return Ok(Plan::DeleteIfOwnerIsGone(request.key.clone(), slices));
        };
        let Some(service_pods) = ServicePods::of(service, &self.pods) else { return Ok(Plan::Ignore) };
        let service = &service_pods.service.meta;
        let mut metadata = SliceMetadata {
            owner: service.clone(),
            labels: service_pods.labels(&MANAGER.labels_for(&request.key)),
            annotations: Annotations::WithTriggerTime(Some(service.created)),
        };
        let (slices, not_owned): (Vec<_>, Vec<_>) =
            slices.into_iter().partition(|it| metadata.owns(&it.meta));

        let (write_history, mut events) = (WriteHistory::of(request), Vec::new());
        let mut wanted = self.contents(&service_pods, &request.key, &mut events);
        for &family in service_pods.service.families() {
            events.extend(self.hint(&service_pods, family, &slices, &mut wanted, &write_history));
            if !wanted.iter().any(|content| content.family == family) {
                wanted.push(SliceContent { family, ports: Default::default(), endpoints: Vec::new() });
            }
        }
        let mut changes = pack(&slices, &wanted, &metadata, self.limit);
        // While the Service is being deleted, a slice without an owner is one that was orphaned on purpose.
        changes.deletions.extend(not_owned.into_iter().filter(|_| !service.is_terminating()));

        let adds = !changes.is_empty() && only_adds(&changes, &metadata);
        let urgency = if adds { service_pods.urgency_of_additions(request.now) } else { Urgency::Now };
        if !slices.is_empty() {
            metadata.annotations = Annotations::WithTriggerTime(cause(&changes, &service_pods));
        }
        Ok(Plan::Sync(Box::new(SliceSync { metadata, changes, urgency, events, write_history })))
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        let SliceSync { metadata, changes, urgency, events, write_history } = match plan {
            Plan::Ignore => return Ok(()),
            Plan::DeleteIfOwnerIsGone(key, slices) => {
                return Ok(slices::delete_if_absent(self.services.resource(), &key, &slices, writer).await?);
            }
            Plan::Sync(sync) => *sync,
        };
        if urgency.defers(writer) {
            write_history.carry_over(writer);
            return Ok(());
        }
        let result = changes.apply(&metadata, &write_history, writer).await;
        if let Some(error) = result.as_ref().err().filter(|error| !error.is_routine()) {
            writer.record_event(&metadata.owner, failure(&metadata.owner.key(), error));
        }
        events.into_iter().for_each(|event| write_history.add_event(&metadata.owner, event));
        write_history.save(writer);
        Ok(result?)
    }
}

impl EndpointSlices {
    /// The Service's endpoints, without hints.
    fn contents(&self, service_pods: &ServicePods, key: &Key, events: &mut Vec<Event>) -> Vec<SliceContent> {
        let publish = service_pods.service.spec.publish_not_ready_addresses;
        let mut zones = HashMap::new();
        let mut on_missing_node = None;
        let mut contents = Vec::new();
        for (ports, pods) in service_pods.by_ports() {
            for &family in service_pods.service.families() {
                let mut endpoints = Vec::with_capacity(pods.len());
                for &pod in &pods {
                    let node = pod.spec.node_name.as_ref();
                    let zone = zones.entry(node).or_insert_with(|| self.zone(node?));
                    if zone.is_none() && !publish {
                        on_missing_node.get_or_insert(pod);
                        continue;
                    }
                    let (serving, terminating) = (pod.is_ready(), pod.meta.is_terminating());
                    endpoints.extend(service_pods.address(pod, family).map(|address| Endpoint {
                        addresses: [address.ip],
                        conditions: EndpointConditions {
                            ready: Some(publish || serving && !terminating),
                            serving: Some(serving),
                            terminating: Some(terminating),
                        },
                        hostname: address.hostname,
                        node_name: address.node_name,
                        zone: zone.clone().flatten(),
                        target_ref: address.target_ref,
                        hints: None,
                    }));
                }
                if !endpoints.is_empty() {
                    contents.push(SliceContent { family, ports: ports.clone(), endpoints });
                }
            }
        }
        events.extend(on_missing_node.map(|pod| {
            let (name, node) = (&pod.meta.name, pod.spec.node_name.as_deref().unwrap_or_default());
            let service = format!("{}/{}", key.namespace, key.name);
            failure(key, &format!("skipping Pod {name} for Service {service}: Node {node} Not Found"))
        }));
        contents
    }

    /// `None` if there is no such node, else its zone if it has one.
    fn zone(&self, node: &Text) -> Option<Option<Text>> {
        let node = self.nodes.get(&Namespace::default(), &node.as_str().into())?;
        Some(zone_of(&node).map(Into::into))
    }

    /// Puts hints on the endpoints of one family, and returns the Event about them, if any.
    fn hint(
        &self,
        service_pods: &ServicePods,
        family: IpFamily,
        slices: &[Slice],
        wanted: &mut [SliceContent],
        write_history: &WriteHistory,
    ) -> Option<Event> {
        let endpoints = wanted.iter_mut().filter(|it| it.family == family).flat_map(|it| &mut it.endpoints);
        let mut ready: Vec<_> = endpoints.filter(|endpoint| endpoint.is_ready()).collect();
        let words = |text: &str| format!("{text}, addressType: {family}");
        let enabled = || Event::normal(HINTS_ON, words("Topology Aware Hints has been enabled"));
        if !wants_auto_hints(&service_pods.service) {
            hints::prefer_same_place(service_pods.service.spec.traffic_distribution.as_deref(), &mut ready);
            let was_on = write_history.had_event(&service_pods.service.meta, enabled);
            return was_on
                .then(|| Event::warning(HINTS_OFF, words("Topology Aware Hints has been disabled")));
        }
        let listed = slices.iter().filter(|slice| slice.address_type == family).flat_map(|it| &it.endpoints);
        let before = listed
            .filter(|endpoint| endpoint.is_ready())
            .filter_map(|it| Some((it.identity(), &it.hints.as_ref()?.for_zones.first()?.name)));
        Some(match hints::distribute_by_cpu(&self.shares.get(&self.nodes), &before.collect(), &mut ready) {
            Ok(()) => enabled(),
            Err(why) => Event::warning(HINTS_OFF, words(&why.to_string())),
        })
    }
}

/// Whether the writes only add endpoints or make them ready, so that they may be delayed.
fn only_adds(changes: &SliceWrites, metadata: &SliceMetadata) -> bool {
    let grows = |slice: &Slice, content: &SliceContent| {
        let kept = |(old, new): (&Endpoint, &Endpoint)| {
            old == new || old.identity() == new.identity() && !old.is_ready() && new.is_ready()
        };
        metadata.is_on(&slice.meta)
            && (slice.endpoints.is_empty() || slice.ports == content.ports)
            && slice.endpoints.len() <= content.endpoints.len()
            && slice.endpoints.iter().zip(&content.endpoints).all(kept)
    };
    let harmless =
        |(slice, content): &(Option<Slice>, SliceContent)| slice.as_ref().is_none_or(|it| grows(it, content));
    changes.deletions.is_empty() && changes.writes.iter().all(harmless)
}

/// The trigger time of these writes: the earliest readiness change among the pods that are added or whose readiness
/// changed.
fn cause(changes: &SliceWrites, service_pods: &ServicePods) -> Option<jiff::Timestamp> {
    let touched = changes.writes.iter().filter_map(|(slice, _)| slice.as_ref()).chain(&changes.deletions);
    let known: HashSet<_> =
        touched.flat_map(|slice| &slice.endpoints).map(|it| (it.identity(), it.conditions.serving)).collect();
    let written = changes.writes.iter().flat_map(|(_, content)| &content.endpoints);
    let changed = written.filter(|it| !known.contains(&(it.identity(), it.conditions.serving)));
    service_pods.earliest_transition(&changed.filter_map(|endpoint| endpoint.identity().1).collect())
}

fn failure(service: &Key, cause: &impl std::fmt::Display) -> Event {
    let Key { namespace, name, .. } = service;
    let message = format!("Error updating Endpoint Slices for Service {namespace}/{name}: {cause}");
    Event::warning("FailedToUpdateEndpointSlices", message)
}
