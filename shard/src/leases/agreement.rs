//! What the ring's members should have in common, and how each departs from it.
//!
//! Everything here follows from one snapshot, so all members and `shoal shards` come to the same result.

use std::collections::BTreeSet;

use super::{LeaseSnapshot, MemberInfo};
use crate::ids::ControllerName;

/// How one member differs from the ring. The members with the least difference do the work.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Difference<'a> {
    /// How many controllers it would stop, and how many it lacks in all. They come first, to decide the order.
    lacks_count: [usize; 2],
    /// The ring's controllers that it cannot run.
    pub lacks: Vec<&'a ControllerName>,
    outvoted_count: usize,
    /// The flags for which most ready members have one other value.
    pub outvoted: Vec<&'a str>,
}

/// The controllers and flags of a ring.
pub(crate) struct Agreement<'a> {
    ready: Vec<&'a MemberInfo>,
    running: BTreeSet<&'a ControllerName>,
    /// Those that are running, and those that most ready members can run.
    controllers: BTreeSet<&'a ControllerName>,
}

impl<'a> Agreement<'a> {
    pub fn of(snapshot: &'a LeaseSnapshot) -> Self {
        let ready: Vec<_> =
            snapshot.members().map(|(_, member)| member).filter(|member| member.ready).collect();
        let running: BTreeSet<_> = snapshot.table().iter().flat_map(|table| &table.controllers).collect();
        let mut controllers = running.clone();
        for name in ready.iter().flat_map(|member| &member.controllers) {
            let runners = || ready.iter().filter(|member| member.controllers.contains(name)).count();
            if !controllers.contains(name) && runners() * 2 > ready.len() {
                controllers.insert(name);
            }
        }
        Self { ready, running, controllers }
    }

    pub fn difference(&self, member: &'a MemberInfo) -> Difference<'a> {
        // A member that has found an older version than its peers is right not to run the newer controllers.
        let has = |name: &ControllerName| member.controllers.contains(name) || member.disabled.contains(name);
        let lacks: Vec<_> = self.controllers.iter().copied().filter(|name| !has(name)).collect();
        let is_outvoted =
            |(flag, value): &(&String, &String)| self.majority(flag).is_some_and(|most| most != *value);
        let outvoted: Vec<_> =
            member.flags.iter().filter(is_outvoted).map(|(flag, _)| flag.as_str()).collect();
        let stops = lacks.iter().filter(|name| self.running.contains(*name)).count();
        Difference { lacks_count: [stops, lacks.len()], lacks, outvoted_count: outvoted.len(), outvoted }
    }

    /// The flags on which `member` disagrees with another, unless most are on its side.
    pub fn disputed_flags(&self, member: &MemberInfo) -> Vec<String> {
        let is_disputed = |(flag, value): &(&String, &String)| {
            self.values(flag).any(|other| other != *value) && self.majority(flag) != Some(value)
        };
        member.flags.iter().filter(is_disputed).map(|(flag, _)| flag.clone()).collect()
    }

    fn values(&self, flag: &str) -> impl Iterator<Item = &'a String> {
        self.ready.iter().filter_map(move |member| member.flags.get(flag))
    }

    fn majority(&self, flag: &str) -> Option<&'a String> {
        let voters = self.values(flag).count();
        self.values(flag).find(|value| self.values(flag).filter(|other| other == value).count() * 2 > voters)
    }
}
