//! Finds the cluster and the ring that a command is about.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use shoal_shard::RingId;

/// The flags that every command which talks to a cluster has.
#[derive(clap::Args)]
pub struct Target {
    /// The kubeconfig file [default: $KUBECONFIG, then the pod's own account, then ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current-context]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig's cluster, in place of the context's
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The kubeconfig's user, in place of the context's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The ring's name, which its Leases start with
    #[arg(long, value_name = "NAME", default_value = "shoal")]
    ring: String,
    /// The namespace of the ring's Leases
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    ring_namespace: String,
}

impl Target {
    /// The ring that the flags name.
    pub fn ring(&self) -> Result<RingId> {
        Ok(RingId::new(&self.ring, &self.ring_namespace)?)
    }

    /// How to reach the cluster.
    pub async fn config(&self) -> Result<kube::Config> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let files: Vec<PathBuf> = match (&self.kubeconfig, variable("KUBECONFIG")) {
            (Some(file), _) => vec![file.clone()],
            (None, Some(list)) => {
                let named: Vec<_> = std::env::split_paths(&list).collect();
                // As in kubectl, a list may name files that do not exist.
                let present: Vec<_> = named.iter().filter(|file| file.exists()).cloned().collect();
                if present.is_empty() { named } else { present }
            }
            (None, None) if variable("KUBERNETES_SERVICE_HOST").is_some() => {
                return kube::Config::incluster().map_err(|error| {
                    anyhow!("cannot use the pod's ServiceAccount: {error}; mount its token, or pass --kubeconfig FILE")
                });
            }
            (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
        };
        let mut merged = Kubeconfig::default();
        for file in &files {
            merged =
                merged.merge(read(file)?).with_context(|| format!("cannot merge kubeconfig {file:?}"))?;
        }
        let (context, cluster, user) = (self.context.clone(), self.cluster.clone(), self.user.clone());
        kube::Config::from_custom_kubeconfig(merged, &KubeConfigOptions { context, cluster, user }).await.map_err(|error| {
            anyhow!(
                "cannot use kubeconfig {:?}: {error}; check its current-context, and that context's cluster and user",
                files.iter().map(|file| file.to_string_lossy()).collect::<Vec<_>>().join(":")
            )
        })
    }

    /// The namespace that kubectl would use without `-n`: the context's, the pod's own, or `default`.
    pub async fn namespace(&self) -> Result<String> {
        Ok(self.config().await?.default_namespace)
    }

    /// A client of the cluster.
    pub async fn client(&self) -> Result<kube::Client> {
        self.config().await?.try_into().map_err(|error| {
            anyhow!("cannot use the kubeconfig: {error}; check its certificates, keys and tokens")
        })
    }
}

fn read(file: &Path) -> Result<Kubeconfig> {
    match Kubeconfig::read_from(file) {
        Ok(kubeconfig) => Ok(kubeconfig),
        Err(KubeconfigError::ReadConfig(cause, _)) => {
            bail!("cannot read kubeconfig {file:?}: {cause}; pass a readable file with --kubeconfig")
        }
        // The parser's own message quotes the lines around the fault, which may hold a key.
        Err(KubeconfigError::Parse(cause)) => {
            let place = cause.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            bail!("kubeconfig {file:?} is malformed{place}; mend it, or pass another with --kubeconfig")
        }
        Err(cause) => bail!("cannot load kubeconfig {file:?}: {cause}; pass another with --kubeconfig"),
    }
}
