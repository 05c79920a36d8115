//! Converts custom resources between their versions.

use std::collections::{BTreeSet, VecDeque};

use kube::CustomResourceExt;
use serde_json::{Value, json};
use shoal_actors::sdk::Typed;
use shoal_actors::{Error, Resource};

struct Conversion {
    from: Resource,
    to: Resource,
    run: Box<dyn Fn(Value) -> Result<Value, Error> + Send + Sync>,
}

/// The conversions of a program. Between two versions that have none of their own, it goes by way of others.
#[derive(Default)]
pub struct Conversions(Vec<Conversion>);

impl Conversions {
    pub fn add<From: Typed + CustomResourceExt, To: Typed>(
        &mut self,
        convert: impl Fn(From) -> Result<To, Error> + Send + Sync + 'static,
    ) {
        let schema = json!(From::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
        let run = Box::new(move |mut json| {
            fill_required(&mut json, &schema);
            Ok(serde_json::to_value(convert(serde_json::from_value(json)?)?)?)
        });
        self.0.push(Conversion { from: Resource::of::<From>(), to: Resource::of::<To>(), run });
    }

    /// The names of the CRDs that they are for.
    pub fn crds(&self) -> BTreeSet<String> {
        self.0.iter().map(|it| it.from.to_string()).collect()
    }

    /// Whether an object of `kind` can be brought from one `apiVersion` to the other.
    pub fn connects(&self, kind: &str, from: &str, to: &str) -> bool {
        self.route(kind, from, to).is_some()
    }

    /// `object` in `api_version`. Of its metadata, only the annotations can change.
    pub fn convert(&self, mut object: Value, api_version: &str) -> Result<Value, String> {
        let text = |field: &str| object[field].as_str().unwrap_or_default().to_owned();
        let (kind, from) = (text("kind"), text("apiVersion"));
        let mut metadata = object.get("metadata").filter(|it| it.is_object()).cloned().unwrap_or(json!({}));
        let failed = |why: &dyn std::fmt::Display| {
            format!("cannot convert {kind} {} from {from} to {api_version}: {why}", metadata["name"])
        };
        let route = self.route(&kind, &from, api_version).filter(|_| object.is_object());
        let route = route.ok_or_else(|| failed(&"there is no such conversion"))?;
        object["metadata"] = metadata.clone();
        for conversion in route {
            object = (conversion.run)(object).map_err(|error| failed(&error))?;
            // One that starts from new metadata would drop the annotations in silence.
            if ["name", "namespace", "uid"].iter().any(|it| object["metadata"][it] != metadata[it]) {
                return Err(failed(&"the conversion must pass `metadata` on"));
            }
        }
        metadata["annotations"] = object["metadata"]["annotations"].take();
        object["metadata"] = metadata;
        Ok(object)
    }

    /// The `response` to the `request` of a review, without its `uid`.
    pub(super) fn respond(&self, request: &Value) -> Value {
        let wanted = request["desiredAPIVersion"].as_str().unwrap_or_default();
        let objects = request["objects"].as_array().into_iter().flatten();
        match objects.map(|it| self.convert(it.clone(), wanted)).collect::<Result<Vec<_>, _>>() {
            Ok(converted) => json!({"result": {"status": "Success"}, "convertedObjects": converted}),
            Err(message) => json!({"result": {"status": "Failure", "message": message}}),
        }
    }

    /// The shortest.
    fn route(&self, kind: &str, from: &str, to: &str) -> Option<Vec<&Conversion>> {
        let (mut open, mut seen) = (VecDeque::from([(from, Vec::new())]), BTreeSet::from([from]));
        while let Some((reached, route)) = open.pop_front() {
            if reached == to {
                return Some(route);
            }
            for next in
                self.0.iter().filter(|it| *it.from.api_version() == reached && *it.from.kind() == kind)
            {
                if *next.to.kind() == kind && seen.insert(next.to.api_version()) {
                    open.push_back((next.to.api_version(), [&route[..], &[next]].concat()));
                }
            }
        }
        None
    }
}

/// Gives each required field that `value` lacks the empty value of its type.
///
/// For a server-side apply, the API server converts what is left of an object without the fields of the last apply. It only looks at which
/// fields the result has.
fn fill_required(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(fields) => {
            for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                fields.entry(name).or_insert_with(|| empty_value(&schema["properties"][name]));
            }
            for (name, field) in fields {
                fill_required(
                    field,
                    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]),
                );
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill_required(item, &schema["items"])),
        _ => {}
    }
}

fn empty_value(schema: &Value) -> Value {
    match schema["type"].as_str() {
        _ if schema["enum"].is_array() => schema["enum"][0].clone(),
        _ if schema["format"] == "date-time" => json!("1970-01-01T00:00:00Z"),
        Some("object") => json!({}),
        Some("array") => json!([]),
        Some("boolean") => json!(false),
        Some("integer" | "number") => json!(0),
        _ => json!(""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From `v1` to `v2` and back, and from `v2` to `v3`, where the metadata of an object called `careless` is lost.
    fn conversions() -> Conversions {
        let step = |from, to: &'static str| Conversion {
            from: Resource::new("a.io", from, "Thing", "things", true),
            to: Resource::new("a.io", to, "Thing", "things", true),
            run: Box::new(move |mut object| {
                object["apiVersion"] = format!("a.io/{to}").into();
                object["metadata"]["annotations"][to] = "passed".into();
                object["metadata"]["labels"].take();
                if object["metadata"]["name"] == "careless" {
                    object["metadata"] = json!({"name": "careless"});
                }
                Ok(object)
            }),
        };
        Conversions(vec![step("v1", "v2"), step("v2", "v1"), step("v2", "v3")])
    }

    fn thing(name: &str, version: &str) -> Value {
        json!({"apiVersion": version, "kind": "Thing", "metadata": {"name": name, "namespace": "a", "labels": {"a": "b"}}})
    }

    #[test]
    fn a_conversion_goes_through_other_versions_and_keeps_the_metadata() {
        let mut expected = thing("a", "a.io/v3");
        expected["metadata"]["annotations"] = json!({"v2": "passed", "v3": "passed"});
        assert_eq!(conversions().convert(thing("a", "a.io/v1"), "a.io/v3"), Ok(expected));
        for (object, expected) in [
            (thing("a", "a.io/v3"), "there is no such conversion"),
            (json!([]), "there is no such conversion"),
            (thing("careless", "a.io/v2"), "must pass `metadata` on"),
        ] {
            let response =
                conversions().respond(&json!({"desiredAPIVersion": "a.io/v1", "objects": [object]}));
            assert!(response["result"]["message"].as_str().unwrap().ends_with(expected), "{response}");
        }
    }
}
