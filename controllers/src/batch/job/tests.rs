use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::backoff::FailureBackoff;
use super::pod::{IndexFailures, NewPod};
use super::*;
use crate::testing::{merged, object, time};
use crate::views::pod::{COMPLETION_INDEX, INDEX_FAILURES, INDEX_IGNORED_FAILURES};

const NOW: i64 = 1000;

/// A Job that started at time 0.
fn job(spec: Value, status: Value) -> Value {
    let defaults = json!({"parallelism": 2, "completions": 3, "backoffLimit": 6});
    json!({
        "metadata": {"name": "work", "uid": "work"},
        "spec": merged(defaults, spec),
        "status": merged(json!({"startTime": time(0)}), status),
    })
}

fn indexed(spec: Value) -> Value {
    merged(json!({"completionMode": "Indexed"}), spec)
}

fn holding(kind: &str) -> Value {
    json!({"conditions": [{"type": kind, "status": "True", "reason": "DeadlineExceeded"}]})
}

/// A pod of the Job, from its name and words such as `exit=1` or `ago=5`, the time since it ended.
fn pod_json(words: &str) -> Value {
    let mut words = words.split_whitespace();
    let name = words.next().unwrap();
    let owner =
        json!({"apiVersion": "batch/v1", "kind": "Job", "name": "work", "uid": "work", "controller": true});
    let mut pod = json!({
        "metadata": {"name": name, "uid": name, "ownerReferences": [owner], "finalizers": [JOB_TRACKING]},
        "status": {"phase": "Running", "containerStatuses": [{"name": "app"}]},
    });
    for word in words {
        let (key, text) = word.split_once('=').unwrap_or((word, "0"));
        let number: i64 = text.parse().unwrap();
        let container = &mut pod["status"]["containerStatuses"][0];
        match key {
            "exit" => {
                container["state"]["terminated"] = json!({"exitCode": number, "finishedAt": time(0)});
                pod["status"]["phase"] = if number == 0 { "Succeeded" } else { "Failed" }.into();
            }
            "ago" => container["state"]["terminated"]["finishedAt"] = json!(time(NOW - number)),
            "restarts" => container["restartCount"] = number.into(),
            "index" => pod["metadata"]["annotations"][COMPLETION_INDEX] = text.into(),
            "failures" => pod["metadata"]["annotations"][INDEX_FAILURES] = text.into(),
            "ignored" => pod["metadata"]["annotations"][INDEX_IGNORED_FAILURES] = text.into(),
            "deleted" => pod["metadata"]["deletionTimestamp"] = json!(time(NOW - number)),
            "untracked" => pod["metadata"]["finalizers"] = json!([]),
            "ownerless" => pod["metadata"]["ownerReferences"] = json!([]),
            "namesake's" => pod["metadata"]["ownerReferences"][0]["uid"] = "earlier".into(),
            condition => pod["status"]["conditions"] = json!([{"type": condition, "status": "True"}]),
        }
    }
    pod
}

fn pods(list: &str) -> Vec<PodRef> {
    list.split_terminator(',').map(|words| object(pod_json(words))).collect()
}

fn planned(job: Value, list: &str, failure_backoff: Option<&FailureBackoff>) -> JobPlan {
    plan::plan(&object(job), &pods(list), false, failure_backoff, Default::default(), time(NOW))
}

fn names(pods: &[PodRef]) -> String {
    pods.iter().map(|pod| pod.meta.name.as_str()).collect()
}

/// What a plan does, leaving out all that is empty.
fn summary(plan: &JobPlan) -> String {
    let status = &plan.status;
    let uncounted = status.uncounted_terminated_pods.clone().unwrap();
    let uids = |uids: &[shoal_actors::Uid]| uids.iter().map(|uid| uid.as_str()).collect::<String>();
    let number = |number: i32| if number == 0 { String::new() } else { number.to_string() };
    let new_pod = |pod: &NewPod| match (pod.index, pod.failures.filter(|it| it.total() > 0)) {
        (Some(index), Some(it)) => format!("{index}({}+{})", it.counted, it.ignored),
        (Some(index), None) => index.to_string(),
        (None, _) => "+".into(),
    };
    let changed = status.conditions.iter().filter(|it| plan.job.status.conditions.get(&it.kind) != Some(it));
    let parts = [
        ("create", plan.create.iter().map(new_pod).collect()),
        ("succeeded", number(status.succeeded) + &uids(&uncounted.succeeded)),
        ("failed", number(status.failed) + &uids(&uncounted.failed)),
        ("done", status.completed_indexes.clone()),
        ("lost", status.failed_indexes.clone().unwrap_or_default()),
        (
            "is",
            changed
                .map(|it| format!("{}/{}", it.kind, it.reason.as_ref().unwrap()))
                .collect::<Vec<_>>()
                .join(","),
        ),
        ("event", plan.events.iter().map(|it| it.reason()).collect::<Vec<_>>().join(",")),
        ("release", names(&plan.release)),
        ("stop", names(&plan.stop)),
        (
            "wake",
            plan.requeue.map(|at| at.duration_since(time(NOW)).as_secs().to_string()).unwrap_or_default(),
        ),
    ];
    let parts = parts.iter().filter(|(_, value)| !value.is_empty());
    parts.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

/// Each case is the pods, and the summary of the plan.
#[track_caller]
fn check(spec: Value, status: Value, cases: &[(&str, &str)]) {
    for (pods, expected) in cases {
        assert_eq!(summary(&planned(job(spec.clone(), status.clone()), pods, None)), *expected, "{pods}");
    }
}

#[test]
fn it_runs_as_many_pods_as_are_allowed_and_needed() {
    check(json!({}), json!({}), &[("", "create=++"), ("a,b", ""), ("a Ready,b,c Ready", "stop=b")]);
    check(json!({}), json!({}), &[("a Ready untracked,b,c", "stop=a")]);
    check(json!({}), json!({"succeeded": 2}), &[("", "create=+ succeeded=2")]);
    check(json!({"parallelism": 0}), json!({}), &[("", ""), ("a", "stop=a")]);
    check(
        json!({"completions": null}),
        json!({"succeeded": 1}),
        &[
            ("a", "succeeded=1"),
            (
                "",
                "succeeded=1 is=SuccessCriteriaMet/CompletionsReached,Complete/CompletionsReached event=Completed",
            ),
        ],
    );
    let absurd = json!({"parallelism": i32::MAX, "completions": i32::MAX});
    for spec in [absurd.clone(), indexed(absurd)] {
        assert_eq!(planned(job(spec, json!({})), "", None).create.len(), BURST);
    }
    let unready: String = (0..BURST - 1).map(|at| format!("p{at},")).collect();
    for (parallelism, pods, warnings) in [(150_000, BURST, 0), (150_001, 1, 1)] {
        let plan =
            planned(job(json!({"parallelism": parallelism, "completions": null}), json!({})), &unready, None);
        assert_eq!((plan.create.len(), plan.events.len()), (pods, warnings));
    }
}

#[test]
fn a_pod_is_recorded_then_released_then_counted() {
    check(json!({}), json!({}), &[("a exit=0,b exit=1", "create=++ succeeded=a failed=b release=ab")]);
    check(
        json!({}),
        json!({"uncountedTerminatedPods": {"succeeded": ["a"], "failed": ["b"]}}),
        &[
            ("a exit=0,b exit=1", "create=++ succeeded=a failed=b release=ab"),
            ("a exit=0,b exit=0 deleted", "create=++ succeeded=a failed=b release=ab"),
            ("a exit=0 untracked", "create=++ succeeded=1 failed=1"),
        ],
    );
    let many: String = (0..BURST + 9).map(|at| format!("p{at} exit=0,")).collect();
    let plan = planned(job(json!({}), json!({})), &many, None);
    assert_eq!((plan.release.len(), plan.status.conditions.get("Complete")), (BURST, None));
    assert_eq!(plan.status.uncounted_terminated_pods.unwrap().succeeded.len(), BURST);
}

#[test]
fn back_off_doubles_until_a_success() {
    let eight: String = (0..8).map(|at| format!("p{at} exit=1 ago=1 untracked,")).collect();
    check(
        json!({}),
        json!({}),
        &[
            ("a exit=1 ago=3", "failed=a release=a wake=7"),
            ("a exit=1 ago=10 untracked", "create=++"),
            ("a exit=1 ago=30 untracked,b exit=1 ago=3 untracked", "wake=17"),
            ("a exit=1 ago=3 untracked,b exit=0 ago=2 untracked", "create=++"),
            ("a exit=143 ago=3 untracked deleted", "create=++"),
            (&eight, "wake=599"),
        ],
    );
    let failure_backoff = planned(job(json!({}), json!({})), "a deleted=4", None).failure_backoff;
    for pods in ["", "a exit=143 ago=0 deleted=4"] {
        assert_eq!(
            planned(job(json!({}), json!({})), pods, Some(&failure_backoff)).requeue,
            Some(time(NOW + 6))
        );
    }
    let mut namesake = job(json!({}), json!({}));
    namesake["metadata"]["uid"] = "later".into();
    assert_eq!(planned(namesake, "", Some(&failure_backoff)).requeue, None);
}

#[test]
fn a_final_outcome_stops_the_pods_and_the_job_finishes_after_them() {
    check(
        json!({"backoffLimit": 0}),
        json!({}),
        &[("a exit=1,b", "failed=ab is=FailureTarget/BackoffLimitExceeded release=ab stop=b")],
    );
    check(
        json!({"backoffLimit": 2, "template": {"spec": {"restartPolicy": "OnFailure"}}}),
        json!({}),
        &[
            ("a restarts=1,b", ""),
            ("a restarts=2", "failed=a is=FailureTarget/BackoffLimitExceeded release=a stop=a"),
        ],
    );
    check(json!({"activeDeadlineSeconds": NOW + 1}), json!({}), &[("a,b", "wake=1")]);
    check(
        json!({"activeDeadlineSeconds": NOW}),
        json!({}),
        &[("a", "failed=a is=FailureTarget/DeadlineExceeded release=a stop=a")],
    );
    assert_eq!(planned(job(json!({"activeDeadlineSeconds": i64::MAX}), json!({})), "", None).create.len(), 2);
    check(
        json!({}),
        holding("FailureTarget"),
        &[
            ("a untracked", "stop=a"),
            ("a untracked deleted", ""),
            ("a exit=0", "succeeded=a release=a"),
            ("a exit=1 untracked deleted", "is=Failed/DeadlineExceeded event=DeadlineExceeded"),
        ],
    );
    let ahead = job(json!({}), json!({"succeeded": 4, "startTime": time(NOW + 5)}));
    let plan = planned(ahead, "", None);
    assert_eq!(plan.status.completion_time, Some(time(NOW + 5)));
    assert!(summary(&plan).ends_with("event=TooManySucceededPods,Completed"));
}

#[test]
fn a_deadline_is_held_against_the_time_at_which_pods_ended() {
    let (met, missed) = ("SuccessCriteriaMet", "FailureTarget");
    let first_index = indexed(json!({"successPolicy": {"rules": [{"succeededIndexes": "0"}]}}));
    let cases = [
        (json!({"completions": 1}), "a exit=0 ago=11", met),
        (json!({"completions": 1}), "a exit=0 ago=10", missed),
        (json!({"completions": 2}), "a exit=0 ago=11", missed),
        (json!({"completions": 2}), "a exit=0 ago=11,b exit=0 ago=9", missed),
        (json!({"completions": null}), "a exit=0 ago=11,b exit=1 ago=11", met),
        (json!({"completions": null}), "a exit=0 ago=11,b exit=1 ago=9", missed),
        (json!({"completions": null}), "a exit=0 ago=11,b", missed),
        (first_index.clone(), "a index=0 exit=0 ago=11,b index=1 exit=0 ago=9,c index=2", met),
        (first_index, "a index=0 exit=0 ago=9,b index=1 exit=0 ago=11", missed),
    ];
    for (spec, pods, expected) in cases {
        let spec = merged(spec, json!({"activeDeadlineSeconds": NOW - 10}));
        assert!(planned(job(spec, json!({})), pods, None).status.conditions.holds(expected), "{pods}");
    }
}

#[test]
fn a_deleted_pod_awaits_no_replacement_in_a_terminating_namespace() {
    let job = object(job(indexed(json!({"backoffLimitPerIndex": 1})), json!({})));
    let pods = pods("a index=0 exit=143 ago=0 deleted,b index=1 exit=1 ago=0");
    for (is_terminating, expected) in [(false, ""), (true, "a")] {
        assert_eq!(
            names(&plan::plan(&job, &pods, is_terminating, None, Default::default(), time(NOW)).release),
            expected
        );
    }
}

#[test]
fn suspension_stops_pods_and_the_clock() {
    let paused = json!({"suspend": true, "activeDeadlineSeconds": 60});
    check(paused.clone(), json!({}), &[("a", "is=Suspended/JobSuspended event=Suspended stop=a")]);
    check(paused, holding("Suspended"), &[("a untracked deleted", "")]);
    check(
        json!({"activeDeadlineSeconds": 60}),
        holding("Suspended"),
        &[("", "create=++ is=Suspended/JobResumed event=Resumed wake=60")],
    );
}

#[test]
fn the_replacement_policy_decides_when_a_deleted_pod_has_failed() {
    check(json!({}), json!({}), &[("a deleted=10,b", "create=+ failed=a release=a")]);
    check(
        json!({"podReplacementPolicy": "Failed"}),
        json!({}),
        &[("a deleted=10,b", ""), ("a deleted=10 exit=0,b", "create=+ succeeded=a release=a")],
    );
    check(
        indexed(json!({"podReplacementPolicy": "Failed"})),
        json!({}),
        &[("a index=0 deleted", "create=1")],
    );
}

#[test]
fn the_first_failure_rule_that_matches_decides() {
    let rules = json!([
        {"action": "Novel", "onExitCodes": {"operator": "In", "values": [1]}},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"containerName": "other", "operator": "In", "values": [1]}},
        {"action": "Count", "onExitCodes": {"operator": "In", "values": [2]}},
        {"action": "FailJob", "onExitCodes": {"containerName": "app", "operator": "NotIn", "values": [1]}},
    ]);
    let spec = json!({"podFailurePolicy": {"rules": rules}});
    check(
        spec.clone(),
        json!({}),
        &[
            ("a exit=1,b exit=2", "create=++ failed=ab release=ab"),
            ("a exit=9 DisruptionTarget", "create=++ release=a"),
            ("a exit=9 untracked deleted", "create=++"),
            ("a exit=9", "failed=a is=FailureTarget/PodFailurePolicy release=a"),
        ],
    );
    let status = planned(job(spec, json!({})), "a exit=9", None).status;
    assert_eq!(
        status.conditions.get("FailureTarget").unwrap().message.as_deref(),
        Some("Container app for pod /a failed with exit code 9 matching FailJob rule at index 4")
    );
}

#[test]
fn each_index_gets_one_pod_and_one_success() {
    check(
        indexed(json!({})),
        json!({}),
        &[
            ("", "create=01"),
            ("a index=0 exit=0,b index=0 exit=0,c index=2", "create=1 succeeded=1 done=0 release=ab"),
            ("a index=1,b index=1 Ready", "stop=a"),
            ("a index=3,b index=0", "stop=a"),
            ("a index=-1", "stop=a"),
            ("a index=7 exit=0,b exit=1", "create=01 release=ab"),
        ],
    );
    check(
        indexed(json!({})),
        json!({"succeeded": 4, "completedIndexes": "1-4"}),
        &[("", "create=0 succeeded=2 done=1,2")],
    );
}

#[test]
fn a_replacement_pod_inherits_the_failure_count_of_its_index() {
    let rule =
        |action, code: i32| json!({"action": action, "onExitCodes": {"operator": "In", "values": [code]}});
    let spec = indexed(json!({
        "backoffLimitPerIndex": 1, "maxFailedIndexes": 1,
        "podFailurePolicy": {"rules": [rule("Ignore", 3), rule("FailIndex", 4)]},
    }));
    check(
        spec.clone(),
        json!({}),
        &[
            ("a index=0 exit=1 ago=4", "create=1 wake=6"),
            ("a index=0 exit=1", "create=0(1+0)1"),
            ("a index=0 exit=1,b index=0 failures=1", "create=1 failed=a release=a"),
            ("a index=0 exit=1,b index=0 failures=1 exit=3", "create=0(1+1)1 failed=a release=a"),
            ("a index=0 failures=1 ignored=1 exit=3 ago=0", "create=1 wake=40"),
            ("a index=0 failures=1 exit=1", "create=12 failed=a lost=0 release=a"),
            ("a index=0 exit=4,b index=0 exit=0", "create=12 succeeded=1 failed=a done=0 release=ab"),
            (
                "a index=0 exit=4,b index=1 exit=4",
                "failed=ab lost=0,1 is=FailureTarget/MaxFailedIndexesExceeded release=ab",
            ),
        ],
    );
    check(
        spec,
        json!({"failedIndexes": "0", "completedIndexes": "1"}),
        &[
            ("a index=0 exit=0", "create=2 succeeded=1 done=1 lost=0 release=a"),
            ("a index=2 exit=0", "succeeded=2 done=1,2 lost=0 is=FailureTarget/FailedIndexes release=a"),
        ],
    );
}

#[test]
fn a_success_policy_ends_the_other_pods_without_failing_them() {
    let cases = [
        (json!({"succeededIndexes": "0,1"}), true),
        (json!({"succeededIndexes": "0-2"}), false),
        (json!({"succeededIndexes": "1,2", "succeededCount": 1}), true),
        (json!({"succeededIndexes": "1,2", "succeededCount": 2}), false),
        (json!({"succeededIndexes": "7"}), false),
        (json!({"succeededCount": 2}), true),
        (json!({"succeededCount": 3}), false),
    ];
    for (rule, is_met) in cases {
        let finished_condition =
            if is_met { " is=SuccessCriteriaMet/SuccessPolicy release=a stop=a" } else { "" };
        let spec = indexed(json!({"successPolicy": {"rules": [rule]}}));
        check(
            spec,
            json!({"completedIndexes": "0,1"}),
            &[("a index=2", &format!("succeeded=2 done=0,1{finished_condition}"))],
        );
    }
}

#[test]
fn finalizers_go_from_pods_that_nothing_will_count() {
    let live = job(json!({}), json!({}));
    let mut deleted = live.clone();
    deleted["metadata"]["deletionTimestamp"] = json!(time(0));
    let delegated = job(json!({"managedBy": "example.com/queue"}), holding("Failed"));
    let cases = [
        (None, "a,b untracked", "check a"),
        (Some(live), "a,b namesake's", "check b"),
        (Some(job(json!({}), holding("Failed"))), "a,b untracked", "release a"),
        (Some(deleted), "a,b", "release=ab"),
        (Some(delegated), "a", "rest"),
        (None, "a ownerless", "release a"),
    ];
    for (job, list, expected) in cases {
        let controller = Jobs {
            gates: FeatureGates::default(),
            metrics: JobMetrics::new(&mut Default::default()),
            jobs: job.into_iter().map(object).collect(),
            pods: pods(list).into_iter().collect(),
            namespaces: Cache::default(),
        };
        let pod = &pods(list)[0].meta;
        let key = pod.controller_key(controller.jobs.resource()).unwrap_or(pod.key());
        let found = match controller.plan(&ReconcileRequest::new(key, time(NOW)), ()).unwrap() {
            Plan::ReleaseOrphans(_, pods) => format!("check {}", names(&pods)),
            Plan::Release(pods) => format!("release {}", names(&pods)),
            Plan::Sync(progress) => summary(&progress),
            Plan::Claim(_) => "claim".into(),
            Plan::Nothing => "rest".into(),
        };
        assert_eq!(found, expected, "{list}");
    }
}

#[test]
fn a_pod_gets_its_index_whatever_its_template() {
    let job = object::<Job>(json!({
        "metadata": {"name": "j".repeat(60)},
        "spec": {"template": {"metadata": {"finalizers": [JOB_TRACKING]}, "spec": {"containers": [7, {}]}}},
    }));
    let new = NewPod { index: Some(12), failures: Some(IndexFailures { counted: 1, ignored: 0 }) };
    let body = new.body(&job.meta, Template::of(&job).unwrap().pod(&job.meta));
    assert_eq!(body["metadata"]["generateName"], "j".repeat(54) + "-12-");
    assert_eq!(body["metadata"]["finalizers"], json!([JOB_TRACKING]));
    assert_eq!(body["metadata"]["annotations"], json!({COMPLETION_INDEX: "12", INDEX_FAILURES: "1"}));
    assert_eq!(body["spec"]["containers"][1]["env"][0]["name"], "JOB_COMPLETION_INDEX");
}

/// Reconciles stop at random writes, pods end at random, and released pods vanish at random.
#[test]
fn counts_are_exact_wherever_a_reconcile_is_interrupted() {
    for seed in 0..30 {
        let mut rng = StdRng::seed_from_u64(seed);
        let spec = json!({"completions": 8, "parallelism": 3, "backoffLimit": 999});
        let mut stored = job(if seed % 2 == 0 { spec } else { indexed(spec) }, json!({}));
        let (mut live, mut made, mut ends) = (Vec::<String>::new(), 0, [0, 0]);
        for request in 0.. {
            assert!(request < 999, "seed {seed} does not end");
            let plan = planned(stored.clone(), &live.join(","), None);
            let mut survives = std::iter::repeat_with(|| rng.random_bool(0.8)).take_while(|it| *it).fuse();
            for (pod, _) in plan.create.iter().zip(&mut survives) {
                made += 1;
                live.push(format!("p{made} index={}", pod.index.unwrap_or(0)));
            }
            if survives.next().is_some() {
                stored["status"] = json!(plan.status);
            }
            for (pod, _) in plan.release.iter().zip(&mut survives) {
                let prefix = format!("{} ", pod.meta.name);
                live.iter_mut().find(|it| it.starts_with(&prefix)).unwrap().push_str(" untracked");
            }
            assert!(plan.stop.is_empty(), "seed {seed}");
            if object::<Job>(stored.clone()).finished_condition().is_some() {
                break;
            }
            live.retain(|pod| !pod.contains("untracked") || rng.random_bool(0.5));
            for pod in live.iter_mut().filter(|pod| !pod.contains("exit")) {
                let code = rng.random_range(0..4);
                if let Some(count) = ends.get_mut(code) {
                    *count += 1;
                    pod.push_str(&format!(" exit={code}"));
                }
            }
        }
        let counted = (&stored["status"]["succeeded"], &stored["status"]["failed"]);
        assert_eq!((counted, ends[0]), ((&json!(8), &json!(ends[1])), 8), "seed {seed}");
    }
}

fn plan_in(minor: u16, job: Value, list: &str) -> Result<Plan, Error> {
    let (jobs, pods) = (Cache::from_iter([object(job)]), pods(list).into_iter().collect());
    let (gates, metrics) = (FeatureGates::default(), JobMetrics::new(&mut Default::default()));
    let controller = Jobs { jobs, pods, namespaces: Cache::default(), gates, metrics };
    let request = ReconcileRequest::new(controller.jobs.all()[0].meta.key(), time(NOW));
    controller.plan(&request.on(shoal_actors::KubernetesVersion::v1(minor)), ())
}

#[test]
fn from_1_36_suspension_clears_the_start_time() {
    for (minor, expected) in [(35, Some(time(0))), (36, None)] {
        let Ok(Plan::Sync(plan)) = plan_in(minor, job(json!({"suspend": true}), json!({})), "a") else {
            panic!()
        };
        assert_eq!(plan.status.start_time, expected);
    }
}

#[test]
fn an_unknown_mode_leaves_the_job_alone() {
    let job = job(json!({"completionMode": "Sharded"}), json!({}));
    assert!(plan_in(37, job.clone(), "a,b,c deleted").is_err_and(|it| it.is_terminal()));
    let deleted = merged(job, json!({"metadata": {"deletionTimestamp": time(0)}}));
    assert!(matches!(plan_in(37, deleted, "a,b deleted"), Ok(Plan::Release(pods)) if names(&pods) == "b"));
}

#[test]
fn an_unknown_policy_or_rule_ends_no_pod() {
    check(json!({"podReplacementPolicy": "Novel", "backoffLimit": 0}), json!({}), &[("a deleted=10,b", "")]);
    let fail_job = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}});
    for (action, operator) in [("Novel", "In"), ("Ignore", "Between")] {
        let rules =
            json!([{"action": action, "onExitCodes": {"operator": operator, "values": [1]}}, fail_job]);
        check(
            json!({"podFailurePolicy": {"rules": rules}}),
            json!({}),
            &[("a exit=1,b", "create=+ failed=a release=a")],
        );
    }
}
