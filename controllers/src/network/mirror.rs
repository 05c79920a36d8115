//! Copies the Endpoints that users write for Services without a selector into EndpointSlices.
//!
//! The counterpart of KCM's `endpointslice-mirroring-controller`. One deliberate difference: an Event about addresses
//! that were left out is sent when their number changes, not at every reconcile.

use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Key, Kind, Object, ReconcileRequest, Resource,
    Verb, Writer,
};

use super::endpoints::LEADER;
use super::objects::{Endpoint, EndpointConditions, EndpointSlice, Endpoints, Subset, TRIGGER_TIME};
use super::pack::pack;
use super::slices::{self, Annotations, ManagedBy, Slice, SliceContent, SliceMetadata, SliceWrites};
use super::subsets::{self, CAPACITY};
use super::write_history::WriteHistory;
use crate::Settings;
use crate::views::address::IpFamily;
use crate::views::service::Service;

const MANAGER: ManagedBy = ManagedBy("endpointslicemirroring-controller.k8s.io");
const SKIP: &str = "endpointslice.kubernetes.io/skip-mirror";
const NOT_COPIED: [&str; 2] = [TRIGGER_TIME, "kubectl.kubernetes.io/last-applied-configuration"];

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let limit = settings.slice_limits.per_mirrored_subset.into();
    ControllerDefinition::new("endpointslice-mirroring-controller", move |setup| {
        setup.requires::<Service>(&[Verb::GET]);
        setup.requires::<Endpoints>(&[Verb::GET]);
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
        EndpointSliceMirroring {
            slices: MANAGER.watch(setup, Endpoints::resource()),
            services,
            endpoints,
            limit,
        }
    })
    .account("endpointslicemirroring-controller")
    .event_source("endpoint-slice-mirroring-controller")
}

pub(super) struct EndpointSliceMirroring {
    pub services: Cache<Service>,
    pub endpoints: Cache<Endpoints>,
    pub slices: Cache<EndpointSlice>,
    pub limit: usize,
}

#[derive(Debug)]
pub(super) enum Plan {
    /// The Service and its Endpoints are not to be mirrored.
    Delete(Vec<Slice>),
    /// The source object is not in its cache. The slices are deleted if a live read does not find it either.
    DeleteIfOwnerIsGone(Resource, Key, Vec<Slice>),
    Copy {
        metadata: Box<SliceMetadata>,
        changes: SliceWrites,
        events: Vec<Event>,
        write_history: Box<WriteHistory>,
    },
}

impl Controller for EndpointSliceMirroring {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Plan, Error> {
        let slices = MANAGER.slices(&self.slices, &request.key);
        let Some(service) = self.services.at(&request.key) else {
            return Ok(Plan::DeleteIfOwnerIsGone(Service::resource(), request.key.clone(), slices));
        };
        let Some(source) = self.endpoints.at(&request.key) else {
            return Ok(Plan::DeleteIfOwnerIsGone(Endpoints::resource(), request.key.clone(), slices));
        };
        let is_skipped =
            source.meta.labels.get(SKIP) == Some("true") || source.meta.annotations.get(LEADER).is_some();
        if is_skipped || service.spec.selector.is_some() {
            return Ok(Plan::Delete(slices));
        }
        let annotations = source.meta.annotations.iter().filter(|(key, _)| !NOT_COPIED.contains(key));
        let metadata = Box::new(SliceMetadata {
            owner: source.meta.clone(),
            labels: source.meta.labels.iter().chain(MANAGER.labels_for(&request.key)).collect(),
            annotations: Annotations::Exactly(annotations.collect()),
        });
        let (wanted, events) = self.contents(&source);
        // Slices that were orphaned on purpose must not be adopted again.
        let orphaning = source.meta.has_finalizer("orphan") && source.meta.is_terminating();
        let changes =
            if orphaning { SliceWrites::default() } else { pack(&slices, &wanted, &metadata, CAPACITY) };
        Ok(Plan::Copy { metadata, changes, events, write_history: Box::new(WriteHistory::of(request)) })
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Plan::Delete(slices) => {
                slices::delete(&slices, &writer.because("its Endpoints are no longer to be mirrored")).await?
            }
            Plan::DeleteIfOwnerIsGone(source, key, slices) => {
                slices::delete_if_absent(&source, &key, &slices, writer).await?
            }
            Plan::Copy { metadata, changes, events, write_history } => {
                changes.apply(&metadata, &write_history, writer).await?;
                events.into_iter().for_each(|event| write_history.add_event(&metadata.owner, event));
                write_history.save(writer);
            }
        }
        Ok(())
    }
}

impl EndpointSliceMirroring {
    /// The endpoints to mirror, and the Events about the addresses that are left out.
    fn contents(&self, source: &Object<Endpoints>) -> (Vec<SliceContent>, Vec<Event>) {
        let invalid =
            source.subsets.iter().flat_map(Subset::entries).filter(|it| it.0.ip.0.is_none()).count();
        let mut subsets = subsets::regroup(source.subsets.clone());
        subsets::sort(&mut subsets);
        let (mut contents, mut excess) = (Vec::new(), 0);
        for subset in &subsets {
            let valid: Vec<_> = subset.entries().filter(|(address, _)| address.ip.0.is_some()).collect();
            excess += valid.len().saturating_sub(self.limit);
            for family in [IpFamily::IPv4, IpFamily::IPv6] {
                let entries =
                    valid.iter().take(self.limit).filter(|it| it.0.ip.0.map(IpFamily::of) == Some(family));
                let endpoints = entries.map(|&(address, ready)| Endpoint {
                    addresses: [address.ip],
                    conditions: EndpointConditions { ready: Some(ready), ..EndpointConditions::default() },
                    hostname: address.hostname.clone(),
                    node_name: address.node_name.clone(),
                    target_ref: address.target_ref.clone(),
                    ..Endpoint::default()
                });
                contents.push(SliceContent {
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
