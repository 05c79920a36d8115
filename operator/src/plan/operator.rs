//! Runs an operator's own controllers beside the built-in ones.
//!
//! Their children can be of any kind, so each goes to the API server as a dry run, which gives its defaults or its refusal.

use serde_json::Value;
use shoal_actors::inspect::{InspectedObject, SimulatedRequest, SimulatedResponse, Task};
use shoal_actors::{ControllerDefinition, Key, Resource};

use super::Forecast;
use super::merge::merge;
use super::remote::{Scope, Write, is_unauthorized};
use super::server::refusal;
use super::snapshot::{self, NAMESPACE, text};
use crate::webhook::Conversions;

/// What an operator's program adds to a cluster.
#[derive(Default)]
pub struct OperatorModel {
    pub field_manager: &'static str,
    pub controllers: Vec<ControllerDefinition>,
    pub conversions: Conversions,
}

impl Forecast {
    /// A lookup in a namespace that has not been read fails, so the reconcile runs again once it has been.
    pub(super) async fn reconcile_for_operator(&mut self, task: Task) {
        self.load_around(&task.key).await;
        loop {
            self.simulation
                .clone()
                .reconcile(task.clone(), async |request| self.serve_operator(request).await)
                .await;
            if !self.load_requested().await {
                return;
            }
        }
    }

    /// Reads all that the operator caches in the namespace of `key`, if it caches that kind.
    pub(super) async fn load_around(&mut self, key: &Key) {
        if self.simulation.operator().of_kind(&key.group, &key.kind).is_some() {
            self.simulation.operator().request_around(&key.namespace);
            self.load_requested().await;
        }
    }

    /// Reads what the operator's lookups have asked for, and says whether there was any.
    pub(super) async fn load_requested(&mut self) -> bool {
        let requested = self.simulation.operator().requested();
        for (resource, namespace, scope) in &requested {
            let labels =
                if scope.labels.is_empty() { Scope::All } else { Scope::Labels(scope.label_selector()) };
            let within = if namespace.is_empty() { &scope.namespace } else { namespace };
            let could_be_read = self.load((resource.group(), resource.kind()), within, labels).await;
            self.simulation.operator().note_read(resource, namespace.clone(), could_be_read);
        }
        !requested.is_empty()
    }

    /// The version in which the operator reads the kind of `resource`.
    pub(super) fn operators_version(&self, resource: &Resource) -> Resource {
        self.simulation
            .operator()
            .of_kind(resource.group(), resource.kind())
            .map_or(resource.clone(), |it| it.0)
    }

    /// `object` in the version of `resource`.
    pub(super) fn convert(&self, object: Value, resource: &Resource) -> Result<Value, String> {
        let (from, to, conversions) =
            (text(&object["apiVersion"]), resource.api_version(), &self.operator.conversions);
        if *to == from {
            return Ok(object);
        }
        if conversions.connects(resource.kind(), from, to) {
            return conversions.convert(object, to);
        }
        self.remote.note_gap(format!(
            "cannot convert {resource} from {from} to {to}, and takes their fields to be the same"
        ));
        Ok(object)
    }

    async fn serve_operator(&mut self, request: SimulatedRequest) -> SimulatedResponse {
        if !request.is_apply && request.verb != "create" {
            return self.serve(request).await;
        }
        let SimulatedRequest { resource, namespace, mut body, .. } = request;
        let key = Key::new(&resource, &namespace, &text(&body["metadata"]["name"]).into());
        let stored = self.fetch(&key).await;
        let [_, expected] =
            ["uid", "resourceVersion"].map(|field| body["metadata"].as_object_mut()?.remove(field));
        match &stored {
            Some(stored)
                if expected.as_ref() != snapshot::json(stored).pointer("/metadata/resourceVersion") =>
            {
                return Err(refusal(409, "Conflict", &key, format!("{key} has changed")));
            }
            Some(_) => {}
            None => self.check_namespace(&key)?,
        }
        let mut new = self.dry_run_child(&resource, &key, &body, stored.as_ref()).await?;
        (new["metadata"]["namespace"], new["metadata"]["ownerReferences"]) =
            (key.namespace.as_str().into(), body["metadata"]["ownerReferences"].take());
        let Some(stored) = stored else { return self.add(&resource, new).await.map(|it| it.to_string()) };
        let mut old = snapshot::json(&stored);
        self.check_quotas(&resource, Some(&old), &new).await?;
        for field in ["labels", "annotations"] {
            old["metadata"][field] = new["metadata"][field].take();
        }
        (new["metadata"], new["status"]) = (old["metadata"].take(), old["status"].take());
        Ok(self.update(&stored, new).await.to_string())
    }

    /// What the API server would store for `body`, or its refusal.
    async fn dry_run_child(
        &mut self,
        resource: &Resource,
        key: &Key,
        body: &Value,
        stored: Option<&InspectedObject>,
    ) -> Result<Value, Value> {
        let mut probe = body.clone();
        // To block the owner's deletion would take a further right.
        let owners = probe.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut);
        owners.into_iter().flatten().for_each(|owner| owner["blockOwnerDeletion"] = false.into());
        let original = self.snapshot.original(key).map(|it| &it.meta().uid);
        let answer = if stored.is_some_and(|it| Some(&it.meta().uid) == original) {
            let apply = Write::Apply { name: &key.name, manager: self.operator.field_manager, body: &probe };
            self.remote.dry_run(resource, &key.namespace, apply).await
        } else if self.is_new(&snapshot::key(NAMESPACE, "", &key.namespace)) {
            self.dry_run_elsewhere(resource, key, &probe).await
        } else {
            self.remote.dry_run_as_new(resource, &key.namespace, &probe).await
        };
        let status = match answer {
            Ok(object) => return Ok(object),
            Err(status) => status,
        };
        if is_unauthorized(&status) {
            self.remote.note_gap(format!("cannot have {key} checked: this user may not write it"));
        } else if !self.is_left_to_the_count(&key.namespace, &status).await {
            return Err(status);
        }
        let mut merged = stored.map(snapshot::json).unwrap_or_default();
        merge(&mut merged, body, false);
        Ok(merged)
    }
}
