//! Puts questions to the controller actors.

use std::collections::{BTreeMap, HashSet};

use futures::future::join_all;

use super::{Filter, Insight, KeyReport, KeyState, Load, Outlook};
use crate::run::{Rehearse, Started, Survey, Tally, Wake};
use crate::{Everything, Key, Monitor};

#[doc(hidden)]
impl Monitor {
    /// The names of the controllers that this replica has started.
    pub fn controllers(&self) -> Vec<&'static str> {
        self.started().iter().map(|it| it.site.name).collect()
    }

    /// The keys that this replica holds, sorted by key and then by controller.
    ///
    /// Idle keys take no memory, so finding them replays the caches.
    pub async fn keys(&self, filter: Filter) -> Vec<KeyReport> {
        let wanted = |it: &&Started| filter.controller.as_ref().is_none_or(|name| name == it.site.name);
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
        let filter =
            Filter { key: Some(key.clone()), controller: controller.map(Into::into), ..Filter::default() };
        let names: Vec<_> = self.keys(filter).await.iter().map(|report| report.controller).collect();
        for started in self.started().iter().filter(|it| names.contains(&it.site.name)) {
            started.actor.do_send(Wake(key.clone()));
        }
        names
    }

    /// How busy this replica is.
    pub async fn load(&self) -> Load {
        let tallies = join_all(self.started().iter().map(|it| it.actor.send(Tally))).await;
        tallies.into_iter().flatten().fold(Load::default(), |sum, one| Load {
            queued: sum.queued + one.queued,
            running: sum.running + one.running,
            failing: sum.failing + one.failing,
            reconciles: sum.reconciles + one.reconciles,
        })
    }

    /// What this replica knows of an object, and what its controllers would do now.
    pub async fn insight(&self, key: &Key) -> Insight {
        let everything = Everything(self.feeds.clone());
        let cached = everything.at(key);
        let mut children = cached.as_ref().map(|owner| everything.dependents(owner)).unwrap_or_default();
        children.sort_by_cached_key(|child| child.key());
        let reports = self.keys(Filter { key: Some(key.clone()), ..Filter::default() }).await;
        let outlooks = reports.into_iter().map(async |report| {
            let started = self.started().iter().find(|it| it.site.name == report.controller)?;
            Some(Outlook { next: started.actor.send(Rehearse(key.clone())).await.ok()?, report })
        });
        let controllers = join_all(outlooks).await.into_iter().flatten().collect();
        let resource = self.feeds.by_kind(&key.group, &key.kind).map(|feed| feed.resource.clone());
        Insight { resource, cached, children, controllers }
    }
}

impl Started {
    async fn keys(&self, filter: &Filter) -> Vec<KeyReport> {
        let Ok((open, known)) = self.actor.send(Survey(filter.clone())).await else { return Vec::new() };
        let mut known: BTreeMap<_, _> = known.into_iter().map(|it| (it.key.clone(), it)).collect();
        let is_held = filter.key.as_ref().map_or(!open.is_empty(), |key| open.contains(&key.partition()));
        if filter.passes_state(KeyState::Idle) && is_held && (filter.key.is_none() || known.is_empty()) {
            let (site, wanted) = (self.site.clone(), filter.clone());
            let search = tokio::task::spawn_blocking(move || match wanted.key {
                Some(key) => HashSet::from_iter(site.has_key(&key).then_some(key)),
                None => site.replay(|key| wanted.passes_key(key) && open.contains(&key.partition())),
            });
            let present = search.await.unwrap_or_default();
            // The last result of an object that is gone is of no interest in a list.
            known.retain(|key, report| report.state != KeyState::Idle || present.contains(key));
            for key in present {
                known.entry(key.clone()).or_insert_with(|| KeyReport {
                    controller: self.site.name,
                    key,
                    state: KeyState::Idle,
                    failures: 0,
                    last: None,
                    next_run: None,
                    running_since: None,
                });
            }
        }
        known.into_values().filter(|report| filter.passes_state(report.state)).collect()
    }
}
