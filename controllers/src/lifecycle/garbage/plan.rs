//! What to do about one object, as a dependent or as an owner that is being deleted.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Absent, Event, Meta, MetadataCache, Owner, Propagation};

use crate::lifecycle::BURST;

/// The bounds of the delay before a dependent is checked again, if no cache shows its owner.
const MIN_REQUEUE_DELAY: Duration = Duration::from_secs(1);
const MAX_REQUEUE_DELAY: Duration = Duration::from_secs(60);

/// The finalizer with which a terminating object waits for the garbage collector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GcFinalizer {
    Orphan,
    Foreground,
}

impl GcFinalizer {
    pub fn of(object: &Meta) -> Option<Self> {
        Self::asked_by(object).filter(|_| object.is_terminating())
    }

    fn asked_by(object: &Meta) -> Option<Self> {
        [Self::Orphan, Self::Foreground]
            .into_iter()
            .find(|gc_finalizer| object.has_finalizer(gc_finalizer.finalizer()))
    }

    pub fn finalizer(self) -> &'static str {
        match self {
            Self::Orphan => "orphan",
            Self::Foreground => "foregroundDeletion",
        }
    }
}

/// What a live read showed of one owner.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnerState {
    Alive,
    /// It is in foreground deletion, and waits for its dependents.
    Waiting,
    /// It is not where the reference points. It was deleted, or is in another namespace.
    Gone(Absent),
    /// It was deleted with the policy `Orphan`.
    Orphaning,
    /// Its kind is not served, so nobody can tell.
    Unknown,
    /// It is namespaced and the dependent is not, so the reference names nothing.
    OutOfScope,
}

impl OwnerState {
    pub fn of(owner: &Meta) -> Self {
        if GcFinalizer::of(owner) == Some(GcFinalizer::Foreground) { Self::Waiting } else { Self::Alive }
    }
}

#[derive(Default)]
pub enum Facts {
    #[default]
    Nothing,
    /// The dependent and each of its owners, in order, as read live.
    PossibleGarbage { dependent: Meta, owners: Vec<OwnerState> },
    /// `owner` is as it was before the caches caught up, if they did.
    Waiting { owner: Meta, gc_finalizer: GcFinalizer, caught_up: bool },
}

/// Each write applies only if the object has not changed since it was read.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Each of its owners is either among the `absent`, or in foreground deletion.
    Delete {
        dependent: Meta,
        propagation: Propagation,
        absent: Vec<Absent>,
    },
    SetOwners(Meta, Vec<Owner>),
    /// Removes that finalizer.
    Release(Meta, GcFinalizer),
    Warn(Meta, Event),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub requeue_after: Option<Duration>,
}

/// Why a [`Step::Delete`] is made, for `shoal history`.
pub fn deletion_reason(dependent: &Meta, absent: &[Absent]) -> String {
    let owners =
        Vec::from_iter(dependent.owners.iter().map(|it| format!("{} {}", it.kind, it.name))).join(", ");
    match absent {
        [] => format!("its owner is being deleted in the foreground: {owners}"),
        _ => format!(
            "it has no living owner: {}",
            Vec::from_iter(absent.iter().map(Absent::to_string)).join("; ")
        ),
    }
}

pub fn cached_owner(cache: &MetadataCache, dependent: &Meta, owner: &Owner) -> Option<Meta> {
    cache
        .get(owner.serving_group(), &owner.kind, &dependent.namespace, &owner.name)
        .filter(|found| found.uid == owner.uid)
}

/// Whether the object has an owner that the caches do not show as alive.
pub fn may_be_garbage(object: &Meta, cache: &MetadataCache) -> bool {
    let lives =
        |owner| cached_owner(cache, object, owner).is_some_and(|it| OwnerState::of(&it) == OwnerState::Alive);
    !object.is_terminating() && !object.owners.iter().all(lives)
}

/// Some of the dependents that keep an owner's finalizer in place, if any do. The owner is reconciled each time that
/// one is deleted, so collecting all of them would take quadratic time.
pub fn waits_for(owner: &Meta, gc_finalizer: GcFinalizer, cache: &MetadataCache) -> Vec<Meta> {
    if gc_finalizer == GcFinalizer::Orphan {
        return cache.some_dependents(owner, BURST, |_| true);
    }
    let is_blocking = |dependent: &Meta| dependent.owners.iter().any(|it| it.uid == owner.uid && blocks(it));
    let first = cache.some_dependents(owner, 1, is_blocking);
    if first.iter().all(|dependent| GcFinalizer::of(dependent) != Some(GcFinalizer::Foreground)) {
        return first;
    }
    let cycle = waiting_ancestors(owner, cache);
    cache.some_dependents(owner, 1, |dependent| is_blocking(dependent) && !cycle.contains(&dependent.uid))
}

fn blocks(owner: &Owner) -> bool {
    owner.block_owner_deletion == Some(true)
}

/// The owners that wait for this object, directly or through others. If it waited for one of them too, they would
/// deadlock.
fn waiting_ancestors(object: &Meta, cache: &MetadataCache) -> HashSet<shoal_actors::Uid> {
    let (mut found, mut open) = (HashSet::new(), vec![object.clone()]);
    while let Some(below) = open.pop() {
        let blocked =
            below.owners.iter().filter(|it| blocks(it)).filter_map(|it| cached_owner(cache, &below, it));
        open.extend(
            blocked.filter(|it| OwnerState::of(it) == OwnerState::Waiting && found.insert(it.uid.clone())),
        );
    }
    found
}

pub fn plan(facts: Facts, cache: &MetadataCache, now: Timestamp) -> Plan {
    match facts {
        Facts::Nothing => Plan::default(),
        Facts::PossibleGarbage { dependent, owners } => collect(dependent, &owners, cache, now),
        Facts::Waiting { owner, gc_finalizer, caught_up } => release(owner, gc_finalizer, caught_up, cache),
    }
}

fn collect(dependent: Meta, owner_states: &[OwnerState], cache: &MetadataCache, now: Timestamp) -> Plan {
    let owners = || dependent.owners.iter().zip(owner_states);
    let elsewhere = |owner: &Owner| {
        cache
            .namesakes(owner.serving_group(), &owner.kind, &owner.name)
            .iter()
            .any(|it| it.uid == owner.uid && it.namespace != dependent.namespace)
    };
    let misplaced = owners().filter(|(owner, owner_state)| match owner_state {
        OwnerState::OutOfScope => true,
        OwnerState::Gone(_) => elsewhere(owner),
        _ => false,
    });
    let mut plan = Plan::default();
    plan.steps.extend(
        misplaced.map(|(owner, _)| Step::Warn(dependent.clone(), misplaced_event(&dependent, owner))),
    );

    let alive: Vec<_> =
        owners().filter(|(_, it)| **it == OwnerState::Alive).map(|(owner, _)| owner.clone()).collect();
    let unknown = owner_states.contains(&OwnerState::Unknown);
    // An owner can be deleted before any cache has shown it, and then no watch event triggers the dependent.
    if unknown || alive.iter().any(|owner| cached_owner(cache, &dependent, owner).is_none()) {
        let age = Duration::try_from(now.duration_since(dependent.created)).unwrap_or_default();
        plan.requeue_after = Some(age.clamp(MIN_REQUEUE_DELAY, MAX_REQUEUE_DELAY));
    }
    if unknown || alive.len() == owner_states.len() || owner_states.contains(&OwnerState::OutOfScope) {
        // The object is not garbage, or that cannot be proven.
    } else if !alive.is_empty() || owner_states.contains(&OwnerState::Orphaning) {
        // This also unblocks an owner that is in foreground deletion.
        plan.steps.push(Step::SetOwners(dependent, alive));
    } else {
        let inherits_foreground = owner_states.contains(&OwnerState::Waiting)
            && !cache.some_dependents(&dependent, 1, |_| true).is_empty();
        let propagation = match GcFinalizer::asked_by(&dependent) {
            // An owner's foreground deletion overrides even the dependent's `orphan` finalizer, as in KCM.
            _ if inherits_foreground => Propagation::Foreground,
            Some(GcFinalizer::Orphan) => Propagation::Orphan,
            Some(GcFinalizer::Foreground) => Propagation::Foreground,
            None => Propagation::Background,
        };
        let evidence = |owner_state: &OwnerState| match owner_state {
            OwnerState::Gone(absent) => Some(absent.clone()),
            _ => None,
        };
        let absent = owner_states.iter().filter_map(evidence).collect();
        plan.steps.push(Step::Delete { dependent, propagation, absent });
    }
    plan
}

fn misplaced_event(dependent: &Meta, owner: &Owner) -> Event {
    let (Owner { api_version, kind, name, uid, .. }, namespace) = (owner, &dependent.namespace);
    let reference = format!("[{api_version}/{kind}, namespace: {namespace}, name: {name}, uid: {uid}]");
    Event::warning(
        "OwnerRefInvalidNamespace",
        format!("ownerRef {reference} does not exist in namespace {namespace:?}"),
    )
}

fn release(owner: Meta, gc_finalizer: GcFinalizer, caught_up: bool, cache: &MetadataCache) -> Plan {
    let dependents = waits_for(&owner, gc_finalizer, cache);
    let steps = match gc_finalizer {
        // The last dependent was deleted between `observe` and `plan`, so the caches have not been checked yet.
        _ if dependents.is_empty() && !caught_up => {
            return Plan { steps: Vec::new(), requeue_after: Some(Duration::ZERO) };
        }
        _ if dependents.is_empty() => vec![Step::Release(owner, gc_finalizer)],
        // Each dependent's own key deletes it.
        GcFinalizer::Foreground => Vec::new(),
        GcFinalizer::Orphan => {
            let remove_owner = |dependent: Meta| {
                let rest = dependent.owners.iter().filter(|it| it.uid != owner.uid).cloned().collect();
                Step::SetOwners(dependent, rest)
            };
            dependents.into_iter().map(remove_owner).collect()
        }
    };
    Plan { steps, requeue_after: None }
}
