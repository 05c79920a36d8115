//! The admin API and the commands, through other people's tools: grpcurl, buf, kubectl and bash.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use shoal_harness::{Cluster, deployment};

const SHOAL: &str = env!("CARGO_BIN_EXE_shoal");

/// What a command prints, or else its error.
async fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_owned();
    let command = std::mem::replace(command, Command::new(&name));
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot run {name:?}; put it on PATH"))?;
    let said = String::from_utf8(output.stdout)?;
    ensure!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
    Ok(said)
}

#[tokio::test]
async fn the_protos_pass_buf_lint() -> Result<()> {
    let protos = concat!(env!("CARGO_MANIFEST_DIR"), "/proto");
    output(Command::new("buf").arg("lint").current_dir(protos)).await.map(drop)
}

#[tokio::test]
async fn bash_completes_commands_and_flags() -> Result<()> {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(shoal "$@"); COMP_CWORD=$#
        _shoal shoal "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (words, expected) in [(&["expl"][..], "explain\n"), (&["keys", "--fai"], "--failing\n")] {
        assert_eq!(output(Command::new("bash").args(["-c", script, SHOAL]).args(words)).await?, expected);
    }
    Ok(())
}

#[tokio::test]
async fn grpcurl_needs_no_protos_and_kubectl_finds_the_plugin() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    cluster.start_ring(2, &[]).await?;
    cluster.create::<Deployment>("default", &deployment("web", 1)).await?;
    cluster.wait_for::<Deployment>("default", "web", "/status/availableReplicas", 1).await?;
    let address = cluster.ring().await?.members[0].address.to_string();
    let grpcurl = async |flags: &[&str], words: &[&str]| {
        output(Command::new("grpcurl").args(flags).arg(&address).args(words)).await
    };

    assert_eq!(
        grpcurl(&["-plaintext"], &["list"]).await?,
        "grpc.health.v1.Health\nshoal.v1.Admin\nshoal.v1.Diagnostics\n"
    );
    assert!(grpcurl(&["-plaintext"], &["describe", "shoal.v1.Admin"]).await?.contains("in plain words"));
    assert!(grpcurl(&["-plaintext"], &["grpc.health.v1.Health/Check"]).await?.contains("\"SERVING\""));
    let ring: Value = serde_json::from_str(&grpcurl(&["-plaintext"], &["shoal.v1.Admin/GetRing"]).await?)?;
    assert_eq!(ring["ring"]["members"][1]["identity"], "shoal-1");
    let key = json!({"key": {"group": "apps", "kind": "Deployment", "namespace": "default", "name": "web"}});
    let key = key.to_string();
    for (call, expected) in
        [("Explain", "is healthy"), ("DescribeKey", "deployment-controller"), ("Locate", "shoal-")]
    {
        let said = grpcurl(&["-plaintext", "-d", &key], &[&format!("shoal.v1.Admin/{call}")]).await?;
        assert!(said.contains(expected), "{said}");
    }

    cluster
        .kubectl(&[
            "create",
            "clusterrolebinding",
            "a",
            "--clusterrole=cluster-admin",
            "--serviceaccount=default:default",
        ])
        .await?;
    let token =
        format!("authorization: Bearer {}", cluster.kubectl(&["create", "token", "default"]).await?.trim());
    for (flags, expected) in [
        (&["-plaintext"][..], "needs TLS"),
        (&["-insecure"], "Unauthenticated"),
        (&["-insecure", "-H", &token], "deployment-controller"),
    ] {
        let said =
            format!("{:?}", grpcurl(&[flags, &["-d", &key]].concat(), &["shoal.v1.Admin/Reconcile"]).await);
        assert!(said.contains(expected), "{said}");
    }

    std::os::unix::fs::symlink(SHOAL, cluster.dir().join("kubectl-shoal"))?;
    let mut kubectl = Command::new("kubectl");
    kubectl.env("PATH", format!("{}:{}", cluster.dir().display(), std::env::var("PATH")?));
    kubectl.env("KUBECONFIG", cluster.admin().kubeconfig());
    let said =
        output(kubectl.args("shoal explain deploy/web -n default --context sandbox".split(' '))).await?;
    assert!(said.starts_with("Deployment default/web is healthy."), "{said}");
    Ok(())
}
