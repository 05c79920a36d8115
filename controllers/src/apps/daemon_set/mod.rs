//! Keeps one pod of a DaemonSet on every node that it fits.
//!
//! The counterpart of KCM's `daemonset-controller`. Beyond what [`revision`] lists, it differs on purpose:
//!
//! - The back-off for failed pods also holds for pods that succeed, and when `maxSurge` is set.
//! - A rollout goes through the nodes in the order of their names, and pods on deleted nodes do not hold
//!   it up.
//! - Of two revisions with the same bytes, only the pods of the older are relabelled, and it goes when both
//!   are a minute old.
//! - A refused creation is retried as soon as a quota or the namespace changes; see [`create_retry`].

mod placement;
mod plan;
#[cfg(test)]
mod tests;

use shoal_actors::{
    Cache, Change, Controller, ControllerDefinition, Error, Key, Meta, Namespace, Object, ReconcileRequest,
    RequestError, Setup, Verb, Writer,
};

use self::plan::PodPlan;
use super::create_retry;
use super::revision::{self, Plan};
use crate::parallel::in_parallel;
use crate::pods::PodRef;
use crate::pods::claim::enqueue_owners;
use crate::pods::control::{create_pods, delete_pod_of_missing_node, delete_pods};
use crate::pods::template::Template;
use crate::unknown;
use crate::views::daemon_set::DaemonSet;
use crate::views::node::Node;
use crate::views::pod::Pod;
use crate::views::revision::ControllerRevision;

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("daemonset-controller", DaemonSets::new).account("daemon-set-controller")
}

#[derive(Default)]
struct DaemonSets {
    sets: Cache<DaemonSet>,
    pods: Cache<Pod>,
    nodes: Cache<Node>,
    revisions: Cache<ControllerRevision>,
}

impl DaemonSets {
    fn new(setup: &mut Setup) -> Self {
        setup.requires::<DaemonSet>(&[Verb::GET, Verb::UPDATE_STATUS]);
        setup.requires::<Pod>(&[Verb::CREATE, Verb::DELETE, Verb::PATCH]);
        setup.shares_memory();
        let sets = setup.reconciles::<DaemonSet>();
        create_retry::watch(setup, &sets);

        let owners = sets.clone();
        let pods = setup.watches::<Pod>(move |change, keys| {
            if change.alters(|pod| (&pod.meta.labels, &pod.meta.owners, pod.meta.is_terminating()))
                || change.alters(|pod| (pod.is_finished(), pod.is_ready(), pod.ready_since()))
            {
                enqueue_owners(&owners, &change, keys);
            }
        });
        let concerned = sets.clone();
        let nodes = setup.watches::<Node>(move |change, keys| on_node(&concerned, &change, keys));
        Self { revisions: revision::watch(setup, &sets), sets, pods, nodes }
    }
}

/// Enqueues all sets when a node is added or deleted, and otherwise the sets for which its [`placement::NodeFit`]
/// changed.
fn on_node(sets: &Cache<DaemonSet>, change: &Change<'_, Object<Node>>, keys: &mut Vec<Key>) {
    if change.alters(|node| (&node.meta.labels, &node.spec.taints)) {
        let sets = sets.all().into_iter();
        let moved = sets.filter(|set| change.alters(|node| placement::fit(&set.spec.template.spec, node)));
        keys.extend(moved.map(|set| set.meta.key()));
    }
}

impl Controller for DaemonSets {
    type Facts = ();
    type Plan = Option<Plan<DaemonSet, PodPlan>>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        // The revisions of a terminating set may be gone before its pods, so even its status is unknown.
        let set = self.sets.at(&request.key).filter(|set| !set.meta.is_terminating());
        set.map(|set| unknown::check_selector(&set).and_then(|()| plan::plan(self, &set, request)))
            .transpose()
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            None => Ok(()),
            Some(Plan::Claim(claims)) => Ok(claims.execute(writer).await?),
            Some(Plan::CreateRevision(new_revision)) => new_revision.execute(writer).await,
            Some(Plan::Pods(work)) => execute(*work, &self.nodes, writer).await,
        }
    }
}

async fn execute(work: PodPlan, nodes: &Cache<Node>, writer: &Writer) -> Result<(), Error> {
    let PodPlan {
        set,
        hash,
        events,
        revision_writes,
        create,
        delete,
        on_missing_node,
        replace,
        status,
        failed_pod_backoff,
        requeue,
    } = work;
    failed_pod_backoff.remember(writer);
    if let Some(time) = requeue {
        writer.requeue_at(time);
    }
    events.into_iter().for_each(|event| writer.record_event(&set.meta, event));
    let revision_writes = revision::write_revisions(writer, &revision_writes).await;
    let mut created = Ok(());
    if !create.is_empty() {
        let pod = placement::pod(&set, &Template::of(&set)?, &hash);
        let writer =
            &writer.because(format!("{} wants a pod of its present template on that node", set.meta.key()));
        created = create_pods(writer, &set.meta, create.iter().map(|node| placement::pin(&pod, node))).await;
    }
    // While creations are refused, deleting old pods for the rollout would only leave more nodes without one.
    let outdated = replace.iter().filter(|_| created.is_ok());
    let outdated =
        outdated.map(|pod| (&pod.meta, format!("{} is rolling out another template", set.meta.key())));
    let to_delete = delete.iter().map(|(pod, reason)| (&pod.meta, (*reason).to_owned())).chain(outdated);
    let deleted = delete_pods(writer, &set.meta, to_delete).await;
    let cleared = in_parallel(
        on_missing_node.iter().map(|pod| delete_if_node_is_missing(&set.meta, pod, nodes, writer)),
    )
    .await;

    let old = &set.status;
    let is_midway = status.observed_generation == old.observed_generation
        && status.number_unavailable > 0
        && status.number_ready >= old.number_ready;
    if status != *old && !(is_midway && created.is_ok() && writer.defer()) {
        writer.update_status(&set, &status).await?;
    }
    created.and(deleted).and(cleared).and(revision_writes).map_err(create_retry::retry)
}

/// Deletes a pod whose node does not exist. The pod cache may be ahead of the node cache, so this checks live. If the
/// node exists, its watch event triggers the next reconcile.
async fn delete_if_node_is_missing(
    set: &Meta,
    pod: &PodRef,
    nodes: &Cache<Node>,
    writer: &Writer,
) -> Result<(), RequestError> {
    let Some(node) = pod.spec.affinity.pinned_node() else { return Ok(()) };
    // The API server has validated this as a node name, so it needs no escaping.
    let named =
        writer.live().list_now(nodes, &Namespace::default(), &format!("metadata.name={node}")).await?;
    match named.none(|_| true) {
        Some(absent) => delete_pod_of_missing_node(writer, set, &pod.meta, &absent).await,
        None => Ok(()),
    }
}
