//! Sends the objects of a manifest to the API server as dry runs, and lays the results over the snapshot.

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use shoal_actors::inspect::without_quoted_objects;
use shoal_actors::{Key, Resource};
use shoal_connection::manifest::Document;

use super::apply_patch::apply_patch;
use super::merge::merge;
use super::reach::CONCURRENCY;
use super::remote::{Query, Scope, Write, is_unauthorized};
use super::server::has_same_content;
use super::snapshot::{self, CRD, NAMESPACE, QUOTA, items, kind_of, text};
use super::storage::defined_by;
use super::{Entry, Forecast};

/// One object of the input.
struct Input {
    place: String,
    resource: Resource,
    key: Key,
    body: Value,
    /// The API server cannot check it, since the same input defines its kind.
    is_unserved: bool,
}

/// What the API server has now, and what it would store or why not.
type DryRun = (Option<Value>, Result<Value, Value>);

impl Forecast {
    pub(super) async fn apply(
        &mut self,
        documents: Vec<Document>,
        namespace: Option<String>,
    ) -> Result<Vec<Entry>> {
        let resolve = |it: &Document| {
            self.resolve(it, &documents, namespace.as_deref()).with_context(|| it.to_string())
        };
        let mut inputs = documents.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        // Of two documents for one object, the later counts.
        let last: std::collections::HashMap<_, _> =
            inputs.iter().zip(0..).map(|(it, at)| (it.key.clone(), at)).collect();
        inputs =
            inputs.into_iter().zip(0..).filter(|(it, at)| last[&it.key] == *at).map(|(it, _)| it).collect();
        // What others are made in, or checked against, goes first.
        let stage = |input: &Input| {
            [NAMESPACE, QUOTA, CRD].iter().position(|it| *it == kind_of(&input.key)).unwrap_or(3)
        };
        inputs.sort_by_key(stage);
        let mut updates = Vec::new();
        for batch in inputs.chunk_by(|a, b| stage(a) == stage(b)) {
            let answers: Vec<_> =
                stream::iter(batch).map(|input| self.dry_run(input)).buffered(CONCURRENCY).collect().await;
            self.remote.check()?;
            for (input, (live, mut answer)) in batch.iter().zip(answers) {
                if let Err(status) = &answer
                    && self.may_pass_with(&inputs, input, status).await
                {
                    self.remote.note_gap(format!(
                        "cannot have {} checked, as it depends on the rest of the input",
                        input.key
                    ));
                    let mut merged = live.clone().unwrap_or_default();
                    merge(&mut merged, &input.body, false);
                    answer = Ok(merged);
                }
                let is_update =
                    self.lay_over(input, (live, answer)).await.with_context(|| input.place.clone())?;
                updates.extend(is_update.then(|| Entry::named(&input.key)));
            }
        }
        Ok(updates)
    }

    /// Whether the API server refused `input` for the lack of something that `all` bring.
    async fn may_pass_with(&mut self, all: &[Input], input: &Input, status: &Value) -> bool {
        let is_missed = |Input { key, .. }: &Input| {
            let words = [format!("\"{}\" not found", key.name), format!("with name {} was found", key.name)];
            *key != input.key && words.iter().any(|it| text(&status["message"]).contains(it))
        };
        all.iter().any(is_missed)
            || self.snapshot.is_changed(&snapshot::key(CRD, "", &input.resource.to_string()))
            || self.is_left_to_the_count(&input.key.namespace, status).await
    }

    fn resolve(&self, document: &Document, all: &[Document], flag: Option<&str>) -> Result<Input> {
        let kind = &document.kind;
        let versions = self.simulation.discovery().versions(&kind.group, &kind.kind.as_str().into());
        let served = versions.iter().map(|it| it.resource.clone()).find(|it| *it.version() == *kind.version);
        let defined = || {
            let crds = all.iter().filter(|it| (&*it.kind.group, &*it.kind.kind) == CRD).map(|it| &it.body);
            let has_version =
                |crd: &Value| items(&crd["spec"]["versions"]).iter().any(|it| it["name"] == kind.version);
            let spec = &crds
                .into_iter()
                .find(|crd| defined_by(crd) == (&kind.group, &kind.kind) && has_version(crd))?["spec"];
            Some(Resource::new(
                &kind.group,
                &kind.version,
                &kind.kind,
                text(&spec["names"]["plural"]),
                spec["scope"] != "Cluster",
            ))
        };
        let is_unserved = served.is_none();
        let resource = served.or_else(defined).with_context(|| {
            format!("{} has no such kind; check the spelling, or add its CRD", kind.api_version())
        })?;
        let own = document.namespace.as_deref().filter(|_| resource.is_namespaced());
        if let (Some(own), Some(flag)) = (own, flag) {
            ensure!(own == flag, "it names the namespace {own}, and -n names {flag}");
        }
        let namespace = own.or(flag).unwrap_or(self.remote.default_namespace());
        let (key, mut body) =
            (Key::new(&resource, &namespace.into(), &document.name.as_str().into()), document.body.clone());
        // A file that was saved from the cluster has these, and they are the server's to set.
        let owned_by_server =
            ["namespace", "uid", "resourceVersion", "creationTimestamp", "generation", "managedFields"];
        body["metadata"]
            .as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|field, _| !owned_by_server.contains(&&**field)));
        body.as_object_mut().map(|fields| fields.remove("status"));
        Ok(Input { place: document.to_string(), resource, key, body, is_unserved })
    }

    async fn dry_run(&self, input @ Input { resource, key, body, .. }: &Input) -> DryRun {
        if input.is_unserved {
            self.remote.note_gap(format!("cannot have {resource} checked, as their CRD is not there yet"));
            return (None, Ok(body.clone()));
        }
        if self.is_new(&snapshot::key(NAMESPACE, "", &key.namespace)) {
            return (None, self.dry_run_elsewhere(resource, key, body).await);
        }
        let query = Query {
            resource: resource.clone(),
            namespace: key.namespace.to_string(),
            scope: Scope::Named(key.name.to_string()),
            is_whole: true,
        };
        let live = match self.remote.try_read(&query).await {
            Ok(found) => found.first().and_then(|json| serde_json::from_str::<Value>(json.get()).ok()),
            Err(status) if status["code"] == 404 => None,
            Err(status) => return (None, Err(status)),
        };
        let Some(live) = live else {
            return (None, self.remote.dry_run(resource, &key.namespace, Write::Create(body)).await);
        };
        let patch = async |content_type, is_strategic| {
            let body = &apply_patch(body, &live, is_strategic);
            self.remote
                .dry_run(resource, &key.namespace, Write::Patch { name: &key.name, content_type, body })
                .await
        };
        let answer = match patch("application/strategic-merge-patch+json", true).await {
            // That is how the API server says that the kind is a custom one.
            Err(status) if status["code"] == 415 => patch("application/merge-patch+json", false).await,
            answer => answer,
        };
        // The refusal of a patch does not say which field has the wrong type, and that of a creation does.
        if answer.is_err()
            && let Err(status) = self.remote.dry_run(resource, &key.namespace, Write::Create(body)).await
            && status["reason"] == "BadRequest"
        {
            return (Some(live), Err(status));
        }
        (Some(live), answer)
    }

    /// Gets the defaults for an object whose namespace does not exist yet, from a dry run in the caller's own.
    pub(super) async fn dry_run_elsewhere(
        &self,
        resource: &Resource,
        key: &Key,
        body: &Value,
    ) -> Result<Value, Value> {
        let elsewhere = self.remote.default_namespace();
        self.remote.dry_run_as_new(resource, elsewhere, body).await.or_else(|status| {
            // Only what is wrong with the object itself would be wrong in its own namespace too.
            if status["code"] == 422 || status["reason"] == "BadRequest" {
                return Err(status);
            }
            let why = if is_unauthorized(&status) {
                "this user may not create it there"
            } else {
                text(&status["message"])
            };
            self.remote.note_gap(format!(
                "cannot get the defaults of {key} from a dry run in namespace {elsewhere}: {why}"
            ));
            Ok(body.clone())
        })
    }

    /// Says whether that changes an object that exists.
    async fn lay_over(
        &mut self,
        Input { resource, key, .. }: &Input,
        (live, answer): DryRun,
    ) -> Result<bool> {
        let refused = |status: Value| anyhow!("{}", without_quoted_objects(text(&status["message"])));
        let resource = &self.operators_version(resource);
        let convert = |object| self.convert(object, resource).map_err(anyhow::Error::msg);
        let (mut new, live) = (convert(answer.map_err(refused)?)?, live.map(convert).transpose()?);
        let is_read = self.simulation.operator().of_kind(&key.group, &key.kind).is_some();
        let kept = |object| if is_read { object } else { without_data(key, object) };
        new["metadata"]["namespace"] = key.namespace.as_str().into();
        let is_update = live.is_some();
        match live {
            None => drop(self.add(resource, kept(new)).await.map_err(refused)?),
            Some(live) => {
                let is_same = |field| live["metadata"][field] == new["metadata"][field];
                if has_same_content(&live, &new)
                    && ["labels", "annotations", "finalizers", "ownerReferences"].into_iter().all(is_same)
                {
                    return Ok(false);
                }
                self.insert(resource, &kept(live.clone()).to_string());
                let Some(stored) = self.snapshot.get(key).cloned() else {
                    bail!("the API server's answer is no object")
                };
                self.check_quotas(resource, Some(&live), &new).await.map_err(refused)?;
                self.update(&stored, kept(new)).await;
            }
        }
        if kind_of(key) == QUOTA {
            self.enforce(key).await;
        }
        Ok(is_update)
    }
}

/// No built-in controller reads the data of a Secret or a ConfigMap, so it is not kept.
fn without_data(key: &Key, object: Value) -> Value {
    if !matches!(kind_of(key), ("", "Secret" | "ConfigMap")) {
        return object;
    }
    let mut metadata = object["metadata"].clone();
    metadata["annotations"] = Value::Null;
    json!({"metadata": metadata})
}
