//! Compares the objects that a run with faults left with those of an undisturbed run in another namespace.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use shoal_harness::until;

use crate::differential::compare::{Difference, NormalisedObjects, differences};
use crate::differential::document::Document;
use crate::differential::matches;
use crate::differential::normalise::normalise;
use crate::differential::snapshot::{Included, ListMode, Scope, SnapshotReader};

/// The objects and fields that may differ after a crash, under KCM too. `docs/guarantees.md` gives the reasons.
const CRASH_DIFFERENCES: &[(&str, &str)] = &[
    ("HorizontalPodAutoscaler *", "status.lastScaleTime"),
    ("HorizontalPodAutoscaler *", "status.desiredReplicas"),
    ("Endpoint*", "metadata.annotations.endpoints.kubernetes.io/last-change-trigger-time"),
];

/// The objects and fields that differ if a Job ran one pod too many.
pub const SPARE_JOB_PODS: &[(&str, &str)] = &[
    ("Job *", "status.succeeded"),
    ("Pod run/counted-*", "*"),
    ("Pod run/indexed-*", "*"),
    ("Pod run/nightly-*", "*"),
];

/// Of these kinds, the objects whose names start with the tag belong to a run.
const CLUSTER_SCOPED: &[&str] = &[
    "ClusterRole",
    "Namespace",
    "PersistentVolume",
    "ServiceCIDR",
    "ValidatingAdmissionPolicy",
    "VolumeAttributesClass",
];

/// The normalised objects of a run. `tag` is its namespace, and must occur in no other word. Events are left out, as
/// they may be lost.
async fn take(reader: &mut SnapshotReader<'_>, tag: &str, mode: ListMode) -> Result<NormalisedObjects> {
    let own = |kind: &&str| Included { kind: (*kind).into(), namespace: String::new(), name: tag.into() };
    let included = CLUSTER_SCOPED.iter().map(own).collect();
    let scope = Scope { namespaces: vec![tag.into()], included, ..Scope::default() };
    let mut snapshot = reader.take(&scope, mode).await?;
    snapshot.objects.retain(|object| object["kind"] != "Event");
    let text = serde_json::to_string(&snapshot.objects)?;
    snapshot.objects =
        serde_json::from_str(&text.replace(tag, "run").replace(&BASE64_STANDARD.encode(tag), "run"))?;
    Ok(normalise(snapshot, &Document::default()))
}

/// The state of an undisturbed run, once several snapshots in a row agree.
pub async fn stable_state(reader: &mut SnapshotReader<'_>, tag: &str) -> Result<NormalisedObjects> {
    let (mut last, mut agreeing) = (NormalisedObjects::new(), 0);
    until("the undisturbed run to come to rest", async || {
        let now = take(reader, tag, ListMode::Everything).await?;
        let changes = differences(&last, &now);
        (last, agreeing) = (now, if changes.is_empty() { agreeing + 1 } else { 0 });
        ensure!(agreeing >= 5, "{changes:#?}");
        Ok(last.clone())
    })
    .await
}

/// Waits until a run has the state of the undisturbed one, but for the `excused` objects and fields.
pub async fn wait_for_state(
    reader: &mut SnapshotReader<'_>,
    tag: &str,
    expected: &NormalisedObjects,
    excused: &[(&str, &str)],
) -> Result<()> {
    until(&format!("{tag} to reach the state of the undisturbed run"), async || {
        let mut found = differences(expected, &take(reader, tag, ListMode::InUse).await?);
        found.retain(|difference| {
            !CRASH_DIFFERENCES.iter().chain(excused).any(|(object, field)| {
                matches(object, &difference.object) && matches(field, &difference.field)
            })
        });
        let line =
            |Difference { object, field, kcm, shoal }| format!("{object}: {field} is {shoal}, not {kcm}");
        ensure!(found.is_empty(), "\n{}", Vec::from_iter(found.into_iter().take(30).map(line)).join("\n"));
        Ok(())
    })
    .await
}
