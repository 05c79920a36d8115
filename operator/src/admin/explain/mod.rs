//! Says in plain words how an object is doing. Each object is examined by the replica that owns its key.

mod causes;
mod children;
mod others;
mod outlook;
mod pods;
mod reading;
#[cfg(test)]
mod tests;
mod tree;
mod workloads;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use shoal_proto::v1::{ExamineResponse, Explanation, Health, Key};

use self::reading::{Object, Reading};
pub use self::tree::walk;
use super::{Admin, from_wire, keys};

/// Examines one object, and names the children that are worth a look.
pub async fn examine(admin: &Admin, key: Key) -> ExamineResponse {
    let _turn = admin.searches.acquire().await;
    let (monitor, own) = (&admin.monitor, from_wire(&key));
    let (insight, live) = tokio::join!(monitor.insight(&own), monitor.read(&own));
    let now = Timestamp::now();
    let mut reading = match &live {
        Ok(Some(object)) => read(&key, object, now),
        Ok(None) if insight.resource.is_some() => Reading::only(Health::Absent, "It does not exist."),
        Ok(None) if insight.controllers.is_empty() => {
            Reading::only(Health::Unknown, "No controller of this ring watches this kind.")
        }
        Ok(None) => Reading::only(Health::Healthy, "It is not an object, but a decision that spans several."),
        Err(error) => Reading::only(Health::Unknown, format!("It cannot be read: {}", error.message())),
    };
    let next = outlook::add(&mut reading, &key, &insight.controllers, now);
    let live = live.ok().flatten();
    if let Some(object) = live.as_ref().filter(|_| reading.health >= Health::Waiting) {
        // An operator's role may not allow this, and the rest stands without it.
        causes::add_warnings(&mut reading, &monitor.warnings(object).await.unwrap_or_default(), now);
    }
    let chosen = children::choose(monitor, &key, live.as_ref(), insight.children, &mut reading, now).await;
    let object = Explanation {
        key: Some(key),
        health: reading.health.into(),
        waits_for: reading.waits_for(),
        sees: reading.sees,
        next,
        controllers: insight.controllers.iter().map(|it| keys::status(&it.report)).collect(),
        omitted_children: chosen.omitted as u32,
        unexamined_children: chosen.unexamined as u32,
        ..Explanation::default()
    };
    ExamineResponse { object: Some(object), children: chosen.keys }
}

/// What the object itself says.
fn read(key: &Key, json: &Value, now: Timestamp) -> Reading {
    let (object, mut reading) = (Object { json, key, now }, Reading::default());
    let kind: fn(&Object, &mut Reading) = match (&*key.group, &*key.kind) {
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
    others::deletion(&object, &mut reading);
    kind(&object, &mut reading);
    reading
}

/// A length of time, as roughly as people say it.
pub fn span(length: SignedDuration) -> String {
    match length.as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
