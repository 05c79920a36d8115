use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::runtime::reflector::ObjectRef;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;

use crate::api::Verb;
use crate::runtime::Error;

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Widget", namespaced, status = "Status")]
struct Spec {
    parts: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    conditions: Vec<Condition>,
}

type Planner<K> = fn(&K, &mut Plan<K>) -> Result<(), Error>;

struct Of<K: Typed>(fn(&mut Declarations<K>), Planner<K>);

impl<K: Typed> Reconciler for Of<K> {
    type Object = K;

    fn declare(&self, uses: &mut Declarations<K>) {
        self.0(uses);
    }

    fn plan(&self, object: &K, plan: &mut Plan<K>) -> Result<(), Error> {
        self.1(object, plan)
    }
}

fn trial(declare: fn(&mut Declarations<Widget>), plan: Planner<Widget>) -> ReconcilerTest<Of<Widget>> {
    ReconcilerTest::new(Of(declare, plan), Widget::new("w", Spec { parts: vec!["a".into(), "b".into()] }))
}

fn object<T: Typed>(metadata: Value) -> T {
    serde_json::from_value(json!({"metadata": metadata})).unwrap()
}

fn named<T: Typed>(name: &str) -> T {
    object(json!({"name": name}))
}

#[test]
fn a_mistake_is_refused_with_its_fix_and_writes_nothing() {
    let cases: [(Planner<Widget>, &str); 10] = [
        (|_, plan| plan.own(named::<Secret>("a")).map(drop), "lacks `uses.owns::<Secret>()`"),
        (|_, plan| plan.get::<Pod>("a").map(drop), "lacks `uses.reads::<Pod>()`"),
        (
            |_, plan| plan.view().find::<Widget>("by", "a").map(drop),
            "lacks `uses.index::<Widget>(\"by\", ..)`",
        ),
        (|it, plan| plan.delete(it), "lacks `uses.requires::<Widget>(&[Verb::DELETE])`"),
        (|it, plan| plan.update(it, |it| it.spec.parts.clear()), "(&[Verb::UPDATE])"),
        (|_, plan| Ok(_ = plan.status()), "lacks `uses.status()`"),
        (|_, plan| plan.own(ConfigMap::default()).map(drop), "needs a name"),
        (|_, plan| plan.own(named::<Namespace>("a")).map(drop), "outside its namespace"),
        (
            |_, plan| plan.own::<ConfigMap>(object(json!({"name": "a", "namespace": "b"}))).map(drop),
            "outside",
        ),
        (|_, plan| (0..2).try_for_each(|_| plan.own(named::<ConfigMap>("a")).map(drop)), "twice"),
    ];
    for (plan, expected) in cases {
        let outcome = trial(|uses| _ = uses.owns::<ConfigMap>().owns::<Namespace>(), plan).plan();
        let error = outcome.error.expect(expected);
        assert!(error.is_terminal() && error.to_string().contains(expected), "{error}");
        assert_eq!(outcome.writes, [""; 0], "{expected}");
    }
}

#[test]
fn children_are_written_only_when_they_differ_and_pruned_only_if_ours() {
    let mut trial = trial(
        |uses| _ = uses.owns::<ConfigMap>(),
        |widget, plan| {
            plan.prune::<ConfigMap>()?;
            for part in &widget.spec.parts {
                let data = Some(widget.spec.parts.iter().map(|it| (it.clone(), "x".into())).collect());
                plan.own(ConfigMap { data, ..named(part) })?;
            }
            Ok(())
        },
    );
    assert_eq!(trial.plan().writes, ["create ConfigMap default/a", "create ConfigMap default/b"]);
    assert!(trial.edit("a", |it: &mut ConfigMap| _ = it.labels_mut().insert("theirs".into(), "x".into())));
    assert_eq!(trial.plan().writes, [""; 0]);
    trial.edit("b", |it: &mut ConfigMap| it.data = Some(BTreeMap::new()));
    assert_eq!(trial.plan().writes, ["update ConfigMap default/b"]);

    // Another controller's child of the same owner.
    let owners = trial.get::<ConfigMap>("a").unwrap().metadata.owner_references;
    trial.given::<ConfigMap>(&object(json!({"name": "theirs", "ownerReferences": owners})));
    trial.edit("w", |it: &mut Widget| _ = it.spec.parts.pop());
    assert_eq!(trial.plan().writes, ["update ConfigMap default/a", "delete ConfigMap default/b"]);

    assert!(!trial.given(&named::<ConfigMap>("taken")));
    trial.edit("w", |it: &mut Widget| it.spec.parts = vec!["taken".into()]);
    let Outcome { writes, error, .. } = trial.plan();
    assert_eq!(
        error.unwrap().to_string(),
        "ConfigMap default/taken exists, and does not belong to Widget default/w"
    );
    assert_eq!(writes, [""; 0]);
}

#[test]
fn the_status_has_its_observed_generation_and_transition_times() {
    let mut trial = trial(
        |uses| _ = uses.status(),
        |widget, plan| match widget.spec.parts.first().map(String::as_str) {
            Some("terminal") => Err(Error::new("é".repeat(5000)).terminal()),
            Some("retry") => Err(Error::new("later")),
            part => {
                plan.condition("Ready", part.is_some(), "Parts", "");
                Ok(())
            }
        },
    );
    // The first part; then observedGeneration, the second of Ready's last transition, and Stalled.
    let steps = [
        (Some("a"), 2, 0, false),
        (Some("b"), 3, 0, false),
        (Some("retry"), 3, 0, false),
        (Some("terminal"), 5, 0, true),
        (None, 6, 4, false),
    ];
    for (second, (part, generation, since, stalled)) in (0..).zip(steps) {
        trial.set_now(Timestamp::from_second(second).unwrap());
        trial.edit("w", |it: &mut Widget| it.spec.parts = Vec::from_iter(part.map(Into::into)));
        trial.plan();
        assert_eq!(trial.object().status.unwrap().observed_generation, generation, "{part:?}");
        assert_eq!(trial.condition("Ready").unwrap().last_transition_time.0.as_second(), since, "{part:?}");
        assert_eq!(
            trial.condition("Stalled").map(|it| it.message.len()),
            stalled.then_some(1024),
            "{part:?}"
        );
        assert_eq!(trial.plan().writes, [""; 0], "{part:?}");
    }
}

#[test]
fn references_mappings_and_indexes_follow_changes() {
    let mut trial = trial(
        |uses| {
            uses.refers_to::<Secret>(|widget| widget.spec.parts.clone());
            uses.index::<Widget>("part", |widget| widget.spec.parts.clone());
            uses.watches::<Pod>(|pod, view| {
                Ok(view
                    .find::<Widget>("part", &pod.name_any())?
                    .iter()
                    .map(|it| ObjectRef::from_obj(&**it))
                    .collect())
            });
        },
        |_, _| Ok(()),
    );
    let triggers = |trial: &mut ReconcilerTest<_>| {
        ["a", "c"].map(|name| [trial.given(&named::<Secret>(name)), trial.given(&named::<Pod>(name))])
    };
    assert_eq!(triggers(&mut trial), [[true; 2], [false; 2]]);
    assert!(!trial.given::<Secret>(&object(json!({"name": "a", "namespace": "other"}))));
    trial.edit("w", |it: &mut Widget| it.spec.parts = vec!["c".into()]);
    assert_eq!(triggers(&mut trial), [[false; 2], [true; 2]]);
}

#[test]
fn a_built_in_object_is_edited_in_place() {
    let declare =
        |uses: &mut Declarations<Pod>| _ = uses.requires::<Pod>(&[Verb::UPDATE, Verb::UPDATE_STATUS]);
    let plan: Planner<Pod> = |pod, plan| {
        plan.update(pod, |pod| {
            pod.labels_mut().insert("seen".into(), "yes".into());
            pod.status.get_or_insert_default().message = Some("seen".into());
        })
    };
    let mut trial = ReconcilerTest::new(Of(declare, plan), named("p"));
    assert_eq!(trial.plan().writes, ["update Pod default/p", "update the status of Pod default/p"]);
    assert_eq!(trial.plan().writes, [""; 0]);
    assert_eq!(trial.object().labels()["seen"], "yes");
}
