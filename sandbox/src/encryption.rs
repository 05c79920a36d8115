//! Encryption of Secrets at rest.

use std::path::Path;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::{Result, pki};

const CONFIG: &str = "encryption.json";

/// Writes a configuration with one new key into `dir`, and returns the API server's flag for it.
pub(crate) fn configure(dir: &Path) -> Result<String> {
    let key = json!({"name": "sandbox", "secret": STANDARD.encode(rand::random::<[u8; 32]>())});
    let config = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"aescbc": {"keys": [key]}}]}],
    });
    pki::write(&dir.join(CONFIG), &config.to_string())?;
    Ok(format!("--encryption-provider-config={CONFIG}"))
}
