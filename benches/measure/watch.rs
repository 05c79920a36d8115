//! A watch that decodes only a few fields, so that measuring costs little CPU.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{AsyncBufReadExt, TryStreamExt};
use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shoal_harness::Cluster;
use tokio::sync::mpsc;

/// One change of an object, of which `T` decodes what it needs.
#[derive(Deserialize)]
pub struct WatchEvent<T> {
    /// `ADDED`, `MODIFIED` or `DELETED`.
    #[serde(rename = "type")]
    pub kind: String,
    pub object: T,
    #[serde(skip, default = "Instant::now")]
    pub seen: Instant,
}

/// Every change of a resource from now on.
pub struct Watch<T>(mpsc::UnboundedReceiver<Result<WatchEvent<T>>>);

impl<T: DeserializeOwned + Send + 'static> Watch<T> {
    pub async fn start(cluster: &Cluster, path: &'static str) -> Result<Self> {
        let list = cluster.request(Method::GET, &format!("{path}?limit=1"), None).await?;
        let version =
            list["metadata"]["resourceVersion"].as_str().context("a list without a version")?.into();
        let (client, (sender, receiver)) = (cluster.client(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            if let Err(error) = follow(client, path, version, &sender).await {
                let _ = sender.send(Err(error.context(format!("the watch of {path} failed"))));
            }
        });
        Ok(Self(receiver))
    }

    /// Fails if nothing happens for so long that the manager must be stuck. Safe to cancel.
    pub async fn next(&mut self) -> Result<WatchEvent<T>> {
        let next = tokio::time::timeout(Duration::from_secs(300), self.0.recv()).await;
        next.context("nothing has changed for five minutes")?.context("the watch ended")?
    }
}

async fn follow<T: DeserializeOwned>(
    client: kube::Client,
    path: &str,
    mut version: String,
    sender: &mpsc::UnboundedSender<Result<WatchEvent<T>>>,
) -> Result<()> {
    // The API server ends a watch that falls behind, so resume from the last line.
    while !sender.is_closed() {
        let request =
            http::Request::get(format!("{path}?watch&resourceVersion={version}")).body(Vec::new())?;
        let mut lines = std::pin::pin!(client.request_stream(request).await?.lines());
        let mut last = None;
        while let Ok(Some(line)) = lines.try_next().await {
            ensure!(!line.starts_with(r#"{"type":"ERROR""#), "{line}");
            let _ = sender.send(Ok(serde_json::from_str(&line)?));
            last = Some(line);
        }
        if let Some(line) = last {
            let change: serde_json::Value = serde_json::from_str(&line)?;
            version = change["object"]["metadata"]["resourceVersion"].as_str().context("no version")?.into();
        }
    }
    Ok(())
}
