//! A DeviceTaintRule's `EvictionInProgress` condition.

use std::collections::HashSet;

use jiff::Timestamp;
use shoal_actors::Object;

use super::DeviceTaints;
use super::objects::DeviceTaintRule;
use super::plan::Eviction;
use crate::condition::Condition;
use crate::views::taint::NO_EXECUTE;

const EVICTION_IN_PROGRESS: &str = "EvictionInProgress";
const PENDING: &str = "PodsPendingEviction";
const COMPLETED: &str = "Completed";

fn counted(count: usize, one: &str, several: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { several })
}

impl DeviceTaints {
    /// The rule's condition, if that must be written. `evictions` are those that it would cause as `NoExecute`.
    pub(super) fn condition(
        &self,
        rule: &Object<DeviceTaintRule>,
        evictions: &[Eviction],
        evicted: usize,
        now: Timestamp,
    ) -> Option<Condition> {
        let old = rule.status.conditions.get(EVICTION_IN_PROGRESS);
        let current = old.filter(|it| it.observed_generation() == Some(rule.meta.generation));
        let namespaces: HashSet<_> = evictions.iter().map(|it| &it.pod.meta.namespace).collect();
        let namespaces = counted(namespaces.len(), "namespace", "different namespaces");
        let (reason, message) = match rule.spec.taint.effect.as_str() {
            NO_EXECUTE if !evictions.is_empty() => {
                let pods = counted(evictions.len(), "pod needs", "pods need");
                (PENDING, format!("{pods} to be evicted in {namespaces}."))
            }
            NO_EXECUTE if evicted > 0 => (COMPLETED, String::new()),
            // The count was lost when the key moved.
            NO_EXECUTE if current.is_some_and(|it| it.has_reason(COMPLETED)) => return None,
            NO_EXECUTE => ("NotStarted", String::new()),
            "None" if current.is_some() => return None,
            "None" => ("NoEffect", self.forecast(rule, evictions.len(), &namespaces)),
            _ => ("OtherEffect", "Eviction only happens for the NoExecute effect.".into()),
        };
        let done = (evicted > 0)
            .then(|| format!(" {} evicted since starting the controller.", counted(evicted, "pod", "pods")));
        let message = message + &done.unwrap_or_default();
        let mut new =
            Condition::new(EVICTION_IN_PROGRESS, reason == PENDING, reason, message.trim_start(), now);
        if let Some(old) = old.filter(|old| old.status == new.status) {
            new.last_transition_time = old.last_transition_time;
        }
        let is_same = current.is_some_and(|it| {
            it.has_reason(reason) && it.message.as_deref().unwrap_or_default() == message.trim_start()
        });
        // The API server wants a message, if only an empty one.
        new.message.get_or_insert_default();
        (!is_same).then(|| new.of_generation(rule.meta.generation))
    }

    /// What a rule without an effect would do. It scans all devices, which is why it is worked out only once.
    fn forecast(&self, rule: &DeviceTaintRule, pods: usize, namespaces: &str) -> String {
        let pools: HashSet<_> = self.slices.all().iter().map(|slice| slice.pool()).collect();
        let in_pool = |pool @ (driver, name): &(_, _)| {
            let slices = self.current_slices(pool);
            let devices = slices.iter().flat_map(|slice| slice.spec.devices.iter());
            devices.filter(|device| rule.selects(driver, name, &device.name)).count()
        };
        let claims = self.claims.all();
        let allocated = claims.iter().flat_map(|claim| claim.devices());
        let allocated = allocated.filter(|it| rule.selects(&it.driver, &it.pool, &it.device)).count();
        format!(
            "{} selected. {} selected. {} would be evicted in {namespaces} if the effect was NoExecute. This \
             information will not be updated again. Recreate the DeviceTaintRule to trigger an update.",
            counted(pools.iter().map(in_pool).sum(), "published device", "published devices"),
            counted(allocated, "allocated device", "allocated devices"),
            counted(pods, "pod", "pods"),
        )
    }
}
