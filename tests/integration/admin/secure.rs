//! `--secure-port`, with kubeadm's flags.

use std::fs;

use shoal_sandbox::{Signal, free_port};

use super::*;

const SCRAPER: &str = "
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: scraper}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:monitoring'}
subjects: [{kind: Group, name: scrapers}, {kind: ServiceAccount, name: scraper, namespace: default}]
";

/// Writes a new certificate and its key, and returns a client that trusts only that.
fn issue(dir: &Path) -> Result<kube::Config> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    fs::write(dir.join("tls.crt"), made.cert.pem().replace('\n', "\r\n"))?;
    fs::write(dir.join("tls.key"), made.signing_key.serialize_pem())?;
    let mut config = kube::Config::new(http::Uri::default());
    config.root_cert = Some(vec![made.cert.der().to_vec()]);
    Ok(config)
}

pub async fn port(cluster: &Cluster) -> Result<()> {
    cluster.apply_yaml(SCRAPER, "default").await?;
    let (port, grpc, trusting) = (free_port()?, free_port()?, issue(cluster.dir())?);
    let (dir, manager) = (cluster.dir().display(), cluster.controller_manager().kubeconfig().display());
    let flags = format!(
        "--ring=secure --leader-elect=false --controllers=ttl --grpc-bind={grpc} --loopback-reads=false \
         --bind-address=127.0.0.1 --secure-port={} --tls-cert-file={dir}/tls.crt --tls-private-key-file={dir}/tls.key \
         --client-ca-file={dir}/ca.crt --requestheader-client-ca-file={dir}/front-proxy-ca.crt \
         --authentication-kubeconfig={manager} --authorization-kubeconfig={manager}",
        port.addr().port()
    );
    let replica = cluster.start_replica("secure", &Vec::from_iter(flags.split(' ')))?;
    let url = |path| format!("https://{port}{path}");
    until("readiness", async || {
        ensure!(get(trusting.clone(), &url("/readyz"), &[]).await?.0 == 200);
        Ok(())
    })
    .await?;
    assert_eq!(get(trusting.clone(), &url("/healthz"), &[]).await?, (200, "ok\n".into()));

    let bearer = async |name| anyhow::Ok(format!("Bearer {}", access::account(cluster, name).await?.0));
    let (scraper, stranger) = (bearer("scraper").await?, bearer("stranger").await?);
    let mut proxy = anonymous();
    proxy.auth_info.client_certificate = Some(format!("{dir}/front-proxy-client.crt"));
    proxy.auth_info.client_key = Some(format!("{dir}/front-proxy-client.key"));
    let (ann, bob) = (cluster.user("ann", Some("scrapers"))?, cluster.user("bob", None)?);
    let vouching = [("x-remote-user", "eve"), ("x-remote-group", "scrapers")];
    for (case, config, headers, expected) in [
        ("anonymous", anonymous(), &[][..], 403),
        ("a bad token", anonymous(), &[("authorization", "Bearer made-up")], 401),
        ("a token with the right", anonymous(), &[("authorization", &scraper)], 200),
        ("a token without it", anonymous(), &[("authorization", &stranger)], 403),
        ("a certificate with the right", with_certificate(&ann), &[], 200),
        ("a certificate without it", with_certificate(&bob), &vouching, 403),
        ("a proxy's user with the right", proxy.clone(), &vouching, 200),
        ("a proxy's user without it", proxy, &vouching[..1], 403),
    ] {
        let (status, body) = get(config, &url("/metrics"), headers).await?;
        assert_eq!((status, body.contains("shoal_gate_open")), (expected, expected == 200), "{case}: {body}");
    }

    // The admin API shows the given certificate too, except to the commands, which go by the Lease.
    assert_eq!(get(trusting, &format!("https://{grpc}/api/ring"), &[]).await?.0, 401);
    assert_eq!(get(anonymous(), &format!("http://{grpc}/api/ring"), &[]).await?.0, 401);
    run(cluster, "keys --ring=secure").await?;
    let renewed = issue(cluster.dir())?;
    until("the new certificate", async || get(renewed.clone(), &url("/healthz"), &[]).await).await?;
    replica.stop(Signal::Term).await?;

    fs::write(cluster.dir().join("bad.key"), "-----BEGIN PRIVATE KEY----- hunter2\nhunter2\n")?;
    let start = format!(
        "run --grpc-bind=127.0.0.1:0 --http-bind=127.0.0.1:0 --secure-port=0 --tls-cert-file={dir}/tls.crt"
    );
    for (flags, cause) in [
        (String::new(), "--tls-private-key-file"),
        (format!(" --tls-private-key-file={dir}/bad.key"), "holds no unencrypted key"),
        (format!(" --tls-private-key-file={dir}/ca.key"), "with the key in"),
        (format!(" --tls-private-key-file={dir}/tls.key --client-ca-file={dir}/ca.key"), "--client-ca-file"),
        (
            format!(" --tls-private-key-file={dir}/tls.key --authorization-kubeconfig={dir}/none"),
            "--authorization-kubeconfig",
        ),
    ] {
        let result = run(cluster, &format!("{start}{flags}")).await;
        assert!(!format!("{result:?}").contains("hunter2"));
        fails(result, cause);
    }
    Ok(())
}
