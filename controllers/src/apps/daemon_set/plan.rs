//! Decides what a DaemonSet does next. It looks at each node and each of its pods a fixed number of times.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use shoal_actors::{Backoff, Error, Event, Name, Object, Pass};

use super::DaemonSets;
use super::placement::{self, Fit, GENERATION_LABEL};
use crate::apps::revision::{self, Chore, History, POD_LABEL, Plan, RevisionRef, Versioned, label_of};
use crate::pods::availability::Availability;
use crate::pods::claim::{Interest, claim};
use crate::pods::strikes::Strikes;
use crate::pods::{PodRef, count, is_active};
use crate::views::daemon_set::{DaemonSet, DaemonStatus};
use crate::views::pod::Phase;

/// The most pods in each list of one pass.
pub const BURST: usize = 250;
const REPLACEMENT: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(15));
/// How long equal revisions stand side by side. Whoever made a copy expects to find both, as the
/// conformance test of ControllerRevisions does.
const DUPLICATE_GRACE: SignedDuration = SignedDuration::from_mins(1);

type SetRef = Arc<Object<DaemonSet>>;

impl Versioned for DaemonSet {
    const HASH_LABEL: &str = POD_LABEL;
}

#[derive(Debug)]
pub struct Work {
    pub set: SetRef,
    /// The hash of the present template's revision.
    pub hash: Box<str>,
    pub events: Vec<Event>,
    pub chores: Vec<Chore>,
    /// The nodes that get a pod.
    pub create: Vec<Name>,
    /// Pods that have no business where they are.
    pub delete: Vec<PodRef>,
    /// Pods that wait for a node that the cache lacks. They go if it really does not exist.
    pub stranded: Vec<PodRef>,
    /// Pods that the rollout takes down.
    pub replace: Vec<PodRef>,
    /// The status before all that.
    pub status: DaemonStatus,
    pub strikes: Strikes,
    pub wake: Option<Timestamp>,
}

struct Daemon {
    pod: PodRef,
    is_updated: bool,
    is_available: bool,
}

/// A node and the set's pods on it, the one with the best right first.
struct Post {
    node: Name,
    fit: Fit,
    daemons: Vec<Daemon>,
}

impl Post {
    fn active(&self) -> impl Iterator<Item = &Daemon> {
        self.daemons.iter().filter(|it| is_active(&it.pod))
    }

    /// Its pod, if it has just one that is not terminating, and that one has not ended.
    fn sole(&self) -> Option<&Daemon> {
        let mut staying = self.daemons.iter().filter(|it| !it.pod.meta.is_terminating());
        staying.next().filter(|it| is_active(&it.pod) && staying.next().is_none())
    }
}

pub fn plan(caches: &DaemonSets, set: &SetRef, pass: &Pass) -> Result<Plan<DaemonSet, Work>, Error> {
    let (pods, claims) = claim(set, &caches.pods, |_| Interest::Member);
    if let Some(claims) = claims {
        return Ok(Plan::Claim(claims));
    }
    revision::with_history(set, &pods, &caches.revisions, |history| {
        let hashes = history.all.iter().filter(|it| it.data == history.update.data).map(hash_of).collect();
        let mut availability = Availability::new(set.spec.min_ready_seconds, pass.now);
        let mut by_node = by_node(set, &pods, &hashes, &mut availability);
        let post = |node: Arc<Object<_>>| Post {
            fit: placement::fit(&set.spec.template.spec, &node),
            daemons: by_node.remove(node.meta.name.as_str()).unwrap_or_default(),
            node: node.meta.name.clone(),
        };
        let posts: Vec<_> = caches.nodes.all().into_iter().map(post).collect();
        // The pod collector sees only to pods that were bound to their lost node.
        let stranded = by_node.into_values().flatten().map(|it| it.pod);
        let duplicates_kept = duplicates_kept_until(&history).filter(|until| *until > pass.now);
        let mut work = Work {
            set: set.clone(),
            hash: hash_of(&history.update).into(),
            events: Vec::new(),
            chores: chores(set, &history, &pods, &hashes, duplicates_kept.is_some()),
            create: Vec::new(),
            delete: Vec::new(),
            stranded: stranded
                .filter(|pod| pod.spec.node_name.is_none() && !pod.meta.is_terminating())
                .take(BURST)
                .collect(),
            replace: Vec::new(),
            status: status(set, &posts),
            strikes: Strikes::recall(pass, &set.meta),
            wake: availability.next_change.into_iter().chain(duplicates_kept).min(),
        };
        work.steer(&posts);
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
) -> HashMap<&'a str, Vec<Daemon>> {
    let generation = placement::generation(set);
    let mut by_node = HashMap::<_, Vec<_>>::new();
    // A pod that has ended and is deleted holds nothing on its node, however long a finalizer keeps it.
    for pod in pods.iter().filter(|pod| !(pod.is_finished() && pod.meta.is_terminating())) {
        let Some(node) = pod.spec.node_name.as_ref().or(pod.spec.affinity.pinned_node()) else { continue };
        let is_updated = label_of(pod).is_some_and(|hash| hashes.contains(hash))
            || generation.as_deref().is_some_and(|it| pod.meta.labels.get(GENERATION_LABEL) == Some(it));
        let daemon = Daemon { pod: pod.clone(), is_updated, is_available: availability.check(pod) };
        by_node.entry(node.as_str()).or_default().push(daemon);
    }
    for daemons in by_node.values_mut() {
        daemons.sort_by_key(|it| (it.pod.spec.node_name.is_none(), it.pod.meta.created));
    }
    by_node
}

fn status(set: &SetRef, posts: &[Post]) -> DaemonStatus {
    let wanted = || posts.iter().filter(|it| it.fit == Fit::Wanted);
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
        number_misscheduled: count(posts.iter().filter(|it| it.fit != Fit::Wanted && !it.daemons.is_empty())),
    }
}

/// When the revisions that equal the template's may go, if there are any.
fn duplicates_kept_until(history: &History) -> Option<Timestamp> {
    let newest =
        history.past().filter(|it| it.data == history.update.data).map(|it| it.meta.created).max()?;
    newest.max(history.update.meta.created).checked_add(DUPLICATE_GRACE).ok()
}

/// `hashes` are those of the revisions that are equal to the template's. Only one of them is kept.
fn chores(
    set: &SetRef,
    history: &History,
    pods: &[PodRef],
    hashes: &HashSet<&str>,
    keeps_duplicates: bool,
) -> Vec<Chore> {
    let (hash, in_use) = (hash_of(&history.update), revision::in_use(pods));
    let (twins, old): (Vec<_>, Vec<_>) = history.past().partition(|it| it.data == history.update.data);
    let is_unused = |it: &&RevisionRef| !in_use.contains(hash_of(it));
    let excess = revision::excess(old.len(), set.spec.revision_history_limit);
    let twins = twins.into_iter().filter(|it| !keeps_duplicates && is_unused(it));
    let doomed = twins.chain(old.into_iter().filter(is_unused).take(excess));
    let strays = pods.iter().filter(|pod| label_of(pod).is_some_and(|it| it != hash && hashes.contains(it)));
    let relabel = strays.take(BURST).map(|pod| Chore::Relabel(pod.clone(), hash.into()));
    doomed.cloned().map(Chore::Delete).chain(relabel).chain(history.promotion()).collect()
}

impl Work {
    fn steer(&mut self, posts: &[Post]) {
        let strategy = &self.set.spec.update_strategy;
        let is_rolling = strategy.kind == "RollingUpdate";
        let bounds = strategy.rolling_update.as_ref().filter(|_| is_rolling);
        let [surge, unavailable] =
            [bounds.and_then(|it| it.max_surge), bounds.and_then(|it| it.max_unavailable)]
                .map(|bound| bound.map_or(0, |it| it.ceil_of(self.status.desired_number_scheduled.max(1))))
                .map(|bound| usize::try_from(bound).unwrap_or(0));
        posts.iter().for_each(|post| self.staff(post, surge > 0));
        let posts = posts
            .iter()
            .filter(|it| it.fit == Fit::Wanted || it.fit == Fit::Tolerated && !it.daemons.is_empty());
        if surge > 0 {
            self.surge(posts, surge);
        } else if is_rolling {
            self.roll(posts, unavailable.max(1));
        }
        self.create.truncate(BURST);
        self.delete.truncate(BURST);
        self.replace.truncate(BURST);
    }

    /// Brings a node to one pod, or to an old and a new one if it `may_surge`.
    fn staff(&mut self, post: &Post, may_surge: bool) {
        let staying = || post.daemons.iter().map(|it| &it.pod).filter(|pod| !pod.meta.is_terminating());
        if post.fit == Fit::Barred {
            return self.delete.extend(staying().cloned());
        }
        let is_vacant = if may_surge { staying().next().is_none() } else { post.daemons.is_empty() };
        if is_vacant && post.fit == Fit::Wanted {
            self.create.push(post.node.clone());
        }
        staying().filter(|pod| pod.is_finished()).for_each(|pod| self.clear(&post.node, pod));

        let [old, new] = [false, true].map(|updated| post.active().find(|it| it.is_updated == updated));
        let kept = match (old, new) {
            (Some(old), Some(new)) if may_surge => {
                [Some(new), (old.pod.is_ready() && !new.is_available).then_some(old)]
            }
            _ => [post.active().next(), None],
        };
        let extra = post.active().filter(|it| kept.iter().flatten().all(|kept| kept.pod != it.pod));
        self.delete.extend(extra.map(|it| it.pod.clone()));
    }

    /// Deletes an ended pod, unless its node is backing off.
    fn clear(&mut self, node: &Name, pod: &PodRef) {
        if self.delete.len() >= BURST || !self.strikes.strike(node, REPLACEMENT) {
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
        self.delete.push(pod.clone());
    }

    /// Takes old pods down while at most `limit` nodes are without an available one.
    fn roll<'a>(&mut self, posts: impl Iterator<Item = &'a Post> + Clone, limit: usize) {
        let down = posts.clone().filter(|post| post.sole().is_none_or(|it| !it.is_available)).count();
        let (serving, broken): (Vec<_>, Vec<_>) =
            posts.filter_map(Post::sole).filter(|it| !it.is_updated).partition(|it| it.is_available);
        let doomed = broken.into_iter().chain(serving.into_iter().take(limit.saturating_sub(down)));
        self.replace.extend(doomed.map(|it| it.pod.clone()));
    }

    /// Starts new pods beside old ones, on at most `limit` nodes whose old pod is available.
    fn surge<'a>(&mut self, posts: impl Iterator<Item = &'a Post> + Clone, limit: usize) {
        let is_busy = |post: &&Post| post.sole().is_none() && post.active().any(|it| !it.is_updated);
        let mut room = limit.saturating_sub(posts.clone().filter(is_busy).count());
        let served = posts.clone().filter(|post| post.active().any(|it| it.is_available)).count();
        let mut spare = served.saturating_sub(posts.clone().filter(|it| it.fit == Fit::Wanted).count());
        let take = |budget: &mut usize| budget.checked_sub(1).map(|rest| *budget = rest).is_some();
        for post in posts {
            let Some(old) = post.sole().filter(|it| !it.is_updated) else { continue };
            if post.fit == Fit::Wanted {
                if !old.is_available || take(&mut room) {
                    self.create.push(post.node.clone());
                }
            } else if !old.is_available {
                // No new pod can follow here, and the old one serves nobody.
                self.delete.push(old.pod.clone());
            } else if take(&mut spare) {
                // One that does serve goes when enough others do.
                self.replace.push(old.pod.clone());
            }
        }
    }
}
