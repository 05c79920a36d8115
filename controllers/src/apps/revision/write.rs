//! The requests that concern revisions.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use shoal_actors::{
    Deletion, Error, Event, Kind, Meta, Name, Object, Patch, RequestError, Resource, Slim, Writer,
};

use super::{POD_LABEL, RevisionRef, Versioned, data};
use crate::apps::refusals;
use crate::parallel::in_parallel;
use crate::pods::PodRef;
use crate::pods::template::Template;
use crate::views::revision::{ControllerRevision, canonical};

/// A revision to create from a workload's template.
#[derive(Debug)]
pub struct Draft<K: Versioned> {
    pub set: Arc<Object<K>>,
    pub name: Name,
    pub number: i64,
    /// Revisions that would do instead, if they turn out to have been orphaned.
    pub forerunners: Vec<RevisionRef>,
    /// Whether the workload has pods, and the cache none of its revisions.
    pub is_history_missing: bool,
}

/// Upkeep of a history, for which pods do not wait.
#[derive(Debug, PartialEq)]
pub enum Chore {
    Renumber(RevisionRef, i64),
    /// Points a pod at an equal revision, by its hash.
    Relabel(PodRef, Box<str>),
    Delete(RevisionRef),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    api_version: &'static str,
    kind: &'static str,
    metadata: Value,
    revision: i64,
    data: Box<RawValue>,
}

impl<K: Versioned> Draft<K> {
    /// Creates the revision. Its arrival in the cache brings the next pass.
    pub async fn execute(&self, writer: &Writer) -> Result<(), Error> {
        for meta in self.forerunners.iter().map(|it| &it.meta) {
            // A second revision of one template would restart the pods that are about to be adopted.
            let live = writer.live().meta(&meta.resource, &meta.namespace, &meta.name).await?;
            if live.is_some_and(|live| live.revision != meta.revision) {
                return Ok(());
            }
        }
        let set = &self.set.meta;
        // The pods would be replaced for naming another revision, so theirs must really be gone.
        if self.is_history_missing {
            let live = writer.live().list(&ControllerRevision::resource(), &set.namespace).await?;
            if live.iter().any(|revision| self.would_own(revision)) {
                return Ok(());
            }
        }
        let created = writer.create_verbatim::<ControllerRevision>(&set.namespace, &self.body()?).await;
        created.map(drop).map_err(|error| {
            if !error.is_routine() {
                let message = format!("Error creating ControllerRevision {}: {}", self.name, error.message());
                writer.record(set, Event::warning("FailedCreate", message));
            }
            refusals::retry(error)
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
        let body = Body {
            api_version: "apps/v1",
            kind: "ControllerRevision",
            metadata,
            revision: self.number,
            data,
        };
        serde_json::value::to_raw_value(&body)
    }
}

/// Does all `chores`, even if some fail.
pub async fn do_chores(writer: &Writer, chores: &[Chore]) -> Result<(), RequestError> {
    in_parallel(chores.iter().map(async |chore| {
        match chore {
            // A PUT would have to repeat `data` byte for byte.
            Chore::Renumber(it, number) => {
                writer.patch(&it.meta, Patch::merge(json!({"revision": number}))).await.map(drop)
            }
            Chore::Relabel(pod, hash) => writer
                .patch(&pod.meta, Patch::merge(json!({"metadata": {"labels": {POD_LABEL: hash}}})))
                .await
                .map(drop),
            Chore::Delete(it) => writer.delete(&it.meta, Deletion::default().if_unchanged()).await.map(drop),
        }
    }))
    .await
}

/// A revision with its content, which is read live on the rare occasions that need it.
#[derive(Deserialize)]
struct Full {
    data: Value,
}

impl fmt::Debug for Full {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ControllerRevision")
    }
}

impl Kind for Full {
    type Keep = Slim;

    fn resource() -> Resource {
        ControllerRevision::resource()
    }
}

/// The template that `revision` holds.
pub async fn template_of(writer: &Writer, revision: &RevisionRef) -> Result<Template, Error> {
    let full = writer.live().get::<Full>(&revision.meta.namespace, &revision.meta.name).await?;
    let template = full.as_ref().and_then(|it| it.data.pointer("/spec/template")).cloned();
    template
        .map(Template)
        .ok_or_else(|| Error::new(format!("{revision:?} is gone, or holds no pod template")))
}
