use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use super::history::{DESIRED_REPLICAS, MAX_REPLICAS, REVISION_HISTORY, ROLLBACK_TO};
use super::sizes::RolloutBounds;
use super::*;
use crate::testing::{object, time};
use crate::views::deployment::PROGRESSING;

const NOW: i64 = 1000;

fn template(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"image": image}]}})
}

/// A Deployment whose template has the image `new`, with its ReplicaSets and pods.
#[derive(Clone)]
struct Fixture {
    deployment: Value,
    sets: Vec<Value>,
    pods: Vec<Value>,
    memory: AdmissionState,
}

fn rolling(replicas: i32, surge: impl Into<Value>, unavailable: impl Into<Value>) -> Fixture {
    let bounds = json!({"maxSurge": surge.into(), "maxUnavailable": unavailable.into()});
    let deployment = json!({
        "metadata": {"name": "web", "uid": "web", "generation": 2},
        "spec": {
            "replicas": replicas, "selector": {"matchLabels": {"app": "web"}}, "template": template("new"),
            "strategy": {"type": "RollingUpdate", "rollingUpdate": bounds}, "progressDeadlineSeconds": 60,
        },
    });
    Fixture { deployment, sets: Vec::new(), pods: Vec::new(), memory: AdmissionState::default() }
}

fn recreate(replicas: i32) -> Fixture {
    rolling(replicas, 0, 0).spec("strategy", json!({"type": "Recreate"}))
}

impl Fixture {
    fn spec(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.deployment["spec"][field] = value.into();
        self
    }

    fn annotated(mut self, key: &str, value: &str) -> Self {
        self.deployment["metadata"]["annotations"][key] = value.into();
        self
    }

    fn bounds(&self) -> RolloutBounds {
        RolloutBounds::of(&object::<Deployment>(self.deployment.clone()).spec)
    }

    /// Adds the next revision, named after its image and scaled for the Deployment's size so far.
    fn set(mut self, image: &str, size: i32, available: i32) -> Self {
        let (bounds, revision) = (self.bounds(), self.sets.len() + 1);
        self.sets.push(json!({
            "metadata": {
                "name": image, "uid": image, "labels": {"app": "web"}, "creationTimestamp": time(revision as i64),
                "ownerReferences": [{"uid": "web", "controller": true}],
                "annotations": {
                    REVISION: revision.to_string(),
                    DESIRED_REPLICAS: bounds.desired.to_string(),
                    MAX_REPLICAS: bounds.max_total.to_string(),
                },
            },
            "spec": {"replicas": size, "template": template(image)},
            "status": {"replicas": size, "readyReplicas": available, "availableReplicas": available},
        }));
        self.annotated(REVISION, &revision.to_string())
    }

    /// Changes the set that was added last.
    fn with(mut self, part: &str, field: &str, value: impl Into<Value>) -> Self {
        self.sets.last_mut().unwrap()[part][field] = value.into();
        self
    }

    fn pod(mut self, set: &str, phase: &str) -> Self {
        let owners = json!([{"uid": set, "controller": true}]);
        let metadata = json!({"name": phase, "deletionTimestamp": time(0), "ownerReferences": owners});
        self.pods.push(json!({"metadata": metadata, "status": {"phase": phase}}));
        self
    }

    fn ready_pod(self, set: &str) -> Self {
        self.active_pod(set, json!({"type": "Ready", "status": "True", "lastTransitionTime": time(0)}))
    }

    fn active_pod(self, set: &str, condition: Value) -> Self {
        let mut fixture = self.pod(set, "Running");
        let pod = fixture.pods.last_mut().unwrap();
        pod["metadata"]["deletionTimestamp"] = Value::Null;
        pod["status"]["conditions"] = json!([condition]);
        fixture
    }

    /// Gives the Deployment its correct status, with a `Progressing` condition of that age.
    fn reported(mut self, reason: &str, age: i64) -> Self {
        self.deployment["status"] = json!(self.rollout().report.status);
        self.deployment["status"]["conditions"][1] = json!({"type": PROGRESSING, "status": "True", "reason": reason, "lastUpdateTime": time(NOW - age)});
        self
    }

    /// Records that a user edited the template of the set that was added last.
    fn edited(mut self) -> Self {
        self.memory
            .template_checks
            .push(TemplateCheck::new(&object(self.sets.last().unwrap().clone()), true));
        self
    }

    /// The state at the next reconcile, if no write of this one has any effect.
    fn overruled(self) -> Self {
        Self { memory: self.rollout().memory, ..self }
    }

    fn set_name(&self, collisions: i32) -> String {
        history::name(&object(self.deployment.clone()), collisions).to_string()
    }

    fn plan(&self) -> Plan {
        let sets = self.sets.iter().cloned().map(object).collect();
        let pods = self.pods.iter().cloned().map(object).collect();
        plan::plan(
            object(self.deployment.clone()),
            &sets,
            &pods,
            self.memory.clone(),
            Default::default(),
            time(NOW),
        )
    }

    fn rollout(&self) -> Rollout {
        match self.plan() {
            Plan::Roll(rollout) => rollout,
            other => panic!("{other:?}"),
        }
    }

    fn summary(&self) -> String {
        let rollout = match self.plan() {
            Plan::Roll(rollout) | Plan::UnknownStrategy(rollout, _) => rollout,
            Plan::Claim(claims) => {
                return format!("adopt {} release {}", claims.adopt.len(), claims.release.len());
            }
            Plan::CountCollision(_) => return "collide".into(),
            Plan::RollBack(it) => {
                return it
                    .target
                    .map_or(it.event.reason().into(), |set| format!("back to {}", set.meta.name));
            }
        };
        let create = rollout.create.iter().map(|set| format!("create {}", set.size));
        let edits = rollout.edits.iter().map(|edit| match edit.size {
            Some(size) => format!("{}={size}", edit.set.meta.name),
            None => format!("note {}", edit.set.meta.name),
        });
        let prune = rollout.prune.iter().map(|set| format!("delete {}", set.meta.name));
        create.chain(edits).chain(prune).collect::<Vec<_>>().join(", ")
    }

    /// Carries one reconcile out, and returns whether it wrote to a set.
    fn advance(&mut self) -> bool {
        let Rollout { deployment, create, edits, report, .. } = self.rollout();
        self.deployment["status"] = json!(report.status);
        if let Some(set) = &create {
            self.sets.push(set.body(&deployment).unwrap());
        }
        for edit in &edits {
            let set =
                self.sets.iter_mut().find(|set| set["metadata"]["name"] == *edit.set.meta.name).unwrap();
            edit.size.into_iter().for_each(|size| set["spec"]["replicas"] = size.into());
            for (key, value) in &edit.annotations.0 {
                set["metadata"]["annotations"][key] = value.as_str().into();
            }
        }
        create.is_some() || !edits.is_empty()
    }
}

fn check<const N: usize>(cases: [(Fixture, &str); N]) {
    for (at, (fixture, expected)) in cases.iter().enumerate() {
        assert_eq!(fixture.summary(), *expected, "case {at}");
    }
}

#[test]
fn a_rolling_update_stays_within_its_bounds() {
    let ten = || rolling(10, "25%", "25%");
    check([
        (ten(), "create 10"),
        (ten().set("new", 10, 10), ""),
        (ten().set("old", 10, 10), "create 3, old=8"),
        (ten().set("old", 8, 8).set("new", 3, 0), "new=5"),
        (ten().set("old", 8, 8).set("new", 5, 0), ""),
        (ten().set("old", 8, 8).set("new", 5, 2), "old=6"),
        // The status of `old` has yet to show its last cut.
        (ten().set("old", 6, 8).set("new", 7, 2), ""),
        (ten().set("good", 8, 8).set("bad", 5, 0), "create 0, bad=0"),
        (rolling(3, 0, "10%").set("old", 3, 3), "create 0, old=2"),
        (rolling(i32::MAX, "100%", 0).set("old", i32::MAX, 0), "create 0"),
        (ten().set("old", 10, 10).spec("paused", true), ""),
        (ten().spec("paused", true), ""),
    ]);
}

#[test]
fn recreate_waits_for_exactly_the_pods_that_run() {
    let drained = || recreate(2).set("old", 0, 0);
    check([
        (recreate(2).set("old", 2, 2), "old=0"),
        (recreate(2).set("old", 2, 2).spec("replicas", 9), "old=0"),
        (recreate(2).set("new", 2, 2).spec("replicas", 9), "new=9"),
        (drained().with("status", "replicas", 1), ""),
        (drained().with("metadata", "generation", 2), ""),
        (drained().pod("old", "Failed").pod("old", "Running"), ""),
        (drained().pod("old", "Unknown"), ""),
        (drained().pod("old", "Failed").pod("old", "Succeeded"), "create 2"),
        (drained().set("new", 0, 0), "new=2"),
        (drained().set("new", 0, 0).pod("old", "Running").spec("paused", true), ""),
    ]);
}

#[test]
fn a_new_size_is_shared_in_proportion() {
    let stuck = || rolling(10, 3, 2).set("old", 8, 8).set("new", 5, 0);
    let even = || rolling(4, 2, 0).set("old", 3, 3).set("new", 3, 0);
    check([
        (stuck().spec("replicas", 15), "new=7, old=11"),
        (stuck().spec("replicas", 5), "new=3, old=5"),
        (stuck().spec("replicas", 0), "new=0, old=0"),
        (even().spec("replicas", 5), "new=4, note old"),
        (even().spec("replicas", 3), "note new, old=2"),
        (rolling(1, 1, 0).set("old", 1, 1).spec("replicas", 3), "old=3"),
        (rolling(1, 1, 0).set("old", 3, 3).spec("replicas", 3), "note old"),
        (rolling(2, 1, 0).set("a", 0, 0).set("b", 0, 0).spec("paused", true), "b=2"),
        (rolling(2, 1, 0).set("old", 1, 1).set("new", 2, 2).spec("paused", true), "old=0"),
    ]);
}

#[test]
fn a_set_is_known_by_its_template_or_its_name() {
    let one = || rolling(1, 1, 0);
    let named =
        |collisions| one().set("rewritten", 1, 1).with("metadata", "name", one().set_name(collisions));
    let collided = |mut fixture: Fixture| {
        fixture.deployment["status"]["collisionCount"] = 1.into();
        fixture
    };
    let foreign =
        || named(0).with("metadata", "ownerReferences", json!([{"uid": "other", "controller": true}]));
    check([
        (named(0), ""),
        (collided(named(0)), ""),
        (collided(named(1)), ""),
        (named(0).spec("template", template("rewritten")), ""),
        (named(0).spec("template", template("newer")), "create 1"),
        (named(0).edited(), "collide"),
        (collided(named(0).edited()), "create 1"),
        (foreign(), "collide"),
        (collided(foreign()), "create 1"),
        (one().set("new", 1, 1).with("metadata", "ownerReferences", json!([])), "adopt 1 release 0"),
        (one().set("new", 1, 1).with("metadata", "labels", json!({})), "adopt 0 release 1"),
    ]);
    let mut long = one();
    long.deployment["metadata"]["name"] = "a.".repeat(126).into();
    assert!(long.set_name(0).len() <= 253 && !long.set_name(0).contains(".-"));
}

#[test]
fn only_empty_sets_are_pruned_and_only_outside_a_rollout() {
    let history = || rolling(1, 1, 0).spec("revisionHistoryLimit", 1).set("a", 0, 0);
    check([
        (history().set("b", 0, 0).set("c", 0, 0).set("new", 1, 1), "delete a, delete b"),
        (history().set("b", 0, 0).set("new", 1, 0), ""),
        (history().set("b", 0, 0).set("new", 1, 0).spec("paused", true), "delete a"),
        (history().with("metadata", "generation", 2).set("b", 0, 0).set("new", 1, 1), ""),
    ]);
}

#[test]
fn a_field_that_admission_overrides_is_sent_once_and_blocks_nothing() {
    let due = || rolling(1, 1, 0).set("new", 1, 1).annotated("team", "a").spec("minReadySeconds", 5);
    let history = rolling(1, 1, 0).spec("revisionHistoryLimit", 0).set("a", 0, 0).set("new", 1, 1);
    check([
        (due(), "note new"),
        (due().overruled(), ""),
        (due().overruled().overruled(), ""),
        (due().overruled().annotated("team", "b"), "note new"),
        (due().overruled().spec("minReadySeconds", 6), "note new"),
        (history.annotated("team", "a"), "note new, delete a"),
    ]);
}

#[test]
fn the_rollback_annotation_names_a_revision() {
    let to = |revision| {
        rolling(1, 1, 0).set("a", 0, 0).set("b", 0, 0).set("new", 1, 1).annotated(ROLLBACK_TO, revision)
    };
    check([
        (to("0"), "back to b"),
        (to("1"), "back to a"),
        (to("3"), "DeploymentRollbackTemplateUnchanged"),
        (to("7"), "DeploymentRollbackRevisionNotFound"),
        (to("soon"), ""),
        (to("1").spec("paused", true), ""),
    ]);
}

#[test]
fn a_set_that_is_returned_to_gets_the_next_revision_and_the_annotations() {
    let long = "9,".repeat(999) + "9";
    for (history, expected) in
        [("", "1".to_owned()), ("7", "7,1".into()), (&long, format!("{},1", &long[2..]))]
    {
        let mut fixture = rolling(1, 1, 0).set("new", 1, 1).set("b", 0, 0).annotated("cause", "undo");
        fixture = fixture
            .annotated("kubectl.kubernetes.io/last-applied-configuration", "{}")
            .spec("minReadySeconds", 5);
        fixture.sets[0]["metadata"]["annotations"][REVISION_HISTORY] = history.into();
        let Rollout { edits, report, .. } = fixture.rollout();
        assert_eq!(
            json!(edits[0].annotations),
            json!({REVISION: "3", REVISION_HISTORY: expected, "cause": "undo"})
        );
        assert_eq!((edits[0].min_ready_seconds, report.revision), (Some(5), Some(3)));
    }
}

#[test]
fn progress_is_reported_and_timed() {
    let (updated, complete) = ("ReplicaSetUpdated", "NewReplicaSetAvailable");
    let stuck = || rolling(2, 1, 0).set("old", 2, 2).set("new", 1, 0);
    let done = || rolling(2, 1, 0).set("new", 2, 2);
    let unschedulable = json!({"type": "PodScheduled", "status": "False"});
    let cases = [
        // The reason, the seconds until the next look, and whether the report may be late.
        (rolling(2, 1, 0), Some("NewReplicaSetCreated"), Some(61), true),
        (done(), Some(complete), None, false),
        (stuck().reported(updated, 50), Some(updated), Some(11), true),
        (stuck().reported(updated, 61), Some("ProgressDeadlineExceeded"), None, false),
        (stuck().reported(updated, 61).with("status", "readyReplicas", 1), Some(updated), Some(61), true),
        // The new ReplicaSet has yet to say that its pod is ready.
        (stuck().reported(updated, 61).ready_pod("new"), Some(updated), Some(60), true),
        (stuck().reported(updated, 121).ready_pod("new"), Some("ProgressDeadlineExceeded"), None, false),
        // It has yet to say that its ready pod is available.
        (
            stuck().with("status", "readyReplicas", 1).reported(updated, 61).ready_pod("new"),
            Some(updated),
            Some(60),
            true,
        ),
        // No later status is to be expected.
        (stuck().reported(updated, 50).active_pod("new", unschedulable), Some(updated), Some(11), false),
        (stuck().reported(updated, 61).spec("paused", true), Some("DeploymentPaused"), None, false),
        (stuck().reported("DeploymentPaused", 999), Some("DeploymentResumed"), Some(61), false),
        (stuck().reported(updated, 61).spec("progressDeadlineSeconds", i32::MAX), None, None, true),
        (
            stuck().with("status", "replicas", 0).reported(complete, 99).annotated(REVISION, "1"),
            Some("NewReplicaSetCreated"),
            Some(61),
            true,
        ),
        (stuck().reported(complete, 99).annotated(REVISION, "1"), Some(updated), Some(61), true),
        (done().reported(complete, 999).with("status", "availableReplicas", 0), Some(complete), None, false),
    ];
    for (at, (fixture, reason, requeue, may_defer)) in cases.into_iter().enumerate() {
        let report = fixture.rollout().report;
        let found = report.status.conditions.get(PROGRESSING).and_then(|it| it.reason.as_deref());
        let expected = (reason, requeue.map(|after| time(NOW + after)), may_defer);
        assert_eq!((found, report.requeue, report.may_defer), expected, "case {at}");
    }
}

#[test]
fn a_deleted_deployment_only_updates_its_status() {
    let mut fixture = rolling(2, 1, 0).set("old", 1, 1);
    fixture.deployment["metadata"]["deletionTimestamp"] = json!(time(0));
    assert_eq!((fixture.summary().as_str(), fixture.rollout().report.status.replicas), ("", 1));
}

#[test]
fn any_rollout_keeps_its_bounds_and_ends() {
    let count = |set: &Value, path: &str| set.pointer(path).and_then(Value::as_i64).unwrap_or(0);
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let replicas = random.random_range(1..9);
        let mut fixture = rolling(replicas, random.random_range(0..4), random.random_range(0..4));
        fixture = fixture.set("old", replicas, replicas);
        let mut resized = false;
        for step in 0..300 {
            if step < 20 && random.random_ratio(1, 8) {
                fixture =
                    fixture.spec("template", template(["old", "new", "newer"][random.random_range(0..3)]));
            } else if step < 20 && seed % 2 == 0 && random.random_ratio(1, 8) {
                (fixture, resized) = (fixture.spec("replicas", random.random_range(0..12)), true);
            }
            let (wrote, bounds) = (fixture.advance(), fixture.bounds());
            let (mut wanted, mut serving) = (0, 0);
            for set in &mut fixture.sets {
                let size = count(set, "/spec/replicas");
                let available =
                    (count(set, "/status/availableReplicas") + random.random_range(0..2)).min(size);
                set["status"] = json!({"replicas": size, "availableReplicas": available});
                (wanted, serving) = (wanted + size, serving + available);
            }
            assert!(
                wanted <= bounds.max_total && (resized || serving >= bounds.min_available),
                "seed {seed}, step {step}"
            );
            if step >= 20 && !wrote && fixture.rollout().report.is_complete {
                break;
            }
        }
        assert!(fixture.rollout().report.is_complete && fixture.sets.len() <= 3, "seed {seed}");
    }
}

impl Fixture {
    /// The plan of the whole controller, in that version.
    fn plan_in(&self, minor: u16) -> Result<Option<Plan>, Error> {
        let controller = Deployments {
            deployments: Cache::from_iter([object(self.deployment.clone())]),
            sets: self.sets.iter().cloned().map(object).collect(),
            pods: Cache::default(),
            gates: FeatureGates::default(),
        };
        let request = ReconcileRequest::new(controller.deployments.all()[0].meta.key(), time(NOW));
        controller.plan(&request.on(shoal_actors::KubernetesVersion::v1(minor)), Vec::new())
    }
}

#[test]
fn terminating_pods_are_summed_once_every_set_has_counted_them() {
    let old = rolling(2, 1, 0).set("old", 0, 0).with("status", "terminatingReplicas", 2).set("new", 2, 2);
    let cases = [
        (old.clone().with("status", "terminatingReplicas", 1), 35, Some(3)),
        (old.clone().with("status", "terminatingReplicas", 1), 34, None),
        (old.clone(), 35, Some(2)),
        (old.with("status", "observedGeneration", 1), 35, None),
    ];
    for (fixture, minor, expected) in cases {
        let Ok(Some(Plan::Roll(rollout))) = fixture.plan_in(minor) else { panic!("no rollout") };
        assert_eq!(rollout.report.status.terminating_replicas, expected);
    }
}

#[test]
fn a_deployment_with_an_unknown_strategy_or_selector_is_left_alone() {
    let selector = json!({"matchExpressions": [{"key": "app", "operator": "Resembles"}]});
    let error = rolling(3, 0, 1).set("old", 3, 3).spec("selector", selector).plan_in(37).unwrap_err();
    assert!(error.is_terminal() && error.to_string().contains("selector"), "{error}");

    let plan = rolling(3, 0, 1).set("old", 3, 2).spec("strategy", json!({"type": "BlueGreen"})).plan();
    let Plan::UnknownStrategy(Rollout { create: None, edits, prune, report, .. }, error) = plan else {
        panic!("{plan:?}")
    };
    assert!(edits.is_empty() && prune.is_empty() && report.status.available_replicas == 2);
    assert!(error.is_terminal() && error.to_string().contains("strategy"), "{error}");
}
