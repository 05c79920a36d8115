//! Read access to a running replica, for probes, metrics and the admin API.

use std::sync::{Arc, OnceLock};

use actix::Addr;
use shoal_shard::Membership;

use super::{ControllerActor, ControllerContext, Options};
use crate::api::ApiServer;
use crate::cache::Informers;
use crate::metrics::Metrics;

/// Read access to a replica, for probes and metrics.
#[derive(Clone)]
pub struct RuntimeHandle {
    pub(super) metrics: Arc<Metrics>,
    pub(crate) informers: Arc<Informers>,
    pub(super) startup: Arc<StartupState>,
    /// What the replica competes for: KCM's Lease, or else its ring.
    election: String,
}

/// The parts of a replica that exist only once it has got that far in starting.
#[derive(Default)]
pub(super) struct StartupState {
    /// The connection with the replica's own credentials.
    pub api: OnceLock<ApiServer>,
    pub controllers: OnceLock<Vec<RunningController>>,
    /// A shadow replica has none.
    pub membership: OnceLock<Membership>,
    /// Set once the required caches are filled.
    pub filled: OnceLock<()>,
}

/// A controller whose actor runs.
#[derive(Clone)]
pub(crate) struct RunningController {
    pub context: Arc<ControllerContext>,
    pub actor: Addr<ControllerActor>,
}

impl RuntimeHandle {
    pub(super) fn new(options: &Options) -> Self {
        let metrics = Arc::new(Metrics::new());
        metrics.unserved.set(options.unserved.len() as i64);
        let election = if options.leader_elect { "kube-controller-manager" } else { options.ring.name() };
        Self { metrics, informers: Arc::default(), startup: Arc::default(), election: election.into() }
    }

    /// Whether the replica has joined and its caches are filled, even if it holds nothing.
    pub fn is_ready(&self) -> bool {
        self.startup.filled.get().is_some()
            && self.startup.membership.get().is_none_or(|membership| membership.status().joined)
    }

    /// The metrics, in the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        let (metrics, status) =
            (&self.metrics, self.startup.membership.get().map(Membership::status).unwrap_or_default());
        metrics.ready.set(self.is_ready().into());
        metrics.partitions.set(status.partitions as i64);
        metrics.members.set(status.members as i64);
        metrics.gate_open.set(status.gate_open.into());
        metrics.waiting_for_kcm.set(status.waiting_for_kcm.into());
        let acts = status.gate_open && status.partitions > 0;
        metrics.leading.get_or_create(&[("name", self.election.clone())]).set(acts.into());
        metrics.cached.clear();
        for informer in self.informers.all() {
            let objects = informer.store.read().len() as i64;
            metrics.cached.get_or_create(&[("resource", informer.resource.to_string())]).set(objects);
        }
        metrics.render()
    }

    /// The replica's place in its ring, once it has begun to join.
    #[doc(hidden)]
    pub fn membership(&self) -> Option<Membership> {
        self.startup.membership.get().cloned()
    }

    pub(crate) fn api(&self) -> Option<&ApiServer> {
        self.startup.api.get()
    }

    pub(crate) fn started(&self) -> &[RunningController] {
        self.startup.controllers.get().map_or(&[], Vec::as_slice)
    }
}
