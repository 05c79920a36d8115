//! Maps keys to partitions, and partitions to members.
//!
//! Replicas of different versions must agree on both, so a change to the hashes needs a new [`HASH_VERSION`].

use std::{
    cmp::Reverse,
    fmt,
    hash::{Hash, Hasher},
};

use consistent_hash::{Node, RingHash, StaticHashRing};
use serde::Serialize;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::ids::{Identity, Incarnation};

/// How many partitions a ring has.
pub const PARTITIONS: usize = 256;
pub(crate) const HASH_VERSION: u32 = 1;
const VIRTUAL_NODES: usize = 100;

/// A share of all keys: the unit of ownership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Partition(u8);

impl Partition {
    /// The partition of a key. `group` is empty for the core group, and `namespace` if there is none.
    pub fn of(group: &str, kind: &str, namespace: &str, name: &str) -> Self {
        let key = [group, kind, namespace, name].join("/");
        Self(xxh3_64(key.as_bytes()).to_le_bytes()[0])
    }

    /// Its number, below [`PARTITIONS`].
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Every partition, in order.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..=u8::MAX).map(Self)
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Hashes values that consist of one `u64`, alike on every platform and Rust version.
struct Xxh3;

impl RingHash for Xxh3 {
    fn hash_item<T: Hash>(&self, item: &T) -> u64 {
        let mut word = U64Hasher(0);
        item.hash(&mut word);
        word.finish()
    }

    fn hash_vnode<K: Hash>(&self, key: &K, sequence: usize) -> u64 {
        xxh3_64_with_seed(&(sequence as u64).to_le_bytes(), self.hash_item(key))
    }
}

struct U64Hasher(u64);

impl Hasher for U64Hasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxh3_64_with_seed(bytes, self.0);
    }

    fn write_u64(&mut self, word: u64) {
        self.write(&word.to_le_bytes());
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// Each partition's order of candidates among the members that can take partitions.
#[derive(Debug, Default)]
pub(crate) struct Placement {
    members: Vec<Incarnation>,
    /// Per partition, indexes into `members`.
    candidates: Vec<Vec<usize>>,
}

impl Placement {
    pub fn new(members: &[(Incarnation, &Identity)]) -> Self {
        let nodes = members.iter().enumerate().map(|(index, (_, identity))| {
            // A restarted replica shares its identity with its last incarnation until that one expires.
            let duplicates = members[..index].iter().filter(|(_, other)| other == identity).count();
            let key = xxh3_64_with_seed(identity.as_str().as_bytes(), duplicates as u64);
            Node::new(key).value(index).quantity(VIRTUAL_NODES)
        });
        let ring = StaticHashRing::new(Xxh3, nodes);
        let order = |partition| ring.calc_candidates(&partition).map(|node| node.value).collect();
        Self {
            members: members.iter().map(|(incarnation, _)| *incarnation).collect(),
            candidates: (0..PARTITIONS as u64).map(order).collect(),
        }
    }

    pub fn members(&self) -> &[Incarnation] {
        &self.members
    }

    /// Who should own each partition, given who does. Owners keep all but their excess over their share.
    ///
    /// Applying some of the moves does not change the result, so no partition moves twice.
    pub fn targets(&self, owners: impl Iterator<Item = Option<Incarnation>>) -> Vec<Option<Incarnation>> {
        // The shares differ by one at most. Who gets the larger ones must not depend on who owns what.
        let count = self.members.len();
        self.targets_within(|member| PARTITIONS / count + usize::from(member < PARTITIONS % count), owners)
    }

    fn targets_within(
        &self,
        share: impl Fn(usize) -> usize,
        owners: impl Iterator<Item = Option<Incarnation>>,
    ) -> Vec<Option<Incarnation>> {
        let mut targets = vec![None; PARTITIONS];
        if self.members.is_empty() {
            return targets;
        }
        let mut held = vec![Vec::new(); self.members.len()];
        for (partition, owner) in owners.enumerate() {
            if let Some(member) = self.members.iter().position(|member| Some(*member) == owner) {
                held[member].push(partition);
            }
        }
        for (member, held) in held.iter_mut().enumerate() {
            let rank = |partition: usize| self.candidates[partition].iter().position(|m| *m == member);
            held.sort_by_cached_key(|&partition| (rank(partition), Reverse(partition)));
            held.truncate(share(member));
            for &partition in held.iter() {
                targets[partition] = Some(self.members[member]);
            }
        }
        for (partition, target) in targets.iter_mut().enumerate().filter(|(_, target)| target.is_none()) {
            if let Some(&member) = self.candidates[partition].iter().find(|&&m| held[m].len() < share(m)) {
                held[member].push(partition);
                *target = Some(self.members[member]);
            }
        }
        targets
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    fn placement(size: usize) -> Placement {
        let identities: Vec<Identity> = (0..size).map(|n| format!("shoal-{n}").parse().unwrap()).collect();
        let incarnations = (0..size).map(|n| format!("{n:x}").try_into().unwrap());
        Placement::new(&incarnations.zip(&identities).collect::<Vec<_>>())
    }

    #[test]
    fn keys_hash_as_in_hash_version_1() {
        let keys = [
            ("apps", "Deployment", "default", "web"),
            ("apps", "ReplicaSet", "default", "web"),
            ("", "Namespace", "", "default"),
            ("", "Pod", "kube-system", "etcd-0"),
        ];
        assert_eq!(
            keys.map(|(group, kind, space, name)| Partition::of(group, kind, space, name).index()),
            [23, 238, 55, 179]
        );
    }

    #[test]
    fn partitions_are_placed_as_in_hash_version_1() {
        // The first release gave each member the larger share, which changes nobody's candidates.
        let targets = placement(3).targets_within(|_| 86, std::iter::empty());
        let digits: String = targets.iter().filter_map(|owner| owner.unwrap().to_string().pop()).collect();
        assert_eq!(digits, include_str!("../tests/golden/placement.txt").trim());
    }

    #[test]
    fn shares_differ_by_one_at_most_and_survive_partial_progress() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut owners = vec![None; PARTITIONS];
        for _ in 0..30 {
            let placement = placement(rng.random_range(1..40));
            let targets = placement.targets(owners.iter().copied());
            for _ in 0..3 {
                for (owner, target) in
                    owners.iter_mut().zip(&targets).filter(|(owner, target)| *owner != *target)
                {
                    *owner = [*owner, None, *target][rng.random_range(0..3)];
                }
                assert_eq!(placement.targets(owners.iter().copied()), targets);
            }
            let share = |member| targets.iter().filter(|target| **target == Some(member)).count();
            let shares: Vec<_> = placement.members().iter().copied().map(share).collect();
            assert_eq!(shares.iter().sum::<usize>(), PARTITIONS);
            assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1, "{shares:?}");
            owners = targets;
        }
    }
}
