//! The three metrics APIs, served through real APIServices, with values that the caller sets.

mod values;

use std::{io, sync::Arc, time::Duration};

use axum::{Json, Router, extract::State, serve::Listener};
use http::{StatusCode, Uri};
use k8s_openapi::{api::core::v1::Pod, kube_aggregator::pkg::apis::apiregistration::v1::APIService};
use kube::{Api, api::ListParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use self::values::MetricValues;
use crate::{Result, Sandbox, error::ActionContext, eventually};

const RESOURCE: &str = "metrics.k8s.io";
const CUSTOM: &str = "custom.metrics.k8s.io";
const EXTERNAL: &str = "external.metrics.k8s.io";
/// Each API's group and version, and the resource, kind and verb that its discovery shows.
const APIS: [[&str; 5]; 3] = [
    [RESOURCE, "v1beta1", "pods", "PodMetrics", "list"],
    [CUSTOM, "v1beta2", "metrics", "MetricValueList", "get"],
    [EXTERNAL, "v1beta1", "metrics", "ExternalMetricValueList", "get"],
];

/// Serves `metrics.k8s.io`, `custom.metrics.k8s.io` and `external.metrics.k8s.io` until it is dropped.
///
/// Values are quantities such as `250m`. A value for a `prefix` holds for every object whose name starts with it, and
/// the longest prefix wins. Only running pods have metrics.
pub struct Metrics {
    adapter: Arc<Adapter>,
    server: JoinHandle<io::Result<()>>,
}

struct Adapter {
    client: kube::Client,
    values: Mutex<MetricValues>,
}

impl Metrics {
    /// Registers the APIs, and returns once the API server passes requests on. The server runs on the
    /// current Tokio runtime. A sandbox has one at a time.
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let listener = crate::TlsListener::bind().await.during("listen for metrics requests")?;
        let port = listener.local_addr().during("listen for metrics requests")?.port();
        let adapter = Arc::new(Adapter { client: sandbox.client(), values: Mutex::default() });
        let router = Router::new().fallback(answer).with_state(adapter.clone());
        let metrics = Self { adapter, server: tokio::spawn(axum::serve(listener, router).into_future()) };

        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "sandbox-metrics"},
            "spec": {"type": "ExternalName", "externalName": "localhost"},
        });
        sandbox.apply_yaml(&service.to_string(), "kube-system").await?;
        for [group, version, ..] in APIS {
            let api = json!({
                "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService",
                "metadata": {"name": format!("{version}.{group}")},
                "spec": {
                    "group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100,
                    "service": {"namespace": "kube-system", "name": "sandbox-metrics", "port": port},
                    "insecureSkipTLSVerify": true,
                },
            });
            sandbox.apply_yaml(&api.to_string(), "kube-system").await?;
        }
        for [group, version, ..] in APIS {
            eventually(&format!("{group} to be served"), Duration::from_secs(90), async || {
                let api = Api::<APIService>::all(sandbox.client()).get(&format!("{version}.{group}")).await?;
                let served = sandbox.client().list_api_group_resources(&format!("{group}/{version}")).await;
                anyhow::ensure!(served.is_ok(), "{:?}", api.status);
                Ok(())
            })
            .await?;
        }
        Ok(metrics)
    }

    /// Sets how much of a resource, such as `cpu`, each container of some pods uses.
    pub fn set_usage(&self, namespace: &str, prefix: &str, resource: &str, value: &str) {
        self.adapter.values.lock().usage.insert([namespace, resource, prefix].map(Into::into), value.into());
    }

    /// Sets the usage of the pods that have none from [`set_usage`](Self::set_usage) or from an annotation such as
    /// `sandbox.shoal.dev/cpu-usage`.
    pub fn set_default_usage(&self, resource: &str, value: &str) {
        self.adapter.values.lock().default_usage.insert(resource.into(), value.into());
    }

    /// Sets a custom metric of some objects of a resource, such as `pods` or `ingresses.networking.k8s.io`.
    pub fn set_custom(&self, namespace: &str, resource: &str, prefix: &str, metric: &str, value: &str) {
        let key = [namespace, &format!("{resource}/{metric}"), prefix].map(Into::into);
        self.adapter.values.lock().custom.insert(key, value.into());
    }

    /// Sets one series of an external metric, whose labels are given as in `queue=jobs,zone=a`.
    pub fn set_external(&self, namespace: &str, metric: &str, labels: &str, value: &str) {
        self.adapter.values.lock().external.insert([namespace, metric, labels].map(Into::into), value.into());
    }
}

impl Drop for Metrics {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn answer(State(adapter): State<Arc<Adapter>>, uri: Uri) -> (StatusCode, Json<Value>) {
    match adapter.answer(&uri).await {
        Ok(body) => (StatusCode::OK, Json(body)),
        Err((code, message)) => {
            let status = json!({
                "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "message": message,
            });
            (code, Json(status))
        }
    }
}

type ErrorResponse = (StatusCode, String);

impl Adapter {
    async fn answer(&self, uri: &Uri) -> Result<Value, ErrorResponse> {
        let path = percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy();
        let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let selector = query.find(|(name, _)| name == "labelSelector").map(|it| it.1).unwrap_or_default();
        let unknown = || (StatusCode::NOT_FOUND, format!("the sandbox has no figure for {path}"));
        let segments: Vec<_> = path.split('/').skip(1).collect();
        let ["apis", group, version, rest @ ..] = segments.as_slice() else { return Err(unknown()) };
        let [.., name, kind, verb] =
            APIS.iter().find(|it| it[..2] == [*group, *version]).ok_or_else(unknown)?;
        let items = match (*group, rest) {
            (_, []) => {
                let resource = json!({"name": name, "singularName": "", "kind": kind, "namespaced": true, "verbs": [verb]});
                return Ok(json!({
                    "apiVersion": "v1", "kind": "APIResourceList",
                    "groupVersion": format!("{group}/{version}"), "resources": [resource],
                }));
            }
            (RESOURCE, ["namespaces", namespace, "pods"]) => {
                let pods = self.running_pods(namespace, &selector).await?;
                Some(self.values.lock().usage(namespace, &pods))
            }
            (CUSTOM, ["namespaces", namespace, "pods", "*", metric]) => {
                let pods = self.running_pods(namespace, &selector).await?;
                let names = pods.iter().filter_map(|pod| pod.metadata.name.as_deref());
                self.values.lock().custom(namespace, "pods", names, metric)
            }
            (CUSTOM, ["namespaces", namespace, "metrics", metric]) => {
                self.values.lock().custom(namespace, "namespaces", [*namespace], metric)
            }
            (CUSTOM, ["namespaces", namespace, resource, name, metric]) => {
                self.values.lock().custom(namespace, resource, [*name], metric)
            }
            (EXTERNAL, ["namespaces", namespace, metric]) => {
                Some(self.values.lock().external(namespace, metric, &selector)?)
            }
            _ => None,
        };
        Ok(json!({
            "apiVersion": format!("{group}/{version}"), "kind": format!("{}List", kind.trim_end_matches("List")),
            "metadata": {}, "items": items.ok_or_else(unknown)?,
        }))
    }

    async fn running_pods(&self, namespace: &str, selector: &str) -> Result<Vec<Pod>, ErrorResponse> {
        let running = ListParams::default().labels(selector).fields("status.phase=Running");
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace).list(&running).await;
        Ok(pods.map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string()))?.items)
    }
}
