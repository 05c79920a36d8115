//! What an operator's own tests use: a `ReconcilerTest`, and replicas inside the test.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use database::controller::Databases;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use kube::runtime::controller::Action;
use serde_json::{from_value, json};
use shoal_harness::until;
use shoal_operator::{Declarations, Error, Operator, Plan, Reconciler, ReconcilerTest, Verb, adapt};

use crate::installed::{Installed, NS, manifest};

pub async fn a_test_stores_what_the_api_server_would(cluster: &Installed) -> Result<()> {
    let mut trial = ReconcilerTest::new(Databases::default(), from_value(manifest("orders", "1024Mi"))?);
    trial.plan();
    trial.plan();
    let (fake, real) =
        (json!(trial.get::<Secret>("orders-root")), cluster.get::<Secret>(NS, "orders-root").await?);
    let length = |secret: &serde_json::Value| secret["data"]["password"].as_str().map(str::len);
    ensure!(
        fake["stringData"].is_null() && length(&fake) == Some(length(&real).context("no password")?),
        "{fake}"
    );
    let (fake, real) =
        (json!(trial.get::<StatefulSet>("orders")), cluster.get::<StatefulSet>(NS, "orders").await?);
    for pointer in
        ["/spec/template/spec/containers/0/resources", "/spec/volumeClaimTemplates/0/spec/resources"]
    {
        ensure!(fake.pointer(pointer) == real.pointer(pointer), "{pointer}: {fake}");
    }
    ensure!(trial.plan().writes.iter().all(|it| it.starts_with("update the status")));
    Ok(())
}

/// Copies the annotations of a Secret into the ConfigMap of its name.
struct Mirror;

impl Reconciler for Mirror {
    type Object = ConfigMap;

    fn declare(&self, uses: &mut Declarations<ConfigMap>) {
        limit(uses)
            .requires::<ConfigMap>(&[Verb::UPDATE])
            .reads_metadata::<Secret>()
            .only_in_namespace::<Secret>("small");
        uses.refers_to::<PartialObjectMeta<Secret>>(|map| vec![map.name_any()]);
    }

    fn plan(&self, map: &ConfigMap, plan: &mut Plan<ConfigMap>) -> Result<(), Error> {
        let mut seen = plan
            .get::<PartialObjectMeta<Secret>>(&map.name_any())?
            .map(|it| it.annotations().clone())
            .unwrap_or_default();
        let beyond = plan.view().get::<PartialObjectMeta<Secret>>(NS, "orders-root");
        seen.insert("beyond".into(), if beyond.is_err() { "error" } else { "answer" }.into());
        plan.update(map, |map| map.data = Some(seen))
    }
}

fn limit(uses: &mut Declarations<ConfigMap>) -> &mut Declarations<ConfigMap> {
    uses.only_in_namespace::<ConfigMap>("small").only_with_label::<ConfigMap>("mirror", "yes")
}

fn small_operator(runs: &Arc<AtomicU32>) -> Operator {
    let reconcile = async |_: Arc<ConfigMap>, runs: Arc<AtomicU32>| {
        runs.fetch_add(1, Ordering::Relaxed);
        Ok::<_, kube::Error>(Action::requeue(Duration::from_millis(20)))
    };
    let runs = runs.clone();
    let timer = adapt(
        "timer",
        |uses| _ = limit(uses),
        reconcile,
        |_, _, _| Action::await_change(),
        move |_, _| runs.clone(),
    );
    Operator::new("small", "small-system")
        .reconciler("mirror", Mirror)
        .controller(timer)
        .defaulter(|map: &mut ConfigMap, _| _ = map.labels_mut().insert("defaulted".into(), "yes".into()))
}

pub async fn an_operator_inside_a_test_reads_metadata_and_serves_webhooks(cluster: &Installed) -> Result<()> {
    let runs = Arc::new(AtomicU32::new(0));
    for name in ["small", "small-system"] {
        cluster.create::<Namespace>("", &json!({"metadata": {"name": name}})).await?;
    }
    cluster.apply_yaml(&small_operator(&runs).manifests()?, "default").await?;
    let account = cluster.user("system:serviceaccount:small-system:small", None)?;
    let check = async {
        let map = json!({"metadata": {"generateName": "probe-"}});
        until("the defaulter to be called", async || {
            ensure!(
                cluster.create::<ConfigMap>("small", &map).await?["metadata"]["labels"]["defaulted"] == "yes"
            );
            Ok(())
        })
        .await?;
        ensure!(cluster.create::<ConfigMap>("kube-system", &map).await?["metadata"]["labels"].is_null());
        cluster
            .create::<ConfigMap>("small", &json!({"metadata": {"name": "a", "labels": {"mirror": "yes"}}}))
            .await?;
        cluster.wait_for::<ConfigMap>("small", "a", "/data", json!({"beyond": "error"})).await?;
        let annotations =
            json!({"kubectl.kubernetes.io/last-applied-configuration": "its data", "note": "kept"});
        cluster
            .create::<Secret>("small", &json!({"metadata": {"name": "a", "annotations": annotations}}))
            .await?;
        cluster
            .wait_for::<ConfigMap>("small", "a", "/data", json!({"beyond": "error", "note": "kept"}))
            .await?;
        // Only the delay of its `Action` can run it that often.
        until("the adapted controller to run again and again", async || {
            ensure!(runs.load(Ordering::Relaxed) > 20);
            Ok(())
        })
        .await
    };
    tokio::select! {
        result = check => result,
        result = small_operator(&runs).serve(account.config()) => result,
        result = small_operator(&runs).serve(account.config()) => result,
    }
}
