//! Makes ResourceClaims for pods from templates, and frees their devices when the pods are done.
//!
//! The counterpart of KCM's `resourceclaim-controller`. Pods and claims are both keys. Unlike KCM, it reads a missing
//! pod live before it clears its reservation, and a reservation for something other than a pod does not stop it from
//! clearing those of pods.

mod plan;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Event, Key, Kind, KubernetesVersion, Lookup,
    Meta, Object, Patch, Reader, ReconcileRequest, RequestError, Setup, Text, Uid, Verb, Writer,
};

use self::plan::{FINALIZER, Step, is_done};
use super::MAX_RETRY_DELAY;
use crate::features::FeatureGates;
use crate::patch::{FinalizerEdit, set_field};
use crate::views::pod::Pod;
use crate::views::pod_claims::{USING_DEVICES, USING_TEMPLATE};
use crate::views::resource_claim::{RESERVED_FOR, ResourceClaim, ResourceClaimTemplate};

pub fn definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("resourceclaim-controller", move |setup| {
        setup.requires::<ResourceClaim>(&[Verb::CREATE, Verb::DELETE, Verb::UPDATE, Verb::UPDATE_STATUS]);
        setup.requires::<Pod>(&[Verb::GET, Verb::PATCH_STATUS]);
        // The API server asks for this when it validates a change of the allocation or the reservations.
        setup.requires_if::<ResourceClaim>(Verb::UPDATE.on("binding"), |version| {
            version > KubernetesVersion::v1(35)
        });
        let devices =
            ResourceClaims { pods: setup.reads(), claims: setup.reads(), templates: setup.reads(), gates };
        devices.watch(setup);
        devices
    })
    .account("resource-claim-controller")
    .event_source("resource_claim")
}

struct ResourceClaims {
    pods: Cache<Pod>,
    claims: Cache<ResourceClaim>,
    templates: Cache<ResourceClaimTemplate>,
    gates: FeatureGates,
}

impl ResourceClaims {
    fn watch(&self, setup: &mut Setup) {
        let claims = self.claims.clone();
        setup.watches::<Pod>(move |change, keys| {
            let Some(pod) = change.new.or(change.old) else { return };
            if !pod.spec.resource_claims.is_empty() {
                keys.push(pod.meta.key());
            }
            if change.new.is_none_or(is_done) {
                let held = claims
                    .find(&RESERVED_FOR, &pod.meta.uid)
                    .into_iter()
                    .chain(claims.controlled_by(&pod.meta));
                keys.extend(held.map(|claim| claim.meta.key()));
            }
        });
        let here = |object: &Meta| (object.namespace.clone(), object.name.clone());
        let pods = self.pods.clone();
        setup.watches::<ResourceClaim>(move |change, keys| {
            if let Some(claim) = change.new.or(change.old) {
                keys.push(claim.meta.key());
                keys.extend(pods.find(&USING_DEVICES, &here(&claim.meta)).iter().map(|pod| pod.meta.key()));
            }
        });
        let pods = self.pods.clone();
        setup.watches::<ResourceClaimTemplate>(move |change, keys| {
            let users =
                change.new.iter().flat_map(|template| pods.find(&USING_TEMPLATE, &here(&template.meta)));
            keys.extend(users.map(|pod| pod.meta.key()));
        });
    }
}

fn is_pod(key: &Key) -> bool {
    key.kind == *Pod::resource().kind()
}

/// Live reads of the pods that a claim is reserved for and that the cache lacks.
type LivePods = HashMap<Uid, Lookup<Arc<Object<Pod>>>>;

impl Controller for ResourceClaims {
    type Facts = LivePods;
    type Plan = Vec<Step>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        let mut pods = LivePods::new();
        let Some(claim) = self.claims.at(&request.key).filter(|_| !is_pod(&request.key)) else {
            return Ok(pods);
        };
        let namespace = &request.key.namespace;
        for consumer in claim.status.reserved_for.iter().filter(|it| it.is_pod()) {
            if self.pods.get(namespace, &consumer.name).is_none_or(|pod| pod.meta.uid != consumer.uid) {
                let pod = live.lookup(namespace, &consumer.name, Some(&consumer.uid)).await?;
                pods.insert(consumer.uid.clone(), pod);
            }
        }
        Ok(pods)
    }

    fn plan(&self, request: &ReconcileRequest, live: Self::Facts) -> Result<Vec<Step>, Error> {
        Ok(match is_pod(&request.key) {
            true => self
                .pods
                .at(&request.key)
                .map(|pod| self.plan_pod(&pod, self.gates.of(request)))
                .unwrap_or_default(),
            false => {
                Vec::from_iter(self.claims.at(&request.key).and_then(|claim| self.plan_claim(claim, &live)))
            }
        })
    }

    async fn execute(&self, plan: Vec<Step>, writer: &Writer) -> Result<(), Error> {
        let mut outcome = Ok(());
        for step in plan {
            outcome = outcome.and(execute(step, writer).await);
        }
        outcome.map_err(|error| Error::from(error).retry_within(MAX_RETRY_DELAY))
    }
}

fn failure(entry: &str, cause: &str) -> Event {
    Event::warning("FailedResourceClaimCreation", format!("PodResourceClaim {entry}: {cause}"))
}

/// Notes in a pod's status which claim was made for one of its entries.
async fn set_pod_status(writer: &Writer, pod: &Meta, entry: &Text, claim: &str) -> Result<(), RequestError> {
    let statuses = json!([{"name": entry, "resourceClaimName": claim}]);
    let patch = Patch::strategic(json!({"status": {"resourceClaimStatuses": statuses}}));
    writer.patch(pod, patch.of_status()).await.map(drop)
}

async fn execute(step: Step, writer: &Writer) -> Result<(), RequestError> {
    match step {
        Step::Create { pod, entry, body } => {
            let created = writer
                .because(format!("{} needs it", pod.key()))
                .create::<ResourceClaim>(&pod.namespace, body)
                .await;
            if let Some(error) = created.as_ref().err().filter(|error| !error.is_routine()) {
                writer.record_event(
                    &pod,
                    failure(&entry, &format!("create ResourceClaim: {}", error.message())),
                );
            }
            set_pod_status(writer, &pod, &entry, &created?.meta.name).await?;
        }
        Step::SetPodStatus { pod, entry, claim } => set_pod_status(writer, &pod, &entry, &claim).await?,
        Step::AwaitTemplate { pod, entry, template } => {
            let cause = format!(
                "resource claim template {template:?}: resourceclaimtemplate.resource.k8s.io {template:?} not found"
            );
            writer.record_event(&pod, failure(&entry, &cause));
        }
        Step::Reserve { claim, consumers, free, gone } => {
            let evidence = String::from_iter(gone.iter().map(|evidence| format!("; {evidence}")));
            let writer = match free || consumers.len() < claim.status.reserved_for.len() {
                true => writer.destroying_because(format!("a pod no longer needs its devices{evidence}")),
                false => writer.because("a pod on a node needs its devices"),
            };
            let edit = |json: &mut Value| {
                set_field(
                    &mut json["status"],
                    "reservedFor",
                    (!consumers.is_empty()).then(|| json!(consumers)),
                );
                if free {
                    ["allocation", "devices"]
                        .iter()
                        .for_each(|field| set_field(&mut json["status"], field, None));
                }
                Ok(())
            };
            let written = writer.update_subresource(&claim, "status", edit).await?;
            if free {
                let claim = written.as_ref().unwrap_or(&claim);
                writer
                    .update(claim, |json| FinalizerEdit::Remove(FINALIZER).apply_to(json, &claim.meta))
                    .await?;
            }
        }
        Step::Delete(claim) => drop(
            writer
                .because("the pod that it was made for no longer needs it")
                .delete(&claim, Deletion::default().if_unchanged())
                .await?,
        ),
    }
    Ok(())
}
