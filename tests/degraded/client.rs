//! How a replica's client deals with a failed page, a warning, and an old kind of certificate.

use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use rcgen::{KeyPair, SigningKey};
use serde_json::{Value, json};
use shoal_harness::{Cluster, replica_set, until};
use shoal_sandbox::faults::ProxyAction;
use x509_parser::asn1_rs::{Any, BitString, FromDer, Sequence, ToDer};
use x509_parser::x509::X509Version;

use crate::setup::{proxy, secs, through, working_canaries};

/// More than two pages.
const ACCOUNTS: usize = 1100;

#[tokio::test]
async fn a_failed_page_resumes_after_retry_after() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    let create = async |index| {
        let account = json!({"metadata": {"name": format!("account-{index}")}});
        cluster.create::<ServiceAccount>("default", &account).await.map(drop)
    };
    stream::iter(0..ACCOUNTS).map(create).buffer_unordered(8).try_collect::<()>().await?;
    let (proxy, (sender, pages), mut refusals) = (proxy(&cluster).await?, mpsc::channel(), 0..3);
    proxy.set_rule(move |call| {
        // The lists that measure a cache's lag have a field selector.
        if call.path != "/api/v1/serviceaccounts"
            || call.query.contains("watch=")
            || call.query.contains("fieldSelector")
        {
            return ProxyAction::Pass;
        }
        let token = call.query.split('&').find_map(|pair| pair.strip_prefix("continue=")).map(str::to_owned);
        let is_refused = token.is_some() && refusals.next().is_some();
        let _ = sender.send((Instant::now(), token, is_refused));
        if is_refused { ProxyAction::Refuse(429) } else { ProxyAction::Pass }
    });
    let replica = cluster.start_replica("shoal-0", &[&through(&proxy), "--controllers=serviceaccount"])?;
    until("the cache to be filled", async || {
        ensure!(replica.series("shoal_cache_objects", &["serviceaccounts"]).await? >= ACCOUNTS as f64);
        Ok(())
    })
    .await?;

    let pages = Vec::from_iter(pages.try_iter());
    let retries = Vec::from_iter(pages.windows(2).filter(|pair| pair[0].2));
    ensure!(retries.len() == 3, "{pages:#?}");
    for pair in retries {
        let ((refused_at, refused, _), (retried_at, retried, _)) = (&pair[0], &pair[1]);
        ensure!(retried == refused, "the list began again");
        // The proxy says `Retry-After: 1`.
        ensure!(*retried_at - *refused_at >= secs(1), "it waited for only {:?}", *retried_at - *refused_at);
    }
    Ok(())
}

#[tokio::test]
async fn a_warning_is_logged_once() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    cluster.start_ring(1, &[]).await?;
    // The API server now answers each creation of these pods with the same Warning header.
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    cluster.namespace("warned").await?;
    cluster.patch::<Namespace>("", "warned", &json!({"metadata": {"labels": labels}})).await?;
    cluster.create::<ReplicaSet>("warned", &replica_set("web", 10)).await?;
    cluster.wait_for::<ReplicaSet>("warned", "web", "/status/readyReplicas", 10).await?;
    let logged = cluster.replicas()[0].log().matches("would violate PodSecurity").count();
    ensure!(logged == 1, "the warning was logged {logged} times");
    Ok(())
}

/// The encoded fields of a DER sequence.
fn fields(sequence: &[u8]) -> Result<Vec<&[u8]>> {
    let (mut rest, mut fields) = (Any::from_der(sequence)?.1.data, Vec::new());
    while !rest.is_empty() {
        let after = Any::from_der(rest)?.0;
        fields.push(&rest[..rest.len() - after.len()]);
        rest = after;
    }
    Ok(fields)
}

/// A certificate without its version and extensions, signed again: what plain `openssl x509 -req` long made.
fn as_version_1(certificate: &[u8], ca_key: &KeyPair) -> Result<Vec<u8>> {
    let sequence = |fields: &[&[u8]]| Sequence::new(fields.concat().into()).to_der_vec();
    let whole = fields(certificate)?;
    // These are the serial number, the algorithm, the issuer, the validity, the subject and the public key.
    let signed = sequence(&fields(whole[0])?[1..7])?;
    let signature = BitString::new(0, &ca_key.sign(&signed)?).to_der_vec()?;
    Ok(sequence(&[&signed, whole[1], &signature])?)
}

#[tokio::test]
async fn a_version_1_client_certificate_works() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(cluster.controller_manager().kubeconfig())?)?;
    let data = &mut kubeconfig["users"][0]["user"]["client-certificate-data"];
    let usual = pem::parse(BASE64_STANDARD.decode(data.as_str().context("no certificate")?)?)?;
    let old = as_version_1(
        usual.contents(),
        &KeyPair::from_pem(&std::fs::read_to_string(cluster.ca_key_file())?)?,
    )?;
    ensure!(x509_parser::parse_x509_certificate(&old)?.1.version() == X509Version::V1);
    *data = BASE64_STANDARD.encode(pem::encode(&pem::Pem::new("CERTIFICATE", old))).into();
    let file = cluster.dir().join("version-1.kubeconfig");
    std::fs::write(&file, kubeconfig.to_string())?;
    let flag = format!("--kubeconfig={}", file.display());
    let user = cluster.kubectl(&[&flag, "auth", "whoami"]).await?;
    ensure!(user.contains("system:kube-controller-manager"), "the API server takes it for {user}");

    let replica = cluster.start_replica("shoal-0", &[&flag])?;
    tokio::select! {
        served = working_canaries(&cluster) => served.map(drop),
        status = replica.wait() => anyhow::bail!("the replica ended with {}: {}", status?, replica.log_tail(1)),
    }
}
