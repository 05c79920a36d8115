//! KCM sweeps tokens when it starts and then not for a day, so each manager meets tokens that are there already.

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret, ServiceAccount};
use rcgen::KeyPair;
use serde_json::{Value, json};
use shoal_harness::{Cluster, name, until};
use shoal_sandbox::Signal;

use super::credentials::{INVALID_SINCE, request, token, wait_for_text};

const LAST_USED: &str = "kubernetes.io/legacy-token-last-used";
const FLAGS: [&str; 3] = [
    "--controllers=serviceaccount,csrcleaner,legacy-service-account-token-cleaner",
    "--legacy-service-account-token-clean-up-period=1s",
    "--leader-elect=false",
];

#[tokio::test]
async fn the_cleaners_leave_what_kcms_leave() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    track_tokens_since(&cluster, "2020-01-01").await?;

    create_old_tokens(&cluster, "kcm").await?;
    let kcm = cluster.start_kcm(&FLAGS).await?;
    wait_for_cleanup(&cluster, "kcm").await?;
    kcm.stop(Signal::Kill).await?;

    create_old_tokens(&cluster, "shoal").await?;
    cluster.start_ring(1, &FLAGS).await?;
    wait_for_cleanup(&cluster, "shoal").await?;
    requests(&cluster).await
}

pub async fn track_tokens_since(cluster: &Cluster, day: &str) -> Result<()> {
    let tracking = "kube-apiserver-legacy-service-account-token-tracking";
    wait_for_text::<ConfigMap>(cluster, "kube-system", tracking, "/data/since").await?;
    cluster.patch::<ConfigMap>("kube-system", tracking, &json!({"data": {"since": day}})).await.map(drop)
}

async fn create_old_tokens(cluster: &Cluster, ns: &str) -> Result<()> {
    cluster.create::<Namespace>("", &json!({"metadata": {"name": ns}})).await?;
    let (today, old) = (Timestamp::now().strftime("%F").to_string(), "2020-01-01");
    let tokens = [
        ("idle", json!({})),
        ("in-use", json!({LAST_USED: today})),
        ("just-invalid", json!({INVALID_SINCE: today})),
        ("long-invalid", json!({INVALID_SINCE: old})),
        ("misdated", json!({INVALID_SINCE: "never"})),
        ("mounted", json!({INVALID_SINCE: old})),
        ("once-used", json!({LAST_USED: old})),
        ("unlisted", json!({})),
    ];
    let listed = Value::from_iter(tokens[..7].iter().map(|(name, _)| json!({"name": name})));
    cluster.create::<ServiceAccount>(ns, &json!({"metadata": {"name": "old"}, "secrets": listed})).await?;
    let volumes = json!([{"name": "a", "secret": {"secretName": "mounted"}}]);
    let spec =
        json!({"serviceAccountName": "old", "containers": [{"name": "a", "image": "a"}], "volumes": volumes});
    cluster.create::<Pod>(ns, &json!({"metadata": {"name": "user"}, "spec": spec})).await?;
    for (name, labels) in tokens {
        let mut secret = token(name, "old");
        secret["metadata"]["labels"] = labels;
        cluster.create::<Secret>(ns, &secret).await?;
    }
    // KCM passes over a token that is younger than the period.
    let ripe = Timestamp::now() + SignedDuration::from_secs(1);
    until("the tokens to age", async || {
        ensure!(Timestamp::now() > ripe);
        Ok(())
    })
    .await
}

async fn wait_for_cleanup(cluster: &Cluster, ns: &str) -> Result<()> {
    until(&format!("the sweep of {ns}"), async || {
        let secrets = cluster.list::<Secret>(ns, "").await?;
        let states = secrets.iter().map(|secret| match secret["metadata"]["labels"][INVALID_SINCE].as_str() {
            None => name(secret).to_owned(),
            Some("2020-01-01" | "never") => format!("{}:untouched", name(secret)),
            Some(_) => format!("{}:invalid", name(secret)),
        });
        let found = Vec::from_iter(states).join(" ");
        let expected = "idle:invalid in-use just-invalid:invalid misdated:invalid mounted:untouched once-used:invalid unlisted";
        ensure!(found == expected, "{found}");
        Ok(())
    })
    .await
}

/// KCM is no oracle for these: its first sweep of requests meets an empty cache, and the next is an hour later.
/// It also keeps an approved request for good, if no certificate comes.
async fn requests(cluster: &Cluster) -> Result<()> {
    let cases = [
        ("Approved", 61),
        ("Approved", 3 * 1440),
        ("Denied", 50),
        ("Pending", 1430),
        ("Denied", 61),
        ("Failed", 61),
        ("Pending", 1441),
    ];
    for (kind, minutes) in cases {
        store_request(cluster, &format!("{kind}-{minutes}").to_lowercase(), kind, minutes).await?;
    }
    until("the old requests to go", async || {
        let requests = cluster.list::<Csr>("", "").await?;
        let left = Vec::from_iter(requests.iter().map(name));
        ensure!(left == ["approved-61", "denied-50", "pending-1430"], "{left:?}");
        Ok(())
    })
    .await
}

/// A certificate request that has been in this state for so many minutes.
pub async fn store_request(cluster: &Cluster, name: &str, state: &str, minutes: i64) -> Result<()> {
    let then = (Timestamp::now() - SignedDuration::from_mins(minutes)).strftime("%FT%TZ").to_string();
    let mut csr = request(name, "a.example/b", ["a", "b"], &KeyPair::generate()?)?;
    (csr["apiVersion"], csr["kind"]) = ("certificates.k8s.io/v1".into(), "CertificateSigningRequest".into());
    csr["metadata"] = json!({"name": name, "uid": name, "creationTimestamp": then});
    if state != "Pending" {
        csr["status"] = json!({"conditions": [{"type": state, "status": "True", "lastUpdateTime": then}]});
    }
    cluster.store_in_etcd(&format!("certificatesigningrequests/{name}"), &csr).await
}
