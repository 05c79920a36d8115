//! A Deployment's ReplicaSets by revision, and the annotations that each carries.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};
use shoal_actors::{Meta, Name, Object};

use super::SetRef;
use super::admission::AdmissionState;
use crate::pods::template::Template;
use crate::views::deployment::Deployment;
use crate::views::template::TEMPLATE_HASH;

pub const REVISION: &str = "deployment.kubernetes.io/revision";
/// The revision numbers that a ReplicaSet had before a rollback made it current again.
pub const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
/// The Deployment's size when the ReplicaSet was last scaled.
pub const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
/// That size and the surge together.
pub const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";
pub const ROLLBACK_TO: &str = "deprecated.deployment.rollback.to";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

const MAX_HISTORY_LEN: usize = 2000;
const MAX_NAME_LEN: usize = 253;
/// How many earlier values of `collisionCount` are tried when looking for a ReplicaSet by its name.
const MAX_COLLISIONS_CHECKED: i32 = 32;

/// Annotations to set.
#[derive(Clone, Default, Serialize)]
pub struct Annotations(pub BTreeMap<String, String>);

impl Annotations {
    pub fn set(&mut self, key: &str, value: impl ToString) {
        self.0.insert(key.into(), value.to_string());
    }
}

/// Shows only the keys, because plans are logged and the values are users' text.
impl fmt::Debug for Annotations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Whether an annotation is copied from a Deployment to its ReplicaSet, and back on a rollback.
pub fn is_copied(key: &str) -> bool {
    ![REVISION, REVISION_HISTORY, DESIRED_REPLICAS, MAX_REPLICAS, ROLLBACK_TO, LAST_APPLIED].contains(&key)
}

/// The annotation under `key`, if it is a number.
pub fn number(meta: &Meta, key: &str) -> Option<i64> {
    meta.annotations.get(key)?.parse().ok()
}

pub fn revision(set: &SetRef) -> i64 {
    number(&set.meta, REVISION).unwrap_or(0)
}

/// A Deployment's ReplicaSets.
pub struct ReplicaSetHistory {
    /// The one for its current template.
    pub current: Option<SetRef>,
    /// The others, oldest first.
    pub old: Vec<SetRef>,
}

impl ReplicaSetHistory {
    pub fn new(deployment: &Object<Deployment>, mut sets: Vec<SetRef>, memory: &AdmissionState) -> Self {
        // Creation times have whole seconds, so the revision number breaks ties.
        sets.sort_by_key(|set| (set.meta.created, revision(set)));
        let wanted = deployment.spec.template.fingerprint;
        // Of equal templates KCM takes the oldest, then the first by name, and so must we.
        let equal = sets.iter().filter(|set| set.spec.template.fingerprint == wanted);
        let equal = equal.min_by_key(|set| (set.meta.created, &set.meta.name));
        let rewritten = || named_after(deployment, &sets).find(|set| memory.is_edited(set) != Some(true));
        let current = equal.or_else(rewritten).cloned();
        sets.retain(|set| current.as_ref().is_none_or(|it| it.meta.name != set.meta.name));
        Self { current, old: sets }
    }

    pub fn all(&self) -> impl Iterator<Item = &SetRef> + Clone {
        self.old.iter().chain(&self.current)
    }

    /// The revision number that the current template has, or should get.
    pub fn current_revision(&self) -> i64 {
        let next = self.old.iter().map(revision).fold(0, i64::max).saturating_add(1);
        next.max(self.current.as_ref().map_or(0, revision))
    }

    /// The annotations that the current ReplicaSet lacks; all of them, if it has yet to be made.
    pub fn missing_annotations(&self, deployment: &Meta) -> Annotations {
        let has = |key: &str| self.current.as_ref().and_then(|set| set.meta.annotations.get(key));
        let mut missing = Annotations::default();
        for (key, value) in deployment.annotations.iter() {
            if is_copied(key) && has(key) != Some(value) {
                missing.set(key, value);
            }
        }
        let (before, due) = (self.current.as_ref().map_or(0, revision), self.current_revision());
        if before < due {
            missing.set(REVISION, due);
        }
        if (1..due).contains(&before) {
            let whole = format!("{},{before}", has(REVISION_HISTORY).unwrap_or_default());
            let mut kept = whole.trim_start_matches(',');
            while kept.len() > MAX_HISTORY_LEN {
                kept = kept.split_once(',').map_or("", |(_, rest)| rest);
            }
            missing.set(REVISION_HISTORY, kept);
        }
        missing
    }

    /// The old ReplicaSets beyond `limit` that surely have no pods.
    pub fn expired(&self, limit: Option<i32>) -> Vec<SetRef> {
        let limit = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        let mut kept: Vec<_> = self.old.iter().filter(|set| !set.meta.is_terminating()).collect();
        kept.sort_by_key(|set| revision(set));
        kept.truncate(kept.len().saturating_sub(limit));
        kept.into_iter().filter(|set| is_drained(set)).cloned().collect()
    }
}

/// Those of `sets` that were made from the current template, by their names. The latest comes first.
pub fn named_after<'a>(
    deployment: &'a Object<Deployment>,
    sets: &'a [SetRef],
) -> impl Iterator<Item = &'a SetRef> {
    let latest = deployment.status.collision_count.unwrap_or(0);
    let names =
        (latest.saturating_sub(MAX_COLLISIONS_CHECKED).max(0)..=latest).rev().map(|it| name(deployment, it));
    names.filter_map(|name| sets.iter().find(|set| set.meta.name == name))
}

/// Whether a set wants no pods, and its controller has confirmed that it has no active one.
pub fn is_drained(set: &SetRef) -> bool {
    set.spec.replicas == 0
        && set.status.replicas == 0
        && set.status.observed_generation >= set.meta.generation
}

/// The name of the ReplicaSet for the current template, after that many collisions.
pub fn name(deployment: &Object<Deployment>, collisions: i32) -> Name {
    let hash = deployment.spec.template.fingerprint.to_name_suffix(collisions);
    let stem: String = deployment.meta.name.chars().take(MAX_NAME_LEN - 1 - hash.len()).collect();
    // The truncated name may end with a dot, and a dash after a dot is invalid.
    format!("{}-{hash}", stem.trim_end_matches('.')).into()
}

/// A ReplicaSet to make for the current template.
#[derive(Debug)]
pub struct NewReplicaSet {
    pub name: Name,
    pub size: i64,
    pub annotations: Annotations,
}

impl NewReplicaSet {
    pub fn body(&self, deployment: &Object<Deployment>) -> serde_json::Result<Value> {
        let hash = deployment
            .spec
            .template
            .fingerprint
            .to_name_suffix(deployment.status.collision_count.unwrap_or(0));
        let mut spec = deployment.json()?["spec"].take();
        let (mut selector, mut template) = (spec["selector"].take(), spec["template"].take());
        selector["matchLabels"][TEMPLATE_HASH] = hash.as_str().into();
        template["metadata"]["labels"][TEMPLATE_HASH] = hash.into();
        Ok(json!({
            "metadata": {
                "name": self.name,
                "labels": template["metadata"]["labels"],
                "annotations": self.annotations,
                "ownerReferences": [deployment.meta.as_controller()],
            },
            "spec": {
                "replicas": self.size,
                "minReadySeconds": deployment.spec.min_ready_seconds,
                "selector": selector,
                "template": template,
            },
        }))
    }
}

/// A ReplicaSet's template without its hash label, as it would appear in the Deployment.
pub fn template_of(set: &SetRef) -> serde_json::Result<Value> {
    let Template(mut template) = Template::of(set)?;
    if let Some(Value::Object(labels)) = template.pointer_mut("/metadata/labels") {
        labels.remove(TEMPLATE_HASH);
    }
    Ok(template)
}
