//! Says in plain words how an object is doing. Each object is examined by the replica that owns its key.

mod causes;
mod children;
mod diagnosis;
mod fields;
mod next;
mod others;
mod pods;
#[cfg(test)]
mod tests;
mod tree;
mod workloads;

use jiff::{SignedDuration, Timestamp};
use shoal_proto::v1::{ExamineResponse, Explanation, Health, Key};

use self::diagnosis::{Diagnosis, ExaminedObject};
use self::fields::LiveObject;
pub use self::tree::walk;
use super::{AdminService, from_wire, keys};

/// Examines one object, and names the children that are worth a look.
pub async fn examine(admin: &AdminService, key: Key) -> ExamineResponse {
    let _permit = admin.searches.acquire().await;
    let (runtime, own) = (&admin.runtime, from_wire(&key));
    let (report, live) = tokio::join!(runtime.describe(&own), runtime.read_object(&own));
    let now = Timestamp::now();
    let mut diagnosis = match &live {
        Ok(Some(object)) => diagnose(&key, object, now),
        Ok(None) if report.resource.is_some() => Diagnosis::only(Health::Absent, "It does not exist."),
        Ok(None) if report.controllers.is_empty() => {
            Diagnosis::only(Health::Unknown, "No controller of this ring watches this kind.")
        }
        Ok(None) => {
            Diagnosis::only(Health::Healthy, "It is not an object, but a decision that spans several.")
        }
        Err(error) => Diagnosis::only(Health::Unknown, format!("It cannot be read: {}", error.message())),
    };
    let next = next::add(&mut diagnosis, &key, &report.controllers, now);
    let live = live.ok().flatten();
    if let Some(object) = live.as_ref().filter(|_| diagnosis.health >= Health::Waiting) {
        // An operator's role may not allow this, and the rest stands without it.
        causes::add_warnings(
            &mut diagnosis,
            &runtime.warning_events(&key.namespace, &object.metadata.uid).await.unwrap_or_default(),
            now,
        );
    }
    let selected =
        children::select_children(runtime, &key, live.as_ref(), report.children, &mut diagnosis, now).await;
    let object = Explanation {
        key: Some(key),
        health: diagnosis.health.into(),
        waits_for: diagnosis.waits_for(),
        sees: diagnosis.sees,
        next,
        controllers: report.controllers.iter().map(|it| keys::status(&it.report)).collect(),
        omitted_children: selected.omitted as u32,
        unexamined_children: selected.unexamined as u32,
        ..Explanation::default()
    };
    ExamineResponse { object: Some(object), children: selected.keys }
}

/// The diagnosis that follows from the object's own fields.
fn diagnose(key: &Key, live: &LiveObject, now: Timestamp) -> Diagnosis {
    let (object, mut diagnosis) = (ExaminedObject { live, key, now }, Diagnosis::default());
    let kind: fn(&ExaminedObject, &mut Diagnosis) = match (&*key.group, &*key.kind) {
        ("apps", "Deployment") => workloads::deployment,
        ("apps", "ReplicaSet") | ("", "ReplicationController") => workloads::replica_set,
        ("apps", "StatefulSet") => workloads::stateful_set,
        ("apps", "DaemonSet") => workloads::daemon_set,
        ("batch", "Job") => workloads::job,
        ("batch", "CronJob") => workloads::cron_job,
        ("", "Pod") => pods::pod,
        ("", "PersistentVolumeClaim") => pods::claim,
        ("", "PersistentVolume") => pods::volume,
        ("", "Node") => pods::node,
        ("", "Namespace") => others::namespace,
        ("", "ResourceQuota") => others::quota,
        ("", "Service") => others::service,
        ("autoscaling", "HorizontalPodAutoscaler") => others::autoscaler,
        ("policy", "PodDisruptionBudget") => others::budget,
        _ => others::any,
    };
    others::deletion(&object, &mut diagnosis);
    kind(&object, &mut diagnosis);
    diagnosis
}

/// A length of time, as roughly as people say it.
pub fn human_duration(length: SignedDuration) -> String {
    match length.as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
