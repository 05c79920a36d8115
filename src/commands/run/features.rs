//! `--feature-gates` and `--emulated-version`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use shoal_actors::KubernetesVersion;
use shoal_controllers::features::FeatureGates;

#[derive(clap::Args)]
pub struct FeatureFlags {
    /// NAME=BOOL pairs that override the version's defaults; one that shoal cannot honour is refused
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    feature_gates: Vec<String>,
    /// The release of kube-controller-manager to act as, such as 1.35 [default: the oldest API server's]
    #[arg(long, value_name = "VERSION", value_delimiter = ',')]
    emulated_version: Vec<String>,
}

fn entries(list: &[String]) -> impl Iterator<Item = &str> {
    list.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty())
}

impl FeatureFlags {
    /// What the flags ask for, and a warning for each value that has no effect. Of two values, the last counts.
    pub fn resolve(&self) -> Result<(FeatureGates, Vec<String>)> {
        let mut gates = BTreeMap::new();
        for entry in entries(&self.feature_gates) {
            let parsed =
                entry.split_once('=').and_then(|(name, value)| Some((name.trim(), switch(value.trim())?)));
            let (name, on) = parsed
                .with_context(|| format!("--feature-gates: {entry:?} is not NAME=true or NAME=false"))?;
            gates.insert(name.strip_prefix("kube:").unwrap_or(name), on);
        }
        let mut versions = entries(&self.emulated_version).map(version).collect::<Result<Vec<_>>>()?;
        Ok(FeatureGates::new(versions.pop(), &gates)?)
    }
}

fn version(entry: &str) -> Result<KubernetesVersion> {
    let (component, version) = entry.split_once('=').unwrap_or(("kube", entry));
    if component.trim() != "kube" {
        bail!("--emulated-version: {entry:?} is not about the component kube, which is the only one");
    }
    version.trim().parse().map_err(|cause| anyhow!("--emulated-version: {entry:?}: {cause}"))
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// The gates that were set, spelled as `--feature-gates` takes them.
pub fn gate_list(gates: FeatureGates) -> String {
    Vec::from_iter(gates.given().map(|(gate, on)| format!("{}={on}", gate.name()))).join(",")
}
