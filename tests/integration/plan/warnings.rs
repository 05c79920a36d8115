//! Each type of warning, and the changes that deserve none.

use anyhow::Context;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use shoal_harness::{stateful_set, until};

use super::*;

pub async fn of_rollouts(place: &Place<'_>) -> Result<()> {
    let (web, service) = (deployment("web", 4), service("web"));
    place.apply(&[&web, &service]).await?;
    let same = place.plan_apply(&[&web, &service]).await?.json()?;
    ensure!(same == json!({"creates": [], "updates": [], "deletes": [], "warnings": []}), "{same}");

    let mut next = with_image(&web, 2);
    next["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "KEY", "value": "hunter2"}]);
    let parts = [
        "Deployment rollout/web",
        "image (app.example/app:1 to app.example/app:2)",
        "env[KEY]",
        "4 pods made and 4 deleted",
        "3 of 4",
    ];
    let json = place.plan_apply(&[&next, &service]).await?.warns(&[("restart", &parts)])?;
    let counted = |kind, count| json!({"namespace": "rollout", "kind": kind, "count": count});
    ensure!(json["creates"] == json!([counted("Pod", 4), counted("ReplicaSet", 1)]), "{json}");
    ensure!(json["deletes"] == json!([counted("Pod", 4)]) && !json.to_string().contains("hunter2"), "{json}");

    for (types, code) in [("data,traffic", 0), ("data,restart", 3)] {
        let answer =
            plan(place.planner, &format!("-f - -n rollout --fail-on={types} -o table"), list(&[&next]))
                .await?;
        ensure!(answer.code == Some(code) && answer.stdout.starts_with("Restarts:\n"), "{answer:?}");
        ensure!(answer.stdout.contains("It cannot know"), "{answer:?}");
    }

    // The virtual clock passes over these waits.
    next["spec"]["minReadySeconds"] = 120.into();
    place.plan_apply(&[&next]).await?.warns(&[("restart", &["4 pods made and 4 deleted"])])?;
    next["spec"]["template"]["spec"]["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "keys"}}]);
    place
        .plan_apply(&[&next])
        .await?
        .warns(&[("stall", &["Deployment rollout/web", "keys"]), ("restart", &[])])?;
    let secret = object("v1", "Secret", "keys", Value::Null);
    place.plan_apply(&[&next, &secret]).await?.warns(&[("restart", &[])])?;

    next["spec"]["minReadySeconds"] = 0.into();
    place.apply(&[&secret, &next]).await?;
    place
        .plan("delete secret keys")
        .await?
        .warns(&[("data", &["Secret rollout/keys"]), ("stall", &["could not start again"])])?;
    // kubectl removes the field, as the last file had it, and the default is 1.
    next["spec"].as_object_mut().context("no spec")?.remove("replicas");
    let json = place.plan_apply(&[&next]).await?.warns(&[])?;
    ensure!(json["deletes"] == json!([counted("Pod", 3)]), "{json}");
    Ok(())
}

pub async fn of_traffic(place: &Place<'_>) -> Result<()> {
    let (mut web, mut service) = (deployment("web", 2), service("web"));
    web["spec"]["strategy"] = json!({"type": "Recreate"});
    place.apply(&[&web, &service]).await?;
    // A port that no pod has must neither hide an outage nor be taken for one.
    service["spec"]["ports"] =
        json!([{"name": "http", "port": 80}, {"name": "metrics", "port": 90, "targetPort": "metrics"}]);
    place.plan_apply(&[&service]).await?.warns(&[("traffic", &["on port 90"])])?;
    place.apply(&[&service]).await?;
    service["metadata"]["labels"] = json!({"chart": "2"});
    place.plan_apply(&[&service]).await?.warns(&[])?;
    let for_good: &[_] = &[("traffic", &["Service traffic/web", "for good"][..])];
    let for_a_while = [("traffic", &["Service traffic/web", "for a while"][..]), ("restart", &["0 of 2"])];
    place.plan_apply(&[&with_image(&web, 2)]).await?.warns(&for_a_while)?;
    place.plan("delete deploy web").await?.warns(for_good)?;
    place.plan("delete deploy/web --cascade=foreground").await?.warns(for_good)?;
    // A pod that failed earlier is no stall of the deletion that orphans it.
    place.apply(&[&shoal_harness::replica_set("failing", 1)]).await?;
    let failing = place.cluster.list::<Pod>("traffic", "app=failing").await?.remove(0);
    let exit = json!({"metadata": {"annotations": {shoal_sandbox::annotations::EXIT_CODE: "1"}}});
    place.cluster.patch::<Pod>("traffic", shoal_harness::name(&failing), &exit).await?;
    place
        .cluster
        .wait_for::<Pod>("traffic", shoal_harness::name(&failing), "/status/phase", "Failed")
        .await?;
    place.plan("delete rs failing --cascade=orphan").await?.warns(&[])?;
    let orphaned = place.plan("delete deploy web --cascade=orphan").await?.warns(&[])?;
    ensure!(
        orphaned["deletes"] == json!([{"namespace": "traffic", "kind": "Deployment", "name": "web"}]),
        "{orphaned}"
    );
    place.plan("delete svc web").await?.warns(&[("traffic", &["would be deleted"])])?;
    place.plan("delete deploy wbe").await?.fails(&["wbe", "not found"])?;
    service["spec"]["selector"]["app"] = "wbe".into();
    place.plan_apply(&[&service]).await?.warns(for_good).map(drop)
}

fn database(class: &str) -> Value {
    let mut set = stateful_set("db", 1);
    let claim = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    set["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    set["spec"]["persistentVolumeClaimRetentionPolicy"] = json!({"whenDeleted": "Delete"});
    set
}

pub async fn of_data(place: &Place<'_>) -> Result<()> {
    let cluster = place.cluster;
    place.plan_apply(&[&database("fats")]).await?.warns(&[("stall", &["StatefulSet data/db", "fats"])])?;
    place.apply(&[&database("fast")]).await?;
    let in_use = [("data", &["data-db-0 would be deleted, once nothing uses it"][..]), ("stall", &["db-0"])];
    place.plan("delete pvc data-db-0").await?.warns(&in_use)?;
    cluster.define_things("example.com").await?;
    let (things, thing) = (
        "/apis/example.com/v1/namespaces/data/things",
        object("example.com/v1", "Thing", "shop", Value::Null),
    );
    let thing =
        until("the CRD", async || cluster.request(http::Method::POST, things, Some(&thing)).await).await?;
    let owners = json!([{"apiVersion": "example.com/v1", "kind": "Thing", "name": "shop", "uid": thing["metadata"]["uid"]}]);
    let owned = json!({"metadata": {"ownerReferences": owners}});
    cluster.patch::<k8s_openapi::api::apps::v1::StatefulSet>("data", "db", &owned).await?;
    let secret =
        json!({"metadata": {"name": "password", "ownerReferences": owners}, "stringData": {"a": "hunter2"}});
    cluster.create::<k8s_openapi::api::core::v1::Secret>("data", &secret).await?;

    let chain = "through CustomResourceDefinition things.example.com → Thing data/shop";
    let (claim, set) = ("PersistentVolumeClaim data/data-db-0", "→ StatefulSet data/db");
    let lost = [
        ("data", &["PersistentVolume pvc-", chain, set, claim][..]),
        ("data", &[claim, chain, set]),
        ("data", &["Secret data/password", chain]),
    ];
    place.plan("delete crd things.example.com").await?.warns(&lost)?;
    let in_namespace = ("data", &["through Namespace data"][..]);
    let json = place.plan("delete ns data").await?.warns(&[in_namespace; 3])?;
    ensure!(
        items(&json["deletes"]).contains(&json!({"namespace": "", "kind": "Namespace", "name": "data"})),
        "{json}"
    );

    let held = json!({"metadata": {"finalizers": ["example.com/backup"]}});
    cluster.request(http::Method::PATCH, &format!("{things}/shop"), Some(&held)).await?;
    let later = ("data", &["Once the finalizers are removed"][..]);
    let stall = ("stall", &["deletion of Thing data/shop", "example.com/backup"][..]);
    place.plan("delete thing shop").await?.warns(&[later, later, later, stall]).map(drop)
}

pub async fn of_quotas(place: &Place<'_>) -> Result<()> {
    let quota = |pods: &str| object("v1", "ResourceQuota", "pods", json!({"hard": {"pods": pods}}));
    let web = deployment("web", 2);
    place.apply(&[&web]).await?;
    let stall = ("stall", &["Deployment quota/web", "quota", "pods"][..]);
    place.plan_apply(&[&with_image(&web, 2), &quota("2")]).await?.warns(&[stall])?;
    let cpu = object("v1", "ResourceQuota", "cpu", json!({"hard": {"requests.cpu": "9"}}));
    place
        .plan_apply(&[&with_image(&web, 2), &cpu])
        .await?
        .warns(&[("stall", &["Deployment quota/web", "requests.cpu"])])?;
    place.apply(&[&quota("2")]).await?;
    place.plan_apply(&[&with_image(&web, 2)]).await?.warns(&[stall])?;
    place.plan_apply(&[&with_image(&web, 2), &quota("3")]).await?.warns(&[("restart", &["2 of 2"])])?;

    place.apply(&[&deployment("web", 3)]).await?;
    for answer in [place.plan_apply(&[&quota("9")]).await?, place.plan("delete quota pods").await?] {
        let json = answer.warns(&[])?;
        ensure!(json["creates"] == json!([{"namespace": "quota", "kind": "Pod", "count": 1}]), "{json}");
    }
    Ok(())
}

pub async fn of_admission(place: &Place<'_>) -> Result<()> {
    let strict = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}});
    place.cluster.patch::<Namespace>("", place.namespace, &strict).await?;
    let mut web = deployment("web", 2);
    place.apply(&[&web]).await?;
    web["spec"]["template"]["spec"]["hostPID"] = true.into();
    place.plan_apply(&[&web]).await?.warns(&[("stall", &["Deployment admission/web", "PodSecurity"])])?;

    let mut other = deployment("other", 1);
    other["spec"]["template"]["spec"]["serviceAccountName"] = "robot".into();
    place.plan_apply(&[&other]).await?.warns(&[("stall", &["robot"])])?;
    place.plan_apply(&[&other, &object("v1", "ServiceAccount", "robot", Value::Null)]).await?.warns(&[])?;

    let pod = object("v1", "Pod", "bare", other["spec"]["template"]["spec"].clone());
    place.plan_apply(&[&pod]).await?.fails(&["robot"])?;
    place.plan_apply(&[&pod, &object("v1", "ServiceAccount", "robot", Value::Null)]).await?.warns(&[])?;

    // Nothing listens there, and a webhook that fails refuses.
    let url = format!("https://127.0.0.1:{}/", shoal_sandbox::free_port()?);
    let mut hook =
        object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "gate", Value::Null);
    hook["webhooks"] = json!([{
        "name": "gate.example.com", "clientConfig": {"url": url}, "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": place.namespace}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
    }]);
    place.apply(&[&hook]).await?;
    until("the webhook to be called", async || {
        place.plan_apply(&[&deployment("web", 3)]).await?.warns(&[("stall", &["gate.example.com"])]).map(drop)
    })
    .await
}

pub async fn of_drains(place: &Place<'_>) -> Result<()> {
    let cluster = place.cluster;
    cluster.nodes().add(shoal_sandbox::SimulatedNode::new("spare").label("spare", "yes")).await?;
    let mut web = deployment("web", 1);
    web["spec"]["template"]["spec"]["nodeSelector"] = json!({"spare": "yes"});
    place.apply(&[&web, &service("web")]).await?;
    let node = cluster.list::<Pod>("drain", "").await?[0]["spec"]["nodeName"]
        .as_str()
        .context("no node")?
        .to_owned();
    let drain = async || plan(place.planner, &format!("drain {node}"), "").await;
    drain().await?.warns(&[
        ("traffic", &["Service drain/web", "for a while"]),
        ("restart", &["Deployment drain/web", "0 of 1"]),
    ])?;

    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}});
    place.apply(&[&object("policy/v1", "PodDisruptionBudget", "web", spec)]).await?;
    cluster.wait_for::<PodDisruptionBudget>("drain", "web", "/status/desiredHealthy", 1).await?;
    let json =
        drain().await?.warns(&[("stall", &["drain of Node spare", "PodDisruptionBudget drain/web"])])?;
    ensure!(json["deletes"] == json!([]), "{json}");
    // A pod that has only just started will be ready, and the budget then has room.
    let mut young = object(
        "v1",
        "Pod",
        "young",
        json!({"nodeName": cluster.nodes().names()[0], "containers": [{"name": "a", "image": "a"}]}),
    );
    young["metadata"]["labels"] = json!({"app": "web"});
    young["metadata"]["annotations"] = json!({shoal_sandbox::annotations::READY: "false"});
    cluster.create::<Pod>("drain", &young).await?;
    cluster.wait_for::<Pod>("drain", "young", "/status/phase", "Running").await?;
    drain().await?.warns(&[("restart", &["Deployment drain/web"])])?;
    plan(place.planner, "drain nowhere", "").await?.fails(&["nowhere", "not found"])
}
