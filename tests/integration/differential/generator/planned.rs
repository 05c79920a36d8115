//! Asks `shoal plan` about each random action, takes the action, and compares what is made and deleted.
//!
//! Each step starts from the objects with which the last one ended, so a change that comes late fails the next.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use http::Method;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, until};
use shoal_sandbox::annotations::EXIT_CODE;
use shoal_sandbox::{CSI_DRIVER, SimulatedNode};

use super::inventory::Inventory;
use super::manifests::{CLASS, collection, manifest};
use super::model::{Action, ObjectKind, Step, steps};
use super::{STEPS, seeds};
use crate::differential::normalise::{items, text};
use crate::differential::{ClusterPair, PairConfig};
use crate::plan::plan;

/// The first three in a row that use every action and kind.
const SEEDS: std::ops::Range<u64> = 23..26;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn plans_come_true() -> Result<()> {
    let (mut failures, mut warnings) = (Vec::new(), BTreeMap::<String, usize>::new());
    // The real scheduler keeps pods off a cordoned node.
    let sandbox = Cluster::sandbox().scheduler(true).csi(true).audit(false);
    // KCM can undercount a pod that is being replaced, until it next recounts.
    let flags = &["--resource-quota-sync-period=3s"];
    // Objects stay behind, so a long run gets a fresh pair now and then.
    for batch in Vec::from_iter(seeds(SEEDS)?).chunks(20) {
        let pair =
            ClusterPair::start(&PairConfig { sandbox: sandbox.clone(), flags, ..PairConfig::new("plan") })
                .await?;
        let sides = [("KCM", &pair.kcm), ("shoal", &pair.shoal)];
        for (_, cluster) in sides {
            cluster
                .create::<StorageClass>("", &json!({"metadata": {"name": CLASS}, "provisioner": CSI_DRIVER}))
                .await?;
        }
        let runs = stream::iter(batch.iter().flat_map(|seed| sides.map(|side| (*seed, side))));
        let runs = runs.map(async |(seed, (manager, cluster))| {
            play(cluster, seed).await.with_context(|| format!("SHOAL_SEEDS={seed}, under {manager}"))
        });
        for outcome in runs.buffer_unordered(10).collect::<Vec<_>>().await {
            match outcome {
                Ok(types) => types.into_iter().for_each(|it| *warnings.entry(it).or_default() += 1),
                Err(error) => {
                    eprintln!("{error:#}");
                    failures.push(error.to_string());
                }
            }
        }
        eprintln!("up to seed {:?}, plans had these warnings: {warnings:?}", batch.last());
    }
    ensure!(failures.is_empty(), "these failed, as printed above: {failures:#?}");
    Ok(())
}

/// One seed's namespace. It has two nodes of its own, so that a drain disturbs no other seed.
struct Run<'a> {
    cluster: &'a Cluster,
    namespace: String,
}

/// Returns the type of each warning.
async fn play(cluster: &Cluster, seed: u64) -> Result<Vec<String>> {
    let run = Run { cluster, namespace: format!("seed-{seed}") };
    cluster.namespace(&run.namespace).await?;
    for node in [run.node(0), run.node(1)] {
        cluster.nodes().add(SimulatedNode::new(&node).label("seed", &run.namespace)).await?;
        cluster.wait_for::<Node>("", &node, "/spec/taints", Value::Null).await?;
    }
    let (mut before, mut history, mut warnings) = (Inventory::default(), "after".to_owned(), Vec::new());
    for step in steps(seed, &ObjectKind::ALL).take(STEPS) {
        history += &format!("\n  {step}");
        let (prediction, after) = run.step(&step, &before).await.with_context(|| history.clone())?;
        warnings.extend(items(&prediction["warnings"]).iter().map(|it| text(&it["type"]).to_owned()));
        before = after;
    }
    Ok(warnings)
}

impl Run<'_> {
    fn node(&self, index: u32) -> String {
        format!("{}-{index}", self.namespace)
    }

    async fn plan(&self, line: &str) -> Result<Value> {
        plan(self.cluster.admin().kubeconfig(), &format!("-n {} {line}", self.namespace), "").await?.json()
    }

    async fn at_rest(&self) -> Result<Inventory> {
        until("the controllers to rest", async || Inventory::at_rest(self.cluster, &self.namespace).await)
            .await
    }

    async fn step(&self, step: &Step, before: &Inventory) -> Result<(Value, Inventory)> {
        let (Self { cluster, namespace }, id) = (self, step.id);
        let mut is_blocked = false;
        let prediction = match step.action {
            Action::Create | Action::Scale | Action::Edit => self.apply(step, before).await?,
            Action::Delete(cascade) => {
                let flag = format!("--cascade={cascade:?}").to_lowercase();
                let prediction = self.plan(&format!("delete {:?} {} {flag}", id.0, id.name())).await?;
                let path =
                    format!("{}/{}?propagationPolicy={cascade:?}", collection(namespace, id.0), id.name());
                cluster.request(Method::DELETE, &path, None).await?;
                prediction
            }
            Action::DeletePod | Action::FailPod => {
                let is_running = |pod: &&Value| pod["status"]["phase"] == "Running";
                let pod = before
                    .of("Pod")
                    .filter(is_running)
                    .find(|it| it["metadata"]["labels"]["app"] == id.name());
                let pod = name(pod.context("no pod")?);
                if step.action == Action::FailPod {
                    // No user does this, so there is nothing to plan. Later plans meet the pod that it leaves.
                    cluster
                        .patch::<Pod>(namespace, pod, &json!({"metadata": {"annotations": {EXIT_CODE: "1"}}}))
                        .await?;
                    cluster.wait_for::<Pod>(namespace, pod, "/status/phase", "Failed").await?;
                    return Ok((Value::Null, self.replaced(before).await?));
                }
                let prediction = self.plan(&format!("delete pod {pod}")).await?;
                cluster.delete::<Pod>(namespace, pod).await?;
                prediction
            }
            Action::Drain => {
                let prediction = self.plan(&format!("drain {}", self.node(id.1))).await?;
                is_blocked = !self.drain(&self.node(id.1)).await?;
                prediction
            }
        };
        ensure!(prediction["partial"].is_null(), "{prediction}");
        let warns = |kind: &str| items(&prediction["warnings"]).iter().any(|it| it["type"] == kind);
        let after = until("the prediction to come true", async || {
            let after = Inventory::at_rest(cluster, namespace).await?;
            compare(&prediction["creates"], after.without(before)).context("of those made")?;
            compare(&prediction["deletes"], before.without(&after)).context("of those deleted")?;
            let is_stalled = is_blocked || after.has_stalled_workload();
            ensure!(is_stalled == warns("stall"), "it is {is_stalled} that something stalls");
            Ok(after)
        });
        let after = after.await.with_context(|| format!("it predicted {prediction}"))?;
        Ok((prediction, after))
    }

    /// Waits until as many pods run as before.
    async fn replaced(&self, before: &Inventory) -> Result<Inventory> {
        until("the pod's replacement", async || {
            let after = Inventory::at_rest(self.cluster, &self.namespace).await?;
            ensure!(after.running(&Value::Null) == before.running(&Value::Null), "a pod is missing");
            Ok(after)
        })
        .await
    }

    async fn apply(&self, step: &Step, before: &Inventory) -> Result<Value> {
        let desired = step.after.get(&step.id).context("no such object")?;
        let mut object = manifest(step.id, desired);
        if let Some(template) = object["spec"].get_mut("template") {
            template["spec"]["nodeSelector"] = json!({"seed": self.namespace});
        }
        if step.id.0 == ObjectKind::ResourceQuota {
            let room = if desired.variant { 100 } else { step.id.1 as usize };
            object["spec"]["hard"]["pods"] = (before.running(&Value::Null) + room).to_string().into();
        }
        let file = self.cluster.dir().join(format!("{}.json", self.namespace));
        std::fs::write(&file, object.to_string())?;
        let file = &*file.to_string_lossy();
        let prediction = self.plan(&format!("-f {file}")).await?;
        // The OpenAPI documents would take most of the test's time.
        let apply = ["apply", "--validate=false", "--openapi-patch=false", "-n", &self.namespace, "-f", file];
        self.cluster.kubectl(&apply).await?;
        Ok(prediction)
    }

    /// Evicts all that the API server lets go, and uncordons the node. Says whether that was all.
    async fn drain(&self, node: &str) -> Result<bool> {
        // The last step may have listed the pods just before their adoption.
        let before = self.at_rest().await?;
        let mut config = self.cluster.admin().config();
        config.default_retry = false;
        let api = kube::Api::<Pod>::namespaced(config.try_into()?, &self.namespace);
        self.cluster.patch::<Node>("", node, &json!({"spec": {"unschedulable": true}})).await?;
        self.cluster
            .wait_for::<Node>("", node, "/spec/taints/0/key", "node.kubernetes.io/unschedulable")
            .await?;
        let is_evicted = |pod: &&Value| {
            pod["spec"]["nodeName"] == node && pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet"
        };
        let pods = BTreeSet::from_iter(before.of("Pod").filter(is_evicted).map(name));
        let mut is_empty = true;
        for pod in pods {
            match api.evict(pod, &Default::default()).await {
                Err(kube::Error::Api(status)) if status.code == 429 => is_empty = false,
                answer => drop((answer?, self.at_rest().await?)),
            }
        }
        self.cluster.patch::<Node>("", node, &json!({"spec": {"unschedulable": false}})).await?;
        self.cluster.wait_for::<Node>("", node, "/spec/taints", Value::Null).await?;
        Ok(is_empty)
    }
}

/// Each predicted name must be among the real objects, and the counts must cover just the rest.
fn compare<'a>(predicted: &Value, real: impl Iterator<Item = &'a Value>) -> Result<()> {
    let title =
        |object: &'a Value| (text(&object["kind"]), text(&object["metadata"]["namespace"]), name(object));
    let mut real = BTreeSet::from_iter(real.map(title));
    let (all, mut counts) = (format!("{real:?}"), BTreeMap::new());
    for entry in items(predicted) {
        let (kind, namespace) = (text(&entry["kind"]), text(&entry["namespace"]));
        match entry["count"].as_u64() {
            Some(count) => drop(counts.insert((kind, namespace), count)),
            None => {
                ensure!(real.remove(&(kind, namespace, text(&entry["name"]))), "{entry} is not among {all}")
            }
        }
    }
    let mut rest = BTreeMap::new();
    real.into_iter().for_each(|(kind, namespace, _)| *rest.entry((kind, namespace)).or_default() += 1);
    ensure!(rest == counts, "{counts:?} were counted, and there are {all}");
    Ok(())
}

#[test]
fn the_usual_seeds_use_every_action_and_kind() {
    let all = Vec::from_iter(SEEDS.flat_map(|seed| steps(seed, &ObjectKind::ALL).take(STEPS)));
    let actions = BTreeSet::from_iter(all.iter().map(|step| format!("{:?}", step.action)));
    assert_eq!(actions.len(), 9, "{actions:?}");
    assert_eq!(BTreeSet::from_iter(all.iter().map(|step| step.id.0)), ObjectKind::ALL.into());
}
