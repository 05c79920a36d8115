//! The ControllerRevisions in which StatefulSets and DaemonSets record their templates.
//!
//! A revision is found by what it holds and never by its name, so KCM's hashes need no reproducing. What
//! is written has KCM's bytes, as those are what KCM looks for. Unlike KCM:
//!
//! - Any revision can match by meaning, and not only a StatefulSet's newest.
//! - A name that is taken is passed over without a change to `status.collisionCount`.
//! - A name is cut to fit the label in which a StatefulSet's pods repeat it.
//! - A revision whose labels stop matching the selector stays in its owner's history.

#[cfg(test)]
pub mod tests;
mod write;

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};
use shoal_actors::{Cache, Error, HasStatus, Name, Object, Setup};

pub use self::write::{Chore, Draft, do_chores, template_of};
use crate::pods::PodRef;
use crate::pods::claim::{Claims, Interest, claim, claimants};
use crate::pods::template::Template;
use crate::views::revision::{ControllerRevision, Digests};

/// The label by which a pod names its revision.
pub const POD_LABEL: &str = "controller-revision-hash";

/// A name keeps this much of its hash. With less, two templates of one set might get the same name.
const SHORTEST_HASH: usize = 6;
/// What KCM keeps of a set's name.
const LONGEST_STEM: usize = 223;

/// A cached revision.
pub type RevisionRef = Arc<Object<ControllerRevision>>;

/// A workload with a history.
pub trait Versioned: HasStatus {
    /// The label in which its revisions carry their hash.
    const HASH_LABEL: &str;
    /// The longest name of a revision that it can make pods from.
    const LONGEST_NAME: usize = 253;

    /// Whether it can make pods from the revision of that name.
    fn can_use(revision: &Name) -> bool {
        revision.len() <= Self::LONGEST_NAME
    }

    /// The revision of the present template, if its status vouches for one.
    fn vouched(_set: &Object<Self>) -> Option<&Name> {
        None
    }
}

/// A workload's next step.
#[derive(Debug)]
pub enum Plan<K: Versioned, W> {
    /// Settle which pods or revisions are its own.
    Claim(Claims),
    /// Record its template.
    Record(Draft<K>),
    /// Work on its pods.
    Work(Box<W>),
}

/// A workload's revisions.
#[derive(Debug)]
pub struct History {
    /// All of them, oldest first.
    pub all: Vec<RevisionRef>,
    /// The one that holds the present template.
    pub update: RevisionRef,
}

/// The cache of revisions, whose changes trigger the `sets` that they concern.
pub fn watch<K: Versioned>(setup: &mut Setup, sets: &Cache<K>) -> Cache<ControllerRevision> {
    setup.needs::<ControllerRevision>(&["get", "list", "create", "patch", "delete"]);
    let sets = sets.clone();
    setup.watches(move |change, keys| claimants(&sets, &change, keys))
}

/// Plans `work` if the history of `set` holds its template, and otherwise the step towards that.
pub fn with_history<K: Versioned, W>(
    set: &Arc<Object<K>>,
    pods: &[PodRef],
    revisions: &Cache<ControllerRevision>,
    work: impl FnOnce(History) -> W,
) -> Result<Plan<K, W>, Error> {
    let interest = |it: &Object<ControllerRevision>| match it.meta.controller() {
        Some(_) => Interest::Bystander,
        None => Interest::Member,
    };
    if let (_, Some(claims)) = claim(set, revisions, interest) {
        return Ok(Plan::Claim(claims));
    }
    let mut all = revisions.controlled_by(&set.meta);
    all.sort_by_key(|it| (it.revision, it.meta.created));

    let digests = Digests::of(data(Template::of(set)?));
    let usable = || all.iter().rev().filter(|it| K::can_use(&it.meta.name));
    let newest = |wanted: &dyn Fn(&RevisionRef) -> bool| usable().find(|it| wanted(it)).cloned();
    let found = newest(&|it| it.data.exact == digests.exact)
        .or_else(|| newest(&|it| it.data.meaning == digests.meaning));
    let update = match found {
        Some(update) => update,
        None => {
            let name = name_for(set, digests, revisions);
            // If that is one of its own, a webhook or a newer API server has made the two differ.
            let Some(update) = newest(&|it| it.meta.name == name) else {
                let forerunners = forerunners(set, digests, revisions);
                let is_history_missing = all.is_empty() && !pods.is_empty();
                let (set, number) = (set.clone(), next(&all));
                return Ok(Plan::Record(Draft { set, name, number, forerunners, is_history_missing }));
            };
            update
        }
    };
    Ok(Plan::Work(Box::new(work(History { all, update }))))
}

/// A revision's `data`: a patch that restores the template, which `kubectl rollout undo` applies as it is.
fn data(Template(mut template): Template) -> Value {
    if let Some(fields) = template.as_object_mut() {
        fields.insert("$patch".into(), "replace".into());
    }
    json!({"spec": {"template": template}})
}

fn next(all: &[RevisionRef]) -> i64 {
    all.last().map_or(1, |last| last.revision.saturating_add(1))
}

/// The first name for the template's revision that nobody else has. A lost revision gets its name back,
/// as pods refer to it.
fn name_for<K: Versioned>(set: &Object<K>, digests: Digests, revisions: &Cache<ControllerRevision>) -> Name {
    let meta = &set.meta;
    let stem: String =
        meta.name.chars().take(LONGEST_STEM.min(K::LONGEST_NAME - 1 - SHORTEST_HASH)).collect();
    // A cut may end on a dot, which no dash may follow.
    let stem = stem.trim_end_matches('.');
    let room = K::LONGEST_NAME.saturating_sub(stem.len() + 1);
    let fresh = (0..i32::MAX).map(|salt| format!("{stem}-{:.room$}", digests.meaning.spell(salt)).into());
    let is_free =
        |name: &Name| revisions.get(&meta.namespace, name).is_none_or(|it| it.meta.is_controlled_by(meta));
    K::vouched(set)
        .filter(|name| K::can_use(name))
        .cloned()
        .into_iter()
        .chain(fresh)
        .find(is_free)
        .unwrap_or_default()
}

/// The revisions of this template that still seem to belong to an earlier set of the same name.
fn forerunners<K: Versioned>(
    set: &Object<K>,
    digests: Digests,
    revisions: &Cache<ControllerRevision>,
) -> Vec<RevisionRef> {
    let mut found = set.selector().map(|it| revisions.select(&set.meta.namespace, it)).unwrap_or_default();
    found.retain(|it| {
        it.data.meaning == digests.meaning
            && it.meta.controller_key(&set.meta.resource) == Some(set.meta.key())
    });
    found
}

/// The revision that `pod` says it is of.
pub fn label_of(pod: &PodRef) -> Option<&str> {
    pod.meta.labels.get(POD_LABEL)
}

/// The labels by which `pods` name revisions.
pub fn in_use(pods: &[PodRef]) -> HashSet<&str> {
    pods.iter().filter_map(label_of).collect()
}

impl History {
    /// Makes the template's revision the newest, after a rollback.
    pub fn promotion(&self) -> Option<Chore> {
        let is_behind = self.all.iter().any(|it| it.revision > self.update.revision);
        is_behind.then(|| Chore::Renumber(self.update.clone(), next(&self.all)))
    }

    /// The other revisions, oldest first.
    pub fn past(&self) -> impl Iterator<Item = &RevisionRef> {
        self.all.iter().filter(|it| **it != self.update && !it.meta.is_terminating())
    }
}

/// By how much `count` revisions exceed a `revisionHistoryLimit`. A negative one is no limit.
pub fn excess(count: usize, limit: Option<i32>) -> usize {
    usize::try_from(limit.unwrap_or(10)).map_or(0, |limit| count.saturating_sub(limit))
}
