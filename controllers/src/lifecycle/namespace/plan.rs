//! What to delete in a terminating namespace, what to report, and when it may go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use shoal_actors::{Meta, Object, Text, Uid};

use crate::condition::Condition;
use crate::lifecycle::BATCH;
use crate::views::namespace::{NamespaceStatus, NamespaceView};

pub const FINALIZER: &str = "kubernetes";
/// API servers admit creations until their own caches show the deletion, so an early look proves nothing.
const GRACE: Duration = Duration::from_secs(5);
const SOONEST: Duration = Duration::from_millis(250);
const LATEST: Duration = Duration::from_secs(10);

/// What a namespace was found to hold.
pub struct Survey {
    pub namespace: Arc<Object<NamespaceView>>,
    /// When the first list was sent.
    pub began: Timestamp,
    pub objects: Vec<Meta>,
    pub failures: Vec<String>,
    undiscovered: Vec<Text>,
}

impl Survey {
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
pub struct Seen(Uid, Timestamp);

#[derive(Debug)]
pub struct Plan {
    pub namespace: Arc<Object<NamespaceView>>,
    pub delete: Vec<Meta>,
    pub report: Report,
    pub finalize: bool,
    /// When to look again if nothing could be deleted.
    pub again: Duration,
    pub seen: Seen,
    pub now: Timestamp,
}

/// What holds a namespace up.
#[derive(Debug, Default)]
pub struct Report {
    pub failures: Vec<String>,
    undiscovered: Vec<Text>,
    resources: BTreeMap<String, usize>,
    finalizers: BTreeMap<Text, usize>,
}

pub fn plan(survey: Survey, seen: Option<&Seen>, now: Timestamp) -> Plan {
    let Survey { namespace, began, objects, failures, undiscovered } = survey;
    let uid = &namespace.meta.uid;
    let seen = seen.filter(|seen| seen.0 == *uid).cloned().unwrap_or_else(|| Seen(uid.clone(), began));
    let age = Duration::try_from(began.duration_since(seen.1)).unwrap_or_default();
    let empty = objects.is_empty() && failures.is_empty() && undiscovered.is_empty();

    let mut report = Report { failures, undiscovered, ..Report::default() };
    for object in &objects {
        let resource = format!("{}.{}", object.resource.plural(), object.resource.group());
        *report.resources.entry(resource).or_default() += 1;
        object.finalizers.iter().for_each(|it| *report.finalizers.entry(it.clone()).or_default() += 1);
    }
    // Owners go first, so that their controllers stop trying to replace the rest.
    let mut delete: Vec<_> = objects.into_iter().filter(|object| !object.is_terminating()).collect();
    delete.sort_by_key(|object| !object.owners.is_empty());
    delete.truncate(4 * BATCH);

    let again = if empty && age < GRACE { GRACE - age } else { (age / 4).clamp(SOONEST, LATEST) };
    Plan { namespace, delete, report, finalize: empty && age >= GRACE, again, seen, now }
}

impl Report {
    /// KCM's five conditions. Others' conditions stay.
    pub fn status(&self, namespace: &NamespaceView, now: Timestamp) -> NamespaceStatus {
        let mut conditions = namespace.status.conditions.clone();
        for (kind, clear, trouble) in self.findings() {
            let (reason, message) = trouble.as_ref().map_or(clear, |(reason, message)| (reason, message));
            conditions.renew(Condition::new(kind, trouble.is_some(), reason, message, now));
        }
        NamespaceStatus { conditions }
    }

    fn findings(&self) -> [Finding; 5] {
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
                stale.map(|it| {
                    let count = self.undiscovered.len();
                    ("DiscoveryFailed", format!("Discovery failed for some groups, {count} failing: {it}"))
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
                listed(self.failures.iter().cloned()).map(|it| {
                    (
                        "ContentDeletionFailed",
                        format!("Failed to delete all resource types, {failed} remaining: {it}"),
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
                listed(finalizers).map(|it| {
                    (
                        "SomeFinalizersRemain",
                        format!("Some content in the namespace has finalizers remaining: {it}"),
                    )
                }),
            ),
        ]
    }
}

/// A condition's type, its reason and message when all is well, and those of the trouble, if there is any.
type Finding = (&'static str, (&'static str, &'static str), Option<(&'static str, String)>);

/// Sorted, so that the message does not change from pass to pass.
fn listed(items: impl Iterator<Item = String>) -> Option<String> {
    let mut items: Vec<_> = items.collect();
    items.sort();
    (!items.is_empty()).then(|| items.join(", "))
}
