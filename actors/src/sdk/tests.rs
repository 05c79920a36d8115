use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::core::PartialObjectMeta;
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

/// Owns one ConfigMap, whose options are the parts.
fn own_parts(widget: &Widget, plan: &mut Plan<Widget>) -> Result<(), Error> {
    let options =
        widget.spec.parts.iter().fold(ChildOptions::default(), |options, part| match part.as_str() {
            "once" => options.create_once(),
            "outlive" => options.outlive_owner(),
            "adopt" => options.adopt(),
            "any" => options.adopt_any(),
            _ => options,
        });
    plan.own_with(ConfigMap { data: Some([("a".into(), "wanted".into())].into()), ..named("c") }, options)?;
    plan.prune::<ConfigMap>()
}

#[test]
fn an_existing_object_is_taken_only_if_it_is_ours_or_may_be_adopted() {
    let reference = |uid, controller| json!([{"apiVersion": "example.com/v1", "kind": "Widget", "name": "w", "uid": uid, "controller": controller}]);
    let (ours, earlier) = (reference("Widget default/w", true), reference("earlier", true));
    let by_name =
        |name: &str| json!({"annotations": {"shoal.dev/owner": format!("Widget.example.com/{name}")}});
    // What is there and the options; then the writes, and whether it ends with a reference to the owner.
    let cases = [
        (json!({}), "", None),
        (json!({}), "adopt", None),
        (json!({"annotations": {"shoal.dev/applied": "other 0"}}), "adopt", None),
        (json!({"annotations": {"shoal.dev/applied": "trial 0"}}), "", None),
        (json!({"annotations": {"shoal.dev/applied": "trial 0"}}), "adopt", Some(("adopt update", true))),
        (json!({}), "once outlive", None),
        (json!({}), "any", Some(("adopt update", true))),
        (json!({}), "any once", Some(("adopt", true))),
        (json!({}), "any once outlive", Some(("adopt", false))),
        (json!({"ownerReferences": reference("other", false)}), "any once", Some(("adopt", true))),
        (json!({"ownerReferences": earlier}), "any", None),
        (json!({"deletionTimestamp": "2020-01-01T00:00:00Z"}), "any", None),
        (by_name("other"), "any outlive", None),
        (by_name("w"), "once outlive", Some(("", false))),
        (by_name("w"), "outlive", Some(("update", false))),
        (by_name("w"), "once", Some(("adopt", true))),
        (json!({"ownerReferences": ours}), "once", Some(("", true))),
        (json!({"ownerReferences": ours}), "once outlive", Some(("adopt", false))),
    ];
    for (mut metadata, options, expected) in cases {
        let mut trial = trial(|uses| _ = uses.owns::<ConfigMap>(), own_parts);
        trial.edit("w", |it: &mut Widget| it.spec.parts = options.split(' ').map(Into::into).collect());
        metadata["name"] = "c".into();
        trial.given::<ConfigMap>(&object(metadata.clone()));
        let Outcome { writes, error, .. } = trial.plan();
        let verbs = Vec::from_iter(writes.iter().filter_map(|it| it.split(' ').next())).join(" ");
        let child = trial.get::<ConfigMap>("c").unwrap();
        let has_reference = child.owner_references().iter().any(|it| it.uid == "Widget default/w");
        assert_eq!(error.is_none().then_some((&*verbs, has_reference)), expected, "{metadata} {options}");
        assert_eq!(child.data.is_some(), verbs.contains("update"), "{metadata} {options}");
        assert_eq!(trial.plan().writes, [""; 0], "{metadata} {options}");
        assert!(expected.is_none() || trial.given(&child), "{metadata} {options}");
    }
}

#[test]
fn creating_once_takes_no_right_to_change() {
    let cases: [(Planner<Widget>, &str); 4] = [
        (
            |_, plan| plan.own_with(named::<Secret>("a"), ChildOptions::default().create_once()).map(drop),
            "None",
        ),
        (
            |_, plan| {
                plan.own_with(named::<Secret>("a"), ChildOptions::default().create_once().adopt()).map(drop)
            },
            "Verb::PATCH",
        ),
        (|_, plan| plan.own(named::<Secret>("a")).map(drop), "uses.owns::<Secret>()"),
        (|_, plan| plan.prune::<Secret>(), "uses.owns::<Secret>()"),
    ];
    for (plan, expected) in cases {
        let error = format!("{:?}", trial(|uses| _ = uses.creates::<Secret>(), plan).plan().error);
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn a_cleanup_neither_prunes_what_is_orphaned_nor_gains_a_dependent() {
    struct Closing;
    impl Reconciler for Closing {
        type Object = Widget;

        fn declare(&self, uses: &mut Declarations<Widget>) {
            uses.owns::<ConfigMap>().finalizer("example.com/close");
        }

        fn plan(&self, widget: &Widget, plan: &mut Plan<Widget>) -> Result<(), Error> {
            own_parts(widget, plan)
        }

        async fn cleanup(
            &self,
            widget: &Widget,
            plan: &mut Plan<Widget>,
            _: FencingToken,
        ) -> Result<(), Error> {
            if widget.spec.parts.is_empty() {
                plan.prune::<ConfigMap>()
            } else {
                plan.own(named::<ConfigMap>("c")).map(drop)
            }
        }
    }
    let closed = async |parts: Vec<String>, finalizer: &str| {
        let mut trial = ReconcilerTest::new(Closing, Widget::new("w", Spec { parts }));
        trial.plan();
        trial.edit("w", |it: &mut Widget| it.finalizers_mut().push(finalizer.into()));
        trial.delete(1).await
    };
    assert_eq!(
        closed(Vec::new(), "other").await.writes,
        ["delete ConfigMap default/c", "release Widget default/w"]
    );
    assert_eq!(closed(Vec::new(), "orphan").await.writes, ["release Widget default/w"]);
    assert!(
        closed(vec!["outlive".into()], "other")
            .await
            .error
            .unwrap()
            .to_string()
            .contains("use `Plan::delete`")
    );
}

#[tokio::test]
async fn after_a_refused_write_only_children_and_the_status_follow() {
    struct Refused;
    impl Reconciler for Refused {
        type Object = Widget;

        fn declare(&self, uses: &mut Declarations<Widget>) {
            uses.owns::<ConfigMap>().reads::<Pod>().requires::<Pod>(&[Verb::DELETE]).status();
        }

        fn plan(&self, widget: &Widget, plan: &mut Plan<Widget>) -> Result<(), Error> {
            widget.spec.parts.iter().try_for_each(|part| plan.own(named::<ConfigMap>(part)).map(drop))?;
            plan.get::<Pod>("old")?.map(|pod| plan.delete(&*pod)).transpose()?;
            plan.condition("Applied", true, "Children", "");
            plan.prune::<ConfigMap>()
        }

        fn write_failed(&self, _: &Widget, failure: &WriteFailure, plan: &mut Plan<Widget>) {
            assert!(failure.is::<ConfigMap>() && !failure.is::<Pod>() && failure.name() == "b");
            plan.condition("Applied", false, "Refused", failure.to_string());
        }

        async fn act(&self, _: &Widget, plan: &mut Plan<Widget>, _: FencingToken) -> Result<(), Error> {
            plan.event(crate::client::Event::normal("Acted", ""));
            Ok(())
        }
    }
    let mut trial = ReconcilerTest::new(Refused, Widget::new("w", Spec { parts: vec!["a".into()] }));
    trial.plan();
    trial.given(&named::<Pod>("old"));
    trial.edit("w", |it: &mut Widget| it.spec.parts = vec!["b".into(), "c".into()]);
    trial.refuse::<ConfigMap>("b", "no");
    let outcome = trial.reconcile(1).await;
    assert_eq!(outcome.writes, ["create ConfigMap default/c", "update the status of Widget default/w"]);
    assert!(outcome.events.is_empty() && !outcome.error.unwrap().is_terminal());
    assert_eq!(trial.condition("Applied").unwrap().message, "cannot create ConfigMap default/b: no");
    assert_eq!(trial.object().status.unwrap().observed_generation, 1);

    let outcome = trial.reconcile(1).await;
    assert_eq!(
        outcome.writes[..3],
        ["create ConfigMap default/b", "delete Pod default/old", "delete ConfigMap default/a"]
    );
    assert_eq!((outcome.events.len(), &*trial.condition("Applied").unwrap().status), (1, "True"));
}

#[test]
fn a_read_beyond_the_limits_of_a_cache_is_an_error() {
    let declare = |uses: &mut Declarations<Widget>| {
        uses.owns::<ConfigMap>().only_in_namespace::<ConfigMap>("elsewhere");
        uses.reads::<Pod>().only_with_label::<Pod>("app", "w");
        uses.reads_metadata::<Secret>().requires::<PartialObjectMeta<Secret>>(&[Verb::UPDATE]);
    };
    let cases: [(Planner<Widget>, Option<&str>); 12] = [
        (|_, plan| plan.get::<ConfigMap>("a").map(drop), Some("only those in namespace elsewhere")),
        (|_, plan| plan.view().list::<ConfigMap>("default").map(drop), Some("only those in namespace")),
        (|_, plan| plan.children::<ConfigMap>().map(drop), Some("only those in namespace")),
        (|_, plan| plan.own(named::<ConfigMap>("a")).map(drop), Some("only those in namespace")),
        (|_, plan| plan.view().get::<ConfigMap>("elsewhere", "a").map(|it| assert!(it.is_none())), None),
        (|_, plan| plan.get::<Pod>("labelled").map(|it| assert!(it.is_some())), None),
        (|_, plan| plan.get::<Pod>("plain").map(drop), Some("only those with the labels app=w")),
        (|_, plan| plan.view().list::<Pod>("default").map(drop), Some("only those with the labels app=w")),
        (
            |_, plan| plan.view().select::<Pod>("default", &[("app", "w")]).map(|it| assert_eq!(it.len(), 1)),
            None,
        ),
        (|_, plan| plan.get::<Secret>("s").map(drop), Some("lacks `uses.reads::<Secret>()`")),
        (
            |_, plan| {
                plan.get::<PartialObjectMeta<Secret>>("s")
                    .map(|it| assert_eq!(it.unwrap().annotations().len(), 1))
            },
            None,
        ),
        (
            |_, plan| {
                plan.update(&*plan.get::<PartialObjectMeta<Secret>>("s")?.unwrap(), |it| {
                    it.annotations_mut().clear()
                })
            },
            Some("only its metadata is cached"),
        ),
    ];
    for (index, (plan, expected)) in cases.into_iter().enumerate() {
        let mut trial = trial(declare, plan);
        trial.given::<Pod>(&object(json!({"name": "labelled", "labels": {"app": "w"}})));
        trial.given(&named::<Pod>("plain"));
        let annotations =
            json!({"kubectl.kubernetes.io/last-applied-configuration": "its data", "other": ""});
        trial.given::<Secret>(&object(json!({"name": "s", "annotations": annotations})));
        let error = trial.plan().error.map(|it| it.to_string());
        assert_eq!(error.is_some(), expected.is_some(), "case {index}: {error:?}");
        assert!(error.iter().zip(expected).all(|(error, expected)| error.contains(expected)), "{error:?}");
    }
}

#[test]
fn a_child_that_loses_the_label_of_its_cache_gets_it_back() {
    let mut trial =
        trial(|uses| _ = uses.owns::<ConfigMap>().only_with_label::<ConfigMap>("by", "us"), own_parts);
    trial.plan();
    assert!(trial.edit("c", |it: &mut ConfigMap| it.labels_mut().clear()));
    assert_eq!(trial.plan().writes, ["adopt ConfigMap default/c"]);
    assert_eq!(trial.plan().writes, [""; 0]);

    trial.given(&named::<ConfigMap>("c"));
    assert!(trial.plan().error.unwrap().to_string().contains("does not belong to"));
}

#[test]
fn filters_hide_only_the_updates_that_nothing_waits_for() {
    let declare = |uses: &mut Declarations<Widget>| {
        uses.owns::<ConfigMap>().triggers_on_generation::<Widget>();
        uses.triggers_on(|widget: &Widget| widget.labels().get("paused").cloned());
        uses.triggers_on(|map: &ConfigMap| map.data.clone());
    };
    let mut trial = trial(declare, own_parts);
    trial.plan();
    type Edit = fn(&mut Widget);
    let edits: [(Edit, bool); 5] = [
        (|it| _ = it.labels_mut().insert("other".into(), "x".into()), false),
        (|it| it.status = Some(Status::default()), false),
        (|it| _ = it.labels_mut().insert("paused".into(), "x".into()), true),
        (|it| it.spec.parts.clear(), true),
        (|it| it.finalizers_mut().push("x".into()), true),
    ];
    for (index, (edit, expected)) in edits.into_iter().enumerate() {
        assert_eq!(trial.edit("w", edit), expected, "edit {index}");
    }
    assert!(!trial.edit("c", |it: &mut ConfigMap| it.immutable = Some(false)));
    assert!(trial.edit("c", |it: &mut ConfigMap| it.data = None));
    assert!(trial.edit("c", |it: &mut ConfigMap| it.owner_references_mut().clear()));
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
