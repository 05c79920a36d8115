use serde_json::{Value, json};
use shoal_actors::Absent;

use super::orphaned::OrphaningRecord;
use super::plan::OwnerState::*;
use super::*;
use crate::patch::FinalizerEdit;
use crate::testing::{object, time};
use crate::views::pod::Pod;

/// `NAME`, then any of: `<OWNER`, `<!OWNER` for a blocking reference, `+FINALIZER`, `@NAMESPACE`, and
/// `dying`. An object's UID is its name.
fn meta(text: &str) -> Meta {
    let words: Vec<_> = text.split(' ').collect();
    let marked = |mark| words.iter().filter_map(move |word| word.strip_prefix(mark));
    let owner = |word: &str| {
        let name = word.trim_start_matches('!');
        json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": name, "blockOwnerDeletion": name != word})
    };
    let finalizer = |word| if word == "fg" { "foregroundDeletion" } else { word };
    let metadata = json!({
        "name": words[0], "uid": words[0], "namespace": marked('@').next().unwrap_or("a"),
        "ownerReferences": marked('<').map(owner).collect::<Value>(),
        "finalizers": marked('+').map(finalizer).collect::<Value>(),
        "deletionTimestamp": words.contains(&"dying").then(|| time(0)),
    });
    object::<Pod>(json!({"metadata": metadata})).meta.clone()
}

fn cache(objects: &[&str]) -> MetadataCache {
    objects.iter().map(|text| meta(text)).collect()
}

fn describe(plan: Plan) -> String {
    let steps = plan.steps.iter().map(|step| match step {
        Step::Delete { dependent, propagation, .. } => format!("delete {} {propagation:?}", dependent.name),
        Step::SetOwners(object, owners) => {
            format!("{} owned by {:?}", object.name, owners.iter().map(|it| &it.name).collect::<Vec<_>>())
        }
        Step::Release(owner, gc_finalizer) => format!(
            "{} held by {:?}",
            owner.name,
            FinalizerEdit::Remove(gc_finalizer.finalizer()).edited(&owner.finalizers)
        ),
        Step::Warn(object, _) => format!("warn {}", object.name),
    });
    steps.chain(plan.requeue_after.map(|_| "again".into())).collect::<Vec<_>>().join("; ").replace('"', "")
}

#[test]
fn a_dependent_is_deleted_only_when_no_owner_can_be_alive() {
    let gone = || Gone(Absent::assumed());
    let cases: &[(&str, &[OwnerState], &[&str], &str)] = &[
        // The dependent, its owners as read live, other cached objects, and the plan.
        ("d <o", &[gone()], &[], "delete d Background"),
        ("d <o", &[Unknown], &[], "again"),
        ("d <o", &[Orphaning], &[], "d owned by []"),
        ("d <o <p", &[Orphaning, gone()], &[], "d owned by []"),
        ("d <o <!p", &[Orphaning, Waiting], &[], "d owned by []"),
        ("d <o <p", &[Orphaning, Alive], &["p"], "d owned by [p]"),
        ("d <o", &[Alive], &["o"], ""),
        ("d <o", &[Alive], &[], "again"),
        ("d", &[], &[], ""),
        ("d <o <p", &[gone(), Alive], &["p"], "d owned by [p]"),
        ("d <!o <p", &[Waiting, Alive], &["p"], "d owned by [p]"),
        ("d <o <p", &[gone(), Unknown], &[], "again"),
        ("d <o <p", &[gone(), OutOfScope], &[], "warn d"),
        ("d <o", &[gone()], &["o @b"], "warn d; delete d Background"),
        ("d <o", &[gone()], &["o"], "delete d Background"),
        ("d <!o", &[Waiting], &[], "delete d Background"),
        ("d <!o", &[Waiting], &["child <d"], "delete d Foreground"),
        ("d <o", &[gone()], &["child <d"], "delete d Background"),
        ("d <o +orphan", &[gone()], &["child <d"], "delete d Orphan"),
        ("d <o +fg", &[gone()], &[], "delete d Foreground"),
    ];
    for (dependent, owners, others, expected) in cases {
        let facts = Facts::PossibleGarbage { dependent: meta(dependent), owners: owners.to_vec() };
        assert_eq!(
            describe(plan::plan(facts, &cache(others), time(0))),
            *expected,
            "{dependent} {owners:?} {others:?}"
        );
    }
}

#[test]
fn a_finalizer_is_removed_only_when_caught_up_caches_show_no_reason_to_wait() {
    let cases: &[(&[&str], bool, &str)] = &[
        // The owner and other objects, whether the caches caught up, and the plan.
        (&["o dying +orphan +mine"], true, "o held by [mine]"),
        (&["o dying +orphan"], false, "again"),
        (&["o dying +orphan", "late <o <p"], true, "late owned by [p]"),
        (&["o dying +orphan", "d <o dying"], false, "d owned by []"),
        (&["o dying +orphan", "stranger <o @b"], true, "o held by []"),
        (&["o dying +fg", "d <!o dying"], true, ""),
        (&["o dying +fg", "d <o"], true, "o held by []"),
        (&["o dying +fg", "d <!o dying +fg", "e <!d"], true, ""),
        (&["o <!o dying +fg"], true, "o held by []"),
        (&["o <!e dying +fg", "d <!o dying +fg", "e <!d dying +fg"], true, "o held by []"),
        (&["o <e dying +fg", "d <!o dying +fg", "e <!d dying +fg"], true, ""),
        (&["o <!d dying +fg", "d <!o dying +fg", "outsider <!o"], true, ""),
    ];
    for (objects, caught_up, expected) in cases {
        let owner = meta(objects[0]);
        let facts =
            Facts::Waiting { gc_finalizer: GcFinalizer::of(&owner).unwrap(), owner, caught_up: *caught_up };
        assert_eq!(describe(plan::plan(facts, &cache(objects), time(0))), *expected, "{objects:?}");
    }
}

#[test]
fn only_changes_that_can_matter_trigger_keys() {
    let cases: &[(&str, &str, &[&str], &str)] = &[
        // An object before and after, the other objects, and the keys triggered.
        ("", "d <o", &["o"], ""),
        ("", "d <o", &[], "d"),
        ("", "d <o", &["o @b"], "d"),
        ("", "d <o", &["o dying +fg"], "d"),
        ("", "o dying +orphan", &[], "o"),
        ("d <o", "d <o +mine", &[], ""),
        ("o", "", &["d <o", "stranger <o @b"], "d"),
        ("o", "o dying +mine", &["d <o"], ""),
        ("o", "o dying +fg", &["d <o"], "o d"),
        ("d <!o", "", &["o dying +fg"], "o"),
        ("d <!o", "d", &["o dying +orphan"], "o"),
        ("d <!o", "", &["o"], ""),
    ];
    for (old, new, others, expected) in cases {
        let [before, after] = [old, new].map(|text| (!text.is_empty()).then(|| meta(text)));
        let mut keys = Vec::new();
        triggers(&Change::new(before.as_ref(), after.as_ref()), &cache(others), &mut keys);
        let names: Vec<_> = keys.iter().map(|key| key.name.as_str()).collect();
        assert_eq!(names.join(" "), *expected, "{old} -> {new} {others:?}");
    }
}

#[test]
fn deep_chains_long_cycles_and_many_dependents_are_planned_in_bounded_steps() {
    const SIZE: usize = 1000;
    let chain = || (1..SIZE).map(|at| format!("{at} <!{} dying +fg", at - 1));
    let release = |name: &str, cache: &MetadataCache| {
        let owner = cache.at(&meta(name).key()).unwrap();
        plan::plan(
            Facts::Waiting { gc_finalizer: GcFinalizer::of(&owner).unwrap(), owner, caught_up: true },
            cache,
            time(0),
        )
    };
    for (root, expected) in [("0 dying +fg", ""), ("0 <!999 dying +fg", "998 held by []")] {
        let cache = chain().chain([root.into()]).map(|text| meta(&text)).collect();
        assert_eq!(describe(release("998", &cache)), expected);
    }
    let family: MetadataCache =
        (0..SIZE).map(|at| meta(&format!("{at} <!o"))).chain([meta("o dying +orphan")]).collect();
    assert_eq!(release("o", &family).steps.len(), crate::lifecycle::BURST);
    assert_eq!(plan::waits_for(&meta("o"), GcFinalizer::Foreground, &family).len(), 1);
}

#[test]
fn a_full_record_keeps_the_newest_owners_and_those_with_dependents() {
    let mut stored = OrphaningRecord { owners: (0..400).map(|uid| uid.to_string().into()).collect() };
    stored.prune(&cache(&["late <7", "elsewhere <300 @b", "7"]));
    let kept = Vec::from_iter(stored.owners.iter().map(|uid| uid.parse::<usize>().unwrap()));
    assert_eq!(kept, Vec::from_iter([7, 300].into_iter().chain(350..400)));
}

/// Every later version must read this record, and write one that this version reads.
#[test]
fn the_golden_record_round_trips() {
    let text = include_str!("../../../tests/golden/orphaning-owners.json").trim_end();
    let stored = OrphaningRecord { owners: vec!["6f1c2d3e-0000-4000-8000-000000000003".into()] };
    assert_eq!(serde_json::from_str::<OrphaningRecord>(text).unwrap(), stored);
    assert_eq!(serde_json::to_string(&stored).unwrap(), text);
}
