//! Publishes the cluster's CA in every active namespace, as the ConfigMap that pods mount beside their token.
//!
//! The counterpart of KCM's `root-ca-certificate-publisher-controller`. One deliberate difference: when no CA
//! is known, KCM empties every such ConfigMap, while this only creates the missing ones.

use std::sync::Arc;

use serde_json::{Value, json};
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Key, Kind, Namespace, Object, ReconcileRequest, Verb,
    Writer,
};

use crate::Settings;
use crate::views::config_map::{ConfigMap, ROOT_CA};
use crate::views::namespace::NamespaceView;

const DESCRIPTION_KEY: &str = "kubernetes.io/description";
const DESCRIPTION: &str = "Contains a CA bundle that can be used to verify the kube-apiserver when using \
    internal endpoints such as the internal service IP or kubernetes.default.svc. No other usage is \
    guaranteed across distributions of Kubernetes clusters.";

pub fn definition(settings: &Settings) -> ControllerDefinition {
    let bundle = settings.root_ca.clone();
    ControllerDefinition::new("root-ca-certificate-publisher-controller", |setup| {
        setup.requires::<ConfigMap>(&[Verb::CREATE, Verb::UPDATE]);
        let namespaces = NamespaceView::resource();
        let maps = setup.watches::<ConfigMap>(move |change, keys| {
            if let Some(map) = change.sides().find(|map| map.meta.name == ROOT_CA) {
                keys.push(Key::new(&namespaces, &Namespace::default(), &map.meta.namespace.as_str().into()));
            }
        });
        RootCaPublisher { namespaces: setup.reconciles(), maps, bundle }
    })
    .account("root-ca-cert-publisher")
}

struct RootCaPublisher {
    namespaces: Cache<NamespaceView>,
    maps: Cache<ConfigMap>,
    bundle: Option<String>,
}

#[derive(Debug)]
enum Step {
    Create(Namespace),
    Update(Arc<Object<ConfigMap>>),
}

impl RootCaPublisher {
    fn data(&self) -> Value {
        json!({"ca.crt": self.bundle.as_deref().unwrap_or_default()})
    }

    fn fill(&self, map: &mut Value) {
        map["data"] = self.data();
        map["metadata"]["annotations"][DESCRIPTION_KEY] = DESCRIPTION.into();
    }
}

impl Controller for RootCaPublisher {
    type Facts = ();
    type Plan = Option<Step>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        if self.namespaces.at(&request.key).is_none_or(|it| it.meta.is_terminating()) {
            return Ok(None);
        }
        let namespace = Namespace::from(request.key.name.as_str());
        let Some(map) = self.maps.get(&namespace, &ROOT_CA.into()) else {
            return Ok(Some(Step::Create(namespace)));
        };
        let described = map.meta.annotations.get(DESCRIPTION_KEY).is_some_and(|text| !text.is_empty());
        let right = described && map.json()?["data"] == self.data();
        Ok((!right && self.bundle.is_some()).then_some(Step::Update(map)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Some(Step::Create(namespace)) => {
                let mut map = json!({"metadata": {"name": ROOT_CA}});
                self.fill(&mut map);
                writer
                    .because("every namespace needs the root CA")
                    .create::<ConfigMap>(&namespace, map)
                    .await?;
            }
            Some(Step::Update(map)) => {
                drop(writer.because("it must hold the root CA").update(&map, |map| self.fill(map)).await?)
            }
            None => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{object, time};

    #[test]
    fn the_map_holds_the_bundle_and_nothing_else() {
        let right = json!({"ca.crt": "CA"});
        let cases = [
            // The bundle, the namespace's deletion time, the map's data and description, and the step.
            (Some("CA"), None, None, "create"),
            (Some("CA"), Some(time(0)), None, "none"),
            (Some("CA"), None, Some((right.clone(), "in other words")), "none"),
            (Some("CA"), None, Some((right.clone(), "")), "mend"),
            (Some("new CA"), None, Some((right.clone(), DESCRIPTION)), "mend"),
            (Some("CA"), None, Some((json!({"ca.crt": "CA", "more": ""}), DESCRIPTION)), "mend"),
            (Some("CA"), None, Some((Value::Null, DESCRIPTION)), "mend"),
            (None, None, Some((right, DESCRIPTION)), "none"),
            (None, None, None, "create"),
        ];
        for (bundle, deleted, map, expected) in cases {
            let namespace =
                object::<NamespaceView>(json!({"metadata": {"name": "shop", "deletionTimestamp": deleted}}));
            let request = ReconcileRequest::new(namespace.meta.key(), time(0));
            let maps = map.iter().map(|(data, text)| {
                let meta =
                    json!({"namespace": "shop", "name": ROOT_CA, "annotations": {DESCRIPTION_KEY: text}});
                object(json!({"metadata": meta, "data": data}))
            });
            let publisher = RootCaPublisher {
                namespaces: Cache::from_iter([namespace]),
                maps: maps.collect(),
                bundle: bundle.map(Into::into),
            };
            let step = match publisher.plan(&request, ()).unwrap() {
                Some(Step::Create(_)) => "create",
                Some(Step::Update(_)) => "mend",
                None => "none",
            };
            assert_eq!(step, expected, "{bundle:?} {deleted:?} {map:?}");
        }
    }
}
