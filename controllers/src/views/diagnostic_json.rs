//! The fields of slim views that `shoal status` reads, spelled as in the API.

use serde_json::{Value, json};
use shoal_actors::{Labels, Object};

use super::node::Node;
use super::pod::{Container, Pod};
use super::pod_claims::RequiredData;
use super::service::Service;

pub fn pod(pod: &Object<Pod>) -> Value {
    let (spec, status) = (&pod.spec, &pod.status);
    let container = |it: &Container| json!({"name": it.name, "ports": it.ports, "readinessProbe": it.readiness_probe, "restartPolicy": it.restart_policy});
    let claims = spec.volumes.iter().filter_map(|volume| volume.claim_name(&pod.meta));
    let claims = claims.map(|name| json!({"persistentVolumeClaim": {"claimName": name}}));
    let data = spec.volumes.required.iter().map(|data| match data {
        RequiredData::Secret(name) => json!({"secret": {"secretName": name}}),
        RequiredData::ConfigMap(name) => json!({"configMap": {"name": name}}),
    });
    json!({
        "spec": {
            "containers": Value::from_iter(spec.containers.iter().map(container)),
            "initContainers": Value::from_iter(spec.init_containers.iter().map(container)),
            "nodeName": spec.node_name,
            "restartPolicy": spec.restart_policy,
            "volumes": Value::from_iter(claims.chain(data)),
        },
        "status": {
            "conditions": Value::from_iter(["Ready", "PodScheduled"].iter().flat_map(|it| pod.condition(it)).map(|it| json!(it))),
            "containerStatuses": status.container_statuses,
            "initContainerStatuses": status.init_container_statuses,
            "message": status.message,
            "phase": status.phase,
            "reason": status.reason,
            "startTime": status.start_time,
        },
    })
}

pub fn node(node: &Node) -> Value {
    json!({
        "spec": {"taints": node.spec.taints, "unschedulable": node.spec.unschedulable},
        "status": {"conditions": node.status.conditions},
    })
}

pub fn service(Service { spec, status }: &Service) -> Value {
    json!({
        "spec": {
            "loadBalancerClass": spec.load_balancer_class,
            "ports": spec.ports,
            "publishNotReadyAddresses": spec.publish_not_ready_addresses,
            "selector": spec.selector.as_ref().map(|selector| Labels::from_iter(selector.required())),
            "type": spec.kind,
        },
        "status": {"loadBalancer": {"ingress": vec![json!({}); status.load_balancer.ingress.len()]}},
    })
}
