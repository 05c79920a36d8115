//! The kind of cluster that a benchmark runs in.

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::Value;
use shoal_harness::{Cluster, pod_template};
use shoal_sandbox::annotations::READY_AFTER;
use shoal_sandbox::{Sandbox, SimulatedNode};

use crate::production;

pub const NODES: usize = 10;
const ETCD: &str = "SHOAL_ETCD_3_5";

/// How the simulated nodes start pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Kubelets {
    /// Each pod is ready as soon as it is bound
    #[default]
    Instant,
    /// The same, but all nodes together have four requests in flight at most
    Limited,
    /// Each pod runs at once, and is ready after a random 1 to 5 s
    Slow,
}

#[derive(Clone, Copy, clap::Args)]
#[group(skip)]
pub struct Conditions {
    /// How the simulated nodes start pods
    #[arg(long, value_enum, default_value_t)]
    kubelets: Kubelets,
    /// Pods of 22 KB with a service mesh's webhook, beside 120 CRDs and Helm's Secrets
    #[arg(long)]
    pub production: bool,
}

impl Conditions {
    /// Tiny pods that are ready at once.
    pub const PLAIN: Self = Self { kubelets: Kubelets::Instant, production: false };
    pub const PRODUCTION: Self = Self { production: true, ..Self::PLAIN };

    /// Ten nodes that bind their own pods, and no manager. It runs the etcd that `SHOAL_ETCD_3_5` names, if any.
    pub async fn start_cluster(self) -> Result<Cluster> {
        let mut sandbox = Sandbox::builder().scheduler(false).nodes(0);
        if self.kubelets == Kubelets::Limited {
            sandbox = sandbox.pod_requests_in_flight(4);
        }
        if let Some(etcd) = std::env::var_os(ETCD) {
            sandbox = sandbox.etcd_program(etcd);
        }
        let cluster = Cluster::bare(sandbox).await?;
        for index in 0..NODES {
            // Names of fixed width leave room for the copies of a recording.
            cluster.nodes().add(SimulatedNode::new(format!("node-{index:06}"))).await?;
        }
        if self.production {
            production::furnish(&cluster).await?;
        }
        Ok(cluster)
    }

    pub fn pod_template(self, app: &str) -> Result<Value> {
        let mut template = if self.production { production::pod_template(app)? } else { pod_template(app) };
        if self.kubelets == Kubelets::Slow {
            template["metadata"]["annotations"][READY_AFTER] = "1s..5s".into();
        }
        Ok(template)
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = if self.production { "production" } else { "tiny" };
        let etcd = if std::env::var_os(ETCD).is_some() { "3.5" } else { "3.4" };
        write!(f, "{size} pods, {:?} kubelets, etcd {etcd}", self.kubelets)
    }
}
