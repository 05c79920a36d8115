//! Two sandboxes that differ only in their controller manager.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::ServiceAccount;
use shoal_harness::Cluster;
use shoal_sandbox::{Builder, Process};

use super::document::Document;
use super::setting;

/// How to set up a pair for scenarios that would disturb others, or that need flags. Scenarios whose configurations
/// have the same name share a pair.
#[derive(Clone)]
pub struct PairConfig {
    pub name: &'static str,
    pub sandbox: Builder,
    /// For both managers. `{dir}` stands for the sandbox's directory.
    pub flags: &'static [&'static str],
}

impl PairConfig {
    /// The usual settings, as in `PairConfig { flags: &["--x=1"], ..PairConfig::new("nodes") }`.
    pub fn new(name: &'static str) -> Self {
        Self { name, sandbox: Cluster::sandbox(), flags: &[] }
    }

    fn flags(&self, cluster: &Cluster) -> impl Iterator<Item = String> {
        self.flags.iter().map(|flag| flag.replace("{dir}", &cluster.dir().to_string_lossy()))
    }
}

pub struct ClusterPair {
    _manager: Process,
    pub kcm: Cluster,
    pub shoal: Cluster,
    pub document: Document,
    /// How long both sides may differ without changing before that is a failure.
    pub patience: Duration,
}

impl ClusterPair {
    /// Three replicas on one side, and on the other a KCM with the controllers that they serve.
    pub async fn start(config: &PairConfig) -> Result<Self> {
        let start_shoal = async {
            let cluster = Cluster::bare(config.sandbox.clone()).await?;
            let mut flags: Vec<_> = cluster.key_flags().into_iter().chain(config.flags(&cluster)).collect();
            // The chart's roles are within kubeadm's, so this tests both.
            flags.push(format!("--kubeconfig={}", cluster.chart_account().await?.display()));
            cluster.start_ring(3, &Vec::from_iter(flags.iter().map(String::as_str))).await?;
            Ok(cluster)
        };
        let (kcm, shoal) = tokio::try_join!(Cluster::bare(config.sandbox.clone()), start_shoal)?;
        let served = shoal.ring().await?.controllers;
        // KCM exits on the name of a controller that is newer than itself.
        let help = kcm.release().kcm_help().await?;
        let both = served.iter().map(|name| name.as_str()).filter(|name| help.contains(name));
        Self::against(config, kcm, shoal, &Vec::from_iter(both)).await
    }

    /// Starts KCM with `controllers`, to compare it with whatever runs on `shoal`.
    pub async fn against(
        config: &PairConfig,
        kcm: Cluster,
        shoal: Cluster,
        controllers: &[&str],
    ) -> Result<Self> {
        let mut flags: Vec<_> =
            config.flags(&kcm).filter(|flag| !flag.starts_with("--controllers=")).collect();
        flags.push(format!("--controllers={}", controllers.join(",")));
        let mut args = vec!["--leader-elect=false", "--kube-api-qps=5000", "--kube-api-burst=10000"];
        args.extend(flags.iter().map(String::as_str));
        let manager = kcm.start_kcm(&args).await?;
        kcm.wait_for::<ServiceAccount>("default", "default", "/metadata/name", "default").await?;
        // KCM takes up to 30 s to notice a new resource.
        let patience = Duration::from_secs(setting("SHOAL_PATIENCE")?.unwrap_or(60));
        Ok(Self { _manager: manager, kcm, shoal, document: Document::read()?, patience })
    }
}
