//! OpenAPI v3 schemas, and the CEL types that Kubernetes gives them.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use shoal_actors::Resource;

use super::types::{MAX_DEPTH, Type};

/// The schemas of one API version.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OpenApiDocument {
    components: Components,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Components {
    schemas: HashMap<String, Schema>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Schema {
    #[serde(rename = "$ref")]
    reference: Option<String>,
    all_of: Vec<Schema>,
    #[serde(rename = "type")]
    kind: String,
    format: String,
    properties: HashMap<String, Schema>,
    items: Option<Box<Schema>>,
    additional_properties: Option<AdditionalProperties>,
    #[serde(rename = "x-kubernetes-int-or-string")]
    int_or_string: bool,
    #[serde(rename = "x-kubernetes-preserve-unknown-fields")]
    open: bool,
    #[serde(rename = "x-kubernetes-embedded-resource")]
    embedded: bool,
    #[serde(rename = "x-kubernetes-group-version-kind")]
    describes: Vec<GroupVersionKind>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum AdditionalProperties {
    Of(Box<Schema>),
    Any(IgnoredAny),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupVersionKind {
    group: String,
    version: String,
    kind: String,
}

/// An object with named fields. Their types are worked out on demand, as a schema may refer to itself.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    document: &'a OpenApiDocument,
    schema: &'a Schema,
    is_root: bool,
}

impl OpenApiDocument {
    /// The type of the objects of `resource`, if it is described here.
    pub fn root(&self, resource: &Resource) -> Option<Type<'_>> {
        let is_it = |described: &GroupVersionKind| {
            [&described.group, &described.version, &described.kind].map(String::as_str)
                == [resource.group(), resource.version(), resource.kind()].map(|described| described.as_str())
        };
        let schema = self.components.schemas.values().find(|it| it.describes.iter().any(is_it))?;
        Some(Type::Object(Fields { document: self, schema, is_root: true }))
    }

    fn type_of<'a>(&'a self, schema: &'a Schema, depth: usize) -> Type<'a> {
        if depth > MAX_DEPTH || schema.int_or_string || schema.format == "int-or-string" {
            return Type::Dyn;
        }
        let inner = |schema| self.type_of(schema, depth + 1);
        if let Some(path) = [schema].into_iter().chain(&schema.all_of).find_map(|it| it.reference.as_ref()) {
            let name = path.trim_start_matches("#/components/schemas/");
            return self.components.schemas.get(name).map_or(Type::Dyn, inner);
        }
        match (schema.kind.as_str(), schema.format.as_str()) {
            ("array", _) => Type::list(schema.items.as_deref().map_or(Type::Dyn, inner)),
            ("object", _) => match &schema.additional_properties {
                Some(AdditionalProperties::Of(values)) => Type::map(Type::String, inner(values)),
                None if !schema.properties.is_empty() => {
                    Type::Object(Fields { document: self, schema, is_root: schema.embedded })
                }
                _ => Type::Dyn,
            },
            ("string", "byte") => Type::Bytes,
            ("string", "duration") => Type::Duration,
            ("string", "date" | "date-time") => Type::Timestamp,
            ("string", _) => Type::String,
            ("boolean", _) => Type::Bool,
            ("integer", _) => Type::Int,
            ("number", _) => Type::Double,
            // Quantities are among these. KCM takes them for undefined, though a policy can read them.
            _ => Type::Dyn,
        }
    }
}

impl<'a> Fields<'a> {
    /// The type of a field, by its name in CEL. `None` if an object cannot have it.
    pub fn get(self, name: &str) -> Option<Type<'a>> {
        let properties = &self.schema.properties;
        match properties.get(name).or_else(|| properties.get(&unescape(name))) {
            Some(schema) => Some(self.document.type_of(schema, 0)),
            None => {
                let implied = self.is_root && ["apiVersion", "kind", "metadata"].contains(&name);
                (implied || self.schema.open).then_some(Type::Dyn)
            }
        }
    }
}

impl PartialEq for Fields<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.schema, other.schema)
    }
}

/// The property behind a name such as `a__dash__b`, or behind a reserved word such as `__namespace__`.
pub fn unescape(name: &str) -> String {
    let (mut plain, mut rest) = (String::new(), name);
    while let Some((head, tail)) = rest.split_once("__")
        && let Some((word, tail)) = tail.split_once("__")
    {
        plain += head;
        plain += match word {
            "dash" => "-",
            "dot" => ".",
            "slash" => "/",
            "underscores" => "__",
            reserved => reserved,
        };
        rest = tail;
    }
    plain + rest
}
