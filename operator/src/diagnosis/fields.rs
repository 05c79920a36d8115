//! The fields of an object that the rules may read.
//!
//! An object can hold anything, such as a password in a pod template. Only the fields named here are decoded, so
//! nothing else can reach an explanation. One set of types serves all kinds, and a field that is missing or has
//! another type, as it may in a custom resource, gets its default.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use shoal_actors::{Labels, Selector};

fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(field: D) -> Result<T, D::Error> {
    let json = <&RawValue>::deserialize(field)?.get();
    // An odd item must not hide the other items of its list.
    let without_odd_items = || {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        let fits = |item: &&str| serde_json::from_str::<T>(&format!("[{item}]")).is_ok();
        let items = Vec::from_iter(items.into_iter().map(RawValue::get).filter(fits));
        serde_json::from_str(&format!("[{}]", items.join(","))).ok()
    };
    let decoded = (json != "null").then(|| serde_json::from_str(json).ok().or_else(without_odd_items));
    Ok(decoded.flatten().unwrap_or_default())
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
    /// An object of any kind, apart from what its `Meta` has.
    struct Fields {
        endpoints: Vec<Endpoint>,
        metadata: Metadata,
        provisioner: String,
        spec: Spec,
        status: Status,
        subsets: Vec<EndpointSubset>,
        volume_binding_mode: String,
        webhooks: Vec<Named>,
    }

    struct Metadata { annotations: Annotations, labels: Labels }

    struct Annotations {
        #[serde(rename = "volume.kubernetes.io/selected-node")]
        selected_node: String,
        #[serde(rename = "volume.beta.kubernetes.io/storage-class")]
        storage_class: Option<String>,
    }

    struct Spec {
        claim_ref: ObjectReference,
        completions: Option<u32>,
        concurrency_policy: String,
        containers: Vec<Container>,
        default_backend: Option<IngressBackend>,
        finalizers: Vec<String>,
        hard: BTreeMap<String, IgnoredAny>,
        init_containers: Vec<Container>,
        load_balancer_class: String,
        managed_by: String,
        max_replicas: u32,
        min_replicas: u32,
        node_name: String,
        parallelism: Option<u32>,
        paused: bool,
        pod_management_policy: String,
        ports: Vec<ServicePort>,
        publish_not_ready_addresses: bool,
        replicas: u32,
        restart_policy: String,
        rules: Vec<IngressRule>,
        scale_target_ref: ObjectReference,
        schedule: String,
        scheduling_gates: Vec<Named>,
        /// Its type depends on the kind.
        selector: Option<Box<RawValue>>,
        storage_class_name: String,
        strategy: UpdateStrategy,
        suspend: bool,
        taints: Vec<Taint>,
        template: Template,
        time_zone: String,
        r#type: String,
        unhealthy_pod_eviction_policy: String,
        unschedulable: bool,
        update_strategy: UpdateStrategy,
        volume_name: String,
        volumes: Vec<Volume>,
    }

    struct Status {
        active: u32,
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
        expected_pods: u32,
        failed: u32,
        hard: BTreeMap<String, String>,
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
        start_time: Option<Timestamp>,
        succeeded: u32,
        update_revision: String,
        updated_number_scheduled: u32,
        updated_replicas: u32,
        used: BTreeMap<String, String>,
    }

    struct Condition {
        r#type: String,
        status: String,
        reason: String,
        message: String,
        last_transition_time: Option<Timestamp>,
        observed_generation: Option<i64>,
    }
    struct Template { metadata: Metadata }
    struct Container { name: String, ports: Vec<ContainerPort>, readiness_probe: Probe, restart_policy: String }
    struct Probe { initial_delay_seconds: u32 }
    struct ContainerPort { name: String, protocol: String }
    struct ServicePort { name: String, port: u32, protocol: String, target_port: PortReference }
    struct Endpoint { conditions: EndpointConditions }
    struct EndpointConditions { ready: Option<bool> }
    struct EndpointSubset { addresses: Vec<IgnoredAny> }
    struct IngressRule { host: String, http: IngressPaths }
    struct IngressPaths { paths: Vec<IngressPath> }
    struct IngressPath { path: String, backend: IngressBackend }
    struct IngressBackend { service: BackendService }
    struct BackendService { name: String, port: BackendPort }
    struct BackendPort { name: String, number: u32 }
    struct ObjectReference { api_version: String, kind: String, namespace: String, name: String }
    struct Named { name: String }
    struct Taint { key: String, effect: String }
    struct UpdateStrategy { r#type: String, rolling_update: RollingUpdate }
    struct RollingUpdate { partition: u32 }
    struct Volume { persistent_volume_claim: Option<ClaimSource>, secret: Option<MountedData>, config_map: Option<MountedData> }
    struct MountedData { #[serde(alias = "secretName")] name: String, optional: bool }
    struct ClaimSource { claim_name: String }
    struct LoadBalancerStatus { ingress: Vec<IgnoredAny> }
    struct ContainerStatus {
        name: String,
        image: String,
        restart_count: u32,
        started: Option<bool>,
        state: ContainerState,
        last_state: ContainerState,
    }
    struct ContainerRunning { started_at: Option<Timestamp> }
    struct ContainerState { running: ContainerRunning, waiting: ContainerWaiting, terminated: Option<ContainerTerminated> }
    struct ContainerWaiting { reason: String, message: String }
    /// It has no `message`, which is the container's own output.
    struct ContainerTerminated { exit_code: i64, reason: String, started_at: Option<Timestamp>, finished_at: Option<Timestamp> }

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

/// A Service's `targetPort`.
#[derive(Debug, Default, Deserialize)]
#[serde(untagged)]
pub enum PortReference {
    Name(String),
    #[default]
    Number,
}

impl Fields {
    /// Whether its condition `Ready` holds.
    pub fn is_ready(&self) -> bool {
        self.condition("Ready", "True").is_some()
    }

    /// The selector of a Service, unless it is empty.
    pub fn plain_selector(&self) -> Option<Selector> {
        let labels: Labels = serde_json::from_str(self.spec.selector.as_ref()?.get()).ok()?;
        (!labels.is_empty()).then(|| labels.into())
    }

    /// The selector of a budget.
    pub fn label_selector(&self) -> Option<Selector> {
        serde_json::from_str(self.spec.selector.as_ref()?.get()).ok()
    }

    /// Those of a pod's init containers first.
    pub fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status.init_container_statuses.iter().chain(&self.status.container_statuses)
    }

    /// The ports that a Service can name in a pod.
    pub fn ports(&self) -> impl Iterator<Item = &ContainerPort> {
        let sidecars = self.spec.init_containers.iter().filter(|it| it.restart_policy == "Always");
        self.spec.containers.iter().chain(sidecars).flat_map(|container| &container.ports)
    }

    pub fn claim_names(&self) -> impl Iterator<Item = &str> {
        self.spec
            .volumes
            .iter()
            .filter_map(|it| Some(it.persistent_volume_claim.as_ref()?.claim_name.as_str()))
    }

    /// How many addresses of an Endpoints object or an EndpointSlice take traffic.
    pub fn ready_addresses(&self) -> usize {
        let in_slice = self.endpoints.iter().filter(|it| it.conditions.ready != Some(false)).count();
        in_slice + self.subsets.iter().map(|subset| subset.addresses.len()).sum::<usize>()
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
        let object: Fields = serde_json::from_str(&object.to_string()).unwrap();
        assert!(!format!("{object:?}").contains("hunter2"));
        assert_eq!(Vec::from_iter(object.claim_names()), ["data"]);
        assert_eq!((object.spec.replicas, &*object.status.phase), (2, "Pending"));
    }

    #[test]
    fn an_odd_item_or_field_hides_nothing_else() {
        let conditions = json!([null, {"type": "Ready", "status": "False", "reason": 7}]);
        let object = json!({"spec": 1, "status": {"conditions": conditions}});
        let object: Fields = serde_json::from_str(&object.to_string()).unwrap();
        assert!(object.condition("Ready", "False").is_some());
    }
}
