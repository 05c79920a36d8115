//! What `shoal takeover` and `shoal handback` refuse. The `cluster` suite follows their usual course.

use k8s_openapi::api::apps::v1::{ReplicaSet, StatefulSet};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use shoal_harness::replica_set;
use shoal_sandbox::{Manifest, Signal};
use shoal_shard::KcmHolder;

use super::*;

async fn install(cluster: &Cluster, terminal: &Terminal, more: &str) -> Result<()> {
    let helm = "helm upgrade --install shoal deploy/chart -n kube-system -f values.yaml --set replicas=1";
    terminal
        .run(&format!("{helm} {more}; kubectl -n kube-system rollout status sts/shoal --timeout=2m"))
        .await?;
    cluster.wait_for::<StatefulSet>(SYSTEM, "shoal", "/status/readyReplicas", 1).await.map(drop)
}

#[tokio::test]
async fn control_passes_only_when_nothing_is_harmed_or_lost() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox_for_chart().scheduler(true)).await?;
    let terminal = Terminal::new(Some(&cluster)).await?;
    // Its ReplicaSet controller is off, so that the test can leave work undone.
    let kcm = cluster.start_kcm(&["--controllers=*,-replicaset"]).await?;
    terminal.refuses("shoal values", "no pod in kube-system has the label").await?;
    terminal.refuses("shoal takeover --yes", "there is no ring").await?;
    let kcm_pod = cluster.nodes().run_static_pod("node-0", &Manifest::parse(KCM_POD)?).await?;
    terminal.run("shoal values > values.yaml").await?;

    install(&cluster, &terminal, "--set 'extraArgs={--allocate-node-cidrs=false}'").await?;
    for expected in ["runs node-ipam-controller, and shoal does not", "--node-monitor-grace-period is 40s in"]
    {
        terminal.refuses("shoal takeover --yes", expected).await?;
    }
    install(&cluster, &terminal, "").await?;
    let report = terminal.run("shoal check --flags-from-kcm --controllers='*,-job' -o json").await?;
    assert!(report.contains(r#""unserved":["job-controller""#), "{report}");

    let web = replica_set("web", 0);
    cluster.create::<ReplicaSet>("default", &web).await?;
    let mut surplus = web["spec"]["template"].clone();
    let owner = cluster.get::<ReplicaSet>("default", "web").await?;
    surplus["metadata"]["name"] = "surplus".into();
    surplus["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": owner["metadata"]["uid"], "controller": true,
    }]);
    cluster.create::<Pod>("default", &surplus).await?;
    terminal.refuses("shoal takeover --yes", "writes that would restart or delete pods: 1").await?;
    cluster.patch::<ReplicaSet>("default", "web", &json!({"spec": {"replicas": 1}})).await?;

    let unbound = Manifest::parse(&KCM_POD.replace("--allocate-node-cidrs=true", "--leader-elect=false"))?;
    let unbound = cluster.nodes().run_static_pod("node-1", &unbound).await?;
    terminal.refuses("shoal takeover --yes --force", "would act beside shoal").await?;
    cluster.delete::<Pod>(SYSTEM, &unbound).await?;
    cluster.wait_gone::<Pod>(SYSTEM, &unbound).await?;

    let leader = cluster.ring().await?.kcm;
    assert!(terminal.run("shoal takeover --dry-run --yes").await?.contains("nothing was changed"));
    for script in ["shoal takeover </dev/null", "echo no | shoal takeover"] {
        terminal.refuses(script, "answer y, or pass --yes").await?;
    }
    assert!(matches!(&leader, KcmHolder::Other(_)) && cluster.ring().await?.kcm == leader);
    terminal.run("echo y | shoal takeover").await?;
    assert!(terminal.run("shoal handback --dry-run --yes").await?.contains("nothing was changed"));
    assert_eq!(cluster.ring().await?.kcm, KcmHolder::Mesh);

    kcm.stop(Signal::Kill).await?;
    cluster.delete::<Pod>(SYSTEM, &kcm_pod).await?;
    terminal.refuses("shoal handback --yes", "no pod of kube-controller-manager is ready").await?;
    terminal.refuses("shoal handback --yes --force", "so shoal takes it again").await?;
    cluster.wait_for_chart_pods(1).await?;
    assert_eq!(cluster.created("pods", "default")?, 1);
    Ok(())
}
