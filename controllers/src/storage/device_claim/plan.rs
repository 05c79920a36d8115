//! Decides which claims a pod still needs, and which reservations a claim no longer needs.

use std::sync::Arc;

use serde_json::Value;
use shoal_actors::{Absent, Kind, Lookup, Meta, Name, Object, Text, Uid};

use super::{LivePods, ResourceClaims};
use crate::features::Features;
use crate::patch::{set_annotation, set_field};
use crate::storage::claim_from;
use crate::views::pod::Pod;
use crate::views::pod_claims::DeviceClaim;
use crate::views::resource_claim::{Consumer, ResourceClaim};

/// The scheduler adds this with an allocation.
pub const FINALIZER: &str = "resource.kubernetes.io/delete-protection";
/// Names the pod's entry that a claim was made for.
pub const ENTRY: &str = "resource.kubernetes.io/pod-claim-name";
const MAX_CONSUMERS: usize = 256;

type Claim = Arc<Object<ResourceClaim>>;

#[derive(Debug)]
pub enum Step {
    Create {
        pod: Meta,
        entry: Text,
        body: Value,
    },
    /// Names in the pod's status a claim that was made already.
    SetPodStatus {
        pod: Meta,
        entry: Text,
        claim: Name,
    },
    AwaitTemplate {
        pod: Meta,
        entry: Text,
        template: Name,
    },
    /// Sets who a claim is reserved for. With `free` it also gives up its devices, and then its finalizer.
    Reserve {
        claim: Claim,
        consumers: Vec<Consumer>,
        free: bool,
        /// The evidence for each pod that is left out because it does not exist.
        gone: Vec<Absent>,
    },
    Delete(Meta),
}

/// Whether it will never run again.
pub fn is_done(pod: &Object<Pod>) -> bool {
    pod.is_finished() || (pod.meta.is_terminating() && pod.spec.node_name.is_none())
}

impl ResourceClaims {
    pub(super) fn plan_pod(&self, pod: &Object<Pod>, features: Features) -> Vec<Step> {
        let entries =
            pod.spec.resource_claims.iter().filter(|_| !pod.meta.is_terminating() && !pod.is_finished());
        entries.filter_map(|entry| self.plan_entry(pod, entry, features)).collect()
    }

    fn plan_entry(&self, pod: &Object<Pod>, wanted: &DeviceClaim, features: Features) -> Option<Step> {
        let find = |name: &Name| self.claims.get(&pod.meta.namespace, name);
        let Some(template) = wanted.resource_claim_template_name.clone() else {
            return reserve(find(wanted.resource_claim_name.as_ref()?)?, pod);
        };
        if let Some(status) = pod.status.resource_claim_statuses.iter().find(|it| it.name == wanted.name) {
            // A status without a name says that no claim is needed.
            let claim = find(status.resource_claim_name.as_ref()?);
            if let Some(claim) = claim.filter(|claim| claim.meta.is_controlled_by(&pod.meta)) {
                return reserve(claim, pod);
            }
        }
        let (entry, pod) = (wanted.name.clone(), pod.meta.clone());
        let mut made = self.claims.controlled_by(&pod).into_iter();
        if let Some(claim) = made.find(|claim| claim.meta.annotations.get(ENTRY) == Some(&entry)) {
            return Some(Step::SetPodStatus { pod, entry, claim: claim.meta.name.clone() });
        }
        let Some(template) = self.templates.get(&pod.namespace, &template) else {
            return Some(Step::AwaitTemplate { pod, entry, template });
        };
        let mut body = claim_from(&template.spec, &pod);
        set_annotation(&mut body, ENTRY, Some(&entry));
        body["metadata"]["generateName"] = name_prefix(&pod.name, &entry).into();
        if features.is_at_least(35) {
            set_field(&mut body["metadata"]["ownerReferences"][0], "blockOwnerDeletion", None);
        }
        Some(Step::Create { pod, entry, body })
    }

    pub(super) fn plan_claim(&self, claim: Claim, live: &LivePods) -> Option<Step> {
        let done = |name: &Name, uid: &Uid| {
            self.pods
                .get(&claim.meta.namespace, name)
                .is_some_and(|pod| pod.meta.uid == *uid && is_done(&pod))
        };
        let mut consumers = claim.status.reserved_for.clone();
        let mut gone = Vec::new();
        consumers.retain(|consumer| match live.get(&consumer.uid) {
            _ if !consumer.is_pod() => true,
            Some(Lookup::Absent(evidence)) => {
                gone.push(evidence.clone());
                false
            }
            Some(Lookup::Found(pod)) => !is_done(pod),
            None => !done(&consumer.name, &consumer.uid),
        });
        let shrinks = consumers.len() < claim.status.reserved_for.len();
        // An allocation that nobody has reserved yet is about to be used, unless the claim is deleted.
        let free = consumers.is_empty()
            && claim.meta.has_finalizer(FINALIZER)
            && (shrinks || claim.meta.is_terminating());
        if shrinks || free {
            return Some(Step::Reserve { claim, consumers, free, gone });
        }
        let owner = claim.meta.controller().filter(|owner| owner.is(&Pod::resource()))?;
        let is_unneeded =
            consumers.is_empty() && !claim.meta.is_terminating() && done(&owner.name, &owner.uid);
        is_unneeded.then(|| Step::Delete(claim.meta.clone()))
    }
}

/// The scheduler reserves claims, so this is only for a pod that was created with its `nodeName` set.
fn reserve(claim: Claim, pod: &Object<Pod>) -> Option<Step> {
    let reserved = &claim.status.reserved_for;
    let lacking = reserved.len() < MAX_CONSUMERS && reserved.iter().all(|it| it.uid != pod.meta.uid);
    if !lacking
        || pod.spec.node_name.is_none()
        || claim.status.allocation.is_none()
        || claim.meta.is_terminating()
    {
        return None;
    }
    let (name, uid) = (pod.meta.name.clone(), pod.meta.uid.clone());
    let consumer = Consumer { api_group: Text::default(), resource: "pods".into(), name, uid };
    let consumers = reserved.iter().cloned().chain([consumer]).collect();
    Some(Step::Reserve { claim, consumers, free: false, gone: Vec::new() })
}

/// Both names, each cut by the same share if they leave no room for the random part.
pub fn name_prefix(pod: &str, entry: &str) -> String {
    const ROOM: usize = 57;
    let whole = format!("{pod}-{entry}-");
    let cut = |name: &str| String::from_iter(name.chars().take(name.len() * ROOM / whole.len()));
    // A dot may not come before a hyphen.
    if whole.len() <= ROOM { whole } else { format!("{}-{}", cut(pod).trim_end_matches('.'), cut(entry)) }
}
