//! Drains a node as `kubectl drain --ignore-daemonsets --force` does: by evictions, which budgets can refuse.

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::json;
use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Selector};

use super::Forecast;
use super::nodes::is_ready;
use super::remote::{Scope, Write};
use super::snapshot::{self, BUDGET, NODE, POD, text};

/// A drain under way.
pub struct Drain {
    pub node: Key,
    /// The pods that have yet to be evicted.
    pub pods: Vec<InspectedObject>,
}

impl Forecast {
    pub(super) async fn cordon(&mut self, name: &str) -> Result<()> {
        let (node, resource) =
            (snapshot::key(NODE, "", name), self.resource(NODE).context("the API server has no nodes")?);
        let body = json!({"spec": {"unschedulable": true}});
        let write = Write::Patch { name, content_type: "application/merge-patch+json", body: &body };
        self.remote
            .dry_run(&resource, "", write)
            .await
            .map_err(|status| anyhow!("cannot cordon {node}: {}", text(&status["message"])))?;
        self.load(NODE, "", Scope::All).await;
        self.reach_from(&node).await;
        self.edit(&node, body).await;
        let stays = |pod: &InspectedObject| {
            pod.meta().controller().is_some_and(|it| it.kind == "DaemonSet" || it.kind == "Node")
        };
        let is_evicted = |pod: &&InspectedObject| {
            !stays(pod) && !pod.meta().is_terminating() && snapshot::json(pod)["spec"]["nodeName"] == name
        };
        let pods = Vec::from_iter(self.snapshot.list(POD, &"".into()).filter(is_evicted).cloned());
        for pod in &pods {
            self.load(BUDGET, &pod.meta().namespace, Scope::All).await;
            // A pod elsewhere that is still starting may give a budget room.
            for budget in Vec::from_iter(self.budgets_of(pod).map(|it| it.meta().key())) {
                self.reach_from(&budget).await;
            }
        }
        self.drain = Some(Drain { node, pods });
        Ok(())
    }

    /// Evicts one pod, so that its budget is counted anew before the next. Says whether one could be.
    pub(super) async fn evict_one(&mut self) -> bool {
        let Some(mut drain) = self.drain.take() else { return false };
        let current = |pod: &InspectedObject| {
            self.snapshot.get(&pod.meta().key()).filter(|it| it.meta().uid == pod.meta().uid)
        };
        drain.pods =
            drain.pods.iter().filter_map(current).filter(|it| !it.meta().is_terminating()).cloned().collect();
        let next = drain.pods.iter().find(|pod| self.may_evict(pod)).map(|pod| pod.meta().key());
        self.drain = Some(drain);
        let Some(pod) = next else { return false };
        self.delete(&pod, &json!({})).await;
        true
    }

    fn budgets_of<'a>(&'a self, pod: &'a InspectedObject) -> impl Iterator<Item = &'a InspectedObject> {
        self.snapshot.list(BUDGET, &pod.meta().namespace).filter(|budget| {
            let selector = Option::<Selector>::deserialize(&snapshot::json(budget)["spec"]["selector"]);
            selector.ok().flatten().is_some_and(|it| it.matches(&pod.meta().labels))
        })
    }

    fn may_evict(&self, pod: &InspectedObject) -> bool {
        let budgets = Vec::from_iter(self.budgets_of(pod).map(snapshot::json));
        let pod = snapshot::json(pod);
        match &budgets[..] {
            _ if pod["status"]["phase"] != "Running" => true,
            [] => true,
            [budget] => {
                let [healthy, needed, allowed] = ["currentHealthy", "desiredHealthy", "disruptionsAllowed"]
                    .map(|it| budget["status"][it].as_i64().unwrap_or(0));
                let spares_unready = budget["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow"
                    || healthy >= needed && needed > 0;
                allowed > 0 || spares_unready && !is_ready(&pod)
            }
            _ => false,
        }
    }
}
