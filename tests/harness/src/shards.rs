//! The ring as `shoal shards` shows it to an operator.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Cluster, shoal};

impl Cluster {
    /// What `shoal shards` prints with these flags.
    pub async fn shards(&self, args: &[&str]) -> Result<String> {
        let mut command = tokio::process::Command::from(shoal());
        command.arg("shards").arg("--kubeconfig").arg(self.admin().kubeconfig()).args(args);
        let output = command.kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The members in `shoal shards -o json`.
    pub async fn members(&self) -> Result<Vec<Value>> {
        let mut ring: Value = serde_json::from_str(&self.shards(&["-o", "json"]).await?)?;
        Ok(serde_json::from_value(ring["members"].take())?)
    }

    /// The one of them with that identity.
    pub async fn member(&self, identity: &str) -> Result<Value> {
        let member = self.members().await?.into_iter().find(|member| member["identity"] == identity);
        member.with_context(|| format!("{identity} is no member"))
    }
}
