//! Lists the pods of each Service that has a selector in the Endpoints object of the same name.
//!
//! The counterpart of KCM's `endpoints-controller`. The deliberate differences:
//!
//! - Under backlog, an empty object and additions wait for the pods that are still starting.
//! - An edit of the object is undone at once, not at the Service's next change.
//! - Over capacity, the addresses that are listed stay listed. KCM lists the lowest.
//! - Endpoints without a Service are deleted only if they are labelled as this controller's, and have [outlived their
//!   Service](super::leftovers). KCM also deletes users' own, each time that it starts.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Event, Key, Kind, Labels, Meta, Object,
    ReconcileRequest, RequestError, Verb, Writer,
};

use super::leftovers::OrphanedEndpoints;
use super::objects::{Endpoints, Subset, set_trigger_time};
use super::service_pods::{ServicePods, Urgency, watch_pods};
use super::subsets::{self, port_addresses};
use super::write_history::WriteHistory;
use crate::patch::set_annotation;
use crate::views::pod::Pod;
use crate::views::service::Service;

const MANAGED_BY: (&str, &str) = ("endpoints.kubernetes.io/managed-by", "endpoint-controller");
const OVER_CAPACITY: &str = "endpoints.kubernetes.io/over-capacity";
/// Marks an Endpoints object that serves as a lock.
pub(super) const LEADER: &str = "control-plane.alpha.kubernetes.io/leader";

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("endpoints-controller", |setup| {
        setup.requires::<Endpoints>(&[Verb::CREATE, Verb::UPDATE, Verb::DELETE]);
        setup.requires::<Service>(&[Verb::GET]);
        let services = setup.reconciles::<Service>();
        let resource = Service::resource();
        let endpoints = setup.watches::<Endpoints>(move |change, keys| {
            keys.extend(
                change.sides().take(1).map(|it| Key::new(&resource, &it.meta.namespace, &it.meta.name)),
            );
        });
        let leftovers = Arc::new(OrphanedEndpoints::new(Timestamp::now()));
        let noted = leftovers.clone();
        setup.tracks::<Service>(move |change| noted.note(&change, Timestamp::now()));
        EndpointsController { pods: watch_pods(setup, services.clone()), services, endpoints, leftovers }
    })
    .account("endpoint-controller")
    .event_source("endpoint-controller")
}

pub(super) struct EndpointsController {
    pub services: Cache<Service>,
    pub pods: Cache<Pod>,
    pub endpoints: Cache<Endpoints>,
    pub leftovers: Arc<OrphanedEndpoints>,
}

#[derive(Debug)]
pub(super) enum Step {
    /// Deletes the object if a live read finds no Service.
    Delete(Meta),
    /// Waits until then for its Service to be created.
    WaitUntil(Timestamp),
    Write(Write),
}

#[derive(Debug)]
pub(super) struct Write {
    pub service: Arc<Object<Service>>,
    pub current: Option<Arc<Object<Endpoints>>>,
    pub desired: DesiredEndpoints,
    pub cause: Option<Timestamp>,
    pub urgency: Urgency,
    write_history: WriteHistory,
}

/// What an Endpoints object should contain.
#[derive(Debug, Hash)]
pub(super) struct DesiredEndpoints {
    pub labels: Labels,
    pub subsets: Vec<Subset>,
    pub truncated: bool,
}

impl DesiredEndpoints {
    fn of(service_pods: &ServicePods, listed: &[Subset]) -> Self {
        let (spec, primary) = (&service_pods.service.spec, service_pods.service.families().first());
        let publish = spec.publish_not_ready_addresses;
        // Only a Service without ports lists pods that serve none.
        let portless = spec.ports.iter().flatten().next().is_none();
        let groups = service_pods.by_ports().into_iter().filter(|(ports, _)| portless || !ports.is_empty());
        let groups = groups.map(|(ports, pods)| {
            let mut subset = Subset { ports, ..Subset::default() };
            for pod in pods.into_iter().filter(|pod| publish || !pod.meta.is_terminating()) {
                if let Some(address) = primary.and_then(|family| service_pods.address(pod, *family)) {
                    subset.add(address, publish || pod.is_ready());
                }
            }
            subset
        });
        let mut subsets = subsets::regroup(groups.collect());
        let truncated = subsets::cap(&mut subsets, listed);
        Self { labels: service_pods.labels(&[MANAGED_BY]), subsets, truncated }
    }

    fn matches_metadata(&self, meta: &Meta) -> bool {
        meta.labels == self.labels
            && meta.annotations.get(OVER_CAPACITY) == self.truncated.then_some("truncated")
    }

    fn is_in(&self, endpoints: &Object<Endpoints>) -> bool {
        self.matches_metadata(&endpoints.meta)
            && port_addresses(&endpoints.subsets) == port_addresses(&self.subsets)
    }

    pub fn put_in(&self, json: &mut Value) {
        json["metadata"]["labels"] = json!(self.labels);
        json["subsets"] = json!(self.subsets);
        set_annotation(json, OVER_CAPACITY, self.truncated.then_some("truncated"));
    }
}

impl Controller for EndpointsController {
    type Facts = ();
    type Plan = Option<Step>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let current = self.endpoints.at(&request.key);
        let Some(service) = self.services.at(&request.key) else {
            let is_ours = |meta: &Meta| {
                let ours = meta.labels.get(MANAGED_BY.0) == Some(MANAGED_BY.1);
                ours && meta.annotations.get(LEADER).is_none() && !meta.is_terminating()
            };
            let Some(current) = current.filter(|it| is_ours(&it.meta)) else { return Ok(None) };
            let step = |due| {
                if due <= request.now { Step::Delete(current.meta.clone()) } else { Step::WaitUntil(due) }
            };
            return Ok(self.leftovers.due(&request.key, &current.meta).map(step));
        };
        let Some(service_pods) = ServicePods::of(service, &self.pods) else { return Ok(None) };
        let listed = current.as_ref().map_or(&[][..], |endpoints| &endpoints.subsets);
        let mut desired = DesiredEndpoints::of(&service_pods, listed);

        let (before, after) = (port_addresses(listed), port_addresses(&desired.subsets));
        let has_metadata = current.as_ref().map(|endpoints| desired.matches_metadata(&endpoints.meta));
        if has_metadata == Some(true) && before == after {
            return Ok(None);
        }
        let only_adds = has_metadata != Some(false)
            && before.difference(&after).all(|&(port, address, _)| after.contains(&(port, address, true)));
        let urgency = if only_adds { service_pods.urgency_of_additions(request.now) } else { Urgency::Now };
        let cause = if current.is_some() {
            service_pods
                .earliest_transition(&after.difference(&before).filter_map(|it| it.1.identity().1).collect())
        } else {
            Some(service_pods.service.meta.created)
        };
        subsets::sort(&mut desired.subsets);
        let (service, write_history) = (service_pods.service, WriteHistory::of(request));
        Ok(Some(Step::Write(Write { service, current, desired, cause, urgency, write_history })))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Some(Step::WaitUntil(time)) => writer.requeue_at(time),
            Some(Step::Delete(leftover)) => {
                let Meta { namespace, name, .. } = &leftover;
                let service =
                    writer.live().lookup_metadata(self.services.resource(), namespace, name, None).await?;
                if let Some(evidence) = service.absent() {
                    writer
                        .because(format!("its Service is gone: {evidence}"))
                        .delete(&leftover, Deletion::default().if_unchanged())
                        .await?;
                }
            }
            Some(Step::Write(write)) if write.urgency.defers(writer) => {
                write.write_history.carry_over(writer)
            }
            Some(Step::Write(write)) => {
                write.send(&self.leftovers, writer).await.inspect_err(|error| write.report(error, writer))?;
                write.write_history.save(writer);
            }
            None => {}
        }
        Ok(())
    }
}

impl Write {
    async fn send(&self, leftovers: &OrphanedEndpoints, writer: &Writer) -> Result<(), RequestError> {
        let Self { desired, service, .. } = self;
        let writer = &writer.because("it must list the pods of its Service");
        let fill = |json: &mut Value| {
            desired.put_in(json);
            set_trigger_time(json, self.cause);
        };
        let Some(current) = &self.current else {
            let mut json = json!({"metadata": {"name": service.meta.name}});
            fill(&mut json);
            leftovers.note_made(&writer.create::<Endpoints>(&service.meta.namespace, json).await?.meta);
            return Ok(());
        };
        self.write_history.update(writer, current, desired, fill, |stored| desired.is_in(stored)).await
    }

    fn report(&self, error: &RequestError, writer: &Writer) {
        if error.is_routine() {
            return;
        }
        let Meta { namespace, name, .. } = &self.service.meta;
        let cause = error.message();
        if let Some(current) = &self.current {
            let message = format!("Failed to update endpoint {namespace}/{name}: {cause}");
            writer.record_event(&current.meta, Event::warning("FailedToUpdateEndpoint", message));
        } else {
            let mut reference = self.service.meta.clone();
            (reference.resource, reference.uid) = (Endpoints::resource(), Default::default());
            let message = format!("Failed to create endpoint for service {namespace}/{name}: {cause}");
            writer.record_event(&reference, Event::warning("FailedToCreateEndpoint", message));
        }
    }
}
