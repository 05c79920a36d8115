//! One CustomResourceDefinition for each kind, with all its versions.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::Installation;
use crate::webhook::{CONVERSION_PATH, Conversions};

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
            let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": self.client_config(CONVERSION_PATH)});
            crd["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
        }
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
