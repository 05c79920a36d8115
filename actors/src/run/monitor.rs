//! A window on a replica, for probes, metrics and the admin API.

use std::sync::{Arc, OnceLock};

use actix::Addr;
use shoal_shard::Mesh;

use super::{ControllerActor, Options, Site};
use crate::cache::Feeds;
use crate::metrics::Metrics;

/// A window on a replica, for probes and metrics.
#[derive(Clone)]
pub struct Monitor {
    pub(super) metrics: Arc<Metrics>,
    pub(crate) feeds: Arc<Feeds>,
    pub(super) stages: Arc<Stages>,
    /// What the replica competes for: KCM's Lease, or else its ring.
    election: String,
}

/// What a replica gains as it starts.
#[derive(Default)]
pub(super) struct Stages {
    pub controllers: OnceLock<Vec<Started>>,
    /// A shadow replica has none.
    pub mesh: OnceLock<Mesh>,
    /// Set once the required caches are filled.
    pub filled: OnceLock<()>,
}

/// A controller whose actor runs.
#[derive(Clone)]
pub(crate) struct Started {
    pub site: Arc<Site>,
    pub actor: Addr<ControllerActor>,
}

impl Monitor {
    pub(super) fn new(options: &Options) -> Self {
        let metrics = Arc::new(Metrics::new());
        metrics.unserved.set(options.unserved.len() as i64);
        let election = if options.leader_elect { "kube-controller-manager" } else { options.ring.name() };
        Self { metrics, feeds: Arc::default(), stages: Arc::default(), election: election.into() }
    }

    /// Whether the replica has joined and its caches are filled, even if it holds nothing.
    pub fn is_ready(&self) -> bool {
        self.stages.filled.get().is_some() && self.stages.mesh.get().is_none_or(|mesh| mesh.status().joined)
    }

    /// The metrics, in the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        let (metrics, status) = (&self.metrics, self.stages.mesh.get().map(Mesh::status).unwrap_or_default());
        metrics.ready.set(self.is_ready().into());
        metrics.partitions.set(status.partitions as i64);
        metrics.members.set(status.members as i64);
        metrics.gate_open.set(status.gate_open.into());
        metrics.waiting_for_kcm.set(status.waiting_for_kcm.into());
        let acts = status.gate_open && status.partitions > 0;
        metrics.leading.get_or_create(&[("name", self.election.clone())]).set(acts.into());
        metrics.cached.clear();
        for feed in self.feeds.all() {
            let objects = feed.store.read().len() as i64;
            metrics.cached.get_or_create(&[("resource", feed.resource.to_string())]).set(objects);
        }
        metrics.render()
    }

    /// The replica's place in its ring, once it has begun to join.
    #[doc(hidden)]
    pub fn mesh(&self) -> Option<Mesh> {
        self.stages.mesh.get().cloned()
    }

    pub(crate) fn started(&self) -> &[Started] {
        self.stages.controllers.get().map_or(&[], Vec::as_slice)
    }
}
