//! What ResourceClaims add to a quota's usage.

use std::collections::HashSet;
use std::sync::Arc;

use shoal_actors::{Cache, Kind, Name, Namespace, Object};

use crate::views::pod::Pod;
use crate::views::quantity::Quantity;
use crate::views::resource_claim::{DeviceClass, DeviceCount, ResourceClaim};

/// With a class's name after it, this is the extended resource that every DeviceClass has.
pub const IMPLICIT_PREFIX: &str = "deviceclass.resource.kubernetes.io/";
/// Marks the claim that the scheduler made for the extended resources of a pod's containers.
const FOR_EXTENDED_RESOURCES: &str = "resource.kubernetes.io/extended-resource-claim";
/// The most devices that one ResourceClaim can get, which is the charge for asking for all.
const ALL_DEVICES: i64 = 32;

/// How many devices a claim asks for from the classes that `count`. Of a request's alternatives, the largest is charged.
pub fn requested(claim: &ResourceClaim, counts: impl Fn(&Name) -> bool) -> Quantity {
    let charge = |it: &DeviceCount| {
        let count = if it.allocation_mode == "All" { ALL_DEVICES } else { it.count.unwrap_or(1) };
        Quantity::from(usize::try_from(count).ok().filter(|_| counts(&it.device_class_name)).unwrap_or(0))
    };
    let requests = claim.spec.devices.requests.iter();
    requests.filter_map(|it| it.exactly.iter().chain(&it.first_available).map(charge).max()).sum()
}

/// What `claims` take of an extended resource, beyond what their pods are `charged` for it already.
pub fn extended_usage(
    resource: &str,
    claims: &[Arc<Object<ResourceClaim>>],
    classes: &Cache<DeviceClass>,
    pods: &[Arc<Object<Pod>>],
    charged: impl Fn(&Object<Pod>) -> Quantity,
) -> Quantity {
    let provides = |name: &Name| {
        classes.get(&Namespace::default(), name).is_some_and(|class| {
            resource.strip_prefix(IMPLICIT_PREFIX) == Some(name)
                || class.spec.extended_resource_name.as_deref() == Some(resource)
        })
    };
    let mut oldest_first = Vec::from_iter(claims);
    oldest_first.sort_by_key(|claim| claim.meta.created);
    // Anyone can write the annotation, so each pod's charge is set off only once.
    let mut set_off = HashSet::new();
    let usage = oldest_first.into_iter().map(|claim| {
        let is_generated = claim.meta.annotations.get(FOR_EXTENDED_RESOURCES) == Some("true");
        let owner = claim.meta.controller().filter(|it| is_generated && it.is(&Pod::resource()));
        let pod = owner.filter(|it| set_off.insert(it.uid.clone())).and_then(|owner| {
            let at = pods.binary_search_by(|pod| pod.meta.name.cmp(&owner.name)).ok()?;
            pods.get(at).filter(|pod| pod.meta.uid == owner.uid)
        });
        (requested(claim, provides) - pod.map_or(Quantity::ZERO, |pod| charged(pod))).max(Quantity::ZERO)
    });
    usage.sum()
}
