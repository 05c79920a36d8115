//! Runs scenarios, each in a namespace of its own, and reports on them.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::{LocalBoxFuture, join};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod, ServiceAccount};
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind};
use shoal_sandbox::SimulatedNode;

use super::{Collection, Object};

/// Nodes on which nothing is scheduled, so that a scenario can taint one without evicting the pods of others.
pub const SPARE_NODES: [&str; 2] = ["spare-0", "spare-1"];

/// What a scenario may run beside.
#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Up to eight of these run at once.
    Parallel,
    /// These run one by one, after the parallel ones.
    Serial,
    /// These do little but wait for a long time, so they all start at once, beside the others.
    Waiting,
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub pace: Pace,
    pub run: fn(&Scene) -> LocalBoxFuture<'_, Result<()>>,
}

/// Declares a module's `SCENARIOS`.
macro_rules! scenarios {
    ($($pace:ident: $($function:ident),+;)+) => {
        pub const SCENARIOS: &[crate::support::Scenario] = &[$($(crate::support::Scenario {
            name: concat!(module_path!(), "::", stringify!($function)).split_at("conformance::".len()).1,
            pace: crate::support::Pace::$pace,
            run: |scene| Box::pin($function(scene)),
        }),+),+];
    };
}
pub(crate) use scenarios;

/// What a scenario works with.
#[derive(Clone)]
pub struct Scene {
    client: kube::Client,
    /// The name of the first namespace, which marks all that the scenario creates.
    pub id: String,
    pub namespace: String,
    /// The nodes that take pods, sorted.
    pub nodes: Vec<String>,
}

impl Scene {
    pub fn all<K: Kind>(&self) -> Collection {
        Collection::new::<K>(&self.client, Some(&self.namespace), &self.id)
    }

    pub fn cluster_wide<K: Kind>(&self) -> Collection {
        Collection::new::<K>(&self.client, None, &self.id)
    }

    pub fn pods(&self) -> Collection {
        self.all::<Pod>()
    }

    pub async fn create<K: Kind>(&self, object: Value) -> Result<Object> {
        self.all::<K>().create(object).await
    }

    /// Creates the namespace, and waits for what upstream's framework waits for before every test.
    pub async fn open(&self) -> Result<Object> {
        let namespace = json!({"metadata": {"name": self.namespace}});
        let namespace = self.cluster_wide::<Namespace>().create(namespace).await?;
        self.all::<ServiceAccount>().named("default").wait(&json!({})).await?;
        self.all::<ConfigMap>().named("kube-root-ca.crt").wait(&json!({})).await?;
        Ok(namespace)
    }

    /// The same scenario in a further namespace, which is not open yet.
    pub fn annex(&self) -> Self {
        Self { namespace: format!("{}-annex", self.id), ..self.clone() }
    }
}

/// The scenarios that `SHOAL_SCENARIO` picks.
pub fn choose(mut scenarios: Vec<Scenario>) -> Result<Vec<Scenario>> {
    let part = std::env::var("SHOAL_SCENARIO").unwrap_or_default();
    scenarios.retain(|it| it.name.contains(&part));
    ensure!(!scenarios.is_empty(), "no scenario has {part:?}, the value of SHOAL_SCENARIO, in its name");
    Ok(scenarios)
}

/// Runs the scenarios with a client that reaches the API server at `address`, and fails if any of them does.
pub async fn play(scenarios: &[Scenario], cluster: &Cluster, address: SocketAddr) -> Result<()> {
    let nodes = prepare_nodes(cluster).await?;
    let mut config = cluster.admin().config();
    config.cluster_url = format!("https://{address}").parse()?;
    // A refused eviction must reach the scenario, and a watch may rightly be silent for minutes.
    (config.default_retry, config.read_timeout) = (false, None);
    let client = kube::Client::try_from(config)?;
    let lane = |pace, width| {
        let chosen = scenarios.iter().enumerate().filter(move |(_, it)| it.pace == pace);
        let runs = chosen.map(|(index, scenario)| {
            let id = format!("scenario-{index}");
            run(scenario, Scene { client: client.clone(), namespace: id.clone(), id, nodes: nodes.clone() })
        });
        stream::iter(runs).buffer_unordered(width)
    };
    let waiting = lane(Pace::Waiting, scenarios.len()).collect::<Vec<_>>();
    let busy = lane(Pace::Parallel, 8).chain(lane(Pace::Serial, 1)).collect::<Vec<_>>();
    let (waiting, busy) = join(waiting, busy).await;
    let failures = Vec::from_iter(waiting.into_iter().chain(busy).flatten());
    ensure!(
        failures.is_empty(),
        "{} of {} failed:\n{}",
        failures.len(),
        scenarios.len(),
        failures.join("\n")
    );
    Ok(())
}

/// Adds the spare nodes, and returns the others once they take pods.
async fn prepare_nodes(cluster: &Cluster) -> Result<Vec<String>> {
    let nodes = cluster.nodes().names();
    for spare in SPARE_NODES {
        cluster.nodes().add(SimulatedNode::new(spare)).await?;
    }
    for node in cluster.nodes().names() {
        cluster.wait_for::<Node>("", &node, "/spec/taints", Value::Null).await?;
    }
    for spare in SPARE_NODES {
        let taints = json!({"spec": {"taints": [{"key": "spare", "effect": "NoSchedule"}]}});
        cluster.patch::<Node>("", spare, &taints).await?;
    }
    Ok(nodes)
}

/// Returns the failure, if there is one.
async fn run(scenario: &Scenario, scene: Scene) -> Option<String> {
    let start = Instant::now();
    let outcome = async {
        let namespace = scene.open().await?;
        (scenario.run)(&scene).await?;
        namespace.delete().await
    };
    let failure = outcome.await.err().map(|error| format!("{}: {error:#}", scenario.name));
    let (verdict, text) = failure.as_deref().map_or(("ok", scenario.name), |it| ("FAILED", it));
    println!("{verdict:6} {:5.1} s  {text}", start.elapsed().as_secs_f64());
    failure
}
