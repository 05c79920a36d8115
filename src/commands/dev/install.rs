//! Installs shoal in the sandbox from the manifests that a real cluster gets.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, DeleteParams, ListParams, ResourceExt};
use shoal_sandbox::{Manifest, Sandbox};
use tokio::time::sleep;

use crate::commands::manager_pod::is_ready;

const MANIFESTS: &str = include_str!("../../../deploy/kustomize/base/shoal.yaml");
const STATIC_POD: &str = include_str!("../../../deploy/static-pod.yaml");
const POLL: Duration = Duration::from_millis(500);

pub const NAMESPACE: &str = "kube-system";
/// The static pod's name on [`STANDBY_NODE`].
pub const STANDBY: &str = "shoal-node-0";
const STANDBY_NODE: &str = "node-0";

pub async fn apply(sandbox: &Sandbox) -> Result<()> {
    sandbox.apply(&sandbox.keys_secret("shoal-keys")?, NAMESPACE).await?;
    sandbox.apply(&Manifest::parse(MANIFESTS)?, NAMESPACE).await?;
    Ok(())
}

/// Runs a member as a static pod whenever no replica is ready, since something must create the replicas' pods.
pub async fn stand_by(sandbox: &Sandbox) -> Infallible {
    loop {
        // A failure, as when the user has stopped the API server, is tried again.
        if let Err(error) = sync_standby(sandbox).await {
            tracing::debug!(%error, "cannot start or stop the static member");
        }
        sleep(POLL).await;
    }
}

async fn sync_standby(sandbox: &Sandbox) -> Result<()> {
    let (standby, replicas): (Vec<_>, Vec<_>) =
        pods(sandbox).await?.into_iter().partition(|pod| pod.name_any() == STANDBY);
    match (standby.is_empty(), replicas.iter().any(is_ready)) {
        (true, false) => {
            drop(sandbox.nodes().run_static_pod(STANDBY_NODE, &Manifest::parse(STATIC_POD)?).await?)
        }
        (false, true) => drop(api(sandbox).delete(STANDBY, &DeleteParams::default()).await?),
        _ => {}
    }
    Ok(())
}

/// Completes when a member has had to be restarted.
pub async fn first_crash(sandbox: &Sandbox) -> Error {
    loop {
        for pod in pods(sandbox).await.unwrap_or_default() {
            let status = pod.status.clone().unwrap_or_default();
            let restarted = status.container_statuses.iter().flatten().any(|it| it.restart_count > 0);
            if let Some(message) = status.message.filter(|message| restarted && !message.is_empty()) {
                return anyhow!("{} cannot start: {message}", pod.name_any());
            }
        }
        sleep(POLL).await;
    }
}

fn api(sandbox: &Sandbox) -> Api<Pod> {
    Api::namespaced(sandbox.client(), NAMESPACE)
}

async fn pods(sandbox: &Sandbox) -> Result<Vec<Pod>> {
    Ok(api(sandbox).list(&ListParams::default().labels("app.kubernetes.io/name=shoal")).await?.items)
}
