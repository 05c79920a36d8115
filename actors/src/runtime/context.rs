//! What the reconciles of one controller share, and the calls into that controller's own code.
//!
//! A panic in a reconcile or a mapping is caught here, so no object in the cluster can stop the controller.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use shoal_shard::Identity;
use tracing::{Span, debug, warn};

use super::setup::KeyMapping;
use super::{Controller, Error, ReconcileRequest, Setup, Supervisor, plan_runner};
use crate::cache::{Backlog, CachedObject, Informers, UntypedChange};
use crate::client::{ClientContext, KeyMemory, Writer};
use crate::metrics::ControllerMetrics;
use crate::object::Key;
use crate::trace::Tracer;

const PANICKED: &str = "the controller panicked";

/// One running controller.
pub(crate) struct ControllerContext {
    pub name: &'static str,
    pub supports_dry_run: bool,
    pub identity: Identity,
    pub tracer: Arc<Tracer>,
    pub controller: Arc<dyn DynController>,
    pub setup: Setup,
    pub client: Arc<ClientContext>,
    pub backlog: Arc<Backlog>,
    pub metrics: ControllerMetrics,
    pub supervisor: Supervisor,
}

impl ControllerContext {
    /// The informers of the whole process.
    pub fn informers(&self) -> &Informers {
        &self.setup.reads.informers
    }

    /// The cached object that has this key, of whatever kind.
    pub fn cached(&self, key: &Key) -> Option<CachedObject> {
        self.informers().by_kind(&key.group, &key.kind)?.store.read().get(&key.namespace, &key.name).cloned()
    }

    /// The inputs of a reconcile that starts now.
    pub fn request(&self, key: Key, memory: Option<KeyMemory>) -> ReconcileRequest {
        let shared = self.setup.soft_state.memories.borrow().get(&key, Instant::now());
        ReconcileRequest { key, now: self.client.now(), kubernetes: self.setup.version.get(), memory, shared }
    }

    /// One reconcile, in which a panic is a failure.
    pub async fn reconcile(&self, request: ReconcileRequest, writer: &Writer) -> Result<(), Error> {
        if !self.setup.is_enabled_in(request.kubernetes) {
            return Ok(());
        }
        if let Some(resource) = self.setup.reads.unserved().filter(|_| !self.setup.checks_lookups) {
            return Err(Error::unserved(resource));
        }
        let reconcile = AssertUnwindSafe(self.controller.clone().reconcile(request, writer));
        reconcile.catch_unwind().await.unwrap_or_else(|_| Err(Error::new(PANICKED)))
    }

    /// Adds the keys that `change` triggers. A mapping that panics loses that one change.
    pub fn map(&self, mapping: &KeyMapping, change: &UntypedChange, keys: &mut Vec<Key>) {
        if catch_unwind(AssertUnwindSafe(|| (mapping.map)(change, keys))).is_err() {
            let object = change.new.as_ref().or(change.old.as_ref()).map(|it| it.meta().key().to_string());
            warn!(controller = self.name, ?object, "the controller panicked while mapping a change to keys");
        }
        keys.dedup();
    }

    /// Finds keys by replaying each cached object through the controller's own mappings. That also finds
    /// those that are known only from their children.
    pub fn replay(&self, wanted: impl Fn(&Key) -> bool) -> HashSet<Key> {
        let (mut found, mut keys) = (HashSet::new(), Vec::new());
        for mapping in self.setup.mappings.iter().filter(|_| self.setup.is_enabled()) {
            let informers =
                mapping.informer.clone().map_or_else(|| self.informers().all(), |informer| vec![informer]);
            for object in
                informers.iter().flat_map(|informer| Vec::from_iter(informer.store.read().all().cloned()))
            {
                self.map(mapping, &UntypedChange { old: None, new: Some(object) }, &mut keys);
                found.extend(keys.drain(..).filter(&wanted));
            }
        }
        found
    }

    /// Whether the controller reconciles `key`. Only a key that has no object costs a replay.
    pub fn has_key(&self, key: &Key) -> bool {
        let Some(object) = self.cached(key) else { return !self.replay(|it| it == key).is_empty() };
        let resource = object.meta().resource.clone();
        let (change, mut keys) = (UntypedChange { old: None, new: Some(object) }, Vec::new());
        let sees = |mapping: &&KeyMapping| {
            mapping.informer.as_ref().is_none_or(|informer| informer.resource == resource)
        };
        self.setup.mappings.iter().filter(sees).for_each(|mapping| self.map(mapping, &change, &mut keys));
        keys.contains(key) && self.setup.is_enabled()
    }
}

/// A [`Controller`] with its types erased.
pub(crate) trait DynController: Send + Sync {
    fn reconcile(
        self: Arc<Self>,
        request: ReconcileRequest,
        writer: &Writer,
    ) -> LocalBoxFuture<'_, Result<(), Error>>;
}

impl<C: Controller> DynController for C {
    fn reconcile(
        self: Arc<Self>,
        mut request: ReconcileRequest,
        writer: &Writer,
    ) -> LocalBoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            let facts = self.observe(&request, writer.live()).await?;
            request.now = writer.now();
            let (controller, span) = (self.clone(), Span::current());
            let plan =
                move || plan_runner::with_cooldown(|| span.in_scope(|| controller.plan(&request, facts)));
            let (plan, cooldown) = plan_runner::run(plan).await.ok_or_else(|| Error::new(PANICKED))?;
            writer.set_cooldown(cooldown);
            let plan = plan?;
            debug!(?plan, "planned");
            self.execute(plan, writer).await
        })
    }
}
