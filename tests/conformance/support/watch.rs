//! Follows a collection, so that a scenario sees every state and not only those that a poll would hit.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::stream::{self, LocalBoxStream};
use futures::{AsyncBufReadExt, StreamExt};
use http::Method;
use serde_json::{Value, json};
use shoal_harness::name;
use tokio::time::timeout;

use super::{Collection, fits, items};

/// The changes to a collection since the watch was made.
pub struct Watch {
    pub collection: Collection,
    revision: Value,
    lines: LocalBoxStream<'static, std::io::Result<String>>,
    objects: BTreeMap<String, Value>,
}

impl Collection {
    pub async fn watch(&self) -> Result<Watch> {
        let mut list = self.send(Method::GET, &self.path, "json", &Value::Null).await?;
        let objects = items(&list["items"]).iter().map(|it| (name(it).to_owned(), it.clone())).collect();
        let revision = list["metadata"]["resourceVersion"].take();
        Ok(Watch { collection: self.clone(), revision, lines: stream::empty().boxed_local(), objects })
    }
}

impl Watch {
    /// The next event, with its `type` and `object`.
    pub async fn next(&mut self) -> Result<Value> {
        let line = loop {
            if let Some(line) = self.lines.next().await {
                break line?;
            }
            let revision = self.revision.as_str().context("no resourceVersion")?;
            let path = format!("{}?watch=true&resourceVersion={revision}", self.collection.path);
            let request = http::Request::get(path).body(Vec::new())?;
            self.lines = self.collection.client.request_stream(request).await?.lines().boxed_local();
        };
        let event: Value = serde_json::from_str(&line)?;
        let object = &event["object"];
        ensure!(event["type"] != "ERROR", "the watch of {} failed: {object}", self.collection.path);
        self.revision = object["metadata"]["resourceVersion"].clone();
        if event["type"] == "DELETED" {
            self.objects.remove(name(object));
        } else {
            self.objects.insert(name(object).to_owned(), object.clone());
        }
        Ok(event)
    }

    /// Gives `done` each event, and all the objects after it, until it returns true or fails.
    pub async fn follow(
        &mut self,
        what: &str,
        mut done: impl FnMut(&Value, &[&Value]) -> Result<bool>,
    ) -> Result<Value> {
        let (path, limit) = (self.collection.path.clone(), self.collection.limit);
        let follow = async {
            loop {
                let mut event = self.next().await?;
                if done(&event, &Vec::from_iter(self.objects.values()))? {
                    return Ok(event["object"].take());
                }
            }
        };
        timeout(limit, follow).await.with_context(|| format!("{path} did not show {what} in {limit:?}"))?
    }

    /// Skips to an event of this type whose object fits `pattern`, and returns that object.
    pub async fn sees(&mut self, kind: &str, pattern: &Value) -> Result<Value> {
        let wanted = json!({"type": kind, "object": pattern});
        self.follow(&wanted.to_string(), |event, _| Ok(fits(event, &wanted))).await
    }

    /// Fails unless the next events of this type are about these objects, in this order.
    pub async fn sees_in_order(&mut self, kind: &str, names: &[&str]) -> Result<()> {
        for wanted in names {
            let object = self.sees(kind, &json!({})).await?;
            ensure!(name(&object) == *wanted, "{} was {kind} before {wanted}", name(&object));
        }
        Ok(())
    }

    /// Fails if an event that fits `pattern` has come, or comes in this many seconds.
    pub async fn never(&mut self, seconds: u64, pattern: Value) -> Result<()> {
        let forbidden = async {
            loop {
                let event = self.next().await?;
                if fits(&event, &pattern) {
                    bail!("{} had the event {pattern}", name(&event["object"]));
                }
            }
        };
        timeout(Duration::from_secs(seconds), forbidden).await.unwrap_or(Ok(()))
    }
}
