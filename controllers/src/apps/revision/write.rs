//! The requests that concern revisions.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use shoal_actors::{
    Deletion, Error, Event, Kind, Meta, Name, Object, Patch, RequestError, Resource, Slim, Writer,
};

use super::{HasRevisions, POD_LABEL, RevisionRef, data};
use crate::apps::create_retry;
use crate::parallel::in_parallel;
use crate::pods::PodRef;
use crate::pods::template::Template;
use crate::views::revision::{ControllerRevision, canonical};

/// A revision to create from a workload's template.
#[derive(Debug)]
pub struct NewRevision<K: HasRevisions> {
    pub set: Arc<Object<K>>,
    pub name: Name,
    pub number: i64,
    /// Revisions to adopt instead, if a live read shows that they have been orphaned.
    pub possible_orphans: Vec<RevisionRef>,
    /// Whether the workload has pods, and the cache none of its revisions.
    pub is_history_missing: bool,
}

/// A write that tidies the revision history. Pod changes go ahead even if it fails.
#[derive(Debug, PartialEq)]
pub enum RevisionWrite {
    Renumber(RevisionRef, i64),
    /// Points a pod at an identical revision, by its hash.
    Relabel(PodRef, Box<str>),
    Delete(RevisionRef),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RevisionBody {
    api_version: &'static str,
    kind: &'static str,
    metadata: Value,
    revision: i64,
    data: Box<RawValue>,
}

impl<K: HasRevisions> NewRevision<K> {
    /// Creates the revision. Its watch event triggers the next reconcile.
    pub async fn execute(&self, writer: &Writer) -> Result<(), Error> {
        for meta in self.possible_orphans.iter().map(|it| &it.meta) {
            // A second revision of one template would restart the pods that are about to be adopted.
            let live = writer.live().get_metadata(&meta.resource, &meta.namespace, &meta.name).await?;
            if live.is_some_and(|live| live.revision != meta.revision) {
                return Ok(());
            }
        }
        let set = &self.set.meta;
        // A new revision would replace all pods, so check live that theirs is really gone and not just missing from the
        // cache.
        if self.is_history_missing {
            let live = writer.live().list_metadata(&ControllerRevision::resource(), &set.namespace).await?;
            if live.iter().any(|revision| self.would_own(revision)) {
                return Ok(());
            }
        }
        let created = writer
            .because(format!("{} has a template that no revision has", set.key()))
            .create_verbatim::<ControllerRevision>(&set.namespace, &self.body()?)
            .await;
        created.map(drop).map_err(|error| {
            if !error.is_routine() {
                let message = format!("Error creating ControllerRevision {}: {}", self.name, error.message());
                writer.record_event(set, Event::warning("FailedCreate", message));
            }
            create_retry::retry(error)
        })
    }

    /// Whether the workload has `revision`, or will adopt it once the cache shows it.
    fn would_own(&self, revision: &Meta) -> bool {
        let is_selected =
            self.set.selector().is_some_and(|it| !it.is_empty() && it.matches(&revision.labels));
        let is_free = revision.controller().is_none() && !revision.is_terminating();
        revision.is_controlled_by(&self.set.meta) || is_selected && is_free
    }

    pub(super) fn body(&self) -> serde_json::Result<Box<RawValue>> {
        let (set, template) = (&self.set.meta, Template::of(&self.set)?);
        let mut labels = template.0["metadata"]["labels"].as_object().cloned().unwrap_or_default();
        labels.insert(K::HASH_LABEL.into(), self.name.rsplit('-').next().into());
        let metadata = json!({
            "name": self.name, "labels": labels, "annotations": set.annotations,
            "ownerReferences": [set.as_controller()],
        });
        let data = RawValue::from_string(canonical(&mut data(template)))?;
        let body = RevisionBody {
            api_version: "apps/v1",
            kind: "ControllerRevision",
            metadata,
            revision: self.number,
            data,
        };
        serde_json::value::to_raw_value(&body)
    }
}

/// Sends all `revision_writes`, even if some fail.
pub async fn write_revisions(writer: &Writer, revision_writes: &[RevisionWrite]) -> Result<(), RequestError> {
    in_parallel(revision_writes.iter().map(async |chore| {
        match chore {
            // A PUT would have to repeat `data` byte for byte.
            RevisionWrite::Renumber(it, number) => writer
                .because("its template is in use again")
                .patch(&it.meta, Patch::merge(json!({"revision": number})))
                .await
                .map(drop),
            RevisionWrite::Relabel(pod, hash) => writer
                .because("its revision is a duplicate of another")
                .patch(&pod.meta, Patch::merge(json!({"metadata": {"labels": {POD_LABEL: hash}}})))
                .await
                .map(drop),
            RevisionWrite::Delete(it) => writer
                .because("no pod uses it, and it is a duplicate or beyond the revisionHistoryLimit")
                .delete(&it.meta, Deletion::default().if_unchanged())
                .await
                .map(drop),
        }
    }))
    .await
}

/// A revision with its content, which is read live on the rare occasions that need it.
#[derive(Deserialize)]
struct RevisionWithData {
    data: Value,
}

impl fmt::Debug for RevisionWithData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ControllerRevision")
    }
}

impl Kind for RevisionWithData {
    type Keep = Slim;

    fn resource() -> Resource {
        ControllerRevision::resource()
    }
}

/// The template that `revision` holds.
pub async fn template_of(writer: &Writer, revision: &RevisionRef) -> Result<Template, Error> {
    let full = writer.live().get::<RevisionWithData>(&revision.meta.namespace, &revision.meta.name).await?;
    let template = full.as_ref().and_then(|it| it.data.pointer("/spec/template")).cloned();
    template
        .map(Template)
        .ok_or_else(|| Error::new(format!("{revision:?} is gone, or holds no pod template")))
}
