//! Marks ServiceCIDRs ready, and keeps a deleted one while a Service's address depends on it.
//!
//! The counterpart of KCM's `service-cidr-controller`. Unlike KCM, it does not count on a ServiceCIDR that is
//! being deleted too, and lists the addresses live before it lets one go.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::networking::v1 as networking;
use serde::Deserialize;
use shoal_actors::protobuf::Schema;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Kind, Namespace, Object, ReconcileRequest,
    Resource, SharedList, Slim, Text, Verb, Writer,
};

use crate::condition::Conditions;
use crate::condition::whole_seconds;
use crate::patch::{ConditionPatch, FinalizerEdit};
use crate::views::ConditionStatus;
use crate::views::address::{parse_ip, parse_range};

const FINALIZER: &str = "networking.k8s.io/service-cidr-finalizer";
/// How long the API servers may go on allocating from a deleted range.
const GRACE: SignedDuration = SignedDuration::from_secs(10);
const READY: &str = "Kubernetes Service CIDR is ready";
const IN_USE: &str =
    "There are still IPAddresses referencing the ServiceCIDR, please remove them or create a new ServiceCIDR";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServiceCidr {
    spec: Spec,
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    cidrs: SharedList<Text>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Conditions,
}

impl Kind for ServiceCidr {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<networking::ServiceCIDR>()
    }
}

impl ServiceCidr {
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.spec.cidrs.iter().filter_map(|range| parse_range(range))
    }

    /// Whether the API server could give `ip` from it, which it never does with a range's own address or
    /// IPv4's broadcast address.
    fn offers(&self, ip: IpAddr) -> bool {
        self.ranges()
            .any(|it| it.contains(&ip) && ip != it.network() && (ip.is_ipv6() || ip != it.broadcast()))
    }
}

#[derive(Debug, Deserialize)]
struct IpAddress {}

impl Kind for IpAddress {
    type Keep = Slim;
    const PROTOBUF: Option<Schema> = Some(&[]);

    fn resource() -> Resource {
        Resource::of::<networking::IPAddress>()
    }
}

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("service-cidr-controller", |setup| {
        setup.requires::<ServiceCidr>(&[Verb::PATCH, Verb::PATCH_STATUS]);
        let cidrs = setup.reconciles::<ServiceCidr>();
        let all = cidrs.clone();
        let leaving =
            move || all.all().into_iter().filter(|it| it.meta.is_terminating()).map(|it| it.meta.key());
        let also_leaving = leaving.clone();
        setup.watches::<ServiceCidr>(move |_, keys| keys.extend(also_leaving()));
        ServiceCidrs { cidrs, addresses: setup.watches(move |_, keys| keys.extend(leaving())) }
    })
    .account("service-cidrs-controller")
}

struct ServiceCidrs {
    cidrs: Cache<ServiceCidr>,
    addresses: Cache<IpAddress>,
}

#[derive(Debug, PartialEq)]
enum Step {
    Protect,
    Report(Box<ConditionPatch>),
    WaitUntil(Timestamp),
    Release,
}

impl ServiceCidrs {
    /// A test for whether an address would be left without a range if `cidr` were deleted.
    fn needs<'a>(&self, cidr: &'a ServiceCidr) -> impl Fn(&Object<IpAddress>) -> bool + use<'a> {
        let mut staying = self.cidrs.all();
        staying.retain(|it| !it.meta.is_terminating());
        move |address| {
            let manager = address.meta.labels.get("ipaddress.kubernetes.io/managed-by");
            let ip = parse_ip(&address.meta.name).filter(|_| manager == Some("ipallocator.k8s.io"));
            ip.is_some_and(|ip| cidr.offers(ip) && !staying.iter().any(|other| other.offers(ip)))
        }
    }

    fn step(&self, cidr: &Object<ServiceCidr>, now: Timestamp) -> Option<Step> {
        let report = |holds, reason, message| {
            let ready = cidr.status.conditions.get("Ready");
            let is_set =
                ready.is_some_and(|it| it.holds() == holds && it.message.as_deref() == Some(message));
            let status = if holds { ConditionStatus::True } else { ConditionStatus::False };
            let condition = ConditionPatch::new("Ready", status)
                .reason(reason, message)
                .last_transition_time(whole_seconds(now));
            (!is_set).then(|| Step::Report(Box::new(condition)))
        };
        let protected = cidr.meta.has_finalizer(FINALIZER);
        let Some(deleted) = cidr.meta.deleted else {
            return if protected { report(true, "", READY) } else { Some(Step::Protect) };
        };
        let needs = self.needs(cidr);
        if self.addresses.all().iter().any(|address| needs(address)) {
            return report(false, "Terminating", IN_USE);
        }
        let safe = deleted.checked_add(GRACE).unwrap_or(deleted);
        protected.then_some(if now < safe { Step::WaitUntil(safe) } else { Step::Release })
    }
}

impl Controller for ServiceCidrs {
    type Facts = ();
    type Plan = Option<(Step, Arc<Object<ServiceCidr>>)>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        Ok(self.cidrs.at(&request.key).and_then(|cidr| Some((self.step(&cidr, request.now)?, cidr))))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((step, cidr)) = plan else { return Ok(()) };

        match step {
            Step::WaitUntil(time) => writer.requeue_at(time),
            Step::Protect => drop(
                writer
                    .because(format!("it needs the finalizer {FINALIZER}"))
                    .patch(&cidr.meta, FinalizerEdit::Add(FINALIZER).strategic_patch().if_unchanged())
                    .await?,
            ),
            Step::Report(ready) => {
                let is_ready = ready.status == ConditionStatus::True;
                let patch = ConditionPatch::status_patch(&[*ready]);
                writer.patch(&cidr.meta, patch.if_unchanged()).await.inspect_err(|error| {
                    if is_ready && !error.is_routine() {
                        let message = "The ServiceCIDR Status can not be set to Ready=True";
                        writer
                            .record_event(&cidr.meta, Event::warning("KubernetesServiceCIDRError", message));
                    }
                })?;
            }
            Step::Release => {
                // An address that the cache has yet to show will trigger the key when it does.
                let addresses = writer.live().list_now(&self.addresses, &Namespace::default(), "").await?;
                if let Some(evidence) = addresses.none(self.needs(&cidr)) {
                    writer
                        .destroying_because(format!("no address needs it, so its finalizer goes: {evidence}"))
                        .patch(&cidr.meta, FinalizerEdit::Remove(FINALIZER).strategic_patch())
                        .await?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{object, time};

    fn cidr(name: &str, range: &str, deleted: bool) -> Arc<Object<ServiceCidr>> {
        object(json!({
            "metadata": {"name": name, "finalizers": [FINALIZER], "deletionTimestamp": deleted.then(|| time(0))},
            "spec": {"cidrs": [range]},
            "status": {"conditions": [{"type": "Ready", "status": "True", "message": READY}]},
        }))
    }

    #[test]
    fn a_deleted_range_stays_while_an_address_has_no_other() {
        let ours = "ipallocator.k8s.io";
        let cases = [
            // An address and its manager, another range and whether it is deleted, the second, the step.
            ("10.0.0.127", ours, "10.1.0.0/16", false, 99, "Report"),
            ("10.0.0.127", ours, "10.0.0.0/16", false, 99, "Release"),
            ("10.0.0.127", ours, "10.0.0.0/16", false, 9, "WaitUntil"),
            ("10.0.0.127", ours, "10.0.0.0/16", true, 99, "Report"),
            ("10.0.0.127", ours, "10.0.0.0/25", false, 99, "Report"),
            ("10.0.0.127", "theirs", "10.1.0.0/16", false, 99, "Release"),
            ("10.0.1.1", ours, "fd00::/112", false, 10, "Release"),
        ];
        for (ip, manager, other, deleted, second, expected) in cases {
            let subject = cidr("a", "10.0.0.0/24", true);
            let labels = json!({"ipaddress.kubernetes.io/managed-by": manager});
            let controller = ServiceCidrs {
                cidrs: Cache::from_iter([subject.clone(), cidr("b", other, deleted)]),
                addresses: Cache::from_iter([object(json!({"metadata": {"name": ip, "labels": labels}}))]),
            };
            let step = format!("{:?}", controller.step(&subject, time(second)).unwrap());
            assert!(step.starts_with(expected), "{ip} {manager} {other} {deleted} {second}: {step}");
        }
    }

    #[test]
    fn a_range_is_protected_before_it_is_ready_and_then_left_alone() {
        let controller = ServiceCidrs { cidrs: Cache::default(), addresses: Cache::default() };
        let new = object(json!({"metadata": {"name": "a"}}));
        assert_eq!(controller.step(&new, time(0)), Some(Step::Protect));
        assert_eq!(controller.step(&cidr("a", "10.0.0.0/24", false), time(0)), None);
    }
}
