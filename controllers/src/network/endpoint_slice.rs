//! Lists the pods of each Service that has a selector in EndpointSlices.
//!
//! The counterpart of KCM's `endpointslice-controller`. The deliberate differences:
//!
//! - Under backlog, placeholders and additions wait for the pods that are still starting.
//! - A node's arrival, removal or new zone, and an edit of a slice, take effect at once and not at the
//!   Service's next change.
//! - The slices of a deleted Service go without waiting for the garbage collector.
//! - Hints for nodes go when `Auto` takes over from `PreferSameNode`. KCM keeps them until it next writes.
//! - An Event about a lasting state is sent when that state begins, not at every pass.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use shoal_actors::{Cache, Controller, Definition, Error, Event, Key, Kind, Namespace, Pass, Text, Writer};

use super::hints::{self, Shares, capacity_of, zone_of};
use super::members::{Members, Urgency, services_of, watch_pods};
use super::memo::Memo;
use super::objects::{Conditions, Endpoint, EndpointSlice};
use super::pack::pack;
use super::slices::{self, Annotations, Changes, Content, Header, Manager, Slice};
use crate::Settings;
use crate::views::address::Family;
use crate::views::node::Node;
use crate::views::pod::{ON_NODE, Pod};
use crate::views::service::{Service, WITH_AUTO_HINTS, wants_auto_hints};

const MANAGER: Manager = Manager("endpointslice-controller.k8s.io");
const HINTS_ON: &str = "TopologyAwareHintsEnabled";
const HINTS_OFF: &str = "TopologyAwareHintsDisabled";

pub fn definition(settings: &Settings) -> Definition {
    let limit = settings.slice_limits.per_slice.into();
    Definition::new("endpointslice-controller", move |setup| {
        setup.needs::<Service>(&["get"]);
        let services = setup.reconciles::<Service>();
        let pods = watch_pods(setup, services.clone());
        let shares = SharesCache::default();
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
        Slicer { slices: MANAGER.watch(setup, Service::resource()), services, pods, nodes, shares, limit }
    })
    .event_source("endpoint-slice-controller")
}

/// The zones' shares, worked out once for each change of the nodes and not for each pass.
#[derive(Clone, Default)]
pub(super) struct SharesCache(Arc<Mutex<Option<Arc<Shares>>>>);

impl SharesCache {
    fn forget(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn get(&self, nodes: &Cache<Node>) -> Arc<Shares> {
        let mut shares = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        shares.get_or_insert_with(|| Shares::of(nodes.all().iter().map(|node| &**node)).into()).clone()
    }
}

pub(super) struct Slicer {
    pub services: Cache<Service>,
    pub pods: Cache<Pod>,
    pub nodes: Cache<Node>,
    pub slices: Cache<EndpointSlice>,
    pub shares: SharesCache,
    pub limit: usize,
}

#[derive(Debug)]
pub(super) enum Plan {
    /// The Service's endpoints are someone else's business.
    Ignore,
    /// The cache lacks the Service, which these slices seem to have outlived.
    Leftovers(Key, Vec<Slice>),
    Keep(Box<Upkeep>),
}

#[derive(Debug)]
pub(super) struct Upkeep {
    pub header: Header,
    pub changes: Changes,
    pub urgency: Urgency,
    pub events: Vec<Event>,
    memo: Memo,
}

impl Controller for Slicer {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, pass: &Pass, (): ()) -> Result<Plan, Error> {
        let mut slices = MANAGER.slices(&self.slices, &pass.key);
        let Some(service) = self.services.at(&pass.key) else {
            let services = self.services.resource();
            slices.retain(|it| {
                it.meta.owners.len() == 1 && it.meta.controller_key(services).as_ref() == Some(&pass.key)
            });
            return Ok(Plan::Leftovers(pass.key.clone(), slices));
        };
        let Some(members) = Members::of(service, &self.pods) else { return Ok(Plan::Ignore) };
        let service = &members.service.meta;
        let mut header = Header {
            owner: service.clone(),
            labels: members.labels(&MANAGER.marks(&pass.key)),
            annotations: Annotations::Stamped(Some(service.created)),
        };
        let (slices, strays): (Vec<_>, Vec<_>) = slices.into_iter().partition(|it| header.owns(&it.meta));

        let (memo, mut events) = (Memo::of(pass), Vec::new());
        let mut wanted = self.contents(&members, &pass.key, &mut events);
        for &family in members.service.families() {
            events.extend(self.hint(&members, family, &slices, &mut wanted, &memo));
            if !wanted.iter().any(|content| content.family == family) {
                wanted.push(Content { family, ports: Default::default(), endpoints: Vec::new() });
            }
        }
        let mut changes = pack(&slices, &wanted, &header, self.limit);
        // While the Service is being deleted, a slice without an owner is one that was orphaned on purpose.
        changes.deletions.extend(strays.into_iter().filter(|_| !service.is_terminating()));

        let adds = !changes.is_empty() && only_adds(&changes, &header);
        let urgency = if adds { members.urgency_of_additions(pass.now) } else { Urgency::Now };
        if !slices.is_empty() {
            header.annotations = Annotations::Stamped(cause(&changes, &members));
        }
        Ok(Plan::Keep(Box::new(Upkeep { header, changes, urgency, events, memo })))
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        let Upkeep { header, changes, urgency, events, memo } = match plan {
            Plan::Ignore => return Ok(()),
            Plan::Leftovers(key, slices) => {
                return Ok(slices::delete_if_absent(self.services.resource(), &key, &slices, writer).await?);
            }
            Plan::Keep(upkeep) => *upkeep,
        };
        if urgency.defers(writer) {
            memo.carry_over(writer);
            return Ok(());
        }
        let result = changes.apply(&header, &memo, writer).await;
        if let Some(error) = result.as_ref().err().filter(|error| !error.is_routine()) {
            writer.record(&header.owner, failure(&header.owner.key(), error));
        }
        events.into_iter().for_each(|event| memo.add_event(&header.owner, event));
        memo.save(writer);
        Ok(result?)
    }
}

impl Slicer {
    /// The Service's endpoints, without hints.
    fn contents(&self, members: &Members, key: &Key, events: &mut Vec<Event>) -> Vec<Content> {
        let publish = members.service.spec.publish_not_ready_addresses;
        let mut zones = HashMap::new();
        let mut stranded = None;
        let mut contents = Vec::new();
        for (ports, pods) in members.by_ports() {
            for &family in members.service.families() {
                let mut endpoints = Vec::with_capacity(pods.len());
                for &pod in &pods {
                    let node = pod.spec.node_name.as_ref();
                    let zone = zones.entry(node).or_insert_with(|| self.zone(node?));
                    if zone.is_none() && !publish {
                        stranded.get_or_insert(pod);
                        continue;
                    }
                    let (serving, terminating) = (pod.is_ready(), pod.meta.is_terminating());
                    endpoints.extend(members.address(pod, family).map(|address| Endpoint {
                        addresses: [address.ip],
                        conditions: Conditions {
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
                    contents.push(Content { family, ports: ports.clone(), endpoints });
                }
            }
        }
        events.extend(stranded.map(|pod| {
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

    /// Puts hints on the endpoints of one family, and returns what there is to say about them.
    fn hint(
        &self,
        members: &Members,
        family: Family,
        slices: &[Slice],
        wanted: &mut [Content],
        memo: &Memo,
    ) -> Option<Event> {
        let endpoints = wanted.iter_mut().filter(|it| it.family == family).flat_map(|it| &mut it.endpoints);
        let mut ready: Vec<_> = endpoints.filter(|endpoint| endpoint.is_ready()).collect();
        let words = |text: &str| format!("{text}, addressType: {family}");
        let enabled = || Event::normal(HINTS_ON, words("Topology Aware Hints has been enabled"));
        if !wants_auto_hints(&members.service) {
            hints::prefer_near(members.service.spec.traffic_distribution.as_deref(), &mut ready);
            let was_on = memo.had_event(&members.service.meta, enabled);
            return was_on
                .then(|| Event::warning(HINTS_OFF, words("Topology Aware Hints has been disabled")));
        }
        let listed = slices.iter().filter(|slice| slice.address_type == family).flat_map(|it| &it.endpoints);
        let before = listed
            .filter(|endpoint| endpoint.is_ready())
            .filter_map(|it| Some((it.identity(), &it.hints.as_ref()?.for_zones.first()?.name)));
        Some(match hints::share_out(&self.shares.get(&self.nodes), &before.collect(), &mut ready) {
            Ok(()) => enabled(),
            Err(why) => Event::warning(HINTS_OFF, words(&why.to_string())),
        })
    }
}

/// Whether everything that is listed as it stands stays so, or becomes ready.
fn only_adds(changes: &Changes, header: &Header) -> bool {
    let grows = |slice: &Slice, content: &Content| {
        let kept = |(old, new): (&Endpoint, &Endpoint)| {
            old == new || old.identity() == new.identity() && !old.is_ready() && new.is_ready()
        };
        header.is_on(&slice.meta)
            && (slice.endpoints.is_empty() || slice.ports == content.ports)
            && slice.endpoints.len() <= content.endpoints.len()
            && slice.endpoints.iter().zip(&content.endpoints).all(kept)
    };
    let harmless =
        |(slice, content): &(Option<Slice>, Content)| slice.as_ref().is_none_or(|it| grows(it, content));
    changes.deletions.is_empty() && changes.writes.iter().all(harmless)
}

/// When the first of the pods that join, or whose readiness is news, changed.
fn cause(changes: &Changes, members: &Members) -> Option<jiff::Timestamp> {
    let touched = changes.writes.iter().filter_map(|(slice, _)| slice.as_ref()).chain(&changes.deletions);
    let known: HashSet<_> =
        touched.flat_map(|slice| &slice.endpoints).map(|it| (it.identity(), it.conditions.serving)).collect();
    let written = changes.writes.iter().flat_map(|(_, content)| &content.endpoints);
    let news = written.filter(|it| !known.contains(&(it.identity(), it.conditions.serving)));
    members.earliest_transition(&news.filter_map(|endpoint| endpoint.identity().1).collect())
}

fn failure(service: &Key, cause: &impl std::fmt::Display) -> Event {
    let Key { namespace, name, .. } = service;
    let message = format!("Error updating Endpoint Slices for Service {namespace}/{name}: {cause}");
    Event::warning("FailedToUpdateEndpointSlices", message)
}
