//! The oracles: checks of the API server's audit log for writes that break a guarantee.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use jiff::{SignedDuration, Timestamp};
use shoal_harness::{WriteOrigin, agent_field};
use shoal_sandbox::AuditEvent;

/// The pods of workloads with this prefix are never meant to be deleted.
pub const GROWS: &str = "grow-";
/// Objects with this prefix are never meant to be deleted.
pub const KEPT: &str = "kept-";
/// A handover waits at least this long for a request that is on its way.
const IN_DOUBT: SignedDuration = SignedDuration::from_millis(500);
/// How long after a request ended a new owner may still be acting on what it saw before.
const STALE_VIEW: SignedDuration = SignedDuration::from_secs(20);

/// A write that a controller made, from the audit log.
pub struct AuditedWrite {
    by: WriteOrigin,
    /// When it passed the gate.
    gated: Timestamp,
    event: AuditEvent,
}

impl AuditedWrite {
    pub fn of(event: AuditEvent) -> Option<Self> {
        let gated =
            Timestamp::from_microsecond(agent_field(&event.user_agent, "gated")?.parse().ok()?).ok()?;
        Some(Self { by: WriteOrigin::of(&event)?, gated, event })
    }

    fn is(&self, verb: &str, resource: &str) -> bool {
        let object = &self.event.object;
        self.event.verb == verb && object.resource == resource && object.subresource.is_empty()
    }
}

impl fmt::Display for AuditedWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (AuditEvent { verb, object, code, .. }, WriteOrigin { replica, epoch, .. }) =
            (&self.event, &self.by);
        let target = format!("{} {}/{}", object.resource, object.namespace, object.name);
        write!(f, "{:.3} {replica} in epoch {epoch}: {verb} {target} ({code})", self.gated)
    }
}

/// A check, by the violation that it reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Oracle {
    /// Two owners took turns at one partition.
    OneOwner,
    /// A pod was removed that no late request explains.
    NoSurplus,
    /// Something with a live owner, or none, was deleted, or a healthy node's pod.
    NothingCollected,
    /// One start of a CronJob made two Jobs.
    OneStart,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub violations: Vec<(Oracle, String)>,
    pub writes: usize,
    /// Requests that ended after the next owner had begun.
    pub late: usize,
    /// Pods too many that such requests made, and that were removed.
    pub surplus: usize,
    /// Pods of Jobs that the next owner may not have seen. Such a pod can finish before anyone stops it.
    pub late_job_pods: usize,
    /// For each pod that the next owner may not have seen, its workload. That may remove any one of its pods.
    pub late_pod_owners: Vec<String>,
}

#[derive(Default)]
pub struct WriteHistory {
    /// The writes of each partition, in the order in which they passed the gate.
    partitions: BTreeMap<usize, Vec<AuditedWrite>>,
    /// When the ownership table was lost, after which epochs count from the start.
    pub table_losses: Vec<Timestamp>,
    /// The spans of time that a restore of etcd has undone.
    pub undone: Vec<(Timestamp, Timestamp)>,
}

impl WriteHistory {
    pub fn extend(&mut self, writes: impl Iterator<Item = AuditedWrite>) {
        writes.for_each(|write| self.partitions.entry(write.by.partition).or_default().push(write));
        self.partitions.values_mut().for_each(|writes| writes.sort_by_key(|write| write.gated));
    }

    /// Judges the ownership of everything, and what happened in `namespace`.
    pub fn judge(&self, namespace: &str) -> Verdict {
        let mut verdict = Verdict::default();
        let mut jobs = HashSet::new();
        for writes in self.partitions.values() {
            verdict.writes += writes.len();
            self.one_owner(writes, &mut verdict);
            let here = || writes.iter().enumerate().filter(|(_, it)| it.event.object.namespace == namespace);
            let unseen = || here().filter(|(at, it)| it.is("create", "pods") && in_doubt(&writes[*at..]));
            let mut allowed_deletions = unseen().count();
            verdict.late_job_pods +=
                unseen().filter(|(_, it)| it.event.user.ends_with(":job-controller")).count();
            verdict.late_pod_owners.extend(unseen().filter_map(|(_, it)| Some(it.event.owner.clone()?.name)));
            for (_, write) in here().filter(|(_, it)| it.event.succeeded()) {
                let (name, user) = (&write.event.object.name, &write.event.user);
                let is_deletion = write.event.verb == "delete";
                let oracle = if write.is("create", "jobs") {
                    (self.survived_restores(write) && !jobs.insert(name)).then_some(Oracle::OneStart)
                } else if is_deletion && name.starts_with(GROWS) && user.ends_with(":replicaset-controller") {
                    verdict.surplus += allowed_deletions.min(1);
                    allowed_deletions
                        .checked_sub(1)
                        .map(|left| allowed_deletions = left)
                        .is_none()
                        .then_some(Oracle::NoSurplus)
                } else {
                    let protected = name.starts_with(GROWS) || name.starts_with(KEPT);
                    let evicted = write.is("delete", "pods") && user.ends_with(":node-controller");
                    let lasting = write.event.object.resource != "endpointslices";
                    (is_deletion && protected && lasting || evicted).then_some(Oracle::NothingCollected)
                };
                verdict.violations.extend(oracle.map(|oracle| (oracle, format!("{write}, as {user}"))));
            }
        }
        verdict
    }

    fn one_owner(&self, writes: &[AuditedWrite], verdict: &mut Verdict) {
        let mut past = HashSet::new();
        let by_owner: Vec<_> = writes.chunk_by(|a, b| a.by == b.by).collect();
        for pair in by_owner.windows(2) {
            let (last, first) = (&pair[0][pair[0].len() - 1], &pair[1][0]);
            past.insert((&last.by.incarnation, last.by.epoch));
            let forgotten =
                self.table_losses.iter().any(|at| (last.gated - STALE_VIEW..first.gated).contains(at));
            if past.contains(&(&first.by.incarnation, first.by.epoch))
                || first.by.epoch <= last.by.epoch && !forgotten
            {
                verdict.violations.push((Oracle::OneOwner, format!("{last}, and then {first}")));
            }
            verdict.late += pair[0].iter().filter(|it| it.event.completed > first.gated).count();
        }
    }

    fn survived_restores(&self, write: &AuditedWrite) -> bool {
        !self.undone.iter().any(|(from, to)| (*from..*to).contains(&write.event.completed))
    }
}

/// Whether the first of these writes may have landed unseen by the next owner.
fn in_doubt(writes: &[AuditedWrite]) -> bool {
    let AuditedWrite { by, gated, event } = &writes[0];
    let mut soon = writes.iter().take_while(|it| it.gated < event.completed + STALE_VIEW);
    event.completed.duration_since(*gated) > IN_DOUBT && soon.any(|it| it.by != *by)
}
