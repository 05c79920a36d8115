//! Gives each LoadBalancer Service addresses from the provider's pools, never one that another Service has.
//!
//! The counterpart of `service-lb-controller`. One key serves all Services. An address is reserved in a record
//! for one version of a Service, and written only to that version: so a write that lands late sets what its
//! successor would, or fails. A Service keeps its addresses when they leave the pools.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shoal_actors::{
    Cache, Controller, Definition, Error, Event, Key, Object, Pass, Reader, Record, RequestError, Uid, Writer,
};

use super::{Cloud, CloudProvider};
use crate::events::EventDeduplicator;
use crate::nodes::ipam::ranges::Pool;
use crate::parallel::in_parallel;
use crate::patch::FinalizerEdit;
use crate::reservations::{self, Gone};
use crate::views::address::{Family, parse_ip};
use crate::views::service::{BALANCED, BALANCER_CLEANUP, Service, concerns_balancers};

/// The most reservations at a time, which keeps the record within its size.
const RESERVATIONS: usize = 1000;

type ServiceRef = Arc<Object<Service>>;

pub(super) fn definition(cloud: Cloud) -> Definition {
    let definition = Definition::new("service-lb-controller", move |setup| {
        setup.needs::<Service>(&["patch status"]);
        setup.resync(cloud.period);
        let services = setup.watches::<Service>(|change, keys| {
            keys.extend(
                change.sides().any(concerns_balancers).then(|| Key::synthetic("LoadBalancers", "all")),
            );
        });
        Balancer { provider: cloud.provider, services }
    });
    definition.account("service-controller").event_source("service-controller")
}

/// The stored record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Ledger {
    /// What was promised to Services that may not show it yet.
    reserved: BTreeMap<Uid, Promise>,
    /// The address of each family that was drawn last.
    last: BTreeMap<Family, IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Promise {
    revision: u64,
    addresses: Vec<IpAddr>,
}

struct Balancer {
    provider: Arc<dyn CloudProvider>,
    services: Cache<Service>,
}

/// What to do with the Services that lack addresses.
#[derive(Debug, Default)]
pub(super) struct Allotment {
    pub ledger: Ledger,
    pub assign: Vec<(ServiceRef, Vec<IpAddr>)>,
    pub unserved: Vec<(ServiceRef, String)>,
}

#[derive(Debug)]
struct Plan {
    read: Option<Record<Ledger>>,
    allotment: Allotment,
    release: Vec<ServiceRef>,
    /// Why each Service went unserved in the last pass.
    told: EventDeduplicator,
}

fn held(service: &Service) -> Vec<IpAddr> {
    service.status.load_balancer.ingress.iter().filter_map(|ingress| parse_ip(&ingress.ip)).collect()
}

fn has_ended(service: &Object<Service>) -> bool {
    service.spec.kind != "LoadBalancer" || service.meta.is_terminating()
}

/// Whether it is ours to serve, and differs from what it asks for.
fn is_open(service: &Object<Service>) -> bool {
    let (held, request) = (held(service), &service.spec.load_balancer_ip);
    // A balancer that is reached by name was made by someone else.
    let foreign =
        service.spec.load_balancer_class.is_some() || held.len() < service.status.load_balancer.ingress.len();
    let settled = service.meta.has_finalizer(BALANCER_CLEANUP)
        && held.iter().map(|ip| Family::of(*ip)).eq(service.families().iter().copied())
        && (request.is_empty() || parse_ip(request).is_some_and(|ip| held.contains(&ip)));
    !has_ended(service) && !foreign && !settled
}

/// The addresses that are still to be had.
struct Stock {
    pools: Vec<IpNet>,
    taken: HashSet<IpAddr>,
    free: Vec<(Family, Box<dyn Iterator<Item = IpNet>>)>,
}

impl Stock {
    fn new(pools: Vec<IpNet>, taken: HashSet<IpAddr>, last: &BTreeMap<Family, IpAddr>) -> Self {
        let used: Vec<_> = taken.iter().copied().map(IpNet::from).collect();
        let mut free: Vec<(_, Box<dyn Iterator<Item = IpNet>>)> = Vec::new();
        // Those past the last one come first, so one that clients may still use is the last to be given again.
        for onward in [true, false] {
            for range in &pools {
                let family = Family::of(range.addr());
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

    fn draw(&mut self, family: Family) -> Option<IpAddr> {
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
        last: &mut BTreeMap<Family, IpAddr>,
    ) -> (Vec<IpAddr>, Option<String>) {
        let (held, text) = (held(service), &service.spec.load_balancer_ip);
        let request = parse_ip(text).filter(|ip| service.families().contains(&Family::of(*ip)));
        if request.is_none() && !text.is_empty() {
            return (held, Some("the loadBalancerIP is not an address of the Service's ipFamilies".into()));
        }
        let (mut addresses, mut fault) = (Vec::new(), None);
        for &family in service.families() {
            let kept = held.iter().copied().find(|ip| Family::of(*ip) == family);
            let found = match (request.filter(|ip| Family::of(*ip) == family), kept) {
                (Some(ip), _) if held.contains(&ip) => Ok(ip),
                (Some(ip), _) => self.claim(ip),
                (None, Some(ip)) => Ok(ip),
                (None, None) => {
                    let drawn = self.draw(family);
                    last.extend(drawn.map(|ip| (family, ip)));
                    drawn.ok_or_else(|| format!("the address pools have no free {family} address"))
                }
            };
            addresses.extend(found.as_ref().ok().copied().or(kept));
            fault = fault.or(found.err());
        }
        (addresses, fault)
    }
}

pub(super) fn allot(
    mut services: Vec<ServiceRef>,
    pools: &[IpNet],
    mut ledger: Ledger,
    gone: &Gone,
) -> Allotment {
    // If a Service has moved on from the version that was promised something, the write has landed or never will.
    let revisions: HashMap<_, _> = services.iter().map(|it| (&it.meta.uid, it.meta.revision.0)).collect();
    ledger.reserved.retain(|uid, promise| {
        !gone.contains_key(uid) && revisions.get(uid).is_none_or(|seen| *seen <= promise.revision)
    });
    let mut taken: HashSet<_> = services.iter().flat_map(|service| held(service)).collect();
    taken.extend(services.iter().flat_map(|it| it.spec.external_ips.iter().filter_map(|ip| parse_ip(ip))));
    taken.extend(ledger.reserved.values().flat_map(|promise| &promise.addresses));
    let mut stock = Stock::new(IpNet::aggregate(&pools.to_vec()), taken, &ledger.last);

    services.retain(|service| is_open(service));
    services.sort_by_key(|service| (service.spec.load_balancer_ip.is_empty(), service.meta.created));
    let (mut assign, mut unserved) = (Vec::new(), Vec::new());
    for service in services {
        if let Some(promise) = ledger.reserved.get(&service.meta.uid) {
            assign.push((service, promise.addresses.clone()));
        } else if ledger.reserved.len() < RESERVATIONS {
            let (addresses, fault) = stock.serve(&service, &mut ledger.last);
            unserved.extend(fault.map(|fault| (service.clone(), fault)));
            let unguarded = !addresses.is_empty() && !service.meta.has_finalizer(BALANCER_CLEANUP);
            if addresses != held(&service) || unguarded {
                let promise = Promise { revision: service.meta.revision.0, addresses: addresses.clone() };
                ledger.reserved.insert(service.meta.uid.clone(), promise);
                assign.push((service, addresses));
            }
        }
    }
    Allotment { ledger, assign, unserved }
}

impl Controller for Balancer {
    type Facts = Option<(Vec<IpNet>, Record<Ledger>, Gone)>;
    type Plan = Plan;

    async fn observe(&self, _: &Pass, live: &Reader) -> Result<Self::Facts, Error> {
        if !self.services.find(&BALANCED, &()).iter().any(|service| is_open(service)) {
            return Ok(None);
        }
        let pools = self.provider.address_pools().await?;
        let read: Record<Ledger> = live.record("load-balancers").await?;
        let gone = reservations::gone(read.value.reserved.keys(), &self.services, live).await;
        Ok(Some((pools, read, gone)))
    }

    fn plan(&self, pass: &Pass, facts: Self::Facts) -> Result<Plan, Error> {
        let services = self.services.find(&BALANCED, &());
        let ended = services.iter().filter(|it| has_ended(it) && it.meta.has_finalizer(BALANCER_CLEANUP));
        let release = ended.cloned().collect();
        // A Service that has a reservation may no longer be a balancer.
        let allotted = facts
            .map(|(pools, read, gone)| (allot(self.services.all(), &pools, read.value.clone(), &gone), read));
        let (allotment, read) = allotted.unzip();
        let told = pass.memory().cloned().unwrap_or_default();
        Ok(Plan { read, allotment: allotment.unwrap_or_default(), release, told })
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        let Plan { read, allotment: Allotment { ledger, assign, unserved }, release, told } = plan;
        let mut events = EventDeduplicator::default();
        for (service, why) in unserved {
            let message = format!("Error syncing load balancer: failed to ensure load balancer: {why}");
            events.add(Some(&told), &service.meta, Event::warning("SyncLoadBalancerFailed", message));
        }
        events.emit(writer).remember(writer);
        let released = in_parallel(release.iter().map(|service| let_go(writer, service))).await;
        if let Some(read) = read.filter(|read| read.value != ledger) {
            writer.store(&read, ledger).await?;
        }
        in_parallel(assign.iter().map(|(service, addresses)| give(writer, service, addresses))).await?;
        Ok(released?)
    }
}

async fn give(writer: &Writer, service: &ServiceRef, addresses: &[IpAddr]) -> Result<(), RequestError> {
    write(writer, service, addresses, FinalizerEdit::Add(BALANCER_CLEANUP)).await?;
    writer.record(&service.meta, Event::normal("EnsuringLoadBalancer", "Ensuring load balancer"));
    writer.record(&service.meta, Event::normal("EnsuredLoadBalancer", "Ensured load balancer"));
    Ok(())
}

async fn let_go(writer: &Writer, service: &ServiceRef) -> Result<(), RequestError> {
    write(writer, service, &[], FinalizerEdit::Remove(BALANCER_CLEANUP)).await?;
    writer.record(&service.meta, Event::normal("DeletingLoadBalancer", "Deleting load balancer"));
    writer.record(&service.meta, Event::normal("DeletedLoadBalancer", "Deleted load balancer"));
    Ok(())
}

/// The role may write only the status, which takes finalizers too.
async fn write(
    writer: &Writer,
    service: &ServiceRef,
    addresses: &[IpAddr],
    finalizer: FinalizerEdit,
) -> Result<(), RequestError> {
    let ingress: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip, "ipMode": "VIP"})).collect();
    let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
    writer.patch(&service.meta, finalizer.merge_patch_with(&service.meta, status).of_status()).await.map(drop)
}
