//! The admin API. A replica answers for the whole ring by asking each member for its part.

mod auth_layer;
mod diagnostics_service;
mod explain;
mod history;
mod keys;
mod listener;
mod members;
mod page;
mod problem_metrics;
mod problems;
mod replica_service;
mod service;
mod soft_state;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use shoal_actors::{RuntimeHandle, inspect};
use shoal_proto::v1;
use shoal_shard::{Incarnation, Partition, Peering, RingId, RingView};
use tokio::sync::Semaphore;
use tonic::Status;
use tonic::transport::Channel;

pub use self::listener::serve;
use self::problem_metrics::ProblemMetrics;

/// The largest request. None has more than a key and a page token.
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// The largest answer: a full page of keys with the longest errors fits.
pub const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// How many listings and examinations may take time from the reconciles at once.
const MAX_CONCURRENT_SEARCHES: usize = 4;
/// The same for diagnoses, each of which takes a thread.
const MAX_CONCURRENT_DIAGNOSES: usize = 2;

/// One replica's admin API.
#[derive(Clone)]
pub struct AdminService {
    ring: RingId,
    runtime: RuntimeHandle,
    peering: Peering,
    channels: Arc<Mutex<HashMap<Incarnation, Channel>>>,
    searches: Arc<Semaphore>,
    diagnoses: Arc<Semaphore>,
    problem_metrics: Arc<ProblemMetrics>,
    /// The peers whose writes reach this replica's history just now.
    watched_peers: Arc<Mutex<HashSet<Incarnation>>>,
}

impl AdminService {
    pub fn new(ring: RingId, runtime: RuntimeHandle, peering: Peering) -> Self {
        Self {
            ring,
            runtime,
            peering,
            channels: Arc::default(),
            searches: Semaphore::new(MAX_CONCURRENT_SEARCHES).into(),
            diagnoses: Semaphore::new(MAX_CONCURRENT_DIAGNOSES).into(),
            problem_metrics: Arc::default(),
            watched_peers: Arc::default(),
        }
    }

    /// The ring as this replica last saw it. That needs no API server.
    fn view(&self) -> Result<RingView, Status> {
        self.peering.view(&self.ring).map_err(|_| {
            Status::unavailable(format!("this replica has not joined ring {}; ask another", self.ring))
        })
    }
}

/// The key of a request, which must have one.
fn required(key: Option<v1::Key>) -> Result<v1::Key, Status> {
    let key = key.filter(|key| !key.kind.is_empty() && !key.name.is_empty());
    let key = key.ok_or_else(|| Status::invalid_argument("key.kind and key.name are required"))?;
    if [&key.group, &key.kind, &key.namespace].iter().any(|part| part.contains(['/', '%'])) {
        return Err(Status::invalid_argument("key.group, key.kind and key.namespace cannot hold / or %"));
    }
    Ok(key)
}

fn from_wire(key: &v1::Key) -> shoal_actors::Key {
    inspect::key(&key.group, &key.kind, &key.namespace, &key.name)
}

fn to_wire(key: &shoal_actors::Key) -> v1::Key {
    v1::Key::new(&key.group, &key.kind, &key.namespace, &key.name)
}

fn partition(key: &v1::Key) -> Partition {
    Partition::of(&key.group, &key.kind, &key.namespace, &key.name)
}

fn location(view: &RingView, key: &v1::Key) -> v1::Location {
    let owner = view.owner(partition(key));
    v1::Location {
        partition: partition(key).index() as u32,
        owner: owner.map(|it| it.member.identity.to_string()).unwrap_or_default(),
        epoch: owner.map_or(0, |it| it.epoch.get()),
    }
}
