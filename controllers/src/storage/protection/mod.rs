//! Keeps a volume, a claim or a VolumeAttributesClass from being deleted while it is in use.
//!
//! The counterparts of KCM's `persistentvolume-`, `persistentvolumeclaim-` and
//! `volumeattributesclass-protection-controller`. Unlike KCM, shoal checks the users of a class live too.

mod claim;
mod class;
mod unused_claims;

use std::sync::Arc;

use serde_json::Value;
use shoal_actors::{
    Absent, Cache, Controller, ControllerDefinition, Error, Key, Kind, Meta, Object, ReconcileRequest, Verb,
    Whole, Writer,
};

pub use self::claim::claim_definition;
pub use self::class::class_definition;
use crate::condition::Conditions;
use crate::parallel::write_all;
use crate::patch::FinalizerEdit;
use crate::views::volume::PersistentVolume;

const VOLUME_FINALIZER: &str = "kubernetes.io/pv-protection";
/// How many finalizers one reconcile writes at once.
const CONCURRENCY: usize = 16;

/// What to do with an object's finalizer, or with a claim's conditions.
#[derive(Debug)]
enum Step {
    Add,
    /// Removes it, because the volume's status says that it is not bound.
    RemoveUnbound,
    /// Removes it, because nothing uses the object.
    RemoveUnused(Absent),
    SetConditions(Conditions),
}

type Steps<K> = Vec<(Arc<Object<K>>, Step)>;

fn lacks(object: &Meta, finalizer: &str) -> bool {
    !object.is_terminating() && !object.has_finalizer(finalizer)
}

fn is_held(object: &Meta, finalizer: &str) -> bool {
    object.is_terminating() && object.has_finalizer(finalizer)
}

/// Adds the finalizer, if the key's object lacks it.
fn protect<K: Kind>(cache: &Cache<K>, key: &Key, finalizer: &str) -> Steps<K> {
    Vec::from_iter(cache.at(key).filter(|it| lacks(&it.meta, finalizer)).map(|it| (it, Step::Add)))
}

async fn execute<K: Kind<Keep = Whole>>(
    steps: Steps<K>,
    finalizer: &'static str,
    writer: &Writer,
) -> Result<(), Error> {
    let writes = steps.iter().map(async |(object, step)| {
        if let Step::SetConditions(conditions) = step {
            let edit = |json: &mut Value| {
                serde_json::to_value(conditions).map(|it| json["status"]["conditions"] = it)
            };
            return writer.update_subresource(object, "status", edit).await;
        }
        let writer = match step {
            Step::Add => writer.because(format!("it needs the finalizer {finalizer}")),
            Step::RemoveUnused(evidence) => writer.destroying_because(format!(
                "nothing uses it, so its finalizer {finalizer} goes: {evidence}"
            )),
            _ => writer.destroying_because(format!("it is not bound, so its finalizer {finalizer} goes")),
        };
        let edit = if matches!(step, Step::Add) {
            FinalizerEdit::Add(finalizer)
        } else {
            FinalizerEdit::Remove(finalizer)
        };
        writer.update(object, move |json| edit.apply_to(json, &object.meta)).await
    });
    Ok(write_all(CONCURRENCY, writes).await.first_error()?)
}

pub fn volume_definition() -> ControllerDefinition {
    ControllerDefinition::new("persistentvolume-protection-controller", |setup| {
        setup.requires::<PersistentVolume>(&[Verb::UPDATE]);
        PvProtection(setup.reconciles())
    })
    .account("pv-protection-controller")
}

struct PvProtection(Cache<PersistentVolume>);

impl Controller for PvProtection {
    type Facts = ();
    type Plan = Steps<PersistentVolume>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let mut steps = protect(&self.0, &request.key, VOLUME_FINALIZER);
        let held = self.0.at(&request.key).filter(|it| is_held(&it.meta, VOLUME_FINALIZER));
        steps.extend(held.filter(|it| !it.status.phase.may_be_bound()).map(|it| (it, Step::RemoveUnbound)));
        Ok(steps)
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        execute(plan, VOLUME_FINALIZER, writer).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shoal_actors::Namespace;

    use super::*;
    use crate::storage::fixtures::*;
    use crate::storage::key_of;
    use crate::testing::{merged, time};

    pub fn held(object: Value, finalizer: &str) -> Value {
        deleted(merged(object, json!({"metadata": {"finalizers": [finalizer]}})))
    }

    #[test]
    fn a_volume_is_held_while_it_is_bound() {
        let cases = [
            (bound_volume(), 1),
            (deleted(bound_volume()), 0),
            (held(bound_volume(), VOLUME_FINALIZER), 0),
            (held(phase(bound_volume(), "Released"), VOLUME_FINALIZER), 1),
            (held(phase(bound_volume(), "Migrating"), VOLUME_FINALIZER), 0),
        ];
        let request = ReconcileRequest::new(key_of::<PersistentVolume>(&Namespace::default(), "v"), time(0));
        for (volume, writes) in cases {
            assert_eq!(
                PvProtection(cache([volume.clone()])).plan(&request, ()).unwrap().len(),
                writes,
                "{volume}"
            );
        }
    }
}
