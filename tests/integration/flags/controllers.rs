//! `shoal controllers` against what the real binary lists and starts, under kubeadm's arguments.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use shoal_harness::{Cluster, until};
use shoal_sandbox::{Release, Signal, free_port};

use super::run;

const SELINUX: &str = "selinux-warning-controller";

/// KCM 1.31 lacks these, or has them behind a gate that is off.
const SINCE_1_31: [&str; 3] =
    ["resourceclaim-controller", "service-cidr-controller", "volumeattributesclass-protection-controller"];

#[derive(Deserialize)]
struct ControllerList {
    controllers: Vec<ControllerRow>,
}

#[derive(Deserialize)]
struct ControllerRow {
    name: String,
    aliases: Vec<String>,
    enabled: bool,
    reason: Option<String>,
}

async fn listing(args: &[&str]) -> Result<Vec<ControllerRow>> {
    let (_, said) = run(&[&["controllers", "-o", "json"], args].concat()).await?;
    Ok(serde_json::from_str::<ControllerList>(&said).context(said)?.controllers)
}

async fn enabled(args: &[&str]) -> Result<BTreeSet<String>> {
    Ok(listing(args).await?.into_iter().filter(|row| row.enabled).map(|row| row.name).collect())
}

/// The names that follow `label` in KCM's help.
fn named(help: &str, label: &str) -> Result<BTreeSet<String>> {
    let line = help.lines().find_map(|line| line.trim().strip_prefix(label)).context("no such list")?;
    Ok(line.split([' ', ',']).filter(|word| word.ends_with("-controller")).map(Into::into).collect())
}

/// What kubeadm gives KCM when the cluster has a pod subnet.
fn kubeadm(cluster: &Cluster) -> Vec<String> {
    let line = "--allocate-node-cidrs=true --authentication-kubeconfig={conf} --authorization-kubeconfig={conf} \
        --bind-address=127.0.0.1 --client-ca-file={pki}/ca.crt --cluster-cidr=10.244.0.0/16 --cluster-name=kubernetes \
        --cluster-signing-cert-file={pki}/ca.crt --cluster-signing-key-file={pki}/ca.key \
        --controllers=*,bootstrapsigner,tokencleaner --kubeconfig={conf} --leader-elect=true \
        --requestheader-client-ca-file={pki}/front-proxy-ca.crt --root-ca-file={pki}/ca.crt \
        --service-account-private-key-file={pki}/sa.key --service-cluster-ip-range=10.96.0.0/12 \
        --use-service-account-credentials=true";
    let (conf, pki) =
        (cluster.controller_manager().kubeconfig().to_string_lossy(), cluster.dir().to_string_lossy());
    line.split(' ').map(|flag| flag.replace("{conf}", &conf).replace("{pki}", &pki)).collect()
}

#[tokio::test]
async fn the_list_is_kcms_and_follows_the_flags() -> Result<()> {
    let help = Release::V1_34.kcm_help().await?;
    let rows = listing(&[]).await?;
    let mut names: BTreeSet<_> = rows.iter().map(|row| row.name.clone()).collect();
    assert!(names.remove("cloud-node-controller"), "that one is cloud-controller-manager's");
    for since_1_36 in ["podgroup-protection-controller", "resourcepoolstatusrequest-controller"] {
        assert!(names.remove(since_1_36));
    }
    assert_eq!(names, named(&help, "All controllers:")?);
    let usual = enabled(&[]).await?;
    assert_eq!(usual.len(), 36);
    for name in named(&help, "Disabled-by-default controllers:")? {
        assert!(!usual.contains(&name));
        assert_eq!(enabled(&["--controllers", &name]).await?, [name].into());
    }

    let change = async |line: &str| {
        let now = enabled(&Vec::from_iter(line.split(' '))).await?;
        anyhow::Ok(
            Vec::from_iter(now.symmetric_difference(&usual).map(|it| it.replace("-controller", "")))
                .join(" "),
        )
    };
    assert_eq!(change("--controllers=-job --controllers=*,tokencleaner").await?, "job token-cleaner");
    assert_eq!(change("--enable-garbage-collector=false").await?, "garbage-collector");
    assert_eq!(change("--emulated-version=1.35").await?, "");
    assert_eq!(change("--emulated-version=1.36").await?, "device-taint-eviction");
    assert_eq!(
        change("--emulated-version=1.37 --feature-gates=DRADeviceTaints=false,GenericWorkload=true --controllers=*,-svm").await?,
        "kube-apiserver-serving-clustertrustbundle-publisher podcertificaterequest-cleaner podgroup-protection"
    );
    assert_eq!(change("--cloud-provider=external").await?, "");
    assert_eq!(
        change("--cloud-provider=static").await?,
        "cloud-node cloud-node-lifecycle node-route service-lb"
    );
    assert!(!change("--cloud-provider=static --configure-cloud-routes=false").await?.contains("route"));

    let (_, table) = run(&["controllers"]).await?;
    let ipam = table.lines().find(|line| line.starts_with("node-ipam")).context("no row")?;
    let cells = Vec::from_iter(ipam.split_whitespace()).join(" ");
    assert_eq!(cells, "node-ipam-controller nodeipam off needs --allocate-node-cidrs");
    Ok(())
}

#[tokio::test]
async fn under_kubeadms_arguments_shoal_runs_what_kcm_runs() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox()).await?;
    let (kubeadm, rows) = (kubeadm(&cluster), listing(&[]).await?);
    let kubeadm: Vec<_> = kubeadm.iter().map(String::as_str).collect();

    // KCM is asked for every controller that it has, each by shoal's alias for it.
    let all = named(&cluster.release().kcm_help().await?, "All controllers:")?;
    let known = rows.iter().filter(|row| all.contains(&row.name));
    let spelled = Vec::from_iter(known.map(|row| &**row.aliases.first().unwrap_or(&row.name))).join(",");
    let others = kubeadm.iter().copied().filter(|flag| !flag.starts_with("--controllers"));
    let extra = ["--controllers", &spelled, "--leader-elect=false", "--kube-api-qps=1000", "-v=1"];
    let kcm = cluster.start_kcm(&Vec::from_iter(others.chain(extra))).await?;
    let logged = |message: &str| -> BTreeSet<String> {
        let name = |line: &str| Some(line.split_once("controller=\"")?.1.split('"').next()?.to_owned());
        kcm.log().lines().filter(|line| line.contains(message)).filter_map(name).collect()
    };
    let (started, gated) = until("KCM to have dealt with each controller", async || {
        let [started, gated, skipped, cloud] =
            ["Started controller", "disabled by a feature gate", "skipping controller", "Skipping a cloud"]
                .map(logged);
        let left = all
            .iter()
            .filter(|name| [&started, &gated, &skipped, &cloud].iter().all(|it| !it.contains(*name)));
        let left: Vec<_> = left.collect();
        ensure!(left.is_empty(), "{left:?}");
        Ok((started, gated))
    })
    .await?;
    kcm.stop(Signal::Kill).await?;

    let mut expected = started;
    if cluster.release() == Release::V1_31 {
        expected.extend(SINCE_1_31.map(String::from));
    }
    let (code, said) = run(&["run", "--controllers=*,storage-version-gc"]).await?;
    ensure!(
        code == Some(1) && said.contains("shoal does not have storageversion-garbage-collector"),
        "{said}"
    );
    for name in gated.difference(&expected) {
        let reason = rows.iter().find(|row| row.name == *name).and_then(|row| row.reason.as_deref());
        ensure!(reason.is_some_and(|it| it.contains("feature gate")), "{name}: {reason:?}");
    }

    // The usual port may be taken on the machine that runs the tests.
    let port = free_port()?;
    let secure = format!("--secure-port={}", port.addr().port());
    let mut args = [&kubeadm[..], &[secure.as_str()]].concat();
    args.extend(expected.contains(SELINUX).then_some("--controllers=selinux-warning-controller"));
    assert_eq!(enabled(&args).await?, expected);
    cluster.start_ring(1, &args).await?;
    let served = cluster.ring().await?.controllers;
    assert_eq!(BTreeSet::from_iter(served.iter().map(ToString::to_string)), expected);
    Ok(())
}
