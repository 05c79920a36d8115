//! The answers of an API server that has yet to load some of its APIs.

use serde_json::Value;

/// API groups that a [`Proxy`](super::Proxy) hides.
#[derive(Clone, Debug, Default)]
pub struct HiddenApis {
    /// These are missing from discovery, and their requests get a 404.
    pub unloaded: Vec<String>,
    /// These are only missing from discovery.
    pub unlisted: Vec<String>,
}

impl HiddenApis {
    pub(super) fn is_empty(&self) -> bool {
        self.unloaded.is_empty() && self.unlisted.is_empty()
    }

    pub(super) fn refuses(&self, path: &str) -> bool {
        let group = path.strip_prefix("/apis/").and_then(|rest| rest.split('/').next());
        self.unloaded.iter().any(|unloaded| Some(unloaded.as_str()) == group)
    }

    /// Takes the groups out of an answer of aggregated discovery.
    pub(super) fn filter(&self, answer: &[u8]) -> serde_json::Result<String> {
        let mut discovery: Value = serde_json::from_slice(answer)?;
        if let Some(groups) = discovery.get_mut("items").and_then(Value::as_array_mut) {
            let hidden = || self.unloaded.iter().chain(&self.unlisted);
            groups.retain(|group| !hidden().any(|name| group["metadata"]["name"] == **name));
        }
        Ok(discovery.to_string())
    }
}
