//! Decides a migration's next step.
//!
//! It first marks the CRD, if there is one, and itself as running. It then records the resource's version, rewrites the
//! objects that are no newer, and reports the outcome on the CRD and on itself. Each step can be repeated.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shoal_actors::{Failure, Meta, Object};

use super::objects::{Crd, FAILED, Migration, RUNNING, SUCCEEDED, Status};
use super::{Facts, Lookup, Migrator, Progress};
use crate::condition::Condition;
use crate::features::Features;

/// The CRD's condition.
const MIGRATING: &str = "StorageMigrating";
/// How long a new migration waits for its resource, whose CRD may have been created just before.
const DISCOVERY_GRACE: SignedDuration = SignedDuration::from_mins(1);
/// An API server takes a moment to follow a change of a CRD. Until then a rewrite through it would change nothing.
const CRD_SETTLING: SignedDuration = SignedDuration::from_secs(10);

#[derive(Debug)]
pub enum Step {
    AwaitDiscovery,
    /// Waits until every API server stores the CRD's objects in its present version.
    AwaitCrd(Timestamp),
    /// Writes fields of the CRD's status, and then the migration's.
    Report {
        crd: Option<(Meta, Value)>,
        migration: Arc<Object<Migration>>,
        status: Status,
    },
    Rewrite(Progress),
}

pub fn reports_on_crds(features: Features) -> bool {
    features.is_at_least(36)
}

/// Whether a patch that failed so would fail again.
pub fn is_lasting(failure: Failure, message: &str) -> bool {
    matches!(failure, Failure::Invalid | Failure::NotAllowed | Failure::Unsupported | Failure::Refused)
        && !message.contains("failed calling webhook")
}

/// When the objects may be listed, if that is still to come. The CRD's generation at the start is the one that counts.
pub fn settles_at(migration: &Migration, crd: Option<&Object<Crd>>, now: Timestamp) -> Option<Timestamp> {
    let running = crd.and(migration.status.conditions.get(RUNNING))?;
    running
        .last_transition_time
        .or(running.last_update_time)?
        .checked_add(CRD_SETTLING)
        .ok()
        .filter(|at| *at > now)
}

/// Those of `objects` that were last written before the migration began. Under a CRD all count, as the recorded version
/// may be from before it had settled.
pub fn outdated(migration: &Migration, has_crd: bool, mut objects: Vec<Meta>) -> Arc<[Meta]> {
    let began = migration.status.resource_version.as_ref().and_then(|it| it.parse::<u64>().ok());
    objects.retain(|object| has_crd || began.is_none_or(|began| object.revision.0 <= began));
    objects.into()
}

impl Migrator {
    /// Whether there is something to do for it now. The migrations of one resource run one at a time, oldest first.
    pub(super) fn is_due(&self, migration: &Object<Migration>) -> bool {
        let goes_first = |other: &Arc<Object<Migration>>| {
            let is_older =
                (other.meta.created, &other.meta.name) < (migration.meta.created, &migration.meta.name);
            other.has_target_of(migration) && (other.is_running() || is_older && other.outcome().is_none())
        };
        migration.is_running()
            || migration.outcome().is_none() && !self.migrations.all().iter().any(goes_first)
    }
}

pub fn plan(facts: Facts, features: Features, now: Timestamp) -> Step {
    let Facts { migration, resource, crd, settles_at, list_version, progress } = facts;
    let mut report = Report { status: migration.status.clone(), migration, crd, features, now };
    let is_new = now.duration_since(report.migration.meta.created) < DISCOVERY_GRACE;
    match (resource, progress) {
        _ if report.migration.outcome().is_some() => report.end(),
        (Lookup::Unavailable, _) => Step::AwaitDiscovery,
        (Lookup::Missing, _) if is_new => Step::AwaitDiscovery,
        (Lookup::Missing, _) => report.fail("resource does not exist in discovery"),
        (Lookup::Unsuitable(resource), _) => {
            report.fail(&format!("resource {resource} does not support the verbs list and patch"))
        }
        _ if !report.migration.is_running() => report.start(),
        (_, None) if let Some(time) = settles_at => Step::AwaitCrd(time),
        (_, None) => {
            report.status.resource_version = report.status.resource_version.take().or(list_version);
            report.into_step(None)
        }
        (_, Some(Progress { refusal: Some(cause), .. })) => {
            report.fail(&format!("migration encountered unhandled error: {cause}"))
        }
        (_, Some(progress)) if progress.done < progress.objects.len() => Step::Rewrite(progress),
        _ => {
            let message = if features.is_at_least(37) { "Migration completed" } else { "" };
            report.set(SUCCEEDED, true, "StorageVersionMigrationSucceeded", message);
            report.end()
        }
    }
}

struct Report {
    migration: Arc<Object<Migration>>,
    status: Status,
    crd: Option<Object<Crd>>,
    features: Features,
    now: Timestamp,
}

impl Report {
    fn set(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        let mut condition = Condition::new(kind, holds, reason, message, self.now);
        if self.migration.meta.resource.version() == "v1alpha1" {
            condition.last_update_time = condition.last_transition_time.take();
        } else {
            condition.message.get_or_insert_default();
        }
        self.status.conditions.replace_in_place(condition);
    }

    fn running_message(&self) -> String {
        format!("Migration {} is running", self.migration.meta.name)
    }

    fn start(mut self) -> Step {
        if self.features.is_at_least(36) {
            self.set(RUNNING, true, "MigrationRunning", "The migration is running");
        } else {
            self.set(RUNNING, true, "StorageVersionMigrationInProgress", "");
        }
        let crd = self.crd_status(true, "MigrationRunning", &self.running_message());
        self.into_step(crd)
    }

    fn fail(mut self, message: &str) -> Step {
        self.set(FAILED, true, "StorageVersionMigrationFailed", message);
        self.end()
    }

    fn end(mut self) -> Step {
        if self.migration.is_running() && self.features.is_at_least(36) {
            self.set(RUNNING, false, "MigrationCompleted", "Migration completed");
        } else if self.migration.is_running() {
            self.set(RUNNING, false, "StorageVersionMigrationInProgress", "");
        }
        let crd = self.crd_status_at_end();
        self.into_step(crd)
    }

    /// Once a version has left `storedVersions` it may be removed from the CRD, and any object that is still stored in it
    /// is then lost. So that needs a success of the very migration that marked the CRD, and no change of the CRD since.
    fn crd_status_at_end(&self) -> Option<Value> {
        let crd = self.crd.as_ref()?;
        let mark = crd.status.conditions.get(MIGRATING)?;
        if !mark.holds() || mark.message.as_deref() != Some(&self.running_message()) {
            return None;
        }
        if !self.status.conditions.holds(SUCCEEDED) {
            return self.crd_status(false, "MigrationFailed", "The migration has failed");
        }
        let stored = crd.spec.versions.iter().find(|version| version.storage);
        let Some(stored) = stored.filter(|_| mark.observed_generation() == Some(crd.meta.generation)) else {
            let message = "The migration has succeeded but the stored versions have not been updated due to a generation mismatch";
            return self.crd_status(false, "MigrationSucceeded", message);
        };
        let message = "The migration has succeeded and the stored versions have been updated";
        let mut status = self.crd_status(false, "MigrationSucceeded", message)?;
        status["storedVersions"] = json!([stored.name]);
        Some(status)
    }

    fn crd_status(&self, holds: bool, reason: &str, message: &str) -> Option<Value> {
        let crd = self.crd.as_ref()?;
        let mut conditions = crd.status.conditions.clone();
        conditions.replace_in_place(
            Condition::new(MIGRATING, holds, reason, message, self.now).of_generation(crd.meta.generation),
        );
        Some(json!({"conditions": conditions}))
    }

    fn into_step(self, crd_status: Option<Value>) -> Step {
        let crd = self.crd.map(|crd| crd.meta).zip(crd_status);
        Step::Report { crd, migration: self.migration, status: self.status }
    }
}
