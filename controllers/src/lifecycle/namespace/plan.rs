//! What to delete in a terminating namespace, what to report, and when to finalize it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Meta, Object, Text, Uid};

use crate::condition::Condition;
use crate::lifecycle::BURST;
use crate::views::namespace::{NamespaceStatus, NamespaceView};

pub const FINALIZER: &str = "kubernetes";
/// API servers admit new objects until their own caches show the deletion, so an empty list before this proves nothing.
const GRACE: Duration = Duration::from_secs(5);
const MIN_REQUEUE_DELAY: Duration = Duration::from_millis(250);
const MAX_REQUEUE_DELAY: Duration = Duration::from_secs(10);

/// What a namespace was found to hold.
pub struct NamespaceContents {
    pub namespace: Arc<Object<NamespaceView>>,
    /// When the first list was sent.
    pub began: Timestamp,
    pub objects: Vec<Meta>,
    pub failures: Vec<String>,
    undiscovered: Vec<Text>,
}

impl NamespaceContents {
    pub fn new(namespace: Arc<Object<NamespaceView>>, began: Timestamp, undiscovered: Vec<Text>) -> Self {
        Self { namespace, began, objects: Vec::new(), failures: Vec::new(), undiscovered }
    }

    pub fn add(&mut self, list: Result<Vec<Meta>, String>) {
        match list {
            Ok(objects) => self.objects.extend(objects),
            Err(failure) => self.failures.push(failure),
        }
    }
}

/// When this replica first saw the deletion. The API server's own timestamp is from another clock.
#[derive(Clone, Debug)]
pub struct DeletionFirstSeen(Uid, Timestamp);

#[derive(Debug)]
pub struct Plan {
    pub namespace: Arc<Object<NamespaceView>>,
    pub delete: Vec<Meta>,
    pub report: Blockers,
    pub finalize: bool,
    /// When to reconcile again if nothing could be deleted.
    pub requeue_after: Duration,
    pub seen: DeletionFirstSeen,
    pub now: Timestamp,
}

/// What blocks the deletion of a namespace.
#[derive(Debug, Default)]
pub struct Blockers {
    pub failures: Vec<String>,
    undiscovered: Vec<Text>,
    resources: BTreeMap<String, usize>,
    finalizers: BTreeMap<Text, usize>,
}

pub fn plan(contents: NamespaceContents, seen: Option<&DeletionFirstSeen>, now: Timestamp) -> Plan {
    let NamespaceContents { namespace, began, objects, failures, undiscovered } = contents;
    let uid = &namespace.meta.uid;
    let seen =
        seen.filter(|seen| seen.0 == *uid).cloned().unwrap_or_else(|| DeletionFirstSeen(uid.clone(), began));
    let age = Duration::try_from(began.duration_since(seen.1)).unwrap_or_default();
    let empty = objects.is_empty() && failures.is_empty() && undiscovered.is_empty();

    let mut report = Blockers { failures, undiscovered, ..Blockers::default() };
    for object in &objects {
        let resource = format!("{}.{}", object.resource.plural(), object.resource.group());
        *report.resources.entry(resource).or_default() += 1;
        object.finalizers.iter().for_each(|it| *report.finalizers.entry(it.clone()).or_default() += 1);
    }
    // Owners go first, so that their controllers stop trying to replace the rest.
    let mut delete: Vec<_> = objects.into_iter().filter(|object| !object.is_terminating()).collect();
    delete.sort_by_key(|object| !object.owners.is_empty());
    delete.truncate(4 * BURST);

    let requeue_after = if empty && age < GRACE {
        GRACE - age
    } else {
        (age / 4).clamp(MIN_REQUEUE_DELAY, MAX_REQUEUE_DELAY)
    };
    Plan { namespace, delete, report, finalize: empty && age >= GRACE, requeue_after, seen, now }
}

impl Blockers {
    /// KCM's five conditions. Others' conditions stay.
    pub fn status(&self, namespace: &NamespaceView, now: Timestamp) -> NamespaceStatus {
        let mut conditions = namespace.status.conditions.clone();
        for (kind, clear, problem) in self.condition_texts() {
            let (reason, message) = problem.as_ref().map_or(clear, |(reason, message)| (reason, message));
            conditions.replace_last(Condition::new(kind, problem.is_some(), reason, message, now));
        }
        NamespaceStatus { conditions }
    }

    fn condition_texts(&self) -> [ConditionText; 5] {
        let stale =
            listed(self.undiscovered.iter().map(|api| format!("{api}: stale GroupVersion discovery: {api}")));
        let stale = stale.map(|apis| format!("unable to retrieve the complete list of server APIs: {apis}"));
        let resources =
            self.resources.iter().map(|(name, count)| format!("{name} has {count} resource instances"));
        let finalizers =
            self.finalizers.iter().map(|(name, count)| format!("{name} in {count} resource instances"));
        let failed = self.failures.len();
        [
            (
                "NamespaceDeletionDiscoveryFailure",
                ("ResourcesDiscovered", "All resources successfully discovered"),
                stale.map(|details| {
                    let count = self.undiscovered.len();
                    (
                        "DiscoveryFailed",
                        format!("Discovery failed for some groups, {count} failing: {details}"),
                    )
                }),
            ),
            // Aggregated discovery gives group and version apart, so there is nothing to parse.
            (
                "NamespaceDeletionGroupVersionParsingFailure",
                ("ParsedGroupVersions", "All legacy kube types successfully parsed"),
                None,
            ),
            (
                "NamespaceDeletionContentFailure",
                ("ContentDeleted", "All content successfully deleted, may be waiting on finalization"),
                listed(self.failures.iter().cloned()).map(|details| {
                    (
                        "ContentDeletionFailed",
                        format!("Failed to delete all resource types, {failed} remaining: {details}"),
                    )
                }),
            ),
            (
                "NamespaceContentRemaining",
                ("ContentRemoved", "All content successfully removed"),
                listed(resources)
                    .map(|it| ("SomeResourcesRemain", format!("Some resources are remaining: {it}"))),
            ),
            (
                "NamespaceFinalizersRemaining",
                ("ContentHasNoFinalizers", "All content-preserving finalizers finished"),
                listed(finalizers).map(|details| {
                    (
                        "SomeFinalizersRemain",
                        format!("Some content in the namespace has finalizers remaining: {details}"),
                    )
                }),
            ),
        ]
    }
}

/// A condition's type, its reason and message when all is well, and those of the problem, if there is one.
type ConditionText = (&'static str, (&'static str, &'static str), Option<(&'static str, String)>);

/// Sorted, so that the message is the same at each reconcile.
fn listed(items: impl Iterator<Item = String>) -> Option<String> {
    let mut items: Vec<_> = items.collect();
    items.sort();
    (!items.is_empty()).then(|| items.join(", "))
}
