//! The rendered chart, with its pods running as processes. What needs Helm is in the `deploy` suite.

mod load;
mod roles;

use anyhow::{Context, Result, ensure};
use http::Method;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use serde_json::json;
use shoal_harness::{Cluster, until};
use shoal_sandbox::{Manifest, Signal};

use self::load::Load;

const SYSTEM: &str = "kube-system";

#[tokio::test]
async fn the_chart_scales_restarts_and_recovers() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox_for_chart()).await?;
    install_from_a_static_member(&cluster).await?;
    roles::are_within_kubeadms(&cluster).await?;
    roles::let_people_look_or_act(&cluster).await?;
    roles::put_the_ring_before_other_requests(&cluster).await?;
    only_shoal_run_becomes_a_process(&cluster).await?;

    let mut load = Load::start(&cluster).await?;
    for replicas in [5, 1, 3] {
        load.during(async {
            cluster.patch::<StatefulSet>(SYSTEM, "shoal", &json!({"spec": {"replicas": replicas}})).await?;
            cluster.wait_for_chart_pods(replicas).await
        })
        .await?;
    }
    load.during(async {
        let restart = json!({"spec": {"template": {"metadata": {"annotations": {"restarted": "once"}}}}});
        cluster.patch::<StatefulSet>(SYSTEM, "shoal", &restart).await?;
        cluster.wait_for_chart_pods(3).await
    })
    .await?;
    load.check().await?;
    // One static member, three replicas, twice two more, and three restarted.
    assert_eq!(cluster.created("pods", SYSTEM)?, 11);
    roles::denied_nothing(&cluster)?;

    let pids = standby_brings_lost_replicas_back(&cluster).await?;
    drop(cluster);
    let alive = |pid: &&u32| std::path::Path::new(&format!("/proc/{pid}")).exists();
    assert_eq!(pids.iter().find(alive), None, "a replica outlived its sandbox");
    Ok(())
}

/// No kube-controller-manager has ever run here.
async fn install_from_a_static_member(cluster: &Cluster) -> Result<()> {
    let manifest = Manifest::parse(include_str!("../../../deploy/static-pod.yaml"))?;
    let member = cluster.nodes().run_static_pod("node-0", &manifest).await?;
    let alone = until("the static member to serve", async || {
        Some(cluster.ring().await?.controllers).filter(|it| !it.is_empty()).context("no controllers")
    })
    .await?;
    let enforce = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    cluster.patch::<Namespace>("", SYSTEM, &enforce).await?;
    cluster.install().await?;
    cluster.wait_for::<StatefulSet>(SYSTEM, "shoal", "/status/readyReplicas", 3).await?;
    cluster.delete::<Pod>(SYSTEM, &member).await?;
    cluster.wait_for_chart_pods(3).await?;

    let ring = cluster.ring().await?;
    assert_eq!(ring.controllers, alone, "the static pod and the chart run different controllers");
    for keyed in ["serviceaccount-token-controller", "certificatesigningrequest-signing-controller"] {
        assert!(ring.controllers.iter().any(|it| it.as_str() == keyed), "{keyed} does not run");
    }
    assert!(!cluster.pod_logs().iter().any(|(_, log)| log.contains("nobody will run")), "some are unserved");
    Ok(())
}

async fn only_shoal_run_becomes_a_process(cluster: &Cluster) -> Result<()> {
    cluster.namespace("others").await?;
    let cases = [
        ("other", "app.example/app:1", json!(["run"]), ""),
        ("routes", "shoal", json!(["routes"]), "only `shoal run` runs here"),
        ("misspelt", "shoal", json!(["run", "--no-such-flag"]), "--no-such-flag"),
    ];
    for (name, image, args, complaint) in cases {
        let spec = json!({"containers": [{"name": "app", "image": image, "args": args}]});
        cluster.create::<Pod>("others", &json!({"metadata": {"name": name}, "spec": spec})).await?;
        until(&format!("the status of {name}"), async || {
            let status = cluster.get::<Pod>("others", name).await?["status"].take();
            let explained = status["message"].as_str().unwrap_or_default().contains(complaint);
            ensure!(explained && status["containerStatuses"][0]["ready"] == complaint.is_empty(), "{status}");
            Ok(())
        })
        .await?;
        let ran = cluster.pod_logs().iter().any(|(file, _)| *file == format!("others_{name}.log"));
        assert_eq!(ran, name == "misspelt", "{name}");
        cluster.delete::<Pod>("others", name).await?;
    }
    Ok(())
}

/// Returns the IDs of the new processes.
async fn standby_brings_lost_replicas_back(cluster: &Cluster) -> Result<Vec<u32>> {
    let names = ["shoal-0", "shoal-1", "shoal-2"];
    let processes = || names.map(|name| cluster.nodes().process(SYSTEM, name).context(name)).into_iter();
    let kcm = cluster.start_kcm(&[]).await?;
    // Frozen, none can replace another before all are gone.
    processes().try_for_each(|process| anyhow::Ok(process?.signal(Signal::Stop)?))?;
    let all = format!("/api/v1/namespaces/{SYSTEM}/pods?gracePeriodSeconds=0");
    cluster.request(Method::DELETE, &all, None).await?;
    // Spares the test the 15 s in which the Lease would lapse. The `deploy` suite waits them out.
    let lapse = async || {
        let patch = json!({"spec": {"leaseDurationSeconds": 1}});
        cluster.patch::<Lease>(SYSTEM, "kube-controller-manager", &patch).await
    };
    lapse().await?;
    for name in names {
        cluster.wait_for::<Pod>(SYSTEM, name, "/status/containerStatuses/0/ready", true).await?;
    }
    let audit = cluster.audit()?;
    let by_kcm =
        audit.iter().filter(|it| it.user_agent.starts_with("kube-controller-manager") && it.succeeded());
    assert_eq!(by_kcm.filter(|it| it.verb == "create" && it.object.resource == "pods").count(), 3);

    kcm.stop(Signal::Kill).await?;
    lapse().await?;
    cluster.wait_for_chart_pods(3).await?;
    processes().map(|process| Ok(process?.pid())).collect()
}
