//! What serves a guestbook.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use kube::ResourceExt;
use serde_json::{from_value, json};

use crate::crd::Guestbook;

/// Its pods.
pub fn deployment(book: &Guestbook) -> serde_json::Result<Deployment> {
    let labels = json!({"example.com/guestbook": book.name_any()});
    from_value(json!({
        "metadata": {"name": book.name_any()},
        "spec": {
            "replicas": book.spec.replicas,
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [{"name": "web", "image": book.spec.image}]},
            },
        },
    }))
}

/// Its address.
pub fn service(book: &Guestbook) -> serde_json::Result<Service> {
    from_value(json!({
        "metadata": {"name": book.name_any()},
        "spec": {"selector": {"example.com/guestbook": book.name_any()}, "ports": [{"port": 80}]},
    }))
}
