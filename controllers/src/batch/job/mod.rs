//! Runs a Job's pods until enough have succeeded or too many have failed.
//!
//! The counterpart of KCM's `job-controller`. It differs on purpose in these ways:
//!
//! - The back-off after failures is rebuilt from the pods, so it outlasts a restart.
//! - The Job's outcome is stored in its status before any pod is deleted because of it.
//! - A resumed Job's deadline counts from the resumption, however long it was suspended.
//! - A pod that the controller itself deletes cannot match the failure policy, and one that ends just as it is deleted
//!   is still counted.
//! - An index that has failed stays failed, even if a pod of it succeeds after all.
//! - A Job whose pods succeeded before its deadline is complete, however late that is seen.
//! - In a terminating namespace, a failed pod does not wait for its replacement.
//! - A Job whose pods are refused tries again as soon as a quota or its namespace changes, and at least once
//!   a minute.
//! - Under backlog, a status that only shows progress is written late.

mod backoff;
mod counts;
mod indexes;
mod metrics;
mod outcome;
mod plan;
mod pod;
mod policy;
#[cfg(test)]
mod tests;
pub(super) mod view;

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use shoal_actors::{
    Absent, Cache, Controller, ControllerDefinition, Error, Failure, Key, Meta, Patch, ReconcileRequest,
    RequestError, Setup, Verb, Writer,
};

use self::metrics::{JobMetrics, SyncKind};
use self::plan::JobPlan;
use self::pod::is_tracked;
use self::view::{Job, SHORT_OF_PODS};
use crate::features::FeatureGates;
use crate::parallel::in_parallel;
use crate::patch::FinalizerEdit;
use crate::pods::claim::{Membership, OwnershipChanges, claim, enqueue_owners};
use crate::pods::control::{create_pods, delete_pod};
use crate::pods::template::Template;
use crate::pods::{PodRef, count};
use crate::unknown;
use crate::views::namespace::NamespaceView;
use crate::views::pod::{JOB_TRACKING, Pod, TRACKED_FOR};
use crate::views::quota::ResourceQuota;

/// The most pods that one reconcile creates, deletes or adds to `uncountedTerminatedPods`. It also keeps the status
/// small.
const BURST: usize = 500;
/// The longest back-off. Some refusals, such as a webhook's, end without any watch event.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

pub fn definition(gates: FeatureGates) -> ControllerDefinition {
    ControllerDefinition::new("job-controller", move |setup| Jobs::new(setup, gates))
}

/// A key is a Job's, which may be gone, or that of a pod that has the finalizer and no owner.
struct Jobs {
    jobs: Cache<Job>,
    pods: Cache<Pod>,
    namespaces: Cache<NamespaceView>,
    gates: FeatureGates,
    metrics: JobMetrics,
}

#[derive(Debug)]
enum Plan {
    Nothing,
    /// Takes the finalizer from pods that nothing will count any more.
    Release(Vec<PodRef>),
    /// The same for the pods of a Job that the cache lacks, unless that Job turns out to exist.
    ReleaseOrphans(Key, Vec<PodRef>),
    Claim(OwnershipChanges),
    Sync(Box<JobPlan>),
}

impl Jobs {
    fn new(setup: &mut Setup, gates: FeatureGates) -> Self {
        setup.requires::<Job>(&[Verb::GET, Verb::UPDATE_STATUS]);
        setup.requires::<Pod>(&[Verb::CREATE, Verb::DELETE, Verb::PATCH]);
        let jobs = setup.reconciles::<Job>();

        let owners = jobs.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            let ownerless = change.new.filter(|pod| pod.meta.controller().is_none() && is_tracked(pod));
            keys.extend(ownerless.map(|pod| pod.meta.key()));
            if change.alters(|pod| (&pod.meta.labels, &pod.meta.owners, &pod.meta.annotations))
                || change.alters(|pod| (is_tracked(pod), pod.meta.is_terminating()))
                || change.alters(|pod| (pod.is_finished(), pod.is_ready()))
                || change.alters(|pod| {
                    pod.container_statuses().map(|it| it.restart_count).fold(0, i32::saturating_add)
                })
            {
                enqueue_owners(&owners, &change, keys);
            }
        });
        let waiting = jobs.clone();
        setup.watches::<ResourceQuota>(move |change, keys| {
            let short = change.old.map(|quota| waiting.find(&SHORT_OF_PODS, &quota.meta.namespace));
            keys.extend(short.iter().flatten().map(|job| job.meta.key()));
        });
        let waiting = jobs.clone();
        let namespaces = setup.watches::<NamespaceView>(move |change, keys| {
            let Some(name) = change.old.map(|namespace| namespace.meta.name.as_str().into()) else { return };
            let concerned = if change.alters(|namespace| namespace.meta.is_terminating()) {
                waiting.in_namespace(&name)
            } else {
                waiting.find(&SHORT_OF_PODS, &name)
            };
            keys.extend(concerned.iter().map(|job| job.meta.key()));
        });
        Self { jobs, pods, namespaces, gates, metrics: JobMetrics::new(setup.metrics()) }
    }
}

impl Controller for Jobs {
    type Facts = ();
    type Plan = Plan;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Plan, Error> {
        if request.key.kind == *self.pods.resource().kind() {
            let pod =
                self.pods.at(&request.key).filter(|pod| pod.meta.controller().is_none() && is_tracked(pod));
            return Ok(pod.map_or(Plan::Nothing, |pod| Plan::Release(vec![pod])));
        }
        let job = self.jobs.at(&request.key);
        let (mut own, mut orphans): (Vec<_>, Vec<_>) =
            (self.pods.find(&TRACKED_FOR, &request.key).into_iter())
                .partition(|pod| job.as_ref().is_some_and(|job| pod.meta.is_controlled_by(&job.meta)));
        if !orphans.is_empty() {
            orphans.truncate(BURST);
            return Ok(Plan::ReleaseOrphans(request.key.clone(), orphans));
        }
        let Some(job) = job.filter(|job| !job.spec.is_managed_externally()) else { return Ok(Plan::Nothing) };
        if job.finished_condition().is_some() {
            own.truncate(BURST);
            return Ok(Plan::Release(own));
        }
        let namespace = self.namespaces.get(&job.meta.namespace, &job.meta.namespace.as_str().into());
        let is_namespace_terminating = namespace.is_some_and(|it| it.meta.is_terminating());
        let mode = job.spec.completion_mode.as_deref().unwrap_or_default();
        let is_known = unknown::check_value("spec.completionMode", mode, &["NonIndexed", "Indexed"]);
        if let Err(error) = is_known.and_then(|()| unknown::check_selector(&job)) {
            // Even so, the finalizers of its pods must not hold up its own deletion.
            own.retain(|pod| {
                pod.meta.is_terminating() && (job.meta.is_terminating() || is_namespace_terminating)
            });
            own.truncate(BURST);
            return if own.is_empty() { Err(error) } else { Ok(Plan::Release(own)) };
        }
        let pods = match claim(&job, &self.pods, |_| Membership::Member) {
            (_, Some(claims)) => {
                return Ok(Plan::Claim(OwnershipChanges { finalizer: Some(JOB_TRACKING), ..claims }));
            }
            // A terminating Job does not release pods that stopped matching, so count them too, or their finalizers
            // would block its deletion.
            _ if job.meta.is_terminating() => self.pods.controlled_by(&job.meta),
            (pods, None) => pods,
        };
        Ok(Plan::Sync(Box::new(plan::plan(
            &job,
            &pods,
            is_namespace_terminating,
            request.memory(),
            self.gates.of(request),
            request.now,
        ))))
    }

    async fn execute(&self, plan: Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Plan::Nothing => Ok(()),
            Plan::Claim(claims) => Ok(claims.execute(writer).await?),
            Plan::Sync(progress) => {
                let (kind, began) = (SyncKind::of(&progress), Instant::now());
                let result = sync_job(*progress, &self.metrics, writer).await;
                writer.report(|| self.metrics.count_sync(&kind, result.is_ok(), began.elapsed()));
                result
            }
            Plan::Release(pods) => Ok(release(&writer.because("its Job will not count it"), &pods).await?),
            Plan::ReleaseOrphans(key, pods) => {
                let mut by_job = BTreeMap::<_, Vec<_>>::new();
                for pod in pods {
                    by_job.entry(pod.meta.controller().map(|job| job.uid.clone())).or_default().push(pod);
                }
                for (uid, pods) in by_job {
                    // The cache of pods may be ahead of the cache of Jobs.
                    let job = writer.live().lookup_metadata(
                        self.jobs.resource(),
                        &key.namespace,
                        &key.name,
                        uid.as_ref(),
                    );
                    if let Some(absent) = job.await?.absent() {
                        release_orphans(writer, &pods, &absent).await?;
                    }
                }
                Ok(())
            }
        }
    }
}

async fn release(writer: &Writer, pods: &[PodRef]) -> Result<(), RequestError> {
    // A pod that changed may have been adopted.
    in_parallel(
        pods.iter().map(|pod| remove_finalizer(writer, &pod.meta, finalizer_removal().if_unchanged())),
    )
    .await
}

async fn release_orphans(writer: &Writer, pods: &[PodRef], job: &Absent) -> Result<(), RequestError> {
    release(&writer.because(format!("its Job is gone: {job}")), pods).await
}

async fn sync_job(progress: JobPlan, metrics: &JobMetrics, writer: &Writer) -> Result<(), Error> {
    let (may_defer, stop_reason) = (progress.may_defer(), progress.stop_reason());
    let JobPlan { job, create, mut status, events, release, stop, requeue, failure_backoff } = progress;
    if let Some(time) = requeue {
        writer.requeue_at(time);
    }
    if failure_backoff.retry_time().is_some() && status.completion_time.is_none() {
        writer.remember(failure_backoff);
    }

    // A refused creation must not keep the other pods from being counted.
    let mut refusal = None;
    if !create.is_empty() {
        let template = Template::of(&job)?.pod(&job.meta);
        let bodies = create.iter().map(|pod| pod.body(&job.meta, template.clone()));
        match create_pods(
            &writer.because(format!("{} has work left, and too few pods", job.meta.key())),
            &job.meta,
            bodies,
        )
        .await
        {
            Ok(()) => status.active = status.active.saturating_add(count(&create)),
            Err(error) if error.is(Failure::NamespaceTerminating) => {}
            Err(error) => refusal = Some(error),
        }
    }

    if status != job.status && !(may_defer && writer.defer()) {
        match writer.update_status(&job, &status).await {
            // Until late 2025, API servers refused to change the `startTime` of a resumed Job.
            Err(error) if error.is(Failure::Invalid) && error.message().contains("status.startTime") => {
                status.start_time = job.status.start_time;
                writer.update_status(&job, &status).await?
            }
            written => written?,
        };
        writer.report(|| metrics.count_status(&job, &status));
        events.into_iter().for_each(|event| writer.record_event(&job.meta, event));
    }
    let counted = writer.because("its Job has counted it, and lets go of it");
    let released =
        in_parallel(release.iter().map(|pod| remove_finalizer(&counted, &pod.meta, finalizer_removal())))
            .await;

    let uncounted_uids: HashSet<_> = release.iter().map(|pod| &pod.meta.uid).collect();
    let stopped = in_parallel(stop.iter().map(async |pod| {
        let writer = &writer.because(&stop_reason);
        if is_tracked(pod) && !uncounted_uids.contains(&pod.meta.uid) {
            // The precondition fails if the pod has just ended, and then its result must be counted.
            remove_finalizer(writer, &pod.meta, finalizer_removal().if_unchanged()).await?;
        }
        delete_pod(writer, &job.meta, &pod.meta).await
    }))
    .await;
    refusal
        .map_or(released.and(stopped), Err)
        .map_err(|error| Error::from(error).retry_within(MAX_RETRY_DELAY))
}

fn finalizer_removal() -> Patch {
    FinalizerEdit::Remove(JOB_TRACKING).strategic_patch()
}

async fn remove_finalizer(writer: &Writer, pod: &Meta, patch: Patch) -> Result<(), RequestError> {
    match writer.patch(pod, patch).await {
        Err(error) if !error.is(Failure::NotFound) => Err(error),
        _ => Ok(()),
    }
}
