//! Tests a reconciler without a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde_json::{Value, json};

use super::cache_reader::{CachedJson, undeclared};
use super::controller::{PlannedReconcile, ReconcilerController};
use super::plan::{ObjectEdit, PlanWrite};
use super::{FencingToken, Reconciler, Typed};
use crate::cache::{CachedObject, UntypedChange};
use crate::client::Event;
use crate::object::{Key, Resource, apply_edit};
use crate::runtime::{Error, Setup};

/// A reconciler and a cache that the test fills, with no cluster.
///
/// A reconcile leaves its writes in that cache, so the next one sees them, and a test can go on as the cluster
/// would: [`edit`](Self::edit) a child's status, and plan again. Nothing is defaulted or validated. Its
/// methods panic on misuse, as assertions do.
pub struct ReconcilerTest<R: Reconciler> {
    controller: ReconcilerController<R>,
    setup: Setup,
    key: Key,
    now: Timestamp,
    objects: BTreeMap<Key, Value>,
}

/// What one reconcile of a [`ReconcilerTest`] did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// Each write, in order: `create Service default/web`, `update …`, `update the status of …`, `delete …`,
    /// and `release …` when the finalizer is lifted.
    pub writes: Vec<String>,
    /// The Events that the reconciler recorded.
    pub events: Vec<Event>,
    /// When it asked to run again.
    pub requeue_after: Option<Duration>,
    /// Why it failed.
    pub error: Option<Error>,
}

impl<R: Reconciler> ReconcilerTest<R> {
    /// A test of `reconciler` on `object`, which already has its finalizer.
    #[track_caller]
    pub fn new(reconciler: R, mut object: R::Object) -> Self {
        let mut setup = Setup::new(Arc::default());
        let controller = ReconcilerController::new("trial", reconciler, &mut setup);
        let finalizers = &mut kube::Resource::meta_mut(&mut object).finalizers;
        controller.declared.finalizer.inspect(|it| finalizers.get_or_insert_default().push((*it).into()));
        let (key, now) = (Key::synthetic("", ""), Timestamp::UNIX_EPOCH);
        let mut trial = Self { controller, setup, key, now, objects: BTreeMap::new() };
        trial.key = trial.put(&object).key;
        trial
    }

    /// Adds or replaces an object, by default in the namespace `default`. Returns whether that triggers the
    /// object under test.
    #[track_caller]
    pub fn given<T: Typed>(&mut self, object: &T) -> bool {
        self.put(object).triggers
    }

    /// Changes an object, as [`given`](Self::given) does.
    #[track_caller]
    pub fn edit<T: Typed>(&mut self, name: &str, edit: impl FnOnce(&mut T)) -> bool {
        let mut object = self.get::<T>(name).unwrap_or_else(|| panic!("no {} {name}", T::kind(&())));
        edit(&mut object);
        self.given(&object)
    }

    /// Sets the time of later reconciles, which is 1970 at first.
    pub fn set_now(&mut self, now: Timestamp) {
        self.now = now;
    }

    /// The object of that name: in the namespace of the one under test, or if that has none, in any.
    #[track_caller]
    pub fn get<T: Typed>(&self, name: &str) -> Option<T> {
        let wanted = Key::new(&Resource::of::<T>(), &self.key.namespace, &name.into());
        let anywhere = |key: &Key| wanted == Key { namespace: Default::default(), ..key.clone() };
        let (_, json) = self.objects.iter().find(|(key, _)| **key == wanted || anywhere(key))?;
        Some(serde_json::from_value(json.clone()).expect("the object fits its type"))
    }

    /// The object under test, with the status that reconciles have given it.
    #[track_caller]
    pub fn object(&self) -> R::Object {
        self.get(&self.key.name).expect("the object under test exists")
    }

    /// One of its conditions.
    pub fn condition(&self, kind: &str) -> Option<Condition> {
        let conditions = self.objects.get(&self.key)?["status"]["conditions"].as_array()?;
        serde_json::from_value(conditions.iter().find(|it| it["type"] == kind)?.clone()).ok()
    }

    /// Runs a reconcile without `act`.
    pub fn plan(&mut self) -> Outcome {
        let planned = self.controller.begin(&self.key, self.now);
        self.finish(planned.map(|planned| planned.filter(|it| !it.plan.cached.meta.is_terminating())))
    }

    /// Runs a whole reconcile, in which `act` gets `epoch` as its fencing token.
    pub async fn reconcile(&mut self, epoch: u64) -> Outcome {
        let planned = match self.controller.begin(&self.key, self.now) {
            Ok(Some(PlannedReconcile { plan, result: Ok(()) })) => {
                let planned_writes = plan.writes.len();
                let mut planned =
                    self.controller.act_or_cleanup(plan, FencingToken { epoch, held: None }).await;
                if planned.result.is_err() {
                    // In a cluster these were sent before the failure.
                    let sent: Vec<_> =
                        planned.plan.writes.drain(..planned_writes).map(|it| self.write(it)).collect();
                    let outcome = self.finish(Ok(Some(planned)));
                    return Outcome { writes: [sent, outcome.writes].concat(), ..outcome };
                }
                Ok(Some(planned))
            }
            other => other,
        };
        self.finish(planned)
    }

    /// Asks for the object's deletion, and runs a reconcile of `cleanup`.
    #[track_caller]
    pub fn delete(&mut self, epoch: u64) -> impl Future<Output = Outcome> {
        let (name, now) = (self.key.name.clone(), Time(self.now));
        self.edit(&name, |object: &mut R::Object| {
            kube::Resource::meta_mut(object).deletion_timestamp = Some(now)
        });
        self.reconcile(epoch)
    }

    fn finish(&mut self, planned: Result<Option<PlannedReconcile<R::Object>>, Error>) -> Outcome {
        let PlannedReconcile { mut plan, mut result } = match planned {
            Ok(Some(planned)) => planned,
            other => return Outcome { error: other.err(), ..Outcome::default() },
        };
        if result.is_ok() {
            plan.plan_pruning();
        } else {
            plan.writes.clear();
        }
        match plan.plan_status(result.as_ref().err()) {
            Ok(edit) => plan.writes.extend(edit.map(PlanWrite::ObjectEdit)),
            Err(error) => result = Err(error),
        }
        let mut writes: Vec<_> = plan.writes.drain(..).map(|write| self.write(write)).collect();
        writes.extend(plan.is_cleaned_up(result.as_ref().err()).then(|| format!("release {}", self.key)));
        Outcome { writes, events: plan.events, requeue_after: plan.requeue, error: result.err() }
    }

    fn write(&mut self, write: PlanWrite) -> String {
        let line = write.to_string();
        match write {
            PlanWrite::Apply { resource, key, mut body, .. } => {
                body["metadata"]["namespace"] = json!((!key.namespace.is_empty()).then_some(&key.namespace));
                if let Some(status) = self.objects.get(&key).and_then(|old| old.get("status")) {
                    body["status"] = status.clone();
                }
                self.store(resource, body);
            }
            PlanWrite::ObjectEdit(ObjectEdit { read, stored, old, new, .. }) => {
                let mut json = self.objects.get(&read.key()).cloned().unwrap_or(stored);
                apply_edit(&mut json, &old, &new);
                self.store(read.resource, json);
            }
            PlanWrite::Delete(read) => {
                self.objects.remove(&read.key());
                self.setup.reads.informers.get(&read.resource).inspect(|informer| informer.unseed(&read));
            }
        }
        line
    }

    #[track_caller]
    fn put<T: Typed>(&mut self, object: &T) -> PutResult {
        assert!(self.controller.declared.view.cache::<T>().is_ok(), "{}", undeclared::<T>("reads", ""));
        let json = serde_json::to_value(object).expect("the object makes JSON");
        CachedJson::<T>::from_json(&json).expect("the object has a name");
        self.store(Resource::of::<T>(), json)
    }

    /// Does the little that an API server must: gives a namespace, a UID and a generation.
    fn store(&mut self, resource: Resource, mut json: Value) -> PutResult {
        let text = |field: &str| json["metadata"][field].as_str();
        let key = Key::new(
            &resource,
            &text("namespace").unwrap_or("default").into(),
            &text("name").unwrap_or("").into(),
        );
        let generation = match self.objects.get(&key) {
            Some(old) => {
                old["metadata"]["generation"].as_i64().unwrap_or(1) + i64::from(old["spec"] != json["spec"])
            }
            None => json["metadata"]["generation"].as_i64().unwrap_or(1),
        };
        let metadata = &mut json["metadata"];
        metadata["generation"] = generation.into();
        metadata["uid"] = metadata["uid"].as_str().map_or(key.to_string(), str::to_owned).into();
        if resource.is_namespaced() {
            metadata["namespace"] = key.namespace.as_str().into();
        }
        super::json::drop_nulls(metadata);
        let informer = self.setup.reads.informers.get(&resource).expect("a plan writes only declared kinds");
        let old: Option<CachedObject> = informer.store.read().get(&key.namespace, &key.name).cloned();
        let new = informer.seed_json(&json.to_string()).expect("the object has valid metadata");
        self.objects.insert(key.clone(), json);

        let (change, mut keys) = (UntypedChange { old, new: Some(new) }, Vec::new());
        let watches = self
            .setup
            .mappings
            .iter()
            .filter(|it| it.informer.as_ref().is_some_and(|it| it.resource == resource));
        watches.for_each(|watch| (watch.map)(&change, &mut keys));
        PutResult { triggers: keys.contains(&self.key), key }
    }
}

struct PutResult {
    key: Key,
    triggers: bool,
}
