use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use k8s_openapi::api::rbac::v1::ClusterRole;
use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::{Value, json};

use crate::differential::{PairConfig, Scenario, Side};
use crate::identity::credentials::{KUBELET, request, token, wait_for_text};

macro_rules! key_flag {
    ($flag:literal, $file:literal) => {
        concat!($flag, "=", env!("CARGO_MANIFEST_DIR"), "/tests/integration/identity/keys/", $file)
    };
}

/// Each signer has a CA of its own, in place of the shared one.
const FLAGS: &[&str] = &[
    "--controllers=*,bootstrapsigner,tokencleaner",
    "--cluster-signing-cert-file=",
    "--cluster-signing-key-file=",
    "--cluster-signing-kubelet-client-cert-file={dir}/ca.crt",
    "--cluster-signing-kubelet-client-key-file={dir}/ca.key",
    "--cluster-signing-kube-apiserver-client-cert-file={dir}/ca.crt",
    "--cluster-signing-kube-apiserver-client-key-file={dir}/ca.key",
    key_flag!("--cluster-signing-kubelet-serving-cert-file", "rsa.crt"),
    key_flag!("--cluster-signing-kubelet-serving-key-file", "rsa.key"),
    key_flag!("--cluster-signing-legacy-unknown-cert-file", "p384.crt"),
    key_flag!("--cluster-signing-legacy-unknown-key-file", "p384.key"),
];

pub fn scenarios() -> Vec<Scenario> {
    let config = PairConfig { flags: FLAGS, ..PairConfig::new("identity") };
    let all = [
        Scenario::new("identity-tokens", tokens),
        Scenario::new("identity-certificates", certificates),
        Scenario::new("identity-signers", signers),
        Scenario::new("identity-bootstrap", bootstrap),
        Scenario::new("identity-aggregation", aggregation),
    ];
    all.map(|scenario| scenario.on(config.clone())).into()
}

async fn tokens(side: &Side<'_>) -> Result<()> {
    let account = json!({"metadata": {"name": "robot"}, "secrets": [{"name": "listed"}, {"name": "other"}]});
    side.create::<ServiceAccount>(side.ns, &account).await?;
    for (name, account) in [("listed", "robot"), ("kept", "robot"), ("stray", "nobody")] {
        side.create::<Secret>(side.ns, &token(name, account)).await?;
    }
    wait_for_text::<Secret>(side, side.ns, "listed", "/data/token").await?;
    side.wait_gone::<Secret>(side.ns, "stray").await?;
    side.delete::<Secret>(side.ns, "listed").await?;
    side.wait_for::<ServiceAccount>(side.ns, "robot", "/secrets", json!([{"name": "other"}])).await?;
    wait_for_text::<Secret>(side, side.ns, "kept", "/data/token").await.map(drop)
}

/// Each side has its own keys, so the outcomes are compared and not the objects.
async fn certificates(side: &Side<'_>) -> Result<()> {
    let node = ["system:nodes", "system:node:a"];
    let cases = [
        ("node", KUBELET, node, "/status/certificate"),
        ("client", "kubernetes.io/kube-apiserver-client", ["shop", "clerk"], "/status/certificate"),
        ("no-node", KUBELET, ["system:nodes", "clerk"], "/status/conditions/1/type"),
        ("no-address", "kubernetes.io/kubelet-serving", node, "/status/conditions/1/type"),
    ];
    for (name, signer, subject, outcome) in cases {
        side.create::<Csr>("", &request(name, signer, subject, &KeyPair::generate()?)?).await?;
        if name != "node" {
            side.kubectl(&["certificate", "approve", name]).await?;
        }
        wait_for_text::<Csr>(side, "", name, outcome).await?;
        let status = &side.get::<Csr>("", name).await?["status"];
        let conditions = status["conditions"].as_array().context("no conditions")?.iter();
        side.note(
            name,
            Value::from_iter(conditions.map(|it| json!([it["type"], it["reason"], it["message"]]))),
        );
    }
    Ok(())
}

/// Compares all that a certificate says, but for its key, its serial number and its start.
async fn signers(side: &Side<'_>) -> Result<()> {
    let hosts = ["a.example", "192.0.2.1", "2001:db8::1"];
    let cases: [(_, &[&str], &[&str], _); _] = [
        ("kubelet-serving", &hosts, &["digital signature", "server auth"], None),
        (
            "legacy-unknown",
            &hosts,
            &["signing", "key agreement", "server auth", "code signing", "any"],
            Some(3600),
        ),
        ("kube-apiserver-client", &hosts, &["key encipherment", "client auth"], Some(86_400)),
        ("kube-apiserver-client-kubelet", &[], &["digital signature", "client auth"], Some(600)),
    ];
    for (name, hosts, usages, seconds) in cases {
        let mut params = CertificateParams::new(Vec::from_iter(hosts.iter().map(ToString::to_string)))?;
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        params.distinguished_name.push(DnType::CommonName, "system:node:a");
        let request = BASE64_STANDARD.encode(params.serialize_request(&KeyPair::generate()?)?.pem()?);
        let signer = format!("kubernetes.io/{name}");
        let spec =
            json!({"signerName": signer, "request": request, "usages": usages, "expirationSeconds": seconds});
        let metadata = json!({"name": name, "uid": name, "creationTimestamp": jiff::Timestamp::now()});
        let csr = json!({"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": metadata, "spec": spec});
        match name {
            // Only an API that is no longer served took such requests.
            "legacy-unknown" => {
                side.store_in_etcd(&format!("certificatesigningrequests/{name}"), &csr).await?
            }
            _ => drop(side.create::<Csr>("", &csr).await?),
        }
        side.kubectl(&["certificate", "approve", name]).await?;
        let pem =
            BASE64_STANDARD.decode(wait_for_text::<Csr>(side, "", name, "/status/certificate").await?)?;
        let (_, block) = x509_parser::pem::parse_x509_pem(&pem)?;
        let issued = block.parse_x509()?;
        let extensions =
            issued.extensions().iter().map(|extension| match extension.oid.to_id_string().as_str() {
                // The ID of the CA's key, which each sandbox draws anew.
                "2.5.29.35" => "authority".into(),
                oid => format!("{oid} {} {:02x?}", extension.critical, extension.value),
            });
        let (issuer, validity) = (issued.issuer().to_string(), issued.validity());
        let own = [("kubelet-serving", "CN=shoal-test-rsa"), ("legacy-unknown", "CN=shoal-test-p384")];
        ensure!(own.iter().all(|it| (it.0 == name) == (it.1 == issuer)), "{name} is issued by {issuer}");
        side.note(name, json!({
            "issuer": issuer, "subject": issued.subject().to_string(), "extensions": Value::from_iter(extensions),
            "algorithm": issued.signature_algorithm.algorithm.to_id_string(),
            "seconds": validity.not_after.timestamp() - validity.not_before.timestamp(),
        }));
    }
    Ok(())
}

async fn bootstrap(side: &Side<'_>) -> Result<()> {
    side.include::<ConfigMap>("kube-public", "cluster-info");
    side.include::<Secret>("kube-system", "bootstrap-token-*");
    for (id, expiration) in [("abcdef", "2999-01-01T00:00:00Z"), ("lapsed", "2020-01-01T00:00:00Z")] {
        let fields = [
            ("token-id", id),
            ("token-secret", "0123456789abcdef"),
            ("usage-bootstrap-signing", "true"),
            ("expiration", expiration),
        ];
        let data: Value =
            fields.into_iter().map(|(field, value)| (field, BASE64_STANDARD.encode(value))).collect();
        let secret = json!({"metadata": {"name": format!("bootstrap-token-{id}")}, "type": "bootstrap.kubernetes.io/token", "data": data});
        side.create::<Secret>("kube-system", &secret).await?;
    }
    let map = json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": "kind: Config", "jws-kubeconfig-stale0": "x"}});
    side.create::<ConfigMap>("kube-public", &map).await?;
    wait_for_text::<ConfigMap>(side, "kube-public", "cluster-info", "/data/jws-kubeconfig-abcdef").await?;
    side.wait_gone::<Secret>("kube-system", "bootstrap-token-lapsed").await
}

async fn aggregation(side: &Side<'_>) -> Result<()> {
    side.include::<ClusterRole>("", "gathered*");
    side.include::<ClusterRole>("", "view");
    let rule = json!({"clusterRoleSelectors": [{"matchLabels": {"gathered": "yes"}}]});
    side.create::<ClusterRole>("", &json!({"metadata": {"name": "gathered"}, "aggregationRule": rule}))
        .await?;
    let rules = json!([{"verbs": ["get"], "nonResourceURLs": ["/a"]}, {"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]}]);
    let part = json!({"metadata": {"name": "gathered-part", "labels": {"gathered": "yes"}}, "rules": rules});
    side.create::<ClusterRole>("", &part).await?;
    let whole = side.wait_for::<ClusterRole>("", "gathered", "/rules", rules).await?;
    let managers = whole["metadata"]["managedFields"].as_array().context("no managers")?.iter();
    side.note(
        "appliers",
        Value::from_iter(
            managers.filter(|it| it["operation"] == "Apply").map(|it| json!([it["manager"], it["fieldsV1"]])),
        ),
    );
    side.delete::<ClusterRole>("", "gathered-part").await?;
    side.wait_for::<ClusterRole>("", "gathered", "/rules", Value::Null).await.map(drop)
}
