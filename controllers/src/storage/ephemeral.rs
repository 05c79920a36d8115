//! Makes the claim of each of a pod's generic ephemeral volumes. The garbage collector deletes it with the pod.
//!
//! The counterpart of KCM's `ephemeral-volume-controller`. Unlike KCM, one volume's failure does not hold up the
//! pod's others.

use serde_json::Value;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Meta, Name, ReconcileRequest, Verb, Writer,
};

use super::{MAX_RETRY_DELAY, claim_from};
use crate::events::EventDeduplicator;
use crate::views::claim::PersistentVolumeClaim;
use crate::views::pod::Pod;
use crate::views::pod_claims::{USING_CLAIM, Volume};

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("ephemeral-volume-controller", |setup| {
        setup.requires::<PersistentVolumeClaim>(&[Verb::CREATE]);
        let pods = setup.watches::<Pod>(|change, keys| {
            let added = change.new.filter(|pod| change.old.is_none() && has_ephemeral(pod));
            keys.extend(added.map(|pod| pod.meta.key()));
        });
        let users = pods.clone();
        let claims = setup.watches::<PersistentVolumeClaim>(move |change, keys| {
            if let Some(gone) = change.old.filter(|_| change.new.is_none()) {
                let pods = users.find(&USING_CLAIM, &(gone.meta.namespace.clone(), gone.meta.name.clone()));
                keys.extend(pods.iter().filter(|pod| has_ephemeral(pod)).map(|pod| pod.meta.key()));
            }
        });
        EphemeralVolumes { pods, claims }
    })
    .event_source("ephemeral_volume")
}

fn has_ephemeral(pod: &Pod) -> bool {
    pod.spec.volumes.iter().any(|volume| matches!(volume, Volume::Ephemeral { .. }))
}

fn failure(volume: &str, cause: &str) -> Event {
    Event::warning("FailedBinding", format!("ephemeral volume {volume}: {cause}"))
}

struct EphemeralVolumes {
    pods: Cache<Pod>,
    claims: Cache<PersistentVolumeClaim>,
}

#[derive(Debug, Default)]
struct Plan {
    /// The pod, the volume's name, and its claim.
    missing: Vec<(Meta, Name, Value)>,
    events: EventDeduplicator,
}

impl Controller for EphemeralVolumes {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Plan, Error> {
        let mut plan = Plan::default();
        let Some(pod) = self.pods.at(&request.key).filter(|pod| !pod.meta.is_terminating()) else {
            return Ok(plan);
        };
        let Meta { namespace, name: pod_name, .. } = &pod.meta;
        for volume in pod.spec.volumes.iter() {
            let (Volume::Ephemeral { name, template }, Some(claim)) = (volume, volume.claim_name(&pod.meta))
            else {
                continue;
            };
            match self.claims.get(namespace, &claim) {
                Some(found) if found.meta.is_controlled_by(&pod.meta) => {}
                Some(_) => {
                    let cause = format!(
                        "PVC {namespace}/{claim} was not created for pod {namespace}/{pod_name} (pod is not owner)"
                    );
                    plan.events.add(request.memory(), &pod.meta, failure(name, &cause));
                }
                None => {
                    let mut body = claim_from(&serde_json::from_str(template)?, &pod.meta);
                    body["metadata"]["name"] = claim.as_str().into();
                    plan.missing.push((pod.meta.clone(), name.clone(), body));
                }
            }
        }
        Ok(plan)
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        plan.events.emit_repeating(writer).remember(writer);
        let mut outcome = Ok(());
        for (pod, volume, body) in plan.missing {
            if let Err(error) = writer
                .because(format!("it is the ephemeral volume {volume} of {}", pod.key()))
                .create::<PersistentVolumeClaim>(&pod.namespace, body)
                .await
            {
                if !error.is_routine() {
                    let cause = format!("create PVC {}-{volume}: {}", pod.name, error.message());
                    writer.record_event(&pod, failure(&volume, &cause));
                }
                outcome = Err(Error::from(error).retry_within(MAX_RETRY_DELAY));
            }
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::storage::fixtures::*;
    use crate::storage::key_of;
    use crate::testing::time;

    #[test]
    fn a_live_pod_gets_its_claim_and_never_takes_anothers() {
        let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"fieldOfTheFuture": 1}});
        let pod = spec(
            pod("p", None),
            json!({"volumes": [{"name": "data", "ephemeral": {"volumeClaimTemplate": template}}]}),
        );
        let cases = [
            // The pod, a claim that exists, and how many claims are created and Warnings emitted.
            (pod.clone(), claim("other", "1"), 1, 0),
            (deleted(pod.clone()), claim("other", "1"), 0, 0),
            (pod.clone(), owned(claim("p-data", "1"), "p"), 0, 0),
            (pod, owned(claim("p-data", "1"), "earlier"), 0, 1),
        ];
        let request = ReconcileRequest::new(key_of::<Pod>(&"shop".into(), "p"), time(0));
        for (pod, claim, made, warnings) in cases {
            let plan = EphemeralVolumes { pods: cache([pod]), claims: cache([claim.clone()]) }
                .plan(&request, ())
                .unwrap();
            assert_eq!((plan.missing.len(), plan.events.unsent.len()), (made, warnings), "{claim}");
            for (.., body) in plan.missing {
                assert_eq!((&body["spec"], &body["metadata"]["name"]), (&template["spec"], &json!("p-data")));
            }
        }
    }
}
