//! Tests a reconciler without a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde_json::{Value, json};

use super::cache_reader::{CachedJson, undeclared};
use super::controller::{PlannedReconcile, ReconcilerController};
use super::json::normalise;
use super::ownership::{ANNOTATIONS, Link};
use super::write::{ChildWrite, ObjectEdit, PlanWrite};
use super::{FencingToken, Plan, Reconciler, Typed, WriteFailure};
use crate::cache::{CachedObject, UntypedChange};
use crate::client::Event;
use crate::object::{Key, Resource, apply_edit, decode, drop_nulls};
use crate::runtime::{Error, ReconcileRequest, Setup};

/// A reconciler and a cache that the test fills, with no cluster.
///
/// A reconcile leaves its writes in that cache, so the next one sees them, and a test can go on as the cluster
/// would: [`edit`](Self::edit) a child's status, and plan again. A Secret's `stringData` and a built-in
/// kind's quantities are stored as the API server would, but nothing is defaulted or validated. Its methods panic on misuse, as assertions do.
pub struct ReconcilerTest<R: Reconciler> {
    controller: ReconcilerController<R>,
    setup: Setup,
    key: Key,
    now: Timestamp,
    objects: BTreeMap<Key, Value>,
    /// What the next write to each of these objects fails with.
    refusals: BTreeMap<Key, String>,
}

/// What one reconcile of a [`ReconcilerTest`] did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// Each write, in order: `create Service default/web`, `update …`, `update the status of …`, `delete …`,
    /// `adopt …` when a child's owner or labels are corrected, and `release …` when the finalizer is lifted. One that failed is left out.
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
        setup.finish("the reconciler").unwrap_or_else(|error| panic!("{error}"));
        let finalizers = &mut kube::Resource::meta_mut(&mut object).finalizers;
        controller.declared.finalizer.inspect(|it| finalizers.get_or_insert_default().push((*it).into()));
        let (key, now) = (Key::synthetic("", ""), Timestamp::UNIX_EPOCH);
        let mut trial =
            Self { controller, setup, key, now, objects: BTreeMap::new(), refusals: BTreeMap::new() };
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

    /// Makes the next write to the object of that name fail with `message`, as if the API server had refused it.
    pub fn refuse<T: Typed>(&mut self, name: &str, message: &str) {
        self.refusals
            .insert(Key::new(&Resource::of::<T>(), &self.key.namespace, &name.into()), message.into());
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
        let mut sent = SentWrites::default();
        match self.begin(&mut sent) {
            Ok(Some(planned)) if !planned.plan.cached.meta.is_terminating() => self.finish(planned, sent),
            other => Outcome { error: other.err(), ..Outcome::default() },
        }
    }

    /// Runs a whole reconcile, in which `act` gets `epoch` as its fencing token.
    pub async fn reconcile(&mut self, epoch: u64) -> Outcome {
        let mut sent = SentWrites::default();
        let mut planned = match self.begin(&mut sent) {
            Ok(Some(planned)) => planned,
            other => return Outcome { error: other.err(), ..Outcome::default() },
        };
        if planned.result.is_ok() && sent.failures.is_empty() {
            planned = self.controller.act_or_cleanup(planned.plan, FencingToken { epoch, held: None }).await;
        }
        self.finish(planned, sent)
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

    /// Plans, and makes the writes that come before `act`.
    fn begin(&mut self, sent: &mut SentWrites) -> Result<Option<PlannedReconcile<R::Object>>, Error> {
        let Some(mut planned) = self.controller.begin(&ReconcileRequest::new(self.key.clone(), self.now))?
        else {
            return Ok(None);
        };
        if planned.result.is_ok() {
            self.flush(&mut planned.plan, sent);
        }
        Ok(Some(planned))
    }

    fn finish(&mut self, mut planned: PlannedReconcile<R::Object>, mut sent: SentWrites) -> Outcome {
        if planned.result.is_ok() {
            planned.plan.plan_pruning();
            self.flush(&mut planned.plan, &mut sent);
        }
        let PlannedReconcile { mut plan, mut result } =
            self.controller.report_failures(planned, std::mem::take(&mut sent.failures))();
        match plan.plan_status(result.as_ref().err()) {
            Ok(edit) => plan.writes = Vec::from_iter(edit.map(PlanWrite::ObjectEdit)),
            Err(error) => (plan.writes, result) = (Vec::new(), Err(error)),
        }
        self.flush(&mut plan, &mut sent);
        let error = sent.failures.pop().map(|it| it.error).or(result.err());
        sent.lines.extend(plan.is_cleaned_up(error.as_ref()).then(|| format!("release {}", self.key)));
        Outcome { writes: sent.lines, events: plan.events, requeue_after: plan.requeue, error }
    }

    fn flush(&mut self, plan: &mut Plan<R::Object>, sent: &mut SentWrites) {
        for write in std::mem::take(&mut plan.writes) {
            let key = write.key();
            if write.may_follow(&sent.failures) {
                match self.write(write) {
                    Ok(line) => sent.lines.push(line),
                    Err(error) => sent.failures.push(WriteFailure { key, error }),
                }
            }
        }
    }

    fn write(&mut self, write: PlanWrite) -> Result<String, Error> {
        let (key, line) = (write.key(), write.to_string());
        if let Some(message) = self.refusals.remove(&key) {
            return Err(Error::new(format!("cannot {line}: {message}")));
        }
        let stored = self.objects.get(&key).cloned();
        match write {
            PlanWrite::Child(child) => {
                let ChildWrite { resource, read, mut body, ownership, .. } = *child;
                // It exists, but lacks the labels of its cache.
                if let (None, Some(hidden)) = (read, &stored)
                    && let Some(link) = ownership.link(&decode::annotated_meta(
                        &resource,
                        &hidden.to_string(),
                        &ANNOTATIONS,
                    )?)?
                {
                    return self.write(PlanWrite::Link(link));
                }
                body["metadata"]["namespace"] = json!((!key.namespace.is_empty()).then_some(&key.namespace));
                if let Some(status) = stored.as_ref().and_then(|old| old.get("status")) {
                    body["status"] = status.clone();
                }
                self.store(resource, body);
            }
            PlanWrite::Link(Link { child, patch, .. }) => {
                let mut json = stored.unwrap_or_default();
                let (metadata, patch) = (&mut json["metadata"], &patch["metadata"]);
                metadata["ownerReferences"] = patch["ownerReferences"].clone();
                for field in ["labels", "annotations"] {
                    for (name, value) in patch[field].as_object().into_iter().flatten() {
                        metadata[field][name] = value.clone();
                    }
                }
                self.store(child.resource, json);
            }
            PlanWrite::ObjectEdit(ObjectEdit { read, stored: planned_from, old, new, .. }) => {
                let mut json = stored.unwrap_or(planned_from);
                apply_edit(&mut json, &old, &new);
                self.store(read.resource, json);
            }
            PlanWrite::Delete(read) | PlanWrite::Prune(read) => {
                self.objects.remove(&key);
                self.setup.reads.informers.get(&read.resource).inspect(|informer| informer.unseed(&read));
            }
        }
        Ok(line)
    }

    #[track_caller]
    fn put<T: Typed>(&mut self, object: &T) -> PutResult {
        assert!(self.setup.reads.get(&Resource::of::<T>()).is_some(), "{}", undeclared::<T>("reads", ""));
        let json = serde_json::to_value(object).expect("the object makes JSON");
        CachedJson::<T>::from_json(&json).expect("the object has a name");
        self.store(Resource::of::<T>(), json)
    }

    /// Does the little that an API server must: normalises, and gives a namespace, a UID and a generation.
    fn store(&mut self, resource: Resource, mut json: Value) -> PutResult {
        normalise(&resource, &mut json);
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
        drop_nulls(metadata);
        let informer = self.setup.reads.informers.get(&resource).expect("a plan writes only declared kinds");
        let old: Option<CachedObject> = informer.store.read().get(&key.namespace, &key.name).cloned();
        let new = informer.seed_within_scope(&json.to_string()).expect("the object has valid metadata");
        self.objects.insert(key.clone(), json);

        let (change, mut keys) = (UntypedChange { old, new }, Vec::new());
        let watches = self
            .setup
            .mappings
            .iter()
            .filter(|it| it.informer.as_ref().is_some_and(|it| it.resource == resource));
        watches.for_each(|watch| (watch.map)(&change, &mut keys));
        PutResult { triggers: keys.contains(&self.key), key }
    }
}

/// The writes of one reconcile so far.
#[derive(Default)]
struct SentWrites {
    lines: Vec<String>,
    failures: Vec<WriteFailure>,
}

struct PutResult {
    key: Key,
    triggers: bool,
}
