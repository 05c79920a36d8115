use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};
use shoal_harness::until;
use shoal_sandbox::Manifest;

use super::*;

const TEMPLATE: &str = "helm template shoal deploy/chart --kube-version 1.34.0";

const MANUAL: &str = include_str!("../../docs/operations.md");

/// Enough for the API server to take a ServiceMonitor.
const MONITOR_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
";

async fn objects(terminal: &Terminal, script: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::from_iter(Manifest::parse(&terminal.run(script).await?)?.objects().cloned());
    objects.sort_by_key(|it| (it["kind"].to_string(), it["metadata"]["name"].to_string()));
    Ok(objects)
}

#[tokio::test]
async fn kustomize_gives_what_helm_gives() -> Result<()> {
    let terminal = Terminal::new(None).await?;
    terminal.run("helm lint --strict deploy/chart").await?;
    let base = objects(&terminal, "kustomize build deploy/kustomize/base").await?;
    assert!(base == objects(&terminal, TEMPLATE).await?, "run deploy/render");
    assert!(base == objects(&terminal, "deploy/render again; cat again/base/shoal.yaml").await?);

    let overlay = MANUAL.split("```yaml\n").nth(1).and_then(|rest| rest.split("```").next());
    std::fs::write(
        terminal.dir.path().join("kustomization.yaml"),
        overlay.context("no overlay in the manual")?,
    )?;
    let same = format!(
        "{TEMPLATE} --set serviceMonitor.enabled=true,autoscaling.enabled=true,image.repository=images.example/shoal \
         --set 'extraArgs={{--terminated-pod-gc-threshold=1000}}'"
    );
    assert_eq!(
        objects(&terminal, "kustomize build .").await?,
        objects(&terminal, &same).await?,
        "run deploy/render"
    );

    let image = format!("registry.example/shoal:{}", env!("CARGO_PKG_VERSION"));
    terminal
        .run(&format!("grep -F {image} deploy/static-pod.yaml; grep -F {image} again/base/shoal.yaml"))
        .await?;
    Ok(())
}

#[tokio::test]
async fn harmful_and_misspelt_values_are_refused() -> Result<()> {
    let terminal = Terminal::new(None).await?;
    let cases = [
        ("replicaCount=5", "replicaCount"),
        ("replicas=-1", "replicas"),
        ("keys.hostPath=pki", "hostPath"),
        ("keys.files.rootCa=/ca.crt", "rootCa"),
        ("image.digest=1234", "digest"),
        ("podDisruptionBudget.maxUnavailable=half", "maxUnavailable"),
        ("keys.secret=", "nobody would sign"),
        ("leaderElect=false", "must keep the StatefulSet controller"),
        (r"leaderElect=false,controllers=job\, statefulset", "must keep the StatefulSet controller"),
        ("extraArgs={--leader-elect=false}", "set the value controllers or leaderElect"),
        ("extraArgs={run}", "extraArgs"),
        ("autoscaling.enabled=true,replicas=7", "between 1 and autoscaling.maxReplicas"),
    ];
    for (values, expected) in cases {
        terminal.refuses(&format!("{TEMPLATE} --set '{values}'"), expected).await?;
    }

    // A value stays one argument, and a policy without scrapers admits none.
    let odd = "--cluster-name=a: \"b\" #c\n- d";
    let values = json!({"extraArgs": [odd], "networkPolicy": {"scrapers": []}});
    std::fs::write(terminal.dir.path().join("odd.json"), values.to_string())?;
    let rendered = objects(&terminal, &format!("{TEMPLATE} -f odd.json")).await?;
    let field = |kind: &str, path| rendered.iter().find(|it| it["kind"] == kind)?.pointer(path)?.as_array();
    let args = field("StatefulSet", "/spec/template/spec/containers/0/args");
    assert_eq!(args.and_then(|args| args.last()), Some(&json!(odd)));
    assert_eq!(field("NetworkPolicy", "/spec/ingress").map(Vec::len), Some(1));
    Ok(())
}

#[tokio::test]
async fn every_option_installs_and_keys_come_from_the_nodes() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox_for_chart().scheduler(true)).await?;
    let terminal = Terminal::new(Some(&cluster)).await?;
    cluster.apply_yaml(MONITOR_CRD, "").await?;
    let _kcm = cluster.start_kcm(&[]).await?;
    terminal.refuses("deploy/hand-over", "no shoal pod in kube-system is ready").await?;

    cluster.nodes().run_static_pod("node-0", &Manifest::parse(KCM_POD)?).await?;
    let install = "helm upgrade --install shoal deploy/chart -n kube-system --set replicas=1";
    terminal.refuses(install, "gives nodes their pod ranges").await?;
    cluster.delete::<Pod>(SYSTEM, "kube-controller-manager-node-0").await?;
    cluster.wait_gone::<Pod>(SYSTEM, "kube-controller-manager-node-0").await?;

    terminal.run(install).await?;
    let missing = "cannot mount the volume keys: there is no Secret shoal-keys";
    cluster.wait_for::<Pod>(SYSTEM, "shoal-0", "/status/message", missing).await?;
    terminal.run("helm uninstall shoal -n kube-system --wait").await?;
    cluster.wait_gone::<Pod>(SYSTEM, "shoal-0").await?;

    let values = json!({
        "keys": {"hostPath": "/etc/kubernetes/pki/", "signCertificates": false},
        "imagePullSecrets": [{"name": "pull"}],
        "extraEnv": [{"name": "FORMAT", "value": "json"}],
        "extraArgs": ["--logging-format=$(FORMAT)"],
        "resources": {"limits": {"memory": "1Gi"}},
        "networkPolicy": {"peers": [{"ipBlock": {"cidr": "198.18.0.0/15"}}]},
        "serviceMonitor": {"enabled": true, "labels": {"release": "prometheus"}},
        "autoscaling": {"enabled": true},
        "image": {"digest": format!("sha256:{:064}", 0)},
        "priorityClassName": "system-cluster-critical",
        "tolerations": [{"key": "mine", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {}},
        "hostNetwork": true,
        "podAnnotations": {"team": "core"},
        "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "localApiServerPort": 8443,
        "podDisruptionBudget": {"maxUnavailable": "50%"},
    });
    std::fs::write(terminal.dir.path().join("all.json"), values.to_string())?;
    let notes = terminal.run(&format!("{install} -f all.json")).await?;
    assert!(notes.contains("will sign no certificate requests"), "{notes}");
    cluster.wait_for::<StatefulSet>(SYSTEM, "shoal", "/status/readyReplicas", 1).await?;
    let pod = cluster.get::<Pod>(SYSTEM, "shoal-0").await?;
    let expected = [
        ("/metadata/annotations/team", json!("core")),
        ("/spec/priorityClassName", json!("system-cluster-critical")),
        ("/spec/tolerations/5/key", json!("mine")),
        ("/spec/affinity/podAntiAffinity", json!({})),
        ("/spec/hostNetwork", json!(true)),
        ("/spec/containers/0/image", json!(format!("registry.example/shoal:0.1.0@sha256:{:064}", 0))),
        ("/spec/containers/0/env/4/value", json!("$(HOST_IP):8443")),
        ("/spec/containers/0/volumeMounts/2/mountPath", json!("/scratch")),
    ];
    for (pointer, value) in expected {
        assert_eq!(pod.pointer(pointer), Some(&value), "{pointer}");
    }
    assert_eq!(cluster.get::<PodDisruptionBudget>(SYSTEM, "shoal").await?["spec"]["maxUnavailable"], "50%");
    let controllers = until("the replica to name its controllers", async || {
        let ring = cluster.ring().await?;
        Ok(format!("{:?}", ring.members.first().context("no member")?.controllers))
    })
    .await?;
    assert!(
        controllers.contains("serviceaccount-token") && !controllers.contains("signing-controller"),
        "{controllers}"
    );
    assert!(cluster.nodes().process(SYSTEM, "shoal-0").is_some_and(|it| it.log().starts_with('{')));
    Ok(())
}
