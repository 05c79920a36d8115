//! Deletes a Job `ttlSecondsAfterFinished` after it ended.
//!
//! The counterpart of KCM's `ttl-after-finished-controller`. Where KCM reads the Job again before it
//! deletes, this makes the deletion conditional on the version that it judged.

use jiff::Timestamp;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Meta, Object, Propagation, ReconcileRequest,
    Verb, Writer,
};

use super::after;
use super::job::view::Job;

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("ttl-after-finished-controller", |setup| {
        setup.requires::<Job>(&[Verb::DELETE]);
        TtlAfterFinished(setup.watches::<Job>(|change, keys| {
            keys.extend(change.new.filter(|job| expiry(job).is_some()).map(|job| job.meta.key()));
        }))
    })
}

struct TtlAfterFinished(Cache<Job>);

#[derive(Debug, PartialEq)]
enum Step {
    Wait(Timestamp),
    Delete(Meta),
}

fn expiry(job: &Object<Job>) -> Option<Timestamp> {
    let ttl = job.spec.ttl_seconds_after_finished.filter(|_| !job.meta.is_terminating())?;
    Some(after(job.finished_condition()?.last_transition_time?, ttl))
}

impl Controller for TtlAfterFinished {
    type Facts = ();
    type Plan = Option<Step>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Option<Step>, Error> {
        Ok(self.0.at(&request.key).and_then(|job| {
            let expiry = expiry(&job)?;
            Some(if expiry <= request.now { Step::Delete(job.meta.clone()) } else { Step::Wait(expiry) })
        }))
    }

    async fn execute(&self, plan: Option<Step>, writer: &Writer) -> Result<(), Error> {
        match plan {
            None => {}
            Some(Step::Wait(expiry)) => writer.requeue_at(expiry),
            Some(Step::Delete(job)) => {
                // Someone may have just raised the TTL.
                let how = Deletion::default().propagate(Propagation::Foreground).if_unchanged();
                writer
                    .because("it has been finished for longer than its ttlSecondsAfterFinished")
                    .delete(&job, how)
                    .await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{object, time};

    #[test]
    fn only_a_finished_job_with_a_ttl_expires() {
        let cases = [
            // TTL, condition, its status, being deleted, expiry
            (Some(0), "Complete", "True", false, Some(10)),
            (Some(90), "Failed", "True", false, Some(100)),
            (Some(91), "Failed", "True", false, Some(101)),
            (Some(i32::MAX), "Complete", "True", false, Some(10 + i64::from(i32::MAX))),
            (None, "Complete", "True", false, None),
            (Some(0), "Complete", "False", false, None),
            (Some(0), "FailureTarget", "True", false, None),
            (Some(0), "Complete", "True", true, None),
        ];
        for (ttl, kind, status, deleted, expiry) in cases {
            let job = object::<Job>(json!({
                "metadata": {"name": "a", "deletionTimestamp": deleted.then(|| time(0))},
                "spec": {"ttlSecondsAfterFinished": ttl},
                "status": {"conditions": [{"type": kind, "status": status, "lastTransitionTime": time(10)}]},
            }));
            let expected = expiry
                .map(|at| if at <= 100 { Step::Delete(job.meta.clone()) } else { Step::Wait(time(at)) });
            let request = ReconcileRequest::new(job.meta.key(), time(100));
            assert_eq!(
                TtlAfterFinished(Cache::from_iter([job])).plan(&request, ()).unwrap(),
                expected,
                "{ttl:?} {kind}"
            );
        }
    }
}
