//! Stands in for an API server that holds more pods than the sandbox's can.
//!
//! It serves copies of one recorded Deployment with its ReplicaSet and pods, and passes all else on.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Query, Request, State};
use axum::response::Response;
use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use shoal_harness::Cluster;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

const PODS: &str = "/api/v1/pods";
/// Above any revision of the real cluster.
const REVISION: usize = 1 << 40;

/// The objects of `app-0`, by the path of their list.
pub struct Recording {
    objects: HashMap<&'static str, Vec<String>>,
    uids: Vec<String>,
}

impl Recording {
    pub async fn take(cluster: &Cluster) -> Result<Self> {
        let lists = [
            (PODS, cluster.list::<Pod>("", "").await?),
            ("/apis/apps/v1/replicasets", cluster.list::<ReplicaSet>("", "").await?),
            ("/apis/apps/v1/deployments", cluster.list::<Deployment>("", "").await?),
        ];
        let uid = |object: &Value| Some(object["metadata"]["uid"].as_str()?.to_owned());
        let uids =
            lists.iter().flat_map(|(_, list)| list).map(uid).collect::<Option<_>>().context("no UID")?;
        let text = |mut object: Value| {
            object["metadata"]["resourceVersion"] = "REVISION".into();
            object.to_string()
        };
        Ok(Self {
            objects: lists.map(|(path, list)| (path, list.into_iter().map(text).collect())).into(),
            uids,
        })
    }

    fn copy(&self, path: &str, index: usize, revision: usize) -> String {
        let originals = &self.objects[path];
        let (original, copy) = (&originals[index % originals.len()], index / originals.len());
        let renamed =
            original.replace("app-0", &format!("app-{copy}")).replace("REVISION", &revision.to_string());
        let found = self.uids.iter().filter(|uid| original.contains(*uid));
        found.fold(renamed, |text, uid| text.replace(uid, &format!("{copy:08x}{}", &uid[8..])))
    }
}

pub struct Replay {
    pub kubeconfig: PathBuf,
    changes: watch::Sender<usize>,
    _server: JoinSet<std::io::Result<()>>,
}

#[derive(Clone)]
struct ReplayState {
    recording: Arc<Recording>,
    copies: usize,
    changes: watch::Receiver<usize>,
    real: kube::Client,
}

impl Replay {
    pub async fn start(cluster: &Cluster, recording: Arc<Recording>, copies: usize) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        // The path is the secret, as whoever knows it acts as the administrator.
        let secret = format!("/{:x}", rand::random::<u128>());
        let server = format!("http://{}{secret}", listener.local_addr()?);
        let kubeconfig = cluster.dir().join("replay.kubeconfig");
        let document = json!({
            "current-context": "replay",
            "contexts": [{"name": "replay", "context": {"cluster": "replay"}}],
            "clusters": [{"name": "replay", "cluster": {"server": server}}],
        });
        std::fs::write(&kubeconfig, document.to_string())?;
        let (changes, mut tasks) = (watch::Sender::new(0), JoinSet::new());
        let source = ReplayState { recording, copies, changes: changes.subscribe(), real: cluster.client() };
        let routes = axum::Router::new().nest_service(&secret, axum::routing::any(answer).with_state(source));
        tasks.spawn(axum::serve(listener, routes).into_future());
        Ok(Self { kubeconfig, changes, _server: tasks })
    }

    /// Sends that many pod events down the watch.
    pub fn change_pods(&self, count: usize) {
        self.changes.send_replace(count);
    }
}

async fn answer(
    State(ReplayState { recording, copies, mut changes, real }): State<ReplayState>,
    Query(query): Query<HashMap<String, String>>,
    request: Request,
) -> Result<Response, String> {
    let Some((&path, originals)) = recording.objects.get_key_value(request.uri().path()) else {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, 1 << 20).await.map_err(|error| error.to_string())?;
        let answer =
            real.send(Request::from_parts(head, body.into())).await.map_err(|error| error.to_string())?;
        return Ok(answer.map(Body::new));
    };
    let total = originals.len() * copies;
    if query.contains_key("watch") {
        let count = async move {
            changes.wait_for(|count| *count > 0 && path == PODS).await.map_or(0, |count| *count)
        };
        let events = stream::once(count).flat_map(|count| stream::iter(0..count)).map(move |event| {
            // A stride that is prime spreads the changes over the cluster.
            let pod = recording.copy(path, event * 7919 % total, REVISION + 1 + event);
            Ok::<_, Infallible>(format!("{{\"type\":\"MODIFIED\",\"object\":{pod}}}\n"))
        });
        return Ok(Response::new(Body::from_stream(events.chain(stream::pending()))));
    }
    let number = |name: &str| query.get(name).and_then(|it| it.parse::<usize>().ok());
    let from = number("continue").unwrap_or(0);
    let to = number("limit").map_or(total, |limit| total.min(from + limit));
    let items = Vec::from_iter((from..to).map(|index| recording.copy(path, index, REVISION))).join(",");
    let next = if to < total { to.to_string() } else { String::new() };
    let metadata = json!({"resourceVersion": REVISION.to_string(), "continue": next});
    Ok(Response::new(format!("{{\"metadata\":{metadata},\"items\":[{items}]}}").into()))
}
