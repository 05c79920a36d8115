//! Shadow mode: a replica that joins no ring, and dry-runs every key, continuously or once.
//!
//! Its partitions have no grant, so the write gate refuses any write that should get past the dry run.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use shoal_shard::{Identity, KubernetesSupport, Partition};
use tracing::warn;

use super::components::ReplicaComponents;
use super::controller_actor::AcquirePartitions;
use super::{
    ControllerContext, DryRunKey, DryRunResult, RunningController, RuntimeError, RuntimeHandle, preflight,
};
use crate::api::{Failure, Verb};
use crate::cache::MetadataCache;
use crate::client::{HeldPartition, PlannedWrite};
use crate::failpoints::is_in_shadow_share;
use crate::object::Key;

/// What a takeover would do to the cluster as it is.
#[derive(Debug, Default)]
pub struct DryRunReport {
    /// Each verb that RBAC denies, with its resource.
    pub missing_permissions: Vec<String>,
    /// The controllers that were not run.
    pub skipped: Vec<SkippedController>,
    /// The controllers that KCM would run, and that nobody would.
    pub unserved: Vec<String>,
    /// The cluster's version, if the controllers depend on it.
    pub kubernetes: Option<KubernetesSupport>,
    /// How many keys were dry-run.
    pub keys: usize,
    /// Those that would write, or that failed.
    pub findings: Vec<KeyDryRun>,
}

/// A controller that a shadow replica leaves off.
#[derive(Debug)]
pub struct SkippedController {
    /// Its name.
    pub controller: &'static str,
    /// Why.
    pub reason: String,
    /// Whether it may delete pods, or write the objects that control them.
    pub governs_pods: bool,
}

/// What one reconcile would do.
#[derive(Debug)]
pub struct KeyDryRun {
    /// The controller.
    pub controller: &'static str,
    /// The key.
    pub key: Key,
    /// The pods that its object owns, directly or not.
    pub pods: usize,
    /// Its writes, each with the pods that the written object owns.
    pub writes: Vec<(PlannedWrite, usize)>,
    /// Why it failed.
    pub error: Option<String>,
}

/// Splits the controllers into those that can be dry-run and those that are skipped.
pub(super) async fn select_controllers(
    components: &ReplicaComponents,
) -> Result<(Vec<Arc<ControllerContext>>, Vec<SkippedController>), RuntimeError> {
    preflight::wait_for_api_server(&components.api).await?;
    let (mut selected, mut skipped) = (Vec::new(), Vec::new());
    for context in &components.contexts {
        match reason_to_skip(context).await {
            None => selected.push(context.clone()),
            Some(reason) => skipped.push(SkippedController {
                controller: context.name,
                reason,
                governs_pods: governs_pods(context),
            }),
        }
    }
    Ok((selected, skipped))
}

async fn reason_to_skip(context: &ControllerContext) -> Option<String> {
    if !context.supports_dry_run {
        return Some("it may act outside the cluster".into());
    }
    // The check of permissions reports any other failure.
    let error = context.client.token().filter(|_| context.setup.is_enabled())?.header().await.err()?;
    error.is(Failure::NotFound).then(|| format!("{}, and only a real replica creates it", error.message()))
}

fn governs_pods(context: &ControllerContext) -> bool {
    context.setup.permissions.iter().any(|permission| {
        match (permission.resource.plural().as_str(), permission.verb.subresource()) {
            (_, "scale") | ("replicasets" | "controllerrevisions", "") => true,
            ("pods" | "jobs", "") => permission.verb == Verb::DELETE,
            _ => false,
        }
    }) || context.setup.reads.has_all_kinds()
}

fn started<'a>(
    handle: &'a RuntimeHandle,
    selected: &'a [Arc<ControllerContext>],
) -> impl Iterator<Item = &'a RunningController> {
    handle.started().iter().filter(|it| selected.iter().any(|context| Arc::ptr_eq(context, &it.context)))
}

/// Gives the controllers every partition, or a benchmark's share of them. There are no grants, so no write is sent.
pub(super) fn acquire_all(identity: &Identity, handle: &RuntimeHandle, selected: &[Arc<ControllerContext>]) {
    let partitions = Partition::all().filter(|it| is_in_shadow_share(it.index()));
    let held_partitions: Vec<_> =
        partitions.map(|it| Arc::new(HeldPartition::for_dry_run(identity, it))).collect();
    let Some(first) = held_partitions.first() else { return };
    for RunningController { actor, .. } in started(handle, selected) {
        actor.do_send(AcquirePartitions {
            held_partitions: held_partitions.clone(),
            barrier: first.barrier.clone(),
        });
    }
}

/// Dry-runs each key once. The required caches must be filled.
pub(super) async fn dry_run_report(
    handle: &RuntimeHandle,
    selected: &[Arc<ControllerContext>],
) -> DryRunReport {
    let (mut report, metadata) = (DryRunReport::default(), MetadataCache(handle.informers.clone()));
    if let Some(context) = selected.first().filter(|_| handle.informers.wants_all_kinds()) {
        while let Err(error) = context.client.discovery.since(Instant::now()).await {
            warn!(%error, "cannot ask the API server for its kinds; retrying");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        join_all(handle.informers.all().iter().map(|informer| {
            informer.wait_until(|sync_state| sync_state.has_synced() || sync_state.unlistable)
        }))
        .await;
    }
    for RunningController { context, actor } in started(handle, selected) {
        if context.setup.reads.unserved().is_some() {
            continue;
        }
        let mut keys = Vec::from_iter(context.replay(|_| true));
        keys.sort();
        report.keys += keys.len();
        let dry_run = async |key: Key| (actor.send(DryRunKey(key.clone())).await, key);
        let mut results = stream::iter(keys)
            .map(dry_run)
            .buffered(context.setup.workers.unwrap_or(super::queue::DEFAULT_WORKERS));
        while let Some((result, key)) = results.next().await {
            let DryRunResult { writes, error, .. } = result.unwrap_or_else(|error| DryRunResult {
                error: Some(error.to_string()),
                ..Default::default()
            });
            if !writes.is_empty() || error.is_some() {
                let with_pods = |write: PlannedWrite| {
                    let pods = pods_under(&metadata, &write.object);
                    (write, pods)
                };
                let (pods, writes) =
                    (pods_under(&metadata, &key), writes.into_iter().map(with_pods).collect());
                report.findings.push(KeyDryRun { controller: context.name, key, pods, writes, error });
            }
        }
    }
    report
}

fn pods_under(metadata: &MetadataCache, key: &Key) -> usize {
    let (mut unvisited, mut seen, mut pods) = (Vec::from_iter(metadata.at(key)), HashSet::new(), 0);
    while let Some(owner) = unvisited.pop() {
        for dependent in metadata.dependents(&owner).into_iter().filter(|it| seen.insert(it.uid.clone())) {
            pods += usize::from(dependent.resource.group().is_empty() && dependent.resource.kind() == "Pod");
            unvisited.push(dependent);
        }
    }
    pods
}
