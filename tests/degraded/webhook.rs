//! A slow pod webhook in one namespace does not hold up the others.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::serve::Listener;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::{Cluster, pod_template, replica_set, until};
use shoal_sandbox::TlsListener;
use tokio::time::sleep;

use crate::setup::report;

const DELAY: Duration = Duration::from_secs(3);
const SLOW: &str = "slow";
const OTHER: &str = "other";

#[derive(Debug)]
struct Times {
    /// Until the slow namespace had all its pods.
    slow: Duration,
    /// The longest that a new ReplicaSet of another namespace waited for its pod meanwhile.
    other: Duration,
}

#[tokio::test]
async fn a_slow_webhook_delays_only_its_own_namespace() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    // With one replica, all keys compete for the same workers and the same window.
    cluster.start_ring(1, &[]).await?;
    let [large, many] = measure(&cluster, "shoal").await?;
    // KCM's slow start takes seven rounds for 100 pods.
    ensure!(large.slow <= 7 * DELAY, "{large:?}");
    ensure!(large.other.max(many.other) <= Duration::from_secs(1), "{large:?} {many:?}");
    Ok(())
}

#[tokio::test]
#[ignore = "it measures stock KCM"]
async fn kcm_with_a_slow_webhook() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let _kcm = cluster.start_kcm(&[]).await?;
    measure(&cluster, "KCM").await.map(drop)
}

/// The times with one ReplicaSet of 100 pods, and then with 40 of one pod.
async fn measure(cluster: &Cluster, manager: &str) -> Result<[Times; 2]> {
    cluster.namespace(SLOW).await?;
    cluster.namespace(OTHER).await?;
    // The controller has seen a fast API server before the webhook comes.
    first_pod(cluster, "early").await?;
    install_webhook(cluster).await?;
    let large = fill(cluster, "large", 1, 100).await?;
    report("a slow webhook, one ReplicaSet of 100", manager, format!("{large:.2?}"));
    let many = fill(cluster, "many", 40, 1).await?;
    report("a slow webhook, 40 ReplicaSets of 1", manager, format!("{many:.2?}"));
    Ok([large, many])
}

async fn fill(cluster: &Cluster, name: &str, sets: u32, replicas: u32) -> Result<Times> {
    let (began, is_filled) = (Instant::now(), Cell::new(false));
    for index in 0..sets {
        let mut set = replica_set(&format!("{name}-{index}"), replicas);
        set["spec"]["template"]["metadata"]["labels"]["round"] = name.into();
        cluster.create::<ReplicaSet>(SLOW, &set).await?;
    }
    let filled = until("the slow namespace to have its pods", async || {
        let count = cluster.list::<Pod>(SLOW, &format!("round={name}")).await?.len();
        ensure!(count >= (sets * replicas) as usize, "{count} pods");
        is_filled.set(true);
        Ok(began.elapsed())
    });
    // The last probe runs to its end, since it may have been waiting all along.
    let probe = async {
        let mut longest = Duration::ZERO;
        for index in (0..).take_while(|_| !is_filled.get()) {
            longest = longest.max(first_pod(cluster, &format!("{name}-{index}")).await?);
            sleep(Duration::from_millis(500)).await;
        }
        Ok(longest)
    };
    let (slow, other) = tokio::try_join!(filled, probe)?;
    Ok(Times { slow, other })
}

/// How long a new ReplicaSet in the other namespace waits for its pod.
async fn first_pod(cluster: &Cluster, name: &str) -> Result<Duration> {
    cluster.create::<ReplicaSet>(OTHER, &replica_set(name, 1)).await?;
    let began = Instant::now();
    until("a pod in the other namespace", async || {
        ensure!(!cluster.list::<Pod>(OTHER, &format!("app={name}")).await?.is_empty(), "none");
        Ok(began.elapsed())
    })
    .await
}

/// Serves until the test's runtime ends. Returns once the API server calls it.
async fn install_webhook(cluster: &Cluster) -> Result<()> {
    let listener = TlsListener::bind().await?;
    let bundle = STANDARD.encode(listener.certificate());
    let url = format!("https://{}/", listener.local_addr()?);
    let router = Router::new().fallback(async |Json(mut review): Json<Value>| {
        sleep(DELAY).await;
        review["response"] = json!({"uid": review["request"].take()["uid"], "allowed": true});
        Json(review)
    });
    tokio::spawn(axum::serve(listener, router).into_future());

    let webhook = json!({
        "name": "slow.shoal.example", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": url, "caBundle": bundle},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": SLOW}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
    });
    let configuration = json!({"metadata": {"name": SLOW}, "webhooks": [webhook]});
    cluster.create::<ValidatingWebhookConfiguration>("", &configuration).await?;
    let mut pod = pod_template("probe");
    pod["metadata"]["name"] = "probe".into();
    until("the webhook to be called", async || {
        let (began, path) = (Instant::now(), format!("/api/v1/namespaces/{SLOW}/pods?dryRun=All"));
        cluster.request(http::Method::POST, &path, Some(&pod)).await?;
        ensure!(began.elapsed() >= DELAY, "a fast answer");
        Ok(())
    })
    .await
}
