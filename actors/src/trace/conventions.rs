//! Span attributes under the names of OpenTelemetry's semantic conventions for Kubernetes.

use opentelemetry::KeyValue;

/// The kinds that the conventions name: API group, kind, and the attribute that holds an object's name.
const KINDS: [(&str, &str, &str); 12] = [
    ("", "Namespace", NAMESPACE),
    ("", "Node", "k8s.node.name"),
    ("", "Pod", "k8s.pod.name"),
    ("", "ReplicationController", "k8s.replicationcontroller.name"),
    ("", "ResourceQuota", "k8s.resourcequota.name"),
    ("apps", "DaemonSet", "k8s.daemonset.name"),
    ("apps", "Deployment", "k8s.deployment.name"),
    ("apps", "ReplicaSet", "k8s.replicaset.name"),
    ("apps", "StatefulSet", "k8s.statefulset.name"),
    ("autoscaling", "HorizontalPodAutoscaler", "k8s.hpa.name"),
    ("batch", "CronJob", "k8s.cronjob.name"),
    ("batch", "Job", "k8s.job.name"),
];
const NAMESPACE: &str = "k8s.namespace.name";

/// The attributes that name an object. An empty namespace or name is left out.
pub(crate) fn object_attributes(group: &str, kind: &str, namespace: &str, name: &str) -> Vec<KeyValue> {
    let own = KINDS.iter().find(|it| (it.0, it.1) == (group, kind)).map(|it| (it.2, name));
    let given = own.into_iter().chain([(NAMESPACE, namespace)]).filter(|(_, value)| !value.is_empty());
    given.map(|(attribute, value)| KeyValue::new(attribute, value.to_owned())).collect()
}
