//! Runs the controllers' own reconciles, one at a time, against a stand-in for the API server and under a virtual clock.
//!
//! Nothing is watched: the caller puts objects into the caches. The reconciles hold no partition, so the write gate
//! would refuse any write that got past the stand-in.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use shoal_connection::Connection;
use tokio::sync::mpsc;

use super::components::SharedParts;
use super::{
    ClusterVersion, ControllerContext, ControllerDefinition, OperatorCaches, RuntimeError, Supervisor,
};
use crate::api::{ApiServer, FlowControl};
use crate::cache::{ChangeBatch, Discovery, DiscoveryWatcher, Informer, Informers, UntypedChange};
use crate::client::{
    Exchange, GatedClient, HeldPartition, KeyMemory, SimulatedRequest, SimulatedResponse, Simulator, Writer,
    user_agent,
};
use crate::metrics::Metrics;
use crate::object::{Key, KubernetesVersion, Meta, Resource};
use crate::trace::{SpanHandle, Tracer};

/// A timer that is further off is not waited for.
const HORIZON: SignedDuration = SignedDuration::from_hours(1);
/// How often a key's timer or retry may run while nothing else happens. Some keys always ask for another.
const MAX_IDLE_RUNS: u32 = 4;

/// One key of one controller.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task {
    /// The controller's name.
    pub controller: &'static str,
    /// Whether that is an operator's controller, and not a built-in one.
    pub is_operators: bool,
    /// The key.
    pub key: Key,
}

#[derive(Default)]
struct TaskState {
    memory: Option<KeyMemory>,
    timer: Option<Timestamp>,
    error: Option<String>,
    /// The [`Simulation::progress`] at its last run, and how often it has run at that.
    idle_runs: (u64, u32),
}

#[derive(Default)]
struct Tasks {
    queue: VecDeque<Task>,
    queued: BTreeSet<Task>,
    states: BTreeMap<Task, TaskState>,
}

/// Some controllers, their caches and their queue.
pub struct Simulation {
    pub(crate) informers: Arc<Informers>,
    operator: OperatorCaches,
    contexts: Vec<Arc<ControllerContext>>,
    discovery: Arc<Discovery>,
    version: KubernetesVersion,
    simulator: Arc<Simulator>,
    requests: tokio::sync::Mutex<mpsc::UnboundedReceiver<Exchange>>,
    /// Each with whether it is of an operator's cache.
    changes: Arc<Mutex<Vec<(ChangeBatch, bool)>>>,
    tasks: RefCell<Tasks>,
    /// Counts the objects that have come or gone, and whatever else the caller calls progress.
    progress: Cell<u64>,
}

impl Simulation {
    /// Asks the cluster for its version and its kinds, and for nothing else. The caches are empty.
    pub async fn new(
        config: kube::Config,
        built_in: Vec<ControllerDefinition>,
        operators: Vec<ControllerDefinition>,
    ) -> Result<Self, RuntimeError> {
        let failed = |error: &dyn std::fmt::Display| RuntimeError::Client(error.to_string());
        let (identity, metrics) = ("plan".parse().map_err(|error| failed(&error))?, Arc::new(Metrics::new()));
        let api = ApiServer::new(config, Connection::new, user_agent(&identity, ""), metrics.clone())
            .map_err(|it| failed(&it))?;
        let informers = Arc::<Informers>::default();
        let (watcher, version) =
            tokio::try_join!(DiscoveryWatcher::frozen(api.clone(), informers.clone()), api.version())
                .map_err(|error| failed(&error))?;
        let discovery = watcher.since(Instant::now()).await.map_err(|error| failed(&error))?;
        let (sender, requests) = mpsc::unbounded_channel();
        let simulator =
            Arc::new(Simulator { requests: sender, skipped: Mutex::default(), gaps: Mutex::default() });
        let client = || GatedClient {
            api: api.clone(),
            token: None,
            flow: FlowControl::new(None),
            backlog: Arc::default(),
            field_manager: String::new(),
        };
        let mut parts = SharedParts {
            tracer: Arc::new(Tracer::new(&identity, None, informers.clone())),
            identity,
            ring: Default::default(),
            informers: informers.clone(),
            version: ClusterVersion::fixed(version.unwrap_or_default()),
            as_replica: Arc::new(client()),
            discovery: Arc::new(watcher),
            history: Arc::default(),
            metrics,
            supervisor: Supervisor::default(),
            simulator: Some(simulator.clone()),
        };
        // One that may act outside the cluster must not run.
        let left_out = operators.iter().filter(|it| !it.supports_dry_run).map(|it| it.name());
        simulator
            .gaps
            .lock()
            .extend(left_out.map(|name| format!("cannot run the controller {name}, which has no dry run")));
        let (operator, mut contexts) = (OperatorCaches::default(), Vec::new());
        let changes = Arc::<Mutex<Vec<_>>>::default();
        for (definitions, caches, is_operators) in
            [(built_in, &informers, false), (operators, &operator.0, true)]
        {
            parts.informers = caches.clone();
            for definition in definitions.into_iter().filter(|it| it.supports_dry_run) {
                contexts.push(parts.controller(definition, client())?.0);
            }
            let seen = changes.clone();
            caches.add_handler(move |batch| seen.lock().push((batch.clone(), is_operators)));
        }
        for informer in operator.0.all() {
            informer.mark_seeded();
            informer.loads.get_or_init(Default::default);
        }
        let (requests, (tasks, progress)) = (requests.into(), Default::default());
        let version = parts.version.get();
        let simulation = Self {
            informers,
            operator,
            contexts,
            discovery,
            version,
            simulator,
            requests,
            changes,
            tasks,
            progress,
        };
        simulation.informers.all().iter().for_each(|informer| informer.mark_seeded());
        simulation.discovery.resources().for_each(|served| drop(simulation.informer(&served.resource)));
        Ok(simulation)
    }

    /// What the API server serves.
    pub fn discovery(&self) -> &Discovery {
        &self.discovery
    }

    /// The caches of the operator's controllers.
    pub fn operator(&self) -> &OperatorCaches {
        &self.operator
    }

    /// The work of the operator's controllers that has been left out so far.
    pub fn gaps(&self) -> Vec<String> {
        self.simulator.gaps.lock().clone()
    }

    /// The cluster's version.
    pub fn version(&self) -> KubernetesVersion {
        self.version
    }

    /// The virtual time.
    pub fn now(&self) -> Timestamp {
        self.simulator.now()
    }

    /// Whether a built-in controller reads more of a resource than the metadata.
    pub fn has_view(&self, resource: &Resource) -> bool {
        self.informers.get(resource).is_some_and(|informer| informer.has_view())
    }

    /// Says that the cache of `resource` lacks objects that may exist.
    pub fn mark_unreadable(&self, resource: &Resource) {
        self.informer(resource).mark_unlistable();
    }

    /// Caches an object. If that is a `change`, and not the way that it was all along, the keys that it maps to are queued.
    pub fn put(&self, resource: &Resource, json: &str, change: bool) -> Result<(), String> {
        let mut result = self.informer(resource).seed_json(json).map(drop);
        if let Some(informer) = self.operator.0.get(resource) {
            result = result.and(informer.seed_within_scope(json).map(drop));
        }
        self.map_changes(change);
        result.map_err(|error| error.to_string())
    }

    /// Takes an object out of its cache, and queues the keys that this maps to.
    pub fn remove(&self, object: &Meta) {
        self.informer(&object.resource).unseed(object);
        self.operator.0.get(&object.resource).inspect(|informer| informer.unseed(object));
        self.map_changes(true);
    }

    /// Notes something after which keys that failed, or whose timers did nothing, deserve another try.
    pub fn note_progress(&self) {
        self.progress.update(|progress| progress + 1);
    }

    /// Queues the keys that an object would map to if it were new.
    pub fn queue(&self, object: &Meta) {
        let operators = self.operator.0.get(&object.resource).map(|informer| (informer, true));
        for (informer, is_operators) in
            [(self.informer(&object.resource), false)].into_iter().chain(operators)
        {
            let new = informer.store.read().get(&object.namespace, &object.name).cloned();
            self.changes.lock().push((vec![UntypedChange { old: None, new }].into(), is_operators));
        }
        self.map_changes(true);
    }

    /// The next task that a change has queued.
    pub fn next_queued(&self) -> Option<Task> {
        let mut tasks = self.tasks.borrow_mut();
        tasks.queue.pop_front().inspect(|task| _ = tasks.queued.remove(task))
    }

    /// The next task that has failed or has a timer. The clock moves on to that.
    pub fn next_due(&self) -> Option<Task> {
        let (tasks, now) = (self.tasks.borrow(), self.now());
        let is_hopeful =
            |state: &TaskState| state.idle_runs.0 != self.progress.get() || state.idle_runs.1 < MAX_IDLE_RUNS;
        let hopeful = tasks.states.iter().filter(|(_, state)| is_hopeful(state));
        let due = hopeful
            .filter_map(|(task, state)| Some((state.error.as_ref().map(|_| now).or(state.timer)?, task)));
        let (time, task) = due.min().filter(|(time, _)| now.duration_until(*time) <= HORIZON)?;
        let wait = now.duration_until(time).max(SignedDuration::ZERO);
        *self.simulator.skipped.lock() += wait;
        self.informers.all().iter().for_each(|informer| informer.advance_observed_time(wait.unsigned_abs()));
        Some(task.clone())
    }

    /// The tasks whose last reconcile failed, each with its error.
    pub fn failures(&self) -> Vec<(Task, String)> {
        let tasks = self.tasks.borrow();
        tasks.states.iter().filter_map(|(task, state)| Some((task.clone(), state.error.clone()?))).collect()
    }

    /// Runs one reconcile, whose requests `server` answers.
    pub async fn reconcile(
        &self,
        task: Task,
        mut server: impl AsyncFnMut(SimulatedRequest) -> SimulatedResponse,
    ) {
        let Some(context) = self.controllers(task.is_operators).find(|it| it.name == task.controller) else {
            return;
        };
        let before = self.tasks.borrow_mut().states.remove(&task).unwrap_or_default();
        let held = Arc::new(HeldPartition::for_dry_run(&context.identity, task.key.partition()));
        let writer = Writer::new(context.client.clone(), task.key.clone(), held, SpanHandle::none(), false);
        let result = {
            let mut reconcile =
                pin!(context.reconcile(context.request(task.key.clone(), before.memory.clone()), &writer));
            let mut requests = self.requests.lock().await;
            loop {
                tokio::select! {
                    biased;
                    Some((request, reply)) = requests.recv() => drop(reply.send(server(request).await)),
                    result = &mut reconcile => break result,
                }
            }
        };
        let (effects, progress) = (writer.finish(), self.progress.get());
        let state = TaskState {
            memory: effects.memory.or(before.memory.filter(|_| result.is_err())),
            timer: effects
                .requeue
                .and_then(|at| self.now().checked_add(at.saturating_duration_since(Instant::now())).ok()),
            error: result.err().map(|error| error.to_string()),
            idle_runs: (progress, if before.idle_runs.0 == progress { before.idle_runs.1 + 1 } else { 0 }),
        };
        if state.memory.is_some() || state.timer.is_some() || state.error.is_some() {
            self.tasks.borrow_mut().states.insert(task, state);
        }
    }

    fn controllers(&self, operators: bool) -> impl Iterator<Item = &Arc<ControllerContext>> {
        self.contexts
            .iter()
            .filter(move |it| Arc::ptr_eq(&it.setup.reads.informers, &self.operator.0) == operators)
    }

    fn informer(&self, resource: &Resource) -> Arc<Informer> {
        self.informers.get(resource).unwrap_or_else(|| {
            let informer = self.informers.add_discovered(resource.clone());
            informer.mark_seeded();
            informer
        })
    }

    /// Mappings see every object, as some keep state.
    fn map_changes(&self, queues: bool) {
        let (mut tasks, mut keys) = (self.tasks.borrow_mut(), Vec::new());
        let batches = std::mem::take(&mut *self.changes.lock());
        for (change, is_operators) in
            batches.iter().flat_map(|(batch, whose)| batch.iter().map(|it| (it, *whose)))
        {
            let Some(object) = change.new.as_ref().or(change.old.as_ref()) else { continue };
            for context in self.controllers(is_operators).filter(|it| it.setup.is_enabled()) {
                let sees =
                    |informer: &Arc<Informer>| informer.resource.name() == object.meta().resource.name();
                for mapping in
                    context.setup.mappings.iter().filter(|it| it.informer.as_ref().is_none_or(sees))
                {
                    context.map(mapping, change, &mut keys);
                }
                for task in keys.drain(..).filter(|_| queues).map(|key| Task {
                    controller: context.name,
                    is_operators,
                    key,
                }) {
                    if tasks.queued.insert(task.clone()) {
                        tasks.queue.push_back(task);
                    }
                }
            }
        }
    }
}
