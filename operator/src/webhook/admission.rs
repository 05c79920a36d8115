//! Answers an `AdmissionReview` with an operator's defaulters or validators.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use shoal_actors::inspect::apply_edit;
use shoal_actors::sdk::Typed;
use shoal_actors::{Error, Resource, RingId};

use super::Configuration;

/// When the API server calls a webhook.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Defaulting,
    Validating,
}

impl Phase {
    pub const ALL: [Self; 2] = [Self::Defaulting, Self::Validating];

    pub fn configuration(self, ring: &RingId) -> Configuration {
        let (kind, plural) = match self {
            Self::Defaulting => ("MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
            Self::Validating => ("ValidatingWebhookConfiguration", "validatingwebhookconfigurations"),
        };
        // With the namespace in its name, an installation never takes over that of another.
        let name = format!("{}.{}", ring.name(), ring.namespace());
        Configuration { group: "admissionregistration.k8s.io", kind, plural, name }
    }
}

/// Edits or refuses an object, given the version that it replaces. That is null for a creation.
type Step = Box<dyn Fn(&mut Value, &Value) -> Result<(), Error> + Send + Sync>;

/// What is done with the objects of one resource in one phase.
pub struct AdmissionWebhook {
    pub phase: Phase,
    pub resource: Resource,
    steps: Vec<Step>,
}

impl AdmissionWebhook {
    pub fn defaulting<K: Typed>(default: impl Fn(&mut K, Option<&K>) + Send + Sync + 'static) -> Self {
        let step: Step = Box::new(move |json, old| {
            // The schema is checked only after this phase, and says better what is wrong.
            let Ok(mut object) = K::deserialize(&*json) else { return Ok(()) };
            let before = serde_json::to_value(&object)?;
            default(&mut object, K::deserialize(old).ok().as_ref());
            apply_edit(json, &before, &serde_json::to_value(object)?);
            Ok(())
        });
        Self { phase: Phase::Defaulting, resource: Resource::of::<K>(), steps: vec![step] }
    }

    pub fn validating<K: Typed>(
        validate: impl Fn(&K, Option<&K>) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        // An old version that does not fit its type counts as none, or it could never be mended.
        let step: Step =
            Box::new(move |json, old| validate(&K::deserialize(&*json)?, K::deserialize(old).ok().as_ref()));
        Self { phase: Phase::Validating, resource: Resource::of::<K>(), steps: vec![step] }
    }

    /// As the API server names it in a refusal. It is also its path.
    pub fn name(&self) -> String {
        let (verb, resource) =
            (if self.phase == Phase::Defaulting { "default" } else { "validate" }, &self.resource);
        format!("{verb}.{}.{}.{}", resource.plural(), resource.version(), resource.group())
            .trim_end_matches('.')
            .into()
    }

    pub(super) fn extend(&mut self, later: Self) {
        self.steps.extend(later.steps);
    }

    /// The `response` to the `request` of a review, without its `uid`.
    pub(super) fn respond(&self, request: &Value) -> Value {
        let (sent, old) = (&request["object"], &request["oldObject"]);
        if is_housekeeping(sent, old) {
            return json!({"allowed": true});
        }
        let mut object = sent.clone();
        match self.steps.iter().try_for_each(|step| step(&mut object, old)) {
            Err(error) => json!({"allowed": false, "status": {"code": 403, "message": error.to_string()}}),
            Ok(()) if object == *sent => json!({"allowed": true}),
            Ok(()) => {
                let patch = STANDARD.encode(json!(json_patch::diff(sent, &object)).to_string());
                json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
            }
        }
    }
}

/// Whether an update changes only finalizers and owners. An object that was made before a rule could otherwise never be deleted.
fn is_housekeeping(new: &Value, old: &Value) -> bool {
    let rest = |object: &Value| {
        let mut rest = object.clone();
        if let Some(metadata) = rest.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata
                .retain(|field, _| !["finalizers", "ownerReferences", "managedFields"].contains(&&**field));
        }
        rest
    };
    rest(new) == rest(old)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    fn map(metadata: Value, data: Value) -> Value {
        json!({"metadata": metadata, "data": data, "fromTheFuture": 1})
    }

    #[test]
    fn a_defaulter_patches_only_what_it_changes() {
        let webhook = AdmissionWebhook::defaulting(|it: &mut ConfigMap, _| {
            it.data.get_or_insert_default().entry("a/b".into()).or_insert("default".into());
        });
        let patch = |data| {
            let response = webhook.respond(&json!({"object": map(json!({"name": "a"}), data)}));
            assert_eq!(response["allowed"], true);
            let (mut object, text) =
                (map(json!({}), json!({})), STANDARD.decode(response["patch"].as_str()?).unwrap());
            json_patch::patch(&mut object, &serde_json::from_slice::<json_patch::Patch>(&text).unwrap())
                .unwrap();
            Some([object["data"].take(), object["fromTheFuture"].take()])
        };
        assert_eq!(patch(json!({})), Some([json!({"a/b": "default"}), json!(1)]));
        assert_eq!(patch(json!({"a/b": "mine"})), None);
        assert_eq!(patch(json!("no map")), None);
    }

    #[test]
    fn a_validator_refuses_all_but_housekeeping() {
        let webhook = AdmissionWebhook::validating(|_: &ConfigMap, old| {
            Err(Error::new(format!("old: {}", old.is_some())))
        });
        let old = map(json!({"finalizers": ["x"]}), json!({}));
        let cases = [
            (old.clone(), Value::Null, Some("old: false")),
            (map(json!({"labels": {"a": "b"}}), json!({})), old.clone(), Some("old: true")),
            (old.clone(), map(json!({}), json!(7)), Some("old: false")),
            (map(json!({}), json!(7)), old.clone(), Some("invalid type: integer `7`, expected a map")),
            (map(json!({"ownerReferences": []}), json!({})), old, None),
        ];
        for (object, old, expected) in cases {
            let response = webhook.respond(&json!({"object": object, "oldObject": old}));
            assert_eq!(
                (response["allowed"] == true, response["status"]["message"].as_str()),
                (expected.is_none(), expected)
            );
        }
    }
}
