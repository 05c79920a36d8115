//! Decides what a Deployment does next.

use std::sync::Arc;

use jiff::Timestamp;
use shoal_actors::{Cache, Error, Name, Object};

use super::SetRef;
use super::admission::{AdmissionState, SentFields};
use super::history::{
    self, Annotations, DESIRED_REPLICAS, MAX_REPLICAS, NewReplicaSet, ReplicaSetHistory, is_copied,
    is_drained,
};
use super::rollback::Rollback;
use super::sizes::{RolloutBounds, Sizes, is_outdated, size};
use super::status::{StatusUpdate, report};
use crate::features::Features;
use crate::pods::claim::{Membership, OwnershipChanges, claim};
use crate::unknown;
use crate::views::deployment::Deployment;
use crate::views::pod::Pod;
use crate::views::replica_set::ReplicaSet;

#[derive(Debug)]
pub enum Plan {
    Claim(OwnershipChanges),
    RollBack(Rollback),
    /// The new ReplicaSet's name is taken. Raising `collisionCount` yields another name.
    CountCollision(Arc<Object<Deployment>>),
    Roll(Rollout),
    /// Only the status is written, so that it stays true. Then the reconcile fails.
    UnknownStrategy(Rollout, Error),
}

#[derive(Debug)]
pub struct Rollout {
    pub deployment: Arc<Object<Deployment>>,
    pub create: Option<NewReplicaSet>,
    pub edits: Vec<ReplicaSetEdit>,
    pub prune: Vec<SetRef>,
    pub report: StatusUpdate,
    /// What to remember once `create` and `edits` have been carried out.
    pub memory: AdmissionState,
}

/// A change to a ReplicaSet.
#[derive(Debug)]
pub struct ReplicaSetEdit {
    pub set: SetRef,
    pub size: Option<i64>,
    pub min_ready_seconds: Option<i32>,
    pub annotations: Annotations,
}

impl ReplicaSetEdit {
    pub fn is_scale_down(&self) -> bool {
        self.size.is_some_and(|wanted| wanted < size(&self.set))
    }

    /// Why it is made, for `shoal history`.
    pub fn reason(&self, deployment: &Object<Deployment>) -> String {
        let (key, now) = (deployment.meta.key(), i64::from(deployment.spec.replicas));
        let Some(wanted) = self.size else {
            return format!("it follows the annotations and settings of {key}");
        };
        let (before, had) = (
            self.set.meta.annotations.get(DESIRED_REPLICAS).and_then(|it| it.parse::<i64>().ok()),
            size(&self.set),
        );
        match before.filter(|before| *before != now && (had > 0 || *before == 0)) {
            Some(before) if (before, now) == (had, wanted) => format!("{key} went from {before} to {now}"),
            Some(before) => {
                format!("{key} went from {before} to {now}, which takes it from {had} to {wanted}")
            }
            None => format!("the rollout of {key} takes it from {had} to {wanted}"),
        }
    }
}

pub fn plan(
    deployment: Arc<Object<Deployment>>,
    sets: &Cache<ReplicaSet>,
    pods: &Cache<Pod>,
    mut memory: AdmissionState,
    features: Features,
    now: Timestamp,
) -> Plan {
    let (owned, claims) = claim(&deployment, sets, |_| Membership::Member);
    if let Some(claims) = claims {
        return Plan::Claim(claims);
    }
    let history = ReplicaSetHistory::new(&deployment, owned, &memory);
    let (meta, spec) = (&deployment.meta, &deployment.spec);
    let unknown =
        unknown::check_value("spec.strategy.type", &spec.strategy.kind, &["RollingUpdate", "Recreate"]).err();
    if meta.is_terminating() || unknown.is_some() {
        let report =
            report(&deployment, &history, pods, None, Sizes::unchanged(&history).total(), features, now);
        let status_only =
            Rollout { deployment, create: None, edits: Vec::new(), prune: Vec::new(), report, memory };
        return match unknown {
            Some(error) => Plan::UnknownStrategy(status_only, error),
            None => Plan::Roll(status_only),
        };
    }
    if let Some(rollback) = Rollback::plan(&deployment, &history).filter(|_| !spec.paused) {
        return Plan::RollBack(rollback);
    }

    let bounds = RolloutBounds::of(spec);
    let sizes = next_sizes(&deployment, &history, bounds, pods);
    let mut annotations = history.missing_annotations(meta);
    let (mut create, mut edits, sent) = (None, Vec::new(), memory.sent.take());
    match (&history.current, sizes.current) {
        (Some(set), Some(size)) => {
            let mut min_ready = Some(spec.min_ready_seconds).filter(|it| *it != set.spec.min_ready_seconds);
            memory.sent = to_send(&set.meta.name, &annotations, min_ready);
            // If a field was sent and is still missing, a webhook overrode it and would do so again.
            if let Some(sent) = sent.filter(|it| it.set == set.meta.name) {
                annotations.0.retain(|key, value| sent.annotations.0.get(key) != Some(value));
                min_ready = min_ready.filter(|it| sent.min_ready_seconds != Some(*it));
            }
            edits.extend(edit(set, size, bounds, annotations, min_ready));
        }
        (None, Some(size)) => {
            let name = history::name(&deployment, deployment.status.collision_count.unwrap_or(0));
            if sets.get(&meta.namespace, &name).is_some() {
                return Plan::CountCollision(deployment);
            }
            memory.sent = to_send(&name, &annotations, Some(spec.min_ready_seconds));
            note_bounds(&mut annotations, bounds);
            create = Some(NewReplicaSet { name, size, annotations });
        }
        (_, None) => {}
    }
    let old = history.old.iter().zip(&sizes.old);
    edits.extend(old.filter_map(|(set, size)| edit(set, *size, bounds, Annotations::default(), None)));

    let report = report(
        &deployment,
        &history,
        pods,
        create.as_ref().map(|set| &set.name),
        sizes.total(),
        features,
        now,
    );
    let is_scaling = create.is_some() || edits.iter().any(|edit| edit.size.is_some());
    let is_at_rest = (report.is_complete || spec.paused) && !is_scaling;
    let prune = if is_at_rest { history.expired(spec.revision_history_limit) } else { Vec::new() };
    Plan::Roll(Rollout { deployment, create, edits, prune, report, memory })
}

/// The annotations and spec fields that must be copied from the Deployment to a ReplicaSet, if any.
fn to_send(set: &Name, annotations: &Annotations, min_ready_seconds: Option<i32>) -> Option<SentFields> {
    let mut annotations = annotations.clone();
    annotations.0.retain(|key, _| is_copied(key));
    let is_due = !annotations.0.is_empty() || min_ready_seconds.is_some();
    is_due.then(|| SentFields { set: set.clone(), annotations, min_ready_seconds })
}

fn next_sizes(
    deployment: &Deployment,
    history: &ReplicaSetHistory,
    bounds: RolloutBounds,
    pods: &Cache<Pod>,
) -> Sizes {
    let spec = &deployment.spec;
    let is_rolling = !spec.strategy.is_recreate();
    let was_resized = history.all().any(|set| is_outdated(set, bounds));
    let scaled = || Sizes::scaled(history, bounds, is_rolling, deployment.status.replicas.into());
    if is_rolling {
        return if spec.paused || was_resized { scaled() } else { Sizes::rolling(history, bounds) };
    }
    // A ReplicaSet's status does not count terminating pods, but they still run.
    let is_gone =
        |set: &SetRef| is_drained(set) && pods.controlled_by(&set.meta).iter().all(|pod| pod.is_finished());
    let old_pods_are_gone = history.old.iter().all(is_gone);
    let active = history.all().filter(|set| size(set) > 0).count();
    match spec.paused {
        true if active == 0 && !old_pods_are_gone => Sizes::unchanged(history),
        true => scaled(),
        false => Sizes::recreating(history, bounds, old_pods_are_gone),
    }
}

fn edit(
    set: &SetRef,
    wanted: i64,
    bounds: RolloutBounds,
    mut annotations: Annotations,
    min_ready_seconds: Option<i32>,
) -> Option<ReplicaSetEdit> {
    let size = (wanted != size(set)).then_some(wanted);
    if size.is_some() || is_outdated(set, bounds) {
        note_bounds(&mut annotations, bounds);
    }
    let is_due = !annotations.0.is_empty() || min_ready_seconds.is_some();
    is_due.then(|| ReplicaSetEdit { set: set.clone(), size, min_ready_seconds, annotations })
}

fn note_bounds(annotations: &mut Annotations, bounds: RolloutBounds) {
    annotations.set(DESIRED_REPLICAS, bounds.desired);
    annotations.set(MAX_REPLICAS, bounds.max_total);
}
