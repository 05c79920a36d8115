//! An aggregated API that comes and goes, and whose one object owns a Secret and a claim.

use std::io;

use anyhow::{Result, ensure};
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use axum::{Json, Router};
use http::{Method, StatusCode, Uri};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use serde_json::{Value, json};
use shoal_harness::{Cluster, until};
use shoal_sandbox::{TlsListener, free_port};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::crd::{give_dependents, is_not_found};
use super::round::{put, remove};

const SERVICE: &str = "loopback";
const OWNER: &str = "gadget";

/// Serves the cluster-scoped kind `Gadget` of one group on loopback, until it is dropped.
pub struct AggregatedApi<'a> {
    cluster: &'a Cluster,
    pub group: String,
    port: u16,
    /// A change ends the open watches, which the API server would let run on.
    watches: watch::Sender<()>,
    _server: JoinSet<io::Result<()>>,
}

fn gadget(group: &str) -> Value {
    let metadata = json!({"name": OWNER, "uid": format!("gadget-of-{group}"), "resourceVersion": "1"});
    json!({"apiVersion": format!("{group}/v1"), "kind": "Gadget", "metadata": metadata})
}

fn answer(group: &str, uri: &Uri, mut watches: watch::Receiver<()>) -> Response {
    let version = format!("{group}/v1");
    let body = match uri.path().strip_prefix(&format!("/apis/{version}")) {
        Some("") => {
            let verbs = ["get", "list", "watch"];
            let resource = json!({"name": "gadgets", "singularName": "", "kind": "Gadget", "namespaced": false, "verbs": verbs});
            json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version, "resources": [resource]})
        }
        Some("/gadgets") if uri.query().is_some_and(|query| query.contains("watch=true")) => {
            let end = async move { watches.changed().await.map(|()| Bytes::new()) };
            let body = Body::from_stream(futures::stream::once(end));
            return ([("content-type", "application/json")], body).into_response();
        }
        Some("/gadgets") => {
            let metadata = json!({"resourceVersion": "1"});
            json!({"apiVersion": version, "kind": "GadgetList", "metadata": metadata, "items": [gadget(group)]})
        }
        Some(rest) if rest == format!("/gadgets/{OWNER}") => gadget(group),
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    Json(body).into_response()
}

impl<'a> AggregatedApi<'a> {
    /// Registers the API, and gives its object dependents in `namespace`.
    pub async fn start(cluster: &'a Cluster, group: &str, namespace: &str) -> Result<Self> {
        let (listener, watches) = (TlsListener::bind().await?, watch::Sender::default());
        let (port, served, ends) = (listener.local_addr()?.port(), group.to_owned(), watches.clone());
        let router = Router::new().fallback(async move |uri: Uri| answer(&served, &uri, ends.subscribe()));
        let mut server = JoinSet::new();
        server.spawn(axum::serve(listener, router).into_future());
        let spec = json!({"type": "ExternalName", "externalName": "localhost"});
        put::<Service>(cluster, "default", json!({"metadata": {"name": SERVICE}, "spec": spec})).await?;
        let gadgets = Self { cluster, group: group.into(), port, watches, _server: server };
        gadgets.register().await?;
        give_dependents(cluster, namespace, &gadget(group)).await?;
        Ok(gadgets)
    }

    fn name(&self) -> String {
        format!("v1.{}", self.group)
    }

    async fn list(&self) -> Result<Value> {
        self.cluster.request(Method::GET, &format!("/apis/{}/v1/gadgets", self.group), None).await
    }

    /// Creates the APIService or points it at the server, and waits until requests get there.
    pub async fn register(&self) -> Result<()> {
        self.point_at(self.port).await?;
        until("the aggregated API to answer", async || self.list().await.map(drop)).await
    }

    /// Points the APIService at a port on which nothing listens.
    pub async fn fail(&self) -> Result<shoal_sandbox::Port> {
        let dead = free_port()?;
        self.point_at(dead.addr().port()).await?;
        self.cluster.wait_for::<APIService>("", &self.name(), "/status/conditions/0/status", "False").await?;
        self.watches.send_replace(());
        Ok(dead)
    }

    /// Deletes the APIService.
    pub async fn unregister(&self) -> Result<()> {
        remove::<APIService>(self.cluster, "", &self.name(), "Background").await?;
        until("the aggregated API to go", async || {
            ensure!(self.list().await.is_err_and(|error| is_not_found(&error)));
            Ok(())
        })
        .await?;
        self.watches.send_replace(());
        Ok(())
    }

    async fn point_at(&self, port: u16) -> Result<()> {
        let spec = json!({
            "group": self.group, "version": "v1", "groupPriorityMinimum": 10, "versionPriority": 10,
            "insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": SERVICE, "port": port},
        });
        let api = json!({"metadata": {"name": self.name()}, "spec": spec});
        put::<APIService>(self.cluster, "", api.clone()).await?;
        until("an edit", async || self.cluster.patch::<APIService>("", &self.name(), &api).await.map(drop))
            .await
    }
}
