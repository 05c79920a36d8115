//! Empties a released NFS or host path volume whose policy is `Recycle`, and offers it again.
//!
//! A pod does the work. Anyone may create a pod with its name, so only one whose UID an owner of this key has passed
//! on is trusted. Any other is deleted, and the recycling starts again.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shoal_actors::{
    Absent, Deletion, Event, Key, LiveList, Lookup, Meta, Name, Namespace, Object, Reader, ReconcileRequest,
    RequestError, Uid, Writer,
};

use super::recycler::{LABEL, NAME_PREFIX};
use super::sync::is_released;
use super::{Binder, MIGRATED_TO, Step as VolumeStep};
use crate::events::EventDeduplicator;
use crate::storage::{Claim, Volume, named};
use crate::views::pod::{Phase, Pod};
use crate::views::pod_claims::{USING_CLAIM, needs_volumes};
use crate::views::volume::{ClaimRef, PersistentVolume, VolumePhase};

pub const KEY: &str = "RecycledVolume";
const FAILED: &str = "VolumeFailedRecycle";

pub fn key(volume: &str) -> Key {
    Key::synthetic(KEY, volume)
}

pub fn key_of_pod(pod: &Meta) -> Option<Key> {
    pod.name.strip_prefix(NAME_PREFIX).map(key)
}

/// Whether its own fields say that it is to be recycled.
pub fn is_due(volume: &Object<PersistentVolume>) -> bool {
    volume.spec.reclaim_policy == "Recycle"
        && is_released(volume)
        && former_claim(volume).is_some()
        && !volume.meta.is_terminating()
        && volume.meta.annotations.get(MIGRATED_TO).is_none()
}

fn former_claim(volume: &PersistentVolume) -> Option<&ClaimRef> {
    volume
        .spec
        .claim_ref
        .as_ref()
        .filter(|it| !it.uid.is_empty() && !it.name.is_empty() && !it.namespace.is_empty())
}

/// A volume, its claim and the pods of that claim's namespace, as live reads found them.
pub struct Facts {
    pub volume: Volume,
    pub claim: Lookup<Claim>,
    pub pods: LiveList<Pod>,
}

/// A recycler pod that this key made.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RecyclerPod {
    namespace: Namespace,
    name: Name,
    uid: Uid,
    /// The claim whose data it removes.
    claim: Uid,
}

impl RecyclerPod {
    pub fn new(pod: &Meta, claim: Uid) -> Self {
        Self { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: pod.uid.clone(), claim }
    }
}

/// The progress of one volume's recycling. Losing it only repeats the work.
#[derive(Debug, Default)]
pub struct RecycleState {
    pub started: Option<RecyclerPod>,
    /// When to try again after a failure.
    pub retry_at: Option<Timestamp>,
    pub previous_events: EventDeduplicator,
}

#[derive(Debug)]
pub enum Step {
    /// Creates the pod, as the claim is gone and no pod uses the volume.
    Start { volume: Volume, pod: Value, claim: Uid, no_claim: Absent, no_user: Absent },
    /// Deletes a pod that is not wanted, or not ours.
    DeletePod(Meta),
    /// Deletes the pod that has emptied the volume, and unbinds that.
    Finish(Volume, Meta),
    /// Deletes the pod that has failed to, and says so.
    Fail(Volume, Arc<Object<Pod>>),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub step: Option<Step>,
    pub events: EventDeduplicator,
    started: Option<RecyclerPod>,
    retry_at: Option<Timestamp>,
    /// Whether the pod could be created if a live read confirmed the caches.
    pub unconfirmed: bool,
    /// When to reconcile again, because the wait may end without a watch event.
    requeue_time: Option<Timestamp>,
}

impl Binder {
    /// The pod that would empty a volume, if its type has a recycler.
    pub(super) fn recycler_pod(&self, volume: &Volume) -> Option<Value> {
        let spec = volume.json().ok()?["spec"].take();
        let (recycler, source) = match (&spec["nfs"], &spec["hostPath"]) {
            (nfs @ Value::Object(_), _) => {
                (&self.settings.nfs_recycler, json!({"nfs": {"server": nfs["server"], "path": nfs["path"]}}))
            }
            (_, host @ Value::Object(_)) => {
                (&self.settings.host_path_recycler, json!({"hostPath": {"path": host["path"]}}))
            }
            _ => return None,
        };
        Some(recycler.as_ref()?.pod(volume, source, &spec["nodeAffinity"]["required"]))
    }

    pub(super) async fn observe_recycling(
        &self,
        request: &ReconcileRequest,
        live: &Reader,
    ) -> Result<Option<Facts>, RequestError> {
        if !self.plan_recycling(request, None).unconfirmed {
            return Ok(None);
        }
        let Some(cached) = named(&self.volumes, &request.key.name) else { return Ok(None) };
        let Some(former) = former_claim(&cached) else { return Ok(None) };
        let claim = live.lookup(&former.namespace, &former.name, Some(&former.uid)).await?;
        let pods = live.list_now(&self.pods, &former.namespace, "").await?;
        // A create has no precondition, so the volume is read last.
        let volume = live.get::<PersistentVolume>(&Namespace::default(), &request.key.name).await?;
        let unchanged = volume
            .is_some_and(|it| it.meta.uid == cached.meta.uid && it.meta.revision == cached.meta.revision);
        Ok(unchanged.then_some(Facts { volume: cached, claim, pods }))
    }

    pub(super) fn plan_recycling(&self, request: &ReconcileRequest, facts: Option<Facts>) -> Plan {
        let memory = request.memory::<RecycleState>();
        let cached =
            |it: &RecyclerPod| self.pods.get(&it.namespace, &it.name).filter(|pod| pod.meta.uid == it.uid);
        // A pod that is terminating was given up by the owner that shared it.
        let inherited = request.shared::<RecyclerPod>().map(|(started, _)| started);
        let inherited = inherited.filter(|it| cached(it).is_some_and(|pod| !pod.meta.is_terminating()));
        let started = memory.map_or(inherited.as_ref(), |memory| memory.started.as_ref());
        let ours = started.and_then(cached);
        let volume = named(&self.volumes, &request.key.name).filter(|volume| is_due(volume));
        let later = request.now.checked_add(self.settings.binder_retry).ok();
        let Some((pod, started)) = ours.zip(started) else {
            let retry_at = memory.and_then(|memory| memory.retry_at).filter(|at| request.now < *at);
            return match volume {
                Some(_) if retry_at.is_some() => Plan { retry_at, requeue_time: retry_at, ..Plan::default() },
                Some(volume) => {
                    let previous_events = memory.map(|memory| &memory.previous_events);
                    self.plan_start(volume, facts, previous_events, later).unwrap_or_default()
                }
                // The volume is no longer to be recycled. Delete a pod that an earlier owner of the key created, or
                // whose creation landed late.
                None => Plan {
                    step: self.leftover_pod(&request.key.name).map(Step::DeletePod),
                    ..Plan::default()
                },
            };
        };
        let volume = volume.filter(|volume| former_claim(volume).is_some_and(|it| it.uid == started.claim));
        let (step, retry_at) = match (volume, pod.status.phase) {
            // The volume is no longer to be recycled, so the pod must stop.
            (None, _) => (Step::DeletePod(pod.meta.clone()), None),
            (Some(volume), Phase::Succeeded) if !pod.meta.is_terminating() => {
                (Step::Finish(volume, pod.meta.clone()), None)
            }
            (Some(volume), Phase::Failed) => (Step::Fail(volume, pod), later),
            _ => return Plan { started: Some(started.clone()), ..Plan::default() },
        };
        Plan { step: Some(step), retry_at, requeue_time: retry_at, ..Plan::default() }
    }

    fn leftover_pod(&self, volume: &str) -> Option<Meta> {
        let name = format!("{NAME_PREFIX}{volume}").into();
        let recyclers =
            [&self.settings.nfs_recycler, &self.settings.host_path_recycler].into_iter().flatten();
        let mut pods = recyclers.filter_map(|recycler| self.pods.get(&recycler.namespace().into(), &name));
        pods.find(|pod| pod.meta.labels.get(LABEL).is_some() && !pod.meta.is_terminating())
            .map(|pod| pod.meta.clone())
    }

    fn plan_start(
        &self,
        volume: Volume,
        facts: Option<Facts>,
        previous_events: Option<&EventDeduplicator>,
        later: Option<Timestamp>,
    ) -> Option<Plan> {
        let (former, pod) = (former_claim(&volume)?, self.recycler_pod(&volume)?);
        let same_name_claim = self.claims.get(&former.namespace, &former.name);
        if same_name_claim.iter().any(|claim| claim.meta.uid == former.uid) {
            return None;
        }
        let (namespace, name) = (pod["metadata"]["namespace"].as_str()?, pod["metadata"]["name"].as_str()?);
        if let Some(other) = self.pods.get(&namespace.into(), &name.into()) {
            let step = (!other.meta.is_terminating()).then(|| Step::DeletePod(other.meta.clone()));
            return Some(Plan { step, ..Plan::default() });
        }
        let uses = |pod: &Object<Pod>| {
            // A later claim of the same name may be waiting for this very volume, and so may its pods.
            let is_earlier =
                |claim: &Claim| pod.spec.node_name.is_some() && pod.meta.created < claim.meta.created;
            pod.spec.volumes.iter().any(|it| it.claim_name(&pod.meta).as_ref() == Some(&former.name))
                && needs_volumes(pod)
                && same_name_claim.iter().all(is_earlier)
        };
        let mut plan = Plan { requeue_time: later, ..Plan::default() };
        let users = self.pods.find(&USING_CLAIM, &(former.namespace.clone(), former.name.clone()));
        let users = users.iter().filter(|pod| uses(pod)).take(10);
        let users = Vec::from_iter(users.map(|pod| format!("{}/{}", pod.meta.namespace, pod.meta.name)));
        if !users.is_empty() {
            let message = format!("Volume is used by pods: {}", users.join(","));
            plan.events.add(previous_events, &volume.meta, Event::normal(FAILED, message));
            return Some(plan);
        }
        let evidence =
            facts.filter(|it| it.volume == volume).and_then(|it| it.claim.absent().zip(it.pods.none(uses)));
        plan.unconfirmed = evidence.is_none();
        let claim = former.uid.clone();
        plan.step = evidence.map(|(no_claim, no_user)| Step::Start { volume, pod, claim, no_claim, no_user });
        Some(plan)
    }
}

impl Plan {
    pub(super) async fn execute(self, writer: &Writer) -> Result<(), RequestError> {
        let Self { step, events, mut started, retry_at, requeue_time, .. } = self;
        match step {
            None => {}
            Some(Step::Start { volume, pod, claim, no_claim, no_user }) => {
                let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default().into();
                let created = writer
                    .destroying_because(format!(
                        "it is to empty {}, whose policy is Recycle: {no_claim}, and {no_user}",
                        volume.meta.key()
                    ))
                    .create::<Pod>(&namespace, pod)
                    .await;
                if let Some(error) = created.as_ref().err().filter(|error| !error.is_routine()) {
                    fail(writer, volume, error.message()).await?;
                }
                writer.share(started.insert(RecyclerPod::new(&created?.meta, claim)));
            }
            Some(Step::DeletePod(pod)) => drop(
                writer
                    .because("it is a recycler that is not wanted")
                    .delete(&pod, Deletion::default())
                    .await?,
            ),
            Some(Step::Finish(volume, pod)) => {
                writer
                    .because(format!("it has emptied {}", volume.meta.key()))
                    .delete(&pod, Deletion::default())
                    .await?;
                VolumeStep::Unbind(volume.clone()).execute(writer).await?;
                writer.record_event(&volume.meta, Event::normal("VolumeRecycled", "Volume recycled"));
            }
            Some(Step::Fail(volume, pod)) => {
                let reason = pod.status.reason.as_deref().unwrap_or("a container exited with an error");
                fail(
                    writer,
                    volume,
                    &format!("pod {}/{} failed: {reason}", pod.meta.namespace, pod.meta.name),
                )
                .await?;
                writer
                    .because("it has failed to empty its volume")
                    .delete(&pod.meta, Deletion::default())
                    .await?;
            }
        }
        let previous_events = events.emit_repeating(writer);
        if started.is_some() || retry_at.is_some() || !previous_events.is_empty() {
            writer.remember(RecycleState { started, retry_at, previous_events });
        }
        requeue_time.into_iter().for_each(|at| writer.requeue_at(at));
        Ok(())
    }
}

async fn fail(writer: &Writer, volume: Volume, cause: &str) -> Result<(), RequestError> {
    let why = Event::warning(FAILED, format!("Recycle failed: {cause}"));
    VolumeStep::MarkVolume(volume, VolumePhase::Failed, Some(why)).execute(writer).await
}
