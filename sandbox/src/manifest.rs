//! Reads manifests as kubectl does, and applies them.

use std::{collections::HashMap, fs, path::Path, time::Duration};

use kube::{
    Api, Client,
    api::{DynamicObject, GroupVersionKind, Patch, PatchParams},
    discovery::{self, ApiCapabilities, ApiResource, Scope},
};
use serde_json::Value;

use crate::{Error, Result, error::ActionContext};

/// The objects of a YAML or JSON file, checked as far as is possible without an API server.
#[derive(Debug, Clone)]
pub struct Manifest(Vec<Document>);

#[derive(Debug, Clone)]
struct Document {
    place: String,
    kind: GroupVersionKind,
    name: String,
    namespace: Option<String>,
    /// As written, so that the API server sees and refuses misspelt fields.
    body: Value,
}

impl Manifest {
    /// Reads and parses a file. Errors start with its path.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = fs::read_to_string(path).during(format_args!("read {}", path.display()))?;
        Self::parse_from(&format!("{}: ", path.display()), &text)
    }

    /// Parses YAML documents or JSON values. Empty documents are skipped, and lists are flattened.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_from("", text)
    }

    /// The objects, in the order written.
    pub fn objects(&self) -> impl ExactSizeIterator<Item = &Value> {
        self.0.iter().map(|document| &document.body)
    }

    fn parse_from(source: &str, text: &str) -> Result<Self> {
        let mut documents = Vec::new();
        let mut number = 0;
        for (line, text) in split(text) {
            let place = |number: usize| format!("{source}document {number} (line {line})");
            let values =
                values(line, &text).map_err(|cause| Error::Manifest { place: place(number + 1), cause })?;
            for value in values.into_iter().filter(|value| !value.is_null()) {
                number += 1;
                collect(place(number), value, &mut documents)?;
            }
        }
        Ok(Self(documents))
    }

    pub(crate) async fn apply(&self, client: &Client, namespace: &str) -> Result<Vec<DynamicObject>> {
        let params = PatchParams::apply("shoal-sandbox").force();
        let mut resources = HashMap::new();
        let mut applied = Vec::new();
        for Document { place, kind, name, namespace: own_namespace, body } in &self.0 {
            let fail = |cause| Error::Manifest { place: format!("{place}, {} {name:?}", kind.kind), cause };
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

fn describe(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => other.to_string(),
    }
}

/// Cuts text at YAML's document markers, giving each part with the number of its first line.
fn split(text: &str) -> Vec<(usize, String)> {
    let mut parts: Vec<(usize, String)> = Vec::new();
    for (index, line) in text.lines().enumerate() {
        // Files joined with `cat` may each bring a byte order mark.
        let line = line.trim_start_matches('\u{feff}');
        let marker =
            line.strip_prefix("---").is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t']));
        match parts.last_mut() {
            Some((_, part)) if !marker => part.extend([line, "\n"]),
            _ => parts.push((index + 1, format!("{line}\n"))),
        }
    }
    parts
}

fn values(first_line: usize, text: &str) -> Result<Vec<Value>, String> {
    if let Ok(json) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(json);
    }
    let yaml = |text: &str| {
        let mut options = serde_saphyr::Options::default();
        // `defaultMode: 0644` is octal to kubectl. A snippet in an error could show a Secret.
        (options.legacy_octal_numbers, options.with_snippet) = (true, false);
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| error.to_string())
    };
    // Parsing again behind blank lines makes the error's position count from the top of the file.
    yaml(text).or_else(|_| yaml(&("\n".repeat(first_line - 1) + text)))
}

fn collect(place: String, mut body: Value, documents: &mut Vec<Document>) -> Result<()> {
    let fail = |cause: String| Error::Manifest { place: place.clone(), cause };
    if !body.is_object() {
        return Err(fail("not a Kubernetes object, which is a map with `apiVersion` and `kind`".into()));
    }
    let text = |value: &Value, field: &str| match value {
        Value::String(text) if !text.is_empty() => Ok(text.clone()),
        Value::Null | Value::String(_) => Err(fail(format!("`{field}` is missing"))),
        _ => Err(fail(format!("`{field}` must be a string; put it in quotes"))),
    };
    let kind = text(&body["kind"], "kind")?;
    if kind == "List" || (kind.ends_with("List") && body["items"].is_array()) {
        let items: Option<Vec<Value>> = serde_json::from_value(body["items"].take())
            .map_err(|_| fail("`items` must be a list".into()))?;
        let mut items = items.into_iter().flatten().zip(1..);
        return items
            .try_for_each(|(item, number)| collect(format!("{place}, item {number}"), item, documents));
    }
    let api_version = text(&body["apiVersion"], "apiVersion")?;
    let (group, version) = api_version.split_once('/').unwrap_or(("", &api_version));
    let name = text(&body["metadata"]["name"], "metadata.name")?;
    let namespace = match &body["metadata"]["namespace"] {
        unset if unset.is_null() || unset == "" => None,
        set => Some(text(set, "metadata.namespace")?),
    };
    // These become parts of a URL, where such characters would address some other object.
    for part in [group, version, &name, namespace.as_deref().unwrap_or_default()] {
        if part.contains(['/', '?', '#', '%', ' ']) {
            return Err(fail(format!("{part:?} is not a valid name")));
        }
    }
    documents.push(Document {
        kind: GroupVersionKind::gvk(group, version, &kind),
        place,
        name,
        namespace,
        body,
    });
    Ok(())
}
