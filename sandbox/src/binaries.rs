//! Finds the control plane's programs: in `KUBEBUILDER_ASSETS`, the cache, `PATH`, or else by download.

#[cfg(feature = "fetch")]
mod fetch;

use std::{
    env,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
};

#[cfg(feature = "fetch")]
use fetch::fetch;

use crate::{Error, Result};

pub(crate) const ETCD: &str = "etcd";
pub(crate) const API_SERVER: &str = "kube-apiserver";
pub(crate) const SCHEDULER: &str = "kube-scheduler";
pub(crate) const KCM: &str = "kube-controller-manager";
pub(crate) const KUBECTL: &str = "kubectl";

/// The release that is downloaded, and that the simulated nodes claim to run.
pub(crate) const KUBERNETES_VERSION: &str = "1.34.3";

/// Each program is looked up on its own, since envtest's directories hold only some of them.
pub(crate) async fn locate(name: &'static str) -> Result<PathBuf> {
    let found = tokio::task::spawn_blocking(move || find_or_fetch(name)).await;
    let found = found.map_err(anyhow::Error::from).flatten();
    found.map_err(|cause| Error::Binary { name, cause: format!("{cause:#}") })
}

fn find_or_fetch(name: &str) -> anyhow::Result<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    if let Some(dir) = &assets {
        anyhow::ensure!(dir.is_dir(), "KUBEBUILDER_ASSETS names {}, which is not a directory", dir.display());
    }
    let cache =
        dirs::cache_dir().map(|dir| dir.join("shoal").join(format!("kubernetes-{KUBERNETES_VERSION}")));
    let search_path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&search_path).filter(|dir| dir.is_absolute());
    let mut candidates = assets.into_iter().chain(cache.clone()).chain(on_path).map(|dir| dir.join(name));
    if let Some(found) = candidates.find(|file| is_executable(file)) {
        return Ok(path::absolute(found)?);
    }
    let cache =
        cache.ok_or_else(|| anyhow::anyhow!("it is not on PATH, and there is no HOME to cache it in"))?;
    fetch(name, &cache)?;
    Ok(cache.join(name))
}

fn is_executable(file: &Path) -> bool {
    file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
}

#[cfg(not(feature = "fetch"))]
fn fetch(_name: &str, cache: &Path) -> anyhow::Result<()> {
    anyhow::bail!("it is not in {} or on PATH, and this build lacks the `fetch` feature", cache.display())
}
