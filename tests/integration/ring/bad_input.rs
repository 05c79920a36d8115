//! Each mistake gets one message that names its cause and how to fix it.

use std::fs;
use std::net::TcpListener;

use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};
use shoal_harness::until;
use shoal_sandbox::Signal;

use super::*;

const LOOPBACK: [&str; 5] = ["run", "--grpc-bind", "127.0.0.1:0", "--http-bind", "127.0.0.1:0"];

/// Checks that a command fails with a single error which holds each of `expected`, and returns all it said.
async fn refused(args: &[&str], expected: &[&str]) -> Result<String> {
    let output = run(args).await?;
    let said = String::from_utf8(output.stderr)?;
    let errors: Vec<_> =
        said.lines().filter(|line| line.starts_with("error") || line.contains(" ERROR ")).collect();
    let clear = matches!(errors[..], [error] if expected.iter().all(|part| error.contains(part)));
    ensure!(!output.status.success() && clear, "{args:?} should fail with {expected:?}, and said:\n{said}");
    Ok(said)
}

async fn run_refused(args: &[&str], expected: &[&str]) -> Result<String> {
    refused(&[&LOOPBACK, args].concat(), expected).await
}

#[tokio::test]
async fn bad_flags_and_files() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let file = |name: &str, text: &str| -> Result<String> {
        fs::write(dir.path().join(name), text)?;
        Ok(format!("--kubeconfig={}", dir.path().join(name).display()))
    };
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let address = taken.local_addr()?.to_string();
    let sound = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("https://{address}")}}],
    });
    let sound = file("sound", &sound.to_string())?;

    run_refused(&["--kubeconfig=/nonexistent/file"], &["/nonexistent/file", "--kubeconfig"]).await?;
    run_refused(&[&file("empty", "")?], &["empty", "current-context"]).await?;
    let broken = file("broken", "users:\n- name: a\n  user:\n    token: hunter2\n   oops: [\n")?;
    assert!(!run_refused(&[&broken], &["broken", "malformed at line"]).await?.contains("hunter2"));
    run_refused(&[&sound, "--controllers=*,deploymnet"], &["deploymnet", "deployment-controller"]).await?;
    run_refused(&[&sound, "--identity=two words"], &["two words", "--identity"]).await?;
    run_refused(&[&sound, "--kube-api-qps=5", "--kube-api-burst=0"], &["--kube-api-burst=0"]).await?;
    for flag in ["--grpc-bind", "--http-bind"] {
        run_refused(&[&sound, flag, &address], &[&address, "in use", flag]).await?;
    }
    refused(&["dev", "-f", "/nonexistent/app.yaml"], &["/nonexistent/app.yaml"]).await.map(drop)
}

#[tokio::test]
async fn bad_clusters() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let flag = |user: &shoal_sandbox::User| format!("--kubeconfig={}", user.kubeconfig().display());
    let (admin, manager) = (flag(cluster.admin()), flag(cluster.controller_manager()));
    let nobody = flag(&cluster.user("nobody", None)?);
    let no_ring = ["shards", &admin];
    let [as_nobody, as_manager] = [[nobody.as_str()], [manager.as_str()]];
    let elsewhere = [&admin, "--ring-namespace=absent"];
    tokio::try_join!(
        refused(&no_ring, &["no ring", "shoal run"]),
        run_refused(&as_nobody, &["not allowed to", "list pods", "ClusterRole"]),
        run_refused(&as_manager, &["create pods", "--use-service-account-credentials"]),
        run_refused(&elsewhere, &["absent does not exist"]),
    )?;

    cluster.stop_api_server().await?;
    refused(&["shards", &admin], &["refused", "reachable"]).await?;
    let replica = cluster.start_replica("patient", &[])?;
    until("a word on the outage", async || {
        ensure!(replica.log().contains("cannot reach the API server; retrying"));
        Ok(())
    })
    .await?;
    assert_eq!([replica.http("/healthz").await?.0, replica.http("/readyz").await?.0], [200, 503]);
    cluster.restart_api_server().await?;
    cluster.balanced().await?;
    refused(&["locate", "gadget", "a/b", &admin], &["gadget", "kubectl api-resources"]).await?;
    refused(&["locate", "node", "a/b", &admin], &["has no namespace"]).await?;
    replica.stop(Signal::Term).await?;

    let ring = cluster.get::<Lease>("kube-system", "shoal-ring").await?;
    let record = ring["metadata"]["annotations"]["shoal.dev/record"].as_str().unwrap_or_default();
    let mut record: Value = serde_json::from_str(record)?;
    record["partitions"] = 512.into();
    let patch = json!({"metadata": {"annotations": {"shoal.dev/record": record.to_string()}}});
    cluster.patch::<Lease>("kube-system", "shoal-ring", &patch).await?;
    run_refused(&[&admin], &["512 partitions", "another ring name"]).await.map(drop)
}
