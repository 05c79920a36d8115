//! Draws a user's actions from a seed, and knows what each should lead to.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use crate::faults::apis::ApiFault;

const MOST_REPLICAS: u32 = 4;

/// To add a kind, list it in [`ObjectKind::ALL`] and give it a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectKind {
    Deployment,
    ReplicaSet,
    ReplicationController,
    Service,
    StatefulSet,
    DaemonSet,
    PersistentVolumeClaim,
    ResourceQuota,
    PodDisruptionBudget,
    /// It is only ever drained.
    Node,
}

impl ObjectKind {
    pub const ALL: [Self; 10] = [
        Self::Deployment,
        Self::ReplicaSet,
        Self::ReplicationController,
        Self::Service,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::PersistentVolumeClaim,
        Self::ResourceQuota,
        Self::PodDisruptionBudget,
        Self::Node,
    ];
    /// Those for which [`Step::after`] says all that must follow, wherever the pods are placed.
    pub const COMPARABLE: [Self; 4] =
        [Self::Deployment, Self::ReplicaSet, Self::ReplicationController, Self::Service];
    const WORKLOADS: [Self; 5] =
        [Self::Deployment, Self::ReplicaSet, Self::ReplicationController, Self::StatefulSet, Self::DaemonSet];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Deployment | Self::ReplicaSet | Self::StatefulSet | Self::DaemonSet => "apps/v1",
            Self::PodDisruptionBudget => "policy/v1",
            _ => "v1",
        }
    }

    fn is_workload(self) -> bool {
        Self::WORKLOADS.contains(&self)
    }
}

/// Each kind has two names, so that a new object often meets what an earlier one left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId(pub ObjectKind, pub u32);

impl ObjectId {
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
    Drain,
}

/// What the user wants of one object.
#[derive(Clone, Copy, Debug, Default)]
pub struct DesiredState {
    pub replicas: u32,
    /// Picks the image, a Service's selector and port, or a budget's size. There are few, so that an edit is often a rollback.
    pub version: u32,
    /// Picks a Deployment's strategy, makes a Service headless, lets a StatefulSet's claims go, or gives a quota room.
    pub variant: bool,
    /// The object is deleted, and its pods live on.
    pub orphaned: bool,
    /// Its pods differ from each other, so that it would matter which of them a scale-down happens to take.
    mixed: bool,
}

pub type DesiredObjects = BTreeMap<ObjectId, DesiredState>;

pub struct Step {
    pub action: Action,
    pub id: ObjectId,
    /// All that should exist afterwards.
    pub after: DesiredObjects,
    /// How many of the object's pods and ReplicaSets the action may end.
    pub may_end: usize,
}

/// The fault, if any, that is injected during each step, with its seed.
pub fn api_faults(seed: u64) -> impl Iterator<Item = Option<(ApiFault, u64)>> {
    let mut faults = ApiFault::ALL.to_vec();
    // The replicas have no proxies here.
    faults.retain(|fault| *fault != ApiFault::IncompleteDiscovery);
    let mut rng = StdRng::seed_from_u64(!seed);
    faults.shuffle(&mut rng);
    let mut faults = faults.into_iter().cycle();
    std::iter::repeat_with(
        move || if rng.random_bool(0.4) { faults.next().zip(Some(rng.random())) } else { None },
    )
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {}", self.action, self.id.name())?;
        self.after.get(&self.id).map_or(Ok(()), |DesiredState { replicas, version, variant, .. }| {
            write!(f, " (replicas {replicas}, version {version}, variant {variant})")
        })
    }
}

pub fn steps(seed: u64, kinds: &'static [ObjectKind]) -> impl Iterator<Item = Step> {
    let (mut rng, mut objects) = (StdRng::seed_from_u64(seed), DesiredObjects::new());
    let mut last = None;
    std::iter::repeat_with(move || {
        // Workloads that wait for a quota race for its room. So a tight quota meets one action, and is then lifted.
        let is_tight = |(id, desired): &(&ObjectId, &DesiredState)| {
            id.0 == ObjectKind::ResourceQuota && !desired.variant
        };
        let tight = objects.iter().find(is_tight).map(|(id, _)| *id);
        let kinds = if tight.is_some() { &ObjectKind::WORKLOADS[..] } else { kinds };
        let known: Vec<_> = objects.keys().copied().filter(|id| kinds.contains(&id.0)).collect();
        let any = ObjectId(kinds[rng.random_range(0..kinds.len())], rng.random_range(0..2));
        let share_of_known = if kinds.contains(&ObjectKind::Node) { 0.5 } else { 0.7 };
        let drawn =
            known.choose(&mut rng).copied().filter(|_| known.len() > 1 && rng.random_bool(share_of_known));
        let id = tight.filter(|_| last != tight).or(drawn).unwrap_or(any);
        last = Some(id);
        let replicas =
            |objects: &DesiredObjects| objects.get(&id).map_or(0, |desired| desired.replicas as usize);
        let before = replicas(&objects);
        let action = draw(&mut rng, id, &mut objects);
        let may_end = match action {
            Action::Delete(Cascade::Background | Cascade::Foreground) | Action::Drain => usize::MAX,
            Action::Edit if id.0 == ObjectKind::Deployment => before,
            Action::Scale => before.saturating_sub(replicas(&objects)),
            Action::DeletePod => 1,
            Action::Create | Action::Edit | Action::Delete(Cascade::Orphan) | Action::FailPod => 0,
        };
        Step { action, id, after: objects.clone(), may_end }
    })
}

fn draw(rng: &mut StdRng, id: ObjectId, objects: &mut DesiredObjects) -> Action {
    if id.0 == ObjectKind::Node {
        return Action::Drain;
    }
    let Some(desired) = objects.get_mut(&id) else {
        let replicas = if id.0.is_workload() { rng.random_range(1..=MOST_REPLICAS) } else { 0 };
        let variant = rng.random::<bool>() && id.0 != ObjectKind::ResourceQuota;
        objects.insert(id, DesiredState { replicas, variant, ..DesiredState::default() });
        return Action::Create;
    };
    if std::mem::take(&mut desired.orphaned) {
        return Action::Create;
    }
    let mut actions = vec![Action::Edit; if id.0 == ObjectKind::PersistentVolumeClaim { 0 } else { 3 }];
    actions.extend([Cascade::Background, Cascade::Foreground].map(Action::Delete));
    // Whether an orphaned Service's slices survive is a race, in KCM too.
    if id.0.is_workload() {
        actions.extend(vec![Action::Scale; if id.0 == ObjectKind::DaemonSet { 0 } else { 3 }]);
        actions.push(Action::Delete(Cascade::Orphan));
    }
    if desired.replicas > 0 {
        actions.extend([Action::FailPod, Action::DeletePod]);
    }
    let action = match actions[rng.random_range(0..actions.len())] {
        // With an ended pod left, KCM may miss the end of the others, and never finish a `Recreate`.
        Action::FailPod if id.0 == ObjectKind::Deployment && desired.variant => Action::DeletePod,
        // These remove a failed pod at once.
        Action::FailPod if matches!(id.0, ObjectKind::StatefulSet | ObjectKind::DaemonSet) => {
            Action::DeletePod
        }
        action => action,
    };
    match action {
        Action::Scale => {
            let fits =
                |n: &u32| *n != desired.replicas && (!desired.mixed || *n == 0 || *n > desired.replicas);
            let counts: Vec<_> = (0..=MOST_REPLICAS).filter(fits).collect();
            desired.replicas = counts[rng.random_range(0..counts.len())];
            desired.mixed &= desired.replicas > 0;
        }
        Action::Edit => {
            desired.version = (desired.version + rng.random_range(1..3)) % 3;
            desired.variant ^= id.0 == ObjectKind::ResourceQuota;
            desired.mixed = matches!(id.0, ObjectKind::ReplicaSet | ObjectKind::ReplicationController)
                && desired.replicas > 0;
        }
        Action::Delete(Cascade::Orphan) => desired.orphaned = true,
        Action::Delete(_) => drop(objects.remove(&id)),
        Action::Create | Action::FailPod | Action::DeletePod | Action::Drain => {}
    }
    action
}
