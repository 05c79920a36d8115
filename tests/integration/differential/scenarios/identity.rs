use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy as Policy;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use k8s_openapi::api::rbac::v1::ClusterRole;
use rcgen::KeyPair;
use serde_json::{Value, json};

use crate::differential::{Scenario, Side, Stage};
use crate::identity::credentials::{KUBELET, filled, request, token};

pub fn scenarios() -> Vec<Scenario> {
    let stage = Stage { flags: &["--controllers=*,bootstrapsigner,tokencleaner"], ..Stage::new("identity") };
    let all = [
        Scenario::new("identity-tokens", tokens),
        Scenario::new("identity-certificates", certificates),
        Scenario::new("identity-bootstrap", bootstrap),
        Scenario::new("identity-aggregation", aggregation),
        Scenario::new("identity-admission-policy", admission_policy),
    ];
    all.map(|scenario| scenario.on(stage.clone())).into()
}

async fn tokens(side: &Side<'_>) -> Result<()> {
    let account = json!({"metadata": {"name": "robot"}, "secrets": [{"name": "listed"}, {"name": "other"}]});
    side.create::<ServiceAccount>(side.ns, &account).await?;
    for (name, account) in [("listed", "robot"), ("kept", "robot"), ("stray", "nobody")] {
        side.create::<Secret>(side.ns, &token(name, account)).await?;
    }
    filled::<Secret>(side, side.ns, "listed", "/data/token").await?;
    side.wait_gone::<Secret>(side.ns, "stray").await?;
    side.delete::<Secret>(side.ns, "listed").await?;
    side.wait_for::<ServiceAccount>(side.ns, "robot", "/secrets", json!([{"name": "other"}])).await?;
    filled::<Secret>(side, side.ns, "kept", "/data/token").await.map(drop)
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
        filled::<Csr>(side, "", name, outcome).await?;
        let status = &side.get::<Csr>("", name).await?["status"];
        let conditions = status["conditions"].as_array().context("no conditions")?.iter();
        side.note(
            name,
            Value::from_iter(conditions.map(|it| json!([it["type"], it["reason"], it["message"]]))),
        );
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
    filled::<ConfigMap>(side, "kube-public", "cluster-info", "/data/jws-kubeconfig-abcdef").await?;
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

async fn admission_policy(side: &Side<'_>) -> Result<()> {
    side.include::<Policy>("", "observed");
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]});
    let spec =
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "true"}]});
    side.create::<Policy>("", &json!({"metadata": {"name": "observed"}, "spec": spec})).await?;
    side.wait_for::<Policy>("", "observed", "/status/observedGeneration", 1).await?;
    side.patch::<Policy>("", "observed", &json!({"spec": {"failurePolicy": "Ignore"}})).await?;
    side.wait_for::<Policy>("", "observed", "/status/observedGeneration", 2).await.map(drop)
}
