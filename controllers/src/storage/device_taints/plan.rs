//! Decides which pods a key's taints evict, and when.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Event, Kind, Meta, Object, ReconcileRequest, Text, Uid};

use super::DeviceTaints;
use super::objects::{DeviceTaintRule, IN_POOL, ResourceSlice};
use crate::condition::Condition;
use crate::events::EventDeduplicator;
use crate::features::{Features, Gate};
use crate::pods::{PodRef, is_active};
use crate::views::pod::Pod;
use crate::views::resource_claim::{AllocatedDevice, ResourceClaim};
use crate::views::taint::{NO_EXECUTE, Taint, Tolerance};

/// The most pods that one reconcile evicts.
const BURST: usize = 500;

#[derive(Debug, Default)]
pub struct Plan {
    pub due: Vec<Eviction>,
    /// The pods that were to be evicted later, and may now stay.
    pub cancelled: Vec<Meta>,
    /// A rule, and its new condition.
    pub status: Option<(Meta, Condition)>,
    pub memory: Memory,
    pub requeue: Option<Timestamp>,
    pub now: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Eviction {
    pub pod: PodRef,
    pub at: Timestamp,
    pub claim: Meta,
    pub source: TaintSource,
}

#[derive(Clone, Debug)]
pub enum TaintSource {
    Rule(Meta),
    Slice(Meta),
}

/// What one reconcile hands to the next.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// The rule that it is about.
    rule: Uid,
    pending: Vec<Meta>,
    pub evicted: usize,
    pub events: EventDeduplicator,
}

pub fn may_be_evicted(pod: &Object<Pod>) -> bool {
    pod.spec.node_name.is_some() && is_active(pod)
}

/// When a `NoExecute` taint that was added at that time ends the use of `device`, if it ever does.
fn eviction_time(taint: &Taint, device: &AllocatedDevice) -> Option<Timestamp> {
    let taint = Taint { effect: NO_EXECUTE.into(), ..taint.clone() };
    let mut shortest = None::<i64>;
    for toleration in device.tolerations.iter() {
        match toleration.tolerance_of(&taint) {
            Tolerance::No => {}
            Tolerance::Unknown => return None,
            Tolerance::Yes => {
                shortest = Some(toleration.toleration_seconds?.min(shortest.unwrap_or(i64::MAX)))
            }
        }
    }
    taint.time_added?.checked_add(SignedDuration::from_secs(shortest.unwrap_or(0).max(0))).ok()
}

impl DeviceTaints {
    pub(super) fn decide(&self, request: &ReconcileRequest) -> Plan {
        let (features, now) = (self.gates.of(request), request.now);
        let before = request.memory::<Memory>().cloned().unwrap_or_default();
        let mut plan = Plan { now, ..Plan::default() };
        let mut evictions = Vec::new();
        if request.key.kind == *ResourceClaim::resource().kind() {
            evictions.extend(self.claims.at(&request.key).iter().flat_map(|claim| self.by_slices(claim)));
        } else if let Some(rule) = self.rules.at(&request.key)
            && (features.has(Gate::DRADeviceTaintRules) || !features.is_at_least(35))
        {
            plan.memory.rule = rule.meta.uid.clone();
            plan.memory.evicted = if before.rule == rule.meta.uid { before.evicted } else { 0 };
            if let Some(field) = rule.unsupported_field() {
                let message = format!("Selecting no device, as shoal cannot evaluate deviceSelector.{field}");
                plan.memory.events.add(
                    Some(&before.events),
                    &rule.meta,
                    Event::warning("UnsupportedSelector", message),
                );
            }
            evictions = self.by_rule(&rule, features);
            // The rules of 1.34 have no status.
            if features.is_at_least(35) {
                let condition = self.condition(&rule, &evictions, plan.memory.evicted, now);
                plan.status = condition.map(|condition| (rule.meta.clone(), condition));
            }
            evictions.retain(|_| rule.spec.taint.effect == NO_EXECUTE);
        }

        let affected: HashSet<_> = evictions.iter().map(|it| &it.pod.meta.uid).collect();
        let stays = |pod: &Meta| {
            let cached = self.pods.get(&pod.namespace, &pod.name);
            !affected.contains(&pod.uid)
                && cached.is_some_and(|it| it.meta.uid == pod.uid && may_be_evicted(&it))
        };
        plan.cancelled = before.pending.into_iter().filter(stays).collect();
        let (mut due, later): (Vec<_>, Vec<_>) = evictions.into_iter().partition(|it| it.at <= now);
        due.truncate(BURST);
        plan.memory.pending = later.iter().map(|it| it.pod.meta.clone()).collect();
        Plan { due, requeue: later.iter().map(|it| it.at).min(), ..plan }
    }

    /// The slices of the pool's newest generation.
    pub(super) fn current_slices(&self, pool: &(Text, Text)) -> Vec<Arc<Object<ResourceSlice>>> {
        let mut slices = self.slices.find(&IN_POOL, pool);
        let newest = slices.iter().map(|slice| slice.spec.pool.generation).max();
        slices.retain(|slice| Some(slice.spec.pool.generation) == newest);
        slices
    }

    /// The slice that publishes `device`, and the taints that it gives it.
    fn published(&self, device: &AllocatedDevice) -> Option<(Meta, Vec<Taint>)> {
        self.current_slices(&(device.driver.clone(), device.pool.clone())).iter().find_map(|slice| {
            let found = slice.spec.devices.iter().find(|it| it.name == device.device)?;
            Some((slice.meta.clone(), found.taints.to_vec()))
        })
    }

    fn by_slices(&self, claim: &Object<ResourceClaim>) -> Vec<Eviction> {
        let earliest = claim.devices().filter_map(|device| {
            let (slice, taints) = self.published(device)?;
            let evicting = taints.iter().filter(|taint| taint.effect == NO_EXECUTE);
            Some((evicting.filter_map(|taint| eviction_time(taint, device)).min()?, slice))
        });
        let Some((at, slice)) = earliest.min_by_key(|(at, _)| *at) else { return Vec::new() };
        self.evictions(claim, at, &TaintSource::Slice(slice))
    }

    /// The evictions that the rule causes if its effect is `NoExecute`, one for each pod.
    fn by_rule(&self, rule: &Object<DeviceTaintRule>, features: Features) -> Vec<Eviction> {
        // In 1.34 a rule taints only the devices that are published.
        let is_selected = |device: &&AllocatedDevice| {
            rule.selects(&device.driver, &device.pool, &device.device)
                && (features.is_at_least(35) || self.published(device).is_some())
        };
        let (mut evictions, source) = (Vec::new(), TaintSource::Rule(rule.meta.clone()));
        for claim in self.claims.all() {
            let times =
                claim.devices().filter(is_selected).filter_map(|it| eviction_time(&rule.spec.taint, it));
            evictions.extend(times.min().into_iter().flat_map(|at| self.evictions(&claim, at, &source)));
        }
        evictions.sort_by(|a, b| (&a.pod.meta.uid, a.at).cmp(&(&b.pod.meta.uid, b.at)));
        evictions.dedup_by(|a, b| a.pod.meta.uid == b.pod.meta.uid);
        evictions
    }

    /// An eviction for each pod that uses `claim`.
    fn evictions(&self, claim: &Object<ResourceClaim>, at: Timestamp, source: &TaintSource) -> Vec<Eviction> {
        let consumers = claim.status.reserved_for.iter().filter(|consumer| consumer.is_pod());
        let pods = consumers.filter_map(|consumer| {
            self.pods.get(&claim.meta.namespace, &consumer.name).filter(|pod| pod.meta.uid == consumer.uid)
        });
        let users =
            pods.filter(|pod| may_be_evicted(pod) && pod.device_claims().any(|it| *it == claim.meta.name));
        users.map(|pod| Eviction { pod, at, claim: claim.meta.clone(), source: source.clone() }).collect()
    }
}
