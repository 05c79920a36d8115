use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use shoal_harness::{Cluster, shoal};

const MAP: &str = "kube-root-ca.crt";

#[tokio::test]
async fn the_bundle_comes_from_the_kubeconfig_or_the_flag() -> Result<()> {
    let cluster = Cluster::start().await?;
    let ca = std::fs::read_to_string(cluster.ca_file())?;
    cluster.wait_for::<ConfigMap>("default", MAP, "/data", json!({"ca.crt": ca})).await?;
    let extras = json!({"metadata": {"labels": {"mine": "yes"}}, "binaryData": {"blob": "AAAA"}});
    cluster.patch::<ConfigMap>("default", MAP, &extras).await?;
    cluster.stop_ring().await?;

    let (file, bundle) = (cluster.dir().join("bundle.pem"), format!("# Old and new.\n{ca}{ca}"));
    std::fs::write(&file, &bundle)?;
    cluster.start_ring(1, &[&format!("--root-ca-file={}", file.display())]).await?;
    let map = cluster.wait_for::<ConfigMap>("default", MAP, "/data", json!({"ca.crt": bundle})).await?;
    ensure!(map["metadata"]["labels"]["mine"] == "yes" && map["binaryData"] == extras["binaryData"], "{map}");
    Ok(())
}

#[test]
fn a_bad_file_is_one_clear_error() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let block = |label| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");
    let cases = [
        (None, "No such file"),
        (Some("words".to_owned()), "it holds no certificate"),
        (Some(block("CERTIFICATE")), "a certificate in it is malformed"),
        (Some(block("EC PRIVATE KEY")), "it holds a private key"),
    ];
    for (text, cause) in cases {
        let file = dir.path().join("ca.pem");
        text.map(|text| std::fs::write(&file, text)).transpose()?;
        let output = shoal().args(["run", "--root-ca-file"]).arg(&file).output()?;
        let error = String::from_utf8(output.stderr)?;
        let clear = ["--root-ca-file", "ca.pem", cause].iter().all(|part| error.contains(part));
        ensure!(!output.status.success() && clear && error.lines().count() == 1, "{error}");
    }
    Ok(())
}
