//! Exchanges soft state and history with the peers: this replica watches that of each, and serves its own.
//!
//! Nothing depends on it for safety. While a peer cannot be reached, keys that come from it start their waits
//! from what this replica's own watches have shown.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use shoal_actors::inspect::{Observation, SharedMemory, SoftStateBatch};
use shoal_actors::{Backoff, Revision, RuntimeHandle};
use shoal_proto::v1::soft_state_client::SoftStateClient;
use shoal_proto::v1::soft_state_server::SoftState;
use shoal_proto::v1::{self, WatchSoftStateRequest, WatchSoftStateResponse};
use shoal_shard::{Incarnation, MemberView};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Response, Status};
use tracing::debug;

use super::service::MAX_WATCH_DURATION;
use super::{AdminService, from_wire, history, to_wire};

/// How often an idle stream carries an empty message.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A stream that is silent for this long is opened again.
const SILENCE: Duration = Duration::from_secs(15);
/// A peer refuses a new member until it has seen that member's Lease, so the first retries come soon.
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(5));
/// How often readiness is checked at the start. The first reconciles wait for what follows.
const READY_POLL: Duration = Duration::from_millis(20);
/// How often the members are looked at. Reading them at each renewal would cost more in a large ring.
const MEMBER_POLL: Duration = Duration::from_millis(500);
/// How long a peer that has left the ring may still tell of its last writes.
const LAST_MESSAGES: Duration = Duration::from_secs(1);
/// How many peers are asked for all the history that they know. The others send only their own writes.
const COPY_SOURCES: usize = 2;

/// `shoal.v1.SoftState`.
pub struct SoftStateService(pub RuntimeHandle);

#[tonic::async_trait]
impl SoftState for SoftStateService {
    type WatchSoftStateStream = BoxStream<'static, Result<WatchSoftStateResponse, Status>>;

    async fn watch_soft_state(
        &self,
        request: Request<WatchSoftStateRequest>,
    ) -> Result<Response<Self::WatchSoftStateStream>, Status> {
        let heartbeats =
            stream::repeat(()).then(|()| sleep(HEARTBEAT)).map(|()| WatchSoftStateResponse::default());
        let history = self.0.watch_history(request.get_ref().with_copies).map(|entries| {
            let history = entries.iter().map(|entry| history::encode(entry)).collect();
            Ok(WatchSoftStateResponse { history, ..Default::default() })
        });
        let history =
            history.chain(stream::iter([Err(Status::aborted("the caller fell behind, and must ask again"))]));
        let messages = stream::select(self.0.watch_soft_state().map(encode), heartbeats);
        Ok(stream::select(messages.map(Ok), history).take_until(sleep(MAX_WATCH_DURATION)).boxed().into())
    }
}

/// Keeps one watch open to each other member.
pub async fn watch_peers(admin: &AdminService) -> Infallible {
    let (mut tasks, mut watches) = (JoinSet::new(), HashMap::<Incarnation, AbortHandle>::new());
    let (mut synced, (report, mut reports)) = (HashSet::new(), unbounded_channel());
    let mut has_been_ready = false;
    loop {
        // An observation counts only if this replica's caches show the same, so they must be filled first.
        has_been_ready |= admin.runtime.is_ready();
        if has_been_ready && let Ok(view) = admin.view() {
            let peers = Vec::from_iter(view.members.iter().filter(|it| !admin.peering.is_self(it)));
            let is_peer = |incarnation: &Incarnation| peers.iter().any(|it| it.incarnation == *incarnation);
            for (incarnation, watch) in watches.extract_if(|incarnation, _| !is_peer(incarnation)) {
                let watched = admin.watched_peers.clone();
                tasks.spawn(async move {
                    sleep(LAST_MESSAGES).await;
                    watch.abort();
                    watched.lock().remove(&incarnation);
                });
            }
            while tasks.try_join_next().is_some() {}
            synced.retain(is_peer);
            for (index, &peer) in peers.iter().enumerate() {
                let request = WatchSoftStateRequest { with_copies: index < COPY_SOURCES };
                let start = || tasks.spawn(watch_peer(admin.clone(), peer.clone(), request, report.clone()));
                watches.entry(peer.incarnation).or_insert_with(start);
            }
            // A view without this replica may be from before the first list of the members.
            if synced.len() == peers.len() && peers.len() < view.members.len() {
                admin.runtime.set_soft_state_synced();
            }
        }
        let poll = if has_been_ready { MEMBER_POLL } else { READY_POLL };
        synced.extend(timeout(poll, reports.recv()).await.ok().flatten());
    }
}

/// Reports to `synced` once the peer has nothing more to tell about the past.
async fn watch_peer(
    admin: AdminService,
    peer: MemberView,
    request: WatchSoftStateRequest,
    synced: UnboundedSender<Incarnation>,
) {
    let mut failures = 0_u32;
    loop {
        let on_synced = || {
            failures = 0;
            let _ = synced.send(peer.incarnation);
        };
        let Err(status) = watch_once(&admin, &peer, request, on_synced).await;
        admin.watched_peers.lock().remove(&peer.incarnation);
        debug!(peer = %peer.identity, cause = status.message(), "cannot watch a peer's soft state");
        // It is of an earlier release, and comes back as another incarnation when it is upgraded.
        if status.code() == Code::Unimplemented {
            let _ = synced.send(peer.incarnation);
            return;
        }
        failures = failures.saturating_add(1);
        sleep(RETRY.after(failures)).await;
    }
}

async fn watch_once(
    admin: &AdminService,
    peer: &MemberView,
    request: WatchSoftStateRequest,
    mut on_synced: impl FnMut(),
) -> Result<Infallible, Status> {
    let silent = |_| Status::deadline_exceeded(format!("nothing came for {SILENCE:?}"));
    // Each attempt has a connection of its own, since the last one may have gone silent.
    let channel = admin.peering.channel(peer).ok_or_else(|| Status::unavailable("cannot set up TLS"))?;
    let mut client = SoftStateClient::new(channel);
    let response = timeout(SILENCE, client.watch_soft_state(request)).await;
    let mut messages = response.map_err(silent)??.into_inner();
    admin.watched_peers.lock().insert(peer.incarnation);
    while let Some(mut message) = timeout(SILENCE, messages.message()).await.map_err(silent)?? {
        if message.synced {
            on_synced();
        }
        message.history.drain(..).filter_map(history::decode).for_each(|it| admin.runtime.merge_history(it));
        admin.runtime.merge_soft_state(decode(message)).await;
    }
    Err(Status::unavailable("the stream has ended"))
}

fn millis(age: Duration) -> u64 {
    age.as_millis().try_into().unwrap_or(u64::MAX)
}

fn encode(batch: SoftStateBatch) -> WatchSoftStateResponse {
    let observation = |it: Observation| v1::Observation {
        subject: it.subject.into(),
        revision: it.revision.0,
        fact: it.fact.into(),
        age_millis: millis(it.age),
    };
    let memory = |it: SharedMemory| v1::SharedMemory {
        key: Some(to_wire(&it.key)),
        json: it.json.to_string(),
        age_millis: millis(it.age),
    };
    WatchSoftStateResponse {
        controller: batch.controller,
        table: batch.table,
        observations: batch.observations.into_iter().map(observation).collect(),
        memories: batch.memories.into_iter().map(memory).collect(),
        synced: batch.is_synced,
        history: Vec::new(),
    }
}

fn decode(message: WatchSoftStateResponse) -> SoftStateBatch {
    let observation = |it: v1::Observation| Observation {
        subject: it.subject.into(),
        revision: Revision(it.revision),
        fact: it.fact.into(),
        age: Duration::from_millis(it.age_millis),
    };
    let memory = |it: v1::SharedMemory| {
        let age = Duration::from_millis(it.age_millis);
        Some(SharedMemory { key: from_wire(&it.key?), json: it.json.into(), age })
    };
    SoftStateBatch {
        controller: message.controller,
        table: message.table,
        observations: message.observations.into_iter().map(observation).collect(),
        memories: message.memories.into_iter().filter_map(memory).collect(),
        is_synced: message.synced,
    }
}
