//! The ControllerRevisions in which StatefulSets and DaemonSets record their templates.
//!
//! A revision is found by its content and never by its name, so shoal need not reproduce KCM's hashes. The content is
//! written byte for byte as KCM writes it, because KCM compares bytes. Unlike KCM:
//!
//! - Any revision can match semantically, and not only a StatefulSet's newest.
//! - A name that is taken is passed over without a change to `status.collisionCount`.
//! - A name is cut to fit the label in which a StatefulSet's pods repeat it.
//! - A revision whose labels stop matching the selector stays in its owner's history.

#[cfg(test)]
pub mod tests;
mod write;

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};
use shoal_actors::{Cache, Error, HasStatus, Name, Object, Setup, Verb};

pub use self::write::{NewRevision, RevisionWrite, template_of, write_revisions};
use crate::pods::PodRef;
use crate::pods::claim::{Membership, OwnershipChanges, claim, enqueue_owners};
use crate::pods::template::Template;
use crate::views::revision::{ControllerRevision, Digests};

/// The label by which a pod names its revision.
pub const POD_LABEL: &str = "controller-revision-hash";

/// A name keeps at least this much of its hash. With less, two templates of one set might get the same name.
const MIN_HASH_LEN: usize = 6;
/// What KCM keeps of a set's name.
const MAX_STEM_LEN: usize = 223;

/// A cached revision.
pub type RevisionRef = Arc<Object<ControllerRevision>>;

/// A workload with a history.
pub trait HasRevisions: HasStatus {
    /// The label in which its revisions carry their hash.
    const HASH_LABEL: &str;
    /// The longest name of a revision that it can make pods from.
    const MAX_NAME_LEN: usize = 253;

    /// Whether it can make pods from the revision of that name.
    fn can_use(revision: &Name) -> bool {
        revision.len() <= Self::MAX_NAME_LEN
    }

    /// The revision of the current template, if the status is up to date and names one.
    fn update_revision_in_status(_set: &Object<Self>) -> Option<&Name> {
        None
    }
}

/// A workload's next step.
#[derive(Debug)]
pub enum Plan<K: HasRevisions, W> {
    /// Adopt or release pods or revisions first.
    Claim(OwnershipChanges),
    /// Create the revision of its template first.
    CreateRevision(NewRevision<K>),
    /// Create, repair and delete its pods.
    Pods(Box<W>),
}

/// A workload's revisions.
#[derive(Debug)]
pub struct RevisionHistory {
    /// All of them, oldest first.
    pub all: Vec<RevisionRef>,
    /// The one that holds the current template.
    pub update: RevisionRef,
}

/// The cache of revisions, whose changes trigger the `sets` that they concern.
pub fn watch<K: HasRevisions>(setup: &mut Setup, sets: &Cache<K>) -> Cache<ControllerRevision> {
    setup.requires::<ControllerRevision>(&[Verb::GET, Verb::LIST, Verb::CREATE, Verb::PATCH, Verb::DELETE]);
    let sets = sets.clone();
    setup.watches(move |change, keys| enqueue_owners(&sets, &change, keys))
}

/// Plans `work` if `set` has a revision of its template. Otherwise it plans to adopt or create one.
pub fn with_history<K: HasRevisions, W>(
    set: &Arc<Object<K>>,
    pods: &[PodRef],
    revisions: &Cache<ControllerRevision>,
    work: impl FnOnce(RevisionHistory) -> W,
) -> Result<Plan<K, W>, Error> {
    let membership = |revision: &Object<ControllerRevision>| match revision.meta.controller() {
        Some(_) => Membership::Inactive,
        None => Membership::Member,
    };
    if let (_, Some(claims)) = claim(set, revisions, membership) {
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
            // If the set already owns a revision of that name, a webhook or a newer API server has changed its content.
            // Use it, or revisions would be created without end.
            let Some(update) = newest(&|it| it.meta.name == name) else {
                let possible_orphans = possible_orphans(set, digests, revisions);
                let is_history_missing = all.is_empty() && !pods.is_empty();
                let (set, number) = (set.clone(), next(&all));
                return Ok(Plan::CreateRevision(NewRevision {
                    set,
                    name,
                    number,
                    possible_orphans,
                    is_history_missing,
                }));
            };
            update
        }
    };
    Ok(Plan::Pods(Box::new(work(RevisionHistory { all, update }))))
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

/// The first free name for the template's revision. A revision that was deleted gets its old name back, because pods
/// still refer to it.
fn name_for<K: HasRevisions>(
    set: &Object<K>,
    digests: Digests,
    revisions: &Cache<ControllerRevision>,
) -> Name {
    let meta = &set.meta;
    let stem: String = meta.name.chars().take(MAX_STEM_LEN.min(K::MAX_NAME_LEN - 1 - MIN_HASH_LEN)).collect();
    // The truncated name may end with a dot, and a dash after a dot is invalid.
    let stem = stem.trim_end_matches('.');
    let room = K::MAX_NAME_LEN.saturating_sub(stem.len() + 1);
    let fresh =
        (0..i32::MAX).map(|salt| format!("{stem}-{:.room$}", digests.meaning.to_name_suffix(salt)).into());
    let is_free =
        |name: &Name| revisions.get(&meta.namespace, name).is_none_or(|it| it.meta.is_controlled_by(meta));
    K::update_revision_in_status(set)
        .filter(|name| K::can_use(name))
        .cloned()
        .into_iter()
        .chain(fresh)
        .find(is_free)
        .unwrap_or_default()
}

/// The revisions of this template that the cache shows as owned by an earlier set of the same name. They may have been
/// orphaned since.
fn possible_orphans<K: HasRevisions>(
    set: &Object<K>,
    digests: Digests,
    revisions: &Cache<ControllerRevision>,
) -> Vec<RevisionRef> {
    let mut found = set.selector().map(|it| revisions.select(&set.meta.namespace, it)).unwrap_or_default();
    found.retain(|revision| {
        revision.data.meaning == digests.meaning
            && revision.meta.controller_key(&set.meta.resource) == Some(set.meta.key())
    });
    found
}

/// The revision that the label of `pod` names.
pub fn label_of(pod: &PodRef) -> Option<&str> {
    pod.meta.labels.get(POD_LABEL)
}

/// The labels by which `pods` name revisions.
pub fn in_use(pods: &[PodRef]) -> HashSet<&str> {
    pods.iter().filter_map(label_of).collect()
}

impl RevisionHistory {
    /// Makes the template's revision the newest, after a rollback.
    pub fn renumbering(&self) -> Option<RevisionWrite> {
        let is_behind = self.all.iter().any(|it| it.revision > self.update.revision);
        is_behind.then(|| RevisionWrite::Renumber(self.update.clone(), next(&self.all)))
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
