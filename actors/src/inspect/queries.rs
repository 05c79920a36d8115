//! Collects reports from the controller actors.

use std::collections::{BTreeMap, HashSet};

use futures::future::join_all;

use super::{NextReconcile, ObjectReport};
use crate::object::Key;
use crate::runtime::{
    CountKeys, DryRunKey, Enqueue, KeyCounts, KeyFilter, KeyReport, KeyState, ListKeys, RunningController,
    RuntimeHandle,
};

#[doc(hidden)]
impl RuntimeHandle {
    /// The names of the controllers that this replica has started.
    pub fn controllers(&self) -> Vec<&'static str> {
        self.enabled().map(|it| it.context.name).collect()
    }

    /// The keys that this replica holds, sorted by key and then by controller.
    ///
    /// Idle keys take no memory, so finding them replays the caches.
    pub async fn keys(&self, filter: KeyFilter) -> Vec<KeyReport> {
        let wanted =
            |it: &&RunningController| filter.controller.as_ref().is_none_or(|name| name == it.context.name);
        let mut reports = Vec::new();
        // One at a time, so that a listing takes no more than one thread from the reconciles.
        for controller in self.started().iter().filter(wanted) {
            reports.extend(controller.keys(&filter).await);
        }
        reports.sort_by(|a, b| (&a.key, a.controller).cmp(&(&b.key, b.controller)));
        reports
    }

    /// Queues `key` in each controller that has it, or in the one named. Returns their names.
    pub async fn reconcile(&self, key: &Key, controller: Option<&str>) -> Vec<&'static str> {
        let filter = KeyFilter {
            key: Some(key.clone()),
            controller: controller.map(Into::into),
            ..KeyFilter::default()
        };
        let names: Vec<_> = self.keys(filter).await.iter().map(|report| report.controller).collect();
        for started in self.started().iter().filter(|it| names.contains(&it.context.name)) {
            started.actor.do_send(Enqueue(key.clone()));
        }
        names
    }

    /// How busy this replica is.
    pub async fn key_counts(&self) -> KeyCounts {
        let counts = join_all(self.started().iter().map(|it| it.actor.send(CountKeys))).await;
        counts.into_iter().flatten().fold(KeyCounts::default(), |sum, one| KeyCounts {
            queued: sum.queued + one.queued,
            running: sum.running + one.running,
            failing: sum.failing + one.failing,
            reconciles: sum.reconciles + one.reconciles,
        })
    }

    /// What this replica knows of an object, and what its controllers would do now.
    pub async fn describe(&self, key: &Key) -> ObjectReport {
        let reports = self.keys(KeyFilter { key: Some(key.clone()), ..KeyFilter::default() }).await;
        let next_reconciles = reports.into_iter().map(async |report| {
            let started = self.started().iter().find(|it| it.context.name == report.controller)?;
            Some(NextReconcile { next: started.actor.send(DryRunKey(key.clone())).await.ok()?, report })
        });
        let controllers = join_all(next_reconciles).await.into_iter().flatten().collect();
        let resource = self.informers.by_kind(&key.group, &key.kind).map(|informer| informer.served());
        ObjectReport { resource, controllers }
    }
}

impl RunningController {
    async fn keys(&self, filter: &KeyFilter) -> Vec<KeyReport> {
        let Ok((open, known)) = self.actor.send(ListKeys(filter.clone())).await else { return Vec::new() };
        let mut known: BTreeMap<_, _> = known.into_iter().map(|it| (it.key.clone(), it)).collect();
        let is_held = filter.key.as_ref().map_or(!open.is_empty(), |key| open.contains(&key.partition()));
        if filter.matches_state(KeyState::Idle) && is_held && (filter.key.is_none() || known.is_empty()) {
            let (context, wanted) = (self.context.clone(), filter.clone());
            let search = tokio::task::spawn_blocking(move || match wanted.key {
                Some(key) => HashSet::from_iter(context.has_key(&key).then_some(key)),
                None => context.replay(|key| wanted.matches_key(key) && open.contains(&key.partition())),
            });
            let present = search.await.unwrap_or_default();
            // The last result of an object that is gone is of no interest in a list.
            known.retain(|key, report| report.state != KeyState::Idle || present.contains(key));
            for key in present {
                known.entry(key.clone()).or_insert_with(|| KeyReport {
                    controller: self.context.name,
                    key,
                    state: KeyState::Idle,
                    failures: 0,
                    last: None,
                    next_run: None,
                    running_since: None,
                });
            }
        }
        known.into_values().filter(|report| filter.matches_state(report.state)).collect()
    }
}
