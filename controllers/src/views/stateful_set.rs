//! StatefulSets.

use k8s_openapi::api::apps::v1 as apps;
use serde::{Deserialize, Serialize};
use shoal_actors::{HasStatus, Index, Kind, Name, Object, Resource, Selector, Terms, Text, Whole};

use super::int_or_percent::IntOrPercent;
use super::replica_set::FAILING;
use crate::condition::Conditions;

/// Sets by `NAMESPACE/TEMPLATE-SET`, which is how the names of their claims begin.
pub(crate) const CLAIM_PREFIX: Index<str> = Index::new("claim prefix");

/// A StatefulSet.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct StatefulSet {
    /// Its spec.
    pub spec: StatefulSpec,
    /// Its status.
    pub status: StatefulStatus,
}

/// A StatefulSet's spec.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulSpec {
    /// How many pods it wants.
    pub replicas: i32,
    /// How they are numbered.
    pub ordinals: Ordinals,
    /// Which pods and revisions are its own.
    pub selector: Selector,
    /// The subdomain of its pods.
    pub service_name: Text,
    /// `OrderedReady` or `Parallel`.
    pub pod_management_policy: Text,
    /// How it replaces its pods.
    pub update_strategy: StatefulStrategy,
    /// How long a pod must be ready to count as available.
    pub min_ready_seconds: i32,
    /// How many unused revisions it keeps.
    pub revision_history_limit: Option<i32>,
    /// The claims that each pod gets.
    pub volume_claim_templates: Vec<ClaimTemplate>,
    /// When those are deleted.
    #[serde(rename = "persistentVolumeClaimRetentionPolicy")]
    pub retention: Retention,
}

/// How a StatefulSet numbers its pods.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ordinals {
    /// The first number.
    pub start: i32,
}

/// How a StatefulSet replaces its pods.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulStrategy {
    /// `RollingUpdate`, `OnDelete` or `Recreate`.
    #[serde(rename = "type")]
    pub kind: Text,
    /// The bounds of a rolling update.
    pub rolling_update: Option<StatefulRollingUpdate>,
}

/// The bounds of a rolling update.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulRollingUpdate {
    /// How many pods, from the first on, stay as they are.
    pub partition: i32,
    /// How many pods may be unavailable at once.
    pub max_unavailable: Option<IntOrPercent>,
}

/// A template for claims. The rest of it stays in the set's JSON.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClaimTemplate {
    /// Its metadata.
    pub metadata: ClaimTemplateMeta,
}

/// The metadata of a template for claims.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClaimTemplateMeta {
    /// The name of the volume in each pod.
    pub name: Name,
}

/// When a StatefulSet's claims are deleted.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Retention {
    /// What becomes of them when the set is deleted.
    pub when_deleted: RetentionPolicy,
    /// What becomes of a pod's when the set is scaled down.
    pub when_scaled: RetentionPolicy,
}

/// What becomes of a claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum RetentionPolicy {
    /// It is collected.
    Delete,
    /// It stays.
    #[default]
    #[serde(other)]
    Retain,
}

/// A StatefulSet's status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulStatus {
    /// The generation that this status is about.
    pub observed_generation: i64,
    /// All its pods.
    pub replicas: i32,
    /// Those that run and are ready.
    pub ready_replicas: i32,
    /// Those that have been ready for long enough.
    pub available_replicas: i32,
    /// Those of the current revision that are not terminating.
    pub current_replicas: i32,
    /// Those of the update revision that are not terminating.
    pub updated_replicas: i32,
    /// The revision of the last complete rollout.
    pub current_revision: Name,
    /// The revision of its current template.
    pub update_revision: Name,
    /// How often KCM found the name of a new revision taken.
    pub collision_count: Option<i32>,
    /// Its conditions.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

impl Kind for StatefulSet {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<apps::StatefulSet>()
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.spec.selector)
    }

    fn index(set: &Object<Self>, terms: &mut Terms) {
        let meta = &set.meta;
        if set.status.replicas < set.spec.replicas || set.status.observed_generation < meta.generation {
            terms.add(&FAILING, &meta.namespace);
        }
        for template in &set.spec.volume_claim_templates {
            terms.add(&CLAIM_PREFIX, &format!("{}/{}-{}", meta.namespace, template.metadata.name, meta.name));
        }
    }
}

impl HasStatus for StatefulSet {
    type Status = StatefulStatus;

    fn status(&self) -> &StatefulStatus {
        &self.status
    }
}
