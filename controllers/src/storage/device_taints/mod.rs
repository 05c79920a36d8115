//! Deletes the pods whose devices have a `NoExecute` taint that their claim does not tolerate, or no longer does.
//!
//! The counterpart of KCM's `device-taint-eviction-controller`. A DeviceTaintRule is the key for its own taint, and a
//! ResourceClaim for those that ResourceSlices put on its devices. Unlike KCM, it
//! - reads the claim and the source of the taint live before it evicts;
//! - leaves alone pods that have ended;
//! - takes a toleration without an effect to cover `NoExecute`, as the API says;
//! - selects no device for a rule with a `deviceClassName` or CEL `selectors`, which only 1.34 has, and warns of it.

mod objects;
mod plan;
mod status;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Key, Kind, Meta, Object, Patch, Reader,
    ReconcileRequest, RequestError, Setup, Verb, Writer,
};

use self::objects::{DeviceTaintRule, ResourceSlice};
use self::plan::{Eviction, Plan, TaintSource};
use crate::features::{FeatureGates, Gate};
use crate::parallel::write_all;
use crate::pods::eviction::{disruption, evict};
use crate::views::pod::Pod;
use crate::views::resource_claim::{ALLOCATED_IN, RESERVED_FOR, ResourceClaim};

const NAME: &str = "device-taint-eviction-controller";
const EVENT_REASON: &str = "DeviceTaintManagerEviction";
const CONCURRENCY: usize = 8;
/// How soon to plan again if a live read shows that a cache is behind.
const STALE_RETRY: Duration = Duration::from_secs(1);

pub fn definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new(NAME, move |setup| DeviceTaints::new(setup, gates))
}

#[derive(Clone, Default)]
struct DeviceTaints {
    claims: Cache<ResourceClaim>,
    slices: Cache<ResourceSlice>,
    rules: Cache<DeviceTaintRule>,
    pods: Cache<Pod>,
    gates: FeatureGates,
}

impl DeviceTaints {
    fn new(setup: &mut Setup, gates: FeatureGates) -> Self {
        setup.requires::<Pod>(&[Verb::DELETE, Verb::PATCH_STATUS]);
        let has_rules = move |version| gates.at(version).has(Gate::DRADeviceTaintRules);
        setup.requires_if::<DeviceTaintRule>(Verb::PATCH_STATUS, has_rules);
        setup.works_without::<DeviceTaintRule>();
        let rules = setup.reconciles();
        let controller =
            Self { claims: setup.reads(), slices: setup.reads(), rules, pods: setup.reads(), gates };

        let this = controller.clone();
        setup.watches::<ResourceClaim>(move |change, keys| {
            change.sides().for_each(|it| this.enqueue(it, keys))
        });
        let this = controller.clone();
        setup.watches::<ResourceSlice>(move |change, keys| {
            let claims = change.sides().flat_map(|slice| this.claims.find(&ALLOCATED_IN, &slice.pool()));
            claims.for_each(|claim| this.enqueue(&claim, keys));
        });
        let this = controller.clone();
        setup.watches::<Pod>(move |change, keys| {
            if let Some(pod) = change.sides().next().filter(|pod| !pod.spec.resource_claims.is_empty())
                && change.alters(|pod| (plan::may_be_evicted(pod), &pod.status.resource_claim_statuses))
            {
                this.claims
                    .find(&RESERVED_FOR, &pod.meta.uid)
                    .iter()
                    .for_each(|claim| this.enqueue(claim, keys));
            }
        });
        controller
    }

    /// Adds the key of an allocated claim, and those of the rules that select its devices.
    fn enqueue(&self, claim: &Object<ResourceClaim>, keys: &mut Vec<Key>) {
        keys.extend(claim.status.allocation.as_ref().map(|_| claim.meta.key()));
        let selects = |rule: &Arc<Object<DeviceTaintRule>>| {
            claim.devices().any(|it| rule.selects(&it.driver, &it.pool, &it.device))
        };
        keys.extend(self.rules.all().into_iter().filter(selects).map(|rule| rule.meta.key()));
    }
}

impl Controller for DeviceTaints {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Plan, Error> {
        Ok(self.decide(request))
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        let Plan { due, cancelled, status, mut memory, requeue, now } = plan;
        requeue.into_iter().for_each(|time| writer.requeue_at(time));
        cancelled
            .iter()
            .for_each(|pod| writer.record_event(pod, Event::normal(EVENT_REASON, "Cancelling deletion")));
        memory.events = memory.events.emit_repeating(writer);
        if let Some((rule, condition)) = status {
            let body = json!({
                "apiVersion": rule.resource.api_version(), "kind": rule.resource.kind(),
                "metadata": {"name": rule.name}, "status": {"conditions": [condition]},
            });
            // A status that cannot be written must not keep a pod on a failed device.
            if let Err(error) = writer.patch(&rule, Patch::apply(NAME, body).of_status()).await
                && due.is_empty()
            {
                return Err(error.into());
            }
        }
        let evicted = Cell::new(0);
        let evictions = due.iter().map(async |Eviction { pod, claim, source, .. }| {
            if !is_current(writer.live(), claim, source).await? {
                writer.requeue_after(STALE_RETRY);
                return Ok(());
            }
            let message = "Device Taint manager: deleting due to NoExecute taint";
            let condition = disruption("DeletionByDeviceTaintManager", message, now);
            let reason = format!(
                "it is evicted, for a device of {} has a taint that it tolerates no longer",
                claim.key()
            );
            if evict(&writer.because(reason), pod, condition).await? {
                writer.record_event(&pod.meta, Event::normal(EVENT_REASON, "Marking for deletion"));
                evicted.set(evicted.get() + 1);
            }
            Ok(())
        });
        let outcome = write_all(CONCURRENCY, evictions).await.worst_error();
        memory.evicted += evicted.get();
        writer.remember(memory);
        Ok(outcome?)
    }
}

/// Whether the claim and the taint are still as the caches showed them.
async fn is_current(live: &Reader, claim: &Meta, source: &TaintSource) -> Result<bool, RequestError> {
    let now = live.get_as_replica::<ResourceClaim>(&claim.namespace, &claim.name).await?;
    let is_still_tainted = match source {
        TaintSource::Rule(rule) => has_same_spec::<DeviceTaintRule>(live, rule).await?,
        TaintSource::Slice(slice) => has_same_spec::<ResourceSlice>(live, slice).await?,
    };
    Ok(now.is_some_and(|now| now.meta.revision == claim.revision) && is_still_tainted)
}

async fn has_same_spec<K: Kind>(live: &Reader, cached: &Meta) -> Result<bool, RequestError> {
    let now = live.get_as_replica::<K>(&cached.namespace, &cached.name).await?;
    Ok(now.is_some_and(|now| now.meta.uid == cached.uid && now.meta.generation == cached.generation))
}
