//! One CustomResourceDefinition for each kind, with all its versions.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::Installation;
use crate::webhook::{Conversions, conversion_path};

impl Installation {
    /// Of the `definitions` of one kind, the first gives the names and the version that is stored.
    pub fn crds(&self, definitions: &[Value], conversions: &Conversions) -> Result<Vec<Value>> {
        let mut crds = Vec::<Value>::new();
        for definition in definitions {
            match crds.iter_mut().find(|it| name(it) == name(definition)) {
                Some(crd) => add_versions(crd, definition)?,
                None => crds.push(definition.clone()),
            }
        }
        for converted in conversions.crds() {
            let Some(crd) = crds.iter_mut().find(|it| name(it) == converted) else {
                bail!(
                    "{converted} has a conversion and no definition; add each of its versions with `Operator::crd`"
                );
            };
            check_conversions(crd, conversions)?;
            let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": self.client_config(&conversion_path(&self.ring))});
            crd["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
        }
        // One that was given with all its versions is its author's to get right.
        let is_merged = |crd: &&Value| !definitions.contains(crd) && crd["spec"]["conversion"].is_null();
        crds.iter().filter(is_merged).try_for_each(check_stored_fields)?;
        Ok(crds)
    }
}

pub(super) fn name(crd: &Value) -> &str {
    crd["metadata"]["name"].as_str().unwrap_or_default()
}

fn versions(crd: &Value) -> impl Iterator<Item = &Value> + Clone {
    crd["spec"]["versions"].as_array().into_iter().flatten()
}

fn add_versions(crd: &mut Value, other: &Value) -> Result<()> {
    let is_alike = ["/spec/scope", "/spec/names/kind"].iter().all(|it| crd.pointer(it) == other.pointer(it));
    ensure!(is_alike, "the versions of {} differ in their kind or their scope", name(crd));
    let mut all = Vec::from_iter(versions(crd).cloned());
    for mut version in versions(other).cloned() {
        if all.iter().all(|it| it["name"] != version["name"]) {
            version["storage"] = false.into();
            all.push(version);
        }
    }
    crd["spec"]["versions"] = all.into();
    Ok(())
}

/// A version that cannot be converted would make every list in it fail.
fn check_conversions(crd: &Value, conversions: &Conversions) -> Result<()> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (group, kind) = (text(&crd["spec"]["group"]), text(&crd["spec"]["names"]["kind"]));
    let all = versions(crd).map(|it| format!("{group}/{}", text(&it["name"])));
    for (from, to) in all.clone().flat_map(|from| all.clone().map(move |to| (from.clone(), to))) {
        ensure!(
            conversions.connects(&kind, &from, &to),
            "nothing converts a {kind} from {from} to {to}; add that with `Operator::conversion`"
        );
    }
    Ok(())
}

/// Without a conversion, the API server would drop in silence each field that the stored version lacks.
fn check_stored_fields(crd: &Value) -> Result<()> {
    let mut schemas = versions(crd).map(|it| (&it["name"], &it["schema"]["openAPIV3Schema"]));
    let Some((stored_name, stored)) = schemas.next() else { return Ok(()) };
    for (version, schema) in schemas {
        if let Some(field) = missing_field(schema, stored) {
            bail!(
                "{} is stored as {stored_name}, which lacks the field {field} of {version}; add `Operator::conversion`",
                name(crd)
            );
        }
    }
    Ok(())
}

/// The path of a field of `schema` that `stored` has no place for.
fn missing_field(schema: &Value, stored: &Value) -> Option<String> {
    if !schema.is_object() || stored["x-kubernetes-preserve-unknown-fields"] == true {
        return None;
    }
    let mut fields = schema["properties"].as_object().into_iter().flatten();
    let named = fields.find_map(|(name, field)| match stored["properties"].get(name) {
        Some(counterpart) => Some(format!(".{name}{}", missing_field(field, counterpart)?)),
        None => Some(format!(".{name}")),
    });
    named.or_else(|| {
        ["items", "additionalProperties"].iter().find_map(|it| missing_field(&schema[it], &stored[it]))
    })
}

#[cfg(test)]
mod tests {
    use shoal_actors::RingId;

    use super::*;

    #[test]
    fn versions_without_a_conversion_must_fit_into_the_stored_one() {
        let version = |name: &str, fields: Value| {
            let schema = json!({"properties": {"spec": {"items": {"properties": fields}}}});
            json!({"metadata": {"name": "things"}, "spec": {"versions": [{"name": name, "schema": {"openAPIV3Schema": schema}}]}})
        };
        let (old, new) = (version("v1", json!({"a": {}})), version("v2", json!({"a": {}, "b": {}})));
        let crds = |versions: &[Value]| {
            Installation::new("a", RingId::default()).crds(versions, &Conversions::default())
        };
        assert_eq!(crds(&[new.clone(), old.clone()]).unwrap().len(), 1);
        assert!(crds(&[old, new]).unwrap_err().to_string().contains("lacks the field .spec.b of \"v2\""));
    }
}
