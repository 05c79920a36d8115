//! Reads manifests as kubectl does.

use std::fmt;
use std::io::Read;

use kube::api::GroupVersionKind;
use serde_json::Value;

/// The most bytes of one file.
const MAX_BYTES: u64 = 32 << 20;

/// One object of a manifest, checked as far as is possible without an API server.
#[derive(Debug, Clone)]
pub struct Document {
    place: String,
    /// Its `apiVersion` and `kind`.
    pub kind: GroupVersionKind,
    /// Its name.
    pub name: String,
    /// Its namespace, if it names one.
    pub namespace: Option<String>,
    /// As written, so that the API server sees and refuses misspelt fields.
    pub body: Value,
}

/// Where it is and what it is, for an error.
impl fmt::Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} {:?}", self.place, self.kind.kind, self.name)
    }
}

/// What is wrong with a manifest, and where.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ManifestError {
    /// The file, the document and the line.
    pub place: String,
    /// What is wrong.
    pub cause: String,
}

/// Reads and parses a file. Errors start with its `name`.
pub fn read(name: &str, file: impl Read) -> Result<Vec<Document>, ManifestError> {
    let (fail, mut bytes) = (|cause: String| ManifestError { place: name.into(), cause }, Vec::new());
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| fail(error.to_string()))? as u64
        > MAX_BYTES
    {
        return Err(fail(format!("it is larger than {} MiB; split it", MAX_BYTES >> 20)));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => parse(&format!("{name}: "), &text),
        (text, encoding, true) => {
            let line = text.lines().position(|line| line.contains('\u{fffd}')).unwrap_or(0) + 1;
            Err(fail(format!("line {line} is not {} text; save the file as UTF-8", encoding.name())))
        }
    }
}

/// Parses YAML documents or JSON values. Empty documents are skipped, and lists are flattened. Errors start with `source`.
pub fn parse(source: &str, text: &str) -> Result<Vec<Document>, ManifestError> {
    let mut documents = Vec::new();
    let mut number = 0;
    for (line, text) in split(text) {
        let place = |number: usize| format!("{source}document {number} (line {line})");
        let values =
            values(line, &text).map_err(|cause| ManifestError { place: place(number + 1), cause })?;
        for value in values.into_iter().filter(|value| !value.is_null()) {
            number += 1;
            collect(place(number), value, &mut documents)?;
        }
    }
    Ok(documents)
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

fn collect(place: String, mut body: Value, documents: &mut Vec<Document>) -> Result<(), ManifestError> {
    let fail = |cause: String| ManifestError { place: place.clone(), cause };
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
