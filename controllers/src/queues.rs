//! The names of kube-controller-manager's work queues, which dashboards select by.

use shoal_actors::ControllerDefinition;

/// Each controller, less `-controller`, with its queue. Where KCM has several, this is the busiest.
const QUEUES: &[(&str, &str)] = &[
    ("bootstrap-signer", "bootstrap_signer_queue"),
    ("certificatesigningrequest-approving", "certificate"),
    ("clusterrole-aggregation", "ClusterRoleAggregator"),
    ("device-taint-eviction", "device-taint-eviction-controller"),
    ("endpoints", "endpoint"),
    ("endpointslice", "endpoint_slice"),
    ("endpointslice-mirroring", "endpoint_slice_mirroring"),
    ("ephemeral-volume", "ephemeral_volume"),
    ("garbage-collector", "garbage_collector_attempt_to_delete"),
    ("horizontal-pod-autoscaler", "horizontalpodautoscaler"),
    ("kube-apiserver-serving-clustertrustbundle-publisher", "ca_cert_publisher_cluster_trust_bundles"),
    ("node-ipam", "cidrallocator_node"),
    ("node-lifecycle", "node_lifecycle_controller"),
    ("persistentvolume-attach-detach", "pvcs"),
    ("persistentvolume-binder", "claims"),
    ("persistentvolume-expander", "volume_expand"),
    ("persistentvolume-protection", "pvprotection"),
    ("persistentvolumeclaim-protection", "pvcprotection"),
    ("pod-garbage-collector", "orphaned_pods_nodes"),
    ("podgroup-protection", "podgroupprotection"),
    ("replicationcontroller", "replicationmanager"),
    ("resourceclaim", "resource_claim"),
    ("resourcequota", "resourcequota_primary"),
    ("root-ca-certificate-publisher", "root_ca_cert_publisher"),
    ("selinux-warning", "selinux_warning"),
    ("service-cidr", "ipaddresses"),
    ("serviceaccount-token", "serviceaccount_tokens_service"),
    ("storage-version-migrator", "storage-version-migrator-controller"),
    ("taint-eviction", "noexec_taint_pod"),
    ("token-cleaner", "token_cleaner"),
    ("ttl", "ttlcontroller"),
    ("ttl-after-finished", "ttl_jobs_to_delete"),
    ("volumeattributesclass-protection", "vacprotection"),
];

/// Gives a controller its queue's name. One that is not listed, such as `deployment`, goes by its own.
pub(crate) fn named(definition: ControllerDefinition) -> ControllerDefinition {
    let stem = definition.name().trim_end_matches("-controller");
    definition.queue_name(QUEUES.iter().find(|(name, _)| *name == stem).map_or(stem, |(_, queue)| queue))
}
