//! Finds the cluster and the ring that a command is about.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use shoal_connection::{Connection, Source};
use shoal_shard::RingId;

/// The flags that every command which talks to a cluster has.
#[derive(Clone, clap::Args)]
pub struct ClusterFlags {
    /// The kubeconfig file [default: $KUBECONFIG, then the pod's own account, then ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The kubeconfig's context [default: its current-context]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig's cluster, in place of the context's
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The kubeconfig's user, in place of the context's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The API server's address, in place of the cluster's
    #[arg(long, visible_alias = "master", value_name = "URL")]
    server: Option<String>,
    /// The ring's name, which its Leases start with
    #[arg(long, value_name = "NAME", default_value = "shoal")]
    ring: String,
    /// The namespace of the ring's Leases
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    ring_namespace: String,
}

impl ClusterFlags {
    /// The ring that the flags name.
    pub fn ring(&self) -> Result<RingId> {
        Ok(RingId::new(&self.ring, &self.ring_namespace)?)
    }

    /// Whether the flags name a cluster themselves, and do not leave that to the environment.
    pub fn names_cluster(&self) -> bool {
        self.kubeconfig.iter().any(|file| !file.is_empty())
            || [&self.context, &self.server].into_iter().flatten().any(|value| !value.is_empty())
    }

    /// How to reach the cluster.
    pub async fn config(&self) -> Result<kube::Config> {
        let given = |flag: &Option<String>| flag.clone().filter(|value| !value.is_empty());
        let mut source = Source {
            files: Vec::new(),
            context: given(&self.context),
            cluster: given(&self.cluster),
            user: given(&self.user),
            server: given(&self.server),
        };
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let chooses = source.context.is_some() || source.cluster.is_some() || source.user.is_some();
        let flag = self.kubeconfig.as_ref().filter(|file| !file.is_empty());
        let named: Vec<PathBuf> = match (flag, variable("KUBECONFIG")) {
            (Some(file), _) => vec![file.into()],
            (None, Some(list)) => {
                std::env::split_paths(&list).filter(|it| !it.as_os_str().is_empty()).collect()
            }
            (None, None) if !chooses && variable("KUBERNETES_SERVICE_HOST").is_some() => {
                return in_cluster(&source);
            }
            (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
        };
        // As in kubectl, only --kubeconfig must exist, and a server's address is enough by itself.
        source.files = named.iter().filter(|file| file.exists()).cloned().collect();
        if source.files.is_empty() && (flag.is_some() || source.server.is_none()) {
            source.files = named;
        }
        Ok(source.load()?)
    }

    /// The namespace that kubectl would use without `-n`: the context's, the pod's own, or `default`.
    pub async fn namespace(&self) -> Result<String> {
        Ok(self.config().await?.default_namespace)
    }

    /// A client of the cluster.
    pub async fn client(&self) -> Result<kube::Client> {
        client(self.config().await?).map_err(|error| {
            anyhow!("cannot use the kubeconfig: {error}; check its certificates, keys and tokens")
        })
    }
}

/// A client that follows the changes of its credentials.
pub fn client(config: kube::Config) -> Result<kube::Client> {
    Ok(Connection::new(config)?.into_client()?)
}

/// The pod's own account, at the address that `source` has, if any.
fn in_cluster(source: &Source) -> Result<kube::Config> {
    let mut config = kube::Config::incluster().map_err(|error| {
        anyhow!("cannot use the pod's ServiceAccount: {error}; mount its token, or pass --kubeconfig FILE")
    })?;
    if let Some(server) = &source.server {
        let url = if server.contains("://") { server.clone() } else { format!("https://{server}") };
        config.cluster_url = url.parse().context("--server is not a URL such as https://10.0.0.1:6443")?;
    }
    Ok(config)
}
