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

use crate::{Error, Result, error::ActionContext};

pub(crate) const ETCD: &str = "etcd";
pub(crate) const API_SERVER: &str = "kube-apiserver";
pub(crate) const SCHEDULER: &str = "kube-scheduler";
pub(crate) const KCM: &str = "kube-controller-manager";
pub(crate) const KUBECTL: &str = "kubectl";

/// The release that is downloaded by default, and that the simulated nodes claim to run.
pub(crate) const KUBERNETES_VERSION: &str = "1.34.3";

/// A release of Kubernetes that a sandbox can run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Release {
    /// The oldest that shoal supports.
    V1_31,
    /// The one whose controller manager shoal follows.
    #[default]
    V1_34,
}

impl Release {
    /// The one that `SHOAL_KUBERNETES` names, such as `1.31`, or else the default.
    pub fn chosen() -> Result<Self> {
        match &*env::var_os("SHOAL_KUBERNETES").unwrap_or_default().to_string_lossy() {
            "" | "1.34" => Ok(Self::V1_34),
            "1.31" => Ok(Self::V1_31),
            other => Err(Error::Misuse(format!("SHOAL_KUBERNETES is {other:?}; set it to 1.31 or 1.34"))),
        }
    }

    /// What its `kube-controller-manager --help` prints.
    pub async fn kcm_help(self) -> Result<String> {
        let output = tokio::process::Command::new(locate(KCM, self).await?).arg("--help").output().await;
        Ok(String::from_utf8_lossy(&output.during("run kube-controller-manager --help")?.stdout).into_owned())
    }

    fn version(self) -> &'static str {
        match self {
            Self::V1_31 => "1.31.4",
            Self::V1_34 => KUBERNETES_VERSION,
        }
    }
}

/// Each program is looked up on its own, since envtest's directories hold only some of them.
pub(crate) async fn locate(name: &'static str, release: Release) -> Result<PathBuf> {
    let release = if name == ETCD { Release::default() } else { release };
    let found = tokio::task::spawn_blocking(move || find_or_fetch(name, release)).await;
    let found = found.map_err(anyhow::Error::from).flatten();
    found.map_err(|cause| Error::Binary { name, cause: format!("{cause:#}") })
}

fn find_or_fetch(name: &str, release: Release) -> anyhow::Result<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    if let Some(dir) = &assets {
        anyhow::ensure!(dir.is_dir(), "KUBEBUILDER_ASSETS names {}, which is not a directory", dir.display());
    }
    let cache =
        dirs::cache_dir().map(|dir| dir.join("shoal").join(format!("kubernetes-{}", release.version())));
    let search_path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&search_path).filter(|dir| dir.is_absolute());
    // Only the cache is known to hold one release and no other.
    let may_hold = |dir: &PathBuf| release == Release::default() || Some(dir) == cache.as_ref();
    let dirs = assets.into_iter().chain(cache.clone()).chain(on_path).filter(may_hold);
    let mut candidates = dirs.map(|dir| dir.join(name));
    if let Some(found) = candidates.find(|file| is_executable(file)) {
        return Ok(path::absolute(found)?);
    }
    let cache =
        cache.ok_or_else(|| anyhow::anyhow!("it is not on PATH, and there is no HOME to cache it in"))?;
    fetch(name, release, &cache)?;
    Ok(cache.join(name))
}

fn is_executable(file: &Path) -> bool {
    file.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
}

#[cfg(not(feature = "fetch"))]
fn fetch(_name: &str, _release: Release, cache: &Path) -> anyhow::Result<()> {
    anyhow::bail!("it is not in {} or on PATH, and this build lacks the `fetch` feature", cache.display())
}
