//! The condition `Unused` of a bound claim, which the claim protection controller keeps.
//!
//! People delete the claims that it calls unused. So it turns false on the word of the cache, but true only after a live
//! list of the namespace's pods.

use jiff::Timestamp;
use shoal_actors::{Cache, Key, Meta, Object};

use crate::condition::Condition;
use crate::storage::users;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::pod_claims::needs_volumes;
use crate::views::volume::VolumePhase;

const UNUSED: &str = "Unused";
/// The claims of a namespace that have fallen out of use are one key, so that they share a list of its pods.
pub const UNUSED_CLAIMS: &str = "UnusedClaims";

/// Whether the pod, scheduled or not, has or will have a use for the claim.
pub fn uses(pod: &Object<Pod>, claim: &Meta) -> bool {
    needs_volumes(pod) && pod.spec.volumes.iter().any(|volume| volume.uses(&pod.meta, claim))
}

/// Whether the claim is unused by what the cache shows, unless its condition says the same already.
pub fn change_of_use(claim: &Object<PersistentVolumeClaim>, pods: &Cache<Pod>) -> Option<bool> {
    if claim.status.phase != VolumePhase::Bound || claim.meta.is_terminating() {
        return None;
    }
    let is_unused = !users(pods, &claim.meta).iter().any(|pod| needs_volumes(pod));
    (claim.status.conditions.get(UNUSED).map(Condition::holds) != Some(is_unused)).then_some(is_unused)
}

/// The key that must run for the claim's condition, if one must.
pub fn key(claim: &Object<PersistentVolumeClaim>, pods: &Cache<Pod>) -> Option<Key> {
    let is_unused = change_of_use(claim, pods)?;
    Some(if is_unused { Key::synthetic(UNUSED_CLAIMS, &claim.meta.namespace) } else { claim.meta.key() })
}

pub fn condition(is_unused: bool, now: Timestamp) -> Condition {
    let (reason, message) = match is_unused {
        true => ("NoPodsUsingPVC", "No pods are currently referencing this PVC"),
        false => ("PodUsingPVC", "A pod is currently referencing this PVC"),
    };
    Condition::new(UNUSED, is_unused, reason, message, now)
}
