//! Deletes objects whose owners are gone, and carries out foreground and orphan deletions.
//!
//! The counterpart of KCM's `garbage-collector-controller`. It keeps no dependency graph, because the caches' owner
//! index serves as one. This controller can destroy data, so the caches only select candidates. The dependent and each
//! of its owners are then read live, and the deletion has the UID and resource version that were read as preconditions.
//!
//! Deliberate differences:
//! - An owner that was deleted with the policy `Orphan` is [recorded](orphaned), so a dependent that a slow watch
//!   has not delivered yet is orphaned too, and not collected later.
//! - A reference finds its owner in any served version of the kind. KCM gives up once the named one is retired.
//! - A cycle of foreground deletions ends because one member sees the cycle. KCM edits references to break
//!   it, and hangs if users deleted all of its members.

mod orphaned;
mod plan;
#[cfg(test)]
mod tests;

use std::time::Duration;

use shoal_actors::{
    CacheFreshness, Change, Controller, ControllerDefinition, Deletion, Error, Failure, Key, Lookup, Meta,
    MetadataCache, Owner, Reader, ReconcileRequest, RequestError, Writer,
};

use self::orphaned::OrphaningOwners;
use self::plan::{Facts, GcFinalizer, OwnerState, Plan, Step};
use crate::parallel::in_parallel;
use crate::patch::{FinalizerEdit, OwnerReferences};

const DISCOVERY_AGE: Duration = Duration::from_secs(60);
/// No watch event shows that an object's resource is served again.
const UNSERVED_RETRY: Duration = Duration::from_secs(10);

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("garbage-collector-controller", |setup| {
        let cache = setup.watches_everything(|change, cache, keys| triggers(&change, cache, keys));
        GarbageCollector { cache, orphaning: OrphaningOwners::default() }
    })
    .account("generic-garbage-collector")
}

/// Enqueues the keys that a change affects.
fn triggers(change: &Change<'_, Meta>, cache: &MetadataCache, keys: &mut Vec<Key>) {
    let finalizer_changed = change.alters(GcFinalizer::of);
    let owners_changed = change.alters(|object| &object.owners);
    if let Some(new) = change.new.filter(|_| finalizer_changed || owners_changed)
        && (GcFinalizer::of(new).is_some() || plan::may_be_garbage(new, cache))
    {
        keys.push(new.key());
    }
    let Some(old) = change.old else { return };
    if owners_changed {
        let owners = old.owners.iter().filter_map(|owner| plan::cached_owner(cache, old, owner));
        keys.extend(owners.filter(|owner| GcFinalizer::of(owner).is_some()).map(|owner| owner.key()));
    }
    if finalizer_changed {
        keys.extend(cache.dependents(old).iter().map(Meta::key));
    }
}

struct GarbageCollector {
    cache: MetadataCache,
    orphaning: OrphaningOwners,
}

impl Controller for GarbageCollector {
    type Facts = Facts;
    type Plan = Plan;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Facts, Error> {
        let Some(cached) = self.cache.at(&request.key) else { return Ok(Facts::Nothing) };
        if let Some(gc_finalizer) = GcFinalizer::of(&cached) {
            let caught_up = plan::waits_for(&cached, gc_finalizer, &self.cache).is_empty();
            if caught_up {
                // The caches need not be fully current. A missed dependent only ends a foreground deletion early, and
                // the record of orphaning owners protects it in an orphaning one.
                let how = if gc_finalizer == GcFinalizer::Orphan {
                    CacheFreshness::Watching
                } else {
                    CacheFreshness::Predecessor
                };
                live.catch_up(how).await?;
            }
            return Ok(Facts::Waiting { owner: cached, gc_finalizer, caught_up });
        }
        if !plan::may_be_garbage(&cached, &self.cache) {
            return Ok(Facts::Nothing);
        }
        let dependent =
            live.get_metadata(&cached.resource, &cached.namespace, &cached.name).await.map_err(retry)?;
        let Some(dependent) = dependent.filter(|it| !it.is_terminating()) else { return Ok(Facts::Nothing) };
        let mut owners = Vec::new();
        for owner in dependent.owners.iter() {
            owners.push(self.owner_state(&dependent, owner, live).await?);
        }
        // An owner is recorded before it is deleted, so the record must be read after the owners.
        if owners.iter().any(|owner_state| matches!(owner_state, OwnerState::Gone(_))) {
            let orphaning = self.orphaning.read(live).await?;
            for (owner_state, owner) in owners.iter_mut().zip(dependent.owners.iter()) {
                if matches!(owner_state, OwnerState::Gone(_)) && orphaning.owners.contains(&owner.uid) {
                    *owner_state = OwnerState::Orphaning;
                }
            }
        }
        Ok(Facts::PossibleGarbage { dependent, owners })
    }

    fn plan(&self, request: &ReconcileRequest, facts: Facts) -> Result<Plan, Error> {
        Ok(plan::plan(facts, &self.cache, request.now))
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        if let Some(delay) = plan.requeue_after {
            writer.requeue_after(delay);
        }
        let steps = plan.steps.into_iter().map(async |step| match self.execute_step(step, writer).await {
            Err(error) if error.is(Failure::NotFound) => Ok(()),
            outcome => outcome,
        });
        in_parallel(steps).await.map_err(retry)
    }
}

impl GarbageCollector {
    async fn owner_state(
        &self,
        dependent: &Meta,
        owner: &Owner,
        live: &Reader,
    ) -> Result<OwnerState, RequestError> {
        let discovery = live.discover(DISCOVERY_AGE).await?;
        // Without a slash, a misspelled `apiVersion` would be taken for the core group. And while the named version's
        // API server is down, another version may be served by one that never had the owner. Neither proves that it is
        // gone.
        let is_misspelled = owner.group().is_empty() && owner.api_version != "v1";
        if is_misspelled || discovery.failed().contains(&owner.api_version) {
            return Ok(OwnerState::Unknown);
        }
        let served = discovery.resolve(owner.serving_group(), &owner.kind).iter();
        // All versions show the same objects, but another than the named one may need a conversion webhook.
        let (named, others): (Vec<_>, Vec<_>) =
            served.map(|it| &it.resource).partition(|it| *it.api_version() == owner.api_version);
        for resource in named.into_iter().chain(others) {
            if resource.is_namespaced() && dependent.namespace.is_empty() {
                return Ok(OwnerState::OutOfScope);
            }
            match live.lookup_metadata(resource, &dependent.namespace, &owner.name, Some(&owner.uid)).await {
                Ok(Lookup::Found(found)) => return Ok(OwnerState::of(&found)),
                Ok(Lookup::Absent(absent)) => return Ok(OwnerState::Gone(absent)),
                Err(error) if error.is(Failure::NotServed) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(self.cache.deletion_of(owner).map_or(OwnerState::Unknown, OwnerState::Gone))
    }

    async fn execute_step(&self, step: Step, writer: &Writer) -> Result<(), RequestError> {
        match step {
            Step::Delete { dependent, propagation, absent } => {
                writer
                    .because(plan::deletion_reason(&dependent, &absent))
                    .delete(&dependent, Deletion::default().propagate(propagation).if_unchanged())
                    .await?;
            }
            Step::Warn(object, event) => writer.record_event(&object, event),
            Step::SetOwners(object, owners) => {
                writer
                    .because("an owner is gone or being deleted, and must no longer be bound to it")
                    .patch(&object, OwnerReferences(&owners).merge_patch())
                    .await?;
            }
            Step::Release(owner, gc_finalizer) => {
                if gc_finalizer == GcFinalizer::Orphan {
                    self.orphaning.add(&owner.uid, &self.cache, writer).await?;
                    if !plan::waits_for(&owner, gc_finalizer, &self.cache).is_empty() {
                        writer.requeue_after(Duration::ZERO);
                        return Ok(());
                    }
                }
                writer
                    .destroying_because(format!(
                        "no dependent holds up its finalizer {} any more",
                        gc_finalizer.finalizer()
                    ))
                    .patch(&owner, FinalizerEdit::Remove(gc_finalizer.finalizer()).merge_patch(&owner))
                    .await?;
            }
        }
        Ok(())
    }
}

fn retry(error: RequestError) -> Error {
    let longest = if error.is(Failure::NotServed) { UNSERVED_RETRY } else { Duration::MAX };
    Error::from(error).retry_within(longest)
}
