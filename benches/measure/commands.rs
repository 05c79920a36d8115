//! How long `shoal status` and `shoal plan` take in a large cluster, beside the list of pods that one would otherwise start with.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::value_parser;
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment, shoal};

use crate::apps::{Apps, in_parallel};
use crate::conditions::Conditions;
use crate::managers::{Manager, RunningManager, server_cpu, wait_until_idle};
use crate::report::{compare, measurement};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many Deployments, each with a Service; every tenth Service gets a mistyped selector
    #[arg(long, default_value_t = 2000, value_parser = value_parser!(u32).range(2..))]
    deployments: u32,
    /// How many pods each has
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pods: u32,
    #[command(flatten)]
    conditions: Conditions,
}

#[derive(Clone, Copy, Debug)]
enum Command {
    KubectlGetPods,
    ShoalStatus,
    PlanRollout,
    PlanDeletion,
}

pub async fn run(Args { deployments, pods, conditions }: Args, rounds: u32) -> Result<()> {
    let (cluster, apps) =
        (&conditions.start_cluster().await?, Apps { deployments, pods, namespaces: 10, conditions });
    apps.populate(cluster).await?;
    let broken = Vec::from_iter((0..deployments).step_by(10));
    in_parallel(&broken, async |index| {
        let mistyped = json!({"spec": {"selector": {"app": format!("pap-{index:06}")}}});
        cluster.patch::<Service>(&apps.namespace(*index), &format!("app-{index:06}"), &mistyped).await
    })
    .await?;
    let running = RunningManager::start(cluster, Manager::Shoal(3)).await?;
    cluster.balanced().await?;
    // Unlike the first, this one has a Service that selects it.
    let (namespace, name) = (apps.namespace(1), "app-000001");
    let (mut next, file) = (deployment(name, pods), cluster.dir().join("next.json"));
    next["spec"]["template"] = conditions.pod_template(name)?;
    next["spec"]["template"]["spec"]["containers"][0]["image"] = "app.example/app:next".into();
    std::fs::write(&file, next.to_string())?;
    let plan = async |change: &[&str]| {
        let answer = ask(cluster, &[&["plan", "-n", &namespace], change].concat()).await?;
        let ended = json!({"namespace": namespace, "kind": "Pod", "count": pods});
        let is_right =
            answer["deletes"].as_array().is_some_and(|it| it.contains(&ended)) && answer["partial"].is_null();
        ensure!(is_right, "{answer}");
        Ok(())
    };
    let commands =
        [Command::KubectlGetPods, Command::ShoalStatus, Command::PlanRollout, Command::PlanDeletion];
    let title = format!("{} running {conditions}", apps.total_pods());
    compare(&title, rounds, &commands, async |command| {
        wait_until_idle(cluster).await?;
        let (began, before, server_before) = (Instant::now(), running.cpu()?, server_cpu(cluster)?);
        match command {
            Command::KubectlGetPods => drop(cluster.kubectl(&["get", "pods", "-A"]).await?),
            Command::ShoalStatus => {
                let found = ask(cluster, &["status"]).await?["problems"].as_array().map_or(0, Vec::len);
                ensure!(found == broken.len(), "it finds {found} problems")
            }
            Command::PlanRollout => plan(&["-f", &file.to_string_lossy()]).await?,
            Command::PlanDeletion => plan(&["delete", "deploy", name]).await?,
        }
        Ok(vec![
            measurement("Time, s", 2, began.elapsed().as_secs_f64()),
            measurement("Replicas' CPU, s", 2, running.cpu()? - before),
            measurement("API server's and etcd's CPU, s", 2, server_cpu(cluster)? - server_before),
        ])
    })
    .await?;
    running.stop().await
}

async fn ask(cluster: &Cluster, args: &[&str]) -> Result<Value> {
    let mut command = tokio::process::Command::from(shoal());
    let output = command
        .env("KUBECONFIG", cluster.admin().kubeconfig())
        .args(args)
        .arg("--output=json")
        .output()
        .await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}
