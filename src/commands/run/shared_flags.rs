//! The flags on which all replicas should agree, because each would write something else into the cluster.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use shoal_controllers::Settings;
use shoal_controllers::features::FeatureGates;

use super::features::gate_list;

/// Flags by name, each with a value that is equal whenever the effect is. They are published in the member Lease,
/// so none may hold a secret.
pub type SharedFlags = BTreeMap<String, String>;

pub fn root_ca_digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}

/// The flags that override the features of the cluster's version.
pub fn of_features(gates: FeatureGates) -> SharedFlags {
    let emulated = gates.emulated().map(|version| version.to_string()).unwrap_or_default();
    [("--emulated-version".into(), emulated), ("--feature-gates".into(), gate_list(gates))].into()
}

/// The shared flags among those that name files.
pub fn of_files(settings: &Settings) -> SharedFlags {
    let root_ca = settings.root_ca.as_ref().map(|text| ("--root-ca-file".into(), root_ca_digest(text)));
    // A signer's files are reloaded when they change, so only which signers are served can be compared.
    let signers = Vec::from_iter(settings.identity.authorities.keys().map(|signer| format!("{signer:?}")));
    let signers = (!signers.is_empty()).then(|| ("--cluster-signing-cert-file".into(), signers.join(",")));
    root_ca.into_iter().chain(signers).collect()
}
