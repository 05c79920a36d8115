//! What to do about one object, as a dependent or as an owner that is being deleted.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Absent, Event, Everything, Meta, Owner, Propagation};

use crate::lifecycle::BATCH;

/// The bounds of the wait before another look at a dependent whose owner no cache shows.
const SOONEST: Duration = Duration::from_secs(1);
const LATEST: Duration = Duration::from_secs(60);

/// Why a terminating object waits for the collector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    Orphan,
    Foreground,
}

impl Wait {
    pub fn of(object: &Meta) -> Option<Self> {
        Self::asked_by(object).filter(|_| object.is_terminating())
    }

    fn asked_by(object: &Meta) -> Option<Self> {
        [Self::Orphan, Self::Foreground].into_iter().find(|wait| object.has_finalizer(wait.finalizer()))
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
pub enum Standing {
    Alive,
    /// It waits for its dependents to go.
    Waiting,
    /// It is not where the reference points. It was deleted, or is in another namespace.
    Gone(Absent),
    /// It is gone, and its dependents were to stay.
    Orphaning,
    /// Its kind is not served, so nobody can tell.
    Unknown,
    /// It is namespaced and the dependent is not, so the reference names nothing.
    OutOfScope,
}

impl Standing {
    pub fn of(owner: &Meta) -> Self {
        if Wait::of(owner) == Some(Wait::Foreground) { Self::Waiting } else { Self::Alive }
    }
}

#[derive(Default)]
pub enum Facts {
    #[default]
    Nothing,
    /// The dependent and each of its owners, in order, as read live.
    Suspect { dependent: Meta, owners: Vec<Standing> },
    /// `owner` is as it was before the caches caught up, if they did.
    Waiting { owner: Meta, wait: Wait, caught_up: bool },
}

/// Each write holds only if the object is still as it was read.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Each of its owners is among the `absent`, or waits for it to go.
    Delete {
        dependent: Meta,
        propagation: Propagation,
        absent: Vec<Absent>,
    },
    SetOwners(Meta, Vec<Owner>),
    /// Lifts the finalizer of that wait.
    Release(Meta, Wait),
    Warn(Meta, Event),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub again: Option<Duration>,
}

pub fn cached_owner(cache: &Everything, dependent: &Meta, owner: &Owner) -> Option<Meta> {
    cache
        .get(owner.serving_group(), &owner.kind, &dependent.namespace, &owner.name)
        .filter(|found| found.uid == owner.uid)
}

/// Whether the caches fail to show that all owners of an object live.
pub fn is_suspect(object: &Meta, cache: &Everything) -> bool {
    let lives =
        |owner| cached_owner(cache, object, owner).is_some_and(|it| Standing::of(&it) == Standing::Alive);
    !object.is_terminating() && !object.owners.iter().all(lives)
}

/// Some of the dependents that keep an owner's finalizer in place, if any do. The owner runs again as each of them
/// goes, so to gather all would take quadratic time.
pub fn waits_for(owner: &Meta, wait: Wait, cache: &Everything) -> Vec<Meta> {
    if wait == Wait::Orphan {
        return cache.some_dependents(owner, BATCH, |_| true);
    }
    let is_blocking = |dependent: &Meta| dependent.owners.iter().any(|it| it.uid == owner.uid && blocks(it));
    let first = cache.some_dependents(owner, 1, is_blocking);
    if first.iter().all(|dependent| Wait::of(dependent) != Some(Wait::Foreground)) {
        return first;
    }
    let cycle = waiting_above(owner, cache);
    cache.some_dependents(owner, 1, |dependent| is_blocking(dependent) && !cycle.contains(&dependent.uid))
}

fn blocks(owner: &Owner) -> bool {
    owner.block_owner_deletion == Some(true)
}

/// The objects that wait for this one, directly or through others. To wait for them in turn would never end.
fn waiting_above(object: &Meta, cache: &Everything) -> HashSet<shoal_actors::Uid> {
    let (mut found, mut open) = (HashSet::new(), vec![object.clone()]);
    while let Some(below) = open.pop() {
        let blocked =
            below.owners.iter().filter(|it| blocks(it)).filter_map(|it| cached_owner(cache, &below, it));
        open.extend(
            blocked.filter(|it| Standing::of(it) == Standing::Waiting && found.insert(it.uid.clone())),
        );
    }
    found
}

pub fn plan(facts: Facts, cache: &Everything, now: Timestamp) -> Plan {
    match facts {
        Facts::Nothing => Plan::default(),
        Facts::Suspect { dependent, owners } => collect(dependent, &owners, cache, now),
        Facts::Waiting { owner, wait, caught_up } => release(owner, wait, caught_up, cache),
    }
}

fn collect(dependent: Meta, standings: &[Standing], cache: &Everything, now: Timestamp) -> Plan {
    let owners = || dependent.owners.iter().zip(standings);
    let elsewhere = |owner: &Owner| {
        cache
            .namesakes(owner.serving_group(), &owner.kind, &owner.name)
            .iter()
            .any(|it| it.uid == owner.uid && it.namespace != dependent.namespace)
    };
    let misplaced = owners().filter(|(owner, standing)| match standing {
        Standing::OutOfScope => true,
        Standing::Gone(_) => elsewhere(owner),
        _ => false,
    });
    let mut plan = Plan::default();
    plan.steps.extend(
        misplaced.map(|(owner, _)| Step::Warn(dependent.clone(), misplaced_event(&dependent, owner))),
    );

    let alive: Vec<_> =
        owners().filter(|(_, it)| **it == Standing::Alive).map(|(owner, _)| owner.clone()).collect();
    let unknown = standings.contains(&Standing::Unknown);
    // An owner can go before any cache has shown it, and then no change tells of that.
    if unknown || alive.iter().any(|owner| cached_owner(cache, &dependent, owner).is_none()) {
        let age = Duration::try_from(now.duration_since(dependent.created)).unwrap_or_default();
        plan.again = Some(age.clamp(SOONEST, LATEST));
    }
    if unknown || alive.len() == standings.len() || standings.contains(&Standing::OutOfScope) {
        // Not garbage, or not shown to be.
    } else if !alive.is_empty() || standings.contains(&Standing::Orphaning) {
        // This also frees an owner that waits for it.
        plan.steps.push(Step::SetOwners(dependent, alive));
    } else {
        let passes_on = standings.contains(&Standing::Waiting)
            && !cache.some_dependents(&dependent, 1, |_| true).is_empty();
        let propagation = match Wait::asked_by(&dependent) {
            // An owner's foreground deletion overrides even a wish to orphan, as in KCM.
            _ if passes_on => Propagation::Foreground,
            Some(Wait::Orphan) => Propagation::Orphan,
            Some(Wait::Foreground) => Propagation::Foreground,
            None => Propagation::Background,
        };
        let evidence = |standing: &Standing| match standing {
            Standing::Gone(absent) => Some(absent.clone()),
            _ => None,
        };
        let absent = standings.iter().filter_map(evidence).collect();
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

fn release(owner: Meta, wait: Wait, caught_up: bool, cache: &Everything) -> Plan {
    let dependents = waits_for(&owner, wait, cache);
    let steps = match wait {
        // The last dependent went between the look and the plan.
        _ if dependents.is_empty() && !caught_up => {
            return Plan { steps: Vec::new(), again: Some(Duration::ZERO) };
        }
        _ if dependents.is_empty() => vec![Step::Release(owner, wait)],
        // Each dependent's own key deletes it.
        Wait::Foreground => Vec::new(),
        Wait::Orphan => {
            let disown = |dependent: Meta| {
                let rest = dependent.owners.iter().filter(|it| it.uid != owner.uid).cloned().collect();
                Step::SetOwners(dependent, rest)
            };
            dependents.into_iter().map(disown).collect()
        }
    };
    Plan { steps, again: None }
}
