//! Decides which outdated pods a StatefulSet replaces, by its update strategy.

use super::plan::{BURST, Planner, Replica};
use crate::condition::Condition;
use crate::features::Gate;

const PROGRESSING: &str = "Progressing";

impl Planner<'_> {
    /// Goes on with a rolling update, in a set that has all its pods.
    pub fn roll(&mut self, is_ordered: bool) {
        let update = &self.update.meta.name;
        let is_outdated = |it: &&Replica| !it.is_of(update) && !it.pod.meta.is_terminating();
        let reached = self.partition().min(self.wanted.end)..self.wanted.end;
        let mut from_the_top = self.replicas_by_ordinal.range(reached).rev().map(|(_, replica)| replica);
        let delete = &mut self.work.steps.delete;
        if !self.features.has(Gate::MaxUnavailableStatefulSet) {
            let next = from_the_top.find(|it| !it.is_of(update) || !it.is_healthy());
            return delete.extend(next.filter(is_outdated).map(|it| it.pod.clone()));
        }

        let spec = &self.set.spec;
        let bound = spec.update_strategy.rolling_update.as_ref().and_then(|it| it.max_unavailable);
        let limit = usize::try_from(bound.map_or(1, |it| it.floor_of(spec.replicas))).unwrap_or(0).max(1);
        let down =
            self.replicas_by_ordinal.range(self.wanted.clone()).filter(|(_, it)| !it.is_healthy()).count();
        // To replace a pod that is down takes nothing from the set, and may be what mends it.
        let goes_anyway = |it: &&Replica| !is_ordered && self.features.is_at_least(37) && !it.is_healthy();
        let (broken, others): (Vec<_>, Vec<_>) = from_the_top.filter(is_outdated).partition(goes_anyway);
        let chosen = broken.into_iter().chain(others.into_iter().take(limit.saturating_sub(down)));
        delete.extend(chosen.take(BURST).map(|it| it.pod.clone()));
    }

    /// Carries out the strategy `Recreate`. Returns whether old pods remain, so that no new one may be created yet.
    pub fn recreate(&mut self) -> bool {
        let gate = Gate::StatefulSetRecreateStrategy;
        let problem = match self.set.spec.update_strategy.kind.as_str() {
            "Recreate" if self.features.has(gate) => return self.delete_all_outdated(),
            "" | "RollingUpdate" | "OnDelete" => return false,
            "Recreate" => format!("the strategy Recreate needs the feature gate {}", gate.name()),
            other => format!("the strategy {other:?} is newer than this shoal"),
        };
        self.warn("UnknownStrategy", format!("No pod is replaced, as {problem}"));
        false
    }

    fn delete_all_outdated(&mut self) -> bool {
        let update = &self.update.meta.name;
        let outdated = Vec::from_iter(self.replicas_by_ordinal.iter().filter(|(_, it)| !it.is_of(update)));
        // The claims of a surplus pod must have their owner before that pod goes.
        for (ordinal, replica) in outdated.iter().copied() {
            if !self.wanted.contains(ordinal) {
                self.repair(*ordinal, &replica.pod);
            }
        }
        let running = outdated.iter().map(|(_, it)| &it.pod).filter(|pod| !pod.meta.is_terminating());
        self.work.steps.delete.extend(running.take(BURST).cloned());

        let status = &mut self.work.status;
        let counts = [status.replicas, status.ready_replicas, status.updated_replicas];
        let progress = if !outdated.is_empty() {
            Some((true, "RecreateInProgress", "Deleting old revision pods"))
        } else if counts == [self.set.spec.replicas; 3] {
            status
                .conditions
                .get(PROGRESSING)
                .map(|_| (false, "RecreateCompleted", "All pods recreated successfully"))
        } else {
            (self.current != self.update).then_some((
                true,
                "RecreateInProgress",
                "Waiting for new-revision pods to be created",
            ))
        };
        if let Some((holds, reason, message)) = progress {
            status.conditions.replace_in_place(Condition::new(PROGRESSING, holds, reason, message, self.now));
        }
        !outdated.is_empty()
    }
}
