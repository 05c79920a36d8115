use serde_json::{Value, json};

use shoal_actors::KubernetesVersion;

use super::plan::Repair;
use super::*;
use crate::apps::revision::tests::{child, pod_with, revision, workload};
use crate::apps::revision::{POD_LABEL, RevisionWrite};
use crate::features::Gate;
use crate::pods::template::Template;
use crate::testing::{merged, object, time};

fn set(spec: Value) -> Value {
    let usual = json!({"replicas": 3, "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {}}});
    merged(workload(), json!({"spec": merged(usual, spec), "status": {"currentRevision": "old"}}))
}

/// `ORDINAL REVISION`, and then any of `unready`, `fresh`, `leaving`, `foreign` or a phase.
fn pod(sketch: &str) -> Value {
    let words: Vec<_> = sketch.split(' ').collect();
    let name = format!("db-{}", words[0]);
    let own = json!({"metadata": {"labels": {POD_LABEL: words[1], identity::NAME_LABEL: name}}});
    pod_with(merged(child("StatefulSet", &name), own), &words[2..], |word| match word {
        "unlabelled" => Some(json!({"metadata": {"labels": {identity::NAME_LABEL: ""}}})),
        "foreign" => Some(json!({"metadata": {"ownerReferences": [{"uid": "other", "controller": true}]}})),
        _ => None,
    })
}

fn controller(set: Value, pods: &[&str], claims: Vec<Value>) -> StatefulSets {
    let revisions = [revision("older", 1, "older"), revision("old", 2, "old"), revision("new", 3, "new")];
    StatefulSets {
        sets: Cache::from_iter([object(set)]),
        pods: pods.iter().map(|it| object(pod(it))).collect(),
        claims: claims.into_iter().map(object).collect(),
        revisions: revisions.into_iter().map(object).collect(),
        gates: FeatureGates::default(),
    }
}

fn request(controller: &StatefulSets, second: i64) -> ReconcileRequest {
    ReconcileRequest::new(controller.sets.all()[0].meta.key(), time(second))
}

fn work_in(controller: &StatefulSets, request: &ReconcileRequest) -> PodPlan {
    match controller.plan(request, ()).unwrap() {
        Some(Plan::Pods(work)) => *work,
        other => panic!("{other:?}"),
    }
}

fn work(set: Value, pods: &[&str], claims: Vec<Value>) -> PodPlan {
    let controller = controller(set, pods, claims);
    work_in(&controller, &request(&controller, 100))
}

fn summary(PodPlan { steps, .. }: &PodPlan) -> String {
    let mut words: Vec<_> = steps.warnings.iter().map(|it| it.reason().to_owned()).collect();
    words.extend(steps.repairs.iter().map(|repair| match repair {
        Repair::Labels(ordinal, _) => format!("label {ordinal}"),
        Repair::Claim(_, claim) => format!("claim {}", claim.name),
        Repair::Owners { owners, .. } => {
            format!("owners {:?}", Vec::from_iter(owners.iter().map(|it| &it.uid))).replace('"', "")
        }
    }));
    for new_pod in &steps.create {
        words.extend(new_pod.claims.iter().map(|it| format!("claim {}", it.name)));
        words.push(format!("create {} {}", new_pod.ordinal, new_pod.revision.meta.name));
    }
    words.extend(steps.ended.iter().chain(&steps.delete).map(|pod| format!("delete {}", pod.meta.name)));
    words.join(", ")
}

fn check(spec: Value, cases: &[(&[&str], &str)]) {
    for (pods, expected) in cases {
        assert_eq!(summary(&work(set(spec.clone()), pods, vec![])), *expected, "{pods:?} under {spec}");
    }
}

#[test]
fn an_ordered_set_takes_one_step_when_all_before_are_available() {
    check(
        json!({"minReadySeconds": 10}),
        &[
            (&[], "create 0 new"),
            (&["0 new", "2 new"], "create 1 new"),
            (&["0 new unready"], ""),
            (&["0 new fresh"], ""),
            (&["0 new leaving"], ""),
            (&["0 new Failed", "1 new Failed"], "delete db-0"),
            (&["0 new", "1 new Succeeded", "2 new"], "delete db-1"),
            (&["0 new Failed leaving"], ""),
            (&["0 new foreign"], "PodNameTaken"),
            (&["0 new foreign leaving"], ""),
            (&["0 new unlabelled", "1 new", "2 new"], "label 0"),
        ],
    );
    check(
        json!({"replicas": 1}),
        &[
            (&["0 old", "9 old", "10 old"], "delete db-10"),
            (&["0 new unready", "1 new"], ""),
            (&["0 new", "1 new", "2 new leaving"], ""),
            (&["0 new", "1 new unready", "2 new"], "delete db-2"),
            (&["0 new", "1 new", "2 new unready"], "delete db-2"),
            (&["0 new", "1 new unready", "2 new unready"], ""),
        ],
    );
    check(
        json!({"replicas": 1, "ordinals": {"start": 5}}),
        &[(&["0 new"], "create 5 new"), (&["0 new", "5 new"], "delete db-0")],
    );
}

#[test]
fn a_parallel_set_waits_only_in_a_rollout() {
    check(
        json!({"podManagementPolicy": "Parallel"}),
        &[
            (&["1 new unready"], "create 0 new, create 2 new"),
            (
                &["0 new Failed", "1 new", "3 new", "4 new unready"],
                "create 2 new, delete db-0, delete db-4, delete db-3",
            ),
            (&["0 old", "1 old", "2 old unready"], "delete db-2"),
            (&["0 old", "1 old", "2 new unready"], ""),
            (&["0 old", "1 old", "2 old leaving"], ""),
            (&["1 old", "2 old"], "create 0 new"),
        ],
    );
}

#[test]
fn a_rollout_goes_down_from_the_top_to_the_partition() {
    check(
        json!({}),
        &[
            (&["0 old", "1 old", "2 old"], "delete db-2"),
            (&["0 old", "1 old", "2 new"], "delete db-1"),
            (&["0 old", "1 old", "2 new unready"], ""),
            (&["0 new", "1 new", "2 new"], ""),
        ],
    );
    let partition =
        |at: i32| json!({"ordinals": {"start": 4}, "updateStrategy": {"rollingUpdate": {"partition": at}}});
    check(
        partition(2),
        &[
            (&["4 old", "5 old", "6 old"], "delete db-6"),
            (&["4 old", "5 old", "6 new"], ""),
            (&["4 old", "6 new"], "create 5 old"),
            (&["4 old", "5 old"], "create 6 new"),
        ],
    );
    check(partition(i32::MAX), &[(&["4 old", "5 old", "6 old"], "")]);
    check(
        json!({"updateStrategy": {"rollingUpdate": null}}),
        &[(&["0 old", "1 old"], "create 2 new"), (&["1 old", "2 new"], "create 0 old")],
    );
    check(
        json!({"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}),
        &[(&["0 old", "1 old", "2 old unready"], ""), (&["1 old", "2 old"], "create 0 new")],
    );
}

#[test]
fn a_pod_of_a_reverted_template_is_kept_and_named() {
    let work = work(set(json!({})), &["0 new", "1 new", "2 bad unready"], vec![]);
    assert_eq!(summary(&work), "RolloutBlocked");
    assert!(work.steps.warnings[0].message().contains("delete pod db-2"));
}

#[test]
fn a_huge_replica_count_costs_a_bounded_reconcile() {
    let parallel = |replicas: i32| json!({"replicas": replicas, "podManagementPolicy": "Parallel", "ordinals": {"start": i32::MAX}});
    check(parallel(i32::MAX), &[(&["2147483647 new"], "TooManyReplicas, create 2147483648 new")]);
    assert_eq!(work(set(parallel(100_000)), &[], vec![]).steps.create.len(), 500);
}

#[test]
fn a_pod_that_keeps_ending_is_replaced_ever_later() {
    let controller = controller(set(json!({})), &["0 new Failed"], vec![]);
    let mut failed_pod_backoff = work_in(&controller, &request(&controller, 0)).failed_pod_backoff;
    let mut replaced = Vec::new();
    for second in 0..100 {
        let work = work_in(&controller, &request(&controller, second).remembering(failed_pod_backoff));
        assert_eq!(work.failed_pod_backoff.due.is_some(), work.steps.ended.is_empty());
        replaced.extend(work.steps.ended.iter().map(|_| second));
        failed_pod_backoff = work.failed_pod_backoff;
    }
    assert_eq!(replaced, [1, 3, 7, 15, 31, 61, 91]);
}

#[test]
fn claims_follow_the_retention_policy() {
    let owner = |kind: &str, name: &str, uid: &str| {
        let version = if kind == "Pod" { "v1" } else { "apps/v1" };
        json!({"ownerReferences": [{"apiVersion": version, "kind": kind, "name": name, "uid": uid, "controller": true}]})
    };
    let (by_set, by_pod, nobody) =
        (owner("StatefulSet", "db", "set"), owner("Pod", "db-0", "db-0"), json!({}));
    let (remember, on_delete, on_scale, both) =
        (["Retain"; 2], ["Delete", "Retain"], ["Retain", "Delete"], ["Delete"; 2]);
    let cases: [(_, _, &[&str], _, _); _] = [
        (remember, 1, &[], None, "claim data-db-0, create 0 new"),
        (remember, 1, &[], Some(nobody.clone()), "create 0 new"),
        (remember, 1, &[], Some(json!({"deletionTimestamp": time(0)})), "FailedCreate"),
        (remember, 1, &["0 new Pending"], None, "claim data-db-0"),
        (remember, 1, &["0 new"], None, ""),
        (remember, 1, &["0 new"], Some(by_set.clone()), "owners []"),
        (remember, 0, &["0 new"], Some(nobody.clone()), "delete db-0"),
        (on_delete, 1, &["0 new"], Some(nobody.clone()), "owners [set]"),
        (on_delete, 0, &["0 new"], Some(by_set.clone()), "delete db-0"),
        (on_delete, 1, &["0 new"], Some(owner("StatefulSet", "db", "earlier")), ""),
        (on_delete, 1, &[], Some(owner("Backup", "x", "x")), "ConflictingController, create 0 new"),
        (on_scale, 0, &["0 new"], Some(owner("Backup", "x", "x")), "delete db-0"),
        (on_scale, 0, &["0 new"], Some(nobody.clone()), "owners [db-0], delete db-0"),
        (on_scale, 1, &["0 old"], Some(nobody), "delete db-0"),
        (on_scale, 1, &["0 new leaving"], Some(by_pod.clone()), "owners []"),
        (on_scale, 1, &[], Some(by_pod.clone()), ""),
        (both, 0, &["0 new"], Some(by_set), "owners [db-0], delete db-0"),
        (both, 1, &["0 new Failed"], Some(by_pod), "owners [set], delete db-0"),
    ];
    for (policy, replicas, pods, claim, expected) in cases {
        let spec = json!({
            "replicas": replicas, "volumeClaimTemplates": [{"metadata": {"name": "data"}}],
            "persistentVolumeClaimRetentionPolicy": {"whenDeleted": policy[0], "whenScaled": policy[1]},
        });
        let claims =
            claim.iter().map(|it| json!({"metadata": merged(json!({"name": "data-db-0"}), it.clone())}));
        assert_eq!(
            summary(&work(set(spec), pods, claims.collect())),
            expected,
            "{policy:?} {pods:?} {claim:?}"
        );
    }
}

#[test]
fn status_counts_pods_and_completes_a_rollout() {
    let midway =
        work(set(json!({"minReadySeconds": 10})), &["0 old", "1 old leaving", "2 new fresh"], vec![]);
    let status = &midway.status;
    assert_eq!([status.replicas, status.ready_replicas, status.available_replicas], [3, 3, 2]);
    assert_eq!((status.current_replicas, status.updated_replicas, &*status.current_revision), (1, 1, "old"));
    assert_eq!(midway.requeue, Some(time(105)));
    let done = work(set(json!({})), &["0 new", "1 new", "2 new"], vec![]).status;
    assert_eq!((done.current_replicas, &*done.current_revision), (3, "new"));
    let on_delete = set(json!({"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}));
    for (last, expected) in [("2 old", "old"), ("2 new unready", "old"), ("2 new", "new")] {
        let status = work(on_delete.clone(), &["0 new", "1 new", last], vec![]).status;
        assert_eq!(status.current_revision, expected, "{last}");
    }
}

#[test]
fn only_unused_revisions_are_pruned() {
    for (limit, pod, expected) in
        [(0, "0 new", Some("older")), (0, "0 older", None), (1, "0 new", None), (-1, "0 new", None)]
    {
        let revision_writes =
            work(set(json!({"revisionHistoryLimit": limit})), &[pod], vec![]).steps.revision_writes;
        let pruned = expected.map(|name| RevisionWrite::Delete(object(revision(name, 1, name))));
        assert_eq!(revision_writes, Vec::from_iter(pruned), "{limit} {pod}");
    }
}

#[test]
fn a_terminating_set_only_updates_its_status() {
    let set = merged(set(json!({})), json!({"metadata": {"deletionTimestamp": time(0)}}));
    let work = work(set, &["0 old", "7 old"], vec![]);
    assert_eq!((summary(&work).as_str(), work.status.replicas), ("", 2));
}

#[test]
fn a_pod_with_another_name_is_released() {
    for sketch in ["01 new", "x new", "a-0 new"] {
        let controller = controller(set(json!({})), &[sketch], vec![]);
        let plan = controller.plan(&request(&controller, 0), ()).unwrap();
        assert!(matches!(plan, Some(Plan::Claim(claims)) if claims.release.len() == 1), "{sketch}");
    }
}

#[test]
fn a_claim_displaces_the_volume_of_its_name() {
    let set = object(set(json!({"volumeClaimTemplates": [{"metadata": {"name": "data"}}]})));
    let template =
        Template(json!({"spec": {"volumes": [{"name": "tmp"}, {"name": "data", "emptyDir": {}}]}}));
    let expected =
        json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data-db-4"}}, {"name": "tmp"}]);
    assert_eq!(identity::pod(&set, 4, &template, &"new".into())["spec"]["volumes"], expected);
}

fn work_with(gate: Gate, minor: u16, set: Value, pods: &[&str]) -> PodPlan {
    let controller =
        StatefulSets { gates: FeatureGates::default().with(gate, true), ..controller(set, pods, vec![]) };
    work_in(&controller, &request(&controller, 100).on(KubernetesVersion::v1(minor)))
}

#[test]
fn max_unavailable_bounds_what_a_rollout_takes_down() {
    let (old, broken) = (["0 old", "1 old", "2 old"], ["0 old", "1 old unready", "2 old"]);
    let cases: [(_, _, _, &[&str], _); _] = [
        ("OrderedReady", json!(2), 34, &old, "delete db-2, delete db-1"),
        ("OrderedReady", json!("99%"), 37, &old, "delete db-2, delete db-1"),
        ("OrderedReady", json!("1%"), 37, &old, "delete db-2"),
        ("OrderedReady", json!(2), 37, &["0 old", "1 old", "2 new unready"], ""),
        ("Parallel", json!(2), 34, &["0 old", "1 old", "2 new unready"], "delete db-1"),
        ("Parallel", json!(2), 37, &["0 old", "1 old leaving", "2 new unready"], ""),
        ("Parallel", json!(1), 36, &broken, ""),
        ("Parallel", json!(1), 37, &broken, "delete db-1"),
        ("Parallel", json!(2), 37, &broken, "delete db-1, delete db-2"),
    ];
    for (policy, limit, minor, pods, expected) in cases {
        let spec = json!({"podManagementPolicy": policy, "updateStrategy": {"rollingUpdate": {"maxUnavailable": limit}}});
        let work = work_with(Gate::MaxUnavailableStatefulSet, minor, set(spec), pods);
        assert_eq!(summary(&work), expected, "{policy} {limit} {minor} {pods:?}");
    }
    let bounded = |partition| json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 3, "partition": partition}}});
    check(bounded(0), &[(&old, "delete db-2")]);
    assert_eq!(
        summary(&work_with(Gate::MaxUnavailableStatefulSet, 37, set(bounded(2)), &old)),
        "delete db-2"
    );
}

#[test]
fn recreate_makes_no_pod_until_all_old_ones_are_gone() {
    let strategy = |kind| json!({"updateStrategy": {"type": kind, "rollingUpdate": null}});
    let begun = json!({"status": {"conditions": [{"type": "Progressing", "status": "True"}]}});
    let cases: [(&[&str], _, _); _] = [
        (
            &["0 old", "1 old unready", "2 new", "5 old"],
            "delete db-0, delete db-1, delete db-5",
            "Deleting old",
        ),
        (&["1 old leaving"], "", "Deleting old"),
        (&[], "create 0 new", "Waiting for new"),
        (&["0 new", "1 new", "2 new"], "", "All pods recreated"),
    ];
    for (pods, expected, message) in cases {
        let work = work_with(
            Gate::StatefulSetRecreateStrategy,
            37,
            merged(set(strategy("Recreate")), begun.clone()),
            pods,
        );
        assert_eq!(summary(&work), expected, "{pods:?}");
        assert!(
            work.status.conditions.get("Progressing").unwrap().message.as_ref().unwrap().starts_with(message)
        );
    }
    for kind in ["Recreate", "Novel"] {
        let cases: [(&[&str], _); _] = [
            (&["0 old", "1 old", "2 old"], "UnknownStrategy"),
            (&["0 old", "2 old"], "UnknownStrategy, create 1 new"),
        ];
        check(strategy(kind), &cases);
    }
}
