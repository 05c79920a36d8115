//! The Deployment of the replicas, which the `restricted` Pod Security Standard admits.

use serde_json::{Value, json};

use super::{Installation, webhooks};
use crate::webhook::READY_PATH;

/// The pods to run.
pub struct Replicas {
    pub image: String,
    pub count: u16,
    /// The flags of `run`.
    pub flags: Vec<String>,
    pub grpc_port: u16,
    pub http_port: u16,
    /// `None` if the operator has no webhooks.
    pub webhook_port: Option<u16>,
}

impl Installation {
    pub fn deployment(&self, replicas: Replicas) -> Value {
        // A kubelet would replace `$(NAME)`, and reads `$$` as one dollar sign.
        let args = Vec::from_iter(
            ["run".into()].into_iter().chain(replicas.flags.iter().map(|it| it.replace('$', "$$"))),
        );
        let ports = [
            ("grpc", Some(replicas.grpc_port)),
            ("http", Some(replicas.http_port)),
            (webhooks::PORT_NAME, replicas.webhook_port),
        ];
        let ports =
            ports.into_iter().filter_map(|(name, port)| Some(json!({"name": name, "containerPort": port?})));
        let mut container = json!({
            "name": "operator", "image": replicas.image, "args": args, "ports": Vec::from_iter(ports),
            // It lasts as long as the pod, so a restarted container can prove its predecessor dead.
            "env": [{"name": "SHOAL_LOCK_FILE", "value": "/dev/shm/shoal.lock"}],
            "livenessProbe": {"httpGet": {"path": "/healthz", "port": "http"}, "timeoutSeconds": 15, "failureThreshold": 8},
            "readinessProbe": {"httpGet": {"path": "/readyz", "port": "http"}, "periodSeconds": 2, "timeoutSeconds": 5},
            "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        if replicas.webhook_port.is_some() {
            // The caches may need a conversion to fill, and the Service sends that only to a pod that is ready.
            container["readinessProbe"]["httpGet"] =
                json!({"path": READY_PATH, "port": webhooks::PORT_NAME, "scheme": "HTTPS"});
            // Calls keep coming until every node has taken the pod out of the Service.
            container["lifecycle"] = json!({"preStop": {"sleep": {"seconds": 5}}});
        }
        let selector = json!({"matchLabels": self.pod_labels()});
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"name": self.ring.name(), "namespace": self.ring.namespace(), "labels": self.pod_labels()},
            "spec": {
                "replicas": replicas.count, "selector": selector,
                // A replica that lacks a permission exits within that time, and must not take the place of one that works.
                "minReadySeconds": 15,
                "template": {
                    "metadata": {"labels": self.pod_labels()},
                    "spec": {
                        "serviceAccountName": self.name, "enableServiceLinks": false, "containers": [container],
                        "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
                        "topologySpreadConstraints": [{
                            "topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector,
                        }],
                    },
                },
            },
        })
    }
}
