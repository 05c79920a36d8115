//! `shoal values`: the chart's values that make shoal do what this cluster's kube-controller-manager does.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use serde_json::{Value, json};
use shoal_operator::internal::{ClusterFlags, emit};

use super::manager_pod::ManagerPod;
use super::run::ControllerFlags;

/// Each entry of the value `keys.files`, with the flag that the chart sets from it.
const KEYS: [(&str, &str); 4] = [
    ("rootCa", "root-ca-file"),
    ("serviceAccountKey", "service-account-private-key-file"),
    ("signingCert", "cluster-signing-cert-file"),
    ("signingKey", "cluster-signing-key-file"),
];
const SET_BY_THE_CHART: [&str; 2] = ["leader-elect", "use-service-account-credentials"];

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    target: ClusterFlags,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.target.client().await?;
    let pods = ManagerPod::of_kcm(&client).await?;
    let is_lone = pods.len() == 1;
    let (pod, line) = ManagerPod::representative_kcm(pods)?;
    let mut values = values(&pod, line.flags)?;
    values["runOnCordonedNodes"] = is_lone.into();
    let slice = Api::<EndpointSlice>::namespaced(client, "default").get_opt("kubernetes").await;
    let slice = slice.context("cannot read the API servers' EndpointSlice, default/kubernetes")?;
    if let Some(port) = slice.and_then(|slice| slice.ports?.first()?.port) {
        values["localApiServerPort"] = port.into();
    }
    if !line.others.is_empty() {
        eprintln!(
            "Left out, as they are about KCM's own process or have no effect: {}",
            line.others.join(" ")
        );
    }
    emit(serde_saphyr::to_string(&values)?.trim_end()).map(drop)
}

/// The replicas get the files as KCM does, from the control-plane nodes.
fn values(pod: &ManagerPod, mut flags: ControllerFlags) -> Result<Value> {
    let mut files = BTreeMap::new();
    for (flag, file) in flags.files() {
        let problem =
            || format!("the --{flag} of {} is not a file of its node; write the values by hand", pod.name());
        let on_node = pod.host_path(&file).with_context(problem)?;
        files.insert(flag, (file, on_node));
    }
    let keys = BTreeMap::from_iter(KEYS.iter().filter_map(|&(key, flag)| Some((key, files.remove(flag)?.1))));
    for (key, flag) in &KEYS[..2] {
        ensure!(keys.contains_key(key), "{} has no --{flag}, which the chart needs", pod.name());
    }
    let is_common = |dir: &&Path| keys.values().all(|file| Path::new(file).starts_with(dir));
    let dir =
        Path::new(&keys["rootCa"]).ancestors().skip(1).find(is_common).context("a key has no directory")?;
    let relative =
        BTreeMap::from_iter(keys.iter().map(|(key, file)| (key, Path::new(file).strip_prefix(dir).ok())));

    let controllers = flags.0.remove("controllers").unwrap_or("*".into());
    flags
        .0
        .retain(|name, _| !SET_BY_THE_CHART.contains(&name.as_str()) && KEYS.iter().all(|it| it.1 != name));
    let mut values = json!({
        "controllers": controllers,
        "extraArgs": Vec::from_iter(flags.words()),
        "keys": {"hostPath": dir, "files": relative, "signCertificates": keys.contains_key("signingCert")},
    });
    // Several flags may name one file, and a path can be mounted only once.
    let others = BTreeMap::from_iter(files.into_values());
    if !others.is_empty() {
        let mount = |(index, (file, on_node))| {
            let name = format!("file-{index}");
            let volume = json!({"name": name, "hostPath": {"path": on_node, "type": "File"}});
            (volume, json!({"name": name, "mountPath": file, "readOnly": true}))
        };
        let (volumes, mounts): (Vec<_>, Vec<_>) = others.iter().enumerate().map(mount).unzip();
        (values["extraVolumes"], values["extraVolumeMounts"]) = (volumes.into(), mounts.into());
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::manager_pod::tests::kcm;

    fn values_for(flags: &str) -> Result<Value> {
        let pod = kcm(flags);
        values(&pod, pod.command_line()?.flags)
    }

    #[test]
    fn each_file_is_mounted_from_where_kcm_has_it() -> Result<()> {
        let found = values_for(
            "--root-ca-file=/pki/bundle.crt --service-account-private-key-file=/pki/sa/key --leader-elect=true \
             --cluster-signing-cert-file= --cluster-signing-kubelet-client-cert-file=/pki/both \
             --cluster-signing-kubelet-client-key-file=/pki/both --bind-address=127.0.0.1",
        )?;
        let expected = json!({
            "controllers": "*",
            "extraArgs": [
                "--cluster-signing-kubelet-client-cert-file=/pki/both",
                "--cluster-signing-kubelet-client-key-file=/pki/both",
            ],
            "keys": {
                "hostPath": "/srv/pki",
                "files": {"rootCa": "bundle.crt", "serviceAccountKey": "sa/key"},
                "signCertificates": false,
            },
            "extraVolumes": [{"name": "file-0", "hostPath": {"path": "/srv/pki/both", "type": "File"}}],
            "extraVolumeMounts": [{"name": "file-0", "mountPath": "/pki/both", "readOnly": true}],
        });
        assert_eq!(found, expected);
        Ok(())
    }

    #[test]
    fn a_key_that_the_chart_cannot_get_is_named() {
        let cases = [
            ("--root-ca-file=/pki/ca.crt", "has no --service-account-private-key-file"),
            ("--root-ca-file=/pki/secret/ca.crt", "the --root-ca-file of kcm is not a file of its node"),
        ];
        for (flags, expected) in cases {
            assert!(values_for(flags).is_err_and(|it| it.to_string().contains(expected)), "{flags}");
        }
    }
}
