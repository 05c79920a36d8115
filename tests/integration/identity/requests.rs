//! The API server checks a request's signature as KCM does, so shoal must sign each request that it stores.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Csr;
use rcgen::KeyPair;
use serde_json::json;
use shoal_harness::{Cluster, name, until};
use x509_parser::pem::parse_x509_pem;

use super::credentials::{request, wait_for_text};

const SIGNER: &str = "kubernetes.io/kube-apiserver-client";
const REQUESTS: &str = include_str!("../../../controllers/tests/golden/requests.pem");

#[tokio::test]
async fn approved_requests_are_signed() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    let (certificate, key) = (cluster.dir().join("signer.crt"), cluster.dir().join("signer.key"));
    std::fs::copy(cluster.ca_file(), &certificate)?;
    std::fs::copy(cluster.ca_key_file(), &key)?;
    let flags = [
        format!("--cluster-signing-cert-file={}", certificate.display()),
        format!("--cluster-signing-key-file={}", key.display()),
    ];
    let flags = flags.each_ref().map(String::as_str);
    cluster.start_ring(1, &flags).await?;
    every_key_hash_and_subject_is_signed(&cluster).await?;
    cluster.wait_for_log(&["signed a certificate", "two-blocks", SIGNER]).await?;
    a_half_replaced_ca_stops_only_the_signer(&cluster, &flags, &key).await
}

async fn approve(cluster: &Cluster, name: &str) -> Result<()> {
    let approved = json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}});
    cluster.patch::<Csr>("", &format!("{name}/approval"), &approved).await.map(drop)
}

async fn every_key_hash_and_subject_is_signed(cluster: &Cluster) -> Result<()> {
    let named = REQUESTS.split("# ").skip(1).filter_map(|it| it.split_once('\n'));
    let mut requests = Vec::from_iter(named.map(|(name, pem)| (name, pem.to_owned())));
    ensure!(requests.len() > 30);
    requests.push(("two-blocks", format!("{}{}", requests[0].1, requests[1].1)));
    for (name, pem) in &requests {
        let spec =
            json!({"signerName": SIGNER, "request": BASE64_STANDARD.encode(pem), "usages": ["client auth"]});
        cluster.create::<Csr>("", &json!({"metadata": {"name": name}, "spec": spec})).await?;
        approve(cluster, name).await?;
    }
    let issued = until("every request to be signed", async || {
        let all = cluster.list::<Csr>("", "").await?;
        let waiting = Vec::from_iter(all.iter().filter(|it| it["status"]["certificate"].is_null()).map(name));
        ensure!(waiting.is_empty(), "{waiting:?}");
        Ok(all)
    })
    .await?;
    for csr in &issued {
        let pem = BASE64_STANDARD.decode(csr["status"]["certificate"].as_str().context("no certificate")?)?;
        let expected = match name(csr) {
            "two-blocks" => format!("O=shop, CN={}", requests[0].0),
            name if name.starts_with("subject-") => format!("O=café, CN={name}"),
            name => format!("O=shop, CN={name}"),
        };
        let subject = parse_x509_pem(&pem)?.1.parse_x509()?.subject().to_string();
        ensure!(subject == expected, "{subject} is not {expected}");
    }
    Ok(())
}

async fn a_half_replaced_ca_stops_only_the_signer(
    cluster: &Cluster,
    flags: &[&str],
    key: &Path,
) -> Result<()> {
    cluster.stop_ring().await?;
    std::fs::write(key, KeyPair::generate()?.serialize_pem())?;
    cluster.start_ring(1, flags).await?;
    cluster.namespace("served").await?;
    cluster.create::<Csr>("", &request("late", SIGNER, ["shop", "clerk"], &KeyPair::generate()?)?).await?;
    approve(cluster, "late").await?;
    until("the start and the request to log the fault", async || {
        let log = String::from_iter(cluster.replicas().iter().map(|it| it.log()));
        ensure!(log.matches("does not belong to the key").count() >= 2, "they have not");
        Ok(())
    })
    .await?;
    ensure!(cluster.get::<Csr>("", "late").await?["status"]["certificate"].is_null());
    std::fs::copy(cluster.ca_key_file(), key)?;
    wait_for_text::<Csr>(cluster, "", "late", "/status/certificate").await.map(drop)
}
