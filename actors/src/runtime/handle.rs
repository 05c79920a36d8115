//! Read access to a running replica, for probes, metrics and the admin API.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use actix::Addr;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use shoal_shard::{ControllerName, HostReport, Identity, KubernetesSupport, Membership};

use super::options::UnservedIn;
use super::{ClusterVersion, ControllerActor, ControllerContext, Options, Supervisor};
use crate::api::ApiServer;
use crate::cache::Informers;
use crate::history::History;
use crate::metrics::Metrics;
use crate::object::KubernetesVersion;

/// Read access to a replica, for probes and metrics.
#[derive(Clone)]
pub struct RuntimeHandle {
    pub(super) metrics: Arc<Metrics>,
    pub(crate) informers: Arc<Informers>,
    pub(crate) history: Arc<History>,
    pub(super) startup: Arc<StartupState>,
    pub(super) supervisor: Supervisor,
    /// The version that the controllers go by.
    pub(super) version: ClusterVersion,
    /// The oldest that this replica has found by itself.
    pub(super) found_version: ClusterVersion,
    unserved: BTreeSet<ControllerName>,
    unserved_in: Option<UnservedIn>,
    pub(crate) identity: Identity,
    /// What the replica competes for: KCM's Lease, or else its ring.
    election: String,
}

/// The parts of a replica that exist only once it has got that far in starting.
#[derive(Default)]
pub(super) struct StartupState {
    /// The connection with the replica's own credentials.
    pub api: OnceLock<ApiServer>,
    pub controllers: OnceLock<Vec<RunningController>>,
    /// The newest version of Kubernetes that the controllers know, if they depend on it.
    pub newest_known: OnceLock<KubernetesVersion>,
    /// A shadow replica has none.
    pub membership: OnceLock<Membership>,
    /// Set once the required caches are filled.
    pub filled: OnceLock<()>,
    /// What the ring was last told of the caches.
    pub report: Mutex<HostReport>,
}

/// A controller whose actor runs.
#[derive(Clone)]
pub(crate) struct RunningController {
    pub context: Arc<ControllerContext>,
    pub actor: Addr<ControllerActor>,
}

impl RuntimeHandle {
    pub(super) fn new(options: &Options) -> Self {
        let election = if options.leader_elect { "kube-controller-manager" } else { options.ring.name() };
        Self {
            metrics: Arc::new(Metrics::new()),
            version: ClusterVersion::default(),
            found_version: ClusterVersion::default(),
            unserved: options.unserved.clone(),
            unserved_in: options.unserved_in.clone(),
            informers: Arc::default(),
            history: Arc::default(),
            startup: Arc::default(),
            supervisor: Supervisor::default(),
            identity: options.identity.clone(),
            election: election.into(),
        }
    }

    /// Whether the replica could work, even if it holds nothing: its caches are filled and its member Lease is
    /// current.
    pub fn is_ready(&self) -> bool {
        self.readiness().is_ok()
    }

    /// Why the replica is not ready, unless it is.
    #[doc(hidden)]
    pub fn readiness(&self) -> Result<(), String> {
        if let Some(membership) =
            self.startup.membership.get().filter(|membership| !membership.status().renewing)
        {
            let state = if membership.status().joined {
                "cannot renew its member Lease"
            } else {
                "has not joined the ring"
            };
            let cause =
                membership.problems().renewal_error.map(|cause| format!(": {cause}")).unwrap_or_default();
            return Err(format!("it {state}{cause}"));
        }
        let report = self.startup.report.lock();
        let mut awaited = Vec::from_iter(report.waiting.values().map(|resource| resource.as_str()));
        awaited.sort_unstable();
        awaited.dedup();
        match self.startup.filled.get() {
            Some(()) if !report.cannot_work => self.liveness(),
            None if awaited.is_empty() => Err("its caches are not filled yet".into()),
            _ => Err(format!("it cannot list or watch {}", awaited.join(", "))),
        }
    }

    /// Why the replica should be restarted, if it should. An outage of the API server is no reason.
    #[doc(hidden)]
    pub fn liveness(&self) -> Result<(), String> {
        let hang = self.supervisor.hung_for();
        hang.map_or(Ok(()), |time| {
            Err(format!("the threads that run its controllers have not responded for {time:.0?}"))
        })
    }

    /// The metrics, in the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        self.metrics_with(&Registry::default())
    }

    /// The same, with the program's own.
    #[doc(hidden)]
    pub fn metrics_with(&self, own: &Registry) -> String {
        let (metrics, status) =
            (&self.metrics, self.startup.membership.get().map(Membership::status).unwrap_or_default());
        metrics.ready.set(self.is_ready().into());
        metrics.partitions.set(status.partitions as i64);
        metrics.members.set(status.members as i64);
        metrics.gate_open.set(status.gate_open.into());
        metrics.waiting_for_kcm.set(status.waiting_for_kcm.into());
        let acts = status.gate_open && status.partitions > 0;
        metrics.leading.get_or_create(&[("name", self.election.clone())]).set(acts.into());
        metrics.unserved.set(self.unserved().len() as i64);
        metrics.kubernetes.clear();
        if let Some(KubernetesSupport { version, newest_known, is_known, .. }) = self.kubernetes_support() {
            metrics.kubernetes.get_or_create(&[("version", version), ("newest_known", newest_known)]).set(1);
            metrics.kubernetes_unknown.set((!is_known).into());
        }
        metrics.cached.clear();
        metrics.cache_lag.clear();
        for informer in self.informers.all().into_iter().filter(|informer| !informer.is_idle()) {
            let resource = [("resource", informer.resource.to_string())];
            metrics.cached.get_or_create(&resource).set(informer.store.read().len() as i64);
            metrics.cache_lag.get_or_create(&resource).set(informer.lag().as_secs_f64());
        }
        self.update_problem_metrics();
        metrics.render(self.started().iter().map(|running| &running.context.setup.metrics).chain([own]))
    }

    fn update_problem_metrics(&self) {
        let (metrics, problems) =
            (&self.metrics, self.startup.membership.get().map(Membership::problems).unwrap_or_default());
        let report = self.startup.report.lock();
        metrics.controller_waiting.clear();
        for (controller, resource) in &report.waiting {
            let labels = [("controller", controller.to_string()), ("resource", resource.to_string())];
            metrics.controller_waiting.get_or_create(&labels).set(1);
        }
        for flag in report.flags.keys() {
            let labels = [("member", self.identity.to_string()), ("flag", flag.clone())];
            metrics.flag_differs.get_or_create(&labels).set(problems.disputed_flags.contains(flag).into());
        }
        for (reason, applies) in problems.standby {
            metrics.standby.get_or_create(&[("reason", reason.into())]).set(applies.into());
        }
    }

    /// The replica's place in its ring, once it has begun to join.
    #[doc(hidden)]
    pub fn membership(&self) -> Option<Membership> {
        self.startup.membership.get().cloned()
    }

    /// The cluster's version, once it is known.
    #[doc(hidden)]
    pub fn kubernetes(&self) -> Option<KubernetesVersion> {
        Some(self.version.get()).filter(|version| *version != KubernetesVersion::default())
    }

    pub(super) fn kubernetes_support(&self) -> Option<KubernetesSupport> {
        let (version, newest) =
            (self.kubernetes().and(Some(self.found_version.get()))?, *self.startup.newest_known.get()?);
        Some(KubernetesSupport {
            version: version.to_string(),
            newest_known: newest.to_string(),
            is_known: version <= newest,
        })
    }

    /// The controllers that KCM would run in this cluster, and that nobody runs.
    pub(super) fn unserved(&self) -> BTreeSet<ControllerName> {
        let further = self.unserved_in.iter().flat_map(|unserved_in| unserved_in(self.version.get()));
        further.chain(self.unserved.iter().cloned()).collect()
    }

    /// The controllers that run in the cluster's version.
    pub(crate) fn enabled(&self) -> impl Iterator<Item = &RunningController> + Clone {
        self.started().iter().filter(|running| running.context.setup.is_enabled())
    }

    pub(crate) fn api(&self) -> Option<&ApiServer> {
        self.startup.api.get()
    }

    pub(crate) fn started(&self) -> &[RunningController] {
        self.startup.controllers.get().map_or(&[], Vec::as_slice)
    }
}
