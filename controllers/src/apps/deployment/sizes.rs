//! How large each ReplicaSet should be next. Sums of sizes need 64 bits.

use std::cmp::Reverse;

use super::SetRef;
use super::history::{DESIRED_REPLICAS, MAX_REPLICAS, ReplicaSetHistory, number};
use crate::views::deployment::DeploymentSpec;

/// A Deployment's replica count, and the limits that `maxSurge` and `maxUnavailable` set, in pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RolloutBounds {
    pub desired: i64,
    /// The most that its ReplicaSets may want together.
    pub max_total: i64,
    /// The fewest that must stay available.
    pub min_available: i64,
}

impl RolloutBounds {
    pub fn of(spec: &DeploymentSpec) -> Self {
        let desired = i64::from(spec.replicas);
        let (surge, unavailable) = match &spec.strategy.rolling_update {
            Some(rolling) if !spec.strategy.is_recreate() => {
                let surge = rolling.max_surge.map_or(0, |it| it.ceil_of(spec.replicas));
                let unavailable = rolling.max_unavailable.map_or(0, |it| it.floor_of(spec.replicas));
                // If both were zero, a rollout could never start.
                (surge, unavailable.max((surge == 0).into()))
            }
            _ => (0, 0),
        };
        let max_total = (desired + i64::from(surge)).min(i32::MAX.into());
        Self { desired, max_total, min_available: (desired - i64::from(unavailable)).max(0) }
    }
}

/// The size of each ReplicaSet after a reconcile.
pub struct Sizes {
    /// `None` while there is no current set and none is to be made.
    pub current: Option<i64>,
    /// In the order of [`ReplicaSetHistory::old`].
    pub old: Vec<i64>,
}

pub fn size(set: &SetRef) -> i64 {
    set.spec.replicas.into()
}

/// Just after a scale-down, a status still counts pods that are about to go.
fn available(set: &SetRef) -> i64 {
    size(set).min(set.status.available_replicas.into())
}

/// Whether `set` has pods, and was last scaled for another replica count than the Deployment has now.
pub fn is_outdated(set: &SetRef, bounds: RolloutBounds) -> bool {
    size(set) > 0 && number(&set.meta, DESIRED_REPLICAS).is_some_and(|then| then != bounds.desired)
}

impl Sizes {
    pub fn unchanged(history: &ReplicaSetHistory) -> Self {
        Self { current: history.current.as_ref().map(size), old: history.old.iter().map(size).collect() }
    }

    pub fn total(&self) -> i64 {
        self.old.iter().chain(&self.current).sum()
    }

    /// One step of a rolling update. The current set grows as far as `maxSurge` allows, and the old ones shrink as far
    /// as `maxUnavailable` allows.
    pub fn rolling(history: &ReplicaSetHistory, bounds: RolloutBounds) -> Self {
        let mut sizes = Self::unchanged(history);
        let room = (bounds.max_total - sizes.total()).max(0);
        let current = (sizes.current.unwrap_or(0) + room).min(bounds.desired);
        sizes.current = Some(current);

        // Old pods that are not available count too: they may only be slow, and the new ones broken.
        let serving = history.current.as_ref().map_or(0, available).min(current);
        let mut spare = sizes.old.iter().sum::<i64>() + serving - bounds.min_available;
        for keeps_available in [true, false] {
            for (size, set) in sizes.old.iter_mut().zip(&history.old) {
                let floor = if keeps_available { available(set) } else { 0 };
                let cut = spare.min(*size - floor).max(0);
                *size -= cut;
                spare -= cut;
            }
        }
        sizes
    }

    /// One step of a `Recreate`. The current set grows only once no old pod runs or can still start.
    pub fn recreating(history: &ReplicaSetHistory, bounds: RolloutBounds, old_pods_are_gone: bool) -> Self {
        let current =
            if old_pods_are_gone { Some(bounds.desired) } else { history.current.as_ref().map(size) };
        Self { current, old: vec![0; history.old.len()] }
    }

    /// Follows the Deployment's size without advancing its rollout. `pods` is its `status.replicas`.
    pub fn scaled(history: &ReplicaSetHistory, bounds: RolloutBounds, is_rolling: bool, pods: i64) -> Self {
        let sets: Vec<_> = history.all().collect();
        let mut sizes: Vec<_> = history.all().map(size).collect();
        let active: Vec<_> = (0..sets.len()).filter(|at| sizes[*at] > 0).collect();
        let is_full = |set: &&SetRef| {
            [size(set), available(set)] == [bounds.desired; 2]
                && number(&set.meta, DESIRED_REPLICAS) == Some(bounds.desired)
        };
        if active.len() <= 1 {
            // The current set comes last, and before it the newest.
            let only = active.first().copied().or(sets.len().checked_sub(1));
            only.into_iter().for_each(|at| sizes[at] = bounds.desired);
        } else if history.current.as_ref().filter(is_full).is_some() {
            sizes[..history.old.len()].fill(0);
        } else if is_rolling {
            scale_proportionally(&sets, &mut sizes, active, bounds, pods);
        }
        Self { current: sizes.get(history.old.len()).copied(), old: sizes[..history.old.len()].to_vec() }
    }
}

/// Scales the `active` sets by the same factor, so that a new replica count neither advances a rollout nor undoes it.
fn scale_proportionally(
    sets: &[&SetRef],
    sizes: &mut [i64],
    mut active: Vec<usize>,
    bounds: RolloutBounds,
    pods: i64,
) {
    let total = if bounds.desired > 0 { bounds.max_total } else { 0 };
    let mut left = total - sizes.iter().sum::<i64>();
    let grows = left > 0;
    // The largest first; among equals the newer grows first and the older shrinks first.
    if grows {
        active.reverse();
    }
    active.sort_by_key(|at| Reverse(sizes[*at]));
    for &at in &active {
        let then = number(&sets[at].meta, MAX_REPLICAS).filter(|it| (1..=i32::MAX.into()).contains(it));
        let then = then.unwrap_or(pods);
        let share = if then > 0 { (sizes[at] * total + then / 2) / then } else { sizes[at] };
        let change = match left {
            0 => 0,
            _ if grows => (share - sizes[at]).min(left),
            _ => (share - sizes[at]).max(left),
        };
        sizes[at] += change;
        left -= change;
    }
    // What rounding leaves goes to the largest that can take it.
    for at in active {
        let change = left.max(-sizes[at]);
        sizes[at] += change;
        left -= change;
    }
}
