//! What serves a database.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use kube::ResourceExt;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Result, Value, from_value, json};
use sha2::{Digest, Sha256};

use crate::v1::Database;

const PORT: u16 = 3306;

/// A new password. Only the first one is ever stored.
pub fn password(database: &Database) -> Result<Secret> {
    let password = Alphanumeric.sample_string(&mut rand::rng(), 32);
    from_value(
        json!({"metadata": {"name": format!("{}-root", database.name_any())}, "stringData": {"password": password}}),
    )
}

/// Its settings, as a file.
pub fn config(database: &Database) -> Result<ConfigMap> {
    let lines =
        String::from_iter(database.spec.settings.iter().map(|(name, value)| format!("{name}={value}\n")));
    from_value(
        json!({"metadata": {"name": database.name_any()}, "data": {"my.cnf": format!("[mysqld]\n{lines}")}}),
    )
}

/// The address for clients.
pub fn service(database: &Database) -> Result<Service> {
    from_value(
        json!({"metadata": {"name": database.name_any()}, "spec": {"selector": labels(database), "ports": [{"port": PORT}]}}),
    )
}

/// The Service that gives each server a name.
pub fn headless_service(database: &Database) -> Result<Service> {
    from_value(json!({
        "metadata": {"name": format!("{}-servers", database.name_any())},
        "spec": {"clusterIP": "None", "selector": labels(database), "ports": [{"port": PORT}]},
    }))
}

/// Its servers, which restart whenever `config` is another.
pub fn servers(database: &Database, config: &ConfigMap) -> Result<StatefulSet> {
    let (name, spec) = (database.name_any(), &database.spec);
    let digest = hex::encode(Sha256::digest(serde_json::to_vec(&config.data)?));
    let password = json!({"secretKeyRef": {"name": format!("{name}-root"), "key": "password"}});
    let container = json!({
        "name": "mysql", "image": spec.image, "ports": [{"containerPort": PORT}],
        "env": [{"name": "MYSQL_ROOT_PASSWORD", "valueFrom": password}],
        "resources": {"requests": spec.cpu.as_ref().map(|cpu| json!({"cpu": cpu}))},
        "readinessProbe": {"tcpSocket": {"port": PORT}},
        "volumeMounts": [
            {"name": "data", "mountPath": "/var/lib/mysql", "readOnly": false},
            {"name": "config", "mountPath": "/etc/mysql/conf.d", "readOnly": true},
        ],
    });
    let disk = json!({
        "accessModes": ["ReadWriteOnce"], "storageClassName": spec.storage.class,
        "resources": {"requests": {"storage": spec.storage.size}},
    });
    from_value(json!({
        "metadata": {"name": name},
        "spec": {
            "replicas": spec.replicas, "serviceName": format!("{name}-servers"), "selector": {"matchLabels": labels(database)},
            "template": {
                "metadata": {"labels": labels(database), "annotations": {"example.com/config": digest}},
                "spec": {"containers": [container], "volumes": [{"name": "config", "configMap": {"name": name}}]},
            },
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": disk}],
        },
    }))
}

fn labels(database: &Database) -> Value {
    json!({"example.com/database": database.name_any()})
}
