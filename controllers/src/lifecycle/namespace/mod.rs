//! Deletes everything in a terminating namespace, reports what blocks that, and then removes its finalizer.
//!
//! The counterpart of KCM's `namespace-controller`. Everything is read live, as an object that a cache
//! missed would stay in etcd and reappear in the next namespace of that name.
//!
//! Deliberate differences:
//! - Objects are deleted one by one, by UID. A `deletecollection` has no precondition, so one that landed
//!   late could empty a new namespace of the same name.
//! - Deletion starts at once. Only the removal of the finalizer waits for KCM's five seconds.
//! - While pods hold up the rest, the conditions say so. KCM reports no remaining content then.

mod plan;
#[cfg(test)]
mod tests;

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Deletion, Error, Failure, Kind, Namespace, Propagation, Reader,
    ReconcileRequest, Resource, Verb, Writer,
};

use self::plan::{DeletionFirstSeen, FINALIZER, NamespaceContents, Plan};
use super::CONCURRENCY;
use crate::parallel::write_all;
use crate::patch::FinalizerEdit;
use crate::views::namespace::NamespaceView;
use crate::views::pod::Pod;

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("namespace-controller", |setup| {
        setup.requires::<NamespaceView>(&[Verb::UPDATE_STATUS, Verb::UPDATE.on("finalize")]);
        NamespaceDeleter { namespaces: setup.reconciles() }
    })
}

struct NamespaceDeleter {
    namespaces: Cache<NamespaceView>,
}

impl Controller for NamespaceDeleter {
    type Facts = Option<NamespaceContents>;
    type Plan = Option<Plan>;

    async fn observe(
        &self,
        request: &ReconcileRequest,
        live: &Reader,
    ) -> Result<Option<NamespaceContents>, Error> {
        let Some(namespace) = self.namespaces.at(&request.key) else { return Ok(None) };
        if !namespace.meta.is_terminating() || !namespace.spec.finalizers.iter().any(|it| it == FINALIZER) {
            return Ok(None);
        }
        let (name, pods) = (Namespace::from(request.key.name.as_str()), Pod::resource());
        let discovery = live.discover(Duration::ZERO).await?;
        let mut contents = NamespaceContents::new(namespace, request.now, discovery.failed().to_vec());
        // Pods are deleted first, so that none keeps running without its NetworkPolicies.
        contents.add(live.list_metadata(&pods, &name).await.map_err(|error| error.to_string()));
        if contents.objects.is_empty() && contents.failures.is_empty() {
            let is_content = |it: &Resource| it.is_namespaced() && *it != pods && !is_alias(it);
            let rest = discovery
                .resources()
                .filter(|it| it.has_verbs(&[Verb::LIST, Verb::DELETE]) && is_content(&it.resource));
            let lists = stream::iter(rest)
                .map(async |it| (it.is_custom(), live.list_metadata(&it.resource, &name).await));
            let mut lists = lists.buffer_unordered(4);
            while let Some((is_custom, list)) = lists.next().await {
                match list {
                    // An aggregated API may announce a list that it does not have. A CRD's objects are in etcd,
                    // whether or not this API server has loaded the CRD.
                    Err(error) if error.is(Failure::NotServed) && !is_custom => {}
                    Err(error) if error.is(Failure::Unsupported) => {}
                    list => contents.add(list.map_err(|error| error.to_string())),
                }
            }
        }
        // Read the namespace last. If it still has the same UID, then everything that was listed belongs to it.
        let meta = &contents.namespace.meta;
        let current = live.get_metadata(&meta.resource, &meta.namespace, &meta.name).await?;
        Ok(current.is_some_and(|it| it.uid == meta.uid && it.is_terminating()).then_some(contents))
    }

    fn plan(
        &self,
        request: &ReconcileRequest,
        contents: Option<NamespaceContents>,
    ) -> Result<Option<Plan>, Error> {
        Ok(contents.map(|contents| plan::plan(contents, request.memory::<DeletionFirstSeen>(), request.now)))
    }

    async fn execute(&self, plan: Option<Plan>, writer: &Writer) -> Result<(), Error> {
        let Some(mut plan) = plan else { return Ok(()) };
        writer.remember(plan.seen.clone());
        let how = Deletion::default().propagate(Propagation::Background);
        let emptying = writer.because(format!("{} is being deleted", plan.namespace.meta.key()));
        let results =
            write_all(CONCURRENCY, plan.delete.iter().map(|object| emptying.delete(object, how))).await;
        let progressed = results.any_succeeded;
        writer.requeue_after(if progressed { Duration::ZERO } else { plan.requeue_after });
        if progressed {
            return Ok(());
        }
        let refusals = results.errors.into_iter().filter(|error| !error.is_routine());
        plan.report.failures.extend(refusals.take(1).map(|error| error.to_string()));

        let updated =
            writer.update_status(&plan.namespace, &plan.report.status(&plan.namespace, plan.now)).await?;
        if plan.finalize {
            let namespace = updated.as_ref().unwrap_or(&plan.namespace);
            let rest = FinalizerEdit::Remove(FINALIZER).edited(&namespace.spec.finalizers);
            let remove_finalizer = |json: &mut serde_json::Value| {
                json["spec"]["finalizers"] = json!(rest);
                Ok(())
            };
            writer
                .destroying_because("nothing is left in it")
                .update_subresource(namespace, "finalize", remove_finalizer)
                .await?;
        }
        Ok(())
    }
}

/// `events.k8s.io` shows the core group's Events a second time.
fn is_alias(resource: &Resource) -> bool {
    *resource.group() == "events.k8s.io"
}
