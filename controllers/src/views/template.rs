//! What a view keeps of a pod template. The template itself stays in its object's JSON.

use serde::Deserialize;
use shoal_actors::Labels;

/// A pod template, as far as plans read it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct TemplateView {
    /// Its metadata.
    pub metadata: TemplateMeta,
}

/// A pod template's metadata.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct TemplateMeta {
    /// The labels that its pods get.
    pub labels: Labels,
}
