//! Decides what a DaemonSet does next. It looks at each node and each of its pods a fixed number of times.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Backoff, Error, Event, Name, Object, ReconcileRequest};

use super::DaemonSets;
use super::placement::{self, GENERATION_LABEL, NodeFit};
use crate::apps::revision::{
    self, HasRevisions, POD_LABEL, Plan, RevisionHistory, RevisionRef, RevisionWrite, label_of,
};
use crate::pods::availability::Availability;
use crate::pods::claim::{Membership, claim};
use crate::pods::failed_pod_backoff::FailedPodBackoff;
use crate::pods::{PodRef, count, is_active};
use crate::views::daemon_set::{DaemonSet, DaemonStatus};
use crate::views::pod::Phase;

/// The most pods in each list of one reconcile.
pub const BURST: usize = 250;
const REPLACEMENT_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(15));
/// How long a duplicate revision is kept. Whoever made the copy expects to find both, as the conformance test of
/// ControllerRevisions does.
const DUPLICATE_GRACE: SignedDuration = SignedDuration::from_mins(1);

type SetRef = Arc<Object<DaemonSet>>;

impl HasRevisions for DaemonSet {
    const HASH_LABEL: &str = POD_LABEL;
}

#[derive(Debug)]
pub struct PodPlan {
    pub set: SetRef,
    /// The hash of the current template's revision.
    pub hash: Box<str>,
    pub events: Vec<Event>,
    pub revision_writes: Vec<RevisionWrite>,
    /// The nodes that get a pod.
    pub create: Vec<Name>,
    /// Pods that should not be on their node, or that have ended, each with the reason.
    pub delete: Vec<(PodRef, &'static str)>,
    /// Unscheduled pods whose node is not in the cache. They are deleted if a live read does not find it either.
    pub on_missing_node: Vec<PodRef>,
    /// Old pods that the rollout deletes.
    pub replace: Vec<PodRef>,
    /// The status before any of these writes.
    pub status: DaemonStatus,
    pub failed_pod_backoff: FailedPodBackoff,
    pub requeue: Option<Timestamp>,
}

struct DaemonPod {
    pod: PodRef,
    is_updated: bool,
    is_available: bool,
}

/// A node and the set's pods on it. Scheduled pods come first, and then the oldest.
struct NodePods {
    node: Name,
    fit: NodeFit,
    daemons: Vec<DaemonPod>,
}

impl NodePods {
    fn active(&self) -> impl Iterator<Item = &DaemonPod> {
        self.daemons.iter().filter(|it| is_active(&it.pod))
    }

    /// Its pod, if it has just one that is not terminating, and that one has not ended.
    fn only_active_pod(&self) -> Option<&DaemonPod> {
        let mut staying = self.daemons.iter().filter(|it| !it.pod.meta.is_terminating());
        staying.next().filter(|it| is_active(&it.pod) && staying.next().is_none())
    }
}

pub fn plan(
    caches: &DaemonSets,
    set: &SetRef,
    request: &ReconcileRequest,
) -> Result<Plan<DaemonSet, PodPlan>, Error> {
    let (pods, claims) = claim(set, &caches.pods, |_| Membership::Member);
    if let Some(claims) = claims {
        return Ok(Plan::Claim(claims));
    }
    revision::with_history(set, &pods, &caches.revisions, |history| {
        let hashes = history.all.iter().filter(|it| it.data == history.update.data).map(hash_of).collect();
        let mut availability = Availability::new(set.spec.min_ready_seconds, request.now);
        let mut by_node = by_node(set, &pods, &hashes, &mut availability);
        let node_pods = |node: Arc<Object<_>>| NodePods {
            fit: placement::fit(&set.spec.template.spec, &node),
            daemons: by_node.remove(node.meta.name.as_str()).unwrap_or_default(),
            node: node.meta.name.clone(),
        };
        let nodes: Vec<_> = caches.nodes.all().into_iter().map(node_pods).collect();
        // The pod garbage collector removes only the pods that were already bound to the missing node.
        let on_missing_node = by_node.into_values().flatten().map(|it| it.pod);
        let duplicates_kept = duplicates_kept_until(&history).filter(|until| *until > request.now);
        let mut work = PodPlan {
            set: set.clone(),
            hash: hash_of(&history.update).into(),
            events: Vec::new(),
            revision_writes: revision_writes(set, &history, &pods, &hashes, duplicates_kept.is_some()),
            create: Vec::new(),
            delete: Vec::new(),
            on_missing_node: on_missing_node
                .filter(|pod| pod.spec.node_name.is_none() && !pod.meta.is_terminating())
                .take(BURST)
                .collect(),
            replace: Vec::new(),
            status: status(set, &nodes),
            failed_pod_backoff: FailedPodBackoff::from_memory(request, &set.meta),
            requeue: availability.next_change.into_iter().chain(duplicates_kept).min(),
        };
        work.plan_pods(&nodes);
        work
    })
}

fn hash_of(revision: &RevisionRef) -> &str {
    revision.meta.labels.get(POD_LABEL).unwrap_or(&revision.meta.name)
}

fn by_node<'a>(
    set: &SetRef,
    pods: &'a [PodRef],
    hashes: &HashSet<&str>,
    availability: &mut Availability,
) -> HashMap<&'a str, Vec<DaemonPod>> {
    let generation = placement::generation(set);
    let mut by_node = HashMap::<_, Vec<_>>::new();
    // A pod that has ended and is terminating does not occupy its node, however long a finalizer keeps it.
    for pod in pods.iter().filter(|pod| !(pod.is_finished() && pod.meta.is_terminating())) {
        let Some(node) = pod.spec.node_name.as_ref().or(pod.spec.affinity.pinned_node()) else { continue };
        let is_updated = label_of(pod).is_some_and(|hash| hashes.contains(hash))
            || generation.as_deref().is_some_and(|it| pod.meta.labels.get(GENERATION_LABEL) == Some(it));
        let daemon = DaemonPod { pod: pod.clone(), is_updated, is_available: availability.check(pod) };
        by_node.entry(node.as_str()).or_default().push(daemon);
    }
    for daemons in by_node.values_mut() {
        daemons.sort_by_key(|it| (it.pod.spec.node_name.is_none(), it.pod.meta.created));
    }
    by_node
}

fn status(set: &SetRef, nodes: &[NodePods]) -> DaemonStatus {
    let wanted = || nodes.iter().filter(|it| it.fit == NodeFit::ShouldRun);
    let first = || wanted().filter_map(|it| it.daemons.first());
    let (desired, available) = (count(wanted()), count(first().filter(|it| it.is_available)));
    DaemonStatus {
        observed_generation: set.meta.generation,
        desired_number_scheduled: desired,
        current_number_scheduled: count(first()),
        updated_number_scheduled: count(first().filter(|it| it.is_updated)),
        number_ready: count(first().filter(|it| it.pod.is_ready())),
        number_available: available,
        number_unavailable: desired - available,
        number_misscheduled: count(
            nodes.iter().filter(|it| it.fit != NodeFit::ShouldRun && !it.daemons.is_empty()),
        ),
    }
}

/// When the duplicates of the current revision may be deleted, if there are any.
fn duplicates_kept_until(history: &RevisionHistory) -> Option<Timestamp> {
    let newest =
        history.past().filter(|it| it.data == history.update.data).map(|it| it.meta.created).max()?;
    newest.max(history.update.meta.created).checked_add(DUPLICATE_GRACE).ok()
}

/// Prunes and merges revisions. `hashes` are those of all revisions with the current template, of which one is kept.
fn revision_writes(
    set: &SetRef,
    history: &RevisionHistory,
    pods: &[PodRef],
    hashes: &HashSet<&str>,
    keeps_duplicates: bool,
) -> Vec<RevisionWrite> {
    let (hash, in_use) = (hash_of(&history.update), revision::in_use(pods));
    let (duplicates, old): (Vec<_>, Vec<_>) = history.past().partition(|it| it.data == history.update.data);
    let is_unused = |it: &&RevisionRef| !in_use.contains(hash_of(it));
    let excess = revision::excess(old.len(), set.spec.revision_history_limit);
    let duplicates = duplicates.into_iter().filter(|it| !keeps_duplicates && is_unused(it));
    let to_delete = duplicates.chain(old.into_iter().filter(is_unused).take(excess));
    let mismatched =
        pods.iter().filter(|pod| label_of(pod).is_some_and(|it| it != hash && hashes.contains(it)));
    let relabel = mismatched.take(BURST).map(|pod| RevisionWrite::Relabel(pod.clone(), hash.into()));
    to_delete.cloned().map(RevisionWrite::Delete).chain(relabel).chain(history.renumbering()).collect()
}

impl PodPlan {
    fn plan_pods(&mut self, nodes: &[NodePods]) {
        let strategy = &self.set.spec.update_strategy;
        let is_rolling = strategy.kind == "RollingUpdate";
        let bounds = strategy.rolling_update.as_ref().filter(|_| is_rolling);
        let [surge, unavailable] =
            [bounds.and_then(|it| it.max_surge), bounds.and_then(|it| it.max_unavailable)]
                .map(|bound| bound.map_or(0, |it| it.ceil_of(self.status.desired_number_scheduled.max(1))))
                .map(|bound| usize::try_from(bound).unwrap_or(0));
        nodes.iter().for_each(|node_pods| self.plan_node(node_pods, surge > 0));
        let nodes = nodes.iter().filter(|node| {
            node.fit == NodeFit::ShouldRun || node.fit == NodeFit::MayKeepRunning && !node.daemons.is_empty()
        });
        if surge > 0 {
            self.surge(nodes, surge);
        } else if is_rolling {
            self.roll(nodes, unavailable.max(1));
        }
        self.create.truncate(BURST);
        self.delete.truncate(BURST);
        self.replace.truncate(BURST);
    }

    /// Brings a node to one pod, or to an old and a new one if it `may_surge`.
    fn plan_node(&mut self, node_pods: &NodePods, may_surge: bool) {
        let staying = || node_pods.daemons.iter().map(|it| &it.pod).filter(|pod| !pod.meta.is_terminating());
        if node_pods.fit == NodeFit::MustNotRun {
            return self.delete.extend(staying().map(|pod| {
                (pod.clone(), "its node does not match, or has a taint that it does not tolerate")
            }));
        }
        let has_no_pod = if may_surge { staying().next().is_none() } else { node_pods.daemons.is_empty() };
        if has_no_pod && node_pods.fit == NodeFit::ShouldRun {
            self.create.push(node_pods.node.clone());
        }
        staying().filter(|pod| pod.is_finished()).for_each(|pod| self.delete_finished(&node_pods.node, pod));

        let [old, new] = [false, true].map(|updated| node_pods.active().find(|it| it.is_updated == updated));
        let kept = match (old, new) {
            (Some(old), Some(new)) if may_surge => {
                [Some(new), (old.pod.is_ready() && !new.is_available).then_some(old)]
            }
            _ => [node_pods.active().next(), None],
        };
        let extra = node_pods.active().filter(|it| kept.iter().flatten().all(|kept| kept.pod != it.pod));
        self.delete.extend(extra.map(|it| (it.pod.clone(), "its node has another pod of the set")));
    }

    /// Deletes an ended pod, unless its node is backing off.
    fn delete_finished(&mut self, node: &Name, pod: &PodRef) {
        if self.delete.len() >= BURST || !self.failed_pod_backoff.try_replace(node, REPLACEMENT_BACKOFF) {
            return;
        }
        let place = format!("daemon pod {}/{} on node {node}", pod.meta.namespace, pod.meta.name);
        self.events.push(match pod.status.phase {
            Phase::Failed => {
                Event::warning("FailedDaemonPod", format!("Found failed {place}, will try to kill it"))
            }
            _ => {
                Event::normal("SucceededDaemonPod", format!("Found succeeded {place}, will try to delete it"))
            }
        });
        self.delete.push((pod.clone(), "it has ended, and is to be replaced"));
    }

    /// Deletes old pods, as long as at most `limit` nodes are without an available pod.
    fn roll<'a>(&mut self, nodes: impl Iterator<Item = &'a NodePods> + Clone, limit: usize) {
        let down = nodes
            .clone()
            .filter(|node_pods| node_pods.only_active_pod().is_none_or(|it| !it.is_available))
            .count();
        let (serving, broken): (Vec<_>, Vec<_>) = nodes
            .filter_map(NodePods::only_active_pod)
            .filter(|it| !it.is_updated)
            .partition(|it| it.is_available);
        let to_delete = broken.into_iter().chain(serving.into_iter().take(limit.saturating_sub(down)));
        self.replace.extend(to_delete.map(|it| it.pod.clone()));
    }

    /// Starts new pods beside old ones, on at most `limit` nodes whose old pod is available.
    fn surge<'a>(&mut self, nodes: impl Iterator<Item = &'a NodePods> + Clone, limit: usize) {
        let is_busy = |node_pods: &&NodePods| {
            node_pods.only_active_pod().is_none() && node_pods.active().any(|it| !it.is_updated)
        };
        let mut room = limit.saturating_sub(nodes.clone().filter(is_busy).count());
        let served = nodes.clone().filter(|node_pods| node_pods.active().any(|it| it.is_available)).count();
        let mut spare =
            served.saturating_sub(nodes.clone().filter(|it| it.fit == NodeFit::ShouldRun).count());
        let take = |budget: &mut usize| budget.checked_sub(1).map(|rest| *budget = rest).is_some();
        for node_pods in nodes {
            let Some(old) = node_pods.only_active_pod().filter(|it| !it.is_updated) else { continue };
            if node_pods.fit == NodeFit::ShouldRun {
                if !old.is_available || take(&mut room) {
                    self.create.push(node_pods.node.clone());
                }
            } else if !old.is_available {
                // This node gets no new pod, and its old one is not available, so deleting it costs nothing.
                self.delete.push((
                    old.pod.clone(),
                    "it is outdated and unavailable, on a node that gets no new pod",
                ));
            } else if take(&mut spare) {
                // An available one is deleted only when enough other nodes have an available pod.
                self.replace.push(old.pod.clone());
            }
        }
    }
}
