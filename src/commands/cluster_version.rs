//! The cluster's version, for commands that run no controller.

use anyhow::{Context, Result};
use shoal_actors::KubernetesVersion;

/// The version of the API server that `client` reaches.
pub async fn cluster_version(client: &kube::Client) -> Result<KubernetesVersion> {
    let answer = client.request_text(http::Request::get("/version").body(Vec::new())?).await;
    KubernetesVersion::of_server(&answer.context("cannot ask the API server for its version")?)
        .context("the API server's /version names no release")
}
