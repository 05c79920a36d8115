//! Stands in for an API server that holds more pods than the sandbox's can.
//!
//! It serves copies of a [`Recording`] over TLS and HTTP/2, and passes all other requests on.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::StatusCode;
use prost::Message;
use serde_json::json;
use shoal_harness::Cluster;
use shoal_sandbox::TlsListener;
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;

use crate::recording::{Family, Original, Originals, PODS, PROTOBUF, REVISION, Recording, ThreeFields};

pub struct Replay {
    pub kubeconfig: PathBuf,
    state: Arc<ReplayState>,
    _server: JoinSet<std::io::Result<()>>,
}

struct ReplayState {
    recording: Arc<Recording>,
    app_copies: usize,
    node_copies: usize,
    /// The numbers of the pod events to send, and the time between two of them.
    events: broadcast::Sender<(std::ops::Range<usize>, Duration)>,
    /// How many of them the connection has taken.
    sent: watch::Sender<usize>,
    real: kube::Client,
}

#[derive(Message)]
struct ProtobufList {
    #[prost(message, required, tag = 1)]
    metadata: ThreeFields,
    #[prost(bytes = "bytes", repeated, tag = 2)]
    items: Vec<Bytes>,
}

impl Replay {
    pub async fn start(
        cluster: &Cluster,
        recording: Arc<Recording>,
        app_copies: usize,
        node_copies: usize,
    ) -> Result<Self> {
        let listener = TlsListener::bind_http2().await?;
        // The path is the secret, as whoever knows it acts as the administrator.
        let secret = format!("/{:x}", rand::random::<u128>());
        let server = json!({
            "server": format!("https://{}{secret}", listener.local_addr()?),
            "certificate-authority-data": BASE64_STANDARD.encode(listener.certificate()),
        });
        let kubeconfig = cluster.dir().join("replay.kubeconfig");
        let document = json!({
            "current-context": "replay",
            "contexts": [{"name": "replay", "context": {"cluster": "replay"}}],
            "clusters": [{"name": "replay", "cluster": server}],
        });
        std::fs::write(&kubeconfig, document.to_string())?;
        let (events, mut tasks) = (broadcast::Sender::new(4), JoinSet::new());
        let (sent, real) = (watch::Sender::new(0), cluster.client());
        let state = Arc::new(ReplayState { recording, app_copies, node_copies, events, sent, real });
        let routes =
            axum::Router::new().nest_service(&secret, axum::routing::any(answer).with_state(state.clone()));
        tasks.spawn(axum::serve(listener, routes).into_future());
        Ok(Self { kubeconfig, state, _server: tasks })
    }

    /// Sends that many events down the watch of pods, `interval` apart. Each turns a pod unready, or ready again.
    /// Returns once the replica has read all but one window of HTTP/2.
    pub async fn change_pods(&mut self, count: usize, interval: Duration) -> Result<()> {
        let mut sent = self.state.sent.subscribe();
        let first = *sent.borrow();
        self.state.events.send((first..first + count, interval))?;
        let all_sent =
            tokio::time::timeout(Duration::from_mins(10), sent.wait_for(|it| *it == first + count));
        all_sent.await.context("the replica has stopped reading its watch of pods")??;
        Ok(())
    }
}

impl ReplayState {
    fn total(&self, originals: &Originals) -> usize {
        originals.objects.len()
            * if originals.family == Family::App { self.app_copies } else { self.node_copies }
    }

    fn copy(&self, originals: &[Original], index: usize, revision: usize) -> Bytes {
        let number = index / originals.len();
        originals[index % originals.len()].copy(number, number % self.node_copies, revision)
    }

    fn pod_event(&self, number: usize) -> Bytes {
        let ready = &self.recording.resources[PODS];
        let total = self.total(ready);
        let originals =
            if (number / total).is_multiple_of(2) { &self.recording.unready_pods } else { &ready.objects };
        // A stride that is prime spreads the changes over the cluster.
        let object = envelope(self.copy(originals, number * 7919 % total, REVISION + 1 + number));
        let extension = ThreeFields { first: object, ..Default::default() }.encode_to_vec();
        let event = ThreeFields { first: "MODIFIED".into(), second: extension.into(), ..Default::default() };
        [&(event.encoded_len() as u32).to_be_bytes()[..], &event.encode_to_vec()].concat().into()
    }

    fn page(&self, originals: &Originals, query: &HashMap<String, String>) -> Bytes {
        let number = |name: &str| query.get(name).and_then(|it| it.parse::<usize>().ok());
        // The only selector that a replica uses asks for a name that no object has.
        let total = if query.contains_key("fieldSelector") { 0 } else { self.total(originals) };
        let from = number("continue").unwrap_or(0);
        let to = number("limit").map_or(total, |limit| total.min(from + limit));
        let items = Vec::from_iter((from..to).map(|index| self.copy(&originals.objects, index, REVISION)));
        let (version, next) = (REVISION.to_string(), if to < total { to.to_string() } else { String::new() });
        if originals.is_protobuf {
            let metadata = ThreeFields { second: version.into(), third: next.into(), ..Default::default() };
            return envelope(ProtobufList { metadata, items }.encode_to_vec().into());
        }
        let head =
            format!(r#"{{"metadata":{},"items":["#, json!({"resourceVersion": version, "continue": next}));
        [head.as_bytes(), &items.join(&b','), b"]}"].concat().into()
    }
}

fn envelope(message: Bytes) -> Bytes {
    [&b"k8s\0"[..], &ThreeFields { second: message, ..Default::default() }.encode_to_vec()].concat().into()
}

async fn answer(
    State(state): State<Arc<ReplayState>>,
    Query(query): Query<HashMap<String, String>>,
    request: Request,
) -> Result<Response, StatusCode> {
    let Some(originals) = state.recording.resources.get(request.uri().path()) else {
        let (mut head, body) = request.into_parts();
        head.version = http::Version::HTTP_11;
        let body = axum::body::to_bytes(body, 1 << 20).await.map_err(|_| StatusCode::BAD_REQUEST)?;
        let answer = state.real.send(Request::from_parts(head, body.into())).await;
        return Ok(answer.map_err(|_| StatusCode::BAD_GATEWAY)?.map(Body::new));
    };
    let content_type = [("content-type", if originals.is_protobuf { PROTOBUF } else { "application/json" })];
    if !query.contains_key("watch") {
        return Ok((content_type, state.page(originals, &query)).into_response());
    }
    let batches = (request.uri().path() == PODS).then(|| state.events.subscribe());
    let batches =
        stream::unfold(batches, async |mut batches| Some((batches.as_mut()?.recv().await.ok()?, batches)));
    let numbers = batches.flat_map(|(numbers, interval)| {
        stream::iter(numbers).then(move |number| async move {
            if !interval.is_zero() {
                tokio::time::sleep(interval).await;
            }
            number
        })
    });
    let events = numbers.map(move |number| {
        state.sent.send_replace(number + 1);
        Ok::<_, Infallible>(state.pod_event(number))
    });
    Ok((content_type, Body::from_stream(events.chain(stream::pending()))).into_response())
}
