//! Says how an object is doing, and traces its trouble to a root cause. `explain` and `status` share these rules.
//!
//! A rule reads the present state of the object and of those around it, and sends no request. What no rule covers, or
//! what the caches cannot show, is unknown and never healthy.

mod batch;
mod cluster;
mod fields;
mod finding;
pub mod near_miss;
mod network;
mod nodes;
mod others;
mod pods;
mod policy;
mod problems;
mod refusals;
mod root_cause;
mod storage;
#[cfg(test)]
mod tests;
mod warnings;
mod workloads;

use jiff::SignedDuration;
use shoal_actors::inspect::KindCache;
use shoal_actors::{Key, Meta};
use shoal_proto::v1::Health;

pub use self::cluster::{Cluster, Examined};
pub use self::finding::{Diagnosis, count, some_of, truncate_line};
pub use self::problems::{Problem, ProblemFilter, problems};
pub use self::refusals::Failures;
pub use self::root_cause::Assessment;
pub use self::warnings::add_warnings;

/// What should take seconds is stuck after this long.
const OVERDUE: SignedDuration = SignedDuration::from_mins(1);
/// The same for what may take minutes, such as pulling an image or making a disk.
const LONG_OVERDUE: SignedDuration = SignedDuration::from_mins(5);

type Rule = fn(&Examined, &Cluster, &mut Diagnosis);

/// The diagnosis of an object, leaving aside how those that it waits for are doing.
pub fn diagnose(object: &Examined, cluster: &Cluster) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    others::deletion(object, cluster, &mut diagnosis);
    let resource = &object.meta().resource;
    match rule(resource.group(), resource.kind()) {
        _ if is_plain_data(object.meta()) => {
            diagnosis.note("It holds only data, which shoal does not judge.")
        }
        _ if !object.has_fields => diagnosis.unknown("Only its metadata is cached."),
        rule => rule(object, cluster, &mut diagnosis),
    }
    refusals::add_failures(&object.meta().key(), cluster, &mut diagnosis);
    diagnosis
}

fn rule(group: &str, kind: &str) -> Rule {
    match (group, kind) {
        ("apps", "Deployment") => workloads::deployment,
        ("apps", "ReplicaSet") | ("", "ReplicationController") => workloads::replica_set,
        ("apps", "StatefulSet") => workloads::stateful_set,
        ("apps", "DaemonSet") => workloads::daemon_set,
        ("batch", "Job") => batch::job,
        ("batch", "CronJob") => batch::cron_job,
        ("", "Pod") => pods::pod,
        ("", "PersistentVolumeClaim") => storage::claim,
        ("", "PersistentVolume") => storage::volume,
        ("", "Node") => nodes::node,
        ("", "Namespace") => others::namespace,
        ("", "Service") => network::service,
        ("", "Endpoints") | ("discovery.k8s.io", "EndpointSlice") => network::endpoints,
        ("networking.k8s.io", "Ingress") => network::ingress,
        ("", "ResourceQuota") => policy::quota,
        ("autoscaling", "HorizontalPodAutoscaler") => policy::autoscaler,
        ("policy", "PodDisruptionBudget") => policy::budget,
        _ => others::any,
    }
}

/// Whether its kind has no status, and describes nothing that could be down.
fn is_plain_data(object: &Meta) -> bool {
    matches!(
        (object.resource.group().as_str(), object.resource.kind().as_str()),
        ("", "ConfigMap" | "Secret" | "ServiceAccount")
            | ("apps", "ControllerRevision")
            | ("rbac.authorization.k8s.io", _)
    )
}

/// Whether the caches keep enough of a kind to judge its objects.
pub fn can_judge(cache: &KindCache) -> bool {
    cache.all().first().is_none_or(|object| is_plain_data(object.meta()) || object.json().is_some())
}

/// The diagnosis of an object that does not exist.
pub fn absent(key: &Key, cluster: &Cluster) -> Diagnosis {
    Diagnosis::only(Health::Absent, format!("It does not exist{}.", cluster.namesake_hint(key)))
}

/// The diagnosis of a key that stands for no object.
pub fn decision(key: &Key, cluster: &Cluster) -> Diagnosis {
    let mut diagnosis =
        Diagnosis::only(Health::Healthy, "It is not an object, but a decision that spans several.");
    refusals::add_failures(key, cluster, &mut diagnosis);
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
