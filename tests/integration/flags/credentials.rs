//! Credentials change under a running replica, and its Leases and its controllers both follow.

use std::fs;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};
use shoal_sandbox::AuditEvent;

/// Waits until the member's Lease is renewed by `user`, and a controller writes as that user.
async fn acts_as(cluster: &Cluster, user: &str) -> Result<()> {
    let since = Timestamp::now();
    let did = |what: fn(&AuditEvent) -> bool| {
        let last = cluster.audit()?.into_iter().rfind(|it| it.received > since && it.succeeded() && what(it));
        let last = last.map(|it| it.user).unwrap_or_default();
        ensure!(last.rsplit(':').next() == Some(user), "the last was by {last:?}");
        Ok(())
    };
    until(&format!("a renewal by {user}"), async || did(|it| it.object.name.starts_with("shoal-member")))
        .await?;
    until(&format!("a write by {user}"), async || {
        let _may_be_gone = cluster.delete::<ServiceAccount>("default", "default").await;
        did(|it| it.object.resource == "serviceaccounts" && it.verb == "create")
    })
    .await
}

#[tokio::test]
async fn rotated_certificates_and_tokens_are_picked_up() -> Result<()> {
    let cluster = &Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    let write = |name: &str, text: &[u8]| fs::write(cluster.dir().join(name), text);
    let issued = |name: &str| -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(cluster.user(name, Some("system:masters"))?.kubeconfig())?)?)
    };
    let pem = |kubeconfig: &Value, part: &str| -> Result<Vec<u8>> {
        let data = kubeconfig["users"][0]["user"][format!("client-{part}-data")].as_str();
        Ok(STANDARD.decode(data.context("no such part")?)?)
    };
    let mut kubeconfig = issued("embedded")?;
    kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"] = "".into();
    kubeconfig["clusters"][0]["cluster"]["certificate-authority"] = "trusted.crt".into();
    let trust = |authority: &str| fs::copy(cluster.dir().join(authority), cluster.dir().join("trusted.crt"));
    trust("ca.crt")?;
    let use_user = |user: Value| {
        let mut changed = kubeconfig.clone();
        changed["users"][0]["user"] = user;
        write("rotating", format!("{changed:#}").replace('\n', "\r\n").as_bytes())
    };
    let token = async |name: &str| {
        cluster.create::<ServiceAccount>("kube-public", &json!({"metadata": {"name": name}})).await?;
        anyhow::Ok(cluster.kubectl(&["-n", "kube-public", "create", "token", name]).await?)
    };
    let group = "--group=system:serviceaccounts:kube-public";
    cluster
        .kubectl(&["create", "clusterrolebinding", "rotating", "--clusterrole=cluster-admin", group])
        .await?;

    use_user(kubeconfig["users"][0]["user"].clone())?;
    let flag = format!("--kubeconfig={}", cluster.dir().join("rotating").display());
    cluster
        .start_ring(1, &[&flag, "--controllers=serviceaccount", "--use-service-account-credentials=false"])
        .await?;
    let replica = cluster.replicas().remove(0);
    let logs =
        async |text: &str| until(text, async || replica.log().find(text).context("not in the log")).await;
    acts_as(cluster, "embedded").await?;

    trust("front-proxy-ca.crt")?;
    logs("UnknownIssuer").await?;
    trust("ca.crt")?;

    // As `kubeadm certs renew` does.
    use_user(issued("renewed")?["users"][0]["user"].clone())?;
    acts_as(cluster, "renewed").await?;

    let (first, second) = (issued("filed")?, issued("refiled")?);
    write("client.crt", &pem(&first, "certificate")?)?;
    write("client.key", &pem(&first, "key")?)?;
    use_user(json!({"client-certificate": "client.crt", "client-key": "./client.key"}))?;
    acts_as(cluster, "filed").await?;
    write("client.crt", &pem(&second, "certificate")?)?;
    logs("keeping the old ones").await?;
    acts_as(cluster, "filed").await?;
    write("client.key", &pem(&second, "key")?)?;
    acts_as(cluster, "refiled").await?;

    let tokens = [token("mounted").await?, token("remounted").await?, token("plugged").await?];
    write("token", format!("{}\n", tokens[0]).as_bytes())?;
    use_user(json!({"tokenFile": "token"}))?;
    acts_as(cluster, "mounted").await?;
    write("token", tokens[1].as_bytes())?;
    acts_as(cluster, "remounted").await?;

    // What a plugin prints is short-lived, so it is asked again.
    let answer = |mut status: Value| {
        status["expirationTimestamp"] = Timestamp::now().to_string().into();
        write("answer", json!({"kind": "ExecCredential", "status": status}).to_string().as_bytes())
    };
    answer(json!({"token": tokens[2].trim()}))?;
    use_user(json!({"exec": {"command": "cat", "args": [cluster.dir().join("answer")]}}))?;
    acts_as(cluster, "plugged").await?;
    let [certificate, key] =
        ["certificate", "key"].map(|part| anyhow::Ok(String::from_utf8(pem(&first, part)?)?));
    answer(json!({"clientCertificateData": certificate?, "clientKeyData": key?}))?;
    acts_as(cluster, "filed").await?;

    // One that names no end is asked again once the API server turns its token down.
    let lasting =
        |token: &str| write("answer", json!({"status": {"token": token.trim()}}).to_string().as_bytes());
    lasting(&tokens[0])?;
    acts_as(cluster, "mounted").await?;
    lasting(&tokens[1])?;
    cluster.delete::<ServiceAccount>("kube-public", "mounted").await?;
    acts_as(cluster, "remounted").await?;

    let log = replica.log();
    assert!(replica.exit_status()?.is_none() && tokens.iter().all(|token| !log.contains(token.trim())));
    Ok(())
}
