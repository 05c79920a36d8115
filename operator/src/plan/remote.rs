//! The real API server, which is only read and asked for dry runs.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Result, anyhow};
use http::Method;
use http::header::{ACCEPT, CONTENT_TYPE};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use shoal_actors::Resource;
use tokio::time::timeout;

use super::snapshot::text;

/// Longer than the API server waits for a webhook.
const TIMEOUT: Duration = Duration::from_secs(45);
const PAGE_SIZE: usize = 2000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const JSON: &str = "application/json";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// Which objects of a resource to read.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Scope {
    All,
    Named(String),
    Labels(String),
    Fields(String),
}

/// A read.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Query {
    pub resource: Resource,
    /// Empty for the cluster scope, or for all namespaces.
    pub namespace: String,
    pub scope: Scope,
    /// Whether more than the metadata is wanted.
    pub is_whole: bool,
}

/// A write, for a dry run.
pub enum Write<'a> {
    Create(&'a Value),
    Patch { name: &'a str, content_type: &'static str, body: &'a Value },
    Apply { name: &'a str, manager: &'a str, body: &'a Value },
    Delete { name: &'a str, options: &'a Value },
}

pub struct Remote {
    client: kube::Client,
    asked: RefCell<HashSet<Query>>,
    /// What could not be found out.
    gaps: RefCell<BTreeSet<String>>,
    /// The first request that got no answer.
    failure: RefCell<Option<String>>,
}

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    metadata: Value,
    items: Option<Vec<Box<RawValue>>>,
}

impl Remote {
    pub fn new(config: kube::Config) -> Result<Self> {
        let (asked, gaps, failure) = Default::default();
        Ok(Self { client: crate::config::kubeconfig::client(config)?, asked, gaps, failure })
    }

    /// The namespace that the caller works in.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The JSON of the objects that `query` finds, or none if it was asked before. `None` if they cannot be read.
    pub async fn read_once(&self, query: &Query) -> Option<Vec<Box<RawValue>>> {
        let wider = Query { scope: Scope::All, ..query.clone() };
        if self.asked.borrow().contains(&wider) || !self.asked.borrow_mut().insert(query.clone()) {
            return Some(Vec::new());
        }
        self.read(query).await
    }

    /// The JSON of the objects that `query` finds. `None` if they cannot be read, which makes the answer partial.
    pub async fn read(&self, query: &Query) -> Option<Vec<Box<RawValue>>> {
        match self.try_read(query).await {
            Ok(found) => Some(found),
            Err(status) if status["code"] == 404 => Some(Vec::new()),
            Err(status) => {
                let place = if query.namespace.is_empty() {
                    String::new()
                } else {
                    format!(" in namespace {}", query.namespace)
                };
                let why = if status["code"] == 403 { "this user may not" } else { text(&status["message"]) };
                self.note_gap(format!("cannot read {}{place}: {why}", query.resource));
                None
            }
        }
    }

    /// The same, or the `Status` of the refusal.
    pub async fn try_read(
        &self,
        Query { resource, namespace, scope, is_whole }: &Query,
    ) -> Result<Vec<Box<RawValue>>, Value> {
        let selector = match scope {
            Scope::Named(name) => {
                let accept = if *is_whole { JSON } else { METADATA };
                return Ok(vec![
                    self.send(Method::GET, path(resource, namespace, name), (ACCEPT, accept), None).await?,
                ]);
            }
            Scope::All => String::new(),
            Scope::Labels(labels) => format!("&labelSelector={}", escape(labels)),
            Scope::Fields(fields) => format!("&fieldSelector={}", escape(fields)),
        };
        let (mut found, mut next) = (Vec::new(), String::new());
        loop {
            let uri = format!(
                "{}?limit={PAGE_SIZE}&continue={}{selector}",
                path(resource, namespace, ""),
                escape(&next)
            );
            let page: Page = self
                .send(Method::GET, uri, (ACCEPT, if *is_whole { JSON } else { METADATA_LIST }), None)
                .await?;
            found.extend(page.items.into_iter().flatten());
            next = text(&page.metadata["continue"]).to_owned();
            if next.is_empty() {
                return Ok(found);
            }
        }
    }

    /// What the API server would store, or the `Status` of its refusal. This is the only place that sends anything but a GET.
    pub async fn dry_run(
        &self,
        resource: &Resource,
        namespace: &str,
        write: Write<'_>,
    ) -> Result<Value, Value> {
        let mut query = "dryRun=All&fieldValidation=Strict".to_owned();
        let (method, name, content_type, mut body) = match write {
            Write::Create(body) => (Method::POST, "", JSON, body.clone()),
            Write::Patch { name, content_type, body } => (Method::PATCH, name, content_type, body.clone()),
            Write::Apply { name, manager, body } => {
                query += &format!("&force=true&fieldManager={}", escape(manager));
                (Method::PATCH, name, "application/apply-patch+yaml", body.clone())
            }
            Write::Delete { name, options } => (Method::DELETE, name, JSON, options.clone()),
        };
        // The API server takes the options of a deletion from its body, and then ignores the query.
        if method == Method::DELETE {
            body["dryRun"] = json!(["All"]);
        }
        let uri = format!("{}?{query}", path(resource, namespace, name));
        self.send(method, uri, (CONTENT_TYPE, content_type), Some(&body)).await
    }

    /// The dry run of a creation, as if no object had that name yet.
    pub async fn dry_run_as_new(
        &self,
        resource: &Resource,
        namespace: &str,
        body: &Value,
    ) -> Result<Value, Value> {
        let answer = self.dry_run(resource, namespace, Write::Create(body)).await;
        if !answer.as_ref().is_err_and(|status| status["reason"] == "AlreadyExists") {
            return answer;
        }
        let mut renamed = body.clone();
        (renamed["metadata"]["name"], renamed["metadata"]["generateName"]) = (Value::Null, "plan-".into());
        let mut stored = self.dry_run(resource, namespace, Write::Create(&renamed)).await?;
        (stored["metadata"]["name"], stored["metadata"]["generateName"]) =
            (body["metadata"]["name"].clone(), Value::Null);
        Ok(stored)
    }

    pub fn note_gap(&self, gap: String) {
        self.gaps.borrow_mut().insert(gap);
    }

    pub fn gaps(&self) -> Vec<String> {
        self.gaps.borrow().iter().cloned().collect()
    }

    /// Fails once a request has gone unanswered, since a prediction would then rest on nothing.
    pub fn check(&self) -> Result<()> {
        self.failure
            .borrow()
            .as_ref()
            .map_or(Ok(()), |why| Err(anyhow!("the API server does not answer: {why}")))
    }

    async fn send<T: serde::de::DeserializeOwned>(
        &self,
        method: Method,
        uri: String,
        (header, value): (http::HeaderName, &str),
        body: Option<&Value>,
    ) -> Result<T, Value> {
        let unanswered =
            |why: String| json!({"code": 503, "message": self.failure.borrow_mut().get_or_insert(why)});
        if self.check().is_err() {
            return Err(unanswered(String::new()));
        }
        let request = http::Request::builder().method(method).uri(uri).header(header, value);
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes());
        let request = request.map_err(|error| json!({"code": 400, "message": error.to_string()}))?;
        match timeout(TIMEOUT, self.client.request_text(request)).await {
            Ok(Ok(text)) => serde_json::from_str(&text)
                .map_err(|error| json!({"code": 502, "message": error.to_string()})),
            Ok(Err(kube::Error::Api(status))) => Err(json!(status)),
            Ok(Err(error)) => Err(unanswered(error.to_string())),
            Err(_) => Err(unanswered(format!("nothing came within {TIMEOUT:?}"))),
        }
    }
}

/// Whether RBAC refused a request, which says nothing about what admission would do.
pub fn is_unauthorized(status: &Value) -> bool {
    status["code"] == 403 && text(&status["message"]).contains("forbidden: User \"")
}

fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, ESCAPED)
}

fn path(resource: &Resource, namespace: &str, name: &str) -> String {
    let mut path =
        format!("/{}/{}", if resource.group().is_empty() { "api" } else { "apis" }, resource.api_version());
    if resource.is_namespaced() && !namespace.is_empty() {
        path += &format!("/namespaces/{}", escape(namespace));
    }
    path += &format!("/{}", resource.plural());
    if !name.is_empty() {
        path += &format!("/{}", escape(name));
    }
    path
}
