//! What users of kubectl type without thinking.

use std::process::Stdio;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use shoal_harness::deployment;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

const NS: &str = "habits";

pub async fn work(cluster: &Cluster) -> Result<()> {
    cluster.namespace(NS).await?;
    // In YAML these names are a boolean and a number, unless they are quoted.
    for name in ["no", "1e3"] {
        cluster.create::<Deployment>(NS, &deployment(name, 1)).await?;
        cluster.wait_for::<Deployment>(NS, name, "/status/availableReplicas", 1).await?;
    }
    several_names(cluster).await?;

    let yaml: Value =
        serde_saphyr::from_str(&run(cluster, "-o yaml -n habits explain deploy no 1e3").await?)?;
    assert_eq!([0, 1].map(|index| &yaml["items"][index]["object"]["key"]["name"]), ["no", "1e3"]);
    for line in ["locate deploy habits/no", "version"] {
        let yaml = run(cluster, &format!("{line} -o yaml")).await?;
        assert!(!yaml.starts_with('{'), "{yaml}");
        assert_eq!(serde_saphyr::from_str::<Value>(&yaml)?, run_json(cluster, line).await?, "{line}");
    }
    assert_eq!(run_json(cluster, "version --client").await?["version"], env!("CARGO_PKG_VERSION"));

    let aliased = run_json(cluster, "keys -n habits --controller deployment").await?;
    assert_eq!(
        [&aliased["keys"][0]["controller"], &aliased["total"]],
        [&json!("deployment-controller"), &json!(2)]
    );
    assert!(
        run(cluster, "reconcile deploy habits/no --controller deployment")
            .await?
            .contains("deployment-controller")
    );

    // `run` reads its command line a second time, before it listens.
    let taken = std::net::TcpListener::bind("127.0.0.1:0")?;
    let address = taken.local_addr()?.to_string();
    fails(run(cluster, &format!("--grpc-bind {address} --http-bind 127.0.0.1:0 run")).await, "in use");

    watches(cluster).await
}

async fn several_names(cluster: &Cluster) -> Result<()> {
    let each = [
        run_json(cluster, "locate deploy habits/no").await?,
        run_json(cluster, "locate deploy habits/1e3").await?,
    ];
    for line in
        ["deploy no 1e3 -n habits", "deploy habits/no habits/1e3", "deploy/habits/no deploy/1e3 -n habits"]
    {
        assert_eq!(run_json(cluster, &format!("locate {line}")).await?, json!({"items": each}), "{line}");
    }
    let said = run(cluster, "explain deploy/no namespace/habits -n habits").await?;
    assert!(said.contains("Deployment habits/no:") && said.contains("Namespace habits:"), "{said}");
    fails(run(cluster, "locate deploy/no 1e3").await, "\"1e3\" is not KIND/NAME");

    let mut command = tokio::process::Command::from(shoal());
    command
        .env("KUBECONFIG", cluster.admin().kubeconfig())
        .args("reconcile deploy none no -n habits".split(' '));
    let output = command.output().await?;
    assert!(!output.status.success() && String::from_utf8(output.stderr)?.contains("Deployment habits/none"));
    assert!(String::from_utf8(output.stdout)?.contains("habits/no "));
    Ok(())
}

async fn watches(cluster: &Cluster) -> Result<()> {
    let mut watches = Vec::new();
    for (line, change) in
        [("explain deploy habits/late", "ReplicaSet"), ("keys -n habits --controller deployment", "\"late\"")]
    {
        let mut command = tokio::process::Command::from(shoal());
        command
            .env("KUBECONFIG", cluster.admin().kubeconfig())
            .args(line.split(' '))
            .args(["-w", "-o", "json"]);
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(process.stdout.take().context("stdout")?).lines();
        let first = lines.next_line().await?.context(line)?;
        assert!(!first.contains(change), "{first}");
        watches.push((process, lines, change));
    }
    cluster.create::<Deployment>(NS, &deployment("late", 1)).await?;
    for (_process, mut lines, change) in watches {
        let printed = async {
            while !lines.next_line().await?.context("the watch ended")?.contains(change) {}
            anyhow::Ok(())
        };
        tokio::time::timeout(Duration::from_secs(90), printed).await.context(change)??;
    }
    Ok(())
}

pub async fn a_caller_without_rights_is_sent_to_the_viewer_role(cluster: &Cluster) -> Result<()> {
    let nobody = cluster.user("nobody", None)?;
    for line in ["shards", "keys", "explain deploy shop/web"] {
        let refusal = run_as(nobody.kubeconfig(), line).await.err().context(line)?.to_string();
        assert!(refusal.contains("shoal-viewer") && !refusal.contains("update"), "{refusal}");
    }
    Ok(())
}
