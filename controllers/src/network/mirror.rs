//! Copies the Endpoints that users write for Services without a selector into EndpointSlices.
//!
//! The counterpart of KCM's `endpointslice-mirroring-controller`. One deliberate difference: an Event about
//! addresses that were left out is sent when their number changes, not at every pass.

use shoal_actors::{Cache, Controller, Definition, Error, Event, Key, Kind, Object, Pass, Resource, Writer};

use super::endpoints::LEADER;
use super::memo::Memo;
use super::objects::{Conditions, Endpoint, EndpointSlice, Endpoints, Subset, TRIGGER_TIME};
use super::pack::pack;
use super::slices::{self, Annotations, Changes, Content, Header, Manager, Slice};
use super::subsets::{self, CAPACITY};
use crate::Settings;
use crate::views::address::Family;
use crate::views::service::Service;

const MANAGER: Manager = Manager("endpointslicemirroring-controller.k8s.io");
const SKIP: &str = "endpointslice.kubernetes.io/skip-mirror";
const NOT_COPIED: [&str; 2] = [TRIGGER_TIME, "kubectl.kubernetes.io/last-applied-configuration"];

pub fn definition(settings: &Settings) -> Definition {
    let limit = settings.slice_limits.per_mirrored_subset.into();
    Definition::new("endpointslice-mirroring-controller", move |setup| {
        setup.needs::<Service>(&["get"]);
        setup.needs::<Endpoints>(&["get"]);
        let resource = Endpoints::resource();
        let services = setup.watches::<Service>(move |change, keys| {
            let manual = change.sides().find(|service| service.spec.selector.is_none());
            keys.extend(manual.map(|it| Key::new(&resource, &it.meta.namespace, &it.meta.name)));
        });
        let endpoints = setup.watches::<Endpoints>({
            let services = services.clone();
            move |change, keys| {
                let is_manual = |key: &Key| services.at(key).is_some_and(|it| it.spec.selector.is_none());
                keys.extend(change.sides().take(1).map(|it| it.meta.key()).filter(is_manual));
            }
        });
        Mirror { slices: MANAGER.watch(setup, Endpoints::resource()), services, endpoints, limit }
    })
    .account("endpointslicemirroring-controller")
    .event_source("endpoint-slice-mirroring-controller")
}

pub(super) struct Mirror {
    pub services: Cache<Service>,
    pub endpoints: Cache<Endpoints>,
    pub slices: Cache<EndpointSlice>,
    pub limit: usize,
}

#[derive(Debug)]
pub(super) enum Plan {
    /// The Service and its Endpoints are not to be mirrored.
    Delete(Vec<Slice>),
    /// The cache of that resource lacks the object, which these slices seem to have outlived.
    Leftovers(Resource, Key, Vec<Slice>),
    Copy {
        header: Box<Header>,
        changes: Changes,
        events: Vec<Event>,
        memo: Memo,
    },
}

impl Controller for Mirror {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, pass: &Pass, (): ()) -> Result<Plan, Error> {
        let slices = MANAGER.slices(&self.slices, &pass.key);
        let Some(service) = self.services.at(&pass.key) else {
            return Ok(Plan::Leftovers(Service::resource(), pass.key.clone(), slices));
        };
        let Some(source) = self.endpoints.at(&pass.key) else {
            return Ok(Plan::Leftovers(Endpoints::resource(), pass.key.clone(), slices));
        };
        let is_skipped =
            source.meta.labels.get(SKIP) == Some("true") || source.meta.annotations.get(LEADER).is_some();
        if is_skipped || service.spec.selector.is_some() {
            return Ok(Plan::Delete(slices));
        }
        let annotations = source.meta.annotations.iter().filter(|(key, _)| !NOT_COPIED.contains(key));
        let header = Box::new(Header {
            owner: source.meta.clone(),
            labels: source.meta.labels.iter().chain(MANAGER.marks(&pass.key)).collect(),
            annotations: Annotations::Exactly(annotations.collect()),
        });
        let (wanted, events) = self.contents(&source);
        // Slices that were orphaned on purpose must not be adopted again.
        let orphaning = source.meta.has_finalizer("orphan") && source.meta.is_terminating();
        let changes = if orphaning { Changes::default() } else { pack(&slices, &wanted, &header, CAPACITY) };
        Ok(Plan::Copy { header, changes, events, memo: Memo::of(pass) })
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Plan::Delete(slices) => slices::delete(&slices, writer).await?,
            Plan::Leftovers(source, key, slices) => {
                slices::delete_if_absent(&source, &key, &slices, writer).await?
            }
            Plan::Copy { header, changes, events, memo } => {
                changes.apply(&header, &memo, writer).await?;
                events.into_iter().for_each(|event| memo.add_event(&header.owner, event));
                memo.save(writer);
            }
        }
        Ok(())
    }
}

impl Mirror {
    /// What to mirror, and what to say about the rest.
    fn contents(&self, source: &Object<Endpoints>) -> (Vec<Content>, Vec<Event>) {
        let invalid =
            source.subsets.iter().flat_map(Subset::entries).filter(|it| it.0.ip.0.is_none()).count();
        let mut subsets = subsets::regroup(source.subsets.clone());
        subsets::sort(&mut subsets);
        let (mut contents, mut excess) = (Vec::new(), 0);
        for subset in &subsets {
            let valid: Vec<_> = subset.entries().filter(|(address, _)| address.ip.0.is_some()).collect();
            excess += valid.len().saturating_sub(self.limit);
            for family in [Family::IPv4, Family::IPv6] {
                let entries =
                    valid.iter().take(self.limit).filter(|it| it.0.ip.0.map(Family::of) == Some(family));
                let endpoints = entries.map(|&(address, ready)| Endpoint {
                    addresses: [address.ip],
                    conditions: Conditions { ready: Some(ready), ..Conditions::default() },
                    hostname: address.hostname.clone(),
                    node_name: address.node_name.clone(),
                    target_ref: address.target_ref.clone(),
                    ..Endpoint::default()
                });
                contents.push(Content {
                    family,
                    ports: subset.ports.clone(),
                    endpoints: endpoints.collect(),
                });
            }
        }
        contents.retain(|content| !content.endpoints.is_empty());

        let mut events = Vec::new();
        if invalid > 0 {
            let message = format!("Skipped {invalid} invalid IP addresses when mirroring to EndpointSlices");
            events.push(Event::warning("InvalidIPAddress", message));
        }
        if excess > 0 {
            let message = format!(
                "A max of {} addresses can be mirrored to EndpointSlices per Endpoints subset. {} addresses \
                 were skipped",
                self.limit,
                excess + invalid
            );
            events.push(Event::warning("TooManyAddressesToMirror", message));
        }
        (contents, events)
    }
}
