//! The state that a run left, in a form that equals that of another run under another name.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use shoal_harness::until;

use crate::differential::compare::{Difference, World, differences};
use crate::differential::document::Document;
use crate::differential::matches;
use crate::differential::normalise::normalise;
use crate::differential::snapshot::{Camera, Included, Scope, Sweep};

/// The objects and fields in which a crash may show, with KCM too. `docs/guarantees.md` gives the reasons.
const SCARS: &[(&str, &str)] = &[
    ("HorizontalPodAutoscaler *", "status.lastScaleTime"),
    ("HorizontalPodAutoscaler *", "status.desiredReplicas"),
    ("Endpoint*", "metadata.annotations.endpoints.kubernetes.io/last-change-trigger-time"),
];

/// Where it shows that a Job ran a pod too many.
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

/// `tag` is the run's namespace, and part of no other word. Events are left out, as they may be lost.
async fn take(camera: &mut Camera<'_>, tag: &str, sweep: Sweep) -> Result<World> {
    let own = |kind: &&str| Included { kind: (*kind).into(), namespace: String::new(), name: tag.into() };
    let included = CLUSTER_SCOPED.iter().map(own).collect();
    let scope = Scope { namespaces: vec![tag.into()], included, ..Scope::default() };
    let mut snapshot = camera.take(&scope, sweep).await?;
    snapshot.objects.retain(|object| object["kind"] != "Event");
    let text = serde_json::to_string(&snapshot.objects)?;
    snapshot.objects =
        serde_json::from_str(&text.replace(tag, "run").replace(&BASE64_STANDARD.encode(tag), "run"))?;
    Ok(normalise(snapshot, &Document::default()))
}

/// The state of an undisturbed run, once several looks in a row agree.
pub async fn at_rest(camera: &mut Camera<'_>, tag: &str) -> Result<World> {
    let (mut last, mut agreeing) = (World::new(), 0);
    until("the undisturbed run to come to rest", async || {
        let now = take(camera, tag, Sweep::Everything).await?;
        let changes = differences(&last, &now);
        (last, agreeing) = (now, if changes.is_empty() { agreeing + 1 } else { 0 });
        ensure!(agreeing >= 5, "{changes:#?}");
        Ok(last.clone())
    })
    .await
}

/// Waits until a run has the state of the undisturbed one, but for the `excused` objects and fields.
pub async fn converges(
    camera: &mut Camera<'_>,
    tag: &str,
    expected: &World,
    excused: &[(&str, &str)],
) -> Result<()> {
    until(&format!("{tag} to reach the state of the undisturbed run"), async || {
        let mut found = differences(expected, &take(camera, tag, Sweep::InUse).await?);
        found.retain(|it| {
            !SCARS
                .iter()
                .chain(excused)
                .any(|(object, field)| matches(object, &it.object) && matches(field, &it.field))
        });
        let line =
            |Difference { object, field, kcm, shoal }| format!("{object}: {field} is {shoal}, not {kcm}");
        ensure!(found.is_empty(), "\n{}", Vec::from_iter(found.into_iter().take(30).map(line)).join("\n"));
        Ok(())
    })
    .await
}
