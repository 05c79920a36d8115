//! The files that a pod's volumes give its container.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Container, KeyToPath, Pod, Secret, Volume};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

/// Contents by path.
pub(super) type Files = BTreeMap<PathBuf, Vec<u8>>;

/// The files under all of the container's mounts, by their absolute paths in it.
pub(super) async fn mounted(
    client: &Client,
    host: &Files,
    pod: &Pod,
    container: &Container,
) -> Result<Files> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let mut files = Files::new();
    for mount in container.volume_mounts.iter().flatten() {
        let volume =
            volumes.clone().find(|volume| volume.name == mount.name).context("a volume is missing")?;
        let contents = contents(client, host, pod, volume).await;
        for (path, bytes) in contents.with_context(|| format!("cannot mount the volume {}", volume.name))? {
            let Ok(path) = path.strip_prefix(mount.sub_path.as_deref().unwrap_or_default()) else { continue };
            let path: PathBuf = Path::new("/").join(&mount.mount_path).join(path).components().collect();
            ensure!(!path.components().any(|it| it == Component::ParentDir), "a mount may not contain `..`");
            files.insert(path, bytes);
        }
    }
    Ok(files)
}

async fn contents(client: &Client, host: &Files, pod: &Pod, volume: &Volume) -> Result<Files> {
    let namespace = pod.namespace().unwrap_or_default();
    let config_map = async |name: &str, items: &Option<Vec<KeyToPath>>| {
        let map = Api::<ConfigMap>::namespaced(client.clone(), &namespace).get_opt(name).await?;
        let data = map.with_context(|| format!("there is no ConfigMap {name}"))?.data.into_iter().flatten();
        pick(data.map(|(key, text)| (key, text.into_bytes())).collect(), items)
    };
    if let Some(source) = &volume.secret {
        let name = source.secret_name.as_deref().unwrap_or_default();
        let secret = Api::<Secret>::namespaced(client.clone(), &namespace).get_opt(name).await?;
        let data = secret.with_context(|| format!("there is no Secret {name}"))?.data.into_iter().flatten();
        pick(data.map(|(key, bytes)| (key, bytes.0)).collect(), &source.items)
    } else if let Some(source) = &volume.config_map {
        config_map(&source.name, &source.items).await
    } else if let Some(source) = &volume.host_path {
        let below = |(path, bytes): (&PathBuf, &Vec<u8>)| {
            Some((path.strip_prefix(&source.path).ok()?.to_owned(), bytes.clone()))
        };
        let files: Files = host.iter().filter_map(below).collect();
        ensure!(!files.is_empty(), "the node has no {}", source.path);
        Ok(files)
    } else if let Some(projected) = &volume.projected {
        let mut files = Files::new();
        for source in projected.sources.iter().flatten() {
            if let Some(map) = &source.config_map {
                files.extend(config_map(&map.name, &map.items).await?);
            }
            if let Some(wanted) = &source.service_account_token {
                files
                    .insert(wanted.path.clone().into(), token(client, pod, wanted.expiration_seconds).await?);
            }
        }
        Ok(files)
    } else if volume.empty_dir.is_some() {
        Ok(Files::new())
    } else {
        bail!("its type is not simulated")
    }
}

fn pick(data: BTreeMap<String, Vec<u8>>, items: &Option<Vec<KeyToPath>>) -> Result<Files> {
    let Some(items) = items else {
        return Ok(data.into_iter().map(|(key, bytes)| (key.into(), bytes)).collect());
    };
    let entry = |KeyToPath { key, path, .. }: &KeyToPath| {
        Ok((path.into(), data.get(key).with_context(|| format!("it has no entry {key}"))?.clone()))
    };
    items.iter().map(entry).collect()
}

/// A token of the pod's account that ends with the pod.
async fn token(client: &Client, pod: &Pod, seconds: Option<i64>) -> Result<Vec<u8>> {
    let account =
        pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap_or("default");
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid()});
    let body = json!({"spec": {"expirationSeconds": seconds, "boundObjectRef": bound}});
    let namespace = pod.namespace().unwrap_or_default();
    let request =
        http::Request::post(format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"));
    let request = request.header("content-type", "application/json").body(body.to_string().into_bytes())?;
    let issued: Value = client.request(request).await?;
    Ok(issued["status"]["token"].as_str().context("no token was issued")?.into())
}
