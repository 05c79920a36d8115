use serde_json::Value;
use shoal_actors::{Kind, KubernetesVersion};

use super::*;
use crate::testing::{merged, object, time};

fn migration(name: &str, created: i64, holding: &[&str]) -> Value {
    let conditions = Vec::from_iter(
        holding.iter().map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": time(0)})),
    );
    json!({
        "metadata": {"name": name, "creationTimestamp": time(created)},
        "spec": {"resource": {"group": "x.io", "resource": "flocks"}},
        "status": {"conditions": conditions},
    })
}

/// A CRD of generation 2, which the migration of that name marked at `marked_at`.
fn crd(marked_by: &str, marked_at: i64) -> Object<Crd> {
    let message = format!("Migration {marked_by} is running");
    let mark = json!({"type": "StorageMigrating", "status": "True", "message": message, "observedGeneration": marked_at});
    let versions = json!([{"name": "v1"}, {"name": "v2", "storage": true}]);
    let status = json!({"conditions": [{"type": "Established", "status": "True"}, mark]});
    Object::from_json(&json!({"metadata": {"name": "flocks.x.io", "generation": 2}, "spec": {"versions": versions}, "status": status})).unwrap()
}

fn progress(done: usize, refusal: Option<&str>) -> Option<Progress> {
    let objects = [object::<Migration>(migration("any", 0, &[])).meta.clone()].into();
    Some(Progress { migration: Uid::default(), objects, done, refusal: refusal.map(Into::into) })
}

fn step(
    holding: &[&str],
    resource: Lookup,
    crd: Option<Object<Crd>>,
    progress: Option<Progress>,
    second: i64,
) -> String {
    let migration = object(migration("m", 0, holding));
    let settles_at = plan::settles_at(&migration, crd.as_ref(), time(second));
    let facts = Facts { migration, resource, crd, settles_at, list_version: Some("7".into()), progress };
    match plan::plan(facts, FeatureGates::default().at(KubernetesVersion::v1(37)), time(second)) {
        Step::AwaitDiscovery | Step::AwaitCrd(_) => "wait".into(),
        Step::Rewrite(_) => "rewrite".into(),
        Step::Report { crd, status, .. } => {
            let mut words = Vec::from_iter(
                status.conditions.iter().filter(|it| it.holds()).map(|it| it.kind.to_string()),
            );
            words.extend(status.resource_version);
            if let Some((_, status)) = crd {
                assert_eq!(status["conditions"][0]["type"], "Established");
                words.push(
                    format!("{} {}", status["conditions"][1]["reason"], status["storedVersions"])
                        .replace('"', ""),
                );
            }
            words.join(" ")
        }
    }
}

fn served() -> Lookup {
    Lookup::Served(Migration::resource())
}

#[test]
fn a_migration_succeeds_only_when_every_object_is_done() {
    let running: &[_] = &["Running"];
    let cases = [
        (&[][..], served(), None, 0, "Running"),
        (running, served(), None, 0, "Running 7"),
        (running, served(), progress(0, None), 0, "rewrite"),
        (running, served(), progress(1, None), 0, "Succeeded"),
        (running, served(), progress(0, Some("denied")), 0, "Failed"),
        (&[], Lookup::Missing, None, 59, "wait"),
        (&[], Lookup::Missing, None, 60, "Failed"),
        (running, Lookup::Unavailable, progress(1, None), 900, "wait"),
        (&[], Lookup::Unsuitable(Migration::resource()), None, 0, "Failed"),
        (&["Running", "Succeeded"], Lookup::Missing, None, 900, "Succeeded"),
    ];
    for (holding, resource, progress, second, expected) in cases {
        let case = format!("{holding:?} {resource:?} {progress:?}");
        assert_eq!(step(holding, resource, None, progress, second), expected, "{case}");
    }
    assert!(
        plan::is_lasting(Failure::Refused, "denied")
            && !plan::is_lasting(Failure::Refused, "failed calling webhook")
    );
    assert!(!plan::is_lasting(Failure::NotOwner, "") && !plan::is_lasting(Failure::ServerError, ""));
}

#[test]
fn stored_versions_are_trimmed_only_after_a_success_under_an_unchanged_crd() {
    assert_eq!(step(&[], served(), Some(crd("other", 1)), None, 0), "Running MigrationRunning null");
    assert_eq!(
        [9, 10].map(|second| step(&["Running"], served(), Some(crd("m", 2)), None, second)),
        ["wait", "Running 7"]
    );
    let cases = [
        (crd("m", 2), progress(1, None), "Succeeded MigrationSucceeded [v2]"),
        (crd("m", 1), progress(1, None), "Succeeded MigrationSucceeded null"),
        (crd("other", 2), progress(1, None), "Succeeded"),
        (crd("m", 2), progress(0, Some("denied")), "Failed MigrationFailed null"),
    ];
    for (crd, progress, expected) in cases {
        assert_eq!(step(&["Running"], served(), Some(crd), progress, 0), expected);
    }
}

#[test]
fn the_migrations_of_one_resource_take_turns() {
    let elsewhere =
        merged(migration("a", 0, &["Running"]), json!({"spec": {"resource": {"resource": "herds"}}}));
    let cases = [
        (migration("a", 0, &[]), false),
        (migration("a", 9, &[]), true),
        (migration("a", 9, &["Running"]), false),
        (migration("a", 0, &["Failed"]), true),
        (elsewhere, true),
    ];
    for (other, expected) in cases {
        let own = object::<Migration>(migration("m", 5, &[]));
        let migrator = Migrator {
            migrations: [object(other.clone()), own.clone()].into_iter().collect(),
            ..Migrator::default()
        };
        assert_eq!(migrator.is_due(&own), expected, "{other}");
    }
}

#[test]
fn an_object_that_was_written_since_the_start_is_left_out() {
    let begun =
        object::<Migration>(merged(migration("m", 0, &[]), json!({"status": {"resourceVersion": "7"}})));
    let at = |version| {
        object::<Migration>(json!({"metadata": {"name": "o", "resourceVersion": version}})).meta.clone()
    };
    assert_eq!(*plan::outdated(&begun, false, vec![at("7"), at("8")]), [at("7")]);
    assert_eq!(*plan::outdated(&begun, true, vec![at("8")]), [at("8")]);
}
