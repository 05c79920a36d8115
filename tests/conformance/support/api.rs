//! Requests and waits, on plain JSON, through the client that the scenarios were given.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use serde_json::{Value, json};
use shoal_harness::{Kind, name};
use shoal_sandbox::eventually;

use super::{expect, items};

/// The label that tells, in a list of all namespaces, which scenario created an object.
const MARK: &str = "scenario";

/// The objects of one kind in one namespace.
#[derive(Clone)]
pub struct Collection {
    pub(super) client: kube::Client,
    pub(super) path: String,
    pub(super) limit: Duration,
    cluster_path: String,
    mark: String,
}

/// One object, or one of its subresources.
#[derive(Clone)]
pub struct Object {
    pub collection: Collection,
    pub name: String,
}

fn has_code(error: &anyhow::Error, code: u16) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == code)
}

/// Fails unless the API server refused a request with this code, and with `why` in its answer.
pub fn refused<T>(outcome: Result<T>, code: u16, why: &str) -> Result<()> {
    match outcome {
        Ok(_) => bail!("a request succeeded that should get {code} for {why:?}"),
        Err(error) if has_code(&error, code) && format!("{:?}", error.root_cause()).contains(why) => Ok(()),
        Err(error) => Err(error),
    }
}

impl Collection {
    pub(super) fn new<K: Kind>(client: &kube::Client, namespace: Option<&str>, mark: &str) -> Self {
        let (path, cluster_path) = (K::url_path(&(), namespace), K::url_path(&(), None));
        Self {
            client: client.clone(),
            path,
            cluster_path,
            mark: mark.into(),
            limit: Duration::from_secs(120),
        }
    }

    /// Sets the limit of waits, where upstream's is part of the requirement.
    pub fn within(&self, seconds: u64) -> Self {
        Self { limit: Duration::from_secs(seconds), ..self.clone() }
    }

    pub fn named(&self, name: &str) -> Object {
        Object { collection: self.clone(), name: name.into() }
    }

    pub(super) async fn send(&self, method: Method, path: &str, format: &str, body: &Value) -> Result<Value> {
        let request = http::Request::builder().method(&method).uri(path);
        let request = request.header("content-type", format!("application/{format}"));
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        self.client.request(request.body(body)?).await.with_context(|| format!("{method} {path}"))
    }

    pub async fn create(&self, mut object: Value) -> Result<Object> {
        object["metadata"]["labels"][MARK] = self.mark.as_str().into();
        Ok(self.named(name(&self.send(Method::POST, &self.path, "json", &object).await?)))
    }

    /// All the objects, sorted by name.
    pub async fn list(&self) -> Result<Vec<Value>> {
        self.list_at(&self.path).await
    }

    /// The objects in any namespace that have this label.
    pub async fn labelled(&self, key: &str, value: &str) -> Result<Vec<Value>> {
        self.list_at(&format!("{}?labelSelector={key}%3D{value}", self.cluster_path)).await
    }

    async fn list_at(&self, path: &str) -> Result<Vec<Value>> {
        Ok(items(&self.send(Method::GET, path, "json", &Value::Null).await?["items"]).to_vec())
    }

    /// Fails unless a list of all namespaces has `count` objects that the scenario created.
    pub async fn expect_listed(&self, count: usize) -> Result<()> {
        let found = self.labelled(MARK, &self.mark).await?.len();
        ensure!(found == count, "{} lists {found} and not {count}", self.cluster_path);
        Ok(())
    }

    /// Deletes the objects that the scenario created here, in one request.
    pub async fn delete_created(&self, options: Value) -> Result<()> {
        let path = format!("{}?labelSelector={MARK}%3D{}", self.path, self.mark);
        self.send(Method::DELETE, &path, "json", &options).await.map(drop)
    }

    /// Fails unless there are now exactly `count` objects, which all fit `pattern`.
    pub async fn expect(&self, count: usize, pattern: &Value) -> Result<Vec<Value>> {
        let objects = self.list().await?;
        ensure!(objects.len() == count, "{} has {} and not {count}", self.path, objects.len());
        objects.iter().try_for_each(|it| expect(it, pattern).with_context(|| name(it).to_owned()))?;
        Ok(objects)
    }

    /// Waits until that is so.
    pub async fn wait(&self, count: usize, pattern: &Value) -> Result<Vec<Value>> {
        self.until(async || self.expect(count, pattern).await).await
    }

    pub async fn emptied(&self) -> Result<()> {
        self.wait(0, &json!({})).await.map(drop)
    }

    /// Waits until `check` succeeds.
    pub async fn until<T>(&self, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        Ok(eventually(&self.path, self.limit, check).await?)
    }
}

impl Object {
    pub fn within(&self, seconds: u64) -> Self {
        self.collection.within(seconds).named(&self.name)
    }

    /// A subresource, such as `status`.
    pub fn part(&self, subresource: &str) -> Self {
        self.collection.named(&format!("{}/{subresource}", self.name))
    }

    async fn send(&self, method: Method, format: &str, body: &Value) -> Result<Value> {
        self.collection.send(method, &format!("{}/{}", self.collection.path, self.name), format, body).await
    }

    pub async fn get(&self) -> Result<Value> {
        self.send(Method::GET, "json", &Value::Null).await
    }

    pub async fn put(&self, object: &Value) -> Result<Value> {
        self.send(Method::PUT, "json", object).await
    }

    /// Sends a strategic merge patch.
    pub async fn patch(&self, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, "strategic-merge-patch+json", patch).await
    }

    /// Sends a merge patch, which replaces lists.
    pub async fn merge(&self, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, "merge-patch+json", patch).await
    }

    /// Reads, edits and writes the object. Like upstream's client, it gives up at the fifth conflict.
    pub async fn update(&self, edit: impl Fn(&mut Value)) -> Result<Value> {
        for _ in 0..5 {
            let mut object = self.get().await?;
            edit(&mut object);
            match self.put(&object).await {
                Err(error) if has_code(&error, 409) => tokio::time::sleep(Duration::from_millis(10)).await,
                outcome => return outcome,
            }
        }
        bail!("five updates of {}/{} met a conflict", self.collection.path, self.name)
    }

    /// Tells the simulated node what a pod's containers do, unless a controller has deleted the pod already.
    pub async fn steer(&self, annotations: Value) -> Result<()> {
        let outcome = self.merge(&json!({"metadata": {"annotations": annotations}})).await;
        outcome.map(drop).or_else(|error| if has_code(&error, 404) { Ok(()) } else { Err(error) })
    }

    pub async fn delete(&self) -> Result<()> {
        self.delete_with(Value::Null).await
    }

    pub async fn delete_with(&self, options: Value) -> Result<()> {
        self.send(Method::DELETE, "json", &options).await.map(drop)
    }

    pub async fn evict(&self) -> Result<()> {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.name}});
        self.part("eviction").send(Method::POST, "json", &eviction).await.map(drop)
    }

    /// Fails unless the object fits `pattern` now.
    pub async fn expect(&self, pattern: &Value) -> Result<Value> {
        let object = self.get().await?;
        expect(&object, pattern).with_context(|| self.name.clone())?;
        Ok(object)
    }

    /// Waits until it does.
    pub async fn wait(&self, pattern: &Value) -> Result<Value> {
        self.collection.until(async || self.expect(pattern).await).await
    }

    /// Waits for a status that describes the latest spec, and fits `status`.
    pub async fn reports(&self, status: Value) -> Result<Value> {
        let pattern = json!({"status": status});
        let check = async || {
            let object = self.expect(&pattern).await?;
            expect(&object["status"], &json!({"observedGeneration": object["metadata"]["generation"]}))?;
            Ok(object)
        };
        self.collection.until(check).await
    }

    pub async fn gone(&self) -> Result<()> {
        let check = async || refused(self.get().await, 404, "not found");
        self.collection.until(check).await.with_context(|| format!("{} did not go", self.name))
    }
}
