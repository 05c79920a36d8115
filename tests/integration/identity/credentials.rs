//! The API server is the judge of the tokens and certificates that shoal issues.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::authentication::v1::{SelfSubjectReview, TokenReview};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, ServiceAccount};
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::Api;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};
use shoal_harness::{Cluster, shoal, until};

use super::admission_policy::a_parameter_kind_in_lower_case_is_checked;

pub const KUBELET: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const INVALID_SINCE: &str = "kubernetes.io/legacy-token-invalid-since";

pub fn token(name: &str, account: &str) -> Value {
    let meta = json!({"name": name, "annotations": {"kubernetes.io/service-account.name": account}});
    json!({"metadata": meta, "type": "kubernetes.io/service-account-token"})
}

/// A request for a client certificate. It also asks for a UID, which it must not get.
pub fn request(name: &str, signer: &str, [group, user]: [&str; 2], key: &KeyPair) -> Result<Value> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, group);
    params.distinguished_name.push(DnType::CommonName, user);
    params.distinguished_name.push(DnType::CustomDnType(vec![1, 3, 6, 1, 4, 1, 57683, 2]), "chosen-uid");
    let request = BASE64_STANDARD.encode(params.serialize_request(key)?.pem()?);
    let spec =
        json!({"signerName": signer, "request": request, "usages": ["digital signature", "client auth"]});
    Ok(json!({"metadata": {"name": name}, "spec": spec}))
}

/// Waits for text at a JSON pointer.
pub async fn wait_for_text<K: shoal_harness::Kind>(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
    pointer: &str,
) -> Result<String> {
    until(&format!("{pointer} of {name}"), async || {
        let object = cluster.get::<K>(namespace, name).await?;
        Ok(object.pointer(pointer).and_then(Value::as_str).context("it is absent")?.to_owned())
    })
    .await
}

async fn start(cluster: &Cluster, replicas: usize, [token_key, ca, ca_key]: [PathBuf; 3]) -> Result<()> {
    let flags = [
        format!("--service-account-private-key-file={}", token_key.display()),
        format!("--cluster-signing-cert-file={}", ca.display()),
        format!("--cluster-signing-key-file={}", ca_key.display()),
        "--legacy-service-account-token-clean-up-period=1s".into(),
    ];
    cluster.start_ring(replicas, &flags.each_ref().map(String::as_str)).await
}

#[tokio::test]
async fn the_api_server_accepts_what_is_issued() -> Result<()> {
    const KINDS: [&str; 7] = ["rsa", "p384", "p521", "rsa1537", "p256-bare", "p224", "ed25519"];
    // The last two kinds may be a CA's, but sign no tokens.
    let token_kinds = &KINDS[..5];
    let keys = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/integration/identity/keys");
    let file = |kind: &str, extension| keys.join(kind).with_extension(extension);
    let trusted =
        token_kinds.iter().map(|kind| format!("--service-account-key-file={}", file(kind, "crt").display()));
    let cluster = Cluster::bare(trusted.fold(Cluster::sandbox(), |it, flag| it.api_server_arg(flag))).await?;
    start(&cluster, 3, [cluster.service_account_key_file(), cluster.ca_file(), cluster.ca_key_file()])
        .await?;
    tokio::try_join!(
        tokens(&cluster, "tokens"),
        certificates(&cluster),
        legacy_tokens(&cluster),
        a_parameter_kind_in_lower_case_is_checked(&cluster)
    )?;

    // The API server reloads its client CAs.
    let mut bundle = std::fs::OpenOptions::new().append(true).open(cluster.ca_file())?;
    for kind in KINDS {
        bundle.write_all(&std::fs::read(file(kind, "crt"))?)?;
    }
    for kind in KINDS {
        cluster.stop_ring().await?;
        let token_key = file(if token_kinds.contains(&kind) { kind } else { "rsa" }, "key");
        start(&cluster, 1, [token_key, file(kind, "crt"), file(kind, "key")]).await?;
        tokio::try_join!(tokens(&cluster, kind), renewal(&cluster, kind))?;
    }
    Ok(())
}

async fn tokens(cluster: &Cluster, namespace: &str) -> Result<()> {
    cluster.namespace(namespace).await?;
    cluster.create::<Secret>(namespace, &token("t", "default")).await?;
    let token =
        BASE64_STANDARD.decode(wait_for_text::<Secret>(cluster, namespace, "t", "/data/token").await?)?;
    let question = json!({"spec": {"token": String::from_utf8(token)?}});
    until("the token to be accepted", async || {
        let status = &cluster.create::<TokenReview>("", &question).await?["status"];
        ensure!(
            status["user"]["username"] == format!("system:serviceaccount:{namespace}:default"),
            "{status}"
        );
        Ok(())
    })
    .await?;
    cluster.delete::<ServiceAccount>(namespace, "default").await?;
    cluster.wait_gone::<Secret>(namespace, "t").await
}

async fn certificates(cluster: &Cluster) -> Result<()> {
    let role = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
    let binding = json!({
        "metadata": {"name": "renewal"},
        "roleRef": {"kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "Group", "name": "system:nodes"}],
    });
    cluster.create::<ClusterRoleBinding>("", &binding).await?;
    let (node, key) = (cluster.user("system:node:a", Some("system:nodes"))?, KeyPair::generate()?);
    let requests = [
        ("other-node", KUBELET, ["system:nodes", "system:node:b"]),
        ("masters", KUBELET, ["system:masters", "system:node:a"]),
        ("other-signer", "kubernetes.io/kube-apiserver-client", ["system:nodes", "system:node:a"]),
    ];
    for (name, signer, subject) in requests {
        let csr = serde_json::from_value(request(name, signer, subject, &key)?)?;
        Api::<Csr>::all(node.client()?).create(&Default::default(), &csr).await?;
    }
    renewal(cluster, "renewal").await?;

    // Even an administrator's approval does not get this one signed.
    cluster.kubectl(&["certificate", "approve", "masters"]).await?;
    let failed = cluster.wait_for::<Csr>("", "masters", "/status/conditions/1/type", "Failed").await?;
    ensure!(failed["status"]["certificate"].is_null(), "{failed}");
    until("the refusal to be logged", async || {
        ensure!(cluster.replicas().iter().any(|it| it.log().contains("not approving")), "it is not");
        Ok(())
    })
    .await?;
    for name in ["other-node", "other-signer"] {
        let status = &cluster.get::<Csr>("", name).await?["status"];
        ensure!(*status == json!({}), "{name}: {status}");
    }
    let old = json!({"type": "Denied", "status": "True", "lastUpdateTime": "2020-01-01T00:00:00Z"});
    cluster.patch::<Csr>("", "other-signer/approval", &json!({"status": {"conditions": [old]}})).await?;
    cluster.wait_gone::<Csr>("", "other-signer").await
}

/// A node gets a new certificate, and signs in with it.
async fn renewal(cluster: &Cluster, name: &str) -> Result<()> {
    let (node, key) = (cluster.user("system:node:a", Some("system:nodes"))?, KeyPair::generate()?);
    let csr = serde_json::from_value(request(name, KUBELET, ["system:nodes", "system:node:a"], &key)?)?;
    Api::<Csr>::all(node.client()?).create(&Default::default(), &csr).await?;
    let mut config = node.config();
    config.auth_info.client_certificate_data =
        Some(wait_for_text::<Csr>(cluster, "", name, "/status/certificate").await?);
    config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(key.serialize_pem()).into());
    until("the certificate to be accepted", async || {
        let reviews = Api::<SelfSubjectReview>::all(config.clone().try_into()?);
        let user =
            &json!(reviews.create(&Default::default(), &Default::default()).await?)["status"]["userInfo"];
        ensure!(user["username"] == "system:node:a" && user["uid"].is_null(), "{user}");
        ensure!(user["groups"] == json!(["system:nodes", "system:authenticated"]), "{user}");
        Ok(())
    })
    .await
}

async fn legacy_tokens(cluster: &Cluster) -> Result<()> {
    let tracking = "kube-apiserver-legacy-service-account-token-tracking";
    wait_for_text::<ConfigMap>(cluster, "kube-system", tracking, "/data/since").await?;
    cluster.patch::<ConfigMap>("kube-system", tracking, &json!({"data": {"since": "2020-01-01"}})).await?;
    cluster.namespace("legacy").await?;
    let account = json!({"metadata": {"name": "old"}, "secrets": [{"name": "mounted"}, {"name": "idle"}]});
    cluster.create::<ServiceAccount>("legacy", &account).await?;
    let spec =
        json!({"containers": [{"name": "a", "image": "a", "envFrom": [{"secretRef": {"name": "mounted"}}]}]});
    cluster.create::<Pod>("legacy", &json!({"metadata": {"name": "user"}, "spec": spec})).await?;
    for name in ["mounted", "by-hand", "idle"] {
        cluster.create::<Secret>("legacy", &token(name, "old")).await?;
    }
    let label = format!("/metadata/labels/{}", INVALID_SINCE.replace('/', "~1"));
    wait_for_text::<Secret>(cluster, "legacy", "idle", &label).await?;
    cluster
        .patch::<Secret>("legacy", "idle", &json!({"metadata": {"labels": {INVALID_SINCE: "2020-01-01"}}}))
        .await?;
    cluster.wait_gone::<Secret>("legacy", "idle").await?;
    cluster.wait_for::<ServiceAccount>("legacy", "old", "/secrets", json!([{"name": "mounted"}])).await?;
    for name in ["mounted", "by-hand"] {
        ensure!(
            cluster.get::<Secret>("legacy", name).await?.pointer(&label).is_none(),
            "{name} was invalidated"
        );
    }
    Ok(())
}

#[test]
fn bad_keys_are_one_clear_error() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let ed25519 = KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
    std::fs::write(dir.path().join("ed25519.key"), ed25519.serialize_pem())?;
    let ca = CertificateParams::default().self_signed(&KeyPair::generate()?)?;
    std::fs::write(dir.path().join("ca.crt"), ca.pem())?;
    let cases = [
        ("--service-account-private-key-file=missing", "No such file"),
        ("--service-account-private-key-file=ca.crt", "no unencrypted PEM private key"),
        ("--cluster-signing-cert-file=ca.crt", "pass both or neither"),
        ("--service-account-private-key-file=ed25519.key", "takes no token of such a key"),
        (
            "--cluster-signing-cert-file=ca.crt --cluster-signing-key-file=ca.crt",
            "no unencrypted PEM private key",
        ),
        (
            "--cluster-signing-cert-file=ed25519.key --cluster-signing-key-file=ed25519.key",
            "no well-formed PEM certificate",
        ),
    ];
    for (flags, cause) in cases {
        let output = shoal().current_dir(&dir).arg("run").args(flags.split(' ')).output()?;
        let error = String::from_utf8(output.stderr)?;
        ensure!(!output.status.success() && error.contains(cause) && error.lines().count() == 1, "{error}");
    }
    Ok(())
}
