//! Stands in for the API server's storage: versions, preconditions, subresources, finalizers and grace periods.

use jiff::SignedDuration;
use serde_json::{Value, json};
use shoal_actors::inspect::{InspectedObject, SimulatedRequest, SimulatedResponse, drop_nulls};
use shoal_actors::{Key, Resource};

use super::Forecast;
use super::merge::merge;
use super::remote::Scope;
use super::snapshot::{self, BUDGET, CLAIM, CRD, NAMESPACE, POD, SERVICE, VOLUME, items, kind_of, text};

/// Above any real `resourceVersion`.
const FIRST_REVISION: usize = 1 << 52;
pub const CRD_CLEANUP: &str = "customresourcecleanup.apiextensions.k8s.io";

/// The `Status` of a failure.
pub fn refusal(code: u16, reason: &str, key: &Key, message: String) -> Value {
    json!({"kind": "Status", "code": code, "reason": reason, "message": message, "details": {"name": key.name}})
}

fn not_found(key: &Key) -> Value {
    refusal(404, "NotFound", key, format!("{key} not found"))
}

impl Forecast {
    /// Answers a controller.
    pub(super) async fn serve(&mut self, request: SimulatedRequest) -> SimulatedResponse {
        let SimulatedRequest {
            verb,
            resource,
            namespace,
            name,
            subresource,
            field_selector,
            is_strategic,
            body,
            ..
        } = request;
        let key = Key::new(&resource, &namespace, &name);
        if self.steps > self.max_steps {
            return Err(refusal(400, "", &key, "the simulation has ended".into()));
        }
        match verb {
            "list" => return Ok(self.list(&key, &field_selector).await),
            "create" => return self.create(&resource, &namespace, body).await.map(|it| it.to_string()),
            _ => {}
        }
        // The records that shoal keeps for itself are not the caller's to read, and start empty.
        let stored =
            if key.kind == "Lease" { self.snapshot.get(&key).cloned() } else { self.fetch(&key).await };
        let Some(stored) = stored else {
            // What cannot be read must not be taken to be gone.
            let is_hidden = self.unreadable.contains(&resource) && !self.snapshot.is_changed(&key);
            return Err(if is_hidden {
                refusal(403, "Forbidden", &key, format!("{key} cannot be read"))
            } else {
                not_found(&key)
            });
        };
        let old = snapshot::json(&stored);
        let expected = if verb == "delete" { &body["preconditions"] } else { &body["metadata"] };
        if ["uid", "resourceVersion"]
            .iter()
            .any(|it| !expected[it].is_null() && expected[it] != old["metadata"][it])
        {
            return Err(refusal(409, "Conflict", &key, format!("{key} has changed")));
        }
        let mut new = match verb {
            "get" => return Ok(old.to_string()),
            "delete" => {
                self.delete(&key, &body).await;
                return Ok(old.to_string());
            }
            "update" => body,
            _ => {
                let mut patched = old.clone();
                merge(&mut patched, &body, is_strategic);
                patched
            }
        };
        match subresource.as_str() {
            "" => new["status"] = old["status"].clone(),
            "status" => new["spec"] = old["spec"].clone(),
            _ => {}
        }
        Ok(self.update(&stored, new).await.to_string())
    }

    async fn list(&mut self, collection: &Key, fields: &str) -> String {
        let scope = match fields.strip_prefix("metadata.name=") {
            Some(name) => Scope::Named(name.into()),
            None if fields.is_empty() => Scope::All,
            None => Scope::Fields(fields.into()),
        };
        // Nobody needs to be told that Events go with their namespace.
        if collection.kind != "Event" {
            self.load(kind_of(collection), &collection.namespace, scope).await;
        }
        let matches = |object: &&InspectedObject| match fields.split_once('=') {
            Some((path, value)) => {
                snapshot::json(object).pointer(&format!("/{}", path.replace('.', "/"))) == Some(&value.into())
            }
            None => true,
        };
        let found = self.snapshot.list(kind_of(collection), &collection.namespace).filter(matches);
        let items = Vec::from_iter(found.filter_map(InspectedObject::json)).join(",");
        format!(r#"{{"metadata":{{"resourceVersion":"{}"}},"items":[{items}]}}"#, FIRST_REVISION + self.steps)
    }

    /// Creates an object for a controller.
    pub(super) async fn create(
        &mut self,
        resource: &Resource,
        namespace: &str,
        mut object: Value,
    ) -> Result<Value, Value> {
        let key = Key::new(resource, &namespace.into(), &text(&object["metadata"]["name"]).into());
        // A name that was just drawn is free, and the records that shoal keeps for itself start empty.
        let is_unique = !object["metadata"]["generateName"].is_null() || key.kind == "Lease";
        if !is_unique && self.fetch(&key).await.is_some() || self.snapshot.get(&key).is_some() {
            return Err(refusal(409, "AlreadyExists", &key, format!("{key} already exists")));
        }
        self.check_namespace(&key)?;
        object["metadata"]["namespace"] = key.namespace.as_str().into();
        self.admit(resource, &key, &mut object).await?;
        self.add(resource, object).await
    }

    /// Fails if the namespace of `key` takes no new objects.
    pub(super) fn check_namespace(&self, key: &Key) -> Result<(), Value> {
        let namespace = &key.namespace;
        if self
            .snapshot
            .get(&snapshot::key(NAMESPACE, "", namespace))
            .is_some_and(|it| it.meta().is_terminating())
        {
            let mut status =
                refusal(403, "Forbidden", key, format!("namespace {namespace} is being terminated"));
            status["details"]["causes"] = json!([{"reason": "NamespaceTerminating"}]);
            return Err(status);
        }
        Ok(())
    }

    /// Stores a new object that has passed all admission but that of quotas.
    pub(super) async fn add(&mut self, resource: &Resource, mut object: Value) -> Result<Value, Value> {
        let identity = json!({
            "uid": format!("planned-{}", self.steps), "generation": 1, "creationTimestamp": format!("{:.0}", self.simulation.now()),
        });
        merge(&mut object["metadata"], &identity, false);
        self.check_quotas(resource, None, &object).await?;
        self.simulation.note_progress();
        Ok(self.commit(resource, None, object).await)
    }

    /// Stores another version of an object, or removes it if nothing keeps it any more.
    pub(super) async fn update(&mut self, stored: &InspectedObject, mut new: Value) -> Value {
        let old = snapshot::json(stored);
        if new["status"] == old["status"]
            && new["metadata"] == old["metadata"]
            && has_same_content(&old, &new)
        {
            return old;
        }
        new["metadata"]["generation"] =
            (stored.meta().generation + i64::from(!has_same_content(&old, &new))).into();
        self.commit(&stored.meta().resource, Some(old), new).await
    }

    /// Changes an object, if it exists.
    pub(super) async fn edit(&mut self, key: &Key, patch: Value) {
        if let Some(stored) = self.snapshot.get(key).cloned() {
            let mut new = snapshot::json(&stored);
            merge(&mut new, &patch, false);
            self.update(&stored, new).await;
        }
    }

    /// Begins the deletion of an object, with the `DeleteOptions` of a request.
    pub(super) async fn delete(&mut self, key: &Key, options: &Value) {
        let Some(stored) = self.snapshot.get(key).cloned() else { return };
        let (meta, json) = (stored.meta(), snapshot::json(&stored));
        let mut finalizers = Vec::from_iter(meta.finalizers.iter().map(|it| it.as_str()));
        if let Some(policy) = options["propagationPolicy"].as_str() {
            let by_policy = [("Foreground", "foregroundDeletion"), ("Orphan", "orphan")];
            finalizers.retain(|it| by_policy.iter().all(|(_, finalizer)| finalizer != it));
            finalizers.extend(by_policy.iter().filter(|it| it.0 == policy).map(|it| it.1));
        }
        finalizers.extend((kind_of(key) == CRD && !meta.is_terminating()).then_some(CRD_CLEANUP));
        let runs =
            kind_of(key) == POD && !json["spec"]["nodeName"].is_null() && !super::nodes::has_ended(&json);
        let asked = options["gracePeriodSeconds"]
            .as_i64()
            .or(meta.grace_seconds)
            .or(json["spec"]["terminationGracePeriodSeconds"].as_i64());
        let grace = if runs { asked.unwrap_or(30) } else { 0 };
        let due = meta.deleted.or(self.simulation.now().checked_add(SignedDuration::from_secs(grace)).ok());
        let mut patch = json!({"metadata": {
            "finalizers": finalizers, "deletionGracePeriodSeconds": grace,
            "deletionTimestamp": format!("{:.0}", due.unwrap_or(jiff::Timestamp::MAX)),
        }});
        if kind_of(key) == NAMESPACE {
            patch["status"]["phase"] = "Terminating".into();
        }
        if !meta.is_terminating() {
            self.simulation.note_progress();
        }
        self.edit(key, patch).await;
    }

    /// Gives `new` its version, and shows it to the caches.
    async fn commit(&mut self, resource: &Resource, old: Option<Value>, mut new: Value) -> Value {
        self.steps += 1;
        drop_nulls(&mut new);
        new["metadata"]["resourceVersion"] = (FIRST_REVISION + self.steps).to_string().into();
        let json = new.to_string();
        let Ok(object) = InspectedObject::from_text(resource, &json) else { return new };
        let (meta, key) = (object.meta(), object.meta().key());
        if kind_of(&key) == POD {
            // A pod's change is mapped to the keys of those that select it.
            for kind in [SERVICE, BUDGET] {
                self.load(kind, &key.namespace, Scope::All).await;
            }
            self.load_claims(&object).await;
        }
        self.load_around(&key).await;
        let is_held = !meta.finalizers.is_empty()
            || kind_of(&key) == NAMESPACE && !items(&new["spec"]["finalizers"]).is_empty();
        let is_gone = meta.is_terminating() && !is_held && meta.grace_seconds.unwrap_or(0) == 0;
        self.charge(resource, [old.as_ref(), Some(&new).filter(|_| !is_gone)]).await;
        self.availability.observe(&key, &new);
        self.traffic.note_change(meta);
        if is_gone {
            self.remove(&key);
            // The API server deletes these itself.
            if kind_of(&key) == SERVICE
                && let Some(endpoints) =
                    self.fetch(&snapshot::key(("", "Endpoints"), &key.namespace, &key.name)).await
            {
                self.remove(&endpoints.meta().key());
            }
            return new;
        }
        self.snapshot.put(object.clone());
        if let Err(error) = self.simulation.put(resource, &json, true) {
            self.remote.note_gap(format!("cannot make sense of {key}: {error}"));
        }
        // An operator's mapping may have looked into a namespace that had not been read.
        if self.load_requested().await {
            self.simulation.queue(meta);
        }
        if [POD, CLAIM, VOLUME, CRD, SERVICE].contains(&kind_of(&key)) {
            self.unsettled.insert(key);
        }
        new
    }

    fn remove(&mut self, key: &Key) {
        self.snapshot.get(key).inspect(|object| self.simulation.remove(object.meta()));
        self.snapshot.remove(key);
        self.simulation.note_progress();
    }
}

/// Whether two versions differ in nothing but their metadata and their status.
pub fn has_same_content(old: &Value, new: &Value) -> bool {
    let names = [old, new].into_iter().filter_map(Value::as_object).flat_map(|fields| fields.keys());
    names
        .filter(|it| !["metadata", "status", "kind", "apiVersion"].contains(&it.as_str()))
        .all(|it| old[it] == new[it])
}
