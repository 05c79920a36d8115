//! The protobuf fields that views read, with their numbers in Kubernetes' `generated.proto` files.
//!
//! A field that is added to one of these views must be added here too. The tests fail otherwise.

#[cfg(test)]
mod generator;
#[cfg(test)]
mod tests;

use shoal_actors::protobuf::Schema;
use shoal_actors::protobuf::Type::{self, *};

const STRINGS: Type = List(&String);
const AMOUNTS: Type = Map(&Quantity);

pub const POD: Schema = &[(2, "spec", Message(POD_SPEC)), (3, "status", Message(POD_STATUS))];

const POD_SPEC: Schema = &[
    (1, "volumes", List(&Message(&[(1, "name", String), (2, "", Inline(VOLUME_SOURCE))]))),
    (2, "containers", List(&Message(CONTAINER))),
    (3, "restartPolicy", String),
    (5, "activeDeadlineSeconds", Optional(&Int)),
    (10, "nodeName", String),
    (
        14,
        "securityContext",
        Message(&[(1, "seLinuxOptions", SE_LINUX_OPTIONS), (13, "seLinuxChangePolicy", Optional(&String))]),
    ),
    (16, "hostname", String),
    (17, "subdomain", String),
    (18, "affinity", Message(AFFINITY)),
    (20, "initContainers", List(&Message(CONTAINER))),
    (22, "tolerations", List(&Message(TOLERATION))),
    (24, "priorityClassName", String),
    (32, "overhead", AMOUNTS),
    (39, "resourceClaims", List(&Message(POD_RESOURCE_CLAIM))),
    (40, "resources", RESOURCES),
];

const CONTAINER: Schema = &[
    (1, "name", String),
    (6, "ports", List(&Message(&[(1, "name", String), (3, "containerPort", Int), (4, "protocol", String)]))),
    (8, "resources", RESOURCES),
    (11, "readinessProbe", Message(&[(2, "initialDelaySeconds", Int)])),
    (15, "securityContext", Message(&[(3, "seLinuxOptions", SE_LINUX_OPTIONS)])),
    (24, "restartPolicy", Optional(&String)),
];

const RESOURCES: Type = Message(&[(1, "limits", AMOUNTS), (2, "requests", AMOUNTS)]);

const SE_LINUX_OPTIONS: Type =
    Message(&[(1, "user", String), (2, "role", String), (3, "type", String), (4, "level", String)]);

const TOLERATION: Schema = &[
    (1, "key", String),
    (2, "operator", String),
    (3, "value", String),
    (4, "effect", String),
    (5, "tolerationSeconds", Optional(&Int)),
];

const POD_RESOURCE_CLAIM: Schema = &[
    (1, "name", String),
    (3, "resourceClaimName", Optional(&String)),
    (4, "resourceClaimTemplateName", Optional(&String)),
];

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

const AFFINITY: Schema = &[
    (1, "nodeAffinity", Message(&[(1, REQUIRED, Message(&[(1, "nodeSelectorTerms", List(&NODE_TERM))]))])),
    (2, "podAffinity", POD_AFFINITY),
    (3, "podAntiAffinity", POD_AFFINITY),
];
const NODE_TERM: Type = Message(&[(1, "matchExpressions", REQUIREMENTS), (2, "matchFields", REQUIREMENTS)]);
const REQUIREMENTS: Type = List(&Message(&[
    (1, "key", Optional(&String)),
    (2, "operator", Optional(&String)),
    (3, "values", STRINGS),
]));
const POD_AFFINITY: Type = Message(&[
    (1, REQUIRED, List(&POD_TERM)),
    (2, PREFERRED, List(&Message(&[(2, "podAffinityTerm", POD_TERM)]))),
]);
const POD_TERM: Type = Message(&[(2, "namespaces", STRINGS), (4, "namespaceSelector", Message(&[]))]);

/// The field that names a disk, which JSON has even when it is empty.
const ID: Type = Optional(&String);

const VOLUME_SOURCE: Schema = &[
    (
        3,
        "gcePersistentDisk",
        Message(&[(1, "pdName", ID), (2, "fsType", String), (3, "partition", Int), (4, "readOnly", Bool)]),
    ),
    (
        4,
        "awsElasticBlockStore",
        Message(&[(1, "volumeID", ID), (2, "fsType", String), (3, "partition", Int), (4, "readOnly", Bool)]),
    ),
    (6, "secret", Message(&[(1, "secretName", String), (4, "optional", Optional(&Bool))])),
    (8, "iscsi", Message(&[(1, "targetPortal", ID), (2, "iqn", ID), (3, "lun", Int)])),
    (10, "persistentVolumeClaim", Message(&[(1, "claimName", ID)])),
    (13, "cinder", Message(&[(1, "volumeID", ID), (2, "fsType", String), (3, "readOnly", Bool)])),
    (17, "fc", Message(&[(1, "targetWWNs", STRINGS), (2, "lun", Int), (5, "wwids", STRINGS)])),
    (19, "configMap", Message(&[(1, "", Inline(&[(1, "name", String)])), (4, "optional", Optional(&Bool))])),
    (
        20,
        "vsphereVolume",
        Message(&[(1, "volumePath", ID), (2, "fsType", String), (3, "storagePolicyName", String)]),
    ),
    (22, "azureDisk", Message(AZURE_DISK)),
    (24, "portworxVolume", Message(&[(1, "volumeID", ID), (2, "fsType", String), (3, "readOnly", Bool)])),
    (29, "ephemeral", Message(&[(1, "volumeClaimTemplate", Message(CLAIM_TEMPLATE))])),
];

const AZURE_DISK: Schema = &[
    (2, "diskURI", ID),
    (3, "cachingMode", Optional(&String)),
    (4, "fsType", Optional(&String)),
    (5, "readOnly", Bool),
    (6, "kind", Optional(&String)),
];

/// This is copied into a claim, so it must have every field that the API server accepts.
const CLAIM_TEMPLATE: Schema = &[
    (1, "metadata", Message(&[(11, "labels", Map(&String)), (12, "annotations", Map(&String))])),
    (2, "spec", Message(CLAIM_SPEC)),
];

const CLAIM_SPEC: Schema = &[
    (1, "accessModes", STRINGS),
    (2, "resources", RESOURCES),
    (3, "volumeName", String),
    (4, "selector", Message(&[(1, "matchLabels", Map(&String)), (2, "matchExpressions", REQUIREMENTS)])),
    (5, "storageClassName", Optional(&String)),
    (6, "volumeMode", Optional(&String)),
    (7, "dataSource", Message(DATA_SOURCE)),
    (8, "dataSourceRef", Message(DATA_SOURCE_REF)),
    (9, "volumeAttributesClassName", Optional(&String)),
];

const DATA_SOURCE: Schema = DATA_SOURCE_REF.split_at(3).0;
const DATA_SOURCE_REF: Schema = &[
    (1, "apiGroup", Optional(&String)),
    (2, "kind", Optional(&String)),
    (3, "name", Optional(&String)),
    (4, "namespace", Optional(&String)),
];

const POD_STATUS: Schema = &[
    (1, "phase", String),
    (2, "conditions", List(&Message(POD_CONDITION))),
    (3, "message", String),
    (4, "reason", String),
    (7, "startTime", Time),
    (8, "containerStatuses", List(&Message(CONTAINER_STATUS))),
    (10, "initContainerStatuses", List(&Message(CONTAINER_STATUS))),
    (12, "podIPs", List(&Message(&[(1, "ip", String)]))),
    (13, "ephemeralContainerStatuses", List(&Message(CONTAINER_STATUS))),
    (
        15,
        "resourceClaimStatuses",
        List(&Message(&[(1, "name", String), (2, "resourceClaimName", Optional(&String))])),
    ),
];

const POD_CONDITION: Schema = &[
    (1, "type", String),
    (2, "status", String),
    (4, "lastTransitionTime", Time),
    (5, "reason", String),
    (6, "message", String),
];

const CONTAINER_STATUS: Schema = &[
    (1, "name", String),
    (2, "state", Message(CONTAINER_STATE)),
    (3, "lastState", Message(CONTAINER_STATE)),
    (4, "ready", Bool),
    (5, "restartCount", Int),
    (6, "image", String),
    (9, "started", Optional(&Bool)),
    (10, "allocatedResources", AMOUNTS),
    (11, "resources", RESOURCES),
];

const CONTAINER_STATE: Schema = &[
    (1, "waiting", Message(&[(1, "reason", String), (2, "message", String)])),
    (2, "running", Message(&[(1, "startedAt", Time)])),
    (
        3,
        "terminated",
        Message(&[
            (1, "exitCode", Int),
            (3, "reason", String),
            (5, "startedAt", Time),
            (6, "finishedAt", Time),
        ]),
    ),
];

pub const NODE: Schema = &[(2, "spec", Message(NODE_SPEC)), (3, "status", Message(NODE_STATUS))];

const NODE_SPEC: Schema = &[
    (3, "providerID", String),
    (4, "unschedulable", Bool),
    (
        5,
        "taints",
        List(&Message(&[
            (1, "key", String),
            (2, "value", String),
            (3, "effect", String),
            (4, "timeAdded", Time),
        ])),
    ),
    (7, "podCIDRs", STRINGS),
];

const NODE_STATUS: Schema = &[
    (2, "allocatable", AMOUNTS),
    (4, "conditions", List(&Message(NODE_CONDITION))),
    (5, "addresses", List(&Message(&[(1, "type", String), (2, "address", String)]))),
    (9, "volumesInUse", STRINGS),
    (10, "volumesAttached", List(&Message(&[(1, "name", String), (2, "devicePath", String)]))),
];

const NODE_CONDITION: Schema = &[
    (1, "type", String),
    (2, "status", String),
    (3, "lastHeartbeatTime", Time),
    (4, "lastTransitionTime", Time),
    (5, "reason", String),
    (6, "message", String),
];

pub const SERVICE: Schema = &[
    (2, "spec", Message(SERVICE_SPEC)),
    (
        3,
        "status",
        Message(&[(1, "loadBalancer", Message(&[(1, "ingress", List(&Message(&[(1, "ip", String)])))]))]),
    ),
];

const SERVICE_SPEC: Schema = &[
    (1, "ports", List(&Message(SERVICE_PORT))),
    (2, "selector", Map(&String)),
    (3, "clusterIP", String),
    (4, "type", String),
    (5, "externalIPs", STRINGS),
    (8, "loadBalancerIP", String),
    (13, "publishNotReadyAddresses", Bool),
    (19, "ipFamilies", STRINGS),
    (20, "allocateLoadBalancerNodePorts", Optional(&Bool)),
    (21, "loadBalancerClass", Optional(&String)),
    (23, "trafficDistribution", Optional(&String)),
];

const SERVICE_PORT: Schema = &[
    (1, "name", String),
    (2, "protocol", String),
    (3, "port", Int),
    (4, "targetPort", IntOrString),
    (5, "nodePort", Int),
    (6, "appProtocol", Optional(&String)),
];

pub const SECRET: Schema = &[(2, "data", Map(&Bytes)), (3, "type", String)];

pub const SERVICE_ACCOUNT: Schema = &[(2, "secrets", List(&Message(&[(3, "name", String)])))];

pub const LEASE: Schema = &[(2, "spec", Message(&[(4, "renewTime", Time)]))];
