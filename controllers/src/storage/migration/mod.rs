//! Has the API server store each object of a resource anew, in the present version and with the present key.
//!
//! The counterpart of KCM's `storage-version-migrator-controller`. Unlike KCM, it
//! - lists the objects live, and so works without the garbage collector;
//! - goes on where it was after a passing error;
//! - gives the API servers 10 s to follow a CRD's storage version before it lists;
//! - trims a CRD's `storedVersions` only after a success, and only for the migration that the CRD's condition names.

mod objects;
mod plan;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Failure, Meta, Namespace, Object, Patch, Reader,
    ReconcileRequest, RequestError, Resource, Uid, Verb, Writer,
};

use self::objects::{Crd, Migration};
use self::plan::Step;
use crate::features::FeatureGates;
use crate::parallel::write_all;

/// How many objects one reconcile rewrites, so that the key can move and other migrations get their turn.
const BATCH: usize = 500;
const CONCURRENCY: usize = 8;
const DISCOVERY_AGE: Duration = Duration::from_secs(10);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

pub fn definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("storage-version-migrator-controller", move |setup| {
        setup.requires::<Migration>(&[Verb::UPDATE_STATUS]);
        for verb in [Verb::GET, Verb::PATCH_STATUS] {
            setup.requires_if::<Crd>(verb, move |version| plan::reports_on_crds(gates.at(version)));
        }
        let all = setup.reconciles::<Migration>();
        let migrations = setup.watches::<Migration>(move |change, keys| {
            if let Some(changed) = change.old.filter(|_| change.alters(|it| (it.outcome(), it.is_running())))
            {
                keys.extend(all.all().iter().filter(|it| it.has_target_of(changed)).map(|it| it.meta.key()));
            }
        });
        Migrator { migrations, gates }
    })
}

#[derive(Default)]
struct Migrator {
    migrations: Cache<Migration>,
    gates: FeatureGates,
}

/// What the API server says of a migration's resource.
#[derive(Debug)]
enum Lookup {
    Served(Resource),
    /// It cannot be listed and patched.
    Unsuitable(Resource),
    /// Its API is down.
    Unavailable,
    Missing,
}

struct Facts {
    migration: Arc<Object<Migration>>,
    resource: Lookup,
    crd: Option<Object<Crd>>,
    settles_at: Option<Timestamp>,
    /// The resource's present version, if the migration has recorded none.
    list_version: Option<String>,
    progress: Option<Progress>,
}

/// The objects that were listed after the migration began. If this is lost, they are listed again.
#[derive(Clone)]
struct Progress {
    migration: Uid,
    objects: Arc<[Meta]>,
    done: usize,
    /// Why an object cannot be rewritten.
    refusal: Option<String>,
}

impl std::fmt::Debug for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.done, self.objects.len())
    }
}

async fn look_up(live: &Reader, migration: &Migration) -> Result<Lookup, RequestError> {
    let (discovery, target) = (live.discover(DISCOVERY_AGE).await?, &migration.spec.resource);
    let is_target = |it: &Resource| *it.group() == target.group && *it.plural() == target.resource;
    let kind = discovery.resources().find(|it| is_target(&it.resource)).map(|it| it.resource.kind());
    let mut versions = kind.into_iter().flat_map(|kind| discovery.versions(&target.group, kind));
    let is_down =
        |api: &shoal_actors::Text| api.split_once('/').is_some_and(|(group, _)| target.group == group);
    Ok(match versions.find(|it| target.version.is_empty() || *it.resource.version() == target.version) {
        Some(served) if served.has_verbs(&[Verb::LIST, Verb::PATCH]) => {
            Lookup::Served(served.resource.clone())
        }
        Some(served) => Lookup::Unsuitable(served.resource.clone()),
        None if discovery.failed().iter().any(is_down) => Lookup::Unavailable,
        None => Lookup::Missing,
    })
}

impl Controller for Migrator {
    type Facts = Option<Facts>;
    type Plan = Option<Step>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Option<Facts>, Error> {
        let Some(migration) = self.migrations.at(&request.key).filter(|it| self.is_due(it)) else {
            return Ok(None);
        };
        let (resource, everywhere) = (look_up(live, &migration).await?, Namespace::default());
        let progress = request.memory::<Progress>().filter(|it| it.migration == migration.meta.uid).cloned();
        let mut facts = Facts {
            resource,
            crd: None,
            settles_at: None,
            list_version: None,
            progress,
            migration: migration.clone(),
        };
        let target = &migration.spec.resource;
        if plan::reports_on_crds(self.gates.of(request)) && target.group.contains('.') {
            facts.crd =
                live.get(&everywhere, &format!("{}.{}", target.resource, target.group).into()).await?;
        }
        facts.settles_at = plan::settles_at(&migration, facts.crd.as_ref(), request.now);
        if let Lookup::Served(resource) = &facts.resource
            && facts.settles_at.is_none()
            && migration.is_running()
            && migration.outcome().is_none()
        {
            if migration.status.resource_version.is_none() {
                facts.list_version = Some(live.list_version(resource).await?);
            } else if facts.progress.is_none() {
                let objects = plan::outdated(
                    &migration,
                    facts.crd.is_some(),
                    live.list_metadata(resource, &everywhere).await?,
                );
                facts.progress =
                    Some(Progress { migration: migration.meta.uid.clone(), objects, done: 0, refusal: None });
            }
        }
        Ok(Some(facts))
    }

    fn plan(&self, request: &ReconcileRequest, facts: Option<Facts>) -> Result<Option<Step>, Error> {
        Ok(facts.map(|facts| plan::plan(facts, self.gates.of(request), request.now)))
    }

    async fn execute(&self, plan: Option<Step>, writer: &Writer) -> Result<(), Error> {
        match plan {
            None => {}
            Some(Step::AwaitDiscovery) => writer.requeue_after(DISCOVERY_AGE),
            Some(Step::AwaitCrd(time)) => writer.requeue_at(time),
            Some(Step::Report { crd, migration, status }) => {
                if let Some((crd, status)) = crd {
                    writer
                        .patch(&crd, Patch::merge(json!({"status": status})).of_status().if_unchanged())
                        .await?;
                }
                writer.update_status(&migration, &status).await?;
            }
            Some(Step::Rewrite(progress)) => {
                return rewrite(progress, writer)
                    .await
                    .map_err(|it| Error::from(it).retry_within(MAX_RETRY_DELAY));
            }
        }
        Ok(())
    }
}

/// Rewrites the next batch. For a patch that changes nothing, the API server writes if the stored bytes are outdated.
async fn rewrite(mut progress: Progress, writer: &Writer) -> Result<(), RequestError> {
    let writer = writer.because("a StorageVersionMigration has it stored anew");
    let batch = progress.objects.iter().skip(progress.done).take(BATCH);
    let patches = batch.clone().map(|object| writer.patch(object, Patch::merge(json!({})).if_unchanged()));
    let mut errors = write_all(CONCURRENCY, patches).await.errors;
    // Whoever changed or deleted the object has done the work.
    errors.retain(|error| !error.is(Failure::Conflict) && !error.is(Failure::NotFound));
    progress.refusal = errors
        .iter()
        .find(|error| plan::is_lasting(error.failure(), error.message()))
        .map(ToString::to_string);
    progress.done += if errors.is_empty() { batch.count() } else { 0 };
    let passing_error = errors.pop().filter(|_| progress.refusal.is_none());
    // The objects name the version that they were listed in, so list anew if that is no longer served.
    if passing_error.as_ref().is_some_and(|error| error.is(Failure::NotServed)) {
        writer.remember(());
    } else {
        writer.remember(progress);
    }
    if let Some(error) = passing_error {
        return Err(error);
    }
    writer.requeue_after(Duration::ZERO);
    Ok(())
}
