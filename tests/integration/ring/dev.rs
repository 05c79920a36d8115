use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use kube::api::{Api, Patch};
use kube::config::Kubeconfig;
use serde_json::json;
use shoal_harness::until;
use shoal_sandbox::{Process, Signal};

use super::*;

#[tokio::test]
async fn dev_rolls_out_the_sample_and_exits() -> Result<()> {
    let output = run(&["dev", "--exit-when-ready"]).await?;
    let said = String::from_utf8(output.stdout)?;
    assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
    let storefront =
        said.lines().find(|line| line.starts_with("Deployment") && line.contains("default/storefront"));
    assert!(storefront.is_some_and(|line| line.contains("3/3") && line.contains("shoal-")), "{said}");
    Ok(())
}

#[tokio::test]
async fn dev_serves_a_users_manifest_until_interrupted() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let manifest = dir.path().join("app.json");
    let mut app = shoal_harness::deployment("mine", 2);
    app["spec"]["template"]["metadata"]["annotations"] = json!({"sandbox.shoal.dev/cpu-usage": "300m"});
    let metric = |name, value| {
        let target = json!({"type": "AverageValue", "averageValue": value});
        json!({"type": "Resource", "resource": {"name": name, "target": target}})
    };
    let autoscaler = json!({
        "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "mine"},
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "mine"},
            "maxReplicas": 3, "metrics": [metric("cpu", "100m"), metric("memory", "1Gi")],
        },
    });
    std::fs::write(&manifest, app.to_string())?;
    let mut command = shoal();
    command.args(["dev", "-f"]).arg(&manifest);
    let dev = Process::spawn(command, shoal_sandbox::Output::Log(dir.path().join("log")))?;
    let mut said = String::new();
    for step in ["Installing", "Rolling out", "Ctrl-C"] {
        said =
            until(step, async || Some(dev.log()).filter(|it| it.contains(step)).context(dev.log())).await?;
    }
    assert!(said.contains("default/mine") && said.contains("2/2") && !said.contains("storefront"), "{said}");

    let kubeconfig =
        said.lines().find_map(|line| line.strip_prefix("Kubeconfig: ")).context("no kubeconfig")?;
    let shards = run(&["shards", "--kubeconfig", kubeconfig]).await?;
    assert!(String::from_utf8(shards.stdout)?.contains("shoal-2"));
    let page = said.lines().find_map(|line| line.strip_prefix("Live page:  ")).context("no page")?;
    let browser = kube::Client::try_from(kube::Config::new(page.parse()?))?;
    let document = browser.request_text(http::Request::get("/").body(Vec::new())?).await?;
    assert!(document.contains("<title>shoal</title>"));

    // The README's first steps, and then the way back from no replica at all.
    let config =
        kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig)?, &Default::default()).await?;
    let client = kube::Client::try_from(config)?;
    let autoscalers = Api::<HorizontalPodAutoscaler>::namespaced(client.clone(), "default");
    autoscalers.create(&Default::default(), &serde_json::from_value(autoscaler)?).await?;
    until("the autoscaler to see the annotated and the idle usage", async || {
        let status = json!(autoscalers.get("mine").await?.status);
        let usage =
            [0, 1].map(|index| &status["currentMetrics"][index]["resource"]["current"]["averageValue"]);
        ensure!(status["desiredReplicas"] == 3 && usage[0] == "300m" && usage[1].is_string(), "{status}");
        Ok(())
    })
    .await?;
    let sets = Api::<StatefulSet>::namespaced(client.clone(), "kube-system");
    for (replicas, expected) in [(4, "shoal-0 shoal-1 shoal-2 shoal-3"), (0, "shoal-node-0"), (1, "shoal-0")]
    {
        sets.patch_scale(
            "shoal",
            &Default::default(),
            &Patch::Merge(json!({"spec": {"replicas": replicas}})),
        )
        .await?;
        until(expected, async || {
            let ring = shoal_shard::inspect(client.clone(), &Default::default()).await?;
            let owners = ring.members.iter().filter(|member| !member.partitions.is_empty());
            let owners = BTreeSet::from_iter(owners.map(|member| member.identity.as_str()));
            ensure!(owners == expected.split(' ').collect() && ring.unowned.is_empty(), "{owners:?}");
            Ok(())
        })
        .await?;
    }
    assert!(dev.stop(Signal::Int).await?.success());
    until("the sandbox to go", async || {
        ensure!(!Path::new(kubeconfig).exists());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn dev_refuses_a_file_without_objects() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("nothing.yaml");
    for text in ["", "# To do.\n---\n", r#"{"kind": "List", "items": []}"#] {
        std::fs::write(&file, text)?;
        let output = run(&["dev", "--exit-when-ready", "-f", &file.to_string_lossy()]).await?;
        let said = String::from_utf8(output.stderr)?;
        assert!(output.status.code() == Some(1) && said.contains("nothing.yaml holds no objects"), "{said}");
    }
    Ok(())
}
