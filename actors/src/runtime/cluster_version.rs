//! Follows the cluster's version, for controllers whose behaviour depends on it.
//!
//! The cluster's version is that of its oldest API server, because any request may reach that one. So an older answer
//! counts at once, and a newer one only after the other servers have been asked too. Each replica
//! publishes what it has found, and goes by the oldest version that any of them has.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::components::ReplicaComponents;
use super::controller_actor::Resync;
use super::{ControllerContext, Options, RuntimeError, RuntimeHandle, preflight};
use crate::api::{ApiServer, RequestError};
use crate::object::KubernetesVersion;

const INTERVAL: Duration = Duration::from_secs(5);
/// Once in this many rounds the other servers are asked in any case, as one may have been rolled back.
const ROUNDS_PER_SURVEY: u32 = 12;
/// A balancer that chooses among three servers at random misses one of them this often once in 17,000 times.
const SAMPLES_BEFORE_UPGRADE: usize = 24;
const ROUTINE_SAMPLES: usize = 2;

/// The cluster's version as a replica last saw it. It is known before any controller runs.
#[derive(Clone, Default)]
pub struct ClusterVersion(watch::Sender<KubernetesVersion>);

impl ClusterVersion {
    pub(super) fn fixed(version: KubernetesVersion) -> Self {
        Self(watch::Sender::new(version))
    }

    /// The version now.
    pub fn get(&self) -> KubernetesVersion {
        *self.0.borrow()
    }
}

pub(super) struct VersionMonitor {
    api: ApiServer,
    kube: kube::Config,
    /// The controllers act alike in all versions up to its start.
    known: RangeInclusive<KubernetesVersion>,
    contexts: Vec<Arc<ControllerContext>>,
    handle: RuntimeHandle,
}

impl VersionMonitor {
    /// Learns the version, and returns the monitor that follows it from then on. `None` if no controller depends on it.
    pub async fn start(
        components: &ReplicaComponents,
        options: &Options,
        handle: &RuntimeHandle,
    ) -> Result<Option<Self>, RuntimeError> {
        let contexts = components.contexts.clone();
        let Some(known) = contexts.iter().find_map(|context| context.setup.known_versions.clone()) else {
            contexts.iter().flat_map(|context| context.setup.reads.declared()).for_each(|it| it.activate());
            return Ok(None);
        };
        handle.startup.newest_known.get_or_init(|| *known.end());
        let (api, kube, handle) = (components.api.clone(), options.kube.clone(), handle.clone());
        let monitor = Self { api, kube, known, contexts, handle };
        let version = loop {
            match monitor.observe(false).await {
                Ok(version) => break version,
                Err(_) => preflight::wait_for_api_server(&monitor.api).await?,
            }
        };
        let oldest = *monitor.known.start();
        if version.is_none() {
            warn!("the API server's /version names no release; taking it to be {oldest}");
        }
        monitor.handle.found_version.0.send_replace(version.unwrap_or(oldest));
        monitor.adopt(version.unwrap_or(oldest));
        Ok(Some(monitor))
    }

    pub async fn run(self) {
        for round in (1..=ROUNDS_PER_SURVEY).cycle() {
            sleep(INTERVAL).await;
            match self.observe(round == ROUNDS_PER_SURVEY).await {
                Ok(found) => {
                    found.into_iter().for_each(|it| _ = self.handle.found_version.0.send_replace(it))
                }
                Err(error) => debug!(%error, "cannot ask the API server for its version"),
            }
            let of_peers = self.handle.membership().map(|it| it.problems().peer_versions).unwrap_or_default();
            self.adopt(
                of_peers
                    .iter()
                    .filter_map(|it| it.parse().ok())
                    .fold(self.handle.found_version.get(), Ord::min),
            );
        }
    }

    async fn observe(&self, is_survey_due: bool) -> Result<Option<KubernetesVersion>, RequestError> {
        let Some(answer) = self.api.version().await? else { return Ok(None) };
        let samples = match answer {
            _ if answer <= *self.known.start() => return Ok(Some(answer)),
            _ if answer > self.handle.found_version.get() => SAMPLES_BEFORE_UPGRADE,
            _ if is_survey_due => ROUTINE_SAMPLES,
            _ => return Ok(Some(answer)),
        };
        Ok(Some(self.api.oldest_version(&self.kube, samples).await.map_or(answer, |it| it.min(answer))))
    }

    fn adopt(&self, version: KubernetesVersion) {
        // The caches go first, so that no plan takes one that has yet to start for that of an unserved resource.
        let enabled = self.contexts.iter().filter(|context| context.setup.is_enabled_in(version));
        enabled.flat_map(|context| context.setup.reads.declared()).for_each(|it| it.activate());
        let before = self.handle.version.0.send_replace(version);
        let known = |version: KubernetesVersion| version.clamp(*self.known.start(), *self.known.end());
        if known(before) != known(version) {
            self.handle.started().iter().for_each(|running| running.actor.do_send(Resync));
        }
        if before.patch(0) == version.patch(0) {
            return;
        }
        let newest = self.known.end();
        if version > *newest {
            warn!(
                "Kubernetes {version} is newer than {newest}, the newest that this shoal knows; what came with it is \
                 left undone, so upgrade shoal or hand back to kube-controller-manager"
            );
        } else {
            info!(kubernetes = %version, "following the oldest API server's version");
        }
    }
}
