//! An operator whose watch lags must not take back a child that has just been orphaned.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::ResourceExt;
use serde_json::{from_value, json};
use shoal_harness::until;
use shoal_operator::{ChildOptions, Declarations, Error, Operator, Plan, Reconciler};
use shoal_sandbox::faults::{Proxy, ProxyAction};

use crate::installed::Installed;

const NS: &str = "lagging";

/// Copies a ConfigMap into a Secret, unless it is empty.
struct Copier;

impl Reconciler for Copier {
    type Object = ConfigMap;

    fn declare(&self, uses: &mut Declarations<ConfigMap>) {
        uses.only_in_namespace::<ConfigMap>(NS).only_with_label::<ConfigMap>("copy", "yes");
        uses.owns::<Secret>().only_in_namespace::<Secret>(NS);
    }

    fn plan(&self, map: &ConfigMap, plan: &mut Plan<ConfigMap>) -> Result<(), Error> {
        let options = if map.name_any() == "adopting" {
            ChildOptions::default().adopt()
        } else {
            ChildOptions::default()
        };
        if map.data.is_some() {
            plan.own_with::<Secret>(
                from_value(json!({"metadata": {"name": map.name_any()}, "stringData": map.data}))?,
                options,
            )?;
        }
        plan.prune::<Secret>()
    }
}

pub async fn an_orphan_is_not_adopted_rewritten_or_pruned_from_a_stale_cache(
    cluster: &Installed,
) -> Result<()> {
    cluster.create::<Namespace>("", &json!({"metadata": {"name": NS}})).await?;
    // The proxy acts as that user.
    cluster
        .kubectl(&[
            "create",
            "clusterrolebinding",
            NS,
            "--clusterrole=cluster-admin",
            "--user=system:kube-controller-manager",
        ])
        .await?;
    let proxy = Proxy::start(cluster).await?;
    let kubeconfig = kube::config::Kubeconfig::read_from(proxy.kubeconfig())?;
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
    tokio::select! {
        result = orphan_each(cluster, &proxy) => result,
        result = Operator::new(NS, NS).reconciler("copier", Copier).serve(config) => result,
    }
}

async fn orphan_each(cluster: &Installed, proxy: &Proxy) -> Result<()> {
    let names = ["adopting", "rewriting", "pruning"];
    for name in names {
        cluster
            .create::<ConfigMap>(
                NS,
                &json!({"metadata": {"name": name, "labels": {"copy": "yes"}}, "data": {"a": "1"}}),
            )
            .await?;
        cluster.wait_for::<Secret>(NS, name, "/data/a", "MQ==").await?;
    }
    let requests = Arc::new(AtomicU32::new(0));
    let counted = requests.clone();
    proxy.set_rule(move |request| {
        counted.fetch_add(
            format!("{}?{}", request.path, request.query).contains("adopting").into(),
            Ordering::Relaxed,
        );
        ProxyAction::Pass
    });
    // The owner seems to live, and its child has no owner.
    proxy.hold_watches("/configmaps");
    cluster.kubectl(&["delete", "configmap", "adopting", "-n", NS, "--cascade=orphan"]).await?;
    until("the adoption to be tried twice", async || {
        ensure!(requests.load(Ordering::Relaxed) >= 2);
        Ok(())
    })
    .await?;
    proxy.heal();

    // The children seem to have their owners.
    proxy.hold_watches("/secrets");
    for (name, data) in [("rewriting", json!({"a": "2"})), ("pruning", json!(null))] {
        cluster.patch::<Secret>(NS, name, &json!({"metadata": {"ownerReferences": null}})).await?;
        cluster.patch::<ConfigMap>(NS, name, &json!({"data": data})).await?;
    }
    until("both writes to be tried", async || {
        let writes = cluster.writes()?;
        let tries = |name| {
            writes.iter().filter(|(_, it)| it.object.resource == "secrets" && it.object.name == name).count()
        };
        ensure!(tries("rewriting") >= 2 && tries("pruning") >= 2);
        Ok(())
    })
    .await?;
    proxy.heal();
    cluster.wait_for_event(NS, "rewriting", "ReconcileFailed").await?;
    for name in names {
        let secret = cluster.get::<Secret>(NS, name).await?;
        ensure!(secret["metadata"]["ownerReferences"].is_null() && secret["data"]["a"] == "MQ==", "{secret}");
    }
    Ok(())
}
