//! A cluster with both operators, each under exactly the RBAC that it prints.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};
use shoal_harness::{Cluster, Kind, until};
use shoal_sandbox::{Output, Process};
use shoal_shard::RingId;

use crate::operators::{JournalEntry, RING_NAMESPACE, journal_entries};

pub const NS: &str = "default";
/// Makes this program the operator that it names.
pub const ROLE: &str = "SDK_TEST_OPERATOR";

pub struct OperatorCluster {
    pub replicas: Vec<Process>,
    cluster: Cluster,
}

impl Deref for OperatorCluster {
    type Target = Cluster;
    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl OperatorCluster {
    pub async fn new() -> Result<Self> {
        let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
        cluster.create::<Namespace>("", &json!({"metadata": {"name": RING_NAMESPACE}})).await?;
        Ok(Self { replicas: Vec::new(), cluster })
    }

    fn program(&self, operator: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env("RUST_BACKTRACE", "0").env(ROLE, operator).env("KUBECONFIG", self.admin().kubeconfig());
        Ok(command)
    }

    /// What a command prints, as the administrator.
    pub async fn run_command(&self, operator: &str, args: &[&str]) -> Result<String> {
        let output = tokio::process::Command::from(self.program(operator)?).args(args).output().await?;
        ensure!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    pub async fn install(&self, operator: &str) -> Result<()> {
        for command in ["crds", "rbac"] {
            self.apply_yaml(&self.run_command(operator, &[command]).await?, RING_NAMESPACE).await?;
        }
        let crd = format!("{operator}.example.com");
        self.wait_for::<CustomResourceDefinition>("", &crd, "/status/conditions/1/status", "True")
            .await
            .map(drop)
    }

    pub fn start(&self, operator: &str, identity: &str, args: &[&str]) -> Result<Process> {
        let account = self.user(&format!("system:serviceaccount:{RING_NAMESPACE}:{operator}"), None)?;
        let kubeconfig = self.dir().join(format!("{identity}.kubeconfig"));
        std::fs::copy(account.kubeconfig(), &kubeconfig)?;
        let mut command = self.program(operator)?;
        command.args(["run", "--identity", identity, "--member-lease-duration=3s"]);
        command.args(["--grpc-bind=127.0.0.1:0", "--http-bind=127.0.0.1:0"]).args(args);
        command.arg("--journal").arg(self.journal()).env("KUBECONFIG", kubeconfig);
        Ok(Process::spawn(command, Output::Log(self.dir().join(format!("{identity}.log"))))?)
    }

    /// Waits until exactly these replicas share a ring.
    pub async fn ring_of(&self, operator: &str, expected: &[&str]) -> Result<()> {
        until("the ring to form", async || {
            let ring = shoal_shard::inspect(self.client(), &RingId::new(operator, RING_NAMESPACE)?).await?;
            let even = ring.members.iter().filter(|it| it.partitions.len() == 256 / expected.len());
            let mut members: Vec<_> = even.map(|it| it.identity.to_string()).collect();
            members.sort();
            ensure!(members == expected && ring.members.len() == expected.len(), "{members:?}");
            Ok(())
        })
        .await
    }

    pub async fn make<K: Kind>(&self, name: &str, spec: Value) -> Result<()> {
        let (version, kind) = (K::api_version(&()), K::kind(&()));
        let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.create::<K>(NS, &object).await.map(drop)
    }

    fn journal(&self) -> PathBuf {
        self.dir().join("journal")
    }

    /// What was done outside the cluster for the objects whose names start with `name`.
    pub fn journal_entries(&self, name: &str) -> Vec<JournalEntry> {
        journal_entries(&self.journal()).into_iter().filter(|entry| entry.name.starts_with(name)).collect()
    }

    pub fn count(&self, name: &str, what: &str) -> usize {
        self.journal_entries(name).iter().filter(|entry| entry.what == what).count()
    }

    /// Waits for a journal entry that `wanted` accepts.
    pub async fn wait_for_entry(
        &self,
        name: &str,
        what: &str,
        wanted: impl Fn(&JournalEntry) -> bool,
    ) -> Result<JournalEntry> {
        until(&format!("a note {what:?} on {name}"), async || {
            self.journal_entries(name)
                .into_iter()
                .rfind(|entry| entry.what == what && wanted(entry))
                .context("none")
        })
        .await
    }

    /// Waits until there are `more` such entries than now.
    pub async fn wait_for_repeats(&self, name: &str, what: &str, more: usize) -> Result<()> {
        let enough = self.count(name, what) + more;
        self.wait_for_entry(name, what, |_| self.count(name, what) >= enough).await.map(drop)
    }
}
