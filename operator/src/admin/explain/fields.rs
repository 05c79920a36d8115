//! The fields of a live object that `explain` may read.
//!
//! An object can hold anything, such as a password in a pod template. Only the fields named here are decoded, so
//! nothing else can reach an explanation. One set of types serves all kinds, and a field that is missing or has
//! another type, as it may in a custom resource, gets its default.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(field: D) -> Result<T, D::Error> {
    let mut value = Value::deserialize(field)?;
    // An odd item must not hide the other items of its list.
    if let Value::Array(items) = &mut value {
        items.retain(|item| T::deserialize(Value::Array(vec![item.clone()])).is_ok());
    }
    Ok(T::deserialize(value).unwrap_or_default())
}

/// Defines structs whose fields are all public, in camelCase, and decoded by [`or_default`].
macro_rules! lenient {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $($(#[$attribute])* #[serde(deserialize_with = "or_default")] pub $field: $type),*
        }
    )*};
}

lenient! {
    /// An object of any kind, as the API server has it now.
    struct LiveObject { metadata: Metadata, spec: Spec, status: Status }

    struct Metadata {
        creation_timestamp: Option<Timestamp>,
        deletion_timestamp: Option<Timestamp>,
        finalizers: Vec<String>,
        generation: i64,
        owner_references: Vec<ObjectReference>,
        uid: String,
    }

    struct Spec {
        claim_ref: ObjectReference,
        completions: Option<u32>,
        concurrency_policy: String,
        finalizers: Vec<String>,
        managed_by: String,
        max_replicas: u32,
        min_replicas: u32,
        node_name: String,
        parallelism: Option<u32>,
        paused: bool,
        pod_management_policy: String,
        replicas: u32,
        scale_target_ref: ObjectReference,
        schedule: String,
        scheduling_gates: Vec<SchedulingGate>,
        /// A Service's selector.
        selector: Option<BTreeMap<String, String>>,
        storage_class_name: String,
        suspend: bool,
        taints: Vec<Taint>,
        time_zone: String,
        r#type: String,
        unschedulable: bool,
        update_strategy: UpdateStrategy,
        volume_name: String,
        volumes: Vec<Volume>,
    }

    struct Status {
        active: ActiveStatus,
        available_replicas: u32,
        conditions: Vec<Condition>,
        container_statuses: Vec<ContainerStatus>,
        current_healthy: u32,
        current_number_scheduled: u32,
        current_revision: String,
        desired_healthy: u32,
        desired_number_scheduled: u32,
        desired_replicas: u32,
        disruptions_allowed: u32,
        failed: u32,
        hard: Option<BTreeMap<String, String>>,
        init_container_statuses: Vec<ContainerStatus>,
        last_schedule_time: Option<Timestamp>,
        last_successful_time: Option<Timestamp>,
        load_balancer: LoadBalancerStatus,
        message: String,
        number_available: u32,
        number_misscheduled: u32,
        observed_generation: Option<i64>,
        phase: String,
        reason: String,
        replicas: u32,
        succeeded: u32,
        update_revision: String,
        updated_number_scheduled: u32,
        updated_replicas: u32,
        used: BTreeMap<String, String>,
    }

    struct Condition { r#type: String, status: String, reason: String, message: String }
    struct ObjectReference { api_version: String, kind: String, namespace: String, name: String }
    struct SchedulingGate { name: String }
    struct Taint { key: String, effect: String }
    struct UpdateStrategy { r#type: String, rolling_update: RollingUpdate }
    struct RollingUpdate { partition: u32 }
    struct Volume { persistent_volume_claim: Option<ClaimSource> }
    struct ClaimSource { claim_name: String }
    struct LoadBalancerStatus { ingress: Vec<serde::de::IgnoredAny> }
    struct ContainerStatus { name: String, restart_count: u32, state: ContainerState, last_state: ContainerState }
    struct ContainerState { waiting: ContainerWaiting, terminated: ContainerTerminated }
    struct ContainerWaiting { reason: String, message: String }
    /// It has no `message`, which is the container's own output.
    struct ContainerTerminated { exit_code: i64, reason: String }

    /// An Event of type `Warning`.
    struct WarningEvent {
        reason: String,
        message: String,
        series: EventSeries,
        last_timestamp: Option<Timestamp>,
        event_time: Option<Timestamp>,
    }
    struct EventSeries { last_observed_time: Option<Timestamp> }
}

/// `status.active`, whose type depends on the kind.
#[derive(Debug, Default, Deserialize)]
#[serde(untagged)]
pub enum ActiveStatus {
    /// The running pods of a Job.
    Pods(u32),
    /// The running Jobs of a CronJob.
    Jobs(Vec<ObjectReference>),
    #[default]
    None,
}

impl LiveObject {
    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn condition(&self, kind: &str, status: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|it| it.r#type == kind && it.status == status)
    }
}

impl Condition {
    pub fn why(&self) -> String {
        why(&self.reason, &self.message)
    }
}

/// Joins the reason and the message of a condition, an Event or a container's state.
pub fn why(reason: &str, message: &str) -> String {
    match (reason, message.trim().trim_end_matches('.')) {
        ("", "") => "no reason is given".into(),
        (only, "") | ("", only) => only.into(),
        (reason, message) => format!("{reason}: {message}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nothing_that_could_hold_a_secret_is_kept() {
        let claim = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
        let object = json!({
            "metadata": {"name": "a", "annotations": {"applied": "hunter2"}},
            "data": {"password": "hunter2"},
            "spec": {"replicas": 2, "template": "hunter2", "volumes": [{"flexVolume": "hunter2"}, claim]},
            "status": {"phase": "Pending", "password": "hunter2"},
        });
        let object = LiveObject::deserialize(object).unwrap();
        assert!(!format!("{object:?}").contains("hunter2"));
        let claims = object.spec.volumes.iter().filter_map(|it| it.persistent_volume_claim.as_ref());
        assert_eq!(Vec::from_iter(claims.map(|it| &it.claim_name)), ["data"]);
        assert_eq!((object.spec.replicas, &*object.status.phase), (2, "Pending"));
    }

    #[test]
    fn an_odd_item_or_field_hides_nothing_else() {
        let conditions = json!([null, {"type": "Ready", "status": "False", "reason": 7}]);
        let object =
            LiveObject::deserialize(json!({"spec": 1, "status": {"conditions": conditions}})).unwrap();
        assert!(object.condition("Ready", "False").is_some());
    }
}
