//! Draws a user's actions from a seed, and knows what each should lead to.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use crate::faults::apis::ApiFault;

const MOST_REPLICAS: u32 = 4;

/// To add a kind, list it in [`Kind::ALL`] and give it a path and a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Deployment,
    ReplicaSet,
    ReplicationController,
    Service,
}

impl Kind {
    pub const ALL: [Self; 4] =
        [Self::Deployment, Self::ReplicaSet, Self::ReplicationController, Self::Service];
}

/// Each kind has two names, so that a new object often meets what an earlier one left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub Kind, pub u32);

impl Id {
    pub fn name(self) -> String {
        format!("{:?}-{}", self.0, self.1).to_lowercase()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cascade {
    Background,
    Foreground,
    Orphan,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Create,
    Scale,
    Edit,
    Delete(Cascade),
    FailPod,
    DeletePod,
}

/// What the user wants of one object.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wish {
    pub replicas: u32,
    /// Picks the image, or a Service's selector and port. Few, so that an edit often goes back.
    pub version: u32,
    /// Picks a Deployment's strategy, or makes a Service headless.
    pub variant: bool,
    /// The object is deleted, and its pods live on.
    pub orphaned: bool,
    /// Its pods differ from each other, so that it would matter which of them a scale-down happens to take.
    mixed: bool,
}

pub type Wishes = BTreeMap<Id, Wish>;

pub struct Step {
    pub action: Action,
    pub id: Id,
    /// All that should exist afterwards.
    pub after: Wishes,
    /// How many of the object's pods and ReplicaSets the action may end.
    pub may_end: usize,
}

/// The fault, if any, that strikes during each step, with its seed.
pub fn api_faults(seed: u64) -> impl Iterator<Item = Option<(ApiFault, u64)>> {
    let mut faults = ApiFault::ALL.to_vec();
    // The replicas have no proxies here.
    faults.retain(|fault| *fault != ApiFault::IncompleteDiscovery);
    let mut rng = StdRng::seed_from_u64(!seed);
    faults.shuffle(&mut rng);
    let mut deck = faults.into_iter().cycle();
    std::iter::repeat_with(
        move || if rng.random_bool(0.4) { deck.next().zip(Some(rng.random())) } else { None },
    )
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {}", self.action, self.id.name())?;
        self.after.get(&self.id).map_or(Ok(()), |Wish { replicas, version, variant, .. }| {
            write!(f, " (replicas {replicas}, version {version}, variant {variant})")
        })
    }
}

pub fn steps(seed: u64) -> impl Iterator<Item = Step> {
    let (mut rng, mut wishes) = (StdRng::seed_from_u64(seed), Wishes::new());
    std::iter::repeat_with(move || {
        let known: Vec<_> = wishes.keys().copied().collect();
        let any = Id(Kind::ALL[rng.random_range(0..Kind::ALL.len())], rng.random_range(0..2));
        let id = known
            .choose(&mut rng)
            .copied()
            .filter(|_| known.len() > 1 && rng.random_bool(0.7))
            .unwrap_or(any);
        let replicas = |wishes: &Wishes| wishes.get(&id).map_or(0, |wish| wish.replicas as usize);
        let before = replicas(&wishes);
        let action = draw(&mut rng, id, &mut wishes);
        let may_end = match action {
            Action::Delete(Cascade::Background | Cascade::Foreground) => usize::MAX,
            Action::Edit if id.0 == Kind::Deployment => before,
            Action::Scale => before.saturating_sub(replicas(&wishes)),
            Action::DeletePod => 1,
            Action::Create | Action::Edit | Action::Delete(Cascade::Orphan) | Action::FailPod => 0,
        };
        Step { action, id, after: wishes.clone(), may_end }
    })
}

fn draw(rng: &mut StdRng, id: Id, wishes: &mut Wishes) -> Action {
    let Some(wish) = wishes.get_mut(&id) else {
        let replicas = if id.0 == Kind::Service { 0 } else { rng.random_range(1..=MOST_REPLICAS) };
        wishes.insert(id, Wish { replicas, variant: rng.random(), ..Wish::default() });
        return Action::Create;
    };
    if std::mem::take(&mut wish.orphaned) {
        return Action::Create;
    }
    let mut actions = vec![Action::Edit; 3];
    actions.extend([Cascade::Background, Cascade::Foreground].map(Action::Delete));
    // Whether an orphaned Service's slices survive is a race, in KCM too.
    if id.0 != Kind::Service {
        actions.extend([Action::Scale, Action::Scale, Action::Scale, Action::Delete(Cascade::Orphan)]);
    }
    if wish.replicas > 0 {
        actions.extend([Action::FailPod, Action::DeletePod]);
    }
    let action = match actions[rng.random_range(0..actions.len())] {
        // With an ended pod left, KCM may miss the end of the others, and never finish a `Recreate`.
        Action::FailPod if id.0 == Kind::Deployment && wish.variant => Action::DeletePod,
        action => action,
    };
    match action {
        Action::Scale => {
            let fits = |n: &u32| *n != wish.replicas && (!wish.mixed || *n == 0 || *n > wish.replicas);
            let counts: Vec<_> = (0..=MOST_REPLICAS).filter(fits).collect();
            wish.replicas = counts[rng.random_range(0..counts.len())];
            wish.mixed &= wish.replicas > 0;
        }
        Action::Edit => {
            wish.version = (wish.version + rng.random_range(1..3)) % 3;
            wish.mixed = id.0 != Kind::Deployment && wish.replicas > 0;
        }
        Action::Delete(Cascade::Orphan) => wish.orphaned = true,
        Action::Delete(_) => drop(wishes.remove(&id)),
        Action::Create | Action::FailPod | Action::DeletePod => {}
    }
    action
}
