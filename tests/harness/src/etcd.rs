//! Writes to the sandbox's etcd what no API server would.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::Cluster;

const UNDECRYPTABLE_SECRET: &str = "secrets/default/undecryptable";

impl Cluster {
    /// Stores an object in the sandbox's etcd at a key such as `pods/default/web`, as an API server of another
    /// version might have. This one serves it without validating it.
    pub async fn store_in_etcd(&self, key: &str, object: &Value) -> Result<()> {
        let mut object = object.clone();
        object["metadata"]["resourceVersion"] = "".into();
        ensure!(object["apiVersion"].is_string() && object["kind"].is_string(), "it has no kind");
        self.call_etcd("put", key, Some(&object.to_string())).await
    }

    /// Stores a Secret under an encryption key that the API server does not have, as after a rotation that dropped
    /// the old key too early. No list that includes it succeeds.
    pub async fn store_undecryptable_secret(&self) -> Result<()> {
        let value = format!("k8s:enc:aescbc:v1:retired:{}", "0".repeat(64));
        self.call_etcd("put", UNDECRYPTABLE_SECRET, Some(&value)).await
    }

    /// Removes that Secret.
    pub async fn remove_undecryptable_secret(&self) -> Result<()> {
        self.call_etcd("deleterange", UNDECRYPTABLE_SECRET, None).await
    }

    async fn call_etcd(&self, method: &str, key: &str, value: Option<&str>) -> Result<()> {
        let mut body = json!({"key": BASE64_STANDARD.encode(format!("/registry/{key}"))});
        if let Some(value) = value {
            body["value"] = BASE64_STANDARD.encode(value).into();
        }
        let body = body.to_string();
        let mut stream = TcpStream::connect(self.etcd_address()).await?;
        let request =
            format!("POST /v3/kv/{method} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).await?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await?;
        ensure!(answer.split(' ').nth(1) == Some("200"), "{answer}");
        Ok(())
    }
}
