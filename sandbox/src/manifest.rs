//! Applies manifests as kubectl does.

use std::{collections::HashMap, fs, path::Path, time::Duration};

use kube::{
    Api, Client,
    api::{DynamicObject, GroupVersionKind, Patch, PatchParams},
    discovery::{self, ApiCapabilities, ApiResource, Scope},
};
use serde_json::Value;
use shoal_connection::manifest::{self, Document, ManifestError};

use crate::{Error, Result, error::ActionContext};

/// The objects of a YAML or JSON file, checked as far as is possible without an API server.
#[derive(Debug, Clone)]
pub struct Manifest(Vec<Document>);

impl Manifest {
    /// Reads and parses a file. Errors start with its path.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = fs::File::open(path).during(format_args!("read {}", path.display()))?;
        manifest::read(&path.display().to_string(), file).map(Self).map_err(invalid)
    }

    /// Parses YAML documents or JSON values. Empty documents are skipped, and lists are flattened.
    pub fn parse(text: &str) -> Result<Self> {
        manifest::parse("", text).map(Self).map_err(invalid)
    }

    /// The objects, in the order written.
    pub fn objects(&self) -> impl ExactSizeIterator<Item = &Value> {
        self.0.iter().map(|document| &document.body)
    }

    pub(crate) async fn apply(&self, client: &Client, namespace: &str) -> Result<Vec<DynamicObject>> {
        let params = PatchParams::apply("shoal-sandbox").force();
        let mut resources = HashMap::new();
        let mut applied = Vec::new();
        for document @ Document { kind, name, namespace: own_namespace, body, .. } in &self.0 {
            let fail = |cause| Error::Manifest { place: document.to_string(), cause };
            if !resources.contains_key(kind) {
                resources.insert(kind, self.discover(client, kind).await.map_err(fail)?);
            }
            let (resource, capabilities) = &resources[kind];
            let api: Api<DynamicObject> = match capabilities.scope {
                Scope::Cluster => Api::all_with(client.clone(), resource),
                Scope::Namespaced => Api::namespaced_with(
                    client.clone(),
                    own_namespace.as_deref().unwrap_or(namespace),
                    resource,
                ),
            };
            let outcome = api.patch(name, &params, &Patch::Apply(body)).await;
            applied.push(outcome.map_err(|error| fail(describe(error)))?);
        }
        Ok(applied)
    }

    async fn discover(
        &self,
        client: &Client,
        kind: &GroupVersionKind,
    ) -> Result<(ApiResource, ApiCapabilities), String> {
        // A kind whose definition was only just applied takes a moment to be served.
        let defined_here = self.objects().any(|object| object["spec"]["names"]["kind"] == kind.kind);
        let mut retries = 0..if defined_here { 300 } else { 10 };
        loop {
            match discovery::pinned_kind(client, kind).await {
                Ok(found) => return Ok(found),
                Err(kube::Error::Api(status)) if status.code != 404 => return Err(status.message),
                Err(kube::Error::Api(_) | kube::Error::Discovery(_)) if retries.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                Err(kube::Error::Api(_) | kube::Error::Discovery(_)) => {
                    let version = kind.api_version();
                    return Err(format!(
                        "{version} has no such kind; check the spelling, or apply its CRD first"
                    ));
                }
                Err(other) => return Err(other.to_string()),
            }
        }
    }
}

fn invalid(ManifestError { place, cause }: ManifestError) -> Error {
    Error::Manifest { place, cause }
}

fn describe(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => other.to_string(),
    }
}
