//! Gives each LoadBalancer Service addresses from the provider's pools, never one that another Service has.
//!
//! The counterpart of `service-lb-controller`. One key serves all Services. An address is first reserved in a Lease for
//! one resource version of a Service, and then written only to that version. So a write that lands after a handover
//! either sets what the next owner would, or fails. A Service keeps its addresses when they are removed from the pools.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Key, LeaseRecord, Object, Reader,
    ReconcileRequest, RequestError, Uid, Verb, Writer,
};

use super::{CloudContext, CloudProvider};
use crate::events::EventDeduplicator;
use crate::nodes::ipam::ranges::Pool;
use crate::parallel::in_parallel;
use crate::patch::FinalizerEdit;
use crate::reservations::{self, DeletedHolders};
use crate::views::address::{IpFamily, parse_ip};
use crate::views::service::{BALANCED, BALANCER_CLEANUP, Service, concerns_balancers};

/// The most reservations at a time, which keeps the Lease small.
const MAX_RESERVATIONS: usize = 1000;

type ServiceRef = Arc<Object<Service>>;

pub(super) fn definition(cloud: CloudContext) -> ControllerDefinition {
    let definition = ControllerDefinition::new("service-lb-controller", move |setup| {
        setup.requires::<Service>(&[Verb::PATCH_STATUS]);
        setup.resync(cloud.period);
        let services = setup.watches::<Service>(|change, keys| {
            keys.extend(
                change.sides().any(concerns_balancers).then(|| Key::synthetic("LoadBalancers", "all")),
            );
        });
        LoadBalancers { provider: cloud.provider, services }
    });
    definition.account("service-controller").event_source("service-controller")
}

/// The allocator's state, which is stored in a Lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Allocations {
    /// The addresses reserved for Services that may not show them yet.
    reserved: BTreeMap<Uid, Reservation>,
    /// The address of each family that was allocated last.
    last: BTreeMap<IpFamily, IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Reservation {
    revision: u64,
    addresses: Vec<IpAddr>,
}

struct LoadBalancers {
    provider: Arc<dyn CloudProvider>,
    services: Cache<Service>,
}

/// What to do with the Services that lack addresses.
#[derive(Debug, Default)]
pub(super) struct AllocationPlan {
    pub allocations: Allocations,
    pub assign: Vec<(ServiceRef, Vec<IpAddr>)>,
    pub unserved: Vec<(ServiceRef, String)>,
}

#[derive(Debug)]
struct Plan {
    read: Option<LeaseRecord<Allocations>>,
    allocation: AllocationPlan,
    release: Vec<ServiceRef>,
    /// The Events of the previous reconcile.
    previous_events: EventDeduplicator,
}

fn ingress_ips(service: &Service) -> Vec<IpAddr> {
    service.status.load_balancer.ingress.iter().filter_map(|ingress| parse_ip(&ingress.ip)).collect()
}

fn has_ended(service: &Object<Service>) -> bool {
    // A type that is newer than this code may need its addresses too.
    matches!(service.spec.kind.as_str(), "" | "ClusterIP" | "NodePort" | "ExternalName")
        || service.meta.is_terminating()
}

/// Whether this controller serves it, and its status differs from what it asks for.
fn needs_addresses(service: &Object<Service>) -> bool {
    let (ingress_ips, request) = (ingress_ips(service), &service.spec.load_balancer_ip);
    // An ingress with a host name and no IP was set by another controller.
    let foreign = service.spec.load_balancer_class.is_some()
        || ingress_ips.len() < service.status.load_balancer.ingress.len();
    let settled = service.meta.has_finalizer(BALANCER_CLEANUP)
        && ingress_ips.iter().map(|ip| IpFamily::of(*ip)).eq(service.families().iter().copied())
        && (request.is_empty() || parse_ip(request).is_some_and(|ip| ingress_ips.contains(&ip)));
    service.spec.kind == "LoadBalancer" && !has_ended(service) && !foreign && !settled
}

/// Hands out the free addresses of the pools.
struct AddressAllocator {
    pools: Vec<IpNet>,
    taken: HashSet<IpAddr>,
    free: Vec<(IpFamily, Box<dyn Iterator<Item = IpNet>>)>,
}

impl AddressAllocator {
    fn new(pools: Vec<IpNet>, taken: HashSet<IpAddr>, last: &BTreeMap<IpFamily, IpAddr>) -> Self {
        let used: Vec<_> = taken.iter().copied().map(IpNet::from).collect();
        let mut free: Vec<(_, Box<dyn Iterator<Item = IpNet>>)> = Vec::new();
        // Continue after the last allocation, so that a freed address, which clients may still use, is reused as late
        // as possible.
        for onward in [true, false] {
            for range in &pools {
                let family = IpFamily::of(range.addr());
                let last = last.get(&family).copied();
                let start = last.filter(|last| onward && range.contains(last)).map(IpNet::from);
                if !onward || last.is_none_or(|last| last < range.broadcast()) {
                    let addresses = Pool::of_addresses(*range).free(&used, start.as_ref());
                    let due = move |it: &IpNet| !onward || Some(it.addr()) > last;
                    free.push((family, Box::new(addresses.take_while(due))));
                }
            }
        }
        Self { pools, taken, free }
    }

    fn allocate_next(&mut self, family: IpFamily) -> Option<IpAddr> {
        let sources = self.free.iter_mut().filter(|(of, _)| *of == family);
        sources.flat_map(|(_, free)| free).map(|it| it.addr()).find(|ip| self.taken.insert(*ip))
    }

    fn claim(&mut self, ip: IpAddr) -> Result<IpAddr, String> {
        if !self.pools.iter().any(|pool| pool.contains(&ip)) {
            return Err(format!("the loadBalancerIP {ip} is in none of the address pools"));
        }
        self.taken
            .insert(ip)
            .then_some(ip)
            .ok_or_else(|| format!("another Service has the loadBalancerIP {ip}"))
    }

    /// The addresses that a Service should show, and why they are not all that it asks for.
    fn serve(
        &mut self,
        service: &Service,
        last: &mut BTreeMap<IpFamily, IpAddr>,
    ) -> (Vec<IpAddr>, Option<String>) {
        let (ingress_ips, text) = (ingress_ips(service), &service.spec.load_balancer_ip);
        let request = parse_ip(text).filter(|ip| service.families().contains(&IpFamily::of(*ip)));
        if request.is_none() && !text.is_empty() {
            return (
                ingress_ips,
                Some("the loadBalancerIP is not an address of the Service's ipFamilies".into()),
            );
        }
        let (mut addresses, mut problem) = (Vec::new(), None);
        for &family in service.families() {
            let kept = ingress_ips.iter().copied().find(|ip| IpFamily::of(*ip) == family);
            let found = match (request.filter(|ip| IpFamily::of(*ip) == family), kept) {
                (Some(ip), _) if ingress_ips.contains(&ip) => Ok(ip),
                (Some(ip), _) => self.claim(ip),
                (None, Some(ip)) => Ok(ip),
                (None, None) => {
                    let allocated_ip = self.allocate_next(family);
                    last.extend(allocated_ip.map(|ip| (family, ip)));
                    allocated_ip.ok_or_else(|| format!("the address pools have no free {family} address"))
                }
            };
            addresses.extend(found.as_ref().ok().copied().or(kept));
            problem = problem.or(found.err());
        }
        (addresses, problem)
    }
}

pub(super) fn allocate(
    mut services: Vec<ServiceRef>,
    pools: &[IpNet],
    mut allocations: Allocations,
    gone: &DeletedHolders,
) -> AllocationPlan {
    // If a Service has a newer version than its reservation, the write has either landed or never will.
    let revisions: HashMap<_, _> = services.iter().map(|it| (&it.meta.uid, it.meta.revision.0)).collect();
    allocations.reserved.retain(|uid, reservation| {
        !gone.contains_key(uid) && revisions.get(uid).is_none_or(|seen| *seen <= reservation.revision)
    });
    let mut taken: HashSet<_> = services.iter().flat_map(|service| ingress_ips(service)).collect();
    taken.extend(services.iter().flat_map(|it| it.spec.external_ips.iter().filter_map(|ip| parse_ip(ip))));
    taken.extend(allocations.reserved.values().flat_map(|reservation| &reservation.addresses));
    let mut allocator = AddressAllocator::new(IpNet::aggregate(&pools.to_vec()), taken, &allocations.last);

    services.retain(|service| needs_addresses(service));
    services.sort_by_key(|service| (service.spec.load_balancer_ip.is_empty(), service.meta.created));
    let (mut assign, mut unserved) = (Vec::new(), Vec::new());
    for service in services {
        if let Some(reservation) = allocations.reserved.get(&service.meta.uid) {
            assign.push((service, reservation.addresses.clone()));
        } else if allocations.reserved.len() < MAX_RESERVATIONS {
            let (addresses, problem) = allocator.serve(&service, &mut allocations.last);
            unserved.extend(problem.map(|problem| (service.clone(), problem)));
            let lacks_finalizer = !addresses.is_empty() && !service.meta.has_finalizer(BALANCER_CLEANUP);
            if addresses != ingress_ips(&service) || lacks_finalizer {
                let reservation =
                    Reservation { revision: service.meta.revision.0, addresses: addresses.clone() };
                allocations.reserved.insert(service.meta.uid.clone(), reservation);
                assign.push((service, addresses));
            }
        }
    }
    AllocationPlan { allocations, assign, unserved }
}

impl Controller for LoadBalancers {
    type Facts = Option<(Vec<IpNet>, LeaseRecord<Allocations>, DeletedHolders)>;
    type Plan = Plan;

    async fn observe(&self, _: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        if !self.services.find(&BALANCED, &()).iter().any(|service| needs_addresses(service)) {
            return Ok(None);
        }
        let pools = self.provider.address_pools().await?;
        let read: LeaseRecord<Allocations> = live.load_record("load-balancers").await?;
        let gone = reservations::gone(read.value.reserved.keys(), &self.services, live).await;
        Ok(Some((pools, read, gone)))
    }

    fn plan(&self, request: &ReconcileRequest, facts: Self::Facts) -> Result<Plan, Error> {
        let services = self.services.find(&BALANCED, &());
        let ended = services.iter().filter(|it| has_ended(it) && it.meta.has_finalizer(BALANCER_CLEANUP));
        let release = ended.cloned().collect();
        // Look at all Services, because one that has a reservation may no longer be of type LoadBalancer.
        let allocated = facts.map(|(pools, read, gone)| {
            (allocate(self.services.all(), &pools, read.value.clone(), &gone), read)
        });
        let (allocation, read) = allocated.unzip();
        let previous_events = request.memory().cloned().unwrap_or_default();
        Ok(Plan { read, allocation: allocation.unwrap_or_default(), release, previous_events })
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        let Plan {
            read,
            allocation: AllocationPlan { allocations, assign, unserved },
            release,
            previous_events,
        } = plan;
        let mut events = EventDeduplicator::default();
        for (service, why) in unserved {
            let message = format!("Error syncing load balancer: failed to ensure load balancer: {why}");
            events.add(
                Some(&previous_events),
                &service.meta,
                Event::warning("SyncLoadBalancerFailed", message),
            );
        }
        events.emit(writer).remember(writer);
        let released = in_parallel(release.iter().map(|service| release_addresses(writer, service))).await;
        if let Some(read) = read.filter(|read| read.value != allocations) {
            writer.store_record(&read, allocations).await?;
        }
        in_parallel(assign.iter().map(|(service, addresses)| assign_addresses(writer, service, addresses)))
            .await?;
        Ok(released?)
    }
}

async fn assign_addresses(
    writer: &Writer,
    service: &ServiceRef,
    addresses: &[IpAddr],
) -> Result<(), RequestError> {
    write(writer, service, addresses, FinalizerEdit::Add(BALANCER_CLEANUP)).await?;
    writer.record_event(&service.meta, Event::normal("EnsuringLoadBalancer", "Ensuring load balancer"));
    writer.record_event(&service.meta, Event::normal("EnsuredLoadBalancer", "Ensured load balancer"));
    Ok(())
}

async fn release_addresses(writer: &Writer, service: &ServiceRef) -> Result<(), RequestError> {
    write(writer, service, &[], FinalizerEdit::Remove(BALANCER_CLEANUP)).await?;
    writer.record_event(&service.meta, Event::normal("DeletingLoadBalancer", "Deleting load balancer"));
    writer.record_event(&service.meta, Event::normal("DeletedLoadBalancer", "Deleted load balancer"));
    Ok(())
}

/// The role may patch only the status subresource, which accepts changes of finalizers too.
async fn write(
    writer: &Writer,
    service: &ServiceRef,
    addresses: &[IpAddr],
    finalizer: FinalizerEdit,
) -> Result<(), RequestError> {
    let ingress: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip, "ipMode": "VIP"})).collect();
    let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
    writer
        .because("it must show the addresses of its load balancer")
        .patch(&service.meta, finalizer.merge_patch_with(&service.meta, status).of_status())
        .await
        .map(drop)
}
