//! Decides what a Deployment does next.

use std::sync::Arc;

use jiff::Timestamp;
use shoal_actors::{Cache, Name, Object};

use super::SetRef;
use super::history::{
    self, Annotations, DESIRED_REPLICAS, History, MAX_REPLICAS, NewSet, is_drained, travels,
};
use super::memory::{Memory, Sent};
use super::rollback::Rollback;
use super::sizes::{Bounds, Sizes, is_outdated, size};
use super::status::{Report, report};
use crate::pods::claim::{Claims, Interest, claim};
use crate::views::deployment::Deployment;
use crate::views::pod::Pod;
use crate::views::replica_set::ReplicaSet;

#[derive(Debug)]
pub enum Plan {
    Claim(Claims),
    RollBack(Rollback),
    /// The new ReplicaSet's name is someone else's: count that, which yields another.
    Collide(Arc<Object<Deployment>>),
    Roll(Rollout),
}

#[derive(Debug)]
pub struct Rollout {
    pub deployment: Arc<Object<Deployment>>,
    pub create: Option<NewSet>,
    pub edits: Vec<Edit>,
    pub prune: Vec<SetRef>,
    pub report: Report,
    /// For the next pass, once `create` and `edits` are carried out.
    pub memory: Memory,
}

/// A change to a ReplicaSet.
#[derive(Debug)]
pub struct Edit {
    pub set: SetRef,
    pub size: Option<i64>,
    pub min_ready_seconds: Option<i32>,
    pub annotations: Annotations,
}

pub fn plan(
    deployment: Arc<Object<Deployment>>,
    sets: &Cache<ReplicaSet>,
    pods: &Cache<Pod>,
    mut memory: Memory,
    now: Timestamp,
) -> Plan {
    let (owned, claims) = claim(&deployment, sets, |_| Interest::Member);
    if let Some(claims) = claims {
        return Plan::Claim(claims);
    }
    let history = History::new(&deployment, owned, &memory);
    let (meta, spec) = (&deployment.meta, &deployment.spec);
    if meta.is_terminating() {
        let report = report(&deployment, &history, None, Sizes::unchanged(&history).total(), now);
        return Plan::Roll(Rollout {
            deployment,
            create: None,
            edits: Vec::new(),
            prune: Vec::new(),
            report,
            memory,
        });
    }
    if let Some(rollback) = Rollback::plan(&deployment, &history).filter(|_| !spec.paused) {
        return Plan::RollBack(rollback);
    }

    let bounds = Bounds::of(spec);
    let sizes = next_sizes(&deployment, &history, bounds, pods);
    let mut annotations = history.missing_annotations(meta);
    let (mut create, mut edits, sent) = (None, Vec::new(), memory.sent.take());
    match (&history.current, sizes.current) {
        (Some(set), Some(size)) => {
            let mut min_ready = Some(spec.min_ready_seconds).filter(|it| *it != set.spec.min_ready_seconds);
            memory.sent = to_send(&set.meta.name, &annotations, min_ready);
            // Admission has overruled what was sent and is still missing, and would do so again.
            if let Some(sent) = sent.filter(|it| it.set == set.meta.name) {
                annotations.0.retain(|key, value| sent.annotations.0.get(key) != Some(value));
                min_ready = min_ready.filter(|it| sent.min_ready_seconds != Some(*it));
            }
            edits.extend(edit(set, size, bounds, annotations, min_ready));
        }
        (None, Some(size)) => {
            let name = history::name(&deployment, deployment.status.collision_count.unwrap_or(0));
            if sets.get(&meta.namespace, &name).is_some() {
                return Plan::Collide(deployment);
            }
            memory.sent = to_send(&name, &annotations, Some(spec.min_ready_seconds));
            note_bounds(&mut annotations, bounds);
            create = Some(NewSet { name, size, annotations });
        }
        (_, None) => {}
    }
    let old = history.old.iter().zip(&sizes.old);
    edits.extend(old.filter_map(|(set, size)| edit(set, *size, bounds, Annotations::default(), None)));

    let report = report(&deployment, &history, create.as_ref().map(|set| &set.name), sizes.total(), now);
    let is_scaling = create.is_some() || edits.iter().any(|edit| edit.size.is_some());
    let is_at_rest = (report.is_complete || spec.paused) && !is_scaling;
    let prune = if is_at_rest { history.expired(spec.revision_history_limit) } else { Vec::new() };
    Plan::Roll(Rollout { deployment, create, edits, prune, report, memory })
}

/// What a ReplicaSet is due from its Deployment's own annotations and spec, if anything.
fn to_send(set: &Name, annotations: &Annotations, min_ready_seconds: Option<i32>) -> Option<Sent> {
    let mut annotations = annotations.clone();
    annotations.0.retain(|key, _| travels(key));
    let is_due = !annotations.0.is_empty() || min_ready_seconds.is_some();
    is_due.then(|| Sent { set: set.clone(), annotations, min_ready_seconds })
}

fn next_sizes(deployment: &Deployment, history: &History, bounds: Bounds, pods: &Cache<Pod>) -> Sizes {
    let spec = &deployment.spec;
    let is_rolling = !spec.strategy.is_recreate();
    let was_resized = history.all().any(|set| is_outdated(set, bounds));
    let scaled = || Sizes::scaled(history, bounds, is_rolling, deployment.status.replicas.into());
    if is_rolling {
        return if spec.paused || was_resized { scaled() } else { Sizes::rolling(history, bounds) };
    }
    // A terminating pod has left its set's status, but it still runs.
    let is_gone =
        |set: &SetRef| is_drained(set) && pods.controlled_by(&set.meta).iter().all(|pod| pod.is_finished());
    let is_clear = history.old.iter().all(is_gone);
    let active = history.all().filter(|set| size(set) > 0).count();
    match spec.paused {
        true if active == 0 && !is_clear => Sizes::unchanged(history),
        true => scaled(),
        false => Sizes::recreating(history, bounds, is_clear),
    }
}

fn edit(
    set: &SetRef,
    wanted: i64,
    bounds: Bounds,
    mut annotations: Annotations,
    min_ready_seconds: Option<i32>,
) -> Option<Edit> {
    let size = (wanted != size(set)).then_some(wanted);
    if size.is_some() || is_outdated(set, bounds) {
        note_bounds(&mut annotations, bounds);
    }
    let is_due = !annotations.0.is_empty() || min_ready_seconds.is_some();
    is_due.then(|| Edit { set: set.clone(), size, min_ready_seconds, annotations })
}

fn note_bounds(annotations: &mut Annotations, bounds: Bounds) {
    annotations.set(DESIRED_REPLICAS, bounds.desired);
    annotations.set(MAX_REPLICAS, bounds.most);
}
