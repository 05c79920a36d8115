//! Deletes objects whose owners are gone, and carries out foreground and orphan deletions.
//!
//! The counterpart of KCM's `garbage-collector-controller`. It keeps no graph: the caches' owner index is
//! one. As this controller can destroy data, caches only ever raise a suspicion. The dependent and each of
//! its owners are then read live, and the deletion names the UID and the revision that were read.
//!
//! Deliberate differences:
//! - An `orphan` finalizer is lifted only after every cache has caught up with the present, so a dependent
//!   that a slow watch has not delivered yet is orphaned too, and not collected later.
//! - A cycle of foreground deletions ends because one member sees the cycle. KCM edits references to break
//!   it, and hangs if users deleted all of its members.

mod plan;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use serde_json::json;
use shoal_actors::{
    CatchUp, Change, Controller, Definition, Deletion, Error, Everything, Failure, Key, Meta, Owner, Pass,
    Patch, Reader, RequestError, Uid, Writer,
};

use self::plan::{Facts, Plan, Standing, Step, Wait};
use crate::pods::control::in_parallel;

const WITNESSED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub fn definition() -> Definition {
    Definition::new("garbage-collector-controller", |setup| {
        let witnessed = Arc::new(Mutex::new(LruCache::sparse(WITNESSED)));
        let witness = witnessed.clone();
        let cache = setup.watches_everything(move |change, cache, keys| {
            let had_dependents = triggers(&change, cache, keys);
            // The cache may not show a dependent yet, and a custom kind may be gone by the time that it does.
            let matters = |gone: &&Meta| had_dependents || gone.resource.group().contains('.');
            if let (Some(gone), None) = (change.old.filter(matters), change.new) {
                witness.lock().put(gone.uid.clone(), ());
            }
        });
        Collector { cache, witnessed }
    })
    .account("generic-garbage-collector")
}

/// Adds the keys that a change gives work to, and tells whether dependents are among them.
fn triggers(change: &Change<'_, Meta>, cache: &Everything, keys: &mut Vec<Key>) -> bool {
    let waits_changed = change.alters(Wait::of);
    let owners_changed = change.alters(|object| &object.owners);
    if let Some(new) = change.new.filter(|_| waits_changed || owners_changed)
        && (Wait::of(new).is_some() || plan::is_suspect(new, cache))
    {
        keys.push(new.key());
    }
    let Some(old) = change.old else { return false };
    if owners_changed {
        let owners = old.owners.iter().filter_map(|owner| plan::cached_owner(cache, old, owner));
        keys.extend(owners.filter(|owner| Wait::of(owner).is_some()).map(|owner| owner.key()));
    }
    let before = keys.len();
    if waits_changed {
        keys.extend(cache.dependents(old).iter().map(Meta::key));
    }
    keys.len() > before
}

struct Collector {
    cache: Everything,
    /// Owners that a watch saw go. When a CRD goes with its objects, nothing else can show that they did.
    witnessed: Arc<Mutex<LruCache<Uid, ()>>>,
}

impl Controller for Collector {
    type Facts = Facts;
    type Plan = Plan;

    async fn observe(&self, pass: &Pass, live: &Reader) -> Result<Facts, Error> {
        let Some(cached) = self.cache.at(&pass.key) else { return Ok(Facts::Nothing) };
        if let Some(wait) = Wait::of(&cached) {
            let caught_up = plan::waits_for(&cached, wait, &self.cache).is_empty();
            if caught_up {
                // Missing a dependent only ends a foreground deletion early, but it would doom an orphan.
                live.catch_up(if wait == Wait::Orphan { CatchUp::Now } else { CatchUp::Predecessor }).await?;
            }
            return Ok(Facts::Waiting { owner: cached, wait, caught_up });
        }
        if !plan::is_suspect(&cached, &self.cache) {
            return Ok(Facts::Nothing);
        }
        let dependent = live.meta(&cached.resource, &cached.namespace, &cached.name).await?;
        let Some(dependent) = dependent.filter(|it| !it.is_terminating()) else { return Ok(Facts::Nothing) };
        let mut owners = Vec::new();
        for owner in dependent.owners.iter() {
            owners.push(self.standing(&dependent, owner, live).await?);
        }
        Ok(Facts::Suspect { dependent, owners })
    }

    fn plan(&self, pass: &Pass, facts: Facts) -> Result<Plan, Error> {
        Ok(plan::plan(facts, &self.cache, pass.now))
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        if let Some(delay) = plan.again {
            writer.requeue_after(delay);
        }
        let steps = plan.steps.into_iter().map(async |step| match take(step, writer).await {
            Err(error) if error.is(Failure::NotFound) => Ok(()),
            outcome => outcome,
        });
        Ok(in_parallel(steps).await?)
    }
}

impl Collector {
    async fn standing(
        &self,
        dependent: &Meta,
        owner: &Owner,
        live: &Reader,
    ) -> Result<Standing, RequestError> {
        let witnessed = self.witnessed.lock().contains(&owner.uid);
        let unserved = if witnessed { Standing::Gone } else { Standing::Unknown };
        let discovery = live.discover(Duration::from_secs(60)).await?;
        let mut versions =
            discovery.versions(owner.group(), &owner.kind).iter().map(|served| &served.resource);
        let Some(resource) = versions.find(|resource| *resource.api_version() == owner.api_version) else {
            return Ok(unserved);
        };
        if resource.is_namespaced() && dependent.namespace.is_empty() {
            return Ok(Standing::OutOfScope);
        }
        match live.meta(resource, &dependent.namespace, &owner.name).await {
            Ok(Some(found)) if found.uid == owner.uid => Ok(Standing::of(&found)),
            Ok(_) if witnessed => Ok(Standing::Gone),
            Ok(_) => Ok(Standing::NotHere),
            Err(error) if error.is(Failure::NotServed) => Ok(unserved),
            Err(error) => Err(error),
        }
    }
}

async fn take(step: Step, writer: &Writer) -> Result<(), RequestError> {
    let (object, metadata) = match step {
        Step::Delete(object, propagation) => {
            return writer
                .delete(&object, Deletion::default().propagate(propagation).if_unchanged())
                .await
                .map(drop);
        }
        Step::Warn(object, event) => {
            writer.record(&object, event);
            return Ok(());
        }
        Step::SetOwners(object, owners) => (object, json!({"ownerReferences": owners})),
        Step::SetFinalizers(object, finalizers) => (object, json!({"finalizers": finalizers})),
    };
    writer.patch(&object, Patch::merge(json!({"metadata": metadata})).if_unchanged()).await.map(drop)
}
